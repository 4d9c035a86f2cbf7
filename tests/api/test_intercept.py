"""`intercept="none"` and `"coefficient"`, against dense algebra and least squares."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from sklearn.linear_model import LogisticRegression

from gmgig_ppl import GMGIG, fit, load, plots, resolve

_rng = np.random.default_rng(0)
X = _rng.normal([3, -1], 1, (60, 2))
W = np.array([[1.0, 0.5], [0.8, 0.7], [1.3, 0.2]])
Y = X @ W.T + [2, 3, 1] + _rng.normal(size=(60, 3))
TASK = np.arange(60) % 3
FRAME = pd.DataFrame(
    {"a": X[:, 0], "b": X[:, 1], "g": TASK, "y": Y[np.arange(60), TASK], "f": list("uvwx") * 15}
)
RIDGE = GMGIG(
    rank=0, task_cov=1.0, feature_cov=0.05, residual_cov=2.0, shared_mean=False, mean_features=False
)
INTERCEPTS = ["none", "coefficient"]


def get_design(X, intercept):
    return np.c_[X, np.ones(len(X))] if intercept == "coefficient" else X


def solve_ridge(design, Y):
    covariance = np.linalg.inv(design.T @ design / 2 + np.eye(design.shape[1]) / 0.05)
    return (covariance @ design.T @ Y / 2).T, covariance


@pytest.mark.parametrize("intercept", INTERCEPTS)
@pytest.mark.parametrize("feature_count", [2, 600])  # the second is fitted in the row space
def test_fixed_prior_gives_ridge_regression_through_origin(intercept, feature_count):
    features = np.c_[X, np.random.default_rng(1).normal(1, 1, (60, feature_count - 2))]
    posterior = fit(RIDGE.replace(intercept=intercept), features, Y, progress=False)
    mean, covariance = solve_ridge(get_design(features, intercept), Y)
    assert_allclose(posterior.coef, mean[:, :feature_count], atol=1e-9)
    assert_allclose(posterior.coef_sd[0], covariance.diagonal()[:feature_count] ** 0.5)
    expected_intercepts = mean[:, -1] if intercept == "coefficient" else 0
    assert_allclose(posterior.intercept, expected_intercepts, atol=1e-9)
    design = get_design(2 * features, intercept)
    assert_allclose(posterior.predict(2 * features), design @ mean.T)
    expected_variance = (design @ covariance * design).sum(1)
    assert_allclose(posterior.predict_std(2 * features, of="mean")[:, 0] ** 2, expected_variance)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["svi", "gibbs", "nuts"])
def test_engines_match_ridge_regression_without_intercept(method):
    posterior = fit(RIDGE.replace(intercept="none"), X, Y, method=method, progress=False)
    mean, covariance = solve_ridge(X, Y)
    sds = covariance.diagonal() ** 0.5
    assert np.abs((posterior.coef - mean) / sds).max() < 4.5 / 2000**0.5
    assert_allclose(posterior.coef_sd / sds, 1, atol=4.5 / 2000**0.5)
    assert_array_equal(posterior.draws(5)["mu"], 0)


@pytest.mark.parametrize("intercept", INTERCEPTS)
@pytest.mark.parametrize("layout", ["wide", "long"])
@pytest.mark.parametrize("shift", [0, 1000])
def test_default_model_approaches_least_squares(intercept, layout, shift):
    rng = np.random.default_rng(2)
    features = rng.normal([shift + 1, 0], 1, (3000, 2))
    responses = features @ W.T + shift * (intercept == "coefficient") + rng.normal(size=(3000, 3))
    design = get_design(features, intercept)
    expected = design @ np.linalg.lstsq(design, responses)[0]
    model = GMGIG(intercept=intercept)
    if layout == "wide":
        actual = fit(model, features, responses, progress=False).predict(features)
    else:
        rows = np.repeat(features, 3, 0)
        task = np.tile(np.arange(3), 3000)
        posterior = fit(model, rows, responses.ravel(), task=task, progress=False)
        actual = posterior.predict(rows, task).reshape(-1, 3)
    assert np.mean((actual - expected) ** 2) < 3 / 3000  # the sampling variance of least squares


def test_bernoulli_without_intercept_matches_logistic_regression():
    rng = np.random.default_rng(3)
    features = rng.normal(1, 1, (4000, 2))
    y = rng.logistic(features @ [1, -0.5] + 1) > 0
    posterior = fit(GMGIG(likelihood="bernoulli", intercept="none"), features, y, progress=False)
    expected = LogisticRegression(C=1e6, fit_intercept=False).fit(features, y).coef_
    assert np.abs((posterior.coef - expected) / posterior.coef_sd).max() < 0.3


@pytest.mark.parametrize(
    ("formula", "intercept"),
    [("y ~ 0 + f + a", "auto"), ("y ~ f + a - 1", "auto"), ("y ~ f + a", "none")],
)
def test_formula_without_intercept_keeps_all_levels(formula, intercept):
    posterior = fit(RIDGE.replace(intercept=intercept), formula, data=FRAME, progress=False)
    assert posterior.model.intercept == "none"
    assert posterior.features == ["f[u]", "f[v]", "f[w]", "f[x]", "a"]
    design = np.c_[pd.get_dummies(FRAME["f"]).to_numpy(float), FRAME["a"]]
    assert_allclose(posterior.coef, solve_ridge(design, FRAME[["y"]].to_numpy())[0])


@pytest.mark.parametrize("intercept", INTERCEPTS)
def test_reports_updates_and_files_support_intercept(intercept, tmp_path):
    options = {"data": FRAME, "task": "g", "progress": False}
    posterior = fit(GMGIG(intercept=intercept), "y ~ a + b", **options)
    labels = ["a", "b", "(intercept)"][: 2 + (intercept == "coefficient")]
    summary = posterior.summary()
    assert list(summary.population.index) == list(posterior.feature_correlation) == labels
    assert list(summary.variance_components.index) == [*labels, "residual"]
    assert summary.coefficients.notna().all().all()
    assert len(summary.feature_pairs) == len(labels) * (len(labels) - 1) // 2
    assert list(posterior.to_arviz(num_draws=20).posterior["feature"]) == labels
    for plot in (plots.coefficients, plots.shrinkage):
        plt.close(plot(posterior).figure)

    origin = pd.DataFrame({"a": [0.0], "b": 0.0, "g": "new"})
    added = posterior.add_task("new", FRAME)
    assert added.predict(origin).item() == pytest.approx(added.intercept["new"])
    sd = posterior.predict_std(origin, of="mean", new_tasks="population").item()
    assert (sd == 0) == (intercept == "none")

    posterior.save(tmp_path / "fit.npz", statistics=True)
    updated = load(tmp_path / "fit.npz").update(FRAME, progress=False)
    expected = fit(posterior.result.declared_model, "y ~ a + b", **options | {"weights": [2] * 60})
    assert_allclose(updated.predict(FRAME), expected.predict(FRAME), atol=1e-3)
    refitted = fit(posterior.model, FRAME[["b", "a"]], FRAME["y"], task=TASK, progress=False)
    assert_allclose(refitted.coef, posterior.coef, atol=1e-6)


@pytest.mark.parametrize("intercept", INTERCEPTS)
@pytest.mark.parametrize("is_resolved", [False, True])
def test_model_function_has_no_latent_intercept(intercept, is_resolved):
    model = GMGIG.paper(1, task_cov=1.0, intercept=intercept)
    model = resolve(model, X, Y, progress=False) if is_resolved else model
    trace = handlers.trace(handlers.seed(model, 0)).get_trace(X, Y)
    assert trace["mu"]["type"] == "deterministic"
    expected = get_design(X, intercept) @ trace["W"]["value"].T
    assert_allclose(trace["Y"]["fn"].mean, expected, rtol=1e-4, atol=1e-5)


def test_contradictory_options_are_rejected():
    with pytest.raises(ValueError, match="intercept must be one of"):
        GMGIG(intercept=False)
    with pytest.raises(ValueError, match="mean_features=True needs intercept='auto'"):
        GMGIG(intercept="none", mean_features=True)
    with pytest.raises(ValueError, match="contradicts"):
        fit(GMGIG(intercept="coefficient"), "y ~ 0 + a", data=FRAME)
