"""From a declared model and its training data to a `ResolvedModel`."""

from dataclasses import replace

import numpy as np

from gmgig_ppl.data.constant_column import INTERCEPT_LABEL
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.labels import Label, format_labels
from gmgig_ppl.data.task_features import TaskFeatures
from gmgig_ppl.hyperparameters.candidate import Candidate
from gmgig_ppl.hyperparameters.covariates import build_covariates
from gmgig_ppl.hyperparameters.data_scales import list_data_scales
from gmgig_ppl.hyperparameters.default_priors import initialize_model
from gmgig_ppl.hyperparameters.model_selection import select_model
from gmgig_ppl.hyperparameters.residual_rank import plan_row_factors
from gmgig_ppl.hyperparameters.structures import (
    list_covariance_structures,
    remove_residual_correlation,
)
from gmgig_ppl.inference.progress import Progress
from gmgig_ppl.inference.strategy import supports_correlated_residuals
from gmgig_ppl.model.function_copy import take_snapshot
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.resolved import ResolvedHyperparameters, ResolvedModel
from gmgig_ppl.model.responses import ResponseModel


def resolve_model(
    model: GMGIG,
    dataset: Dataset,
    task_features: TaskFeatures | None,
    progress: Progress,
    is_projected: bool = False,
) -> ResolvedModel:
    """Estimate the unresolved options. A resolved model is only checked against the data.

    Args:
        model: Resolved or not.
        dataset: The training data.
        task_features: The user's covariates of its tasks.
        progress: Receives one stage.
        is_projected: Whether the features are the axes of a row space.
    """
    _validate_dataset(model, dataset)
    spec = replace(model.spec, extra_predictor=take_snapshot(model.spec.extra_predictor))
    spec, max_residual_rank = plan_row_factors(spec, dataset)
    if not supports_correlated_residuals(spec, dataset):
        spec = remove_residual_correlation(spec)
    if not spec.has_separate_intercept:
        spec = replace(spec, mean_features=False)

    if (hyperparameters := model.hyperparameters) and task_features is None:
        if not (max_residual_rank or spec.list_unresolved_options(has_hyperparameters=True)):
            _validate_labels(hyperparameters, dataset)
            return ResolvedModel(spec, hyperparameters)
        if (covariates := hyperparameters.covariates).names:
            _validate_labels(hyperparameters, dataset)
            task_features = TaskFeatures(covariates.task_features, covariates.names)

    starts = [
        (scales, build_covariates(spec, dataset, task_features, scales.feature_scale))
        for scales in list_data_scales(spec, dataset, is_projected)
    ]
    initial_models = [
        (
            structure,
            [initialize_model(structure, dataset, *start, is_projected) for start in starts],
        )
        for structure in list_covariance_structures(spec, dataset)
    ]
    # The variances of B and of pooled intercepts are estimated even if every option is specified.
    first_model = initial_models[0][1][0]
    has_unresolved_options = set(spec.list_unresolved_options(has_hyperparameters=False)) - {
        "likelihood"
    }
    if not (has_unresolved_options or first_model.hyperpriors or max_residual_rank):
        return first_model
    report = progress.start_stage("Resolving")
    candidates = []
    for structure, models in initial_models:
        started = [
            Candidate.start(structure, initial_model, dataset, report) for initial_model in models
        ]
        best = max(started, key=lambda candidate: candidate.predictive_score)
        best = best.add_row_factors(dataset, max_residual_rank, report)
        candidates.append(best.add_latent_factors(report))
    return select_model(spec, candidates, dataset, report)


def _validate_dataset(model: GMGIG, dataset: Dataset) -> None:
    if not dataset.tasks or not dataset.statistics.total_weight > 0:
        raise ValueError(
            "There is nothing to fit: no row has both an observed Y and a positive weight."
        )
    task_weights = dataset.statistics.marginals.weight
    if model.hyperparameters is None and not task_weights.all():
        labels = [repr(dataset.tasks[task]) for task in np.flatnonzero(task_weights == 0)]
        raise ValueError(
            f"Y has no observed value for task {format_labels(labels)}. Drop that column."
        )
    family = model.spec.family
    rows = dataset.observations
    if rows is not None and family.has_trials != (rows.trials is not None):
        raise ValueError(
            "trials= is needed by the binomial likelihood."
            if family.has_trials
            else f"trials= applies only to the binomial likelihood, got {family.name}."
        )
    outputs = None if dataset.statistics.layout == "long" else dataset.tasks
    if family.is_gaussian:
        family.list_families(outputs)
        return
    rows = dataset.require_observations(f"The {family.name} likelihood")
    if model.hyperparameters is None:
        responses = ResponseModel.from_observations(family, rows, dataset.tasks)
    else:
        responses = ResponseModel.from_spec(family, outputs, model.hyperparameters.levels)
    responses.validate(rows, dataset.tasks)


def _validate_labels(hyperparameters: ResolvedHyperparameters, dataset: Dataset) -> None:
    """Raise ValueError unless the labels are equal, or one side has unnamed columns."""
    for axis in ("tasks", "features"):
        expected = getattr(hyperparameters, axis)
        actual = getattr(dataset, axis)
        is_column_axis = axis == "features" or dataset.statistics.layout != "long"
        is_positional = is_column_axis and any(map(_is_positional, (expected, actual)))
        if expected != actual and not (is_positional and len(expected) == len(actual)):
            raise ValueError(
                f"The model was resolved for the {axis} {format_labels(expected)}, but the data "
                f"have {format_labels(actual)}. Fit the unresolved model instead."
            )


def _is_positional(labels: tuple[Label, ...]) -> bool:
    return all(label in (index, INTERCEPT_LABEL) for index, label in enumerate(labels))
