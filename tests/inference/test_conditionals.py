"""Each conditional agrees with the log density of the NumPyro model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

from gmgig_ppl.inference import conditionals
from gmgig_ppl.inference.conditionals import CoefficientPrior, DeviationMoments
from gmgig_ppl.inference.hyperparameter_conditionals import (
    SlopeRegression,
    compute_effect_likelihoods,
)
from gmgig_ppl.inference.likelihoods.missing import ImputedGaussianLikelihood
from gmgig_ppl.inference.solvers.base import CovarianceTraces
from gmgig_ppl.inference.solvers.dense import DenseSolver
from gmgig_ppl.linalg import Dense
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, CovarianceStatistics, MGIGPrior
from tests.inference.small_problems import (
    GAUSSIAN_PROBLEMS,
    get_inference_problem,
    get_small_problem,
    sample_positive_definite,
)

pytestmark = pytest.mark.usefixtures("x64")

COMPLETE_PROBLEMS = ["paper", "shared_design", "long", "grouped"]


@dataclass
class RandomPoint:
    """Arbitrary values of the hyperparameters, the covariances, V and z in the problem `name`."""

    name: str

    def __post_init__(self):
        self.rng = np.random.default_rng(1)
        self.problem = get_inference_problem(self.name)
        self.hyperparameters = {
            name: prior.constrain(0.5 * self.rng.normal(size=prior.shape))
            for name, prior in self.problem.prior.hyperpriors.items()
        }
        self.prior = self.problem.prior.with_hyperparameters(self.hyperparameters)
        priors = self.prior.covariances
        self.random_sites = [site for site in priors if priors[site].is_random]
        self.covariances = {site: priors[site].reference for site in priors}
        self.covariances |= {site: self.sample_covariance(site) for site in self.random_sites}
        self.V = self.rng.normal(size=self.prior.V0.shape)
        self.coefficient_prior = CoefficientPrior.from_covariances(
            self.prior, self.covariances, self.V
        )
        self.used_mask = self.coefficient_prior.transform.entry_scales > 0
        self.z = self.rng.normal(size=self.used_mask.shape) * self.used_mask
        self.residual_cov = self.prior.get_residual_covariance(self.covariances)
        self.sites = {site: self.covariances[site].to_array() for site in self.random_sites}
        self.sites |= self.hyperparameters | {"V": self.V}

    def sample_covariance(self, site):
        reference = self.prior.covariances[site].reference
        return reference.from_covariance(Dense(sample_positive_definite(self.rng, reference.size)))

    def compute_log_density(self, z, sites):
        model, arguments, _ = get_small_problem(self.name)
        coefficient_sites = self.problem.index.extract_latent_sites(
            self.problem.design,
            self.coefficient_prior.compute_theta(z),
            self.coefficient_prior.compute_effects(z),
        )
        return log_density(model, (), arguments, coefficient_sites | sites)[0]


@pytest.mark.parametrize("name", [*GAUSSIAN_PROBLEMS, "grouped"])
def test_coefficient_conditional_matches_log_density(name):
    point = RandomPoint(name)
    transform = point.coefficient_prior.transform
    used_mask = point.used_mask.ravel()

    def compute_log_density(used_entries):
        z = jnp.zeros(used_mask.size).at[np.flatnonzero(used_mask)].set(used_entries)
        return point.compute_log_density(z.reshape(point.z.shape), point.sites)

    @jax.jit
    def differentiate(used_entries):
        gradient, multiply_hessian = jax.linearize(jax.grad(compute_log_density), used_entries)
        return gradient, jax.vmap(multiply_hessian)(np.eye(len(used_entries)))

    gradient, hessian = differentiate(np.zeros(used_mask.sum()))
    covariance = np.linalg.inv(-hessian)

    likelihood = point.problem.likelihood
    precision = likelihood.compute_observed_precision((), point.residual_cov)
    solver_type = point.problem.solver_type
    if name == "few_missing":  # the observed cells have no Kronecker structure
        solver_type = DenseSolver
    solver = solver_type.from_precision(precision, transform)
    z_paths = solver.apply_factor(np.eye(used_mask.size).reshape(-1, *point.z.shape))
    factor = z_paths.reshape(used_mask.size, -1)[:, used_mask]
    assert_allclose(factor.T @ factor, covariance, atol=1e-8)
    log_det = np.linalg.slogdet(covariance)[1]
    assert_allclose(2 * solver.compute_factor_log_det(), log_det, atol=1e-7)

    # Cells that are imputed from θ itself give the gradient of the observed cells at θ.
    prior_mean = point.coefficient_prior.mean
    is_imputed = type(likelihood) is ImputedGaussianLikelihood
    auxiliary = prior_mean / likelihood.coefficient_scale if is_imputed else ()
    expansion = likelihood.expand(auxiliary, prior_mean, point.residual_cov)
    mean = solver.compute_mean(transform.apply_transpose(expansion.gradient))
    assert_allclose(mean.ravel()[used_mask], covariance @ gradient, atol=1e-7)

    theta_paths = transform.apply(z_paths)
    x = np.column_stack([point.rng.normal(size=(5, theta_paths.shape[-1] - 1)), np.ones(5)])
    predictors = np.einsum("ktp,np->nkt", theta_paths, x)
    predictor_cov = solver.compute_predictor_covariance(x[:, None])
    assert_allclose(predictor_cov, predictors.mT @ predictors, atol=1e-8)
    assert_allclose(solver.compute_predictor_variance(x), (predictors**2).sum(1), atol=1e-8)
    task_cov = theta_paths[:, 1].T @ theta_paths[:, 1]
    assert_allclose(solver.get_task_covariances(slice(1, 2))[0], task_cov, atol=1e-8)


def compute_conditional_log_kernel(prior, statistics, covariance):
    """Return the conditional's log density up to a constant, from SciPy or from its definition."""
    G = covariance.to_array()
    if isinstance(prior, MGIGPrior):
        exponent = prior.nu - statistics.vector_count / 2 - (len(G) + 1) / 2
        psi = prior.psi + statistics.scatter.to_dense()
        traces = np.trace(psi @ np.linalg.inv(G) + prior.phi @ G)
        return exponent * np.linalg.slogdet(G)[1] - traces / 2
    if isinstance(prior, BetaPrimePrior):
        log_prior = stats.betaprime(prior.a, prior.b, scale=prior.marginal.scale).logpdf(G)
        deviance = statistics.scatter.diagonal() / G + statistics.vector_count * np.log(G)
        return (log_prior - deviance / 2).sum()
    dof = prior.dof + statistics.vector_count
    scale = dof * prior.update(covariance, statistics).to_array()
    if covariance.is_diagonal:
        return stats.invgamma(dof / 2, scale=scale / 2).logpdf(G).sum()
    return stats.invwishart(float(dof), scale).logpdf(G)


@pytest.mark.parametrize("name", COMPLETE_PROBLEMS)
def test_covariance_and_loading_conditionals_match_log_density(name):
    point = RandomPoint(name)
    prior = point.prior
    coefficient_prior = point.coefficient_prior
    z = point.z
    traces = CovarianceTraces.zeros(coefficient_prior.transform)
    moments = DeviationMoments.from_coefficients(coefficient_prior, point.V, z, traces)
    scatters = {
        "Sigma": moments.compute_task_scatter(prior, point.V),
        "Omega": conditionals.compute_feature_scatter(prior, coefficient_prior, z, traces.features),
    }
    residual_scatter = point.problem.likelihood.compute_scatter(coefficient_prior.compute_theta(z))
    scatters = conditionals.add_residual_scatter(prior, scatters, residual_scatter)
    counts = point.problem.count_vectors()
    compute_log_density = jax.jit(point.compute_log_density)

    def compute_log_ratio(site, value):
        changed = compute_log_density(z, point.sites | {site: value})
        return changed - compute_log_density(z, point.sites)

    for site in point.random_sites:
        statistics = CovarianceStatistics(scatters[site], counts[site])
        other = point.sample_covariance(site)
        other_kernel, current_kernel = (
            compute_conditional_log_kernel(prior.covariances[site], statistics, covariance)
            for covariance in (other, point.covariances[site])
        )
        log_ratio = compute_log_ratio(site, other.to_array())
        assert_allclose(log_ratio, other_kernel - current_kernel, rtol=1e-7)

    mean, factor = moments.compute_loading_conditional(prior)
    Sigma = point.covariances["Sigma"].to_dense()
    conditional = stats.matrix_normal(mean, Sigma, factor @ factor.T)
    other_V = point.rng.normal(size=point.V.shape)
    expected = conditional.logpdf(other_V) - conditional.logpdf(point.V)
    assert_allclose(compute_log_ratio("V", other_V), expected, rtol=1e-7)


def test_hyperparameter_likelihoods_match_log_density():
    point = RandomPoint("grouped")
    compute_log_density = jax.jit(point.compute_log_density)

    def compute_log_likelihood(name, value):
        log_prior = point.prior.hyperpriors[name].get_distribution().log_prob(value)
        return compute_log_density(point.z, point.sites | {name: value}) - log_prior

    def compute_log_ratio(name, value):
        return compute_log_likelihood(name, value) - compute_log_likelihood(name, point.sites[name])

    # The exact conditional treats the entries of z as draws, with a variance of 0.
    traces = CovarianceTraces.zeros(point.coefficient_prior.transform)
    kernels = compute_effect_likelihoods(point.prior, point.coefficient_prior, point.z, traces)
    assert kernels.keys() == {f"{site}_multiplier" for site in ("m", "B", "Z", "mu", "mu_effects")}
    for name, (psi, phi, nu) in kernels.items():
        r = point.rng.uniform(1.5, 3, np.shape(point.sites[name]))
        expected = np.sum(nu * np.log(r) - (psi * (1 / r - 1) + phi * (r - 1)) / 2)
        assert_allclose(compute_log_ratio(name, r * point.sites[name]), expected, rtol=1e-7)

    design, residuals = SlopeRegression.from_coefficients(point.coefficient_prior, point.z)
    change = point.rng.normal(size=design.shape[1])
    expected = (residuals**2 - (residuals - design @ change) ** 2).sum() / 2
    actual = compute_log_ratio("mu_slopes", point.sites["mu_slopes"] + change)
    assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("name", GAUSSIAN_PROBLEMS)
def test_compute_z_inverts_theta_and_effects(name):
    point = RandomPoint(name)
    theta = point.coefficient_prior.compute_theta(point.z)
    effects = point.coefficient_prior.compute_effects(point.z)
    z = point.coefficient_prior.compute_z(point.prior, point.V, theta, effects)
    assert_allclose(z, point.z, atol=1e-8)


@pytest.mark.parametrize("name", GAUSSIAN_PROBLEMS)
def test_coefficient_index_round_trips_effects_through_sites(name):
    point = RandomPoint(name)
    index = point.problem.index
    batch = point.rng.normal(size=(2, *point.z.shape))
    theta = np.stack([point.coefficient_prior.compute_theta(z) for z in batch])
    effects = np.stack([point.coefficient_prior.compute_effects(z) for z in batch])
    assert_allclose(index.assemble_effects(index.extract_sites(theta, effects), (2,)), effects)
    assert_allclose(index.assemble_effects(index.extract_sites(theta[0], effects[0])), effects[0])


def test_coefficient_index_locates_terms_and_effects():
    problem = get_inference_problem("long")
    index = problem.index
    assert index.get_columns("shrunk") == slice(0, 2)
    assert index.get_columns("common", "unshrunk") == slice(2, 4)
    assert index.get_columns("intercept") == slice(4, 5)
    assert index.get_rows("shared", "covariates") == slice(0, 2)
    assert index.get_rows("common") == slice(2, 3)
    assert index.get_rows("latent") == slice(3, 4)
    assert get_inference_problem("many_missing").index.get_columns("common") == slice(0, 0)

    theta = np.arange(15.0).reshape(3, 5)
    sites = index.extract_latent_sites(problem.design, theta, np.zeros((4, 5)))
    W, _ = problem.design.to_user_coefficients(theta)
    assert "W" not in sites
    assert_allclose(sites["W_shrunk"], W[:, [1, 2]])
    assert_allclose(sites["W_unshrunk"], W[:, [3]])
