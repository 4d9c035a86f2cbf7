"""The "sequential" estimator: SMC batches are added until the standard errors meet a tolerance."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gmgig_ppl.distributions._mgig.canonical import compute_nullity
from gmgig_ppl.distributions._mgig.closed_form import CanonicalMoments, compute_closed_form_moments
from gmgig_ppl.distributions._mgig.monte_carlo import (
    MIN_STANDARD_ERROR,
    WeightedMean,
    apply_stein_control_variate,
    build_pooling_matrix,
    get_batch_size,
)
from gmgig_ppl.distributions._mgig.piecewise_density import PiecewiseLogLinearDensity
from gmgig_ppl.distributions._mgig.proposal import has_heavy_tails
from gmgig_ppl.distributions._mgig.rao_blackwell import PivotQuadrature, map_pivot_quadratures
from gmgig_ppl.distributions._mgig.smc import Particles, prepare_smc, run_smc
from gmgig_ppl.distributions._mgig.wishart import (
    compute_wishart_log_normalizer,
    compute_wishart_mean_log_det,
)

# Target standard errors: in nats for log Z, and relative for the moments.
_ORDINARY_TOLERANCES = (0.005, 0.002)
_HARD_SMALL_TOLERANCES = (0.02, 0.005)
_HARD_LARGE_TOLERANCES = (0.2, 0.008)
# The hard region has p ≥ 10 and a ≤ p/2, and either min(y) < p²/4 or p > 64.
_HARD_MIN_DIMENSION = 10
_HARD_SMALL_MAX_DIMENSION = 20
_WIDE_HARD_REGION_DIMENSION = 64

_MAX_ROW_COUNT = 2**20  # The limit on the number of samples times p.
# After resampling, only the between-batch standard error is reliable.
_MIN_BATCHES_AFTER_RESAMPLING = 8
# A relative tolerance is unattainable where E[log|H|] is near ½ Σ log y. After this many samples,
# the tolerance is relative to at least p/4.
_LOG_DET_FLOOR_SAMPLE_COUNT = 512
# For a ≥ 8p, the closed form of E[log|H|] is more accurate than any run. Entropies multiply its
# error by a.
_CLOSED_FORM_CONCENTRATION_RATIO = 8
# With heavy-tailed pivots, runs that resample underestimate log Z by an amount that the variance
# between batches does not show. These constants fit that error against exact values, in nats.
_SYSTEMATIC_ERROR_PER_DIMENSION = 0.003
_SYSTEMATIC_ERROR_MIN_DIMENSION = 4


class _EstimatorState(NamedTuple):
    """The loop state. The means are relative to the closed form where stated.

    Attributes:
        batch_count: The number of completed batches.
        normalizer: Accumulates Z divided by its closed form, in `log_weight`.
        log_det: Two estimates of E[log|H|], shape (2,).
        reciprocal: E[Kᵢᵢ] divided by its closed form, shape (p,).
        min_batch_count: The number of batches before which the loop must not stop.
        should_continue: Whether another batch is needed.
    """

    batch_count: Array
    normalizer: WeightedMean
    log_det: WeightedMean
    reciprocal: WeightedMean
    min_batch_count: int | Array
    should_continue: Array


def estimate_sequential(
    eigenvalues: Array, concentration: Array, key: Array, sample_count: Array
) -> tuple[CanonicalMoments, Array]:
    """Estimate log Z and the moments of the canonical form, for p ≥ 2.

    Args:
        eigenvalues: y, ascending, shape (p,).
        concentration: a, a scalar.
        key: A PRNG key.
        sample_count: The number of samples, rounded up to whole batches. If it is 0, batches are
            added until the tolerances are met.

    Returns:
        The moments, and the standard error of log Z. The caller must fill in `reciprocal_mean`
        where y = 0, and every result if all y are 0.
    """
    p = len(eigenvalues)
    dtype = eigenvalues.dtype
    batch_size = get_batch_size(p)
    has_fixed_count = sample_count > 0

    # SMC samples the Schur complement of the Wishart block where y = 0.
    active = eigenvalues > 0
    nullity = compute_nullity(eigenvalues)
    schur_concentration = concentration - nullity / 2
    order, proposals = prepare_smc(eigenvalues, concentration)
    y = eigenvalues[order]
    closed_form = compute_closed_form_moments(y, concentration)
    null_log_normalizer = compute_wishart_log_normalizer(concentration, ~active)
    null_log_normalizer += nullity * (p - nullity) * math.log(2 * math.pi) / 2
    schur_log_normalizer = closed_form.log_normalizer - null_log_normalizer

    stein_coefficients = jnp.where(
        active, 0.5 / (schur_concentration + y * closed_form.reciprocal_mean), 0
    )
    pivot_means = jax.vmap(PiecewiseLogLinearDensity.compute_mean)(proposals.pivot_density)
    proposal_mean_log_det = jnp.sum(jnp.log(proposals.kernel.mode) + pivot_means, where=active)
    pooling_matrix = build_pooling_matrix(y)

    log_normalizer_tolerance, relative_tolerance = _get_tolerances(y, concentration)
    rounding_error = jnp.finfo(dtype).eps * jnp.abs(closed_form.log_normalizer)
    log_det_origin = jnp.sum(jnp.log(y), where=active) / 2  # E[log|H|] at a = 0.

    def needs_reciprocal_batch(reciprocal: WeightedMean) -> Array:
        is_imprecise = jnp.any(reciprocal.variance > (relative_tolerance * reciprocal.mean) ** 2)
        return has_fixed_count | is_imprecise | (reciprocal.log_weight == -jnp.inf)

    def needs_log_det_batch(log_det: WeightedMean, batch_count: Array) -> Array:
        min_scale = jnp.where(batch_count * batch_size < _LOG_DET_FLOOR_SAMPLE_COUNT, 0, p / 4)
        scale = jnp.maximum(jnp.abs(log_det.mean - log_det_origin), min_scale)
        return jnp.all(log_det.variance > (2 * relative_tolerance * scale) ** 2)

    def run_batch(state: _EstimatorState) -> _EstimatorState:
        batch_key = jax.random.fold_in(key, state.batch_count)
        particles = run_smc(batch_key, proposals, active, batch_size)
        # Subtracting the closed form lets float32 resolve the differences between batches.
        log_ratio = particles.log_normalizer - schur_log_normalizer
        particles = particles._replace(log_normalizer=log_ratio)
        normalizer = state.normalizer.add_batch(particles, particles.weights, particles.variance)

        log_det_values = _compute_log_det_estimates(
            particles, y, schur_concentration, stein_coefficients, proposal_mean_log_det
        )
        log_det = state.log_det.add_batch(particles, log_det_values)

        def update_reciprocal(reciprocal: WeightedMean) -> WeightedMean:
            means = map_pivot_quadratures(
                PivotQuadrature.compute_mean, particles.factors, y, concentration
            )
            ratios = jnp.where(active, means / closed_form.reciprocal_mean, 0)
            return reciprocal.add_batch(particles, ratios @ pooling_matrix)

        # The quadrature costs one SVD per particle, so it is skipped once E[K] is precise.
        reciprocal = lax.cond(
            needs_reciprocal_batch(state.reciprocal),
            update_reciprocal,
            lambda unchanged: unchanged,
            state.reciprocal,
        )

        batch_count = state.batch_count + 1
        min_batch_count = jnp.where(
            particles.was_resampled, _MIN_BATCHES_AFTER_RESAMPLING, state.min_batch_count
        )
        error = normalizer.compute_log_normalizer_error(batch_count)
        needs_batch = (
            (batch_count < min_batch_count)
            | (error > jnp.maximum(log_normalizer_tolerance, rounding_error))
            | needs_reciprocal_batch(reciprocal)
            | needs_log_det_batch(log_det, batch_count)
        )
        max_sample_count = jnp.where(has_fixed_count, sample_count, _MAX_ROW_COUNT // p)
        should_continue = needs_batch & (batch_count * batch_size < max_sample_count)
        return _EstimatorState(
            batch_count, normalizer, log_det, reciprocal, min_batch_count, should_continue
        )

    initial = _EstimatorState(
        batch_count=jnp.array(0),
        normalizer=WeightedMean.create_empty((), dtype),
        log_det=WeightedMean.create_empty((2,), dtype),
        reciprocal=WeightedMean.create_empty((p,), dtype),
        min_batch_count=1,
        should_continue=jnp.any(active),
    )
    final = lax.while_loop(lambda state: state.should_continue, run_batch, initial)

    schur_mean_log_det = final.log_det.mean[jnp.argmin(final.log_det.variance)]
    mean_log_det = schur_mean_log_det + compute_wishart_mean_log_det(concentration, ~active)
    prefers_closed_form = concentration >= _CLOSED_FORM_CONCENTRATION_RATIO * p
    log_batch_count = jnp.log(final.batch_count.astype(dtype))
    moments = CanonicalMoments(
        log_normalizer=closed_form.log_normalizer + final.normalizer.log_weight - log_batch_count,
        reciprocal_mean=(final.reciprocal.mean * closed_form.reciprocal_mean)[order],
        mean_log_det=jnp.where(prefers_closed_form, closed_form.mean_log_det, mean_log_det),
    )
    error = final.normalizer.compute_log_normalizer_error(final.batch_count)
    was_resampled = final.min_batch_count == _MIN_BATCHES_AFTER_RESAMPLING
    systematic_error = was_resampled * _estimate_systematic_error(y, schur_concentration)
    return moments, jnp.hypot(error, MIN_STANDARD_ERROR + rounding_error + systematic_error)


def _estimate_systematic_error(eigenvalues: Array, concentration: Array) -> Array:
    """Return the expected shortfall of log Z in a run that resamples, on the y > 0 block."""
    active_count = jnp.sum(eigenvalues > 0, dtype=eigenvalues.dtype)
    excess_dimension = jnp.maximum(active_count - _SYSTEMATIC_ERROR_MIN_DIMENSION, 0)
    error = _SYSTEMATIC_ERROR_PER_DIMENSION * excess_dimension
    return jnp.where(has_heavy_tails(eigenvalues, concentration), error, 0)


def _get_tolerances(eigenvalues: Array, concentration: Array) -> tuple[Array, Array]:
    """Return the target standard errors: in nats for log Z, and relative for the moments."""
    p = len(eigenvalues)
    min_eigenvalue = jnp.min(jnp.where(eigenvalues > 0, eigenvalues, jnp.inf))
    is_hard = (
        (p >= _HARD_MIN_DIMENSION)
        & (concentration <= p / 2)
        & ((min_eigenvalue < p**2 / 4) | (p > _WIDE_HARD_REGION_DIMENSION))
    )
    hard = _HARD_SMALL_TOLERANCES if p <= _HARD_SMALL_MAX_DIMENSION else _HARD_LARGE_TOLERANCES
    absolute = jnp.where(is_hard, hard[0], _ORDINARY_TOLERANCES[0])
    relative = jnp.where(is_hard, hard[1], _ORDINARY_TOLERANCES[1])
    return absolute, relative


def _compute_log_det_estimates(
    particles: Particles,
    eigenvalues: Array,
    concentration: Array,
    stein_coefficients: Array,
    proposal_mean_log_det: Array,
) -> Array:
    """Return two sets of values whose weighted means estimate E[log|H|].

    The first uses Stein's control variate. The second uses the exact mean of log|H| under the
    proposal, and is more precise if the weights are nearly equal. It is invalid after resampling,
    and is then replaced by the first.

    Args:
        particles: A batch of n particles.
        eigenvalues: y, shape (p,).
        concentration: The concentration of the sampled block.
        stein_coefficients: The coefficients of Stein's control variate, shape (p,).
        proposal_mean_log_det: The mean of log|H| under the proposal.

    Returns:
        The values, shape (n, 2).
    """
    log_det, stein_values, _ = apply_stein_control_variate(
        particles.factors, eigenvalues, concentration, stein_coefficients
    )
    # The weighted mean of `corrections` is the weighted minus the unweighted mean of log|H|.
    corrections = (1 - 1 / (len(log_det) * particles.weights)) * (log_det - jnp.mean(log_det))
    is_valid = ~particles.was_resampled & jnp.all(particles.weights > 0)
    proposal_values = jnp.where(is_valid, proposal_mean_log_det + corrections, stein_values)
    return jnp.stack([stein_values, proposal_values], axis=1)
