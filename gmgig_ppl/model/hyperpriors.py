"""The priors of the hyperparameters that `resolve` estimates.

A resolved model holds the estimate of each variance, and a sample site multiplies that estimate.
The site's prior is scaled by the inverse of the estimate, so the prior of the product does not
depend on it: the estimate is only the point from which the engines start.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.backend import (
    Array,
    Scalar,
    get_array_namespace,
    get_special_namespace,
    pytree_dataclass,
)
from gmgig_ppl.distributions.beta_prime import BetaPrime
from gmgig_ppl.model.formatting import format_call
from gmgig_ppl.model.gig_kernel import GIGKernel

# The site that multiplies the center of each covariance's prior. That of a tied R multiplies σ².
COVARIANCE_MULTIPLIERS = {site: f"{site}_multiplier" for site in ("Sigma", "Omega", "R")}
RESIDUAL_MULTIPLIER = COVARIANCE_MULTIPLIERS["R"]
SHARED_MULTIPLIER = "m_multiplier"  # (): of the variance of m
COVARIATE_MULTIPLIER = "B_multiplier"  # (q,): of the variance of each row of B
LATENT_MULTIPLIER = "Z_multiplier"  # (K,): of κ₂
INTERCEPT_MULTIPLIER = "mu_multiplier"  # (): of the variance of the intercepts' deviations
INTERCEPT_EFFECT_MULTIPLIER = "mu_effects_multiplier"  # (q,): of U's effects on the intercept
# γ, (D,): the regression of a task's intercept on the deviations of its shrunk coefficients.
INTERCEPT_SLOPES = "mu_slopes"
HYPERPARAMETER_SITES = (
    *COVARIANCE_MULTIPLIERS.values(),
    *(SHARED_MULTIPLIER, COVARIATE_MULTIPLIER, LATENT_MULTIPLIER),
    *(INTERCEPT_MULTIPLIER, INTERCEPT_EFFECT_MULTIPLIER, INTERCEPT_SLOPES),
)

SLOPE_PRIOR_DOF = 3.0


class Hyperprior(ABC):
    """The prior of one site. Its coordinates are unconstrained, and are 0 at the estimate."""

    scale: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scale.shape

    @abstractmethod
    def get_distribution(self) -> dist.Distribution:
        """Return the distribution of the site."""

    @abstractmethod
    def constrain(self, coordinates: Array) -> Array:
        """Return the site's value."""

    @abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """Invert `constrain`."""

    @abstractmethod
    def compute_log_density(self, coordinates: Array) -> Scalar:
        """Return the log density of the coordinates."""

    @abstractmethod
    def compute_curvature(self, coordinates: Array) -> Array:
        """Return a positive approximation of the negative second derivatives of the log density."""

    @abstractmethod
    def describe(self) -> str:
        """Return the right-hand side of the site's line in a printed model."""


@pytree_dataclass
class ScalePrior(Hyperprior):
    """A beta prime prior of a variance's multiplier. With a = ½, the SD is half-t with 2b dof.

    Model selection uses a = b = 0, which is flat in the log, for an effect that it may remove.
    """

    a: Array
    b: Array
    scale: Array

    @classmethod
    def from_mode(cls, a: Scalar, b: Scalar, mode: Scalar) -> Self:
        """Return the prior under which the multiplier's log has its mode at log(`mode`)."""
        return cls(*(np.array(x, float) for x in np.broadcast_arrays(a, b, mode * b / a)))

    def rescale(self, estimate: Scalar) -> Self:
        """Return the prior of the multiplier divided by `estimate`."""
        return replace(self, scale=np.asarray(self.scale / estimate))

    def get_distribution(self) -> dist.Distribution:
        return BetaPrime(self.a, self.b, self.scale).to_event(len(self.shape))

    def constrain(self, coordinates: Array) -> Array:
        return get_array_namespace(coordinates).exp(coordinates)

    def unconstrain(self, value: Array) -> Array:
        return get_array_namespace(value).log(value)

    def compute_log_density(self, coordinates: Array) -> Scalar:
        xp = get_array_namespace(coordinates, self.scale)
        log_v = coordinates - xp.log(self.scale)
        log_kernel = self.a * log_v - (self.a + self.b) * xp.logaddexp(0, log_v)
        is_flat = self.a == 0
        log_normalizer = get_special_namespace(self.a).betaln(self.a + is_flat, self.b + is_flat)
        return (log_kernel - log_normalizer).sum()

    def compute_curvature(self, coordinates: Array) -> Array:
        v = self.constrain(coordinates) / self.scale
        return (self.a + self.b) * v / (1 + v) ** 2

    def compute_tangent_kernel(self, value: Array) -> GIGKernel:
        """Return a kernel whose log has the gradient of the log density at `value`."""
        v = value / self.scale
        return GIGKernel(2 * self.a / (1 + v), 2 * self.b * v / (1 + v), 0.0)

    def compute_rate_conditional(self, value: Array) -> GIGKernel:
        """Return the conditional of g in the mixture value ~ Gamma(a, g), g ~ Gamma(b, scale)."""
        return GIGKernel(0.0, 2 * (self.scale + value), self.a + self.b)

    def compute_conditional_kernel(self, value: Array, rate: Array) -> GIGKernel:
        """Return the density given g = `rate`, as a function of a factor of `value`."""
        return GIGKernel(0.0, 2 * rate * value, self.a)

    def describe(self) -> str:
        return f"~ {format_call('BetaPrime', a=self.a, b=self.b, scale=self.scale)}"


@pytree_dataclass
class SlopePrior(Hyperprior):
    """Independent Student t priors around 0."""

    scale: Array
    estimate: Array

    def get_distribution(self) -> dist.Distribution:
        return dist.StudentT(SLOPE_PRIOR_DOF, 0.0, self.scale).to_event(1)

    def constrain(self, coordinates: Array) -> Array:
        return self.estimate + self.scale * coordinates

    def unconstrain(self, value: Array) -> Array:
        return (value - self.estimate) / self.scale

    def compute_log_density(self, coordinates: Array) -> Scalar:
        squares = (self.constrain(coordinates) / self.scale) ** 2
        log_kernel = get_array_namespace(squares).log1p(squares / SLOPE_PRIOR_DOF)
        log_beta = get_special_namespace().betaln(0.5, SLOPE_PRIOR_DOF / 2)
        log_normalizer = log_beta + np.log(SLOPE_PRIOR_DOF) / 2
        return -((SLOPE_PRIOR_DOF + 1) / 2 * log_kernel + log_normalizer).sum()

    def compute_curvature(self, coordinates: Array) -> Array:
        """Return the mean of the precision in the normal scale mixture, given the value."""
        squares = (self.constrain(coordinates) / self.scale) ** 2
        return (SLOPE_PRIOR_DOF + 1) / (SLOPE_PRIOR_DOF + squares)

    def compute_precision_conditional(self, value: Array) -> GIGKernel:
        """Return the conditional of the precision in the normal scale mixture."""
        return GIGKernel(0.0, SLOPE_PRIOR_DOF * self.scale**2 + value**2, (SLOPE_PRIOR_DOF + 1) / 2)

    def describe(self) -> str:
        return f"~ {format_call('StudentT', df=SLOPE_PRIOR_DOF, loc=0, scale=self.scale)}"


def stack_effect_multipliers(
    first: Scalar, others: Scalar, other_count: int, total_count: int
) -> Array:
    """Return the multipliers (..., total_count) of the shared effect, U's effects, and the rest."""
    xp = get_array_namespace(first, others)
    first = xp.asarray(first)[..., None]
    others = others * np.ones(other_count)
    batch_shape = np.broadcast_shapes(first.shape[:-1], others.shape[:-1])
    parts = (first, others, np.ones(total_count - 1 - other_count))
    return xp.concatenate([xp.broadcast_to(x, (*batch_shape, x.shape[-1])) for x in parts], -1)


def get_multiplier(values: Mapping[str, Array], name: str) -> Scalar:
    """Return the value of a multiplier, which is 1 if the model has no such site."""
    return values.get(name, 1.0)
