"""The text of a formula's factors: tokens, syntax trees and the permitted operations.

A factor is a column name, a number or an expression. In its syntax tree, the `id` of a name is the
column name as it was written, with any backticks, so no two columns share an identifier.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from gmgig_ppl import limits

FUNCTIONS = frozenset(
    {"log", "log2", "log10", "exp"}
    | {
        f"np.{name}"
        for name in ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "sin", "cos")
    }
)
STATEFUL_TRANSFORMS = frozenset({"center", "scale", "poly", "bs", "cr", "cc"})
CONTRASTS = frozenset(f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly"))
ALLOWED_TRANSFORMS = FUNCTIONS | STATEFUL_TRANSFORMS | CONTRASTS | {"C", "I"}

_ALLOWED_NODE_TYPES = (
    *(ast.Constant, ast.Name, ast.Load, ast.keyword, ast.List, ast.Tuple),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.BitAnd, ast.BitOr, ast.UnaryOp, ast.UAdd, ast.USub, ast.Invert),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
# The keys are R's function names, and the node type of R's power operator `^`.
_R_SYNTAX_REMEDIES: dict[str | type[ast.AST], str] = {
    ast.BitXor: "Write a power as I(x**2).",
    "offset": "Pass its values to fit as offset=.",
    "factor": "Write C(x).",
    "cbind": (
        "Write several outputs as 'y1 + y2 ~ x'. For cbind(successes, failures), write "
        "'successes ~ x' with likelihood='binomial', and pass their sum as trials=."
    ),
}
_TOKEN_PATTERN = re.compile(
    r"""
      (?P<quoted> `(?:[^`]|``)*` )
    | (?P<string> '(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" )
    | (?P<number> (?:\d+(?:\.\d*)?|\.\d+) (?:[eE][+-]?\d+)? (?![\w.]) )
    | (?P<symbol> %in% | \.(?![\w.]) | [^\w.] )
    | (?P<function> [\w.]+(?=\() )
    | (?P<keyword> \w+(?=\s*=(?!=)) )
    | (?P<word> [\w.]+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_PYTHON_LITERAL_PATTERN = re.compile(r"True|False|None|and|or|not|in|is|if|else|\d[\d_]*")
_PLACEHOLDER_PREFIX = "_column_"
_CACHE_SIZE = 1024


class Token(NamedTuple):
    kind: str  # a group name of `_TOKEN_PATTERN`
    text: str
    depth: int  # the number of brackets around it; a bracket is outside itself


class Factor(NamedTuple):
    """One factor of a term.

    Attributes:
        kind: "column", "number" or "expression".
        name: The column name, or the text of the number or the expression.
    """

    kind: str
    name: str

    @classmethod
    def from_expression(cls, text: str) -> "Factor":
        """Return the factor with the standard spacing of `text`, such as "I(x ** 2)"."""
        tree = parse_expression(text)
        if isinstance(tree, ast.Name):
            return cls("column", unquote_name(tree.id))
        return cls("expression", ast.unparse(tree))

    @property
    def text(self) -> str:
        """Quoted text that `scan_factors` reads as this factor."""
        if self.kind == "column":
            return quote_name(self.name)
        return self.name if self.kind == "number" else f"{{{self.name}}}"

    @property
    def tree(self) -> ast.expr:
        return ast.Name(self.text) if self.kind == "column" else parse_expression(self.name)

    @property
    def variables(self) -> list[str]:
        """The names of the columns that the factor reads."""
        return list_variables(self.tree)


def quote_name(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def unquote_name(text: str) -> str:
    return text[1:-1].replace("``", "`") if text.startswith("`") else text


def tokenize(text: str) -> Iterator[Token]:
    """Yield tokens whose texts concatenate to `text`."""
    depth = 0
    for match in _TOKEN_PATTERN.finditer(text):
        depth -= match[0] in (")", "]", "}")
        yield Token(str(match.lastgroup), match[0], depth)
        depth += match[0] in ("(", "[", "{")
        _validate_depth(depth, limits.MAX_FORMULA_BRACKETS, "Nested brackets")


def scan_factors(text: str) -> Iterator[Factor | str]:
    """Yield the factors of the right side of a formula, and the characters between them."""
    tokens = tokenize(text)
    for token in tokens:
        if token.kind == "function" or token.text == "{":
            expression = token.text + _read_to_closing_bracket(tokens, token.depth)
            yield Factor.from_expression(expression[1:-1] if token.text == "{" else expression)
        elif token.kind in ("quoted", "word"):
            yield Factor("column", unquote_name(token.text))
        else:
            yield Factor("number", token.text) if token.kind == "number" else token.text


def split_term(text: str) -> tuple[Factor, ...]:
    """Return the factors of a term such as "x:C(site)"."""
    return tuple(item for item in scan_factors(text) if isinstance(item, Factor))


@lru_cache(_CACHE_SIZE)
def parse_expression(text: str) -> ast.expr:
    """Return the validated syntax tree of an expression. Callers must not modify it."""
    names: list[str] = []
    parts = []
    for token in tokenize(text):
        is_reserved = token.text in CONTRASTS or _PYTHON_LITERAL_PATTERN.fullmatch(token.text)
        if token.kind == "quoted" or (token.kind == "word" and not is_reserved):
            parts.append(f" {_PLACEHOLDER_PREFIX}{len(names)} ")
            names.append(token.text)
        else:
            parts.append(" " if token.text.isspace() else token.text)
    try:
        tree = ast.parse("".join(parts).strip(), mode="eval").body
        depth = _measure_depth(tree)
    except SyntaxError as error:
        raise ValueError(f"The formula term {text!r} is not an expression: {error.msg}.") from None
    except (RecursionError, MemoryError):  # Python's parser raises either for a very deep tree.
        depth = len(parts)
    _validate_depth(depth, limits.MAX_FORMULA_DEPTH, "Nested operations")
    _validate_operations(text, tree)
    for node in _iter_variable_nodes(tree):
        node.id = names[int(node.id.removeprefix(_PLACEHOLDER_PREFIX))]
    return tree


def list_variables(tree: ast.AST) -> list[str]:
    """Return the distinct names of the columns that an expression reads."""
    return list(dict.fromkeys(unquote_name(node.id) for node in _iter_variable_nodes(tree)))


def _iter_variable_nodes(tree: ast.AST) -> Iterator[ast.Name]:
    nodes = list(ast.walk(tree))
    function_nodes = {node.func for node in nodes if isinstance(node, ast.Call)}
    module_nodes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Name) and node not in function_nodes and node not in module_nodes:
            yield node


def _read_to_closing_bracket(tokens: Iterable[Token], depth: int) -> str:
    parts = []
    for token in tokens:
        parts.append(token.text)
        if token.depth == depth and token.text in (")", "}"):
            return "".join(parts)
    raise ValueError(f"The formula has a bracket that is not closed, at {''.join(parts)[:50]!r}.")


def _measure_depth(tree: ast.AST) -> int:
    depth = 0
    level = [tree]
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        depth += 1
    return depth


def _validate_depth(depth: int, limit: int, description: str) -> None:
    remedy = "Compute the expression as a column of the data."
    limits.require_at_most(depth, limit, f"{description} in the formula", remedy)


def _validate_operations(text: str, tree: ast.expr) -> None:
    """Accept only operations whose result in one row is independent of the other rows."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            is_allowed = _is_allowed_transform(node.func)
            remedy = _R_SYNTAX_REMEDIES.get(ast.unparse(node.func))
        else:
            is_allowed = isinstance(node, _ALLOWED_NODE_TYPES) or _is_allowed_transform(node)
            remedy = _R_SYNTAX_REMEDIES.get(type(node))
        if remedy:
            raise ValueError(f"The formula term {text!r} uses R syntax. {remedy}")
        if not is_allowed:
            raise ValueError(
                f"The formula term {text!r} is not made of arithmetic and the transforms "
                f"{sorted(ALLOWED_TRANSFORMS)}. Compute it as a column of the data."
            )


def _is_allowed_transform(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in ALLOWED_TRANSFORMS
