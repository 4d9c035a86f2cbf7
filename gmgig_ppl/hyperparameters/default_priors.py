"""The initial model: default priors on the scale of the data, with every optional effect."""

from dataclasses import replace

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.task_covariates import TaskCovariates
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.data_scales import (
    DataScales,
    build_response_model,
    compute_output_sds,
)
from gmgig_ppl.inference.strategy import has_kronecker_structure
from gmgig_ppl.linalg import Dense, Diagonal
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import (
    BetaPrimePrior,
    CenteredPrior,
    ConjugatePrior,
    FixedCovariance,
    InverseWishartPrior,
    UnresolvedPrior,
)
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, Hyperprior, ScalePrior, SlopePrior
from gmgig_ppl.model.resolved import (
    WEAK_PRIOR_SCALE,
    ResolvedHyperparameters,
    ResolvedModel,
    size_covariance_prior,
)
from gmgig_ppl.model.spec import ModelSpec
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

# A rank above d and D is redundant. It is accepted up to this value, for presets on small data.
_MAX_REDUNDANT_RANK = 100


def initialize_model(
    spec: ModelSpec,
    dataset: Dataset,
    scales: DataScales,
    covariates: TaskCovariates,
    is_projected: bool,
) -> ResolvedModel:
    """Give every unresolved option an initial value, and every estimated scale a hyperprior.

    Args:
        spec: Each covariance must have a structure.
        dataset: The training data.
        scales: Its centers and units.
        covariates: U.
        is_projected: Whether the features are the axes of a row space, which needs m ∝ Ω.
    """
    d = len(dataset.tasks)
    task_scale = scales.task_scale
    shrunk_scale = scales.feature_scale[spec.partition_features(dataset.features).shrunk]
    D = len(shrunk_scale)
    # Intercepts are pooled if the tasks are groups of one output, or the outputs have no units.
    is_pooled = dataset.statistics.layout == "long" or not spec.family.has_units
    # m is a multiple of Ω in a row space, and where Ω selects the features.
    is_grouped = is_pooled and d > 1 and not (is_projected or spec.feature_cov.selects_features)
    rank = _get_initial_rank(spec, dataset, D, is_grouped)
    options: dict = {"rank": rank, "kappa2": 1.0 if spec.kappa2 is None else spec.kappa2}

    # A task's deviation adds Σₜₜ tr(Ω Cov(x)) to Var(y).
    signal_variance = CONFIG.signal_fraction / _compute_feature_trace(spec, shrunk_scale)
    variances = {
        "Sigma": signal_variance * task_scale**2,
        "Omega": shrunk_scale**-2.0,
        "R": CONFIG.residual_fraction * task_scale**2,
    }
    effect_variance = signal_variance
    if spec.task_cov.is_correlation:  # Ω has to carry the scale that Σ lacks
        variances["Omega"] = variances["Omega"] * variances["Sigma"].mean()
        effect_variance = signal_variance / variances["Sigma"].mean()
    if is_grouped:
        effect_variance = CONFIG.signal_fraction / max(D, 1)
    if spec.residual_cov.is_tied:
        options["sigma"] = spec.sigma or (CONFIG.residual_fraction / signal_variance) ** 0.5
        variances["Sigma"] = variances["R"] / options["sigma"] ** 2
    # Without μ, some coefficients carry the mean of y, and may be far larger than the others.
    has_heavy_tails = is_grouped or not spec.has_separate_intercept
    for site, prior in spec.covariance_priors.items():
        if isinstance(prior, UnresolvedPrior):
            options[COVARIANCE_OPTIONS[site]] = _build_prior(
                site, prior, variances[site], spec.prior_strength, has_heavy_tails
            )

    q = covariates.values.shape[1]
    has_shared_mean = D > 0 and (d > 1 if spec.shared_mean is None else spec.shared_mean)
    covariate_fractions = np.full(q, CONFIG.covariate_fraction if D else 0.0)
    intercept_scale = WEAK_PRIOR_SCALE * task_scale
    intercept_effect_variance = np.zeros(1 + q)
    if is_pooled:
        spread = WEAK_PRIOR_SCALE if scales.has_free_intercepts else CONFIG.pooled_intercept_scale
        intercept_scale = spread * scales.intercept_spread * task_scale
        intercept_effect_variance[0] = (WEAK_PRIOR_SCALE * scales.intercept_spread) ** 2
        intercept_effect_variance[1:] = (
            CONFIG.intercept_covariate_variance * scales.intercept_spread**2
        )
    responses = build_response_model(spec, dataset)
    units = task_scale.mean() * np.r_[1, covariates.inverse_scale]
    hyperparameters = ResolvedHyperparameters(
        tasks=dataset.tasks,
        features=dataset.features,
        task_scale=task_scale,
        unshrunk_scale=WEAK_PRIOR_SCALE / scales.feature_scale,
        intercept_loc=scales.intercept_loc,
        intercept_scale=intercept_scale,
        covariates=covariates,
        effect_variance=units**2 * effect_variance * np.r_[has_shared_mean, covariate_fractions],
        intercept_effect_variance=units**2 * intercept_effect_variance,
        effect_units=units,
        has_population_prior=is_grouped,
        feature_center=scales.feature_center,
        output_sds=compute_output_sds(dataset.statistics)
        if spec.family.has_units and not responses.units
        else None,
        has_one_output=dataset.statistics.layout == "long",
        levels=responses.levels if spec.family.has_levels else None,
    )
    model = ResolvedModel(replace(spec, **options), hyperparameters)
    priors = _build_covariance_hyperpriors(spec, model, variances)
    priors |= _build_effect_hyperpriors(spec, model, scales)
    return ResolvedModel(model.spec, replace(hyperparameters, hyperpriors=priors))


def _get_initial_rank(spec: ModelSpec, dataset: Dataset, D: int, is_grouped: bool) -> int:
    d = len(dataset.tasks)
    if spec.rank is not None:
        limits.require_at_most(
            spec.rank,
            max(d, D, _MAX_REDUNDANT_RANK),
            "rank",
            "A rank above the numbers of tasks and features is redundant.",
        )
        return spec.rank
    if (selected_variances := spec.feature_cov.selected_variances) is not None:
        D = int(np.count_nonzero(selected_variances))
    if has_kronecker_structure(spec, dataset):
        return min(CONFIG.max_kronecker_rank, d - 1, D)
    # Among groups, D − 1 factors and a diagonal Ω can represent any covariance of the slopes.
    return max(min(CONFIG.max_rank, d - 1, D - is_grouped), 0)


def _compute_feature_trace(spec: ModelSpec, shrunk_scale: Array) -> float:
    """Return Σⱼ Ωⱼⱼ Var(xⱼ), which is D unless Ω is fixed by the user or selects features."""
    prior = spec.feature_cov
    if prior.selects_features and len(shrunk_scale):
        conjugate = size_covariance_prior("Omega", prior, len(shrunk_scale)).conjugate_form
        assert conjugate is not None
        return float(conjugate.initial_value.diagonal() @ shrunk_scale**2)
    if prior.is_random or prior.is_learned or not len(shrunk_scale):
        return max(len(shrunk_scale), 1)
    Omega = size_covariance_prior("Omega", prior, len(shrunk_scale)).sample_site("Omega")
    return float(Omega.diagonal() @ shrunk_scale**2)


def _build_prior(
    site: str,
    prior: UnresolvedPrior,
    variances: Array,
    strength: float | None,
    has_heavy_tails: bool,
) -> ConjugatePrior:
    center: Diagonal | Dense = Diagonal(variances)
    if prior.structure == "fixed" or not center.size:
        return FixedCovariance(center, is_learned=True)
    if prior.structure == "full":
        validate_full_covariance_size(site, center.size)
        center = Dense(center.to_dense())
    elif site == "Omega" and has_heavy_tails:
        a, b = (strength / 2, strength / 2) if strength else CONFIG.feature_prior_shape
        return BetaPrimePrior(center, np.array(a, float), np.array(b, float), is_learned=True)
    strength = strength or CONFIG.prior_strength
    return InverseWishartPrior.from_marginal_dof(center, strength, is_learned=True)


def validate_full_covariance_size(site: str, size: int) -> None:
    limit = limits.MAX_DENSE_FEATURES if site == "Omega" else limits.MAX_DENSE_TASKS
    description = f"The size of a full {COVARIANCE_OPTIONS[site]}"
    limits.require_at_most(size, limit, description, "Use 'diagonal'.")


def _build_weak_prior(model: ResolvedModel, mode: Array | float) -> ScalePrior:
    """Return the hyperprior of a variance whose initial value is the unit of `mode`."""
    is_grouped = model.hyperparameters.has_population_prior
    a, b = CONFIG.grouped_hyperprior_shape if is_grouped else CONFIG.hyperprior_shape
    return ScalePrior.from_mode(a, b, CONFIG.hyperprior_mode * mode)


def _build_covariance_hyperpriors(
    spec: ModelSpec, model: ResolvedModel, default_variances: dict[str, Array]
) -> dict[str, Hyperprior]:
    priors = model.spec.covariance_priors
    has_features = bool(model.feature_indices.shrunk)
    is_estimated = {site: prior.is_learned for site, prior in priors.items()}
    # Σ sets the scale of W, unless it is a correlation matrix or its scale has another effect.
    is_coupled = is_estimated["Sigma"] and (spec.sigma is not None or spec.has_latent_mean)
    is_estimated["Omega"] &= has_features and (is_coupled or spec.task_cov.is_correlation)
    is_estimated["Sigma"] &= has_features or spec.residual_cov.is_tied

    result: dict[str, Hyperprior] = {}
    for site, prior in priors.items():
        if is_estimated[site]:
            assert isinstance(prior, CenteredPrior)
            # The center differs from the default if an earlier `resolve` estimated it.
            log_ratios = np.log(default_variances[site] / prior.center.diagonal())
            mode = np.exp(log_ratios.mean())
            result[COVARIANCE_MULTIPLIERS[site]] = _build_weak_prior(model, mode)
    if spec.residual_cov.is_tied and spec.sigma is None:
        result[hyperpriors.RESIDUAL_MULTIPLIER] = _build_weak_prior(model, 1.0)
    return result


def _build_effect_hyperpriors(
    spec: ModelSpec, model: ResolvedModel, scales: DataScales
) -> dict[str, Hyperprior]:
    term = model.shrunk_term
    hyperparameters = model.hyperparameters
    is_grouped = hyperparameters.has_population_prior
    q = len(term.effect_variance) - 1
    user_count = len(hyperparameters.covariates.names)

    def build_effect_prior(is_population: Array, mode: float, population_mode: float) -> ScalePrior:
        weak = _build_weak_prior(model, mode)
        population = ScalePrior.from_mode(*CONFIG.population_hyperprior_shape, population_mode)
        return ScalePrior(
            np.where(is_population, population.a, weak.a),
            np.where(is_population, population.b, weak.b),
            np.where(is_population, population.scale, weak.scale),
        )

    result: dict[str, Hyperprior] = {}
    population_mode = CONFIG.population_variance / CONFIG.signal_fraction
    is_user_covariate = is_grouped & (np.arange(q) < user_count)
    if term.has_shared_mean:
        prior = build_effect_prior(np.array(is_grouped), 1.0, population_mode)
        result[hyperpriors.SHARED_MULTIPLIER] = prior
    if term.has_covariates:
        prior = build_effect_prior(is_user_covariate, 1.0, population_mode / max(user_count, 1))
        result[hyperpriors.COVARIATE_MULTIPLIER] = prior
    if term.rank and spec.kappa2 is None:
        kappa2 = (
            CONFIG.grouped_latent_hyperprior_mode if is_grouped else CONFIG.latent_hyperprior_mode
        )
        mode = np.full(term.rank, kappa2 / CONFIG.hyperprior_mode)
        result[hyperpriors.LATENT_MULTIPLIER] = _build_weak_prior(model, mode)
    if scales.has_free_intercepts or not model.intercept_term.is_pooled:
        return result

    result[hyperpriors.INTERCEPT_MULTIPLIER] = _build_weak_prior(model, 1.0)
    if q:
        population_mode = CONFIG.population_variance / max(user_count, 1)
        prior = build_effect_prior(is_user_covariate, 1.0, population_mode)
        result[hyperpriors.INTERCEPT_EFFECT_MULTIPLIER] = prior
    D = term.column_count
    has_enough_tasks = model.task_count >= CONFIG.min_correlated_intercept_tasks
    if is_grouped and has_enough_tasks and 0 < D <= CONFIG.max_correlated_intercept_features:
        scale = CONFIG.intercept_slope_scale * scales.feature_scale[term.feature_indices] / D**0.5
        result[hyperpriors.INTERCEPT_SLOPES] = SlopePrior(scale, np.zeros(D))
    return result
