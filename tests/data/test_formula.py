"""Formula input: encoding, validation and error messages."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import GMGIG, fit, load
from tests import sample_data
from tests.sample_data import assert_same_fit, fit_default


@pytest.fixture
def frame():
    X, Y = sample_data.make_wide_frames()
    return X.join(Y).assign(site=np.array(["north", "south", "west"])[np.arange(60) % 3])


def test_formula_fit_equals_fit_to_explicit_columns(frame):
    posterior = fit_default("a + b + c ~ age + np.exp(dose) + C(site)", data=frame)
    dummies = pd.get_dummies(frame["site"], drop_first=True)
    X = np.column_stack([frame["age"], np.exp(frame["dose"]), dummies])
    expected = fit_default(X, frame[sample_data.TASKS].to_numpy())
    assert_same_fit(posterior, expected)
    assert posterior.features == ["age", "np.exp(dose)", "C(site)[T.south]", "C(site)[T.west]"]
    assert_allclose(posterior.log_density(frame), expected.log_density(X, frame[sample_data.TASKS]))


def test_dot_excludes_outputs_and_argument_columns():
    posterior = fit_default("y ~ .", data=sample_data.make_long_frame(), task="GROUP")
    assert posterior.features == sample_data.FEATURES
    assert_same_fit(posterior, sample_data.get_long_posterior())


@pytest.mark.parametrize(
    "terms",
    [
        "scale(age) + center(dose) + site",
        "poly(age, 2) + C(site, contr.sum)",
        "bs(age, df=4)",
        "cr(age, df=4)",
        "age:site + I(dose**2)",
        "age * dose + I(size > 0)",
        "`odd name` + log(`odd name`**2) + C(code)",
    ],
)
def test_prediction_uses_training_encoding_before_and_after_loading(frame, terms, tmp_path):
    frame = frame.assign(code=np.arange(60) % 3, **{"odd name": frame["age"]})
    posterior = fit_default(f"a + b + c ~ {terms}", data=frame)
    posterior.save(tmp_path / "fit.npz")
    expected = posterior.predict(frame)
    subset = frame.iloc[[5, 2]].drop(columns=sample_data.TASKS)
    for candidate in (posterior, load(tmp_path / "fit.npz")):
        assert_allclose(candidate.predict(subset), expected.loc[subset.index])
        assert_allclose(
            candidate.predict(pl.DataFrame(subset.to_dict("list"))), expected.loc[subset.index]
        )
        assert candidate.predict(subset[:0]).shape == (0, 3)


def test_formula_accepts_nullable_dtypes_and_empty_rows(frame):
    formula = "a + b + c ~ age + flag + site"
    frame = frame.assign(flag=frame["dose"] > 0, a=frame["a"].where(np.arange(60) > 0))
    expected = fit_default(formula, data=frame)
    nullable_frame = frame.convert_dtypes().reindex(["none", *frame.index])
    nullable_frame["site"] = pd.Categorical(
        nullable_frame["site"], ["north", "south", "west", "unused"]
    )
    for data in (
        nullable_frame,
        frame.reindex(nullable_frame.index),
        pl.DataFrame(frame.to_dict("list")),
    ):
        posterior = fit_default(formula, data=data)
        assert posterior.features == expected.features
        assert_same_fit(posterior, expected)
    assert_allclose(expected.predict(nullable_frame)[1:], expected.predict(frame))
    assert expected.predict(nullable_frame).loc["none"].isna().all()


def test_formula_errors_name_missing_value_and_unseen_level(frame):
    formula = "a + b + c ~ age + dose + site"
    posterior = fit_default(formula, data=frame)
    incomplete_frame = frame.assign(dose=frame["dose"].shift(-1))
    with pytest.raises(ValueError, match="'dose' is missing in row 59"):
        fit_default(formula, data=incomplete_frame)
    with pytest.raises(ValueError, match="'dose' is missing in row 59"):
        posterior.predict(incomplete_frame)
    with pytest.raises(ValueError, match="'site'.*east"):
        posterior.predict(frame.assign(site="east"))
    with pytest.raises(ValueError, match="Give each column the dtype"):
        posterior.predict(frame.assign(age="old"))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("a + age", "must have the form"),
        ("a ~ age + (dose | site)", "Pass group labels as task="),
        ("a ~ age | site", "Pass group labels as task="),
        ("a ~ height", "'height', which is not a column"),
        ("a ~ log(age)", r"'log\(age\)' is undefined in row 1"),
        ("log(b - 2) ~ age", r"'log\(b - 2\)' is undefined in row"),
        ("site ~ age", "Column 'site'.*not numeric"),
        ("a ~ when", "Column 'when'.*dates"),
        ("~ age", "must have the form"),
    ],
)
def test_invalid_formula_raises_descriptive_error(frame, formula, message):
    frame["when"] = pd.date_range("2020-01-01", periods=60)
    with pytest.raises((ValueError, TypeError), match=message):
        fit_default(formula, data=frame)


@pytest.mark.parametrize(
    "term",
    [
        "open('{}', 'w')",
        "np.save('{}', age)",
        "age.to_csv('{}')",
        """I('`' + age.to_csv("{}") + '`')""",
    ],
)
def test_formula_rejects_calls_outside_allowed_transforms(frame, term, tmp_path):
    with pytest.raises(ValueError, match="is not made of arithmetic"):
        fit_default(f"a ~ {term.format(tmp_path / 'written')}", data=frame)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        ("y ~ I(year^2)", r"I\(x\*\*2\)"),
        ("y ~ age + offset(dose)", "offset="),
        ("y ~ factor(year)", r"C\(x\)"),
        ("cbind(y, dose) ~ age", r"y1 \+ y2"),
        ("answer ~ age", "'yes'.*0 and 1"),
    ],
)
def test_r_syntax_error_names_the_replacement(formula, remedy):
    frame = sample_data.make_long_frame().assign(year=np.arange(60), answer=["yes", "no"] * 30)
    with pytest.raises((TypeError, ValueError), match=remedy):
        fit_default(formula, data=frame, task="group")


def test_formula_rejects_mostly_numeric_string_column():
    frame = sample_data.make_long_frame().assign(code=["1", "2", "3", "4", "."] * 12)
    with pytest.raises(ValueError, match=r"'code' holds numbers as text, because of '\.'"):
        fit_default("y ~ code", data=frame, task="group")
    assert len(fit_default("y ~ C(code)", frame, task="group").features) == 4


@pytest.mark.parametrize("term", ["site", "C(site)"])
def test_categorical_name_selects_its_dummy_columns(term):
    frame = sample_data.make_long_frame().assign(site=np.repeat(["x", "y", "z"], 20))
    model = GMGIG(common=["site"])
    coef = fit(model, f"y ~ {term} + age + dose", data=frame, task="group").coef
    assert (np.ptp(coef.to_numpy(), axis=0) < 1e-9).tolist() == [True, True, False, False]
