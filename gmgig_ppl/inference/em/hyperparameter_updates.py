"""The updates of the hyperparameters. A fixed point maximizes the ELBO plus their log density.

Each step multiplies a variance by the mode of its `GIGKernel`. A covariance moves together with the
center of its prior, because a strong prior would otherwise let neither of them move.
"""

from collections.abc import Mapping

import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array, Scalar, get_array_namespace
from gmgig_ppl.inference import hyperparameter_conditionals as conditionals
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.updates import CoefficientPosterior, compute_latent_mean_penalty
from gmgig_ppl.inference.hyperparameter_conditionals import EffectiveDof, SlopeRegression
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.covariance_priors import CenteredPrior, CovarianceStatistics
from gmgig_ppl.model.gig_kernel import GIGKernel
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    INTERCEPT_MULTIPLIER,
    INTERCEPT_SLOPES,
    LATENT_MULTIPLIER,
    RESIDUAL_MULTIPLIER,
    ScalePrior,
)

# Up to three variances can explain the same spread, and all step at once.
_SCORING_DAMPING = 3.0
_TINY = 1e-30


def compute_hyperprior_log_density(prior: Prior, state: EMState) -> Scalar:
    coordinates = state.hyperparameters
    return sum(
        prior.hyperpriors[name].compute_log_density(coordinates[name]) for name in coordinates
    )


def update_hyperparameters(
    problem: InferenceProblem,
    old_state: EMState,
    state: EMState,
    coefficients: CoefficientPosterior,
    statistics: Mapping[str, CovarianceStatistics],
) -> EMState:
    """Return `state`, which has had the other updates, with the hyperparameters' steps.

    Args:
        problem: With the prior conditional on the hyperparameters of `old_state`.
        old_state: The state that `coefficients` and `statistics` are optimal for.
        state: The result of the other updates.
        coefficients: The optimal q(θ, C).
        statistics: Of the covariances, by site.
    """
    prior = problem.prior
    xp = get_array_namespace(coefficients.z)
    values = prior.constrain(old_state.hyperparameters)
    prior_kernels = {
        name: hyperprior.compute_tangent_kernel(values[name])
        for name, hyperprior in prior.hyperpriors.items()
        if isinstance(hyperprior, ScalePrior)
    }
    likelihoods = conditionals.compute_effect_likelihoods(
        prior, coefficients.prior, coefficients.z, coefficients.traces
    )
    if INTERCEPT_MULTIPLIER in values:
        dof = EffectiveDof.from_traces(coefficients.traces).intercept[: prior.task_count]
        squared_norm = likelihoods[INTERCEPT_MULTIPLIER].psi
        likelihoods[INTERCEPT_MULTIPLIER] = _accelerate(
            squared_norm, dof.sum(), dof @ dof / (dof.sum() + _TINY)
        )
    if RESIDUAL_MULTIPLIER in values:
        likelihoods[RESIDUAL_MULTIPLIER] = compute_residual_likelihood(problem, coefficients)
    steps = {
        name: likelihood.multiply(prior_kernels[name]).compute_step()
        for name, likelihood in likelihoods.items()
    }
    signal_step: Scalar = 1.0
    if prior.signal_site:
        signal_kernel = _compute_signal_kernel(prior, coefficients, old_state.V_cov, prior_kernels)
        signal_step = signal_kernel.compute_step()

    # Each center takes its optimal factor, given q of its covariance.
    parameters = dict(state.covariance_parameters)
    center_steps: dict[str, Scalar] = {}
    for site, covariance in prior.covariances.items():
        if (name := COVARIANCE_MULTIPLIERS[site]) in values:
            assert isinstance(covariance, CenteredPrior)
            likelihood = covariance.compute_scale_likelihood(parameters[site], statistics[site])
            center_steps[site] = likelihood.multiply(prior_kernels[name]).compute_step()
            if not covariance.is_random:
                parameters[site] = parameters[site].scale(center_steps[site])

    def compute_growth(site: str) -> Scalar:
        return _compute_scale_ratio(parameters[site], old_state.covariance_parameters[site])

    # The factor by which each covariance's scale changes in this iteration.
    growths: dict[str, Scalar] = {}
    if "R" in center_steps:
        growths["R"] = steps[RESIDUAL_MULTIPLIER]
    if prior.signal_site:
        growths[prior.signal_site] = signal_step
    if powers := conditionals.get_transfer_powers(prior):
        feature_prior = prior.covariances["Omega"]
        assert isinstance(feature_prior, CenteredPrior)
        likelihood = feature_prior.compute_scale_likelihood(
            parameters["Omega"], statistics["Omega"]
        )
        transfer = likelihood.multiply(conditionals.combine_kernels(prior_kernels, powers))
        growths["Omega"] = compute_growth("Omega") / transfer.compute_step()
        growths["Sigma"] = signal_step / growths["Omega"]

    for site, growth in growths.items():
        correction = growth / compute_growth(site)
        parameters[site] = parameters[site].scale(correction)
        center_steps[site] = center_steps.get(site, 1.0) * correction
        for name in conditionals.list_relative_multipliers(prior, site):
            steps[name] = steps[name] / growth
    steps |= {COVARIANCE_MULTIPLIERS[site]: step for site, step in center_steps.items()}
    V_cov = state.V_cov
    if LATENT_MULTIPLIER in steps:
        steps[LATENT_MULTIPLIER] = steps[LATENT_MULTIPLIER] / xp.where(
            prior.kappa2 > 0, signal_step, 1
        )
        V_cov = V_cov * signal_step

    changes = {name: xp.log(step) for name, step in steps.items()}
    if INTERCEPT_SLOPES in values:
        changes[INTERCEPT_SLOPES] = _compute_slope_step(prior, old_state, coefficients)
    return state._replace(
        covariance_parameters=parameters,
        V=state.V * growths.get("Sigma", 1.0) ** 0.5,
        V_cov=V_cov,
        hyperparameters={name: old_state.hyperparameters[name] + changes[name] for name in values},
    )


def compute_residual_likelihood(
    problem: InferenceProblem, coefficients: CoefficientPosterior
) -> GIGKernel:
    """Return the likelihood of a factor of R."""
    total_dof = conditionals.compute_total_dof(coefficients.traces)
    precision = coefficients.residual_cov.inverse()
    # E[rᵀR⁻¹r] exceeds its value at E[θ] by `total_dof`.
    squared_norm = precision.trace_product(coefficients.likelihood.residual_scatter) - total_dof
    return GIGKernel.from_normals(squared_norm, problem.cell_count - total_dof)


def _compute_signal_kernel(
    prior: Prior,
    coefficients: CoefficientPosterior,
    V_cov: Array,
    prior_kernels: Mapping[str, GIGKernel],
) -> GIGKernel:
    """Return the kernel of a factor of Σ ⊗ Ω that leaves every other estimated variance alone."""
    assert prior.signal_site is not None
    d = prior.task_count
    norms = (coefficients.z[:, : prior.shrunk_count] ** 2).sum(1)
    dof = EffectiveDof.from_traces(coefficients.traces).shrunk
    squared_norm = norms[:d].sum()
    rows, columns = np.indices(coefficients.z.shape, sparse=True)
    deviations = coefficients.z * ((rows < d) & (columns < prior.shrunk_count))
    posterior_norm = (coefficients.solver.apply_factor_transpose(deviations) ** 2).sum()
    kernel = _accelerate(squared_norm, dof[:d].sum(), 1 - posterior_norm / (squared_norm + _TINY))
    powers = {COVARIANCE_MULTIPLIERS[prior.signal_site]: 1}
    powers |= dict.fromkeys(conditionals.list_relative_multipliers(prior, prior.signal_site), -1)
    if LATENT_MULTIPLIER in prior.hyperpriors:
        powers[LATENT_MULTIPLIER] = -1
        # The factor also multiplies V_cov, which changes KL(q(V) ‖ p) in proportion to V's dof.
        loading_dof = d * ((prior.kappa2 > 0) * (1 - V_cov.diagonal() / prior.kappa1)).sum()
        kernel = kernel.multiply(GIGKernel(nu=loading_dof / 2))
    else:
        latent = slice(d + coefficients.prior.latent_effects.start, None)
        squared_norm = norms[latent].sum() + 2 * compute_latent_mean_penalty(prior, coefficients)
        kernel = kernel.multiply(GIGKernel.from_normals(squared_norm, dof[latent].sum()))
    return kernel.multiply(conditionals.combine_kernels(prior_kernels, powers))


def _accelerate(squared_norm: Scalar, dof: Scalar, reliability: Scalar) -> GIGKernel:
    """Return a kernel whose step approaches Fisher scoring.

    MacKay's step is too short by the factor `reliability`, the variance's share in the variance of
    its estimates. A variance near 0 would otherwise stay there.
    """
    bounded = get_array_namespace(reliability).clip(_SCORING_DAMPING * reliability, 0, 1)
    return GIGKernel.from_noisy_normals(squared_norm, dof, bounded)


def _compute_scale_ratio(covariance: Covariance, other: Covariance) -> Scalar:
    """Return the ratio of the geometric means of the variances."""
    log_ratios = get_array_namespace(covariance.diagonal()).log(
        covariance.diagonal() / other.diagonal()
    )
    return get_array_namespace(log_ratios).exp(log_ratios.sum() / max(covariance.size, 1))


def _compute_slope_step(prior: Prior, state: EMState, coefficients: CoefficientPosterior) -> Array:
    """Return a Newton step in the coordinates of γ, with an approximate Fisher information."""
    hyperprior = prior.hyperpriors[INTERCEPT_SLOPES]
    traces = coefficients.traces
    assert traces.intercept_slopes is not None
    assert prior.intercept_slopes is not None
    regression = SlopeRegression.from_coefficients(coefficients.prior, coefficients.z)
    prior_precision = hyperprior.compute_curvature(state.hyperparameters[INTERCEPT_SLOPES])
    prior_precision = prior_precision / hyperprior.scale**2
    gradient = (
        regression.residuals @ regression.design
        + traces.intercept_slopes / prior.deviation_scale[0, -1]
        - prior_precision * prior.intercept_slopes
    )
    weights = EffectiveDof.from_traces(traces).intercept[: prior.task_count]
    factor = linalg.inverse_cholesky(regression.compute_precision(weights, prior_precision))
    return factor @ (gradient @ factor) / hyperprior.scale
