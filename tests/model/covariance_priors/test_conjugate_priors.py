"""`sample` and `draw` of each conjugate prior against SciPy's samplers, in standard errors."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmgig_ppl.linalg import Dense, Diagonal
from gmgig_ppl.model.covariance_priors import (
    CovarianceStatistics,
    FixedCovariance,
    GIGPrior,
    HorseshoePrior,
    InverseWishartPrior,
    MGIGPrior,
)

pytestmark = pytest.mark.usefixtures("x64")

SAMPLE_COUNT = 4000
MAX_Z_SCORE = 4.0
MATRIX = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
SCATTER = np.array([[4.0, -2.0, 1.0], [-2.0, 9.0, 0.5], [1.0, 0.5, 3.0]])
VARIANCES = MATRIX.diagonal()


def sample_inverse_gamma(dof, scale):
    return stats.invgamma(dof / 2, scale=scale / 2).rvs((SAMPLE_COUNT, 3), random_state=1)


def sample_inverse_wishart(dof, scale):
    return stats.invwishart(dof, scale).rvs(SAMPLE_COUNT, random_state=1)


def build_gig(psi, phi, nu):
    return stats.geninvgauss(nu, (psi * phi) ** 0.5, scale=(psi / phi) ** 0.5)


def sample_gig(psi, phi, nu):
    return build_gig(psi, phi, nu).rvs((SAMPLE_COUNT, 1, 1), random_state=1)


def compute_summaries(samples):
    """Return functions of each sample with light tails: log variances, correlations and squares."""
    summaries = np.log(samples if samples.ndim == 2 else samples.diagonal(axis1=1, axis2=2))
    if samples.ndim == 3:
        scales = np.exp(summaries / 2)
        correlations = samples / scales[:, None] / scales[:, :, None]
        rows, columns = np.triu_indices(samples.shape[-1], 1)
        summaries = np.hstack([summaries, correlations[:, rows, columns]])
    return np.hstack([summaries, (summaries - summaries.mean(0)) ** 2])


def compute_max_z_score(actual_samples, expected_samples):
    actual = compute_summaries(actual_samples)
    expected = compute_summaries(expected_samples)
    standard_error = ((actual.var(0) + expected.var(0)) / SAMPLE_COUNT) ** 0.5
    return np.abs((actual.mean(0) - expected.mean(0)) / standard_error).max()


def assert_same_distribution(actual, expected):
    assert actual.shape == expected.shape
    assert compute_max_z_score(actual, expected) < MAX_Z_SCORE
    assert compute_max_z_score(1.15 * actual, expected) > MAX_Z_SCORE


def sample_prior(prior):
    return prior.sample(np.random.default_rng(0), SAMPLE_COUNT)


def draw_conditional(prior, scatter, count):
    def draw(key):
        return prior.draw(key, CovarianceStatistics(scatter, count), prior.reference).to_array()

    return np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), SAMPLE_COUNT)))


def test_inverse_wishart_sample_matches_scipy():
    prior = InverseWishartPrior(Dense(MATRIX), np.array(7.0))
    assert_same_distribution(sample_prior(prior), sample_inverse_wishart(7, 7 * MATRIX))


def test_inverse_wishart_draw_matches_scipy():
    prior = InverseWishartPrior(Dense(MATRIX), np.array(4.0))
    expected = sample_inverse_wishart(7.5, 4 * MATRIX + SCATTER)
    assert_same_distribution(draw_conditional(prior, Dense(SCATTER), 3.5), expected)


def test_inverse_gamma_sample_matches_scipy():
    dof = np.array([3.0, 6.0, 20.0])
    prior = InverseWishartPrior(Diagonal(VARIANCES), dof)
    assert_same_distribution(sample_prior(prior), sample_inverse_gamma(dof, dof * VARIANCES))


def test_inverse_gamma_draw_matches_scipy():
    prior = InverseWishartPrior(Diagonal(VARIANCES), np.array(4.0))
    counts = np.array([0.5, 3.0, 12.0])
    expected = sample_inverse_gamma(4 + counts, 4 * VARIANCES + SCATTER.diagonal())
    assert_same_distribution(draw_conditional(prior, Dense(SCATTER), counts), expected)


def test_scalar_mgig_sample_matches_scipy_gig():
    prior = MGIGPrior(np.array([[2.0]]), np.array([[3.0]]), np.array(1.5))
    assert_same_distribution(sample_prior(prior), sample_gig(2.0, 3.0, 1.5))


def test_scalar_mgig_draw_matches_scipy_gig():
    prior = MGIGPrior(np.array([[2.0]]), np.array([[3.0]]), np.array(1.5))
    actual = draw_conditional(prior, Diagonal(np.array([4.0])), 5.0)
    assert_same_distribution(actual, sample_gig(6.0, 3.0, -1.0))


def test_gig_sample_matches_scipy():
    prior = GIGPrior.from_parameters(2.0, 3.0, 1.5, (1,))
    assert_same_distribution(sample_prior(prior), sample_gig(2.0, 3.0, 1.5)[:, 0])


def test_gig_draw_matches_scipy():
    prior = GIGPrior.from_parameters(0.0, 3.0, 1.5, (1,))
    actual = draw_conditional(prior, Diagonal(np.array([4.0])), 5.0)
    assert_same_distribution(actual, sample_gig(4.0, 3.0, -1.0)[:, 0])


@pytest.mark.parametrize(("psi", "phi", "nu"), [(0.5, 2.0, -0.5), (0.0, 3.0, 0.4)])
def test_gig_moments_match_quadrature(psi, phi, nu):
    scatter = 2.5
    count = 4.0
    prior = GIGPrior.from_parameters(psi, phi, nu, (1,))
    moments = prior.compute_moments(Diagonal(np.array([psi + scatter])), count)
    posterior = build_gig(psi + scatter, phi, nu - count / 2)
    precision = posterior.expect(lambda variance: 1 / variance)
    assert_allclose(moments.effective.diagonal(), 1 / precision, rtol=1e-6)
    assert_allclose(moments.mean.diagonal(), posterior.mean(), rtol=1e-6)

    reference = build_gig(psi, phi, nu) if psi else stats.gamma(nu, scale=2 / phi)
    expected_penalty = posterior.expect(
        lambda x: posterior.logpdf(x) - reference.logpdf(x) + count / 2 * np.log(x * precision)
    )
    penalty = moments.elbo_penalty + prior.compute_penalty_constant(count)
    assert_allclose(penalty, expected_penalty, rtol=1e-6)
    assert_allclose(prior.compute_log_density(np.log([0.7])), np.log(0.7 * reference.pdf(0.7)))


def test_gig_update_has_conjugate_fixed_point():
    prior = GIGPrior.from_parameters(0.5, 2.0, -0.5, (3,))
    statistics = CovarianceStatistics(Diagonal(VARIANCES), 4.0, prior_dominated_count=3.0)
    assert_allclose(prior.update(Diagonal(0.5 + VARIANCES), statistics).diagonal(), 0.5 + VARIANCES)


def test_horseshoe_density_is_that_of_squared_half_cauchy():
    prior = HorseshoePrior.from_center(VARIANCES)
    sds = np.array([0.01, 1.0, 30.0])
    expected = stats.halfcauchy(scale=VARIANCES**0.5).logpdf(sds) - np.log(2 * sds)
    assert_allclose(prior.get_distribution().log_prob(sds**2), expected.sum())
    assert_allclose(prior.compute_log_kernel(2 * np.log(sds)), expected + np.log(np.pi * sds**2))


@pytest.mark.slow
def test_mgig_sample_with_zero_psi_matches_scipy_wishart():
    prior = MGIGPrior(np.zeros((3, 3)), np.linalg.inv(MATRIX), np.array(3.5))
    expected = stats.wishart(7, MATRIX).rvs(SAMPLE_COUNT, random_state=1)
    assert_same_distribution(sample_prior(prior), expected)


@pytest.mark.slow
def test_mgig_draw_with_zero_phi_matches_scipy_inverse_wishart():
    prior = MGIGPrior(MATRIX, np.zeros((3, 3)), np.array(1.0), is_proper=False)
    expected = sample_inverse_wishart(8, MATRIX + SCATTER)
    assert_same_distribution(draw_conditional(prior, Dense(SCATTER), 10.0), expected)


@pytest.mark.parametrize("center", [Dense(MATRIX), Diagonal(VARIANCES)])
def test_fixed_covariance_samples_equal_center(center):
    prior = FixedCovariance(center)
    assert_allclose(prior.sample(np.random.default_rng(0), 2), [center.to_array()] * 2)
    assert prior.draw(None, CovarianceStatistics(Dense(SCATTER), 3.0), center) is center


def test_inverse_wishart_mean_matches_scipy():
    prior = InverseWishartPrior(Dense(SCATTER), np.array(4.0))
    mean = prior.compute_moments(Dense(MATRIX), 5.0).mean
    assert_allclose(mean.to_dense(), stats.invwishart(9, 9 * MATRIX).mean())


def test_accelerated_update_bounds_variance_decrease():
    prior = InverseWishartPrior(Diagonal(np.array([1e-3])), np.array(1.0))
    statistics = CovarianceStatistics(Diagonal(np.array([5.0])), 10.0, prior_dominated_count=9.0)
    assert_allclose(prior.update(Diagonal(np.ones(1)), statistics).diagonal(), 0.2)
