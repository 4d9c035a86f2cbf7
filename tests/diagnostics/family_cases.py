"""Simulated outputs of any families with row factors, and their cached fits."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from gmgig_ppl import GMGIG, fit

MIXED_FAMILIES = {
    "height": "gaussian",
    "$x^$": "bernoulli",
    "count": "negative_binomial",
    "grade": "ordinal",
    "hits": "binomial",
    "visits": "poisson",
}
DISPERSION = 0.5
GAUSSIAN_SCALE = 0.7
CUTPOINTS = np.array([-2.0, 0.5, 1.5])  # of the categories 1 to 4
TRIALS = 6


class Simulation(NamedTuple):
    X: np.ndarray
    Y: np.ndarray
    loadings: np.ndarray
    factors: np.ndarray


def sample_responses(family, eta, rng):
    if family == "gaussian":
        return rng.normal(eta, GAUSSIAN_SCALE)
    if family == "student_t":
        return eta + GAUSSIAN_SCALE * rng.standard_t(4, eta.shape)
    if family in ("bernoulli", "binomial"):
        return rng.binomial(1 if family == "bernoulli" else TRIALS, special.expit(eta))
    if family == "ordinal":
        return 1 + np.searchsorted(CUTPOINTS, rng.logistic(eta))
    rate = np.exp(1 + eta)
    if family == "negative_binomial":
        rate *= rng.gamma(1 / DISPERSION, DISPERSION, eta.shape)
    return rng.poisson(rate)


def simulate_outputs(families, row_count, rank, seed, compute_term=None, missing_fraction=0.1):
    """`compute_term(X)` is added to the linear predictors."""
    rng = np.random.default_rng(seed)
    d = len(families)
    X = rng.normal(size=(row_count, 2))
    loadings = rng.choice([-1, 1], (d, rank)) * rng.uniform(0.6, 1.1, (d, rank))
    factors = rng.normal(size=(row_count, rank))
    eta = X @ rng.normal([0.5, -0.5], 0.2, (d, 2)).T + factors @ loadings.T
    if compute_term:
        eta += compute_term(X)
    columns = [sample_responses(family, eta[:, t], rng) for t, family in enumerate(families)]
    Y = np.where(rng.random(eta.shape) < missing_fraction, np.nan, np.column_stack(columns))
    return Simulation(X, Y, loadings, factors)


def fit_outputs(likelihood, X, Y, residual_rank, **options):
    families = likelihood.values() if isinstance(likelihood, dict) else np.atleast_1d(likelihood)
    trials = TRIALS if "binomial" in list(families) else None
    model = GMGIG(likelihood=likelihood, residual_rank=residual_rank)
    return fit(model, X, Y, trials=trials, progress=False, **options)


@cache
def fit_mixed_outputs(rank):
    """Return a fit to frames, and its data. Row 3 has no observed cell, and row 4 has one."""
    simulation = simulate_outputs(list(MIXED_FAMILIES.values()), 300, rank, seed=0)
    simulation.Y[3] = np.nan
    simulation.Y[4] = [np.nan, np.nan, 2, np.nan, np.nan, np.nan]
    return fit_outputs(MIXED_FAMILIES, *build_mixed_frames(simulation), rank), simulation


def build_mixed_frames(simulation):
    X = pd.DataFrame(simulation.X, columns=["x", "z"])
    return X, pd.DataFrame(simulation.Y, columns=list(MIXED_FAMILIES))
