"""The centers and units of X and Y that the default priors use.

They are robust, so that an outlier or a shift between tasks does not set the prior of every task.
The tasks' means and variances are winsorized, and so are the rows of a non-Gaussian family.
"""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.sufficient_statistics import (
    SufficientStatistics,
    compute_scale,
    is_nonconstant,
)
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.linalg import inverse_cholesky
from gmgig_ppl.model.families import Family
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.model.spec import ModelSpec

# The unit of an output that is constant over more than two rows, relative to its value.
_CONSTANT_OUTPUT_SCALE = 1e-8
_RESPONSE_SAMPLE_SIZE = 256
_RIDGE = 1e-8


class DataScales(NamedTuple):
    feature_center: np.ndarray | None  # one per feature; None for the mean of X
    feature_scale: np.ndarray  # one per feature
    intercept_loc: np.ndarray  # (d,): the linear predictor at the center
    task_scale: np.ndarray  # (d,): the unit of each output
    # The SD that the tasks' intercepts at the center could have, in units of `task_scale`.
    intercept_spread: float = 1.0
    # Whether the intercepts' prior stays weak, so that only variation within tasks sets the slopes.
    has_free_intercepts: bool = False


def list_data_scales(spec: ModelSpec, dataset: Dataset, is_projected: bool) -> list[DataScales]:
    """Return the scales for the pooled estimates and, if they differ, those for per-task estimates.

    The second set measures each feature by its variation within tasks, and has free intercepts. If
    the tasks' features lie far apart, similar intercepts would force the slopes to be 0 or equal.
    The center of a projected X stays at its mean.
    """
    family = spec.family
    statistics = dataset.statistics
    d = len(dataset.tasks)
    families = build_response_model(spec, dataset).families
    has_units = np.resize([output.has_units for output in families], d)
    if not family.is_gaussian:
        rows = dataset.require_observations(f"The {family.name} likelihood")
        rows = _winsorize_rows(rows, include_responses=family.has_units)
        statistics = SufficientStatistics.from_observations(rows, d)
    if statistics.layout == "long":
        candidates = _list_group_scales(statistics, family.has_units)
    else:
        task_scale = compute_output_sds(statistics)
        if has_units.all() and has_residual_units(dataset):
            task_scale = task_scale * _compute_relative_residual_sds(statistics)
        center = None if family.is_gaussian else statistics.feature_mean
        candidates = [
            DataScales(
                center, statistics.feature_scale, statistics.marginals.mean[:, -1], task_scale
            )
        ]
    changes: dict = {"feature_center": None} if is_projected else {}
    if not family.has_units:
        rows = dataset.require_observations(f"The {family.name} likelihood")
        changes["intercept_loc"] = np.full(d, _estimate_constant_predictor(families[0], rows))
        changes["task_scale"] = np.ones(d)
    elif not has_units.all():
        task_rows = dataset.require_observations(f"The {family.name} likelihood").iter_tasks(d)
        changes["intercept_loc"] = np.array(candidates[0].intercept_loc)
        for task, rows in enumerate(task_rows):
            if not has_units[task]:
                changes["intercept_loc"][task] = _estimate_constant_predictor(families[task], rows)
        changes["task_scale"] = np.where(has_units, candidates[0].task_scale, 1.0)
    candidates = [scales._replace(**changes) for scales in candidates]
    if spec.has_separate_intercept:
        return candidates
    return [_measure_from_origin(candidates[0], statistics, family.has_units)]


def build_response_model(spec: ModelSpec, dataset: Dataset) -> ResponseModel:
    """Return the outputs' families, with their levels in `dataset`, and with units of 1."""
    family = spec.family
    if family.has_levels:
        rows = dataset.require_observations(f"The {family.name} likelihood")
        return ResponseModel.from_observations(family, rows, dataset.tasks)
    outputs = None if dataset.statistics.layout == "long" else dataset.tasks
    return ResponseModel.from_spec(family, outputs, None)


def _measure_from_origin(
    scales: DataScales, statistics: SufficientStatistics, has_units: bool
) -> DataScales:
    """Return the scales of a model without μ, which are root mean squares instead of SDs."""
    center = statistics.feature_mean if scales.feature_center is None else scales.feature_center
    is_varying = is_nonconstant(center, statistics.pooled.variance[:-1])
    feature_scale = np.hypot(center, scales.feature_scale * (is_varying | (center == 0)))
    # Outputs share one factor. With its own, m would fit each output's mean by construction.
    factors = np.hypot(1, has_units * scales.intercept_loc / scales.task_scale)
    task_scale = scales.task_scale * np.median(factors)
    return DataScales(None, feature_scale, np.zeros(len(task_scale)), task_scale, 0.0, True)


def compute_output_sds(statistics: SufficientStatistics) -> np.ndarray:
    """Return the SD of each task's output, (d,), which in long form is that of all rows."""
    weight, means, sums_of_squares = statistics.marginals
    if statistics.layout == "long":
        mean, variance = statistics.pooled
        return np.full(len(weight), _compute_output_scale(mean[-1], variance[-1], weight.sum()))
    variance = sums_of_squares[:, -1] / np.where(weight > 0, weight, 1)
    return _compute_output_scale(means[:, -1], variance, statistics.counts.frequencies)


def has_residual_units(dataset: Dataset) -> bool:
    """Return True if several outputs have enough rows for their residual SDs to be their units."""
    statistics = dataset.statistics
    residual_dof = statistics.counts.frequencies.min() - len(dataset.features) - 1
    has_outputs = statistics.layout != "long" and len(dataset.tasks) > 1
    return has_outputs and residual_dof >= CONFIG.min_residual_unit_dof


def _compute_relative_residual_sds(statistics: SufficientStatistics) -> np.ndarray:
    """Return each output's least-squares residual SD over its SD, divided by their geometric mean.

    An output's SD rises with its estimated coefficients. In that unit they would vary less than
    their sampling error, and the model would shrink them too much.
    """
    weight, means, sums_of_squares = statistics.marginals
    if statistics.is_joint and statistics.layout == "wide":
        D = len(statistics.feature_mean)
        products = statistics.moments.centered_products
        grams = products[None, :D, :D]
        cross_products = products[None, :D, D:]
    else:
        products = statistics.task_moments.centered_products
        grams = products[:, :-1, :-1]
        cross_products = products[:, :-1, -1:]
    scale = statistics.feature_scale[:, None]
    ridge = _RIDGE * weight.max() * np.eye(len(scale))
    factors = inverse_cholesky(grams / scale / scale.T + ridge)
    explained = ((factors.mT @ (cross_products / scale)) ** 2).sum(1).ravel()
    total = sums_of_squares[:, -1]
    is_varying = is_nonconstant(means[:, -1], total / weight)
    fraction = (explained / np.where(is_varying, total, np.inf)).clip(0, 1)
    log_ratios = np.log1p(-(1 - CONFIG.explained_unit_fraction) * fraction) / 2
    return np.exp(log_ratios - log_ratios.sum() / max(is_varying.sum(), 1))


def _compute_output_scale(mean: np.ndarray, variance: np.ndarray, weight: np.ndarray) -> np.ndarray:
    # A constant output has almost no noise, but one with only one or two rows could have any.
    is_exact = ~is_nonconstant(mean, variance) & (weight > 2)
    return compute_scale(mean, variance) * np.where(is_exact, _CONSTANT_OUTPUT_SCALE, 1)


def _list_group_scales(statistics: SufficientStatistics, has_units: bool) -> list[DataScales]:
    weight, means, sums_of_squares = statistics.marginals
    d = len(weight)
    total_weight = weight.sum()
    reliability = _compute_task_reliability(statistics)
    weights = weight[:, None] * reliability
    clipped_means = _winsorize(means, weight[:, None] > 0)
    # Subtracting one task's mean gives a constant column a variance of exactly 0.
    origin = clipped_means[weight.argmax()]
    center = origin + (weights * (clipped_means - origin)).sum(0) / weights.sum(0)
    within_squares = (reliability * sums_of_squares).sum(0)

    def compute_total_variance(task_means: np.ndarray) -> np.ndarray:
        return (within_squares + (weights * (task_means - center) ** 2).sum(0)) / total_weight

    # If a column varies within enough tasks, that variation determines the slopes.
    variance = compute_total_variance(clipped_means)
    within_dof = (statistics.counts.frequencies - 1).clip(0) @ (sums_of_squares > 0)
    within_variance = within_squares / np.maximum(within_dof, 1)
    is_identified = (within_dof >= CONFIG.min_within_dof) & is_nonconstant(center, within_variance)
    bound = np.where(is_identified, CONFIG.max_total_to_within_variance * within_variance, np.inf)
    bounded_variance = np.minimum(variance, bound)
    output_scale = _compute_output_scale(center[-1], bounded_variance[-1], total_weight)
    between_variance = ((means - center)[weight > 0] ** 2).mean(0)
    output_spread = has_units * between_variance[-1] / output_scale**2

    def build_scales(feature_variance: np.ndarray, has_free_intercepts: bool) -> DataScales:
        scale = compute_scale(center[:-1], feature_variance[:-1])
        # Slopes that together change y by one unit move a task's intercept by its shift.
        feature_spread = (between_variance[:-1] / scale**2).sum() / max(len(scale), 1)
        return DataScales(
            feature_center=center[:-1],
            feature_scale=scale,
            intercept_loc=np.full(d, center[-1]),
            task_scale=np.full(d, output_scale),
            intercept_spread=max(output_spread + feature_spread, 1) ** 0.5,
            has_free_intercepts=has_free_intercepts,
        )

    candidates = [build_scales(variance, has_free_intercepts=False)]
    if np.any((compute_total_variance(means) > CONFIG.min_second_start_ratio * bound)[:-1]):
        candidates.append(build_scales(bounded_variance, has_free_intercepts=True))
    return candidates


def _compute_task_reliability(statistics: SufficientStatistics) -> np.ndarray:
    """Return the factors (d, D + 1) that clip each task's variance at a multiple of the median."""
    dof = np.maximum(statistics.counts.frequencies - 1, 1)
    variances = np.ma.masked_less_equal(statistics.marginals.sum_of_squares / dof[:, None], 0)
    # The lower median, so that one of two tasks can be the outlier.
    middle = np.maximum(variances.count(0) - 1, 0) // 2
    median = np.take_along_axis(np.ma.sort(variances, 0), middle[None], 0)
    return np.ma.minimum(CONFIG.max_task_variance_ratio * median / variances, 1).filled(1)


def _winsorize(values: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Clip each column at a multiple of the median of its nonzero absolute deviations."""
    step = len(values) // CONFIG.max_quantile_rows + 1
    used = np.ma.masked_invalid(np.where(is_used[::step], values[::step], np.nan))
    median = np.ma.median(used, 0)
    deviation = np.ma.median(np.ma.masked_equal(np.abs(used - median), 0), 0)
    radius = np.ma.filled(CONFIG.max_absolute_deviations * deviation, np.inf)
    median = np.ma.filled(median, 0)
    return values.clip(median - radius, median + radius)


def _winsorize_rows(rows: Observations, include_responses: bool) -> Observations:
    X = _winsorize(np.asarray(rows.X), np.asarray(rows.used_design_mask)[..., None])
    if not include_responses:
        return rows._replace(X=X)
    Y = np.asarray(rows.Y if rows.offset is None else rows.Y - rows.offset)
    return rows._replace(X=X, Y=_winsorize(Y, np.asarray(rows.observed_mask)), offset=None)


def _estimate_constant_predictor(family: Family, observations: Observations) -> float:
    mask = observations.observed_mask
    weights = (mask.T * observations.row_weights).T[mask]
    responses = observations.Y[mask]
    # One pseudo-observation of 1/2 keeps the mean inside the link's domain.
    trials = (
        observations.trials[mask] if family.has_trials and observations.trials is not None else 1
    )
    mean = float((weights @ responses + 0.5) / ((weights * trials).sum() + 1))
    offset = observations.offset
    mean_offset = 0 if offset is None else np.average(offset[mask], weights=weights)
    response_sample = np.resize(responses, _RESPONSE_SAMPLE_SIZE)
    return family.estimate_constant_predictor(mean, response_sample) - mean_offset
