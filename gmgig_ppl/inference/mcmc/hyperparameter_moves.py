"""The Gibbs sampler's moves of the hyperparameters.

Given θ, each variance has a GIG conditional, which mixes slowly if the variance is near 0. Given z,
the likelihood determines it, which mixes slowly if it is large. The sampler interweaves the two
(Yu and Meng, 2011).
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference import hyperparameter_conditionals as conditionals
from gmgig_ppl.inference import nuts_transition
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.likelihoods.gaussian import GaussianLikelihood
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, CenteredPrior, CovarianceStatistics
from gmgig_ppl.model.gig_kernel import GIGKernel
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    INTERCEPT_MULTIPLIER,
    INTERCEPT_SLOPES,
    RESIDUAL_MULTIPLIER,
    ScalePrior,
    SlopePrior,
)

_TARGET_ACCEPT_PROB = 0.8
_EXCHANGE_STEP_SIZE = 2.0


class PriorVariables(NamedTuple):
    """The variables that determine the prior of θ and C."""

    hyperparameters: dict[str, Array]  # the value of each site
    covariances: dict[str, Covariance]  # by site, including the fixed ones
    V: Array

    def condition(self, prior: Prior) -> tuple[Prior, CoefficientPrior]:
        """Return `prior` given the hyperparameters, and the prior of the coefficients."""
        prior = prior.with_hyperparameters(self.hyperparameters)
        return prior, CoefficientPrior.from_covariances(prior, self.covariances, self.V)

    def scale_covariances(self, prior: Prior, factors: Mapping[str, Scalar]) -> "PriorVariables":
        """Multiply these covariances by `factors`, and V − V₀ by the root of Σ's."""
        scaled = {site: self.covariances[site].scale(factor) for site, factor in factors.items()}
        V = prior.V0 + (self.V - prior.V0) * factors.get("Sigma", 1.0) ** 0.5
        return self._replace(covariances=self.covariances | scaled, V=V)

    def scale_multipliers(self, factors: Mapping[str, Scalar]) -> "PriorVariables":
        scaled = {name: self.hyperparameters[name] * factor for name, factor in factors.items()}
        return self._replace(hyperparameters=self.hyperparameters | scaled)


def get_noncentered_shapes(prior: Prior, sites: Collection[str]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of these hyperparameters, and of an Ω with a scale mixture prior."""
    shapes = {name: prior.hyperpriors[name].shape for name in sites}
    feature_prior = prior.covariances["Omega"]
    if isinstance(feature_prior, BetaPrimePrior) or feature_prior.selects_features:
        shapes["Omega"] = (prior.shrunk_count,)
    return shapes


def move_noncentered(
    key: Array,
    prior: Prior,
    sites: Collection[str],
    variables: PriorVariables,
    z: Array,
    compute_log_likelihood: Callable[[Array, Covariance], Scalar],
    nuts_state: NUTSState,
    config: NUTSConfig,
) -> tuple[PriorVariables, NUTSState]:
    """Take a Hamiltonian step on `get_noncentered_shapes`, with z and each G / multiplier constant.

    Args:
        key: A random key.
        prior: Not conditioned on the hyperparameters.
        sites: The hyperparameters to move.
        variables: Their current values.
        z: The current draw.
        compute_log_likelihood: A function of θ and R.
        nuts_state: The adaptation of this move.
        config: The iteration.
    """
    coordinates = {
        name: prior.hyperpriors[name].unconstrain(variables.hyperparameters[name]) for name in sites
    }
    feature_prior = prior.with_hyperparameters(variables.hyperparameters).covariances["Omega"]

    def displace(changes: dict[str, Array]) -> tuple[PriorVariables, Scalar]:
        """Return the new variables, and their log prior density up to a constant."""
        moved = {name: coordinates[name] + changes[name] for name in sites}
        log_density = sum(
            prior.hyperpriors[name].compute_log_density(moved[name]) for name in sites
        )
        result = variables._replace(
            hyperparameters=variables.hyperparameters | prior.constrain(moved)
        )
        if "Omega" in changes:
            result = result.scale_covariances(prior, {"Omega": jnp.exp(changes["Omega"])})
            log_variances = jnp.log(result.covariances["Omega"].diagonal())
            log_density += feature_prior.compute_log_kernel(log_variances).sum()
        factors = {
            site: jnp.exp(changes[name])
            for site in prior.covariances
            if (name := COVARIANCE_MULTIPLIERS[site]) in changes
        }
        return result.scale_covariances(prior, factors), log_density

    def compute_potential(changes: dict[str, Array]) -> Array:
        moved, log_density = displace(changes)
        conditioned, coefficient_prior = moved.condition(prior)
        residual_cov = conditioned.get_residual_covariance(moved.covariances)
        return -jnp.asarray(
            log_density + compute_log_likelihood(coefficient_prior.compute_theta(z), residual_cov)
        )

    origin: dict[str, Array] = {
        name: jnp.zeros(shape) for name, shape in get_noncentered_shapes(prior, sites).items()
    }
    task_multiplier = COVARIANCE_MULTIPLIERS["Sigma"]
    if prior.residual_site == "Sigma" and {task_multiplier, RESIDUAL_MULTIPLIER} <= set(sites):
        # The data determine σ²Σ, so the Hamiltonian steps are too short to leave a Σ near 0.
        key, step_key, accept_key = jax.random.split(key, 3)
        step = _EXCHANGE_STEP_SIZE * jax.random.normal(step_key)
        proposal = origin | {task_multiplier: step, RESIDUAL_MULTIPLIER: -step}
        log_ratio = compute_potential(origin) - compute_potential(proposal)
        step *= jnp.log(jax.random.uniform(accept_key)) < log_ratio
        origin |= {task_multiplier: step, RESIDUAL_MULTIPLIER: -step}
    config = config._replace(target_accept_prob=jnp.asarray(_TARGET_ACCEPT_PROB))
    changes, nuts_state = nuts_transition.step_fixed_length(
        key, compute_potential, origin, nuts_state, config
    )
    return displace(changes)[0], nuts_state


def exchange_residual_variance(
    key: Array,
    prior: Prior,
    likelihood: GaussianLikelihood,
    variables: PriorVariables,
    theta: Array,
    z: Array,
) -> PriorVariables:
    """Take a Metropolis step that moves variance between R and the intercepts, at a constant sum.

    With one row per task only that sum is identified, and no other move travels far along it. The
    intercepts are integrated out, so the caller must draw them next.

    Args:
        key: A random key.
        prior: Not conditioned on the hyperparameters. Its R is diagonal.
        likelihood: Of tasks with their own rows.
        variables: The current values.
        theta: The current draw.
        z: The same draw under `variables`.
    """
    d, P = theta.shape
    scales = prior.with_hyperparameters(variables.hyperparameters).deviation_scale[:, -1]
    theta = theta - (scales * z[:d, -1])[:, None] * (np.arange(P) == P - 1)

    def evaluate(factors: dict[str, Scalar]) -> Array:
        residual_cov = variables.covariances["R"].scale(factors[RESIDUAL_MULTIPLIER])
        variances = factors[INTERCEPT_MULTIPLIER] * scales**2
        gradient = likelihood.compute_gradient(theta, residual_cov)[:, -1]
        shrinkage = (
            1 + variances * likelihood.compute_precision(residual_cov).get_task_blocks()[:, -1, -1]
        )
        integral = (variances * gradient**2 / shrinkage - jnp.log(shrinkage)).sum() / 2
        log_prior = sum(
            prior.hyperpriors[name].compute_log_density(
                jnp.log(variables.hyperparameters[name] * factor)
            )
            for name, factor in factors.items()
        )
        return likelihood.compute_log_likelihood(theta, residual_cov) + integral + log_prior

    # A symmetric step in the log of the ratio. The map from both logs to it has a unit Jacobian.
    step_key, accept_key = jax.random.split(key)
    change = jnp.exp(_EXCHANGE_STEP_SIZE * jax.random.normal(step_key))
    ratio = (scales**2).mean() / variables.covariances["R"].diagonal().mean()
    factor = (1 + ratio) / (1 + change * ratio)
    factors: dict[str, Scalar] = {
        RESIDUAL_MULTIPLIER: factor,
        INTERCEPT_MULTIPLIER: change * factor,
    }
    log_ratio = evaluate(factors) - evaluate(dict.fromkeys(factors, 1.0))
    is_accepted = jnp.log(jax.random.uniform(accept_key)) < log_ratio
    factors = {name: jnp.where(is_accepted, value, 1.0) for name, value in factors.items()}
    return variables.scale_multipliers(factors).scale_covariances(
        prior, {"R": factors[RESIDUAL_MULTIPLIER]}
    )


def draw_intercept_slopes(
    key: Array, prior: Prior, coefficient_prior: CoefficientPrior, z: Array
) -> Array:
    """Draw γ given θ, through the normal scale mixture of its prior."""
    hyperprior = prior.hyperpriors[INTERCEPT_SLOPES]
    assert isinstance(hyperprior, SlopePrior)
    assert prior.intercept_slopes is not None
    precision_key, noise_key = jax.random.split(key)
    precision = hyperprior.compute_precision_conditional(prior.intercept_slopes).draw(precision_key)
    regression = conditionals.SlopeRegression.from_coefficients(coefficient_prior, z)
    factor = linalg.inverse_cholesky(regression.compute_precision(1.0, precision))
    gradient = regression.residuals @ regression.design - precision * prior.intercept_slopes
    noise = jax.random.normal(noise_key, gradient.shape)
    return prior.intercept_slopes + factor @ (gradient @ factor + noise)


def draw_multipliers(
    key: Array, prior: Prior, variables: PriorVariables, likelihoods: Mapping[str, GIGKernel]
) -> tuple[PriorVariables, dict[str, Array]]:
    """Draw each multiplier in `likelihoods` from its GIG conditional.

    Returns:
        The new variables, and the draws of the rate in each prior's gamma mixture.
    """
    rate_key, factor_key = jax.random.split(key)
    values = variables.hyperparameters
    priors = {name: _get_scale_prior(prior, name) for name in likelihoods}
    rates = _draw_all(
        rate_key, {name: priors[name].compute_rate_conditional(values[name]) for name in priors}
    )
    kernels = {
        name: priors[name]
        .compute_conditional_kernel(values[name], rates[name])
        .multiply(likelihood)
        for name, likelihood in likelihoods.items()
    }
    variables = variables.scale_multipliers(_draw_all(factor_key, kernels))
    conditioned = prior.with_hyperparameters(variables.hyperparameters)
    return variables._replace(
        covariances=conditioned.complete_covariances(variables.covariances)
    ), rates


def transfer_scale(
    key: Array,
    prior: Prior,
    variables: PriorVariables,
    rates: Mapping[str, Array],
    statistics: CovarianceStatistics,
) -> tuple[PriorVariables, Array]:
    """Draw r in Σ → rΣ and Ω → Ω/r, given the `rates` of `draw_multipliers` and Ω's `statistics`.

    Returns:
        The new variables and r. The caller divides Z by √r.
    """
    powers = conditionals.get_transfer_powers(prior)
    values = variables.hyperparameters
    kernels = {
        name: _get_scale_prior(prior, name).compute_conditional_kernel(values[name], rates[name])
        for name in powers
    }
    feature_prior = prior.covariances["Omega"]
    assert isinstance(feature_prior, CenteredPrior)
    key, rate_key = jax.random.split(key)
    Omega = variables.covariances["Omega"]
    likelihood = feature_prior.compute_scale_likelihood(Omega, statistics, rate_key)
    factor = likelihood.multiply(conditionals.combine_kernels(kernels, powers)).draw(key)
    variables = variables.scale_multipliers({name: factor ** powers[name] for name in powers})
    return variables.scale_covariances(prior, {"Sigma": factor, "Omega": 1 / factor}), factor


def _get_scale_prior(prior: Prior, name: str) -> ScalePrior:
    hyperprior = prior.hyperpriors[name]
    assert isinstance(hyperprior, ScalePrior)
    return hyperprior


def _draw_all(key: Array, kernels: Mapping[str, GIGKernel]) -> dict[str, Array]:
    """Draw from all kernels in one call, which is compiled once."""
    broadcast = {name: jnp.broadcast_arrays(*kernel) for name, kernel in kernels.items()}
    fields = [
        ravel_pytree({name: values[index] * np.ones(()) for name, values in broadcast.items()})
        for index in range(len(GIGKernel._fields))
    ]
    unravel = fields[0][1]
    return unravel(jnp.asarray(GIGKernel(*(flat for flat, _ in fields)).draw(key)))
