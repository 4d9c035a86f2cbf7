"""The posterior that EM and SVI report, built from the means of the guide."""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array, PyTree, Scalar
from gmgig_ppl.inference.approximation import (
    MIN_RESIDUAL_DOF,
    LinearGaussianModel,
    VariationalPosterior,
    compute_marginal_feature_covariance,
)
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.laplace import HyperparameterPosterior, has_laplace_parameters
from gmgig_ppl.inference.likelihood_sites import build_likelihood_posterior
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.covariance_priors import ConjugatePrior
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, RESIDUAL_MULTIPLIER
from gmgig_ppl.model.terms import LATENT


class GuideSummary(NamedTuple):
    """What a posterior needs of a guide."""

    theta: Array  # E[θ], (d, P)
    effects: Array  # E[C], (Q, P)
    covariances: dict[str, Covariance]  # the mean of each covariance site
    site_means: dict[str, Array]  # of V and of any extra sites
    auxiliary: PyTree  # the likelihood's auxiliary state
    residual_dof: Scalar  # of each residual variance, or of all
    covariance_factors: dict[str, ConjugatePrior]  # the factors of q that have a closed form
    site_samples: dict[str, Array]  # (n, ...): of the other sites


class _Marginalization(NamedTuple):
    """A guide with the hyperparameters integrated out."""

    guide: GuideSummary
    prior: Prior  # at their typical values, as are the guide's covariances
    mean_residual_cov: Covariance
    low_rank_factor: Array  # (n, d + Q, P): of the covariance that they add to [θ; C]


def build_variational_posterior(em_result: EMResult, guide: GuideSummary) -> VariationalPosterior:
    """Return the guide's means, with the covariance that θ has when V is integrated out.

    The mean-field factorization between V and θ underestimates Var(W). One more solve, with
    Ω + κ₁ZᵀZ in the place of Ω, corrects that. `em_result` gives V_cov and the hyperparameters.
    """
    problem = em_result.problem
    guide, prior, mean_residual_cov, low_rank_factor = _marginalize_hyperparameters(
        em_result, guide
    )
    covariances = guide.covariances
    Z = guide.effects[problem.index.get_rows(LATENT), : prior.shrunk_count]
    residual_cov = prior.get_residual_covariance(covariances)
    precision = problem.likelihood.compute_observed_precision(guide.auxiliary, residual_cov)
    task_cov = covariances["Sigma"]
    if not (residual_cov.is_diagonal or precision.couples_tasks):
        # The precision ignores R's correlations to avoid a dense solve, which a full Σ would need.
        task_cov = Diagonal.from_covariance(task_cov)
    gaussian = LinearGaussianModel(
        task_cov=task_cov,
        feature_cov=compute_marginal_feature_covariance(covariances["Omega"], Z, prior.kappa1),
        deviation_scale=prior.deviation_scale,
        loadings=np.hstack([prior.loadings, guide.site_means["V"]]),
        effect_scale=prior.build_effect_scale(prior.kappa2**0.5),
        precision=precision,
        intercept_slopes=prior.intercept_slopes,
        population_count=prior.population_count,
    )
    likelihood = build_likelihood_posterior(
        em_result.likelihood_estimates, guide.site_means, guide.theta, gaussian
    )
    site_means = guide.site_means | likelihood.means
    site_samples = guide.site_samples
    if likelihood.samples:
        site_samples = _merge_samples(site_samples, likelihood.samples)
    return VariationalPosterior(
        design=problem.design,
        index=problem.index,
        theta=guide.theta,
        covariances=covariances | {"R": mean_residual_cov},
        site_means=site_means | problem.index.extract_sites(guide.theta, guide.effects),
        residual_dof=np.full(prior.task_count, np.maximum(guide.residual_dof, MIN_RESIDUAL_DOF)),
        gaussian=gaussian,
        low_rank_factor=np.concatenate([low_rank_factor, likelihood.low_rank_factor]),
        V_cov=em_result.state.V_cov,
        covariance_factors=guide.covariance_factors,
        site_samples=site_samples,
        row_loadings=likelihood.loadings,
    )


def _marginalize_hyperparameters(em_result: EMResult, guide: GuideSummary) -> _Marginalization:
    prior = em_result.prior
    if not has_laplace_parameters(em_result):
        residual_cov = prior.get_residual_covariance(guide.covariances)
        return _Marginalization(guide, prior, residual_cov, np.zeros((0, *em_result.info.z.shape)))
    posterior = HyperparameterPosterior.from_em_result(em_result)
    values = posterior.get_typical_values()
    covariances = dict(guide.covariances)
    factors = dict(guide.covariance_factors)
    samples = dict(guide.site_samples)
    # The multiplier accounts for the uncertainty that all variances of a covariance share. So that
    # part is removed from the mean, and the factor becomes that of G over the multiplier.
    for site in prior.covariances:
        if (name := COVARIANCE_MULTIPLIERS[site]) in values:
            estimate = em_result.hyperparameters[name]
            ratios = (
                covariances[site].diagonal() / em_result.info.effective_covariances[site].diagonal()
            )
            covariances[site] = covariances[site].scale(
                np.exp(-np.log(ratios).mean() / len(ratios))
            )
            if site in factors:
                factors[site] = factors[site].scale(1 / estimate)
            if site in samples:
                samples[site] = samples[site] / estimate
    residual_ratio, residual_log_variance = posterior.get_residual_moments()
    mean_residual_cov = prior.get_residual_covariance(covariances).scale(residual_ratio)
    residual_dof = guide.residual_dof
    if RESIDUAL_MULTIPLIER in values:
        # The log of an inverse gamma variable has a variance of about 2 / dof.
        residual_dof = 2 / (2 / residual_dof * (1 - 1 / prior.task_count) + residual_log_variance)
    for site in prior.covariances:
        if (name := COVARIANCE_MULTIPLIERS[site]) in values:
            covariances[site] = covariances[site].scale(
                values[name] / em_result.hyperparameters[name]
            )
    if "Omega" in values:
        covariances["Omega"] = Diagonal(values.pop("Omega"))

    transform = em_result.coefficient_prior.transform
    # Z's change is left out, because V would have to change with it.
    effect_mask = np.arange(len(guide.effects))[:, None] < len(prior.effect_variance)
    shift, z_factor = posterior.compute_z_moments()
    low_rank_factor = np.concatenate(
        [transform.apply(z_factor), effect_mask * transform.apply_to_effects(z_factor)], 1
    )
    guide = guide._replace(
        theta=guide.theta + transform.apply(shift),
        effects=guide.effects + effect_mask * transform.apply_to_effects(shift),
        covariances=covariances,
        site_means=guide.site_means | values,
        residual_dof=residual_dof,
        covariance_factors=factors,
        site_samples=_merge_samples(samples, posterior.sample()),
    )
    typical_prior = em_result.problem.prior.with_hyperparameters(values)
    return _Marginalization(guide, typical_prior, mean_residual_cov, low_rank_factor)


def _merge_samples(first: dict[str, Array], second: dict[str, Array]) -> dict[str, Array]:
    """Return the sites of both, with the number of samples that the shorter one has."""
    samples = first | second
    count = min(len(values) for values in samples.values())
    return {site: values[:count] for site, values in samples.items()}
