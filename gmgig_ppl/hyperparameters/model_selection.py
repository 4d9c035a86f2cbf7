"""The choice among candidates, and the resolved model that the best one defines."""

from dataclasses import replace

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.hyperparameters.candidate import Candidate
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.covariates import select_covariates
from gmgig_ppl.hyperparameters.data_scales import has_residual_units
from gmgig_ppl.hyperparameters.loo_calibration import Calibration, calibrate_signal_variance
from gmgig_ppl.hyperparameters.parameter_pooling import get_parameter_priors
from gmgig_ppl.hyperparameters.residual_rank import get_variance_rate
from gmgig_ppl.hyperparameters.selected_model import fix_global_scale
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.progress import ProgressCallback
from gmgig_ppl.inference.strategy import has_kronecker_structure
from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import (
    CenteredPrior,
    ConjugatePrior,
    CovariancePrior,
    FixedCovariance,
    InverseWishartPrior,
)
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    RESIDUAL_MULTIPLIER,
    Hyperprior,
    ScalePrior,
    SlopePrior,
)
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.row_factors import LOADINGS
from gmgig_ppl.model.spec import ModelSpec
from gmgig_ppl.model.terms import COVARIATES, LATENT, SHARED
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

_MIN_KAPPA2 = 1e-8
# The relative rounding error of the residuals' scatter, which the prior's scale has to exceed.
_SCATTER_ROUNDING_ERROR = 1e-13


def select_model(
    spec: ModelSpec, candidates: list[Candidate], dataset: Dataset, report: ProgressCallback
) -> ResolvedModel:
    """Refit the competitive candidates, and return the model with the highest objective."""
    margin = CONFIG.elbo_margin + CONFIG.elbo_margin_per_task * len(dataset.tasks)
    threshold = max(candidate.objective for candidate in candidates) - margin
    refitted = [
        candidate.prune_and_refit(report)
        for candidate in candidates
        if candidate.objective >= threshold
    ]
    best = max(refitted, key=lambda candidate: candidate.objective)
    return fix_global_scale(build_resolved_model(spec, best, dataset))


def build_resolved_model(spec: ModelSpec, candidate: Candidate, dataset: Dataset) -> ResolvedModel:
    """Return the candidate's model with its estimates, and without its unsupported effects."""
    result = candidate.result
    prior = result.prior
    initial_model = candidate.initial_model
    calibration = _calibrate(spec, result, dataset)
    multiplier, keeps_optional_effects = calibration or Calibration()

    options: dict = {
        COVARIANCE_OPTIONS[site]: _build_covariance_prior(spec, site, result, multiplier)
        for site, covariance in initial_model.spec.covariance_priors.items()
        if covariance.is_learned
    }
    if has_residual_units(dataset) and not calibration:
        name = COVARIANCE_OPTIONS[prior.residual_site]
        if getattr(spec, name).is_unresolved and spec.prior_strength is None:
            options[name] = _weaken_residual_prior(options[name], getattr(spec, name), dataset)
    if candidate.spec.residual_cov.is_tied:
        options["sigma"] = spec.sigma or float(prior.residual_multiplier / multiplier) ** 0.5
    latent_mask = candidate.get_effective_dof(LATENT).shrunk >= CONFIG.min_effective_dof
    latent_mask = latent_mask & keeps_optional_effects | (spec.rank is not None)
    options["residual_rank"] = result.problem.likelihood.residual_rank
    options["rank"] = int(latent_mask.sum())
    kappa2 = np.maximum(prior.kappa2, _MIN_KAPPA2)
    if spec.kappa2 is None:
        options["kappa2"] = kappa2[latent_mask]

    hyperparameters = initial_model.hyperparameters
    rows = result.problem.index.get_rows(SHARED, COVARIATES)
    effect_variance = multiplier * np.array(prior.effect_variance[rows])
    is_supported = candidate.get_effective_dof(SHARED).shrunk[0] >= CONFIG.min_effective_dof
    is_required = spec.shared_mean or hyperparameters.has_population_prior
    if not (is_required or (is_supported and keeps_optional_effects)):
        effect_variance[0] = 0
    covariate_mask = select_covariates(
        spec, dataset, hyperparameters.covariates, candidate.get_effective_dof(COVARIATES)
    )
    row_mask = np.r_[True, covariate_mask]
    options["shared_mean"] = bool(effect_variance[0] > 0)
    options["mean_features"] = bool(covariate_mask[len(hyperparameters.covariates.names) :].any())

    masks = {
        hyperpriors.SHARED_MULTIPLIER: np.array(options["shared_mean"]),
        hyperpriors.COVARIATE_MULTIPLIER: covariate_mask,
        hyperpriors.INTERCEPT_EFFECT_MULTIPLIER: covariate_mask,
        hyperpriors.LATENT_MULTIPLIER: latent_mask,
    }
    estimates = result.hyperparameters | {hyperpriors.LATENT_MULTIPLIER: kappa2}
    priors = {
        name: _restate_hyperprior(hyperprior, estimates[name], masks.get(name))
        for name, hyperprior in initial_model.hyperpriors.items()
        if np.any(masks.get(name, True))
    }
    if _has_exact_fit(result, dataset):  # the posterior of R's scale would be improper
        priors.pop(RESIDUAL_MULTIPLIER, None)
        if prior.residual_site == "Sigma":
            priors.pop(COVARIANCE_MULTIPLIERS["Sigma"], None)
    intercept_effect_scale = np.array(prior.independent_effect_scale[rows, -1])
    hyperparameters = replace(
        hyperparameters,
        intercept_scale=np.array(prior.deviation_scale[:, -1]),
        covariates=hyperparameters.covariates.select(covariate_mask),
        effect_variance=effect_variance[row_mask],
        intercept_effect_variance=intercept_effect_scale[row_mask] ** 2,
        effect_units=hyperparameters.effect_units[row_mask],
        parameter_priors=get_parameter_priors(result),
        loading_variance_rate=get_variance_rate(result),
        initial_loadings=np.array(result.likelihood_estimates.sites[LOADINGS].value)
        if options["residual_rank"]
        else None,
        # The calibration replaces the posterior of the scales, so it fixes them.
        hyperpriors={} if calibration else priors,
    )
    return ResolvedModel(replace(initial_model.spec, **options), hyperparameters)


def _weaken_residual_prior(
    prior: ConjugatePrior, request: CovariancePrior, dataset: Dataset
) -> ConjugatePrior:
    """Return a weak diagonal prior, unless the residuals' correlations need a full one.

    In units of their own estimates the residual variances look equal, which is no reason to pool
    them. A full prior is stronger than the data only if it removes the correlations.
    """
    if not isinstance(prior, InverseWishartPrior):
        return prior
    row_count = dataset.statistics.counts.frequencies.max()
    is_uncorrelated = prior.compute_variance_dof(0) > max(row_count, prior.size)
    if not (prior.is_diagonal or (is_uncorrelated and request.option is None)):
        return prior
    center = Diagonal.from_covariance(prior.center)
    return InverseWishartPrior.from_marginal_dof(center, CONFIG.strength_grid[0], is_learned=True)


def _restate_hyperprior(prior: Hyperprior, estimate: Array, mask: Array | None) -> Hyperprior:
    """Return the same prior for a model that holds the estimate, over the entries in `mask`."""
    if isinstance(prior, SlopePrior):
        return replace(prior, estimate=estimate)
    assert isinstance(prior, ScalePrior)
    prior = prior.rescale(estimate)
    if mask is None or not mask.ndim:
        return prior
    return ScalePrior(prior.a[mask], prior.b[mask], prior.scale[mask])


def _has_exact_fit(result: EMResult, dataset: Dataset) -> bool:
    """Return True if the jitter is a notable part of any residual variance."""
    scatter = dataset.statistics.counts.frequencies * result.residual_cov.diagonal()
    return bool(np.any(result.problem.residual_jitter > CONFIG.max_jitter_fraction * scatter))


def _calibrate(spec: ModelSpec, result: EMResult, dataset: Dataset) -> Calibration | None:
    has_free_signal = spec.task_cov.is_unresolved and spec.sigma is None
    if not (
        has_free_signal and spec.has_separate_intercept and has_kronecker_structure(spec, dataset)
    ):
        return None
    # The closed form would ignore a selection of features, and row factors.
    if spec.feature_cov.selects_features or result.problem.likelihood.residual_rank:
        return None
    index = result.problem.index
    is_required = np.ones(index.effect_count, bool)
    is_required[index.get_rows(SHARED)] = bool(spec.shared_mean)
    is_required[index.get_rows(LATENT)] = bool(spec.rank)
    return calibrate_signal_variance(result, dataset, is_required)


def _build_covariance_prior(
    spec: ModelSpec, site: str, result: EMResult, signal_multiplier: float
) -> ConjugatePrior:
    problem = result.problem
    prior = result.prior.covariances[site]
    assert isinstance(prior, CenteredPrior)
    if site == "Sigma":
        return prior.with_center(prior.center.scale(signal_multiplier))
    if not isinstance(prior, InverseWishartPrior):
        return prior
    if site == "R":
        scatter_scale = np.max(problem.likelihood.total_weight) * problem.initial_variances["R"]
        min_center = _SCATTER_ROUNDING_ERROR * scatter_scale / prior.dof
        multiplier = max(1, np.max(min_center / prior.center.diagonal()))
        return prior.with_center(prior.center.scale(multiplier))
    is_default = spec.feature_cov.option is None and spec.prior_strength is None
    if is_default and prior.dof > CONFIG.fixed_covariance_dof_per_task * problem.prior.task_count:
        return FixedCovariance(prior.center, is_learned=True)
    return prior
