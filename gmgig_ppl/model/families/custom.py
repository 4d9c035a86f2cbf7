"""A family that a user defines by a function."""

import inspect
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, Scalar, get_array_namespace
from gmgig_ppl.model.families.base import (
    Family,
    LikelihoodFunction,
    LogDensityDerivatives,
    Parameters,
    compute_logistic_variance,
)
from gmgig_ppl.model.families.continuous import StudentT
from gmgig_ppl.model.tracing import LatentSite, trace_at_prior_median

_AUTODIFF_CHUNK_SIZE = 2**13
_CACHED_FUNCTION_COUNT = 32
# The predictors at which a function's link is identified. They differ by a whole number, so that a
# count stays one when it is shifted with them.
_PROBE_PREDICTORS = np.array([0.25, 2.25])


class Likelihood:
    """A custom likelihood with named parameters, for `GMGIG(likelihood=...)`.

    Args:
        function: Returns the NumPyro distribution of y, elementwise. Its first argument is the
            linear predictor. If it has an argument `scale` that `parameters` lacks, that is the
            task's residual scale, whose square is a diagonal entry of R.
        **parameters: Each other argument of `function` without a default: a number, or the scalar
            prior of a sample site of the same name, which all tasks share.
    """

    def __init__(
        self, function: LikelihoodFunction, **parameters: float | dist.Distribution
    ) -> None:
        signature = inspect.signature(function)
        signature.bind_partial(None, **parameters)  # raises TypeError for an unknown name
        arguments = list(signature.parameters.values())[1:]
        required = [
            argument.name
            for argument in arguments
            if argument.default is argument.empty
            and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            and argument.name not in parameters
        ]
        if undeclared := [name for name in required if name != "scale"]:
            raise TypeError(
                f"The likelihood has the parameter {undeclared[0]!r}, which is not declared. If it "
                "is each task's residual scale, name it 'scale'. Otherwise give its value or its "
                f"prior, as in Likelihood(function, {undeclared[0]}=...)."
            )
        for name, value in parameters.items():
            shape = value.shape() if isinstance(value, dist.Distribution) else np.shape(value)
            if shape:
                raise ValueError(
                    f"The likelihood's parameter {name!r} must be a number or a scalar prior, got "
                    f"shape {shape}."
                )
        self.function = function
        self.parameters = parameters
        self.has_scale = bool(required)
        self.__name__ = getattr(function, "__name__", "custom")

    def __call__(self, eta: Array, scale: Array | None = None) -> dist.Distribution:
        values = {
            name: numpyro.sample(name, value) if isinstance(value, dist.Distribution) else value
            for name, value in self.parameters.items()
        }
        return self.function(eta, **values, **({"scale": scale} if self.has_scale else {}))


@dataclass(frozen=True)
class CustomFamily(Family):
    """A user's function, differentiated by JAX."""

    supports_em = False
    is_log_concave = False

    function: LikelihoodFunction  # of (eta, scale)
    declaration: LikelihoodFunction  # as the user gave it
    name: str
    has_scale: bool

    @classmethod
    def from_function(cls, function: LikelihoodFunction) -> Self:
        likelihood = function if isinstance(function, Likelihood) else _wrap_function(function)
        return cls(likelihood, function, likelihood.__name__, likelihood.has_scale)

    @property
    def option(self) -> LikelihoodFunction:
        return self.declaration

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        if not parameters:
            return self.function(eta, scale)
        return handlers.block(handlers.substitute(self.function, dict(parameters)))(eta, scale)

    @cached_property
    def _link(self) -> str:
        """Either "identity" if η shifts y, "log" if E[y] is proportional to exp(η), or "other"."""
        sites: dict[str, Array] = {name: site.value for name, site in self.latent_sites.items()}
        eta = _PROBE_PREDICTORS
        with jax.core.eval_context():
            log_densities = self.compute_derivatives(eta + 0.75, eta, np.ones(2), sites).value
            if np.isfinite(log_densities).all() and np.isclose(*log_densities):
                return "identity"
            try:
                means = self.compute_mean(eta, np.ones(2), sites)
            except NotImplementedError:
                return "other"
        return "log" if np.isclose(*(means / np.exp(eta))) else "other"

    @property
    def has_units(self) -> bool:  # type: ignore[override]
        return self._link == "identity"

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        if self.has_units:
            value, precision = StudentT().linearize_response(y, eta, unit, parameters)
            return value, precision if self.has_scale else precision / unit**2
        if self._link == "log":
            xp = get_array_namespace(y, eta)
            return xp.log(xp.where(y > 0, y, xp.minimum(xp.exp(eta), 0.5))), xp.ones_like(y)
        return super().linearize_response(y, eta, unit, parameters)

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        function = partial(_differentiate_log_density, self, parameters)
        return LogDensityDerivatives(
            *backend.map_elementwise(function, y, eta, scale, chunk_size=_AUTODIFF_CHUNK_SIZE)
        )

    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        function = partial(_evaluate_moment, self, "mean", parameters)
        return backend.map_elementwise(function, eta, scale, chunk_size=_AUTODIFF_CHUNK_SIZE)

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        function = partial(_evaluate_moment, self, "variance", parameters)
        return backend.map_elementwise(function, eta, scale, chunk_size=_AUTODIFF_CHUNK_SIZE)

    def compute_link_variance(self, mean: Array, scale: Array, parameters: Parameters) -> Array:
        if self._link == "log":
            return np.log1p(self.compute_variance(np.log(mean), scale, parameters) / mean**2)
        return scale**2 if self.has_scale else compute_logistic_variance(mean)

    def select_placeholder(self, y: Array, observed_mask: Array) -> Scalar:
        return y.ravel()[observed_mask.argmax()] if y.size else 0.0

    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        """Return the likeliest of 0 and the identity, log and logit links applied to `mean`."""
        with np.errstate(all="ignore"):
            linked = [0, mean, np.log(mean), np.log(mean / (1 - mean))]
        candidates = np.nan_to_num(linked, posinf=0, neginf=0)

        def compute_log_likelihood(eta: Array) -> Array:
            return handlers.seed(self.function, 0)(eta, 1.0).log_prob(responses).sum()

        return candidates[np.nanargmax(jax.vmap(compute_log_likelihood)(candidates))]

    @cached_property
    def latent_sites(self) -> dict[str, LatentSite]:
        with jax.enable_x64(True):
            return trace_at_prior_median(partial(self.function, np.ones(1), np.ones(1)))[1]


@lru_cache(_CACHED_FUNCTION_COUNT)
def _wrap_function(function: LikelihoodFunction) -> Likelihood:
    """Return the same object for the same function, so that compiled programs are reused."""
    return Likelihood(function)


@partial(jax.jit, static_argnums=0)
def _differentiate_log_density(
    family: Family, parameters: Parameters, y: Array, eta: Array, scale: Array
) -> tuple[Array, Array, Array]:
    def compute_log_density(eta: Array, scale: Array) -> Array:
        return family.get_distribution(eta, scale, parameters).log_prob(y)

    value, pull_back = jax.vjp(compute_log_density, eta, scale)
    eta_gradient, scale_gradient = pull_back(jnp.ones_like(value))
    return value, eta_gradient, scale * scale_gradient


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate_moment(
    family: Family, moment: str, parameters: Parameters, eta: Array, scale: Array
) -> Array:
    return getattr(family.get_distribution(eta, scale, parameters), moment)
