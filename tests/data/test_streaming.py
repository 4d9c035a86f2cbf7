"""Training data from iterators and memory maps, and incremental updates."""

import gc
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest

from gmgig_ppl import GMGIG, fit, limits
from tests import sample_data
from tests.sample_data import assert_same_fit, fit_default

X, Y = sample_data.make_wide_data()
_, y, task = sample_data.make_long_data()


def split_into_batches(*arrays, ends=(1, 1, 8, 40)):
    return zip(*(np.split(array, ends) for array in arrays), strict=True)


@pytest.fixture
def disable_row_storage(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_OBSERVATION_BYTES", 0)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_wide_batches_equal_in_memory_fit(missing_fraction):
    assert_same_fit(
        fit_default(
            split_into_batches(*sample_data.make_wide_data(missing_fraction=missing_fraction))
        ),
        sample_data.get_wide_posterior(missing_fraction),
    )


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_fit_from_statistics_is_accurate_with_large_means(
    disable_row_storage, missing_fraction, tmp_path
):
    X, Y = sample_data.make_wide_data(missing_fraction=missing_fraction)
    Y[:8] = sample_data.make_wide_data()[1][:8]
    posterior = fit_default(split_into_batches(X + 1e8, Y - 1e8))
    expected = fit(GMGIG(residual_rank=0), X, Y)  # row factors need the rows
    with pytest.raises(ValueError, match="needs the training rows"):
        posterior.save(tmp_path / "fit.npz", rows=True)
    # float64 values near 1e8 have a rounding error of 1e-8.
    assert np.abs((posterior.coef - expected.coef) / expected.coef_sd).max() < 1e-4
    assert np.abs(posterior.predict(X + 1e8) + 1e8 - expected.predict(X)).max() < 1e-4


def test_long_batches_may_have_different_tasks(disable_row_storage):
    order = np.argsort(task)[::-1]
    unobserved_batch = {"X": X[:2], "Y": np.full(2, np.nan), "task": ["none", "none"]}
    posterior = fit_default(
        iter(
            [
                unobserved_batch,
                *split_into_batches(X[order], y[order], task[order]),
                unobserved_batch,
            ]
        )
    )
    assert posterior.tasks == sample_data.TASKS
    assert_same_fit(posterior, fit_default(X, y, task=task))


def test_frame_batches_accept_formula_or_column_names(tmp_path):
    frame = sample_data.make_long_frame()
    frame.to_csv(tmp_path / "rows.csv", index=False)
    with pd.read_csv(tmp_path / "rows.csv", chunksize=7) as reader:
        assert_same_fit(
            fit_default("y ~ .", data=reader, task="group"), sample_data.get_long_posterior()
        )
    batches = iter([frame[:20], frame[20:][frame.columns[::-1]]])
    assert_same_fit(fit_default(batches, "y", task="group"), sample_data.get_long_posterior())


def test_categorical_in_batches_requires_declared_levels():
    frame = sample_data.make_long_frame().assign(site=np.repeat(["p", "q", "r"], 20))
    formula = "y ~ age + dose + site"
    categorical_frame = frame.astype({"site": "category"})
    with pytest.raises(ValueError, match="levels="):
        fit_default(formula, data=iter([frame[:30], frame[30:]]), task="group")
    expected = fit_default(formula, data=frame, task="group")
    assert_same_fit(
        fit_default(
            formula, data=iter([categorical_frame[:9], categorical_frame[9:]]), task="group"
        ),
        expected,
    )
    formula_with_levels = "y ~ age + dose + C(site, levels=['p', 'q', 'r'])"
    assert_same_fit(
        fit_default(formula_with_levels, data=iter([frame[:9], frame[9:]]), task="group"), expected
    )


def test_options_that_need_a_second_pass_are_rejected(disable_row_storage):
    with pytest.raises(ValueError, match="bernoulli likelihood needs the training rows"):
        fit(GMGIG(likelihood="bernoulli"), split_into_batches(X, Y > 2))
    with pytest.raises(ValueError, match="correlated residuals needs the training rows"):
        fit(
            GMGIG(residual_cov="full"),
            split_into_batches(*sample_data.make_wide_data(missing_fraction=0.2)),
        )
    with pytest.raises(ValueError, match=r"scale\(age\).*a separate pass"):
        fit_default("y ~ scale(age)", data=iter([sample_data.make_long_frame()]), task="group")


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ([], "gave no rows"),
        ([X], "must be a tuple"),
        ([(X, Y), (X[:, :3], Y)], r"(?s)must be \(rows, 4\).*batch 1"),
        ([(X, Y), (X, Y), (X * np.nan, Y)], "(?s)NaN in column 0, row 0.*batch 2"),
        ([(X, y, task), (X, y)], "task= is needed"),
    ],
)
def test_invalid_batch_raises_descriptive_error(stream, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_default(iter(stream))


def test_memory_map_is_not_copied(tmp_path, disable_row_storage):
    arrays = [array.astype(np.float32) for array in sample_data.make_wide_data(1_000_000)]
    expected = fit_default(*arrays)
    for name, array in zip("XY", arrays, strict=True):
        np.save(tmp_path / name, array)
    tracemalloc.start()
    posterior = fit_default(*(np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "XY"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.1 * sum(array.nbytes for array in arrays)
    assert_same_fit(posterior, expected)


def test_update_equals_fit_to_all_rows():
    initial_posterior = fit_default(X[:25], Y[:25])
    initial_coef = initial_posterior.coef
    assert_same_fit(initial_posterior.update(X[25:], Y[25:]), sample_data.get_wide_posterior())
    assert_same_fit(
        initial_posterior.update(split_into_batches(X[25:], Y[25:])),
        sample_data.get_wide_posterior(),
    )
    assert np.array_equal(initial_posterior.coef, initial_coef)


def test_update_includes_added_tasks_and_their_features():
    signs = {"a": 1.0, "b": -1.0, "c": 0.2}
    expected = fit_default(X, y, task=task, task_features=signs)
    initial_rows = task != "a"
    new_rows = np.flatnonzero(task == "a")
    initial_posterior = fit_default(
        X[initial_rows], y[initial_rows], task=task[initial_rows], task_features=signs
    )
    with pytest.raises(ValueError, match="task_features, so they are needed for a"):
        initial_posterior.update(X[new_rows], y[new_rows], task="a")
    assert_same_fit(
        initial_posterior.update(X[new_rows], y[new_rows], task="a", task_features=signs), expected
    )
    extended_posterior = initial_posterior.add_task(
        "a", X[new_rows[:3]], y[new_rows[:3]], task_features=signs
    )
    assert_same_fit(extended_posterior.update(X[new_rows[3:]], y[new_rows[3:]], task="A"), expected)


@pytest.fixture
def compilations():
    """Yield a list that receives one entry for each program that JAX lowers."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    jax.jit(lambda x: x + 1)(0)
    assert events.pop() is not None
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.versions
@pytest.mark.parametrize("layout", ["wide", "long"])
def test_repeated_fits_do_not_compile_or_leak_memory(layout, compilations):
    def fit_new_data(row_count):
        if layout == "wide":
            fit_default(*sample_data.make_wide_data(row_count, seed=row_count))
        else:
            X, y, task = sample_data.make_long_data(row_count, seed=row_count)
            fit_default(X, y, task=task)

    for row_count in range(30, 35):
        fit_new_data(row_count)
    compilations.clear()
    gc.collect()
    array_count = len(jax.live_arrays())
    object_count = len(gc.get_objects())
    for row_count in range(35, 85):
        fit_new_data(row_count)
    gc.collect()
    assert compilations == []
    assert len(jax.live_arrays()) <= array_count
    assert len(gc.get_objects()) - object_count < 500
