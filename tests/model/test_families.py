"""Each family's closed forms against its NumPyro distribution and automatic differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl.model.families import FAMILIES, StudentT, parse_family

pytestmark = pytest.mark.usefixtures("x64")


def build_gumbel(eta, scale):
    return dist.Gumbel(eta, scale)


def build_gamma(eta):
    concentration = numpyro.sample("concentration", dist.LogNormal(0, 1))
    return dist.Gamma(concentration, concentration * jnp.exp(-eta))


ETA = np.array([-30.0, -2.0, 0.1, 0.7, 3.0])
SCALE = np.array([9.0, 0.5, 1.0, 2.0, 3.0])
REAL_RESPONSES = np.array([-1.0, 0.0, 0.3, 2.0, 10.0])
COUNTS = np.array([1.0, 0.0, 4.0, 2.0, 30.0])
# Two cells of an output with five levels, and three of one with three.
ORDINAL_PARAMETERS = {
    "levels": np.array([[1, 2, 3, 4, 5]] * 2 + [[0, 10, 20, np.inf, np.inf]] * 3),
    "cutpoint_gaps": np.array([[0.5, 1.0, 2.0]] * 2 + [[1.5, 0.0, 0.0]] * 3),
}
# The family, its responses and its parameters.
CASES = {
    "gaussian": (FAMILIES["gaussian"], REAL_RESPONSES, {}),
    "student_t": (FAMILIES["student_t"], REAL_RESPONSES, {}),
    "learned_dof": (StudentT(dof=None), REAL_RESPONSES, {"dof": SCALE + 2}),
    "bernoulli": (FAMILIES["bernoulli"], np.array([1.0, 0.0, 1.0, 1.0, 0.0]), {}),
    "binomial": (FAMILIES["binomial"], COUNTS, {"trials": np.array([1.0, 3.0, 4.0, 9.0, 35.0])}),
    "poisson": (FAMILIES["poisson"], COUNTS, {}),
    "negative_binomial": (FAMILIES["negative_binomial"], COUNTS, {"dispersion": SCALE / 2}),
    "ordinal": (FAMILIES["ordinal"], np.array([2.0, 4.0, 0.0, 10.0, 20.0]), ORDINAL_PARAMETERS),
    "custom_with_scale": (parse_family(build_gumbel), REAL_RESPONSES, {}),
    "custom_with_site": (parse_family(build_gamma), SCALE, {"concentration": np.array(2.5)}),
}


def test_every_builtin_family_has_case():
    assert set(FAMILIES) <= set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_numpyro(name):
    family, y, parameters = CASES[name]
    names = family.compute_derivatives(y, ETA, SCALE, parameters).log_parameter_gradients.keys()

    @jax.jit
    def evaluate_with_numpyro(eta, scale):
        def compute_log_prob(eta, log_scale, log_factors):
            values = {key: parameters[key] * jnp.exp(log_factors[key]) for key in names}
            return family.get_distribution(eta, jnp.exp(log_scale), parameters | values).log_prob(y)

        zeros = {key: 0 * parameters[key] for key in names}
        value, pull_back = jax.vjp(compute_log_prob, eta, jnp.log(scale), zeros)
        return value, *pull_back(jnp.ones_like(value))

    def evaluate_with_family(y, eta, scale):
        *arrays, gradients = family.compute_derivatives(y, eta, scale, parameters)
        return *arrays, dict(gradients)

    assert names == parameters.keys() & {"dof", "dispersion", "cutpoint_gaps"}
    expected_arrays = jax.tree.leaves(evaluate_with_numpyro(ETA, SCALE))
    for function in (evaluate_with_family, jax.jit(evaluate_with_family)):
        actual_arrays = jax.tree.leaves(function(y, ETA, SCALE))
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            assert_allclose(actual, expected, rtol=1e-7, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"ordinal"}))
def test_mean_and_variance_match_numpyro(name):
    family, _, parameters = CASES[name]
    distribution = family.get_distribution(jnp.asarray(ETA), SCALE, parameters)
    assert_allclose(family.compute_mean(ETA, SCALE, parameters), distribution.mean)
    assert_allclose(family.compute_variance(ETA, SCALE, parameters), distribution.variance)


@pytest.mark.parametrize("name", ["bernoulli", "binomial", "poisson", "negative_binomial"])
def test_distribution_function_sums_probabilities(name):
    family, y, parameters = CASES[name]
    values = np.arange(y.max() + 1)[:, None]
    log_densities = family.compute_log_density(np.minimum(values, y), ETA, SCALE, parameters)
    expected = (np.exp(log_densities) * (values <= y)).sum(0)
    assert_allclose(family.compute_cdf(y, ETA, parameters), expected)


def test_ordinal_family_matches_ordered_logistic():
    family, y, parameters = CASES["ordinal"]
    for cell, cutpoints in [(1, [-1.375, -0.875, 0.125, 2.125]), (3, [-0.75, 0.75])]:
        probabilities = dist.OrderedLogistic(ETA[cell], np.array(cutpoints)).probs
        levels = parameters["levels"][cell, : len(probabilities)]
        mean = probabilities @ levels
        assert_allclose(family.compute_mean(ETA, SCALE, parameters)[cell], mean)
        variance = family.compute_variance(ETA, SCALE, parameters)[cell]
        assert_allclose(variance, probabilities @ (levels - mean) ** 2)
        density = np.exp(family.compute_log_density(y, ETA, SCALE, parameters)[cell])
        assert_allclose(density, probabilities @ (levels == y[cell]))
        cdf = family.compute_cdf(family.to_index(y, parameters), ETA, parameters)[cell]
        assert_allclose(cdf, probabilities @ (levels <= y[cell]))
        samples = family.get_distribution(ETA, SCALE, parameters).sample(jax.random.key(0), (4000,))
        assert abs(samples[:, cell].mean() - mean) < 4 * (variance / 4000) ** 0.5


def test_bernoulli_derivatives_are_exact_at_zero_and_extreme_predictors():
    eta = np.array([-1000.0, 0.0, 1000.0])
    derivatives = FAMILIES["bernoulli"].compute_derivatives(np.ones(3), eta, 1.0, {})
    assert_allclose(derivatives.value, [-1000, -np.log(2), 0])
    assert_allclose(derivatives.eta_gradient, [1, 0.5, 0])


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"ordinal"}))
def test_constant_predictor_inverts_mean(name):
    family, y, _ = CASES[name]
    eta = family.estimate_constant_predictor(0.3, y)
    assert_allclose(family.compute_mean(eta, 1.0, {"trials": 1}), 0.3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gaussian", [True, True, True, True, True]),
        ("bernoulli", [False, True, False, True, False]),
        ("poisson", [False, True, False, True, True]),
    ],
)
def test_is_valid_response_matches_support(name, expected):
    assert FAMILIES[name].is_valid_response(np.array([-1, 0, 0.5, 1, 2]), {}).tolist() == expected


def test_parse_family_reads_name_or_signature():
    assert parse_family("Poisson") is FAMILIES["poisson"]
    family = parse_family(build_gumbel)
    assert (family.option, family.name, family.has_scale) == (build_gumbel, "build_gumbel", True)
    assert family == parse_family(build_gumbel)  # so that both share compiled programs
    assert not parse_family(lambda eta, scale=1.0: dist.Normal(eta, scale)).has_scale
    with pytest.raises(ValueError, match="got likelihood='normal'"):
        parse_family("normal")
