"""The values that a formula gives, and the input that it rejects instead of misreading."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmgig_ppl import limits
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.formula import Formula
from gmgig_ppl.data.labels import locate_features
from gmgig_ppl.data.streaming import read_dataset
from gmgig_ppl.io.format_v1.formula import migrate_formula
from tests.error_messages import build_message_pattern

ROW_COUNT = 30


@pytest.fixture
def frame():
    values = np.random.default_rng(0).uniform(1, 2, (ROW_COUNT, 5))
    return pd.DataFrame(values, columns=["y", "v", "x", "z", "odd name"]).assign(
        site=["north", "south", "west"] * 10,
        dose=pd.Categorical(["high", "low"] * 15, ["low", "high"], ordered=True),
    )


def read_formula(formula, frame, **arguments):
    schema, dataset = read_dataset(Batch(frame, **arguments), formula)
    return schema, dataset.observations


@pytest.mark.parametrize(
    ("left_side", "compute_expected"),
    [
        ("y - v", lambda y, v: [y - v]),
        ("y / v + y * v", lambda y, v: [y / v, y * v]),
        ("y**2 + 2 * v^2", lambda y, v: [y**2, 2 * v**2]),
        ("(y + v) / 2", lambda y, v: [(y + v) / 2]),
        ("-y + log(y) - log(v)", lambda y, v: [-y, np.log(y / v)]),
        ("1e+2 * +y", lambda y, v: [100 * y]),
        ("y > v", lambda y, v: [y > v]),
        ("I((y > 0) + (v > 0))", lambda y, v: [2 + 0 * y]),
    ],
)
def test_left_side_is_arithmetic_between_top_level_sums(frame, left_side, compute_expected):
    _, rows = read_formula(f"{left_side} ~ x", frame)
    assert_allclose(rows.Y, np.column_stack(compute_expected(frame["y"], frame["v"])))


@pytest.mark.parametrize(
    "output", ["I(y > 1.5)", "scale(y)", "center(y - z)", "y**0", "I(site == 'west')"]
)
def test_missing_response_stays_missing_and_sets_no_state(frame, output):
    is_missing = np.arange(ROW_COUNT) % 4 == 0
    frame.loc[is_missing, ["y", "site"]] = np.nan
    _, rows = read_formula(f"{output} + v ~ x", frame)
    _, expected = read_formula(f"{output} ~ x", frame[~is_missing])
    assert np.isnan(rows.Y[is_missing, 0]).all()
    assert_allclose(rows.Y[~is_missing, :1], expected.Y)
    assert_array_equal(rows.Y[:, 1], frame["v"])


@pytest.mark.parametrize("dropped_by", [{"w": 0}, {"y": np.nan}])
def test_dropped_rows_set_no_state_and_no_level(frame, dropped_by):
    frame = frame.assign(w=1)
    dropped = frame[:3].assign(**{"x": -999.0, "y": -1.0, "site": "North "} | dropped_by)
    formula = "scale(log(y)) ~ scale(x) + bs(log(x), df=4) + site"
    schema, rows = read_formula(formula, pd.concat([dropped, frame]), weights="w")
    expected_schema, expected = read_formula(formula, frame)
    assert schema.features == expected_schema.features
    assert_allclose(rows.X[3:], expected.X)
    assert_allclose(rows.Y[3:], expected.Y)


@pytest.mark.parametrize(
    "terms",
    [
        "I(scale(x) * scale(x)) + center(scale(`odd name`))",
        "poly(x, 3):site + I(z * poly(x, 2))",
        "bs(x, df=5) + cr(z, df=4, constraints='center') + cc(v, df=3)",
        "C(site, contr.helmert) * C(x > 1.5) + C(dose, contr.poly)",
        "I(dose > 'low') + I(site == 'west') + C(site + '!')",
    ],
)
def test_row_is_independent_of_other_rows(frame, terms):
    schema, rows = read_formula(f"y ~ {terms}", frame)
    rng = np.random.default_rng(0)
    for size in (1, 1, 2, 2, 7):
        indices = rng.choice(ROW_COUNT, size)
        subset = pd.DataFrame(frame.iloc[indices].to_dict("list"))  # without the categories
        assert_allclose(schema.read_design(subset), rows.X[indices], atol=1e-12)


@pytest.mark.parametrize(
    ("term", "value", "problem"),
    [
        ("log(x)", -1, "undefined"),
        ("log(x)", 0, "infinite"),
        ("I(log(x) > 0)", -1, "undefined"),
        ("scale(log(x))", 0, "infinite"),
        ("C(np.sqrt(x) > 1.2)", -1, "undefined"),
    ],
)
def test_undefined_feature_error_names_term_and_row(frame, term, value, problem):
    schema, _ = read_formula(f"y ~ {term}", frame)
    frame.loc[4, "x"] = value
    pattern = build_message_pattern(repr(term), problem, "row 4")
    with pytest.raises(ValueError, match=pattern):
        schema.read_design(frame)
    with pytest.raises(ValueError, match=pattern):
        read_formula(f"y ~ {term}", frame)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + 1 ~ x", r"I\(y \+ 1\)"),
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ . - typo", "'typo', which is not a column"),
        ("y ~ I(x @ z)", "not made of arithmetic"),
        ("y ~ scale(x, center=z)", "'z' where a constant is needed"),
        ("y ~ log(x, 2)", "one argument"),
        ("y ~ I(site > 1)", "'site' is not numeric"),
        ("y ~ I(x == '1')", "text '1' with numbers"),
        ("y ~ I(x & z)", "applies '&'"),
    ],
)
def test_ambiguous_formula_is_rejected(frame, formula, message):
    with pytest.raises(ValueError, match=message):
        read_formula(formula, frame)


@pytest.mark.parametrize(
    ("right_side", "limit"),
    [
        ("(" * 3000 + "x" + ")" * 3000, limits.MAX_FORMULA_BRACKETS),
        ("I(x" + " + x" * 5000 + ")", limits.MAX_FORMULA_DEPTH),
        ("I(" + "-" * 100_000 + "x)", limits.MAX_FORMULA_DEPTH),
        ("x" + " + x" * 20_000, limits.MAX_FORMULA_TOKENS),
        (" * ".join(f"I(x + {index})" for index in range(40)), limits.MAX_FORMULA_TERMS),
        (" / ".join(f"I(x + {index})" for index in range(99)), limits.MAX_INTERACTION_ORDER),
        (":".join(f"C(x > {index})" for index in range(30)), limits.MAX_INTERACTING_CATEGORIES),
        ("poly(x, 10**9)", limits.MAX_BASIS_SIZE),
    ],
    ids=lambda value: str(value)[:12],
)
def test_large_formula_error_states_limit(frame, right_side, limit):
    with pytest.raises(ValueError, match=f"exceeds the limit of {limit:,}"):
        read_formula(f"y ~ {right_side}", frame)


@pytest.mark.parametrize(("row_count", "terms"), [(20_000, "."), (3000, "id:C(x)")])
def test_identifier_column_is_rejected_before_dummies_are_built(row_count, terms):
    index = np.arange(row_count)
    frame = pd.DataFrame({"y": index, "x": index, "id": [f"row {row}" for row in index]})
    read_formula("y ~ id", frame[:5])  # The imports are not part of the measurement.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="exceeds the limit.*The term 'id.*identifier"):
            read_formula(f"y ~ {terms}", frame)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    ["{}", " {} ", "1,{}.50", "1.{},50", "1 {}", "1'{}", "12,34,{}", "0,{}", "({})", "−{}", "{}-"]
    + ["${}", "-£1,{}", "{} €", "R$ {}", "USD {}", "{} kg", "{}%", "1.{}\u00a0%"],
)
def test_numbers_as_text_error_names_column_and_value(frame, template):
    values = [template.format(100 + index) for index in range(ROW_COUNT)]
    frame = frame.assign(price=values)
    for terms in ("price", ".", "x:price", "log(price)", "I(price > '5')"):
        with pytest.raises(ValueError, match=build_message_pattern("'price'", repr(values[0]))):
            read_formula(f"y ~ {terms}", frame)
    assert len(read_formula("y ~ C(price)", frame)[0].features) == ROW_COUNT - 1


@pytest.mark.parametrize("template", ["{} mg", "{}-999", "2020-01-{}", "A{}", "{}+"])
def test_text_that_contains_digits_is_a_factor(frame, template):
    frame = frame.assign(kind=[template.format(10 + index % 3) for index in range(ROW_COUNT)])
    assert len(read_formula("y ~ kind", frame)[0].features) == 2


@pytest.mark.parametrize("variant", ["North", "north ", "north.", "ｎｏｒｔｈ", "\u00a0north"])
@pytest.mark.parametrize("term", ["site", "C(site)", "I(site == 'north')"])
def test_level_variants_are_rejected_in_training(frame, term, variant):
    frame.loc[0, "site"] = variant
    with pytest.raises(ValueError, match=build_message_pattern("'site'", repr(variant), "'north'")):
        read_formula(f"y ~ {term}", frame)


def test_listed_levels_may_differ_only_in_case(frame):
    frame = frame.assign(gene=["AA", "Aa", "aa"] * 10)
    _, rows = read_formula("y ~ C(gene, levels=['aa', 'Aa', 'AA'])", frame)
    assert_array_equal(rows.X[:3], [[0, 1], [1, 0], [0, 0]])


def test_later_rows_match_levels_ignoring_case_padding_and_type(frame):
    frame = frame.assign(code=np.arange(ROW_COUNT) % 2)
    schema, rows = read_formula("y ~ site + C(code) + I(site == 'west')", frame)
    respelled = frame.assign(site=frame["site"].str.upper() + " ", code=frame["code"].astype(str))
    assert_array_equal(schema.read_design(respelled), rows.X)


def test_unseen_level_is_rejected_in_every_thread(frame):
    schema, _ = read_formula("y ~ site", frame)

    def is_rejected(site):
        try:
            schema.read_design(frame.assign(site=site))
        except ValueError as error:
            return "'east'" in str(error)
        return False

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(is_rejected, ["east", "west"] * 100)) == [True, False] * 100


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("x", ["x"]),
        ("I(x**2)", ["I(x ** 2)"]),
        ("{z+1}", ["z + 1"]),
        ("`odd name`", ["odd name"]),
        ("log( `odd name` )", ["log(`odd name`)"]),
        ("poly(v,2)", ["poly(v, 2)[1]", "poly(v, 2)[2]"]),
        ("C(dose,contr.sum)", ["C(dose, contr.sum)[S.low]"]),
        ("dose", ["C(dose, contr.sum)[S.low]"]),
        ("site", ["site[T.south]", "site[T.west]"]),
        ("site : x", ["x:site[T.south]", "x:site[T.west]"]),
        ("x*site", ["x", "site[T.south]", "site[T.west]", "x:site[T.south]", "x:site[T.west]"]),
    ],
)
def test_term_selects_its_columns(frame, selector, expected):
    terms = "x*site + I(x**2) + {z+1} + `odd name` + log(`odd name`) + poly(v,2)"
    features = read_formula(f"y ~ {terms} + C(dose,contr.sum)", frame)[0].features
    assert [features[i] for i in locate_features("common", [selector], features)] == expected


def test_version_1_formula_keeps_its_state_and_its_boolean_sum(frame):
    document = migrate_formula(
        {
            "terms": ("1", "{scale(`odd name`)}", "{I((x > 0) + (z > 0))}"),
            "transform_state": {"scale(odd_name)": {"ddof": 1, "center": 3.0, "scale": 2.0}},
            "levels": {},
            "names": ("scale(`odd name`)", "I((x > 0) + (z > 0))"),
        }
    )
    values = Formula(*document.values()).evaluate(frame).values
    assert_allclose(values, np.column_stack([(frame["odd name"] - 3) / 2, np.ones(ROW_COUNT)]))
