"""The covariances of K = H⁻¹ and log|H|, which are the second derivatives of log Z."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from gmgig_ppl.distributions._mgig.closed_form import CanonicalMoments, compute_closed_form_moments
from gmgig_ppl.distributions._mgig.monte_carlo import apply_stein_control_variate, get_batch_size
from gmgig_ppl.distributions._mgig.random_variates import sample_uniforms, transform_to_normals
from gmgig_ppl.distributions._mgig.rao_blackwell import PivotQuadrature, map_pivot_quadratures
from gmgig_ppl.distributions._mgig.smc import prepare_smc, run_smc
from gmgig_ppl.distributions._mgig.wishart import (
    BARTLETT_EXTRA_UNIFORMS,
    compute_wishart_mean_log_det,
    sample_bartlett_factors,
)

_ROW_COUNT = 2**15  # The number of samples times p.
_MIN_BATCH_COUNT = 4
_TIE_TOLERANCE_EXPONENT = 0.4  # Means within a relative difference of ε^0.4 count as equal.


class CanonicalCovariances(NamedTuple):
    """The covariances of K and log|H| that are not 0 by symmetry.

    Attributes:
        diagonal: Cov(Kᵢᵢ, Kⱼⱼ), shape (p, p).
        off_diagonal: Var(Kᵢⱼ) for i ≠ j and 0 for i = j, shape (p, p).
        diagonal_with_log_det: Cov(Kᵢᵢ, log|H|), shape (p,).
        log_det: Var(log|H|).
    """

    diagonal: Array
    off_diagonal: Array
    diagonal_with_log_det: Array
    log_det: Array


def compute_covariances(
    eigenvalues: Array, concentration: Array, seed: ArrayLike | None
) -> CanonicalCovariances:
    """Compute the covariances of the canonical form.

    Args:
        eigenvalues: y, ascending, shape (p,).
        concentration: a, a scalar.
        seed: The seed of the Monte Carlo estimate, or None to differentiate the closed form.

    Returns:
        The covariances. They are exact if y = 0.
    """
    if seed is None:
        return _differentiate_closed_form(eigenvalues, concentration)
    eigenvalues, concentration = lax.stop_gradient((eigenvalues, concentration))
    return _estimate_covariances(eigenvalues, concentration, jax.random.key(seed))


def _differentiate_closed_form(y: Array, concentration: Array) -> CanonicalCovariances:
    """With m = diag E[K], use Cov(Kᵢᵢ, Kⱼⱼ) = −2 ∂mᵢ/∂yⱼ and Var(Kᵢⱼ) = −(mᵢ − mⱼ)/(yᵢ − yⱼ)."""

    def compute_moments(parameters: Array) -> CanonicalMoments:
        return compute_closed_form_moments(parameters[:-1], parameters[-1])

    mean = compute_closed_form_moments(y, concentration).reciprocal_mean
    jacobian = jax.jacfwd(compute_moments)(jnp.append(y, concentration))
    mean_jacobian = jacobian.reciprocal_mean[:, :-1]
    # At a repeated eigenvalue, the divided difference is replaced by its limit.
    tolerance = jnp.finfo(y.dtype).eps ** _TIE_TOLERANCE_EXPONENT
    is_tied = jnp.abs(mean[:, None] - mean) <= tolerance * mean
    limit = jnp.diagonal(mean_jacobian) - mean_jacobian
    divided_difference = (mean[:, None] - mean) / jnp.where(is_tied, 1, y[:, None] - y)
    covariances = CanonicalCovariances(
        diagonal=-2 * mean_jacobian,
        off_diagonal=-jnp.where(is_tied, (limit + limit.T) / 2, divided_difference),
        diagonal_with_log_det=jacobian.reciprocal_mean[:, -1],
        log_det=jacobian.mean_log_det[-1],
    )
    return _substitute_if_wishart(y, concentration, covariances)


class _CenteredMoments(NamedTuple):
    """Moments of Kᵢᵢ and T = (K₁₁, …, Kₚₚ, log|H|), after subtracting their closed-form means.

    Attributes:
        diagonal: E[Kᵢᵢ], shape (p, 1).
        statistics: E[T], conditioned on minor i in row i, shape (p, p + 1).
        products: E[Kᵢᵢ T], shape (p, p + 1).
        off_diagonal_squares: E[Kᵢⱼ²], shape (p, p).
        log_det: E[log|H|].
        log_det_square: E[(log|H|)²].
    """

    diagonal: Array
    statistics: Array
    products: Array
    off_diagonal_squares: Array
    log_det: Array
    log_det_square: Array


def _estimate_covariances(
    eigenvalues: Array, concentration: Array, key: Array
) -> CanonicalCovariances:
    """Estimate the covariances from a fixed number of samples, by the law of total covariance."""
    p = len(eigenvalues)
    batch_size = get_batch_size(p)
    is_null = eigenvalues == 0
    order, proposals = prepare_smc(eigenvalues, concentration)
    y = eigenvalues[order]
    closed_form = compute_closed_form_moments(y, concentration)
    stein_coefficients = 0.5 / (concentration + y * closed_form.reciprocal_mean)
    center = jnp.append(closed_form.reciprocal_mean, closed_form.mean_log_det)

    def run_batch(batch_key: Array) -> tuple[Array, _CenteredMoments]:
        particles = run_smc(batch_key, proposals, ~is_null, batch_size)
        # The columns of L where y = 0 are distributed as those of a Bartlett factor.
        uniforms = sample_uniforms(batch_key, (batch_size, p, p + BARTLETT_EXTRA_UNIFORMS), y.dtype)
        null_columns = jnp.where(
            is_null[:, None],
            sample_bartlett_factors(uniforms, concentration),
            transform_to_normals(uniforms, p),
        )
        factors = jnp.where(is_null, null_columns, particles.factors)

        conditional = map_pivot_quadratures(
            PivotQuadrature.compute_second_moments, factors, y, concentration
        )
        log_det, controlled_log_det, removed_variance = apply_stein_control_variate(
            factors, y, concentration, stein_coefficients
        )
        statistics = conditional.statistic_means.at[..., -1].add(log_det[:, None]) - center
        diagonal = (conditional.diagonal_mean - center[:-1])[..., None]
        centered_log_det = controlled_log_det - center[-1]
        values = _CenteredMoments(
            diagonal=diagonal,
            statistics=statistics,
            products=conditional.covariances + diagonal * statistics,
            off_diagonal_squares=conditional.off_diagonal_squares,
            log_det=centered_log_det,
            log_det_square=centered_log_det**2 + removed_variance,
        )
        return particles.log_normalizer, _average_moments(particles.weights, values)

    batch_count = max(_ROW_COUNT // p // batch_size, _MIN_BATCH_COUNT)
    log_weights, batch_moments = lax.map(run_batch, jax.random.split(key, batch_count))
    moments = _average_moments(jax.nn.softmax(log_weights), batch_moments)

    cross_covariance = (moments.products - moments.diagonal * moments.statistics)[order]
    diagonal = cross_covariance[:, order]
    off_diagonal = moments.off_diagonal_squares[order][:, order]
    covariances = CanonicalCovariances(
        diagonal=(diagonal + diagonal.T) / 2,
        off_diagonal=(off_diagonal + off_diagonal.T) / 2,
        diagonal_with_log_det=cross_covariance[:, -1],
        log_det=moments.log_det_square - moments.log_det**2,
    )
    return _substitute_if_wishart(y[order], concentration, covariances)


def _average_moments(weights: Array, moments: _CenteredMoments) -> _CenteredMoments:
    """Return the weighted sum of `moments` over their leading axis."""
    return _CenteredMoments(*(jnp.tensordot(weights, values, 1) for values in moments))


def _substitute_if_wishart(
    y: Array, concentration: Array, covariances: CanonicalCovariances
) -> CanonicalCovariances:
    """Return `covariances`, or the inverse Wishart's if y = 0, with 0 for those that are infinite.

    With c = 2a − p, the inverse Wishart has Var(Kᵢⱼ) = 1 / (c (c − 1) (c − 3)) for i ≠ j.
    """
    identity = jnp.eye(len(y), dtype=y.dtype)
    c = 2 * concentration - len(y)

    def invert_difference(offset: int) -> Array:
        """Return 1 / (c − offset) if it is positive, and otherwise 0."""
        return jnp.where(c > offset, 1 / jnp.where(c > offset, c - offset, 1), 0)

    mean = invert_difference(1)
    off_diagonal_variance = mean * invert_difference(3) / jnp.maximum(c, 1)
    _, log_det_variance = jax.jvp(
        lambda a: compute_wishart_mean_log_det(a, y == 0),
        (concentration,),
        (1 + 0 * concentration,),
    )
    exact = CanonicalCovariances(
        diagonal=2 * mean * off_diagonal_variance * (1 + (c - 1) * identity),
        off_diagonal=off_diagonal_variance * (1 - identity),
        diagonal_with_log_det=jnp.full_like(y, -2 * mean**2),
        log_det=log_det_variance,
    )
    return jax.tree.map(partial(jnp.where, jnp.all(y == 0)), exact, covariances)
