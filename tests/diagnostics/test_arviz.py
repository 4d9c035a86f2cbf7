"""`Posterior.to_arviz`, with ArviZ 0.23 and ArviZ 1."""

import datetime
import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from gmgig_ppl import GMGIG, fit
from tests import sample_data
from tests.sample_data import FEATURES, TASKS, fit_default

pytestmark = pytest.mark.versions

# The number of draws that to_arviz takes from a variational fit by default.
DRAW_COUNT = 1000


def compute_loo_elpd(inference_data):
    with warnings.catch_warnings(action="ignore"):
        result = az.loo(inference_data)
    return result.elpd if hasattr(result, "elpd") else result.elpd_loo


@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")
def test_draws_have_named_dimensions_for_summary_and_trace_plot():
    posterior = sample_data.get_frame_posterior()
    inference_data = posterior.to_arviz(log_likelihood=False)
    W = inference_data.posterior["W"]
    assert W.dims == ("chain", "draw", "task", "feature")
    assert list(W.task) == TASKS
    assert list(W.feature) == FEATURES
    error = W.mean(["chain", "draw"]).values - posterior.coef
    assert (abs(error) < 4 * posterior.coef_sd / DRAW_COUNT**0.5).all(axis=None)
    assert "W[b, dose]" in az.summary(inference_data).index
    plt.switch_backend("agg")
    az.plot_trace(inference_data, var_names=["mu"])
    assert plt.get_fignums()
    plt.close("all")


def test_log_likelihood_is_marginal_density_of_observed_entries():
    X, Y = sample_data.make_wide_data(missing_fraction=0.2)
    posterior = sample_data.get_wide_posterior(0.2)
    inference_data = posterior.to_arviz()
    row_indices = np.flatnonzero(~np.isnan(Y).all(1))
    assert_array_equal(inference_data.observed_data["Y"], Y[row_indices])

    draw_index = (1, 2)
    sites = inference_data.posterior.data_vars
    draw = {name: values.values[draw_index] for name, values in sites.items()}
    R = sample_data.get_residual_covariance_draws(posterior, draw)
    expected = []
    for x, y in zip(X[row_indices], Y[row_indices], strict=True):
        observed = ~np.isnan(y)
        mean = draw["W"] @ x + draw["mu"]
        marginal = stats.multivariate_normal(mean[observed], R[np.ix_(observed, observed)])
        expected.append(marginal.logpdf(y[observed]))
    assert_allclose(inference_data.log_likelihood["Y"][draw_index], expected)
    assert -np.inf < compute_loo_elpd(inference_data) < posterior.log_density(X, Y).sum()


def test_loo_and_compare_in_long_form():
    frame = sample_data.make_long_frame()
    frame.loc[7, "y"] = np.nan
    posterior = fit_default(frame, "y", task="group")
    mislabelled = fit_default(frame.assign(group=np.repeat(TASKS, 20)), "y", task="group")
    candidates = {"correct": posterior.to_arviz(), "mislabelled": mislabelled.to_arviz()}
    log_likelihood = candidates["correct"].log_likelihood["Y"]
    assert list(log_likelihood.row) == [row_index for row_index in range(60) if row_index != 7]
    assert np.isfinite(log_likelihood).all()

    # Each row's term is a mean of DRAW_COUNT importance weights.
    weights = np.exp(-log_likelihood.values.reshape(DRAW_COUNT, -1))
    standard_error = (weights.std(0) / weights.mean(0)).sum() / np.sqrt(DRAW_COUNT)
    expected_elpd = posterior.sharing()["shared"].sum()
    assert abs(compute_loo_elpd(candidates["correct"]) - expected_elpd) < 4 * standard_error
    with warnings.catch_warnings(action="ignore"):
        assert list(az.compare(candidates).index) == ["correct", "mislabelled"]


@pytest.mark.slow
def test_predictive_groups_with_added_task():
    X, Y = sample_data.make_wide_frames()
    posterior = sample_data.get_frame_posterior()
    extended_posterior = posterior.add_task("d", X, Y["a"])
    inference_data = extended_posterior.to_arviz(posterior_predictive=True, prior_predictive=True)
    assert list(inference_data.posterior["W"].task) == [*TASKS, "d"]

    draws = inference_data.posterior_predictive["Y"].values.reshape(DRAW_COUNT, 60, 3)
    mean = posterior.predict(X).to_numpy()
    sd = posterior.predict_std(X).to_numpy()
    assert np.abs((draws.mean(0) - mean) / sd).max() < 4 / DRAW_COUNT**0.5
    assert np.abs(draws.std(0) / sd - 1).max() < 4.5 / (2 * DRAW_COUNT) ** 0.5

    prior_draws = inference_data.prior_predictive["Y"]
    assert prior_draws.dims == inference_data.posterior_predictive["Y"].dims
    assert (prior_draws.std(["chain", "draw"]) > 3 * sd).all()


@pytest.mark.slow
def test_sampler_draws_keep_chain_dimension():
    X, Y = sample_data.make_wide_frames()
    posterior = fit_default(X, Y, **sample_data.GIBBS_OPTIONS)
    inference_data = posterior.to_arviz()
    assert inference_data.posterior["W"].shape == (2, 300, 3, 4)
    assert_allclose(inference_data.posterior["W"].mean(["chain", "draw"]), posterior.coef)
    assert float(az.rhat(inference_data, var_names=["W"])["W"].max()) < 1.05
    assert -np.inf < compute_loo_elpd(inference_data) < posterior.log_density(X, Y).sum()
    assert posterior.to_arviz(num_draws=50).log_likelihood["Y"].shape == (1, 50, 60)


def compute_loo_pit(inference_data):
    """Return the LOO-PIT values, after drawing their plot."""
    plt.switch_backend("agg")
    with warnings.catch_warnings(action="ignore"):
        if az.__version__.startswith("0."):
            az.plot_loo_pit(inference_data, y="Y")
            values = az.loo_pit(inference_data, y="Y")
        else:
            az.plot_loo_pit(inference_data)
            values = az.loo_pit(inference_data)["Y"]
    assert plt.get_fignums()
    plt.close("all")
    return np.asarray(values)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_loo_pit_of_several_outputs_is_uniform(missing_fraction):
    _, Y = sample_data.make_wide_data(missing_fraction=missing_fraction)
    posterior = sample_data.get_wide_posterior(missing_fraction)
    values = compute_loo_pit(posterior.to_arviz(posterior_predictive=True))
    assert values.size == np.isfinite(Y).sum()
    assert stats.kstest(values.ravel(), "uniform").pvalue > 0.01


def test_cell_log_likelihood_is_conditional_on_rest_of_row():
    X, Y = sample_data.make_wide_data(missing_fraction=0.2)
    weights = np.linspace(0.2, 3, 60)
    model = GMGIG(residual_cov="full")
    posterior = fit(model, X, Y, weights=weights, weight_type="precision")
    inference_data = posterior.to_arviz(num_draws=2, pointwise="cell")
    draw = {name: inference_data.posterior[name].values[0, 1] for name in ("W", "mu", "R")}
    mean_weight = np.average(weights, weights=np.isfinite(Y).sum(1))

    def compute_marginal(row, observed):
        residuals = (Y[row] - draw["W"] @ X[row] - draw["mu"])[observed]
        covariance = draw["R"][np.ix_(observed, observed)] * mean_weight / weights[row]
        return stats.multivariate_normal.logpdf(residuals, cov=covariance) if observed.any() else 0

    rows, tasks = (inference_data.constant_data[name].values for name in ("cell_row", "cell_task"))
    assert_array_equal(inference_data.observed_data["Y"], Y[rows, tasks])
    expected = [
        compute_marginal(row, np.isfinite(Y[row]))
        - compute_marginal(row, np.isfinite(Y[row]) & (np.arange(3) != task))
        for row, task in zip(rows, tasks, strict=True)
    ]
    assert_allclose(inference_data.log_likelihood["Y"][0, 1], expected)

    by_row = posterior.to_arviz(num_draws=2, pointwise="row", posterior_predictive=True)
    expected = [compute_marginal(row, np.isfinite(Y[row])) for row in np.unique(rows)]
    assert_allclose(by_row.log_likelihood["Y"][0, 1], expected)
    assert by_row.posterior_predictive["Y"].shape == (1, 2, len(expected), 3)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_discrete_observations_are_integers(missing_fraction):
    X, Y = sample_data.make_wide_data(missing_fraction=missing_fraction)
    posterior = fit(GMGIG(likelihood="bernoulli"), X, np.where(np.isnan(Y), np.nan, Y > 2))
    inference_data = posterior.to_arviz(num_draws=10, posterior_predictive=True)
    assert inference_data.observed_data["Y"].dtype.kind == "i"
    assert inference_data.posterior_predictive["Y"].dtype.kind == "i"
    assert_array_equal(inference_data.observed_data["Y"].values.ravel(), Y[np.isfinite(Y)] > 2)


@pytest.mark.parametrize(
    "labels",
    [
        TASKS,
        [True, False, "other"],
        [(1, "a"), (1, "b"), (2, "a")],
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        list(pd.date_range("2020-01-01", periods=3, tz="UTC")),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_netcdf_round_trip(labels, tmp_path):
    X, Y = sample_data.make_wide_frames(missing_fraction=0.2)
    posterior = fit_default(X, Y.set_axis(pd.Index(labels, tupleize_cols=False), axis=1))
    expected = posterior.to_arviz(num_draws=10, posterior_predictive=True)
    expected.to_netcdf(tmp_path / "draws.nc")
    actual = az.from_netcdf(tmp_path / "draws.nc")
    groups = ["posterior", "log_likelihood", "posterior_predictive", "observed_data"]
    for group in [*groups, "constant_data"]:
        assert actual[group].equals(expected[group])
