"""Invalid input raises an error that names the parameter and the invalid value."""

import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.sparse

from gmgig_ppl import GMGIG, fit
from tests import sample_data
from tests.error_messages import build_message_pattern

X, Y = sample_data.make_wide_data()
_, y, task = sample_data.make_long_data()


def replace_entry(array, index, value):
    """Return a copy of `array` with `value` at `index`."""
    array = np.array(array, object if value is None else None)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "expected_terms"),
    [
        ({"model": GMGIG}, ["model", "GMGIG"]),
        ({"Y": None}, ["Y", "formula"]),
        ({"X": "y ~ x"}, ["formula", "data"]),
        ({"X": X[:, 0]}, ["X", "(60,)", "X[:, None]"]),
        ({"X": X[:-1]}, ["Y", "60", "X", "59"]),
        ({"X": X[:0], "Y": Y[:0]}, ["Y", "observed"]),
        ({"X": X.astype(str)}, ["X", "real", "<U32"]),
        ({"X": X + 1j}, ["X", "real", "complex128"]),
        ({"X": [[1, 2], [3]]}, ["X", "real"]),
        ({"X": scipy.sparse.csr_array(X)}, ["X.toarray()"]),
        ({"X": replace_entry(X, (7, 2), np.nan)}, ["X", "NaN", "column 2", "row 7"]),
        ({"X": replace_entry(X, (7, 2), np.inf)}, ["X", "infinite", "column 2", "row 7"]),
        ({"X": X * 1e200}, ["X", "overflow"]),
        ({"X": np.stack([X, X], 1)}, ["X", "(60, 2, 4)", "3, 4)"]),
        ({"Y": replace_entry(Y, (7, 2), -np.inf)}, ["Y", "infinite", "task 2", "row 7"]),
        ({"Y": replace_entry(Y, (slice(None), 1), np.nan)}, ["Y", "observed", "task 1"]),
        ({"Y": Y * np.nan}, ["Y", "observed"]),
        ({"Y": Y[:, :0]}, ["Y", "(60, 0)"]),
        ({"task": task}, ["Y", "task", "(60, 3)"]),
        ({"Y": y, "task": task[1:]}, ["task", "59", "60"]),
        ({"Y": y, "task": replace_entry(task, 7, None)}, ["task", "missing", "row 7"]),
        ({"Y": y, "task": "school"}, ["task='school'", "X", "pandas", "Polars"]),
        ({"Y": y * np.nan, "task": task}, ["Y", "observed"]),
        ({"Y": y, "task": task, "task_features": [1, 2]}, ["task_features", "2", "3"]),
        (
            {"Y": y, "task": task, "task_features": [1, np.nan, 2]},
            ["task_features", "finite", "'b'"],
        ),
        ({"weights": replace_entry(np.ones(60), 7, -1)}, ["weights", "row 7", "-1"]),
        ({"weights": replace_entry(np.ones(60), 7, np.nan)}, ["weights", "row 7", "nan"]),
        ({"weights": np.zeros(60)}, ["Y", "observed", "positive"]),
        ({"weights": np.ones((60, 3))}, ["weights", "(60, 3)"]),
        ({"offset": replace_entry(np.ones(60), 7, np.nan)}, ["offset", "finite", "row 7"]),
        ({"offset": np.ones((60, 2))}, ["offset", "(60, 2)"]),
        ({"model": GMGIG(likelihood="bernoulli")}, ["Y", "task 0", "row 0", "0 or 1"]),
        ({"model": GMGIG(likelihood="poisson")}, ["Y", "task 0", "row 0"]),
        ({"model": GMGIG(task_cov=np.eye(2))}, ["task_cov", "2", "3"]),
        ({"model": GMGIG(common=["height"])}, ["common", "'height'"]),
        ({"model": GMGIG(common=[0], unshrunk=[0])}, ["common", "unshrunk", "0"]),
        ({"method": "mcmc"}, ["method", "'mcmc'"]),
        ({"tolerance": -1}, ["tolerance=-1"]),
        ({"max_iterations": 2.5}, ["max_iterations"]),
        ({"num_samples": 10}, ["num_samples", "max_iterations", "tolerance"]),
        ({"seed": None}, ["seed", "None"]),
    ],
)
def test_fit_rejects_invalid_argument(arguments, expected_terms):
    with pytest.raises((ValueError, TypeError), match=build_message_pattern(*expected_terms)):
        fit(**{"model": GMGIG(), "X": X, "Y": Y} | arguments)


@pytest.mark.parametrize(
    ("options", "expected_terms"),
    [
        ({"rank": -1}, ["rank", "-1"]),
        ({"rank": 1.5}, ["rank", "1.5"]),
        ({"likelihood": "gamma"}, ["likelihood", "'gamma'"]),
        ({"likelihood": dist.Normal(0, 1)}, ["likelihood", "Normal"]),
        ({"task_cov": "tied"}, ["task_cov", "'tied'"]),
        ({"task_cov": [[1, 2], [2, 1]]}, ["task_cov", "positive definite"]),
        ({"feature_cov": dist.Normal(0, 1)}, ["feature_cov", "Normal"]),
        ({"kappa1": 0}, ["kappa1", "0"]),
        ({"sigma": "large"}, ["sigma", "'large'"]),
        ({"sigma": 1, "residual_cov": "full"}, ["sigma", "residual_cov", "'tied'"]),
        ({"likelihood": "poisson", "residual_cov": "tied"}, ["poisson", "residual_cov"]),
        ({"shared_mean": "yes"}, ["shared_mean", "'yes'"]),
    ],
)
def test_model_rejects_invalid_option(options, expected_terms):
    with pytest.raises((ValueError, TypeError), match=build_message_pattern(*expected_terms)):
        GMGIG(**options)


@pytest.mark.parametrize(
    ("method_name", "arguments", "expected_terms"),
    [
        ("predict", {"X": X[0]}, ["X", "(4,)", ", 4)"]),
        ("predict", {"X": X[:, :3]}, ["X", "(60, 3)", ", 4)"]),
        ("predict", {"X": replace_entry(X, (7, 2), np.nan)}, ["NaN", "column 2", "row 7"]),
        ("predict_interval", {"X": replace_entry(X, (7, 2), np.inf)}, ["column 2", "row 7"]),
        ("predict", {"X": X, "given": Y[:, :2]}, ["given", "(60, 2)"]),
        ("predict", {"X": X, "task": 3}, ["task", "3", "add_task"]),
        ("predict", {"X": X, "new_tasks": "ignore"}, ["new_tasks", "'ignore'"]),
        ("predict_interval", {"X": X, "level": 90}, ["level", "90"]),
        ("predict_interval", {"X": X, "of": "row"}, ["of", "'row'"]),
        ("log_density", {"X": X}, ["Y"]),
        ("log_density", {"X": X, "Y": replace_entry(Y, (7, 2), np.inf)}, ["task 2", "row 7"]),
        ("draws", {"n": 0}, ["n", "0"]),
        ("draws", {"n": 10**10}, ["draws", "limit"]),
        ("to_arviz", {"data": (X[1:], Y[1:])}, ["data", "training data"]),
        ("to_arviz", {"data": (X, Y[::-1] + 1)}, ["data", "training data"]),
        ("check", {"method": "em"}, ["method", "'em'", "'gibbs'", "'nuts'"]),
        ("add_task", {"label": 0, "X": X, "y": y}, ["0", "update"]),
        ("add_task", {"label": 3, "X": X}, ["add_task", "y"]),
        ("add_task", {"label": 3, "X": X, "y": y * np.nan}, ["add_task", "observed"]),
        (
            "add_task",
            {"label": 3, "X": replace_entry(X, (7, 2), np.nan), "y": y},
            ["column 2", "row 7"],
        ),
        ("update", {"X": X, "Y": y, "task": task}, ["task", "wide"]),
        ("update", {"X": X, "Y": Y, "task_features": [1, 2, 3]}, ["task_features"]),
    ],
)
def test_posterior_method_rejects_invalid_argument(method_name, arguments, expected_terms):
    method = getattr(sample_data.get_wide_posterior(), method_name)
    with pytest.raises((ValueError, TypeError), match=build_message_pattern(*expected_terms)):
        method(**arguments)


def test_sampler_rejects_num_samples_above_memory_limit():
    with pytest.raises(ValueError, match=build_message_pattern("limit", "thinning")):
        sample_data.fit_default(X, Y, method="gibbs", num_samples=10**9)
