"""Ordered categories in an output, and the numbers that represent them in the model.

pandas is imported inside the functions that need it, so that array input never loads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from narwhals.dependencies import is_into_series

from gmgig_ppl.data import frames
from gmgig_ppl.data.frames import DataInput, NumericTable
from gmgig_ppl.data.labels import NOT_FOUND, Label, format_labels, match_labels
from gmgig_ppl.data.normalization import factorize_labels, to_pandas_series

if TYPE_CHECKING:
    import pandas as pd

Categories: TypeAlias = tuple[Label, ...]
"""The labels of an output in their declared order. It is empty for a numeric output."""


def find_ordered_categories(argument: str, value: DataInput) -> list[Categories]:
    """Return the categories of each column of a frame or series, or [] if none has any."""
    if frames.is_frame(value):
        frame = frames.to_narwhals_frame(argument, value)
        categories = [
            () if series.dtype.is_numeric() else _get_categories(series.to_native())
            for series in frame.iter_columns()
        ]
    elif is_into_series(value) or hasattr(value, "categories"):
        categories = [_get_categories(value)]
    else:
        categories = []
    return categories if any(categories) else []


def _get_categories(column: object) -> Categories:
    dtype = to_pandas_series(column).dtype
    return convert_labels(dtype.categories.tolist()) if getattr(dtype, "ordered", False) else ()


def convert_labels(labels: Sequence[Label]) -> Categories:
    """Replace the intervals of `pandas.cut` by their text, which can be saved, and matches them."""
    import pandas as pd

    return tuple(str(label) if isinstance(label, pd.Interval) else label for label in labels)


def compute_category_codes(categories: Categories) -> np.ndarray:
    """Return the categories if they are consecutive whole numbers, and otherwise 0 to J − 1."""
    numbers = _parse_numbers(categories)
    is_consecutive = numbers[0] % 1 == 0 and (np.diff(numbers) == 1).all()
    return numbers if is_consecutive else np.arange(len(categories), dtype=float)


def _parse_numbers(categories: Categories) -> np.ndarray:
    import pandas as pd

    numbers = pd.to_numeric(pd.Series(list(map(str, categories))), errors="coerce").to_numpy(float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def encode_categories(
    location: str, values: np.ndarray | pd.Series, categories: Categories, rows: np.ndarray
) -> np.ndarray:
    """Return the code of each label in `values`, and NaN for a missing one or for blank text.

    If no category is a number, a code stands for its category, as it does in a prediction.

    Args:
        location: Names the column in an error message.
        values: The n labels.
        categories: The output's categories.
        rows: The index of each of the n values in the user's data.
    """
    label_indices, labels = factorize_labels(values)
    codes = compute_category_codes(categories)
    indices = np.array(match_labels(labels, categories), int)
    if np.isnan(_parse_numbers(categories)).all():
        code_indices = {code: index for index, code in enumerate(codes.tolist())}
        for position in np.flatnonzero(indices == NOT_FOUND):
            indices[position] = code_indices.get(labels[position], NOT_FOUND)
    is_blank = np.array([isinstance(label, str) and not label.strip() for label in labels], bool)
    if (unknown := np.flatnonzero((indices == NOT_FOUND) & ~is_blank)).size:
        row = rows[np.argmax(label_indices == unknown[0])]
        raise ValueError(
            f"{location} has {labels[unknown[0]]!r} in row {row}. It must hold one of its "
            f"categories, {format_labels(map(repr, categories), 12)}, or a missing value."
        )
    label_codes = np.where(indices == NOT_FOUND, np.nan, codes[indices])
    # The last element is for the index −1, which marks a missing label.
    return np.append(label_codes, np.nan)[label_indices]


def to_response_table(
    argument: str, value: DataInput, outputs: Sequence[Label], categories: Sequence[Categories]
) -> NumericTable:
    """Like `frames.to_numeric_table`, for one column per output, each with its `categories`."""
    if not any(categories):
        return frames.to_numeric_table(argument, value)
    frames.require_eager(argument, value)
    columns = _split_columns(argument, value)
    if len(columns) != len(outputs):
        raise ValueError(f"{argument} must have {len(outputs)} column(s), got {len(columns)}.")
    encoded = []
    for output, column, labels in zip(outputs, columns, categories, strict=True):
        if labels:
            series = to_pandas_series(column)
            location = f"Output {output!r} of {argument}"
            encoded.append(encode_categories(location, series, labels, np.arange(len(series))))
        else:
            encoded.append(frames.to_numeric_table(argument, column).values)
    return NumericTable(np.column_stack(encoded), tuple(outputs), frames.get_row_index(value))


def _split_columns(argument: str, value: DataInput) -> list[object]:
    if frames.is_frame(value):
        frame = frames.to_narwhals_frame(argument, value)
        return [series.to_native() for series in frame.iter_columns()]
    if is_into_series(value) or hasattr(value, "categories"):
        return [value]
    array = np.array(value, object)
    if isinstance(value, np.ma.MaskedArray):
        array[np.ma.getmaskarray(value)] = None
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} must have shape (rows,) or (rows, tasks), got {array.shape}.")
    return [array] if array.ndim == 1 else list(array.T)
