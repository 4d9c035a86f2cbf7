"""`sample_coefficients` against SciPy, and under NumPyro's reparameterizers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import log_density
from scipy import stats

from gmgig_ppl import GMGIG, MGIG, sample_coefficients

SIGMA = np.array([[1.0, 0.8, -0.3], [0.8, 2.0, 0.1], [-0.3, 0.1, 0.5]])
OMEGA = np.array([[0.5, -0.4], [-0.4, 3.0]])
MEAN = np.arange(6.0).reshape(3, 2)
MAX_Z_SCORE = 4.5
REPARAMETERIZERS = {
    "transform": TransformReparam(),
    "decentered": LocScaleReparam(0.0),
    "partial": LocScaleReparam(0.3),
    "learned": LocScaleReparam(),
}


def get_trace(model, *arguments):
    return handlers.trace(handlers.seed(model, 0)).get_trace(*arguments)


def declare_fixed(**options):
    return sample_coefficients("W", 3, 2, task_cov=SIGMA, feature_cov=OMEGA, mean=MEAN, **options)


@pytest.mark.usefixtures("x64")
def test_log_density_matches_scipy():
    def model():
        task_cov = dist.InverseWishart(6.0, SIGMA)
        options = {"kappa1": 0.7, "kappa2": [2.0, 0.2], "V0": 0.1, "Z0": -0.2, "mean": MEAN}
        sample_coefficients("A", 3, 2, rank=2, task_cov=task_cov, feature_cov=OMEGA, **options)

    sites = {name: np.asarray(site["value"]) for name, site in get_trace(model).items()}
    assert list(sites) == ["A_Sigma", "A_V", "A_Z", "A"]
    Sigma, V, Z, W = sites.values()
    expected = (
        stats.invwishart(6, SIGMA).logpdf(Sigma)
        + stats.matrix_normal(np.full((3, 2), 0.1), Sigma, 0.7 * np.eye(2)).logpdf(V)
        + stats.matrix_normal(np.full((2, 2), -0.2), np.diag([2.0, 0.2]), OMEGA).logpdf(Z)
        + stats.matrix_normal(MEAN + V @ Z, Sigma, OMEGA).logpdf(W)
    )
    assert_allclose(log_density(model, (), {}, sites)[0], expected)


@pytest.mark.parametrize("structure", [None, "fixed", "full"])
def test_default_priors_give_unit_predictor_variance(structure):
    def model():
        sample_coefficients("W", 4, 30, task_cov=structure, feature_cov=structure)

    W = Predictive(model, num_samples=2000)(jax.random.key(0))["W"]
    variances = np.asarray(W**2).sum(-1).mean(-1)
    assert abs(variances.mean() - 1) < MAX_Z_SCORE * stats.sem(variances)


def test_two_calls_have_distinct_sites_also_with_function_priors():
    def declare_scales():
        return numpyro.sample("scale", dist.HalfNormal(1.0)) ** 2 * jnp.ones(3)

    def model():
        return [sample_coefficients(name, 3, 2, task_cov=declare_scales) for name in "AB"]

    suffixes = ("", "_scale", "_Sigma", "_Omega", "_V", "_Z")
    assert set(get_trace(model)) == {name + suffix for name in "AB" for suffix in suffixes}


@pytest.mark.parametrize("name", [*REPARAMETERIZERS, "non_centered"])
def test_reparameterized_W_keeps_its_distribution(name):
    def model():
        return declare_fixed(rank=0, centered=name != "non_centered")

    if name in REPARAMETERIZERS:
        model = handlers.reparam(model, {"W": REPARAMETERIZERS[name]})
    assert get_trace(model)["W"]["type"] == "deterministic"
    count = 20_000
    W = Predictive(model, num_samples=count, return_sites=["W"])(jax.random.key(0))["W"]
    factor = np.linalg.cholesky(np.kron(SIGMA, OMEGA))
    whitened = np.linalg.solve(factor, np.reshape(W - MEAN, (count, 6)).T)
    assert np.abs(whitened.mean(1)).max() < MAX_Z_SCORE / count**0.5
    assert np.abs(np.cov(whitened) - np.eye(6)).max() < MAX_Z_SCORE * (2 / count) ** 0.5


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["transform", "decentered"])
def test_built_in_model_has_same_likelihood_under_reparameterization(name):
    rng = np.random.default_rng(0)
    arguments = (rng.normal(size=(5, 2)), rng.normal(size=(5, 3)))
    model = GMGIG.paper(1, task_cov=SIGMA)
    trace = get_trace(handlers.reparam(model, {"W": REPARAMETERIZERS[name]}), *arguments)
    sites = {name: trace[name]["value"] for name in ("V", "Z", "W", "mu")}
    original = get_trace(handlers.substitute(model, sites), *arguments)
    assert_allclose(*(x["Y"]["fn"].log_prob(arguments[1]) for x in (trace, original)))


def test_options_may_depend_on_other_sites():
    def model():
        Sigma = numpyro.sample("Sigma", dist.InverseWishart(6.0, SIGMA))
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        sample_coefficients("A", 3, 2, task_cov=Sigma, feature_cov=scale**2, kappa2=scale)
        sample_coefficients("B", 3, 2, task_cov=dist.Wishart(5.0, Sigma))

    sites = {name: site["value"] for name, site in get_trace(model).items()}
    traced = jax.jit(lambda sites: log_density(model, (), {}, sites)[0])(sites)
    assert_allclose(traced, log_density(model, (), {}, sites)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_cov": np.eye(2)}, "task_cov must have size 3, got size 2"),
        ({"feature_cov": "tied"}, "feature_cov must be one of"),
        ({"mean": np.zeros(3)}, r"mean must be broadcastable to shape \(3, 2\)"),
        ({"kappa2": 0.0}, "kappa2 must be positive"),
        ({"rank": -1}, "rank must be an integer"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        get_trace(lambda: sample_coefficients("W", 3, 2, **options))


@pytest.mark.slow
@pytest.mark.parametrize("centered", [True, False])
def test_nuts_recovers_coefficients_in_users_model(centered):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    W = rng.normal(size=(3, 4)) / 2
    Y = X @ W.T + rng.normal(size=(200, 3))

    def model():
        task_cov = MGIG(np.eye(3), 5 * np.eye(3), 2.5)
        W = sample_coefficients("W", 3, 4, rank=1, task_cov=task_cov, centered=centered)
        numpyro.sample("Y", dist.Normal(X @ W.T, 1.0), obs=Y)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0))
    samples = mcmc.get_samples()["W"]
    assert np.abs((samples.mean(0) - W) / samples.std(0)).max() < MAX_Z_SCORE
    assert_allclose(samples.std(0), 200**-0.5, rtol=0.3)
