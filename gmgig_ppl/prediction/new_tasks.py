"""The prior of a task that was not in the fit, and its posterior given its own rows."""

from dataclasses import replace

import jax
import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.sufficient_statistics import is_nonconstant
from gmgig_ppl.inference.approximation import MIN_RESIDUAL_DOF, MCMCSamples
from gmgig_ppl.inference.em.optimization import EMConfig, fit_em
from gmgig_ppl.inference.em_engine import build_em_posterior
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.linalg import Diagonal, compute_symmetric_factor
from gmgig_ppl.model.covariance_priors import InverseWishartPrior
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.resolved import WEAK_PRIOR_SCALE, ResolvedHyperparameters, ResolvedModel
from gmgig_ppl.model.terms import CommonTerm
from gmgig_ppl.prediction.added_tasks import AddedTask, TaskDistribution
from gmgig_ppl.prediction.moments import FittedMoments
from gmgig_ppl.prediction.task_variation import TaskVariation, get_variance_samples

_VARIATION_ELEMENTS = 2**21


def compute_new_task_prior(
    fitted: FittedMoments, covariates: np.ndarray | None = None, task_scale: float | None = None
) -> TaskDistribution:
    """Return the distribution of a task from the population of the fitted ones.

    Args:
        fitted: The fit.
        covariates: The task's row of U, (q,). By default it has the mean task features, and
            unknown mean features.
        task_scale: The unit of its output. By default the geometric mean over tasks.
    """
    model = fitted.model
    approximation = fitted.approximation
    index = approximation.index
    fitted_scales = model.hyperparameters.task_scale
    task_scale = task_scale or _get_typical_scale(model)
    variation = _get_task_variation(fitted)
    if covariates is not None:
        variation = replace(variation, component_factor=variation.component_factor[:, :0])

    # The posterior of the effects, which all tasks share.
    loadings = compute_new_task_loadings(fitted, covariates, task_scale)
    theta = np.einsum("pq,qp->p", loadings, index.assemble_effects(approximation.site_means))
    centered_samples = np.einsum("pq,sqp->sp", loadings, approximation.effect_samples) - theta
    covariance = centered_samples.T @ centered_samples / len(centered_samples)

    # The prior of the task's own deviation, with its row of V integrated out.
    varying = np.r_[index.get_columns(model.shrunk_term.name), index.column_count - 1]
    if model.has_free_intercepts:
        variation = replace(variation, intercept_variance=np.zeros(1))
    relative_covariance = variation.compute_covariance(np.eye(len(varying))).mean(0)
    covariance[np.ix_(varying, varying)] += task_scale**2 * relative_covariance
    variances = np.zeros(index.column_count)
    for term in model.independent_terms:
        variances[index.get_columns(term.name)] = term.get_new_task_scale(task_scale) ** 2
    intercepts = model.intercept_term.loc
    if model.has_free_intercepts:
        # The model has no population of intercepts, so their empirical distribution stands in.
        intercepts = intercepts + approximation.theta[:, -1]
        variances[-1] = intercepts.var() + task_scale**2
        covariance[-1] = 0
        covariance[:, -1] = 0
    theta[-1] += intercepts.mean()

    # The log of an inverse gamma variable has a variance of about 2 / dof.
    relative_variances = fitted.residual_variance / fitted_scales**2
    log_variance = np.log(relative_variances).var() + np.mean(2 / fitted.residual_dof)
    dof = max(2 / (log_variance + 1e-9), MIN_RESIDUAL_DOF)
    if model.residual_rank and model.family.has_scale:
        # A new task has no loadings, so its residuals include the factors.
        relative_variances += (fitted.loadings.mean**2).sum(1) / fitted_scales**2
    residual_variance = task_scale**2 * float(relative_variances.mean())
    return TaskDistribution(theta, covariance + np.diag(variances), residual_variance, dof)


def compute_new_task_loadings(
    fitted: FittedMoments, covariates: np.ndarray | None = None, task_scale: float | None = None
) -> np.ndarray:
    """Return the weight of each effect in each of a new task's coefficients, (P, Q)."""
    model = fitted.model
    if covariates is None:
        covariates = np.zeros(model.hyperparameters.covariates.values.shape[1])
    scales = np.array([task_scale or _get_typical_scale(model)])
    known_loadings = model.compute_loadings(scales, covariates[None])
    row = np.append(np.hstack(list(known_loadings.values())), model.shrunk_term.V0.mean(0))
    loadings = np.tile(row, (fitted.approximation.index.column_count, 1))
    if model.has_free_intercepts:
        loadings[-1] = 0
    return loadings


def _get_typical_scale(model: ResolvedModel) -> float:
    return float(np.exp(np.log(model.hyperparameters.task_scale).mean()))


def _get_task_variation(fitted: FittedMoments) -> TaskVariation:
    model = fitted.model
    approximation = fitted.approximation
    sites: dict[str, Array] = {
        name: np.asarray(mean)[None] for name, mean in approximation.site_means.items()
    }
    # A sampler's hyperparameters depend on each other, so a product of their means is biased.
    if model.hyperpriors and isinstance(approximation, MCMCSamples):
        count = _VARIATION_ELEMENTS // approximation.index.column_count**2 + 1
        sites = approximation.sample_variance_sites(count)
    Sigma, Omega = (
        get_variance_samples(
            model, approximation.covariances, approximation.site_means, sites, site
        )
        for site in ("Sigma", "Omega")
    )
    return TaskVariation.from_sites(model, sites, Sigma, Omega)


def fit_new_task(
    fitted: FittedMoments, dataset: Dataset, task_features: np.ndarray | None
) -> AddedTask:
    """Return the posterior of one new task, given its rows in long form and its task features."""
    model = fitted.model
    statistics = dataset.statistics
    feature_means = statistics.feature_mean if model.spec.mean_features else None
    covariates = model.hyperparameters.covariates.transform_task(task_features, feature_means)
    task_scale = _estimate_task_scale(model, dataset)
    prior = compute_new_task_prior(fitted, covariates, task_scale)
    if model.has_free_intercepts and not model.intercept_term.is_pooled:
        # Outputs in other units carry no information about the new output's intercept.
        prior.theta[-1] = statistics.pooled.mean[-1]
        prior.covariance[-1, -1] = (WEAK_PRIOR_SCALE * task_scale) ** 2
    elif model.has_free_intercepts:
        prior.covariance[-1, -1] = model.intercept_term.scale[0] ** 2
    posterior = _condition_on_rows(
        fitted, prior, dataset.require_observations("add_task"), task_scale
    )
    return AddedTask(posterior, dataset.copy_for_storage(), dataset.task_weights[0], task_features)


def _estimate_task_scale(model: ResolvedModel, dataset: Dataset) -> float:
    """Return the new output's SD, shrunk on the log scale towards the fitted outputs' units."""
    log_scales = np.log(model.hyperparameters.task_scale)
    weight = dataset.statistics.counts.frequencies.sum()
    mean = dataset.statistics.pooled.mean[-1]
    variance = dataset.statistics.pooled.variance[-1]
    if model.intercept_term.is_absent:  # the units are about root mean squares
        variance = variance + mean**2
    if model.has_population or not (weight > 1 and is_nonconstant(mean, variance)):
        return _get_typical_scale(model)
    log_sd = np.log(variance * weight / (weight - 1)) / 2
    between_variance = np.append(log_scales, log_sd).var()
    sampling_variance = 0.5 / (weight - 1)
    reliability = between_variance / (between_variance + sampling_variance)
    return np.exp(reliability * log_sd + (1 - reliability) * log_scales.mean())


def _condition_on_rows(
    fitted: FittedMoments, prior: TaskDistribution, observations: Observations, task_scale: float
) -> TaskDistribution:
    """Run EM on the one-task model θ = prior mean + A u, with u ~ N(0, I) and no intercept."""
    P = len(prior.theta)
    # Common coefficients belong to every task, so the new task's rows must not change them.
    is_common = np.zeros(P, bool)
    is_common[fitted.approximation.index.get_columns(CommonTerm.name)] = True
    is_updated = np.outer(~is_common, ~is_common)
    factor = ~is_common[:, None] * compute_symmetric_factor(prior.covariance * is_updated)

    x = fitted.approximation.design.transform_features(observations.X)
    offset = x @ prior.theta + (0 if observations.offset is None else observations.offset)
    fixed_covariance = prior.covariance * np.outer(is_common, is_common)
    if max(len(x), limits.MAX_UNFACTORED_FEATURES + 1) < P:
        # Outside the span of the rows, u keeps its prior.
        axes, _ = np.linalg.qr((x @ factor).T)
        orthogonal = factor - factor @ axes @ axes.T
        fixed_covariance += orthogonal @ orthogonal.T
        factor = factor @ axes
        P = len(x)
    dataset = Dataset((0,), tuple(range(P)), observations._replace(X=x @ factor, offset=offset))

    responses = fitted.model.responses
    family = responses.families[0]
    unit_model = GMGIG(rank=0, task_cov=1.0, feature_cov=1.0, residual_cov=1.0, intercept="none")
    spec = replace(unit_model.spec, likelihood=family)
    if family.has_scale:
        center = Diagonal(np.array([prior.residual_variance * (1 - 2 / prior.residual_dof)]))
        spec = replace(spec, residual_cov=InverseWishartPrior(center, np.array(prior.residual_dof)))
    hyperparameters = replace(
        ResolvedHyperparameters.from_sizes(1, P),
        unshrunk_scale=WEAK_PRIOR_SCALE / dataset.statistics.feature_scale,
        task_scale=np.full(1, task_scale),
        levels=responses.levels,
    )
    with jax.enable_x64(True):
        problem = InferenceProblem.from_model(ResolvedModel(spec, hyperparameters), dataset)
        problem = replace(problem, likelihood=problem.likelihood.with_sites(fitted.family_sites))
        whitened = build_em_posterior(fit_em(problem, EMConfig()))
    covariance = factor @ whitened.get_task_covariance(0)[:P, :P] @ factor.T
    return TaskDistribution(
        theta=prior.theta + factor @ whitened.theta[0, :P],
        covariance=covariance + fixed_covariance,
        residual_variance=float(whitened.covariances["R"].diagonal()[0]),
        residual_dof=float(whitened.residual_dof[0]),
    )
