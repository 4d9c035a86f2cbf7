"""The documents of a model: its options, priors and hyperparameters."""

from collections.abc import Mapping

import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.data.task_covariates import TaskCovariates
from gmgig_ppl.distributions import GIG, MGIG, MGIGCholesky
from gmgig_ppl.distributions.mgig import MGIG_OPTION_NAMES
from gmgig_ppl.io.archive import Document
from gmgig_ppl.linalg import parse_covariance
from gmgig_ppl.model.covariance_priors import (
    BetaPrimePrior,
    FixedCovariance,
    GIGPrior,
    HorseshoePrior,
    InverseWishartPrior,
    IsotropicMGIGPrior,
    MGIGPrior,
)
from gmgig_ppl.model.families import StudentT
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.hyperpriors import ScalePrior, SlopePrior
from gmgig_ppl.model.resolved import ResolvedHyperparameters
from gmgig_ppl.model.responses import ParameterPrior
from gmgig_ppl.model.row_factors import VARIANCE_RATE

_MGIG_ARGUMENTS = ("psi", "phi", "nu", *MGIG_OPTION_NAMES)
# The distributions that a file can hold, with their constructors' arguments.
_DISTRIBUTIONS: dict[str, tuple[type, tuple[str, ...]]] = {
    "MGIG": (MGIG, _MGIG_ARGUMENTS),
    "MGIGCholesky": (MGIGCholesky, _MGIG_ARGUMENTS),
    "GIG": (GIG, ("psi", "phi", "nu")),
    "Wishart": (dist.Wishart, ("concentration", "scale_tril")),
    "InverseWishart": (dist.InverseWishart, ("concentration", "scale_tril")),
    "LKJ": (dist.LKJ, ("dimension", "concentration", "sample_method")),
    "LKJCholesky": (dist.LKJCholesky, ("dimension", "concentration", "sample_method")),
    "Gamma": (dist.Gamma, ("concentration", "rate")),
    "InverseGamma": (dist.InverseGamma, ("concentration", "rate")),
    "HalfNormal": (dist.HalfNormal, ("scale",)),
    "HalfCauchy": (dist.HalfCauchy, ("scale",)),
    "LogNormal": (dist.LogNormal, ("loc", "scale")),
    "Exponential": (dist.Exponential, ("rate",)),
    "Independent": (dist.Independent, ("base_dist", "reinterpreted_batch_ndims")),
    "ExpandedDistribution": (dist.ExpandedDistribution, ("base_dist", "batch_shape")),
}
_DISTRIBUTION_NAMES = {distribution: name for name, (distribution, _) in _DISTRIBUTIONS.items()}
_EXTERNAL = {"type": "external"}


def write_model(model: GMGIG) -> Document:
    """The keys of `options` are the public options of `GMGIG`."""
    options = {name: write_option(value) for name, value in model.spec.to_options().items()}
    hyperparameters = model.hyperparameters and _write_hyperparameters(model.hyperparameters)
    return {"options": options, "hyperparameters": hyperparameters}


def read_model(document: Document, external_options: Mapping[str, object]) -> GMGIG:
    """An option that the document lacks has the default of `GMGIG`, but `residual_rank` is 0."""
    options: dict = {
        name: external_options[name] if _is_external(value) else read_option(value)
        for name, value in document["options"].items()
    }
    options.setdefault("residual_rank", 0)
    hyperparameters = document["hyperparameters"]
    return GMGIG.from_spec(
        GMGIG(**options).spec,
        hyperparameters and _read_hyperparameters(hyperparameters),
    )


def list_external_options(*documents: Document) -> set[str]:
    """Return the options of these models that `load` has to receive from its caller."""
    return {
        name
        for document in documents
        for name, value in document["options"].items()
        if _is_external(value)
    }


def _is_external(document: Document) -> bool:
    return isinstance(document, dict) and document["type"] == "external"


def write_option(value: object) -> Document:
    """Return a prior or a function as a dict with a key `type`, and a plain value unchanged."""
    match value:
        case FixedCovariance(center=center):
            return {"type": "learned_fixed", "value": center.to_array()}
        case InverseWishartPrior(center=center, dof=dof, is_learned=is_learned):
            center_array = center.to_array()
            return {
                "type": "inverse_wishart",
                "center": center_array,
                "dof": dof,
                "learned": is_learned,
            }
        case HorseshoePrior(center=center, selected_variances=selected):
            return {"type": "horseshoe", "center": center.to_array(), "selected": selected}
        case GIGPrior(psi=psi, phi=phi, nu=nu, selected_variances=selected):
            return {"type": "gig", "psi": psi, "phi": phi, "nu": nu, "selected": selected}
        case BetaPrimePrior(center=center, a=a, b=b):
            return {"type": "learned_beta_prime", "center": center.to_array(), "a": a, "b": b}
        case ScalePrior(a=a, b=b, scale=scale):
            return {"type": "beta_prime", "a": a, "b": b, "scale": scale}
        case SlopePrior(scale=scale, estimate=estimate):
            return {"type": "student_t", "scale": scale, "estimate": estimate}
        case IsotropicMGIGPrior(psi=psi, phi=phi, nu_offset=nu_offset):
            return {"type": "isotropic_mgig", "psi": psi, "phi": phi, "nu_offset": nu_offset}
        case MGIGPrior(psi=psi, phi=phi, nu=nu, estimator_options=options):
            return {"type": "mgig", "psi": psi, "phi": phi, "nu": nu, "options": dict(options)}
        case StudentT(dof=dof):
            return {"type": "student_t_family", "dof": dof}
        case dict() | list():
            return _write_families(value)
        case dist.Distribution():
            return _write_distribution(value)
    return _EXTERNAL if callable(value) else value


def read_option(document: Document) -> Document:
    match document:
        case {"type": "learned_fixed", "value": value}:
            return FixedCovariance(parse_covariance(value), is_learned=True)
        case {"type": "inverse_wishart", "center": center, "dof": dof, "learned": is_learned}:
            return InverseWishartPrior(parse_covariance(center), dof, is_learned)
        case {"type": "horseshoe", "center": center, "selected": selected}:
            return HorseshoePrior.from_center(center, selected)
        case {"type": "gig", "psi": psi, "phi": phi, "nu": nu, "selected": selected}:
            return GIGPrior(psi, phi, nu, selected)
        case {"type": "learned_beta_prime", "center": center, "a": a, "b": b}:
            return BetaPrimePrior(
                parse_covariance(center), np.asarray(a), np.asarray(b), is_learned=True
            )
        case {"type": "beta_prime", "a": a, "b": b, "scale": scale}:
            return ScalePrior(np.asarray(a), np.asarray(b), np.asarray(scale))
        case {"type": "student_t", "scale": scale, "estimate": estimate}:
            return SlopePrior(scale, estimate)
        case {"type": "isotropic_mgig", "psi": psi, "phi": phi, "nu_offset": nu_offset}:
            return IsotropicMGIGPrior(psi, phi, nu_offset)
        case {"type": "mgig", "psi": psi, "phi": phi, "nu": nu, "options": options}:
            return MGIGPrior(psi, phi, nu, tuple(options.items()))
        case {"type": "distribution", "name": name, "arguments": arguments}:
            constructor, argument_names = _DISTRIBUTIONS[name]
            return constructor(**{key: read_option(arguments[key]) for key in argument_names})
        case {"type": "student_t_family", "dof": dof}:
            return StudentT(dof)
        case {"type": "families", "labels": labels, "families": families}:
            options = list(map(read_option, families))
            return options if labels is None else dict(zip(labels, options, strict=True))
        case dict():
            raise KeyError(document.get("type"))
    return document


def _write_families(option: dict | list) -> Document:
    labels = tuple(option) if isinstance(option, dict) else None
    families = list(map(write_option, option.values() if isinstance(option, dict) else option))
    if any(map(_is_external, families)):
        return _EXTERNAL
    return {"type": "families", "labels": labels, "families": families}


def _write_distribution(distribution: dist.Distribution) -> Document:
    name = _DISTRIBUTION_NAMES.get(type(distribution))
    if name is None:
        return _EXTERNAL
    source = distribution.base_dist if name == "LKJ" else distribution
    arguments = {key: write_option(getattr(source, key)) for key in _DISTRIBUTIONS[name][1]}
    if any(map(_is_external, arguments.values())):
        return _EXTERNAL
    return {"type": "distribution", "name": name, "arguments": arguments}


def _write_hyperparameters(hyperparameters: ResolvedHyperparameters) -> Document:
    covariates = hyperparameters.covariates
    return {
        "tasks": hyperparameters.tasks,
        "features": hyperparameters.features,
        "task_scale": hyperparameters.task_scale,
        "unshrunk_scale": hyperparameters.unshrunk_scale,
        "intercept_loc": hyperparameters.intercept_loc,
        "intercept_scale": hyperparameters.intercept_scale,
        "effect_variance": hyperparameters.effect_variance,
        "intercept_effect_variance": hyperparameters.intercept_effect_variance,
        "effect_units": hyperparameters.effect_units,
        "has_population_prior": hyperparameters.has_population_prior,
        "feature_center": hyperparameters.feature_center,
        "output_sds": hyperparameters.output_sds,
        "has_one_output": hyperparameters.has_one_output,
        "levels": hyperparameters.levels,
        "parameter_priors": {
            x.name: {"median": x.median, "log_sd": x.log_sd}
            for x in hyperparameters.parameter_priors
        },
        "loading_variance_rate": hyperparameters.loading_variance_rate,
        "initial_loadings": hyperparameters.initial_loadings,
        "hyperpriors": {name: write_option(x) for name, x in hyperparameters.hyperpriors.items()},
        "covariates": {
            "values": covariates.values,
            "center": covariates.center,
            "projection": covariates.projection,
            "names": covariates.names,
        },
    }


def _read_hyperparameters(document: Document) -> ResolvedHyperparameters:
    covariates = document["covariates"]
    return ResolvedHyperparameters(
        tasks=document["tasks"],
        features=document["features"],
        task_scale=document["task_scale"],
        unshrunk_scale=document["unshrunk_scale"],
        intercept_loc=document["intercept_loc"],
        intercept_scale=document["intercept_scale"],
        effect_variance=document["effect_variance"],
        intercept_effect_variance=document["intercept_effect_variance"],
        effect_units=document.get("effect_units", np.ones(len(document["effect_variance"]))),
        has_population_prior=document.get("has_population_prior", False),
        feature_center=document.get("feature_center"),
        output_sds=document.get("output_sds"),
        has_one_output=document.get("has_one_output", False),
        levels=document.get("levels"),
        parameter_priors=tuple(
            ParameterPrior(name, prior["median"], prior["log_sd"])
            for name, prior in document.get("parameter_priors", {}).items()
        ),
        loading_variance_rate=document.get("loading_variance_rate", VARIANCE_RATE),
        initial_loadings=document.get("initial_loadings"),
        hyperpriors={name: read_option(x) for name, x in document.get("hyperpriors", {}).items()},
        covariates=TaskCovariates(
            values=covariates["values"],
            center=covariates["center"],
            projection=covariates["projection"],
            names=covariates["names"],
        ),
    )
