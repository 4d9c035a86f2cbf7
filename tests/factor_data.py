"""Simulated outputs of any families, with known coefficients and row factors."""

from typing import NamedTuple

import numpy as np
from scipy import special

TRIALS = 8
DISPERSION = 0.5
CUTPOINTS = np.array([-1.5, 0.0, 1.5])
ALL_FAMILIES = [
    *("gaussian", "bernoulli", "poisson", "negative_binomial"),
    *("ordinal", "student_t", "binomial"),
]


class FactorData(NamedTuple):
    X: np.ndarray
    Y: np.ndarray
    W: np.ndarray
    loadings: np.ndarray


def draw_responses(rng, family, eta):
    match family:
        case "gaussian":
            return eta + 0.6 * rng.normal(size=eta.shape)
        case "student_t":
            return eta + 0.5 * rng.standard_t(4, eta.shape)
        case "bernoulli":
            return rng.binomial(1, special.expit(eta))
        case "binomial":
            return rng.binomial(TRIALS, special.expit(eta))
        case "poisson":
            return rng.poisson(np.exp(eta))
        case "negative_binomial":
            return rng.poisson(np.exp(eta) * rng.gamma(1 / DISPERSION, DISPERSION, eta.shape))
    return 1 + np.digitize(eta + rng.logistic(size=eta.shape), CUTPOINTS)


def simulate_factor_data(families, row_count, rank, seed=0, loading_sd=0.8):
    rng = np.random.default_rng(seed)
    d = len(families)
    X = rng.normal(size=(row_count, 2))
    W = 0.4 * rng.normal(size=(d, 2))
    loadings = loading_sd * rng.normal(size=(d, rank))
    eta = 0.5 * rng.normal(size=d) + X @ W.T + rng.normal(size=(row_count, rank)) @ loadings.T
    columns = [draw_responses(rng, *pair) for pair in zip(families, eta.T, strict=True)]
    return FactorData(X, np.column_stack(columns).astype(float), W, loadings)


def hide_cells(Y, fraction, seed=1):
    return np.where(np.random.default_rng(seed).random(Y.shape) < fraction, np.nan, Y)
