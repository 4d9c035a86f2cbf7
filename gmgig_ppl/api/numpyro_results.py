"""`from_numpyro`, which converts a user's own `MCMC` or `SVI` run to a `Posterior`."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from numpyro.infer import MCMC
from numpyro.infer.svi import SVIRunResult

from gmgig_ppl.api.fitting import read_training_data
from gmgig_ppl.api.posterior import Posterior
from gmgig_ppl.backend import Array
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.frames import DataInput
from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.task_features import TaskFeatures, TaskFeaturesInput
from gmgig_ppl.data.validation import validate_integer
from gmgig_ppl.hyperparameters.resolution import resolve_model
from gmgig_ppl.inference.mcmc.engine import build_mcmc_samples
from gmgig_ppl.inference.numpyro_runs import MCMCRun, NumPyroRun, SVIRun
from gmgig_ppl.inference.numpyro_samples import read_samples
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.progress import Progress
from gmgig_ppl.inference.wrapped_model import WrappedModel
from gmgig_ppl.model.function_copy import take_snapshot
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.pipeline import ConvergenceWarning, FitOptions, FitResult

# Of the comparison with the run's data, which may have been rounded to float32.
_RELATIVE_TOLERANCE = 1e-5


def from_numpyro(
    run: MCMC | SVIRunResult,
    X: DataInput,
    Y: DataInput | None = None,
    *,
    guide: Callable | None = None,
    model: Callable | None = None,
    data: DataInput | None = None,
    task: DataInput | None = None,
    weights: DataInput | None = None,
    weight_type: str | None = None,
    offset: DataInput | None = None,
    trials: DataInput | None = None,
    task_features: TaskFeaturesInput | None = None,
    num_samples: int = 4000,
    seed: int = 0,
) -> Posterior:
    """Turn a plain NumPyro run on a `GMGIG` model into a `Posterior`.

    The posterior consists of the sampler's draws, or of samples from the guide. A site that
    `condition` or `substitute` fixed has its value in every draw.

    Args:
        run: An `MCMC` with any kernel, after its `run`; or the result of `SVI.run`.
        X: The features of the run, in any form that `fit` takes.
        Y: As for `fit`.
        guide: The guide of the SVI run.
        model: The model of the run, if neither the kernel nor the guide has it as `.model`.
        data: As for `fit`.
        task: As for `fit`.
        weights: As for `fit`.
        weight_type: None or "frequency", which is how the model function treats weights.
        offset: As for `fit`.
        trials: As for `fit`.
        task_features: Optional, because a resolved model holds them. They must equal the model's.
        num_samples: The number of samples from the guide.
        seed: The seed of those samples.

    Returns:
        The posterior.

    Raises:
        ValueError: If the run, the guide, the model and the data do not match.

    Warns:
        ConvergenceWarning: If the run has not converged.
    """
    seed = validate_integer("seed", seed, 0)
    source = _read_run(run, guide, validate_integer("num_samples", num_samples, 2), seed)
    model = model or source.model
    if model is None:
        raise TypeError("The kernel or guide of this run has no .model, so pass model=.")
    wrapped = WrappedModel.from_function(model)
    if weight_type == "precision":
        raise ValueError(
            "The model function treats weights as frequencies, got weight_type='precision'."
        )
    if weights is not None:
        weight_type = weight_type or "frequency"
    batch = Batch(X, Y, task, weights, offset, trials)
    schema, dataset, covariates = read_training_data(
        wrapped.model, batch, data, weight_type, task_features
    )
    if schema.removes_intercept and wrapped.model.intercept != "none":
        raise ValueError(
            "The formula has '0 +' or '- 1', but the model of the run has "
            f"intercept={wrapped.model.intercept!r}."
        )
    resolved = _bind_model(wrapped.model, dataset)
    _validate_task_features(resolved, covariates)
    _validate_same_data(dataset, source.get_dataset(wrapped))

    samples = source.get_samples(*_build_model_arguments(wrapped, dataset))
    with jax.enable_x64(True):
        problem = InferenceProblem.from_model(resolved.copy_for_tracing(), dataset)
        observations = dataset.require_observations("from_numpyro")
        sites = read_samples(samples, wrapped, resolved, observations, problem.design)
        approximation = build_mcmc_samples(problem, sites)
        diagnostics = source.diagnose(sites["theta"])
    if not diagnostics.converged:
        warnings.warn(diagnostics.message, ConvergenceWarning, stacklevel=2)
    result = FitResult(
        model=resolved,
        declared_model=GMGIG.from_spec(resolved.spec, wrapped.model.hyperparameters),
        options=FitOptions(source.engine_name, seed, {}),
        schema=schema,
        dataset=dataset.copy_for_storage(),
        task_weights=dataset.statistics.marginals.weight,
        approximation=approximation,
        diagnostics=diagnostics,
    )
    return Posterior(result)


def _read_run(run: object, guide: Callable | None, sample_count: int, seed: int) -> NumPyroRun:
    if isinstance(run, MCMC):
        if guide is not None:
            raise TypeError("guide is only for the result of SVI.run, but run is an MCMC.")
        return MCMCRun(run)
    if not isinstance(run, SVIRunResult):
        raise TypeError(
            f"run must be an MCMC or the result of SVI.run, got a {type(run).__name__}."
        )
    if guide is None:
        raise TypeError("The result of SVI.run needs its guide, so pass guide=.")
    return SVIRun(run, guide, sample_count, seed)


def _bind_model(model: GMGIG, dataset: Dataset) -> ResolvedModel:
    """Return the model that a direct call on these data declares, with their labels."""
    rows = dataset.require_observations("from_numpyro")
    if model.hyperparameters is not None and not model.unresolved_options:
        return resolve_model(model, dataset, None, Progress(False))
    if rows.task is not None and dataset.tasks != tuple(range(len(dataset.tasks))):
        raise ValueError(
            "The task labels of a model that was not resolved must be the integers 0 to d − 1, "
            f"got {format_labels(dataset.tasks)}."
        )
    resolved, _ = model.bind_arguments(_get_user_features(model, rows), rows.Y, rows.task)
    labelled = replace(resolved.hyperparameters, tasks=dataset.tasks, features=dataset.features)
    snapshot = take_snapshot(model.spec.extra_predictor)
    spec = replace(resolved.spec, residual_rank=resolved.residual_rank, extra_predictor=snapshot)
    return ResolvedModel(spec, labelled)


def _get_user_features(model: GMGIG, rows: Observations) -> Array:
    """Return X without the constant column, which the model function appends."""
    return rows.X[..., :-1] if model.spec.has_constant_column else rows.X


def _build_model_arguments(wrapped: WrappedModel, dataset: Dataset) -> tuple[tuple, dict]:
    rows = dataset.require_observations("from_numpyro").copy()
    X = _get_user_features(wrapped.model, rows)
    args = (X, rows.Y) if wrapped.get_site("Y").value is None else (X,)
    labels = None if rows.task is None else np.fromiter(dataset.tasks, object)[rows.task]
    kwargs = {
        "task": rows.task if dataset.tasks == tuple(range(len(dataset.tasks))) else labels,
        "weights": rows.weights,
        "offset": rows.offset,
        "trials": rows.trials,
    }
    return args, {name: value for name, value in kwargs.items() if value is not None}


def _validate_task_features(model: ResolvedModel, task_features: TaskFeatures | None) -> None:
    if task_features is None:
        return
    expected = model.hyperparameters.covariates.task_features
    actual = task_features.values
    if expected.shape != actual.shape or not np.allclose(expected, actual):
        raise ValueError("task_features differ from those that the model was resolved with.")


def _validate_same_data(dataset: Dataset, run_dataset: Dataset | None) -> None:
    """Raise ValueError unless each task has the same total weight and means in both."""
    if run_dataset is None:
        return
    weight, mean, _ = dataset.statistics.marginals
    run_weight, run_mean, sum_of_squares = run_dataset.statistics.marginals
    sd = np.sqrt(sum_of_squares.clip(0) / np.maximum(run_weight, 1)[:, None])
    if not (
        mean.shape == run_mean.shape
        and np.allclose(weight, run_weight, rtol=_RELATIVE_TOLERANCE)
        and np.allclose(mean, run_mean, rtol=_RELATIVE_TOLERANCE, atol=_RELATIVE_TOLERANCE * sd)
    ):
        raise ValueError(
            "The data must be those of the run, but their shapes, weights or means differ. Pass "
            "the same X, Y, task, weights and offset as to the run."
        )
