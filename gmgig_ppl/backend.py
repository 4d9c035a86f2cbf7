"""The primitives that differ between NumPy and JAX, so that all other code is written once.

A function that receives only NumPy arrays runs eagerly and compiles nothing. The same function runs
under `jit` when it receives tracers. Padding that serves compilation exists only in this module.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import numpy as np
import scipy.special
from scipy.linalg import lapack

Array: TypeAlias = np.ndarray | jax.Array
Scalar: TypeAlias = float | Array
PyTree: TypeAlias = Any  # nested containers of arrays, as in JAX

_Class = TypeVar("_Class")
_Result = TypeVar("_Result")
_Parameters = ParamSpec("_Parameters")

# Before JAX 0.11, XLA's older CPU emitters compile several times faster and run equally fast.
_COMPILER_OPTIONS: dict[str, bool | int] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
# The fixed batch size of `map_elementwise`.
_ELEMENTWISE_CHUNK_SIZE = 256
# Up to this size a matrix goes to SciPy's LAPACK, whose call overhead is a tenth of NumPy's. Above
# it, that library would start a second BLAS thread pool, which competes with NumPy's.
_MAX_DIRECT_LAPACK_SIZE = 48
# From this many matrices on, a loop over their rows is faster than a LAPACK call per matrix.
_MIN_VECTORIZED_BATCH_SIZE = 64
_MAX_VECTORIZED_MATRIX_SIZE = 40
# The floating-point operations per call above which compilation for an accelerator is worthwhile.
_MIN_ACCELERATOR_OPERATIONS = 1e9


def get_array_namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any argument is a JAX array or tracer, and otherwise `numpy`."""
    for array in arrays:
        # The first test is only a shortcut: it is several times faster than the second.
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def get_special_namespace(*arrays: object) -> ModuleType:
    """Return the `scipy.special` that matches `get_array_namespace(*arrays)`."""
    return scipy.special if get_array_namespace(*arrays) is np else jax.scipy.special


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def pytree_dataclass(cls: type[_Class]) -> type[_Class]:
    """Make `cls` a frozen dataclass that JAX can flatten.

    A field declared with `field(metadata=STATIC)` must be hashable, and is not traced.
    """
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


STATIC = {"static": True}


class cached_if_numpy(Generic[_Result]):
    """A `functools.cached_property` for pytrees, which stores a result only if it is in NumPy.

    A stored tracer could outlive its trace, and the compiler removes repeated work by itself.
    """

    def __init__(self, function: Callable[[PyTree], _Result]) -> None:
        self._function = function

    def __get__(self, instance: PyTree, owner: type | None = None) -> _Result:
        if instance is None:
            raise AttributeError(self._function.__name__)
        result = self._function(instance)
        if get_array_namespace(*jax.tree.leaves(result)) is np:
            object.__setattr__(instance, self._function.__name__, result)
        return result


def jit(
    function: Callable[_Parameters, _Result],
    *,
    skip_optimization: bool = False,
    static_argnums: Sequence[int] = (),
) -> Callable[_Parameters, _Result]:
    """Compile an outermost function. `skip_optimization` halves the compilation time."""
    options = dict(_COMPILER_OPTIONS)
    if skip_optimization:
        options["xla_backend_optimization_level"] = 0
    return jax.jit(function, compiler_options=options, static_argnums=static_argnums)


@cache
def _jit_once(function: Callable[..., _Result], skip_optimization: bool) -> Callable[..., _Result]:
    return jit(function, skip_optimization=skip_optimization)


def jax_only(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Let NumPy code call a function that is written for JAX alone.

    With NumPy arguments the function is compiled, and its result is converted to NumPy.
    """

    @wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if get_array_namespace(*jax.tree.leaves((args, kwargs))) is jnp:
            return function(*args, **kwargs)
        return jax.device_get(_jit_once(function, True)(*args, **kwargs))

    return call


def bind_to_backend(
    function: Callable[..., _Result], *arguments: PyTree, operation_count: float
) -> Callable[[np.ndarray], _Result]:
    """Return `lambda x: function(*arguments, x)`, on the backend that suits the work per call.

    NumPy's factorizations raise `LinAlgError` where JAX's return NaN. The caller handles both.
    """
    if operation_count < _MIN_ACCELERATOR_OPERATIONS or jax.default_backend() == "cpu":
        return lambda x: function(*arguments, x)
    device_arguments = jax.device_put(arguments)
    return lambda x: _jit_once(function, False)(*device_arguments, x)


def _is_small_matrix(matrix: Array) -> bool:
    return matrix.ndim == 2 and 0 < len(matrix) <= _MAX_DIRECT_LAPACK_SIZE


def _check_lapack_result(result: np.ndarray, info: int) -> np.ndarray:
    if info:
        raise np.linalg.LinAlgError(f"The matrix is not positive definite, got info={info}.")
    return result


def cholesky(matrix: Array) -> Array:
    """Return the lower triangular L with L Lᵀ = matrix, for shape (..., p, p)."""
    xp = get_array_namespace(matrix)
    if xp is np and _is_small_matrix(matrix):
        return _check_lapack_result(*lapack.dpotrf(matrix, lower=True))
    return xp.linalg.cholesky(matrix)


def solve_triangular(factor: Array, matrix: Array, *, lower: bool) -> Array:
    """Return factor⁻¹ matrix, for `factor` (..., p, p) and `matrix` (..., p, n)."""
    if get_array_namespace(factor, matrix) is jnp:
        return jax.scipy.linalg.solve_triangular(factor, matrix, lower=lower)
    # NumPy has no triangular solver. But the LU decomposition of an upper triangular matrix does
    # not pivot, so this is back substitution.
    if lower:
        return np.linalg.solve(factor[..., ::-1, ::-1], matrix[..., ::-1, :])[..., ::-1, :].copy()
    return np.linalg.solve(factor, matrix)


def invert_upper_triangular(factor: Array) -> Array:
    """Return the inverse of `factor`, (..., p, p)."""
    p = factor.shape[-1]
    if get_array_namespace(factor) is jnp:
        return solve_triangular(factor, jnp.broadcast_to(jnp.eye(p), factor.shape), lower=False)
    if _is_small_matrix(factor):
        return _check_lapack_result(*lapack.dtrtri(factor))
    is_large_batch = factor.ndim == 3 and len(factor) >= _MIN_VECTORIZED_BATCH_SIZE
    if not (is_large_batch and p <= _MAX_VECTORIZED_MATRIX_SIZE):
        return np.linalg.inv(factor)
    # Back substitution in place, with the batch as the last, contiguous axis.
    result = factor.transpose(1, 2, 0).copy()
    for row in reversed(range(p)):
        rest = slice(row + 1, None)
        result[row, row] = 1 / result[row, row]
        products = np.einsum("kn,kjn->jn", result[row, rest], result[rest, rest])
        result[row, rest] = -result[row, row] * products
    return result.transpose(2, 0, 1).copy()


def matmul_transposed(left: Array, right: Array) -> Array:
    """Return left rightᵀ for batches of small matrices."""
    if get_array_namespace(left, right) is jnp:
        return left @ right.mT
    return left @ right.mT.copy()  # NumPy's product is about twice as fast on contiguous operands


def segment_sum(values: Array, indices: Array, segment_count: int) -> Array:
    """Return the sums of the rows of `values` (n, ...) that have equal `indices` (n,)."""
    if get_array_namespace(values, indices) is jnp:
        return jax.ops.segment_sum(values, indices, segment_count)
    row_size = int(np.prod(values.shape[1:]))
    if row_size != 1:
        indices = (indices[:, None] * row_size + np.arange(row_size)).ravel()
    sums = np.bincount(indices, values.ravel(), segment_count * row_size)
    return sums.reshape(segment_count, *values.shape[1:])


def sum_over_chunks(
    function: Callable[[Array, PyTree], PyTree], weights: Array, rows: PyTree, chunk_size: int
) -> PyTree:
    """Return the sum of `function(weights, rows)` over chunks of the leading axis.

    Args:
        function: Returns a pytree of weighted sums, to which a row of weight 0 adds nothing.
        weights: (n, ...).
        rows: A pytree of arrays (n, ...).
        chunk_size: The largest number of rows per call, which bounds the temporary memory.
    """
    row_count = len(weights)
    if row_count <= chunk_size:
        return function(weights, rows)
    if get_array_namespace(weights, *jax.tree.leaves(rows)) is np:
        total = None
        for start in range(0, row_count, chunk_size):
            index = slice(start, start + chunk_size)
            sums = function(weights[index], jax.tree.map(lambda x, i=index: x[i], rows))
            total = sums if total is None else jax.tree.map(np.add, total, sums)
        return total

    chunk_count = -(-row_count // chunk_size)
    chunk_size = -(-row_count // chunk_count)

    def split_into_chunks(array: Array, mode: str = "edge") -> Array:
        padding = [(0, chunk_count * chunk_size - row_count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode).reshape(chunk_count, chunk_size, *array.shape[1:])

    def add_chunk(total: PyTree, chunk: tuple[Array, PyTree]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(*chunk)), None

    chunks = (split_into_chunks(weights, "constant"), jax.tree.map(split_into_chunks, rows))
    shapes = jax.eval_shape(function, *jax.tree.map(lambda array: array[0], chunks))
    return jax.lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, shapes), chunks)[0]


def scan_chunks(
    function: Callable[[PyTree], tuple[PyTree, PyTree]], rows: PyTree, chunk_size: int
) -> tuple[PyTree, PyTree]:
    """Apply `function` to chunks of the leading axis of `rows`, or under JAX to all at once.

    Returns:
        The sum of its first results, and the concatenation of its second results.
    """
    leaves, structure = jax.tree.flatten(rows)
    if len(leaves[0]) <= chunk_size or get_array_namespace(*leaves) is jnp:
        return function(rows)
    total = None
    parts = []
    for start in range(0, len(leaves[0]), chunk_size):
        chunk = jax.tree.unflatten(structure, [leaf[start : start + chunk_size] for leaf in leaves])
        sums, part = function(chunk)
        total = sums if total is None else jax.tree.map(operator.add, total, sums)
        parts.append(part)
    return total, jax.tree.map(lambda *x: get_array_namespace(*x).concatenate(x), *parts)


def map_elementwise(
    function: Callable[..., PyTree],
    *arrays: Scalar,
    chunk_size: int = _ELEMENTWISE_CHUNK_SIZE,
) -> PyTree:
    """Apply a compiled, elementwise function to arrays of any shape with one compiled program.

    Args:
        function: Takes one vector per array, and returns a pytree of vectors of the same length.
        arrays: Broadcast against each other. NumPy arrays are passed in chunks of a fixed size.
        chunk_size: That size.
    """
    xp = get_array_namespace(*arrays)
    broadcast = xp.broadcast_arrays(*(xp.asarray(array, float) for array in arrays))
    shape = broadcast[0].shape
    columns = xp.stack([array.ravel() for array in broadcast])
    if xp is jnp:
        return jax.tree.map(lambda result: result.reshape(shape), function(*columns))

    size = columns.shape[1]
    chunk_count = max(-(-size // chunk_size), 1)
    columns = np.pad(columns, ((0, 0), (0, chunk_count * chunk_size - size)), constant_values=1)
    with jax.enable_x64(True):
        results = [function(*chunk) for chunk in np.split(columns, chunk_count, axis=1)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:size].reshape(shape), *results)
