"""Array and Cholesky factor utilities."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike


def promote_to_float(*values: ArrayLike) -> list[Array]:
    """Convert `values` to one floating dtype, in the caller's precision."""
    arrays = [jnp.asarray(value) for value in values]
    return [array.astype(jnp.result_type(float, *arrays)) for array in arrays]


def congruence_transform(basis: Array, matrix: Array) -> Array:
    """Return the symmetrized T M Tᵀ, for T = `basis` and M = `matrix`, both (p, p)."""
    product = basis @ matrix @ basis.T
    return (product + product.T) / 2


def invert_factor(factor: Array) -> Array:
    """Return L⁻¹ for a lower triangular L of shape (p, p)."""
    return solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)


def get_diagonal(matrices: Array) -> Array:
    """Return the diagonals, shape (..., p), of `matrices`, shape (..., p, p)."""
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)


def compute_log_det(factors: Array) -> Array:
    """Return log|L Lᵀ|, shape (...), for triangular `factors` L, shape (..., p, p)."""
    return 2 * jnp.sum(jnp.log(get_diagonal(factors)), axis=-1)


def set_row(matrix: Array, row_index: Array, row: Array) -> Array:
    """Return a copy of `matrix` with `row` at `row_index`."""
    return lax.dynamic_update_index_in_dim(matrix, row, row_index, 0)


def divide_rounding_up(numerator: int, denominator: int) -> int:
    """Return ⌈numerator / denominator⌉."""
    return -(-numerator // denominator)
