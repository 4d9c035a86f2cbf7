"""Changes of variables under which EM's solution is approximately standard normal.

SVI and the samplers work in these coordinates. Each transform returns the log of the absolute
determinant of its Jacobian, so it changes the efficiency of an engine and not its target.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.extra_predictor.solution import ExtraPredictorSolution
from gmgig_ppl.inference.likelihoods.base import SiteEstimate
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.linalg import Dense
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, InverseWishartPrior
from gmgig_ppl.model.covariance_priors.custom import CORRELATION_SUPPORTS
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, SlopePrior
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.tracing import CHOLESKY_SUFFIX, trace_at_prior_median

_MIN_SHARE = 1e-12


class CoefficientTransform(NamedTuple):
    """Maps coordinates (d + Q, P) to θ and the effects C, through z = mean + S · coordinates."""

    prior: CoefficientPrior
    covariance: CoefficientCovariance
    mean: Array

    @classmethod
    def from_em_result(cls, result: EMResult) -> Self:
        """Return the transform under which EM's q(θ, C) is standard normal."""
        return cls(result.coefficient_prior, result.build_guide_covariance(), result.info.z)

    def compute_z(self, coordinates: Array) -> Array:
        return self.mean + self.covariance.apply_factor(coordinates)

    def __call__(self, coordinates: Array) -> tuple[Array, Array, Array]:
        """Return θ, C and the log Jacobian determinant.

        The model does not use the entries of z with scale 0. Their standard normal log density is
        added to the determinant, so that the distribution of the coordinates is proper.
        """
        traced = jax.tree.map(jnp.asarray, self)
        transform = traced.prior.transform
        D = transform.feature_factor.size
        z = traced.compute_z(coordinates)
        scales = transform.entry_scales
        is_used = scales > 0
        entry_terms = jnp.where(is_used, jnp.log(scales), -(z**2 + np.log(2 * np.pi)) / 2)
        row_log_det = transform.task_factor.log_det()
        row_log_det += linalg.log_det_triangular(traced.prior.latent.factor)
        d = transform.task_factor.size
        row_count = d + (is_used[d:, :D] & ~transform.is_population_effect).any(1).sum()
        log_det = (
            traced.covariance.compute_factor_log_det()
            + entry_terms.sum()
            + D * row_log_det
            + row_count * transform.feature_factor.log_det()
        )
        return traced.prior.compute_theta(z), traced.prior.compute_effects(z), log_det


def transform_loadings(result: EMResult, coordinates: Array) -> tuple[Array, Array]:
    """Return V and the log Jacobian determinant, for coordinates (d, K)."""
    d, K = coordinates.shape
    row_factor = result.coefficient_prior.transform.task_factor
    column_factor = Dense(result.state.V_cov).cholesky()
    V = result.state.V + column_factor.transform_rows(row_factor @ coordinates)
    return V, K * row_factor.log_det() + d * column_factor.log_det()


def scale_features(
    result: EMResult, variances: Array, theta: Array, effects: Array
) -> tuple[Array, Array, Array]:
    """Scale each feature's coefficients from EM's Ω to diag(`variances`), by their posterior SD.

    With the information a, the posterior variance is ω / (1 + aω). It follows a small ω and is
    constant in a large one, so neither has a funnel.

    Returns:
        θ, C and the log Jacobian determinant.
    """
    _, count, prior_dominated_count = result.info.statistics["Omega"]
    prior_shares = np.clip(prior_dominated_count / count, _MIN_SHARE, 1 - _MIN_SHARE)
    ratios = variances / result.info.effective_covariances["Omega"].diagonal()
    log_sds = -jnp.log(prior_shares / ratios + (1 - prior_shares)) / 2
    d, P = theta.shape
    log_scales = jnp.outer(result.prior.active_row_mask, jnp.pad(log_sds, (0, P - len(log_sds))))
    return theta * jnp.exp(log_scales[:d]), effects * jnp.exp(log_scales[d:]), log_scales.sum()


class SiteTransform(ABC):
    """Maps unconstrained coordinates, which are 0 at a reference value, to a site's support."""

    @property
    def batch_rank(self) -> int:
        """The number of the site's axes that are not part of an event, such as a plate's."""
        return 0

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the coordinates."""

    @abstractmethod
    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        """Return the site's value and the log Jacobian determinant."""

    @abstractmethod
    def invert(self, value: Array) -> Array:
        """Return the coordinates of a value of the site."""

    def apply_given(self, coordinates: Array, sites: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the result of a call, given the values of the sites that precede this one."""
        return self(coordinates)

    def invert_given(self, value: Array, sites: Mapping[str, Array]) -> Array:
        """Invert `apply_given`."""
        return self.invert(value)


@dataclass(frozen=True, eq=False)
class _CoupledTransform(SiteTransform):
    """A covariance that is multiplied by (multiplier / reference) to a power."""

    base: SiteTransform
    multiplier_site: str
    reference: Array
    power: Scalar  # for a diagonal, optionally one per entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        return self.base(coordinates)

    def apply_given(self, coordinates: Array, sites: Mapping[str, Array]) -> tuple[Array, Array]:
        value, log_det = self(coordinates)
        log_factor = self.power * jnp.log(sites[self.multiplier_site] / self.reference)
        return value * jnp.exp(log_factor), log_det + (log_factor * np.ones(self.shape)).sum()

    def invert(self, value: Array) -> Array:
        return self.base.invert(value)

    def invert_given(self, value: Array, sites: Mapping[str, Array]) -> Array:
        return self.invert(value / (sites[self.multiplier_site] / self.reference) ** self.power)


@dataclass(frozen=True, eq=False)
class _CovarianceTransform(SiteTransform):
    """G = (L T)(L T)ᵀ, for the reference value L Lᵀ and a lower triangular T near I."""

    reference_factor: Array
    step_size: float

    @property
    def shape(self) -> tuple[int, ...]:
        p = len(self.reference_factor)
        return (p * (p + 1) // 2,)

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        p = len(self.reference_factor)
        scaled = self.step_size * coordinates  # the last p entries are log diag(T)
        factor = self.reference_factor @ biject_to(constraints.lower_cholesky)(scaled)
        log_det = (
            coordinates.size * np.log(self.step_size)
            + p * np.log(2)
            + (p + 1) * linalg.log_det_triangular(self.reference_factor)
            + (p + 1 - np.arange(p)) @ scaled[-p:]
        )
        return factor @ factor.T, log_det

    def invert(self, value: Array) -> Array:
        factor = jnp.linalg.solve(self.reference_factor, jnp.linalg.cholesky(value))
        return biject_to(constraints.lower_cholesky).inv(factor) / self.step_size


@dataclass(frozen=True, eq=False)
class _BijectionTransform(SiteTransform):
    """An affine map, followed by NumPyro's bijection to the support."""

    support: constraints.Constraint
    origin: np.ndarray
    step_size: Scalar
    batch_shape: tuple[int, ...] = ()

    @property
    def batch_rank(self) -> int:
        return len(self.batch_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.origin.shape

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        bijection = biject_to(self.support)
        unconstrained = self.origin + self.step_size * coordinates
        value = bijection(unconstrained)
        affine_log_det = np.log(np.broadcast_to(self.step_size, self.shape)).sum()
        return value, affine_log_det + bijection.log_abs_det_jacobian(unconstrained, value).sum()

    def invert(self, value: Array) -> Array:
        return (biject_to(self.support).inv(value) - self.origin) / self.step_size


@dataclass(frozen=True, eq=False)
class _ExtraSiteTransform(SiteTransform):
    """A site of the extra predictor, standardized given the sites that it declares earlier."""

    solution: ExtraPredictorSolution
    name: str

    @property
    def batch_rank(self) -> int:
        return self.solution.sites.batch_ranks[self.name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.solution.sites.shapes[self.name]

    def __call__(self, coordinates: Array) -> tuple[Array, Array]:
        return self.apply_given(coordinates, self.solution.reference_sites)

    def invert(self, value: Array) -> Array:
        return self.invert_given(value, self.solution.reference_sites)

    def apply_given(self, coordinates: Array, sites: Mapping[str, Array]) -> tuple[Array, Array]:
        bijection, mean, factor = self.solution.compute_conditional(self.name, sites)
        unconstrained = (mean + factor @ coordinates.ravel()).reshape(self.shape)
        value = bijection(unconstrained)
        log_det = bijection.log_abs_det_jacobian(unconstrained, value).sum()
        return value, log_det + linalg.log_det_triangular(factor)

    def invert_given(self, value: Array, sites: Mapping[str, Array]) -> Array:
        bijection, mean, factor = self.solution.compute_conditional(self.name, sites)
        return (np.linalg.inv(factor) @ (bijection.inv(value).ravel() - mean)).reshape(self.shape)


def build_site_transform(
    support: constraints.Constraint, reference_value: Array, count: Scalar
) -> SiteTransform:
    """Return a transform whose unit is about the posterior SD after `count` observations."""
    if support is constraints.positive_definite:
        step_size = float(np.max(count) + 1.0) ** -0.5
        return _CovarianceTransform(np.linalg.cholesky(reference_value), step_size)
    with jax.ensure_compile_time_eval():
        origin = np.asarray(biject_to(support).inv(reference_value))
    count = count if np.shape(count) == origin.shape else np.max(count)
    return _BijectionTransform(support, origin, (1.0 + count / 2) ** -0.5)


def build_site_transforms(
    model: ResolvedModel,
    result: EMResult,
    covariance_sites: Iterable[str],
    hyperparameter_sites: Iterable[str],
) -> dict[str, SiteTransform]:
    """Return a transform for these sites, for the likelihood's, and for the user's own."""
    counts = result.problem.count_vectors()
    transforms = {
        name: _build_hyperparameter_transform(result, name) for name in hyperparameter_sites
    }
    for site in covariance_sites:
        _, latent_sites = trace_at_prior_median(
            partial(model.covariance_priors[site].sample_site, site)
        )
        for name, (distribution, median) in latent_sites.items():
            if name.removesuffix(CHOLESKY_SUFFIX) != site:
                transforms[name] = _build_user_site_transform(distribution, median)
                continue
            covariance = result.info.effective_covariances[site]
            if distribution.support in CORRELATION_SUPPORTS:
                covariance = Dense(covariance.to_correlation())
            value = covariance.to_array() if name == site else covariance.cholesky().to_dense()
            transform = build_site_transform(distribution.support, value, counts[site])
            transforms[name] = _couple_with_multipliers(transform, result, site, transforms.keys())
    for name, (distribution, median) in model.family.latent_sites.items():
        transforms[name] = _build_user_site_transform(distribution, median)
    for name, estimate in result.likelihood_estimates.sites.items():
        transforms[name] = _build_estimate_transform(estimate)
    if solution := result.extra_predictor:
        transforms |= {name: _ExtraSiteTransform(solution, name) for name in solution.sites.shapes}
    return transforms


def _build_estimate_transform(estimate: SiteEstimate) -> SiteTransform:
    value, sd, is_positive, batch_rank = estimate
    support = constraints.positive if is_positive else constraints.real
    origin = np.log(value) if is_positive else np.array(value)
    return _BijectionTransform(support, origin, np.array(sd), value.shape[:batch_rank])


def _build_user_site_transform(distribution: Distribution, median: Array) -> SiteTransform:
    with jax.ensure_compile_time_eval():
        origin = np.asarray(biject_to(distribution.support).inv(median))
    return _BijectionTransform(distribution.support, origin, 1.0, distribution.batch_shape)


def _build_hyperparameter_transform(result: EMResult, name: str) -> SiteTransform:
    hyperprior = result.problem.prior.hyperpriors[name]
    value = np.asarray(result.hyperparameters[name])
    count = result.problem.prior.task_count
    if isinstance(hyperprior, SlopePrior):
        return _BijectionTransform(constraints.real, value, hyperprior.scale / count**0.5)
    return build_site_transform(constraints.positive, value, count)


def _couple_with_multipliers(
    transform: SiteTransform, result: EMResult, site: str, multipliers: Collection[str]
) -> SiteTransform:
    """Return `transform` times the posterior regression of the covariance on a multiplier."""
    prior = result.problem.prior.covariances[site]
    _, count, prior_dominated_count = result.info.statistics[site]
    data_dof = np.maximum(count - prior_dominated_count, 0)
    name = COVARIANCE_MULTIPLIERS[site]
    if isinstance(prior, BetaPrimePrior) and COVARIANCE_MULTIPLIERS["Sigma"] in multipliers:
        # Where the data determine Σ ⊗ Ω, one factor falls as the other rises.
        name = COVARIANCE_MULTIPLIERS["Sigma"]
        power = -data_dof / (data_dof + 2 * prior.a * prior.b / (prior.a + prior.b))
    elif isinstance(prior, InverseWishartPrior) and name in multipliers:
        # Where the prior determines a covariance, it follows the prior's center.
        power = prior.dof / (prior.dof + (data_dof if prior.is_diagonal else np.mean(data_dof)))
    else:
        return transform
    return _CoupledTransform(transform, name, result.hyperparameters[name], power)


def apply_site_transforms(
    transforms: dict[str, SiteTransform], coordinates: dict[str, Array]
) -> tuple[dict[str, Array], Scalar]:
    """Return each site's value, and the total log Jacobian determinant."""
    sites: dict[str, Array] = {}
    total_log_det: Scalar = 0.0
    for name, transform in transforms.items():
        sites[name], log_det = transform.apply_given(coordinates[name], sites)
        total_log_det = total_log_det + log_det
    return sites, total_log_det
