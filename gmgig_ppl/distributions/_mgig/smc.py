"""Sequential Monte Carlo over the rows of H. The mean weight is an unbiased estimate of Z."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gmgig_ppl.distributions._mgig.arrays import invert_factor, set_row
from gmgig_ppl.distributions._mgig.canonical import compute_nullity
from gmgig_ppl.distributions._mgig.gibbs import (
    SWEEP_EXTRA_UNIFORMS,
    GibbsTarget,
    run_gibbs_sweep,
    sample_shear,
)
from gmgig_ppl.distributions._mgig.proposal import BlockParameters, RowProposal, build_row_proposals
from gmgig_ppl.distributions._mgig.random_variates import sample_uniforms, transform_to_normals

_RESAMPLING_THRESHOLD = 0.5  # On the squared coefficient of variation of the weights.
# Duplicated particles remain correlated after one Gibbs sweep. This factor is measured.
_RESAMPLING_VARIANCE_INFLATION = 2

# A row consumes p + 1 uniforms for its normals, followed by these two.
_RESAMPLING_UNIFORM_INDEX = -2
_PIVOT_UNIFORM_INDEX = -1
_ROW_EXTRA_UNIFORMS = 3


class Particles(NamedTuple):
    """A batch of n weighted samples of H.

    Attributes:
        factors: The Cholesky factors, shape (n, p, p).
        weights: The normalized weights, shape (n,).
        log_normalizer: The logarithm of the batch's estimate of Z.
        variance: The variance of `log_normalizer`. It is approximate if `was_resampled`.
        was_resampled: Whether the batch was resampled at any row.
    """

    factors: Array
    weights: Array
    log_normalizer: Array
    variance: Array
    was_resampled: Array

    @classmethod
    def from_log_weights(cls, factors: Array, log_weights: Array) -> "Particles":
        """Build an importance sample from unnormalized `log_weights`, shape (n,)."""
        count = len(log_weights)
        max_log_weight = jnp.max(log_weights)
        weights = jnp.exp(log_weights - max_log_weight)
        total = jnp.sum(weights)
        return cls(
            factors=factors,
            weights=weights / total,
            log_normalizer=max_log_weight + jnp.log(total / count),
            variance=jnp.sum((weights / total - 1 / count) ** 2),
            was_resampled=jnp.array(False),
        )


class _LeadingBlock(NamedTuple):
    """The rows of H sampled so far, padded with the identity.

    Attributes:
        factor: L, shape (..., p, p).
        matrix: H, shape (..., p, p). Only its lower triangle is maintained.
        inverse_diagonal: The diagonal of H⁻¹, shape (..., p).
    """

    factor: Array
    matrix: Array
    inverse_diagonal: Array


def prepare_smc(eigenvalues: Array, concentration: Array) -> tuple[Array, RowProposal]:
    """Choose the order of the rows, and build their proposals.

    With n zero eigenvalues, the leading n × n block of H is a Wishart. The proposals are for its
    Schur complement, which is an MGIG with concentration a − n/2.

    Args:
        eigenvalues: y, ascending, shape (p,).
        concentration: a, a scalar.

    Returns:
        A permutation of the rows, of shape (p,), which is its own inverse, and the stacked
        proposals for the permuted rows.
    """
    p = len(eigenvalues)
    nullity = compute_nullity(eigenvalues)
    index = jnp.arange(p)
    # For a < p/4 the last pivots are very small, which matches the rows with the smallest y.
    is_reversed = (concentration < p / 4) & (eigenvalues > 0)
    order = jnp.where(is_reversed, p - 1 + nullity.astype(int) - index, index)
    return order, build_row_proposals(eigenvalues[order], concentration - nullity / 2)


def run_smc(key: Array, proposals: RowProposal, active: Array, particle_count: int) -> Particles:
    """Sample H row by row. If the weights degenerate, resample and apply one Gibbs sweep.

    Args:
        key: A PRNG key.
        proposals: The stacked proposals from `prepare_smc`.
        active: The mask y > 0, shape (p,). On the other coordinates, H is the identity.
        particle_count: The number of particles.

    Returns:
        The weighted particles.
    """
    p = len(active)
    dtype = proposals.log_kernel_maximum.dtype
    uniforms_shape = (p, particle_count, p + _ROW_EXTRA_UNIFORMS)
    all_uniforms = sample_uniforms(jax.random.fold_in(key, p), uniforms_shape, dtype)

    def extend_particles(
        state: tuple[_LeadingBlock, Array], inputs: tuple[Array, RowProposal, Array]
    ) -> tuple[tuple[_LeadingBlock, Array], Array]:
        blocks, log_weights = state
        row_index, proposal, uniforms = inputs
        target = GibbsTarget(
            psi=jnp.diag(proposal.parameters.psi),
            phi=proposal.parameters.phi,
            concentrations=proposal.parameters.concentrations,
            active=active & (jnp.arange(p) <= row_index),
        )
        append_rows = jax.vmap(partial(_append_row, row_index, proposal, target))
        blocks, log_increments = append_rows(uniforms, blocks)
        log_weights = log_weights + log_increments
        current = Particles.from_log_weights(blocks.factor, log_weights)
        should_resample = particle_count * current.variance > _RESAMPLING_THRESHOLD

        def resample_and_move(_: int, blocks: _LeadingBlock) -> _LeadingBlock:
            # Systematic resampling.
            offset = uniforms[0, _RESAMPLING_UNIFORM_INDEX]
            quantiles = (offset + jnp.arange(particle_count, dtype=dtype)) / particle_count
            ancestors = jnp.sum(jnp.cumsum(current.weights)[:-1] < quantiles[:, None], axis=1)
            sweep_shape = (particle_count, p, p + SWEEP_EXTRA_UNIFORMS)
            sweep_uniforms = sample_uniforms(jax.random.fold_in(key, row_index), sweep_shape, dtype)
            run_sweeps = jax.vmap(run_gibbs_sweep, in_axes=(0, 0, None))
            factors = run_sweeps(sweep_uniforms, blocks.factor[ancestors], target)
            inverse_diagonals = jnp.sum(jax.vmap(invert_factor)(factors) ** 2, axis=1)
            return _LeadingBlock(factors, factors @ factors.mT, inverse_diagonals)

        # A loop of 0 or 1 iterations, because under `vmap` a `cond` would always run the sweep.
        blocks = lax.fori_loop(0, should_resample.astype(int), resample_and_move, blocks)
        log_weights = jnp.where(should_resample, 0, log_weights - current.log_normalizer)
        row_statistics = jnp.stack([current.log_normalizer, should_resample * current.variance])
        return (blocks, log_weights), row_statistics

    identity = jnp.broadcast_to(jnp.eye(p, dtype=dtype), (particle_count, p, p))
    initial_blocks = _LeadingBlock(identity, identity, jnp.ones((particle_count, p), dtype))
    (blocks, log_weights), row_statistics = lax.scan(
        extend_particles,
        (initial_blocks, jnp.zeros(particle_count, dtype)),
        (jnp.arange(p), proposals, all_uniforms),
    )
    row_log_normalizers = row_statistics[:, 0] + proposals.log_kernel_maximum
    resampled_variance = jnp.sum(row_statistics[:, 1])
    was_resampled = resampled_variance > 0
    inflation = jnp.where(was_resampled, _RESAMPLING_VARIANCE_INFLATION, 1)
    final = Particles.from_log_weights(blocks.factor, log_weights)
    return Particles(
        factors=final.factors,
        weights=final.weights,
        log_normalizer=jnp.sum(row_log_normalizers, where=active),
        variance=(resampled_variance + final.variance) * inflation,
        was_resampled=was_resampled,
    )


def _append_row(
    row_index: Array,
    proposal: RowProposal,
    target: GibbsTarget,
    uniforms: Array,
    block: _LeadingBlock,
) -> tuple[_LeadingBlock, Array]:
    """Sample one row of one particle.

    Args:
        row_index: The index k of the new row.
        proposal: The proposal for row k.
        target: The density of rows 0 to k.
        uniforms: Shape (p + _ROW_EXTRA_UNIFORMS,).
        block: Rows 0 to k − 1.

    Returns:
        The extended block, and the log weight increment without `proposal.log_kernel_maximum`.
    """
    factor, matrix, inverse_diagonal = block
    p = len(matrix)
    is_new_row = jnp.arange(p) == row_index
    preceding = target.active & ~is_new_row

    x, log_proposal = proposal.pivot_density.invert_cdf(uniforms[_PIVOT_UNIFORM_INDEX])
    pivot = jnp.where(target.active[row_index], proposal.kernel.mode * jnp.exp(x), 1)
    normals = transform_to_normals(uniforms, p)
    coefficients, half_log_det = sample_shear(
        row_index, matrix, 1 / pivot, target, jnp.zeros_like(inverse_diagonal), normals
    )

    # The weight replaces the approximate coupling factor of this row by the exact one.
    log_pivots = 2 * jnp.log(jnp.diagonal(factor))
    log_approximation = _compute_log_kernel(
        proposal.correction, log_pivots, jnp.diagonal(matrix), inverse_diagonal
    )
    coordinate_terms = (log_pivots + math.log(2 * math.pi)) / 2 - log_approximation
    log_increment = jnp.sum(coordinate_terms, where=preceding)
    log_increment -= half_log_det + proposal.kernel.compute_log_drop(x) + log_proposal

    row = jnp.where(is_new_row, jnp.sqrt(pivot), coefficients @ factor)
    factor = set_row(factor, row_index, row)
    matrix = set_row(matrix, row_index, factor @ row)
    inverse_diagonal = jnp.where(is_new_row, 1 / pivot, inverse_diagonal + coefficients**2 / pivot)
    extended = _LeadingBlock(factor, matrix, inverse_diagonal)
    return extended, jnp.where(target.active[row_index], log_increment, 0)


def _compute_log_kernel(
    parameters: BlockParameters, log_pivots: Array, diagonal: Array, inverse_diagonal: Array
) -> Array:
    """Return aⱼ log pivotⱼ − (φⱼHⱼⱼ + ψⱼKⱼⱼ)/2 for each coordinate j. All arrays are (p,)."""
    trace_terms = parameters.phi * diagonal + parameters.psi * inverse_diagonal
    return parameters.concentrations * log_pivots - trace_terms / 2
