"""Predictions for tasks that were not in the training data."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests import sample_data
from tests.oracles.gaussian_process import (
    LONG_FORM_RESIDUAL_VARIANCE,
    TASK_VARIANCES,
    GaussianProcessOracle,
    fit_long_form_example,
)


def test_population_and_added_task_match_oracle():
    posterior, X, Y = fit_long_form_example()
    X_new, Y_new = sample_data.make_wide_data(3, seed=1)
    R = LONG_FORM_RESIDUAL_VARIANCE * np.eye(4)
    oracle = GaussianProcessOracle(
        posterior.model, X, Y, X_new, R, added_task_variance=TASK_VARIANCES.mean()
    )
    extended_posterior = posterior.add_task("new", X_new[:2], Y_new[:2, 0])
    extended_Y = oracle.Y.copy()
    extended_Y[len(X) : len(X) + 2, 3] = Y_new[:2, 0]

    # The prior of a new task is estimated from this many draws of the shared sites.
    draw_count = 2000
    arguments = {"X": X_new[2:], "task": "new", "new_tasks": "population"}
    for candidate, observed_Y in ((posterior, oracle.Y), (extended_posterior, extended_Y)):
        mean, covariance = oracle.predict_new_row(2, observed_Y)
        sd = (covariance[3, 3] - LONG_FORM_RESIDUAL_VARIANCE) ** 0.5
        assert abs(candidate.predict(**arguments)[0] - mean[3]) < 3 * sd / np.sqrt(draw_count)
        actual_sd = candidate.predict_std(**arguments, of="mean")
        assert_allclose(actual_sd, sd, 3 / np.sqrt(2 * draw_count))
    assert_array_equal(extended_posterior.coef[:3], posterior.coef)
    assert posterior.tasks == extended_posterior.tasks[:3]


def test_add_task_appends_output_column_in_wide_form():
    X, Y = sample_data.make_wide_frames()
    posterior = sample_data.get_frame_posterior()
    extended_posterior = posterior.add_task("d", X, 1000 * Y["a"])
    assert list(extended_posterior.predict(X).columns) == [*sample_data.TASKS, "d"]
    coef_error = extended_posterior.coef.loc["d"] / 1000 - posterior.coef.loc["a"]
    assert (abs(coef_error) < posterior.coef_sd.loc["a"]).all()
    log_densities = extended_posterior.log_density(X, Y.assign(d=np.nan))
    assert_allclose(log_densities, posterior.log_density(X, Y))
    assert extended_posterior.predict(X, "d").equals(extended_posterior.predict(X, ["d"] * 60))
