"""Reading of new rows with the training schema."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.prediction_input import PredictionInput
from gmgig_ppl.data.streaming import read_dataset
from tests import sample_data

X, Y = sample_data.make_wide_frames()


def read_prediction_input(batch, new_tasks="error"):
    schema, dataset = read_dataset(Batch(X, Y))
    return PredictionInput.from_batch(schema, dataset.tasks, batch, new_tasks)


@pytest.mark.parametrize(("task", "shape"), [(None, (60, 3)), ("b", (60,))])
def test_unknown_responses_are_nan_without_allocation(task, shape):
    prediction_input = read_prediction_input(Batch(X, task=task))
    responses = prediction_input.observations.Y
    assert responses.shape == shape
    assert np.isnan(responses).all()
    assert not any(responses.strides)
    assert not prediction_input.has_unknown_tasks


def test_unknown_label_has_the_index_after_the_last_task():
    batch = Batch(X[:3], task=["c", "z", "a"])
    prediction_input = read_prediction_input(batch, new_tasks="population")
    assert prediction_input.has_unknown_tasks
    assert_array_equal(prediction_input.observations.task, [2, 3, 0])
    with pytest.raises(ValueError, match="Unknown task: 'z'"):
        read_prediction_input(batch)


def test_partial_responses_are_aligned_and_results_are_labelled():
    prediction_input = read_prediction_input(Batch(X))
    observations = prediction_input.read_responses("given", Y[["b"]][::-1])
    assert prediction_input.label_output(observations.Y).equals(Y.assign(a=np.nan, c=np.nan))
    assert prediction_input.label_output(np.zeros(60), "log_density").name == "log_density"


def test_task_column_takes_precedence_over_equal_label():
    frame = X.assign(y=Y.iloc[:, 0], g=["f", "g", "h"] * 20)
    schema, dataset = read_dataset(Batch(frame, None, "g"), f"y ~ {X.columns[0]}")
    inputs = PredictionInput.from_batch(schema, dataset.tasks, Batch(frame, task="g"), "error")
    assert_array_equal(inputs.observations.task, [0, 1, 2] * 20)
