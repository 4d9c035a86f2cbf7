"""Reading of the `task_features` argument, which holds the user's task-level covariates."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import narwhals as nw
import numpy as np

from gmgig_ppl.data import frames
from gmgig_ppl.data.frames import DataInput
from gmgig_ppl.data.labels import NOT_FOUND, Label, match_labels
from gmgig_ppl.data.validation import find_first_index

TaskFeaturesInput: TypeAlias = DataInput | Mapping
"""A frame with one row per task, a mapping from task label to values, or an array."""

# With fewer tasks, an integer covariate can equal their labels by chance.
_MIN_TASKS_TO_DETECT_LABELS = 4


@runtime_checkable
class _KeyedValues(Protocol):
    """A mapping or a pandas series."""

    def keys(self) -> list[Label]: ...

    def __contains__(self, key: object, /) -> bool: ...

    def __getitem__(self, key: Label, /) -> float: ...


class TaskFeatures(NamedTuple):
    """Task-level covariates in their original units.

    Attributes:
        values: One row per task, shape (d, k).
        names: The k column names.
    """

    values: np.ndarray
    names: tuple[Label, ...]

    @classmethod
    def from_input(
        cls,
        task_features: TaskFeaturesInput,
        tasks: tuple[Label, ...],
        task_column: Label,
        names: tuple[Label, ...] | None = None,
    ) -> "TaskFeatures":
        """Select and validate the rows of `task_features` for `tasks`.

        Args:
            task_features: A frame, matched to the tasks by its task column or its index; a
                mapping, matched by its keys; or an array whose rows are in the order of `tasks`.
            tasks: The d task labels.
            task_column: The name of a frame's column of task labels, besides "task".
            names: The columns to select, or None for all columns.
        """
        row_labels, unlabelled_values = _split_row_labels(task_features, tasks, task_column)
        table = frames.to_numeric_table("task_features", unlabelled_values)
        values = table.values.reshape(len(table.values), -1).astype(float)
        if row_labels is not None:
            values = values[_locate_task_rows(tasks, row_labels)]
        if len(values) != len(tasks):
            raise ValueError(
                f"task_features has {len(values)} rows, but there are {len(tasks)} tasks."
            )

        column_names = table.names or tuple(f"u{index}" for index in range(values.shape[1]))
        if names is not None:
            indices = (
                match_labels(names, column_names, one_to_one=True)
                if table.names
                else range(values.shape[1])
            )
            if NOT_FOUND in indices or len(indices) != len(names):
                raise ValueError(f"task_features must have the columns {names}.")
            values = values[:, list(indices)]
            column_names = names

        invalid_index = find_first_index(~np.isfinite(values))
        if invalid_index is not None:
            task_index, column_index = invalid_index
            raise ValueError(
                f"task_features is not finite for task {tasks[task_index]!r}, column "
                f"{column_names[column_index]!r}."
            )
        return cls(values, column_names)


def read_single_task_features(
    task_features: TaskFeaturesInput,
    label: Label,
    task_column: Label,
    names: tuple[Label, ...],
) -> np.ndarray:
    """Return the task features of one task, shape (k,).

    Args:
        task_features: A sequence of k values; a mapping or series keyed by `names`; or a frame,
            mapping or series that has an entry for `label`.
        label: The task's label.
        task_column: The name of a frame's column of task labels, besides "task".
        names: The k task feature names of the fitted model.
    """
    if not frames.is_frame(task_features):
        if not isinstance(task_features, _KeyedValues):
            task_features = np.asarray(task_features).reshape(1, -1)
        elif label not in task_features:
            keys = list(task_features.keys())
            indices = match_labels(names, keys)
            if NOT_FOUND in indices:
                raise ValueError(f"task_features must have the entries {names}, got {keys}.")
            task_features = np.reshape([task_features[keys[index]] for index in indices], (1, -1))
    return TaskFeatures.from_input(task_features, (label,), task_column, names).values[0]


def _split_row_labels(
    task_features: TaskFeaturesInput, tasks: tuple[Label, ...], task_column: Label
) -> tuple[list[Label] | None, object]:
    """Return the task label of each row, or None if there are none, and the remaining values."""
    if isinstance(task_features, Mapping):
        return list(task_features), list(task_features.values())
    if frames.is_frame(task_features):
        frame = frames.to_narwhals_frame("task_features", task_features)
        for index in match_labels([task_column or "task", "task"], frame.columns):
            if index != NOT_FOUND:
                name = frame.columns[index]
                return frame.get_column(name).to_list(), frame.drop(name).to_native()
        _reject_unnamed_label_column(frame, tasks)
    row_index = frames.get_row_index(task_features)
    return None if row_index is None else row_index.tolist(), task_features


def _reject_unnamed_label_column(frame: nw.DataFrame, tasks: tuple[Label, ...]) -> None:
    """Reject a frame whose rows would be matched by position, although a column has the labels."""
    row_index = frames.get_row_index(frame.to_native())
    is_positional = row_index is None or row_index.tolist() == list(range(len(frame)))
    if not is_positional or len(tasks) < _MIN_TASKS_TO_DETECT_LABELS:
        return
    for column in frame.iter_columns():
        is_candidate = not column.dtype.is_float() and column.n_unique() == len(column)
        if is_candidate and NOT_FOUND not in match_labels(tasks, column.to_list()):
            raise ValueError(
                f"Column {column.name!r} of task_features holds the task labels. Name it 'task' "
                "or make it the index. If it is a covariate, convert it to floats."
            )


def _locate_task_rows(tasks: tuple[Label, ...], row_labels: list[Label]) -> list[int]:
    if len(set(row_labels)) < len(row_labels):
        raise ValueError("task_features must have one row for each task, but a label is repeated.")
    indices = match_labels(tasks, row_labels)
    if NOT_FOUND in indices:
        missing_task = tasks[indices.index(NOT_FOUND)]
        raise ValueError(f"task_features has no row for task {missing_task!r}. Index it by task.")
    return indices
