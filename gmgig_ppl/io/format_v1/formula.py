"""Conversion of a version 1 formula, which formulaic evaluated as Python code on pandas columns."""

import ast
import re

from gmgig_ppl.io.archive import Document

_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_FACTOR_PATTERN = re.compile(rf"`[^`]*`|\{{((?:`[^`]*`|{_STRING}|[^}}`'\"])*)\}}")
_QUOTED_NAME_PATTERN = re.compile(rf"{_STRING}|`([^`]*)`")
_PLACEHOLDER_PREFIX = "_quoted_"


def migrate_formula(formula: Document) -> Document:
    """Return the version 2 document of one side of a formula, which gives the same values."""
    transform_state = {}
    levels = dict(formula["levels"])

    def migrate_factor(match: re.Match) -> str:
        if match[1] is None:
            return match[0]
        try:
            old_tree = _parse_with_names(match[1], sanitize=True)
            new_tree = _parse_with_names(match[1], sanitize=False)
        except SyntaxError:
            raise ValueError(f"The formula term {match[1]!r} is not an expression") from None
        _replace_boolean_sums(new_tree)
        # Formulaic keyed the state of a call by its text with sanitized column names.
        for old_node, new_node in zip(ast.walk(old_tree), ast.walk(new_tree), strict=True):
            if (key := ast.unparse(old_node)) in formula["transform_state"]:
                transform_state[ast.unparse(new_node)] = formula["transform_state"][key]
        text = ast.unparse(new_tree)
        if match[1] in levels:
            name = new_tree.id.strip("`") if isinstance(new_tree, ast.Name) else text
            levels[name] = levels.pop(match[1])
        return f"{{{text}}}"

    terms = tuple(_FACTOR_PATTERN.sub(migrate_factor, term) for term in formula["terms"])
    return {
        "terms": terms,
        "transform_state": transform_state,
        "levels": levels,
        "columns": formula["names"],
    }


def _parse_with_names(expression: str, sanitize: bool) -> ast.expr:
    """Return the syntax tree, with each quoted name as an identifier or with its backticks."""
    names: dict[str, str] = {}

    def replace_name(match: re.Match) -> str:
        if match[1] is None:
            return match[0]
        placeholder = f"{_PLACEHOLDER_PREFIX}{len(names)}"
        identifier = re.sub(r"^(?=\d)", "_", re.sub(r"\W", "_", match[1]))
        names[placeholder] = identifier if sanitize else match[0]
        return placeholder

    tree = ast.parse(_QUOTED_NAME_PATTERN.sub(replace_name, expression), mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return tree


def _replace_boolean_sums(tree: ast.expr) -> None:
    """Write the sum of two comparisons as the logical "or" that pandas computed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and _is_boolean(node):
            node.op = ast.BitOr()


def _is_boolean(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(op=ast.Add() | ast.Mult() | ast.BitAnd() | ast.BitOr()):
            return _is_boolean(node.left) and _is_boolean(node.right)
        case ast.UnaryOp(op=ast.Invert(), operand=value) | ast.Call(ast.Name("I"), [value]):
            return _is_boolean(value)
    return isinstance(node, ast.Compare)
