"""A square factor of a low-rank-plus-diagonal covariance, whose products cost O(pk)."""

from typing import Self

import numpy as np

from gmgig_ppl.backend import Array, pytree_dataclass
from gmgig_ppl.linalg import Covariance, Dense, Factor, LowRankPlusDiagonal


@pytree_dataclass
class LowRankUpdateFactor(Factor):
    """L = diag(values) + left rightᵀ, which is not triangular. NumPy only."""

    values: Array  # (p,)
    left: Array  # (p, k)
    right: Array  # (p, k)

    @classmethod
    def from_covariance(cls, covariance: LowRankPlusDiagonal) -> Self:
        """Return the SDs of the diagonal part, times the symmetric root of what remains."""
        scales = covariance.variances**0.5
        axes, norms, _ = np.linalg.svd(covariance.factor / scales[:, None], full_matrices=False)
        return cls(scales, scales[:, None] * axes * (np.hypot(1, norms) - 1), axes)

    @property
    def structure(self) -> type[Covariance]:
        return Dense

    @property
    def T(self) -> Self:
        return type(self)(self.values, self.right, self.left)

    def __matmul__(self, matrix: Array) -> Array:
        return self.values[:, None] * matrix + self.left @ (self.right.T @ matrix)

    def _compute_capacitance(self) -> Array:
        return np.eye(self.left.shape[1]) + self.right.T / self.values @ self.left

    def solve(self, matrix: Array) -> Array:
        projection = self.right.T / self.values @ matrix
        correction = self.left @ np.linalg.solve(self._compute_capacitance(), projection)
        return (matrix - correction) / self.values[:, None]

    def log_det(self) -> Array:
        return np.log(self.values).sum() + np.linalg.slogdet(self._compute_capacitance())[1]

    def diagonal(self) -> Array:
        return self.values + (self.left * self.right).sum(1)

    def to_dense(self) -> Array:
        return np.diag(self.values) + self.left @ self.right.T

    def to_covariance(self) -> Covariance:
        return Dense(self @ self.to_dense().T)

    def transform_covariance(self, covariance: Covariance) -> Covariance:
        return Dense(self.transform_matrices(covariance.to_dense()))

    def extend_with_identity(self, size: int) -> Self:
        padding = ((0, size - self.size), (0, 0))
        values = np.r_[self.values, np.ones(size - self.size)]
        return type(self)(values, np.pad(self.left, padding), np.pad(self.right, padding))

    def split_scales(self) -> tuple[Array, Self]:
        low_rank_squares = (self.left @ (self.right.T @ self.right) * self.left).sum(1)
        sds = (self.values * (2 * self.diagonal() - self.values) + low_rank_squares) ** 0.5
        return sds, type(self)(self.values / sds, self.left / sds[:, None], self.right)

    def transform_rows(self, matrix: Array) -> Array:
        return matrix * self.values + matrix @ self.right @ self.left.T
