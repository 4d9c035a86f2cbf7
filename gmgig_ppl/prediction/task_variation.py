"""The covariance of one task's coefficients around the population mean, in posterior samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, get_multiplier
from gmgig_ppl.model.resolved import ResolvedModel


def get_variance_samples(
    model: ResolvedModel,
    means: Mapping[str, Covariance],
    mean_multipliers: Mapping[str, Array],
    sites: Mapping[str, Array],
    site: str,
) -> Array:
    """Return samples (n or 1, ...) of Ω, or of the diagonal of Σ or R.

    Args:
        model: Tells whether R is tied.
        means: The posterior mean of each covariance.
        mean_multipliers: The values of the multipliers that `means` include.
        sites: Samples (n, ...) from `sample_variance_sites`.
        site: "Sigma", "Omega" or "R".
    """
    if site in sites:
        return sites[site]
    if site == "R" and model.residual_site == "Sigma":
        Sigma = get_variance_samples(model, means, mean_multipliers, sites, "Sigma")
        return np.reshape(model.compute_residual_multiplier(sites), (-1, 1)) * Sigma
    mean = means[site].to_array() if site == "Omega" else means[site].diagonal()
    name = COVARIANCE_MULTIPLIERS[site]
    ratio = sites[name] / mean_multipliers[name] if name in sites else np.ones(1)
    return np.multiply.outer(ratio, mean)


@dataclass(frozen=True, eq=False)
class TaskVariation:
    """The variation of the D shrunk coefficients and the centered intercept, in n samples.

    It is per unit of output, with the task's row of V and its mean features integrated out. An
    array that is equal in all samples has the length 1.
    """

    task_variance: Array  # (n,): the mean over tasks of Σₜₜ, over the squared unit of the output
    feature_cov: Array  # Ω, (n, D) or (n, D, D)
    latent_factor: Array  # √κ₁ Z, (n, K, D)
    intercept_slopes: Array  # γ, (n, D)
    intercept_variance: Array  # (n,): given the coefficients
    component_factor: Array  # (n, components, D + 1): the effects of the mean features

    @classmethod
    def from_sites(
        cls, model: ResolvedModel, sites: Mapping[str, Array], Sigma: Array, Omega: Array
    ) -> Self:
        """`Sigma` and `Omega` are from `get_variance_samples`. `sites` have one batch axis."""
        hyperparameters = model.hyperparameters
        task_scale = hyperparameters.task_scale
        D = Omega.shape[1]
        multiplier = get_multiplier(sites, hyperpriors.INTERCEPT_MULTIPLIER)
        intercept_variance = np.mean((hyperparameters.intercept_scale / task_scale) ** 2)

        # Each component has a variance of 1 over the tasks. Only a population prior has them all.
        components = slice(len(hyperparameters.covariates.names), None)
        component_factor: Array = np.zeros((1, 0, D + 1))
        if hyperparameters.has_population_prior and model.spec.mean_features:
            intercepts = sites["mu_effects"][:, 1:, None]
            effects = np.concatenate([sites["B"], intercepts], -1) if D else intercepts
            component_factor = (effects / hyperparameters.effect_units[1:, None])[:, components]
        return cls(
            task_variance=(Sigma / task_scale**2).mean(1),
            feature_cov=Omega,
            latent_factor=model.spec.kappa1**0.5 * sites.get("Z", np.zeros((1, 0, D))),
            intercept_slopes=sites.get(hyperpriors.INTERCEPT_SLOPES, np.zeros((1, D))),
            intercept_variance=np.atleast_1d(intercept_variance * multiplier),
            component_factor=component_factor,
        )

    def compute_slope_variances(self) -> Array:
        """Return the variance of each coefficient, (n, D)."""
        Omega = self.feature_cov
        variances = Omega if Omega.ndim == 2 else Omega.diagonal(0, 1, 2)
        variances = self.task_variance[:, None] * (variances + (self.latent_factor**2).sum(1))
        return variances + (self.component_factor[..., :-1] ** 2).sum(1)

    def compute_covariance(self, weights: Array) -> Array:
        """Return the covariance (n, k, k) of the combinations with these `weights` (k, D + 1)."""
        intercept_weights = weights[:, -1:]
        slope_weights = weights[:, :-1] + intercept_weights * self.intercept_slopes[:, None]
        Omega = self.feature_cov
        weighted = slope_weights * Omega[:, None] if Omega.ndim == 2 else slope_weights @ Omega
        latent = slope_weights @ self.latent_factor.mT
        components = weights @ self.component_factor.mT
        return (
            self.task_variance[:, None, None] * (weighted @ slope_weights.mT + latent @ latent.mT)
            + self.intercept_variance[:, None, None] * (intercept_weights @ intercept_weights.T)
            + components @ components.mT
        )
