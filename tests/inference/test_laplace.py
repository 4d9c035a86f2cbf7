"""The Laplace approximation against quadrature of the exact posterior of a one-way model.

yₜᵢ = loc + effect + aₜ + eₜᵢ has two hyperparameters, the multipliers of Var(a) and of Var(e).
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from gmgig_ppl import GMGIG, fit
from gmgig_ppl.inference.em.optimization import EMConfig, fit_em
from gmgig_ppl.inference.laplace import HyperparameterPosterior
from gmgig_ppl.inference.problem import InferenceProblem
from tests.inference.small_problems import build_dataset, build_initial_model

pytestmark = pytest.mark.usefixtures("x64")

TASK_COUNT = 12
SITES = ("mu_multiplier", "R_multiplier")
# The SD of the intercepts, over that of the residuals. The data barely detect the smaller one.
INTERCEPT_SDS = [0.3, 1.5]
MISSES_LOWER_TAIL = pytest.mark.xfail(
    strict=True,
    reason="The approximation has too little mass near 0 for a barely detected variance.",
)
CASES_WITH_LOWER_TAIL = [pytest.param(INTERCEPT_SDS[0], marks=MISSES_LOWER_TAIL), INTERCEPT_SDS[1]]
# At this error, a 5% quantile has an exact level between 2.6% and 8.9%.
MAX_NORMAL_SCORE_ERROR = 0.3
GRID = np.linspace(-12, 6, 361)  # of the log of each multiplier


class ExactPosterior(NamedTuple):
    weights: np.ndarray  # (grid, grid), with one axis for each of `SITES`
    intercept_mean: np.ndarray
    intercept_sd: np.ndarray


@cache
def build_one_way_problem(intercept_sd):
    """Return the resolved model and the arguments of `fit`, with 2 to 7 rows per task."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(TASK_COUNT), 2 + np.arange(TASK_COUNT) % 6)
    Y = intercept_sd * rng.normal(size=TASK_COUNT)[task] + rng.normal(size=len(task))
    arguments = {"X": np.zeros((len(task), 0)), "Y": Y, "task": task}
    _, model = build_initial_model(GMGIG(residual_cov="fixed"), build_dataset(arguments))
    assert model.hyperpriors.keys() == set(SITES)
    return model, arguments


@cache
def integrate_posterior(intercept_sd):
    model, arguments = build_one_way_problem(intercept_sd)
    term = model.intercept_term
    task = arguments["task"]
    counts = np.bincount(task)
    residuals = arguments["Y"] - term.loc[task]
    means = np.bincount(task, residuals) / counts
    within_squares = np.bincount(task, (residuals - means[task]) ** 2)

    # Axes: the intercepts' multiplier, R's multiplier, the task.
    deviation_variance = np.exp(GRID)[:, None, None] * term.scale**2
    residual_variance = np.exp(GRID)[:, None] * model.covariance_priors["R"].center.diagonal()
    total_variance = deviation_variance + residual_variance / counts
    loadings = term.loadings[:, 0] * term.effect_variance[0] ** 0.5
    effect_precision = 1 + (loadings**2 / total_variance).sum(-1, keepdims=True)
    effect_mean = (loadings * means / total_variance).sum(-1, keepdims=True) / effect_precision
    deviance = (
        (counts - 1) * np.log(residual_variance)
        + within_squares / residual_variance
        + np.log(total_variance)
        + means**2 / total_variance
    ).sum(-1) + (np.log(effect_precision) - effect_precision * effect_mean**2)[..., 0]
    log_priors = [
        stats.betaprime(prior.a, prior.b, scale=prior.scale).logpdf(np.exp(GRID)) + GRID
        for prior in (model.hyperpriors[site] for site in SITES)
    ]
    weights = special.softmax(np.add.outer(*log_priors) - deviance / 2)

    shrinkage = 1 - deviation_variance / total_variance
    conditional_mean = means + shrinkage * (loadings * effect_mean - means)
    conditional_variance = shrinkage * deviation_variance
    conditional_variance += (shrinkage * loadings) ** 2 / effect_precision
    mean = np.tensordot(weights, conditional_mean)
    variance = np.tensordot(weights, conditional_variance + (conditional_mean - mean) ** 2)
    return ExactPosterior(weights, term.loc + mean, variance**0.5)


def compute_quantile_errors(intercept_sd, levels):
    """Return the exact normal score of each approximate quantile minus that of its level."""
    model, arguments = build_one_way_problem(intercept_sd)
    result = fit_em(InferenceProblem.from_model(model, build_dataset(arguments)), EMConfig(1e-10))
    samples = HyperparameterPosterior.from_em_result(result).sample()
    weights = integrate_posterior(intercept_sd).weights
    exact_levels = [
        np.interp(np.log(np.quantile(samples[site], levels)), GRID, mass.cumsum() - mass / 2)
        for site, mass in zip(SITES, (weights.sum(1), weights.sum(0)), strict=True)
    ]
    return stats.norm.ppf(exact_levels) - stats.norm.ppf(levels)


@cache
def fit_one_way_problem(intercept_sd):
    model, arguments = build_one_way_problem(intercept_sd)
    return fit(GMGIG.from_spec(model.spec, model.hyperparameters), **arguments, progress=False)


@pytest.mark.parametrize("intercept_sd", INTERCEPT_SDS)
def test_medians_and_upper_quantiles_match_quadrature(intercept_sd):
    errors = compute_quantile_errors(intercept_sd, [0.5, 0.95])
    assert np.abs(errors).max() < MAX_NORMAL_SCORE_ERROR


@pytest.mark.parametrize("intercept_sd", CASES_WITH_LOWER_TAIL)
def test_lower_quantiles_match_quadrature(intercept_sd):
    assert np.abs(compute_quantile_errors(intercept_sd, [0.05])).max() < MAX_NORMAL_SCORE_ERROR


@pytest.mark.parametrize("intercept_sd", CASES_WITH_LOWER_TAIL)
def test_intercept_means_match_quadrature(intercept_sd):
    exact = integrate_posterior(intercept_sd)
    errors = fit_one_way_problem(intercept_sd).intercept - exact.intercept_mean
    assert np.abs(errors / exact.intercept_sd).max() < 0.1


@pytest.mark.parametrize("intercept_sd", INTERCEPT_SDS)
def test_intercept_sds_match_quadrature(intercept_sd):
    _, sds = fit_one_way_problem(intercept_sd).result.moments.compute_coefficient_sds()
    assert_allclose(sds, integrate_posterior(intercept_sd).intercept_sd, rtol=0.1)
