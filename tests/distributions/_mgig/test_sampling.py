"""MGIG samples, against the density, exact moments and Stein's identity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import kl_divergence
from scipy import stats
from scipy.integrate import cumulative_simpson

from gmgig_ppl.distributions import MGIG, MGIGCholesky
from gmgig_ppl.distributions._mgig import sample_mgig
from gmgig_ppl.distributions._mgig.rejection import is_rejection_affordable
from tests.oracles.mgig import build_pfaffian_case, load_reference_cases

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)
SAMPLE_COUNT = 4000
MAX_Z_SCORE = 4.5
MIN_P_VALUE = 0.001
PSI = np.array([[2.0, 0.6], [0.6, 1]])
PHI = np.array([[1.0, -0.8], [-0.8, 3]])


def assert_sample_mean(values, expected):
    values = np.asarray(values)
    z_scores = (values.mean(axis=0) - expected) / stats.sem(values)
    assert np.max(np.abs(z_scores)) < MAX_Z_SCORE


def assert_samples_match_cdf(samples, cdf):
    assert stats.kstest(samples, cdf).pvalue > MIN_P_VALUE


def assert_samples_match_case(case, sample_count=SAMPLE_COUNT):
    p = len(case.psi)
    distribution = MGIG(np.diag(case.psi), np.diag(case.phi), case.nu)
    G = np.asarray(distribution.sample(KEY, (sample_count,)))
    assert_sample_mean(np.linalg.diagonal(G) @ (1 / case.mean), p)
    assert_sample_mean(np.linalg.diagonal(np.linalg.inv(G)) @ (1 / case.reciprocal_mean), p)
    log_dets = np.linalg.slogdet(G)[1]
    assert_sample_mean(log_dets, case.mean_log_det)
    autocorrelation = np.corrcoef(log_dets[1:], log_dets[:-1])[0, 1]
    assert abs(autocorrelation) < MAX_Z_SCORE / sample_count**0.5


def test_samples_match_reference_moments():
    for case in load_reference_cases(p=2):
        assert_samples_match_case(case)


@pytest.mark.slow
def test_samples_match_exact_moments_in_hard_region():
    for p, scale, nu in [(10, 2, 0), (10, 1e-3, 2.5), (10, 1e4, 1), (10, 2, -11)]:
        assert_samples_match_case(build_pfaffian_case(p, scale, nu), sample_count=2000)


@pytest.mark.slow
def test_chain_bias_is_below_monte_carlo_error_without_rejection():
    p = 10
    z_scores = []
    for index, (scale, nu) in enumerate([(1e-6, 0), (1e-6, 2.25), (1e-6, -4.5), (0.1, 0.5)]):
        assert not is_rejection_affordable(np.full(p, scale**2))
        case = build_pfaffian_case(p, scale, nu)
        distribution = MGIGCholesky(scale * np.eye(p), scale * np.eye(p), nu)
        L = np.asarray(distribution.sample(jax.random.key(index), (2000,)))
        # By symmetry, the first and last coordinates have equal moments. The chain is asymmetric.
        for values, expected in (
            (2 * np.log(np.linalg.diagonal(L)).sum(axis=1), case.mean_log_det),
            (np.sum(L**2, axis=2)[:, [0, -1]], case.mean[0]),
            (np.sum(np.linalg.inv(L) ** 2, axis=1)[:, [0, -1]], case.reciprocal_mean[0]),
        ):
            z_scores.extend(np.atleast_1d((values.mean(axis=0) - expected) / stats.sem(values)))
    assert np.max(np.abs(z_scores)) < MAX_Z_SCORE
    # A bias of one standard error would give a root mean square of √2.
    assert np.sqrt(np.mean(np.square(z_scores))) < 2**0.5


@pytest.mark.parametrize("nu", [0.0, -0.4, 1.0, 4.0, -30.0])
def test_samples_match_density_and_stein_identity(nu):
    G = np.asarray(MGIG(PSI, PHI, nu).sample(KEY, (SAMPLE_COUNT,)))
    assert_sample_mean(PHI @ G - np.linalg.inv(G) @ PSI, 2 * nu * np.eye(2))
    cholesky_distribution = MGIGCholesky(PSI, PHI, nu)
    L = np.asarray(cholesky_distribution.sample(KEY, (SAMPLE_COUNT,)))
    np.testing.assert_allclose(L @ L.mT, G, rtol=1e-9, atol=1e-12)

    # Integrate the density on a grid in (log L₀₀, log L₁₁, L₁₀) to obtain each marginal CDF.
    coordinates = np.stack([np.log(L[:, 0, 0]), np.log(L[:, 1, 1]), L[:, 1, 0]])
    grid_axes, spacings = np.linspace(
        coordinates.min(axis=1), coordinates.max(axis=1), 51, retstep=True, axis=1
    )
    log_l00, log_l11, l10 = np.meshgrid(*grid_axes, indexing="ij")
    entries = [np.exp(log_l00), np.zeros_like(l10), l10, np.exp(log_l11)]
    grid = np.stack(entries, axis=-1).reshape(-1, 2, 2)
    log_probs = np.reshape(cholesky_distribution.log_prob(grid), l10.shape)
    masses = np.exp(log_probs + log_l00 + log_l11) * spacings.prod()
    assert masses.sum() == pytest.approx(1, abs=0.01)
    for axis in range(3):
        cdf = cumulative_simpson(np.moveaxis(masses, axis, 0).sum(axis=(1, 2)), initial=0)
        probabilities = np.interp(coordinates[axis], grid_axes[axis], cdf / cdf[-1])
        assert_samples_match_cdf(probabilities, "uniform")


@pytest.mark.parametrize("nu", [0.6, 3.0])
def test_wishart_samples_match_chi_square_marginals(nu):
    G = np.asarray(MGIG(0 * PSI, np.eye(2), nu).sample(KEY, (SAMPLE_COUNT,)))
    assert_samples_match_cdf(G[:, 1, 1], stats.chi2(2 * nu).cdf)
    assert_samples_match_cdf(np.linalg.det(G) / G[:, 0, 0], stats.chi2(2 * nu - 1).cdf)


@pytest.mark.parametrize("nu", [0.3, 3.0])
def test_samples_with_singular_psi_match_exact_marginals(nu):
    G = np.asarray(MGIG(np.diag([4.0, 0]), np.eye(2), nu).sample(KEY, (SAMPLE_COUNT,)))
    pivots = np.linalg.det(G[:500]) / G[:500, 1, 1]
    assert_samples_match_cdf(pivots, stats.geninvgauss(nu - 0.5, 2, scale=2).cdf)
    assert_samples_match_cdf(G[:, 1, 1], stats.chi2(2 * nu).cdf)


@pytest.mark.versions
def test_sample_mgig_in_compiled_float32_loop():
    @jax.jit
    def sample_in_loop(phi, nu):
        keys = jax.random.split(KEY, 1000)
        return jax.lax.map(lambda key: sample_mgig(key, -nu * PSI, phi, nu), keys)

    with jax.enable_x64(False):
        G = sample_in_loop(PHI, -500.0)
        improper_samples = sample_in_loop(np.diag([1.0, 0]), -0.0)
    assert G.dtype == np.float32
    inverses = np.linalg.inv(np.asarray(G, float))
    assert_sample_mean(PHI @ G - inverses @ PSI * 500, -1000 * np.eye(2))
    assert np.all(np.isnan(improper_samples))


@pytest.mark.slow
def test_reverse_mode_gradients_of_samples_are_unbiased():
    @jax.jit
    @jax.grad
    def compute_gradient(point, key):
        G = MGIG(point[0] * jnp.eye(2), point[0] * jnp.eye(2), point[1]).sample(key, (200,))
        return jnp.mean(G[:, 0, 0])

    def compute_exact_mean(point):
        return build_pfaffian_case(2, *point).mean[0]

    for point in np.array([(2.0, 0.3), (2.0, -4.0)]):
        expected = [
            (compute_exact_mean(point + step) - compute_exact_mean(point - step)) / 0.02
            for step in 0.01 * np.eye(2)
        ]
        gradients = [compute_gradient(point, key) for key in jax.random.split(KEY, 30)]
        assert_sample_mean(gradients, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("psi", "nu"), [(PSI, 0.2), (PSI, -3.0), (np.ones((2, 2)), 1.5)])
def test_variance_matches_sample_variance(psi, nu):
    prior = MGIG(psi, PHI, nu)
    G = np.concatenate([prior.sample(key, (SAMPLE_COUNT,)) for key in jax.random.split(KEY, 10)])
    assert_sample_mean((G - G.mean(axis=0)) ** 2, prior.variance)


def test_entropy_and_kl_divergence_match_monte_carlo_estimates():
    q = MGIG(PSI, PHI, -0.3)
    p = MGIG(PHI, 2 * PSI, 2.0)
    G = q.sample(KEY, (SAMPLE_COUNT,))
    assert_sample_mean(-q.log_prob(G), q.entropy())
    assert_sample_mean(q.log_prob(G) - p.log_prob(G), kl_divergence(q, p))
    cholesky_q = MGIGCholesky(PSI, PHI, -0.3)
    cholesky_p = MGIGCholesky(PHI, 2 * PSI, 2.0)
    assert kl_divergence(cholesky_q, cholesky_p) == kl_divergence(q, p)
