"""The samplers under a horseshoe or GIG prior, against quadrature over two features' variances."""

from functools import cache

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats
from scipy.special import softmax

from gmgig_ppl import GIG, GMGIG, fit, resolve
from gmgig_ppl.model.covariance_priors import HorseshoePrior
from tests.oracles.monte_carlo import (
    compute_max_abs,
    compute_max_mean_z_score,
    compute_standard_error,
)
from tests.sparse_data import simulate_sparse_data

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

MAX_Z_SCORE = 4.0
SIGMA = np.array([[1.0, 0.5], [0.5, 2.0]])
R = np.array([[1.0, -0.3], [-0.3, 0.5]])
LOG_VARIANCES = np.arange(-30, 12, 0.35)
# Each option, and the log density of log Ωⱼⱼ on the grid up to a constant.
PRIORS = {
    "horseshoe": (
        HorseshoePrior.from_center(np.full(2, 0.01)),
        stats.halfcauchy(scale=0.1).logpdf(np.exp(LOG_VARIANCES / 2)) + LOG_VARIANCES / 2,
    ),
    "gig": (
        GIG(0.001, 0.1, -0.3),
        stats.geninvgauss(-0.3, 0.01, scale=0.1).logpdf(np.exp(LOG_VARIANCES)) + LOG_VARIANCES,
    ),
}


@cache
def build_problem(name):
    """Return a model, and data whose two features are correlated and weakly supported."""
    rng = np.random.default_rng(0)
    X = rng.multivariate_normal(np.zeros(2), [[1.0, 0.7], [0.7, 1.0]], 12)
    Y = np.outer(X[:, 0], [0.7, 0.5]) + rng.multivariate_normal(np.zeros(2), R, len(X))
    options = {"rank": 0, "shared_mean": False, "intercept": "none"}
    model = GMGIG(feature_cov=PRIORS[name][0], task_cov=SIGMA, residual_cov=R, **options)
    return resolve(model, X, Y, progress=False), X, Y


def integrate_posterior(name, log_prior_slope=0.0):
    """Return E[W] and E[log Ω], flattened, under the prior density times Ωⱼⱼ^`log_prior_slope`."""
    _, X, Y = build_problem(name)
    indices = np.indices((len(LOG_VARIANCES),) * 2).reshape(2, -1).T
    log_variances = LOG_VARIANCES[indices]
    prior_covariances = np.kron(SIGMA, np.exp(log_variances)[:, None] * np.eye(2))
    gradient = (np.linalg.solve(R, Y.T) @ X).ravel()
    system = np.eye(4) + prior_covariances @ np.kron(np.linalg.inv(R), X.T @ X)
    means = np.linalg.solve(system, prior_covariances) @ gradient
    log_evidences = (means @ gradient - np.linalg.slogdet(system)[1]) / 2
    log_priors = PRIORS[name][1][indices] + log_prior_slope * log_variances
    return softmax(log_evidences + log_priors.sum(1)) @ np.hstack([means, log_variances])


def assert_matches_quadrature(name, W, Omega):
    samples = np.concatenate([np.reshape(W, (*W.shape[:2], -1)), np.log(Omega)], -1)
    errors = compute_standard_error(samples)
    means = samples.mean((0, 1))
    assert compute_max_abs((means - integrate_posterior(name)) / errors) < MAX_Z_SCORE
    assert compute_max_abs((means - integrate_posterior(name, 0.1)) / errors) > MAX_Z_SCORE


@pytest.mark.parametrize(
    ("name", "method"), [("horseshoe", "gibbs"), ("gig", "gibbs"), ("gig", "nuts")]
)
def test_sampler_matches_quadrature(name, method):
    post = fit(*build_problem(name), method=method, num_chains=1, num_samples=4000, progress=False)
    samples = post.result.fitted_moments.sample(None, 0)
    assert_matches_quadrature(name, samples["W"], post.result.approximation.samples["Omega"])


def test_plain_nuts_matches_quadrature():
    name = "horseshoe"
    model, X, Y = build_problem(name)
    kernel = NUTS(handlers.reparam(model, {"W": LocScaleReparam(0)}), target_accept_prob=0.95)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=6000, progress_bar=False)

    @jax.jit  # NumPyro's eager initialization compiles each operation separately
    def sample_sites(key):
        mcmc.run(key, X, Y)
        return mcmc.get_samples(group_by_chain=True)

    samples = jax.device_get(sample_sites(jax.random.key(0)))
    assert_matches_quadrature(name, samples["W"], samples["Omega"])


def test_nuts_agrees_with_gibbs_under_shared_mean_and_latent_factor():
    data = simulate_sparse_data(7, "ar0.5", 0.5, 40, 6, task_count=3, active_count=2)
    model = GMGIG(feature_cov="horseshoe", rank=1, shared_mean=True, residual_cov="diagonal")
    nuts, gibbs = (
        fit(model, data.X, data.Y, method=method, num_chains=1, num_samples=2000)
        for method in ("nuts", "gibbs")
    )
    assert not nuts.diagnostics.sample_stats["diverging"].any()
    for site, transform in (("theta", np.asarray), ("Omega", np.log), ("Sigma", np.arcsinh)):
        samples = [transform(post.result.approximation.samples[site]) for post in (nuts, gibbs)]
        assert compute_max_mean_z_score(*samples) < MAX_Z_SCORE
