"""Products over rows and tasks, for a design x that is shared, (N, P), or paired, (N, d, P).

With a shared design and many tasks, each is one matrix product with the pairs of columns of x.
"""

from functools import cache

import numpy as np

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, get_array_namespace

_CHUNK_ELEMENTS = 2**18
_MIN_CHUNK_ROWS = 256


@cache
def _get_pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows and columns of an upper triangle, and each entry's position in it."""
    rows, columns = np.triu_indices(size)
    positions = np.zeros((size, size), int)
    positions[rows, columns] = positions[columns, rows] = np.arange(len(rows))
    return rows, columns, positions


def pack(matrices: Array) -> Array:
    """Return the upper triangle of each symmetric matrix (..., p, p), as a vector."""
    rows, columns, _ = _get_pairs(matrices.shape[-1])
    return matrices[..., rows, columns]


def pack_weights(matrices: Array) -> Array:
    """Return the vectors whose product with `pack(S)` is tr(matrix S)."""
    return pack(matrices * (2 - np.eye(matrices.shape[-1])))


def unpack(vectors: Array) -> Array:
    """Invert `pack`."""
    size = int(np.sqrt(2 * vectors.shape[-1]))
    return get_array_namespace(vectors).take(vectors, _get_pairs(size)[2], -1)


def _uses_pairs(x: Array, task_count: int) -> bool:
    return x.ndim == 2 and task_count > x.shape[-1]


def _multiply_pairs(x: Array) -> Array:
    """Return the products of the pairs of columns, (pairs, N)."""
    rows, columns, _ = _get_pairs(x.shape[-1])
    by_column = x.T.copy()
    return by_column[rows] * by_column[columns]


def _get_chunk_size(x: Array, task_count: int) -> int:
    P = x.shape[-1]
    width = P * (P if _uses_pairs(x, task_count) else task_count)
    return max(_CHUNK_ELEMENTS // width, _MIN_CHUNK_ROWS)


def _by_task(x: Array) -> Array:
    return x[None] if x.ndim == 2 else x.swapaxes(0, 1)


def append_columns(x: Array, columns: Array) -> Array:
    """Return the design with the `columns` (N, k) after its own."""
    xp = get_array_namespace(x, columns)
    if x.ndim == 3:
        columns = xp.broadcast_to(columns[:, None], (*x.shape[:2], columns.shape[1]))
    return xp.concatenate([x, columns], -1)


def compute_predictors(x: Array, coefficients: Array) -> Array:
    """Return xₙᵀ coefficients[t], (N, d)."""
    return x @ coefficients.T if x.ndim == 2 else (x * coefficients).sum(-1)


def sum_weighted_rows(x: Array, weights: Array) -> Array:
    """Return Σₙ weights[n, t] xₙ, (d, P)."""
    return weights.T @ x if x.ndim == 2 else (weights[..., None] * x).sum(0)


def compute_quadratic_forms(x: Array, matrices: Array) -> Array:
    """Return xₙᵀ matrices[t] xₙ, (N, d), for symmetric `matrices` (d, P, P)."""
    d = len(matrices)
    packed = pack_weights(matrices) if _uses_pairs(x, d) else None

    def compute_chunk(x: Array) -> tuple[tuple, Array]:
        if packed is not None:
            return (), _multiply_pairs(x).T @ packed.T
        xp = get_array_namespace(x, matrices)
        return (), xp.einsum("...p,...p->...", _by_task(x) @ matrices, _by_task(x)).T

    return backend.scan_chunks(compute_chunk, x, _get_chunk_size(x, d))[1]


def sum_outer_products(x: Array, weights: Array) -> Array:
    """Return Σₙ weights[n, t] xₙ xₙᵀ, (d, P, P)."""
    d = weights.shape[1]

    def sum_chunk(chunk: tuple[Array, Array]) -> tuple[Array, tuple]:
        x, weights = chunk
        if _uses_pairs(x, d):
            return (_multiply_pairs(x) @ weights).T, ()
        return _by_task(x).mT @ (weights.T[..., None] * _by_task(x)), ()

    sums, _ = backend.scan_chunks(sum_chunk, (x, weights), _get_chunk_size(x, d))
    return unpack(sums) if _uses_pairs(x, d) else sums


def sum_projections(x: Array, weights: Array, matrices: Array) -> Array:
    """Return Σₜ weights[n, t] matrices[t] xₙ, (N, k), for `matrices` (d, k, P)."""
    d, k, P = matrices.shape

    def compute_chunk(chunk: tuple[Array, Array]) -> tuple[tuple, Array]:
        x, weights = chunk
        xp = get_array_namespace(x, weights, matrices)
        if _uses_pairs(x, d):
            sums = (weights @ matrices.reshape(d, k * P)).reshape(len(x), k, P)
            return (), xp.einsum("nkp,np->nk", sums, x)
        return (), xp.einsum("nt,tnk->nk", weights, _by_task(x) @ matrices.mT)

    return backend.scan_chunks(compute_chunk, (x, weights), _get_chunk_size(x, d))[1]
