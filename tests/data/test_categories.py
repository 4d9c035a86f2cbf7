"""Outputs that hold ordered categories or booleans."""

from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmgig_ppl import GMGIG, fit, load
from gmgig_ppl.api.fitting import read_training_data
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.streaming import read_dataset
from tests.error_messages import build_message_pattern

GRADES = ["low", "medium", "high"]  # not in alphabetical order
MODEL = GMGIG(likelihood={"grade": "ordinal", "passed": "bernoulli"}, rank=0, residual_rank=1)
ORDINAL_MODEL = GMGIG(likelihood="ordinal", rank=0)
FORMULA = "grade + passed ~ x"


def make_numeric_frame():
    rng = np.random.default_rng(0)
    x, ability, grade_noise, exam_noise = rng.normal(size=(4, 60))
    grade = np.digitize(x + ability + grade_noise / 2, [-0.6, 0.6]).astype(float)
    grade[3] = np.nan
    return pd.DataFrame({"x": x, "grade": grade, "passed": 1.0 * (ability + exam_noise / 2 > x)})


def to_categorical(codes, categories=GRADES):
    return pd.Categorical.from_codes(codes.fillna(-1).astype(int), categories, ordered=True)


NUMERIC = make_numeric_frame()
FRAME = NUMERIC.assign(grade=to_categorical(NUMERIC["grade"]), passed=NUMERIC["passed"] > 0)
TEXT = FRAME.astype({"grade": object})
POLARS_FRAME = pl.DataFrame(
    {
        "x": FRAME["x"].to_numpy(),
        "grade": pl.Series(
            [x if x in GRADES else None for x in TEXT["grade"]], dtype=pl.Enum(GRADES)
        ),
        "passed": FRAME["passed"].to_numpy(),
    }
)
OUTPUTS = ["grade", "passed"]


@cache
def get_posterior(has_formula):
    if has_formula:
        return fit(MODEL, FORMULA, data=FRAME)
    return fit(MODEL, FRAME[["x"]], FRAME[OUTPUTS])


@pytest.mark.versions
@pytest.mark.parametrize("frame", [FRAME, POLARS_FRAME], ids=["pandas", "polars"])
@pytest.mark.parametrize("form", ["frames", "series", "column", "formula", "iterator"])
def test_categories_are_read_in_declared_order(frame, form):
    batch, formula = {
        "frames": (Batch(frame[["x"]], frame[OUTPUTS]), None),
        "series": (Batch(frame[["x"]], frame["grade"]), None),
        "column": (Batch(frame, "grade"), None),
        "formula": (Batch(frame), FORMULA),
        "iterator": (Batch(iter([frame[:2], frame[2:]])), FORMULA),
    }[form]
    schema, dataset = read_dataset(batch, formula)
    assert schema.categories == {"grade": tuple(GRADES)}
    assert_array_equal(dataset.observations.Y, NUMERIC[list(schema.outputs)])


def test_dask_frame_keeps_categories():
    frame = dd.from_pandas(FRAME, npartitions=3)
    schema, dataset = read_dataset(Batch(frame), FORMULA)
    assert schema.categories == {"grade": tuple(GRADES)}
    assert_array_equal(dataset.observations.Y, NUMERIC[OUTPUTS])


@pytest.mark.parametrize("formula", [None, "grade ~ x"])
@pytest.mark.parametrize(
    ("categories", "first_code"),
    [([1, 2, 3], 1), (["1", "2", "3"], 1), ([2, 1, 0], 0), ([0, 2, 4], 0), (["1", "2", "3+"], 0)],
)
def test_only_consecutive_whole_numbers_keep_their_values(categories, first_code, formula):
    frame = NUMERIC.assign(grade=to_categorical(NUMERIC["grade"], categories))
    _, dataset = read_dataset(Batch(frame, None if formula else "grade"), formula)
    assert_array_equal(dataset.observations.Y[:, 0], NUMERIC["grade"] + first_code)


@pytest.mark.parametrize("has_formula", [False, True])
def test_fit_equals_fit_to_codes_and_saves_labels(has_formula, tmp_path):
    expected = fit(MODEL, NUMERIC[["x"]], NUMERIC[OUTPUTS]).predict_proba(NUMERIC)["grade"]
    get_posterior(has_formula).save(tmp_path / "posterior.npz")
    for posterior in (get_posterior(has_formula), load(tmp_path / "posterior.npz")):
        assert posterior.categories == {"grade": GRADES}
        probabilities = posterior.predict_proba(POLARS_FRAME)["grade"]
        assert probabilities.columns == GRADES
        assert_allclose(probabilities.to_numpy(), expected)
        assert np.isfinite(posterior.log_density(TEXT, TEXT[OUTPUTS])).all()


@pytest.mark.parametrize("has_formula", [False, True])
def test_later_input_is_matched_by_label(has_formula):
    posterior = get_posterior(has_formula)
    reordered = FRAME.assign(grade=FRAME["grade"].cat.reorder_categories(GRADES[::-1]))
    untidy = TEXT.replace("low", " Low").fillna({"grade": " "})
    expected_mean = posterior.predict(FRAME, given=NUMERIC[["grade"]])
    expected_density = posterior.log_density(FRAME, NUMERIC[OUTPUTS])
    assert np.abs(expected_mean - posterior.predict(FRAME))["passed"].max() > 0.05
    for frame in (FRAME, TEXT, reordered, POLARS_FRAME, untidy):
        assert_allclose(posterior.predict(FRAME, given=frame[["grade"]]), expected_mean)
        assert_allclose(posterior.predict(FRAME, given=frame["grade"]), expected_mean)
        Y = None if has_formula else frame[OUTPUTS]
        assert_allclose(posterior.log_density(frame, Y), expected_density)
    with pytest.warns(UserWarning, match="no column names"):
        assert_allclose(posterior.log_density(FRAME, TEXT[OUTPUTS].to_numpy()), expected_density)


@pytest.mark.parametrize("has_formula", [False, True])
def test_unknown_label_names_output_row_and_value(has_formula):
    frame = TEXT.copy()
    frame.loc[7, "grade"] = "hgih"
    Y = None if has_formula else frame[OUTPUTS]
    pattern = build_message_pattern("'grade'", "row 7", "'hgih'", "'medium'")
    for method in (get_posterior(has_formula).log_density, get_posterior(has_formula).update):
        with pytest.raises(ValueError, match=pattern):
            method(frame, Y)


def test_update_adds_category_that_first_rows_lack():
    is_high = FRAME["grade"] == "high"
    posterior = fit(ORDINAL_MODEL, FRAME[["x"]][~is_high], FRAME["grade"][~is_high])
    assert posterior.categories == {"grade": GRADES[:2]}
    pattern = build_message_pattern("'grade'", "'high'", f"row {is_high.argmax()}", "update")
    with pytest.raises(ValueError, match=pattern):
        posterior.log_density(FRAME, FRAME["grade"])
    updated = posterior.update(FRAME[is_high], TEXT["grade"][is_high])
    expected = fit(ORDINAL_MODEL, FRAME[["x"]].to_numpy(), FRAME["grade"].array)
    assert expected.categories == {0: GRADES}
    assert_allclose(updated.predict_proba(FRAME), expected.predict_proba(FRAME[["x"]]), atol=1e-5)


def test_one_output_selected_by_task_reads_labels():
    posterior = get_posterior(False)
    assert_array_equal(
        posterior.log_density(FRAME, TEXT["grade"], task="grade"),
        posterior.log_density(FRAME, NUMERIC["grade"], task="grade"),
    )


@pytest.mark.parametrize("formula", [None, "grade ~ x"])
def test_intervals_are_labelled_by_their_text(formula):
    frame = FRAME[["x"]].assign(grade=pd.cut(FRAME["x"], [-9, 0, 9]))
    schema, dataset = read_dataset(Batch(frame, None if formula else "grade"), formula)
    assert schema.categories == {"grade": ("(-9, 0]", "(0, 9]")}
    assert_array_equal(dataset.observations.Y[:, 0], frame["x"] > 0)


def test_long_form_and_added_task_read_labels():
    frame = FRAME.assign(school=["a", "b", "c"] * 20)
    posterior = fit(ORDINAL_MODEL, "grade ~ x", data=frame, task="school")
    assert list(posterior.predict_proba(frame)) == GRADES
    actual = posterior.add_task("d", TEXT[:10])
    expected = posterior.add_task("d", NUMERIC[:10])
    assert_array_equal(actual.coef, expected.coef)


@pytest.mark.parametrize("formula", [None, FORMULA])
@pytest.mark.parametrize(
    "frame",
    [
        TEXT,
        FRAME.assign(grade=FRAME["grade"].cat.as_unordered()),
        POLARS_FRAME.cast({"grade": pl.String}).cast({"grade": pl.Categorical}),
    ],
    ids=["text", "pandas", "polars"],
)
def test_unordered_output_is_rejected(frame, formula):
    batch = Batch(formula) if formula else Batch(frame[["x"]], frame[OUTPUTS])
    with pytest.raises(
        TypeError, match=build_message_pattern("'grade'", "row 0", "ordered", "Enum")
    ):
        read_training_data(MODEL, batch, frame if formula else None, None, None)


@pytest.mark.parametrize("likelihood", ["gaussian", ["poisson", "ordinal"]])
def test_categories_under_another_family_are_rejected(likelihood):
    with pytest.raises(TypeError, match=build_message_pattern("'grade'", "likelihood='ordinal'")):
        fit(GMGIG(likelihood=likelihood), FORMULA, data=FRAME)


@pytest.mark.parametrize("formula", [None, "passed ~ x"])
@pytest.mark.parametrize("dtype", ["boolean", object, "polars"])
def test_boolean_output_with_missing_value_is_read_as_zero_and_one(dtype, formula):
    columns = {"x": [0.0, 1.0, 2.0], "passed": [True, None, False]}
    if dtype == "polars":
        frame = pl.DataFrame(columns)
    else:
        frame = pd.DataFrame(columns).astype({"passed": dtype})
    _, dataset = read_dataset(Batch(frame, None if formula else "passed"), formula)
    assert_array_equal(dataset.observations.Y[:, 0], [1, np.nan, 0])
