"""The pseudo-observations and the scatter reproduce the expected log-likelihood's gradients."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from gmgig_ppl import GMGIG
from gmgig_ppl.linalg import Diagonal
from tests.inference.small_problems import (
    build_dataset,
    build_initial_problem,
    sample_positive_definite,
    simulate_arguments,
)

LOG_DENSITIES = {
    "bernoulli": lambda y, eta, scale: stats.bernoulli.logpmf(y, special.expit(eta)),
    "poisson": lambda y, eta, scale: stats.poisson.logpmf(y, np.exp(eta)),
    "student_t": lambda y, eta, scale: stats.t.logpdf(y, 4, eta, scale),
}
STEP_SIZE = 1e-6


@pytest.mark.parametrize("family", LOG_DENSITIES)
def test_expectation_matches_finite_differences(family):
    rng = np.random.default_rng(0)
    arguments = simulate_arguments("long", rng, row_count=50)
    arguments["offset"] = 0.3 * rng.normal(size=50)
    if family != "student_t":
        arguments["Y"] = 1.0 * rng.integers(2 if family == "bernoulli" else 6, size=50)
    _, problem = build_initial_problem(GMGIG(likelihood=family), build_dataset(arguments))
    task = arguments["task"]
    x = problem.design.transform_features(arguments["X"])
    offset = arguments["offset"] + problem.design.intercept_loc[task]
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(40)
    point = {
        "theta": 0.2 * rng.normal(size=(3, 5)),
        "theta_cov": 0.01 * np.stack([sample_positive_definite(rng, 5) for _ in range(3)]),
        "variances": rng.uniform(1, 2, 3) if family == "student_t" else np.ones(3),
    }

    def compute_expected_value(theta, theta_cov, variances):
        sd = np.einsum("ni,nij,nj->n", x, theta_cov[task], x) ** 0.5
        eta = (x * theta[task]).sum(1) + offset + sd * nodes[:, None]
        log_densities = LOG_DENSITIES[family](arguments["Y"], eta, variances[task] ** 0.5)
        return node_weights @ log_densities @ arguments["weights"] / node_weights.sum()

    def assert_gradient(name, gradient):
        step = STEP_SIZE * rng.normal(size=gradient.shape)
        forward = compute_expected_value(**point | {name: point[name] + step})
        backward = compute_expected_value(**point | {name: point[name] - step})
        assert_allclose((gradient * step).sum(), (forward - backward) / 2, rtol=1e-5, atol=1e-13)

    likelihood = problem.likelihood
    variances = point["variances"]
    covariance = SimpleNamespace(get_task_covariances=lambda: point["theta_cov"])
    expansion = likelihood.expand(likelihood.init_auxiliary(), point["theta"], Diagonal(variances))
    result = likelihood.compute_expectation(
        expansion, point["theta"], covariance, Diagonal(variances)
    )
    assert_allclose(result.value, compute_expected_value(**point), rtol=1e-8)
    expansion = likelihood.expand(result.auxiliary, point["theta"], Diagonal(variances))
    assert_gradient("theta", expansion.gradient)
    assert_gradient("theta_cov", -expansion.precision.get_task_blocks() / 2)
    whitened_scatter = result.residual_scatter.diagonal() / variances
    assert_gradient("variances", (whitened_scatter - likelihood.total_weight) / (2 * variances))
