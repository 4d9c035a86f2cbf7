"""The likelihood's precision Λ over θ (d, P): the negative Hessian of the log-likelihood."""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import STATIC, Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.linalg import Covariance, Factor


class LikelihoodPrecision(ABC):
    @property
    @abstractmethod
    def couples_tasks(self) -> bool:
        """Whether Λ has a nonzero block between two tasks."""

    @property
    def has_shared_design(self) -> bool:
        """Whether Λ is a `KroneckerPrecision`."""
        return False

    @abstractmethod
    def get_task_blocks(self) -> Array:
        """Return the diagonal blocks of Λ, (d, P, P)."""

    @abstractmethod
    def to_dense(self) -> Array:
        """Return Λ, (d, P, d, P)."""

    @abstractmethod
    def multiply(self, theta: Array) -> Array:
        """Return Λ θ, (d, P)."""


@pytree_dataclass
class DensePrecision(LikelihoodPrecision):
    matrix: Array  # (d, P, d, P)

    @property
    def couples_tasks(self) -> bool:
        return True

    def get_task_blocks(self) -> Array:
        return self.matrix.diagonal(axis1=0, axis2=2).transpose(2, 0, 1)

    def to_dense(self) -> Array:
        return self.matrix

    def multiply(self, theta: Array) -> Array:
        return (self.matrix * theta).sum((2, 3))


@pytree_dataclass
class BlockDiagonalPrecision(LikelihoodPrecision):
    blocks: Array  # (d, P, P)

    @property
    def couples_tasks(self) -> bool:
        return False

    def get_task_blocks(self) -> Array:
        return self.blocks

    def to_dense(self) -> Array:
        return self.blocks[:, :, None] * np.eye(len(self.blocks))[:, None, :, None]

    def multiply(self, theta: Array) -> Array:
        return (self.blocks * theta[:, None]).sum(-1)


class GramSpectrum(NamedTuple):
    """The eigendecomposition of L_Ωᵀ XᵀX L_Ω, for an L_Ω whose first entry is `reference_scale`."""

    eigenvalues: Array  # (D,)
    eigenvectors: Array  # (D, D)
    reference_scale: Array

    @classmethod
    def from_gram(cls, gram: Array, feature_factor: Factor) -> Self:
        D = feature_factor.size
        whitened = feature_factor.T.transform_matrices(gram[:D, :D])
        xp = get_array_namespace(whitened)
        eigenvalues, eigenvectors = xp.linalg.eigh(whitened)
        return cls(xp.maximum(eigenvalues, 0), eigenvectors, feature_factor.diagonal()[0])


@pytree_dataclass
class KroneckerPrecision(LikelihoodPrecision):
    """Λ = R⁻¹ ⊗ gram, for one centered design that all tasks share."""

    residual_cov: Covariance
    gram: Array  # (P, P): Σₙ wₙ xₙ xₙᵀ, whose last entry is the total weight
    # Two facts that make `KroneckerSolver` faster. If only the scale of Ω changes during a fit,
    # the spectrum is computed once. If R is a multiple of Σ, most eigenvalues over tasks are equal.
    cached_spectrum: GramSpectrum | None = None
    is_tied: bool = field(default=False, metadata=STATIC)

    @property
    def couples_tasks(self) -> bool:
        return not self.residual_cov.is_diagonal

    @property
    def has_shared_design(self) -> bool:
        return True

    def get_task_blocks(self) -> Array:
        return self.residual_cov.inverse().diagonal()[:, None, None] * self.gram

    def to_dense(self) -> Array:
        return self.residual_cov.inverse().to_dense()[:, None, :, None] * self.gram[:, None, :]

    def multiply(self, theta: Array) -> Array:
        return self.residual_cov.inverse() @ (theta @ self.gram)

    def compute_spectrum(self, feature_factor: Factor) -> tuple[Array, Array]:
        """Return the eigenvalues and eigenvectors of L_Ωᵀ XᵀX L_Ω."""
        spectrum = self.cached_spectrum or GramSpectrum.from_gram(self.gram, feature_factor)
        relative_scale = feature_factor.diagonal()[0] / spectrum.reference_scale
        return spectrum.eigenvalues * relative_scale**2, spectrum.eigenvectors
