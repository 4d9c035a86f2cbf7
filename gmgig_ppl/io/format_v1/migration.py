"""The conversion of each version 1 record to its version 2 document."""

import datetime
from collections.abc import Mapping

import numpy as np

from gmgig_ppl.io.archive import Document
from gmgig_ppl.io.format_v1.formula import migrate_formula
from gmgig_ppl.io.format_v1.precision import recover_precision

_COVARIANCE_SITES = ("Sigma", "Omega", "R")
_PRIOR_OPTIONS = ("task_cov", "feature_cov", "residual_cov", "likelihood")
_PLAIN_OPTIONS = (
    *("rank", "shared_mean", "mean_features", "common", "unshrunk", "kappa1", "kappa2"),
    *("sigma", "V0", "Z0", "prior_strength", "mean_field"),
)
_MGIG_OPTIONS = ("estimator", "num_samples", "seed", "alpha", "beta")


def migrate(encoded_posterior: Document, arrays: Mapping[str, np.ndarray]) -> Document:
    """Return the version 2 document, given the header's key `posterior` and the arrays."""
    posterior = _decode(encoded_posterior, arrays)
    engine_options = dict(posterior["settings"])
    return {
        "model": _migrate_model(posterior["model"]),
        "declared_model": _migrate_model(posterior["declared"]),
        "fit_options": {
            "method": engine_options.pop("method"),
            "seed": engine_options.pop("seed"),
            "engine_options": engine_options,
        },
        "schema": _migrate_schema(posterior["schema"]),
        "training_data": _migrate_dataset(posterior["data"], posterior["counts"]),
        "task_weights": posterior["counts"],
        "approximation": _migrate_approximation(posterior["belief"], posterior["counts"]),
        "diagnostics": _migrate_diagnostics(posterior["diagnostics"]),
        "added_tasks": [_migrate_added_task(task) for task in posterior["added"]],
        "row_space": posterior["belief"]["basis"]["row_space"],
    }


def _decode(node: Document, arrays: Mapping[str, np.ndarray]) -> Document:
    """Return a record as a dict of its fields, with its class name under the key `class`."""
    match node:
        case {"class": name, "fields": fields}:
            return {key: _decode(value, arrays) for key, value in fields.items()} | {"class": name}
        case {"array": name}:
            return arrays[name]
        case {"passed": _}:
            return {"class": "passed"}
        case {"datetime": text}:
            return datetime.datetime.fromisoformat(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"list": elements}:
            return [_decode(element, arrays) for element in elements]
        case {"tuple": elements}:
            return tuple(_decode(element, arrays) for element in elements)
        case {"dict": items}:
            return dict(_decode(item, arrays) for item in items)
        case dict():
            raise KeyError(list(node))
    return node


def _migrate_prior(prior: Document) -> Document:
    match prior:
        case {"class": "passed"}:
            return {"type": "external"}
        case {"class": "Centered", "center": center, "dof": dof}:
            if np.all(np.isinf(dof)):
                return {"type": "learned_fixed", "value": center}
            return {"type": "inverse_wishart", "center": center, "dof": dof, "learned": True}
        case {"class": "Isotropic", "psi": psi, "phi": phi, "excess": excess}:
            return {"type": "isotropic_mgig", "psi": psi, "phi": phi, "nu_offset": excess}
        case {"class": name, **fields}:
            arguments = {key: _migrate_prior(value) for key, value in fields.items()}
            return {"type": "distribution", "name": name, "arguments": arguments}
    return prior


def _migrate_covariance_factor(factor: Document) -> Document:
    if factor["class"] == "Centered":
        return _migrate_prior(factor) | {"learned": False}
    options = {name: factor[name] for name in _MGIG_OPTIONS}
    parameters = {name: np.asarray(factor[name]) for name in ("psi", "phi", "nu")}
    return {"type": "mgig", **parameters, "options": options}


def _migrate_model(model: Document) -> Document:
    options = {name: model[name] for name in _PLAIN_OPTIONS}
    options |= {name: _migrate_prior(model[name]) for name in _PRIOR_OPTIONS}
    context = model["context"]
    hyperparameters = context and {
        "tasks": context["tasks"],
        "features": context["features"],
        "task_scale": context["task_scale"],
        "unshrunk_scale": context["free_scale"],
        "intercept_loc": context["level_center"],
        "intercept_scale": context["level_scale"],
        "effect_variance": context["effect_variance"],
        "intercept_effect_variance": context["level_variance"],
        "covariates": context["covariates"],
    }
    return {"options": options, "hyperparameters": hyperparameters}


def _migrate_schema(schema: Document) -> Document:
    formula = None
    if schema["formulas"]:
        features, outputs = map(migrate_formula, schema["formulas"])
        formula = {"features": features, "outputs": outputs}
    return {
        "layout": schema["layout"],
        "features": schema["features"],
        "outputs": schema["outputs"],
        "has_feature_names": schema["named_features"],
        "has_output_names": schema["named_outputs"],
        "response_is_1d": schema["vector"],
        "has_offset": schema["has_offset"],
        "argument_columns": schema["columns"],
        "formula": formula,
    }


def _migrate_dataset(dataset: Document, task_weights: np.ndarray) -> Document:
    known = dataset["known"]
    statistics = known and {
        "layout": known["layout"],
        "total_weight": known["row_weight"],
        "feature_mean": known["center"],
        "weight": known["scatter"]["weight"],
        "mean": known["scatter"]["mean"],
        "centered_products": known["scatter"]["cross"],
    }
    return {
        "tasks": dataset["tasks"],
        "features": dataset["features"],
        "rows": dataset["rows"],
        "statistics": statistics,
        # Without the rows, their numbers are unknown, and the total weights replace them.
        "row_counts": None if dataset["rows"] else task_weights,
    }


def _migrate_approximation(record: Document, task_weights: np.ndarray) -> Document:
    means = record["means"]
    document = {
        "feature_mean": record["basis"]["center"],
        "theta": record["theta"],
        "covariance_means": {site: means[site] for site in _COVARIANCE_SITES},
        "site_means": {site: means[site] for site in means if site not in _COVARIANCE_SITES},
        "residual_dof": record["noise_dof"],
    }
    if record["class"] == "Draws":
        return document | {"type": "mcmc", "samples": record["samples"]}

    def square(factor: np.ndarray) -> np.ndarray:
        return factor**2 if factor.ndim == 1 else factor @ factor.T

    frame = record["frame"]
    factors = record["factors"]
    return document | {
        "type": "variational",
        "coefficient_prior": {
            "task_cov": square(frame["own"]),
            "feature_cov": square(frame["features"]),
            "deviation_scale": frame["free"],
            "loadings": frame["loadings"],
            "effect_scale": frame["spread"],
        },
        "likelihood_precision": recover_precision(
            record["solver"], frame, means["R"], task_weights
        ),
        "V_cov": record["V_cov"],
        "covariance_factors": {site: _migrate_covariance_factor(factors[site]) for site in factors},
        "site_samples": record["samples"],
    }


def _migrate_diagnostics(diagnostics: Document) -> Document:
    return {
        "method": diagnostics["method"],
        "converged": diagnostics["converged"],
        "message": diagnostics["message"],
        "sample_stats": diagnostics["sample_stats"],
        "partial_elbo": diagnostics["elbo"],
        "normalizer_terms": [
            {"sign": sign, "distribution": _migrate_prior(distribution)}
            for sign, distribution in diagnostics["normalizers"]
        ],
    }


def _migrate_added_task(task: Document) -> Document:
    return {
        "theta": task["theta"],
        "covariance": task["covariance"],
        "residual_variance": task["noise"],
        "residual_dof": task["noise_dof"],
        "training_data": _migrate_dataset(task["data"], np.array([task["weight"]])),
        "total_weight": task["weight"],
        "task_features": task["task_features"],
    }
