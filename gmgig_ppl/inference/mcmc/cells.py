"""The cells of a likelihood in a Gibbs sweep, behind one interface for both layouts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.inference.likelihoods import row_products
from gmgig_ppl.inference.likelihoods.base import LikelihoodTerm
from gmgig_ppl.inference.likelihoods.cell_expectations import FamilyState
from gmgig_ppl.inference.likelihoods.quadrature import QuadratureLikelihood, Tiles
from gmgig_ppl.inference.likelihoods.shared_rows import Rows, SharedRowLikelihood
from gmgig_ppl.inference.mcmc.factor_moves import RowFactors
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.cell_families import CellFamilies
from gmgig_ppl.model.families.augmentation import Augmentation, CellQuadratic


@dataclass(frozen=True, eq=False)
class Cells(ABC):
    """Arrays with two axes, the first of which is that of `x`. A predictor omits the offset."""

    x: Array
    data: Rows | Tiles
    weights: Array
    family: FamilyState

    @abstractmethod
    def compute_predictors(self, theta: Array) -> Array:
        """Return each cell's θ[t] · x."""

    @abstractmethod
    def to_cells(self, task_values: Array) -> Array:
        """Return `task_values` (d,) in a shape that broadcasts with the cells."""

    @abstractmethod
    def sum_grams(self, precision: Array, factors: RowFactors | None) -> Array:
        """Return each task's Σ precision · vvᵀ over v = [x, u], (d, P + k, P + k)."""

    @abstractmethod
    def sum_rows(self, values: Array, factors: RowFactors | None) -> Array:
        """Return each task's Σ values · [x, u], (d, P + k)."""

    def bind(self, residual_cov: Covariance) -> CellFamilies:
        variances = self.to_cells(residual_cov.diagonal()) * self.data.relative_variance
        return self.family.bind(variances**0.5, self.data.trials)

    def list_augmentations(self, families: CellFamilies) -> list[Augmentation | None]:
        return [
            group.family.get_augmentation(group.take(self.data.y), group.scale, group.parameters)
            for group in families.groups
        ]

    def sample_quadratic(
        self, key: Array, predictors: Array, residual_cov: Covariance, has_binary_weights: bool
    ) -> CellQuadratic:
        """Draw the latent variables, and return the log density of the predictors given them."""
        families = self.bind(residual_cov)
        eta = predictors + self.data.offset
        parts = []
        for index, augmentation in enumerate(self.list_augmentations(families)):
            assert augmentation is not None
            take = families.groups[index].take
            group_key = jax.random.fold_in(key, index)
            parts.append(
                augmentation.sample(group_key, take(eta), take(self.weights), has_binary_weights)
            )
        precision, linear = families.merge(parts)
        return CellQuadratic(precision, linear - precision * self.data.offset)

    def compute_log_densities(self, predictors: Array, residual_cov: Covariance) -> Array:
        """Return each cell's log density times its weight."""
        eta = jnp.where(self.weights > 0, predictors + self.data.offset, self.data.offset)
        log_densities = self.bind(residual_cov).get_distribution(eta).log_prob(self.data.y)
        return jnp.where(self.weights > 0, self.weights * log_densities, 0)


@dataclass(frozen=True, eq=False)
class _RowCells(Cells):
    def compute_predictors(self, theta: Array) -> Array:
        return row_products.compute_predictors(self.x, theta)

    def to_cells(self, task_values: Array) -> Array:
        return task_values

    def _get_design(self, factors: RowFactors | None) -> Array:
        return row_products.append_columns(self.x, factors.values) if factors else self.x

    def sum_grams(self, precision: Array, factors: RowFactors | None) -> Array:
        return row_products.sum_outer_products(self._get_design(factors), precision)

    def sum_rows(self, values: Array, factors: RowFactors | None) -> Array:
        return row_products.sum_weighted_rows(self._get_design(factors), values)


@dataclass(frozen=True, eq=False)
class _TileCells(Cells):
    data: Tiles
    task_count: int

    def compute_predictors(self, theta: Array) -> Array:
        return (self.x * theta[self.data.task, None]).sum(-1)

    def to_cells(self, task_values: Array) -> Array:
        return get_array_namespace(task_values, self.x).asarray(task_values)[self.data.task, None]

    def sum_grams(self, precision: Array, factors: RowFactors | None) -> Array:
        grams = self.x.mT @ (precision[..., None] * self.x)
        return backend.segment_sum(grams, self.data.task, self.task_count)

    def sum_rows(self, values: Array, factors: RowFactors | None) -> Array:
        sums = (values[..., None] * self.x).sum(1)
        return backend.segment_sum(sums, self.data.task, self.task_count)


def get_cells(likelihood: LikelihoodTerm) -> Cells | None:
    """Return None if `likelihood` does not keep its cells."""
    if isinstance(likelihood, SharedRowLikelihood):
        rows = likelihood.rows
        return _RowCells(likelihood.x, rows, rows.weights, likelihood.family)
    if isinstance(likelihood, QuadratureLikelihood):
        tiles = likelihood.tiles
        task_count = len(likelihood.total_weight)
        return _TileCells(tiles.x, tiles, likelihood.weights, likelihood.family, task_count)
    return None


class CellLikelihood(NamedTuple):
    """The likelihood given any row factors, with the cells' latent variables integrated out."""

    cells: Cells
    factors: RowFactors | None

    def compute_predictors(self, theta: Array) -> Array:
        predictors = self.cells.compute_predictors(theta)
        return predictors + self.factors.compute_predictors() if self.factors else predictors

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        return self.cells.compute_log_densities(self.compute_predictors(theta), residual_cov).sum()

    def compute_scatter(self, theta: Array) -> Covariance:
        """Return the residuals' weighted squares. Only a Gaussian family's R depends on them."""
        data = self.cells.data
        squares = (data.y - data.offset - self.compute_predictors(theta)) ** 2
        weighted = self.cells.weights * squares / data.relative_variance
        # The last column of x is 1.
        return Diagonal(self.cells.sum_rows(weighted, None)[:, -1])
