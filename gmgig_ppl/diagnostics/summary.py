"""The summary tables of a fit."""

import itertools
from functools import cached_property

import numpy as np
import pandas as pd

from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.diagnostics import population_tables
from gmgig_ppl.diagnostics.report import Report, build_index
from gmgig_ppl.linalg import Dense
from gmgig_ppl.pipeline import FitResult
from gmgig_ppl.prediction.link_covariance import compute_link_covariance
from gmgig_ppl.prediction.population import compute_squared_scales

_MAX_TASKS_IN_PAIRS = 300
_PRINTED_PAIR_COUNT = 10
# A pair is listed from this correlation on, or from this many standard errors if that is more.
_MIN_PAIR_CORRELATION = 0.3
_MIN_PAIR_STANDARD_ERRORS = 2.0


class Summary(Report):
    """The tables of `Posterior.summary`, which print together. Each is computed on first use.

    A table of estimates has the columns `mean` and `sd`, and the two ends of a central interval.
    """

    def __init__(self, result: FitResult, level: float) -> None:
        self._result = result
        self._level = level

    @cached_property
    def population(self) -> pd.DataFrame:
        """The population mean of the intercept at X = 0 and of each feature's coefficient."""
        return population_tables.build_population_table(self._result, self._level)

    @cached_property
    def covariate_effects(self) -> pd.DataFrame | None:
        """The change of those means per unit of each of the `task_features`, if there are any."""
        return population_tables.build_covariate_table(self._result, self._level)

    @cached_property
    def variance_components(self) -> pd.DataFrame:
        """The SDs between tasks of the intercept and each shrunk feature, and the residual SD.

        With several outputs, the index has a second level, `task`. An output has a "residual" if
        its family has a scale. That includes any "row factors", whose SD is also listed.
        """
        return population_tables.build_variance_table(self._result, self._level)

    @cached_property
    def family_parameters(self) -> pd.DataFrame | None:
        """Each output's `dispersion`, `dof`, `residual_scale` and cutpoints, if there are any.

        The index is (parameter, output, category), with P(y ≤ category) = sigmoid(cutpoint − η).
        """
        return population_tables.build_family_table(self._result, self._level)

    @cached_property
    def extra_sites(self) -> pd.DataFrame | None:
        """Each element of the sites of `extra_predictor`, if it has any."""
        return population_tables.build_extra_site_table(self._result, self._level)

    @cached_property
    def feature_pairs(self) -> pd.DataFrame | None:
        """The entries of `feature_correlation`, for 1 to 30 shrunk features."""
        return population_tables.build_correlation_table(self._result, self._level)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """Each task's number of `rows`, its `total weight`, and any `residual scale`.

        The scale includes the row factors. Outputs of different families also have their `family`.
        """
        return _build_task_table(self._result)

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """Each intercept and coefficient, indexed by task and feature."""
        return _build_coefficient_table(self._result, self._level)

    @cached_property
    def pairs(self) -> pd.DataFrame | None:
        """The pairs of tasks that are related beyond the shared mean, or by their residuals.

        The columns are the `task correlation`, the same `without shared mean` and, where defined,
        the `residual correlation` and the `rows in common`. None with one task, or more than 300.
        """
        if self._all_pairs is None:
            return None
        return self._all_pairs[_is_related(self._result, self._all_pairs)]

    @cached_property
    def _all_pairs(self) -> pd.DataFrame | None:
        if not 1 < self._result.model.task_count <= _MAX_TASKS_IN_PAIRS:
            return None
        return _build_pair_table(self._result)

    @cached_property
    def notes(self) -> list[str]:
        """The convergence message, and any caveat about the tables."""
        notes = [self._result.diagnostics.message]
        if self._result.model.spec.mean_features:
            notes.append(
                "The slopes are within-task effects, because the model includes the tasks' mean "
                "features. With mean_features=False they would include the differences between "
                "tasks."
            )
        if self._result.model.has_free_intercepts and self._result.schema.layout == "long":
            notes.append(
                "The tasks' features lie far apart, so the intercepts are not pooled, and the "
                "slopes are within-task effects."
            )
        pairs = self._all_pairs
        if (
            pairs is not None
            and "rows in common" in pairs
            and len(disjoint := pairs.index[pairs["rows in common"] == 0])
        ):
            names = format_labels([f"{first} and {second}" for first, second in disjoint])
            notes.append(
                "These tasks have no rows in common, so their residual correlation is only "
                f"inferred from the other pairs: {names}."
            )
        return notes

    def _list_parts(self) -> list[str | pd.DataFrame]:
        tables = {
            "Population:": self.population,
            "Effects of the task features:": self.covariate_effects,
            "Variance components, as SDs:": self.variance_components,
            "Parameters of the families:": self.family_parameters,
            "Sites of the extra predictor:": self.extra_sites,
            "Tasks:": self.tasks,
            "Coefficients:": self.coefficients,
            "The most related pairs:": None
            if self.pairs is None
            else self.pairs.head(_PRINTED_PAIR_COUNT),
        }
        parts: list[str | pd.DataFrame] = [*self.notes]
        for title, table in tables.items():
            if table is not None and not table.empty:
                parts += [title, table]
        return parts


def _build_task_table(result: FitResult) -> pd.DataFrame:
    weights = [*result.task_weights, *(task.total_weight for task in result.added_tasks)]
    datasets = [result.dataset, *(task.dataset for task in result.added_tasks)]
    columns = {
        "rows": np.concatenate([dataset.row_counts for dataset in datasets]).round().astype(int),
        "total weight": np.multiply(weights, result.dataset.weight_unit or 1),
    }
    table = pd.DataFrame(columns, build_index(result.tasks))
    responses = result.model.responses
    if len(set(responses.families)) > 1:
        table["family"] = [family.name for family in responses.families]
    moments = result.moments
    variances = compute_squared_scales(
        responses, moments.residual_variance, moments.fitted.family_sites
    )
    if not np.isnan(variances).all():
        table["residual scale"] = (variances + moments.loadings.factor_variances) ** 0.5
    return table


def _build_coefficient_table(result: FitResult, level: float) -> pd.DataFrame:
    W, mu = result.moments.coefficient_means
    W_sd, mu_sd = result.moments.compute_coefficient_sds()
    columns = population_tables.select_reported_entries(result)
    mean = np.column_stack([mu, W])[:, columns].ravel()
    sd = np.column_stack([mu_sd, W_sd])[:, columns].ravel()
    features = population_tables.build_feature_index(result)
    index = pd.MultiIndex.from_product([build_index(result.tasks), features])
    return population_tables.build_normal_table(mean, sd, level, index)


def _build_pair_table(result: FitResult) -> pd.DataFrame:
    upper = np.triu_indices(result.model.task_count, 1)
    moments = result.moments.fitted
    columns = {
        "task correlation": moments.compute_task_correlation()[upper],
        "without shared mean": moments.compute_task_correlation(include_shared_mean=False)[upper],
    }
    residual_cov = result.approximation.covariances["R"]
    if result.model.residual_rank:
        residual_cov = Dense(compute_link_covariance(result.fitted_moments))
    if not residual_cov.is_diagonal:
        columns["residual correlation"] = residual_cov.to_correlation()[upper]
    observations = result.dataset.observations
    if observations is not None and observations.task is None:
        mask = observations.observed_mask.astype(float)
        columns["rows in common"] = (mask.T @ mask)[upper].astype(int)
    pairs = itertools.combinations(result.dataset.tasks, 2)
    index = pd.MultiIndex.from_tuples(pairs, names=["task", "other task"])
    return pd.DataFrame(columns, index).sort_values("task correlation", key=abs, ascending=False)


def _is_related(result: FitResult, pairs: pd.DataFrame) -> pd.Series:
    threshold = _MIN_PAIR_CORRELATION
    if result.model.hyperparameters.has_population_prior:
        # Independent groups with correlated slopes have chance correlations of about 1/√D.
        D = max(result.model.shrunk_term.column_count, 1)
        threshold = max(threshold, _MIN_PAIR_STANDARD_ERRORS / D**0.5)
    is_related = pairs["without shared mean"].abs() >= threshold
    if "residual correlation" in pairs:
        is_related |= pairs["residual correlation"].abs() >= _MIN_PAIR_CORRELATION
    if "rows in common" in pairs:
        is_related |= pairs["rows in common"] == 0
    return is_related
