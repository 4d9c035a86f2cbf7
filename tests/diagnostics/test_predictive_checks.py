"""The posterior predictive checks: power, false alarms, invariance and the verdict."""

from dataclasses import replace
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.checks import Setting, fit_observations, list_failed_checks, simulate_data
from gmgig_ppl import GMGIG, ConvergenceWarning, fit
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.predictive_checks import cells
from gmgig_ppl.diagnostics.predictive_checks.quantile_residuals import compute_quantile_residuals
from gmgig_ppl.diagnostics.predictive_checks.runner import run_model_checks
from gmgig_ppl.model.cell_families import CellGroup
from gmgig_ppl.model.families import parse_family

LONG = Setting("long", 6, 60)
WIDE = Setting("wide", 4, 120)
LABELS = np.array([*"abcdef"])


def check_observations(observations, family="gaussian"):
    return run_model_checks(fit_observations(family, observations).result, observations, seed=0)


def get_failure_line(report, name):
    assert not report.table.loc[name, "passed"], report.table
    return next(line for line in report.message.splitlines() if f"check for {name}:" in line)


def make_frame():
    """Return data from the model, in which row i belongs to task LABELS[i % 6]."""
    X, y, task, *_ = simulate_data("gaussian", LONG, seed=0)
    return pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "g": LABELS[task], "y": y, "w": 1.0})


def check_frame(frame):
    result = fit(GMGIG(), "y ~ x + z", data=frame, task="g", weights="w", progress=False).result
    return run_model_checks(result, result.dataset.observations, seed=0)


@pytest.mark.parametrize(
    ("column", "value", "name"),
    [("x", 9999, "feature outliers"), ("x", -30, "high leverage"), ("y", 40, "outliers")],
)
def test_corrupt_value_is_named_by_row_position_and_task(column, value, name):
    frame = make_frame()
    frame.loc[100, column] = value
    frame.loc[:4, "y"] = np.nan
    frame.loc[10:14, "w"] = 0
    frame.index = frame.index[::-1]
    assert "row 100 (task e)" in get_failure_line(check_frame(frame), name)


def test_corrupt_row_of_weight_zero_is_ignored():
    frame = make_frame()
    frame.loc[100, ["x", "y", "w"]] = [9999, 9999, 0]
    assert not check_frame(frame).has_failures


def test_nonlinearity_names_feature_and_task():
    frame = make_frame()
    frame["y"] += (frame.g == "c") * frame.z**2
    assert "feature z in task c." in get_failure_line(check_frame(frame), "nonlinearity")


def test_serial_correlation_names_task():
    frame = make_frame()
    frame.loc[frame.g == "b", "y"] += 3 * np.sin(np.arange(LONG.rows_per_task) / 4)
    assert "in task b," in get_failure_line(check_frame(frame), "serial correlation")


@pytest.mark.parametrize("setting", [LONG, WIDE], ids=str)
@pytest.mark.parametrize(
    ("family", "fault", "name", "expected_advice"),
    [
        ("gaussian", "t(3) noise", "heavy tails", "student_t"),
        ("gaussian", "SD grows with the mean", "heteroscedasticity", "log(y)"),
        ("gaussian", "AR(1) noise", "serial correlation", "time"),
        ("gaussian", "quadratic term", "nonlinearity", "poly"),
        ("bernoulli", "one x of 9999", "feature outliers", "weights="),
    ],
)
def test_fault_fails_its_check_with_advice(setting, family, fault, name, expected_advice):
    report = check_observations(simulate_data(family, setting, 1, fault), family)
    assert not report.table.loc[name, "passed"]
    assert expected_advice in report.message


def test_nonlinearity_is_detected_in_binary_responses():
    failures = list_failed_checks("bernoulli", Setting("long", 20, 50), 0, "quadratic term")
    assert failures == ["nonlinearity"]


@pytest.mark.parametrize("is_overdispersed", [False, True])
def test_counts_with_offset_fail_only_if_overdispersed(is_overdispersed):
    rng = np.random.default_rng(0)
    X, _, task, *_ = simulate_data("poisson", LONG, seed=0)
    offset = rng.normal(size=len(X))
    rate = np.exp(2 + 0.5 * X[:, 0] + offset)
    if is_overdispersed:
        rate *= rng.gamma(2, 0.5, len(X))
    report = check_observations(Observations(X, rng.poisson(rate), task, None, offset), "poisson")
    assert report.has_failures == is_overdispersed
    assert report.table.loc["overdispersion", "passed"] != is_overdispersed
    assert ("negative_binomial" in report.message) == is_overdispersed


def test_false_alarm_rate_is_below_five_percent():
    settings = [Setting("long", 3, 50), Setting("long", 40, 3), Setting("wide", 10, 10)]
    alarms = [
        bool(list_failed_checks(family, setting, seed))
        for family in ("gaussian", "bernoulli")
        for setting in settings
        for seed in range(4)
    ]
    assert np.mean(alarms) < 0.05


def simulate_variant(variant, seed):
    """Return a model and Gaussian data with four outputs that satisfy it."""
    rng = np.random.default_rng(seed)
    row_count = 40 if variant == "row space" else 120
    feature_count = 300 if variant == "row space" else 2
    design_count = 4 if variant == "paired" else 1
    X = rng.normal(size=(row_count, design_count, feature_count))
    Y = (X * rng.normal(size=(4, feature_count))).sum(-1) / feature_count**0.5
    Y += rng.normal(size=Y.shape)
    weights = None
    offset = None
    if variant == "correlated":
        Y += 3 * rng.normal(size=(row_count, 1))
    if variant in ("correlated", "paired"):
        Y[rng.random(Y.shape) < 0.2] = np.nan
    if variant == "paired":
        X[np.isnan(Y)] = np.nan
    if variant == "weights":
        weights = rng.choice([0, 0.2, 1, 5], row_count)
    if variant == "offset":
        offset = 10 * rng.normal(size=Y.shape)
        Y += offset
    model = GMGIG(residual_cov="full") if variant == "correlated" else GMGIG()
    return model, Observations(X if variant == "paired" else X[:, 0], Y, None, weights, offset)


def check_variant(model, observations):
    X, Y, _, weights, offset, *_ = observations
    result = fit(
        model, X, Y, weights=weights, weight_type="frequency", offset=offset, progress=False
    ).result
    return run_model_checks(result, observations, seed=0)


@pytest.mark.parametrize("variant", ["paired", "correlated", "weights", "offset", "row space"])
def test_data_variant_passes_until_a_feature_is_corrupted(variant):
    model, observations = simulate_variant(variant, seed=1)
    assert not check_variant(model, observations).has_failures
    row = np.flatnonzero(np.atleast_2d(observations.observed_mask.T).all(0))[-1]
    observations.X[row, ..., 1] = 9999
    assert f"row {row} " in get_failure_line(check_variant(model, observations), "feature outliers")


def test_leverage_is_detected_with_correlated_residuals():
    model, observations = simulate_variant("correlated", seed=0)
    observations.Y[:] += 5 * observations.X[:, :1]
    row = np.flatnonzero(observations.observed_mask.all(1))[0]
    observations.X[row, 0] = 30
    assert f"row {row} " in get_failure_line(check_variant(model, observations), "high leverage")


def test_rows_sorted_by_response_are_not_serially_correlated():
    assert not check_frame(make_frame().sort_values("y")).has_failures


def test_significant_but_small_misfit_passes():
    observations = simulate_data("gaussian", Setting("wide", 3, 20_000), seed=0)
    observations.Y[:] += 0.05 * observations.X[:, :1] ** 2
    report = check_observations(observations)
    assert report.table.loc["nonlinearity", "p-value"] < 1e-10
    assert not report.has_failures


def test_large_data_are_subsampled_and_keep_row_positions(monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELL_COUNT", 180)
    observations = simulate_data("gaussian", LONG, seed=0)
    subsample = cells.Cells.from_observations(
        observations, tuple(LABELS), True, np.random.default_rng(0)
    )
    assert subsample.count == 180
    assert_allclose(subsample.y, observations.Y[subsample.row_positions[subsample.row]])
    assert "180 of the 360 rows" in check_observations(observations).message


@pytest.mark.parametrize("setting", [LONG, WIDE], ids=str)
def test_results_are_seeded_and_invariant_to_units(setting):
    observations = simulate_data("gaussian", setting, 0, "quadratic term")
    expected = check_observations(observations).table
    pd.testing.assert_frame_equal(check_observations(observations).table, expected)
    output_scales = 1e4 if setting.layout == "long" else np.array([1e-3, 1, 50, 1e4])
    rescaled = observations._replace(
        X=observations.X * [1e3, 1e-4] + [5e3, 0], Y=(observations.Y + 7) * output_scales
    )
    actual = check_observations(rescaled).table
    assert actual["passed"].equals(expected["passed"])
    assert_allclose(actual["statistic"], expected["statistic"], rtol=0.05, atol=0.02)


def test_constant_response_and_feature_give_finite_statistics():
    frame = make_frame().assign(z=1.0)
    frame.loc[frame.g == "a", "y"] = 2.0
    assert np.isfinite(check_frame(frame).table["statistic"]).all()


@pytest.mark.parametrize(
    ("likelihood", "sample"),
    [
        ("student_t", lambda rng, eta: eta + 2 * rng.standard_t(4, len(eta))),
        ("bernoulli", lambda rng, eta: rng.logistic(eta) > 0),
        ("poisson", lambda rng, eta: rng.poisson(np.exp(eta))),
        (lambda eta, scale: dist.Laplace(eta, scale), lambda rng, eta: rng.laplace(eta, 2)),
        (lambda eta: dist.Poisson(jnp.exp(eta)), lambda rng, eta: rng.poisson(np.exp(eta))),
        (lambda eta: dist.BernoulliLogits(eta), lambda rng, eta: rng.logistic(eta) > 0),
    ],
    ids=["student_t", "bernoulli", "poisson", "continuous cdf", "discrete cdf", "no cdf"],
)
def test_quantile_residuals_are_standard_normal(likelihood, sample):
    rng = np.random.default_rng(0)
    eta = rng.normal(size=4000)
    y = 1.0 * sample(rng, eta)
    group = CellGroup(parse_family(likelihood), None, np.zeros(1, int), np.full(4000, 2.0), {})
    z = compute_quantile_residuals(group, y, eta, rng)
    assert stats.kstest(z, "norm").pvalue > 0.01


@cache
def fit_wide(fault=None):
    observations = simulate_data("gaussian", WIDE, 0, fault)
    return fit_observations("gaussian", observations), observations


def test_check_reports_model_failure_even_if_sampler_has_not_mixed():
    posterior, _ = fit_wide("AR(1) noise")
    with pytest.warns(ConvergenceWarning):
        comparison = posterior.check(num_samples=6, num_warmup=0, progress=False)
    assert not comparison.trusted
    assert "serial correlation" in comparison.verdict
    assert "has not mixed" in comparison.verdict


def test_check_distrusts_wrong_model_that_agrees_with_mcmc():
    comparison = fit_wide("AR(1) noise")[0].check(progress=False)
    assert not comparison.trusted
    assert "reproduces this model's" in comparison.verdict
    assert "can be trusted" not in comparison.verdict


def test_check_without_rows_requests_data():
    posterior, observations = fit_wide()
    result = replace(posterior.result, dataset=replace(posterior.result.dataset, observations=None))
    untested = replace(posterior, result=result).check(progress=False)
    assert untested.trusted
    assert untested.model_checks.empty
    assert "not tested" in untested.verdict
    assert "data=" in untested.verdict
    assert "Nothing more is needed" not in untested.verdict

    tested = replace(posterior, result=result).check(observations[:2], progress=False)
    assert tested.model_checks["passed"].all()
    assert "Nothing more is needed" in tested.verdict
    assert "heavy tails" in repr(tested)


def test_tasks_of_one_row_pass_with_confounded_variances():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 2))
    y = (X * rng.normal([1, -1], 0.3, X.shape)).sum(1) + 2**0.5 * rng.normal(size=240)
    assert not check_observations(Observations(X, y, np.arange(240))).has_failures
