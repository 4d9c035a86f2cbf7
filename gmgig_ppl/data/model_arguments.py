"""The arguments of a direct call of the NumPyro model function, which may be JAX tracers."""

import math
from typing import Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
import numpy.typing as npt

from gmgig_ppl.backend import Array
from gmgig_ppl.data.labels import NOT_FOUND, Label, locate_columns, match_labels
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.validation import validate_row_count, validate_row_shape

ModelArgument: TypeAlias = npt.ArrayLike | Array
"""An array, a JAX tracer, or a pandas or Polars frame or series."""


@runtime_checkable
class _Frame(Protocol):
    """The part of a pandas or Polars frame that is used here, where neither is imported."""

    @property
    def columns(self) -> list[Label]: ...

    def __getitem__(self, columns: list[Label], /) -> ModelArgument: ...


def read_model_arguments(
    X: ModelArgument,
    Y: ModelArgument | None,
    task: ModelArgument | None,
    weights: ModelArgument | None,
    offset: ModelArgument | None,
    trials: ModelArgument | None = None,
    *,
    tasks: tuple[Label, ...] | None,
    features: tuple[Label, ...] | None,
    task_count: int | None = None,
) -> tuple[Observations, int, int]:
    """Convert the arguments of the model function to `Observations`.

    The columns of a frame are matched by name, and its rows by position.

    Args:
        X: The features, shape (N, D) or (N, d, D).
        Y: The responses, shape (N, d), or (N,) with `task` or a single task. None gives zeros, so
            that every entry is observed.
        task: The task label of each row, shape (N,). It must hold the indices 0 to d − 1 if it is
            a tracer or if `tasks` is None.
        weights: The row weights, shape (N,).
        offset: A known term of the linear predictor, shape (N,) or that of `Y`.
        trials: The number of trials of a binomial response: a scalar, (N,) or the shape of `Y`.
        tasks: The task labels of a resolved model, or None to infer d from the arguments.
        features: The feature names of a resolved model, or None to infer D from `X`.
        task_count: d, if `tasks` is None and something other than the arguments determines it.

    Returns:
        The observations, with `task` as indices; the task count d; and the feature count D.
    """
    design = _to_float_array(_reorder_columns("X", X, features))
    responses = None if Y is None else _to_float_array(_reorder_columns("Y", Y, tasks))
    row_weights = None if weights is None else _to_float_array(weights)
    offsets = None if offset is None else _to_float_array(_reorder_columns("offset", offset, tasks))

    if tasks is None:
        tasks = tuple(range(task_count or _infer_task_count(design, responses, task)))
    task_count = len(tasks)
    feature_count = design.shape[-1] if features is None else len(features)
    validate_row_shape("X", design.shape, [(feature_count,), (task_count, feature_count)])

    response_shape = (len(design), task_count) if task is None else (len(design),)
    if responses is None:
        responses = np.zeros(response_shape)
    elif responses.ndim < len(response_shape):
        responses = responses[:, None]
    validate_row_shape("Y", responses.shape, [response_shape[1:]])
    validate_row_count("Y", len(responses), len(design))

    if offsets is not None and offsets.ndim < len(response_shape):
        offsets = offsets[:, None] * np.ones(task_count)
    task_indices = None if task is None else _encode_tasks(task, tasks)
    observations = Observations(design, responses, task_indices, row_weights, offsets)
    if trials is not None:
        counts = _to_float_array(_reorder_columns("trials", trials, tasks))
        observations = observations._replace(trials=(counts.T * np.ones(response_shape).T).T)
    return observations, task_count, feature_count


def _reorder_columns(
    argument: str, value: ModelArgument, names: tuple[Label, ...] | None
) -> ModelArgument:
    """Select the columns `names` of a frame. Return any other value unchanged."""
    if names is None or len(names) == 1 or not isinstance(value, _Frame):
        return value
    columns = list(value.columns)
    # A model resolved on arrays has no names, and a single offset column applies to every task.
    allows_positional_match = names == tuple(range(len(names))) or len(columns) <= 1
    if allows_positional_match and NOT_FOUND in match_labels(names, columns):
        return value
    return value[[columns[index] for index in locate_columns(argument, names, columns)]]


def _to_float_array(value: ModelArgument) -> Array:
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value, float)


def _infer_task_count(X: Array, Y: Array | None, task: ModelArgument | None) -> int:
    if task is not None:
        task_indices = np.asarray(task)
        if task_indices.dtype.kind not in "iu":
            raise ValueError(
                f"task must hold the integers 0 to d − 1, got dtype {task_indices.dtype}. For "
                "other labels, call resolve first."
            )
        return int(task_indices.max()) + 1
    if Y is not None:
        return math.prod(Y.shape[1:])
    if X.ndim == 3:
        return X.shape[1]
    raise ValueError(
        "Without Y the number of tasks is unknown. Give samples of a site with one row per task, "
        "such as W or mu, as in Predictive(model, samples), or call resolve(model, X, Y) first."
    )


def _encode_tasks(task: ModelArgument, tasks: tuple[Label, ...]) -> Array:
    """Return the index in `tasks` of each row's label, which must match exactly."""
    if isinstance(task, jax.core.Tracer):
        if tasks != tuple(range(len(tasks))):
            raise ValueError("task can be a traced array only if the task labels are 0 to d − 1.")
        return task
    task_indices = {label: index for index, label in enumerate(tasks)}
    try:
        return np.array([task_indices[label] for label in np.asarray(task).tolist()], int)
    except KeyError as error:
        raise ValueError(f"task {error} is not one that the model was resolved for.") from None
