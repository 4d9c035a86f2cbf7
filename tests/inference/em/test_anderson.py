"""`AndersonIteration` on objectives with a known maximum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl.inference.em.anderson import AndersonIteration

CURVATURES = np.array([1.0, 0.3, 0.05, 0.01])


def ascend_quadratic(point, step_size=1.0):
    """Return the objective, a gradient step towards its maximum at 1, and the point itself."""
    gradient = CURVATURES * (1 - point)
    return -gradient @ (1 - point) / 2, point + step_size * gradient, point.copy()


def run_iteration(function, tolerance=1e-14):
    iteration = AndersonIteration(function, np.zeros(4), tolerance)
    while not iteration.has_stopped() and len(iteration.trace) < 200:
        iteration.step()
    assert iteration.has_converged() == (iteration.best_info is not None)
    assert iteration.trace == sorted(iteration.trace)
    return iteration


def test_converges_faster_than_plain_iteration():
    iteration = run_iteration(ascend_quadratic)
    assert_allclose(iteration.best_point, 1, atol=1e-6)
    assert_allclose(iteration.best_info, iteration.best_point)
    assert iteration.best_value == iteration.trace[-1]
    point = np.zeros(4)
    for _ in iteration.trace:
        point = ascend_quadratic(point)[1]
    assert np.abs(point - 1).max() > 0.5


def test_backtracks_if_map_diverges():
    iteration = run_iteration(lambda point: ascend_quadratic(point, step_size=5.0))
    assert iteration.trace[1] == iteration.trace[0]
    assert_allclose(iteration.best_point, 1, atol=1e-5)


@pytest.mark.parametrize("failure", ["nan_value", "nan_image", "exception"])
def test_rejects_failed_evaluation(failure):
    evaluated_points = []

    def fail_on_third_call(point):
        evaluated_points.append(point.copy())
        value, image, info = ascend_quadratic(point)
        if len(evaluated_points) != 3:
            return value, image, info
        if failure == "exception":
            raise np.linalg.LinAlgError
        return (np.nan, image, info) if failure == "nan_value" else (0.0, image * np.nan, info)

    iteration = run_iteration(fail_on_third_call)
    assert iteration.trace[2] == iteration.trace[1]
    assert_allclose(evaluated_points[3], ascend_quadratic(evaluated_points[1])[1])
    assert_allclose(iteration.best_point, 1, atol=1e-6)


def test_stops_at_initial_point_if_map_descends():
    iteration = run_iteration(lambda point: ascend_quadratic(point, step_size=-1.0))
    assert_allclose(iteration.best_point, 0)
    assert len(iteration.trace) == 6


def test_has_no_info_if_initial_value_is_nan():
    assert run_iteration(lambda point: (np.nan, point, "info")).best_info is None


def test_converges_after_three_steps_within_tolerance():
    assert len(run_iteration(ascend_quadratic, tolerance=10.0).trace) == 4


def test_steps_that_are_not_finite_stop_without_convergence():
    def fail_after_first_point(point):
        return (np.nan if point.any() else 0.0), point + 1, None

    iteration = AndersonIteration(fail_after_first_point, np.zeros(4), 1e-6)
    while not iteration.has_stopped():
        iteration.step()
    assert not iteration.has_converged()


def ascend_in_first_coordinate_only(point):
    """Return a map that descends steeply in the other coordinates until the first is optimal."""
    value, image, info = ascend_quadratic(point)
    return value, image - 100 * abs(1 - point[0]) * (np.arange(4) > 0), info


@pytest.mark.parametrize("has_mask", [False, True])
def test_stall_far_from_optimum_continues_in_ascent_mask_or_is_not_converged(has_mask):
    mask = np.arange(4) == 0 if has_mask else None
    iteration = AndersonIteration(ascend_in_first_coordinate_only, np.zeros(4), 1e-14, 0.05, mask)
    while not iteration.has_stopped():
        iteration.step()
    assert iteration.has_converged() == has_mask
    assert_allclose(iteration.best_point, float(has_mask), atol=1e-3)
