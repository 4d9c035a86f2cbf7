"""The updates of one EM iteration. A fixed point of each is a stationary point of one objective.

    q = q(θ, C) q(V) q(Σ) q(Ω) q(R)
    ELBO = E_q[log p(Y | θ, R)] − KL(q ‖ p)

`compute_elbo` evaluates the ELBO up to `compute_elbo_constant`. The updates of q(θ, C) and q(V) are
exact maximizers. The covariances are updated simultaneously, and a likelihood's pseudo-observations
take one fixed-point step, so an iteration can lower the ELBO. `AndersonIteration` then rejects it.
"""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array, Scalar, get_array_namespace
from gmgig_ppl.inference import conditionals
from gmgig_ppl.inference.conditionals import CoefficientPrior, DeviationMoments
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.likelihoods.base import ExpectedLogLikelihood
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.solvers.base import CovarianceTraces, Solver
from gmgig_ppl.linalg import Covariance, Dense, Diagonal, Factor
from gmgig_ppl.model.covariance_priors import CovarianceMoments, CovarianceStatistics

# Multiplies the diagonal of the Hessian in `expand_parameters`, which is singular along rotations.
_EXPANSION_DAMPING = 1.02
# The largest relative change of V by one expansion step is the inverse of this.
_EXPANSION_STEP_PENALTY = 3


class CoefficientPosterior(NamedTuple):
    """The optimal q(θ, C), through the quantities that the ELBO and the other updates need."""

    covariance_moments: dict[str, CovarianceMoments]  # of the factors that it is optimal for
    residual_cov: Covariance  # the effective R
    prior: CoefficientPrior  # defines z
    z: Array  # E[z], (d + Q, P)
    solver: Solver  # the conditional of z, without any mean-field restriction
    traces: CovarianceTraces
    factor_log_det: Array  # log |Cov(z)| / 2
    likelihood: ExpectedLogLikelihood


class LoadingPosterior(NamedTuple):
    """The optimal q(V) = N(mean, effective Σ ⊗ factor factorᵀ)."""

    mean: Array  # (d, K)
    factor: Array  # (K, K)
    moments: DeviationMoments  # that it is optimal for


class EMInfo(NamedTuple):
    """The by-products of an iteration. They describe the state before its updates."""

    effective_covariances: dict[str, Covariance]  # E[G⁻¹]⁻¹, by site
    mean_covariances: dict[str, Covariance]  # E[G], by site
    z: Array
    traces: CovarianceTraces
    statistics: dict[str, CovarianceStatistics]
    expected_log_likelihood: Scalar

    @classmethod
    def from_updates(
        cls, coefficients: CoefficientPosterior, statistics: dict[str, CovarianceStatistics]
    ) -> "EMInfo":
        moments = coefficients.covariance_moments
        return cls(
            {site: moments[site].effective for site in moments},
            {site: moments[site].mean for site in moments},
            coefficients.z,
            coefficients.traces,
            statistics,
            coefficients.likelihood.value,
        )


def update_coefficients(problem: InferenceProblem, state: EMState) -> CoefficientPosterior:
    """Maximize the ELBO over q(θ, C), and compute the likelihood's next auxiliary state."""
    prior = problem.prior
    counts = problem.count_vectors()
    moments = {
        site: covariance.compute_moments(state.covariance_parameters[site], counts[site])
        for site, covariance in prior.covariances.items()
    }
    effective = {site: moments[site].effective for site in moments}
    residual_cov = prior.get_residual_covariance(effective)
    coefficient_prior = CoefficientPrior.from_covariances(prior, effective, state.V, state.V_cov)
    transform = coefficient_prior.transform

    expansion = problem.likelihood.expand(state.auxiliary, coefficient_prior.mean, residual_cov)
    solver = problem.solver_type.from_precision(expansion.precision, transform)
    # The mean-field factors have the means of the exact conditional.
    z = solver.compute_mean(transform.apply_transpose(expansion.gradient))
    covariance = problem.build_guide_covariance(expansion.precision, transform, solver)
    likelihood = problem.likelihood.compute_expectation(
        expansion, coefficient_prior.compute_theta(z), covariance, residual_cov
    )
    if problem.residual_jitter is not None:
        jitter = Diagonal(problem.residual_jitter)
        likelihood = likelihood._replace(
            value=likelihood.value - jitter.trace_product(residual_cov.inverse()) / 2,
            residual_scatter=likelihood.residual_scatter + jitter,
        )
    return CoefficientPosterior(
        covariance_moments=moments,
        residual_cov=residual_cov,
        prior=coefficient_prior,
        z=z,
        solver=solver,
        traces=covariance.compute_traces(),
        factor_log_det=covariance.compute_factor_log_det(),
        likelihood=likelihood,
    )


def compute_elbo(prior: Prior, state: EMState, coefficients: CoefficientPosterior) -> Scalar:
    """Return the ELBO, minus `compute_elbo_constant`, at `state` and its optimal q(θ, C)."""
    d = prior.task_count
    transform = coefficients.prior.transform
    latent = coefficients.prior.latent
    z = coefficients.z

    traces = coefficients.traces
    shrunk_variance = traces.tasks.diagonal().sum() + traces.effects.diagonal().sum()
    total_variance = shrunk_variance + traces.independent_variances.sum()
    z_divergence = ((z**2).sum() + total_variance - z.size) / 2 - coefficients.factor_log_det

    # z is defined by the prior of Z averaged over q(V), whose normalizer belongs to the ELBO.
    Z0_penalty = compute_latent_mean_penalty(prior, coefficients)
    latent_log_normalizer = prior.shrunk_count * latent.log_normalizer - Z0_penalty

    V_squares = (transform.task_factor.solve(state.V - prior.V0) ** 2).sum()
    V_cov = Dense(state.V_cov / prior.kappa1)
    V_divergence = V_squares / prior.kappa1 + d * (V_cov.diagonal().sum() - V_cov.log_det())
    V_divergence = (V_divergence - d * prior.rank) / 2

    penalties = sum(moments.elbo_penalty for moments in coefficients.covariance_moments.values())
    divergence = z_divergence - latent_log_normalizer + V_divergence + penalties
    return coefficients.likelihood.value - divergence


def compute_latent_mean_penalty(prior: Prior, coefficients: CoefficientPosterior) -> Scalar:
    """Return the ELBO's loss from the uncertainty of V, which Z₀ multiplies."""
    whitened_Z0 = coefficients.prior.transform.feature_factor.solve(prior.Z0.T)
    return (whitened_Z0 @ coefficients.prior.latent.mean_precision * whitened_Z0).sum() / 2


def compute_elbo_constant(problem: InferenceProblem) -> float:
    """Return the part of the ELBO that no update changes, apart from the normalizers of MGIGs."""
    counts = problem.count_vectors()
    covariances = problem.prior.covariances
    return -sum(covariances[site].compute_penalty_constant(counts[site]) for site in covariances)


def update_loadings(
    prior: Prior, state: EMState, coefficients: CoefficientPosterior
) -> LoadingPosterior:
    """Maximize the ELBO over q(V)."""
    moments = DeviationMoments.from_coefficients(
        coefficients.prior, state.V, coefficients.z, coefficients.traces
    )
    return LoadingPosterior(*moments.compute_loading_conditional(prior), moments)


def compute_covariance_statistics(
    problem: InferenceProblem, coefficients: CoefficientPosterior, loadings: LoadingPosterior
) -> dict[str, CovarianceStatistics]:
    """Return the expected sufficient statistics of Σ, Ω and R, by site."""
    prior = problem.prior
    transform = coefficients.prior.transform
    feature_traces = conditionals.remove_inactive_rows(prior, coefficients.traces.features)

    # At the optimal q(V), its covariance adds the effective Σ once per active column of V.
    effective_task_cov = coefficients.covariance_moments["Sigma"].effective
    task_scatter = loadings.moments.compute_task_scatter(prior, loadings.mean)
    scatters = {
        "Sigma": task_scatter + effective_task_cov.scale((prior.kappa2 > 0).sum()),
        "Omega": conditionals.compute_feature_scatter(
            prior, coefficients.prior, coefficients.z, feature_traces
        ),
    }
    residual_scatter = coefficients.likelihood.residual_scatter
    scatters = conditionals.add_residual_scatter(prior, scatters, residual_scatter)
    prior_dominated_counts = {
        "Sigma": _sum_variance_ratios(transform.task_factor, coefficients.traces.tasks),
        "Omega": _sum_variance_ratios(transform.feature_factor, feature_traces),
    }
    return {
        site: CovarianceStatistics(scatters[site], count, prior_dominated_counts.get(site, 0.0))
        for site, count in problem.count_vectors().items()
    }


def _sum_variance_ratios(prior_factor: Factor, whitened_traces: Covariance) -> Array:
    """Return the sum of posterior over prior variances of the deviations, per task or feature."""
    posterior_variances = prior_factor.transform_covariance(whitened_traces).diagonal()
    return posterior_variances / prior_factor.to_covariance().diagonal()


def update_covariances(
    prior: Prior, state: EMState, statistics: dict[str, CovarianceStatistics]
) -> dict[str, Covariance]:
    """Return the parameters of q(Σ), q(Ω) and q(R), each given the old values of the others."""
    return {
        site: covariance.update(state.covariance_parameters[site], statistics[site])
        for site, covariance in prior.covariances.items()
    }


def expand_parameters(
    prior: Prior, coefficients: CoefficientPosterior, loadings: LoadingPosterior
) -> tuple[Array, Array]:
    """Return V and V_cov after a damped Newton step on the ELBO over A in VZ = (VA)(A⁻¹Z).

    The likelihood does not depend on A, so the other updates converge slowly along it. The step
    assumes V₀ = 0 and Z₀ = 0, and is skipped otherwise.
    """
    d = prior.task_count
    D = prior.shrunk_count
    if not prior.rank:
        return loadings.mean, loadings.factor
    xp = get_array_namespace(loadings.mean, prior.kappa2)
    is_active = prior.kappa2 > 0
    kappa2 = xp.where(is_active, prior.kappa2, 1)[:, None]
    whitened_V = coefficients.prior.transform.task_factor.solve(loadings.mean)
    VV = whitened_V.T @ whitened_V + d * loadings.factor @ loadings.factor.T
    gradient = VV / prior.kappa1 - loadings.moments.ZZ / kappa2 - (d - D) * np.eye(prior.rank)

    # At a stationary point, the Hessian couples each entry of A with its transpose only.
    variance_ratios = kappa2.T / kappa2
    curvature = _EXPANSION_DAMPING * (d + D * variance_ratios)
    coupling = d + D
    determinant = curvature * curvature.T - coupling**2
    step = (coupling * gradient.T - curvature.T * gradient) / determinant
    has_zero_means = ~(prior.V0.any() | prior.Z0.any())
    step = xp.where(has_zero_means & is_active & is_active[:, None], step, 0)
    step_norm = xp.abs(step * variance_ratios**0.5).max(initial=0)
    A = np.eye(prior.rank) + step / (1 + _EXPANSION_STEP_PENALTY * step_norm)

    factor = A.T @ loadings.factor
    return loadings.mean @ A, factor @ factor.T
