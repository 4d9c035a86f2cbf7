"""A fixed point of `em_step` is a stationary point of its objective in every hyperparameter."""

from dataclasses import replace
from functools import cache

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmgig_ppl import GMGIG
from gmgig_ppl.data.task_features import TaskFeatures
from gmgig_ppl.inference.em.optimization import EMConfig, run_em
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.step import em_step
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, SLOPE_PRIOR_DOF
from tests.inference.small_problems import build_dataset, build_initial_problem

pytestmark = pytest.mark.usefixtures("x64")

ROW_COUNT = 30
TASK_COUNT = 12
FEATURE_COUNT = 8
MAX_ITERATIONS = 500
STEP_SIZE = 1e-5
MAX_STATIONARY_DERIVATIVE = 1e-4

FIXED_STRUCTURES = {"task_cov": "fixed", "feature_cov": "fixed"}
# The options and the layout of the data.
CASES = {
    "full_residuals": ({}, "wide"),
    "fixed_structures": (FIXED_STRUCTURES | {"residual_cov": "fixed"}, "wide"),
    "fixed_structures_and_sigma": (FIXED_STRUCTURES | {"sigma": 2.0}, "wide"),
    "tied_full": ({"residual_cov": "tied"}, "wide"),
    "tied_diagonal": ({"task_cov": "diagonal", "residual_cov": "tied"}, "wide"),
    "fixed_sigma": ({"sigma": 2.0}, "wide"),
    "fixed_kappa2": ({"kappa2": 0.5}, "wide"),
    "nonzero_Z0": ({"Z0": 0.5, "kappa2": 1.0}, "wide"),
    "nonzero_Z0_estimated_kappa2": ({"Z0": 0.5}, "wide"),
    "nonzero_V0": ({"V0": 0.5}, "wide"),
    "given_task_cov": ({"task_cov": dist.InverseGamma(3.0, 2.0)}, "wide"),
    "grouped": ({"common": [0], "mean_features": False}, "long"),
    "grouped_tied": ({"residual_cov": "tied", "mean_features": False}, "long"),
    "grouped_fixed_sigma": ({"sigma": 2.0, "mean_features": False}, "long"),
    "grouped_mean_field": ({"mean_field": True, "mean_features": False}, "long"),
    "bernoulli": ({"rank": 0, "likelihood": "bernoulli"}, "wide"),
    "student_t": ({"rank": 0, "likelihood": "student_t"}, "wide"),
}


@cache
def find_fixed_point(name):
    """Return the problem and the state, for data in which every effect is present."""
    options, layout = CASES[name]
    model = GMGIG(**{"rank": 1} | options)
    rng = np.random.default_rng(0)
    covariate = np.linspace(-1, 1, TASK_COUNT)
    loadings = np.column_stack([np.ones(TASK_COUNT), covariate, (-1.0) ** np.arange(TASK_COUNT)])
    W = loadings @ rng.normal(size=(3, FEATURE_COUNT))
    W += 0.4 * rng.normal(size=W.shape)
    intercepts = 4 * covariate + rng.normal(size=TASK_COUNT)
    X = rng.normal(size=(ROW_COUNT, FEATURE_COUNT))
    Y = X @ W.T + intercepts + 2 * rng.normal(size=(ROW_COUNT, TASK_COUNT))
    arguments = {"X": X, "Y": Y if model.spec.family.has_scale else 1.0 * (Y > 0)}
    if layout == "long":
        task = np.tile(np.arange(TASK_COUNT), ROW_COUNT)
        arguments = {"X": X.repeat(TASK_COUNT, 0), "Y": Y.ravel(), "task": task}
    task_features = TaskFeatures(covariate[:, None], ("covariate",))
    _, problem = build_initial_problem(model, build_dataset(arguments), task_features)
    # The default jitter is too small for an error in its gradient to be detected.
    jitter = np.full(TASK_COUNT, 2.0 * model.spec.family.has_scale)
    problem = replace(problem, residual_jitter=jitter)

    state = EMState.from_problem(problem)._replace(V=loadings[:, 2 : 2 + model.rank])
    state = run_em(problem, state, EMConfig(tolerance=1e-12)).state
    # Anderson acceleration rejects a lower objective, so it could stop short of a fixed point.
    for _ in range(MAX_ITERATIONS):
        previous_vector = state.to_vector(problem)
        state = em_step(problem, state)[1]
        if np.abs(state.to_vector(problem) - previous_vector).max() < 1e-7:
            return problem, state
    raise AssertionError(f"The iteration for {name!r} did not converge in {MAX_ITERATIONS} steps.")


def shift_coordinate(problem, state, name, index, change):
    """Return `state` with one coordinate of a hyperparameter increased by `change`."""
    values = np.array(state.hyperparameters[name])
    values.flat[index] += change
    # The parameter of a fixed covariance is its value, which includes its multiplier.
    parameters = {
        site: parameter.scale(np.exp(change))
        if COVARIANCE_MULTIPLIERS[site] == name and not problem.prior.covariances[site].is_random
        else parameter
        for site, parameter in state.covariance_parameters.items()
    }
    return state._replace(
        covariance_parameters=parameters, hyperparameters=state.hyperparameters | {name: values}
    )


def estimate_derivative(problem, state, name, index):
    forward = em_step(problem, shift_coordinate(problem, state, name, index, STEP_SIZE))[0]
    backward = em_step(problem, shift_coordinate(problem, state, name, index, -STEP_SIZE))[0]
    return (forward - backward) / (2 * STEP_SIZE)


def test_cases_cover_every_hyperparameter():
    priors = [find_fixed_point(name)[0].prior for name in CASES]
    sites = ("Sigma", "Omega", "R", "m", "B", "Z", "mu", "mu_effects")
    expected = {"mu_slopes", *(f"{site}_multiplier" for site in sites)}
    assert {name for prior in priors for name in prior.hyperpriors} == expected
    assert {prior.signal_site for prior in priors} == {"Sigma", "Omega", None}


@pytest.mark.parametrize("case", CASES)
def test_fixed_point_is_maximum_in_each_hyperparameter(case):
    problem, state = find_fixed_point(case)
    for name, values in state.hyperparameters.items():
        for index in range(np.size(values)):
            derivative = estimate_derivative(problem, state, name, index)
            assert abs(derivative) < MAX_STATIONARY_DERIVATIVE, name
            perturbed = shift_coordinate(problem, state, name, index, 0.5)
            assert estimate_derivative(problem, perturbed, name, index) < -1e-2, name


@pytest.mark.parametrize("case", CASES)
def test_fixed_point_is_stationary_in_each_variance(case):
    problem, state = find_fixed_point(case)
    parameters = state.covariance_parameters
    rng = np.random.default_rng(0)
    for site, prior in problem.prior.covariances.items():
        scales = np.exp(STEP_SIZE * rng.normal(size=prior.size))
        if prior.is_random:
            objectives = []
            for axis_scales in (scales, 1 / scales):
                changed = parameters | {site: parameters[site].scale_axes(axis_scales)}
                changed_state = state._replace(covariance_parameters=changed)
                objectives.append(em_step(problem, changed_state)[0])
            assert np.ptp(objectives) / (2 * STEP_SIZE) < MAX_STATIONARY_DERIVATIVE, site
        else:
            multipliers = problem.prior.constrain(state.hyperparameters)
            expected = prior.center.diagonal() * multipliers.get(COVARIANCE_MULTIPLIERS[site], 1)
            assert_allclose(parameters[site].diagonal(), expected, rtol=1e-5)


def test_objective_is_elbo_plus_hyperprior_minus_jitter_penalty():
    problem, state = find_fixed_point("grouped")
    values = problem.prior.constrain(state.hyperparameters)
    prior = replace(problem.prior.with_hyperparameters(values), hyperpriors={})
    conditional_problem = replace(problem, prior=prior, residual_jitter=None)
    expected = em_step(conditional_problem, state._replace(hyperparameters={}))[0]
    expected -= (problem.residual_jitter / state.covariance_parameters["R"].diagonal()).sum() / 2
    for name, hyperprior in problem.prior.hyperpriors.items():
        standardized = values[name] / hyperprior.scale
        if name == "mu_slopes":
            expected += stats.t(SLOPE_PRIOR_DOF).logpdf(standardized).sum()
        else:
            log_density = stats.betaprime(hyperprior.a, hyperprior.b).logpdf(standardized)
            expected += (log_density + np.log(standardized)).sum()
    assert_allclose(em_step(problem, state)[0], expected, rtol=1e-10)
