"""Numbers and two-column tables as text or HTML."""

import html
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Table: TypeAlias = list[tuple[str, str]]

UNRESOLVED = "estimated from the data"


def format_array(value: npt.ArrayLike) -> str:
    """Return a number, the range of a vector or diagonal, or the shape of a matrix."""
    array = np.asarray(value, float)
    if array.ndim == 2 and array.shape[0] == array.shape[1] > 0:
        diagonal = array.diagonal()
        if np.count_nonzero(array) == np.count_nonzero(diagonal):
            return format_diagonal(diagonal)
    if array.ndim >= 2 or array.size == 0:
        return " × ".join(map(str, array.shape)) + " matrix"
    minimum = f"{array.min():.3g}"
    maximum = f"{array.max():.3g}"
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def format_diagonal(diagonal: npt.ArrayLike) -> str:
    vector = np.asarray(diagonal, float)
    if vector.size == 0:
        return "0 × 0 matrix"
    return f"{vector.flat[0]:.3g} I" if np.ptp(vector) == 0 else f"diag({format_array(vector)})"


def format_call(name: str, **arguments: npt.ArrayLike) -> str:
    values = ", ".join(f"{key}={format_array(value)}" for key, value in arguments.items())
    return f"{name}({values})"


def format_text_table(title: str, table: Table) -> str:
    width = max(len(name) for name, _ in table)
    return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in table)])


def format_html_table(title: str, table: Table) -> str:
    rows = "".join(
        f"<tr><th style='text-align:left'>{html.escape(name)}</th>"
        f"<td style='text-align:left'>{html.escape(value)}</td></tr>"
        for name, value in table
    )
    return disable_mathjax(f"<b>{html.escape(title)}</b><table>{rows}</table>")


def disable_mathjax(markup: str) -> str:
    """Prevent notebooks from typesetting a label that contains dollar signs."""
    return f"<div class='tex2jax_ignore mathjax_ignore'>{markup}</div>"
