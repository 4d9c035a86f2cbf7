"""Sentences and pandas tables that print together, as text or as HTML."""

import html
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from gmgig_ppl.model.formatting import disable_mathjax

_MAX_PRINTED_ROWS = 40
_SIGNIFICANT_DIGITS = 3
_MAX_SIGNIFICANT_DIGITS = 15


class Report(ABC):
    @abstractmethod
    def _list_parts(self) -> list[str | pd.DataFrame]:
        """Return the paragraphs and tables in their printed order."""

    def __repr__(self) -> str:
        return "\n\n".join(
            part
            if isinstance(part, str)
            else _format_numbers(part).to_string(max_rows=_MAX_PRINTED_ROWS)
            for part in self._list_parts()
        )

    def _repr_html_(self) -> str:
        parts = (
            f"<p>{html.escape(part)}</p>"
            if isinstance(part, str)
            else _format_numbers(part).to_html(max_rows=_MAX_PRINTED_ROWS)
            for part in self._list_parts()
        )
        return disable_mathjax("".join(parts))


def _format_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with its floats as text. A row with an `sd` resolves a tenth of that SD."""
    row_count = len(table)
    # Only the first and the last rows are printed.
    is_printed = np.minimum(np.arange(row_count), np.arange(row_count)[::-1]) < _MAX_PRINTED_ROWS
    sds = table["sd"].to_numpy()[is_printed] if "sd" in table else np.inf
    result = table.copy()
    for name in table.select_dtypes(float):
        values = table[name].to_numpy()[is_printed]
        with np.errstate(all="ignore"):
            required_digits = np.floor(np.log10(np.abs(values))) - np.floor(np.log10(sds)) + 2
            integer_digits = np.floor(np.log10(np.abs(values))) + 1
        digits = np.fmax(
            np.where(sds > 0, required_digits, 0), integer_digits * (integer_digits <= 6)
        )
        digits = np.nan_to_num(digits).clip(_SIGNIFICANT_DIGITS, _MAX_SIGNIFICANT_DIGITS)
        text = np.full(row_count, "", object)
        text[is_printed] = [f"{x:.{int(count)}g}" for x, count in zip(values, digits, strict=True)]
        result[name] = text
    return result


def build_index(labels: Iterable[Hashable], name: str = "task") -> pd.Index:
    """Return a flat index, in which a tuple is one label."""
    return pd.Index(list(labels), name=name, tupleize_cols=False)
