"""The declared parameters and the link of a custom likelihood."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmgig_ppl import GMGIG, Likelihood, fit, load
from gmgig_ppl.model.families import parse_family

_rng = np.random.default_rng(0)
X = _rng.normal(size=(400, 2))
W = np.array([[0.5, -0.3], [0.4, 0.0], [0.6, -0.2]])
MU = np.log([3, 50, 2000])
RATES = np.exp(X @ W.T + MU)
CONCENTRATIONS = np.array([2.0, 5.0, 20.0])
COUNTS = _rng.negative_binomial(CONCENTRATIONS, CONCENTRATIONS / (CONCENTRATIONS + RATES))
MAX_Z_SCORE = 4.0


def declare_negative_binomial(eta, scale):
    return dist.NegativeBinomial2(jnp.exp(eta), scale**-2)


def declare_binomial(eta, trials):
    return dist.Binomial(trials, logits=eta)


def assert_recovers(posterior, coef, intercept):
    table = posterior.summary().coefficients
    expected = np.c_[intercept, coef].ravel()
    assert np.abs((table["mean"] - expected) / table["sd"]).max() < MAX_Z_SCORE


@pytest.mark.parametrize(
    ("function", "has_scale", "has_units"),
    [
        (lambda eta: dist.Poisson(jnp.exp(eta)), False, False),
        (lambda eta, df=4: dist.StudentT(df, eta), False, True),
        (lambda eta, scale: dist.Cauchy(eta, scale), True, True),
        (lambda eta, *, scale: dist.LogNormal(eta, scale), True, False),
        (declare_negative_binomial, True, False),
        (Likelihood(declare_binomial, trials=10), False, False),
        (Likelihood(lambda eta, scale: dist.Normal(eta, scale), scale=2.0), False, True),
    ],
)
def test_scale_and_units_are_identified(function, has_scale, has_units):
    family = parse_family(function)
    assert (family.has_scale, family.has_units) == (has_scale, has_units)


def test_undeclared_parameter_is_rejected():
    with pytest.raises(TypeError, match=r"'trials'.*Likelihood\(function, trials=\.\.\.\)"):
        GMGIG(likelihood=declare_binomial)


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ({"trials": np.ones(5)}, ValueError, r"'trials' must be a number.*\(5,\)"),
        ({"trials": 5, "size": 5}, TypeError, "size"),
    ],
)
def test_invalid_parameter_is_rejected(parameters, error, message):
    with pytest.raises(error, match=message):
        Likelihood(declare_binomial, **parameters)


def test_constant_parameter_reaches_log_density():
    family = parse_family(Likelihood(declare_binomial, trials=10))
    actual = family.compute_derivatives(np.array([3.0]), np.zeros(1), np.ones(1), {}).value
    assert_allclose(actual, stats.binom.logpmf(3, 10, 0.5))


@pytest.mark.slow
def test_negative_binomial_with_scale_fits_counts_of_different_magnitudes():
    posterior = fit(GMGIG(likelihood=declare_negative_binomial), X, COUNTS, progress=False)
    assert posterior.converged
    assert_recovers(posterior, W, MU)
    scales = posterior.summary().variance_components.loc["residual"]
    assert np.abs((scales["mean"] - CONCENTRATIONS**-0.5) / scales["sd"]).max() < MAX_Z_SCORE


@pytest.mark.slow
def test_declared_prior_is_a_site_and_identity_link_takes_units_of_y(tmp_path):
    likelihood = Likelihood(
        lambda eta, noise: dist.Laplace(eta, noise), noise=dist.LogNormal(np.log(300), 2)
    )
    Y = 1000 * (X @ W.T + 50 + np.random.default_rng(1).laplace(size=(400, 3)))
    posterior = fit(GMGIG(likelihood=likelihood), X, Y, progress=False)
    assert_recovers(posterior, 1000 * W, np.full(3, 50_000))
    noise = posterior.draws()["noise"]
    assert abs(noise.mean() - 1000) < MAX_Z_SCORE * noise.std()
    posterior.save(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz", likelihood=likelihood)
    assert_allclose(loaded.log_density(X, Y), posterior.log_density(X, Y))
