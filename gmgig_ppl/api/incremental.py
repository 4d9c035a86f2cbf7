"""Reading of data that follow a fit: the training data again, a new task, or more rows."""

from collections.abc import Hashable
from dataclasses import replace
from functools import reduce

import numpy as np

from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.labels import NOT_FOUND, format_labels, match_labels
from gmgig_ppl.data.schema import Schema
from gmgig_ppl.data.streaming import read_with_schema
from gmgig_ppl.data.task_features import TaskFeatures, TaskFeaturesInput, read_single_task_features
from gmgig_ppl.data.weights import validate_weight_type
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.pipeline import FitResult


def get_training_data(result: FitResult, data: object | None) -> Dataset:
    """Return the fit's own dataset, or else `data` after checking that it is the training data."""
    if data is None:
        return result.dataset
    schema = replace(result.schema, weight_type=result.schema.weight_type or "frequency")
    dataset = read_with_schema(Batch.from_item(data), schema)
    is_same = dataset.tasks == result.dataset.tasks
    is_same = is_same and np.allclose(dataset.task_weights, result.task_weights)
    if is_same and (pooled := result.dataset.cached_pooled):
        tolerance = 1e-6 * np.sqrt(pooled.variance.clip(0))
        is_same = np.allclose(dataset.pooled.mean, pooled.mean, rtol=1e-9, atol=tolerance)
    if is_same and (statistics := result.dataset.cached_statistics):
        weight, mean, sum_of_squares = statistics.marginals
        sd = np.sqrt(sum_of_squares.clip(0) / np.maximum(weight, 1)[:, None])
        is_same = np.allclose(dataset.statistics.marginals.mean, mean, rtol=1e-9, atol=1e-6 * sd)
    if not is_same:
        raise ValueError(
            "data= must be the training data, but its tasks, numbers of rows or means differ."
        )
    return dataset


def read_new_task(
    result: FitResult,
    label: Hashable,
    batch: Batch,
    weight_type: str | None,
    task_features: TaskFeaturesInput | None,
) -> tuple[Dataset, np.ndarray | None]:
    """Return the rows of one new task in long form, and its task features (q,)."""
    if match_labels([label], result.tasks) != [NOT_FOUND]:
        raise ValueError(
            f"Task {label!r} is already in the posterior. Use update to give it more rows."
        )
    if batch.Y is None and len(result.schema.outputs) > 1:
        raise TypeError("add_task needs y, the new task's output.")
    schema = _select_weight_type(result, weight_type)
    if schema.weight_type == "precision" and result.dataset.weight_unit is None:
        raise ValueError("add_task takes precision weights only after a fit that had them.")
    schema = replace(schema, layout="long", outputs=schema.outputs[:1])
    observations, observed_tasks = schema.read_observations(batch._replace(task=0))
    if not observed_tasks:
        raise ValueError(
            "add_task needs at least one observed row. Without any, use new_tasks='population'."
        )
    result.model.responses.validate(observations, (label,))
    dataset = Dataset.from_observations(observations, (label,), result.dataset.features)
    dataset = dataset.normalize_precisions(result.dataset.weight_unit)
    names = _get_task_feature_names(result, task_features)
    if not names:
        return dataset, None
    task_features = _require_task_features(task_features, (label,))
    return dataset, read_single_task_features(task_features, label, schema.task_column, names)


def merge_training_data(
    result: FitResult,
    batch: Batch,
    weight_type: str | None,
    task_features: TaskFeaturesInput | None,
) -> tuple[Schema, Dataset, TaskFeatures | None]:
    """Return the earlier rows together with these, and the task features of all their tasks."""
    datasets = [result.dataset, *(task.dataset for task in result.added_tasks)]
    for dataset in datasets:
        dataset.require_statistics("update")
    schema = _select_weight_type(result, weight_type)
    if schema.weight_type == "precision" and result.dataset.weight_unit is None:
        datasets = [_convert_to_precisions(dataset) for dataset in datasets]
    is_long = result.schema.layout == "long"
    names = _get_task_feature_names(result, task_features)
    if result.added_tasks and not is_long:
        raise ValueError(
            "update cannot merge an added task, which shares no rows with the other tasks. Call "
            "update first, and then add_task."
        )
    new_dataset = read_with_schema(batch, schema)
    if is_long:
        new_dataset = new_dataset.normalize_labels(result.tasks)
    schema.validate_distinct_tasks(new_dataset.tasks, result.tasks)
    dataset = reduce(Dataset.merge, [*datasets, new_dataset])
    _validate_new_responses(result, dataset, new_dataset)
    if not names or result.declared_model.hyperparameters is not None:
        return schema, dataset, None

    known_values = [
        *result.model.hyperparameters.covariates.task_features,
        *(task.task_features for task in result.added_tasks),
    ]
    values = dict(zip(result.tasks, known_values, strict=True))
    if new_tasks := tuple(label for label in dataset.tasks if label not in values):
        task_features = _require_task_features(task_features, new_tasks)
        new_features = TaskFeatures.from_input(task_features, new_tasks, schema.task_column, names)
        values.update(zip(new_tasks, new_features.values, strict=True))
    covariates = TaskFeatures(np.array([values[label] for label in dataset.tasks]), names)
    return schema, dataset, covariates


def _validate_new_responses(result: FitResult, merged: Dataset, new_dataset: Dataset) -> None:
    """Locate an invalid response by its row in the new data, and not in the merged data."""
    family = result.model.family
    if family.is_gaussian or merged.observations is None or new_dataset.observations is None:
        return
    responses = result.model.responses
    if result.declared_model.hyperparameters is None:  # the new rows may add categories
        responses = ResponseModel.from_observations(family, merged.observations, merged.tasks)
    responses.validate(new_dataset.observations, new_dataset.tasks)


def _select_weight_type(result: FitResult, weight_type: str | None) -> Schema:
    """Return the fit's schema, with `weight_type` if the fit did not specify one."""
    validate_weight_type(weight_type)
    fitted_type = result.schema.weight_type
    if weight_type and fitted_type and weight_type != fitted_type:
        raise ValueError(
            f"The model was fitted with weight_type={fitted_type!r}, got {weight_type!r}."
        )
    return replace(result.schema, weight_type=fitted_type or weight_type)


def _convert_to_precisions(dataset: Dataset) -> Dataset:
    """Give unweighted rows the precision weight 1."""
    if not np.array_equal(dataset.task_weights, dataset.row_counts):
        raise ValueError(
            "The model was fitted with frequency weights, so weight_type cannot be 'precision'."
        )
    return replace(dataset, weight_unit=1.0)


def _get_task_feature_names(
    result: FitResult, task_features: TaskFeaturesInput | None
) -> tuple[Hashable, ...]:
    names = result.model.hyperparameters.covariates.names
    if task_features is not None and not names:
        raise ValueError("The model was fitted without task_features, so they must be None here.")
    return names


def _require_task_features(
    task_features: TaskFeaturesInput | None, tasks: tuple[Hashable, ...]
) -> TaskFeaturesInput:
    if task_features is None:
        raise ValueError(
            "The model was fitted with task_features, so they are needed for "
            f"{format_labels(tasks)}."
        )
    return task_features
