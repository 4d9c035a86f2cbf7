"""Predictions for numeric rows, computed in chunks of bounded size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.validation import validate_finite_features
from gmgig_ppl.model.families import FamilySpec
from gmgig_ppl.model.families.ordinal import Ordinal
from gmgig_ppl.prediction.cells import PredictiveCells
from gmgig_ppl.prediction.dependence import (
    FactorCells,
    JointlyGaussianCells,
    RowDependence,
    select_dependence,
)
from gmgig_ppl.prediction.moments import PosteriorMoments
from gmgig_ppl.prediction.predictive import CellPredictive

_CHUNK_ELEMENTS = 2**20
# In long form each chunk loops over its tasks, so it grows to about this many rows per task.
_CHUNK_ROWS_PER_TASK = 256
_MAX_CHUNK_GROWTH = 16


@dataclass(frozen=True, eq=False)
class Predictor:
    """Each result is (n,) if `observations` has tasks, and otherwise (n, d).

    If `is_conditional`, a prediction is conditional on the observed cells of its row, and that of
    an observed cell is its value.
    """

    moments: PosteriorMoments
    observations: Observations
    is_conditional: bool = False

    @property
    def family(self) -> FamilySpec:
        return self.moments.fitted.model.family

    @cached_property
    def dependence(self) -> RowDependence:
        return select_dependence(self.moments, self.observations)

    @property
    def has_correlated_cells(self) -> bool:
        """Whether the cells of a row are jointly Gaussian, with a full R."""
        return isinstance(self.dependence, JointlyGaussianCells)

    def _map_cells(self, function: Callable[[Observations, PredictiveCells], Array]) -> Array:
        def compute_chunk(rows: Observations) -> Array:
            cells = self.build_predictive(rows)
            return function(
                rows, self.dependence.condition(rows, cells) if self.is_conditional else cells
            )

        if self.is_conditional:
            self._validate_features(self.observations.used_design_mask)
        return self.map_chunks(compute_chunk, is_joint=self.is_conditional)

    def _restore_observed(self, values: Array, observed_values: Array | float) -> Array:
        if not self.is_conditional:
            return values
        return np.where(np.isnan(self.observations.Y), values, observed_values)

    def predict_mean(self) -> Array:
        if self.is_conditional or not self.family.has_identity_link:
            mean = self._map_cells(lambda rows, cells: cells.compute_mean())
            return self._restore_observed(mean, self.observations.Y)
        if self.observations.task is None and self.observations.X.dtype == float:
            return self._compute_eta(self.observations)  # one product, without a copy of X
        return self.map_chunks(self._compute_eta)

    def predict_std(self, includes_noise: bool) -> Array:
        def compute_variance(rows: Observations, cells: PredictiveCells) -> Array:
            return (
                cells.map_predictives(CellPredictive.compute_variance)
                if includes_noise
                else cells.variance
            )

        return self._restore_observed(np.sqrt(self._map_cells(compute_variance)), 0.0)

    def predict_interval(self, level: float, includes_noise: bool | None) -> tuple[Array, Array]:
        """With `includes_noise=None`, the intervals include it unless an output is binary."""
        probabilities = np.array([1 - level, 1 + level]) / 2

        def compute_bounds(rows: Observations, cells: PredictiveCells) -> Array:
            def compute_family_bounds(predictive: CellPredictive) -> Array:
                family = predictive.family
                has_noise = not family.is_binary if includes_noise is None else includes_noise
                shifts = np.zeros((2, 1))
                if (family.has_identity_link or not has_noise) and not self.is_conditional:
                    shifts = self._compute_quantile_shifts(
                        rows, cells, predictive, probabilities, has_noise
                    )
                bounds = []
                for shift, probability in zip(shifts, probabilities, strict=True):
                    shifted = replace(predictive, mean=predictive.mean + shift)
                    method = (
                        shifted.compute_quantile if has_noise else shifted.compute_mean_quantile
                    )
                    bounds.append(method(probability))
                # The mean of a custom family may decrease in η.
                return np.sort(np.stack(bounds, 1), 1)

            if rows.task is None:
                return cells.map_predictives(compute_family_bounds)
            return cells.map_predictives(lambda x: compute_family_bounds(x).T).T

        bounds = self._map_cells(compute_bounds)
        Y = self.observations.Y
        return self._restore_observed(bounds[:, 0], Y), self._restore_observed(bounds[:, 1], Y)

    def _compute_quantile_shifts(
        self,
        rows: Observations,
        cells: PredictiveCells,
        predictive: CellPredictive,
        probabilities: Array,
        has_noise: bool,
    ) -> np.ndarray:
        """Return `moments.compute_quantile_shifts` of one family, with the probabilities first."""
        noise_variance = has_noise * cells.families.map_groups(
            lambda group, mean: group.scale**2 * np.ones(mean.shape[-1:]), cells.mean
        )
        shifts = self.moments.compute_quantile_shifts(
            rows.X, rows.task, probabilities, noise_variance
        )
        shifts = np.moveaxis(np.atleast_2d(shifts), -1, 0)
        return np.asarray(predictive.cells.take(shifts))

    def predict_probabilities(self) -> Array:
        """Return the probability of each level of the ordinal outputs, with one more axis.

        That axis has the length of the longest list of levels, and other entries are 0.
        """
        width = max(map(len, self.moments.fitted.model.responses.levels))

        def compute_family_probabilities(predictive: CellPredictive, y: Array) -> Array:
            family, _, _, _, parameters = predictive.cells
            if not isinstance(family, Ordinal):
                return np.zeros((width, *y.shape))
            probabilities = predictive.average(
                lambda eta: family.compute_probabilities(eta, parameters)
            )
            if self.is_conditional:
                is_level = family.to_index(y, parameters)[..., None] == np.arange(width)
                probabilities = np.where(np.isnan(y)[..., None], probabilities, is_level)
            return np.moveaxis(np.asarray(probabilities), -1, 0)

        return self._map_cells(
            lambda rows, cells: np.moveaxis(
                cells.map_predictives(compute_family_probabilities, rows.Y), 0, -1
            )
        )

    def predict_row_factors(self) -> Array:
        """Return the mean of each row's factors given its observed cells, (n, k)."""
        dependence = self.dependence
        if not isinstance(dependence, FactorCells):
            raise ValueError("The model has no row factors, because its residual_rank is 0.")
        self._validate_features(self.observations.used_design_mask)
        return self.map_chunks(
            lambda rows: dependence.infer_factors(rows, self.build_predictive(rows)).factors.mean,
            is_joint=True,
        )

    def compute_log_density(self) -> Array:
        """Return the joint log predictive density of each row's observed cells, (n,)."""
        self._validate_features(self.observations.used_design_mask)
        return self.map_chunks(
            lambda rows: self.dependence.compute_log_density(rows, self.build_predictive(rows)),
            is_joint=True,
        )

    def map_chunks(
        self, function: Callable[[Observations], Array], is_joint: bool = False
    ) -> Array:
        """Concatenate `function` over chunks of rows. If `is_joint`, it uses `dependence`."""
        rows = self.observations
        d = self.moments.task_count
        if rows.task is None:
            row_size = self.dependence.elements_per_row if is_joint else d
            chunk_size = max(_CHUNK_ELEMENTS // (rows.X[:1].size + row_size), 1)
        else:
            chunk_size = max(_CHUNK_ELEMENTS // (rows.X[:1].size + 1), 1)
            chunk_size = max(
                chunk_size, min(d * _CHUNK_ROWS_PER_TASK, _MAX_CHUNK_GROWTH * chunk_size)
            )
        with np.errstate(invalid="ignore"):
            first = function(rows.take(slice(chunk_size)))
            result = np.empty((rows.row_count, *first.shape[1:]))
            result[:chunk_size] = first
            for start in range(chunk_size, rows.row_count, chunk_size):
                chunk = slice(start, start + chunk_size)
                result[chunk] = function(rows.take(chunk))
        return result

    def build_predictive(self, rows: Observations) -> PredictiveCells:
        """Return the marginal distribution of each cell in these rows."""
        moments = self.moments
        tasks = slice(None) if rows.task is None else rows.task
        responses = moments.fitted.model.responses
        mean = self._compute_eta(rows)
        if rows.trials is not None:
            mean = np.where(np.isnan(rows.trials) & responses.locate_trials(rows), np.nan, mean)
        cells = PredictiveCells(
            families=responses.bind_rows(
                moments.fitted.family_sites, moments.residual_variance, rows
            ),
            mean=mean,
            variance=moments.compute_predictor_variance(rows.X, rows.task),
            residual_dof=moments.residual_dof[tasks],
        )
        if not moments.fitted.model.residual_rank:
            return cells
        return replace(cells, factor_variance=moments.loadings.factor_variances[tasks])

    def _compute_eta(self, rows: Observations) -> Array:
        """Return E[η]. A row of X that is all NaN gives NaN, and a partly NaN one is an error."""
        with np.errstate(invalid="ignore"):
            eta = self.moments.compute_predictor_mean(rows.X, rows.task)
            # With one design, a feature that is not finite affects every column of η.
            total = (eta[:, 0] if rows.layout == "wide" else eta).sum()
        if not np.isfinite(total):
            self._validate_features(np.asarray(~np.isnan(self.observations.X).all(-1)))
        return eta if rows.offset is None else eta + rows.offset

    def _validate_features(self, used_mask: Array) -> None:
        features = self.moments.fitted.model.hyperparameters.features
        validate_finite_features(self.observations.X, used_mask, features)
