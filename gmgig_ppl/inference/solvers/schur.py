"""The solver for tasks that are independent given the effects. Its cost is linear in d."""

import math
from typing import Self

import numpy as np

from gmgig_ppl import backend, limits, linalg
from gmgig_ppl.backend import Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.inference.solvers.base import CovarianceTraces, Solver, SolverStructure
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Dense, Diagonal


@pytree_dataclass
class SchurSolver(Solver):
    """Eliminates each task's deviation, and factorizes the Schur complement over the effects.

    With Ω whitened out, θ[t] = s ∘ z[t] + aₜ, where s holds the task's prior scales and
    aₜ = loadings[t] (effect_factors z[d:]) is its prior mean. With the task's block Λₜ of Λ, z[t]
    given the effects has the covariance Pₜ = (I + s Λₜ s)⁻¹, and the mean −Pₜ s Λₜ aₜ + constant.
    """

    transform: WhiteningTransform
    conditional_factor: Array  # (d, P, P): upper triangular factors of Pₜ
    effect_gain: Array  # (d, P, P): Pₜ s Λₜ
    shrinkage_matrix: Array  # (d, P, P): I − s Pₜ s Λₜ, the derivative of E[θ[t] | aₜ] in aₜ
    effect_factor: Array  # (QP, QP): an upper triangular factor of Cov(z[d:])
    effect_covariance: Array  # (Q, P, Q, P): Cov(z[d:])
    prior_mean_covariance: Array  # (d, P, P): Cov(aₜ)
    task_covariances: Array  # (d, P, P): Cov(θ[t])

    @classmethod
    def estimate_cost(cls, structure: SolverStructure) -> float:
        if structure.couples_tasks:
            return math.inf
        d = structure.task_count
        Q = structure.effect_count
        P = structure.column_count
        return 20.0 * d * P**3 + 4.0 * d * (Q * P) ** 2 + 4.0 * (Q * P) ** 3

    @classmethod
    def validate_size(cls, structure: SolverStructure) -> None:
        limits.require_task_matrices(structure.task_count, structure.column_count - 1)

    @classmethod
    def from_precision(cls, precision: LikelihoodPrecision, transform: WhiteningTransform) -> Self:
        d, Q, D, P = transform.sizes
        gram = transform.column_factor.T.transform_matrices(precision.get_task_blocks())
        xp = get_array_namespace(gram, transform.loadings)
        shrunk_scales = transform.task_factor.diagonal()[:, None] * np.ones(D)
        scales = xp.concatenate([shrunk_scales, transform.deviation_scale], 1)
        row_scales = scales[:, :, None]
        column_scales = scales[:, None, :]

        scaled_gram = row_scales * gram
        conditional_factor = linalg.inverse_cholesky(scaled_gram * column_scales + np.eye(P))
        conditional_covariance = backend.matmul_transposed(conditional_factor, conditional_factor)
        effect_gain = conditional_covariance @ scaled_gram
        # s Pₜ s⁻¹ equals I − s Pₜ s Λₜ. It avoids cancellation under a large Λₜ, but needs s > 0,
        # which only the shrunk columns guarantee.
        scaled_covariance = row_scales * conditional_covariance
        stable_form = scaled_covariance / xp.where(column_scales > 0, column_scales, 1)
        independent_columns = xp.where(
            column_scales[..., D:] > 0,
            stable_form[..., D:],
            np.eye(P)[:, D:] - row_scales * effect_gain[..., D:],
        )
        shrinkage_matrix = xp.concatenate([stable_form[..., :D], independent_columns], -1)

        loading_products = transform.loadings[:, :, None] * transform.loadings[:, None, :]
        loading_products = loading_products.reshape(d, Q * Q)
        factors = transform.effect_factors
        complement = loading_products.T @ (gram @ shrinkage_matrix).reshape(d, P * P)
        complement = factors.mT[:, None] @ complement.reshape(Q, Q, P, P) @ factors
        complement = complement.swapaxes(1, 2).reshape(Q * P, Q * P)
        effect_factor = linalg.inverse_cholesky(xp.eye(Q * P) + complement)
        effect_covariance = (effect_factor @ effect_factor.T).reshape(Q, P, Q, P)

        scaled_effects = factors[:, None] @ effect_covariance.swapaxes(1, 2) @ factors.mT
        prior_mean_covariance = loading_products @ scaled_effects.reshape(Q * Q, P * P)
        prior_mean_covariance = prior_mean_covariance.reshape(d, P, P)
        whitened_covariances = scaled_covariance * column_scales
        whitened_covariances += backend.matmul_transposed(
            shrinkage_matrix @ prior_mean_covariance, shrinkage_matrix
        )
        return cls(
            transform,
            conditional_factor,
            effect_gain,
            shrinkage_matrix,
            effect_factor,
            effect_covariance,
            prior_mean_covariance,
            transform.column_factor.transform_matrices(whitened_covariances),
        )

    def apply_factor(self, noise: Array) -> Array:
        d, Q, _, P = self.transform.sizes
        batch_shape = noise.shape[:-2]
        effects = noise[..., d:, :].reshape(*batch_shape, Q * P) @ self.effect_factor.T
        effects = effects.reshape(*batch_shape, Q, P)
        scaled_effects = (self.transform.effect_factors @ effects[..., None])[..., 0]
        prior_means = self.transform.loadings @ scaled_effects
        deviations = (
            self.conditional_factor @ noise[..., :d, :, None]
            - self.effect_gain @ prior_means[..., None]
        )
        return get_array_namespace(deviations).concatenate([deviations[..., 0], effects], -2)

    def apply_factor_transpose(self, gradient: Array) -> Array:
        d, Q, _, P = self.transform.sizes
        task_gradients = gradient[:d, None, :]
        deviations = (task_gradients @ self.conditional_factor)[:, 0]
        through_means = self.transform.loadings.T @ (task_gradients @ self.effect_gain)[:, 0]
        effect_gradient = (
            gradient[d:] - (through_means[:, None] @ self.transform.effect_factors)[:, 0]
        )
        effects = (effect_gradient.ravel() @ self.effect_factor).reshape(Q, P)
        return get_array_namespace(effects).concatenate([deviations, effects])

    def compute_factor_log_det(self) -> Array:
        conditional_log_det = linalg.log_det_triangular(self.conditional_factor)
        return conditional_log_det + linalg.log_det_triangular(self.effect_factor)

    def compute_traces(self) -> CovarianceTraces:
        d, Q, D, P = self.transform.sizes
        xp = get_array_namespace(self.effect_factor)
        # Cov(z[t]) = Pₜ + gain Cov(aₜ) gainᵀ, and Cov(z[t], z[d:]) = −gain Cov(aₜ, z[d:]).
        propagated = self.effect_gain @ self.prior_mean_covariance
        task_variances = xp.einsum("tij,tij->ti", self.conditional_factor, self.conditional_factor)
        task_variances += xp.einsum("tij,tij->ti", propagated, self.effect_gain)
        effect_variances = self.effect_covariance.reshape(Q * P, Q * P).diagonal().reshape(Q, P)
        variances = xp.concatenate([task_variances, effect_variances])

        n = self.transform.population_count
        if self.transform.feature_factor.structure is Diagonal:
            total = task_variances.sum(0) + effect_variances[n:].sum(0)
            features: Covariance = Diagonal(total[:D])
        else:
            deviations = (
                self.conditional_factor @ self.conditional_factor.mT
                + propagated @ self.effect_gain.mT
            )
            total = deviations.sum(0) + xp.trace(
                self.effect_covariance[n:, :, n:], axis1=0, axis2=2
            )
            features = Dense(total[:D, :D])

        scaled = self.transform.effect_factors @ self.effect_covariance[..., :D].reshape(
            Q, P, Q * D
        )
        scaled = scaled.reshape(Q, P, Q, D)
        by_column_pair = scaled.transpose(3, 1, 0, 2).reshape(D * P, Q * Q)
        cross = (self.effect_gain[:, :D].reshape(d, D * P) @ by_column_pair).reshape(d, Q, Q)
        return CovarianceTraces(
            tasks=Diagonal(task_variances[:, :D].sum(1)),
            task_effects=-xp.einsum("tr,trq->tq", self.transform.loadings, cross),
            effects=xp.trace(self.effect_covariance[:, :D, :, :D], axis1=1, axis2=3),
            features=features,
            independent_variances=variances[:, D:],
            intercept_slopes=self._compute_intercept_slope_trace(propagated, scaled),
        )

    def _compute_intercept_slope_trace(self, propagated: Array, scaled: Array) -> Array | None:
        """`propagated` is gain Cov(aₜ), and `scaled` is Cov(effect_factors z[d:], z[d:, :D])."""
        transform = self.transform
        if transform.intercept_slopes is None:
            return None
        _, Q, D, P = transform.sizes
        xp = get_array_namespace(propagated)
        with_deviations = (
            self.conditional_factor[:, :D] @ self.conditional_factor[:, -1, :, None]
            + propagated[:, :D] @ self.effect_gain[:, -1, :, None]
        )[..., 0]
        loaded_gains = transform.loadings[:, :, None] * self.effect_gain[:, None, -1]
        products = loaded_gains.reshape(-1, Q * P).T @ transform.shrunk_loadings
        with_effects = -xp.einsum("ar,arj->j", products, scaled.reshape(Q * P, Q, D))
        whitened = transform.task_factor.diagonal() @ with_deviations + with_effects
        return transform.feature_factor.transform_rows(whitened[None])[0]

    def get_task_covariances(self, tasks: slice = slice(None)) -> Array:
        return self.task_covariances[tasks]

    def compute_predictor_covariance(self, x: Array) -> Array:
        d, Q, _, P = self.transform.sizes
        x = x.swapaxes(0, 1)
        # Two different tasks covary only through the effects.
        mean_gradients = x @ (self.transform.column_factor @ self.shrinkage_matrix)
        effect_gradients = mean_gradients[:, :, None] * self.transform.loadings[:, None, :, None]
        scaled_factor = self.transform.effect_factors @ self.effect_factor.reshape(Q, P, Q * P)
        scaled_factor = scaled_factor.reshape(Q * P, Q * P)
        factors = effect_gradients.reshape(d, x.shape[1], Q * P) @ scaled_factor
        factors = factors.swapaxes(0, 1)
        variances = ((x @ self.task_covariances) * x).sum(-1).T
        xp = get_array_namespace(factors)
        return xp.where(np.eye(d, dtype=bool), variances[:, None], factors @ factors.mT)
