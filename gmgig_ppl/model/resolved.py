"""A model with every option and size determined. Engines accept only this."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.data.task_covariates import TaskCovariates
from gmgig_ppl.model.covariance_priors import CovariancePrior
from gmgig_ppl.model.extra_predictor import ExtraPredictor
from gmgig_ppl.model.families import FamilySpec
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    INTERCEPT_MULTIPLIER,
    RESIDUAL_MULTIPLIER,
    Hyperprior,
    get_multiplier,
)
from gmgig_ppl.model.responses import Levels, ParameterPrior, ResponseModel
from gmgig_ppl.model.row_factors import VARIANCE_RATE, RowFactorTerm
from gmgig_ppl.model.spec import FeatureIndices, ModelSpec
from gmgig_ppl.model.terms import (
    COMMON,
    COVARIATES,
    SHARED,
    CommonTerm,
    FeatureTerm,
    IndependentTerm,
    InterceptTerm,
    ShrunkTerm,
    Term,
    UnshrunkTerm,
)
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

# The SD of a weak prior, in SDs of the data.
WEAK_PRIOR_SCALE = 10.0
# The prior SD of an intercept or unshrunk coefficient when no data have set its scale.
_UNSCALED_PRIOR_SCALE = 1000.0


@dataclass(frozen=True, eq=False)
class ResolvedHyperparameters:
    """The labels and prior scales that come from the data and are not options of `GMGIG`."""

    tasks: tuple[Hashable, ...]
    features: tuple[Hashable, ...]
    task_scale: np.ndarray  # (d,): the unit of each output
    # One per feature: the prior SD of a common or unshrunk coefficient, per unit of output.
    unshrunk_scale: np.ndarray
    intercept_loc: np.ndarray  # (d,): the prior mean of the linear predictor at the center of X
    intercept_scale: np.ndarray  # (d,): its prior SD around the effects
    covariates: TaskCovariates  # U
    effect_variance: np.ndarray  # (1 + q,): the multiples in `ShrunkTerm`, for m and B
    intercept_effect_variance: np.ndarray  # (1 + q,): of the same effects on the intercept
    # (1 + q,): the loadings of these effects are divided by this, to give them the user's units.
    effect_units: np.ndarray
    # Whether m and B are independent of Ω, with a variance of 1 / Var(xⱼ) times `effect_variance`.
    has_population_prior: bool = False
    feature_center: np.ndarray | None = None  # one per feature; None for the mean of X
    output_sds: np.ndarray | None = None  # (d,), for plots; None if they equal `task_scale`
    hyperpriors: dict[str, Hyperprior] = field(default_factory=dict)  # by site
    has_one_output: bool = False  # whether the tasks are groups that share a family's parameters
    levels: Levels | None = None
    parameter_priors: tuple[ParameterPrior, ...] = ()
    loading_variance_rate: float = VARIANCE_RATE
    # The estimate of Λ, (d, k), where EM starts. It is no part of the prior.
    initial_loadings: np.ndarray | None = None

    @classmethod
    def from_sizes(cls, task_count: int, feature_count: int) -> Self:
        """Return weak priors with no effects, for a model that is called without `resolve`."""
        return cls(
            tasks=tuple(range(task_count)),
            features=tuple(range(feature_count)),
            task_scale=np.ones(task_count),
            unshrunk_scale=np.full(feature_count, _UNSCALED_PRIOR_SCALE),
            intercept_loc=np.zeros(task_count),
            intercept_scale=np.full(task_count, _UNSCALED_PRIOR_SCALE),
            covariates=TaskCovariates.empty(task_count, feature_count),
            effect_variance=np.zeros(1),
            intercept_effect_variance=np.zeros(1),
            effect_units=np.ones(1),
        )

    @property
    def feature_scale(self) -> np.ndarray:
        """The unit of each feature."""
        return WEAK_PRIOR_SCALE / self.unshrunk_scale

    @property
    def covariate_labels(self) -> list[Hashable]:
        """The names of the task features, then those of the components of the mean features."""
        names = self.covariates.names
        component_count = self.covariates.values.shape[1] - len(names)
        return [*names, *(f"mean features {index + 1}" for index in range(component_count))]


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    spec: ModelSpec  # with no unresolved option
    hyperparameters: ResolvedHyperparameters

    @property
    def family(self) -> FamilySpec:
        return self.spec.family

    @property
    def task_count(self) -> int:
        return len(self.hyperparameters.tasks)

    @property
    def rank(self) -> int:
        return self.spec.rank or 0

    @property
    def residual_rank(self) -> int:
        return self.spec.residual_rank or 0

    @cached_property
    def responses(self) -> ResponseModel:
        hyperparameters = self.hyperparameters
        outputs = None if hyperparameters.has_one_output else hyperparameters.tasks
        responses = ResponseModel.from_spec(
            self.family, outputs, hyperparameters.levels, hyperparameters.task_scale
        )
        return replace(responses, priors=hyperparameters.parameter_priors)

    @property
    def row_factor_term(self) -> RowFactorTerm:
        loadings = self.hyperparameters.initial_loadings
        if loadings is not None and loadings.shape[1] != self.residual_rank:
            loadings = None
        return RowFactorTerm(
            self.residual_rank,
            self.hyperparameters.task_scale,
            self.hyperparameters.loading_variance_rate,
            loadings,
        )

    @cached_property
    def extra_predictor(self) -> ExtraPredictor | None:
        if (function := self.spec.extra_predictor) is None:
            return None
        return ExtraPredictor(function, self.task_count, self.spec.has_constant_column)

    @cached_property
    def feature_indices(self) -> FeatureIndices:
        return self.spec.partition_features(self.hyperparameters.features)

    @cached_property
    def covariance_priors(self) -> dict[str, CovariancePrior]:
        """The prior of each covariance, with its size, by site. A tied R has no entry."""
        priors = {}
        for site, prior in self.spec.covariance_priors.items():
            if not prior.is_tied:
                size = len(self.feature_indices.shrunk) if site == "Omega" else self.task_count
                priors[site] = size_covariance_prior(site, prior, size)
        return priors

    @property
    def hyperpriors(self) -> dict[str, Hyperprior]:
        return self.hyperparameters.hyperpriors

    @property
    def feature_center(self) -> np.ndarray | None:
        """The point at which the intercepts' prior applies, (D,), or None for the mean of X."""
        if self.spec.has_separate_intercept:
            return self.hyperparameters.feature_center
        return np.zeros(len(self.hyperparameters.features))

    @property
    def has_population(self) -> bool:
        """Whether the tasks are groups, so that m is the mean of their population."""
        return self.intercept_term.is_pooled or self.hyperparameters.has_population_prior

    @property
    def has_free_intercepts(self) -> bool:
        """Whether the intercepts' prior is weak, and not an estimate of their spread."""
        if self.intercept_term.is_absent:
            return False
        can_estimate_scale = (
            self.hyperparameters.has_population_prior or self.spec.feature_cov.selects_features
        )
        has_fixed_scale = can_estimate_scale and INTERCEPT_MULTIPLIER not in self.hyperpriors
        return has_fixed_scale or not self.intercept_term.is_pooled

    def scale_covariance_priors(self, values: Mapping[str, Array]) -> dict[str, CovariancePrior]:
        """Return `covariance_priors`, given the `values` of the hyperparameters' sites."""
        return {
            site: prior.scale(values[name])
            if (name := COVARIANCE_MULTIPLIERS[site]) in values
            else prior
            for site, prior in self.covariance_priors.items()
        }

    def compute_residual_multiplier(self, values: Mapping[str, Array]) -> Scalar:
        """Return `residual_multiplier`, given the `values` of the hyperparameters' sites."""
        if not self.spec.residual_cov.is_tied:
            return 1.0
        return self.residual_multiplier * get_multiplier(values, RESIDUAL_MULTIPLIER)

    @property
    def random_covariance_sites(self) -> list[str]:
        return [site for site, prior in self.covariance_priors.items() if prior.is_random]

    @property
    def residual_site(self) -> str:
        """The site G in R = residual_multiplier · G."""
        return "Sigma" if self.spec.residual_cov.is_tied else "R"

    @property
    def residual_multiplier(self) -> float:
        """σ² if R is tied to Σ, and otherwise 1."""
        return (self.spec.sigma or 1.0) ** 2

    def compute_loadings(
        self, task_scale: np.ndarray, covariates: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return each known effect's loadings (n, effect size), for tasks (n,) with U (n, q)."""
        units = self.hyperparameters.effect_units
        return {
            SHARED: task_scale[:, None] / units[:1],
            COVARIATES: task_scale[:, None] * covariates / units[1:],
            COMMON: np.ones((len(task_scale), int(bool(self.feature_indices.common)))),
        }

    @cached_property
    def loadings(self) -> dict[str, np.ndarray]:
        """The loadings of the fitted tasks."""
        hyperparameters = self.hyperparameters
        return self.compute_loadings(hyperparameters.task_scale, hyperparameters.covariates.values)

    @cached_property
    def shrunk_term(self) -> ShrunkTerm:
        spec = self.spec
        indices = self.feature_indices
        V_shape = (self.task_count, self.rank)
        Z_shape = (self.rank, len(indices.shrunk))
        try:
            V0 = np.full(V_shape, spec.V0)
            Z0 = np.full(Z_shape, spec.Z0)
        except ValueError:
            raise ValueError(
                f"V0 must have shape {V_shape} and Z0 shape {Z_shape}, got {np.shape(spec.V0)} "
                f"and {np.shape(spec.Z0)}."
            ) from None
        population_scale = None
        if self.hyperparameters.has_population_prior:
            population_scale = 1 / self.hyperparameters.feature_scale[indices.shrunk]
        return ShrunkTerm(
            feature_indices=indices.shrunk,
            loadings=np.hstack([self.loadings[SHARED], self.loadings[COVARIATES]]),
            effect_variance=self.hyperparameters.effect_variance,
            population_scale=population_scale,
            covariate_labels=self.hyperparameters.covariate_labels,
            kappa1=spec.kappa1,
            kappa2=np.full(self.rank, spec.kappa2, float),
            V0=V0,
            Z0=Z0,
            has_all_features=spec.has_only_shrunk_features,
        )

    @cached_property
    def intercept_term(self) -> InterceptTerm:
        return InterceptTerm(
            feature_indices=[],
            loc=self.hyperparameters.intercept_loc,
            scale=self.hyperparameters.intercept_scale * self.spec.has_separate_intercept,
            loadings=self.shrunk_term.loadings,
            effect_variance=self.hyperparameters.intercept_effect_variance,
        )

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms in the order of the columns of θ: the shrunk one first, the intercept last."""
        task_scale = self.hyperparameters.task_scale
        scale = self.hyperparameters.unshrunk_scale
        terms: list[Term] = [self.shrunk_term]
        if common := self.feature_indices.common:
            terms.append(CommonTerm(common, self.task_count, task_scale.max() * scale[common]))
        if unshrunk := self.feature_indices.unshrunk:
            terms.append(UnshrunkTerm(unshrunk, task_scale, scale[unshrunk]))
        return (*terms, self.intercept_term)

    @property
    def feature_terms(self) -> list[FeatureTerm]:
        return [term for term in self.terms if isinstance(term, FeatureTerm)]

    @property
    def independent_terms(self) -> list[IndependentTerm]:
        return [term for term in self.terms if isinstance(term, IndependentTerm)]

    @property
    def feature_order(self) -> np.ndarray:
        """The column of X for each column of θ but the intercept."""
        return np.array([index for term in self.terms for index in term.feature_indices], int)

    def count_site_elements(self) -> dict[str, int]:
        """Return the number of elements in one sample of each of the largest sites."""
        feature_count = len(self.hyperparameters.features)
        counts = {
            "W": self.task_count * (feature_count + 1),
            "V": self.rank * (self.task_count + feature_count),
            "Lambda": self.residual_rank * self.task_count,
        }
        for site in self.random_covariance_sites:
            prior = self.covariance_priors[site]
            counts[site] = (prior.size or 0) ** (1 if prior.is_diagonal else 2)
        return counts

    def copy_for_tracing(self) -> "ResolvedModel":
        """Return a copy with its own arrays.

        JAX caches a NumPy array that it has traced in the precision of that trace, so a model that
        was fitted in float64 could not otherwise be called in float32.
        """
        labels = (self.hyperparameters.tasks, self.hyperparameters.features)
        shared_objects = {id(label_tuple): label_tuple for label_tuple in labels}
        return ResolvedModel(*copy.deepcopy((self.spec, self.hyperparameters), shared_objects))


def size_covariance_prior(site: str, prior: CovariancePrior, size: int) -> CovariancePrior:
    """Return `prior.with_size(size)`, or raise ValueError if the prior has another size."""
    sized_prior = prior.with_size(size)
    if sized_prior.size != size:
        axis = "shrunk features" if site == "Omega" else "tasks"
        raise ValueError(
            f"{COVARIANCE_OPTIONS[site]} has size {sized_prior.size}, but the data have {size} "
            f"{axis}."
        )
    return sized_prior
