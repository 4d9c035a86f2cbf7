"""`extra_predictor`, against dense algebra, quadrature and simulated data with a known truth."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, SVI, Trace_ELBO
from scipy import stats

from gmgig_ppl import GMGIG, GMGIGGibbs, GMGIGGuide, fit, from_numpyro, load, plots, resolve

ROW_COUNT = 60
TASK_COUNT = 3
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROW_COUNT, 2))
NEW_X = _rng.normal(size=(7, 2))
Y = X @ _rng.normal(size=(2, 3)) + np.sin(2 * X[:, :1]) + _rng.normal(size=(ROW_COUNT, 3)) / 2
TASK = np.arange(ROW_COUNT) % TASK_COUNT
SAMPLER_OPTIONS = {"num_chains": 2, "num_warmup": 200, "num_samples": 1000}
SCALES = np.array([1.0, 2.0])  # a NumPy constant that is traced in float64 and then in float32
# 2,000 draws of a standard normal posterior have at least this effective size.
MIN_ESS = 500


def compute_basis(X):
    """The last column competes with W, and the first is outside its span."""
    return jnp.stack([jnp.sin(2 * X[..., 0]), (X * SCALES)[..., 1] ** 2, X[..., 0]], -1)


def add_basis(X):
    with numpyro.plate("basis", 3):
        beta = numpyro.sample("beta", dist.Normal(0, 2))
    numpyro.deterministic("doubled", 2 * beta)
    return numpyro.deterministic("row_values", compute_basis(X) @ beta)


RIDGE = GMGIG(
    rank=0,
    task_cov=1.0,
    feature_cov=1.0,
    residual_cov=0.25,
    shared_mean=False,
    intercept="none",
    extra_predictor=add_basis,
)


def build_dense_design(X, task):
    """Return the design of [vec(W), beta] for rows in long form."""
    own_features = (np.eye(TASK_COUNT)[task][:, :, None] * X[:, None]).reshape(len(X), -1)
    return np.c_[own_features, compute_basis(X)]


def solve_dense(X, y, task, weights=1.0):
    design = build_dense_design(X, task)
    weighted = design.T * weights / 0.25
    covariance = np.linalg.inv(weighted @ design + np.diag([1.0] * 6 + [0.25] * 3))
    return covariance @ weighted @ y, covariance


def build_case(layout):
    """Return the arguments of `fit`, and the exact posterior."""
    tasks = np.tile(np.arange(TASK_COUNT), ROW_COUNT)
    if layout == "long":
        y = Y[np.arange(ROW_COUNT), TASK]
        weights = np.arange(ROW_COUNT) % 4
        features = np.where(weights[:, None] > 0, X, np.nan)
        arguments = {"X": features, "Y": y, "task": TASK, "weights": weights}
        return arguments, solve_dense(X, y, TASK, weights)
    if layout == "paired":
        paired = np.stack([X, X[::-1], 2 * X], 1)
        return {"X": paired, "Y": Y}, solve_dense(paired.reshape(-1, 2), Y.ravel(), tasks)
    is_observed = np.arange(Y.size) % 7 > 0
    arguments = {"X": X, "Y": np.where(is_observed.reshape(Y.shape), Y, np.nan)}
    return arguments, solve_dense(X.repeat(TASK_COUNT, 0), Y.ravel(), tasks, is_observed)


@cache
def fit_case(layout, method):
    options = {} if method == "svi" else SAMPLER_OPTIONS
    return fit(RIDGE, **build_case(layout)[0], method=method, progress=False, **options)


def assert_moments(mean, sd, expected_mean, expected_sd):
    """Allow 4 Monte Carlo standard errors."""
    assert np.abs((mean - expected_mean) / expected_sd).max() < 4 / MIN_ESS**0.5
    assert np.abs(sd / expected_sd - 1).max() < 4 / (2 * MIN_ESS) ** 0.5


def assert_exact_posterior(posterior, mean, covariance):
    sds = covariance.diagonal() ** 0.5
    assert_moments(posterior.coef.ravel(), posterior.coef_sd.ravel(), mean[:6], sds[:6])
    draws = posterior.draws(2000)
    assert_moments(draws["beta"].mean(0), draws["beta"].std(0), mean[6:], sds[6:])
    design = build_dense_design(NEW_X, np.ones(len(NEW_X), int))
    expected = (design @ mean, (design @ covariance * design).sum(1) ** 0.5)
    predicted_sd = posterior.predict_std(NEW_X, 1, of="mean")
    assert_moments(posterior.predict(NEW_X, 1), predicted_sd, *expected)
    # The draws of W and beta are paired.
    eta = np.c_[draws["W"].reshape(2000, -1), draws["beta"]] @ design.T
    assert_moments(eta.mean(0), eta.std(0), *expected)


@pytest.mark.parametrize(
    ("layout", "method"),
    [
        pytest.param("wide", "svi", marks=pytest.mark.versions),
        pytest.param("long", "gibbs", marks=pytest.mark.slow),
        pytest.param("paired", "nuts", marks=pytest.mark.slow),
    ],
)
def test_linear_term_gives_exact_gaussian_posterior(layout, method):
    posterior = fit_case(layout, method)
    assert posterior.converged
    assert_exact_posterior(posterior, *build_case(layout)[1])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["svi", "gibbs"])
def test_plain_numpyro_runs_give_exact_gaussian_posterior(engine):
    arguments, exact = build_case("wide")
    model = resolve(RIDGE, **arguments)
    key = jax.random.key(0)
    if engine == "svi":
        guide = GMGIGGuide(model)
        result = SVI(model, guide, numpyro.optim.Adam(0.003), Trace_ELBO()).run(
            key, 1000, *arguments.values(), progress_bar=False
        )
        posterior = from_numpyro(result, **arguments, guide=guide)
    else:
        mcmc = MCMC(GMGIGGibbs(model), num_warmup=200, num_samples=2000, progress_bar=False)
        mcmc.run(key, *arguments.values())
        posterior = from_numpyro(mcmc, **arguments)
    assert_exact_posterior(posterior, *exact)


def test_log_density_and_interval_include_term():
    posterior = fit_case("wide", "svi")
    mean, covariance = build_case("wide")[1]
    design = build_dense_design(NEW_X, np.zeros(len(NEW_X), int))
    exact = stats.norm(design @ mean, ((design @ covariance * design).sum(1) + 0.25) ** 0.5)
    y = exact.ppf(0.7)
    assert_allclose(posterior.log_density(NEW_X, y, 0), exact.logpdf(y), atol=0.03)
    assert_allclose(posterior.predict_interval(NEW_X, 0), exact.interval(0.9), atol=0.03)


def test_row_prediction_does_not_depend_on_other_rows():
    posterior = fit_case("wide", "svi")
    many_rows = np.resize(NEW_X, (3000, 2))  # several chunks
    many_rows[10] = np.nan
    for method in (posterior.predict, posterior.predict_std):
        result = method(many_rows)
        assert_allclose(result[2996], method(NEW_X[:1])[0])
        assert np.isnan(result[10]).all()
        assert method(NEW_X[:0]).shape == (0, 3)


@pytest.mark.versions
def test_arviz_data_has_labelled_sites_and_their_log_likelihood():
    data = fit_case("wide", "svi").to_arviz(num_draws=40, prior_predictive=True)
    samples = data.posterior
    assert samples["beta"].dims == ("chain", "draw", "basis")
    assert_allclose(samples["doubled"], 2 * samples["beta"].values)
    assert "row_values" not in samples
    assert "beta" in data.prior
    eta = (
        X @ samples["W"].values[0, 0].T + (compute_basis(X) @ samples["beta"].values[0, 0])[:, None]
    )
    expected = np.nansum(stats.norm(eta, 0.5).logpdf(build_case("wide")[0]["Y"]), 1)
    assert_allclose(data.log_likelihood["Y"][0, 0], expected, rtol=1e-4)


def test_summary_lists_each_element():
    table = fit_case("wide", "svi").summary().extra_sites
    assert list(table.index[:4]) == ["beta[0]", "beta[1]", "beta[2]", "doubled[0]"]
    mean, covariance = build_case("wide")[1]
    assert_moments(table["mean"][:3], table["sd"][:3], mean[6:], covariance.diagonal()[6:] ** 0.5)


def test_load_needs_same_function(tmp_path):
    posterior = fit_case("wide", "svi")
    path = tmp_path / "posterior.npz"
    posterior.save(path)
    loaded = load(path, extra_predictor=add_basis)
    assert_array_equal(loaded.predict_interval(NEW_X), posterior.predict_interval(NEW_X))
    assert_array_equal(loaded.draws(10)["beta"], posterior.draws(10)["beta"])
    with pytest.raises(ValueError, match=r"load\(path, extra_predictor=...\)"):
        load(path)
    with pytest.raises(ValueError, match="its sites are"):
        load(path, extra_predictor=lambda X: X[:, 0])
    with pytest.raises(ValueError, match=r"its value .* differs"):
        load(path, extra_predictor=lambda X: 2 * add_basis(X))


def test_posterior_can_be_pickled_after_predicting():
    posterior = fit_case("wide", "svi")
    expected = posterior.predict_interval(NEW_X)
    assert_array_equal(pickle.loads(pickle.dumps(posterior)).predict_interval(NEW_X), expected)


@pytest.mark.slow
def test_posterior_keeps_outside_values_and_rejects_other_ones(tmp_path):
    options = {"frequency": 2.0}

    def add_wave(X):
        return numpyro.sample("amplitude", dist.Normal(0, 2)) * jnp.sin(
            options["frequency"] * X[:, 0]
        )

    centered = X - X.mean(0)  # where the wave is 0 at every frequency
    model = RIDGE.replace(extra_predictor=add_wave)
    posterior = fit(model, centered, Y, num_steps=400, progress=False)
    expected = posterior.predict(centered)
    posterior.save(tmp_path / "posterior.npz")
    options["frequency"] = 5.0
    assert_allclose(posterior.predict(centered[:3]), expected[:3])
    updated = posterior.update(centered, Y, progress=False)
    assert_allclose(updated.predict(centered), expected, atol=0.1)
    with pytest.raises(ValueError, match="differs"):
        load(tmp_path / "posterior.npz", extra_predictor=add_wave)


@pytest.mark.slow
@pytest.mark.versions
def test_column_of_levels_indexes_site():
    def add_level_effect(X):
        return numpyro.sample("effect", dist.Normal().expand([3]))[X[:, 1].astype(int)]

    features = np.c_[X[:, 0], TASK]
    y = Y[:, 0] + np.array([0, 3, -1])[TASK]
    model = RIDGE.replace(extra_predictor=add_level_effect)
    posterior = fit(model, features, y, num_steps=400, progress=False)
    design = np.c_[features, np.eye(3)[TASK]]
    expected = design @ np.linalg.solve(design.T @ design + 0.25 * np.eye(5), design.T @ y)
    assert_allclose(posterior.predict(features).ravel(), expected, atol=0.02)
    with pytest.raises(ValueError, match="invalid index"):
        posterior.predict(np.array([[0.0, 3.0]]))


@pytest.mark.slow
def test_broad_prior_finds_decay_and_extrapolates_with_skewed_interval():
    def add_decay(X):
        height = numpyro.sample("height", dist.Normal(0, 1000))
        return height * jnp.exp(-numpyro.sample("rate", dist.HalfNormal(1000)) * X[:, 0])

    rng = np.random.default_rng(3)
    x = rng.uniform(0, 6, (100, 1))
    y = 5 * np.exp(-0.7 * x[:, 0]) + rng.normal(0, 0.5, 100)
    posterior = fit(RIDGE.replace(extra_predictor=add_decay), x, y, progress=False)
    table = posterior.summary().extra_sites
    assert (abs(table["mean"] - [5, 0.7]) < 3 * table["sd"]).all()
    assert (table["sd"] < [0.5, 0.2]).all()
    draws = posterior.draws(2000)
    eta = -20 * draws["W"].ravel() + draws["height"] * np.exp(20 * draws["rate"])
    interval = posterior.predict_interval(np.array([[-20.0]]), of="mean")
    assert_allclose(np.ravel(interval), np.quantile(eta, [0.05, 0.95]), rtol=0.1)


def test_methods_that_refit_single_tasks_are_refused():
    posterior = fit_case("wide", "svi")
    with pytest.raises(ValueError, match="add_task does not support"):
        posterior.add_task("new", X, Y[:, 0])
    with pytest.raises(ValueError, match="sharing does not support"):
        posterior.sharing()
    with pytest.raises(ValueError, match="no closed-form update for extra_predictor"):
        fit(RIDGE, X, Y, method="em")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda X: X, r"must return shape \(N,\) or \(N, 3\)"),
        (lambda X: jnp.ones(3), r"must return shape"),
        (lambda X: X[:, 0] - X[:, 0].mean(), "depends on the other rows"),
        (lambda X: jnp.cumsum(X[:, 0]), "depends on the other rows"),
        (lambda X: X[:, 0] * Y[:, 0], "fails for 3 rows"),
        (lambda X: numpyro.sample("u", dist.Normal().expand([len(X)])), "site 'u' depends on X"),
        (lambda X: jnp.log(X[:, 1]), "NaN for row 0"),
        (lambda X: jnp.ones(2)[(X[:, 0] > 0) + 1], "invalid index"),
        (lambda X: numpyro.sample("W", dist.Normal()), "uses the name 'W'"),
        (lambda X: numpyro.param("a", 1.0), "numpyro.param 'a'"),
        (lambda X: numpyro.sample("k", dist.Bernoulli(0.5)), "discrete site 'k'"),
        (lambda X: numpyro.sample("u", dist.Normal().expand([2001])).sum(), "limit of 2,000"),
    ],
)
def test_unsupported_function_raises_error(function, message):
    with pytest.raises(ValueError, match=message):
        fit(RIDGE.replace(extra_predictor=function), X, Y, progress=False)


def test_array_is_not_a_function():
    with pytest.raises(TypeError, match="offset="):
        GMGIG(extra_predictor=np.zeros(3))


@pytest.mark.slow
def test_function_without_sites_equals_offset():
    model = RIDGE.replace(extra_predictor=lambda X: X[:, :1] ** 2 * np.arange(3))
    posterior = fit(model, X, Y, progress=False)
    offset, new_offset = (rows[:, :1] ** 2 * np.arange(3) for rows in (X, NEW_X))
    expected = fit(RIDGE.replace(extra_predictor=None), X, Y, offset=offset, progress=False)
    assert_allclose(posterior.predict(NEW_X), expected.predict(NEW_X, offset=new_offset), atol=0.01)


@pytest.mark.slow
def test_poisson_posterior_with_dependent_support_matches_quadrature():
    def add_bump(X):
        bound = numpyro.sample("bound", dist.Uniform(0.5, 2.0))
        return numpyro.sample("height", dist.Uniform(0, bound)) * jnp.exp(-(X[:, 0] ** 2))

    rng = np.random.default_rng(1)
    x = rng.normal(size=40)
    y = rng.poisson(np.exp(0.5 * x + np.exp(-(x**2))))
    model = RIDGE.replace(likelihood="poisson", task_cov=1.0, extra_predictor=add_bump)
    posterior = fit(model, x[:, None], y, method="gibbs", progress=False, **SAMPLER_OPTIONS)

    w, height = np.meshgrid(np.linspace(-1, 2, 300), np.linspace(0, 2, 401)[:-1] + 0.0025)
    eta = w[..., None] * x + height[..., None] * np.exp(-(x**2))
    # The prior of the height is the integral of 1 / bound over the bounds above it.
    prior = stats.norm.pdf(w) * np.log(2 / np.maximum(height, 0.5))
    density = prior * np.exp(stats.poisson.logpmf(y, np.exp(eta)).sum(-1))
    draws = posterior.draws(2000)
    assert (draws["height"] < draws["bound"]).all()
    for samples, grid in ((draws["W"], w), (draws["height"], height)):
        mean = np.average(grid, weights=density)
        sd = np.average((grid - mean) ** 2, weights=density) ** 0.5
        assert_moments(samples.mean(), samples.std(), mean, sd)


@pytest.mark.slow
def test_default_model_recovers_smooth_term_in_large_units():
    rng = np.random.default_rng(2)
    knots = np.linspace(-3, 3, 12)

    def add_smooth(X):
        scale = numpyro.sample("scale", dist.HalfNormal(2000.0))
        weights = numpyro.sample("weights", dist.Normal(0, scale).expand([12]))
        return jnp.exp(-((X[:, :1] - knots) ** 2)) @ weights

    group = rng.integers(0, 40, 1200)
    frame = pd.DataFrame({"x": rng.uniform(-3, 3, 1200), "group": group})
    slopes, intercepts = rng.normal([[1], [5]], [[0.2], [0.5]], (2, 40))
    mean = 1000 * (intercepts[group] + slopes[group] * frame["x"] + np.sin(2 * frame["x"]))
    frame["y"] = mean + rng.normal(0, 300, 1200)
    is_training = (np.arange(1200) < 500) & (group < 25)
    model = GMGIG(extra_predictor=add_smooth)
    posterior = fit(model, "y ~ x", data=frame[is_training], task="group", progress=False)

    residual_sd = posterior.summary().variance_components.loc["residual"]
    assert abs(residual_sd["mean"] - 300) < 3 * residual_sd["sd"]
    test = frame[500:]
    lower, upper = posterior.predict_interval(test, new_tasks="population")
    is_new = test["group"] >= 25
    is_covered = test["y"].between(lower, upper)
    assert abs(is_covered[~is_new].mean() - 0.9) < 4 * (0.09 / (~is_new).sum()) ** 0.5
    # The intercept alone is poorly determined, but its uncertainty cancels with the term's.
    expected_sd = 1000 * (0.5**2 + 0.2**2 * test["x"][is_new] ** 2 + 0.3**2) ** 0.5
    assert_allclose((upper - lower)[is_new] / (2 * 1.645), expected_sd, rtol=0.4)
    check = posterior.check(progress=False)
    assert check.model_checks["passed"].all()
    assert check.table.loc["extra predictor values", "largest shift"] < 0.5
    linear = fit(GMGIG(), "y ~ x", data=frame[is_training], task="group", progress=False)
    gains = posterior.log_density(test[~is_new]) - linear.log_density(test[~is_new])
    assert gains.mean() > 0.5  # log(0.75 / 0.3) if the term is known
    plt.close(plots.shrinkage(posterior).figure)
