"""`GMGIGGuide` after a cold start and on conditioned models, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro.handlers import condition
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.util import log_density
from scipy.stats import multivariate_normal, norm
from sklearn.datasets import load_diabetes

from gmgig_ppl import GMGIG, GMGIGGuide, datasets, fit, resolve
from tests.inference.engine_cases import IDENTITY, MAX_Z_SCORE, D, X, Y, d

SAMPLE_COUNT = 4000
COVARIANCE = 0.6 * IDENTITY + 0.4
MODEL = GMGIG.paper(1, task_cov=dist.InverseWishart(6.0, 3 * IDENTITY), sigma=1.0)
VALUES = {
    "Sigma": COVARIANCE,
    "V": np.array([[1.0], [-0.5], [0.2]]),
    "W": np.outer([1, -1, 0.5], [0.8, -0.5, 0.3, 0]),
    "mu": np.array([0.5, 2.5, 3.0]),
}


def run_svi(model, guide, learning_rate, step_count, *args):
    svi = SVI(model, guide, numpyro.optim.Adam(learning_rate), Trace_ELBO())
    run = jax.jit(lambda key: svi.run(key, step_count, *args, progress_bar=False))
    return run(jax.random.key(0))


def compute_derivatives(model, sites, block):
    """Return the values of `block`, and the gradient and the Hessian of the log density in them."""
    vector, unravel = ravel_pytree({name: sites[name] for name in block})

    def compute_log_density(vector):
        return log_density(model, (X, Y), {}, sites | unravel(vector))[0]

    return vector, jax.grad(compute_log_density)(vector), jax.hessian(compute_log_density)(vector)


def assert_factor_is_optimal(model, samples, block):
    """An optimal Gaussian factor has E[gradient] = 0 and the precision −E[Hessian]."""
    derivatives = jax.lax.map(lambda sites: compute_derivatives(model, sites, block), samples)
    values, gradients, hessians = (np.asarray(x, float) for x in derivatives)
    z_scores = gradients.mean(0) / gradients.std(0) * SAMPLE_COUNT**0.5
    assert np.abs(z_scores).max() < MAX_Z_SCORE
    whitened = (values - values.mean(0)) @ np.linalg.cholesky(-hessians.mean(0))
    identity = np.eye(values.shape[1])
    standard_errors = ((1 + identity) / SAMPLE_COUNT) ** 0.5
    assert np.abs((np.cov(whitened.T) - identity) / standard_errors).max() < MAX_Z_SCORE


def sample_optimized_guide(model):
    guide = GMGIGGuide(model)
    params = run_svi(model, guide, lambda step: 0.05 * 0.002 ** (step / 20_000), 20_000, X, Y)[0]
    return guide.sample_posterior(jax.random.key(1), params, sample_shape=(SAMPLE_COUNT,))


def test_guide_given_covariance_loadings_and_intercepts_is_exact():
    fixed_values = {name: VALUES[name] for name in ("Sigma", "V", "mu")}
    model = condition(MODEL.replace(mean_field=False), fixed_values)
    guide = GMGIGGuide(model)

    @jax.jit
    def compute_losses(keys):
        return jax.vmap(lambda key: Trace_ELBO().loss(key, {}, model, guide, X, Y))(keys)

    zeros = {"W": jnp.zeros((d, D)), "Z": jnp.zeros((1, D))}
    _, gradient, hessian = jax.jit(lambda: compute_derivatives(model, zeros, ("W", "Z")))()
    covariance = np.linalg.inv(-np.asarray(hessian, float))
    posterior = multivariate_normal(covariance @ gradient, (covariance + covariance.T) / 2)
    log_joint = jax.jit(lambda: log_density(model, (X, Y), {}, zeros)[0])()
    log_evidence = log_joint - posterior.logpdf(np.zeros(len(gradient)))
    # If q is the posterior, then log p − log q is the log evidence at every sample.
    assert_allclose(
        -compute_losses(jax.random.split(jax.random.key(0), 5)), log_evidence, atol=0.01
    )


def test_loss_is_negative_log_density_if_every_site_is_fixed():
    model = GMGIG.paper(0, task_cov=IDENTITY, sigma=1.0, intercept="none")
    conditioned = condition(model, {"W": VALUES["W"]})
    loss = Trace_ELBO().loss(jax.random.key(0), {}, conditioned, GMGIGGuide(conditioned), X, Y)
    expected = norm.logpdf(VALUES["W"]).sum() + norm.logpdf(Y - X @ VALUES["W"].T).sum()
    assert_allclose(-loss, expected, rtol=1e-5)


@pytest.mark.slow
def test_optimum_is_mean_field_posterior_given_coefficients():
    model = condition(MODEL, {"W": VALUES["W"]})
    samples = sample_optimized_guide(model)
    assert samples.keys() == {"Sigma", "V", "Z", "mu"}
    for name in ("V", "Z", "mu"):
        assert_factor_is_optimal(model, samples, [name])
    assert_task_covariance_is_optimal(samples | {"W": VALUES["W"][None]})


def assert_task_covariance_is_optimal(samples):
    """The optimal q(Σ) has E[Σ⁻¹] = (6 + n) (3I + E[scatter])⁻¹, for the n vectors under Σ."""
    V, Z, W, mu = (np.asarray(samples[name], float) for name in ("V", "Z", "W", "mu"))
    vectors = (V, W - V @ Z, Y.T - W @ X.T - mu[..., None])
    scatters = 3 * IDENTITY + sum(x @ x.mT for x in vectors)
    products = scatters @ np.linalg.inv(samples["Sigma"]) / (6 + 1 + D + len(X))
    z_scores = (products.mean(0) - IDENTITY) / products.std(0) * SAMPLE_COUNT**0.5
    assert np.abs(z_scores).max() < MAX_Z_SCORE


def load_arguments(name):
    if name == "toy":
        return datasets.make_toy()[:2]
    if name == "diabetes":
        patients = load_diabetes(scaled=False).data
        return patients[:, :4], patients[:, 4:]
    rng = np.random.default_rng(0)
    task = np.arange(600) % 30
    features = rng.normal(size=(600, 2))
    theta = rng.normal([0.5, -1, 1], [0.5, 0.3, 1], (30, 3))[task]
    return features, rng.normal((theta[:, :2] * features).sum(1) + theta[:, 2]), task


@pytest.mark.slow
@pytest.mark.parametrize("name", ["toy", "diabetes", "grouped"])
def test_constant_adam_reaches_em_elbo_from_cold_start(name):
    args = load_arguments(name)
    options = dict(zip(("X", "Y", "task"), args, strict=False)) | {"progress": False}
    model = resolve(GMGIG(), **options)
    losses = run_svi(model, GMGIGGuide(model, warm_start=False), 0.01, 5000, *args).losses
    gaps = -np.asarray(losses, float) - fit(model, **options).elbo[-1]
    assert gaps[:10].mean() < -4
    # The default models need the entropy of EM's hyperparameters, which is −6.5 for "grouped".
    standard_error = gaps[-1000:].std() / 1000**0.5
    assert -1 < gaps[-1000:].mean() < MAX_Z_SCORE * standard_error
