"""The model's specification: its options, parsed and validated, with no reference to any data."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.labels import locate_features
from gmgig_ppl.data.validation import validate_integer
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import (
    CovariancePrior,
    IsotropicFixedCovariance,
    TiedCovariance,
    UnresolvedPrior,
    parse_covariance_prior,
)
from gmgig_ppl.model.extra_predictor import ExtraPredictorFunction
from gmgig_ppl.model.families import FamilySpec, parse_family
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

# The options that may be an array, with its number of dimensions and the axis of length `rank`.
_RANK_AXES = {"kappa2": (1, 0), "V0": (2, 1), "Z0": (2, 0)}
_SIGNED_OPTIONS = ("V0", "Z0")
_INTERCEPTS = ("auto", "none", "coefficient")


class FeatureIndices(NamedTuple):
    shrunk: list[int]
    common: list[int]
    unshrunk: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSpec:
    """The options of `GMGIG`, under the same names. None means that the data determine a value."""

    rank: int | None
    task_cov: CovariancePrior
    feature_cov: CovariancePrior
    residual_cov: CovariancePrior
    residual_rank: int | None
    likelihood: FamilySpec
    shared_mean: bool | None
    mean_features: bool | None
    common: tuple[Hashable, ...]
    unshrunk: tuple[Hashable, ...]
    kappa1: float
    kappa2: float | np.ndarray | None
    sigma: float | None
    V0: float | np.ndarray
    Z0: float | np.ndarray
    prior_strength: float | None
    mean_field: bool
    intercept: str
    extra_predictor: ExtraPredictorFunction | None

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """Parse a value for every option. An invalid one raises an error that names it."""
        parsed: dict = {"likelihood": parse_family(options["likelihood"])}
        rank = None if options["rank"] is None else validate_integer("rank", options["rank"], 0)
        parsed["rank"] = rank
        for name in COVARIANCE_OPTIONS.values():
            parsed[name] = parse_covariance_prior(name, options[name])
        for name in ("kappa1", "V0", "Z0"):
            parsed[name] = _parse_numbers(name, options[name], rank)
        for name in ("kappa2", "sigma", "prior_strength"):
            value = options[name]
            parsed[name] = None if value is None else _parse_numbers(name, value, rank)
        for name in ("shared_mean", "mean_features", "mean_field"):
            parsed[name] = _parse_flag(name, options[name])
        for name in ("common", "unshrunk"):
            parsed[name] = tuple(np.atleast_1d(np.asarray(options[name], object)))
        parsed["residual_cov"] = _reconcile_residual_prior(
            parsed["likelihood"], parsed["residual_cov"], parsed["sigma"]
        )
        parsed["residual_rank"] = _parse_residual_rank(options, parsed["residual_cov"])
        parsed["intercept"] = _parse_intercept(options["intercept"], parsed["mean_features"])
        function = parsed["extra_predictor"] = options["extra_predictor"]
        if not (function is None or callable(function)):
            raise TypeError(
                f"extra_predictor must be a function of X, got a {type(function).__name__}. Pass "
                "known values as fit(..., offset=)."
            )
        return cls(**parsed)

    def to_options(self) -> dict:
        """Invert `from_options`."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in ("likelihood", *COVARIANCE_OPTIONS.values()):
            options[name] = options[name].option
        return options

    @property
    def family(self) -> FamilySpec:
        return self.likelihood

    @property
    def has_separate_intercept(self) -> bool:
        """Whether the model has μ."""
        return self.intercept == "auto"

    @property
    def has_constant_column(self) -> bool:
        """Whether X gets a last column of ones, whose coefficients are the intercepts."""
        return self.intercept == "coefficient"

    @property
    def has_only_shrunk_features(self) -> bool:
        return not (self.common or self.unshrunk)

    @property
    def has_latent_mean(self) -> bool:
        return bool(np.any(self.V0) or np.any(self.Z0))

    @property
    def covariance_priors(self) -> dict[str, CovariancePrior]:
        """The priors of Σ, Ω and R, by site."""
        return {site: getattr(self, name) for site, name in COVARIANCE_OPTIONS.items()}

    def list_unresolved_options(self, has_hyperparameters: bool) -> list[str]:
        """Return the options that need data, with or without `ResolvedHyperparameters`."""
        is_unresolved = {
            **{name: getattr(self, name).is_unresolved for name in COVARIANCE_OPTIONS.values()},
            "rank": self.rank is None,
            # A model that was never resolved can be called without row factors.
            "residual_rank": self.residual_rank is None and has_hyperparameters,
            "likelihood": self.family.has_levels and not has_hyperparameters,
            "kappa2": self.kappa2 is None and self.rank != 0,
            "sigma": self.sigma is None and self.residual_cov.is_tied,
            "shared_mean": self.shared_mean is not False and not has_hyperparameters,
            "mean_features": self.mean_features is not False and not has_hyperparameters,
        }
        return [name for name, unresolved in is_unresolved.items() if unresolved]

    def partition_features(self, features: tuple[Hashable, ...]) -> FeatureIndices:
        common = locate_features("common", self.common, features)
        unshrunk = locate_features("unshrunk", self.unshrunk, features)
        if overlap := set(common) & set(unshrunk):
            raise ValueError(
                f"The feature {features[min(overlap)]!r} cannot be both common and unshrunk."
            )
        excluded = {*common, *unshrunk}
        shrunk = [index for index in range(len(features)) if index not in excluded]
        return FeatureIndices(shrunk, common, unshrunk)

    def list_invalidated_options(self, changes: Mapping[str, object]) -> list[str]:
        """Return the options that `changes` make unresolved, unless `changes` sets them too."""
        return [
            name
            for dependency in _DEPENDENCIES
            if dependency.option in changes and dependency.applies(self, changes[dependency.option])
            for name in dependency.invalidates
        ]


class _Dependency(NamedTuple):
    """A change of `option` invalidates other options if `applies(spec, new_value)`."""

    option: str
    invalidates: tuple[str, ...]
    applies: Callable[[ModelSpec, object], bool]


def _changes_scale(spec: ModelSpec, likelihood: object) -> bool:
    family = parse_family(likelihood)
    return (family.has_scale, family.has_units) != (spec.family.has_scale, spec.family.has_units)


def _changes_correlations(spec: ModelSpec, residual_cov: object) -> bool:
    prior = parse_covariance_prior("residual_cov", residual_cov)
    return prior.is_unresolved or (bool(spec.residual_rank) and not prior.is_diagonal)


_DEPENDENCIES = (
    _Dependency(
        "rank",
        ("kappa2",),
        lambda spec, rank: rank != spec.rank and isinstance(spec.kappa2, np.ndarray),
    ),
    _Dependency(
        "residual_cov",
        ("sigma",),
        lambda spec, value: not parse_covariance_prior("residual_cov", value).is_tied,
    ),
    _Dependency("residual_cov", ("residual_rank",), _changes_correlations),
    _Dependency(
        "residual_rank",
        ("residual_cov", "sigma"),
        lambda spec, rank: (
            bool(rank) and (spec.residual_cov.is_learned or spec.residual_cov.is_tied)
        ),
    ),
    _Dependency("likelihood", ("residual_cov", "sigma", "residual_rank"), _changes_scale),
    _Dependency(
        "likelihood",
        ("task_cov",),
        lambda spec, value: _changes_scale(spec, value) and spec.task_cov.is_learned,
    ),
    _Dependency("intercept", ("feature_cov",), lambda spec, value: spec.feature_cov.is_learned),
    _Dependency("intercept", ("mean_features",), lambda spec, value: bool(spec.mean_features)),
    _Dependency("common", ("feature_cov",), lambda spec, value: spec.feature_cov.is_learned),
    _Dependency("unshrunk", ("feature_cov",), lambda spec, value: spec.feature_cov.is_learned),
)
# A change of one of these options invalidates all `ResolvedHyperparameters`.
HYPERPARAMETER_DEPENDENCIES = frozenset({"likelihood", "shared_mean", "mean_features", "intercept"})
# A change of an option removes the hyperprior of this site, and so fixes the option's value.
HYPERPRIOR_DEPENDENCIES = {
    **{name: hyperpriors.COVARIANCE_MULTIPLIERS[site] for site, name in COVARIANCE_OPTIONS.items()},
    "sigma": hyperpriors.RESIDUAL_MULTIPLIER,
    "rank": hyperpriors.LATENT_MULTIPLIER,
    "kappa2": hyperpriors.LATENT_MULTIPLIER,
    "common": hyperpriors.INTERCEPT_SLOPES,
    "unshrunk": hyperpriors.INTERCEPT_SLOPES,
}


def _parse_flag(name: str, value: object) -> bool | None:
    if value not in (None, True, False):
        raise ValueError(f"{name} must be True or False, got {name}={value!r}.")
    return None if value is None else bool(value)


def _parse_residual_rank(options: Mapping[str, object], prior: CovariancePrior) -> int | None:
    if options["residual_rank"] is None:
        return None
    rank = validate_integer("residual_rank", options["residual_rank"], 0)
    limits.require_at_most(rank, limits.MAX_RESIDUAL_RANK, "residual_rank", "Use fewer factors.")
    if rank and options["extra_predictor"] is not None:
        raise ValueError(
            f"residual_rank={rank} cannot be combined with extra_predictor. Declare the factors "
            "in that function, or use residual_rank=0."
        )
    return rank


def _parse_intercept(value: object, mean_features: bool | None) -> str:
    if not isinstance(value, str) or value.lower() not in _INTERCEPTS:
        raise ValueError(f"intercept must be one of {_INTERCEPTS}, got intercept={value!r}.")
    if mean_features and value.lower() != "auto":
        raise ValueError(f"mean_features=True needs intercept='auto', got intercept={value!r}.")
    return value.lower()


def _parse_numbers(name: str, value: object, rank: int | None) -> float | np.ndarray:
    if np.asarray(value).dtype.kind not in "fiu":
        raise TypeError(f"{name} must be a number or an array of numbers, got {name}={value!r}.")
    array = np.array(value, float)
    is_signed = name in _SIGNED_OPTIONS
    if not (np.isfinite(array).all() and (is_signed or (array > 0).all())):
        requirement = "finite" if is_signed else "finite and positive"
        raise ValueError(f"{name} must be {requirement}, got {name}={value}.")
    if array.ndim == 0:
        return float(array)
    if name not in _RANK_AXES:
        raise ValueError(f"{name} must be a number, got shape {array.shape}.")
    dimension_count, rank_axis = _RANK_AXES[name]
    if array.ndim != dimension_count or array.shape[rank_axis] != rank:
        raise ValueError(
            f"{name} must be a number, or a {dimension_count}-d array whose axis {rank_axis} "
            f"matches rank={rank}, got shape {array.shape}."
        )
    array.flags.writeable = False
    return array


def _reconcile_residual_prior(
    family: FamilySpec, prior: CovariancePrior, sigma: float | None
) -> CovariancePrior:
    """Return the prior of R that `likelihood`, `residual_cov` and `sigma` imply together."""
    is_omitted = prior == UnresolvedPrior(None)
    if not family.has_scale:
        if sigma is None and prior in (UnresolvedPrior("full"), UnresolvedPrior("diagonal")):
            return prior  # which `resolve` converts to a number of row factors
        if sigma is not None or not (is_omitted or np.all(np.asarray(prior.option == 1))):
            raise ValueError(
                f"The {family.name} likelihood has no residual scale in R, so sigma must be None, "
                "and residual_cov must be None, 'full' or 'diagonal'."
            )
        return IsotropicFixedCovariance(1.0)
    if sigma is None:
        return prior
    if not (is_omitted or prior.is_tied):
        raise ValueError(
            f"sigma={sigma:g} sets R to sigma² Sigma, so residual_cov must be 'tied' or None."
        )
    return TiedCovariance()
