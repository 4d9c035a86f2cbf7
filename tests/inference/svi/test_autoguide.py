"""The autoguide interface of `GMGIGGuide`, and models inside NumPyro's handlers."""

from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO

from gmgig_ppl import GMGIG, GMGIGGuide, fit
from tests.inference.engine_cases import IDENTITY, MAX_Z_SCORE, MISSING_MASK, D, X, Y, d

KEY = jax.random.key(0)
# With an unshrunk feature, W is a deterministic site.
MODEL = GMGIG.paper(1, task_cov=dist.InverseGamma(3.0, 2.0), sigma=1.0, unshrunk=[1])
SHAPES = {
    "Sigma": (d,),
    "V": (d, 1),
    "Z": (1, D - 1),
    "W_shrunk": (d, D - 1),
    "W_unshrunk": (d, 1),
    "W": (d, D),
    "mu": (d,),
}


def init_guide(model, *args):
    """Return the guide, its initial parameters and their loss."""
    guide = GMGIGGuide(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())

    @jax.jit
    def init(key):
        state = svi.init(key, *args)
        return svi.get_params(state), svi.evaluate(state, *args)

    return guide, *init(KEY)


@cache
def get_plain_guide():
    return init_guide(MODEL, X, Y)


def fit_by_em():
    return fit(GMGIG.from_resolved(MODEL.bind_arguments(X, Y)[0]), X, Y, progress=False)


def get_shapes(sites):
    return {name: value.shape for name, value in sites.items()}


@pytest.mark.versions
@pytest.mark.parametrize("sample_shape", [(), (2, 75)])
def test_sample_posterior_has_latent_and_deterministic_sites(sample_shape):
    guide, params, _ = get_plain_guide()
    samples = guide.sample_posterior(KEY, params, sample_shape=sample_shape)
    assert get_shapes(samples) == {name: sample_shape + shape for name, shape in SHAPES.items()}
    assert_array_equal(samples["W"][..., 1:2], samples["W_unshrunk"])
    assert len(np.unique(samples["mu"][..., 0])) == np.prod(sample_shape)


def test_quantiles_match_frequencies_in_samples():
    guide, params, _ = get_plain_guide()
    params = params | {"W_log_scale": params["W_log_scale"] + 1, "V_loc": params["V_loc"] + 2}
    probabilities = np.array([0.1, 0.5, 0.9])
    quantiles = guide.quantiles(params, list(probabilities))
    assert get_shapes(quantiles) == {name: (3, *shape) for name, shape in SHAPES.items()}
    samples = guide.sample_posterior(jax.random.key(1), params, X, Y, sample_shape=(4000,))
    for name, values in samples.items():
        frequencies = (np.asarray(values)[:, None] < np.asarray(quantiles[name])).mean(0)
        sample_set_count = 2 if name == "Sigma" else 1  # its quantiles are estimated too
        standard_errors = (sample_set_count * probabilities * (1 - probabilities) / 4000) ** 0.5
        assert np.abs((frequencies.T - probabilities) / standard_errors).max() < MAX_Z_SCORE


@pytest.mark.slow
def test_initial_median_is_em_solution():
    guide, params, _ = get_plain_guide()
    median = guide.median(params)
    assert get_shapes(median) == SHAPES
    em = fit_by_em()
    assert_allclose(median["W"], em.coef, atol=1e-5)
    assert_allclose(median["mu"], em.intercept, atol=1e-5)


@pytest.mark.slow
def test_median_of_correlation_factor_is_in_its_support():
    model = GMGIG.paper(0, task_cov=dist.LKJCholesky(d, 2.0), residual_cov=1.0)
    guide, params, _ = init_guide(model, X, Y)
    assert_allclose(np.linalg.norm(guide.median(params)["Sigma_root"], axis=1), 1, rtol=1e-5)


def test_predictive_takes_guide_without_responses():
    guide, params, _ = get_plain_guide()
    predictive = Predictive(MODEL, guide=guide, params=params, num_samples=400)
    draws = np.asarray(predictive(KEY, X[:5])["Y"])
    assert draws.shape == (400, 5, d)
    z_scores = (draws.mean(0) - fit_by_em().predict(X[:5])) / draws.std(0) * 400**0.5
    assert np.abs(z_scores).max() < MAX_Z_SCORE


@pytest.mark.versions
@pytest.mark.filterwarnings("error")
def test_nested_handlers_give_same_loss_as_plain_arguments():
    incomplete_Y = np.where(MISSING_MASK, np.nan, Y)
    model = MODEL.replace(task_cov=IDENTITY, rank=0)
    wrapped = handlers.scope(handlers.seed(model, 1), "inner")
    wrapped = handlers.scope(handlers.condition(wrapped, {"inner/Y": incomplete_Y}), "outer", ".")
    _, params, loss = init_guide(wrapped, X)
    _, plain_params, plain_loss = init_guide(model, X, incomplete_Y)
    assert params.keys() == {f"outer.inner/{name}" for name in plain_params}
    assert_allclose(loss, plain_loss, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_substituted_site_is_constant_and_conditioned_site_is_omitted():
    variances = np.array([0.5, 1.0, 2.0])
    model = handlers.scope(handlers.substitute(MODEL, {"Sigma": variances}), "a")
    model = handlers.condition(model, condition_fn=lambda site: {"a/mu": Y[0]}.get(site["name"]))
    guide, params, loss = init_guide(model, X, Y)
    samples = guide.sample_posterior(KEY, params, sample_shape=(2,))
    assert np.isfinite(loss)
    assert samples.keys() == {f"a/{name}" for name in SHAPES if name != "mu"}
    assert_array_equal(samples["a/Sigma"], [variances, variances])


def test_invalid_use_raises_descriptive_errors():
    with pytest.raises(TypeError, match="model must be a GMGIG.*got a scale"):
        GMGIGGuide(handlers.scale(MODEL, 2.0))
    with pytest.raises(RuntimeError, match="has not been called with data"):
        GMGIGGuide(MODEL).median({})
    with pytest.raises(ValueError, match="got Y=None"):
        GMGIGGuide(MODEL)(X)
    with pytest.raises(ValueError, match=r"'mu' has shape \(3,\).*shape \(2,\)"):
        GMGIGGuide(handlers.condition(MODEL, {"mu": np.zeros(2)}))(X, Y)
