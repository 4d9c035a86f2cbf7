"""Gibbs updates of the Cholesky factor L of H, after Hamura, Irie and Sugasawa.

The method is described in arXiv:2302.09707.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from gmgig_ppl.distributions._mgig.arrays import invert_factor, set_row
from gmgig_ppl.distributions._mgig.random_variates import (
    GIG_UNIFORM_COUNT,
    sample_gig,
    transform_to_normals,
)

# One sweep consumes p × (p + SWEEP_EXTRA_UNIFORMS) uniforms.
SWEEP_EXTRA_UNIFORMS = 2 * GIG_UNIFORM_COUNT + 1

_MAX_SINGLE_SIZE_DIMENSION = 8  # Up to this p, `sample_shear` always factorizes a p × p matrix.


class GibbsTarget(NamedTuple):
    """The density Πⱼ pivotⱼ^aⱼ |H|^(−(n+1)/2) etr(−ΨH⁻¹/2 − diag(φ)H/2) on n active coordinates.

    It is an MGIG if the aⱼ are equal. On the inactive coordinates, H is the identity.

    Attributes:
        psi: Ψ, shape (p, p).
        phi: φ, shape (p,).
        concentrations: The aⱼ, shape (p,).
        active: The mask of active coordinates, shape (p,).
    """

    psi: Array
    phi: Array
    concentrations: Array
    active: Array


def _get_cholesky_jitter(p: int, dtype: jnp.dtype) -> float:
    """Return the relative increase of a diagonal that offsets the rounding error of L Lᵀ."""
    return 2 * p**0.5 * float(jnp.finfo(dtype).eps)


def sample_shear(
    row_index: Array,
    matrix: Array,
    psi_weight: Array,
    target: GibbsTarget,
    linear_term: Array,
    normals: Array,
) -> tuple[Array, Array]:
    """Sample t ~ N(P⁻¹b, P⁻¹), with P = φₖH + wΨ on the active coordinates before k.

    Args:
        row_index: k.
        matrix: H, shape (p, p). Only its lower triangle is read.
        psi_weight: w, a scalar.
        target: Supplies Ψ, φ and the active coordinates.
        linear_term: b, shape (p,).
        normals: Standard normals, shape (p,).

    Returns:
        t, of shape (p,) with zeros on the other coordinates, and ½ log|P|.
    """
    p = len(matrix)

    def sample_with_size(size: int) -> tuple[Array, Array]:
        index = jnp.arange(size)
        preceding = target.active[:size] & (index < row_index) & target.active[row_index]
        # With b as the last row, the factorization also performs the forward substitution.
        # The large last diagonal entry keeps the bordered matrix positive definite.
        padding = jnp.diag(jnp.where(index < size - 1, 1, jnp.finfo(matrix.dtype).max ** 0.5))
        border = jnp.where(preceding & (index == size - 1)[:, None], linear_term[:size], padding)
        precision = (
            target.phi[row_index] * matrix[:size, :size] + psi_weight * target.psi[:size, :size]
        )
        precision *= 1 + _get_cholesky_jitter(p, matrix.dtype) * jnp.eye(size, dtype=matrix.dtype)
        bordered = jnp.where(preceding & preceding[:, None], precision, border.astype(matrix.dtype))
        factor = lax.linalg.cholesky(bordered, symmetrize_input=False)
        whitened = jnp.where(preceding, factor[-1] + normals[:size], 0)
        shear = solve_triangular(factor, whitened, lower=True, trans="T")
        return jnp.pad(shear, (0, p - size)), jnp.sum(jnp.log(jnp.diagonal(factor)[:-1]))

    # Selecting among three static sizes halves the work, and still compiles one program.
    sizes = [p] if p <= _MAX_SINGLE_SIZE_DIMENSION else [p * 2 // 5, p * 3 // 4, p]
    size_index = sum(row_index * target.active[row_index] >= size for size in sizes)
    return lax.switch(size_index, [partial(sample_with_size, size) for size in sizes])


def _resample_scales(
    uniforms: Array, factor: Array, target: GibbsTarget, scale_columns: Array
) -> Array:
    """Rescale every column of L if `scale_columns`, and otherwise every row.

    The squared scales are conditionally independent GIG variables.
    """
    active = target.active
    inverse_factor = invert_factor(factor)
    phi_terms = target.phi[:, None] * factor**2  # The sum is tr(diag(φ)H).
    psi_terms = inverse_factor @ target.psi * inverse_factor  # The sum is tr(ΨH⁻¹).
    position = jnp.cumsum(active, dtype=factor.dtype)  # From 1 to n on the active coordinates.
    psi = jnp.where(scale_columns, psi_terms.sum(axis=1), psi_terms.sum(axis=0))
    phi = jnp.where(scale_columns, phi_terms.sum(axis=0), phi_terms.sum(axis=1))
    nu = target.concentrations + jnp.where(scale_columns, (position[-1] + 1) / 2 - position, 0)
    parameters = (jnp.where(active, parameter, 1) for parameter in (psi, phi, nu))
    squared_scales = sample_gig(uniforms, *parameters)
    scales = jnp.sqrt(jnp.where(active, squared_scales, 1))
    return factor * jnp.where(scale_columns, scales, scales[:, None])


class _SweepState(NamedTuple):
    """L, and the rows of H and of the shears that the sweep has updated. Each is (p, p)."""

    factor: Array
    matrix: Array
    shears: Array


def run_gibbs_sweep(uniforms: Array, factor: Array, target: GibbsTarget) -> Array:
    """Return the L of `resample_factor`, with all of its updates applied."""
    return resample_factor(uniforms, factor, target, should_scale_rows=True)[0]


def resample_factor(
    uniforms: Array, factor: Array, target: GibbsTarget, should_scale_rows: bool | Array
) -> tuple[Array, Array]:
    """Resample the column scales of L, its row scales, and then each row below the diagonal.

    The columns come first, because that step separates the large pivots from the small ones. For
    small y and a, the row scales of a well-conditioned H would spread over many decades.

    Args:
        uniforms: Shape (p, p + SWEEP_EXTRA_UNIFORMS).
        factor: The current L, shape (p, p).
        target: The stationary density.
        should_scale_rows: If False, the row scales are skipped, and the last GIG_UNIFORM_COUNT
            columns of `uniforms` are not read. Reverse mode requires a static value.

    Returns:
        The updated L, shape (p, p), and the sum of ½ log|P| over the calls of `sample_shear`.
    """
    p = len(factor)
    scale_uniforms = uniforms[:, p + 1 :].reshape(p, 2, GIG_UNIFORM_COUNT)

    def update_scales(axis: Array, factor: Array) -> Array:
        return _resample_scales(scale_uniforms[:, axis], factor, target, axis == 0)

    factor = lax.fori_loop(0, 1 + should_scale_rows, update_scales, factor)
    inverse_factor = invert_factor(factor)

    def update_row(
        state: _SweepState, inputs: tuple[Array, Array, Array]
    ) -> tuple[_SweepState, Array]:
        # L ← (I + eₖtᵀ) L, where t has a Gaussian conditional distribution.
        k, inverse_row, normals = inputs
        # The preceding shears change row k of H⁻¹ linearly.
        psi_term = target.psi @ (inverse_row - inverse_row @ state.shears)
        linear_term = psi_term - target.phi[k] * (state.factor @ state.factor[k])
        shear, half_log_det = sample_shear(
            k, state.matrix, inverse_row[k], target, linear_term, normals
        )
        new_row = state.factor[k] + shear @ state.factor
        new_factor = set_row(state.factor, k, new_row)
        new_matrix = set_row(state.matrix, k, new_factor @ new_row)
        return _SweepState(new_factor, new_matrix, set_row(state.shears, k, shear)), half_log_det

    inputs = (jnp.arange(p), inverse_factor.T @ inverse_factor, transform_to_normals(uniforms, p))
    zeros = jnp.zeros_like(factor)
    final_state, half_log_dets = lax.scan(update_row, _SweepState(factor, zeros, zeros), inputs)
    return final_state.factor, jnp.sum(half_log_dets)
