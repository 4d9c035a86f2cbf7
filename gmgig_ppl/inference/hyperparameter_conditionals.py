"""The likelihood of each hyperparameter, given moments of z, for EM and for Gibbs sampling.

Each variance governs some entries of z. The posterior variance of an entry is subtracted from their
count, as in MacKay's update. The kernel then has the gradient of the ELBO, and is the exact
conditional for a draw, whose variances are 0.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import Array, Scalar, get_array_namespace
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.solvers.base import CovarianceTraces
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.gig_kernel import GIGKernel
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS


class EffectiveDof(NamedTuple):
    """The number of parameters that the data determine in each row of z, both (d + Q,)."""

    shrunk: Array
    intercept: Array

    @classmethod
    def from_traces(cls, traces: CovarianceTraces) -> Self:
        xp = get_array_namespace(traces.effects)
        variances = xp.concatenate([traces.tasks.diagonal(), traces.effects.diagonal()])
        return cls(
            xp.maximum(traces.features.size - variances, 0),
            xp.maximum(1 - traces.independent_variances[:, -1], 0),
        )


def compute_total_dof(traces: CovarianceTraces) -> Array:
    return EffectiveDof.from_traces(traces).shrunk.sum() + (1 - traces.independent_variances).sum()


def compute_effect_likelihoods(
    prior: Prior, coefficient_prior: CoefficientPrior, z: Array, traces: CovarianceTraces
) -> dict[str, GIGKernel]:
    """Return the likelihood of the multiplier of each effect and of the intercepts, by site."""
    d = prior.task_count
    D = prior.shrunk_count
    xp = get_array_namespace(z, prior.kappa2)
    covariates = slice(d + 1, d + 1 + prior.covariate_count)
    norms = (z[:, :D] ** 2).sum(1)
    intercept_norms = z[:, -1] ** 2
    dof = EffectiveDof.from_traces(traces)

    # The rows of z for Z are whitened under a prior that depends on q(V). κ₂ needs Z itself.
    is_active = prior.kappa2 > 0
    kappa2 = xp.where(is_active, prior.kappa2, 1)
    latent = coefficient_prior.latent_effects
    latent_factor = coefficient_prior.latent.factor
    whitened_Z0 = coefficient_prior.transform.feature_factor.solve(prior.Z0.T).T
    Z_norms = ((coefficient_prior.compute_whitened_Z(z) - whitened_Z0) ** 2).sum(1)
    Z_variances = (latent_factor @ traces.effects[latent, latent] * latent_factor).sum(1)

    arguments = {
        hyperpriors.SHARED_MULTIPLIER: (norms[d], dof.shrunk[d]),
        hyperpriors.COVARIATE_MULTIPLIER: (norms[covariates], dof.shrunk[covariates]),
        hyperpriors.LATENT_MULTIPLIER: (Z_norms / kappa2, is_active * (D - Z_variances / kappa2)),
        hyperpriors.INTERCEPT_MULTIPLIER: (intercept_norms[:d].sum(), dof.intercept[:d].sum()),
        hyperpriors.INTERCEPT_EFFECT_MULTIPLIER: (
            intercept_norms[covariates],
            dof.intercept[covariates],
        ),
    }
    return {
        name: GIGKernel.from_normals(*arguments[name])
        for name in prior.hyperpriors
        if name in arguments
    }


def list_relative_multipliers(prior: Prior, site: str) -> list[str]:
    """Return the multipliers of the variances that are stated relative to Σ or to Ω, but κ₂."""
    names = []
    if site == "Sigma" and prior.residual_site == "Sigma":
        names = [hyperpriors.RESIDUAL_MULTIPLIER]
    if site == "Omega" and prior.population_scale is None:
        names = [hyperpriors.SHARED_MULTIPLIER, hyperpriors.COVARIATE_MULTIPLIER]
    return [name for name in names if name in prior.hyperpriors]


def get_transfer_powers(prior: Prior) -> dict[str, int]:
    """Return the power of r for each multiplier under Σ → rΣ and Ω → Ω/r, which leaves θ alone.

    The result is empty unless both scales are free, so that only their priors determine r.
    """
    feature_prior = prior.covariances["Omega"]
    if not (prior.signal_site == "Sigma" and feature_prior.is_learned and feature_prior.is_random):
        return {}
    return {
        COVARIANCE_MULTIPLIERS["Sigma"]: 1,
        **dict.fromkeys(list_relative_multipliers(prior, "Omega"), 1),
        **dict.fromkeys(list_relative_multipliers(prior, "Sigma"), -1),
    }


def combine_kernels(kernels: Mapping[str, GIGKernel], powers: Mapping[str, int]) -> GIGKernel:
    """Return the product of the named kernels, each as a function of r to its power, 1 or −1."""
    factors = (kernels[name] if powers[name] > 0 else kernels[name].invert() for name in powers)
    return GIGKernel().multiply(*(factor.reduce() for factor in factors))


class SlopeRegression(NamedTuple):
    """The regression of the intercepts' whitened deviations on a change of γ."""

    design: Array  # (d, D): each task's deviation, divided by the SD of its intercept
    residuals: Array  # (d,)

    @classmethod
    def from_coefficients(cls, coefficient_prior: CoefficientPrior, z: Array) -> Self:
        transform = coefficient_prior.transform
        d, _, D, _ = transform.sizes
        deviations = coefficient_prior.mean + transform.without_population().apply(z)
        return cls(deviations[:, :D] / transform.deviation_scale[:, -1:], z[:d, -1])

    def compute_precision(self, weights: Scalar, prior_precision: Array) -> Array:
        gram = self.design.T * weights @ self.design
        return gram + prior_precision * np.eye(len(gram))
