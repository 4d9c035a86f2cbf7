"""The tables of a mixed model: the population mean, the variance components and correlations."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

from gmgig_ppl.backend import Array
from gmgig_ppl.data.constant_column import INTERCEPT_LABEL
from gmgig_ppl.diagnostics.family_parameters import (
    compute_cutpoints,
    list_categories,
    list_entry_labels,
    list_outputs,
)
from gmgig_ppl.diagnostics.report import build_index
from gmgig_ppl.model.families.ordinal import CUTPOINT_GAPS
from gmgig_ppl.pipeline import FitResult

RESIDUAL_LABEL = "residual"
ROW_FACTOR_LABEL = "row factors"
CUTPOINT_LABEL = "cutpoint"
_MAX_FEATURES_IN_PAIRS = 30
_SAMPLE_ELEMENTS = 2e7
_MIN_SAMPLE_COUNT = 50


def _build_interval_table(columns: list[Array], level: float, index: pd.Index) -> pd.DataFrame:
    names = ["mean", "sd", f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"]
    return pd.DataFrame(dict(zip(names, columns, strict=True)), index)


def build_normal_table(mean: Array, sd: Array, level: float, index: pd.Index) -> pd.DataFrame:
    half_width = ndtri((1 + level) / 2) * sd
    return _build_interval_table([mean, sd, mean - half_width, mean + half_width], level, index)


def _summarize_samples(samples: Array, level: float) -> np.ndarray:
    """Return the columns (4, k) of a table, for `samples` (n, k)."""
    quantiles = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return np.vstack([samples.mean(0), samples.std(0), quantiles])


def select_reported_entries(result: FitResult) -> slice:
    """Return the slice of an axis that starts with μ. It omits a μ that is 0."""
    return slice(int(result.model.intercept_term.is_absent), None)


def build_feature_index(result: FitResult) -> pd.Index:
    labels = (INTERCEPT_LABEL, *result.dataset.features)
    return build_index(labels[select_reported_entries(result)], "feature")


def list_varying_labels(result: FitResult) -> list[Hashable]:
    """Return the labels of any intercept and of the shrunk features."""
    features = result.dataset.features
    labels = [INTERCEPT_LABEL, *(features[index] for index in result.model.feature_indices.shrunk)]
    return labels[select_reported_entries(result)]


def build_population_table(result: FitResult, level: float) -> pd.DataFrame:
    mean, sd = np.array(result.population.compute_mean())[:, select_reported_entries(result)]
    return build_normal_table(mean, sd, level, build_feature_index(result))


def build_covariate_table(result: FitResult, level: float) -> pd.DataFrame | None:
    names = result.model.hyperparameters.covariates.names
    if not names or result.row_space:
        return None
    means, sds = np.stack(result.population.compute_covariate_effects(), 1)[
        ..., select_reported_entries(result)
    ]
    index = pd.MultiIndex.from_product(
        [build_index(names, "covariate"), build_feature_index(result)]
    )
    table = build_normal_table(means.ravel(), sds.ravel(), level, index)
    return table[table["sd"] > 0]  # without the coefficients that no covariate affects


def build_variance_table(result: FitResult, level: float) -> pd.DataFrame:
    model = result.model
    population = result.population
    # Without a population of intercepts, their prior SD is not an estimate.
    has_intercept = not model.intercept_term.is_absent
    first = int(has_intercept and (model.has_free_intercepts or model.task_count == 1))
    labels = list_varying_labels(result)[first:]
    sds = population.sample_between_task_sds()[:, first:]
    residual_variances = population.sample_residual_variances()
    has_scale = ~np.isnan(residual_variances[0])
    if result.schema.layout == "long" or model.task_count == 1:
        parts = [model.hyperparameters.task_scale.mean() * sds]
        if has_scale.all():
            weights = result.task_weights / result.task_weights.sum()
            parts.append((residual_variances @ weights[:, None]) ** 0.5)
            labels.append(RESIDUAL_LABEL)
        index = build_index(labels, "component")
    else:
        scales = population.sample_output_scales()
        step = (
            max(len(sds), len(scales))
            // max(int(_SAMPLE_ELEMENTS) // (sds[0].size * scales[0].size + 1), _MIN_SAMPLE_COUNT)
            + 1
        )
        parts = [component[::step, None] * scales[::step] for component in sds.T]
        is_reported = [np.ones(len(parts) * model.task_count, bool), has_scale]
        parts.append(residual_variances[:, has_scale] ** 0.5)
        labels.append(RESIDUAL_LABEL)
        if model.residual_rank:
            is_reported.append(np.ones(model.task_count, bool))
            parts.append(population.factor_variance_samples**0.5)
            labels.append(ROW_FACTOR_LABEL)
        levels = [build_index(labels, "component"), build_index(result.dataset.tasks)]
        index = pd.MultiIndex.from_product(levels)[np.concatenate(is_reported)]
    columns = np.hstack([np.zeros((4, 0)), *(_summarize_samples(part, level) for part in parts)])
    return _build_interval_table(list(columns), level, index)


def build_family_table(result: FitResult, level: float) -> pd.DataFrame | None:
    """A cutpoint has the label of the category below it, and other rows have the category ""."""
    labels: list[tuple[str, Hashable, Hashable]] = []
    parts = []
    samples = result.population.get_family_samples()
    gaps = samples.pop(CUTPOINT_GAPS, None)
    for name, values in samples.items():
        labels += [(name, output, "") for output in list_entry_labels(result, name)]
        parts.append(values)
    if gaps is not None:
        for output, label in enumerate(list_outputs(result)):
            # The only cutpoint between two categories is 0.
            if len(categories := list_categories(result, output)) > 2:
                labels += [(CUTPOINT_LABEL, label, category) for category in categories[:-1]]
                parts.append(compute_cutpoints(result, gaps, output))
    if not labels:
        return None
    names = ("parameter", "output", "category")
    index = pd.MultiIndex.from_arrays(list(map(build_index, zip(*labels, strict=True), names)))
    return _build_interval_table(list(_summarize_samples(np.hstack(parts), level)), level, index)


def build_extra_site_table(result: FitResult, level: float) -> pd.DataFrame | None:
    extra = result.extra_predictor
    if not (extra and extra.latent_sites):
        return None
    sites = extra.coupled_samples.sites
    sites = sites | {
        name: values[0]
        for name, values in extra.compute_deterministic_sites(
            {x: y[None] for x, y in sites.items()}
        ).items()
    }
    dimensions = extra.get_dimensions()

    def list_axis_labels(dimension: str, size: int) -> Sequence[Hashable]:
        is_task_axis = dimension == "task" and size == len(result.tasks)
        return result.tasks if is_task_axis else range(size)

    labels = [
        f"{name}[{', '.join(map(str, index))}]" if index else name
        for name, samples in sites.items()
        for index in itertools.product(*map(list_axis_labels, dimensions[name], samples.shape[1:]))
    ]
    samples = np.hstack([values.reshape(len(values), -1) for values in sites.values()])
    return _build_interval_table(
        list(_summarize_samples(samples, level)), level, build_index(labels, "site")
    )


def build_correlation_table(result: FitResult, level: float) -> pd.DataFrame | None:
    labels = list_varying_labels(result)
    if not 1 < len(labels) <= _MAX_FEATURES_IN_PAIRS + 1:
        return None
    samples = result.population.sample_correlations()[:, *np.triu_indices(len(labels), 1)]
    pairs = list(itertools.combinations(labels, 2))
    index = pd.MultiIndex.from_tuples(pairs, names=["feature", "other feature"])
    return _build_interval_table(list(_summarize_samples(samples, level)), level, index)
