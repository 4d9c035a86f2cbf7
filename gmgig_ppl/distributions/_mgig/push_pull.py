"""The paper's "pull" and "push" estimators: importance sampling from a Wishart or its inverse."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gmgig_ppl.distributions._mgig.arrays import compute_log_det
from gmgig_ppl.distributions._mgig.closed_form import CanonicalMoments
from gmgig_ppl.distributions._mgig.monte_carlo import (
    MIN_STANDARD_ERROR,
    WeightedMean,
    build_pooling_matrix,
    compute_trace_terms,
    get_batch_size,
)
from gmgig_ppl.distributions._mgig.random_variates import sample_uniforms
from gmgig_ppl.distributions._mgig.smc import Particles
from gmgig_ppl.distributions._mgig.wishart import (
    BARTLETT_EXTRA_UNIFORMS,
    compute_wishart_log_normalizer,
    sample_bartlett_factors,
)

_DEFAULT_SAMPLE_COUNT = 4096

# An estimate that exceeds any of these limits is rejected.
_MAX_LOG_NORMALIZER_ERROR = 0.05  # In nats. A larger standard error is itself unreliable.
_MAX_RELATIVE_MEAN_ERROR = 0.1
_MAX_STEIN_Z_SCORE = 4.5


def estimate_push_pull(
    eigenvalues: Array,
    concentration: Array,
    key: Array,
    sample_count: Array,
    proposes_inverse: Array,
    concentration_margin: Array,
) -> tuple[CanonicalMoments, Array]:
    """Estimate log Z and the moments of the canonical form by importance sampling.

    The proposal is W ~ Wishart(2b, I). Outside the gap, b = a and H = W. In the gap,
    b = (p − 1)/2 + `concentration_margin`, and H is W or diag(y)^½ W⁻¹ diag(y)^½. The log weight
    is (±a − b) log|W| − tr(diag(y) W⁻¹)/2, with the negative sign for the inverse.

    Args:
        eigenvalues: y, shape (p,).
        concentration: a, a scalar.
        key: A PRNG key.
        sample_count: The number of samples, rounded up to whole batches, or 0 for the default.
        proposes_inverse: Whether the proposal for H in the gap is the inverse Wishart.
        concentration_margin: The positive distance of b from the boundary of the gap.

    Returns:
        The moments, and the standard error of log Z. All are NaN if the estimate is rejected.
    """
    p = len(eigenvalues)
    dtype = eigenvalues.dtype
    batch_size = get_batch_size(p)
    is_in_gap = concentration <= (p - 1) / 2
    is_inverse = proposes_inverse & is_in_gap
    proposal_concentration = jnp.where(is_in_gap, (p - 1) / 2 + concentration_margin, concentration)
    # log|H| = log_det_offset + sign · log|W|.
    log_det_offset = jnp.where(is_inverse, jnp.sum(jnp.log(eigenvalues)), 0)
    sign = jnp.where(is_inverse, -1, 1)
    pooling_matrix = build_pooling_matrix(eigenvalues)

    def run_batch(
        batch_index: Array, state: tuple[WeightedMean, WeightedMean]
    ) -> tuple[WeightedMean, WeightedMean]:
        log_det_mean, statistic_means = state
        uniforms_shape = (batch_size, p, p + BARTLETT_EXTRA_UNIFORMS)
        uniforms = sample_uniforms(jax.random.fold_in(key, batch_index), uniforms_shape, dtype)
        factors = sample_bartlett_factors(uniforms, proposal_concentration)
        log_det = compute_log_det(factors)
        phi_terms, psi_terms = compute_trace_terms(factors, eigenvalues)
        exponent = sign * concentration - proposal_concentration
        log_weights = exponent * log_det - jnp.sum(psi_terms, axis=1) / 2
        particles = Particles.from_log_weights(factors, log_weights)

        divisor = jnp.where(eigenvalues > 0, eigenvalues, 1)
        inverse_diagonals = jnp.where(is_inverse, phi_terms, psi_terms) / divisor
        # By Stein's identity the mean is 0, unless the proposal misses part of the target's mass.
        stein_residuals = jnp.mean(phi_terms - psi_terms, axis=1) - 2 * sign * concentration
        statistics = jnp.column_stack([stein_residuals, inverse_diagonals @ pooling_matrix])
        return (
            log_det_mean.add_batch(particles, log_det, particles.variance),
            statistic_means.add_batch(particles, statistics),
        )

    requested_count = jnp.where(sample_count > 0, sample_count, _DEFAULT_SAMPLE_COUNT)
    batch_count = -(-requested_count // batch_size)  # Rounds up.
    initial = (WeightedMean.create_empty((), dtype), WeightedMean.create_empty((p + 1,), dtype))
    log_det_mean, statistic_means = lax.fori_loop(0, batch_count, run_batch, initial)

    log_normalizer = (
        compute_wishart_log_normalizer(proposal_concentration, eigenvalues >= 0)
        + concentration * log_det_offset
        + log_det_mean.log_weight
        - jnp.log(batch_count.astype(dtype))
    )
    reciprocal_mean = statistic_means.mean[1:]
    mean_log_det = log_det_offset + sign * log_det_mean.mean
    moments = CanonicalMoments(log_normalizer, reciprocal_mean, mean_log_det)

    error = log_det_mean.compute_log_normalizer_error(batch_count)
    statistic_errors = jnp.sqrt(statistic_means.variance)
    is_accepted = (
        (jnp.abs(statistic_means.mean[0]) <= _MAX_STEIN_Z_SCORE * statistic_errors[0])
        & jnp.all(statistic_errors[1:] <= _MAX_RELATIVE_MEAN_ERROR * reciprocal_mean)
        & (error <= _MAX_LOG_NORMALIZER_ERROR)
    )
    nan_mask = jnp.where(is_accepted, 1, jnp.nan)
    result = (moments, jnp.hypot(error, MIN_STANDARD_ERROR))
    return jax.tree.map(lambda value: nan_mask * value, result)
