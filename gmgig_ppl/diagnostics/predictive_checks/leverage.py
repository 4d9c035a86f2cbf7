"""Checks for rows that determine their task's coefficients almost alone."""

import numpy as np
from scipy import special

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.loo import build_loo_predictive
from gmgig_ppl.diagnostics.predictive_checks.base import (
    CheckResult,
    Criterion,
    Evidence,
    Failure,
    ModelCheck,
    describe_cells,
    format_items,
)
from gmgig_ppl.diagnostics.predictive_checks.cells import Cells
from gmgig_ppl.diagnostics.predictive_checks.residuals import Residuals
from gmgig_ppl.prediction.predictor import Predictor

_ADVICE = (
    "Verify the features of those rows. Exclude wrong rows with weights= of 0, or transform a "
    "skewed feature, as in 'y ~ log(x)'."
)

# A cell is a candidate if its leverage h is at least this, and h / (1 − h) is this multiple of
# the same odds for the mean leverage of its task's other cells.
_MIN_LEVERAGE = 0.5
_MIN_ODDS_RATIO = 10
_MAX_CANDIDATE_COUNT = 100
# Leaving out a cell amplifies the error of an approximate posterior by 1 / (1 − leverage). This is
# the least denominator that a test statistic uses.
_MIN_LEVERAGE_COMPLEMENT = 0.01

_CENTRAL_QUANTILE = 0.05
_QUANTILE_ELEMENTS = 2**20
_MIN_QUANTILE_ROWS = 200
_MIN_RANGE_ROWS = 10
# Outlying feature values are relevant if they make up this much of a task's sum of squares.
_MIN_SUM_OF_SQUARES_FRACTION = 0.5


class LeverageCheck(ModelCheck):
    """The shift that a high-leverage cell causes in its own predictor, in leave-one-out SDs.

    High leverage alone is no misfit. The test is whether the cell contradicts the other rows.
    """

    name = "high leverage"
    threshold = 2.0

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        candidates = _find_candidates(residuals)
        if not len(candidates):
            return CheckResult(0.0, 1.0)
        evidence = _test_influence(residuals, candidates).adjust_p_values()
        statistic, p_value = criterion.select_test(evidence)
        failures = candidates[criterion.find_failures(evidence)]
        if not len(failures):
            return CheckResult(statistic, p_value)
        cause = (
            f"The fit at {describe_cells(cells, failures)} depends mostly on the row's own "
            f"response, and is up to {statistic:.1f} SDs from the prediction of the other rows."
        )
        return CheckResult(statistic, p_value, Failure(cause, _ADVICE))


class FeatureOutlierCheck(ModelCheck):
    """A feature's largest distance from its median, in widths of its central 90% range.

    One such value fixes its task's slope near 0 with a small SD, and no residual need show that.
    The model does not define a distribution of X, so this check has no p-value.
    """

    name = "feature outliers"
    threshold = 30.0

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        medians, widths, largest_distances = _measure_features(cells.observations)
        is_suspect = largest_distances >= criterion.threshold
        statistic = largest_distances[~is_suspect].max(initial=0)
        cell_distances = np.zeros(cells.count)
        features = []
        for index in np.flatnonzero(is_suspect).tolist():
            distances = np.abs(cells.gather_feature(index) - medians[index]) / widths[index]
            distances = _mask_irrelevant_distances(cells, distances, criterion.threshold)
            if distances.any():
                features.append(residuals.features[index])
                cell_distances = np.maximum(cell_distances, distances)
        if not features:
            return CheckResult(float(statistic), np.nan)
        outliers = np.flatnonzero(cell_distances)
        outliers = outliers[np.argsort(-cell_distances[outliers], kind="stable")]
        statistic = cell_distances.max()
        cause = (
            f"Extreme values of {format_items('feature', features)}, up to {statistic:,.0f} times "
            f"the central 90% range from the median, give {describe_cells(cells, outliers)} high "
            "leverage."
        )
        return CheckResult(float(statistic), np.nan, Failure(cause, _ADVICE))


def _find_candidates(residuals: Residuals) -> Array:
    """Return the indices of the cells whose leverage is high, also relative to their task."""
    by_task = residuals.cells.by_task
    leverages = residuals.leverages
    other_sums = by_task.broadcast_to_cells(by_task.compute_sums(leverages)) - leverages
    other_counts = by_task.broadcast_to_cells(by_task.sizes - 1)
    other_means = other_sums / np.maximum(other_counts, 1)
    odds = leverages / np.maximum(1 - leverages, _MIN_LEVERAGE_COMPLEMENT)
    is_unusual = (other_counts > 0) & (odds * (1 - other_means) > _MIN_ODDS_RATIO * other_means)
    candidates = np.flatnonzero(is_unusual & (leverages >= _MIN_LEVERAGE))
    return candidates[np.argsort(-leverages[candidates], kind="stable")[:_MAX_CANDIDATE_COUNT]]


def _test_influence(residuals: Residuals, candidates: Array) -> Evidence:
    """Test each shift of E[η], whose variance under the model is the decrease in Var(η)."""
    cells = residuals.cells
    predictor = Predictor(
        residuals.predictor.moments, cells.observations.take(cells.row[candidates])
    )

    def compute_shifts_and_leverages(rows: Observations) -> Array:
        full = predictor.build_predictive(rows)
        left_out = build_loo_predictive(predictor, rows)
        with np.errstate(divide="ignore"):  # the variance of a missing cell may be 0
            shifts = np.abs(full.mean - left_out.mean) / left_out.variance**0.5
            return np.stack([shifts, 1 - full.variance / left_out.variance], -1)

    values = predictor.map_chunks(compute_shifts_and_leverages, predictor.has_correlated_cells)
    if cells.observations.task is None:
        values = values[np.arange(len(candidates)), cells.task[candidates]]
    shifts, leverages = values.T
    # Overdispersion, and rows that count as several copies, make the other rows overconfident.
    by_task = cells.by_task
    inflations = by_task.broadcast_to_cells(by_task.total_weights / by_task.effective_sizes)
    shifts = shifts / (residuals.robust_scale * inflations[candidates] ** 0.5)
    shifts = shifts * np.minimum((1 - leverages) / _MIN_LEVERAGE_COMPLEMENT, 1) ** 0.5
    scores = shifts / np.maximum(leverages, _MIN_LEVERAGE) ** 0.5
    return Evidence(shifts, 2 * special.ndtr(-scores))


def _measure_features(observations: Observations) -> tuple[Array, Array, Array]:
    """Return each feature's median, central range, and largest distance in units of that range.

    A feature whose central range is 0, such as a rare indicator, has an infinite range.
    """
    X = observations.X
    if observations.layout == "paired":
        X = X[observations.observed_mask]
    sample_size = max(_QUANTILE_ELEMENTS // max(X.shape[1], 1), _MIN_QUANTILE_ROWS)
    sample = np.sort(np.asarray(X[:: -(-len(X) // sample_size)], float), axis=0)
    # Rounding inward excludes the extremes of a small sample from the range.
    rank = min(int(np.ceil(_CENTRAL_QUANTILE * len(sample))), (len(sample) - 1) // 2)
    medians = sample[len(sample) // 2]
    widths = sample[-1 - rank] - sample[rank]
    widths = np.where((widths > 0) & (len(sample) >= _MIN_RANGE_ROWS), widths, np.inf)
    return medians, widths, np.maximum(X.max(0) - medians, medians - X.min(0)) / widths


def _mask_irrelevant_distances(cells: Cells, distances: Array, threshold: float) -> Array:
    """Keep the distances from `threshold` on, in tasks where they dominate the sum of squares."""
    by_task = cells.by_task
    outlying = np.where(distances >= threshold, distances, 0)
    is_dominant = by_task.compute_means(outlying**2) >= (
        _MIN_SUM_OF_SQUARES_FRACTION * by_task.compute_means(distances**2)
    )
    return outlying * by_task.broadcast_to_cells(is_dominant)
