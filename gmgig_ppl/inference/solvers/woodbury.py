"""The solver for one shared design with fewer rows than features. Its cost is linear in D."""

import math
from typing import Self

import numpy as np

from gmgig_ppl.backend import Array, cached_if_numpy, get_array_namespace, pytree_dataclass
from gmgig_ppl.inference.solvers.base import SolverStructure
from gmgig_ppl.inference.solvers.precision import KroneckerPrecision, LikelihoodPrecision
from gmgig_ppl.inference.solvers.shared_design import SharedDesignSolver, decompose_rows
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Diagonal


@pytree_dataclass
class WoodburySolver(SharedDesignSolver):
    """Needs a `KroneckerPrecision` with a `design_factor` X of n rows. A solve costs O(n²D).

    Let X Ω Xᵀ = U diag(λ) Uᵀ and B = Uᵀ X L_Ω. By the Woodbury identity, the rotated row of z
    with the row eigenvalue a has the covariance I − Bᵀ diag(a / (1 + aλ)) B. Its symmetric root
    has the same form, so a draw needs no D × D matrix either.
    """

    whitened_design: Array  # X L_Ω, (n, D)
    design_eigenvectors: Array  # U, (n, n)
    design_eigenvalues: Array  # λ, (n,)
    row_eigenvalues: Array  # a, (d + Q,)

    @classmethod
    def estimate_cost(cls, structure: SolverStructure) -> float:
        n = structure.design_rank
        if n is None or not cls.supports(structure):
            return math.inf
        row_count = structure.task_count + structure.effect_count
        return 10.0 * (row_count**3 + n**3) + 4.0 * n * (n + row_count) * structure.shrunk_count

    @classmethod
    def from_precision(cls, precision: LikelihoodPrecision, transform: WhiteningTransform) -> Self:
        assert isinstance(precision, KroneckerPrecision)
        assert precision.design_factor is not None
        row_eigenvalues, fields = decompose_rows(precision, transform)
        design = transform.feature_factor.T.transform_rows(precision.design_factor)
        xp = get_array_namespace(design)
        eigenvalues, eigenvectors = xp.linalg.eigh(design @ design.T)
        return cls(
            **fields,
            whitened_design=design,
            design_eigenvectors=eigenvectors,
            design_eigenvalues=xp.maximum(eigenvalues, 0),
            row_eigenvalues=row_eigenvalues,
        )

    @cached_if_numpy
    def _precisions(self) -> Array:
        """1 + aλ, (d + Q, n)."""
        return 1 + self.row_eigenvalues[:, None] * self.design_eigenvalues

    @cached_if_numpy
    def _gains(self) -> Array:
        """a / (1 + aλ), (d + Q, n)."""
        return self.row_eigenvalues[:, None] / self._precisions

    @cached_if_numpy
    def _basis(self) -> Array:
        """B, (n, D)."""
        return self.design_eigenvectors.T @ self.whitened_design

    def _apply_root(self, rows: Array) -> Array:
        """Multiply each of `rows` (..., d + Q, D) by the symmetric root of its covariance."""
        roots = self._precisions**0.5
        weights = self.row_eigenvalues[:, None] / (roots * (1 + roots))
        projections = rows @ self.whitened_design.T @ self.design_eigenvectors
        return rows - (weights * projections) @ self.design_eigenvectors.T @ self.whitened_design

    def compute_mean(self, gradient: Array) -> Array:
        """Take one step of iterative refinement, because the identity cancels if aλ is large."""
        mean = super().compute_mean(gradient)
        design = self.whitened_design
        rotated = self.row_eigenvalues[:, None] * (self.row_eigenvectors.T @ mean[:, :-1])
        product = mean[:, :-1] + self.row_eigenvectors @ (rotated @ design.T @ design)
        residual = get_array_namespace(mean).pad(gradient[:, :-1] - product, ((0, 0), (0, 1)))
        return mean + super().compute_mean(residual)

    def _apply_column_factors(self, noise: Array) -> Array:
        return self._apply_root(noise)

    def _apply_transposed_column_factors(self, gradient: Array) -> Array:
        return self._apply_root(gradient)

    def _compute_column_log_det(self) -> Array:
        return -get_array_namespace(self._precisions).log(self._precisions).sum()

    def _compute_row_traces(self) -> Array:
        return self.transform.feature_factor.size - self._gains @ self.design_eigenvalues

    def _compute_column_trace(self) -> Covariance:
        factor = self.transform.feature_factor
        reduction = factor.structure.from_product(self._basis.T * self._gains.sum(0), self._basis.T)
        return Diagonal(np.full(factor.size, float(len(self._gains)))) - reduction

    def _compute_gram_traces(self) -> Array:
        return (self.design_eigenvalues / self._precisions).sum(1)

    def _compute_rotated_variances(self, x: Array) -> Array:
        whitened = self.transform.feature_factor.T.transform_rows(x)
        return (whitened**2).sum(1)[:, None] - (whitened @ self._basis.T) ** 2 @ self._gains.T

    def _combine_covariances(self, weights: Array) -> Array:
        factor = self.transform.feature_factor
        basis = factor.transform_rows(self._basis)
        prior = weights.sum(1)[:, None, None] * factor.to_covariance().to_dense()
        return prior - (basis.T * (weights @ self._gains)[:, None]) @ basis
