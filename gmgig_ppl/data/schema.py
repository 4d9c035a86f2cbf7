"""The structure of the training input, which is used to read all later input in the same way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.data import frames
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.categories import Categories, find_ordered_categories, to_response_table
from gmgig_ppl.data.columns import find_column, require_column, select_training_columns
from gmgig_ppl.data.constant_column import INTERCEPT_LABEL, append_constant_column
from gmgig_ppl.data.formula import Formula
from gmgig_ppl.data.frames import DataInput, NumericTable
from gmgig_ppl.data.labels import (
    NOT_FOUND,
    Label,
    find_similar_labels,
    locate_columns,
    match_labels,
    sort_labels,
)
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.validation import validate_row_shape
from gmgig_ppl.data.weights import attach_weights, read_weights

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Schema:
    """The layout, column names and formulas of the training input.

    In the methods, `argument` is the name of the user's parameter, for error messages; `row_count`
    is N; and `row_index` is the pandas index that the rows are aligned with, or None.

    Attributes:
        layout: "wide", "paired" or "long"; see `Observations`.
        features: The D feature names, or 0 to D − 1 for an array.
        outputs: The d task labels; in the long layout, the name of the single response.
        has_feature_names: Whether X was a frame.
        has_output_names: Whether Y had column names.
        response_is_1d: Whether Y was one-dimensional.
        has_offset: Whether there was an offset.
        argument_columns: The column of X for each argument that was passed as a column name.
        formulas: The feature side and the output side of the formula, if there was one.
        weight_type: "frequency" or "precision", or None for whole numbers as frequencies.
        task_name: The name of the series that held the task labels, if it had one.
        has_constant_column: Whether `read_design` appends a column of ones to `features`.
        has_trials: Whether there were numbers of trials.
        categories: The labels of each output that had ordered categories, in that order.
    """

    layout: str
    features: tuple[Label, ...]
    outputs: tuple[Label, ...]
    has_feature_names: bool = False
    has_output_names: bool = False
    response_is_1d: bool = False
    has_offset: bool = False
    argument_columns: dict[str, str] = field(default_factory=dict)
    formulas: tuple[Formula, Formula] | None = None
    weight_type: str | None = None
    task_name: Label = None
    has_constant_column: bool = False
    has_trials: bool = False
    categories: dict[Label, Categories] = field(default_factory=dict)

    @classmethod
    def from_batch(
        cls, batch: Batch, formula: str | None, weight_type: str | None, has_all_rows: bool
    ) -> Schema:
        """Infer the schema. `has_all_rows` is False if `batch` is only the first of several."""
        columns = {
            argument: require_column(batch.X, argument, name)
            for argument, name in batch.argument_columns.items()
        }
        reserved_columns = [column.name for column in columns.values()]
        resolved = batch._replace(**{name: column.to_native() for name, column in columns.items()})
        formulas = None
        x_shape: tuple[int, ...]
        y_shape: tuple[int, ...]
        if formula is not None:
            row_mask = read_weights(resolved, resolved.row_index) != 0
            formulas = Formula.parse(formula, batch.X, reserved_columns, row_mask, has_all_rows)
            x_names = formulas[0].names
            y_names = formulas[1].names
            categories = list(map(formulas[1].get_categories, y_names))
            x_shape = (batch.row_count, len(x_names))
            y_shape = (batch.row_count,) if len(y_names) == 1 else (batch.row_count, len(y_names))
        elif resolved.Y is None:
            raise TypeError("Y is missing: pass X and Y, a formula and data=, or iter(batches).")
        else:
            x_shape, x_names = _get_shape_and_names("X", batch.X, reserved_columns)
            categories = find_ordered_categories("Y", resolved.Y)
            if categories and not frames.is_frame(resolved.Y):
                y_shape = (len(cast(Sized, resolved.Y)),)
                y_names = tuple(filter(None, frames.get_column_names("Y", resolved.Y)))
            else:
                y_shape, y_names = _get_shape_and_names("Y", resolved.Y, [])

        layout = _infer_layout(x_shape, y_shape, is_long=batch.task is not None)
        default_outputs = ("y",) if layout == "long" else tuple(range(math.prod(y_shape[1:])))
        task_names = () if resolved.task is None else frames.get_column_names("task", resolved.task)
        outputs = y_names or default_outputs
        return cls(
            layout=layout,
            features=x_names or tuple(range(x_shape[-1])),
            outputs=outputs,
            has_feature_names=frames.is_frame(batch.X),
            has_output_names=bool(y_names),
            response_is_1d=len(y_shape) == 1,
            has_offset=batch.offset is not None,
            argument_columns=batch.argument_columns,
            formulas=formulas,
            weight_type=None if batch.weights is None else weight_type,
            task_name=task_names[0] if task_names and isinstance(task_names[0], str) else None,
            has_trials=batch.trials is not None,
            categories={
                output: labels
                for output, labels in zip(outputs, categories, strict=False)
                if labels
            },
        )

    @property
    def design_features(self) -> tuple[Label, ...]:
        """The names of the columns of `read_design`."""
        return (*self.features, INTERCEPT_LABEL) if self.has_constant_column else self.features

    @property
    def removes_intercept(self) -> bool:
        """Whether there is a formula with `0 +` or `- 1`."""
        return self.formulas is not None and not self.formulas[0].has_intercept

    @property
    def is_labelled(self) -> bool:
        """Whether X or Y had names, in which case results are labelled too."""
        return self.has_feature_names or self.has_output_names

    @property
    def task_column(self) -> Label:
        """The name of the column or series of task labels, or None."""
        return self.task_name or self.argument_columns.get("task")

    @property
    def response_column_count(self) -> int:
        return 1 if self.layout == "long" else len(self.outputs)

    def list_column_categories(self) -> list[Categories]:
        """Return the categories of each response column. In the long layout, all tasks' own."""
        categories = [self.categories.get(output, ()) for output in self.outputs]
        if self.layout != "long":
            return categories
        return categories[:1] if len(set(categories)) == 1 else [()]

    def reorder_columns(self, features: tuple[Label, ...], tasks: tuple[Label, ...]) -> Schema:
        """Adopt the order of `features` and of `tasks`, where they permute this schema's names."""
        schema = self
        if self.has_feature_names and not self.formulas and set(features) == set(self.features):
            schema = replace(schema, features=features)
        if self.has_output_names and set(tasks) == set(self.outputs):
            schema = replace(schema, outputs=tasks)
        return schema

    def validate_distinct_tasks(
        self, tasks: Sequence[Label], known_tasks: Sequence[Label] = ()
    ) -> None:
        """Reject labels that differ only in case, padding or type, unless both are known."""
        if self.layout == "long" and (pair := find_similar_labels(tasks, known_tasks)):
            source = f"The task column {self.task_column!r}" if self.task_column else "task"
            raise ValueError(
                f"{source} has the labels {pair[0]!r} and {pair[1]!r}, which differ only in case, "
                "padding or type. Use one spelling, or rename one if they are different tasks."
            )

    def read_observations(self, batch: Batch) -> tuple[Observations, tuple[Label, ...]]:
        """Convert training rows. Return the observations and the labels of their tasks."""
        batch = self.resolve_column_arguments(batch, ("task", "weights", "offset", "trials"))
        is_long = self.layout == "long"
        if is_long != (batch.task is not None):
            problem = "is needed" if is_long else "does not apply"
            raise ValueError(f"task= {problem}: the training data had the {self.layout} layout.")
        row_count = batch.row_count
        row_index = batch.row_index
        weights = read_weights(batch, row_index)
        response_input = self.get_response_input(batch, weights != 0 if self.formulas else None)
        Y = self.read_responses("Y", response_input, row_count, row_index)
        offset = self.read_offset(batch.offset, row_count, row_index)
        if self.has_trials != (batch.trials is not None):
            problem = "is needed, because" if self.has_trials else "does not apply, unless"
            raise ValueError(f"trials= {problem} the earlier training rows had it.")
        trials = self.read_trials(batch.trials, row_count, row_index)
        observations = Observations(np.empty((row_count, 0)), Y, offset=offset, trials=trials)
        if batch.weights is not None:
            observations = attach_weights(observations, weights, self.weight_type)
        elif self.weight_type == "precision":
            raise ValueError(
                "The model was fitted with precision weights, so weights= is needed here too, on "
                "the same scale."
            )

        # X is read last, because a formula is evaluated only on the rows that are used.
        X = self.read_design(batch.X, observations.used_row_mask if self.formulas else None)
        if self.layout == "paired" and X.ndim == 2:
            X = np.repeat(X[:, None], self.response_column_count, 1)
        if not is_long:
            return observations._replace(X=X), self.outputs
        codes, labels = frames.factorize_task_labels(batch.task, row_count, row_index)
        task_indices, tasks = _encode_training_tasks(codes, labels, observations.observed_mask)
        return observations._replace(X=X, task=task_indices), tasks

    def read_design(self, X: DataInput, row_mask: Array | None = None) -> np.ndarray:
        """Return the training columns of `X`, shape (N, D), or (N, d, D) if it is paired.

        With a formula, only the rows in `row_mask` are evaluated; see `Formula.evaluate`.
        """
        values = self._read_features(X, row_mask)
        return np.asarray(append_constant_column(values)) if self.has_constant_column else values

    def _read_features(self, X: DataInput, row_mask: Array | None) -> np.ndarray:
        if self.formulas:
            return self.formulas[0].evaluate(X, row_mask).values
        values = select_training_columns("X", X, self.features, self.has_feature_names).values
        row_shape: tuple[int, ...] = (len(self.features),)
        if self.layout == "paired" and values.ndim == 3:
            row_shape = (len(self.outputs), len(self.features))
        validate_row_shape("X", values.shape, [row_shape])
        return values

    def read_responses(
        self, argument: str, Y: DataInput, row_count: int, row_index: pd.Index | None
    ) -> np.ndarray:
        """Return `Y` with shape (N, d), or (N,) in the long layout."""
        column_count = self.response_column_count
        table = self._select_output_columns(argument, Y, self.list_column_categories())
        values = frames.align_rows(argument, table, row_count, row_index)
        row_shapes = [(), (1,)] if column_count == 1 else [(column_count,)]
        validate_row_shape(argument, values.shape, row_shapes)
        return values.reshape((row_count,) if self.layout == "long" else (row_count, column_count))

    def read_partial_responses(
        self, argument: str, Y: DataInput, row_count: int, row_index: pd.Index | None
    ) -> np.ndarray:
        """Like `read_responses`, but a frame or series may omit outputs, which become NaN."""
        names: tuple[Label, ...] = ()
        if self.has_output_names and self.response_column_count > 1:
            names = frames.get_column_names(argument, Y)
        indices = match_labels(names, self.outputs, one_to_one=True)
        if not names or NOT_FOUND in indices:
            return self.read_responses(argument, Y, row_count, row_index)
        partial_schema = replace(self, outputs=names)
        values = np.full((row_count, self.response_column_count), np.nan)
        values[:, indices] = partial_schema.read_responses(argument, Y, row_count, row_index)
        return values

    def read_offset(
        self, offset: DataInput | None, row_count: int, row_index: pd.Index | None
    ) -> np.ndarray | None:
        """Broadcast a scalar, per-row or per-entry `offset` to the shape of the responses."""
        if offset is None:
            if self.has_offset:
                raise ValueError(
                    "The model was fitted with an offset, so offset= is needed here too. It may "
                    "be 0."
                )
            return None
        return self._read_cell_values("offset", offset, row_count, row_index)

    def read_trials(
        self, trials: DataInput | None, row_count: int, row_index: pd.Index | None
    ) -> np.ndarray | None:
        """Like `read_offset`, but a frame may omit outputs, which become NaN."""
        if trials is None:
            return None
        if isinstance(trials, Mapping):
            raise TypeError(
                "trials must be a number, a column name, an array, or a frame with a column named "
                "like each binomial output, got a dict."
            )
        if frames.is_frame(trials):
            schema = replace(self, categories={})
            return schema.read_partial_responses("trials", trials, row_count, row_index).astype(
                float
            )
        return self._read_cell_values("trials", trials, row_count, row_index)

    def _read_cell_values(
        self, argument: str, value: DataInput, row_count: int, row_index: pd.Index | None
    ) -> np.ndarray:
        if not frames.is_frame(value) and np.ndim(value) == 0:  # type: ignore[arg-type]
            value = np.full(row_count, value)
        if frames.is_frame(value):
            table = self._select_output_columns(argument, value, ())
        else:
            table = frames.to_numeric_table(argument, value)
        values = frames.align_rows(argument, table, row_count, row_index).astype(float)
        column_count = self.response_column_count
        if values.shape not in ((row_count,), (row_count, column_count)):
            raise ValueError(
                f"{argument} must have one value for each row or for each entry of Y, got shape "
                f"{values.shape}."
            )
        if self.layout == "long":
            return values.reshape(row_count)
        return values if values.ndim == 2 else np.repeat(values[:, None], column_count, 1)

    def get_response_input(self, batch: Batch, row_mask: Array | None = None) -> DataInput:
        """Return `batch.Y`, or the responses in `batch.X` if a formula or column defines them.

        A formula gives a `NumericTable`, which is NaN outside `row_mask`.
        """
        if self.formulas and batch.Y is None:
            return cast(DataInput, self.formulas[1].evaluate(batch.X, row_mask))
        Y = self.resolve_column_arguments(batch, ("Y",)).Y
        if Y is None:
            raise TypeError("Y is missing: pass the observed outputs after X.")
        return Y

    def resolve_column_arguments(
        self, batch: Batch, arguments: Sequence[str], known_tasks: Sequence[Label] = ()
    ) -> Batch:
        """Replace arguments that refer to a column of `batch.X` with that column.

        Args:
            batch: The user's arguments.
            arguments: The fields to resolve. A string is a column name. None is replaced with the
                column that was used in training, if `batch.X` has it.
            known_tasks: A string for `task` that is among these labels, or that is not a column
                name, is kept as the label of every row. The training column takes precedence.
        """
        for argument in arguments:
            value = getattr(batch, argument)
            column = None
            if value is None and argument in self.argument_columns:
                column = find_column(batch.X, argument, self.argument_columns[argument])
            elif isinstance(value, str) and argument != "task":
                column = require_column(batch.X, argument, value)
            elif isinstance(value, str) and (
                value not in known_tasks or value == self.argument_columns.get(argument)
            ):
                column = find_column(batch.X, argument, value)
            if column is not None:
                batch = batch._replace(**{argument: column.to_native()})
        return batch

    def _select_output_columns(
        self, argument: str, value: DataInput, categories: Sequence[Categories]
    ) -> NumericTable:
        outputs = self.outputs[: self.response_column_count]
        if isinstance(value, NumericTable):  # a formula has already encoded its categories
            if len(outputs) == 1:
                return value
            indices = locate_columns(argument, outputs, value.names or ())
            return NumericTable(value.values[:, indices], outputs, value.row_index)
        convert = partial(to_response_table, outputs=outputs, categories=categories)
        if len(outputs) == 1:
            return convert(argument, value)
        return select_training_columns(argument, value, outputs, self.has_output_names, convert)


def _get_shape_and_names(
    argument: str, value: DataInput, reserved_columns: Sequence[Label]
) -> tuple[tuple[int, ...], tuple[Label, ...]]:
    """Return the shape and the column names of `value`, without `reserved_columns`."""
    if not frames.is_frame(value):
        table = frames.to_numeric_table(argument, value)
        return table.values.shape, table.names or ()
    frame = frames.to_narwhals_frame(argument, value)
    names = tuple(name for name in frame.columns if name not in reserved_columns)
    return (len(frame), len(names)), names


def _infer_layout(x_shape: tuple[int, ...], y_shape: tuple[int, ...], is_long: bool) -> str:
    output_count = math.prod(y_shape[1:])
    limits.require_at_most(
        output_count, limits.MAX_TASKS, "Columns of Y", "Check that Y has one row per row of X."
    )
    if len(x_shape) not in ((2,) if is_long else (2, 3)):
        expected = "(rows, features)" if is_long else "(rows, features) or (rows, tasks, features)"
        raise ValueError(
            f"X must have shape {expected}, got {x_shape}. For one feature use X[:, None], or "
            "X.to_frame()."
        )
    if len(y_shape) > 2 or output_count == 0 or (is_long and output_count > 1):
        expected = "one column when task= is passed" if is_long else "(rows, tasks)"
        raise ValueError(f"Y must be {expected}, got shape {y_shape}.")
    if is_long:
        return "long"
    return "paired" if len(x_shape) == 3 else "wide"


def _encode_training_tasks(
    codes: np.ndarray, labels: list[Label], observed_mask: Array
) -> tuple[np.ndarray, tuple[Label, ...]]:
    """Return each row's task index, and the tasks: the sorted labels that have an observation.

    `codes` and `labels` are the result of `frames.factorize_task_labels`.
    """
    unlabelled_rows = np.flatnonzero(observed_mask & (codes < 0))
    if unlabelled_rows.size:
        raise ValueError(
            f"task is missing in row {unlabelled_rows[0]}, which has an observation. Label the "
            "row, or drop it."
        )
    observed_codes = np.flatnonzero(np.bincount(codes[observed_mask]))
    tasks = sort_labels({labels[code] for code in observed_codes})
    task_indices = {label: index for index, label in enumerate(tasks)}
    # Unobserved rows get the arbitrary index 0. The last element is for the code −1.
    index_map = np.array([task_indices.get(label, 0) for label in labels] + [0])
    return index_map[codes], tasks
