"""Transformations of the data that must not change the posterior, for each layout and seed."""

from functools import cache

import numpy as np
import pytest

from gmgig_ppl import GMGIG, fit
from tests import sample_data

# In posterior SDs. Rounding error may change the iteration at which model selection stops.
TOLERANCE = 1e-3
ROW_COUNT_BY_SEED = (12, 40, 64)
LAYOUTS = ["wide", "missing", "long", "bernoulli", pytest.param("paired", marks=pytest.mark.slow)]
pytestmark = [pytest.mark.parametrize("layout", LAYOUTS), pytest.mark.parametrize("seed", range(3))]


def make_data(layout, seed):
    """Return X (N, 3, 4) and Y (N, 3), which `compute_predictor_moments` converts to `layout`."""
    rng = np.random.default_rng([seed, 7])
    row_count = ROW_COUNT_BY_SEED[seed]
    X, Y = sample_data.make_wide_data(row_count, seed)
    X = np.repeat(X[:, None], 3, 1)
    if layout == "paired":
        X = X + rng.normal(0, 0.5, X.shape)
    if layout == "bernoulli":
        Y = 1.0 * (Y > 2)
    if layout in ("missing", "long", "bernoulli"):
        Y[3:][rng.random((row_count - 3, 3)) < rng.uniform(0.1, 0.6, 3)] = np.nan
    return X, Y


def compute_predictor_moments(layout, X, Y, weights=None, offset=None):
    """Fit, and return the mean and the SD of the linear predictor, stacked as (2, N, 3)."""
    model = GMGIG(likelihood="bernoulli" if layout == "bernoulli" else "gaussian")
    design = X if layout == "paired" else X[:, 0]
    task = None
    if layout in ("long", "bernoulli"):
        design = X.reshape(-1, 4)
        Y = Y.ravel()
        task = np.arange(Y.size) % 3
        weights = None if weights is None else np.repeat(weights, 3)
        offset = None if offset is None else offset.ravel()
    posterior = fit(model, design, Y, task=task, weights=weights, offset=offset, progress=False)
    assert posterior.converged
    mean = (X * posterior.coef).sum(-1) + posterior.intercept
    sd = posterior.predict_std(design, task, of="mean", offset=offset)
    return np.stack([mean, sd.reshape(-1, 3)])


@cache
def get_reference_moments(layout, seed):
    return compute_predictor_moments(layout, *make_data(layout, seed))


def assert_same_moments(actual, expected):
    expected_sd = expected[1]
    assert np.abs((actual - expected) / expected_sd).max() < TOLERANCE


def test_invariant_to_order_of_rows_features_and_tasks(layout, seed):
    X, Y = make_data(layout, seed)
    row_order = np.random.default_rng(seed).permutation(len(X))
    task_order = [2, 0, 1]
    feature_order = [3, 1, 0, 2]
    actual = compute_predictor_moments(
        layout, X[np.ix_(row_order, task_order, feature_order)], Y[np.ix_(row_order, task_order)]
    )
    assert_same_moments(actual, get_reference_moments(layout, seed)[:, row_order][:, :, task_order])


def test_equivariant_to_scale_and_shift(layout, seed):
    X, Y = make_data(layout, seed)
    rng = np.random.default_rng(seed)
    # In long form all tasks share one response column, and therefore one scale.
    column_count = 1 if layout == "long" else 3
    response_scale = np.array([1e6, 1, 1e-6])[:column_count]
    response_shift = rng.normal(0, 1000, column_count)
    if layout == "bernoulli":
        response_scale = 1
        response_shift = 0
    X = (X + 1000) * 10 ** rng.uniform(-6, 6, 4)
    Y = (Y + response_shift) * response_scale
    actual = compute_predictor_moments(layout, X, Y) / response_scale
    actual[0] -= response_shift
    assert_same_moments(actual, get_reference_moments(layout, seed))


def test_integer_weights_equal_repeated_rows(layout, seed):
    X, Y = make_data(layout, seed)
    weights = np.r_[1, 1, 2, np.random.default_rng(seed).integers(0, 3, len(X) - 3)]
    row_indices = np.repeat(np.arange(len(X)), weights)
    actual = compute_predictor_moments(layout, X, Y, weights)[:, row_indices]
    assert_same_moments(actual, compute_predictor_moments(layout, X[row_indices], Y[row_indices]))


def test_offset_is_added_to_linear_predictor(layout, seed):
    X, Y = make_data(layout, seed)
    if layout == "bernoulli":
        actual = compute_predictor_moments(layout, X, Y, offset=np.full(Y.shape, 2.0))
        actual[0] += 2
    else:
        offset = np.random.default_rng(seed).normal(0, 5, Y.shape)
        actual = compute_predictor_moments(layout, X, Y + offset, offset=offset)
    assert_same_moments(actual, get_reference_moments(layout, seed))
