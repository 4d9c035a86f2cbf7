"""One side of a formula: its training state, and the matrix that it gives for a frame."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.data import frames
from gmgig_ppl.data.factor_values import CategoricalValues, NumericValues
from gmgig_ppl.data.formula_factors import FactorEvaluator, format_categories_key
from gmgig_ppl.data.formula_syntax import Factor, split_term
from gmgig_ppl.data.formula_terms import (
    INTERCEPT,
    NO_INTERCEPT,
    Term,
    list_interactions,
    locate_variables,
    parse_formula,
)
from gmgig_ppl.data.frames import DataInput, NumericTable
from gmgig_ppl.data.labels import Label
from gmgig_ppl.data.normalization import Column, to_pandas_series
from gmgig_ppl.data.validation import find_first_index

if TYPE_CHECKING:
    import pandas as pd


class _EvaluatedFactor(NamedTuple):
    rows: np.ndarray  # the indices of the rows in which `values` is defined
    values: NumericValues | CategoricalValues


@dataclass(frozen=True, eq=False)
class Formula:
    """One side of a formula, with the state that its transforms learned from the training rows.

    Attributes:
        terms: The terms, as quoted text. The right side starts with "1", or "0" for no intercept.
        transform_state: The state of each stateful call, such as the mean in `scale(x)`.
        levels: The levels of each categorical factor.
        names: The names of the columns that `evaluate` returns, which exclude the intercept.
    """

    terms: tuple[str, ...]
    transform_state: dict[str, dict[str, object]]
    levels: dict[str, list[Label]]
    names: tuple[Label, ...] = ()

    @classmethod
    def parse(
        cls,
        text: str,
        data: DataInput,
        reserved_columns: Sequence[Label],
        row_mask: np.ndarray,
        has_all_rows: bool,
    ) -> tuple[Formula, Formula]:
        """Parse a formula, and fit its transforms and factor levels to the rows that are used.

        Args:
            text: The formula, such as "y1 + y2 ~ x + C(site)".
            data: A pandas or Polars frame with N rows.
            reserved_columns: The columns that "." excludes, in addition to the outputs.
            row_mask: False for the rows of weight 0, shape (N,).
            has_all_rows: False if `data` is only the first batch. A categorical column then keeps
                its unused levels, and stateful transforms are rejected.

        Returns:
            The right side, which gives the features, and the left side, which gives the outputs.
        """
        columns = frames.to_narwhals_frame("data", data).columns
        features, outputs = (
            cls(tuple(":".join(factor.text for factor in term) for term in terms), {}, {})
            for terms in parse_formula(text, columns, reserved_columns)
        )
        outputs = outputs._fit(data, row_mask, has_all_rows)
        has_response = ~np.isnan(outputs.evaluate(data, row_mask).values).all(1)
        return features._fit(data, has_response, has_all_rows), outputs

    def evaluate(self, data: DataInput, row_mask: Array | None = None) -> NumericTable:
        """Compute the columns `names` from a frame. An output is NaN where an input is missing.

        Args:
            data: A pandas or Polars frame with N rows.
            row_mask: The rows to evaluate, shape (N,); the others are NaN. The default excludes
                the rows in which every feature variable is missing.

        Returns:
            A table whose values have shape (N, len(names)).
        """
        row_count = len(frames.to_narwhals_frame("data", data))
        factors = self._evaluate_factors(data, row_mask)
        values = np.empty((row_count, len(self.names)), order="F")
        start = 0
        for block, names in self._iter_blocks(factors, row_count):
            values[:, start : start + len(names)] = block
            start += len(names)
        if start != len(self.names):
            raise ValueError(f"The formula gives {start} columns, but it gave {len(self.names)}.")
        return NumericTable(values, self.names, frames.get_row_index(data))

    def get_categories(self, output: Label) -> tuple[Label, ...]:
        """Return the ordered categories whose codes `evaluate` gives for `output`, if any."""
        return tuple(self.levels.get(format_categories_key(output), ()))

    @cached_property
    def _parsed_terms(self) -> tuple[Term, ...]:
        return tuple(map(split_term, self.terms))

    @property
    def has_intercept(self) -> bool:
        return self._parsed_terms[0] == INTERCEPT

    @property
    def _is_feature_side(self) -> bool:
        return self._parsed_terms[0] in (INTERCEPT, NO_INTERCEPT)

    def _fit(self, data: DataInput, row_mask: np.ndarray, has_all_rows: bool) -> Formula:
        """Fill the empty state and levels of this formula, and return it with its `names`."""
        factors = self._evaluate_factors(data, row_mask, True, keeps_unused_levels=not has_all_rows)
        stateful_terms = [term for term, state in self.transform_state.items() if state]
        if stateful_terms and not has_all_rows:
            raise ValueError(
                f"The terms {stateful_terms} need a separate pass over all rows. With batches or "
                "Dask, compute them as columns first."
            )
        self._validate_size(factors, int(row_mask.sum()), len(row_mask), has_all_rows)
        empty_factors = {
            factor: _EvaluatedFactor(rows[:0], values.take(slice(0)))
            for factor, (rows, values) in factors.items()
        }
        names = tuple(name for _, names in self._iter_blocks(empty_factors, 0) for name in names)
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"The formula gives two columns named {name!r}. Rename one.")
        return replace(self, names=names)

    def _validate_size(
        self,
        factors: dict[Factor, _EvaluatedFactor],
        used_row_count: int,
        row_count: int,
        has_all_rows: bool,
    ) -> None:
        """Check the limits on a lower bound of the number of columns, before any dummy exists."""
        sizes = {
            factor: values.column_count - values.spans_intercept
            for factor, (_, values) in factors.items()
        }
        term_sizes = {
            ":".join(factor.name for factor in term): math.prod(sizes.get(f, 1) for f in term)
            for term in self._parsed_terms
            if term not in (INTERCEPT, NO_INTERCEPT)
        }
        generated_count = sum(size for size in term_sizes.values() if size > 1)
        if not generated_count:
            return
        widest_term = max(term_sizes, key=term_sizes.__getitem__)
        remedy = (
            f"The term {widest_term!r} gives {term_sizes[widest_term]:,} columns. If it is an "
            "identifier, remove it from the formula, or pass it as task=."
        )
        # With few rows in memory, the fit is computed in their row space instead.
        if used_row_count > limits.MAX_DENSE_FEATURES or not has_all_rows:
            column_count = sum(term_sizes.values())
            limits.require_at_most(column_count, limits.MAX_DENSE_FEATURES, "Features", remedy)
        limits.require_memory(row_count * generated_count, "the formula's dummies", remedy)

    def _evaluate_factors(
        self,
        data: DataInput,
        row_mask: Array | None,
        is_training: bool = False,
        keeps_unused_levels: bool = False,
    ) -> dict[Factor, _EvaluatedFactor]:
        variables = {
            factor: factor.variables
            for term in self._parsed_terms
            for factor in term
            if factor.kind != "number"
        }
        frame = frames.to_narwhals_frame("data", data)
        column_names = frame.columns
        names = list(dict.fromkeys(name for names in variables.values() for name in names))
        series = {
            name: to_pandas_series(frame.get_column(column_names[index]).to_native())
            for name, index in zip(names, locate_variables(names, column_names), strict=True)
        }
        if self._is_feature_side:
            row_mask = _select_feature_rows(series, len(frame), row_mask)
        elif row_mask is None:
            row_mask = np.ones(len(frame), bool)

        factors = {}
        for factor, factor_variables in variables.items():
            is_present = [series[name].notna().to_numpy() for name in factor_variables]
            rows = np.flatnonzero(np.logical_and.reduce([row_mask, *is_present]))
            evaluator = FactorEvaluator(
                factor=factor,
                role="term" if self._is_feature_side else "output",
                columns={n: Column.from_series(series[n].iloc[rows]) for n in factor_variables},
                rows=rows,
                transform_state=self.transform_state,
                levels=self.levels,
                is_training=is_training,
                keeps_unused_levels=keeps_unused_levels,
            )
            factors[factor] = _EvaluatedFactor(rows, evaluator.evaluate())
        return factors

    def _iter_blocks(
        self, factors: dict[Factor, _EvaluatedFactor], row_count: int
    ) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Yield the columns of each interaction, (row_count, k), with their names."""
        spanning_factors = frozenset(f for f in factors if factors[f].values.spans_intercept)
        term_interactions = list_interactions(self._parsed_terms, spanning_factors)
        for term, interactions in zip(self._parsed_terms, term_interactions, strict=True):
            scale = math.prod(float(factor.name) for factor in term if factor.kind == "number")
            for interaction in filter(None, interactions):
                block = np.full((row_count, 1), float(scale))
                name_parts: list[tuple[str, ...]] = [()]
                for factor, reduced_rank in interaction:
                    rows, values = factors[factor]
                    encoded, names = values.encode(reduced_rank)
                    matrix = np.full((row_count, len(names)), np.nan)
                    matrix[rows] = encoded
                    # The columns of an earlier factor vary faster.
                    name_parts = [(*parts, name) for name in names for parts in name_parts]
                    block = matrix[:, :, None] * block[:, None, :]
                    block = block.reshape(row_count, len(name_parts))
                yield block, [":".join(parts) for parts in name_parts]


def _select_feature_rows(
    series: dict[str, pd.Series], row_count: int, row_mask: Array | None
) -> Array:
    """Return the mask of the rows to evaluate, after checking that they have no missing value."""
    is_missing = np.zeros((row_count, len(series)), bool)
    for index, column in enumerate(series.values()):
        is_missing[:, index] = column.isna()
    if row_mask is None:
        row_mask = np.asarray(~(is_missing.all(1) & is_missing.any(1)))
    if missing_index := find_first_index(is_missing & row_mask[:, None]):
        row, column_index = missing_index
        raise ValueError(
            f"Column {list(series)[column_index]!r} is missing in row {row}. Impute the value, or "
            "drop the row."
        )
    return row_mask
