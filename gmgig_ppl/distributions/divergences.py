"""KL divergences among the MGIG and its special cases, registered with NumPyro on import."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import kl_divergence

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions.gig import GIG
from gmgig_ppl.distributions.mgig import MGIG, MGIGCholesky

# Each pair is registered in both orders.
_DISTRIBUTION_PAIRS = (
    (MGIG, MGIG),
    (MGIG, dist.Wishart),
    (MGIG, dist.InverseWishart),
    (MGIGCholesky, MGIGCholesky),
    (GIG, GIG),
    (GIG, dist.Gamma),
    (GIG, dist.InverseGamma),
)


def _convert_to_mgig(distribution: dist.Distribution) -> MGIG:
    """Return the equivalent MGIG of a distribution whose class is in `_DISTRIBUTION_PAIRS`."""
    if isinstance(distribution, MGIG):
        return distribution
    if isinstance(distribution, MGIGCholesky | GIG):
        return distribution.as_matrix()
    if isinstance(distribution, dist.Gamma):
        rate = jnp.asarray(distribution.rate)[..., None, None]
        return MGIG(np.zeros((1, 1)), 2 * rate, distribution.concentration)
    if isinstance(distribution, dist.InverseGamma):
        rate = jnp.asarray(distribution.rate)[..., None, None]
        return MGIG(2 * rate, np.zeros((1, 1)), -distribution.concentration)
    zeros = np.zeros(distribution.event_shape)
    if isinstance(distribution, dist.Wishart):
        precision = jnp.linalg.inv(distribution.scale_matrix)
        return MGIG(zeros, (precision + precision.mT) / 2, distribution.concentration / 2)
    return MGIG(distribution.scale_matrix, zeros, -distribution.concentration / 2)


def _compute_kl_divergence(first: dist.Distribution, second: dist.Distribution) -> jax.Array:
    """Return KL(q ‖ p) for q = `first` and p = `second`. With expectations under q, it is

    log(Z_p / Z_q) + (ν_q − ν_p) E[log|G|] + tr((Φ_p − Φ_q) E[G] + (Ψ_p − Ψ_q) E[G⁻¹]) / 2.
    """
    q = _convert_to_mgig(first)
    p = _convert_to_mgig(second)
    if q.event_shape != p.event_shape:
        raise ValueError(
            f"kl_divergence requires equal event shapes, got {q.event_shape} and {p.event_shape}."
        )
    moments = q.moments
    phi_trace = _compute_trace_product(p.phi - q.phi, moments.mean)
    psi_trace = _compute_trace_product(p.psi - q.psi, moments.reciprocal_mean)
    log_normalizer_ratio = p.log_normalizer - moments.log_normalizer
    return log_normalizer_ratio + (q.nu - p.nu) * moments.mean_log_det + (phi_trace + psi_trace) / 2


def _compute_trace_product(difference: Array, mean: jax.Array) -> jax.Array:
    """Return tr(difference · mean) for symmetric matrices, with the convention 0 · ∞ = 0."""
    is_infinite = jnp.isinf(mean)
    trace = jnp.sum(difference * jnp.where(is_infinite, 0, mean), axis=(-2, -1))
    return jnp.where(jnp.any(is_infinite & (difference != 0), axis=(-2, -1)), jnp.inf, trace)


def _register_divergences() -> None:
    for first_class, second_class in _DISTRIBUTION_PAIRS:
        kl_divergence.register(first_class, second_class)(_compute_kl_divergence)
        kl_divergence.register(second_class, first_class)(_compute_kl_divergence)


_register_divergences()
