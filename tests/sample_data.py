"""Small data sets of one shape, so that tests share compiled programs, and their default fits."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from gmgig_ppl import GMGIG, fit
from tests.error_messages import build_message_pattern

FEATURES = ["age", "dose", "size", "rate"]
TASKS = ["a", "b", "c"]
GIBBS_OPTIONS = {"method": "gibbs", "num_samples": 300, "num_warmup": 100, "num_chains": 2}


def make_wide_data(row_count=60, seed=0, missing_fraction=0.0):
    """Return X (N, 4) and Y (N, 3), with correlated residuals.

    Tasks 0 and 1 have opposite coefficients, and task 2 has small ones. Each entry of Y is NaN
    with probability `missing_fraction`.
    """
    rng = np.random.default_rng(seed)
    W = np.outer([1, -1, 0.2], [1.0, -0.5, 0.8, 0.3])
    X = rng.normal(size=(row_count, 4))
    residual_cov = 0.6 + 0.4 * np.eye(3)
    residuals = rng.multivariate_normal(np.zeros(3), residual_cov, row_count, method="cholesky")
    Y = X @ W.T + [1, 2, 3] + residuals
    return X, np.where(rng.random(Y.shape) < missing_fraction, np.nan, Y)


def make_long_data(row_count=60, seed=0):
    """Return X (N, 4), y (N,) and task labels (N,). Row n belongs to `TASKS[n % 3]`."""
    X, Y = make_wide_data(row_count, seed)
    task_indices = np.arange(row_count) % 3
    return X, Y[np.arange(row_count), task_indices], np.array(TASKS)[task_indices]


def make_wide_frames(**options):
    """Return `make_wide_data(**options)` as two pandas frames with a string index."""
    X, Y = make_wide_data(**options)
    index = pd.Index([f"row {row_index}" for row_index in range(len(X))])
    return pd.DataFrame(X, index, FEATURES), pd.DataFrame(Y, index, TASKS)


def make_long_frame(**options):
    """Return `make_long_data(**options)` as one frame with columns `FEATURES`, y and group."""
    X, y, task = make_long_data(**options)
    return pd.DataFrame(X, columns=FEATURES).assign(y=y, group=task)


def fit_default(*data, **options):
    """Fit `GMGIG()` without a progress bar."""
    return fit(GMGIG(), *data, progress=False, **options)


@cache
def get_wide_posterior(missing_fraction=0.0):
    """Return the cached default fit to `make_wide_data`."""
    return fit_default(*make_wide_data(missing_fraction=missing_fraction))


@cache
def get_long_posterior():
    """Return the cached default fit to `make_long_data`."""
    X, y, task = make_long_data()
    return fit_default(X, y, task=task)


@cache
def get_frame_posterior():
    """Return the cached default fit to `make_wide_frames`."""
    return fit_default(*make_wide_frames())


def get_intercept_sd(posterior):
    """Return the posterior SD of each task's intercept, of shape (d,)."""
    coefficients = posterior.summary().coefficients
    return coefficients.xs("(intercept)", level="feature")["sd"].to_numpy()


def assert_same_fit(actual, expected, tolerance=1e-6):
    """Assert that `coef`, `coef_sd` and `intercept` agree within `tolerance` posterior SDs."""
    coef_sd = np.asarray(expected.coef_sd)
    coef_error = np.asarray(actual.coef) - np.asarray(expected.coef)
    assert np.abs(coef_error / coef_sd).max() < tolerance
    assert np.abs(np.asarray(actual.coef_sd) / coef_sd - 1).max() < tolerance
    intercept_error = np.asarray(actual.intercept) - np.asarray(expected.intercept)
    assert np.abs(intercept_error / get_intercept_sd(expected)).max() < tolerance


def get_residual_covariance_draws(posterior, draws):
    """Return the draws of R from a dict of draws. A tied R is not a site, and equals σ²Σ."""
    if "R" in draws:
        return draws["R"]
    return posterior.model.sigma**2 * draws["Sigma"]


def embed_features(X, feature_count):
    """Map X (N, 4) to (N, feature_count) by a random affine function.

    The centered result has rank 4, so its row-space fit reuses the compiled programs of X.
    """
    rng = np.random.default_rng(0)
    return X @ rng.normal(size=(4, feature_count)) + rng.normal(size=feature_count)


def assert_row_space_fit(posterior):
    """Assert that `posterior` was fitted in the row space of X, so has no population prediction."""
    assert not {"m", "B", "Z"} & posterior.draws(1).keys()
    X = np.zeros((1, len(posterior.features)))
    with pytest.raises(ValueError, match=build_message_pattern("features", "rows")):
        posterior.predict(X, "new", new_tasks="population")
