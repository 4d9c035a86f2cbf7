"""The MGIG as a NumPyro distribution: special cases, validation, shapes, tracing and NUTS."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.diagnostics import gelman_rubin
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import stats

from gmgig_ppl.distributions import MGIG, MGIGCholesky
from tests.oracles.mgig import build_pfaffian_case

KEY = jax.random.key(0)
A = np.array([[2.0, 0.6], [0.6, 1]])
G = np.array([[0.7, -0.2], [-0.2, 1.3]])
EYE = np.eye(2)
ZERO = np.zeros((2, 2))


def test_wishart_and_inverse_wishart_cases_match_scipy(x64):
    for distribution, reference in (
        (MGIG(ZERO, np.linalg.inv(A), 3.5), stats.wishart(7, A)),
        (MGIG(A, ZERO, -3.5), stats.invwishart(7, A)),
    ):
        np.testing.assert_allclose(distribution.log_prob(G), reference.logpdf(G), rtol=1e-12)
        np.testing.assert_allclose(distribution.mean, reference.mean(), rtol=1e-12)
        np.testing.assert_allclose(distribution.mode, reference.mode(), rtol=1e-12)
        np.testing.assert_allclose(distribution.variance, reference.var(), rtol=1e-12)


@pytest.mark.parametrize("estimator", ["sequential", "pull"])
def test_wishart_element_of_batch_is_exact(x64, estimator):
    batch = MGIG(np.stack([ZERO, EYE]), np.linalg.inv(A), 3.5, estimator=estimator)
    assert batch.log_normalizer_error[0] == 0 < batch.log_normalizer_error[1]
    assert batch.log_prob(G)[0] == pytest.approx(stats.wishart(7, A).logpdf(G), rel=1e-12)


def test_entropy_and_kl_divergence_with_infinite_reciprocal_mean(x64):
    wishart = MGIG(ZERO, np.linalg.inv(A), 1.2)
    assert np.all(wishart.reciprocal_mean == np.inf)
    assert wishart.entropy() == pytest.approx(stats.wishart(2.4, A).entropy())
    assert dist.kl_divergence(wishart, MGIG(A, A, 1.0)) == np.inf
    assert dist.kl_divergence(wishart, dist.Wishart(2.4, A)) == pytest.approx(0, abs=1e-10)
    divergence = dist.kl_divergence(dist.InverseWishart(5.0, A), MGIG(A, ZERO, -2.5))
    assert divergence == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize("nu", [-2.0, 0.2, 5.0])
def test_mode_solves_riccati_equation_and_is_differentiable(x64, nu):
    def compute_mode(offset):
        return MGIG(EYE + offset * G, 5 * EYE - offset * A, nu + offset).mode

    _, derivative = jax.jvp(compute_mode, (0.0,), (1.0,))
    expected = (compute_mode(1e-5) - compute_mode(-1e-5)) / 2e-5
    np.testing.assert_allclose(derivative, expected, rtol=1e-6)
    mode = MGIG(G, A, nu).mode
    np.testing.assert_allclose(mode @ A @ mode - (2 * nu - 3) * mode, G, rtol=1e-10)


def test_cholesky_log_prob_includes_jacobian(x64):
    L = np.linalg.cholesky(G)
    log_abs_det_jacobian = dist.transforms.CholeskyTransform().log_abs_det_jacobian(G, L)
    expected = MGIG(A, EYE, 0.3).log_prob(G) - log_abs_det_jacobian
    assert MGIGCholesky(A, EYE, 0.3).log_prob(L) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A, ZERO, 3.0), {}, r"improper: nu = 3.*0 and 2.*nu < -\(n - 1\)/2"),
        ((ZERO, A, 0.5), {}, "improper"),
        ((np.ones((2, 2)), A, np.array([1.0, 0])), {}, "improper: nu = 0,"),
        ((np.diag([1.0, 0]), np.diag([0, 1.0]), 5.0), {}, "improper"),
        ((-A, A, 1.0), {}, "psi must be positive semidefinite"),
        ((A, np.triu(A), 1.0), {}, "phi must be symmetric"),
        ((A, A, np.inf), {}, "nu must be finite"),
        ((1.0, A, 1.0), {}, "psi must be a square matrix"),
        ((A, np.eye(3), 1.0), {}, "same size"),
        ((np.stack([A] * 3), A, np.ones(2)), {}, "do not broadcast"),
        ((A, A, 1.0), {"estimator": "laplace"}, "estimator must be one of"),
        ((A, A, 1.0), {"alpha": 0}, "alpha must be a positive"),
        ((A, A, 1.0), {"num_samples": -1}, "num_samples must be a positive"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        MGIG(*arguments, **options)


@pytest.mark.versions
def test_improper_log_prob_is_unnormalized_if_concrete_and_nan_if_traced():
    def compute_log_prob(nu):
        return MGIG(A, ZERO, nu, estimator="closed_form", validate_args=False).log_prob(G)

    log_kernel = 1.5 * np.linalg.slogdet(G)[1] - np.trace(np.linalg.solve(G, A)) / 2
    prior = MGIG(A, ZERO, 3.0, validate_args=False)
    assert prior.log_prob(G) == pytest.approx(log_kernel, rel=1e-5)
    assert jax.jit(lambda prior: prior.log_prob(G))(prior) == pytest.approx(log_kernel, rel=1e-5)
    actual = jax.jit(jax.vmap(compute_log_prob))(np.array([3.0, -3.0]))
    np.testing.assert_allclose(actual, [np.nan, stats.invwishart(6, A).logpdf(G)], rtol=1e-5)


@pytest.mark.versions
def test_normalizer_of_concrete_parameters_is_compile_time_constant():
    def compute_log_prob(value):
        return MGIG(A, EYE / 3, 0.3).log_prob(value)

    with jax.checking_leaks():
        jaxpr = str(jax.make_jaxpr(jax.grad(compute_log_prob))(G))
    assert "while" not in jaxpr
    prior = MGIG(A, EYE / 3, 0.3)
    assert prior.phi.dtype == np.float64
    assert prior.log_prob(G).dtype == np.float32
    assert jax.jit(compute_log_prob)(G) == pytest.approx(float(prior.log_prob(G)), rel=1e-5)


def test_batch_shapes_broadcast(x64):
    psi = np.stack([A, G, EYE])
    nu = np.array([[0.5], [-4.0]])
    prior = MGIG(psi, EYE, nu)
    assert (prior.batch_shape, prior.event_shape) == ((2, 3), (2, 2))
    assert MGIG.infer_shapes(psi.shape, EYE.shape, nu.shape) == ((2, 3), (2, 2))
    log_probs = prior.log_prob(np.broadcast_to(G, (5, 1, 1, 2, 2)))
    assert log_probs.shape == (5, 2, 3)
    assert log_probs[4, 1, 2] == pytest.approx(float(MGIG(EYE, EYE, -4.0).log_prob(G)))
    assert prior.entropy()[0, 1] == pytest.approx(float(MGIG(G, EYE, 0.5).entropy()))


@pytest.mark.slow
@pytest.mark.parametrize("p", [1, 2])
def test_predictive_shapes_when_batch_size_equals_dimension(p):
    def model():
        prior = MGIG(np.eye(p), np.eye(p), 1 + 100 * np.arange(p), estimator="closed_form")
        factor = jnp.linalg.cholesky(numpyro.sample("Sigma", prior))
        numpyro.sample("W", dist.MatrixNormal(jnp.zeros((p, 3)), factor, jnp.eye(3)))

    samples = Predictive(model, num_samples=5)(KEY)
    assert samples["Sigma"].shape == (5, p, p, p)
    assert samples["W"].shape == (5, p, p, 3)
    assert np.all(np.isfinite(samples["W"]))
    np.testing.assert_array_equal(samples["Sigma"][:, :, 0, 0] > 100, [np.arange(p) > 0] * 5)


@pytest.mark.slow
def test_default_nuts_matches_conjugate_posterior():
    observations = np.random.default_rng(0).multivariate_normal([0, 0], A, 10_000)

    def model():
        covariance = numpyro.sample("Sigma", MGIG(EYE, 5 * EYE, 3.0))
        numpyro.sample("Y", dist.MultivariateNormal(jnp.zeros(2), covariance), obs=observations)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=600, progress_bar=False)
    mcmc.run(KEY, extra_fields=("diverging",))
    samples = np.asarray(mcmc.get_samples()["Sigma"])
    assert not mcmc.get_extra_fields()["diverging"].any()
    assert np.all(gelman_rubin(samples.reshape(2, 300, 2, 2)) < 1.02)
    expected = MGIG(EYE + observations.T @ observations, 5 * EYE, 3.0 - 5000).mean
    assert np.all(np.abs(samples.mean(axis=0) - expected) < 0.3 * samples.std(axis=0))


@pytest.mark.slow
def test_log_normalizer_gradient_under_jit_and_vmap_in_float32():
    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def compute_value_and_gradient(point):
        return MGIG(point[0] * EYE, point[0] * EYE, point[1]).log_normalizer

    points = np.array([(2, 0.3), (1e-6, -500), (2000, -500), (0.1, 3), (1e4, 1e6)], np.float32)
    values, gradients = compute_value_and_gradient(points)
    assert values.dtype == np.float32
    for point, value, gradient in zip(points.tolist(), values, gradients, strict=True):
        case = build_pfaffian_case(2, *point)
        assert value == pytest.approx(case.log_normalizer, abs=0.02, rel=1e-6)
        expected = [-case.mean[0] - case.reciprocal_mean[0], case.mean_log_det]
        np.testing.assert_allclose(gradient, expected, rtol=0.02)


@pytest.mark.slow
def test_vectorized_accelerator_path_matches_unbatched_results(monkeypatch, x64):
    nu_values = np.linspace(-4, 4, 7)
    expected = [MGIG(EYE, 3 * EYE, nu).log_normalizer for nu in nu_values]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(MGIG(EYE, 3 * EYE, nu_values).log_normalizer, expected, atol=1e-8)
