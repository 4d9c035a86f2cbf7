"""Groups of one output in long form, under any family, through Gaussian pseudo-observations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from gmgig_ppl import backend, limits
from gmgig_ppl.backend import Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import (
    ExpectedLogLikelihood,
    LikelihoodEstimates,
    QuadraticExpansion,
)
from gmgig_ppl.inference.likelihoods.cell_expectations import (
    CHUNK_CELLS,
    VARIANCE_JITTER,
    CellSums,
    FamilyState,
)
from gmgig_ppl.inference.likelihoods.nonconjugate import NonconjugateLikelihood
from gmgig_ppl.inference.likelihoods.parameter_coupling import iter_parameter_couplings
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.inference.solvers.precision import BlockDiagonalPrecision, LikelihoodPrecision
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.cell_families import CellFamilies
from gmgig_ppl.model.families import QUADRATURE_NODES
from gmgig_ppl.model.responses import ResponseModel

_MIN_TILE_SIZE = 4
_MAX_TILE_SIZE = 64


class Tiles(NamedTuple):
    """The observed cells in tiles of equal size, each from one task, for batched products."""

    x: Array  # (tiles, size, P)
    y: Array  # (tiles, size)
    offset: Array  # (tiles, size)
    task: Array  # (tiles,)
    relative_variance: Array  # (tiles, size): the multiplier of R
    trials: Array | None  # (tiles, size)

    def bind(self, family: FamilyState, variances: Array) -> CellFamilies:
        """Return the cells' family, given the diagonal of R."""
        return family.bind(
            (variances[self.task, None] * self.relative_variance) ** 0.5, self.trials
        )


class PseudoObservations(NamedTuple):
    """Each task's sums over its pseudo-observations, weighted by their precisions times R."""

    grams: Array  # (d, P, P)
    cross_products: Array  # (d, P)


class TileState(NamedTuple):
    sums: PseudoObservations  # divided by `auxiliary_scale`
    log_parameters: dict[str, Array]


class _TileSums(NamedTuple):
    cells: CellSums
    pseudo_observations: PseudoObservations
    log_scale_gradient: Array  # (d,)


def _sum_pseudo_observations(
    tiles: Tiles, precision: Array, weighted_response: Array, task_count: int
) -> PseudoObservations:
    tile_grams = tiles.x.mT @ (precision[..., None] * tiles.x)
    tile_cross_products = (weighted_response[:, None] @ tiles.x)[:, 0]
    return PseudoObservations(
        backend.segment_sum(tile_grams, tiles.task, task_count),
        backend.segment_sum(tile_cross_products, tiles.task, task_count),
    )


@pytree_dataclass
class QuadratureLikelihood(NonconjugateLikelihood):
    """The auxiliary state is a `TileState`."""

    tiles: Tiles
    weights: Array  # (tiles, size): 0 in the cells that fill up a task's last tile
    task_weights: Array  # (d,)
    auxiliary_scale: PseudoObservations
    family: FamilyState

    @classmethod
    def from_observations(
        cls,
        observations: Observations,
        design: DesignTransform,
        coefficient_scale: Array,
        responses: ResponseModel,
    ) -> Self:
        d, P = coefficient_scale.shape
        observed_mask = observations.observed_mask
        cell_count = int(observed_mask.sum())
        limits.require_memory(
            4 * cell_count * max(P, len(QUADRATURE_NODES)),
            f"the cells of a {responses.families[0].name} likelihood",
            "Merge repeated rows with weights=, or fit a sample of the rows.",
        )
        task_rows = list(observations.iter_tasks(d))
        tile_size = int(np.clip(cell_count // (2 * d), _MIN_TILE_SIZE, _MAX_TILE_SIZE))
        tile_counts = np.array([-(-rows.row_count // tile_size) for rows in task_rows])
        shape = (int(tile_counts.sum()), tile_size)
        x = np.zeros((shape[0] * tile_size, P))
        # An unused cell holds a valid response, so that its log density is finite.
        y = np.full(len(x), np.take(observations.Y, int(observed_mask.argmax())), float)
        weights = np.zeros(len(x))
        offset = np.zeros(len(x))
        relative_variance = np.ones(len(x))
        trials = None if observations.trials is None else y.copy()
        starts = tile_size * (tile_counts.cumsum() - tile_counts)
        for task, (rows, start) in enumerate(zip(task_rows, starts, strict=True)):
            cells = slice(start, start + rows.row_count)
            x[cells] = design.transform_features(rows.X)
            y[cells] = rows.Y
            if trials is not None:
                trials[cells] = rows.trials
            weights[cells], relative_variance[cells] = rows.split_weights(responses.has_scale)
            offset[cells] = design.intercept_loc[task] + (0 if rows.offset is None else rows.offset)
        tile_tasks = np.repeat(np.arange(d), tile_counts)
        tiles = Tiles(
            x.reshape(*shape, P),
            y.reshape(shape),
            offset.reshape(shape),
            tile_tasks,
            relative_variance.reshape(shape),
            None if trials is None else trials.reshape(shape),
        )

        task_weights = np.bincount(tile_tasks, weights.reshape(shape).sum(1), d)
        response_scale = coefficient_scale[:, -1:]
        feature_scale = response_scale / coefficient_scale
        weighted_scale = (1 + task_weights[:, None]) * feature_scale
        auxiliary_scale = PseudoObservations(
            weighted_scale[:, :, None] * feature_scale[:, None], weighted_scale * response_scale
        )
        family = FamilyState.from_observations(responses, observations, len(QUADRATURE_NODES))
        return cls(tiles, weights.reshape(shape), task_weights, auxiliary_scale, family)

    @property
    def total_weight(self) -> Array:
        return self.task_weights

    @property
    def operation_count(self) -> float:
        P = self.tiles.x.shape[-1]
        return float(self.weights.size * (4 * P**2 + 50 * len(QUADRATURE_NODES)))

    def with_sites(self, sites: dict[str, Array]) -> Self:
        return replace(self, family=self.family.with_sites(sites))

    def _to_auxiliary(self, sums: PseudoObservations) -> PseudoObservations:
        return PseudoObservations(
            sums.grams / self.auxiliary_scale.grams,
            sums.cross_products / self.auxiliary_scale.cross_products,
        )

    def init_auxiliary(self) -> TileState:
        tiles = self.tiles
        scale = self.auxiliary_scale
        units = scale.cross_products[:, -1:] / scale.grams[:, -1, -1:]
        (cells,) = tiles.bind(self.family, np.ones(len(units))).groups
        eta, precision = cells.linearize_response(tiles.y, tiles.offset, units[tiles.task])
        precision = self.weights * precision
        sums = _sum_pseudo_observations(
            tiles, precision, precision * (eta - tiles.offset), len(self.task_weights)
        )
        return TileState(self._to_auxiliary(sums), self.family.init_log_parameters())

    def compute_observed_precision(
        self, auxiliary: TileState, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        grams = auxiliary.sums.grams * self.auxiliary_scale.grams
        return BlockDiagonalPrecision(grams / residual_cov.diagonal()[:, None, None])

    def expand(
        self, auxiliary: TileState, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        precision = self.compute_observed_precision(auxiliary, residual_cov)
        cross_products = auxiliary.sums.cross_products * self.auxiliary_scale.cross_products
        fitted = precision.multiply(theta)
        gradient = residual_cov.inverse() @ cross_products - fitted
        return QuadraticExpansion(precision, gradient, auxiliary.log_parameters)

    def _integrate(
        self, family: FamilyState, theta: Array, task_covariances: Array, variances: Array
    ) -> _TileSums:
        sum_tiles = partial(_sum_tiles, family, theta, task_covariances, variances)
        # Each chunk returns sums for all d tasks, so it has at least d tiles.
        chunk_size = max(CHUNK_CELLS // self.weights.shape[1], len(theta))
        return backend.sum_over_chunks(sum_tiles, self.weights, self.tiles, chunk_size)

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        variances = residual_cov.diagonal()
        family = self.family.with_log_parameters(expansion.context)
        sums = self._integrate(family, theta, covariance.get_task_covariances(), variances)
        # A Gaussian likelihood with this scatter has the same gradient in the log scale.
        scatter = Diagonal(variances * (self.task_weights + sums.log_scale_gradient))
        state = TileState(
            self._to_auxiliary(sums.pseudo_observations), family.update(sums.cells.parameters)
        )
        return ExpectedLogLikelihood(sums.cells.value + family.compute_log_prior(), scatter, state)

    def estimate_sites(
        self,
        auxiliary: TileState,
        theta: Array,
        build_covariance: Callable[[], CoefficientCovariance],
        residual_cov: Covariance,
    ) -> LikelihoodEstimates:
        if not self.family.learned:
            return LikelihoodEstimates({})

        covariances = build_covariance().get_task_covariances()

        def compute_gradients(family: FamilyState) -> tuple[Array, CellSums]:
            sums = self._integrate(family, theta, covariances, residual_cov.diagonal())
            grams, cross_products = sums.pseudo_observations
            return residual_cov.inverse() @ (
                cross_products - (grams * theta[:, None]).sum(-1)
            ), sums.cells

        family = self.family.with_log_parameters(auxiliary.log_parameters)
        sites = family.estimate_sites(compute_gradients(family)[1].parameters)
        return LikelihoodEstimates(
            sites, None, partial(iter_parameter_couplings, family, compute_gradients)
        )

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        tiles = self.tiles
        eta = (tiles.x * theta[tiles.task, None]).sum(-1) + tiles.offset
        cells = tiles.bind(self.family, residual_cov.diagonal()).get_distribution(eta)
        return jnp.where(self.weights > 0, self.weights * cells.log_prob(tiles.y), 0).sum()


def _sum_tiles(
    family: FamilyState,
    theta: Array,
    task_covariances: Array,
    variances: Array,
    weights: Array,
    tiles: Tiles,
) -> _TileSums:
    xp = get_array_namespace(theta, task_covariances, weights)
    d = len(theta)
    residual_variance = variances[tiles.task, None]
    mean = (tiles.x @ theta[tiles.task, :, None])[..., 0]
    variance = xp.einsum("tnp,tnp->tn", tiles.x @ task_covariances[tiles.task], tiles.x)
    sd = (variance + VARIANCE_JITTER * residual_variance) ** 0.5
    sums, cells = family.integrate(
        tiles.bind(family, variances), tiles.y, weights, mean + tiles.offset, sd
    )
    precision = cells.precision * residual_variance
    weighted_response = cells.gradient * residual_variance + precision * mean
    return _TileSums(
        sums,
        _sum_pseudo_observations(tiles, precision, weighted_response, d),
        backend.segment_sum(cells.log_scale_gradient.sum(1), tiles.task, d),
    )
