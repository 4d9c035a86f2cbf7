"""Covariance matrices and their factors, with the structure of each as its type.

Every method runs on NumPy and on JAX arrays, and every type is a pytree.
"""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import Self

import numpy as np

from gmgig_ppl import backend
from gmgig_ppl.backend import (
    STATIC,
    Array,
    Scalar,
    cached_if_numpy,
    get_array_namespace,
    pytree_dataclass,
)


class Factor(ABC):
    """A triangular or diagonal p × p matrix L, which represents the covariance L Lᵀ."""

    values: Array

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    @abstractmethod
    def structure(self) -> type["Covariance"]:
        """The type of L Lᵀ."""

    @property
    @abstractmethod
    def T(self) -> Self:
        """Lᵀ."""

    @abstractmethod
    def __matmul__(self, matrix: Array) -> Array:
        """Return L M, for M of shape (..., p, n)."""

    @abstractmethod
    def solve(self, matrix: Array) -> Array:
        """Return L⁻¹ M, for M of shape (p, n)."""

    @abstractmethod
    def diagonal(self) -> Array:
        """Return the diagonal of L, (p,)."""

    @abstractmethod
    def to_dense(self) -> Array:
        """Return L, (p, p)."""

    @abstractmethod
    def to_covariance(self) -> "Covariance":
        """Return L Lᵀ."""

    @abstractmethod
    def transform_covariance(self, covariance: "Covariance") -> "Covariance":
        """Return L S Lᵀ."""

    @abstractmethod
    def extend_with_identity(self, size: int) -> Self:
        """Return the block diagonal matrix diag(L, I) of this total size."""

    @abstractmethod
    def split_scales(self) -> tuple[Array, Self]:
        """Return the SDs of L Lᵀ, (p,), and the factor of its correlation matrix."""

    def transform_rows(self, matrix: Array) -> Array:
        """Return M Lᵀ, for M of shape (..., n, p)."""
        return (self @ matrix.mT).mT

    def transform_matrices(self, matrices: Array) -> Array:
        """Return L S Lᵀ, for symmetric S of shape (..., p, p)."""
        return self @ (self @ matrices).mT

    def log_det(self) -> Array:
        """Return log |L|."""
        return get_array_namespace(self.values).log(self.diagonal()).sum()


@pytree_dataclass
class DiagonalFactor(Factor):
    values: Array  # (p,)

    @property
    def structure(self) -> type["Covariance"]:
        return Diagonal

    @property
    def T(self) -> Self:
        return self

    def __matmul__(self, matrix: Array) -> Array:
        return self.values[:, None] * matrix

    def solve(self, matrix: Array) -> Array:
        return matrix / self.values[:, None]

    def diagonal(self) -> Array:
        return self.values

    def to_dense(self) -> Array:
        return get_array_namespace(self.values).diag(self.values)

    def to_covariance(self) -> "Covariance":
        return Diagonal(self.values**2)

    def transform_covariance(self, covariance: "Covariance") -> "Covariance":
        return covariance.scale_axes(self.values)

    def extend_with_identity(self, size: int) -> Self:
        xp = get_array_namespace(self.values)
        return type(self)(xp.concatenate([self.values, xp.ones(size - self.size)]))

    def split_scales(self) -> tuple[Array, Self]:
        return self.values, type(self)(np.ones(self.size))

    def transform_rows(self, matrix: Array) -> Array:
        return matrix * self.values

    def transform_matrices(self, matrices: Array) -> Array:
        return matrices * (self.values[:, None] * self.values)


@pytree_dataclass
class TriangularFactor(Factor):
    values: Array  # (p, p)
    lower: bool = field(default=True, metadata=STATIC)

    @property
    def structure(self) -> type["Covariance"]:
        return Dense

    @property
    def T(self) -> Self:
        return type(self)(self.values.T, not self.lower)

    def __matmul__(self, matrix: Array) -> Array:
        return self.values @ matrix

    def solve(self, matrix: Array) -> Array:
        return backend.solve_triangular(self.values, matrix, lower=self.lower)

    def diagonal(self) -> Array:
        return self.values.diagonal()

    def to_dense(self) -> Array:
        return self.values

    def to_covariance(self) -> "Covariance":
        return Dense(self.values @ self.values.T)

    def transform_covariance(self, covariance: "Covariance") -> "Covariance":
        return Dense(self.values @ (covariance @ self.values.T))

    def extend_with_identity(self, size: int) -> Self:
        return type(self)(extend_with_identity(self.values, size), self.lower)

    def split_scales(self) -> tuple[Array, Self]:
        sds = (self.values**2).sum(1) ** 0.5
        return sds, type(self)(self.values / sds[:, None], self.lower)

    def transform_rows(self, matrix: Array) -> Array:
        return matrix @ self.values.T


class Covariance(ABC):
    """A symmetric p × p matrix S: a covariance, a precision or a scatter matrix.

    The methods here work through the dense matrix, and a subclass overrides those that its
    structure makes cheaper. The class methods build the given matrix in the structure of the class.
    """

    @property
    def size(self) -> int:
        return self.diagonal().shape[-1]

    @property
    def is_diagonal(self) -> bool:
        return False

    @abstractmethod
    def diagonal(self) -> Array:
        """Return the variances, (..., p)."""

    @abstractmethod
    def to_dense(self) -> Array:
        """Return S, (..., p, p)."""

    def to_array(self) -> Array:
        """Return the value of S as a sample site: (p,) for a diagonal, and otherwise (p, p)."""
        return self.to_dense()

    @classmethod
    def from_array(cls, array: Array) -> "Covariance":
        """Invert `to_array`. With leading batch axes, only the accessors are defined."""
        return Dense(array)

    @classmethod
    def from_covariance(cls, covariance: "Covariance") -> "Covariance":
        return covariance if isinstance(covariance, Dense) else Dense(covariance.to_dense())

    @classmethod
    def from_product(cls, left: Array, right: Array) -> "Covariance":
        """Build left rightᵀ, which must be symmetric, from two (p, n) arrays."""
        return Dense(left @ right.T)

    @classmethod
    def from_symmetrized_product(cls, left: Array, right: Array) -> "Covariance":
        """Build left rightᵀ + right leftᵀ from two (p, n) arrays."""
        product = left @ right.T
        return Dense(product + product.T)

    def __matmul__(self, matrix: Array) -> Array:
        return self.to_dense() @ matrix

    def __add__(self, other: "Covariance") -> "Covariance":
        return Dense(self.to_dense() + other.to_dense())

    def __sub__(self, other: "Covariance") -> "Covariance":
        return self + other.scale(-1.0)

    def scale(self, multiplier: Scalar) -> "Covariance":
        """Return c S. A `Diagonal` also accepts one multiplier per entry."""
        return Dense(multiplier * self.to_dense())

    def scale_axes(self, scales: Array) -> "Covariance":
        """Return diag(scales) S diag(scales)."""
        return Dense(scales[..., :, None] * self.to_dense() * scales[..., None, :])

    def add_low_rank(self, factor: Array) -> "Covariance":
        """Return S + F Fᵀ, for F of shape (..., p, k)."""
        return Dense(self.to_dense() + factor @ factor.mT)

    def take_leading(self, size: int) -> "Covariance":
        """Return the block of the first `size` rows and columns."""
        return Dense(self.to_dense()[..., :size, :size])

    def cholesky(self) -> Factor:
        """Return the lower triangular L with L Lᵀ = S."""
        return self._cholesky

    @cached_if_numpy
    def _cholesky(self) -> Factor:
        return TriangularFactor(backend.cholesky(self.to_dense()))

    def inverse_cholesky(self) -> Factor:
        """Return the upper triangular U with U Uᵀ = S⁻¹."""
        return self._inverse_cholesky

    @cached_if_numpy
    def _inverse_cholesky(self) -> Factor:
        upper_factor = self.cholesky().to_dense().T
        return TriangularFactor(backend.invert_upper_triangular(upper_factor), lower=False)

    def inverse(self) -> "Covariance":
        return self._inverse

    @cached_if_numpy
    def _inverse(self) -> "Covariance":
        return self.inverse_cholesky().to_covariance()

    def log_det(self) -> Array:
        return 2 * self.cholesky().log_det()

    def trace_product(self, other: "Covariance") -> Array:
        """Return tr(S other)."""
        if other.is_diagonal:
            return other.trace_product(self)
        return (self.to_dense() * other.to_dense()).sum()

    def to_correlation(self) -> Array:
        """Return the correlation matrix, (..., p, p)."""
        scales = self.diagonal() ** 0.5
        return self.to_dense() / scales[..., None, :] / scales[..., :, None]

    def to_unconstrained(self) -> Array:
        """Return coordinates without units: log variances and, off the diagonal, correlations."""
        variances = self.diagonal()
        xp = get_array_namespace(variances)
        return xp.where(
            np.eye(len(variances), dtype=bool), xp.log(variances), self.to_correlation()
        )

    @classmethod
    def from_unconstrained(cls, coordinates: Array) -> "Covariance":
        """Invert `to_unconstrained`. The result need not be positive definite."""
        xp = get_array_namespace(coordinates)
        correlation = xp.where(np.eye(len(coordinates), dtype=bool), 1, coordinates)
        return Dense(correlation).scale_axes(xp.exp(coordinates.diagonal() / 2))


@pytree_dataclass
class Dense(Covariance):
    """A covariance with no structure."""

    matrix: Array  # (p, p)

    @property
    def size(self) -> int:
        return self.matrix.shape[-1]

    def diagonal(self) -> Array:
        return self.matrix.diagonal(axis1=-2, axis2=-1)

    def to_dense(self) -> Array:
        return self.matrix


@pytree_dataclass
class Diagonal(Covariance):
    """A covariance of independent variables."""

    variances: Array  # (p,)

    @property
    def is_diagonal(self) -> bool:
        return True

    def diagonal(self) -> Array:
        return self.variances

    def to_dense(self) -> Array:
        return get_array_namespace(self.variances).where(
            np.eye(self.size, dtype=bool), self.variances[..., None], 0
        )

    def to_array(self) -> Array:
        return self.variances

    @classmethod
    def from_array(cls, array: Array) -> Covariance:
        return cls(array)

    @classmethod
    def from_covariance(cls, covariance: Covariance) -> Covariance:
        return cls(covariance.diagonal())

    @classmethod
    def from_product(cls, left: Array, right: Array) -> Covariance:
        return cls((left * right).sum(-1))

    @classmethod
    def from_symmetrized_product(cls, left: Array, right: Array) -> Covariance:
        return cls(2 * (left * right).sum(-1))

    def __matmul__(self, matrix: Array) -> Array:
        return self.variances[:, None] * matrix

    def __add__(self, other: Covariance) -> Covariance:
        if other.is_diagonal:
            return Diagonal(self.variances + other.diagonal())
        return other + self

    def scale(self, multiplier: Scalar) -> Covariance:
        return Diagonal(multiplier * self.variances)

    def scale_axes(self, scales: Array) -> Covariance:
        return Diagonal(scales**2 * self.variances)

    def add_low_rank(self, factor: Array) -> Covariance:
        return LowRankPlusDiagonal(factor, self.variances)

    def take_leading(self, size: int) -> Covariance:
        return Diagonal(self.variances[..., :size])

    def cholesky(self) -> Factor:
        return DiagonalFactor(self.variances**0.5)

    def inverse_cholesky(self) -> Factor:
        return DiagonalFactor(self.variances**-0.5)

    def inverse(self) -> Covariance:
        return Diagonal(1 / self.variances)

    def trace_product(self, other: Covariance) -> Array:
        return self.variances @ other.diagonal()

    def to_unconstrained(self) -> Array:
        return get_array_namespace(self.variances).log(self.variances)

    @classmethod
    def from_unconstrained(cls, coordinates: Array) -> Covariance:
        return cls(get_array_namespace(coordinates).exp(coordinates))


@pytree_dataclass
class LowRankPlusDiagonal(Covariance):
    """F Fᵀ + diag(variances), whose diagonal and products cost O(pk)."""

    factor: Array  # (p, k)
    variances: Array  # (p,)

    def diagonal(self) -> Array:
        return self.variances + (self.factor**2).sum(-1)

    def to_dense(self) -> Array:
        return Diagonal(self.variances).to_dense() + self.factor @ self.factor.mT

    def __matmul__(self, matrix: Array) -> Array:
        return self.variances[:, None] * matrix + self.factor @ (self.factor.T @ matrix)


def parse_covariance(array: Array) -> Covariance:
    """Return the covariance that a site's value or a user's array (p,) or (p, p) represents."""
    return Diagonal(array) if array.ndim == 1 else Dense(array)


def inverse_cholesky(precision: Array) -> Array:
    """Return the upper triangular U with U Uᵀ = precision⁻¹, for shape (..., p, p)."""
    return backend.invert_upper_triangular(backend.cholesky(precision).mT)


def extend_with_identity(matrix: Array, size: int) -> Array:
    """Return the block diagonal matrix diag(matrix, I) of this total size."""
    xp = get_array_namespace(matrix)
    p = len(matrix)
    top = xp.concatenate([matrix, np.zeros((p, size - p))], 1)
    return xp.concatenate([top, np.eye(size - p, size, p)])


def log_det_triangular(factors: Array) -> Array:
    """Return the sum of log |L| over triangular matrices of shape (..., p, p)."""
    return get_array_namespace(factors).log(factors.diagonal(axis1=-2, axis2=-1)).sum()


def compute_symmetric_factor(covariance: Array) -> Array:
    """Return A with A Aᵀ = covariance, which may be singular and have entries in any units."""
    variances = covariance.diagonal()
    scales = np.where(variances > 0, variances, 1) ** 0.5
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales / scales[:, None])
    return scales[:, None] * (eigenvectors * eigenvalues.clip(0) ** 0.5) @ eigenvectors.T


def mask_covariance(covariance: Array, mask: Array) -> Array:
    """Replace the rows and columns where `mask` (..., p) is False by those of the identity."""
    both_selected = mask[..., None] & mask[..., None, :]
    xp = get_array_namespace(covariance, mask)
    return xp.where(both_selected, covariance, np.eye(mask.shape[-1]))


def whiten_masked(residuals: Array, covariance: Array, mask: Array) -> tuple[Array, Array]:
    """Return rᵀ S⁻¹ r and log |S| / 2, over the entries of each row that `mask` selects.

    Args:
        residuals: (..., n, p). Entries that are not selected may be NaN.
        covariance: (p, p) or (n, p, p).
        mask: (n, p).
    """
    xp = get_array_namespace(residuals, covariance, mask)
    factors = xp.linalg.cholesky(mask_covariance(covariance, mask))
    half_log_det = xp.log(factors.diagonal(axis1=-2, axis2=-1)).sum(-1)
    factors = xp.broadcast_to(factors, (*residuals.shape, residuals.shape[-1]))
    selected = xp.where(mask, residuals, 0)[..., None]
    whitened = backend.solve_triangular(factors, selected, lower=True)
    return (whitened**2).sum((-2, -1)), half_log_det
