"""Selection of a frame's columns by name."""

import warnings
from collections.abc import Callable

import narwhals as nw
import numpy as np

from gmgig_ppl.data import frames
from gmgig_ppl.data.frames import DataInput, NumericTable
from gmgig_ppl.data.labels import (
    MAX_LISTED_COLUMNS,
    NOT_FOUND,
    Label,
    locate_columns,
    match_labels,
)


def find_column(X: DataInput, argument: str, name: str) -> nw.Series | None:
    """Return the column `name` of `X`, or None if `X` is not a frame or has no such column."""
    if not frames.is_frame(X):
        return None
    frame = _to_frame(X, argument, name)
    (index,) = match_labels([name], frame.columns)
    return None if index == NOT_FOUND else frame.get_column(frame.columns[index])


def require_column(X: DataInput, argument: str, name: str) -> nw.Series:
    """Return the column of `X` that the user selected with `argument=name`, or raise an error."""
    frame = _to_frame(X, argument, name)
    column = find_column(X, argument, name)
    if column is None:
        raise ValueError(
            f"{argument}={name!r} is not a column of the data, whose columns are "
            f"{frame.columns[:MAX_LISTED_COLUMNS]}."
        )
    return column


def select_training_columns(
    argument: str,
    value: DataInput,
    names: tuple[Label, ...],
    has_names: bool,
    convert: Callable[[str, DataInput], NumericTable] = frames.to_numeric_table,
) -> NumericTable:
    """Convert `value` to numbers, with its columns in the training order.

    Args:
        argument: The name of the parameter that holds `value`, for error messages.
        value: An array or a frame.
        names: The training columns.
        has_names: Whether the training columns came from a frame. Columns are matched by name if
            this is True and `value` is a frame, and otherwise by position.
        convert: Maps `argument` and the selected columns to numbers.
    """
    if not (has_names and frames.is_frame(value)):
        table = convert(argument, value)
        if has_names and names != tuple(range(len(names))):
            warnings.warn(
                f"{argument} has no column names, so its columns are assumed to be in the "
                "training order.",
                stacklevel=2,
            )
        return table
    frame = frames.to_narwhals_frame(argument, value)
    indices = locate_columns(argument, names, frame.columns)
    if indices != list(range(len(frame.columns))):
        value = frame[:, indices].to_native()
    table = convert(argument, value)
    # A Polars frame without columns also has no rows.
    return table if names else table._replace(values=np.empty((len(frame), 0)))


def _to_frame(X: DataInput, argument: str, name: str) -> nw.DataFrame:
    return frames.to_narwhals_frame(f"With {argument}={name!r}, X", X)
