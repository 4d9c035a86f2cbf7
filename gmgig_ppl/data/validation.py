"""Validation of scalar arguments, array shapes and array values."""

import numbers
from collections.abc import Callable, Sequence

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.labels import Label
from gmgig_ppl.data.observations import Observations

# Values are validated in chunks of about this many elements, which bounds the temporary masks.
_CHUNK_ELEMENT_COUNT = 2**20


def validate_integer(argument: str, value: object, minimum: int) -> int:
    """Return `value` as an `int`. Raise a `ValueError` unless it is an integer >= `minimum`."""
    if not isinstance(value, numbers.Integral) or value < minimum:
        raise ValueError(f"{argument} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def validate_interval_level(level: object) -> float:
    """Return `level` as a `float`. Raise a `ValueError` unless 0 < `level` < 1."""
    if not (isinstance(level, int | float | np.floating) and 0 < level < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.9, got {level!r}.")
    return float(level)


def validate_row_count(argument: str, row_count: int, expected_row_count: int) -> None:
    """Raise a `ValueError` unless `argument` has as many rows as X."""
    if row_count != expected_row_count:
        raise ValueError(f"{argument} has {row_count:,} rows, but X has {expected_row_count:,}.")


def validate_row_shape(
    argument: str, shape: tuple[int, ...], row_shapes: Sequence[tuple[int, ...]]
) -> None:
    """Raise a `ValueError` unless `shape[1:]` is one of `row_shapes`."""
    if shape[1:] not in row_shapes:
        expected = " or ".join(map(_format_row_shape, row_shapes))
        raise ValueError(f"{argument} has shape {shape}, but it must be {expected}.")


def validate_finite_features(
    X: Array, used_mask: Array, features: Sequence[Label], first_row: int = 0
) -> None:
    """Raise a `ValueError` that locates the first non-finite value in a used feature vector.

    Args:
        X: The features, shape (N, D) or (N, d, D).
        used_mask: True for the feature vectors to check, shape `X.shape[:-1]`.
        features: The D feature names.
        first_row: The index of `X[0]` in the user's data.
    """
    index = find_first_index(~np.isfinite(X) & used_mask[..., None])
    if index is None:
        return
    description = "NaN" if np.isnan(X[index]) else "an infinite value"
    raise ValueError(
        f"X has {description} in column {features[index[-1]]!r}, row {first_row + index[0]}. "
        "Features must be finite: impute the value, or drop the row."
    )


def validate_responses(
    observations: Observations,
    tasks: Sequence[Label],
    is_valid: Array | bool,
    describe_support: Callable[[int], str],
    first_row: int = 0,
) -> None:
    """Raise a `ValueError` that locates the first observed response that is invalid.

    Args:
        observations: The rows to check.
        tasks: The task labels.
        is_valid: A mask of the entries of `Y` that are in the likelihood's support.
        describe_support: Maps a task's index to its valid values, as in "It must hold counts".
        first_row: The index of the first row of `observations` in the user's data.
    """
    Y = observations.Y
    index = find_first_index(observations.observed_mask & ~(np.isfinite(Y) & is_valid))
    if index is None:
        return
    task_index = _get_task_index(observations, index)
    description = "an infinite value" if np.isinf(Y[index]) else Y[index]
    raise ValueError(
        f"Y has {description} in task {tasks[task_index]!r}, row {first_row + index[0]}. "
        f"It must hold {describe_support(task_index)}, or NaN for a missing value."
    )


def validate_trials(observations: Observations, tasks: Sequence[Label], used_mask: Array) -> None:
    """Raise a `ValueError` that locates the first used number of trials that is not a count."""
    trials = observations.trials
    assert trials is not None
    is_valid = np.isfinite(trials) & (trials >= 0) & (trials == np.round(trials))
    if (index := find_first_index(used_mask & ~is_valid)) is not None:
        task = tasks[_get_task_index(observations, index)]
        raise ValueError(
            f"trials has {trials[index]} in task {task!r}, row {index[0]}. It must hold whole "
            "numbers of at least 0."
        )


def _get_task_index(observations: Observations, index: tuple[int, ...]) -> int:
    return index[1] if observations.task is None else int(observations.task[index[0]])


def validate_finite_observations(
    observations: Observations, tasks: Sequence[Label], features: Sequence[Label]
) -> None:
    """Raise a `ValueError` that locates a non-finite feature, response or offset that is used."""
    chunk_size = _CHUNK_ELEMENT_COUNT // max(observations.X[:1].size, 1) + 1
    for chunk_index, chunk in enumerate(observations.iter_chunks(chunk_size)):
        first_row = chunk_index * chunk_size
        validate_finite_features(chunk.X, chunk.used_design_mask, features, first_row)
        validate_responses(chunk, tasks, True, lambda task: "finite numbers", first_row)
        if chunk.offset is None:
            continue
        index = find_first_index(chunk.observed_mask & ~np.isfinite(chunk.offset))
        if index is not None:
            raise ValueError(
                f"offset must be finite, but row {first_row + index[0]} has {chunk.offset[index]}."
            )


def find_first_index(mask: Array) -> tuple[int, ...] | None:
    """Return the index of the first True element of `mask` in row-major order, or None."""
    indices = np.argwhere(mask)
    return tuple(indices[0].tolist()) if indices.size else None


def _format_row_shape(row_shape: tuple[int, ...]) -> str:
    return f"(rows, {', '.join(map(str, row_shape))})" if row_shape else "(rows,)"
