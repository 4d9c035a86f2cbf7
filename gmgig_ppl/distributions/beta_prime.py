"""The scaled beta prime distribution, which is that of the square of a half-t variable."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import betaln
from numpyro.distributions import constraints

from gmgig_ppl.backend import Array, Scalar


class BetaPrime(dist.Distribution):
    """The density is proportional to v^(a − 1) (1 + v)^(−a − b), with v = value / scale."""

    arg_constraints = dict.fromkeys(("a", "b", "scale"), constraints.positive)
    support = constraints.positive
    reparametrized_params = ["a", "b", "scale"]  # noqa: RUF012

    def __init__(
        self, a: Scalar, b: Scalar, scale: Scalar, *, validate_args: bool | None = None
    ) -> None:
        self.a, self.b, self.scale = jnp.broadcast_arrays(a, b, scale)
        super().__init__(self.scale.shape, validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        shape = (*sample_shape, *self.batch_shape, 2)
        variates = jax.random.gamma(key, jnp.stack([self.a, self.b], -1), shape)
        return self.scale * variates[..., 0] / variates[..., 1]

    def log_prob(self, value: Array) -> jax.Array:
        v = value / self.scale
        log_kernel = self.a * jnp.log(v) - (self.a + self.b) * jnp.log1p(v)
        return log_kernel - jnp.log(value) - betaln(self.a, self.b)
