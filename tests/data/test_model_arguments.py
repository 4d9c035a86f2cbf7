"""The arguments of a direct call of the NumPyro model function."""

import jax
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmgig_ppl.data.model_arguments import read_model_arguments
from tests import sample_data

FEATURES = tuple(sample_data.FEATURES)
TASKS = tuple(sample_data.TASKS)


def read_resolved_arguments(X, Y=None, task=None, offset=None):
    return read_model_arguments(X, Y, task, None, offset, tasks=TASKS, features=FEATURES)


def read_unresolved_arguments(X, Y=None, task=None):
    return read_model_arguments(X, Y, task, None, None, tasks=None, features=None)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frame_columns_are_put_in_the_resolved_order(library):
    X, Y = sample_data.make_wide_frames()
    reversed_frames = [frame[frame.columns[::-1]] for frame in (X, Y)]
    if library == "polars":
        reversed_frames = [pl.DataFrame(frame.to_dict("list")) for frame in reversed_frames]
    observations, task_count, feature_count = read_resolved_arguments(*reversed_frames)
    assert (task_count, feature_count) == (3, 4)
    assert_allclose(np.hstack([observations.X, observations.Y]), np.hstack([X, Y]))


def test_omitted_responses_are_zero_and_row_offset_is_broadcast():
    X, _ = sample_data.make_wide_data()
    observations, _, _ = read_resolved_arguments(X, offset=np.arange(60))
    assert_array_equal(observations.Y, np.zeros((60, 3)))
    assert_array_equal(observations.offset, np.tile(np.arange(60)[:, None], 3))


def test_task_labels_are_encoded_as_indices():
    observations, _, _ = read_resolved_arguments(*sample_data.make_long_data())
    assert_array_equal(observations.task, np.arange(60) % 3)


def test_unresolved_model_infers_task_and_feature_counts():
    X, Y = sample_data.make_wide_data()
    assert read_unresolved_arguments(X, Y)[1:] == (3, 4)
    assert read_unresolved_arguments(X, Y[:, 0])[1:] == (1, 4)
    assert read_unresolved_arguments(np.stack([X, X], 1))[1:] == (2, 4)
    assert read_unresolved_arguments(X, task=np.arange(60) % 5)[1:] == (5, 4)


def test_tracers_are_passed_through():
    X, y, _ = sample_data.make_long_data()
    task = np.arange(60) % 3

    @jax.jit
    def read_traced_arguments(X, y, task):
        return read_model_arguments(X, y, task, None, None, tasks=(0, 1, 2), features=FEATURES)[0]

    assert_array_equal(read_traced_arguments(X, y, task).task, task)
    with pytest.raises(ValueError, match="traced array only if"):
        jax.jit(read_resolved_arguments)(X, y, task)


def test_invalid_arguments_raise_descriptive_errors():
    X, Y = sample_data.make_wide_frames()
    with pytest.raises(ValueError, match=r"X lacks the training columns \['dose'\]"):
        read_resolved_arguments(X.drop(columns="dose"), Y)
    with pytest.raises(ValueError, match=r"X has shape \(60, 2\).*\(rows, 4\)"):
        read_resolved_arguments(X.to_numpy()[:, :2], Y)
    with pytest.raises(ValueError, match=r"Y has shape \(60, 2\).*\(rows, 3\)"):
        read_resolved_arguments(X, Y.to_numpy()[:, :2])
    with pytest.raises(ValueError, match="Y has 59 rows, but X has 60"):
        read_resolved_arguments(X, Y[1:])
    with pytest.raises(ValueError, match="task 'z'"):
        read_resolved_arguments(X, Y["a"], ["z"] * 60)
    with pytest.raises(ValueError, match="number of tasks is unknown"):
        read_unresolved_arguments(X)
    with pytest.raises(ValueError, match="task must hold the integers"):
        read_unresolved_arguments(X, Y["a"], ["a"] * 60)
