"""The samplers and SVI on one model with row factors, a family per output and missing cells."""

from functools import cache

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC
from scipy.special import expit

from gmgig_ppl import GMGIG, GMGIGGibbs, fit, from_numpyro, resolve
from gmgig_ppl.inference.mcmc import engine
from gmgig_ppl.inference.mcmc.coefficient_samplers import AugmentationSampler
from tests.inference.engine_cases import MAX_Z_SCORE, compute_max_shift
from tests.oracles.monte_carlo import compute_max_mean_z_score
from tests.oracles.stein import compute_max_stein_z_score

N = 30
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 2))
_ETA = X @ _rng.normal(0, 0.5, (2, 4)) + np.outer(_rng.normal(size=N), [1, -1, 0.8, 1])
TRIALS = _rng.integers(3, 9, (N, 4))
Y = np.column_stack(
    [
        _rng.binomial(TRIALS[:, :3], expit(_ETA[:, :3])),
        np.digitize(_ETA[:, 3] + _rng.logistic(size=N), [-1, 0, 1]),
    ]
)
Y = np.where(_rng.random(Y.shape) < 0.1, np.nan, Y)
MODEL = GMGIG(
    likelihood=["binomial"] * 3 + ["ordinal"],
    residual_rank=1,
    rank=0,
    task_cov=0.3,
    feature_cov=1.0,
    shared_mean=False,
)


@cache
def resolve_model():
    return resolve(MODEL, X, Y, trials=TRIALS, progress=False)


@cache
def run_gibbs():
    options = {"num_warmup": 100, "num_samples": 3000, "progress_bar": False}
    mcmc = MCMC(GMGIGGibbs(resolve_model()), **options)
    with jax.enable_x64(True):
        mcmc.run(jax.random.PRNGKey(0), X, Y, trials=TRIALS)
        samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
        posterior = from_numpyro(mcmc, X, Y, trials=TRIALS)
    assert isinstance(mcmc.last_state.kernel.sampler, AugmentationSampler)
    return samples, posterior


@pytest.mark.slow
def test_gibbs_kernel_satisfies_stein_identities_in_every_site():
    samples, posterior = run_gibbs()
    assert posterior.converged
    assert samples["row_factors"].shape[2:] == (N, 1)
    z_score = compute_max_stein_z_score(resolve_model(), (X, Y), {"trials": TRIALS}, samples)
    assert z_score < MAX_Z_SCORE


@pytest.mark.slow
def test_nuts_agrees_with_gibbs_and_does_not_record_row_factors(monkeypatch):
    recorded_sites = set()
    run_chains = engine.run_chains

    def record_site_names(*args):
        draws = run_chains(*args)
        recorded_sites.update(draws.sites)
        return draws

    monkeypatch.setattr(engine, "run_chains", record_site_names)
    options = {"num_chains": 1, "num_warmup": 200, "num_samples": 800, "progress": False}
    posterior = fit(resolve_model(), X, Y, trials=TRIALS, method="nuts", **options)
    assert recorded_sites & {"Lambda", "row_factors"} == {"Lambda"}
    actual = posterior.result.moments.sample(None, 0)
    expected, _ = run_gibbs()
    for site in ("W", "mu", "cutpoint_gaps"):
        assert compute_max_mean_z_score(actual[site], expected[site]) < MAX_Z_SCORE
    products = [sites["Lambda"] @ sites["Lambda"].swapaxes(-1, -2) for sites in (actual, expected)]
    assert compute_max_mean_z_score(*products) < MAX_Z_SCORE


@pytest.mark.slow
def test_svi_approximates_gibbs():
    svi = fit(resolve_model(), X, Y, trials=TRIALS, method="svi", progress=False)
    _, gibbs = run_gibbs()
    assert svi.converged
    assert compute_max_shift(svi, gibbs) < 0.5
    assert 0.85 < np.median(svi.coef_sd / gibbs.coef_sd) < 1.15


def test_gibbs_rejects_fractional_frequencies():
    options = {"weights": np.full(N, 0.5), "weight_type": "frequency", "progress": False}
    with pytest.raises(ValueError, match="only the frequency weights 0 and 1"):
        fit(GMGIG(residual_rank=1, rank=0), X, _ETA, method="gibbs", **options)
