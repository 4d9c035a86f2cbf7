"""The solver for one shared design: two eigendecompositions diagonalize the precision."""

import math
from typing import Self

import numpy as np

from gmgig_ppl.backend import Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.inference.solvers.base import SolverStructure
from gmgig_ppl.inference.solvers.precision import KroneckerPrecision, LikelihoodPrecision
from gmgig_ppl.inference.solvers.shared_design import (
    SharedDesignSolver,
    append_intercepts,
    decompose_rows,
)
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Dense

# One symmetric eigendecomposition takes as long as about this many Cholesky factorizations.
_MAX_CHOLESKY_COUNT = 8


@pytree_dataclass
class KroneckerSolver(SharedDesignSolver):
    """Every Cₖ is diagonal in the eigenbasis of L_Ωᵀ XᵀX L_Ω."""

    column_eigenvectors: Array  # (D, D): of L_Ωᵀ XᵀX L_Ω
    column_eigenvalues: Array  # (D,)
    variances: Array  # (d + Q, D): of z in the two eigenbases
    feature_basis: Array  # (D, D): L_Ω times the column eigenvectors

    @classmethod
    def estimate_cost(cls, structure: SolverStructure) -> float:
        if not cls.supports(structure):
            return math.inf
        row_count = structure.task_count + structure.effect_count
        return 10.0 * (row_count**3 + structure.shrunk_count**3)

    @classmethod
    def from_precision(cls, precision: LikelihoodPrecision, transform: WhiteningTransform) -> Self:
        assert isinstance(precision, KroneckerPrecision)
        row_eigenvalues, fields = decompose_rows(precision, transform)
        eigenvalues, eigenvectors = precision.compute_spectrum(transform.feature_factor)
        return cls(
            **fields,
            column_eigenvectors=eigenvectors,
            column_eigenvalues=eigenvalues,
            variances=1 / (1 + row_eigenvalues[:, None] * eigenvalues),
            feature_basis=transform.feature_factor @ eigenvectors,
        )

    def _apply_column_factors(self, noise: Array) -> Array:
        return (self.variances**0.5 * noise) @ self.column_eigenvectors.T

    def _apply_transposed_column_factors(self, gradient: Array) -> Array:
        return self.variances**0.5 * (gradient @ self.column_eigenvectors)

    def _compute_column_log_det(self) -> Array:
        return get_array_namespace(self.variances).log(self.variances).sum()

    def _compute_row_traces(self) -> Array:
        return self.variances.sum(1)

    def _compute_column_trace(self) -> Covariance:
        columns = self.column_eigenvectors
        structure = self.transform.feature_factor.structure
        return structure.from_product(columns * self.variances.sum(0), columns)

    def _compute_gram_traces(self) -> Array:
        return self.variances @ self.column_eigenvalues

    def _compute_rotated_variances(self, x: Array) -> Array:
        return (x @ self.feature_basis) ** 2 @ self.variances.T

    def _combine_covariances(self, weights: Array) -> Array:
        eigenvalues = weights @ self.variances
        return (self.feature_basis * eigenvalues[:, None]) @ self.feature_basis.T

    @classmethod
    def sample(
        cls,
        precision: LikelihoodPrecision,
        transform: WhiteningTransform,
        gradient: Array,
        noise: Array,
    ) -> Array:
        """With few distinct row eigenvalues λ, factorize each I + λ L_Ωᵀ XᵀX L_Ω by Cholesky.

        In ascending order, the first Q eigenvalues are 0. If R is tied to Σ, all of the others but
        the last Q are equal.
        """
        assert isinstance(precision, KroneckerPrecision)
        d, Q, D, _ = transform.sizes
        distinct_count = min(d, Q + 1) if precision.is_tied else d
        if precision.cached_spectrum is not None or distinct_count > _MAX_CHOLESKY_COUNT:
            return super().sample(precision, transform, gradient, noise)

        eigenvalues, fields = decompose_rows(precision, transform)
        eigenvectors = fields["row_eigenvectors"]
        gram = transform.feature_factor.T.transform_matrices(precision.gram[:D, :D])
        rotated_gradient = eigenvectors.T @ gradient[:, :D]
        rotated_rows = [noise[:Q, :D] + rotated_gradient[:Q]]
        start = Q
        for stop in range(d + Q - distinct_count + 1, d + Q + 1):
            factor = Dense(np.eye(D) + eigenvalues[stop - 1] * gram).cholesky()
            shifted_noise = noise[start:stop, :D].T + factor.solve(rotated_gradient[start:stop].T)
            rotated_rows.append(factor.T.solve(shifted_noise).T)
            start = stop
        xp = get_array_namespace(eigenvectors, noise)
        shrunk = eigenvectors @ xp.concatenate(rotated_rows)

        intercept_factor = fields["intercept_factor"]
        mean_noise = xp.concatenate([intercept_factor.T @ gradient[:d, D:], gradient[d:, D:]])
        return append_intercepts(shrunk, intercept_factor, noise[:, D:] + mean_noise)
