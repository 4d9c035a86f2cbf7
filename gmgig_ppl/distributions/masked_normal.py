"""A multivariate normal distribution over rows with missing entries."""

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array


class MaskedMultivariateNormal(Distribution):
    """Rows y ~ N(loc, covariance), whose `log_prob` is the marginal of the observed entries.

    Args:
        loc: (n, p).
        covariance: (p, p) or (n, p, p).
        observed_mask: (n, p).
    """

    support = constraints.real_vector
    pytree_data_fields = ("loc", "covariance", "observed_mask")

    def __init__(self, loc: Array, covariance: Array, observed_mask: Array) -> None:
        self.loc = jnp.asarray(loc)
        self.covariance = jnp.asarray(covariance)
        self.observed_mask = jnp.asarray(observed_mask)
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Array:
        return self.loc

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(key, self.shape(sample_shape))
        return self.loc + (jnp.linalg.cholesky(self.covariance) @ noise[..., None])[..., 0]

    def log_prob(self, value: Array) -> Array:
        distances, half_log_det = linalg.whiten_masked(
            value - self.loc, self.covariance, self.observed_mask
        )
        return -(distances + self.observed_mask.sum(-1) * jnp.log(2 * jnp.pi)) / 2 - half_log_det
