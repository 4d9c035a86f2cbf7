"""The coordinates z in which the prior of the coefficients is standard normal."""

from dataclasses import field, replace
from typing import Self

import numpy as np

from gmgig_ppl.backend import STATIC, Array, cached_if_numpy, get_array_namespace, pytree_dataclass
from gmgig_ppl.linalg import Factor, TriangularFactor


@pytree_dataclass
class WhiteningTransform:
    """The linear map from z ~ N(0, I), of shape (d + Q, P), to θ − E[θ], of shape (d, P).

    The first d rows of z are the tasks' deviations, and the other Q are the effects. The first D
    columns are shrunk, and the other F = P − D have independent priors:

        θ − E[θ] = ([L_Σ z[:d, :D], deviation_scale ∘ z[:d, D:]] + loadings (effect_scale ∘ z[d:]))
                   · column_factorᵀ

    The first `population_count` effects are exempt from the column factor. Solvers compute the
    posterior of z, so a prior scale of 0 needs no special case.
    """

    task_factor: Factor  # L_Σ
    feature_factor: Factor  # L_Ω
    deviation_scale: Array  # (d, F)
    loadings: Array  # (d, Q)
    effect_scale: Array  # (Q, P); past the population effects, constant over the shrunk columns
    intercept_slopes: Array | None = None  # γ, (D,)
    population_count: int = field(default=0, metadata=STATIC)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """d, Q, D and P."""
        Q, P = self.effect_scale.shape
        return self.task_factor.size, Q, self.feature_factor.size, P

    @cached_if_numpy
    def column_factor(self) -> Factor:
        """diag(L_Ω, I), of size P, with γᵀL_Ω in the shrunk columns of its last row."""
        factor = self.feature_factor.extend_with_identity(self.effect_scale.shape[1])
        if self.intercept_slopes is None:
            return factor
        return TriangularFactor(self.shear(factor.to_dense().T).T)

    def shear(self, deviations: Array, sign: float = 1.0) -> Array:
        """Return `deviations` (..., P) with `sign` · γᵀ deviations[:D] added to the last column."""
        if self.intercept_slopes is None:
            return deviations
        _, _, D, P = self.sizes
        shift = deviations[..., :D] @ self.intercept_slopes
        return deviations + shift[..., None] * (sign * (np.arange(P) == P - 1))

    @property
    def is_population_effect(self) -> np.ndarray:
        """(Q, 1), boolean."""
        return np.arange(len(self.effect_scale))[:, None] < self.population_count

    @cached_if_numpy
    def effect_factors(self) -> Array:
        """(Q, P, P): each maps a row of z[d:] to that effect times the inverse column factor."""
        identity = np.eye(self.effect_scale.shape[1])
        if not self.population_count:
            return identity * self.effect_scale[:, None]
        inverse = self.column_factor.solve(identity)
        xp = get_array_namespace(inverse)
        factors = xp.where(self.is_population_effect[..., None], inverse, identity)
        return factors * self.effect_scale[:, None]

    @property
    def shrunk_loadings(self) -> Array:
        """(d, Q): the loadings times the scales of the effects under Ω, or 0. Needs D > 0."""
        return self.loadings * (self.effect_scale[:, 0] * ~self.is_population_effect[:, 0])

    @property
    def entry_scales(self) -> Array:
        """(d + Q, P): the scale of each entry of z, apart from Σ and Ω. It is 0 if z is unused."""
        xp = get_array_namespace(self.deviation_scale, self.effect_scale)
        d, _, D, _ = self.sizes
        deviations = xp.concatenate([np.ones((d, D)), self.deviation_scale], 1)
        return xp.concatenate([deviations, self.effect_scale])

    def apply(self, z: Array) -> Array:
        """Return θ − E[θ], (..., d, P), for z of shape (..., d + Q, P)."""
        d, _, D, _ = self.sizes
        n = self.population_count
        parts = [self.task_factor @ z[..., :d, :D], self.deviation_scale * z[..., :d, D:]]
        deviations = get_array_namespace(*parts).concatenate(parts, -1)
        effects = self.effect_scale * z[..., d:, :]
        deviations = deviations + self.loadings[:, n:] @ effects[..., n:, :]
        theta = self.column_factor.transform_rows(deviations)
        return theta + self.loadings[:, :n] @ effects[..., :n, :] if n else theta

    def apply_to_effects(self, z: Array) -> Array:
        """Return the effects that `loadings` multiply, (..., Q, P), without the shear by γ."""
        d, _, _, P = self.sizes
        effects = self.effect_scale * z[..., d:, :]
        scaled = self.feature_factor.extend_with_identity(P).transform_rows(effects)
        return get_array_namespace(scaled).where(self.is_population_effect, effects, scaled)

    def apply_transpose(self, gradient: Array) -> Array:
        """Return the gradient in z, (..., d + Q, P), for a gradient in θ of shape (..., d, P)."""
        D = self.feature_factor.size
        n = self.population_count
        whitened = self.column_factor.T.transform_rows(gradient)
        parts = [self.task_factor.T @ whitened[..., :D], self.deviation_scale * whitened[..., D:]]
        xp = get_array_namespace(*parts)
        effect_parts = [self.loadings[:, :n].T @ gradient, self.loadings[:, n:].T @ whitened]
        effects = self.effect_scale * xp.concatenate(effect_parts, -2)
        return xp.concatenate([xp.concatenate(parts, -1), effects], -2)

    def apply_transpose_to_effects(self, gradient: Array) -> Array:
        """Return the gradient in z[d:], (Q, P), for one in the result of `apply_to_effects`."""
        factor = self.feature_factor.extend_with_identity(gradient.shape[-1])
        whitened = factor.T.transform_rows(gradient)
        xp = get_array_namespace(whitened)
        return self.effect_scale * xp.where(self.is_population_effect, gradient, whitened)

    def without_shrunk_effects(self) -> Self:
        """Return the transform of the prior conditional on the effects under Ω."""
        _, _, D, P = self.sizes
        mask = self.is_population_effect | (np.arange(P) >= D)
        return replace(self, effect_scale=self.effect_scale * mask)

    def without_population(self) -> Self:
        """Return the transform whose first D columns are the deviations that γ multiplies."""
        effect_scale = self.effect_scale * ~self.is_population_effect
        return replace(self, effect_scale=effect_scale, intercept_slopes=None)
