"""The term that turns EM's objective into an ELBO if some variables have point estimates.

EM finds the mode of the unconstrained coordinates u of each hyperparameter, of each parameter of
the likelihood, and of an Ω with a beta prime prior. A point mass has no finite entropy, so the
objective alone bounds nothing. Let c be the negative second derivative of E_q[log p] in one
coordinate. Then its optimal factor is about N(u, 1/c), which adds its entropy minus ½, or
½ log(2π/c), to the objective.
"""

from collections.abc import Iterator

import numpy as np

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.hyperparameter_conditionals import compute_effect_likelihoods
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, CenteredPrior


def compute_point_estimate_correction(result: EMResult) -> float:
    """Return Σ ½ log(2π/c) over the coordinates that EM has point estimates of."""
    return float(sum(np.log(2 * np.pi / c).sum() for c in _iter_curvatures(result)) / 2)


def _iter_curvatures(result: EMResult) -> Iterator[Array]:
    prior = result.prior
    for site, covariance_prior in prior.covariances.items():
        if isinstance(covariance_prior, BetaPrimePrior):
            variances = result.state.covariance_parameters[site].diagonal()
            squared_norms = result.info.statistics[site].scatter.diagonal() / variances
            yield squared_norms / 2 + covariance_prior.marginal.compute_curvature(np.log(variances))
    for estimate in result.likelihood_estimates.sites.values():
        if estimate.is_positive:
            yield estimate.sd**-2.0
    curvatures = _compute_effect_curvatures(result) | _compute_covariance_curvatures(result)
    for name, hyperprior in prior.hyperpriors.items():
        yield curvatures[name] + hyperprior.compute_curvature(result.state.hyperparameters[name])


def _compute_effect_curvatures(result: EMResult) -> dict[str, Scalar]:
    """Return c, without the hyperprior's part, for the sites that govern entries of z."""
    prior = result.prior
    curvatures: dict[str, Scalar] = {}
    entry_counts = {
        hyperpriors.INTERCEPT_MULTIPLIER: prior.task_count,
        hyperpriors.INTERCEPT_EFFECT_MULTIPLIER: 1,
        hyperpriors.LATENT_MULTIPLIER: prior.shrunk_count * (prior.kappa2 > 0),
    }
    info = result.info
    likelihoods = compute_effect_likelihoods(prior, result.coefficient_prior, info.z, info.traces)
    for name, kernel in likelihoods.items():
        # c = E[‖z‖²] / 2. The kernel has ψ = ‖E[z]‖² and −2ν = entry count − Σ Var(z).
        curvatures[name] = (kernel.psi + entry_counts.get(name, prior.shrunk_count)) / 2 + kernel.nu
    if slope_prior := prior.hyperpriors.get(hyperpriors.INTERCEPT_SLOPES):
        # At EM's fixed point, the deviations' second moments are about their prior variances.
        covariances = info.effective_covariances
        task_ratios = covariances["Sigma"].diagonal() / prior.deviation_scale[:, -1] ** 2
        curvatures[hyperpriors.INTERCEPT_SLOPES] = (
            slope_prior.scale**2 * covariances["Omega"].diagonal() * task_ratios.sum()
        )
    return curvatures


def _compute_covariance_curvatures(result: EMResult) -> dict[str, Scalar]:
    """Return c, without the hyperprior's part, for the multipliers of Σ, Ω and R."""
    # This is the value for a tied R, which has no prior of its own.
    curvatures = {hyperpriors.RESIDUAL_MULTIPLIER: result.problem.cell_count / 2}
    for site, prior in result.prior.covariances.items():
        name = hyperpriors.COVARIANCE_MULTIPLIERS[site]
        if name not in result.prior.hyperpriors:
            continue
        parameter = result.state.covariance_parameters[site]
        if isinstance(prior, BetaPrimePrior):
            curvatures[name] = prior.marginal.compute_curvature(np.log(parameter.diagonal())).sum()
        else:
            assert isinstance(prior, CenteredPrior)
            kernel = prior.compute_scale_likelihood(parameter, result.info.statistics[site])
            curvatures[name] = (kernel.psi + kernel.phi) / 2
    return curvatures
