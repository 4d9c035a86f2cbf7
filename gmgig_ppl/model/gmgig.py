"""`GMGIG`, the public wrapper of a specification and of what `resolve` estimated for it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy.typing as npt

from gmgig_ppl.data.constant_column import append_constant_column
from gmgig_ppl.data.model_arguments import read_model_arguments
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.model.covariance_priors import CovarianceOption, IsotropicMGIGPrior
from gmgig_ppl.model.description import describe_resolved_model, describe_spec
from gmgig_ppl.model.extra_predictor import ExtraPredictorFunction
from gmgig_ppl.model.families import FamilyOption
from gmgig_ppl.model.formatting import Table, format_html_table, format_text_table
from gmgig_ppl.model.handler_lookup import look_up_observed_responses, look_up_task_count
from gmgig_ppl.model.numpyro_model import sample_model
from gmgig_ppl.model.resolved import ResolvedHyperparameters, ResolvedModel
from gmgig_ppl.model.spec import HYPERPARAMETER_DEPENDENCIES, HYPERPRIOR_DEPENDENCIES, ModelSpec

_OPTION_NAMES = tuple(spec_field.name for spec_field in fields(ModelSpec))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GMGIG:
    """Many related regressions: W ~ N(1mᵀ + UB + VZ, Σ ⊗ Ω), with rows of Y ~ N(Wx + μ, R).

    There are d tasks and D features. A model is immutable. `resolve`, which `fit` calls, estimates
    every option that is None from the training data.

    Args:
        rank: K, the number of columns of V.
        task_cov: The prior of Σ, (d, d). One of "fixed", "diagonal" and "full", whose scale is then
            estimated; a fixed number, diagonal or matrix; a NumPyro distribution over a covariance,
            its Cholesky factor or positive variances; or a function without arguments, which may
            have sample sites and returns such a distribution or the covariance.
        feature_cov: The prior of Ω, over the shrunk features, in the same forms, or "horseshoe".
            That and a `GIG` prior select features jointly across the tasks.
        residual_cov: The prior of R, (d, d), in the same forms, or "tied" for R = σ²Σ.
            Under another family than the Gaussian, "full" requests row factors.
        residual_rank: The number of latent row factors, which correlate the outputs of a row under
            any families. 0 disables them.
        likelihood: "gaussian", "student_t", "bernoulli", "binomial", "poisson",
            "negative_binomial", "ordinal", a `StudentT`, a function of (eta) or (eta, scale) that
            returns a NumPyro distribution, or a `Likelihood`. A dict by name, or a list, gives
            each output its own.
        shared_mean: Whether the coefficients have a mean m that all tasks share.
        mean_features: Whether U includes each task's mean training features. Long form only.
        common: The features, by name or index, with one coefficient for all tasks.
        unshrunk: The features with an independent, weakly constrained coefficient in each task.
        kappa1: κ₁ in V ~ N(V₀, Σ ⊗ κ₁I).
        kappa2: κ₂ in Z ~ N(Z₀, κ₂I ⊗ Ω): a number, or shape (K,).
        sigma: σ in R = σ²Σ. Implies `residual_cov="tied"`.
        V0: The prior mean of V: a number, or shape (d, K).
        Z0: The prior mean of Z: a number, or shape (K, D).
        prior_strength: The degrees of freedom of each variance under the default priors of Σ, Ω
            and R, which is the number of observations that such a prior is equivalent to.
        mean_field: Whether the guide makes W independent of Z, m and B, as the paper's does.
        intercept: "auto" gives each task an intercept μ, unless a formula has `0 +`. "none" sets
            μ = 0. "coefficient" does too, but appends a column of ones to X, so that the intercept
            is the last column of W.
        extra_predictor: A function of X, as a JAX array, whose result is added to the linear
            predictor. It may have sample sites, and returns shape (N,) or (N, d).
    """

    rank: int | None = None
    task_cov: CovarianceOption = None
    feature_cov: CovarianceOption = None
    residual_cov: CovarianceOption = None
    residual_rank: int | None = None
    likelihood: FamilyOption | Mapping[Hashable, FamilyOption] | Sequence[FamilyOption] = "gaussian"
    shared_mean: bool | None = None
    mean_features: bool | None = None
    common: Hashable | Sequence[Hashable] = ()
    unshrunk: Hashable | Sequence[Hashable] = ()
    kappa1: float = 1.0
    kappa2: npt.ArrayLike | None = None
    sigma: float | None = None
    V0: npt.ArrayLike = 0.0
    Z0: npt.ArrayLike = 0.0
    prior_strength: float | None = None
    mean_field: bool = False
    intercept: str = "auto"
    extra_predictor: ExtraPredictorFunction | None = None

    spec: ModelSpec = field(init=False)
    hyperparameters: ResolvedHyperparameters | None = field(init=False)

    def __post_init__(self) -> None:
        spec = ModelSpec.from_options({name: getattr(self, name) for name in _OPTION_NAMES})
        self._initialize(spec, None)

    def _initialize(self, spec: ModelSpec, hyperparameters: ResolvedHyperparameters | None) -> None:
        attributes = spec.to_options() | {"spec": spec, "hyperparameters": hyperparameters}
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_spec(cls, spec: ModelSpec, hyperparameters: ResolvedHyperparameters | None) -> Self:
        model = object.__new__(cls)
        model._initialize(spec, hyperparameters)
        return model

    @classmethod
    def from_resolved(cls, model: ResolvedModel) -> Self:
        return cls.from_spec(model.spec, model.hyperparameters)

    def to_resolved(self) -> ResolvedModel:
        """Invert `from_resolved`."""
        assert self.hyperparameters is not None
        return ResolvedModel(self.spec, self.hyperparameters)

    @classmethod
    def paper(cls, rank: int = 7, **changes: object) -> Self:
        """Return the model of the paper's section 5: Ω = I, Σ ~ MGIG(I, 5I, d/2 + 1) and σ = 10.

        Args:
            rank: K.
            **changes: Options to replace.
        """
        model = cls(
            rank=rank,
            task_cov=IsotropicMGIGPrior(psi=1.0, phi=5.0, nu_offset=1.0),
            feature_cov=1.0,
            residual_cov="tied",
            residual_rank=0,
            shared_mean=False,
            mean_features=False,
            kappa2=1.0,
            sigma=10.0,
            mean_field=True,
        )
        return model.replace(**changes)

    @classmethod
    def paper_giw(cls, rank: int = 7) -> Self:
        """Return the paper's MTL-GIW: `paper(rank)` with Φ = 0, which is an improper prior.

        Args:
            rank: K.
        """
        return cls.paper(rank, task_cov=IsotropicMGIGPrior(psi=1.0, phi=0.0, nu_offset=1.0))

    @classmethod
    def giw(cls, task_cov: CovarianceOption = 1.0, feature_cov: CovarianceOption = "full") -> Self:
        """Return the GIW model of the paper's section 2.2, which has rank 0 and no shared mean.

        Args:
            task_cov: Σ, by default fixed at I.
            feature_cov: Ω, by default with an inverse Wishart prior whose scale is estimated.
        """
        return cls(
            rank=0,
            task_cov=task_cov,
            feature_cov=feature_cov,
            residual_rank=0,
            shared_mean=False,
            mean_features=False,
        )

    def replace(self, **changes: object) -> Self:
        """Return a copy with some options changed.

        Values that depend on a changed option become None, and `resolve` estimates them again.
        All other estimated values are kept. A value in `changes` loses any hyperprior.

        Args:
            **changes: New values of any of the options.
        """
        invalidated = dict.fromkeys(self.spec.list_invalidated_options(changes))
        options: dict = self.spec.to_options() | invalidated | dict(changes)
        spec = type(self)(**options).spec
        if self.hyperparameters is None or not HYPERPARAMETER_DEPENDENCIES.isdisjoint(changes):
            return self.from_spec(spec, None)
        removed_sites = {HYPERPRIOR_DEPENDENCIES.get(name) for name in (*invalidated, *changes)}
        hyperpriors = {
            name: prior
            for name, prior in self.hyperparameters.hyperpriors.items()
            if name not in removed_sites
        }
        return self.from_spec(spec, replace(self.hyperparameters, hyperpriors=hyperpriors))

    @property
    def unresolved_options(self) -> list[str]:
        return self.spec.list_unresolved_options(self.hyperparameters is not None)

    def bind_arguments(
        self,
        X: npt.ArrayLike,
        Y: npt.ArrayLike | None = None,
        task: npt.ArrayLike | None = None,
        weights: npt.ArrayLike | None = None,
        offset: npt.ArrayLike | None = None,
        trials: npt.ArrayLike | None = None,
    ) -> tuple[ResolvedModel, Observations]:
        """Return the resolved model and the rows that the arguments of `__call__` define."""
        if names := self.unresolved_options:
            raise ValueError(
                f"This model needs resolving, because the options {names} depend on the data. "
                "Call resolve(model, X, Y) and use the model that it returns."
            )
        hyperparameters = self.hyperparameters
        Y = look_up_observed_responses() if Y is None else Y
        features = hyperparameters.features if hyperparameters else None
        if features is not None and self.spec.has_constant_column:
            features = features[:-1]
        observations, task_count, feature_count = read_model_arguments(
            X,
            Y,
            task,
            weights,
            offset,
            trials,
            tasks=hyperparameters.tasks if hyperparameters else None,
            features=features,
            task_count=look_up_task_count() if Y is None and not hyperparameters else None,
        )
        if self.spec.has_constant_column:
            observations = observations._replace(X=append_constant_column(observations.X))
            feature_count += 1
        if hyperparameters is None:
            hyperparameters = ResolvedHyperparameters.from_sizes(task_count, feature_count)
            hyperparameters = replace(hyperparameters, has_one_output=task is not None)
        return ResolvedModel(self.spec, hyperparameters), observations

    def __call__(
        self,
        X: npt.ArrayLike,
        Y: npt.ArrayLike | None = None,
        task: npt.ArrayLike | None = None,
        weights: npt.ArrayLike | None = None,
        offset: npt.ArrayLike | None = None,
        trials: npt.ArrayLike | None = None,
    ) -> None:
        """Declare the model's sample sites: this is a NumPyro model function.

        Args:
            X: Features, (N, D), or (N, d, D) with one design per task.
            Y: Outputs, (N, d), or (N,) with `task`. NaN is not observed. If None, Y is sampled.
            task: Each row's task label, (N,), for long form.
            weights: The number of times that each row counts, (N,).
            offset: A known part of the linear predictor, (N,) or (N, d).
            trials: The number of trials of each binomial response: a number, (N,) or (N, d).
        """
        model, observations = self.bind_arguments(X, Y, task, weights, offset, trials)
        sample_model(model.copy_for_tracing(), observations, condition=Y is not None)

    def _describe(self) -> tuple[str, Table]:
        if self.unresolved_options:
            return "GMGIG, not resolved", describe_spec(self.spec)
        if self.hyperparameters is None:
            return "GMGIG", describe_spec(self.spec)
        task_count = len(self.hyperparameters.tasks)
        feature_count = len(self.hyperparameters.features)
        title = f"GMGIG for {task_count:,} tasks and {feature_count:,} features"
        return title, describe_resolved_model(self.to_resolved())

    def __repr__(self) -> str:
        return format_text_table(*self._describe())

    def _repr_html_(self) -> str:
        return format_html_table(*self._describe())
