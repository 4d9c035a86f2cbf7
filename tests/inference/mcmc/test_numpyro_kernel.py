"""`GMGIGGibbs`, the model and its samples under NumPyro's own tools, in float32."""

import jax
import numpy as np
import numpyro
import pytest
from numpyro.infer import MCMC, Predictive

from gmgig_ppl import GMGIG, GMGIGGibbs
from tests.inference.engine_cases import (
    CASES,
    MAX_Z_SCORE,
    N,
    X,
    Y,
    d,
    fit_case,
    resolve_case,
    sample_case,
)
from tests.oracles.monte_carlo import compute_max_mean_z_score

KEY = jax.random.PRNGKey(0)


def get_float64_samples(mcmc):
    samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
    return {site: np.float64(values) for site, values in samples.items()}


@pytest.mark.parametrize(
    "chain_method",
    [
        pytest.param("vectorized", marks=pytest.mark.versions),
        pytest.param("sequential", marks=pytest.mark.slow),
    ],
)
def test_kernel_agrees_with_gibbs_engine_and_uses_new_data_on_rerun(chain_method):
    mcmc = MCMC(
        GMGIGGibbs(resolve_case("wide")),
        num_warmup=100,
        num_samples=500,
        num_chains=2,
        chain_method=chain_method,
        progress_bar=False,
        jit_model_args=True,
    )
    mcmc.run(KEY, X, Y)
    actual = get_float64_samples(mcmc)
    expected = sample_case("wide", "gibbs")
    assert actual.keys() == expected.keys()
    for site in ("W", "mu", "Omega", "R"):
        assert compute_max_mean_z_score(actual[site], expected[site]) < MAX_Z_SCORE
    mcmc.run(KEY, X, -Y)
    assert compute_max_mean_z_score(-get_float64_samples(mcmc)["W"], expected["W"]) < MAX_Z_SCORE


def test_kernel_rejects_unresolved_model():
    with pytest.raises(ValueError, match="needs resolving"):
        MCMC(GMGIGGibbs(GMGIG()), num_warmup=1, num_samples=1).run(KEY, X, Y)


def test_numpyro_predictive_mean_matches_predict():
    sample_count = 500
    samples = {
        site: values[0, :sample_count] for site, values in sample_case("wide", "gibbs").items()
    }
    predictive = Predictive(resolve_case("wide"), samples)
    Y_samples = np.asarray(jax.jit(lambda key: predictive(key, X)["Y"])(KEY))
    assert Y_samples.shape == (sample_count, N, d)
    standard_error = Y_samples.std(0) / sample_count**0.5
    z_scores = (Y_samples.mean(0) - fit_case("wide", "gibbs").predict(X)) / standard_error
    assert np.abs(z_scores).max() < MAX_Z_SCORE


@pytest.mark.slow
def test_rendered_model_has_edges_of_paper_graphical_model():
    pytest.importorskip("graphviz")
    source = numpyro.render_model(resolve_case("wide"), (X, Y)).source
    for edge in ("Sigma -> V", "Omega -> Z", "V -> W", "Z -> W", "W -> Y", "R -> Y"):
        assert edge in source


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["wide", "long", "weighted_missing", "likelihood_site"])
def test_chains_start_at_init_params(name):
    case = CASES[name]
    kernel = GMGIGGibbs(resolve_case(name))
    arguments = ((case.X, case.Y), case.model_kwargs)
    default_sites = kernel.init(KEY, 0, None, *arguments).z
    sites = {site: np.stack([1.5 * value, 0.5 * value]) for site, value in default_sites.items()}
    state = kernel.init(jax.random.split(KEY), 0, sites, *arguments)
    assert state.z.keys() == sites.keys()
    for site, values in sites.items():
        np.testing.assert_allclose(state.z[site], values, atol=1e-12)

    partial_sites = kernel.init(KEY, 0, {"mu": np.zeros(d)}, *arguments).z
    np.testing.assert_allclose(partial_sites["mu"], 0, atol=1e-12)
    np.testing.assert_allclose(partial_sites["W"], default_sites["W"])
    with pytest.raises(ValueError, match="init_params has 'typo'"):
        kernel.init(KEY, 0, {"typo": 1.0}, *arguments)


@pytest.mark.slow
def test_first_sweep_conditions_on_init_params():
    kernel = GMGIGGibbs(resolve_case("wide"))
    mcmc = MCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False)
    mcmc.run(KEY, X, Y)
    default_draw = mcmc.get_samples()
    # A negligible R concentrates the first draw of W on the least squares solution.
    mcmc.run(KEY, X, Y, init_params={"R": 1e-5 * np.eye(d)})
    least_squares = np.linalg.lstsq(X - X.mean(0), Y)[0].T
    assert np.abs(mcmc.get_samples()["W"][0] - least_squares).max() < 0.01
    assert np.abs(default_draw["W"][0] - least_squares).max() > 0.05
