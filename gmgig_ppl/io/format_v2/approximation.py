"""The document of a posterior approximation."""

import numpy as np
from scipy.linalg import block_diag

from gmgig_ppl.inference.approximation import (
    CoupledSamples,
    LinearGaussianModel,
    MCMCSamples,
    PosteriorApproximation,
    VariationalPosterior,
)
from gmgig_ppl.inference.coefficient_index import CoefficientIndex
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import LoadingConditional
from gmgig_ppl.inference.solvers.precision import (
    BlockDiagonalPrecision,
    DensePrecision,
    KroneckerPrecision,
    LikelihoodPrecision,
)
from gmgig_ppl.io.archive import Document
from gmgig_ppl.io.format_v2.model import read_option, write_option
from gmgig_ppl.linalg import Covariance, LowRankPlusDiagonal, parse_covariance
from gmgig_ppl.model.resolved import ResolvedModel


def write_approximation(approximation: PosteriorApproximation) -> Document:
    covariances = approximation.covariances
    document: Document = {
        "feature_mean": approximation.design.feature_mean,
        "theta": approximation.theta,
        "covariance_means": {site: covariances[site].to_array() for site in covariances},
        "site_means": approximation.site_means,
        "residual_dof": approximation.residual_dof,
    }
    if isinstance(approximation, MCMCSamples):
        return document | {"type": "mcmc", "samples": approximation.samples}
    assert isinstance(approximation, VariationalPosterior)
    gaussian = approximation.gaussian
    factors = approximation.covariance_factors
    coupled = approximation.coupled
    loadings = approximation.row_loadings
    return document | {
        "type": "variational",
        "coefficient_prior": {
            "task_cov": gaussian.task_cov.to_array(),
            **_write_feature_covariance(gaussian.feature_cov),
            "deviation_scale": gaussian.deviation_scale,
            "loadings": gaussian.loadings,
            "effect_scale": gaussian.effect_scale,
            "intercept_slopes": gaussian.intercept_slopes,
            "population_count": gaussian.population_count,
        },
        "low_rank_factor": approximation.low_rank_factor,
        "likelihood_precision": _write_precision(gaussian.precision),
        "V_cov": approximation.V_cov,
        "covariance_factors": {site: write_option(factors[site]) for site in factors},
        "site_samples": approximation.site_samples,
        "row_loadings": loadings
        and {
            "mean_at_zero": loadings.mean_at_zero,
            "gain": loadings.gain,
            "factor": loadings.factor,
        },
        "coupled_samples": coupled and {"sites": coupled.sites, "deviations": coupled.deviations},
    }


def read_approximation(document: Document, model: ResolvedModel) -> PosteriorApproximation:
    """`model` is the one that the engine fitted, which is projected if the fit has a row space."""
    covariance_means = document["covariance_means"]
    fields: dict = {
        "design": DesignTransform(
            model.feature_order, document["feature_mean"], model.intercept_term.loc
        ),
        "index": CoefficientIndex.from_model(model),
        "theta": document["theta"],
        "covariances": {
            site: parse_covariance(covariance_means[site]) for site in covariance_means
        },
        "site_means": {site: np.asarray(mean) for site, mean in document["site_means"].items()},
        "residual_dof": document["residual_dof"],
    }
    if document["type"] == "mcmc":
        return MCMCSamples(**fields, samples=document["samples"])
    prior = document["coefficient_prior"]
    factors = document["covariance_factors"]
    gaussian = LinearGaussianModel(
        task_cov=parse_covariance(prior["task_cov"]),
        feature_cov=_read_feature_covariance(prior),
        deviation_scale=prior["deviation_scale"],
        loadings=prior["loadings"],
        effect_scale=prior["effect_scale"],
        precision=_read_precision(document["likelihood_precision"]),
        intercept_slopes=prior.get("intercept_slopes"),
        population_count=prior.get("population_count", 0),
    )
    coupled = document.get("coupled_samples")
    loadings = document.get("row_loadings")
    d, P = document["theta"].shape
    empty_factor = np.zeros((0, d + len(gaussian.effect_scale), P))
    return VariationalPosterior(
        **fields,
        gaussian=gaussian,
        low_rank_factor=document.get("low_rank_factor", empty_factor),
        V_cov=document["V_cov"],
        covariance_factors={site: read_option(factors[site]) for site in factors},
        site_samples=document["site_samples"],
        coupled=coupled and CoupledSamples(coupled["sites"], coupled["deviations"]),
        row_loadings=loadings
        and LoadingConditional(loadings["mean_at_zero"], loadings["gain"], loadings["factor"]),
    )


def _write_feature_covariance(covariance: Covariance) -> Document:
    if isinstance(covariance, LowRankPlusDiagonal):
        return {"feature_cov": covariance.variances, "feature_cov_factor": covariance.factor}
    return {"feature_cov": covariance.to_array()}


def _read_feature_covariance(document: Document) -> Covariance:
    covariance = parse_covariance(document["feature_cov"])
    factor = document.get("feature_cov_factor")
    return covariance if factor is None else covariance.add_low_rank(factor)


def _write_precision(precision: LikelihoodPrecision) -> Document:
    match precision:
        case KroneckerPrecision(residual_cov=residual_cov, design_factor=factor) if (
            factor is not None
        ):
            return {
                "type": "factored_kronecker",
                "residual_cov": residual_cov.to_array(),
                "design_factor": factor,
                "total_weight": precision.gram[-1, -1],
            }
        case KroneckerPrecision(residual_cov=residual_cov, gram=gram):
            return {"type": "kronecker", "residual_cov": residual_cov.to_array(), "gram": gram}
        case BlockDiagonalPrecision(blocks=blocks):
            return {"type": "block_diagonal", "blocks": blocks}
    return {"type": "dense", "matrix": precision.to_dense()}


def _read_precision(document: Document) -> LikelihoodPrecision:
    match document:
        case {"type": "factored_kronecker", "residual_cov": residual_cov, "design_factor": factor}:
            gram = block_diag(factor.T @ factor, document["total_weight"])
            return KroneckerPrecision(parse_covariance(residual_cov), gram, design_factor=factor)
        case {"type": "kronecker", "residual_cov": residual_cov, "gram": gram}:
            return KroneckerPrecision(parse_covariance(residual_cov), gram)
        case {"type": "block_diagonal", "blocks": blocks}:
            return BlockDiagonalPrecision(blocks)
        case {"type": "dense", "matrix": matrix}:
            return DensePrecision(matrix)
    raise KeyError(document["type"])
