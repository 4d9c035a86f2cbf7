"""The rank-one updates of the stepwise search against dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from gmgig_ppl.hyperparameters.gig_scale import estimate_gig_unit
from gmgig_ppl.hyperparameters.stepwise import Regressions, StepwiseFit
from gmgig_ppl.model.covariance_priors import GIGPrior

ROW_COUNT = 12
SHARES = np.array([0.5, 1.0, 2.0])
VARIANCES = np.array([0.0, 0.7, 0.0, 0.0, 3.0, 0.0])


@pytest.fixture(params=[1, len(SHARES)], ids=["shared_design", "separate_designs"])
def data(request):
    """X (1 or n, N, D), Y (n, N), and a fit that has removed and changed features."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(request.param, ROW_COUNT, len(VARIANCES)))
    Y = X[..., 2] + rng.normal(size=(len(SHARES), ROW_COUNT))
    dof = np.full(len(Y), ROW_COUNT)
    regressions = Regressions(X.mT @ X, (Y[:, None] @ X)[:, 0], (Y**2).sum(1), dof, SHARES)
    fit = StepwiseFit(regressions, np.array([2.0, 0.7, 0.0, 0.0, 0.1, 0.0]))
    fit.set_variance(0, 0.0)
    fit.set_variance(4, 3.0)
    return X, Y, fit


def build_covariances(X, variances):
    return np.eye(ROW_COUNT) + SHARES[:, None, None] * (X * variances @ X.mT)


def compute_log_evidence(X, Y, variances):
    covariances = build_covariances(X, variances)
    squares = (Y * np.linalg.solve(covariances, Y[..., None])[..., 0]).sum(1)
    return -(np.linalg.slogdet(covariances)[1] + ROW_COUNT * np.log(squares)).sum() / 2


def test_coefficients_match_dense_posterior_means(data):
    X, Y, fit = data
    scores = (X.mT @ np.linalg.solve(build_covariances(X, VARIANCES), Y[..., None]))[..., 0]
    assert_allclose(fit.compute_coefficients(), np.outer(SHARES, VARIANCES) * scores)


def test_best_addition_has_dense_bayes_factor(data):
    X, Y, fit = data
    log_weights = fit.compute_log_weights(np.ones(len(VARIANCES), bool))
    assert_allclose(np.exp(log_weights).sum(), 1)
    feature, variance, log_factor = fit.find_best_addition(log_weights)
    grid = fit.variance_grid
    is_added = np.arange(len(VARIANCES)) == feature
    log_evidences = [compute_log_evidence(X, Y, VARIANCES + value * is_added) for value in grid]
    log_terms = log_evidences + log_weights
    assert feature == 2
    assert variance == grid[log_terms.argmax()]
    assert_allclose(log_factor, logsumexp(log_terms) - compute_log_evidence(X, Y, VARIANCES))


def test_gig_unit_matches_closed_form_for_levy_prior():
    """P(g < x) ≈ 1 − √(2ψ / πx), so k of D features give u = 2ψ (D / k)² / π for small k / D."""
    prior = GIGPrior.from_parameters(1e-4, 1e-30, -0.5, (2000,))
    unit = estimate_gig_unit(prior, 100.0 * (np.arange(2000) < 10), np.ones(2000))
    assert_allclose(np.log(unit), np.log(2e-4 * 200**2 / np.pi), atol=0.1)  # the grid's spacing


def test_gig_unit_is_none_for_light_tail():
    prior = GIGPrior.from_parameters(0.0, 2.0, 1.0, (100,))
    assert estimate_gig_unit(prior, 1e3 * (np.arange(100) < 10), np.ones(100)) is None
