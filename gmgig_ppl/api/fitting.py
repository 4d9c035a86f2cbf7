"""`fit`, `resolve` and `load`."""

import os
import warnings

import numpy as np

from gmgig_ppl.api.posterior import Posterior
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.frames import DataInput, is_frame
from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.data.schema import Schema
from gmgig_ppl.data.streaming import read_dataset
from gmgig_ppl.data.task_features import TaskFeatures, TaskFeaturesInput
from gmgig_ppl.data.validation import validate_integer
from gmgig_ppl.data.weights import validate_weight_type
from gmgig_ppl.inference.engine_selection import select_engine
from gmgig_ppl.inference.progress import Progress
from gmgig_ppl.io.storage import load_result
from gmgig_ppl.model.function_copy import take_snapshot
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.pipeline import FitOptions, run_fit, run_resolution


def fit(
    model: GMGIG,
    X: DataInput,
    Y: DataInput | None = None,
    *,
    data: DataInput | None = None,
    task: DataInput | None = None,
    weights: DataInput | None = None,
    weight_type: str | None = None,
    offset: DataInput | None = None,
    trials: DataInput | None = None,
    task_features: TaskFeaturesInput | None = None,
    method: str = "auto",
    seed: int = 0,
    progress: bool = True,
    **options: object,
) -> Posterior:
    """Fit many related regressions at once, for N rows, D features and d tasks.

    `Y`, `task`, `weights`, `offset` and `trials` may each name a column of `X` or of `data`.

    Args:
        model: A `GMGIG`, resolved or not.
        X: The features: (N, D), or (N, d, D) with one design per task. An array, memory map, frame
            or Dask collection; an iterator of batches; or a formula, together with `data`.
        Y: The outputs: (N, d), or (N,) with `task`. NaN marks a cell that was not observed. An
            ordinal output may be an ordered pandas `Categorical` or a Polars `Enum`.
        data: The frame that a formula refers to, or an iterator of frames.
        task: Each row's task label, (N,), for data in long form.
        weights: The weight of each row, (N,). 0 drops the row.
        weight_type: "frequency" if a weight is the number of times that the row counts, or
            "precision" if the row's variance is inversely proportional to it, as in lme4. By
            default the weights must be whole numbers, and are frequencies.
        offset: A known part of the linear predictor, (N,) or (N, d).
        trials: The number of trials of each binomial response: a number, (N,), (N, d), or a
            frame with the columns of the binomial outputs.
        task_features: Covariates of the tasks, (d, q): a frame indexed by task, a dict, or an array
            in the order of the sorted labels.
        method: "em", "svi", "gibbs" or "nuts". "auto" selects EM if the model is conjugate, and
            otherwise SVI.
        seed: The seed of SVI and of the samplers.
        progress: Whether a fit that takes more than a few seconds displays a progress bar.
        **options: The engine's options, such as `num_samples` and `num_chains`.

    Returns:
        The posterior.

    Warns:
        ConvergenceWarning: If the engine stops before it converges.
    """
    _validate_model(model)
    select_engine(method, model.spec, options)  # rejects bad options before an iterator is consumed
    fit_options = FitOptions(method, validate_integer("seed", seed, 0), options)
    batch = Batch(X, Y, task, weights, offset, trials)
    schema, dataset, covariates = read_training_data(model, batch, data, weight_type, task_features)
    model = _match_intercept(model, schema)
    return Posterior(run_fit(model, schema, dataset, covariates, fit_options, progress))


def resolve(
    model: GMGIG,
    X: DataInput,
    Y: DataInput | None = None,
    *,
    data: DataInput | None = None,
    task: DataInput | None = None,
    weights: DataInput | None = None,
    weight_type: str | None = None,
    offset: DataInput | None = None,
    trials: DataInput | None = None,
    task_features: TaskFeaturesInput | None = None,
    progress: bool = True,
) -> GMGIG:
    """Estimate every option that the model leaves to the data, by empirical Bayes.

    Args:
        model: A `GMGIG`, resolved or not.
        X: As for `fit`.
        Y: As for `fit`.
        data: As for `fit`.
        task: As for `fit`.
        weights: As for `fit`.
        weight_type: As for `fit`.
        offset: As for `fit`.
        trials: As for `fit`.
        task_features: As for `fit`.
        progress: As for `fit`.

    Returns:
        The resolved model, which is a NumPyro model function `model(X, Y, task, weights, offset)`.
    """
    _validate_model(model)
    batch = Batch(X, Y, task, weights, offset, trials)
    schema, dataset, covariates = read_training_data(model, batch, data, weight_type, task_features)
    model = _match_intercept(model, schema)
    with Progress(progress) as progress_bar:
        resolved = run_resolution(model, dataset, covariates, progress_bar)
    return GMGIG.from_resolved(resolved.lift_model(dataset.features))


def load(path: str | os.PathLike[str], **functions: object) -> Posterior:
    """Read a file that `Posterior.save` wrote, in this or any earlier release.

    Nothing in the file is run as code.

    Args:
        path: The file.
        **functions: Each likelihood, prior or `extra_predictor` that is a function, or a
            distribution that the file format lacks, under its option's name:
            `load(path, likelihood=f)`.

    Returns:
        The posterior.
    """
    if callable(function := functions.get("extra_predictor")):
        functions["extra_predictor"] = take_snapshot(function)
    return Posterior(load_result(path, functions))


def _validate_model(model: object) -> None:
    if not isinstance(model, GMGIG):
        raise TypeError(
            f"model must be a GMGIG, as in fit(GMGIG(), X, Y), got a {type(model).__name__}."
        )


def _match_intercept(model: GMGIG, schema: Schema) -> GMGIG:
    """Return the model without intercepts if the formula has `0 +`."""
    if not schema.removes_intercept or model.intercept == "none":
        return model
    if model.spec.has_constant_column:
        raise ValueError("intercept='coefficient' contradicts the '0 +' or '- 1' in the formula.")
    return model.replace(intercept="none")


def _validate_categorical_outputs(model: GMGIG, schema: Schema) -> None:
    """Raise a `TypeError` if an output has ordered categories and a family that is not ordinal."""
    if not schema.categories:
        return
    families = model.spec.family.list_families(None if schema.layout == "long" else schema.outputs)
    for output, family in zip(schema.outputs, families, strict=True):
        if output in schema.categories and not family.has_levels:
            labels = format_labels(map(repr, schema.categories[output]))
            raise TypeError(
                f"Output {output!r} is not numeric: it has the ordered categories {labels}, but "
                f"its likelihood is {family.name}. Use likelihood='ordinal' for it, or convert it "
                "to numbers; for two classes, to 0 and 1."
            )


def read_training_data(
    model: GMGIG,
    batch: Batch,
    data: DataInput | None,
    weight_type: str | None,
    task_features: TaskFeaturesInput | None,
) -> tuple[Schema, Dataset, TaskFeatures | None]:
    validate_weight_type(weight_type)
    formula = batch.X if isinstance(batch.X, str) else None
    if formula and data is None and is_frame(batch.Y):  # fit(model, formula, frame)
        data = batch.Y
        batch = batch._replace(Y=None)
    if (formula is None) != (data is None) or (formula and batch.Y is not None):
        raise TypeError("Pass either X and Y, or a formula and data=.")
    if formula:
        batch = batch._replace(X=data)
        if model.intercept == "none":  # the first factor then keeps all its levels
            formula += " - 1"
    has_constant = model.spec.has_constant_column
    column_order = None
    if hyperparameters := model.hyperparameters:
        features = hyperparameters.features
        column_order = (features[:-1] if has_constant else features, hyperparameters.tasks)
    schema, dataset = read_dataset(batch, formula, column_order, weight_type, has_constant)

    schema.validate_distinct_tasks(dataset.tasks)
    _validate_categorical_outputs(model, schema)
    rows = dataset.observations
    if (
        rows
        and rows.weights is not None
        and weight_type == "frequency"
        and rows.row_count > 1
        and np.isclose(rows.weights.sum(), 1)
    ):
        warnings.warn(
            "weights count copies of a row, so weights that sum to 1 are equivalent to one row. "
            "Multiply them by the number of rows, or pass weight_type='precision'.",
            stacklevel=3,
        )
    if task_features is None:
        return schema, dataset, None
    covariates = TaskFeatures.from_input(task_features, dataset.tasks, schema.task_column)
    return schema, dataset, covariates
