"""The term algebra of a formula. Formulaic sees only internal names, such as `f0`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from gmgig_ppl import limits
from gmgig_ppl.data.formula_syntax import Factor, Token, scan_factors, tokenize
from gmgig_ppl.data.labels import MAX_LISTED_COLUMNS, NOT_FOUND, Label, match_labels

if TYPE_CHECKING:
    from formulaic.parser.types import ASTNode

Term: TypeAlias = tuple[Factor, ...]

Interaction: TypeAlias = tuple[tuple[Factor, bool], ...]
"""Factors to multiply, each with whether its coding omits one column to keep the rank full."""

INTERCEPT: Term = (Factor("number", "1"),)
NO_INTERCEPT: Term = (Factor("number", "0"),)

_CACHE_SIZE = 16
_MAX_QUOTED_CHARACTERS = 200


def parse_formula(
    text: str, columns: Sequence[Label], reserved_columns: Sequence[Label]
) -> tuple[list[Term], list[Term]]:
    """Return the feature terms, which start with `INTERCEPT` or `NO_INTERCEPT`, and the outputs.

    Args:
        text: The formula.
        columns: The column names of the data.
        reserved_columns: The columns that "." excludes, in addition to those of the outputs.
    """
    tokens = list(tokenize(text))
    separators = [i for i, token in enumerate(tokens) if token.text == "~" and token.depth == 0]
    if len(separators) != 1:
        raise _build_syntax_error(text, "It needs exactly one '~'.")
    outputs = _parse_outputs(text, tokens[: separators[0]])
    output_variables = list(dict.fromkeys(name for factor in outputs for name in factor.variables))
    excluded = {columns[index] for index in locate_variables(output_variables, columns)}
    excluded.update(reserved_columns)
    right_side = "".join(token.text for token in tokens[separators[0] + 1 :])
    features = _parse_features(text, right_side, columns, excluded)
    if features[:1] != [INTERCEPT]:
        features.insert(0, NO_INTERCEPT)
    return features, [(factor,) for factor in outputs]


def locate_variables(names: Sequence[str], columns: Sequence[Label]) -> list[int]:
    """Return the index among `columns` of each distinct name that a formula reads."""
    indices = match_labels(names, columns, one_to_one=True)
    if NOT_FOUND in indices:
        missing_name = names[indices.index(NOT_FOUND)]
        raise ValueError(
            f"The formula uses {missing_name!r}, which is not a column of the data, whose columns "
            f"are {list(columns[:MAX_LISTED_COLUMNS])}."
        )
    return indices


@lru_cache(_CACHE_SIZE)
def list_interactions(
    terms: tuple[Term, ...], spanning_factors: frozenset[Factor]
) -> list[list[Interaction]]:
    """Return the products that give each term's columns in a design of full rank.

    Args:
        terms: The terms of one side of a formula.
        spanning_factors: The factors whose columns sum to 1, such as the dummies of a category.
    """
    import formulaic
    import pandas as pd

    if terms[:1] == (NO_INTERCEPT,):
        return [[], *list_interactions(terms[1:], spanning_factors)]
    variable_terms = [tuple(f for f in term if f.kind != "number") for term in terms]
    interactions = [[tuple((factor, False) for factor in term)] for term in variable_terms]
    # Two terms can be collinear only if they have the same other factors.
    keys = [frozenset(term) - spanning_factors for term in variable_terms]
    shared_keys = {key for key, t in zip(keys, variable_terms, strict=True) if len(key) < len(t)}
    indices = [index for index, key in enumerate(keys) if key in shared_keys]
    if not indices:
        return interactions
    limits.require_at_most(
        max(len(variable_terms[index]) - len(keys[index]) for index in indices),
        limits.MAX_INTERACTING_CATEGORIES,
        "Categorical factors in one term",
        "Combine them into one column.",
    )

    factors = list(dict.fromkeys(f for index in indices for f in variable_terms[index]))
    names = {factor: f"f{index}" for index, factor in enumerate(factors)}
    placeholders = pd.DataFrame(
        {names[f]: pd.Categorical([0, 1]) if f in spanning_factors else [0.0, 1.0] for f in factors}
    )
    texts = [":".join(map(names.__getitem__, variable_terms[index])) or "1" for index in indices]
    matrix = formulaic.Formula(texts, _ordering="none").get_model_matrix(placeholders, context={})
    for index, structure in zip(indices, matrix.model_spec.structure, strict=True):
        interactions[index] = [
            tuple((factors[int(f.factor.expr[1:])], f.reduced) for f in scoped_term.factors)
            for scoped_term in structure.scoped_terms
        ]
    return interactions


def _parse_outputs(text: str, tokens: list[Token]) -> list[Factor]:
    """Split the left side at each top-level binary "+". The rest is arithmetic, as in R."""
    expressions = [""]
    follows_operand = False
    for token in tokens:
        if token.text == "+" and token.depth == 0 and follows_operand:
            expressions.append("")
        else:
            expressions[-1] += {"^": "**", "{": "(", "}": ")"}.get(token.text, token.text)
        if not token.text.isspace():
            follows_operand = token.kind != "symbol" or token.text in (")", "]", "}")
    if not all(map(str.strip, expressions)):
        raise _build_syntax_error(text, "An output is missing.")
    _validate_token_count(2 * len(expressions) - 1)
    outputs = list(dict.fromkeys(map(Factor.from_expression, expressions)))
    for output in outputs:
        if not output.variables:
            raise ValueError(
                f"The output {output.name!r} is a constant, because '+' separates outputs. Write "
                "a sum as I(y + 1)."
            )
    return outputs


def _parse_features(
    text: str, right_side: str, columns: Sequence[Label], excluded_columns: Collection[Label]
) -> list[Term]:
    import formulaic
    from formulaic.parser import DefaultFormulaParser

    items = list(scan_factors(right_side))
    _validate_token_count(sum(isinstance(item, Factor) or not item.isspace() for item in items))
    factors = [item for item in items if isinstance(item, Factor) and item.kind != "number"]
    factors = list(dict.fromkeys(factors))
    variables = list(dict.fromkeys(name for factor in factors for name in factor.variables))
    spellings = dict(zip(locate_variables(variables, columns), variables, strict=True))
    dot_factors = [
        Factor("column", spellings.get(index, str(column)))
        for index, column in enumerate(columns)
        if "." in items and column not in excluded_columns
    ]
    if len(set(dot_factors)) < len(dot_factors):
        raise ValueError("Two column names of the data differ only in type. Rename one of them.")
    factors = list(dict.fromkeys(factors + dot_factors))
    names = {factor: f"f{index}" for index, factor in enumerate(factors)}

    source = "y ~ " + "".join(
        item if isinstance(item, str) else f" {names.get(item, item.name)} " for item in items
    )
    context = {"__formulaic_variables_available__": [names[factor] for factor in dot_factors]}
    try:
        _validate_expansion(DefaultFormulaParser().get_ast(source), len(dot_factors))
        return [
            tuple(
                Factor("number", factor.expr)
                if factor.eval_method.value == "literal"
                else factors[int(factor.expr[1:])]
                for factor in term.factors
            )
            for term in formulaic.Formula(source, _context=context).rhs
        ]
    except formulaic.errors.FormulaicError as error:
        # Some of formulaic's messages quote the internal names.
        cause = str(error).splitlines()[0]
        raise _build_syntax_error(text, "" if "`f" in cause else cause) from None
    except (AttributeError, SyntaxError, TypeError, StopIteration):
        raise _build_syntax_error(text, "") from None


def _validate_token_count(token_count: int) -> None:
    limits.require_at_most(
        token_count,
        limits.MAX_FORMULA_TOKENS,
        "Factors and operators on one side of the formula",
        "Write '.' for all other columns, or pass X and Y.",
    )


class _ExpansionSize(NamedTuple):
    """Upper bounds for the terms of a part of a formula."""

    term_count: int
    order: int  # the number of factors in one term
    factor_count: int  # the number of distinct factors in all terms


def _validate_expansion(root: ASTNode, dot_count: int) -> None:
    """Bound the terms that each operator generates, before formulaic expands it."""
    nodes = [root]
    for node in nodes:
        nodes.extend(getattr(node, "args", ()))
    sizes: dict[int, _ExpansionSize] = {}
    remedy = "Use fewer interactions."
    for node in reversed(nodes):
        operands = [sizes[id(argument)] for argument in getattr(node, "args", ())]
        size = sizes[id(node)] = _bound_expansion(node, operands, dot_count)
        limits.require_at_most(
            size.order, limits.MAX_INTERACTION_ORDER, "Factors in one term of the formula", remedy
        )
        limits.require_at_most(
            size.term_count,
            max(limits.MAX_FORMULA_TERMS, 2 * dot_count),
            "Products in the expansion of the formula",
            remedy,
        )


def _bound_expansion(
    node: ASTNode, operands: list[_ExpansionSize], dot_count: int
) -> _ExpansionSize:
    if len(operands) < 2:
        count = dot_count if hasattr(node, "args") else 1  # only "." has no operand
        return operands[0] if operands else _ExpansionSize(count, 1, count)
    left, right = operands
    term_count = left.term_count + right.term_count
    order = max(left.order, right.order)
    symbol = node.operator.symbol
    if symbol in ("*", ":"):
        term_count = left.term_count * right.term_count + term_count * (symbol == "*")
        order = left.order + right.order
    elif symbol == "/":
        order = left.factor_count + right.order
    elif symbol == "in":
        order = right.factor_count + left.order
    elif symbol in ("**", "^"):
        if not hasattr(node.args[0], "args"):
            raise ValueError(
                f"On the right of '~', {symbol!r} forms interactions, and has no effect on a "
                "single term. Write a power as I(x**2)."
            )
        text = getattr(node.args[1], "token", "")
        if not (text.isdecimal() and int(text) > 0):
            raise ValueError(f"On the right of '~', {symbol!r} needs a positive integer exponent.")
        exponent = min(int(text), limits.MAX_INTERACTION_ORDER + 1)
        term_count = left.term_count**exponent
        order = left.order * exponent
    return _ExpansionSize(term_count, order, left.factor_count + right.factor_count)


def _build_syntax_error(text: str, cause: str) -> ValueError:
    return ValueError(
        f"The formula {text[:_MAX_QUOTED_CHARACTERS]!r} must have the form 'y1 + y2 ~ x + "
        f"C(site)'. Pass group labels as task=, not as (x | group). {cause}".strip()
    )
