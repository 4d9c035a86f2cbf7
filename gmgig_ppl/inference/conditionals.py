"""The conditional distribution of each block of variables, given moments of the other blocks.

EM takes the moments of each conditional, and Gibbs sampling draws from it. A draw has the moments
of a distribution with zero covariance, so both engines call the same functions.
"""

from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.solvers.base import CovarianceTraces
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Diagonal


class LatentFactorPrior(NamedTuple):
    """The prior of Z once V is averaged over q(V) = N(V̄, Σ ⊗ V_cov): N(mean, F Fᵀ ⊗ Ω).

    The uncertainty of V adds H = d · V_cov to the precision diag(κ₂)⁻¹ of each column of Z.
    """

    mean: Array  # (K, D)
    factor: Array  # F, (K, K)
    log_normalizer: Array  # −log |I + diag(κ₂) H| / 2, per column of Z
    mean_precision: Array  # (K, K): (H⁻¹ + diag(κ₂))⁻¹, the weight of Z₀ᵀ · Z₀ in Ω's scatter

    @classmethod
    def from_loading_covariance(cls, prior: Prior, V_cov: Array) -> Self:
        identity = np.eye(prior.rank)
        scales = prior.kappa2**0.5
        added_precision = prior.task_count * V_cov
        whitened = linalg.inverse_cholesky(identity + scales[:, None] * added_precision * scales)
        factor = scales[:, None] * whitened
        shrinkage = identity - factor @ factor.T @ added_precision
        return cls(
            mean=shrinkage @ prior.Z0,
            factor=factor,
            log_normalizer=linalg.log_det_triangular(whitened),
            mean_precision=added_precision @ shrinkage,
        )


class CoefficientPrior(NamedTuple):
    """The Gaussian prior of θ and the effects C, given Σ, Ω and q(V)."""

    transform: WhiteningTransform
    latent: LatentFactorPrior
    mean: Array  # E[θ], (d, P)

    @classmethod
    def from_covariances(
        cls, prior: Prior, covariances: dict[str, Covariance], V: Array, V_cov: Array | None = None
    ) -> Self:
        """`V` (d, K) and `V_cov` (K, K) define q(V). With no `V_cov`, V is known exactly."""
        V_cov = np.zeros((prior.rank, prior.rank)) if V_cov is None else V_cov
        latent = LatentFactorPrior.from_loading_covariance(prior, V_cov)
        xp = get_array_namespace(V, latent.factor)
        transform = WhiteningTransform(
            task_factor=covariances["Sigma"].cholesky(),
            feature_factor=covariances["Omega"].cholesky(),
            deviation_scale=prior.deviation_scale,
            loadings=xp.concatenate([prior.loadings, V @ latent.factor], 1),
            effect_scale=prior.build_effect_scale(np.ones(prior.rank)),
            intercept_slopes=prior.intercept_slopes,
            population_count=prior.population_count,
        )
        mean = xp.concatenate([V @ latent.mean, np.zeros(prior.deviation_scale.shape)], 1)
        return cls(transform, latent, transform.shear(mean))

    @property
    def latent_effects(self) -> slice:
        """The rows of C that hold Z."""
        Q = len(self.transform.effect_scale)
        return slice(Q - len(self.latent.factor), Q)

    def compute_theta(self, z: Array) -> Array:
        return self.mean + self.transform.apply(z)

    def compute_effects(self, z: Array) -> Array:
        """Return C, (Q, P)."""
        _, _, D, P = self.transform.sizes
        effects = self.transform.apply_to_effects(z)
        xp = get_array_namespace(effects)
        Z = self.latent.factor @ effects[self.latent_effects]
        Z = Z + xp.pad(self.latent.mean, ((0, 0), (0, P - D)))
        return xp.concatenate([effects[: self.latent_effects.start], Z])

    def compute_whitened_Z(self, z: Array) -> Array:
        """Return Z L_Ω⁻ᵀ, (K, D)."""
        d, _, D, _ = self.transform.sizes
        whitened_mean = self.transform.feature_factor.solve(self.latent.mean.T).T
        return self.latent.factor @ z[d:, :D][self.latent_effects] + whitened_mean

    def compute_z(self, prior: Prior, V: Array, theta: Array, effects: Array) -> Array:
        """Invert `compute_theta` and `compute_effects` for a known V. Unused entries of z are 0."""
        d, _, D, P = self.transform.sizes
        xp = get_array_namespace(V, theta, effects)
        known_effect_count = self.latent_effects.start
        deviations = self.transform.shear(theta - prior.loadings @ effects[:known_effect_count], -1)
        deviations = deviations - V @ effects[known_effect_count:]
        centered_effects = effects - xp.pad(prior.Z0, ((known_effect_count, 0), (0, P - D)))
        rows = xp.concatenate([deviations, centered_effects])
        is_population = np.r_[np.zeros((d, 1), bool), self.transform.is_population_effect]
        feature_factor = self.transform.feature_factor.extend_with_identity(P)
        rows = xp.where(is_population, rows, feature_factor.solve(rows.T).T)
        shrunk = xp.concatenate([self.transform.task_factor.solve(rows[:d, :D]), rows[d:, :D]])
        rows = xp.concatenate([shrunk, rows[:, D:]], 1)
        row_scales = xp.concatenate([np.ones(d + known_effect_count), prior.kappa2**0.5])
        scales = row_scales[:, None] * self.transform.entry_scales
        return xp.where(scales > 0, rows / xp.where(scales > 0, scales, 1), 0)


def compute_feature_scatter(
    prior: Prior, coefficient_prior: CoefficientPrior, z: Array, z_covariance: Covariance
) -> Covariance:
    """Return the scatter of Ω: E[EᵀΣ⁻¹E + Σ_c cᵀc / κ_c].

    E is W minus its prior mean, and c ranges over the centered effects under Ω.

    Args:
        prior: Gives Z₀ and the active rows.
        coefficient_prior: Defines z.
        z: Its mean, or a draw, (d + Q, P).
        z_covariance: Its covariance between shrunk columns, summed over the active rows.
    """
    feature_factor = coefficient_prior.transform.feature_factor
    structure = feature_factor.structure
    columns = (prior.active_row_mask[:, None] * z[:, : prior.shrunk_count]).T
    whitened_scatter = structure.from_product(columns, columns) + z_covariance
    weighted_mean = prior.Z0.T @ coefficient_prior.latent.mean_precision
    mean_scatter = structure.from_product(weighted_mean, prior.Z0.T)
    return feature_factor.transform_covariance(whitened_scatter) + mean_scatter


class DeviationMoments(NamedTuple):
    """Second moments of Z and of E, which is W minus its prior mean at the loadings `V`."""

    V: Array  # (d, K)
    EE: Covariance  # E[E Ω⁻¹ Eᵀ], with the structure of Σ
    EZ: Array  # E[E Ω⁻¹ Zᵀ], (d, K)
    ZZ: Array  # E[Z Ω⁻¹ Zᵀ], (K, K)

    @classmethod
    def from_coefficients(
        cls, coefficient_prior: CoefficientPrior, V: Array, z: Array, traces: CovarianceTraces
    ) -> Self:
        task_factor = coefficient_prior.transform.task_factor
        latent_factor = coefficient_prior.latent.factor
        latent = coefficient_prior.latent_effects
        d, _, D, _ = coefficient_prior.transform.sizes
        deviations = z[:d, :D]
        Z = coefficient_prior.compute_whitened_Z(z)
        whitened_EE = task_factor.structure.from_product(deviations, deviations) + traces.tasks
        whitened_EZ = deviations @ Z.T + traces.task_effects[:, latent] @ latent_factor.T
        return cls(
            V=V,
            EE=task_factor.transform_covariance(whitened_EE),
            EZ=task_factor @ whitened_EZ,
            ZZ=Z @ Z.T + latent_factor @ traces.effects[latent, latent] @ latent_factor.T,
        )

    def compute_loading_conditional(self, prior: Prior) -> tuple[Array, Array]:
        """Return the mean (d, K) and the factor F (K, K) of V's conditional N(mean, Σ ⊗ F Fᵀ)."""
        factor = linalg.inverse_cholesky(np.eye(prior.rank) / prior.kappa1 + self.ZZ)
        gradient = self.EZ - (self.V - prior.V0) / prior.kappa1
        return self.V + gradient @ factor @ factor.T, factor

    def compute_task_scatter(self, prior: Prior, new_V: Array) -> Covariance:
        """Return the scatter of Σ at the loadings `new_V`: E Ω⁻¹ Eᵀ + (V − V₀)(V − V₀)ᵀ / κ₁."""
        change = new_V - self.V
        centered = new_V - prior.V0
        correction = self.EE.from_symmetrized_product(change, change @ self.ZZ / 2 - self.EZ)
        return self.EE + correction + self.EE.from_product(centered / prior.kappa1, centered)


def add_residual_scatter(
    prior: Prior, scatters: dict[str, Covariance], residual_scatter: Covariance
) -> dict[str, Covariance]:
    """Return `scatters` with the residuals' added to the site that determines R."""
    site = prior.residual_site
    scatter = residual_scatter.scale(1 / prior.residual_multiplier)
    return scatters | {site: scatters[site] + scatter if site in scatters else scatter}


def remove_inactive_rows(prior: Prior, feature_traces: Covariance) -> Covariance:
    """Return `CovarianceTraces.features` without the unused rows of z, whose covariance is I."""
    inactive_count = (~prior.active_row_mask).sum() - prior.population_count
    return feature_traces - Diagonal(inactive_count * np.ones(prior.shrunk_count))
