"""Common inputs on which comparable libraries fail or return incorrect results."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import fit
from tests import sample_data
from tests.error_messages import build_message_pattern
from tests.sample_data import assert_same_fit, fit_default


def compute_mean_interval_width(posterior, X, task, **options):
    lower, upper = posterior.predict_interval(X, task, **options)
    return (upper - lower).mean()


def test_partially_observed_rows_are_used():
    X, Y = sample_data.make_wide_data(100)
    Y[::2, 0] = np.nan
    posterior = fit_default(X, Y)
    complete_case_posterior = fit(posterior.model, X[1::2], Y[1::2], progress=False)
    assert posterior.summary().tasks["rows"].tolist() == [50, 100, 100]
    # Doubling the row count multiplies an SD by about 0.71.
    assert (posterior.coef_sd[1:] / complete_case_posterior.coef_sd[1:]).mean() < 0.85


def test_tasks_with_disjoint_rows_are_fitted_and_reported():
    X, Y = sample_data.make_wide_frames(row_count=30)
    Y.iloc[:15, 0] = np.nan
    Y.iloc[15:, 1] = np.nan
    posterior = fit_default(X, Y)
    assert posterior.converged
    assert np.isfinite(posterior.predict(X, given=Y)).all(axis=None)
    summary = posterior.summary()
    assert summary.pairs.loc[("a", "b"), "rows in common"] == 0
    assert "no rows in common" in repr(summary)
    assert "a and b" in repr(summary)


def test_interval_width_decreases_with_task_row_count():
    rng = np.random.default_rng(0)
    task_indices = np.repeat([0, 1, 2], [1, 5, 200])
    X = rng.normal(size=(206, 4))
    W = 1 + rng.normal(size=(3, 4))
    y = (X * W[task_indices]).sum(1) + rng.normal(size=206)
    labels = np.array(["one", "five", "many"])
    posterior = fit_default(X, y, task=labels[task_indices])
    widths = [compute_mean_interval_width(posterior, X, label) for label in labels]
    assert widths[0] > widths[1] > widths[2]


def test_intervals_have_nominal_coverage_with_unequal_residual_sds():
    rng = np.random.default_rng(0)
    rows_per_task = 400
    row_count = 6 * rows_per_task
    X = rng.normal(size=(row_count, 4))
    task = np.arange(row_count) % 3
    y = X.sum(1) + np.array([0.1, 1, 10])[task] * rng.normal(size=row_count)
    train = slice(row_count // 2)
    test = slice(row_count // 2, None)
    posterior = fit_default(X[train], y[train], task=task[train])
    lower, upper = posterior.predict_interval(X[test], task[test])
    coverage = np.bincount(task[test], (lower < y[test]) & (y[test] < upper)) / rows_per_task
    # The binomial variance is 0.09 / n, and estimating the residual SD adds 0.34² / (2n).
    standard_error = np.sqrt((0.09 + 0.34**2 / 2) / rows_per_task)
    assert np.abs(coverage - 0.9).max() < 3 * standard_error


def test_unknown_task_requires_population_prediction_or_add_task():
    X, y, _ = sample_data.make_long_data(seed=1)
    posterior = sample_data.get_long_posterior()
    with pytest.raises(ValueError, match=build_message_pattern("'z'", "new_tasks='population'")):
        posterior.predict(X, "z")
    population_width = compute_mean_interval_width(posterior, X, "z", new_tasks="population")
    added_width = compute_mean_interval_width(posterior.add_task("z", X[:9:3], y[:9:3]), X, "z")
    assert population_width > added_width > compute_mean_interval_width(posterior, X, "a")


def test_opposite_slopes_give_opposite_predictions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 4))
    task = np.arange(90) % 3
    y = np.array([2, -2, 0])[task] * X[:, 0] + rng.normal(0, 0.1, 90)
    posterior = fit_default(X, y, task=task)
    X_new = np.eye(4)[[0, 0]]
    sd = posterior.predict_std(X_new, [0, 1], of="mean")
    assert (np.abs(posterior.predict(X_new, [0, 1]) - [2, -2]) < 3 * sd).all()
    assert sd.max() < 0.1
    with pytest.raises(ValueError, match=build_message_pattern("task", "long")):
        posterior.predict(X_new)


def test_nearly_collinear_outputs_are_fitted_with_jax_in_float32():
    X, Y = sample_data.make_wide_data()
    Y[:, 1] = Y[:, 0] + np.random.default_rng(1).normal(0, 1e-6, 60)
    posterior = fit_default(X, Y)
    assert np.abs(posterior.coef[0] - posterior.coef[1]).max() < 1e-3
    assert posterior.residual_correlation[0, 1] > 0.99
    assert (np.abs(posterior.coef[0] - [1.0, -0.5, 0.8, 0.3]) < 3 * posterior.coef_sd[0]).all()
    assert np.isfinite(posterior.log_density(X, Y)).all()


def test_rank_deficient_design_gives_symmetric_coefficients():
    X, Y = sample_data.make_wide_frames()
    dummies = pd.get_dummies(X["rate"] > 0)
    X = pd.concat([X.assign(zero=0.0, duplicate=X["age"]), dummies], axis=1)
    coef = fit_default(X, Y).coef
    assert list(coef.columns) == list(X.columns)
    assert_allclose(coef["zero"], 0, atol=1e-12)
    assert_allclose(coef["duplicate"], coef["age"], atol=1e-6)
    assert_allclose(coef[True], -coef[False], atol=1e-6)
    expected = sample_data.get_frame_posterior()
    assert (abs(2 * coef["age"] - expected.coef["age"]) < expected.coef_sd["age"]).all()


def test_coefficients_are_pooled_without_signal():
    X, _, task = sample_data.make_long_data(150)
    y = np.random.default_rng(1).normal(size=150)
    unpooled_coef = [
        np.linalg.lstsq(X[task == label], y[task == label])[0] for label in sample_data.TASKS
    ]
    posterior = fit_default(X, y, task=task)
    assert posterior.converged
    assert posterior.coef.var(0).sum() < 0.25 * np.var(unpooled_coef, 0).sum()


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_weights_repeat_rows_and_zero_weight_rows_are_ignored(missing_fraction):
    X, Y = sample_data.make_wide_data(missing_fraction=missing_fraction)
    weights = np.arange(60) % 3
    expected = fit_default(np.repeat(X, weights, 0), np.repeat(Y, weights, 0))
    X[0] = np.nan
    Y[3] = np.inf
    assert_same_fit(fit_default(X, Y, weights=weights), expected)


@pytest.mark.parametrize(
    ("labels", "label_string"),
    [([7, 8, 9], "8"), (pd.date_range("2020-01-01", periods=3), "2020-01-02")],
)
def test_string_form_of_label_matches_the_same_task(labels, label_string):
    X, y, _ = sample_data.make_long_data()
    posterior = fit_default(X, y, task=list(labels) * 20)
    expected = posterior.predict(X, labels[1])
    assert_allclose(posterior.predict(X, label_string, new_tasks="population"), expected)
    assert posterior.update(X[:5], y[:5], task=[label_string] * 5).tasks == posterior.tasks
