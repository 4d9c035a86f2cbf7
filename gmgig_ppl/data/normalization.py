"""One representation of a column, whatever its library and dtype.

pandas is imported inside the functions that need it, so that array input never loads it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_series, is_pandas_series

from gmgig_ppl.data.labels import Label

if TYPE_CHECKING:
    import pandas as pd

# Results of `pandas.api.types.infer_dtype`.
_REAL_TYPES = ("floating", "mixed-integer-float", "decimal", "boolean")


class Column(NamedTuple):
    """The n values of a column that has no missing entry.

    Attributes:
        values: Shape (n,): float64 for numbers and booleans, and otherwise objects.
        labels: The values as factor levels. Integers are exact, which `values` may not be.
        categories: The declared levels in their order, or None if the dtype declares none.
        is_ordered: Whether the dtype declares that `categories` are in increasing order.
    """

    values: np.ndarray
    labels: np.ndarray
    categories: list[Label] | None = None
    is_ordered: bool = False

    @classmethod
    def from_series(cls, series: pd.Series) -> Column:
        """Convert a result of `to_pandas_series` from which missing entries were removed."""
        import pandas as pd

        if isinstance(series.dtype, pd.CategoricalDtype):
            labels = series.astype(object).to_numpy()
            return cls(labels, labels, series.cat.categories.tolist(), series.cat.ordered)
        if series.dtype.kind in "mM":
            raise TypeError(
                f"Column {series.name!r} of the data holds dates or times. Convert it to numbers, "
                "such as days since a date."
            )
        labels = series.to_numpy()
        inferred_type = pd.api.types.infer_dtype(labels)
        if inferred_type == "integer":
            return cls(labels.astype(float), labels)
        if inferred_type in _REAL_TYPES or series.empty:
            values = labels.astype(float, copy=False)
            return cls(values, values)
        labels = labels.astype(object, copy=False)
        return cls(labels, labels)


def to_pandas_series(values: object) -> pd.Series:
    """Convert a series or a sequence without rounding integers or reordering categories.

    Every missing entry of the result, including NaN in a nullable column, satisfies `isna`.
    """
    import pandas as pd

    if isinstance(values, list | tuple):
        return pd.Series(values, dtype=object)
    if is_into_series(values) and not is_pandas_series(values):
        return _convert_narwhals_series(nw.from_native(values, series_only=True))
    series = pd.Series(values, copy=False)
    if isinstance(series.dtype, pd.ArrowDtype) and hasattr(series.dtype.pyarrow_dtype, "ordered"):
        categorical = series.array.__arrow_array__().to_pandas().array  # an Arrow dictionary
        if not categorical.ordered:
            categorical = categorical.reorder_categories(categorical.categories.sort_values())
        return pd.Series(categorical, series.index, name=series.name)
    if series.dtype.kind == "f" and not isinstance(series.dtype, np.dtype):
        return pd.Series(series.to_numpy(float, na_value=np.nan), series.index, name=series.name)
    return series


def factorize_labels(values: np.ndarray | pd.Series) -> tuple[np.ndarray, list[Label]]:
    """Return each value's index among the distinct labels, or −1 if it is missing; and those."""
    import pandas as pd

    codes, labels = pd.factorize(values)
    return codes, list(map(to_python_label, pd.Index(labels, tupleize_cols=False).tolist()))


def to_python_label(label: object) -> Label:
    """Convert a NumPy scalar to the Python object that `factorize_labels` returns for it."""
    import pandas as pd

    return pd.Index([label]).tolist()[0] if isinstance(label, np.generic) else label


def _convert_narwhals_series(series: nw.Series) -> pd.Series:
    import pandas as pd

    values: object
    if series.dtype in (nw.Enum, nw.Categorical):
        # Only an Enum declares an order. The other categories are sorted.
        categories = series.dtype.categories if isinstance(series.dtype, nw.Enum) else None
        values = pd.Categorical(series.to_list(), categories, ordered=categories is not None)
    elif series.dtype.is_decimal() or series.dtype in (nw.Int128, nw.UInt128):
        values = np.array(series.to_list(), object)
    elif series.dtype.is_integer():
        values = pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    else:
        values = series.to_numpy()
    return pd.Series(values, name=series.name, copy=False)
