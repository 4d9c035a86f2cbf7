"""What the solvers for one shared design have in common: the rotation of the rows of z."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.inference.solvers.base import CovarianceTraces, Solver, SolverStructure
from gmgig_ppl.inference.solvers.precision import KroneckerPrecision
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Diagonal, Factor


@dataclass(frozen=True, eq=False)
class SharedDesignSolver(Solver):
    """Needs Λ = R⁻¹ ⊗ XᵀX, and the intercept as the only column that is not shrunk.

    With M = [L_Σ, loadings], the precision of the shrunk columns of z is
    I + (Mᵀ R⁻¹ M) ⊗ (L_Ωᵀ XᵀX L_Ω). X is centered, so the intercepts are independent of them.

    In the eigenbasis of Mᵀ R⁻¹ M, the d + Q rows are independent. The row with the eigenvalue aₖ
    has the covariance Cₖ = (I + aₖ L_Ωᵀ XᵀX L_Ω)⁻¹, which a subclass represents.
    """

    transform: WhiteningTransform
    row_eigenvectors: Array  # (d + Q, d + Q): of Mᵀ R⁻¹ M
    task_basis: Array  # (d, d + Q): M times the row eigenvectors
    intercept_factor: Factor  # of the covariance of the intercepts' z
    intercept_covariance: Covariance  # of the last column of θ

    @staticmethod
    def supports(structure: SolverStructure) -> bool:
        has_one_independent_column = 0 < structure.shrunk_count == structure.column_count - 1
        has_kronecker_prior = has_one_independent_column and not structure.has_independent_effects
        return structure.has_shared_design and has_kronecker_prior

    @abstractmethod
    def _apply_column_factors(self, noise: Array) -> Array:
        """Multiply row k of `noise` (..., d + Q, D) by a factor of Cₖ."""

    @abstractmethod
    def _apply_transposed_column_factors(self, gradient: Array) -> Array:
        """Multiply row k of `gradient` (d + Q, D) by the transpose of that factor."""

    @abstractmethod
    def _compute_column_log_det(self) -> Array:
        """Return Σₖ log |Cₖ|."""

    @abstractmethod
    def _compute_row_traces(self) -> Array:
        """Return tr Cₖ, (d + Q,)."""

    @abstractmethod
    def _compute_column_trace(self) -> Covariance:
        """Return Σₖ Cₖ, with the structure of Ω."""

    @abstractmethod
    def _compute_gram_traces(self) -> Array:
        """Return tr(Cₖ L_Ωᵀ XᵀX L_Ω), (d + Q,)."""

    @abstractmethod
    def _compute_rotated_variances(self, x: Array) -> Array:
        """Return xᵀ L_Ω Cₖ L_Ωᵀ x, (n, d + Q), for x (n, D)."""

    @abstractmethod
    def _combine_covariances(self, weights: Array) -> Array:
        """Return Σₖ weights[:, k] L_Ω Cₖ L_Ωᵀ, (n, D, D), for `weights` (n, d + Q)."""

    def apply_factor(self, noise: Array) -> Array:
        shrunk = self.row_eigenvectors @ self._apply_column_factors(noise[..., :-1])
        return append_intercepts(shrunk, self.intercept_factor, noise[..., -1:])

    def apply_factor_transpose(self, gradient: Array) -> Array:
        shrunk = self._apply_transposed_column_factors(self.row_eigenvectors.T @ gradient[:, :-1])
        return append_intercepts(shrunk, self.intercept_factor.T, gradient[:, -1:])

    def compute_factor_log_det(self) -> Array:
        return self._compute_column_log_det() / 2 + self.intercept_factor.log_det()

    def compute_traces(self) -> CovarianceTraces:
        d, Q, _, _ = self.transform.sizes
        rows = self.row_eigenvectors
        weighted_rows = rows * self._compute_row_traces()
        intercept_variances = (self.intercept_factor.values.reshape(d, -1) ** 2).sum(1)
        xp = get_array_namespace(intercept_variances)
        return CovarianceTraces(
            tasks=self.transform.task_factor.structure.from_product(weighted_rows[:d], rows[:d]),
            task_effects=weighted_rows[:d] @ rows[d:].T,
            effects=weighted_rows[d:] @ rows[d:].T,
            features=self._compute_column_trace(),
            independent_variances=xp.concatenate([intercept_variances, np.ones(Q)])[:, None],
        )

    def get_task_covariances(self, tasks: slice = slice(None)) -> Array:
        _, _, D, P = self.transform.sizes
        shrunk = self._combine_covariances(self.task_basis[tasks] ** 2)
        intercepts = self.intercept_covariance.diagonal()[tasks, None, None]
        padded = get_array_namespace(shrunk).pad(shrunk, ((0, 0), (0, 1), (0, 1)))
        return padded + intercepts * np.diag(np.arange(P) == D)

    def compute_predictor_variance(self, x: Array) -> Array:
        shrunk = self._compute_rotated_variances(x[:, :-1]) @ self.task_basis.T**2
        return shrunk + x[:, -1:] ** 2 * self.intercept_covariance.diagonal()

    def compute_predictor_covariance(self, x: Array) -> Array:
        assert x.shape[1] == 1, "all tasks share one design"
        variances = self._compute_rotated_variances(x[:, 0, :-1])
        shrunk = (self.task_basis * variances[:, None]) @ self.task_basis.T
        return shrunk + self.intercept_covariance.to_dense()

    def sum_predictor_covariances(self, gram: Array, structure: type[Covariance]) -> Covariance:
        """`gram` must be that of the precision."""
        weighted_basis = self.task_basis * self._compute_gram_traces()
        intercepts = structure.from_covariance(self.intercept_covariance).scale(gram[0, -1, 0, -1])
        return structure.from_product(weighted_basis, self.task_basis) + intercepts


def decompose_rows(
    precision: KroneckerPrecision, transform: WhiteningTransform
) -> tuple[Array, dict]:
    """Return the eigenvalues of Mᵀ R⁻¹ M in ascending order, and the base class's fields."""
    parts = [transform.task_factor.to_dense(), transform.shrunk_loadings]
    row_factor = get_array_namespace(*parts).concatenate(parts, 1)
    whitened = precision.residual_cov.inverse_cholesky().T @ row_factor
    xp = get_array_namespace(whitened)
    eigenvalues, eigenvectors = xp.linalg.eigh(whitened.T @ whitened)
    intercept_factor = _factorize_intercepts(precision, transform)
    intercept_scales = transform.deviation_scale[:, 0]
    return xp.maximum(eigenvalues, 0), {
        "transform": transform,
        "row_eigenvectors": eigenvectors,
        "task_basis": row_factor @ eigenvectors,
        "intercept_factor": intercept_factor,
        "intercept_covariance": intercept_factor.to_covariance().scale_axes(intercept_scales),
    }


def _factorize_intercepts(precision: KroneckerPrecision, transform: WhiteningTransform) -> Factor:
    """Return a factor of (I + N s R⁻¹ s)⁻¹, for the total weight N and the prior scales s."""
    scales = transform.deviation_scale[:, 0]
    whitened = precision.residual_cov.inverse().scale_axes(scales).scale(precision.gram[-1, -1])
    return (whitened + Diagonal(np.ones(len(scales)))).inverse_cholesky()


def append_intercepts(shrunk: Array, factor: Factor, column: Array) -> Array:
    """Return [shrunk, diag(factor, I) column], for a column of shape (..., d + Q, 1)."""
    d = factor.size
    xp = get_array_namespace(shrunk, column)
    intercepts = xp.concatenate([factor @ column[..., :d, :], column[..., d:, :]], -2)
    return xp.concatenate([shrunk, intercepts], -1)
