"""Frequency and precision weights, through the public interface."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from gmgig_ppl import GMGIG, fit, limits, load
from tests import sample_data
from tests.error_messages import build_message_pattern
from tests.sample_data import assert_same_fit, fit_default

X, y, TASK = sample_data.make_long_data()
# The mean weight differs between the tasks, so a task's total weight is not its number of rows.
WEIGHTS = np.random.default_rng(0).uniform(0.3, 3, 60) * np.tile([0.2, 1, 5], 20)
PRECISION = {"weight_type": "precision"}

# From lme4 1.1-31 (Bates, Mächler, Bolker and Walker): lmer(y ~ x + (1 | g), weights = w).
LME4_SLOPE = 1.98139
LME4_SLOPE_SE = 0.03481
LME4_SIGMA = 0.93303
LME4_INTERCEPTS = [-0.3648, -0.0257, -0.5163, -0.3366, 0.0579, -0.6185]
LME4_INTERCEPTS += [-0.5290, -0.1942, 0.8817, 0.1686, 0.2860, 0.0538]


def fit_precision(rows=slice(None), multiplier=1.0):
    weights = multiplier * WEIGHTS[rows]
    return fit_default(X[rows], y[rows], task=TASK[rows], weights=weights, **PRECISION)


def test_precision_weights_match_lme4():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(12), 25)
    weights = np.exp(np.linspace(-2.5, 2.5, 12))[task] * rng.uniform(0.2, 1.8, 300)
    x = rng.normal(size=300)
    response = 2 * x + 0.4 * rng.normal(size=12)[task] + rng.normal(size=300) / weights**0.5
    model = GMGIG(common=[0])
    posterior = fit(model, x[:, None], response, task=task, weights=weights, **PRECISION)

    # lme4 has one residual variance and no priors, so the two agree only statistically.
    assert_allclose(posterior.coef, LME4_SLOPE, atol=0.25 * LME4_SLOPE_SE)
    assert_allclose(posterior.coef_sd, LME4_SLOPE_SE, rtol=0.1)
    errors = (posterior.intercept - LME4_INTERCEPTS) / sample_data.get_intercept_sd(posterior)
    assert np.abs(errors).max() < 0.25
    residual_scale = posterior.summary().tasks["residual scale"]
    assert_allclose(residual_scale * weights.mean() ** 0.5, LME4_SIGMA, rtol=0.2)


@pytest.mark.parametrize("multiplier", [1e-200, 1e-4, 1e6, 1e200])
def test_precision_fit_is_independent_of_scale(multiplier):
    actual = fit_precision(multiplier=multiplier)
    expected = fit_precision()
    assert_same_fit(actual, expected)
    assert_allclose(actual.predict_std(X, TASK), expected.predict_std(X, TASK))
    assert_allclose(actual.elbo[-1], expected.elbo[-1])


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_equal_precisions_give_unweighted_fit(likelihood):
    features, Y = sample_data.make_wide_data(missing_fraction=0.2)
    Y = np.where(np.isnan(Y), np.nan, Y > 2) if likelihood == "bernoulli" else Y
    model = GMGIG(likelihood=likelihood)
    weights = np.where(np.arange(60) < 50, 7, 0)
    actual = fit(model, features, Y, weights=weights, **PRECISION)
    assert_same_fit(actual, fit(model, features[:50], Y[:50]))


def test_fractional_weights_require_weight_type():
    pattern = build_message_pattern("weight_type", "'precision'", "'frequency'", "row 0")
    with pytest.raises(ValueError, match=pattern):
        fit_default(X, y, task=TASK, weights=WEIGHTS)
    with pytest.raises(ValueError, match=pattern):
        sample_data.get_long_posterior().update(X, y, task=TASK, weights=WEIGHTS)
    with pytest.raises(ValueError, match=pattern):
        sample_data.get_long_posterior().add_task("new", X, y, weights=WEIGHTS)
    with pytest.raises(ValueError, match="weight_type must be.*'inverse'"):
        fit_default(X, y, task=TASK, weights=WEIGHTS, weight_type="inverse")


def test_fractional_frequencies_add_up():
    rows = np.tile(np.arange(60), 2)
    weights = np.repeat([0.25, 0.75], 60)
    halves = fit_default(
        X[rows], y[rows], task=TASK[rows], weights=weights, weight_type="frequency"
    )
    assert_same_fit(halves, sample_data.get_long_posterior())


@pytest.mark.parametrize("keeps_rows", [True, False])
def test_batches_and_update_equal_one_fit(keeps_rows, monkeypatch, tmp_path):
    expected = fit_precision()
    if not keeps_rows:
        monkeypatch.setattr(limits, "MAX_STORED_OBSERVATION_BYTES", 0)
    parts = np.array_split(np.argsort(WEIGHTS), 2)
    batches = ((X[rows], y[rows], TASK[rows], WEIGHTS[rows]) for rows in parts)
    fit_precision(parts[0]).save(tmp_path / "fit.npz", rows=keeps_rows, statistics=True)
    rows = parts[1]
    updated = load(tmp_path / "fit.npz").update(
        X[rows], y[rows], task=TASK[rows], weights=WEIGHTS[rows]
    )
    for actual in (fit_default(batches, **PRECISION), updated):
        assert_same_fit(actual, expected)
        assert_allclose(actual.elbo[-1], expected.elbo[-1])
        assert_allclose(actual.summary().tasks, expected.summary().tasks, rtol=1e-6)


def test_unweighted_rows_have_precision_one_in_update():
    first = fit_default(X[:30], y[:30], task=TASK[:30])
    actual = first.update(X[30:], y[30:], task=TASK[30:], weights=WEIGHTS[30:], **PRECISION)
    weights = np.r_[np.ones(30), WEIGHTS[30:]]
    assert_same_fit(actual, fit_default(X, y, task=TASK, weights=weights, **PRECISION))


def test_later_rows_must_keep_weight_type():
    with pytest.raises(ValueError, match="weights= is needed"):
        fit_precision().update(X, y, task=TASK)
    with pytest.raises(ValueError, match="weight_type='precision', got 'frequency'"):
        fit_precision().update(X, y, task=TASK, weights=WEIGHTS, weight_type="frequency")
    counted = fit_default(X, y, task=TASK, weights=np.full(60, 2))
    with pytest.raises(ValueError, match="fitted with frequency weights"):
        counted.update(X, y, task=TASK, weights=WEIGHTS, **PRECISION)


def test_added_task_uses_weight_scale_of_fit():
    def add_task(fit_multiplier, task_multiplier):
        weights = task_multiplier * WEIGHTS[1:13:3]
        return fit_precision(multiplier=fit_multiplier).add_task(
            "new", X[1:13:3], y[1:13:3], weights=weights
        )

    assert_same_fit(add_task(1e3, 1e3), add_task(1, 1))
    assert (add_task(1, 1e-2).coef_sd[-1] > add_task(1, 1).coef_sd[-1]).all()
    updated = add_task(1, 1).update(X[:1], y[:1], task=TASK[:1], weights=WEIGHTS[:1])
    rows = np.r_[np.arange(60), 1:13:3, 0]
    task = np.r_[TASK, ["new"] * 4, TASK[:1]]
    expected = fit_default(X[rows], y[rows], task=task, weights=WEIGHTS[rows], **PRECISION)
    assert_same_fit(updated, expected)


@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
def test_summary_has_row_count_and_total_weight(weight_type, tmp_path):
    weights = np.where(np.arange(60) < 6, 0, WEIGHTS)
    posterior = fit_default(X, y, task=TASK, weights=weights, weight_type=weight_type)
    posterior.add_task("new", X[:2], y[:2], weights=[0.5, 2]).save(tmp_path / "fit.npz")
    table = load(tmp_path / "fit.npz").summary().tasks
    assert_array_equal(table["rows"], [18, 18, 18, 2])
    assert_allclose(table["total weight"], [*pd.Series(weights).groupby(TASK).sum(), 2.5])


def test_leave_one_out_removes_whole_precision_of_row():
    model = GMGIG(rank=0, task_cov=1.0, feature_cov=1.0, residual_cov=1.0, shared_mean=False)
    posterior = fit(model, X, y, weights=WEIGHTS, **PRECISION)
    precisions = WEIGHTS / WEIGHTS.mean()
    # The Gaussian identity 1 / Var(η | other rows) = 1 / Var(η | all rows) − precision.
    variance = posterior.predict_std(X, of="mean") ** 2
    loo_variance = 1 / (1 / variance - precisions)
    loo_mean = loo_variance * (posterior.predict(X) / variance - precisions * y)
    expected = stats.norm.logpdf(y, loo_mean, np.sqrt(loo_variance + 1 / precisions)).sum()
    table = posterior.sharing()
    assert_allclose(table["shared"], expected, rtol=1e-5)
    assert_allclose(table["rows"], 60)
