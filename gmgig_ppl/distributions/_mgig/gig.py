"""Quadrature for the scalar GIG, whose density is g^(ν−1) exp(−ψ/2g − φg/2) / Z."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, logsumexp
from jax.typing import ArrayLike

from gmgig_ppl.distributions._mgig.arrays import promote_to_float

_NORMALIZER_NODE_COUNT = 384
_NORMALIZER_LOG_DROP = 45  # The integrand is truncated at exp(−45) times its maximum.
_GRID_REFINEMENT_COUNT = 2


class LogGIGKernel(NamedTuple):
    """The unnormalized density of x = log(g / mode), which is log-concave with its maximum at 0.

    Its logarithm is −D(x), where the log drop is D(x) = r (eˣ − 1 − x) + l (e⁻ˣ − 1 + x).
    All attributes and methods are elementwise.

    Attributes:
        mode: The g that maximizes the density of log g.
        right_coefficient: r = φ · mode / 2.
        left_coefficient: l = ψ / (2 · mode).
    """

    mode: Array
    right_coefficient: Array
    left_coefficient: Array

    @classmethod
    def from_parameters(cls, psi: Array, phi: Array, nu: Array) -> "LogGIGKernel":
        """Build the kernel of GIG(ψ, φ, ν), whose mode is the positive root of φg² − 2νg − ψ."""
        scale = jnp.sqrt(psi) * jnp.sqrt(phi)
        # Each sign of ν uses the form of the quadratic formula that has no cancellation.
        root_term = jnp.abs(nu) + jnp.hypot(nu, scale)
        mode = jnp.where(nu < 0, psi / root_term, root_term / phi)
        return cls(mode, phi * mode / 2, psi / mode / 2)

    def compute_log_drop(self, x: Array) -> Array:
        """Return D(x), the maximum of the log density minus the log density at `x`."""
        right_term = self.right_coefficient * (clipped_expm1(x) - x)
        left_term = self.left_coefficient * (clipped_expm1(-x) + x)
        return right_term + left_term

    def compute_log_drop_derivative(self, x: Array) -> Array:
        """Return D′(x)."""
        return self.right_coefficient * clipped_expm1(x) - self.left_coefficient * clipped_expm1(-x)

    def compute_bounds(self, log_drop: ArrayLike) -> tuple[Array, Array]:
        """Return a negative and a positive x at which D(x) slightly exceeds `log_drop`."""

        def compute_distance(exponential_coefficient: Array, linear_coefficient: Array) -> Array:
            # On each side, one term of D grows exponentially and the other linearly.
            exponential_ratio = log_drop / exponential_coefficient
            linear_ratio = log_drop / linear_coefficient
            return jnp.minimum(
                jnp.log1p(exponential_ratio + jnp.sqrt(2 * exponential_ratio)),
                linear_ratio + jnp.sqrt(2 * linear_ratio),
            )

        lower = -compute_distance(self.left_coefficient, self.right_coefficient)
        upper = compute_distance(self.right_coefficient, self.left_coefficient)
        return lower, upper


def clipped_expm1(x: Array) -> Array:
    """Return eˣ − 1, clipped to a finite value so that its product with 0 is 0."""
    return jnp.expm1(jnp.minimum(x, np.log(jnp.finfo(x.dtype).max) - 1))


def build_adaptive_grid(
    log_density: Callable[[Array], Array],
    lower: Array,
    upper: Array,
    node_count: int,
    log_drop: ArrayLike,
) -> Array:
    """Return equally spaced nodes over the region where `log_density` is near its maximum.

    Args:
        log_density: Maps nodes, shape (..., node_count), to the values of one or more log
            densities, shape (density_count, ..., node_count). The grid covers all of them.
        lower: The initial lower bounds, shape (...).
        upper: The initial upper bounds, shape (...).
        node_count: The number of nodes.
        log_drop: The region is where a log density is within `log_drop` of its maximum.

    Returns:
        The nodes, shape (..., node_count).
    """

    def build_grid(start: Array, stop: Array) -> Array:
        fractions = np.linspace(0, 1, node_count, dtype=start.dtype)
        return start[..., None] + (stop - start)[..., None] * fractions

    def refine_grid(_: int, nodes: Array) -> Array:
        values = log_density(nodes)
        in_region = jnp.any(values > jnp.max(values, axis=-1, keepdims=True) - log_drop, axis=0)
        spacing = nodes[..., 1] - nodes[..., 0]
        start = jnp.min(jnp.where(in_region, nodes, nodes[..., -1:]), axis=-1) - spacing
        stop = jnp.max(jnp.where(in_region, nodes, nodes[..., :1]), axis=-1) + spacing
        return build_grid(start, stop)

    return lax.fori_loop(0, _GRID_REFINEMENT_COUNT, refine_grid, build_grid(lower, upper))


@jax.jit
def compute_gig_log_normalizer(psi: ArrayLike, phi: ArrayLike, nu: ArrayLike) -> Array:
    """Return log Z = log ∫ g^(ν−1) exp(−ψ/2g − φg/2) dg, elementwise, or NaN if Z is infinite.

    The result is differentiable to any order.
    """
    psi, phi, nu = jnp.broadcast_arrays(*promote_to_float(psi, phi, nu))

    # If ψ = 0 or φ = 0, the distribution is a gamma or an inverse gamma.
    is_gamma = (psi == 0) | (phi == 0)
    rate = jnp.where(is_gamma, jnp.where(nu > 0, phi, psi), 1) / 2
    concentration = jnp.where(is_gamma, jnp.abs(nu), 1)
    gamma_log_normalizer = jnp.where(
        rate * concentration > 0, gammaln(concentration) - concentration * jnp.log(rate), jnp.nan
    )

    # The trapezoid rule in log g converges geometrically. Its nodes carry no gradient.
    psi = jnp.where(is_gamma, 1, psi)
    phi = jnp.where(is_gamma, 1, phi)
    constant_kernel = LogGIGKernel.from_parameters(*lax.stop_gradient((psi, phi, nu)))
    lower, upper = constant_kernel.compute_bounds(_NORMALIZER_LOG_DROP)
    nodes = jnp.linspace(lower, upper, _NORMALIZER_NODE_COUNT)
    mode = constant_kernel.mode
    kernel = LogGIGKernel(mode, phi * mode / 2, psi / mode / 2)
    # The slope at the mode is 0, but its derivatives with respect to the parameters are not.
    slope = nu - kernel.right_coefficient + kernel.left_coefficient
    log_integrand = (slope - lax.stop_gradient(slope)) * nodes - kernel.compute_log_drop(nodes)
    log_maximum = nu * jnp.log(mode) - kernel.right_coefficient - kernel.left_coefficient
    log_spacing = jnp.log((upper - lower) / (_NORMALIZER_NODE_COUNT - 1))
    log_integral = log_maximum + logsumexp(log_integrand, axis=0) + log_spacing
    return jnp.where(is_gamma, gamma_log_normalizer, log_integral)


def log_bessel_k(order: ArrayLike, x: ArrayLike) -> Array:
    """Compute the logarithm of the modified Bessel function of the second kind.

    The function is K_ν(x) = ½ ∫ g^(ν−1) exp(−x (g + 1/g) / 2) dg. Its logarithm is computed
    without overflow, and is differentiable with respect to both arguments.

    Args:
        order: The order ν, any real number.
        x: The argument, x ≥ 0. It broadcasts with `order`.

    Returns:
        log K_ν(x), with the broadcast shape of `order` and `x`. It is `inf` where x = 0.
    """
    value = compute_gig_log_normalizer(x, x, order) - np.log(2).item()
    return jnp.where(jnp.asarray(x) == 0, jnp.inf, value)
