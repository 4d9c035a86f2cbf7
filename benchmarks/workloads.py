"""Synthetic data for the speed benchmarks, and the fit that they time."""

import numpy as np

from gmgig_ppl import GMGIG, fit

_CHUNK_ROW_COUNT = 10**5


def fit_default(*args, **options):
    """Fit `GMGIG()` without a progress bar."""
    return fit(GMGIG(), *args, progress=False, **options)


def _sample_coefficients(rng, d, D):
    """Return W (d, D) = shared mean + rank-3 term + task deviations, with Var(Wx) near 1."""
    low_rank = rng.normal(size=(d, 3)) @ rng.normal(size=(3, D))
    return (rng.normal(size=D) + low_rank + rng.normal(size=(d, D))) / (5 * D) ** 0.5


def make_wide_data(row_count, feature_count, task_count, missing_fraction=0.0, seed=0):
    """Return X (N, D) and Y (N, d), whose residuals are correlated through one latent factor."""
    rng = np.random.default_rng(seed)
    W = _sample_coefficients(rng, task_count, feature_count)
    X = rng.normal(size=(row_count, feature_count))
    Y = rng.normal(size=(row_count, task_count))
    # Y is updated in chunks, so that no temporary array is as large as Y.
    for start in range(0, row_count, _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        Y_chunk = Y[rows]
        Y_chunk += X[rows] @ W.T + 0.7 * rng.normal(size=(len(Y_chunk), 1))
        if missing_fraction:
            Y_chunk[rng.random(Y_chunk.shape) < missing_fraction] = np.nan
    return X, Y


def make_long_data(task_count, rows_per_task=25, feature_count=12, seed=0):
    """Return X (N, D), y (N,) and task (N,), with the rows in random order."""
    rng = np.random.default_rng(seed)
    row_count = task_count * rows_per_task
    task = rng.permutation(np.arange(row_count) % task_count)
    X = rng.normal(size=(row_count, feature_count))
    W = _sample_coefficients(rng, task_count, feature_count)
    intercepts = rng.normal(size=task_count)
    mean = np.einsum("nj,nj->n", X, W[task]) + intercepts[task]
    return X, mean + rng.normal(size=row_count), task
