"""Exact results for MGIG(0, I, a), which is Wishart(2a, I)."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln

from gmgig_ppl.distributions._mgig.random_variates import (
    CHI_SQUARE_VARIATE_COUNT,
    sample_chi_square,
    transform_to_normals,
)

# One Bartlett factor consumes p × (p + BARTLETT_EXTRA_UNIFORMS) uniforms.
BARTLETT_EXTRA_UNIFORMS = 2 * CHI_SQUARE_VARIATE_COUNT + 1


def compute_wishart_log_normalizer(concentration: Array, active: Array) -> Array:
    """Return log Z = n a log 2 + log Γₙ(a) in n dimensions.

    Args:
        concentration: a, a scalar.
        active: A mask of shape (p,) in which exactly the first n entries are True.
    """
    half_index = jnp.arange(len(active), dtype=concentration.dtype) / 2
    log_gammas = gammaln(jnp.where(active, concentration - half_index, 1))
    terms = log_gammas + concentration * math.log(2) + half_index * math.log(math.pi)
    return jnp.sum(terms, where=active)


def compute_wishart_mean_log_det(concentration: Array, active: Array) -> Array:
    """Return E[log|H|], the derivative of `compute_wishart_log_normalizer` with respect to a."""
    half_index = jnp.arange(len(active), dtype=concentration.dtype) / 2
    digammas = digamma(jnp.where(active, concentration - half_index, 1))
    return jnp.sum(digammas + math.log(2), where=active)


def sample_bartlett_factors(uniforms: Array, concentration: Array) -> Array:
    """Sample Cholesky factors L, with Lᵢᵢ² ~ χ²(2a − i) and Lᵢⱼ ~ N(0, 1) for j < i.

    Args:
        uniforms: Shape (..., p, n), with n ≥ p + BARTLETT_EXTRA_UNIFORMS.
        concentration: a > (p − 1)/2, a scalar.

    Returns:
        Lower triangular matrices, shape (..., p, p).
    """
    p = uniforms.shape[-2]
    normals = transform_to_normals(uniforms, p + CHI_SQUARE_VARIATE_COUNT)
    pivot_concentrations = concentration - jnp.arange(p, dtype=concentration.dtype) / 2
    pivots = sample_chi_square(
        normals[..., p:], uniforms[..., -CHI_SQUARE_VARIATE_COUNT:], pivot_concentrations
    )
    strictly_lower = jnp.tril(normals[..., :p], -1)
    return jnp.where(jnp.eye(p, dtype=bool), jnp.sqrt(pivots)[..., None], strictly_lower)
