"""Data augmentation: a latent variable per cell, given which the log density is quadratic in η.

A cell's weight is the power of its density. Each scheme here is exact for any weight from 0.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.distributions.polya_gamma import compute_unit_mean, sample_gamma, sample_polya_gamma


class CellQuadratic(NamedTuple):
    """The log density `linear` · η − `precision` · η² / 2 of each cell, up to a constant."""

    precision: Array
    linear: Array


class Augmentation(ABC):
    """The latent variables of some cells, whose responses and parameters are known."""

    @abstractmethod
    def sample(
        self, key: Array, eta: Array, weights: Array, has_binary_weights: bool
    ) -> CellQuadratic:
        """Draw the latent variables given η, and return the log density given them.

        Args:
            key: A random key.
            eta: The predictors.
            weights: Of the cells' log densities, in the shape of `eta`.
            has_binary_weights: Whether every weight is 0 or 1.
        """

    @abstractmethod
    def compute_mean_precision(self, eta: Array, weights: Array) -> Array:
        """Return the expected precision of `sample`."""


@dataclass(frozen=True, eq=False)
class GaussianAugmentation(Augmentation):
    """A log density that is quadratic already, so that there is no latent variable."""

    y: Array
    scale: Array

    def sample(
        self, key: Array, eta: Array, weights: Array, has_binary_weights: bool
    ) -> CellQuadratic:
        precision = self.compute_mean_precision(eta, weights)
        return CellQuadratic(precision, precision * self.y)

    def compute_mean_precision(self, eta: Array, weights: Array) -> Array:
        return weights / self.scale**2


@dataclass(frozen=True, eq=False)
class GammaAugmentation(Augmentation):
    """The Student t density as a mixture of normal densities, whose precision is gamma."""

    y: Array
    scale: Array
    dof: Scalar

    def sample(
        self, key: Array, eta: Array, weights: Array, has_binary_weights: bool
    ) -> CellQuadratic:
        precision = sample_gamma(key, weights * (self.dof + 1) / 2) / self._compute_rate(eta)
        return CellQuadratic(precision, precision * self.y)

    def compute_mean_precision(self, eta: Array, weights: Array) -> Array:
        return weights * (self.dof + 1) / 2 / self._compute_rate(eta)

    def _compute_rate(self, eta: Array) -> Array:
        return (self.dof * self.scale**2 + (self.y - eta) ** 2) / 2


@dataclass(frozen=True, eq=False)
class PolyaGammaAugmentation(Augmentation):
    """A product of factors exp(ψ)^successes / (1 + exp(ψ))^count, with ψ = η + shift.

    Each has its own ω ~ PG(count, ψ). The factors are on the first axis of the arrays, and the
    other axes broadcast with the cells.
    """

    successes: Array
    count: Array
    shift: Scalar = 0.0
    has_binary_counts: bool = False  # whether every count is 0 or 1

    def sample(
        self, key: Array, eta: Array, weights: Array, has_binary_weights: bool
    ) -> CellQuadratic:
        is_binary = has_binary_weights and self.has_binary_counts
        omega = sample_polya_gamma(key, weights * self.count, eta + self.shift, is_binary)
        linear = weights * (self.successes - self.count / 2) - omega * self.shift
        return CellQuadratic(omega.sum(0), linear.sum(0))

    def compute_mean_precision(self, eta: Array, weights: Array) -> Array:
        return (weights * self.count * compute_unit_mean(eta + self.shift)).sum(0)
