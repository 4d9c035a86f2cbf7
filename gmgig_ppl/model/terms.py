"""The terms of the linear predictor. Each is one block of columns of the coefficients θ.

    θ[:, term] = Σ_effects loadings(effect) @ C[effect, term] + deviations[:, term]

An effect is a block of rows of C that all tasks share. A term states the prior scales of its part
of C and of its deviations, the sample sites that hold them, and how NumPyro samples those sites.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.distributions.matrix_normal import sample_matrix_normal
from gmgig_ppl.linalg import Covariance, DiagonalFactor
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.coefficient_prior import sample_coefficients
from gmgig_ppl.model.covariance_priors import FixedCovariance
from gmgig_ppl.model.formatting import Table, format_array, format_diagonal
from gmgig_ppl.model.hyperpriors import get_multiplier

# The effects, in the order of the rows of C. The loadings of all but the last are known.
SHARED = "shared"  # m, with loadings 1 in the units of each output
COVARIATES = "covariates"  # B, with loadings U in the units of each output
COMMON = "common"  # coefficients that are equal in all tasks, with loadings 1
LATENT = "latent"  # Z, with loadings V


class CoefficientSite(NamedTuple):
    """A sample site that is a block of θ or of C."""

    name: str
    # The adjacent effects whose rows of C the site holds. With none, it holds rows of θ.
    effects: tuple[str, ...]
    # The ArviZ dimension of each axis. An axis with None has length 1, and the site omits it.
    row_dimension: str | None
    column_dimension: str | None


class PriorContext(NamedTuple):
    """The values in a NumPyro model that the prior of a term depends on."""

    task_cov: Covariance  # Σ
    feature_cov: Covariance  # Ω
    hyperparameters: Mapping[str, Array]  # by site


class TermSample(NamedTuple):
    coefficients: Array  # (d, width)
    intercept_shift: Scalar = 0.0  # (d,): what they add to the prior mean of the intercepts


@dataclass(frozen=True, eq=False)
class Term(ABC):
    name: ClassVar[str]

    feature_indices: list[int]  # the columns of X

    @property
    def column_count(self) -> int:
        return len(self.feature_indices)

    @abstractmethod
    def list_sites(self) -> list[CoefficientSite]:
        """Return the sites that hold this term's part of θ and C, other than `W` and `mu`."""

    @abstractmethod
    def describe(self, features: tuple[Hashable, ...]) -> Table:
        """Return this term's lines of the printed model."""


class FeatureTerm(Term):
    """A term whose columns of θ are columns of W."""

    @abstractmethod
    def sample_coefficients(self, context: PriorContext) -> TermSample:
        """Declare the sites in a NumPyro model."""


class IndependentTerm(Term):
    """A term whose effects and deviations have independent normal priors, without Σ or Ω."""

    @property
    @abstractmethod
    def deviation_scale(self) -> np.ndarray:
        """The prior SD of each task's deviation, (d, width)."""

    @abstractmethod
    def get_new_task_scale(self, task_scale: float) -> np.ndarray:
        """Return the prior SD of the deviation of a new task with this unit of output, (width,)."""

    @property
    def effect_scales(self) -> dict[str, np.ndarray]:
        """The prior SDs in C, (effect size, width), for each effect that the term has."""
        return {}


@dataclass(frozen=True, eq=False)
class ShrunkTerm(FeatureTerm):
    """W ~ N(1mᵀ + UB + VZ, Σ ⊗ Ω). Each row of Z has a multiple of Ω as its covariance.

    So do the rows of m and B, unless `population_scale` gives them a diagonal one of their own.
    """

    name = "shrunk"

    loadings: np.ndarray  # (d, 1 + q): [1, U] in the units of each output
    effect_variance: np.ndarray  # (1 + q,): the multiples for m and B; 0 removes a row
    population_scale: np.ndarray | None  # (D,): the root of that diagonal
    covariate_labels: list[Hashable]
    kappa1: float
    kappa2: np.ndarray  # (K,)
    V0: np.ndarray  # (d, K)
    Z0: np.ndarray  # (K, D)
    # Whether the term has every feature. Then its site is `W` itself, and otherwise `W_shrunk`.
    has_all_features: bool

    @property
    def rank(self) -> int:
        return len(self.kappa2)

    @property
    def has_shared_mean(self) -> bool:
        return bool(self.effect_variance[0] > 0)

    @property
    def has_covariates(self) -> bool:
        return bool(self.effect_variance[1:].any())

    def list_sites(self) -> list[CoefficientSite]:
        sites = []
        if self.has_shared_mean:
            sites.append(CoefficientSite("m", (SHARED,), "shared", "shrunk_feature"))
        if self.has_covariates:
            sites.append(CoefficientSite("B", (COVARIATES,), "covariate", "shrunk_feature"))
        if self.rank:
            sites.append(CoefficientSite("Z", (LATENT,), "rank", "shrunk_feature"))
        if (self.column_count or self.rank) and not self.has_all_features:
            sites.append(CoefficientSite("W_shrunk", (), "fitted_task", "shrunk_feature"))
        return sites

    def sample_coefficients(self, context: PriorContext) -> TermSample:
        task_cov, feature_cov, hyperparameters = context
        effect_factor = feature_cov.cholesky()
        if self.population_scale is not None:
            effect_factor = DiagonalFactor(self.population_scale)

        def sample_effect(site: str, multiplier: str, variances: np.ndarray) -> Array:
            scales = (variances * get_multiplier(hyperparameters, multiplier)) ** 0.5
            return sample_matrix_normal(site, 0.0, DiagonalFactor(scales), effect_factor)

        known_mean = jnp.zeros((task_cov.size, self.column_count))
        if self.has_shared_mean:
            m = sample_effect("m", hyperpriors.SHARED_MULTIPLIER, self.effect_variance[:1])
            known_mean += self.loadings[:, :1] @ m
        if self.has_covariates:
            B = sample_effect("B", hyperpriors.COVARIATE_MULTIPLIER, self.effect_variance[1:])
            known_mean += self.loadings[:, 1:] @ B
        if not (self.has_all_features or self.column_count or self.rank):
            return TermSample(known_mean)
        W = sample_coefficients(
            "W" if self.has_all_features else "W_shrunk",
            *known_mean.shape,
            rank=self.rank,
            task_cov=FixedCovariance(task_cov),
            feature_cov=FixedCovariance(feature_cov),
            mean=known_mean,
            kappa1=self.kappa1,
            kappa2=self.kappa2 * get_multiplier(hyperparameters, hyperpriors.LATENT_MULTIPLIER),
            V0=self.V0,
            Z0=self.Z0,
            prefix="",
        )
        if hyperpriors.INTERCEPT_SLOPES not in hyperparameters:
            return TermSample(W)
        return TermSample(W, (W - known_mean) @ hyperparameters[hyperpriors.INTERCEPT_SLOPES])

    def describe(self, features: tuple[Hashable, ...]) -> Table:
        table = []
        summands = []
        shape = "Omega"
        if self.population_scale is not None:
            shape = format_diagonal(self.population_scale**2)
        if self.has_shared_mean:
            summands.append("m")
            table.append(("m", f"~ Normal(0, {format_array(self.effect_variance[0])} ⊗ {shape})"))
        if self.has_covariates:
            summands.append("U B")
            variances = format_array(self.effect_variance[1:])
            labels = format_labels(self.covariate_labels)
            table.append(("B", f"~ Normal(0, {variances} ⊗ {shape}), for {labels}"))
        table.append(("rank", str(self.rank)))
        if self.rank:
            summands.append("V Z")
            table += describe_latent_effects(
                self.V0, self.Z0, self.kappa1, format_array(self.kappa2)
            )
        return [*table, ("W", f"~ Normal({' + '.join(summands) or 0}, Sigma ⊗ Omega)")]


@dataclass(frozen=True, eq=False)
class CommonTerm(FeatureTerm, IndependentTerm):
    """Features with one coefficient for all tasks."""

    name = "common"

    task_count: int
    scale: np.ndarray  # (width,): the prior SD of each coefficient

    @property
    def deviation_scale(self) -> np.ndarray:
        return np.zeros((self.task_count, self.column_count))

    def get_new_task_scale(self, task_scale: float) -> np.ndarray:
        return np.zeros(self.column_count)

    @property
    def effect_scales(self) -> dict[str, np.ndarray]:
        return {COMMON: self.scale[None]}

    def list_sites(self) -> list[CoefficientSite]:
        return [CoefficientSite("W_common", (COMMON,), None, "common_feature")]

    def sample_coefficients(self, context: PriorContext) -> TermSample:
        coefficients = _sample_normal("W_common", 0.0, self.scale)
        return TermSample(jnp.tile(coefficients, (self.task_count, 1)))

    def describe(self, features: tuple[Hashable, ...]) -> Table:
        return [("common", format_labels([features[index] for index in self.feature_indices]))]


@dataclass(frozen=True, eq=False)
class UnshrunkTerm(FeatureTerm, IndependentTerm):
    """Features with an independent, weakly constrained coefficient in each task."""

    name = "unshrunk"

    task_scale: np.ndarray  # (d,): the unit of each output
    scale: np.ndarray  # (width,): the prior SD of each coefficient per unit of output

    @property
    def deviation_scale(self) -> np.ndarray:
        return np.outer(self.task_scale, self.scale)

    def get_new_task_scale(self, task_scale: float) -> np.ndarray:
        return task_scale * self.scale

    def list_sites(self) -> list[CoefficientSite]:
        return [CoefficientSite("W_unshrunk", (), "fitted_task", "unshrunk_feature")]

    def sample_coefficients(self, context: PriorContext) -> TermSample:
        return TermSample(_sample_normal("W_unshrunk", 0.0, self.deviation_scale))

    def describe(self, features: tuple[Hashable, ...]) -> Table:
        return [("unshrunk", format_labels([features[index] for index in self.feature_indices]))]


@dataclass(frozen=True, eq=False)
class InterceptTerm(IndependentTerm):
    """The centered intercept: a task's linear predictor at the center of X, minus `loc`.

    The prior is on the centered intercept, so that the model is invariant to the origin of X.
    """

    name = "intercept"

    loc: np.ndarray  # (d,)
    scale: np.ndarray  # (d,)
    loadings: np.ndarray  # (d, 1 + q), as in `ShrunkTerm`
    effect_variance: np.ndarray  # (1 + q,): all 0 unless the intercepts are pooled

    @property
    def column_count(self) -> int:
        return 1

    @property
    def is_absent(self) -> bool:
        """Whether μ = 0."""
        return not self.scale.any()

    @property
    def is_pooled(self) -> bool:
        return bool(self.effect_variance.any())

    @property
    def deviation_scale(self) -> np.ndarray:
        return self.scale[:, None]

    def get_new_task_scale(self, task_scale: float) -> np.ndarray:
        return np.zeros(1)  # it depends on the slopes, so `TaskVariation` includes it

    @property
    def effect_scales(self) -> dict[str, np.ndarray]:
        scales = self.effect_variance[:, None] ** 0.5
        return {SHARED: scales[:1], COVARIATES: scales[1:]}

    def list_sites(self) -> list[CoefficientSite]:
        if not self.is_pooled:
            return []
        return [CoefficientSite("mu_effects", (SHARED, COVARIATES), "effect", None)]

    def sample_intercept(self, shift: Array, hyperparameters: Mapping[str, Array]) -> Array:
        """Declare μ in a NumPyro model. `shift` (d,) is what W adds to its prior mean."""
        if self.is_absent:
            return numpyro.deterministic("mu", jnp.zeros(len(self.loc)))
        loc = self.loc + shift
        if self.is_pooled:
            q = len(self.effect_variance) - 1
            multiplier = get_multiplier(hyperparameters, hyperpriors.INTERCEPT_EFFECT_MULTIPLIER)
            multipliers = hyperpriors.stack_effect_multipliers(1.0, multiplier, q, 1 + q)
            scales = (self.effect_variance * multipliers) ** 0.5
            loc = loc + self.loadings @ _sample_normal("mu_effects", 0.0, scales)
        multiplier = get_multiplier(hyperparameters, hyperpriors.INTERCEPT_MULTIPLIER)
        return _sample_normal("mu", loc, self.scale * multiplier**0.5)

    def describe(self, features: tuple[Hashable, ...]) -> Table:
        if self.is_absent:
            return [("mu", "= 0")]
        loc = "population mean" if self.is_pooled else format_array(self.loc)
        scale = format_array(self.scale)
        return [("mu", f"~ Normal(loc={loc}, scale={scale}) at the center of X")]


def describe_latent_effects(
    V0: float | np.ndarray, Z0: float | np.ndarray, kappa1: float, kappa2: str
) -> Table:
    def format_mean(mean: float | np.ndarray) -> str:
        return format_array(np.ravel(mean)) if np.size(mean) else "0"

    return [
        ("V", f"~ Normal({format_mean(V0)}, Sigma ⊗ kappa1), kappa1 = {kappa1:g}"),
        ("Z", f"~ Normal({format_mean(Z0)}, kappa2 ⊗ Omega), kappa2 = {kappa2}"),
    ]


def _sample_normal(site: str, loc: Scalar, scale: Array) -> Array:
    return numpyro.sample(site, dist.Normal(loc, scale).to_event(scale.ndim))
