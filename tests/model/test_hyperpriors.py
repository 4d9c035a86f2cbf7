"""The hyperpriors, the beta prime prior of a diagonal, and `GIGKernel`, against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, CovarianceStatistics
from gmgig_ppl.model.gig_kernel import GIGKernel
from gmgig_ppl.model.hyperpriors import SLOPE_PRIOR_DOF, ScalePrior, SlopePrior

pytestmark = pytest.mark.usefixtures("x64")

SAMPLE_COUNT = 10_000
MAX_Z_SCORE = 4.0
SCALE_PRIOR = ScalePrior.from_mode(np.array([0.5, 0.75, 10.0]), np.array([0.5, 1.5, 1.0]), 4.0)
SCALE_REFERENCE = stats.betaprime(SCALE_PRIOR.a, SCALE_PRIOR.b, scale=SCALE_PRIOR.scale)
SLOPE_PRIOR = SlopePrior(np.array([0.5, 2.0, 3.0]), np.array([0.3, -1.0, 0.0]))
SLOPE_REFERENCE = stats.t(SLOPE_PRIOR_DOF, scale=SLOPE_PRIOR.scale)
DIAGONAL_PRIOR = BetaPrimePrior(Diagonal(np.array([0.5, 2.0, 3.0])), np.array(2.0), np.array(1.0))
DIAGONAL_REFERENCE = stats.betaprime(2.0, 1.0, scale=DIAGONAL_PRIOR.center.diagonal() / 2)
COORDINATES = np.array([-1.5, 0.3, 2.0])


def compute_max_quantile_z_score(samples, reference):
    """Return the largest error in the CDF of `samples` (n, size), in standard errors."""
    levels = np.array([0.02, 0.25, 0.5, 0.75, 0.98])[:, None]
    frequencies = (np.asarray(samples)[:, None] < reference.ppf(levels)).mean(0)
    return np.abs((frequencies - levels) / (levels * (1 - levels) / len(samples)) ** 0.5).max()


def assert_distributed_as(samples, reference):
    assert compute_max_quantile_z_score(samples, reference) < MAX_Z_SCORE
    assert compute_max_quantile_z_score(1.15 * samples, reference) > MAX_Z_SCORE


def compute_log_variance_density(coordinates):
    return SCALE_REFERENCE.logpdf(np.exp(coordinates)) + coordinates


def estimate_derivatives(function, x, step=1e-4):
    """Return the first and second derivatives of an elementwise function."""
    backward, center, forward = (function(x + offset) for offset in (-step, 0, step))
    return (forward - backward) / (2 * step), (forward - 2 * center + backward) / step**2


def compute_log_kernel(kernel, r):
    return kernel.nu * np.log(r) - (kernel.psi / r + kernel.phi * r) / 2


def get_gamma_distribution(kernel):
    assert kernel.psi == 0
    return stats.gamma(kernel.nu, scale=2 / kernel.phi)


@pytest.mark.parametrize(
    ("prior", "reference", "log_jacobian"),
    [
        (SCALE_PRIOR, SCALE_REFERENCE, COORDINATES),
        (SLOPE_PRIOR, SLOPE_REFERENCE, np.log(SLOPE_PRIOR.scale)),
    ],
    ids=["scale", "slope"],
)
def test_log_densities_match_scipy(prior, reference, log_jacobian):
    value = prior.constrain(COORDINATES)
    expected = reference.logpdf(value).sum()
    assert_allclose(prior.unconstrain(value), COORDINATES)
    assert_allclose(prior.get_distribution().log_prob(value), expected, rtol=1e-6)
    assert_allclose(prior.compute_log_density(COORDINATES), expected + log_jacobian.sum())


def test_scale_prior_has_requested_mode_and_scipy_derivatives():
    assert_allclose(estimate_derivatives(compute_log_variance_density, np.log(4))[0], 0, atol=1e-7)
    gradient, hessian = estimate_derivatives(compute_log_variance_density, COORDINATES)
    assert_allclose(SCALE_PRIOR.compute_curvature(COORDINATES), -hessian, rtol=1e-4)
    kernel = SCALE_PRIOR.compute_tangent_kernel(np.exp(COORDINATES))
    assert_allclose(kernel.nu + (kernel.psi - kernel.phi) / 2, gradient, rtol=1e-6)


def test_rescale_preserves_prior_of_product():
    rescaled = SCALE_PRIOR.rescale(7.0).compute_log_density(COORDINATES - np.log(7))
    assert_allclose(rescaled, compute_log_variance_density(COORDINATES).sum())


def test_scale_prior_conditionals_have_beta_prime_marginal():
    """p(r · value) / p(value) is the mean of the ratio given g, under p(g | value)."""
    prior = ScalePrior.from_mode(0.75, 1.5, 4.0)
    value = 1.3
    r = 2.5
    rate_distribution = get_gamma_distribution(prior.compute_rate_conditional(value))

    def compute_weighted_ratio(rate):
        kernel = prior.compute_conditional_kernel(value, rate)
        log_ratio = compute_log_kernel(kernel, r) - compute_log_kernel(kernel, 1.0)
        return np.exp(log_ratio) * rate_distribution.pdf(rate)

    reference = stats.betaprime(0.75, 1.5, scale=prior.scale)
    expected = r * reference.pdf(r * value) / reference.pdf(value)
    assert_allclose(integrate.quad(compute_weighted_ratio, 0, np.inf)[0], expected, rtol=1e-6)


def test_slope_precision_conditional_has_student_t_gradient():
    value = SLOPE_PRIOR.constrain(COORDINATES)
    expected = -estimate_derivatives(SLOPE_REFERENCE.logpdf, value)[0] / value
    precision = get_gamma_distribution(SLOPE_PRIOR.compute_precision_conditional(value))
    assert_allclose(precision.mean(), expected, rtol=1e-6)
    curvature = SLOPE_PRIOR.compute_curvature(COORDINATES)
    assert_allclose(curvature / SLOPE_PRIOR.scale**2, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (GIGKernel(3.0, 0.75, -2.5), stats.geninvgauss(-2.5, 1.5, scale=2.0)),
        (GIGKernel(1e-2, 1.0, 0.25), stats.geninvgauss(0.25, 0.1, scale=0.1)),
        (GIGKernel(2.0, 8.0, 0.0), stats.geninvgauss(0.0, 4.0, scale=0.5)),
        (GIGKernel(0.0, 3.0, 1.0), stats.gamma(1.0, scale=2 / 3)),
        (GIGKernel(0.0, 1e-8, 2.25), stats.gamma(2.25, scale=2e8)),
        (GIGKernel(3.0, 0.0, -2.0), stats.invgamma(2.0, scale=1.5)),
    ],
)
def test_gig_kernel_draw_matches_scipy(kernel, reference):
    batch = GIGKernel(*(np.full((SAMPLE_COUNT, 1), field) for field in kernel))
    samples = jax.jit(GIGKernel.draw)(batch, jax.random.key(0))
    assert compute_max_quantile_z_score(samples, reference) < MAX_Z_SCORE
    assert compute_max_quantile_z_score(1.5 * samples, reference) > MAX_Z_SCORE


def test_beta_prime_prior_density_and_samples_match_scipy():
    variances = np.exp(COORDINATES)
    expected = DIAGONAL_REFERENCE.logpdf(variances).sum()
    assert_allclose(DIAGONAL_PRIOR.get_distribution().log_prob(variances), expected, rtol=1e-6)
    penalty = DIAGONAL_PRIOR.compute_moments(Diagonal(variances), 5.0).elbo_penalty
    assert_allclose(-penalty, expected + COORDINATES.sum())
    samples = DIAGONAL_PRIOR.sample(np.random.default_rng(0), SAMPLE_COUNT)
    assert_distributed_as(samples, DIAGONAL_REFERENCE)


def test_beta_prime_prior_draw_preserves_joint_distribution():
    """The draw and the scatter have the joint distribution of a prior sample and its scatter."""
    vector_count = 4.0
    rng = np.random.default_rng(0)
    variances = DIAGONAL_REFERENCE.rvs((SAMPLE_COUNT, 3), random_state=rng)
    scatters = variances * rng.chisquare(vector_count, variances.shape)

    def draw_variances(key, scatter, current):
        statistics = CovarianceStatistics(Diagonal(scatter), vector_count)
        return DIAGONAL_PRIOR.draw(key, statistics, Diagonal(current)).diagonal()

    keys = jax.random.split(jax.random.key(0), SAMPLE_COUNT)
    draws = np.asarray(jax.jit(jax.vmap(draw_variances))(keys, scatters, variances))
    assert (draws != variances).all()
    assert_distributed_as(draws, DIAGONAL_REFERENCE)
    assert_distributed_as(scatters / draws, stats.chi2(vector_count))
