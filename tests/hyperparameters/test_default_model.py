"""The default model recovers simulated task structure, and matches ridge regression without it."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

from gmgig_ppl import GMGIG, fit, resolve
from tests.sample_data import fit_default

ROWS_PER_TASK = 40
FEATURE_COUNT = 10
TASK_COUNT = 8
REPLICATE_COUNT = 6


def simulate_coefficients(structure, rng):
    """Return W (TASK_COUNT, FEATURE_COUNT) with the named structure between tasks."""
    first_center = rng.normal(size=FEATURE_COUNT)
    second_center = rng.normal(size=FEATURE_COUNT)
    deviations = rng.normal(size=(TASK_COUNT, FEATURE_COUNT))
    cluster_size = TASK_COUNT // 2
    centers = {
        "opposite": [first_center] * cluster_size + [-first_center] * cluster_size,
        "clusters": [first_center] * cluster_size + [second_center] * cluster_size,
        "outlier": [first_center] * (TASK_COUNT - 1) + [second_center],
        "unrelated": deviations,
    }
    return 0.5 * np.array(centers[structure]) + 0.05 * deviations


def simulate_data(W, layout, rng):
    """Return the data arguments of `fit`, and a list of each task's (X, y)."""
    designs_shape = (TASK_COUNT, ROWS_PER_TASK, FEATURE_COUNT)
    X = rng.normal(size=designs_shape[1:] if layout == "wide" else designs_shape)
    designs = np.broadcast_to(X, designs_shape)
    Y = np.einsum("tnj,tj->tn", designs, W) + rng.normal(size=(TASK_COUNT, ROWS_PER_TASK))
    task_data = list(zip(designs, Y, strict=True))
    if layout == "wide":
        return {"X": X, "Y": Y.T}, task_data
    task = np.repeat(np.arange(TASK_COUNT), ROWS_PER_TASK)
    return {"X": np.vstack(X), "Y": Y.ravel(), "task": task}, task_data


def fit_ridge_per_task(task_data):
    return np.array([RidgeCV(np.logspace(-2, 3)).fit(X, y).coef_ for X, y in task_data])


def run_replicates(structure, layout):
    """Return the mean task correlation, and the squared error of W relative to per-task ridge."""
    rng = np.random.default_rng(0)
    correlations = []
    squared_error = 0.0
    ridge_squared_error = 0.0
    for _ in range(REPLICATE_COUNT):
        W = simulate_coefficients(structure, rng)
        arguments, task_data = simulate_data(W, layout, rng)
        posterior = fit_default(**arguments)
        correlations.append(posterior.task_correlation)
        squared_error += np.sum((posterior.coef - W) ** 2)
        ridge_squared_error += np.sum((fit_ridge_per_task(task_data) - W) ** 2)
    return np.mean(correlations, 0), squared_error / ridge_squared_error


@pytest.mark.parametrize("layout", ["wide", "long"])
class TestSimulatedStructure:
    def test_recovers_opposite_tasks(self, layout):
        correlation, relative_error = run_replicates("opposite", layout)
        assert correlation[0, 1] > 0.85
        assert correlation[0, -1] < -0.85
        assert relative_error < 0.5

    def test_recovers_two_clusters(self, layout):
        correlation, relative_error = run_replicates("clusters", layout)
        assert min(correlation[0, 1], correlation[-1, -2]) > 0.75
        assert abs(correlation[0, -1]) < 0.35
        assert relative_error < 0.7

    def test_recovers_outlier_task(self, layout):
        correlation, relative_error = run_replicates("outlier", layout)
        assert correlation[0, 1] > 0.85
        assert correlation[0, 1] - correlation[0, -1] > 0.4
        assert relative_error < 0.6

    def test_matches_ridge_on_unrelated_tasks(self, layout):
        correlation, relative_error = run_replicates("unrelated", layout)
        assert abs(correlation[np.triu_indices(TASK_COUNT, 1)]).max() < 0.15
        assert relative_error < 1.02


def test_recovers_opposite_pair_among_unrelated_tasks():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 30))
    W = rng.normal(size=(6, 30))
    W[1] = -W[0]
    posterior = fit_default(X, X @ W.T + rng.normal(size=(200, 6)))
    assert posterior.task_correlation[0, 1] < -0.85


def test_resolved_model_gives_identical_fit():
    rng = np.random.default_rng(1)
    arguments, _ = simulate_data(simulate_coefficients("clusters", rng), "wide", rng)
    resolved_model = resolve(GMGIG(), **arguments, weight_type="frequency", progress=False)
    actual = fit(resolved_model, **arguments, weight_type="frequency", progress=False)
    np.testing.assert_array_equal(actual.coef, fit_default(**arguments).coef)


def test_matches_ridge_with_80_percent_missing_outputs():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(400, 5))
    W = 0.2 * rng.normal(size=(4, 5))
    Y = np.where(rng.random((400, 4)) < 0.8, np.nan, X @ W.T + rng.normal(size=(400, 4)))
    ridge_coef = fit_ridge_per_task((X[~np.isnan(y)], y[~np.isnan(y)]) for y in Y.T)
    coef = fit_default(X, Y).coef
    assert np.sum((coef - W) ** 2) < 1.1 * np.sum((ridge_coef - W) ** 2)
