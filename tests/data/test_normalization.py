"""The library, the dtypes and the column names of a frame do not change what is read from it."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.formula_syntax import quote_name
from gmgig_ppl.data.streaming import read_dataset
from tests import sample_data
from tests.error_messages import build_message_pattern
from tests.sample_data import assert_same_fit, fit_default

ROW_COUNT = 48
DOSES = ["low", "mid", "high"]
LABELS = [2**60 + index for index in range(4)]
NAMES = ["change %", "change $", "change_", "C", "np", "log", "scale", "class", "Intercept", "1"]
NAMES += [".", "a:b", "a`b", "a\\", "it's", 'a"b', "{a}", "~", "µ", "μ", "f0", "_column_0", "a\nb"]
DTYPES = {
    "numpy": {
        "real": ["float64", "float32", "object"],
        "count": ["int64", "int32", "uint32", "float64", "object"],
        "flag": ["bool", "object", "int8"],
        "site": ["object", str, "category"],
        "task": ["object", "category"],
    },
    "nullable": {
        "real": ["Float64", "Float32"],
        "count": ["Int64", "UInt32"],
        "flag": ["boolean"],
        "site": ["string"],
        "task": ["Int64", "UInt64"],
    },
    "arrow": {
        "real": ["double[pyarrow]", "float[pyarrow]"],
        "count": ["int64[pyarrow]", "int32[pyarrow]"],
        "flag": ["bool[pyarrow]"],
        "site": ["string[pyarrow]", pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))],
        "task": ["int64[pyarrow]"],
    },
    "polars": {
        "real": [pl.Float64, pl.Float32],
        "count": [pl.Int64, pl.Int32, pl.UInt32],
        "flag": [pl.Boolean],
        "site": [pl.String, pl.Categorical],
        "task": [pl.Int64, pl.UInt64],
    },
}


def make_columns(rng):
    """Return lists of values by role. Row 0 has no response, no task and an unused level."""
    index = np.arange(ROW_COUNT)
    return {
        "real": (rng.integers(-40, 40, ROW_COUNT) / 8).tolist(),
        "count": rng.integers(10**7, 10**8, ROW_COUNT).tolist(),
        "flag": (rng.random(ROW_COUNT) < 0.5).tolist(),
        "site": ["unused", *np.array(["west", "__other__", "north"])[index[1:] // 2 % 3].tolist()],
        "dose": [DOSES[row % 3] for row in index],
        "task": [None, *(LABELS[row % 4] for row in range(1, ROW_COUNT))],
        "y": [None, *rng.normal(size=ROW_COUNT - 1).tolist()],
    }


def build_frame(library, columns, names, rng):
    dtypes = DTYPES.get(library, DTYPES["nullable"])
    dtypes = {role: options[rng.integers(len(options))] for role, options in dtypes.items()}
    if library == "polars":
        dtypes |= {"dose": pl.Enum(DOSES), "y": pl.Float64}
        return pl.DataFrame([pl.Series(names[r], columns[r], dtypes[r]) for r in columns])
    dtypes |= {"dose": pd.CategoricalDtype(DOSES, ordered=True)}
    dtypes["y"] = {"numpy": float, "arrow": "double[pyarrow]"}.get(library, "Float64")
    frame = pd.DataFrame(
        {names[role]: pd.Series(columns[role], dtype=dtypes[role]) for role in columns}
    )
    if library == "arrow":
        dictionary = pa.array(frame[names["dose"]])
        frame[names["dose"]] = pd.arrays.ArrowExtensionArray(dictionary)
    return dd.from_pandas(frame, npartitions=2) if library == "dask" else frame


@pytest.mark.versions
@pytest.mark.parametrize("library", [*DTYPES, "dask"])
@pytest.mark.parametrize("seed", range(6))
def test_observations_are_independent_of_library_dtypes_and_names(library, seed):
    rng = np.random.default_rng(seed)
    columns = make_columns(rng)
    names = dict(zip(columns, rng.permutation(NAMES).tolist(), strict=False))
    formula = "{y} ~ {real}:{flag} + I({count}**3) + {site} + C({dose}, contr.poly)"
    formula = formula.format(**{role: quote_name(name) for role, name in names.items()})
    frame = build_frame(library, columns, names, rng)
    with dask.config.set(scheduler="synchronous"):
        _, dataset = read_dataset(Batch(frame, task=names["task"]), formula)

    real, count, flag, site, dose, task, y = (np.array(values[1:]) for values in columns.values())
    dose_index = np.array([DOSES.index(level) for level in dose]) - 1
    expected = [count.astype(float) ** 3, site == "north", site == "west"]
    expected += [dose_index / 2**0.5, (3 * dose_index**2 - 2) / 6**0.5, real * flag]
    assert_allclose(dataset.observations.X[1:], np.column_stack(expected), atol=1e-12)
    assert_array_equal(dataset.observations.Y[1:], y)
    assert dataset.tasks == tuple(LABELS)
    assert_array_equal(np.take(dataset.tasks, dataset.observations.task[1:]), task)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame])
def test_dot_keeps_every_column(convert):
    values = np.random.default_rng(0).normal(size=(len(NAMES) + 1, 5))
    frame = convert(dict(zip([*NAMES, "y"], values, strict=True)))
    schema, dataset = read_dataset(Batch(frame), "y ~ .")
    assert schema.features == tuple(NAMES)
    assert_array_equal(dataset.observations.X, values[:-1].T)


def test_dot_accepts_integer_names_and_ignores_case_of_excluded_columns():
    frame = pd.DataFrame(np.eye(4), columns=[0, 1, "y", "z"])
    schema, dataset = read_dataset(Batch(frame), "Y ~ . - Z")
    assert schema.features == ("0", "1")
    assert_array_equal(dataset.observations.X, np.eye(4)[:, :2])


@pytest.mark.parametrize(
    "convert",
    [list, pl.Series, pa.chunked_array, lambda values: pd.array(values, "Int64")],
    ids=["list", "polars", "arrow", "nullable"],
)
def test_large_integer_labels_with_missing_value_stay_distinct(convert):
    labels = [None, *LABELS]
    task = convert([labels] if convert is pa.chunked_array else labels)
    _, dataset = read_dataset(Batch(np.eye(5), [np.nan, 1, 2, 3, 4], task))
    assert dataset.tasks == tuple(LABELS)


def test_labels_that_were_rounded_to_floats_are_rejected():
    with pytest.raises(ValueError, match="float64 label.*nullable integers"):
        read_dataset(Batch(np.eye(4), np.ones(4), np.array(LABELS, float)))


@pytest.mark.parametrize("variants", [("a", "A"), ("a", "a "), (1, "1"), (1.0, "1"), (7, "007")])
def test_task_labels_that_differ_only_in_spelling_are_rejected(variants):
    frame = sample_data.make_long_frame().assign(group=[*variants, "other"] * 20)
    pattern = build_message_pattern("'group'", *map(repr, variants))
    with pytest.raises(ValueError, match=pattern):
        fit_default(frame, "y", task="group")
    with pytest.raises(ValueError, match=pattern):
        fit_default(iter([frame[::3], frame[1::3]]), "y", task="group")


@pytest.mark.parametrize("dtype", [float, int, str])
def test_update_matches_labels_of_another_type(dtype):
    frame = sample_data.make_long_frame().assign(group=np.arange(60) % 3)
    posterior = fit_default(frame.astype({"group": str}), "y", task="group")
    assert posterior.update(frame.astype({"group": dtype})).tasks == ["0", "1", "2"]


def test_one_column_does_not_match_two_training_columns():
    frame = sample_data.make_long_frame().rename(columns={"dose": "AGE"})
    for arguments in ((frame, "y"), ("y ~ age + AGE", frame)):
        with pytest.raises(ValueError, match="'AGE'"):
            fit_default(*arguments, task="group").predict(frame.drop(columns="AGE"))


def test_task_features_are_matched_by_name_of_task_series():
    X, y, _ = sample_data.make_long_data()
    task = pd.Series(np.arange(60) % 5, name="school")
    table = pd.DataFrame({"school": [3, 1, 4, 0, 2], "budget": [0.3, -1.0, 2.0, 0.1, 0.7]})
    expected = fit_default(X, y, task=task, task_features=table.set_index("school"))
    assert_same_fit(fit_default(X, y, task=task, task_features=table), expected)
    with pytest.raises(ValueError, match="'school' of task_features holds the task labels"):
        fit_default(X, y, task=task.to_numpy(), task_features=table)
