"""The documents of the training data, and of the schema that reads new data like them."""

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.formula import Formula
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.schema import Schema
from gmgig_ppl.data.sufficient_statistics import (
    CenteredMoments,
    PooledMoments,
    SufficientStatistics,
    TaskCounts,
)
from gmgig_ppl.io.archive import Document


def write_schema(schema: Schema) -> Document:
    formula = None
    if schema.formulas:
        features, outputs = schema.formulas
        formula = {"features": _write_formula(features), "outputs": _write_formula(outputs)}
    return {
        "layout": schema.layout,
        "features": schema.features,
        "outputs": schema.outputs,
        "has_feature_names": schema.has_feature_names,
        "has_output_names": schema.has_output_names,
        "response_is_1d": schema.response_is_1d,
        "has_offset": schema.has_offset,
        "argument_columns": schema.argument_columns,
        "formula": formula,
        "weight_type": schema.weight_type,
        "task_name": schema.task_name,
        "has_constant_column": schema.has_constant_column,
        "has_trials": schema.has_trials,
        "categories": schema.categories,
    }


def read_schema(document: Document) -> Schema:
    formulas = None
    if formula := document["formula"]:
        formulas = (_read_formula(formula["features"]), _read_formula(formula["outputs"]))
    return Schema(
        layout=document["layout"],
        features=document["features"],
        outputs=document["outputs"],
        has_feature_names=document["has_feature_names"],
        has_output_names=document["has_output_names"],
        response_is_1d=document["response_is_1d"],
        has_offset=document["has_offset"],
        argument_columns=document["argument_columns"],
        formulas=formulas,
        weight_type=document.get("weight_type"),
        task_name=document.get("task_name"),
        has_constant_column=document.get("has_constant_column", False),
        has_trials=document.get("has_trials", False),
        categories=document.get("categories", {}),
    )


def _write_formula(formula: Formula) -> Document:
    return {
        "terms": formula.terms,
        "transform_state": formula.transform_state,
        "levels": formula.levels,
        "columns": formula.names,
    }


def _read_formula(document: Document) -> Formula:
    return Formula(
        terms=document["terms"],
        transform_state=document["transform_state"],
        levels=document["levels"],
        names=document["columns"],
    )


def write_dataset(dataset: Dataset, include_rows: bool, include_statistics: bool) -> Document:
    document: Document = {
        "tasks": dataset.tasks,
        "features": dataset.features,
        "weight_unit": dataset.weight_unit,
        "row_counts": dataset.row_counts,
    }
    if include_rows and (rows := dataset.observations) is not None:
        document["rows"] = {
            "X": rows.X,
            "Y": rows.Y,
            "task": rows.task,
            "weights": rows.weights,
            "offset": rows.offset,
            "precisions": rows.precisions,
            "trials": rows.trials,
        }
    if include_statistics and (statistics := dataset.cached_statistics) is not None:
        document["statistics"] = {
            "layout": statistics.layout,
            "total_weight": statistics.total_weight,
            "feature_mean": statistics.feature_mean,
            "weight": statistics.moments.weight,
            "mean": statistics.moments.mean,
            "centered_products": statistics.moments.centered_products,
        }
        if counts := statistics.weighted_counts:
            document["statistics"]["counts"] = {
                "rows": counts.rows,
                "frequencies": counts.frequencies,
                "log_precisions": counts.log_precisions,
            }
    return document


def read_dataset(document: Document) -> Dataset:
    observations = None
    if rows := document.get("rows"):
        observations = Observations(
            X=rows["X"],
            Y=rows["Y"],
            task=rows["task"],
            weights=rows["weights"],
            offset=rows["offset"],
            precisions=rows.get("precisions"),
            trials=rows.get("trials"),
        )
    statistics = None
    if sums := document.get("statistics"):
        moments = CenteredMoments(
            weight=np.asarray(sums["weight"]),
            mean=sums["mean"],
            centered_products=sums["centered_products"],
        )
        counts = None
        if totals := sums.get("counts"):
            counts = TaskCounts(totals["rows"], totals["frequencies"], totals["log_precisions"])
        statistics = SufficientStatistics(
            moments=moments,
            task_count=len(document["tasks"]),
            layout=sums["layout"],
            total_weight=sums["total_weight"],
            feature_mean=sums["feature_mean"],
            weighted_counts=counts,
        )
    pooled = document.get("pooled")
    return Dataset(
        tasks=document["tasks"],
        features=document["features"],
        observations=observations,
        cached_statistics=statistics,
        weight_unit=document.get("weight_unit"),
        cached_row_counts=document.get("row_counts"),
        cached_pooled=pooled and PooledMoments(pooled["mean"], pooled["variance"]),
    )


def write_pooled_moments(dataset: Dataset) -> Document:
    """Return the entry that plots and the check of `data=` use if a file has no statistics."""
    if dataset.cached_pooled is None and dataset.cached_statistics is None:
        return {}
    return {"pooled": {"mean": dataset.pooled.mean, "variance": dataset.pooled.variance}}
