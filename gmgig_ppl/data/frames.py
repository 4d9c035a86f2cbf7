"""Conversion between NumPy arrays and pandas or Polars frames and series.

pandas is imported inside the functions that need it, so that array input never loads it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard, Union

import narwhals as nw
import numpy as np
import numpy.typing as npt
from narwhals.dependencies import (
    is_into_dataframe,
    is_into_series,
    is_pandas_dataframe,
    is_pandas_series,
)

from gmgig_ppl.data.labels import Label
from gmgig_ppl.data.normalization import factorize_labels, to_pandas_series, to_python_label
from gmgig_ppl.data.validation import validate_row_count

if TYPE_CHECKING:
    import pandas as pd
    from narwhals.typing import IntoDataFrame, IntoSeries

DataInput: TypeAlias = Union[npt.ArrayLike, "IntoDataFrame", "IntoSeries", Iterator[object], Label]
"""A user's X, Y, task, weights or offset.

It is an array, a frame or a series, in memory or in Dask; an iterator of batches; a column name;
or a scalar that applies to every row.
"""

LabelledArray: TypeAlias = Union[
    np.ndarray, "pd.DataFrame", "pd.Series", "IntoDataFrame", "IntoSeries"
]
"""A result for the user: a NumPy array, or a pandas or Polars frame or series."""

_OUTPUT_ARGUMENTS = ("Y", "y", "given")
OUTPUT_REMEDY = (
    "Convert it to numbers, with NaN for missing values; for two classes, to 0 and 1; or for "
    "likelihood='ordinal', to an ordered pandas Categorical or a Polars Enum."
)


class NumericTable(NamedTuple):
    """A numeric array with the labels of the frame or series that it came from.

    Attributes:
        values: The array, with one row per data row.
        names: The column names, or None for an array or an unnamed series.
        row_index: The pandas index, or None for other types.
    """

    values: np.ndarray
    names: tuple[Label, ...] | None = None
    row_index: pd.Index | None = None


def is_frame(value: object) -> TypeGuard[IntoDataFrame]:
    """Return whether `value` is an in-memory data frame."""
    return is_into_dataframe(value)


def is_dask_collection(value: object) -> bool:
    return hasattr(value, "__dask_graph__")


def get_row_index(value: object) -> pd.Index | None:
    """Return the index of a pandas frame or series, and None for any other type."""
    return value.index if is_pandas_dataframe(value) or is_pandas_series(value) else None


def get_column_names(argument: str, value: DataInput) -> tuple[Label, ...]:
    """Return the column names of a frame, the name of a series, or () for an array."""
    if isinstance(value, NumericTable):
        return value.names or ()
    if is_into_series(value):
        return (nw.from_native(value, series_only=True).name,)
    return tuple(to_narwhals_frame(argument, value).columns) if is_frame(value) else ()


def to_narwhals_frame(argument: str, value: object) -> nw.DataFrame:
    """Wrap an in-memory frame with unique column names. `argument` names it in errors."""
    require_eager(argument, value)
    if not is_frame(value):
        raise TypeError(
            f"{argument} must be a pandas or Polars DataFrame, got {type(value).__name__}."
        )
    if is_pandas_dataframe(value) and value.columns.has_duplicates:
        duplicate = value.columns[value.columns.duplicated()][0]
        raise ValueError(f"{argument} has more than one column named {duplicate!r}. Rename them.")
    return nw.from_native(value, eager_only=True)


def to_numeric_table(argument: str, value: object) -> NumericTable:
    """Convert an array, frame or series to numbers, with NaN for missing values.

    A numeric array is not copied, and keeps its dtype. `argument` names the value in errors.
    """
    require_eager(argument, value)
    if is_into_series(value):
        series = nw.from_native(value, series_only=True)
        names = (series.name,) if series.name else None
        return NumericTable(_convert_series(argument, series), names, get_row_index(value))
    if is_frame(value):
        return _convert_frame(argument, value)
    return NumericTable(_convert_array(argument, value))


def align_rows(
    argument: str, table: NumericTable, row_count: int, row_index: pd.Index | None
) -> np.ndarray:
    """Return `table.values` in the row order of X.

    Args:
        argument: The name of the parameter that `table` came from, for error messages.
        table: The values to align.
        row_count: The number of rows of X.
        row_index: The target pandas index. If it or `table.row_index` is None, rows are matched by
            position.
    """
    validate_row_count(argument, len(table.values), row_count)
    if row_index is None or table.row_index is None or table.row_index.equals(row_index):
        return table.values
    if row_index.is_unique and table.row_index.is_unique:
        indices = table.row_index.get_indexer(row_index)
        if indices.min() >= 0:
            return table.values[indices]
    raise ValueError(
        f"{argument} has a different row index from the other arguments, so their rows cannot be "
        f"aligned. If they are in the same order, pass {argument}.to_numpy()."
    )


def factorize_task_labels(
    task: DataInput, row_count: int, row_index: pd.Index | None
) -> tuple[np.ndarray, list[Label]]:
    """Encode the `task` argument as integer codes.

    Args:
        task: One label per row, or a scalar label for all rows.
        row_count: The number of rows of X.
        row_index: The pandas index to align a series with, or None.

    Returns:
        Each row's index among the distinct labels, shape (N,), with −1 for a missing label; and
        the distinct labels.
    """
    if is_frame(task):
        raise ValueError("task must hold one label for each row, got a frame.")
    column: Any = task
    if not (is_into_series(task) or isinstance(task, list | tuple)):
        if not hasattr(task, "ndim"):
            column = np.asarray(task)
        shape = np.shape(column)
        if not shape:
            return np.zeros(row_count, int), [to_python_label(task)]
        if len(shape) != 1:
            raise ValueError(f"task must hold one label for each row, got shape {shape}.")
    series = to_pandas_series(column)
    codes, labels = factorize_labels(series)
    if series.dtype.kind == "f":
        _reject_rounded_labels(labels, series.dtype)
    codes = align_rows("task", NumericTable(codes, None, get_row_index(task)), row_count, row_index)
    return codes, labels


def _reject_rounded_labels(labels: list[Label], dtype: np.dtype) -> None:
    largest_label = np.abs(np.array(labels, float)).max(initial=0)
    if largest_label >= 2 ** (np.finfo(dtype).nmant + 1):
        raise ValueError(
            f"task has the {dtype} label {largest_label:.0f}, which is too large to distinguish "
            "from the next integer. Read the labels as text or as nullable integers."
        )


def find_non_numeric_strings(values: Iterable[object]) -> list[str]:
    """Return the strings among `values` that cannot be parsed as numbers."""
    import pandas as pd

    strings = pd.Series([value for value in values if isinstance(value, str)], dtype=object)
    return strings[pd.to_numeric(strings, errors="coerce").isna()].tolist()


def wrap_like(template: object, values: np.ndarray, names: Sequence[Label]) -> LabelledArray:
    """Return `values` as a frame or series of the library of `template`, or as is for an array.

    Args:
        template: The user's input. A pandas template also supplies the row index.
        values: Shape (N,) for a series, or (N, len(names)) for a frame.
        names: The column names, or the name of the series as the first element.
    """
    row_index = get_row_index(template)
    if row_index is not None:
        import pandas as pd

        if values.ndim == 1:
            return pd.Series(values, row_index, name=names[0], copy=False)
        return pd.DataFrame(values, row_index, list(names), copy=False)
    if not is_frame(template):
        return values
    backend = nw.get_native_namespace(to_narwhals_frame("X", template))
    if values.ndim == 1:
        return nw.new_series(str(names[0]), values, backend=backend).to_native()
    return nw.from_numpy(values, list(map(str, names)), backend=backend).to_native()


def require_eager(argument: str, value: object) -> None:
    """Reject a lazy collection, which NumPy would compute in full and without its names."""
    if is_dask_collection(value):
        raise TypeError(
            f"{argument} is a Dask collection, which only fit and update accept. Pass its "
            ".compute(), or call this method in map_blocks or map_partitions."
        )
    if hasattr(type(value), "collect") and not is_frame(value):
        raise TypeError(f"{argument} is a lazy frame. Pass its .collect(), or one batch at a time.")


def _convert_array(argument: str, value: object) -> np.ndarray:
    if hasattr(value, "toarray"):
        raise TypeError(f"{argument} is a sparse matrix. Pass {argument}.toarray().")
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "fiubO" or array.ndim == 0:
            raise ValueError(f"got dtype {array.dtype} and shape {array.shape}")
        return array.astype(float) if array.dtype.kind in "bO" else array
    except (TypeError, ValueError) as error:
        remedy = f" {OUTPUT_REMEDY}" if argument in _OUTPUT_ARGUMENTS else ""
        raise TypeError(
            f"{argument} must be an array of real numbers, or a frame: {error}.{remedy}"
        ) from None


def _convert_frame(argument: str, value: IntoDataFrame) -> NumericTable:
    frame = to_narwhals_frame(argument, value)
    if is_pandas_dataframe(value) and all(
        isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in value.dtypes
    ):
        values = value.to_numpy(float)
    else:
        values = np.empty(frame.shape, order="F")
        for column_index, series in enumerate(frame.iter_columns()):
            values[:, column_index] = _convert_series(argument, series)
    return NumericTable(values, tuple(frame.columns), get_row_index(value))


def _convert_series(argument: str, series: nw.Series) -> np.ndarray:
    location = f"Column {series.name!r} of {argument}"
    if series.dtype.is_temporal():
        raise TypeError(
            f"{location} holds dates or times. Convert it to numbers, such as days since a date."
        )
    if (
        series.dtype.is_numeric()
        or series.dtype == nw.Boolean
        or series.null_count() == len(series)
    ):
        return series.cast(nw.Float64).to_numpy().astype(float, copy=False)

    values = series.to_list()
    if series.dtype == nw.Object and not any(isinstance(value, str) for value in values):
        values = [
            np.nan if is_null else value
            for value, is_null in zip(values, series.is_null(), strict=True)
        ]
        with suppress(TypeError, ValueError):
            return np.array(values, float)

    strings = find_non_numeric_strings(values) or [v for v in values if isinstance(v, str)]
    example = ""
    if strings:
        row = next(i for i, v in enumerate(values) if isinstance(v, str) and v == strings[0])
        example = f", and it holds {strings[0]!r} in row {row}"
    if argument == "X":
        remedy = (
            "Convert it or drop it. Pass group labels as task=; for a categorical feature use a "
            f"formula, as in 'y ~ x + C({series.name})'."
        )
    elif argument in _OUTPUT_ARGUMENTS:
        remedy = OUTPUT_REMEDY
    else:
        remedy = "Convert it to numbers, with NaN for missing values."
    raise TypeError(f"{location} is not numeric: its dtype is {series.dtype}{example}. {remedy}")
