"""The NUTS engine, and NumPyro's NUTS on the model function, against Gibbs sampling."""

import jax
import numpy as np
import pytest
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS

from gmgig_ppl.inference.mcmc.convergence import compute_max_rhat
from tests.inference.engine_cases import (
    CASES,
    MAX_Z_SCORE,
    compute_max_shift,
    fit_case,
    resolve_case,
    sample_case,
)
from tests.oracles.monte_carlo import compute_max_mean_z_score


@pytest.mark.parametrize("name", ["wide", pytest.param("long", marks=pytest.mark.slow)])
def test_nuts_converges_and_agrees_with_gibbs_and_em(name):
    nuts = fit_case(name, "nuts")
    nuts_samples = sample_case(name, "nuts")
    gibbs_samples = sample_case(name, "gibbs")
    assert not nuts.diagnostics.sample_stats["diverging"].any()
    assert split_gelman_rubin(nuts_samples["W"]).max() < 1.01
    assert compute_max_rhat(nuts_samples["W"]) < 1.01
    for site in ("W", "mu", "Sigma", "Omega", "R"):
        actual = nuts_samples[site]
        expected = gibbs_samples[site]
        mean = expected.mean((0, 1))
        assert compute_max_mean_z_score(actual, expected) < MAX_Z_SCORE
        assert compute_max_mean_z_score(abs(actual - mean), abs(expected - mean)) < MAX_Z_SCORE
    assert compute_max_shift(fit_case(name, "em"), nuts) < 0.5


@pytest.mark.slow
def test_numpyro_nuts_samples_resolved_model_in_float32():
    case = CASES["tied_missing"]
    kernel = NUTS(resolve_case("tied_missing"))
    mcmc = MCMC(kernel, num_warmup=300, num_samples=500, progress_bar=False)

    @jax.jit  # NumPyro's eager initialization compiles each operation separately
    def sample_coefficients(key):
        mcmc.run(key, case.X, case.Y)
        return mcmc.get_samples(group_by_chain=True)["W"]

    W = np.array(sample_coefficients(jax.random.PRNGKey(0)), float)
    assert compute_max_mean_z_score(W, sample_case("tied_missing", "gibbs")["W"]) < MAX_Z_SCORE
