"""The prior of a resolved model, as the arrays that the conditionals use."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Self

import numpy as np

from gmgig_ppl.backend import (
    STATIC,
    Array,
    Scalar,
    cached_if_numpy,
    get_array_namespace,
    pytree_dataclass,
)
from gmgig_ppl.inference.coefficient_index import CoefficientIndex
from gmgig_ppl.inference.nonconjugate import get_conjugate_surrogate
from gmgig_ppl.linalg import Covariance, Dense
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import ConjugatePrior
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, Hyperprior, get_multiplier
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.terms import COVARIATES, LATENT, SHARED


@pytree_dataclass
class Prior:
    """Q₀ = Q − K effects have known loadings, and F = P − D columns have independent priors."""

    covariances: dict[str, ConjugatePrior]  # by site; a tied R has no entry
    residual_multiplier: Scalar  # R = residual_multiplier · covariances[residual_site]
    loadings: Array  # (d, Q₀)
    # (Q₀,): the covariance of each effect in the shrunk columns, as a multiple of Ω or else of
    # diag(population_scale²). May be 0.
    effect_variance: Array
    population_scale: Array | None  # (D,)
    independent_effect_scale: Array  # (Q₀, F)
    deviation_scale: Array  # (d, F)
    kappa1: Scalar
    kappa2: Array  # (K,): 0 removes a latent direction
    V0: Array  # (d, K)
    Z0: Array  # (K, D)
    intercept_slopes: Array | None  # γ, (D,)
    # The other fields hold the estimates of these sites. `with_hyperparameters` sets other values.
    hyperpriors: dict[str, Hyperprior]
    covariate_count: int = field(metadata=STATIC)  # q
    # Only the product of the scales of Σ and Ω is identified. This site's multiplier sets it.
    signal_site: str | None = field(metadata=STATIC)
    residual_site: str = field(metadata=STATIC)
    # Whether the likelihood takes R as a `Dense`, even while model selection keeps it diagonal.
    has_dense_residual_cov: bool = field(metadata=STATIC)

    @classmethod
    def from_model(cls, model: ResolvedModel, index: CoefficientIndex) -> Self:
        """A prior that is not conjugate is replaced by a conjugate surrogate."""
        shrunk_term = model.shrunk_term
        known_effect_count = index.get_rows(LATENT).start
        effect_variance = np.zeros(known_effect_count)
        effect_variance[index.get_rows(SHARED, COVARIATES)] = shrunk_term.effect_variance
        effect_scale = np.zeros((known_effect_count, index.column_count))
        for term in model.independent_terms:
            for effect, scale in term.effect_scales.items():
                effect_scale[index.get_rows(effect), index.get_columns(term.name)] = scale
        covariances = {
            site: get_conjugate_surrogate(site, prior)
            for site, prior in model.covariance_priors.items()
        }
        intercept_slopes = None
        if slope_prior := model.hyperpriors.get(hyperpriors.INTERCEPT_SLOPES):
            intercept_slopes = slope_prior.constrain(np.zeros(slope_prior.shape))
        return cls(
            covariances=covariances,
            residual_multiplier=np.array(model.residual_multiplier),
            loadings=np.hstack(list(model.loadings.values())),
            effect_variance=effect_variance,
            population_scale=shrunk_term.population_scale,
            independent_effect_scale=effect_scale[:, shrunk_term.column_count :],
            deviation_scale=np.hstack([term.deviation_scale for term in model.independent_terms]),
            kappa1=np.array(shrunk_term.kappa1),
            kappa2=shrunk_term.kappa2,
            V0=shrunk_term.V0,
            Z0=shrunk_term.Z0,
            intercept_slopes=intercept_slopes,
            hyperpriors=model.hyperpriors,
            covariate_count=len(shrunk_term.effect_variance) - 1,
            signal_site=_find_signal_site(model),
            residual_site=model.residual_site,
            has_dense_residual_cov=not covariances[model.residual_site].is_diagonal,
        )

    @property
    def task_count(self) -> int:
        return len(self.V0)

    @property
    def shrunk_count(self) -> int:
        return self.Z0.shape[1]

    @property
    def rank(self) -> int:
        return len(self.kappa2)

    @property
    def population_count(self) -> int:
        """The number of leading effects that are independent of Ω."""
        return 0 if self.population_scale is None else len(self.effect_variance)

    @cached_if_numpy
    def active_row_mask(self) -> Array:
        """(d + Q,): the rows of z whose shrunk columns have a multiple of Ω as their covariance."""
        xp = get_array_namespace(self.effect_variance, self.kappa2)
        effect_variance = self.effect_variance * (self.population_scale is None)
        return xp.concatenate([np.ones(self.task_count), effect_variance, self.kappa2]) > 0

    def constrain(self, coordinates: Mapping[str, Array]) -> dict[str, Array]:
        """Return the values of the hyperparameters' sites."""
        return {name: self.hyperpriors[name].constrain(coordinates[name]) for name in coordinates}

    def with_hyperparameters(self, values: Mapping[str, Array]) -> Self:
        """Return the prior conditional on these values of the hyperparameters' sites."""
        if not values:
            return self

        def stack_multipliers(shared: Scalar, name: str) -> Array:
            return hyperpriors.stack_effect_multipliers(
                shared,
                get_multiplier(values, name),
                self.covariate_count,
                len(self.effect_variance),
            )

        def scale_last_column(scales: Array, multipliers: Scalar) -> Array:
            is_last = np.arange(scales.shape[1]) == scales.shape[1] - 1
            return scales * get_array_namespace(multipliers).where(is_last, multipliers**0.5, 1)

        shared = get_multiplier(values, hyperpriors.SHARED_MULTIPLIER)
        residual = get_multiplier(values, hyperpriors.RESIDUAL_MULTIPLIER)
        return replace(
            self,
            covariances={
                site: prior.scale(values[name])
                if (name := COVARIANCE_MULTIPLIERS[site]) in values
                else prior
                for site, prior in self.covariances.items()
            },
            residual_multiplier=self.residual_multiplier
            * (1 if "R" in self.covariances else residual),
            effect_variance=self.effect_variance
            * stack_multipliers(shared, hyperpriors.COVARIATE_MULTIPLIER),
            independent_effect_scale=scale_last_column(
                self.independent_effect_scale,
                stack_multipliers(1.0, hyperpriors.INTERCEPT_EFFECT_MULTIPLIER)[:, None],
            ),
            deviation_scale=scale_last_column(
                self.deviation_scale, get_multiplier(values, hyperpriors.INTERCEPT_MULTIPLIER)
            ),
            kappa2=self.kappa2 * get_multiplier(values, hyperpriors.LATENT_MULTIPLIER),
            intercept_slopes=values.get(hyperpriors.INTERCEPT_SLOPES, self.intercept_slopes),
        )

    def complete_covariances(self, covariances: dict[str, Covariance]) -> dict[str, Covariance]:
        """Return `covariances` with this prior's value for each that only a multiplier changes."""
        fixed = {
            site: prior.reference
            for site, prior in self.covariances.items()
            if not prior.is_random and COVARIANCE_MULTIPLIERS[site] in self.hyperpriors
        }
        return covariances | fixed

    def with_covariance(self, site: str, prior: ConjugatePrior) -> Self:
        return replace(self, covariances=self.covariances | {site: prior})

    def get_residual_covariance(self, covariances: dict[str, Covariance]) -> Covariance:
        """Return R, given the value of each covariance site."""
        residual_cov = covariances[self.residual_site]
        # A separate R has the multiplier 1. Returning the same object keeps its cached factors.
        if self.residual_site != "R":
            residual_cov = residual_cov.scale(self.residual_multiplier)
        return Dense.from_covariance(residual_cov) if self.has_dense_residual_cov else residual_cov

    def build_effect_scale(self, latent_scale: Array) -> Array:
        """Return the scale of each entry of C, (Q, P), with `latent_scale` (K,) for Z's rows."""
        xp = get_array_namespace(self.effect_variance, self.independent_effect_scale, latent_scale)
        column_scale = np.ones(self.shrunk_count)
        known_column_scale = (
            column_scale if self.population_scale is None else self.population_scale
        )
        known_scale = _compute_root(self.effect_variance)[:, None] * known_column_scale
        latent_zeros = np.zeros((self.rank, self.deviation_scale.shape[1]))
        independent_scale = xp.concatenate([self.independent_effect_scale, latent_zeros])
        shrunk_scale = xp.concatenate([known_scale, latent_scale[:, None] * column_scale])
        return xp.concatenate([shrunk_scale, independent_scale], 1)


def _compute_root(variances: Array) -> Array:
    """Return the square root, with a gradient of 0 at a variance of 0."""
    xp = get_array_namespace(variances)
    return xp.where(variances > 0, xp.where(variances > 0, variances, 1) ** 0.5, 0)


def _find_signal_site(model: ResolvedModel) -> str | None:
    if COVARIANCE_MULTIPLIERS["Omega"] in model.hyperpriors:
        return "Omega"
    # The scale of Σ also affects R if σ is fixed, and the mean of W if V₀ or Z₀ is not 0.
    has_fixed_sigma = model.spec.residual_cov.is_tied and (
        hyperpriors.RESIDUAL_MULTIPLIER not in model.hyperpriors
    )
    is_coupled = has_fixed_sigma or model.spec.has_latent_mean
    return (
        "Sigma" if COVARIANCE_MULTIPLIERS["Sigma"] in model.hyperpriors and not is_coupled else None
    )
