"""Gaussian predictions agree with dense linear algebra and with posterior draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests import sample_data
from tests.oracles.gaussian_process import (
    FULL_RESIDUAL_COV,
    LONG_FORM_RESIDUAL_VARIANCE,
    GaussianProcessOracle,
    fit_fixed_covariance_model,
    fit_long_form_example,
)


def make_new_rows():
    """Return X (3, 4) and Y (3, 3). Row n of Y has n missing entries."""
    X, Y = sample_data.make_wide_data(3, seed=1)
    Y[1, 0] = np.nan
    Y[2, 1:] = np.nan
    return X, Y


def assert_predictions_match_oracle(posterior, oracle, X, Y, residual_cov, rtol=1e-6):
    lower, upper = posterior.predict_interval(X, level=0.8)
    predictor_sd = posterior.predict_std(X, of="mean")
    conditional_means = posterior.predict(X, given=Y)
    log_densities = posterior.log_density(X, Y)
    for row_index, observed in enumerate(~np.isnan(Y)):
        mean, covariance = oracle.predict_new_row(row_index)
        if not residual_cov[0, 1]:
            # With a diagonal R, `given` and `log_density` treat the entries as independent.
            covariance = np.diag(covariance.diagonal())
        variance = covariance.diagonal()
        expected_interval = stats.norm.interval(0.8, mean, variance**0.5)
        assert_allclose([lower[row_index], upper[row_index]], expected_interval, rtol)
        assert_allclose(predictor_sd[row_index] ** 2, variance - residual_cov.diagonal(), rtol)

        y = Y[row_index]
        observed_cov = covariance[np.ix_(observed, observed)]
        marginal = stats.multivariate_normal(mean[observed], observed_cov)
        shift = covariance[:, observed] @ np.linalg.solve(observed_cov, (y - mean)[observed])
        assert_allclose(log_densities[row_index], marginal.logpdf(y[observed]), rtol)
        assert_allclose(conditional_means[row_index], mean + shift, rtol)


@pytest.mark.parametrize(
    "residual_cov",
    [FULL_RESIDUAL_COV, FULL_RESIDUAL_COV.diagonal()],
    ids=["correlated", "independent"],
)
def test_shared_design_matches_oracle(residual_cov):
    X, Y = sample_data.make_wide_data(12)
    X_new, Y_new = make_new_rows()
    posterior = fit_fixed_covariance_model(X, Y, residual_cov)
    R = np.diag(residual_cov) if residual_cov.ndim == 1 else residual_cov
    oracle = GaussianProcessOracle(posterior.model, X, Y, X_new, R)
    assert_predictions_match_oracle(posterior, oracle, X_new, Y_new, R)


def test_row_space_fit_matches_oracle():
    rng = np.random.default_rng(0)
    feature_variances = np.linspace(0.001, 0.01, 600)
    X = rng.normal(3, 1, (5, 600))
    _, Y = sample_data.make_wide_data(5)
    X_new = rng.normal(3, 1, (3, 600))
    _, Y_new = make_new_rows()
    R = FULL_RESIDUAL_COV
    posterior = fit_fixed_covariance_model(X, Y, R, feature_variances)
    sample_data.assert_row_space_fit(posterior)
    oracle = GaussianProcessOracle(posterior.model, X, Y, X_new, R, feature_variances)
    assert_predictions_match_oracle(posterior, oracle, X_new, Y_new, R)

    draw_count = 2000
    draws = posterior.draws(draw_count)
    eta = X_new @ draws["W"].mT + draws["mu"][:, None]
    relative_error = 1 / np.sqrt(2 * draw_count)
    predictor_sd = posterior.predict_std(X_new, of="mean")
    assert np.abs(eta.std(0) / predictor_sd - 1).max() < 4 * relative_error
    assert np.abs(draws["W"].std(0) / posterior.coef_sd - 1).max() < 5 * relative_error


def test_long_form_matches_oracle():
    posterior, X, Y = fit_long_form_example()
    X_new, _ = make_new_rows()
    R = LONG_FORM_RESIDUAL_VARIANCE * np.eye(3)
    oracle = GaussianProcessOracle(posterior.model, X, Y, X_new, R)
    # New row n belongs to task n.
    means, covariances = zip(*map(oracle.predict_new_row, range(3)), strict=True)
    mean = np.diagonal(means)
    sd = np.einsum("ttt->t", covariances) ** 0.5
    interval = posterior.predict_interval(X_new, sample_data.TASKS)
    assert_allclose(interval, stats.norm.interval(0.9, mean, sd))
    log_densities = posterior.log_density(X_new, np.ones(3), sample_data.TASKS)
    assert_allclose(log_densities, stats.norm.logpdf(1, mean, sd), 1e-6)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_default_model_intervals_match_draws(missing_fraction):
    posterior = sample_data.get_wide_posterior(missing_fraction)
    X, _ = make_new_rows()
    draw_count = 20_000
    draws = posterior.draws(draw_count)
    eta = X @ draws["W"].mT + draws["mu"][:, None]
    R = sample_data.get_residual_covariance_draws(posterior, draws)
    residual_sd = R.diagonal(axis1=1, axis2=2)[:, None] ** 0.5
    simulations = {"mean": eta, "observation": np.random.default_rng(0).normal(eta, residual_sd)}
    for quantity, values in simulations.items():
        lower, upper = posterior.predict_interval(X, of=quantity)
        coverage = ((lower < values) & (values < upper)).mean(0)
        assert np.abs(coverage - 0.9).max() < 4 * np.sqrt(0.09 / draw_count)


def test_chunked_prediction_matches_single_chunk():
    X, Y = sample_data.make_wide_data(missing_fraction=0.2)
    posterior = sample_data.get_wide_posterior()
    expected = np.array([posterior.predict(X, given=Y), *posterior.predict_interval(X)])
    # A chunk has about 2**20 numbers, so 360,000 rows of 4 features and 3 tasks need at least 3.
    repetitions = (6000, 1)
    X = np.tile(X, repetitions)
    Y = np.tile(Y, repetitions)
    actual = [posterior.predict(X, given=Y), *posterior.predict_interval(X)]
    assert_allclose(actual, np.tile(expected, repetitions))
