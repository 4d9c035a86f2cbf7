"""The top-level document, of a whole `FitResult`."""

from collections.abc import Mapping

from gmgig_ppl.data.row_space import RowSpace
from gmgig_ppl.hyperparameters.row_space_projection import project_model
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.io.archive import Document
from gmgig_ppl.io.format_v2.approximation import read_approximation, write_approximation
from gmgig_ppl.io.format_v2.data import (
    read_dataset,
    read_schema,
    write_dataset,
    write_pooled_moments,
    write_schema,
)
from gmgig_ppl.io.format_v2.model import read_model, read_option, write_model, write_option
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.pipeline import FitOptions, FitResult
from gmgig_ppl.prediction.added_tasks import AddedTask, TaskDistribution


def write_result(result: FitResult, include_rows: bool, include_statistics: bool) -> Document:
    document: Document = {
        "model": write_model(GMGIG.from_resolved(result.model)),
        "declared_model": write_model(result.declared_model),
        "fit_options": {
            "method": result.options.method,
            "seed": result.options.seed,
            "engine_options": result.options.engine_options,
        },
        "schema": write_schema(result.schema),
        "training_data": write_dataset(result.dataset, include_rows, include_statistics),
        "task_weights": result.task_weights,
        "approximation": write_approximation(result.approximation),
        "diagnostics": _write_diagnostics(result.diagnostics),
        "added_tasks": [
            _write_added_task(task, include_rows, include_statistics) for task in result.added_tasks
        ],
    }
    document["training_data"] |= write_pooled_moments(result.dataset)
    if row_space := result.row_space:
        document["row_space"] = {
            "center": row_space.center,
            "scale": row_space.scale,
            "axes": row_space.axes,
        }
    return document


def read_result(document: Document, external_options: Mapping[str, object]) -> FitResult:
    model = read_model(document["model"], external_options)
    row_space = None
    engine_model = model
    if span := document.get("row_space"):
        row_space = RowSpace(center=span["center"], scale=span["scale"], axes=span["axes"])
        engine_model = project_model(model, row_space)
    options = document["fit_options"]
    return FitResult(
        model=model.to_resolved(),
        declared_model=read_model(document["declared_model"], external_options),
        options=FitOptions(options["method"], options["seed"], options["engine_options"]),
        schema=read_schema(document["schema"]),
        dataset=read_dataset(document["training_data"]),
        task_weights=document["task_weights"],
        approximation=read_approximation(document["approximation"], engine_model.to_resolved()),
        diagnostics=_read_diagnostics(document["diagnostics"]),
        row_space=row_space,
        added_tasks=tuple(map(_read_added_task, document["added_tasks"])),
    )


def _write_diagnostics(diagnostics: Diagnostics) -> Document:
    return {
        "method": diagnostics.method,
        "converged": diagnostics.converged,
        "message": diagnostics.message,
        "sample_stats": diagnostics.sample_stats,
        "partial_elbo": diagnostics.partial_elbo,
        "normalizer_terms": [
            {"sign": sign, "distribution": write_option(distribution)}
            for sign, distribution in diagnostics.normalizer_terms
        ],
    }


def _read_diagnostics(document: Document) -> Diagnostics:
    return Diagnostics(
        method=document["method"],
        converged=document["converged"],
        message=document["message"],
        sample_stats=document["sample_stats"],
        partial_elbo=document["partial_elbo"],
        normalizer_terms=tuple(
            (term["sign"], read_option(term["distribution"]))
            for term in document["normalizer_terms"]
        ),
    )


def _write_added_task(task: AddedTask, include_rows: bool, include_statistics: bool) -> Document:
    return {
        "theta": task.posterior.theta,
        "covariance": task.posterior.covariance,
        "residual_variance": task.posterior.residual_variance,
        "residual_dof": task.posterior.residual_dof,
        "training_data": write_dataset(task.dataset, include_rows, include_statistics),
        "total_weight": task.total_weight,
        "task_features": task.task_features,
    }


def _read_added_task(document: Document) -> AddedTask:
    posterior = TaskDistribution(
        theta=document["theta"],
        covariance=document["covariance"],
        residual_variance=document["residual_variance"],
        residual_dof=document["residual_dof"],
    )
    return AddedTask(
        posterior=posterior,
        dataset=read_dataset(document["training_data"]),
        total_weight=document["total_weight"],
        task_features=document["task_features"],
    )
