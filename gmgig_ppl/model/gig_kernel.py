"""The conditional density of a scale factor, which is a GIG for every variance in the model."""

from typing import NamedTuple

import jax.numpy as jnp

from gmgig_ppl.backend import Array, Scalar, get_array_namespace
from gmgig_ppl.distributions._mgig import random_variates

# Slows a variance down once it has less than this many degrees of freedom.
_DAMPING = 0.01
_MAX_STEP = 5.0


class GIGKernel(NamedTuple):
    """The function r^ν exp(−(ψ/r + φr)/2) of the factor r that multiplies a variance.

    As a density of log r, it makes r a GIG(ψ, φ, ν) variable. The fields broadcast elementwise.
    """

    psi: Scalar = 0.0
    phi: Scalar = 0.0
    nu: Scalar = 0.0

    @classmethod
    def from_normals(cls, squared_norm: Scalar, count: Scalar) -> "GIGKernel":
        """Return the likelihood of `count` normal variables that are whitened at r = 1."""
        return cls(squared_norm, 0.0, -count / 2)

    @classmethod
    def from_noisy_normals(
        cls, squared_norm: Scalar, count: Scalar, reliability: Scalar
    ) -> "GIGKernel":
        """Return `from_normals` with its curvature multiplied by `reliability`."""
        gradient = squared_norm - count
        xp = get_array_namespace(gradient)
        phi = xp.maximum(reliability * count, reliability * squared_norm - gradient)
        return cls(phi + gradient, phi, 0.0)

    def multiply(self, *others: "GIGKernel") -> "GIGKernel":
        return GIGKernel(*(sum(terms) for terms in zip(self, *others, strict=True)))

    def invert(self) -> "GIGKernel":
        """Return the same function of 1/r."""
        return GIGKernel(self.phi, self.psi, -self.nu)

    def reduce(self) -> "GIGKernel":
        """Return the product over all elements, for one r that multiplies them all."""
        fields = get_array_namespace(*self).broadcast_arrays(*self)
        return GIGKernel(*(values.sum() for values in fields))

    def draw(self, key: Array) -> Array:
        """Return a draw of r for each element, in JAX."""
        psi, phi, nu = jnp.broadcast_arrays(*(jnp.asarray(values, float) for values in self))
        shape = (*psi.shape, random_variates.GIG_UNIFORM_COUNT)
        uniforms = random_variates.sample_uniforms(jnp.asarray(key), shape, psi.dtype)
        return random_variates.sample_gig(uniforms, psi, phi, nu)

    def compute_step(self) -> Scalar:
        """Return a factor that is 1 if r = 1 is the mode, and is the mode if ψ or φ is 0."""
        xp = get_array_namespace(*self)
        numerator = self.psi + xp.maximum(2 * self.nu, 0) + _DAMPING
        denominator = self.phi + xp.maximum(-2 * self.nu, 0) + _DAMPING
        return xp.clip(numerator / denominator, 1 / _MAX_STEP, _MAX_STEP)
