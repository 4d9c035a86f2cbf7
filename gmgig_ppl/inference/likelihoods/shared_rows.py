"""Outputs of any families that share their rows, and are independent given the row factors.

The factors are uncertain features, and q(θ, Λ) = q(θ) q(Λ | θ) is jointly Gaussian. The solvers see
the quadratic in θ that remains when Λ is integrated out.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from gmgig_ppl import backend, limits, linalg
from gmgig_ppl.backend import Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods import row_products
from gmgig_ppl.inference.likelihoods.base import (
    Coupling,
    ExpectedLogLikelihood,
    LikelihoodEstimates,
    LoadingConditional,
    QuadraticExpansion,
)
from gmgig_ppl.inference.likelihoods.cell_expectations import (
    CHUNK_CELLS,
    VARIANCE_JITTER,
    CellExpectations,
    CellSums,
    FamilyState,
)
from gmgig_ppl.inference.likelihoods.parameter_coupling import iter_parameter_couplings
from gmgig_ppl.inference.likelihoods.quadrature import PseudoObservations
from gmgig_ppl.inference.likelihoods.row_factors import (
    LoadingMoments,
    RowFactorLikelihood,
    RowFactorModel,
    RowFactorState,
    is_shift_coupling_feasible,
)
from gmgig_ppl.inference.likelihoods.row_products import pack, pack_weights, unpack
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.inference.solvers.precision import BlockDiagonalPrecision, LikelihoodPrecision
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.cell_families import CellFamilies
from gmgig_ppl.model.families import QUADRATURE_NODES
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.model.row_factors import LOADINGS, ROW_FACTORS, RowFactorTerm

# The number of quadrature nodes from each total weight of the cells on.
_NODE_COUNTS = {0: 20, 2_000: 10, 100_000: 6}
_CELL_ARRAY_COUNT = 12
# The share of an output's mean precision that is added to each cell's, to standardize residuals.
_RESIDUAL_PRECISION_FLOOR = 0.1
_RESIDUAL_SD_FRACTION = 1e-3


class Rows(NamedTuple):
    y: Array  # (N, d), with a placeholder in each missing cell
    weights: Array  # (N, d): of the cells' log densities
    offset: Array  # (N, d)
    relative_variance: Array  # (N, 1): the multiplier of R
    trials: Array | None  # (N, d)


class SharedRowState(NamedTuple):
    sums: PseudoObservations  # over the columns [x, u], divided by their scales
    log_parameters: dict[str, Array]
    factors: RowFactorState


class _JointMoments(NamedTuple):
    """Of each task's coefficients [θ, Λ], for P + k columns."""

    mean: Array
    covariance: Array
    loadings: LoadingMoments


@pytree_dataclass
class SharedRowLikelihood(RowFactorLikelihood):
    x: Array  # (N, P), or (N, d, P) for paired designs
    rows: Rows
    family: FamilyState
    factor_model: RowFactorModel
    feature_scale: Array  # (P,)
    precision_scale: Array  # (d,): about the sum of the pseudo-observations' precisions, times R

    @classmethod
    def from_observations(
        cls,
        observations: Observations,
        design: DesignTransform,
        coefficient_scale: Array,
        responses: ResponseModel,
        term: RowFactorTerm,
    ) -> Self:
        limits.require_memory(
            _CELL_ARRAY_COUNT * observations.Y.size + observations.X.size,
            "the cells of Y",
            "Merge repeated rows with weights=, or fit a sample of the rows.",
        )
        mask = observations.observed_mask
        row_weights, relative_variance = observations.split_weights(responses.has_scale)
        weights = mask * row_weights[:, None]
        node_count = min(count for size, count in _NODE_COUNTS.items() if weights.sum() >= size)
        family = FamilyState.from_observations(responses, observations, node_count)
        trials = None if observations.trials is None else np.where(mask, observations.trials, 0)
        y = family.bind(np.ones(()), trials).fill_unobserved(
            np.asarray(observations.Y, float), mask
        )
        offset = np.where(mask, 0 if observations.offset is None else observations.offset, 0)
        X = np.where(observations.used_design_mask[..., None], observations.X, design.feature_mean)
        units = coefficient_scale[:, -1]
        unscaled = cls(
            x=design.transform_features(X),
            rows=Rows(y, weights, offset + design.intercept_loc, relative_variance, trials),
            family=family,
            factor_model=RowFactorModel.from_term(term, observations),
            feature_scale=units[0] / coefficient_scale[0],
            precision_scale=np.ones(len(units)),
        )
        total = unscaled._linearize(family, unscaled.rows.offset)[1].sum(0)
        return replace(unscaled, precision_scale=np.where(total > 0, total, 1))

    @property
    def total_weight(self) -> Array:
        return self.rows.weights.sum(0)

    @property
    def operation_count(self) -> float:
        width = self.x.shape[-1] + self.residual_rank
        return float(self.rows.y.size * (4 * width**2 + 50 * self.family.node_count))

    def with_sites(self, sites: dict[str, Array]) -> Self:
        rows = self.rows
        if LOADINGS in sites:
            rows = rows._replace(offset=rows.offset + sites[ROW_FACTORS] @ sites[LOADINGS].T)
        return replace(self, rows=rows, family=self.family.with_sites(sites))

    def _bind(self, family: FamilyState, rows: Rows, variances: Array) -> CellFamilies:
        if not family.responses.has_scale:
            return family.bind(np.ones(()), rows.trials)
        return family.bind((variances * rows.relative_variance) ** 0.5, rows.trials)

    def _get_scales(self, rank: int) -> PseudoObservations:
        columns = get_array_namespace(self.feature_scale).append(self.feature_scale, np.ones(rank))
        weighted = self.precision_scale[:, None] * columns
        return PseudoObservations(
            weighted[..., None] * columns, weighted * self.factor_model.units[:, None]
        )

    def _linearize(self, family: FamilyState, eta: Array) -> tuple[Array, Array]:
        """Return each cell's first pseudo-observation without the offset, and its precision."""
        rows = self.rows
        units = self.factor_model.units
        values, precision = self._bind(family, rows, np.ones(len(units))).map_groups(
            lambda group, *arrays: group.linearize_response(*arrays), rows.y, eta, units
        )
        return values - rows.offset, rows.weights * precision

    def _sum_pseudo_observations(
        self, factors: RowFactorState, precision: Array, weighted_values: Array
    ) -> PseudoObservations:
        """Return the scaled sums, for the cells' precisions and their products with the values."""
        P = self.x.shape[-1]
        x = row_products.append_columns(self.x, factors.means)
        grams = row_products.sum_outer_products(x, precision)
        if factors.rank:
            added = unpack(precision.T @ factors.covariances)
            grams = grams + get_array_namespace(added).pad(added, ((0, 0), (P, 0), (P, 0)))
        cross_products = row_products.sum_weighted_rows(x, weighted_values)
        scales = self._get_scales(factors.rank)
        return PseudoObservations(grams / scales.grams, cross_products / scales.cross_products)

    def _start(self, family: FamilyState, eta: Array, factors: RowFactorState) -> SharedRowState:
        values, precision = self._linearize(family, eta)
        sums = self._sum_pseudo_observations(factors, precision, precision * values)
        return SharedRowState(sums, family.init_log_parameters(), factors)

    def init_auxiliary(self) -> SharedRowState:
        return self._start(self.family, self.rows.offset, RowFactorState.empty(len(self.x)))

    def compute_residuals(
        self, auxiliary: SharedRowState, theta: Array, residual_cov: Covariance
    ) -> Array:
        family = self.family.with_log_parameters(auxiliary.log_parameters)
        mean = row_products.compute_predictors(self.x, theta)
        sd = _RESIDUAL_SD_FRACTION * self.factor_model.units * np.ones_like(mean)
        gradient, precision, _ = self._integrate(family, mean, sd, residual_cov)[1]
        weights = np.where(self.rows.weights > 0, self.rows.weights, 1)
        floor = _RESIDUAL_PRECISION_FLOOR * np.abs(precision).sum(0) / weights.sum(0)
        return gradient / weights / (np.abs(precision) / weights + floor).clip(1e-300) ** 0.5

    def add_row_factors(
        self, auxiliary: SharedRowState, theta: Array, residual_cov: Covariance
    ) -> SharedRowState:
        if not self.residual_rank:
            return auxiliary
        family = self.family.with_log_parameters(auxiliary.log_parameters)
        mean = row_products.compute_predictors(self.x, theta)
        if (loadings := self.factor_model.initial_loadings) is None:
            residuals = self.compute_residuals(auxiliary, theta, residual_cov)
            factors = self.factor_model.init_state(residuals, len(self.x))
            return self._start(family, mean + self.rows.offset, factors)

        # Update q(u) with Λ held at its estimate, first from the pseudo-observations that start EM.
        family = self.family
        d, k = loadings.shape
        joint = np.hstack([theta, loadings])
        moments = _JointMoments(
            joint,
            np.zeros((*joint.shape, joint.shape[1])),
            LoadingMoments(loadings, np.zeros((d, k, k))),
        )
        values, precision = self._linearize(family, mean + self.rows.offset)
        precision = precision / residual_cov.diagonal()
        cells = CellExpectations(precision * (values - mean), precision, precision)
        factors = self._update_factors(
            self.factor_model.init_state_at_loadings(loadings, len(self.x)), moments, cells
        )
        eta = mean + self.rows.offset + factors.means @ loadings.T
        return self._start(family, eta, factors)

    def select_row_factors(self, auxiliary: SharedRowState, mask: np.ndarray) -> SharedRowState:
        columns = np.r_[np.ones(self.x.shape[-1], bool), mask]
        grams, cross_products = auxiliary.sums
        sums = PseudoObservations(grams[:, columns][:, :, columns], cross_products[:, columns])
        return auxiliary._replace(sums=sums, factors=auxiliary.factors.select(mask))

    def expand(
        self, auxiliary: SharedRowState, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        P = self.x.shape[-1]
        scales = self._get_scales(auxiliary.factors.rank)
        variances = residual_cov.diagonal()[:, None]
        grams = auxiliary.sums.grams * scales.grams / variances[..., None]
        cross_products = auxiliary.sums.cross_products * scales.cross_products / variances

        factor = self.factor_model.factorize_loadings(auxiliary.factors, grams[:, P:, P:])
        whitened = factor.mT @ grams[:, P:, :P]
        whitened_cross_products = cross_products[:, None, P:] @ factor
        precision = BlockDiagonalPrecision(grams[:, :P, :P] - whitened.mT @ whitened)
        gradient = cross_products[:, :P] - (whitened_cross_products @ whitened)[:, 0]
        mean_at_zero = (factor @ whitened_cross_products.mT)[..., 0]
        conditional = LoadingConditional(mean_at_zero, -factor @ whitened, factor)
        return QuadraticExpansion(
            precision, gradient - precision.multiply(theta), (auxiliary, conditional)
        )

    def _compute_joint_moments(
        self, conditional: LoadingConditional, theta: Array, task_covariances: Array
    ) -> _JointMoments:
        xp = get_array_namespace(theta, task_covariances)
        cross = conditional.gain @ task_covariances
        covariance = backend.matmul_transposed(conditional.factor, conditional.factor)
        loadings = LoadingMoments(
            conditional.compute_mean(theta),
            covariance + backend.matmul_transposed(cross, conditional.gain),
        )
        joint = xp.block([[task_covariances, cross.mT], [cross, loadings.covariance]])
        return _JointMoments(xp.concatenate([theta, loadings.mean], 1), joint, loadings)

    def _compute_predictors(
        self, moments: _JointMoments, factors: RowFactorState, residual_cov: Covariance
    ) -> tuple[Array, Array]:
        """Return the mean, without the offset, and the SD of each cell's predictor under q."""
        x = row_products.append_columns(self.x, factors.means)
        variance = row_products.compute_quadratic_forms(x, moments.covariance)
        if factors.rank:
            variance += factors.covariances @ pack_weights(moments.loadings.second_moments).T
        jitter = VARIANCE_JITTER * self.factor_model.units**2
        if self.family.responses.has_scale:
            jitter = VARIANCE_JITTER * residual_cov.diagonal()
        return row_products.compute_predictors(x, moments.mean), (variance.clip(0) + jitter) ** 0.5

    def _integrate(
        self, family: FamilyState, mean: Array, sd: Array, residual_cov: Covariance
    ) -> tuple[CellSums, CellExpectations]:
        def integrate_chunk(chunk: tuple[Rows, Array, Array]) -> tuple[CellSums, CellExpectations]:
            rows, mean, sd = chunk
            cells = self._bind(family, rows, residual_cov.diagonal())
            return family.integrate(cells, rows.y, rows.weights, mean + rows.offset, sd)

        chunk_cells = CHUNK_CELLS * len(QUADRATURE_NODES) // family.node_count
        return backend.scan_chunks(
            integrate_chunk, (self.rows, mean, sd), chunk_cells // mean.shape[1] + 1
        )

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        state, conditional = expansion.context
        factors = state.factors
        family = self.family.with_log_parameters(state.log_parameters)
        moments = self._compute_joint_moments(conditional, theta, covariance.get_task_covariances())
        mean, sd = self._compute_predictors(moments, factors, residual_cov)
        sums, cells = self._integrate(family, mean, sd, residual_cov)
        value = sums.value + family.compute_log_prior()
        if factors.rank:
            value -= self.factor_model.compute_divergence(
                factors, moments.loadings, conditional.factor
            )
            factors = self._update_factors(factors, moments, cells)
            factors, _ = self.factor_model.expand_parameters(factors, moments.loadings)

        variances = residual_cov.diagonal()
        precision = cells.precision * variances
        pseudo_sums = self._sum_pseudo_observations(
            factors, precision, cells.gradient * variances + precision * mean
        )
        # A Gaussian likelihood with this scatter has the same gradient in the log scale.
        scatter = Diagonal(variances * (self.total_weight + cells.log_scale_gradient.sum(0)))
        new_state = SharedRowState(pseudo_sums, family.update(sums.parameters), factors)
        return ExpectedLogLikelihood(value, scatter, new_state)

    def _update_factors(
        self, factors: RowFactorState, moments: _JointMoments, cells: CellExpectations
    ) -> RowFactorState:
        """Return the q(u) that is optimal for the pseudo-observations."""
        xp = get_array_namespace(cells.precision)
        k = factors.rank
        frequencies = self.factor_model.frequencies[:, None]
        inverse_frequencies = 1 / xp.where(frequencies > 0, frequencies, 1)
        x = row_products.append_columns(self.x, factors.means)
        gradient = cells.gradient @ moments.loadings.mean
        gradient -= row_products.sum_projections(x, cells.precision, moments.covariance[:, -k:])
        gradient = gradient * inverse_frequencies - factors.means

        def sum_information(precision: Array) -> Array:
            return unpack(precision @ pack(moments.loadings.second_moments) * inverse_frequencies)

        factor = linalg.inverse_cholesky(np.eye(k) + sum_information(cells.precision.clip(0)))
        covariances = backend.matmul_transposed(factor, factor)
        if not self.family.responses.is_log_concave:
            # This has the fixed point (covariances⁻¹ − negative)⁻¹, and stays positive definite.
            negative = sum_information((-cells.precision).clip(0))
            middle = negative + negative @ unpack(factors.covariances) @ negative
            covariances = covariances + covariances @ middle @ covariances
        step = xp.einsum("nij,nj->ni", covariances, gradient)
        return factors._replace(means=factors.means + step, covariances=pack(covariances))

    def compute_observed_precision(
        self, auxiliary: SharedRowState, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        theta = np.zeros((len(self.precision_scale), self.x.shape[-1]))
        precision, _, (_, conditional) = self.expand(auxiliary, theta, residual_cov)
        if is_shift_coupling_feasible(self.x, conditional.mean_at_zero):
            return precision
        # Without the coupling, the factors' variance is added to each cell's.
        blocks = precision.get_task_blocks()
        mean_precision = blocks[:, -1, -1] / self.total_weight.clip(1)
        ratios = 1 + mean_precision * (conditional.mean_at_zero**2).sum(1)
        return BlockDiagonalPrecision(blocks / ratios[:, None, None])

    def estimate_sites(
        self,
        auxiliary: SharedRowState,
        theta: Array,
        build_covariance: Callable[[], CoefficientCovariance],
        residual_cov: Covariance,
    ) -> LikelihoodEstimates:
        factors = auxiliary.factors
        if not (factors.rank or self.family.learned):
            return LikelihoodEstimates({})
        precision, _, (_, conditional) = self.expand(auxiliary, theta, residual_cov)
        family = self.family.with_log_parameters(auxiliary.log_parameters)
        moments = self._compute_joint_moments(
            conditional, theta, build_covariance().get_task_covariances()
        )
        mean, sd = self._compute_predictors(moments, factors, residual_cov)

        def compute_gradients(family: FamilyState) -> tuple[Array, CellSums]:
            sums, cells = self._integrate(family, mean, sd, residual_cov)
            return row_products.sum_weighted_rows(self.x, cells.gradient), sums

        def iter_couplings() -> Iterator[Coupling]:
            yield from iter_parameter_couplings(family, compute_gradients)
            yield from self.factor_model.iter_couplings(self.x, moments.loadings.mean, precision)

        sites = (
            family.estimate_sites(compute_gradients(family)[1].parameters) if family.learned else {}
        )
        if not factors.rank:
            return LikelihoodEstimates(sites, None, iter_couplings)
        sites |= self.factor_model.estimate_sites(factors, moments.loadings)
        return LikelihoodEstimates(sites, conditional, iter_couplings)

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        rows = self.rows
        eta = row_products.compute_predictors(self.x, theta) + rows.offset
        cells = self._bind(self.family, rows, residual_cov.diagonal())
        log_densities = cells.get_distribution(eta).log_prob(rows.y)
        return jnp.where(rows.weights > 0, rows.weights * log_densities, 0).sum()
