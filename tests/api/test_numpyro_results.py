"""`from_numpyro`, on runs in float32."""

from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.svi import SVIRunResult

from gmgig_ppl import GMGIG, ConvergenceWarning, GMGIGGibbs, GMGIGGuide, from_numpyro, load
from tests.inference.engine_cases import (
    CASES,
    IDENTITY,
    MAX_Z_SCORE,
    D,
    X,
    Y,
    d,
    fit_case,
    resolve_case,
)

KEY = jax.random.key(0)
MODEL = GMGIG.paper(0, task_cov=dist.InverseGamma(3.0, 2.0), sigma=1.0)
FIXED_MODEL = MODEL.replace(task_cov=IDENTITY)


def run_mcmc(kernel, *args, num_samples=500, **kwargs):
    options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=200, num_samples=num_samples, **options)
    mcmc.run(KEY, *args, **kwargs)
    return mcmc


def run_svi(model, guide, step_count):
    optimizer = numpyro.optim.Adam(lambda step: 0.05 * 0.01 ** (step / 4000))
    svi = SVI(model, guide, optimizer, Trace_ELBO())
    return svi.run(KEY, step_count, X, Y, progress_bar=False)


@cache
def get_gibbs_run():
    return run_mcmc(GMGIGGibbs(MODEL), X, Y)


def assert_matches_samples(posterior, samples):
    W, mu = (np.asarray(samples[name], float) for name in ("W", "mu"))
    assert_allclose(posterior.coef, W.mean(0), atol=1e-9)
    assert_allclose(posterior.intercept, mu.mean(0), atol=1e-9)
    assert_allclose(posterior.coef_sd, W.std(0, ddof=1), atol=1e-9)


@pytest.mark.versions
def test_gibbs_run_of_unresolved_model_gives_full_posterior(tmp_path):
    mcmc = get_gibbs_run()
    frame = pd.DataFrame(np.hstack([X, Y]), columns=list("abcduvw"))
    posterior = from_numpyro(mcmc, "u + v + w ~ a + b + c + d", data=frame)
    samples = jax.device_get(mcmc.get_samples())
    assert (posterior.method, posterior.converged) == ("gibbs", True)
    assert_matches_samples(posterior, samples)

    means = X @ samples["W"].mT + samples["mu"][:, None]
    assert_allclose(posterior.predict(frame), means.mean(0), atol=1e-5)
    variances = means.var(0) + samples["Sigma"].mean(0)
    assert_allclose(posterior.predict_std(frame), variances**0.5, rtol=1e-3)
    assert len(posterior.summary().coefficients) == d * (D + 1)

    exported = posterior.to_arviz()
    assert_allclose(exported.posterior["Sigma"], mcmc.get_samples(group_by_chain=True)["Sigma"])
    assert list(exported.posterior["task"].values) == ["u", "v", "w"]
    assert exported.sample_stats["diverging"].shape == (2, 500)

    posterior.save(tmp_path / "posterior.npz")
    loaded = load(tmp_path / "posterior.npz")
    assert_array_equal(loaded.predict_interval(frame), posterior.predict_interval(frame))


@pytest.mark.parametrize("intercept", ["none", "coefficient"])
def test_runs_without_latent_intercept_match_ridge_regression(intercept):
    model = FIXED_MODEL.replace(intercept=intercept)
    design = np.c_[X, np.ones(len(X))] if intercept == "coefficient" else X
    covariance = np.linalg.inv(design.T @ design + np.eye(design.shape[1]))
    expected_W = Y.T @ design @ covariance
    standard_errors = ((design @ covariance * design).sum(1, keepdims=True) / 1000) ** 0.5

    guide = GMGIGGuide(model)
    result = run_svi(model, guide, 400)
    assert_allclose(guide.median(result.params)["W"], expected_W, atol=0.01)
    mcmc = run_mcmc(GMGIGGibbs(model), X, Y)
    for run, options in ((mcmc, {}), (result, {"guide": guide, "num_samples": 1000})):
        errors = from_numpyro(run, X, Y, **options).predict(X) - design @ expected_W.T
        assert np.abs(errors / standard_errors).max() < MAX_Z_SCORE
    assert Predictive(model, mcmc.get_samples())(KEY, X[:2])["Y"].shape == (1000, 2, d)


def declare_quadratic_term(X):
    with numpyro.plate("output", d):
        b = numpyro.sample("b", dist.Normal())
    c = numpyro.sample("c", dist.Normal())
    return numpyro.deterministic("term", X[:, :1] ** 2 * b + X[:, 1:2] ** 2 * c)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_guide_and_posterior_include_sites_of_extra_predictor():
    b = np.array([0.2, 0.0, -0.1])
    model = FIXED_MODEL.replace(intercept="none", extra_predictor=declare_quadratic_term)
    model = handlers.substitute(model, {"b": b})
    guide = GMGIGGuide(model)
    result = run_svi(model, guide, 3000)
    # Given b, this is a ridge regression on each task's features and one shared column.
    design = np.c_[np.kron(IDENTITY, X), np.tile(X[:, 1] ** 2, d)]
    covariance = np.linalg.inv(design.T @ design + np.eye(d * D + 1))
    known_term = X[:, :1] ** 2 * b
    mean = covariance @ design.T @ (Y - known_term).T.ravel()
    median = guide.median(result.params)
    assert_allclose(median["b"], b)
    # The median of 4,000 normal samples has a standard error of 1.25 / √4000 SDs.
    assert abs(median["c"] - mean[-1]) < MAX_Z_SCORE * 1.25 * (covariance[-1, -1] / 4000) ** 0.5

    posterior = from_numpyro(result, X, Y, guide=guide)
    errors = (posterior.predict(X) - known_term).T.ravel() - design @ mean
    standard_errors = ((design @ covariance * design).sum(1) / 4000) ** 0.5
    assert np.abs(errors / standard_errors).max() < MAX_Z_SCORE
    assert posterior.draws(5).keys() == {"W", "mu", "b", "c"}


def test_mismatches_raise_descriptive_errors():
    mcmc = get_gibbs_run()
    for arguments in ((X[1:], Y[1:]), (X[:, ::-1], Y), (X, Y[:, :2]), (X, Y + 0.01)):
        with pytest.raises(ValueError, match="data must be those of the run"):
            from_numpyro(mcmc, *arguments)
    with pytest.raises(ValueError, match="no samples of the model's site 'V'"):
        from_numpyro(mcmc, X, Y, model=MODEL.replace(rank=1))
    with pytest.raises(ValueError, match=r"'Sigma' has shape \(3,\), but the model has \(3, 3\)"):
        from_numpyro(mcmc, X, Y, model=GMGIG.paper(0))
    frame = pd.DataFrame(np.hstack([X, Y]), columns=list("abcduvw"))
    with pytest.raises(ValueError, match="the model of the run has intercept='auto'"):
        from_numpyro(mcmc, "u + v + w ~ 0 + a + b + c + d", data=frame)
    with pytest.raises(ValueError, match="needs resolving"):
        from_numpyro(mcmc, X, Y, model=GMGIG())
    with pytest.raises(ValueError, match="weights as frequencies"):
        from_numpyro(mcmc, X, Y, weights=np.ones(len(X)), weight_type="precision")
    with pytest.raises(ValueError, match="task_features differ"):
        from_numpyro(mcmc, X, Y, task_features=np.arange(d))
    with pytest.raises(ValueError, match="Call mcmc.run"):
        from_numpyro(MCMC(NUTS(MODEL), num_warmup=1, num_samples=1), X, Y)
    with pytest.raises(TypeError, match="got a dict"):
        from_numpyro(mcmc.get_samples(), X, Y)
    result = SVIRunResult({}, None, np.zeros(1))
    with pytest.raises(TypeError, match="pass guide="):
        from_numpyro(result, X, Y)
    with pytest.raises(TypeError, match="pass model="):
        from_numpyro(result, X, Y, guide=lambda X, Y: None)
    with pytest.raises(ValueError, match="SVI has never called it"):
        from_numpyro(result, X, Y, guide=AutoNormal(MODEL))


def test_custom_guide_gives_its_distribution_and_reports_convergence():
    def guide(X, Y):
        numpyro.sample("W", dist.Normal(numpyro.param("loc", np.zeros((d, D))), 0.5).to_event(2))
        numpyro.sample("mu", dist.Delta(np.ones(d), event_dim=1))

    def convert(params, losses):
        result = SVIRunResult(params, None, losses)
        return from_numpyro(result, X, Y, guide=guide, model=FIXED_MODEL)

    params = {"loc": np.full((d, D), 2.0)}
    noise = np.random.default_rng(0).normal(size=1000)
    posterior = convert(params, noise)
    assert posterior.converged
    assert_array_equal(posterior.elbo, -noise)
    assert np.abs(posterior.coef - 2).max() < MAX_Z_SCORE * 0.5 / 4000**0.5
    with pytest.warns(ConvergenceWarning, match="mean ELBO changed by 2"):
        assert not convert(params, noise - np.arange(1000) / 100).converged
    with pytest.warns(ConvergenceWarning, match="not finite"):
        convert(params, noise * np.nan)
    with pytest.raises(ValueError, match="its parameters have the shapes"):
        convert({}, noise)


@pytest.mark.slow
def test_nuts_run_of_wrapped_model_has_fixed_site_and_sample_stats():
    variances = np.array([0.5, 1.0, 2.0])
    model = handlers.condition(MODEL.replace(unshrunk=[1]), {"Sigma": variances, "Y": Y})
    mcmc = run_mcmc(NUTS(handlers.scope(model, "a")), X, extra_fields=("energy", "num_steps"))
    posterior = from_numpyro(mcmc, X, Y)
    samples = {name.removeprefix("a/"): values for name, values in mcmc.get_samples().items()}
    assert_matches_samples(posterior, samples)
    exported = posterior.to_arviz()
    assert_allclose(exported.posterior["Sigma"][1, 7], variances)
    assert set(exported.sample_stats.data_vars) == {"diverging", "energy", "n_steps"}


@pytest.mark.slow
def test_run_of_resolved_model_in_long_form_agrees_with_fit():
    case = CASES["long"]
    mcmc = run_mcmc(GMGIGGibbs(resolve_case("long")), case.X, case.Y, **case.model_kwargs)
    posterior = from_numpyro(
        mcmc, case.X, case.Y, task_features=case.task_features, **case.model_kwargs
    )
    assert_matches_samples(posterior, mcmc.get_samples())
    assert posterior.summary().population.index.equals(
        fit_case("long", "em").summary().population.index
    )


@pytest.mark.slow
def test_auto_normal_result_has_means_of_exact_posterior():
    guide = AutoNormal(FIXED_MODEL)
    posterior = from_numpyro(run_svi(FIXED_MODEL, guide, 6000), X, Y, guide=guide)
    assert (posterior.method, posterior.converged) == ("svi", True)
    centered = X - X.mean(0)
    precision = centered.T @ centered + np.eye(D)
    expected = np.linalg.solve(precision, centered.T @ Y).T
    assert (
        np.abs((posterior.coef - expected) / np.linalg.inv(precision).diagonal() ** 0.5).max() < 0.2
    )
