"""The tests of benchmarks/exactness.py, on some problems with fewer replicates."""

from functools import cache

import jax
import numpy as np
import pytest

from gmgig_ppl.inference.mcmc.gibbs import _KEY_NAMES, ChainState
from gmgig_ppl.inference.mcmc.hyperparameter_moves import PriorVariables
from gmgig_ppl.linalg import Diagonal
from tests.oracles.exactness import (
    MAX_Z_SCORE,
    Experiment,
    compute_calibration_z_scores,
    compute_geweke_z_scores,
)
from tests.oracles.monte_carlo import compute_max_abs

pytestmark = pytest.mark.usefixtures("x64")


@cache
def build_experiment(name="tied"):
    return Experiment(name, prior_sample_count=4000 if name == "tied" else 10_000)


@pytest.mark.parametrize("extra_dof", [False, True])
def test_geweke_test_fails_only_with_extra_degree_of_freedom(extra_dof):
    z_scores = compute_geweke_z_scores(
        build_experiment(), chain_count=50, sweep_count=20, extra_dof=extra_dof
    )
    assert np.isfinite(z_scores).all()
    assert (compute_max_abs(z_scores) > MAX_Z_SCORE) == extra_dof


@pytest.mark.parametrize("extra_dof", [False, True])
def test_calibration_fails_only_with_extra_degree_of_freedom(extra_dof):
    z_scores = compute_calibration_z_scores(
        build_experiment(), replicate_count=250, extra_dof=extra_dof
    )
    assert np.isfinite(z_scores).all()
    assert (compute_max_abs(z_scores) > MAX_Z_SCORE) == extra_dof


@pytest.mark.slow
@pytest.mark.parametrize("extra_dof", [False, True])
# The squares of the tied model's log multipliers are too skewed for the mean of 100 to be normal.
@pytest.mark.parametrize(("name", "chain_count"), [("grouped", 100), ("tied_multipliers", 400)])
def test_geweke_test_of_hyperparameters_fails_only_with_extra_degree_of_freedom(
    name, chain_count, extra_dof
):
    z_scores = compute_geweke_z_scores(
        build_experiment(name), chain_count=chain_count, sweep_count=15, extra_dof=extra_dof
    )
    assert (compute_max_abs(z_scores) > MAX_Z_SCORE) == extra_dof


@pytest.mark.slow
@pytest.mark.parametrize("extra_dof", [False, True])
def test_geweke_test_of_horseshoe_fails_only_with_extra_degree_of_freedom(extra_dof):
    z_scores = compute_geweke_z_scores(
        build_experiment("horseshoe"), chain_count=100, sweep_count=15, extra_dof=extra_dof
    )
    assert (compute_max_abs(z_scores) > MAX_Z_SCORE) == extra_dof


@pytest.mark.slow
def test_multipliers_of_fixed_covariances_are_drawn_sequentially():
    """Their conditionals depend on each other, so a simultaneous draw changes their covariance."""
    experiment = build_experiment("fixed_multipliers")
    samples = experiment.prior_samples
    kernel = experiment.kernel
    problem = kernel.problem
    design = problem.design
    intercepts = samples["mu"] + samples["W"] @ design.feature_mean - design.intercept_loc
    theta = np.dstack([samples["W"], intercepts])
    effects = problem.index.assemble_effects(samples, (len(theta),))
    residuals = samples["Y"] - experiment.X @ samples["W"].mT - samples["mu"][:, None]
    multipliers = {name: samples[name] for name in problem.prior.hyperpriors}

    def draw_multipliers(key, multipliers, V, theta, effects, residual_squares):
        covariances = problem.prior.with_hyperparameters(multipliers).complete_covariances({})
        variables = PriorVariables(multipliers, covariances, V)
        state = ChainState(variables, theta, effects, {}, {}, np.array(0), key)
        keys = dict(zip(_KEY_NAMES, jax.random.split(key, len(_KEY_NAMES)), strict=True))
        state = kernel._update_covariances(keys, state, Diagonal(residual_squares))
        return state.variables.hyperparameters

    def compute_log_products(values):
        logs = np.log(np.column_stack([values[name] for name in multipliers]))
        rows, columns = np.triu_indices(logs.shape[1])
        return np.hstack([logs, logs[:, rows] * logs[:, columns]])

    keys = jax.random.split(jax.random.key(3), len(theta))
    draws = jax.jit(jax.vmap(draw_multipliers))(
        keys, multipliers, samples["V"], theta, effects, (residuals**2).sum(1)
    )
    changes = compute_log_products(draws) - compute_log_products(multipliers)
    z_scores = changes.mean(0) / changes.std(0) * len(changes) ** 0.5
    assert compute_max_abs(z_scores) < MAX_Z_SCORE


def test_oracle_rejects_nan_z_score():
    with pytest.raises(AssertionError, match="finite"):
        compute_max_abs(np.array([1.0, np.nan]))


def test_oracle_rejects_nan_sample():
    experiment = build_experiment()
    samples = experiment.prior_samples | {"V": np.nan * experiment.prior_samples["V"]}
    with pytest.raises(AssertionError, match="finite"):
        experiment.compute_statistics(samples, samples["Y"])
