"""Convergence statistics of Markov chains, vectorized over the entries of a site."""

from collections.abc import Iterator

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from gmgig_ppl.backend import Array

_MIN_DRAW_COUNT = 4
_CHUNK_ELEMENTS = 2**20


def compute_max_rhat(samples: Array) -> float:
    """Return the largest rank-normalized split R̂ over the entries of `samples` that vary.

    This is the statistic of Vehtari et al. (2021) and of `arviz.rhat`, which loops over entries.

    Args:
        samples: (chains, draws, ...). With a NaN, or fewer than 4 draws, the result is NaN.
    """
    values = []
    for chunk in _iter_varying_entries(samples):
        half = chunk.shape[1] // 2
        split = np.concatenate([chunk[:, :half], chunk[:, -half:]])
        by_entry = np.ascontiguousarray(split.reshape(-1, split.shape[-1]).T)
        folded = np.abs(by_entry - np.median(by_entry, axis=1, keepdims=True))
        for entries in (by_entry, folded):
            scores = _compute_normal_scores(entries).T.reshape(split.shape)
            values.append(gelman_rubin(scores).max())
    return float(np.max(values)) if values else np.nan


def compute_min_ess(samples: Array) -> float:
    """Return the least effective sample size over the entries of `samples` that vary."""
    chunks = _iter_varying_entries(samples)
    return min((np.abs(effective_sample_size(chunk)).min() for chunk in chunks), default=np.nan)


def _iter_varying_entries(samples: Array) -> Iterator[np.ndarray]:
    """Yield chunks (chains, draws, entries) of the entries that are not constant."""
    chain_count, draw_count = samples.shape[:2]
    if draw_count < _MIN_DRAW_COUNT:
        return
    flat = np.reshape(samples, (chain_count, draw_count, -1))
    chunk_size = max(_CHUNK_ELEMENTS // (chain_count * draw_count), 1)
    for start in range(0, flat.shape[-1], chunk_size):
        chunk = flat[..., start : start + chunk_size]
        is_varying = np.ptp(chunk, axis=(0, 1)) != 0
        if is_varying.any():
            yield chunk[..., is_varying]


def _compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Replace each row's values by the normal quantiles of their ranks. A NaN makes the row NaN."""
    from scipy.stats import rankdata  # slow to import

    return ndtri((rankdata(values, axis=1) - 3 / 8) / (values.shape[1] + 1 / 4))
