"""Labelled samples and the pointwise log-likelihood, for either generation of ArviZ."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
from numpyro import handlers

from gmgig_ppl import backend, limits
from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics import pointwise
from gmgig_ppl.diagnostics.family_parameters import list_entry_labels
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.extra_predictor import fill_unused_features
from gmgig_ppl.model.numpyro_model import (
    compute_linear_predictor,
    sample_model,
    sample_observations,
)
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.row_factors import LOADINGS, ROW_FACTORS
from gmgig_ppl.model.tracing import CHOLESKY_SUFFIX
from gmgig_ppl.pipeline import FitResult

if TYPE_CHECKING:
    import arviz
    import xarray

ArvizData: TypeAlias = "arviz.InferenceData | xarray.DataTree"

_PRIOR_SAMPLE_COUNT = 500
_DATETIME64_YEARS = range(1678, 2262)  # in nanoseconds


def build_arviz_data(
    result: FitResult,
    observations: Observations | None,
    *,
    sample_count: int | None,
    seed: int,
    posterior_predictive: bool,
    prior_predictive: bool,
    pointwise_unit: str,
) -> ArvizData:
    """Return the result of `Posterior.to_arviz`.

    Args:
        result: The fit.
        observations: Its training rows, or None to omit every group that needs them.
        sample_count: None keeps a sampler's chains, with their statistics.
        seed: For all samples.
        posterior_predictive: Whether to add that group.
        prior_predictive: Whether to add that group and the prior.
        pointwise_unit: Whether the log-likelihood is that of each "row" or of each "cell".
    """
    sites = result.moments.sample(sample_count, seed)
    coords, dims = _build_coordinates(result)
    groups: dict[str, dict] = {"posterior": sites}
    if result.diagnostics.sample_stats and sample_count is None:
        groups["sample_stats"] = result.diagnostics.sample_stats
    if observations is None:
        return _convert_groups(groups, coords, dims)

    cell_count = observations.Y.size
    by_cell = pointwise_unit == "cell"
    point_count = cell_count if by_cell else observations.row_count
    elements_per_sample = point_count + cell_count * posterior_predictive
    limits.require_memory(
        sites["mu"][..., 0].size * elements_per_sample
        + _PRIOR_SAMPLE_COUNT * cell_count * prior_predictive,
        "the values of each row in each draw",
        "Decrease num_draws, or pass log_likelihood=False.",
    )
    # A row with no observed cell has no log-likelihood.
    used_rows = np.flatnonzero(observations.used_row_mask)
    observations = observations.take(used_rows).copy()
    coords["row"] = used_rows.tolist()
    dims["Y"] = ["row", dims["V"][0]] if observations.task is None else ["row"]
    groups["observed_data"] = {"Y": observations.Y}
    with jax.enable_x64(True):
        row_groups = {}
        if posterior_predictive or not result.model.residual_rank:
            row_groups = _evaluate_rows(
                result, observations, sites, seed, posterior_predictive, by_cell
            )
        if result.model.residual_rank:
            row_groups["log_likelihood"] = pointwise.integrate_row_factors(
                result, observations, sites, by_cell
            )
        groups |= {name: {"Y": values} for name, values in row_groups.items()}
        if prior_predictive:
            prior = _sample_prior(result.model.copy_for_tracing(), observations, seed)
            groups["prior_predictive"] = {"Y": prior.pop("Y")}
            if result.added_tasks:  # the dimension "task" has entries that the prior lacks
                del prior["W"], prior["mu"]
            groups["prior"] = prior
    if by_cell and not observations.observed_mask.all():
        pointwise.flatten_observed_cells(groups, coords, dims)
    observed = groups["observed_data"]
    observed["Y"] = pointwise.cast_discrete_responses(result.model.responses, observed["Y"])
    return _convert_groups(groups, coords, dims)


def _build_coordinates(result: FitResult) -> tuple[dict[str, list], dict[str, list[str]]]:
    """Return the labels along each dimension, and the dimensions of each site."""
    model = result.model
    features = result.schema.design_features
    covariates = model.hyperparameters.covariate_labels
    labels: dict[str, Sequence[Hashable]] = {
        "task": result.tasks,
        "feature": features,
        "fitted_task": result.dataset.tasks,
        "covariate": covariates,
        "effect": ["shared", *covariates],
        "factor": [f"factor {index + 1}" for index in range(model.residual_rank)],
    }
    for term in model.feature_terms:
        labels[f"{term.name}_feature"] = [features[index] for index in term.feature_indices]
    # A dimension that has all tasks, or all features, takes the general name.
    renamed = {
        "fitted_task": "fitted_task" if result.added_tasks else "task",
        "shrunk_feature": "feature" if model.shrunk_term.has_all_features else "shrunk_feature",
    }

    dims = {"W": ["task", "feature"], "mu": ["task"], "V": [renamed["fitted_task"], "rank"]}
    for _, site in result.approximation.index.sites:
        names = filter(None, (site.row_dimension, site.column_dimension))
        dims[site.name] = [renamed.get(name, name) for name in names]
    dims |= {
        hyperpriors.COVARIATE_MULTIPLIER: ["covariate"],
        hyperpriors.INTERCEPT_EFFECT_MULTIPLIER: ["covariate"],
        hyperpriors.LATENT_MULTIPLIER: ["rank"],
        hyperpriors.INTERCEPT_SLOPES: [renamed["shrunk_feature"]],
        LOADINGS: [renamed["fitted_task"], "factor"],
    }
    for name, parameter_site in model.responses.parameter_sites.items():
        entry_labels = list_entry_labels(result, name)
        dimension = f"{name}_{'category' if parameter_site.is_vector else 'output'}"
        if result.schema.layout != "long" and entry_labels == list(result.dataset.tasks):
            dimension = renamed["fitted_task"]
        labels[dimension] = entry_labels
        dims[name] = [dimension]
    for name, covariance in result.approximation.covariances.items():
        first = renamed["shrunk_feature" if name == "Omega" else "fitted_task"]
        second = f"{first}_2"  # ArviZ rejects a repeated dimension
        labels[second] = labels[first]
        dims[name] = [first] if covariance.is_diagonal else [first, second]
        dims[name + CHOLESKY_SUFFIX] = dims[name]
    if extra := result.extra_predictor:
        dims |= extra.get_dimensions()
    return {name: _to_coordinate(values) for name, values in labels.items()}, dims


def _to_coordinate(labels: Sequence[Hashable]) -> list:
    """Return labels that netCDF can hold in one array. Any other or mixed types become text."""
    dates = [x for x in labels if isinstance(x, date) and not getattr(x, "tzinfo", None)]
    if dates and len(dates) == len(labels) and all(x.year in _DATETIME64_YEARS for x in dates):
        return list(np.array(labels, "datetime64[ns]"))
    types = set(map(type, labels))
    is_supported = len(types) == 1 and isinstance(labels[0], str | int | float)
    return list(labels) if is_supported else list(map(str, labels))


def _evaluate_rows(
    result: FitResult,
    observations: Observations,
    sites: dict[str, Array],
    seed: int,
    posterior_predictive: bool,
    by_cell: bool,
) -> dict[str, np.ndarray]:
    """Return the log-likelihood and, on request, a predictive draw of each row in each sample.

    With row factors there is only the predictive draw, which has new factors.
    """
    moments = result.moments.fitted
    extra = result.extra_predictor
    d = moments.task_count
    batch_shape = sites["mu"].shape[:2]

    def evaluate_sample(
        sample: tuple[Array, Array, Array, Covariance, dict[str, Array]],
    ) -> dict[str, Array]:
        key, W, mu, residual_cov, user_sites = sample
        responses = moments.model.responses
        eta = compute_linear_predictor(observations, W[:d], mu[:d])
        if extra:
            X = fill_unused_features(observations)
            eta += extra.predictor.evaluate(user_sites, X, observations.task)
        if LOADINGS in user_sites:
            key, factor_key = jax.random.split(key)
            factors = jax.random.normal(factor_key, (len(eta), moments.model.residual_rank))
            eta += factors @ user_sites[LOADINGS].T
        with handlers.trace() as trace:
            sample_observations(
                responses, user_sites, observations, eta, residual_cov, condition=True
            )
        distribution = trace["Y"]["fn"]
        if LOADINGS in user_sites:
            return {"posterior_predictive": distribution.sample(key)}
        if by_cell:
            log_likelihood = pointwise.compute_cell_log_likelihood(
                responses, user_sites, observations, eta, residual_cov
            )
        else:
            log_likelihood = trace["Y"]["scale"] * distribution.log_prob(trace["Y"]["value"])
        values = {"log_likelihood": log_likelihood}
        if posterior_predictive:
            values["posterior_predictive"] = distribution.sample(key)
        return values

    site_names = [*moments.family_sites, *(extra.latent_sites if extra else ())]
    if moments.model.residual_rank:
        site_names.append(LOADINGS)
    samples = (
        sites["W"],
        sites["mu"],
        moments.get_covariance_samples("R", sites),
        {name: sites[name] for name in site_names},
    )
    sample_count = batch_shape[0] * batch_shape[1]
    samples = jax.tree.map(lambda values: values.reshape(sample_count, *values.shape[2:]), samples)
    keys = jax.random.split(jax.random.key(seed), sample_count)
    groups = backend.jit(lambda samples: jax.lax.map(evaluate_sample, samples))((keys, *samples))
    return {
        name: np.asarray(values).reshape(*batch_shape, *values.shape[1:])
        for name, values in groups.items()
    }


def _sample_prior(
    model: ResolvedModel, observations: Observations, seed: int
) -> dict[str, np.ndarray]:
    limits.require_memory(
        _PRIOR_SAMPLE_COUNT * sum(model.count_site_elements().values()),
        "the draws from the prior",
        "Pass prior_predictive=False.",
    )
    if model.residual_rank:
        # The model function rejects frequencies, which affect a draw only through the center of X.
        if model.feature_center is None:
            center = np.asarray(observations.compute_feature_mean()[1])
            model = ResolvedModel(model.spec, replace(model.hyperparameters, feature_center=center))
        observations = observations._replace(weights=observations.precisions)

    def sample_once(key: Array) -> dict[str, Array]:
        with handlers.trace() as trace, handlers.seed(rng_seed=key):
            sample_model(model, observations, condition=False)
        trace.pop(ROW_FACTORS, None)
        return {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}

    keys = jax.random.split(jax.random.key(seed), _PRIOR_SAMPLE_COUNT)
    samples = backend.jit(lambda keys: jax.lax.map(sample_once, keys))(keys)
    if np.isnan(samples["W"]).any():
        raise ValueError("prior_predictive=True needs a proper prior, but the prior is improper.")
    return {name: np.asarray(values)[None] for name, values in samples.items()}


def _convert_groups(
    groups: dict[str, dict], coords: dict[str, list], dims: dict[str, list[str]]
) -> ArvizData:
    """Return an `InferenceData` under ArviZ 0.x, and a `DataTree` under ArviZ 1."""
    import arviz  # slow to import
    import xarray

    is_legacy = arviz.__version__.startswith("0.")
    datasets = {}
    for name, values in groups.items():
        site_dims = dims
        if name == "log_likelihood":  # that of rows lacks the dimension of tasks
            site_dims = dims | {"Y": dims["Y"][: values["Y"].ndim - 2]}
        used_dims = {site: site_dims[site] for site in values if site in site_dims}
        used_coords = {
            dim: coords[dim] for names in used_dims.values() for dim in names if dim in coords
        }
        options: dict = {"coords": used_coords, "dims": used_dims}
        if name in ("observed_data", "constant_data"):  # they have no chain and draw dimensions
            options["default_dims" if is_legacy else "sample_dims"] = []
        datasets[name] = arviz.dict_to_dataset(values, **options)
    return arviz.InferenceData(**datasets) if is_legacy else xarray.DataTree.from_dict(datasets)
