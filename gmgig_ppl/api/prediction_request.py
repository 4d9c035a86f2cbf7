"""A user's rows to predict, paired with the moments that cover their tasks."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.categories import compute_category_codes
from gmgig_ppl.data.frames import DataInput, LabelledArray, wrap_like
from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.prediction_input import PredictionInput
from gmgig_ppl.data.validation import find_first_index, validate_trials
from gmgig_ppl.model.responses import Levels
from gmgig_ppl.pipeline import FitResult
from gmgig_ppl.prediction.added_tasks import AddedTaskMoments
from gmgig_ppl.prediction.extra_predictor import ExtraPredictorMoments
from gmgig_ppl.prediction.moments import FittedMoments
from gmgig_ppl.prediction.new_tasks import compute_new_task_loadings, compute_new_task_prior
from gmgig_ppl.prediction.predictor import Predictor


class PredictionRequest(NamedTuple):
    inputs: PredictionInput  # labels the results
    predictor: Predictor

    @classmethod
    def from_batch(cls, result: FitResult, batch: Batch, new_tasks: str) -> Self:
        """Read the `X`, `task`, `offset` and `trials` of `batch`."""
        inputs = PredictionInput.from_batch(result.schema, result.tasks, batch, new_tasks)
        _validate_trials(result, inputs)
        moments = result.moments
        if inputs.has_unknown_tasks:  # they have the index after the last task
            fitted = require_population(result)
            added = (task.posterior for task in result.added_tasks)
            moments = AddedTaskMoments(fitted, (*added, compute_new_task_prior(fitted)))
            if extra := result.extra_predictor:
                if extra.has_task_columns:
                    raise ValueError(
                        "new_tasks='population' needs an extra_predictor that returns shape (N,), "
                        "but it returns one column for each fitted task."
                    )
                moments = ExtraPredictorMoments(moments, extra, compute_new_task_loadings(fitted))
        return cls(inputs, Predictor(moments, inputs.observations))

    def with_responses(self, argument: str, Y: DataInput) -> Predictor:
        """Return the predictor for the same rows with the responses `Y`, named `argument`."""
        observations = self.inputs.read_responses(argument, Y)
        moments = self.predictor.moments
        responses = moments.fitted.model.responses
        self._validate_fitted_categories(argument, observations, responses.levels)
        try:
            responses.validate(observations, (*self.inputs.tasks, "population"))
        except ValueError as error:
            if argument != "Y":
                error.add_note(f"These entries of Y were passed as {argument}=.")
            raise
        return Predictor(moments, observations)

    def _validate_fitted_categories(
        self, argument: str, observations: Observations, levels: Levels
    ) -> None:
        """Reject, by its label, a declared category that the model has no cutpoint for."""
        schema = self.inputs.schema
        categories = schema.list_column_categories()
        if len(levels) not in (1, len(categories)):
            return
        for column, labels in enumerate(categories):
            if not labels:
                continue
            codes = compute_category_codes(labels)
            is_fitted = np.isin(codes, levels[column % len(levels)])
            values = observations.Y if observations.Y.ndim == 1 else observations.Y[:, column]
            if (index := find_first_index(np.isin(values, codes[~is_fitted]))) is not None:
                label = labels[np.searchsorted(codes, values[index])]
                fitted_labels = format_labels(repr(labels[i]) for i in np.flatnonzero(is_fitted))
                raise ValueError(
                    f"Output {schema.outputs[column]!r} of {argument} has {label!r} in row "
                    f"{index[0]}, but no training row had that category. Merge it with one of "
                    f"{fitted_labels}, or add rows that have it with update."
                )

    def condition_on(self, given: DataInput | None) -> Predictor:
        """Return the predictor that is conditional on the cells of `given` that are not NaN."""
        if given is None:
            return self.predictor
        return replace(self.with_responses("given", given), is_conditional=True)

    def predict_category_probabilities(
        self, result: FitResult, given: DataInput | None
    ) -> LabelledArray | dict[Hashable, LabelledArray]:
        """Return the result of `Posterior.predict_proba`."""
        categories = list_categories(result)
        if not categories:
            raise ValueError(
                f"predict_proba needs an ordinal output, got {result.model.family.name}. For a "
                "bernoulli output, predict returns the probability."
            )
        if self.inputs.schema.layout != result.schema.layout:
            raise ValueError("predict_proba takes task= only after a fit in long form.")
        outputs = result.schema.outputs
        probabilities = np.asarray(self.condition_on(given).predict_probabilities())
        if probabilities.ndim == 2:
            probabilities = probabilities[:, None]
        tables = {
            output: wrap_like(
                self.inputs.source, probabilities[:, outputs.index(output), : len(labels)], labels
            )
            for output, labels in categories.items()
        }
        return tables if len(outputs) > 1 else tables[outputs[0]]

    def compute_log_density(self, Y: DataInput, given: DataInput | None) -> Array:
        """Return each row's log density of the cells that `Y` has and `given` lacks."""
        predictor = self.with_responses("Y", Y)
        if given is None:
            return predictor.compute_log_density()
        condition = self.with_responses("given", given)
        values = predictor.observations.Y
        given_values = condition.observations.Y
        if (index := find_first_index(np.abs(values - given_values) > 0)) is not None:
            raise ValueError(
                f"Y has {values[index]} and given has {given_values[index]} in the same cell of "
                f"row {index[0]}. A cell that both have must be equal."
            )
        union = predictor.observations._replace(Y=np.where(np.isnan(values), given_values, values))
        return (
            replace(predictor, observations=union).compute_log_density()
            - condition.compute_log_density()
        )


def list_categories(result: FitResult) -> dict[Hashable, list[Hashable]]:
    """Return the categories of each ordinal output. Whole numbers are integers."""
    categories: dict[Hashable, list[Hashable]] = {}
    for output, levels in zip(result.schema.outputs, result.model.responses.levels, strict=False):
        labels_by_code = {}
        if labels := result.schema.categories.get(output):
            labels_by_code = dict(zip(compute_category_codes(labels), labels, strict=True))
        if levels:
            categories[output] = [
                labels_by_code.get(level, int(level) if level.is_integer() else level)
                for level in levels
            ]
    return categories


def _validate_trials(result: FitResult, inputs: PredictionInput) -> None:
    rows = inputs.observations
    family = result.model.family
    if rows.trials is None and family.has_trials:
        raise ValueError(
            "The binomial likelihood needs trials= here too. With trials=1, a prediction is a "
            "probability."
        )
    if rows.trials is not None and not family.has_trials:
        raise ValueError(f"trials= applies only to the binomial likelihood, got {family.name}.")
    if rows.trials is not None:
        is_used = ~np.isnan(rows.trials) & result.model.responses.locate_trials(rows)
        validate_trials(rows, (*inputs.tasks, "population"), is_used)


def require_population(result: FitResult) -> FittedMoments:
    """Return the moments that define the population of tasks, or raise ValueError."""
    if result.row_space:
        raise ValueError(
            "With many more features than rows, a new task needs a new fit of all the tasks."
        )
    if not result.model.responses.is_shared:
        raise ValueError(
            f"Each output of this {result.model.family.name} model has its own family or "
            "parameters, so a new task needs a new fit of all the tasks."
        )
    return result.moments.fitted
