"""An ordered logistic distribution over arbitrary numeric levels."""

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints

from gmgig_ppl.backend import Array


class OrdinalLogistic(Distribution):
    """P(y ≤ levels[j]) = sigmoid(cutpoints[j] − predictor).

    Unlike NumPyro's `OrderedLogistic`, it lets the number of levels differ within a batch.

    Args:
        predictor: Any shape.
        cutpoints: (..., J), increasing. From the last level on, they exceed every predictor.
        levels: (..., J), increasing, and padded with infinity.
    """

    support = constraints.dependent(is_discrete=True, event_dim=0)
    pytree_data_fields = ("predictor", "cutpoints", "levels")

    def __init__(self, predictor: Array, cutpoints: Array, levels: Array) -> None:
        self.predictor = jnp.asarray(predictor)
        self.cutpoints = jnp.asarray(cutpoints)
        self.levels = jnp.asarray(levels)
        shape = jnp.broadcast_shapes(self.predictor.shape, self.cutpoints.shape[:-1])
        super().__init__(shape, validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        latent = self.predictor + jax.random.logistic(key, self.shape(sample_shape))
        return jnp.where(latent[..., None] <= self.cutpoints, self.levels, jnp.inf).min(-1)

    def log_prob(self, value: Array) -> Array:
        is_below = self.levels < jnp.asarray(value)[..., None]
        lower = jnp.where(is_below, self.cutpoints, -self.cutpoints[..., -1:]).max(-1)
        upper = jnp.where(is_below, self.cutpoints[..., -1:], self.cutpoints).min(-1)
        return (
            jax.nn.log_sigmoid(upper - self.predictor)
            + jax.nn.log_sigmoid(self.predictor - lower)
            + jnp.log(-jnp.expm1(lower - upper))
        )
