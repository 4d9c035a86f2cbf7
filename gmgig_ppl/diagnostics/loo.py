"""Leave-one-out log densities of each task in the joint fit, alone, and pooled."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.observations import Observations, concatenate_observations
from gmgig_ppl.diagnostics.report import build_index
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.pipeline import FitOptions, FitResult, run_fit
from gmgig_ppl.prediction.cells import PredictiveCells
from gmgig_ppl.prediction.moments import PosteriorMoments
from gmgig_ppl.prediction.predictor import Predictor

_COLUMNS = ["rows", "shared", "alone", "pooled", "gain", "gain se"]
# The variances of a task with at most this many rows depend strongly on each row, so the task is
# refitted without each. Larger tasks keep their fitted variances.
_MAX_REFITTED_ROWS = 30
# Of a row that only declares an ordinal category, relative to the least weight of the other rows.
_CATEGORY_ROW_WEIGHT = 1e-9


def compute_sharing_table(result: FitResult, dataset: Dataset) -> pd.DataFrame:
    """Return the table of `Posterior.sharing`, for the training data in `dataset`."""
    result.reject_extra_predictor("sharing", "Compare fits by arviz.loo on to_arviz().")
    observations = dataset.require_observations("sharing")
    d = len(dataset.tasks)
    task_rows = [_assign_to_one_task(rows) for rows in observations.iter_tasks(d)]
    responses = result.model.responses
    if responses.units:
        # With different families no precision divides a variance, so the other fits match that.
        task_rows = [rows._replace(precisions=None) for rows in task_rows]
    pooled_fit = None
    if len(set(zip(responses.families, responses.levels, strict=True))) == 1:
        pooled_fit = fit_single_task(result, concatenate_observations(task_rows), 0)
    # With the log densities as Y, `iter_tasks` groups them like the rows.
    scored = observations._replace(
        Y=_compute_loo_log_densities(result.conditional_moments, observations)
    )

    table = np.zeros((d, len(_COLUMNS)))
    for task, (rows, scored_rows) in enumerate(zip(task_rows, scored.iter_tasks(d), strict=True)):
        if not rows.row_count:
            continue
        shared = scored_rows.Y
        pooled: Array = np.full(rows.row_count, np.nan)
        if pooled_fit is not None:
            pooled = _compute_loo_log_densities(pooled_fit, rows)
        if rows.row_count <= _MAX_REFITTED_ROWS:
            alone = _compute_refitted_log_densities(result, rows, task)
        else:
            alone = _compute_loo_log_densities(fit_single_task(result, rows, task), rows)
        weights = scored_rows.row_frequencies
        gains = shared - alone
        standard_error = np.sqrt(weights @ (gains - np.average(gains, weights=weights)) ** 2)
        totals = [weights @ values for values in (shared, alone, pooled, gains)]
        table[task] = [weights.sum(), *totals, standard_error]
    return pd.DataFrame(table, build_index(dataset.tasks), _COLUMNS)


def fit_single_task(result: FitResult, observations: Observations, task: int) -> PosteriorMoments:
    """Fit the default model to these rows as one task, with the family that `task` has."""
    responses = result.model.responses
    output = 0 if responses.is_shared else task
    family = responses.families[output]
    rows = _assign_to_one_task(observations)
    if not family.has_trials:
        rows = rows._replace(trials=None)
    if family.has_levels:
        rows = _append_category_rows(rows, responses.levels[output])
    dataset = Dataset((0,), result.dataset.features, rows)
    model = GMGIG(likelihood=family, intercept=result.model.spec.intercept)
    options = FitOptions("auto", seed=0, engine_options={})
    return run_fit(model, result.schema, dataset, None, options, show_progress=False).moments


def _append_category_rows(rows: Observations, levels: tuple[float, ...]) -> Observations:
    """Add a row of negligible weight for each level that the rows lack, so that a fit has it."""
    used_rows = np.flatnonzero(rows.observed_mask)
    missing_levels = np.setdiff1d(levels, rows.Y[used_rows])
    if not len(missing_levels):
        return rows
    weights = np.full(len(missing_levels), _CATEGORY_ROW_WEIGHT * rows.row_weights[used_rows].min())
    added = rows.take(used_rows[:1].repeat(len(missing_levels)))
    return concatenate_observations([rows, added._replace(Y=missing_levels, weights=weights)])


def _assign_to_one_task(observations: Observations) -> Observations:
    return observations._replace(task=np.zeros(observations.row_count, int))


def _compute_refitted_log_densities(result: FitResult, rows: Observations, task: int) -> Array:
    """Return each row's log density in a fit without one copy of it, or NaN if no row remains."""
    log_densities = np.full(rows.row_count, np.nan)
    for index, weights in enumerate(rows.row_weights - np.diag(rows.single_copy_weights)):
        if weights.any():
            moments = fit_single_task(result, rows._replace(weights=weights), task)
            predictor = Predictor(moments, rows.take(slice(index, index + 1)))
            log_densities[index] = predictor.compute_log_density()[0]
    return log_densities


def _compute_loo_log_densities(moments: PosteriorMoments, observations: Observations) -> Array:
    """Return each observed cell's log density without one copy of its row, and NaN elsewhere."""
    predictor = Predictor(moments, observations)

    def compute_chunk(rows: Observations) -> Array:
        mask = rows.observed_mask
        cells = build_loo_predictive(predictor, rows)
        return np.where(mask, cells.compute_log_density(rows.Y, mask), np.nan)

    return predictor.map_chunks(compute_chunk, is_joint=predictor.has_correlated_cells)


def build_loo_predictive(predictor: Predictor, rows: Observations) -> PredictiveCells:
    """Return the distribution of each cell of these training rows, without one copy of its row."""
    rows = rows._replace(X=np.nan_to_num(rows.X))
    mask = rows.observed_mask
    cells = predictor.build_predictive(rows)
    if predictor.has_correlated_cells:
        mean, variance = _leave_out_correlated_rows(predictor.moments, rows, cells.mean)
        return replace(cells, mean=mean, variance=variance)
    relative_variance = rows.split_weights(predictor.family.has_scale)[1]
    weights = (mask.T * rows.single_copy_weights).T * relative_variance
    return cells.leave_out(rows.Y, mask, weights)


def _leave_out_correlated_rows(
    moments: PosteriorMoments, rows: Observations, eta: Array
) -> tuple[Array, Array]:
    """Return the means and variances of η, (n, d), with each row's own likelihood removed."""
    mask = rows.observed_mask
    weight = rows.single_copy_weights[:, None, None]
    covariance = moments.compute_predictor_covariance(rows.X) * mask[:, :, None] * mask[:, None, :]
    remainder = moments.compute_residual_covariance() - weight * covariance
    gain = weight * np.linalg.solve(linalg.mask_covariance(remainder, mask), covariance).mT
    residuals = np.where(mask, rows.Y - eta, 0)
    variance = (covariance + gain @ covariance).diagonal(axis1=1, axis2=2)
    return eta - (gain @ residuals[..., None])[..., 0], np.abs(variance)
