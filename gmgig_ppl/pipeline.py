"""One fit, from a declared model and a `Dataset` to a `FitResult`."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.row_space import RowSpace
from gmgig_ppl.data.schema import Schema
from gmgig_ppl.data.task_features import TaskFeatures
from gmgig_ppl.hyperparameters import row_space_projection
from gmgig_ppl.hyperparameters.default_priors import validate_full_covariance_size
from gmgig_ppl.hyperparameters.resolution import resolve_model
from gmgig_ppl.inference.approximation import PosteriorApproximation
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.engine import EngineInput
from gmgig_ppl.inference.engine_selection import select_engine
from gmgig_ppl.inference.initial_solution import add_mean_to_dataset, fit_initial_solution
from gmgig_ppl.inference.progress import Progress
from gmgig_ppl.model.covariance_priors import UnresolvedPrior
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.prediction.added_tasks import AddedTask, AddedTaskMoments
from gmgig_ppl.prediction.extra_predictor import (
    ExtraPredictorMoments,
    ExtraPredictorPosterior,
    build_example_rows,
)
from gmgig_ppl.prediction.moments import FittedMoments, PosteriorMoments
from gmgig_ppl.prediction.population import Population
from gmgig_ppl.prediction.row_space import RowSpaceMoments


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged. `Posterior.diagnostics.message` has the same text."""


class FitOptions(NamedTuple):
    method: str
    seed: int
    engine_options: dict[str, object]


@dataclass(frozen=True, eq=False)
class FitResult:
    """Everything that prediction, diagnostics and saving need of a fit."""

    model: ResolvedModel  # over all features, also if the engine ran in a row space
    declared_model: GMGIG  # which `update` resolves again
    options: FitOptions
    schema: Schema
    dataset: Dataset
    task_weights: np.ndarray  # (d,): the total weight of each fitted task's observations
    approximation: PosteriorApproximation
    diagnostics: Diagnostics
    row_space: RowSpace | None = None  # whose axes were the features of `approximation`
    added_tasks: tuple[AddedTask, ...] = ()

    @property
    def tasks(self) -> tuple[Hashable, ...]:
        """The labels of the fitted tasks, then those of the added ones."""
        return (*self.dataset.tasks, *(task.dataset.tasks[0] for task in self.added_tasks))

    @cached_property
    def extra_predictor(self) -> ExtraPredictorPosterior | None:
        if (predictor := self.model.extra_predictor) is None:
            return None
        pooled = self.dataset.pooled
        example_X = build_example_rows(pooled.mean[:-1], pooled.variance[:-1] ** 0.5)
        if self.schema.layout == "paired":
            example_X = example_X[:, None].repeat(self.model.task_count, 1)
        return ExtraPredictorPosterior(predictor, self.approximation, example_X)

    def reject_extra_predictor(self, purpose: str, remedy: str) -> None:
        if self.extra_predictor:
            raise ValueError(f"{purpose} does not support a model with extra_predictor. {remedy}")

    @cached_property
    def fitted_moments(self) -> PosteriorMoments:
        """The moments of the fitted tasks, over all features."""
        return self._build_moments(self.approximation)

    @cached_property
    def conditional_moments(self) -> PosteriorMoments:
        """The same given the hyperparameters, so that a row's variance measures its leverage."""
        return self._build_moments(self.approximation.condition_on_hyperparameters())

    def _build_moments(self, approximation: PosteriorApproximation) -> PosteriorMoments:
        moments = FittedMoments(self.model, approximation)
        if self.extra_predictor:
            return ExtraPredictorMoments(moments, self.extra_predictor)
        return RowSpaceMoments(moments, self.row_space) if self.row_space else moments

    @cached_property
    def population(self) -> Population:
        return Population(self.model, self.fitted_moments, self.row_space)

    @cached_property
    def moments(self) -> PosteriorMoments:
        """The moments of all `tasks`."""
        if not self.added_tasks:
            return self.fitted_moments
        added = tuple(task.posterior for task in self.added_tasks)
        return AddedTaskMoments(self.fitted_moments.fitted, added)


class ResolvedProblem(NamedTuple):
    """A resolved model and its data, both projected on `row_space` if there is one."""

    model: ResolvedModel
    dataset: Dataset
    row_space: RowSpace | None

    def lift_model(self, features: tuple[Hashable, ...]) -> ResolvedModel:
        """Return the model over the user's features."""
        if self.row_space is None:
            return self.model
        return row_space_projection.lift_model(self.model, self.row_space, features)


def run_resolution(
    model: GMGIG, dataset: Dataset, task_features: TaskFeatures | None, progress: Progress
) -> ResolvedProblem:
    """Resolve the model, in the span of the rows if there are many more features."""
    # The sufficient statistics are as large as a full Σ or R, so this check precedes them.
    for site in ("Sigma", "R"):
        if model.spec.covariance_priors[site] == UnresolvedPrior("full"):
            validate_full_covariance_size(site, len(dataset.tasks))
    row_space = row_space_projection.find_row_space(model, dataset)
    if row_space:
        model = row_space_projection.project_model(model, row_space)
        dataset = row_space_projection.project_dataset(dataset, row_space)
    with jax.enable_x64(True):
        resolved_model = resolve_model(model, dataset, task_features, progress, bool(row_space))
        if (
            resolved_model.extra_predictor
            and resolved_model.hyperparameters is not model.hyperparameters
        ):
            # The first estimates attribute the predictor's part of Y to the residuals.
            solution = fit_initial_solution(
                resolved_model.copy_for_tracing(), dataset, EMConfig()
            ).extra_predictor
            assert solution is not None
            adjusted = add_mean_to_dataset(dataset, solution.shift.reference)
            resolved_model = resolve_model(model, adjusted, task_features, progress)
    return ResolvedProblem(resolved_model, dataset, row_space)


def run_fit(
    model: GMGIG,
    schema: Schema,
    dataset: Dataset,
    task_features: TaskFeatures | None,
    options: FitOptions,
    show_progress: bool,
) -> FitResult:
    """Resolve the model, run EM, and run the selected engine from EM's solution.

    Args:
        model: Resolved or not.
        schema: How `dataset` was read. It is only stored.
        dataset: The training data.
        task_features: The user's covariates of the tasks in `dataset`.
        options: Select and configure the engine.
        show_progress: Whether a long fit displays a progress bar.
    """
    engine = select_engine(options.method, model.spec, options.engine_options)
    with jax.enable_x64(True), Progress(show_progress) as progress:
        resolved = run_resolution(model, dataset, task_features, progress)
        engine.validate_inputs(resolved.model, resolved.dataset)
        engine_model = resolved.model.copy_for_tracing()
        report = progress.start_stage("EM")
        engine_dataset = engine.prepare_dataset(engine_model, resolved.dataset)
        em_result = fit_initial_solution(engine_model, engine_dataset, engine.em_config, report)
        inputs = EngineInput(engine_model, engine_dataset, em_result, options.seed, progress)
        approximation, diagnostics = engine.run(inputs)
    if not diagnostics.converged:
        warnings.warn(diagnostics.message, ConvergenceWarning, stacklevel=3)
    # `update` uses the same snapshot of any extra predictor.
    declared_spec = replace(model.spec, extra_predictor=resolved.model.spec.extra_predictor)
    return FitResult(
        model=resolved.lift_model(dataset.features),
        declared_model=GMGIG.from_spec(declared_spec, model.hyperparameters),
        options=options._replace(method=engine.name),
        schema=schema,
        dataset=dataset.copy_for_storage(include_statistics=resolved.row_space is None),
        task_weights=resolved.dataset.statistics.marginals.weight,
        approximation=approximation,
        diagnostics=diagnostics,
        row_space=resolved.row_space,
    )
