"""A univariate density whose logarithm is linear between equally spaced nodes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_MIN_RELATIVE_LOG_DENSITY = -70  # Keeps every segment's mass positive in float32.
_ZERO_INCREMENT_SUBSTITUTE = 1e-20  # Avoids 0/0 on a constant segment.
_TAYLOR_MAX_INCREMENT = 0.02  # Below this, the formula for a segment's mean loses precision.


class PiecewiseLogLinearDensity(NamedTuple):
    """A normalized density on [nodes[0], nodes[-1]].

    Attributes:
        nodes: Equally spaced and ascending, shape (n,).
        log_density: The log density at the nodes, shape (n,).
        cdf: The cumulative distribution function at the nodes, shape (n,).
    """

    nodes: Array
    log_density: Array
    cdf: Array

    @classmethod
    def from_log_density(cls, nodes: Array, log_density: Array) -> "PiecewiseLogLinearDensity":
        """Interpolate and normalize `log_density`, given at `nodes`. Both have shape (n,)."""
        log_density = jnp.maximum(log_density - jnp.max(log_density), _MIN_RELATIVE_LOG_DENSITY)
        increments = _replace_zeros(jnp.diff(log_density))
        spacing = nodes[1] - nodes[0]
        masses = spacing * jnp.exp(log_density[:-1]) * jnp.expm1(increments) / increments
        cdf = jnp.cumsum(jnp.pad(masses, (1, 0)))
        return cls(nodes, log_density - jnp.log(cdf[-1]), cdf / cdf[-1])

    def compute_mean(self) -> Array:
        """Return the mean, a scalar."""
        increments = _replace_zeros(jnp.diff(self.log_density))
        # The mean of each segment, as a fraction of its width.
        fractions = jnp.where(
            jnp.abs(increments) < _TAYLOR_MAX_INCREMENT,
            0.5 + increments / 12,
            -1 / jnp.expm1(-increments) - 1 / increments,
        )
        spacing = self.nodes[1] - self.nodes[0]
        return jnp.diff(self.cdf) @ (self.nodes[:-1] + fractions * spacing)

    def invert_cdf(self, probability: Array) -> tuple[Array, Array]:
        """Return the quantile of a scalar `probability`, and the log density at that quantile."""
        segment = jnp.sum(self.cdf[1:-1] < probability)
        increment = _replace_zeros(self.log_density[segment + 1] - self.log_density[segment])
        segment_mass = self.cdf[segment + 1] - self.cdf[segment]
        mass_fraction = jnp.minimum((probability - self.cdf[segment]) / segment_mass, 1)
        width_fraction = jnp.clip(jnp.log1p(mass_fraction * jnp.expm1(increment)) / increment, 0, 1)
        quantile = self.nodes[segment] + width_fraction * (self.nodes[1] - self.nodes[0])
        return quantile, self.log_density[segment] + width_fraction * increment


def _replace_zeros(increments: Array) -> Array:
    return jnp.where(increments == 0, _ZERO_INCREMENT_SUBSTITUTE, increments)
