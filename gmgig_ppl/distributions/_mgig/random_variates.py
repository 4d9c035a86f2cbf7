"""Reparameterized scalar samplers that transform a given array of uniforms.

Each call of JAX's random number generator is slow to compile. A caller therefore generates all
its uniforms with one call of `sample_uniforms`, and passes slices to the other functions.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gmgig_ppl.distributions._mgig.gig import LogGIGKernel, clipped_expm1

GIG_UNIFORM_COUNT = 24  # Per GIG sample: two for each of twelve proposals.
CHI_SQUARE_VARIATE_COUNT = 8  # Per chi-square sample: this many normals and this many uniforms.

_GRADIENT_NODE_COUNT = 48
_GRADIENT_LOG_DROP = 25  # Tail integrals stop at exp(−25) times the density of the sample.


def sample_uniforms(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an array of `shape` with uniforms on the open interval (0, 1)."""
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


def transform_to_normals(uniforms: Array, count: int) -> Array:
    """Return standard normals, shape (..., count), by the Box–Muller transform.

    At most the first `count` + 1 entries on the last axis of `uniforms` are read.
    """
    pair_count = (count + 1) // 2
    radius = jnp.sqrt(-2 * jnp.log(uniforms[..., :pair_count]))
    angle = 2 * np.pi * uniforms[..., pair_count : 2 * pair_count]
    normals = jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)], axis=-1)
    return normals[..., :count]


def sample_gig(uniforms: Array, psi: Array, phi: Array, nu: Array) -> Array:
    """Sample GIG(ψ, φ, ν) by rejection in log g.

    The envelope of the log density is its maximum and one tangent on each side. The acceptance
    rate is 4/5, so all twelve proposals are rejected with a probability below 10⁻⁸.

    Args:
        uniforms: Shape (..., GIG_UNIFORM_COUNT).
        psi: ψ, broadcastable to (...).
        phi: φ, broadcastable to (...).
        nu: ν, broadcastable to (...).

    Returns:
        Samples of shape (...), differentiable with respect to `psi`, `phi` and `nu`.
    """
    shape = uniforms.shape[:-1]
    flat_parameters = (
        jnp.broadcast_to(lax.stop_gradient(parameter), shape).ravel()
        for parameter in (psi, phi, nu)
    )
    kernel = LogGIGKernel.from_parameters(*flat_parameters)
    # The leading axis of the next three arrays is (left, right).
    tangent_points = jnp.stack(kernel.compute_bounds(1))
    tail_scales = 1 / kernel.compute_log_drop_derivative(tangent_points)
    breakpoints = tangent_points - tail_scales * kernel.compute_log_drop(tangent_points)
    # An exponential tail has the mass of a constant segment whose width is the tail's scale.
    start, stop = breakpoints + tail_scales

    def propose(quantile: Array, acceptance_uniform: Array) -> tuple[Array, Array]:
        position = start + quantile * (stop - start)
        tail_mass = jnp.minimum(-quantile / tail_scales[0], (1 - quantile) / tail_scales[1])
        envelope_drop = -jnp.log(jnp.minimum(tail_mass * (stop - start), 1))
        tail_scale = jnp.where(position < 0, tail_scales[0], tail_scales[1])
        x = jnp.clip(position, *breakpoints) + envelope_drop * tail_scale
        return x, kernel.compute_log_drop(x) - envelope_drop < -jnp.log(acceptance_uniform)

    quantiles, acceptance_uniforms = jnp.split(uniforms, 2, axis=-1)
    samples = kernel.mode * jnp.exp(_run_rejection(propose, quantiles, acceptance_uniforms))
    return _attach_implicit_gradient(samples.reshape(shape), psi, phi, nu)


def sample_chi_square(normals: Array, uniforms: Array, concentration: Array) -> Array:
    """Sample χ²(2a) = GIG(0, 1, a) by the method of Marsaglia and Tsang.

    It is cheaper than `sample_gig`, and its acceptance rate is at least 19/20.

    Args:
        normals: Shape (..., CHI_SQUARE_VARIATE_COUNT).
        uniforms: Shape (..., CHI_SQUARE_VARIATE_COUNT).
        concentration: a > 0, broadcastable to (...).

    Returns:
        Samples of shape (...), differentiable with respect to `concentration`.
    """
    shape = normals.shape[:-1]
    a = jnp.broadcast_to(lax.stop_gradient(concentration), shape).ravel()
    # For a < 1, Gamma(a) is distributed as Gamma(a + 1) · U^(1/a) with U uniform.
    d = jnp.where(a < 1, a + 1, a) - 1 / 3

    def propose(normal: Array, acceptance_uniform: Array) -> tuple[Array, Array]:
        # The proposed gamma variate is d (1 + t)³.
        t = jnp.maximum(normal * lax.rsqrt(9 * d), -1)
        log_ratio = normal**2 / 2 + d * (3 * (jnp.log1p(t) - t) - t**2 * (3 + t))
        return t, jnp.log(acceptance_uniform) < log_ratio

    samples = 2 * d * (1 + _run_rejection(propose, normals[..., 1:], uniforms[..., 1:])) ** 3
    samples *= jnp.where(a < 1, jnp.exp(jnp.log(uniforms[..., 0].ravel()) / a), 1)
    zeros = jnp.zeros_like(concentration)
    return _attach_implicit_gradient(samples.reshape(shape), zeros, zeros + 1, concentration)


class _RejectionState(NamedTuple):
    trial_index: int | Array
    values: Array
    is_accepted: Array


def _run_rejection(
    propose: Callable[[Array, Array], tuple[Array, Array]],
    proposal_variates: Array,
    acceptance_uniforms: Array,
) -> Array:
    """Return each element's first accepted proposal, or 0 if every proposal is rejected.

    Args:
        propose: Maps one trial's flat variates and uniforms to (proposals, acceptance flags).
        proposal_variates: Shape (..., trial_count).
        acceptance_uniforms: Shape (..., trial_count).

    Returns:
        A flat array with one entry per element of (...).
    """
    trial_count = proposal_variates.shape[-1]
    variates = proposal_variates.reshape(-1, trial_count).T
    uniforms = acceptance_uniforms.reshape(-1, trial_count).T

    def should_continue(state: _RejectionState) -> Array:
        return (state.trial_index < trial_count) & ~jnp.all(state.is_accepted)

    def run_trial(state: _RejectionState) -> _RejectionState:
        proposals, is_accepted = propose(variates[state.trial_index], uniforms[state.trial_index])
        return _RejectionState(
            state.trial_index + 1,
            jnp.where(is_accepted & ~state.is_accepted, proposals, state.values),
            state.is_accepted | is_accepted,
        )

    initial = _RejectionState(0, jnp.zeros_like(variates[0]), jnp.zeros(variates.shape[1], bool))
    return lax.while_loop(should_continue, run_trial, initial).values


@jax.custom_jvp
def _attach_implicit_gradient(samples: Array, psi: Array, phi: Array, nu: Array) -> Array:
    """Return the GIG `samples`, clipped to be positive, as a function of the parameters."""
    return jnp.maximum(samples, jnp.finfo(samples.dtype).tiny)


@_attach_implicit_gradient.defjvp
def _compute_implicit_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Differentiate a sample at a constant quantile (implicit reparameterization).

    Let f be the density of x = log(g / mode), and T the sufficient statistic of a natural
    parameter θ. Then dx/dθ = ∫ (T(t) − E[T]) f(t) dt / f(x), from x to the end of its own tail.
    """
    _, psi, phi, nu = primals
    _, psi_tangent, phi_tangent, nu_tangent = tangents
    samples = _attach_implicit_gradient(*primals)
    kernel = LogGIGKernel.from_parameters(psi, phi, nu)
    x = jnp.log(samples / kernel.mode)
    nodes, weights = (
        jnp.asarray(array, x.dtype).reshape(-1, *[1] * x.ndim)
        for array in np.polynomial.legendre.leggauss(_GRADIENT_NODE_COUNT)
    )
    lower, upper = kernel.compute_bounds(kernel.compute_log_drop(x) + _GRADIENT_LOG_DROP)

    # Three signed integrals: from 0 to `lower` and to `upper`, for E[T], and from x to its bound.
    starts = jnp.stack([0 * x, 0 * x, x])[:, None]
    lengths = jnp.stack([lower, upper, jnp.where(x < 0, lower, upper)])[:, None] - starts
    # The quadratic substitution concentrates the nodes at the start, where f is largest.
    t = starts + lengths * (nodes + 1) ** 2 / 4
    density_ratios = jnp.exp(kernel.compute_log_drop(starts) - kernel.compute_log_drop(t))
    masses = lengths * weights * (nodes + 1) / 2 * density_ratios
    # The statistics of ψ, φ and ν, up to the constant factors applied at the end.
    statistics = jnp.stack(
        [jnp.where(psi > 0, clipped_expm1(-t), 0), jnp.where(phi > 0, clipped_expm1(t), 0), t]
    )
    integrals = jnp.sum(statistics * masses, axis=2)  # (statistic, integral, ...)
    totals = jnp.sum(masses, axis=1)  # (integral, ...)
    centering = totals[2] * (integrals[:, 1] - integrals[:, 0]) / (totals[1] - totals[0])
    derivatives = integrals[:, 2] - centering

    psi_term = derivatives[0] / kernel.mode * psi_tangent
    phi_term = derivatives[1] * kernel.mode * phi_tangent
    return samples, samples * (derivatives[2] * nu_tangent - (psi_term + phi_term) / 2)
