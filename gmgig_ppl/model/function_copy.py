"""Copies of a user's function that share no NumPy array with the user's code.

JAX caches a NumPy array that it has traced in the precision of that trace. A function that refers
to an array therefore fails in float32 after `fit` has traced it in float64, and the reverse. A copy
also keeps its values when a notebook assigns new ones to the same names.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import TypeVar, cast

import jax
import numpy as np

from gmgig_ppl.backend import Array

_Value = TypeVar("_Value")


class FunctionSnapshot:
    """A function with the values that its variables had at construction.

    It is pickled as the original function, and so takes a new snapshot when it is unpickled.
    """

    def __init__(self, function: Callable) -> None:
        self.original = function
        self.function = copy_function(function)
        self.__name__ = getattr(function, "__name__", "")

    def __call__(self, *args: object) -> Array:
        return copy_function(self.function)(*args)

    def __reduce__(self) -> tuple:
        return FunctionSnapshot, (self.original,)

    def __deepcopy__(self, memo: dict) -> "FunctionSnapshot":
        return self


def take_snapshot(function: Callable | None) -> FunctionSnapshot | None:
    if function is None or isinstance(function, FunctionSnapshot):
        return function
    return FunctionSnapshot(function)


def copy_function(function: _Value) -> _Value:
    """Return `function` with the current values of its variables, and copies of their arrays.

    This extends to the functions of the same module that it calls, and to the arguments of a
    `functools.partial`. Any other callable is returned unchanged.
    """
    if isinstance(function, functools.partial):
        arguments, keywords = _copy_arrays((function.args, function.keywords))
        return cast(_Value, functools.partial(copy_function(function.func), *arguments, **keywords))
    if isinstance(function, FunctionType):
        return cast(_Value, _FunctionCopier(function.__globals__).copy(function))
    return function


class _FunctionCopier:
    def __init__(self, module_namespace: dict[str, object]) -> None:
        self.original_namespace = module_namespace
        self.namespace = dict(module_namespace)
        self.copies: dict[FunctionType, FunctionType] = {}

    def copy(self, value: object) -> object:
        if not (isinstance(value, FunctionType) and value.__globals__ is self.original_namespace):
            return _copy_arrays(value)
        if value in self.copies:
            return self.copies[value]
        original_cells = value.__closure__ or ()
        cells = tuple(CellType() for _ in original_cells)
        defaults = _copy_arrays(value.__defaults__)
        result = FunctionType(value.__code__, self.namespace, value.__name__, defaults, cells)
        result.__kwdefaults__ = _copy_arrays(value.__kwdefaults__)
        self.copies[value] = result
        for cell, original_cell in zip(cells, original_cells, strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                cell.cell_contents = self.copy(original_cell.cell_contents)
        for name in self.namespace.keys() & set(_iter_global_names(value.__code__)):
            self.namespace[name] = self.copy(self.original_namespace[name])
        return result


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)


def _copy_arrays(value: _Value) -> _Value:
    """Copy dicts, lists and tuples, and any other pytree that has a NumPy array."""
    if type(value) is dict:  # JAX would sort its keys
        return cast(_Value, {key: _copy_arrays(item) for key, item in cast(dict, value).items()})
    if type(value) in (list, tuple):
        items = cast(list, value)
        return cast(_Value, type(items)(map(_copy_arrays, items)))
    with contextlib.suppress(ValueError):  # JAX cannot flatten a dict whose keys have no order
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value)):
            return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, value)
    return value
