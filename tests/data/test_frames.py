"""pandas and Polars input: matching of columns, rows and labels, and labelled results."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from numpyro.handlers import seed
from numpyro.infer.util import log_density

from gmgig_ppl import GMGIG, fit, load
from tests import sample_data
from tests.sample_data import FEATURES, TASKS, assert_same_fit, fit_default


def to_polars(frame):
    return pl.DataFrame(frame.to_dict("list"))


def test_pandas_labels_propagate_to_results():
    X, Y = sample_data.make_wide_frames()
    posterior = sample_data.get_frame_posterior()
    assert_same_fit(posterior, sample_data.get_wide_posterior())
    assert (list(posterior.coef.index), list(posterior.coef.columns)) == (TASKS, FEATURES)
    assert list(posterior.task_correlation.columns) == list(posterior.intercept.index) == TASKS
    assert (
        posterior.summary().coefficients.loc[("b", "dose"), "mean"]
        == posterior.coef.loc["b", "dose"]
    )
    for result in (posterior.predict(X), posterior.predict_std(X), *posterior.predict_interval(X)):
        assert result.index.equals(X.index)
        assert list(result.columns) == TASKS
    assert posterior.log_density(X, Y).index.equals(X.index)


def test_array_input_returns_numpy_arrays():
    X, Y = sample_data.make_wide_data()
    posterior = sample_data.get_wide_posterior()
    results = (
        posterior.coef,
        posterior.intercept,
        posterior.task_correlation,
        posterior.predict(X),
        posterior.elbo,
    )
    assert {type(value) for value in (*results, posterior.log_density(X, Y))} == {np.ndarray}


def test_polars_input_returns_polars_frames():
    X, Y = sample_data.make_wide_frames(missing_fraction=0.2)
    X = to_polars(X)
    Y = to_polars(Y).fill_nan(None)
    posterior = fit_default(X, Y)
    expected = sample_data.get_wide_posterior(0.2)
    assert_same_fit(posterior, expected)
    predicted = posterior.predict(X.select(FEATURES[::-1]))
    assert predicted.columns == TASKS
    assert_allclose(predicted.to_numpy(), expected.predict(X.to_numpy()), atol=1e-7)
    assert isinstance(posterior.log_density(X, Y), pl.Series)
    assert posterior.predict(X.head(0)).shape == (0, 3)


@pytest.mark.parametrize("convert", [pd.DataFrame, to_polars])
def test_long_layout_arguments_accept_column_names(convert):
    frame = convert(sample_data.make_long_frame().assign(w=1.0))
    posterior = fit_default(frame, "y", task="group", weights="w")
    assert posterior.features == FEATURES
    assert_same_fit(posterior, sample_data.get_long_posterior())
    X, y, task = sample_data.make_long_data()
    assert_allclose(
        posterior.predict(frame), sample_data.get_long_posterior().predict(X, task), atol=1e-7
    )
    assert_allclose(
        posterior.log_density(frame),
        sample_data.get_long_posterior().log_density(X, y, task),
        atol=1e-6,
    )
    assert_allclose(
        posterior.predict(frame, "b"), sample_data.get_long_posterior().predict(X, "b"), atol=1e-7
    )


def test_task_string_selects_column_not_used_in_training():
    frame = sample_data.make_long_frame()
    posterior = fit_default(frame[FEATURES], frame["y"], task=frame["group"])
    assert posterior.predict(frame, "group").equals(posterior.predict(frame, frame["group"]))
    assert posterior.update(frame, "y", task="group").tasks == TASKS


def test_columns_match_by_name_ignoring_order_case_and_extra_columns():
    X, Y = sample_data.make_wide_frames()
    posterior = sample_data.get_frame_posterior()
    modified_X = X[FEATURES[::-1]].rename(columns={"age": " AGE"}).assign(note="text")
    pd.testing.assert_frame_equal(posterior.predict(modified_X), posterior.predict(X))
    assert_allclose(posterior.log_density(modified_X, Y[TASKS[::-1]]), posterior.log_density(X, Y))
    with pytest.raises(ValueError, match=r"X lacks the training columns \['dose'\]"):
        posterior.predict(X.drop(columns="dose"))
    with pytest.warns(UserWarning, match="no column names"):
        posterior.predict(X.to_numpy())


def test_given_accepts_subset_of_outputs():
    X, Y = sample_data.make_wide_frames()
    posterior = sample_data.get_frame_posterior()
    expected = posterior.predict(X, given=Y.assign(a=np.nan, c=np.nan))
    for given in (Y[["b"]], Y["b"][::-1], to_polars(Y[["b"]])):
        assert posterior.predict(X, given=given).equals(expected)
    with pytest.raises(ValueError, match="given lacks the training columns"):
        posterior.predict(X, given=Y.rename(columns={"b": "typo"}))


def test_resolved_model_matches_columns_by_name(x64):
    X, Y = sample_data.make_wide_frames()
    posterior = sample_data.get_frame_posterior()
    reversed_frames = X[FEATURES[::-1]], Y[TASKS[::-1]]
    refitted = fit(posterior.model, *reversed_frames)
    assert (refitted.features, refitted.tasks) == (FEATURES, TASKS)
    assert_same_fit(refitted, posterior)
    sites = {name: draws[0] for name, draws in posterior.draws(1).items()}
    model = seed(posterior.model, 0)
    expected, _ = log_density(model, (X.to_numpy(), Y.to_numpy()), {}, sites)
    actual, _ = log_density(model, reversed_frames, {}, sites)
    assert np.isfinite(expected)
    assert_allclose(actual, expected)


def test_rows_are_aligned_by_index():
    X, Y = sample_data.make_wide_frames()
    weights = pd.Series(np.arange(60) % 3, X.index)
    expected = fit_default(X, Y, weights=weights)
    assert_same_fit(
        fit_default(X, Y[::-1], weights=weights.sample(frac=1, random_state=0)), expected
    )
    assert_same_fit(fit_default(X.to_numpy(), Y, weights=weights[::-1]), expected)
    with pytest.raises(ValueError, match="Y has a different row index"):
        fit_default(X, Y.reset_index(drop=True))
    duplicate_index = np.arange(60) // 2
    assert_same_fit(
        fit_default(X.set_axis(duplicate_index), Y.set_axis(duplicate_index)),
        sample_data.get_frame_posterior(),
    )


@pytest.mark.parametrize("dtype", ["Int64", "int8", "uint8", "Float64", "float32", "object"])
def test_fit_is_independent_of_column_dtype(dtype):
    X, Y = sample_data.make_wide_frames(missing_fraction=0.2)
    X = (X * 10 + 60).round().assign(rate=X["rate"] > 0)
    Y = (Y * 10).round()
    expected = fit_default(X.astype(float), Y)
    converted_X = X.astype({"age": dtype, "dose": dtype, "rate": "boolean"})
    assert_same_fit(fit_default(converted_X, Y.astype("Int64")), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "object"])
def test_fit_is_independent_of_array_dtype(dtype):
    X, Y = (np.round(10 * value + 150) for value in sample_data.make_wide_data())
    posterior = fit_default(X.astype(dtype), Y.astype(dtype))
    expected = fit_default(X.tolist(), Y)
    assert_same_fit(posterior, expected)
    assert_allclose(posterior.predict_interval(X.astype(dtype)), expected.predict_interval(X))


def test_masked_entries_are_missing():
    X, Y = sample_data.make_wide_data(missing_fraction=0.2)
    masked = np.ma.array(np.nan_to_num(Y, nan=99), mask=np.isnan(Y))
    assert_same_fit(fit_default(X, masked), sample_data.get_wide_posterior(0.2))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.Categorical([1, 2] * 30), "not numeric"),
        (["1", "2"] * 30, "not numeric"),
        (np.arange(60) * 1j, "not numeric"),
        (pd.date_range("2020-01-01", periods=60), "dates"),
        (pd.to_timedelta(np.arange(60), "D"), "dates"),
    ],
)
def test_non_numeric_column_error_names_the_column(column, message):
    X, Y = sample_data.make_wide_frames()
    with pytest.raises(TypeError, match=f"Column 'dose' of X.*{message}"):
        fit_default(X.assign(dose=column), Y)


def test_duplicate_columns_and_lazy_frames_are_rejected():
    X, Y = sample_data.make_wide_frames()
    with pytest.raises(ValueError, match="more than one column named 'age'"):
        fit_default(X[["age", "age"]], Y)
    with pytest.raises(TypeError, match="collect"):
        fit_default(to_polars(X).lazy(), to_polars(Y))


def test_empty_rows_are_excluded_and_predicted_as_nan():
    frame = sample_data.make_long_frame().assign(w=1.0)
    padded = frame.reindex([-1, *range(30), -2, *range(30, 60), -3])
    posterior = fit_default(padded, "y", task="group", weights="w")
    assert_same_fit(posterior, sample_data.get_long_posterior())
    assert posterior.predict(padded).isna().equals(padded["y"].isna())
    X, Y = (frame.reindex(["none", *frame.index]) for frame in sample_data.make_wide_frames())
    posterior = fit_default(X, Y)
    assert_same_fit(posterior, sample_data.get_frame_posterior())
    for result in (
        posterior.predict(X),
        posterior.predict(X, given=Y),
        posterior.predict_interval(X)[0],
    ):
        assert result.isna().all(axis=1).tolist() == [True] + [False] * 60
    assert posterior.log_density(X, Y)["none"] == 0


DATES = [datetime.date(2020, 1, day) for day in (1, 2, 3)]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([10, 20, 30]),
        pd.Series([10, 20, 30], dtype="Int64"),
        pd.Series([0.5, 1.5, 2.5]),
        pd.Series(pd.Categorical(TASKS, ["unused", *TASKS])),
        pd.Series([1, "b", "c"]),
        pd.Series([("x", 1), ("x", 2), ("y", 1)]),
        pd.Series(DATES),
        pd.Series(pd.to_datetime(DATES)),
    ],
    ids=lambda column: f"{column.dtype}-{column[0]}",
)
def test_task_labels_of_any_type_survive_saving(column, tmp_path):
    X, y, task = sample_data.make_long_data()
    labels = pd.concat([column] * 20, ignore_index=True)
    posterior = fit_default(X, y, task=labels)
    posterior.save(tmp_path / "fit.npz")
    posterior = load(tmp_path / "fit.npz")
    assert posterior.tasks == list(column) == list(posterior.summary().tasks.index)
    expected = sample_data.get_long_posterior()
    assert_allclose(posterior.predict(X, labels.to_numpy()), expected.predict(X, task))
    if not isinstance(first := column.to_numpy()[0], tuple):
        assert_allclose(posterior.predict(X, first), expected.predict(X, "a"))


def test_task_labels_match_case_insensitively():
    X, _, task = sample_data.make_long_data()
    posterior = sample_data.get_long_posterior()
    assert_allclose(posterior.predict(X, np.char.upper(task)), posterior.predict(X, task))


def test_task_features_are_matched_by_label():
    frame = sample_data.make_long_frame()
    values = {"c": 0.2, "a": 1.0, "b": -1.0}
    expected = fit_default(frame, "y", task="group", task_features=np.array([1.0, -1.0, 0.2]))
    task_frame = pd.DataFrame({"group": [*values, "other"], "sign": [*values.values(), 5.0]})
    for task_features in (
        values,
        pd.Series(values),
        task_frame,
        task_frame.set_index("group"),
        to_polars(task_frame),
    ):
        assert_same_fit(
            fit_default(frame, "y", task="group", task_features=task_features), expected
        )
    with pytest.raises(ValueError, match="no row for task 'c'"):
        fit_default(frame, "y", task="group", task_features=task_frame[1:])


def test_html_output_escapes_labels():
    X, Y = sample_data.make_wide_frames()
    X = X.rename(columns={"age": "<img src=x>"})
    Y = Y.rename(columns={"a": "<script>$a$"})
    posterior = fit_default(X, Y)
    for value in (posterior, posterior.summary(), GMGIG(common=["<img src=x>"]), posterior.coef):
        markup = value._repr_html_()
        assert "<img" not in markup
        assert "<script" not in markup
        assert "&lt;img src=x&gt;" in markup
    assert "<script>$a$" in repr(posterior)
