"""Batch averaging and variance reduction, shared by the Monte Carlo estimators."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gmgig_ppl.distributions._mgig.arrays import compute_log_det, invert_factor
from gmgig_ppl.distributions._mgig.smc import Particles

# In nats. Events too rare to occur in a short run can change log Z by this much.
MIN_STANDARD_ERROR = 1e-4

_BATCH_SIZE_BY_MAX_DIMENSION = {6: 256, 12: 128, 64: 64}
_MIN_BATCH_SIZE = 32
_POOLING_BANDWIDTH = 0.1  # In log y.


def get_batch_size(p: int) -> int:
    """Return the number of particles per batch for p × p matrices."""
    for max_dimension, batch_size in _BATCH_SIZE_BY_MAX_DIMENSION.items():
        if p <= max_dimension:
            return batch_size
    return _MIN_BATCH_SIZE


class WeightedMean(NamedTuple):
    """A running mean over batches, each weighted by its own estimate of Z.

    Attributes:
        log_weight: The logarithm of the sum of the batches' estimates of Z.
        mean: The weighted mean, of any shape.
        variance: The variance of `mean`, estimated within batches, of the same shape.
        squared_weight_sum: The sum of the squares of the normalized batch weights.
    """

    log_weight: Array
    mean: Array
    variance: Array
    squared_weight_sum: Array

    @classmethod
    def create_empty(cls, shape: tuple[int, ...], dtype: jnp.dtype) -> "WeightedMean":
        """Return the mean of no batches, for a quantity of the given `shape` and `dtype`."""
        zero = jnp.zeros((), dtype)
        return cls(zero - jnp.inf, jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), zero)

    def add_batch(
        self, particles: Particles, values: Array, variance: Array | None = None
    ) -> "WeightedMean":
        """Return the mean with one more batch.

        Args:
            particles: The batch of n particles.
            values: The quantity at each particle, shape (n,) or (n, m).
            variance: The variance to record for this batch. By default, that of its weighted mean.
        """
        batch_mean = particles.weights @ values
        if variance is None:
            variance = particles.weights**2 @ (values - batch_mean) ** 2
        weight = jax.nn.sigmoid(particles.log_normalizer - self.log_weight)
        return WeightedMean(
            log_weight=jnp.logaddexp(self.log_weight, particles.log_normalizer),
            mean=self.mean + weight * (batch_mean - self.mean),
            variance=(1 - weight) ** 2 * self.variance + weight**2 * variance,
            squared_weight_sum=(1 - weight) ** 2 * self.squared_weight_sum + weight**2,
        )

    def compute_log_normalizer_error(self, batch_count: Array) -> Array:
        """Return the larger of the within-batch and between-batch standard errors of log Z.

        Every batch must have been added with `variance=particles.variance`.
        """
        between = (batch_count * self.squared_weight_sum - 1) / jnp.maximum(batch_count - 1, 1)
        return jnp.sqrt(jnp.maximum(self.variance, between))


def build_pooling_matrix(eigenvalues: Array) -> Array:
    """Return a (p, p) matrix whose column j averages over the eigenvalues close to yⱼ.

    Nearly equal eigenvalues have nearly equal moments, so pooling reduces the variance.
    """
    logs = jnp.log(jnp.maximum(eigenvalues, jnp.finfo(eigenvalues.dtype).tiny))
    return jax.nn.softmax(-(((logs - logs[:, None]) / _POOLING_BANDWIDTH) ** 2), axis=0)


def compute_trace_terms(factors: Array, eigenvalues: Array) -> tuple[Array, Array]:
    """Return Hᵢᵢ and yᵢKᵢᵢ, each of shape (n, p), from Cholesky `factors` of shape (n, p, p)."""
    phi_terms = jnp.sum(factors**2, axis=2)
    psi_terms = eigenvalues * jnp.sum(jax.vmap(invert_factor)(factors) ** 2, axis=1)
    return phi_terms, psi_terms


def apply_stein_control_variate(
    factors: Array, eigenvalues: Array, concentration: Array, coefficients: Array
) -> tuple[Array, Array, Array]:
    """Subtract Σᵢ cᵢ (Hᵢᵢ − yᵢKᵢᵢ − 2a), which has mean 0 by Stein's identity, from log|H|.

    Args:
        factors: The Cholesky factors of the samples of H, shape (n, p, p).
        eigenvalues: y, shape (p,).
        concentration: a, a scalar.
        coefficients: c, shape (p,).

    Returns:
        Three arrays of shape (n,): log|H|, log|H| minus the control variate, and an unbiased
        estimate of the variance that the control variate removes.
    """
    phi_terms, psi_terms = compute_trace_terms(factors, eigenvalues)
    log_det = compute_log_det(factors)
    controlled = log_det - (phi_terms - psi_terms - 2 * concentration) @ coefficients
    reductions = 4 * coefficients - 2 * coefficients**2 * (phi_terms + psi_terms)
    return log_det, controlled, jnp.sum(reductions, axis=1)
