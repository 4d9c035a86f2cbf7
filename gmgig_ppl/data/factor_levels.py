"""Detection of text that would be misread as the levels of a factor."""

import numbers
import re
import unicodedata

import numpy as np

from gmgig_ppl.data.labels import Label, find_similar_labels
from gmgig_ppl.data.normalization import factorize_labels

_CURRENCY_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|BRL|SEK|NOK|DKK|PLN|kr|zł"
# "¤" stands for any currency symbol.
_AFFIX = rf"(?:[A-Z]{{0,2}}¤|{_CURRENCY_CODES}|[-−–()%‰\s])"
_FORMATTED_NUMBER_PATTERN = re.compile(
    rf"'?(?:\+|{_AFFIX})*[.,]?\d+(?:[.,'’_\s]\d{{2,3}}(?=[.,'’_\s]\d))*(?:[.,'’_\s]\d+)?"
    rf"(?:[eE][-+]?\d+)?\.?{_AFFIX}*"
)
_UNIT_PATTERN = re.compile(r"(?<=\d)\s?(?:[^\W\d]|[°/²³]){1,6}\s*$")
# Text such as "10 mg" is a number only if it has this many levels, and one for every second row.
_MIN_LEVELS_WITH_UNITS = 10
_LISTED_VALUE_COUNT = 3


def reject_numeric_text(name: str, values: np.ndarray) -> None:
    """Raise a `ValueError` if most of the values, or of the distinct values, are numbers."""
    codes, levels = factorize_labels(values)
    allows_unit = len(levels) >= max(_MIN_LEVELS_WITH_UNITS, len(values) / 2)
    is_number = np.array([_is_formatted_number(level, allows_unit) for level in levels])
    if is_number.mean() <= 0.5 and is_number[codes].mean() <= 0.5:
        return
    # A value that is no number at all is the likeliest cause, and then one with a separator.
    causes = [levels[index] for index in np.flatnonzero(~is_number)]
    causes = causes or [level for level in levels if not _is_plain_number(level)]
    examples = ", ".join(map(repr, (causes or levels)[:_LISTED_VALUE_COUNT]))
    raise ValueError(
        f"Column {name!r} holds numbers as text, {'because of' if causes else 'such as'} "
        f"{examples}. Convert it to numbers, or write C({name}) if it is categorical."
    )


def reject_similar_levels(name: str, levels: list[Label]) -> None:
    """Raise a `ValueError` if two levels differ only in letter case, padding or type."""
    if pair := find_similar_labels(levels):
        raise ValueError(
            f"Column {name!r} has the levels {pair[0]!r} and {pair[1]!r}, which differ only in "
            f"case, padding or type. Use one spelling, or list both in C({name}, levels=[...])."
        )


def _is_formatted_number(value: Label, allows_unit: bool) -> bool:
    """Return True for a number, or for text such as "1,234.5", "$12", "(7)" and "15 %"."""
    if not isinstance(value, str):
        return isinstance(value, numbers.Number) and not isinstance(value, bool)
    text = "".join("¤" if unicodedata.category(char) == "Sc" else char for char in value)
    text = _UNIT_PATTERN.sub("", text) if allows_unit else text
    return _FORMATTED_NUMBER_PATTERN.fullmatch(text) is not None


def _is_plain_number(value: Label) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", str(value)) is not None
