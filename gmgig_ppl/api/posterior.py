"""`Posterior`, which presents a `FitResult` in the user's labels and units."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gmgig_ppl.api import incremental
from gmgig_ppl.api.prediction_request import PredictionRequest, list_categories, require_population
from gmgig_ppl.backend import Array
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.frames import DataInput, LabelledArray, to_python_label, wrap_like
from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.data.task_features import TaskFeaturesInput
from gmgig_ppl.data.validation import validate_integer, validate_interval_level
from gmgig_ppl.diagnostics.arviz_export import ArvizData, build_arviz_data
from gmgig_ppl.diagnostics.loo import compute_sharing_table
from gmgig_ppl.diagnostics.mcmc_comparison import MCMCComparison, build_verdict, compare_with_mcmc
from gmgig_ppl.diagnostics.pointwise import select_pointwise_unit
from gmgig_ppl.diagnostics.population_tables import list_varying_labels
from gmgig_ppl.diagnostics.predictive_checks.runner import run_model_checks
from gmgig_ppl.diagnostics.report import build_index
from gmgig_ppl.diagnostics.summary import Summary
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.io.storage import save_result
from gmgig_ppl.linalg import Dense
from gmgig_ppl.model.description import describe_resolved_model
from gmgig_ppl.model.formatting import Table, format_html_table, format_text_table
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.pipeline import FitOptions, FitResult, run_fit
from gmgig_ppl.prediction.link_covariance import compute_link_covariance
from gmgig_ppl.prediction.new_tasks import fit_new_task
from gmgig_ppl.prediction.relevance import compute_feature_relevance

_CHECK_OPTIONS: dict[str, object] = {"num_samples": 500, "dispersed_start": True}


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A fitted model of d tasks and D features, as `fit` and `load` return it. It is immutable.

    Arrays in give NumPy arrays out. After a fit to frames, coefficients and reports are pandas
    objects. Predictions have the type and the row index of their `X`.

    A method's `data` is the training data again, for a posterior that does not hold its rows: a
    frame for a formula, or a tuple `(X, Y, task, weights, offset, trials)`, which may end early.
    """

    result: FitResult

    @cached_property
    def model(self) -> GMGIG:
        """The resolved model."""
        return GMGIG.from_resolved(self.result.model)

    @property
    def tasks(self) -> list[Hashable]:
        """The task labels, in the order of every task axis."""
        return list(self.result.tasks)

    @property
    def features(self) -> list[Hashable]:
        """The feature labels, in the order of every feature axis."""
        return list(self.result.schema.features)

    def _label_by_task(
        self, values: Array, columns: Sequence[Hashable] | None = None
    ) -> LabelledArray:
        values = np.array(values)
        if not self.result.schema.is_labelled:
            return values
        if columns is None:
            return pd.Series(values, build_index(self.tasks))
        return pd.DataFrame(values, build_index(self.tasks), list(columns))

    def _label_coefficients(self, W: Array, mu: Array) -> tuple[LabelledArray, LabelledArray]:
        """Return the columns of W that belong to `features`, and the intercepts."""
        if self.result.schema.has_constant_column:
            mu = W[:, -1]
            W = W[:, :-1]
        return self._label_by_task(W, self.features), self._label_by_task(mu)

    @property
    def coef(self) -> LabelledArray:
        """The posterior mean of W, (d, D)."""
        return self._label_coefficients(*self.result.moments.coefficient_means)[0]

    @property
    def coef_sd(self) -> LabelledArray:
        """The posterior SD of W, (d, D)."""
        return self._label_coefficients(*self.result.moments.compute_coefficient_sds())[0]

    @property
    def feature_relevance(self) -> LabelledArray:
        """The share of each feature's coefficients that the data determine, (D,), from 0 to 1.

        It is Σₜ E[W]² / Σₜ E[W²] over the fitted tasks, in the unit of each output. Under a
        horseshoe or GIG prior, a feature above 0.5 counts as selected.
        """
        relevance = compute_feature_relevance(self.result.fitted_moments)
        if not self.result.schema.is_labelled:
            return relevance
        return pd.Series(relevance, build_index(self.features, "feature"), name="relevance")

    @property
    def intercept(self) -> LabelledArray:
        """The posterior mean of μ, (d,), or with `intercept="coefficient"` of that coefficient."""
        return self._label_coefficients(*self.result.moments.coefficient_means)[1]

    @property
    def task_correlation(self) -> LabelledArray:
        """The correlation of the tasks' coefficients under the fitted prior, (d, d).

        It comes from Σ + κ₂VVᵀ plus the terms of m and B, and is not the sample correlation of
        `coef`. An added task is uncorrelated with the others.
        """
        fitted_correlation = self.result.moments.fitted.compute_task_correlation()
        fitted_tasks = slice(len(fitted_correlation))
        correlation = np.eye(len(self.tasks))
        correlation[fitted_tasks, fitted_tasks] = fitted_correlation
        return self._label_by_task(correlation, self.tasks)

    @property
    def feature_correlation(self) -> LabelledArray:
        """The correlation between tasks of the intercept at X = 0 and the shrunk coefficients.

        It is a posterior mean, with the intercept first. `summary().feature_pairs` has intervals.
        """
        correlation = self.result.population.sample_correlations().mean(0)
        if not self.result.schema.is_labelled:
            return correlation
        labels = list_varying_labels(self.result)
        return pd.DataFrame(correlation, build_index(labels, "feature"), labels)

    @property
    def residual_correlation(self) -> LabelledArray:
        """The correlation matrix of the residuals on the link scale, (d, d).

        It is that of E[R] or, with row factors, of E[ΛΛᵀ] plus each output's own noise variance.
        That is π²/3 under a logit link, and under a log link it is a function of the mean count.
        """
        covariance = Dense(compute_link_covariance(self.result.moments))
        return self._label_by_task(covariance.to_correlation(), self.tasks)

    @property
    def loadings(self) -> LabelledArray:
        """The posterior mean of Λ, (d, k), up to a rotation. It has no columns without factors."""
        return self._label_by_task(self.result.moments.loadings.mean, self._factor_labels)

    @property
    def _factor_labels(self) -> list[str]:
        return [f"factor {index + 1}" for index in range(self.result.model.residual_rank)]

    @property
    def categories(self) -> dict[Hashable, list[Hashable]]:
        """The categories of each ordinal output, in increasing order."""
        return list_categories(self.result)

    def row_factors(
        self,
        X: DataInput,
        Y: DataInput | None = None,
        *,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
    ) -> LabelledArray:
        """Return the posterior mean of each row's factors u given its observed cells, (N, k).

        Args:
            X: As for `predict`.
            Y: As for `log_density`.
            offset: As for `predict`.
            trials: As for `predict`.
        """
        request = PredictionRequest.from_batch(
            self.result, Batch(X, None, None, None, offset, trials), "error"
        )
        predictor = request.with_responses("Y", self.result.schema.get_response_input(Batch(X, Y)))
        return wrap_like(X, np.asarray(predictor.predict_row_factors()), self._factor_labels)

    @property
    def diagnostics(self) -> Diagnostics:
        """The engine's convergence report."""
        return self.result.diagnostics

    @property
    def method(self) -> str:
        """The engine: "em", "svi", "gibbs" or "nuts"."""
        return self.diagnostics.method

    @property
    def converged(self) -> bool:
        """Whether the engine's convergence criterion holds."""
        return self.diagnostics.converged

    @property
    def elbo(self) -> np.ndarray:
        """The ELBO after each iteration. It is empty for a sampler."""
        return self.diagnostics.compute_elbo()

    def predict(
        self,
        X: DataInput,
        task: DataInput | None = None,
        given: DataInput | None = None,
        *,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        new_tasks: str = "error",
    ) -> LabelledArray:
        """Return the mean of a new observation, which for "bernoulli" is a probability.

        Args:
            X: The features of N rows, in the form of the training data.
            task: One label, one label per row, or the name of a column. Required in long form.
            given: Y, (N, d), with NaN in the cells to predict, or a frame of some of its columns.
                Its other cells are returned unchanged, and inform the predictions if the residuals
                are correlated. Without it, any row factors are integrated out.
            offset: A known part of the linear predictor. Required if the fit had one.
            trials: As for `fit`. Required for "binomial", where 1 gives a probability.
            new_tasks: "error" rejects an unknown label. "population" predicts a task from the
                population of the fitted ones.

        Returns:
            (N, d), or (N,) with `task`.
        """
        request = PredictionRequest.from_batch(
            self.result, Batch(X, None, task, None, offset, trials), new_tasks
        )
        return request.inputs.label_output(request.condition_on(given).predict_mean())

    def predict_proba(
        self,
        X: DataInput,
        task: DataInput | None = None,
        *,
        given: DataInput | None = None,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        new_tasks: str = "error",
    ) -> LabelledArray | dict[Hashable, LabelledArray]:
        """Return the probability of each category of the ordinal outputs.

        Args:
            X: As for `predict`.
            task: As for `predict`, in long form only.
            given: As for `predict`.
            offset: As for `predict`.
            trials: As for `predict`.
            new_tasks: As for `predict`.

        Returns:
            (N, J), with one column for each of the output's J `categories`. If the model has
                several outputs, a dict of these by ordinal output.
        """
        request = PredictionRequest.from_batch(
            self.result, Batch(X, None, task, None, offset, trials), new_tasks
        )
        return request.predict_category_probabilities(self.result, given)

    def predict_std(
        self,
        X: DataInput,
        task: DataInput | None = None,
        *,
        of: str = "observation",
        given: DataInput | None = None,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        new_tasks: str = "error",
    ) -> LabelledArray:
        """Return a predictive SD, in the shape of `predict`. It is 0 in a cell of `given`.

        Args:
            X: As for `predict`.
            task: As for `predict`.
            of: "observation" for a new observation, or "mean" for the linear predictor without
                any row factors.
            given: As for `predict`.
            offset: As for `predict`.
            trials: As for `predict`.
            new_tasks: As for `predict`.
        """
        request = PredictionRequest.from_batch(
            self.result, Batch(X, None, task, None, offset, trials), new_tasks
        )
        return request.inputs.label_output(
            request.condition_on(given).predict_std(_includes_noise(of))
        )

    def predict_interval(
        self,
        X: DataInput,
        task: DataInput | None = None,
        level: float = 0.9,
        *,
        of: str | None = None,
        given: DataInput | None = None,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        new_tasks: str = "error",
    ) -> tuple[LabelledArray, LabelledArray]:
        """Return the lower and upper ends of a central interval, each in the shape of `predict`.

        Args:
            X: As for `predict`.
            task: As for `predict`.
            level: The interval's probability, between 0 and 1.
            of: "observation" for a new observation, or "mean" for its mean. The default is "mean"
                for a "bernoulli" output, and otherwise "observation".
            given: As for `predict`.
            offset: As for `predict`.
            trials: As for `predict`.
            new_tasks: As for `predict`.
        """
        request = PredictionRequest.from_batch(
            self.result, Batch(X, None, task, None, offset, trials), new_tasks
        )
        level = validate_interval_level(level)
        includes_noise = None if of is None else _includes_noise(of)
        lower, upper = request.condition_on(given).predict_interval(level, includes_noise)
        return request.inputs.label_output(lower), request.inputs.label_output(upper)

    def log_density(
        self,
        X: DataInput,
        Y: DataInput | None = None,
        task: DataInput | None = None,
        *,
        given: DataInput | None = None,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        new_tasks: str = "error",
    ) -> LabelledArray:
        """Return the log predictive density of each row's observed cells, (N,).

        The cells of a row are treated jointly if the residuals are correlated.

        Args:
            X: As for `predict`.
            Y: The outputs, with NaN where not observed. By default their columns in `X`.
            task: As for `predict`.
            given: As for `predict`. The density is that of the cells that `Y` has and this lacks.
            offset: As for `predict`.
            trials: As for `predict`.
            new_tasks: As for `predict`.
        """
        request = PredictionRequest.from_batch(
            self.result, Batch(X, None, task, None, offset, trials), new_tasks
        )
        responses = self.result.schema.get_response_input(Batch(X, Y))
        return request.inputs.label_output(
            request.compute_log_density(responses, given), "log_density"
        )

    def draws(self, n: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
        """Return posterior samples (n, ...) of each site, by name.

        Args:
            n: The number of samples. A sampler's are selected at random from its chains.
            seed: The random seed.
        """
        sites = self.result.moments.sample(
            validate_integer("n", n, 1), validate_integer("seed", seed, 0)
        )
        return {name: np.reshape(values, (n, *values.shape[2:])) for name, values in sites.items()}

    def summary(self, level: float = 0.9) -> Summary:
        """Return the tables of the population, its variance components, the tasks and their pairs.

        Args:
            level: The probability of each interval.
        """
        return Summary(self.result, validate_interval_level(level))

    def to_arviz(
        self,
        data: object | None = None,
        *,
        num_draws: int | None = None,
        log_likelihood: bool = True,
        posterior_predictive: bool = False,
        prior_predictive: bool = False,
        pointwise: str | None = None,
        seed: int = 0,
    ) -> ArvizData:
        """Return samples with named dimensions, for ArviZ.

        Args:
            data: The training data, if the posterior does not hold its rows.
            num_draws: By default a sampler's chains as they are, and otherwise 1,000 samples.
            log_likelihood: Whether to include the observed data, and the log-likelihood of each
                row that has an observed cell.
            posterior_predictive: Whether to include a draw of Y for each sample.
            prior_predictive: Whether to include 500 samples from the prior, and Y for each.
            pointwise: With several outputs, whether the log-likelihood is that of each "row", or
                of each "cell" given the rest of its row, as `loo_pit` needs. The default is "cell"
                with `posterior_predictive`, and otherwise "row".
            seed: The random seed.

        Returns:
            An `arviz.InferenceData` under ArviZ 0.x, and an `xarray.DataTree` under ArviZ 1.
        """
        dataset = incremental.get_training_data(self.result, data)
        observations = None
        if log_likelihood or posterior_predictive or prior_predictive:
            observations = dataset.require_observations("Unless log_likelihood=False, to_arviz")
        return build_arviz_data(
            self.result,
            observations,
            sample_count=None if num_draws is None else validate_integer("num_draws", num_draws, 1),
            seed=seed,
            posterior_predictive=posterior_predictive,
            prior_predictive=prior_predictive,
            pointwise_unit=select_pointwise_unit(pointwise, observations, posterior_predictive),
        )

    def check(
        self,
        data: object | None = None,
        *,
        method: str = "gibbs",
        seed: int = 0,
        progress: bool = True,
        **options: object,
    ) -> "MCMCComparison[Posterior]":
        """Compare this fit with the exact posterior, and test the model against the training rows.

        The posterior predictive checks look for overdispersion, heavy tails, high-leverage rows
        and structure in the residuals. The verdict names the rows or tasks of each failure.

        Args:
            data: The training data, if the posterior does not hold its rows. Without rows, the
                model is not tested.
            method: "gibbs" or "nuts".
            seed: The random seed.
            progress: As for `fit`.
            **options: The sampler's options. `num_samples` is 500 by default, and
                `dispersed_start` is True.
        """
        if method not in ("gibbs", "nuts"):
            raise ValueError(f"method must be 'gibbs' or 'nuts', got method={method!r}.")
        fit_options = FitOptions(method, seed + 1, _CHECK_OPTIONS | options)
        dataset = incremental.get_training_data(self.result, data)
        exact = run_fit(self.model, self.result.schema, dataset, None, fit_options, progress)
        table = compare_with_mcmc(self.result, exact, dataset.observations, seed)
        model_report = run_model_checks(self.result, dataset.observations, seed)
        trusted, verdict = build_verdict(table, exact.diagnostics, model_report)
        return MCMCComparison(trusted, verdict, table, self, Posterior(exact), model_report.table)

    def sharing(self, data: object | None = None) -> pd.DataFrame:
        """Return each task's leave-one-out log density with and without sharing.

        A task of up to 30 rows is refitted alone without each row, and one of a single row gets
        NaN. Otherwise the variances keep their fitted values, which biases `alone` upward by about
        1 nat.

        Args:
            data: The training data, if the posterior does not hold its rows.

        Returns:
            A frame indexed by task, with the total weight `rows` and the summed log densities in
                this fit (`shared`), in a fit to the task's own rows (`alone`) and in one regression
                for all tasks (`pooled`). `gain` is `shared` minus `alone`, with standard error
                `gain se`.
        """
        return compute_sharing_table(self.result, incremental.get_training_data(self.result, data))

    def add_task(
        self,
        label: Hashable,
        X: DataInput,
        y: DataInput | None = None,
        *,
        weights: DataInput | None = None,
        weight_type: str | None = None,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        task_features: TaskFeaturesInput | None = None,
    ) -> "Posterior":
        """Return a posterior with one more task. The other tasks do not change.

        Args:
            label: The new task's label.
            X: Its features, (N, D), or a frame for a formula.
            y: Its output, (N,). By default its column in `X`.
            weights: As for `fit`.
            weight_type: As for `fit`. By default that of the fit.
            offset: As for `fit`.
            trials: As for `fit`.
            task_features: Its covariates, (q,). Required if the fit had `task_features`.
        """
        self.result.reject_extra_predictor("add_task", "Use update, which refits all tasks.")
        population = require_population(self.result)
        batch = Batch(X, y, None, weights, offset, trials)
        dataset, features = incremental.read_new_task(
            self.result, to_python_label(label), batch, weight_type, task_features
        )
        task = fit_new_task(population, dataset, features)
        return Posterior(replace(self.result, added_tasks=(*self.result.added_tasks, task)))

    def update(
        self,
        X: DataInput,
        Y: DataInput | None = None,
        *,
        task: DataInput | None = None,
        weights: DataInput | None = None,
        weight_type: str | None = None,
        offset: DataInput | None = None,
        trials: DataInput | None = None,
        task_features: TaskFeaturesInput | None = None,
        progress: bool = True,
    ) -> "Posterior":
        """Return the fit to the earlier rows and these together, with the same model and options.

        Args:
            X: As for `fit`, or a frame for a formula.
            Y: As for `fit`.
            task: As for `fit`. It may have new labels.
            weights: As for `fit`.
            weight_type: As for `fit`. By default that of the fit.
            offset: As for `fit`.
            trials: As for `fit`.
            task_features: The covariates of any new tasks.
            progress: As for `fit`.
        """
        result = self.result
        batch = Batch(X, Y, task, weights, offset, trials)
        schema, dataset, features = incremental.merge_training_data(
            result, batch, weight_type, task_features
        )
        model = result.declared_model
        return Posterior(run_fit(model, schema, dataset, features, result.options, progress))

    def save(
        self, path: str | os.PathLike[str], *, rows: bool = False, statistics: bool = False
    ) -> None:
        """Write the posterior to one file, atomically.

        Args:
            path: The file, which is replaced if it exists.
            rows: Whether to include the training rows, which `sharing` and `to_arviz` need.
            statistics: Whether to include the sufficient statistics, which `update` needs.
                `rows=True` includes them. Single rows can often be computed from them.
        """
        save_result(path, self.result, rows, statistics)

    def _describe(self) -> tuple[str, Table]:
        table = [
            ("tasks", format_labels(self.tasks)),
            ("features", format_labels(self.features)),
            ("observations", f"{self.result.task_weights.sum():,.0f}"),
            ("fit", self.diagnostics.message),
        ]
        return f"Posterior by {self.method}", table + describe_resolved_model(self.result.model)

    def __repr__(self) -> str:
        return format_text_table(*self._describe())

    def _repr_html_(self) -> str:
        return format_html_table(*self._describe())


def _includes_noise(of: str) -> bool:
    if of not in ("observation", "mean"):
        raise ValueError(f"of must be 'observation' or 'mean', got of={of!r}.")
    return of == "observation"
