"""The scalar GIG distribution, against SciPy."""

import jax
import numpy as np
import pytest
from numpyro import distributions as dist
from scipy import stats

from gmgig_ppl.distributions import GIG

pytestmark = pytest.mark.usefixtures("x64")

PSI = np.array([2, 0.01, 30, 1])
PHI = np.array([3, 0.02, 50, 8])
NU = np.array([0.3, -0.4, 2, -12])
REFERENCE = stats.geninvgauss(NU, np.sqrt(PSI * PHI), scale=np.sqrt(PSI / PHI))


def test_log_prob_and_moments_match_scipy():
    gig = GIG(PSI, PHI, NU)
    values = np.array([0.5, 3, 1, 0.04])
    np.testing.assert_allclose(gig.log_prob(values), REFERENCE.logpdf(values), rtol=1e-10)
    np.testing.assert_allclose(gig.mean, REFERENCE.mean(), rtol=1e-10)
    np.testing.assert_allclose(gig.variance, REFERENCE.var(), rtol=1e-8)
    np.testing.assert_allclose(gig.entropy(), REFERENCE.entropy(), rtol=1e-6)
    log_densities = REFERENCE.logpdf(np.array(gig.mode) * np.array([[0.999], [1], [1.001]]))
    np.testing.assert_array_equal(np.argmax(log_densities, axis=0), 1)


def test_samples_match_cdf_and_have_implicit_gradients():
    def sample(nu):
        return GIG(PSI, PHI, nu).sample(jax.random.key(0), (1000,))

    sample_with_jvp = jax.jit(lambda nu: jax.jvp(sample, (nu,), (1 + 0 * nu,)))
    samples, derivatives = map(np.asarray, sample_with_jvp(NU))
    assert np.all(stats.kstest(REFERENCE.cdf(samples), "uniform").pvalue > 0.001)
    # The CDF value of a sample is invariant to ν.
    step = 1e-4
    perturbed = stats.geninvgauss(NU + step, *REFERENCE.args[1:], **REFERENCE.kwds)
    probabilities = perturbed.cdf(samples[:20] + step * derivatives[:20])
    np.testing.assert_allclose(probabilities, REFERENCE.cdf(samples[:20]), atol=1e-7)


def test_zero_psi_or_phi_gives_gamma_or_inverse_gamma():
    gig = GIG(np.array([0, 3.0, 0, 3]), np.array([3.0, 0, 3, 0]), np.array([2.5, -2.5, 0.4, -0.4]))
    concentrations = np.array([2.5, 0.4])
    gamma_log_probs = stats.gamma(concentrations, scale=2 / 3).logpdf(1)
    inverse_gamma_log_probs = stats.invgamma(concentrations, scale=1.5).logpdf(1)
    expected = np.column_stack([gamma_log_probs, inverse_gamma_log_probs]).ravel()
    np.testing.assert_allclose(gig.log_prob(1.0), expected, rtol=1e-12)
    np.testing.assert_allclose(gig.mean, [2.5 / 1.5, 1, 0.4 / 1.5, np.inf], rtol=1e-12)
    with pytest.raises(ValueError, match="improper"):
        GIG(0.0, 1.0, -1.0)


def test_kl_divergence_from_gamma_matches_quadrature():
    q = stats.geninvgauss(0.3, 6**0.5, scale=(2 / 3) ** 0.5)
    expected = q.expect(lambda g: q.logpdf(g) - stats.gamma(2, scale=1 / 4).logpdf(g), ub=40)
    actual = dist.kl_divergence(GIG(2.0, 3.0, 0.3), dist.Gamma(2.0, 4.0))
    assert actual == pytest.approx(expected, rel=1e-7)


def test_mean_log_matches_scipy():
    expected = stats.geninvgauss(1.5, 2.0).expect(np.log)
    np.testing.assert_allclose(GIG(2.0, 2.0, 1.5).mean_log, expected, rtol=1e-5)


def test_validate_args_false_accepts_improper_parameters():
    with pytest.raises(ValueError, match="proper"):
        GIG(0.0, 1.0, -1.0)
    gig = GIG(np.array([0.0, 2.0]), 1.0, -1.0, validate_args=False)
    assert gig.as_matrix().batch_shape == gig.batch_shape == (2,)
    np.testing.assert_allclose(gig.mode[1], GIG(2.0, 1.0, -1.0).mode)
