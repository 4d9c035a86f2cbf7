"""The variational distribution of EM as a NumPyro guide."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.log_density import list_nonconjugate_covariances
from gmgig_ppl.inference.reparameterization import (
    CoefficientTransform,
    build_site_transform,
    build_site_transforms,
    transform_loadings,
)
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.resolved import ResolvedModel

# After a cold start a covariance may be hundreds of posterior SDs from its optimum. Its parameters
# then have the larger unit that this many observations would give.
COLD_START_COUNT = 10

# From coordinates (d + Q, P) to θ, C and the log Jacobian determinant.
CoefficientMap: TypeAlias = CoefficientTransform | Callable[[Array], tuple[Array, Array, Array]]


def get_initial_em_config(warm_start: bool) -> EMConfig:
    return EMConfig() if warm_start else EMConfig(max_iterations=1)


class PreconditionedGuide:
    """A guide without arguments, whose parameters are 0 at EM's solution."""

    initial_site_scale = 1.0  # the SD of the coordinates of `site_transforms` at the start

    def __init__(self, model: ResolvedModel, em_result: EMResult, warm_start: bool) -> None:
        self.em_result = em_result
        self.warm_start = warm_start
        self.fixed_values: dict[str, Array] = {}  # of the sites that are not sampled
        self.coefficient_transform = CoefficientTransform.from_em_result(em_result)
        problem = em_result.problem
        has_conjugate_residuals = problem.likelihood.has_conjugate_residuals(sampling=False)
        nonconjugate = list_nonconjugate_covariances(
            model, problem, has_conjugate_residuals, sampling=False
        )
        self.site_transforms = build_site_transforms(
            model, em_result, nonconjugate, model.hyperpriors
        )
        self.conjugate_sites = [
            site for site in model.random_covariance_sites if site not in nonconjugate
        ]

    def __call__(self) -> dict[str, Array]:
        """Sample every latent site of the model, and return the values and `fixed_values`."""
        sites = dict(self.fixed_values)
        sites |= {site: self._sample_conjugate_site(site) for site in self.conjugate_sites}
        for name, transform in self.site_transforms.items():
            coordinates, log_density = sample_coordinates(
                name, transform.shape, self.initial_site_scale
            )
            value, log_det = transform.apply_given(coordinates, sites)
            sites[name] = sample_delta(name, value, log_density - log_det, transform.batch_rank)
        return sites | self._sample_gaussian_sites(sites)

    def _sample_conjugate_site(self, site: str) -> Array:
        return numpyro.sample(site, self._build_conjugate_factor(site, self._get_parameter(site)))

    def _sample_gaussian_sites(self, other_sites: dict[str, Array]) -> dict[str, Array]:
        sites = {}
        if self.em_result.problem.prior.rank:
            coordinates, log_density = sample_coordinates("V", self.em_result.state.V.shape)
            V, log_det = transform_loadings(self.em_result, coordinates)
            sites["V"] = sample_delta("V", V, log_density - log_det)
        return sites | self._sample_coefficients(self.coefficient_transform, other_sites)

    def _sample_coefficients(
        self, transform: CoefficientMap, other_sites: dict[str, Array]
    ) -> dict[str, Array]:
        """Sample the jointly Gaussian sites. The first carries the log density of all."""
        problem = self.em_result.problem
        names = [name for name in problem.index.latent_site_names if name not in self.fixed_values]
        if not names:
            return {}
        coordinates, log_density = sample_coordinates("W", self.em_result.info.z.shape)
        theta, effects, log_det = transform(coordinates)
        theta, effects = self.em_result.shift_coefficients(theta, effects, other_sites)
        values = problem.index.extract_latent_sites(problem.design, theta, effects)
        return {
            name: sample_delta(name, values[name], log_density - log_det if index == 0 else 0.0)
            for index, name in enumerate(names)
        }

    def _get_parameter(self, site: str) -> Covariance:
        """Return the scale of q(Σ), q(Ω) or q(R). Its optimal shape is known, and not learned."""
        parameter = self.em_result.state.covariance_parameters[site]
        count = self.em_result.problem.count_vectors()[site]
        step_count = count if self.warm_start else np.minimum(count, COLD_START_COUNT)
        return declare_covariance_parameter(site, parameter, step_count)

    def _build_conjugate_factor(self, site: str, parameter: Covariance) -> dist.Distribution:
        problem = self.em_result.problem
        count = problem.count_vectors()[site]
        factor = problem.prior.covariances[site].get_posterior(parameter, count)
        return factor.get_distribution(fast_normalizer=True)


def declare_loc(name: str, shape: tuple[int, ...]) -> Array:
    return numpyro.param(f"{name}_loc", jnp.zeros(shape))


def declare_log_scale(name: str, shape: tuple[int, ...], initial_scale: float) -> Array:
    return numpyro.param(f"{name}_log_scale", jnp.zeros(shape)) + math.log(initial_scale)


def declare_covariance_parameter(name: str, reference: Covariance, count: Scalar) -> Covariance:
    """Return a learned covariance, in units of its posterior SD after `count` observations."""
    support = constraints.positive if reference.is_diagonal else constraints.positive_definite
    transform = build_site_transform(support, reference.to_array(), count)
    value, _ = transform(declare_loc(name, transform.shape))
    return reference.from_array(value)


def get_noise_site(name: str) -> str:
    return f"_{name}_noise"


def sample_noise(name: str, shape: tuple[int, ...]) -> Array:
    standard_normal = dist.Normal().expand(shape).to_event(len(shape))
    return numpyro.sample(get_noise_site(name), standard_normal, infer={"is_auxiliary": True})


def sample_coordinates(
    name: str, shape: tuple[int, ...], initial_scale: float = 1.0
) -> tuple[Array, Array]:
    """Return a sample with learned means and SDs, and its log density minus that of its noise."""
    loc = declare_loc(name, shape)
    log_scale = declare_log_scale(name, shape, initial_scale)
    noise = sample_noise(name, shape)
    value = loc + jnp.exp(log_scale) * noise
    # Omitting the score term reduces the gradient's variance (Roeder, Wu and Duvenaud, 2017).
    loc, log_scale = jax.lax.stop_gradient((loc, log_scale))
    standardized = (value - loc) * jnp.exp(-log_scale)
    return value, (noise**2 - standardized**2 - 2 * log_scale).sum() / 2


def sample_delta(name: str, value: Array, log_density: Scalar, batch_rank: int = 0) -> Array:
    """Declare a site with this total `log_density`. NumPyro needs the model's `batch_rank`."""
    shares = log_density / math.prod(np.shape(value)[:batch_rank])
    return numpyro.sample(name, dist.Delta(value, shares, event_dim=np.ndim(value) - batch_rank))
