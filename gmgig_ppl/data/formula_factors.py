"""Evaluation of one factor of a formula, by a walk over its syntax tree.

No formula is passed to `eval`, so one that was loaded from a file is safe to evaluate.
"""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.categories import convert_labels, encode_categories
from gmgig_ppl.data.factor_levels import reject_numeric_text, reject_similar_levels
from gmgig_ppl.data.factor_values import CategoricalValues, NumericValues
from gmgig_ppl.data.formula_syntax import (
    CONTRASTS,
    FUNCTIONS,
    STATEFUL_TRANSFORMS,
    Factor,
    list_variables,
    unquote_name,
)
from gmgig_ppl.data.frames import OUTPUT_REMEDY, find_non_numeric_strings
from gmgig_ppl.data.labels import NOT_FOUND, Label, format_labels, match_labels, sort_labels
from gmgig_ppl.data.normalization import Column, factorize_labels

_ARITHMETIC: dict[type, Callable] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.Invert: np.logical_not,
}
_BITWISE_OPERATORS: dict[type, Callable] = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_}
_COMPARISONS: dict[type, Callable] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class FactorEvaluator:
    """Evaluates `factor` in n rows. In training, it adds to `transform_state` and `levels`.

    Attributes:
        factor: The factor.
        role: "term" or "output", for error messages.
        columns: The columns that the factor reads, by name.
        rows: The index of each of the n rows in the user's frame, for error messages.
        transform_state: The state of each stateful call, by its text.
        levels: The levels of each categorical factor, by its name.
        is_training: Whether to learn the state and the levels from these rows.
        keeps_unused_levels: Whether a declared category that is in no row is a level.
    """

    factor: Factor
    role: str
    columns: dict[str, Column]
    rows: np.ndarray
    transform_state: dict[str, dict[str, object]]
    levels: dict[str, list[Label]]
    is_training: bool
    keeps_unused_levels: bool

    def evaluate(self) -> NumericValues | CategoricalValues:
        if not self.columns:
            raise self._build_error("reads no column of the data")
        node = self.factor.tree
        while _get_function_name(node) == "I":
            node = self._get_only_argument(node)
        with np.errstate(all="ignore"):
            if isinstance(node, ast.Call) and _get_function_name(node) == "C":
                data, arguments, options = self._split_arguments(node)
                try:
                    return self._read_levels(data, *arguments, **options)
                except TypeError as error:
                    raise self._build_error(f"has invalid arguments: {error}") from None
            if self.factor.name in self.levels:
                return self._read_levels(node)
            if self.role == "output" and (codes := self._encode_ordered_output(node)) is not None:
                return NumericValues(codes[:, None], [self.factor.name])
            value = self._evaluate(node)
            if self.is_training and self.role == "term" and _is_text(value):
                if self._get_categories(node) is None:
                    reject_numeric_text(self.factor.name, value)
                return self._read_levels(node)
            return self._to_numeric_values(self._require_numbers(node, value))

    def _encode_ordered_output(self, node: ast.expr) -> np.ndarray | None:
        """Return the codes of a column that had ordered categories in training, or else None."""
        if not isinstance(node, ast.Name):
            return None
        column = self.columns[unquote_name(node.id)]
        key = format_categories_key(self.factor.name)
        if self.is_training and column.is_ordered and column.categories:
            self.levels[key] = list(convert_labels(column.categories))
        if key not in self.levels:
            return None
        location = f"Output {self.factor.name!r}"
        return encode_categories(location, column.labels, tuple(self.levels[key]), self.rows)

    def _to_numeric_values(self, value: Any) -> NumericValues:
        matrix = _to_matrix(value)
        self._validate_rows(~np.isfinite(matrix), "infinite")
        if not isinstance(value, dict) and np.ndim(value) == 1:
            return NumericValues(matrix, [self.factor.name])
        metadata = getattr(value, "__formulaic_metadata__", None)
        fields = value if isinstance(value, dict) else getattr(metadata, "column_names", None)
        names = [f"{self.factor.name}[{field}]" for field in fields or range(matrix.shape[1])]
        return NumericValues(matrix, names, bool(metadata and metadata.spans_intercept))

    def _read_levels(
        self,
        node: ast.expr,
        contrasts: object = None,
        *,
        levels: list[Label] | None = None,
        spans_intercept: bool = True,
    ) -> CategoricalValues:
        """Match the values of `node` with the levels. The other parameters are those of `C`."""
        name = unquote_name(node.id) if isinstance(node, ast.Name) else ast.unparse(node)
        codes, labels = factorize_labels(self._evaluate_labels(node))
        if self.is_training:
            levels = self._select_levels(name, node, labels) if levels is None else list(levels)
            self.levels[self.factor.name] = levels
        levels = self.levels[self.factor.name]
        indices = np.array(match_labels(labels, levels), int)
        if (unseen_codes := np.flatnonzero(indices == NOT_FOUND)).size:
            unseen_levels = format_labels(repr(labels[code]) for code in unseen_codes)
            raise ValueError(
                f"Column {name!r} has a level that is not in the training rows, or not in their "
                f"first batch: {unseen_levels}, in row {self.rows[codes == unseen_codes[0]][0]}. "
                f"Drop those rows, or list every level as in C({name}, levels=['a', 'b'])."
            )
        return CategoricalValues(
            self.factor.name, indices[codes], levels, contrasts, spans_intercept
        )

    def _select_levels(self, name: str, node: ast.expr, labels: list[Label]) -> list[Label]:
        categories = self._get_categories(node)
        levels = list(sort_labels(labels))
        if categories is not None:
            used_labels = set(categories if self.keeps_unused_levels else labels)
            levels = [category for category in categories if category in used_labels]
        if not levels:
            raise self._build_error("has no level: no row has an observed Y and a positive weight")
        reject_similar_levels(name, levels)
        return levels

    def _evaluate_labels(self, node: ast.expr) -> np.ndarray:
        if isinstance(node, ast.Name):
            return self.columns[unquote_name(node.id)].labels
        value = np.asarray(self._evaluate(node))
        if value.shape != self.rows.shape:
            raise self._build_error("must have one level in each row")
        reads_integers = all(column.labels.dtype.kind in "iu" for column in self.columns.values())
        if reads_integers and value.dtype == float and (value == value.astype(np.int64)).all():
            return value.astype(np.int64)
        return value

    def _get_categories(self, node: ast.expr) -> list[Label] | None:
        is_column = isinstance(node, ast.Name)
        return self.columns[list_variables(node)[0]].categories if is_column else None

    def _evaluate(self, node: ast.expr) -> Any:
        """Return a scalar, an array with n rows, or a dict of such arrays."""
        match node:
            case ast.Name():
                return self.columns[unquote_name(node.id)].values
            case ast.Constant(value=str() | int() | float() as constant):
                return np.asarray(constant, object if isinstance(constant, str) else float)
            case ast.Compare(ops=[comparison], comparators=[right]):
                return self._compare(_COMPARISONS[type(comparison)], node.left, right)
            case ast.UnaryOp():
                value = _ARITHMETIC[type(node.op)](self._evaluate_numbers(node.operand))
            case ast.BinOp():
                left, right = self._evaluate(node.left), self._evaluate(node.right)
                value = self._apply_binary_operator(node, left, right)
            case ast.Call():
                value = self._call(node)
            case _:
                raise self._build_error(f"cannot use {ast.unparse(node)!r} as a value")
        if not _is_text(value):
            # A later comparison or spline would turn NaN into an ordinary number.
            self._validate_rows(np.isnan(_to_matrix(value)), "undefined")
        return value

    def _evaluate_numbers(self, node: ast.expr) -> np.ndarray:
        return self._to_floats(node, self._evaluate(node))

    def _to_floats(self, node: ast.expr, value: Any) -> np.ndarray:
        value = self._require_numbers(node, value)
        return _to_matrix(value) if isinstance(value, dict) else np.asarray(value, float)

    def _apply_binary_operator(self, node: ast.BinOp, left: Any, right: Any) -> np.ndarray:
        if isinstance(node.op, ast.Add) and _is_text(left) and _is_text(right):
            for operand, value in ((node.left, left), (node.right, right)):
                if self.is_training and isinstance(operand, ast.Name):
                    reject_numeric_text(unquote_name(operand.id), value)
            return np.asarray(left + right, object)
        operands = [self._to_floats(node.left, left), self._to_floats(node.right, right)]
        if {operand.ndim for operand in operands} == {1, 2}:
            operands = [_to_matrix(operand) for operand in operands]
        if type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](*operands)
        if any((operand % 1 != 0).any() for operand in operands):
            raise self._build_error("applies '&' or '|' to numbers. Write (x > 0) & (z > 0)")
        result = _BITWISE_OPERATORS[type(node.op)](*(x.astype(np.int64) for x in operands))
        return result.astype(bool if _is_boolean(left) and _is_boolean(right) else float)

    def _compare(self, compare: Callable, left_node: ast.expr, right_node: ast.expr) -> np.ndarray:
        nodes = (left_node, right_node)
        values = [np.asarray(self._evaluate(node)) for node in nodes]
        if not any(map(_is_text, values)):
            return compare(*values)
        is_string = [any(isinstance(item, str) for item in value.flat) for value in values]
        if is_string[0] != is_string[1] and self.rows.size:
            index = is_string.index(True)
            self._require_numbers(nodes[index], values[index])
        columns = {
            unquote_name(node.id): value
            for node, value in zip(nodes, values, strict=True)
            if isinstance(node, ast.Name)
        }
        if compare in (operator.eq, operator.ne):
            return compare(self._test_text_equality(columns, *values), True)
        return compare(*self._rank_text(columns, values))

    def _test_text_equality(
        self, columns: dict[str, np.ndarray], left: np.ndarray, right: np.ndarray
    ) -> np.ndarray:
        """Compare text. A constant is matched as a level is, once training has validated it."""
        rows, constant = (left, right) if left.ndim else (right, left)
        if self.is_training:
            for name, values in columns.items():
                reject_similar_levels(name, factorize_labels(values)[1])
        if rows.ndim and not constant.ndim:
            key = f"match({self.factor.name}, {constant.item()!r})"
            if self.is_training:
                self.levels[key] = [constant.item()]
            if key in self.levels:
                codes, labels = factorize_labels(rows)
                return np.array(match_labels(labels, self.levels[key]))[codes] != NOT_FOUND
        return np.asarray(left == right)

    def _rank_text(
        self, columns: dict[str, np.ndarray], operands: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Replace text by its rank in the order that a column declared in training, if any."""
        for name, values in columns.items():
            key = f"order({name})"
            if order := self.levels.get(key, self.columns[name].categories):
                if self.is_training:
                    self.levels[key] = order
                ranks = [np.array(match_labels(operand.flat, order)) for operand in operands]
                if any(NOT_FOUND in rank for rank in ranks):
                    raise self._build_error(f"compares a value that is not one of {order}")
                return ranks
            if self.is_training and values.size:
                reject_numeric_text(name, values)
        return operands

    def _call(self, node: ast.Call) -> Any:
        from formulaic.errors import FormulaicError
        from formulaic.transforms import TRANSFORMS

        name = ast.unparse(node.func)
        if name == "I":
            return self._evaluate(self._get_only_argument(node))
        if name in FUNCTIONS:
            function = getattr(np, name.removeprefix("np."))
            return function(self._evaluate_numbers(self._get_only_argument(node)))
        if name not in STATEFUL_TRANSFORMS:
            raise self._build_error(f"cannot use {ast.unparse(node)!r} as a value")

        data_node, arguments, options = self._split_arguments(node)
        data = self._require_numbers(data_node, self._evaluate(data_node))
        data = data if isinstance(data, dict) else np.asarray(data, float)
        self._validate_rows(np.isinf(_to_matrix(data)), "infinite")
        if name not in ("center", "scale"):
            for size in (*arguments[:1], options.get("df"), options.get("degree")):
                if isinstance(size, int):
                    description = f"Columns of {ast.unparse(node)}"
                    limits.require_at_most(size, limits.MAX_BASIS_SIZE, description, "Use fewer.")
        key = ast.unparse(node)
        if not self.is_training and key not in self.transform_state:
            raise self._build_error("has no saved state. Fit the model again")
        state = dict(self.transform_state.get(key, {}))
        try:
            value = TRANSFORMS[name](data, *arguments, **options, _state=state)
        except (FormulaicError, ValueError, TypeError, IndexError) as error:
            raise self._build_error(f"cannot be evaluated: {str(error).rstrip('.')}") from None
        if self.is_training:
            self.transform_state[key] = state
        return value

    def _get_only_argument(self, node: Any) -> ast.expr:
        if len(node.args) != 1 or node.keywords:
            raise self._build_error(f"must pass one argument to {ast.unparse(node.func)}")
        return node.args[0]

    def _split_arguments(self, node: ast.Call) -> tuple[ast.expr, list[Any], dict[str, Any]]:
        """Return the node of the data, and the values of the other arguments."""
        if not (node.args and list_variables(node.args[0])):
            raise self._build_error(f"must pass a column to {ast.unparse(node.func)} first")
        return node.args[0], *self._evaluate_options(node.args[1:], node.keywords)

    def _evaluate_options(
        self, arguments: list[ast.expr], keywords: list[ast.keyword]
    ) -> tuple[list[Any], dict[str, Any]]:
        options = {str(keyword.arg): self._evaluate_option(keyword.value) for keyword in keywords}
        return list(map(self._evaluate_option, arguments)), options

    def _evaluate_option(self, node: ast.expr) -> Any:
        from formulaic.transforms import ContrastsRegistry

        if names := list_variables(node):
            raise self._build_error(f"passes the column {names[0]!r} where a constant is needed")
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(self._evaluate_option, node.elts))
        if isinstance(node, ast.Attribute):
            return getattr(ContrastsRegistry, node.attr)
        if isinstance(node, ast.Call) and _get_function_name(node) in CONTRASTS:
            arguments, options = self._evaluate_options(node.args, node.keywords)
            return self._evaluate_option(node.func)(*arguments, **options)
        value = float(self._evaluate_numbers(node))
        return int(value) if value.is_integer() else value

    def _require_numbers(self, node: ast.expr, value: Any) -> Any:
        if not _is_text(value):
            return value
        if not isinstance(node, ast.Name):
            raise self._build_error(f"uses the text {ast.unparse(node)} with numbers")
        example = (find_non_numeric_strings(value) or value)[0]
        row = self.rows[value.tolist().index(example)]
        problem = (
            f"Column {unquote_name(node.id)!r} is not numeric: it holds {example!r} in row {row}."
        )
        if not self.is_training:
            raise ValueError(f"{problem} Give each column the dtype that it had in training.")
        if self.role == "output":
            raise TypeError(f"{problem} {OUTPUT_REMEDY}")
        raise ValueError(f"{problem} Convert it to numbers, as {self.factor.name!r} requires.")

    def _validate_rows(self, is_invalid: np.ndarray, problem: str) -> None:
        if is_invalid.any():
            remedy = "set it to NaN" if self.role == "output" else "drop the row"
            row = self.rows[is_invalid.any(1).argmax()]
            raise self._build_error(f"is {problem} in row {row}. Correct the value, or {remedy}")

    def _build_error(self, problem: str) -> ValueError:
        return ValueError(f"The {self.role} {self.factor.name!r} {problem}.")


def format_categories_key(output: Label) -> str:
    """Return the key in `levels` of an output's ordered categories."""
    return f"categories({output})"


def _get_function_name(node: ast.expr) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def _is_text(value: Any) -> bool:
    return not isinstance(value, dict) and value.dtype == object


def _is_boolean(value: Any) -> bool:
    return not isinstance(value, dict) and value.dtype == bool


def _to_matrix(value: Any) -> np.ndarray:
    """Return a scalar, a vector, a matrix or a dict of vectors as a float64 matrix."""
    columns = list(value.values()) if isinstance(value, dict) else [value]
    return np.column_stack([np.asarray(column, float) for column in columns])
