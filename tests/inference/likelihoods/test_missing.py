"""The sums over incomplete rows, against one dense conditional per row."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from gmgig_ppl import GMGIG
from gmgig_ppl.inference.likelihoods import missing
from gmgig_ppl.linalg import Dense
from tests.inference.small_problems import (
    build_dataset,
    build_initial_problem,
    sample_positive_definite,
)
from tests.oracles.missing_cells import condition_on_observed

ROW_COUNT = 1500
TASK_COUNT = 9


@pytest.fixture
def incomplete_data():
    """Return the likelihood, x and Y of enough rows for groups with different missing counts."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 2))
    Y = rng.normal(size=(ROW_COUNT, TASK_COUNT))
    Y[rng.random(Y.shape) < np.linspace(0, 0.5, ROW_COUNT)[:, None]] = np.nan
    dataset = build_dataset({"X": X, "Y": Y})
    _, problem = build_initial_problem(GMGIG.paper(rank=0), dataset)
    assert len(problem.likelihood.groups) == 3
    used_rows = dataset.observations.used_row_mask
    x = problem.design.transform_features(X[used_rows])
    return problem.likelihood, x, Y[used_rows] - problem.design.intercept_loc


@pytest.mark.parametrize("compiled", [False, True], ids=["numpy", "jax"])
def test_impute_sums_conditional_moments(incomplete_data, compiled, x64):
    likelihood, x, Y = incomplete_data
    rng = np.random.default_rng(1)
    theta = rng.normal(size=(TASK_COUNT, 3))
    residual_cov = sample_positive_definite(rng, TASK_COUNT)
    expected_cross_products = 0
    expected_scatter = 0
    expected_entropy = 0
    for features, y in zip(x, Y, strict=True):
        gain, conditional_cov, entropy = condition_on_observed(residual_cov, ~np.isnan(y))
        predictor = theta @ features
        completed_y = predictor + gain @ np.nan_to_num(y - predictor)
        expected_cross_products += np.outer(features, completed_y)
        expected_scatter += np.outer(completed_y, completed_y) + conditional_cov
        expected_entropy += entropy

    impute = jax.jit(type(likelihood).impute) if compiled else type(likelihood).impute
    completed, entropy = impute(likelihood, theta, Dense(residual_cov))
    assert_allclose(completed.cross_products[0], expected_cross_products, rtol=1e-8)
    assert_allclose(completed.response_scatter.to_dense(), expected_scatter, rtol=1e-8)
    assert_allclose(entropy, expected_entropy, rtol=1e-8)


def test_observed_precision_sums_marginal_precisions(incomplete_data):
    likelihood, x, Y = incomplete_data
    residual_cov = sample_positive_definite(np.random.default_rng(1), TASK_COUNT)
    expected = 0
    for features, y in zip(x, Y, strict=True):
        observed_block = np.ix_(~np.isnan(y), ~np.isnan(y))
        row_precision = np.zeros_like(residual_cov)
        row_precision[observed_block] = np.linalg.inv(residual_cov[observed_block])
        expected += np.kron(row_precision, np.outer(features, features))
    actual = likelihood.compute_observed_precision((), Dense(residual_cov)).to_dense()
    assert_allclose(actual.reshape(expected.shape), expected, atol=1e-7)


def test_observed_precision_ignores_correlations_above_size_limit(incomplete_data, monkeypatch):
    likelihood, x, Y = incomplete_data
    residual_cov = sample_positive_definite(np.random.default_rng(1), TASK_COUNT)
    grams = np.stack([x.T * ~np.isnan(y) @ x for y in Y.T])
    expected = block_diag(*grams / residual_cov.diagonal()[:, None, None])
    monkeypatch.setattr(missing, "_MAX_EXACT_COEFFICIENTS", 0)
    actual = likelihood.compute_observed_precision((), Dense(residual_cov)).to_dense()
    assert_allclose(actual.reshape(expected.shape), expected, atol=1e-7)
