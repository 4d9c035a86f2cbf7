"""A smooth large-p approximation to log Z of the canonical form.

The moments are its derivatives: E[Kᵢᵢ] = −2 ∂ log Z / ∂yᵢ and E[log|H|] = ∂ log Z / ∂a.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gmgig_ppl.distributions._mgig.gig import compute_gig_log_normalizer
from gmgig_ppl.distributions._mgig.wishart import compute_wishart_log_normalizer

_NEWTON_TOLERANCE_EXPONENT = 0.75  # Newton's method stops at a relative step of ε^0.75.


class CanonicalMoments(NamedTuple):
    """log Z and the moments of H ~ MGIG(diag(y), I, a), which also give E[H] = 2aI + diag(y) E[K].

    Attributes:
        log_normalizer: log Z.
        reciprocal_mean: The diagonal of E[K], shape (p,). The other entries are 0 by symmetry.
        mean_log_det: E[log|H|].
    """

    log_normalizer: Array
    reciprocal_mean: Array
    mean_log_det: Array


def compute_closed_form_moments(eigenvalues: Array, concentration: Array) -> CanonicalMoments:
    """Approximate the moments for y = `eigenvalues`, shape (p,). Exact if y = 0 or p = 1."""
    p = len(eigenvalues)
    is_wishart = jnp.all(eigenvalues == 0)
    differentiate = jax.value_and_grad(_approximate_log_normalizer, argnums=(0, 1))
    log_normalizer, (gradient, mean_log_det) = differentiate(eigenvalues, concentration, is_wishart)
    # An inverse Wishart has the mean I / (2a − p − 1), if the denominator is positive.
    denominator = 2 * concentration - p - 1
    is_exact = is_wishart & (denominator > 0)
    reciprocal_mean = jnp.where(is_exact, 1 / jnp.where(is_exact, denominator, 1), -2 * gradient)
    return CanonicalMoments(log_normalizer, reciprocal_mean, mean_log_det)


def _approximate_log_normalizer(
    eigenvalues: Array, concentration: Array, is_wishart: Array
) -> Array:
    """Return the large-p expansion of log Z, minus its error on a reference Wishart.

    Let s be `solve_shift(y, a)`, zᵢ = √(yᵢ + s²), and z̄ the harmonic mean of z. The reference
    Wishart has the concentration z̄ + p/2, for which every zᵢ is z̄. With F = `_sum_leading_terms`,

        log Z ≈ log Z_ref + F − F_ref − ¼ Σᵢⱼ log((zᵢ + zⱼ) / 2z̄) − ¼ Σᵢ log(zᵢ / z̄).
    """
    p = len(eigenvalues)
    if p == 1:
        return compute_gig_log_normalizer(eigenvalues[0], 1, concentration)
    # The offset keeps z⁻³ finite. For a Wishart, the expansion is discarded but must not be NaN.
    limits = jnp.finfo(eigenvalues.dtype)
    null_offset = limits.tiny**0.25
    min_eigenvalue = jnp.where(eigenvalues > 0, min(null_offset, limits.eps**3), null_offset)
    y = eigenvalues + jnp.where(is_wishart & (concentration < p / 2 + 0.5), 1, min_eigenvalue)
    shift = solve_shift(y, concentration)
    z = jnp.sqrt(y + shift**2)
    harmonic_mean = p / jnp.sum(1 / z)
    reference_concentration = jnp.where(is_wishart, concentration, harmonic_mean + p / 2)

    pair_terms = -jnp.sum(jnp.log((z + z[:, None]) / (2 * harmonic_mean))) / 4
    diagonal_terms = -jnp.sum(jnp.log(z / harmonic_mean)) / 4
    h = p / (2 * harmonic_mean)
    log_ratio = pair_terms + diagonal_terms + _sum_leading_terms(z, shift, h, concentration)
    reference_z = jnp.full_like(z, harmonic_mean)
    log_ratio -= _sum_leading_terms(reference_z, harmonic_mean, h, harmonic_mean + p / 2)
    reference = compute_wishart_log_normalizer(reference_concentration, jnp.ones(p, bool))
    return reference + jnp.where(is_wishart, 0, log_ratio)


def _sum_leading_terms(z: Array, s: Array, h: Array, a: Array) -> Array:
    """Return F = Σᵢ (a log(zᵢ + s) − zᵢ) + a ((a − ½) log(1 + h) − d) + d (1 − d) / 2.

    Here h = ½ Σᵢ 1/zᵢ and d = a − s = a h / (1 + h). In terms of d, no terms of size a² cancel.
    """
    d = a * h / (1 + h)
    return jnp.sum(a * jnp.log(z + s) - z) + a * ((a - 0.5) * jnp.log1p(h) - d) + d * (1 - d) / 2


def solve_shift(eigenvalues: Array, concentration: Array) -> Array:
    """Return the root s of s (1 + ½ Σᵢ (yᵢ + s²)^(−1/2)) = a, differentiable three times.

    The left side is concave in s, so Newton's iterates increase monotonically to the root.
    """

    def apply_newton_step(s: Array, y: Array, a: Array) -> Array:
        inverse_z = lax.rsqrt(y + s**2)
        residual = s * (1 + jnp.sum(inverse_z) / 2) - a
        return s - residual / (1 + jnp.sum(y * inverse_z**3) / 2)

    constant_y, constant_a = lax.stop_gradient((eigenvalues, concentration))
    tolerance = jnp.finfo(eigenvalues.dtype).eps ** _NEWTON_TOLERANCE_EXPONENT

    def is_increasing(iterates: tuple[Array, Array]) -> Array:
        previous, current = iterates
        return current > previous * (1 + tolerance)

    def advance_iterates(iterates: tuple[Array, Array]) -> tuple[Array, Array]:
        _, current = iterates
        return current, apply_newton_step(current, constant_y, constant_a)

    initial = jnp.maximum(constant_a - len(eigenvalues) / 2, 0)
    _, shift = lax.while_loop(is_increasing, advance_iterates, (initial - 1, initial))
    # Two differentiable steps from the root give its first three derivatives exactly.
    shift = apply_newton_step(shift, eigenvalues, concentration)
    return apply_newton_step(shift, eigenvalues, concentration)
