"""Bernoulli and Poisson predictions integrate over the posterior of the linear predictor."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from gmgig_ppl import GMGIG, fit
from tests import sample_data


def test_bernoulli_predictions_match_draws():
    X, y, task = sample_data.make_long_data()
    posterior = fit(
        GMGIG(likelihood="bernoulli", task_cov=0.2, feature_cov=1.0, shared_mean=False),
        X,
        y > 2,
        task=task,
    )
    draw_count = 20_000
    draws = posterior.draws(draw_count)
    probability_draws = special.expit(draws["W"][:, 0] @ X[:5].T + draws["mu"][:, :1])

    probability = posterior.predict(X[:5], "a")
    standard_error = probability_draws.std(0) / np.sqrt(draw_count)
    assert (np.abs(probability - probability_draws.mean(0)) < 4 * standard_error).all()
    assert_allclose(posterior.log_density(X[:5], np.zeros(5), "a"), np.log1p(-probability), 1e-4)
    lower, _ = posterior.predict_interval(X[:5], "a")
    lower_tail_fraction = (probability_draws < lower).mean(0)
    assert np.abs(lower_tail_fraction - 0.05).max() < 4 * np.sqrt(0.05 * 0.95 / draw_count)


def test_poisson_predictions_with_offset_match_quadrature():
    X, y, task = sample_data.make_long_data()
    offset = 1.5
    counts = np.random.default_rng(0).poisson(np.exp(y / 4 + offset))
    model = GMGIG(likelihood="poisson")
    posterior = fit(model, X, counts, task=task, offset=np.full(60, offset), progress=False)

    X_new = X[:1] / 4
    arguments = {"task": "a", "offset": offset}
    mean = X_new[0] @ posterior.coef[0] + posterior.intercept[0] + offset
    predictor = stats.norm(mean, posterior.predict_std(X_new, of="mean", **arguments)[0])

    def compute_expectation(function):
        """Return E[function(rate)] for rate = exp(linear predictor)."""
        return integrate.quad(
            lambda eta: function(np.exp(eta)) * predictor.pdf(eta), mean - 3, mean + 3
        )[0]

    assert_allclose(posterior.predict(X_new, **arguments), compute_expectation(lambda rate: rate))
    probability = compute_expectation(lambda rate: stats.poisson.pmf(9, rate))
    assert_allclose(posterior.log_density(X_new, [9], **arguments), np.log(probability), 1e-6)
    upper = posterior.predict_interval(X_new, **arguments)[1][0]
    tolerance = 4 * np.sqrt(0.05 * 0.95 / 4000)
    assert compute_expectation(lambda rate: stats.poisson.cdf(upper, rate)) > 0.95 - tolerance
    assert compute_expectation(lambda rate: stats.poisson.cdf(upper - 1, rate)) < 0.95 + tolerance
