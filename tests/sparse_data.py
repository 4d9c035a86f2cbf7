"""Simulated regressions in which all tasks depend on the same few of many correlated features."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

DESIGNS = ("ar0.5", "ar0.9", "block", "factor")
_BLOCK_SIZE = 20
_BLOCK_CORRELATION = 0.7
_FACTOR_COUNT = 5


class SparseData(NamedTuple):
    X: np.ndarray
    Y: np.ndarray
    W: np.ndarray  # (d, D)
    X_test: np.ndarray
    Y_test: np.ndarray

    @property
    def active_mask(self):
        return self.W.any(0)

    def compute_oracle_error(self):
        """Return the Frobenius error of least squares on the features that matter."""
        X = self.X[:, self.active_mask]
        coefficients = np.linalg.lstsq(X - X.mean(0), self.Y)[0].T
        return np.linalg.norm(coefficients - self.W[:, self.active_mask])


def sample_design(rng, design, row_count, feature_count):
    """Return features of unit variance, with the correlation that `design` names."""
    noise = rng.normal(size=(row_count, feature_count))
    if design == "block":
        blocks = np.arange(feature_count) // _BLOCK_SIZE
        shared = rng.normal(size=(row_count, blocks[-1] + 1))[:, blocks]
        return _BLOCK_CORRELATION**0.5 * shared + (1 - _BLOCK_CORRELATION) ** 0.5 * noise
    if design == "factor":  # the factors have half of each feature's variance
        loadings = rng.normal(size=(_FACTOR_COUNT, feature_count))
        loadings /= np.linalg.norm(loadings, axis=0)
        return (rng.normal(size=(row_count, _FACTOR_COUNT)) @ loadings + noise) / 2**0.5
    correlation = float(design.removeprefix("ar"))
    noise[:, 1:] *= (1 - correlation**2) ** 0.5
    return lfilter([1.0], [1.0, -correlation], noise)


def simulate_sparse_data(
    seed,
    design="ar0.5",
    coefficient_sd=1.0,
    row_count=300,
    feature_count=2000,
    task_count=10,
    active_count=10,
    shared_fraction=0.0,
):
    """Return training and test rows with unit noise. m has `shared_fraction` of W's variance."""
    rng = np.random.default_rng(seed)
    X = sample_design(rng, design, 2 * row_count, feature_count)
    shared = shared_fraction**0.5 * rng.normal(size=active_count)
    deviations = (1 - shared_fraction) ** 0.5 * rng.normal(size=(task_count, active_count))
    W = np.zeros((task_count, feature_count))
    W[:, rng.choice(feature_count, active_count, replace=False)] = shared + deviations
    W *= coefficient_sd
    Y = X @ W.T + rng.normal(size=(len(X), task_count))
    return SparseData(X[:row_count], Y[:row_count], W, X[row_count:], Y[row_count:])
