"""Matching, sorting and formatting of task labels and column names."""

import itertools
import numbers
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from gmgig_ppl.data.formula_syntax import split_term, tokenize

Label: TypeAlias = Hashable
"""A task label or a column name."""

NOT_FOUND = -1
MAX_LISTED_COLUMNS = 20

_MAX_CROSSED_TERMS = 8
_WHOLE_NUMBER_PATTERN = re.compile(r"(-?)0*(\d+?)(?:\.0+)?")


def match_labels(
    labels: Iterable[Label], known_labels: Sequence[Label], one_to_one: bool = False
) -> list[int]:
    """Return the index of each label in `known_labels`, or `NOT_FOUND`.

    A label without an exact match is compared ignoring letter case, padding and type. That match
    is accepted only if it is unique, and with `one_to_one` only if no other label has it.
    """
    labels = list(labels)
    exact_indices = {label: index for index, label in enumerate(known_labels)}
    indices = [exact_indices.get(label, NOT_FOUND) for label in labels]
    if NOT_FOUND not in indices:
        return indices

    normalized_indices: dict[str, int] = {}
    for index, known_label in enumerate(known_labels):
        key = _normalize_label(known_label)
        normalized_indices[key] = NOT_FOUND if key in normalized_indices else index
    used_indices = set(indices)
    for position, label in enumerate(labels):
        if indices[position] == NOT_FOUND:
            index = normalized_indices.get(_normalize_label(label), NOT_FOUND)
            if not (one_to_one and index in used_indices):
                indices[position] = index
                used_indices.add(index)
    return indices


def locate_columns(argument: str, names: Sequence[Label], columns: Sequence[Label]) -> list[int]:
    """Return the index of each training column name among the `columns` of `argument`.

    Raises:
        ValueError: If a name has no match.
    """
    indices = match_labels(names, columns, one_to_one=True)
    missing_names = [name for name, index in zip(names, indices, strict=True) if index == NOT_FOUND]
    if missing_names:
        raise ValueError(
            f"{argument} lacks the training columns {missing_names[:MAX_LISTED_COLUMNS]}."
        )
    return indices


def locate_features(
    argument: str, selectors: Sequence[Label], features: Sequence[Label]
) -> list[int]:
    """Return the sorted indices of the selected features.

    Args:
        argument: The name of the parameter that holds `selectors`, for error messages.
        selectors: Each is a feature name, a feature index, or a term as it is spelled in a
            formula, which selects all of its columns.
        features: The D feature names.
    """
    if not selectors:
        return []
    selected_indices: set[int] = set()
    for selector, index in zip(selectors, match_labels(selectors, features), strict=True):
        if isinstance(selector, bool):
            raise ValueError(
                f"{argument} takes feature names or indices, not a boolean mask, got {selector}."
            )
        if isinstance(selector, numbers.Integral) and selector not in features:
            index = int(selector) if 0 <= int(selector) < len(features) else index
        indices = _find_term_columns(selector, features) if index == NOT_FOUND else [index]
        if not indices:
            raise ValueError(
                f"{argument} names {selector!r}, but the features are "
                f"{features[:MAX_LISTED_COLUMNS]}."
            )
        selected_indices.update(indices)
    return sorted(selected_indices)


def find_similar_labels(
    labels: Sequence[Label], accepted_labels: Sequence[Label] = ()
) -> tuple[Label, Label] | None:
    """Return two labels that differ only in case, padding or type and are not both accepted."""
    first_labels = {_normalize_label(label): label for label in accepted_labels}
    accepted = set(accepted_labels)
    for label in labels:
        first_label = first_labels.setdefault(_normalize_label(label), label)
        if first_label != label and label not in accepted:
            return first_label, label
    return None


def sort_labels(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Sort labels with numbers before strings, or by `repr` if they are not comparable."""
    labels = list(labels)
    try:
        return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))
    except TypeError:
        return tuple(sorted(labels, key=repr))


def format_labels(labels: Iterable[Label], max_count: int = 6) -> str:
    """Join the first `max_count` labels with commas, and give the total if there are more."""
    labels = list(labels)
    suffix = f", … ({len(labels):,} in all)" if len(labels) > max_count else ""
    return ", ".join(map(str, labels[:max_count])) + suffix


def _normalize_label(label: Label) -> str:
    """Return the label as unpadded lower-case text, without a final period.

    A timestamp at midnight becomes a date, and 7.0, "7.0" and "007" become "7".
    """
    if isinstance(label, tuple):
        return str(tuple(map(_normalize_label, label)))
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    text = unicodedata.normalize("NFKC", str(label)).strip("\0\ufeff\u200b")
    text = " ".join(text.split()).casefold().removesuffix(" 00:00:00")
    text = text.removesuffix(".") or text
    match = _WHOLE_NUMBER_PATTERN.fullmatch(text)
    return match[1] + match[2] if match else text


def _find_term_columns(selector: Label, features: Sequence[Label]) -> list[int]:
    """Return the indices of the features that a term gives, such as "x:site" or "poly(x,2)"."""
    name = str(selector)
    # A column name needs no backticks here, so the text is first tried as one name.
    terms = [[name]]
    with suppress(ValueError):
        terms += _expand_crossing(name)
    patterns = []
    for factor_names in terms:
        names = "|".join(map(re.escape, factor_names))
        suffix = r"\[(?:(?!\]:).)*\]"
        factor = rf"(?:(?:{names})(?:{suffix})?|C\(`?(?:{names})`?(?:,(?:(?!\]:).)*)?\){suffix})"
        patterns.append(":".join([factor] * len(factor_names)))
    pattern = re.compile("|".join(patterns), re.DOTALL)
    return [index for index, feature in enumerate(features) if pattern.fullmatch(str(feature))]


def _expand_crossing(text: str) -> list[list[str]]:
    """Return the factor names of each term of "a:b" or "a * b", and [] for other operators."""
    parts = [""]
    for token in tokenize(text):
        is_operator = token.kind == "symbol" and token.depth == 0 and not token.text.isspace()
        if is_operator and token.text == "*":
            parts.append("")
        elif is_operator and token.text not in ":(){}":
            return []
        else:
            parts[-1] += token.text
    operands = [[factor.name for factor in split_term(part)] for part in parts]
    if not all(operands) or len(operands) > _MAX_CROSSED_TERMS:
        return []
    return [
        list(itertools.chain(*subset))
        for size in range(1, len(operands) + 1)
        for subset in itertools.combinations(operands, size)
    ]
