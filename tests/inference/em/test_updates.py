"""Each EM update is a stationary point of one dense ELBO, in the factor that it updates.

The updates start from a state that is not a fixed point. Each test also checks that the gradient is
not zero before the update, or after an incorrect one.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl.inference.em import updates
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.likelihoods.missing import ImputedGaussianLikelihood
from gmgig_ppl.model.covariance_priors import FixedCovariance
from tests.inference.small_problems import (
    get_inference_problem,
    get_small_problem,
    sample_positive_definite,
)
from tests.oracles.dense_elbo import InverseWishartFactor, VariationalParameters, compute_dense_elbo

pytestmark = pytest.mark.usefixtures("x64")

LATENT_PROBLEMS = ["inverse_wishart", "zero_latent_means", "few_missing", "long"]
PROBLEMS = [*LATENT_PROBLEMS, "many_missing", "marginalized", "bernoulli"]
# Bounds on a directional derivative of the ELBO at a stationary point, and away from one.
MAX_STATIONARY_DERIVATIVE = 1e-5
MIN_NONSTATIONARY_DERIVATIVE = 1e-2


@dataclass
class Iteration:
    """An arbitrary state of the small problem `name`, and the q after `update_coefficients`."""

    name: str
    mean_field: bool = False

    def __post_init__(self):
        self.rng = np.random.default_rng(2)
        problem = get_inference_problem(self.name)
        # An estimate of κ₂ near 0 would make the ELBO insensitive to V.
        self.prior = replace(problem.prior, kappa2=np.maximum(problem.prior.kappa2, 0.3))
        feature_prior = self.prior.covariances["Omega"]
        if not feature_prior.has_variational_factor:
            self.prior = self.prior.with_covariance("Omega", FixedCovariance(feature_prior.center))
        self.problem = replace(problem, prior=self.prior, mean_field=self.mean_field)
        state = EMState.from_problem(self.problem)
        parameters = {
            site: parameter.scale_axes(self.rng.uniform(0.7, 1.4, parameter.size))
            for site, parameter in state.covariance_parameters.items()
            if self.prior.covariances[site].is_random
        }
        self.set_state(
            state._replace(
                covariance_parameters=state.covariance_parameters | parameters,
                V=self.rng.normal(size=state.V.shape),
                V_cov=0.1 * sample_positive_definite(self.rng, self.prior.rank),
            )
        )

    def set_state(self, state):
        problem = self.problem
        self.state = state
        self.coefficients = updates.update_coefficients(problem, state)
        prior = self.coefficients.prior
        z = self.coefficients.z
        residual_cov = self.coefficients.residual_cov
        precision = problem.likelihood.expand(state.auxiliary, prior.mean, residual_cov).precision
        covariance = problem.build_guide_covariance(precision, prior.transform)
        z_paths = covariance.apply_factor(np.eye(z.size).reshape(-1, *z.shape))
        mean = self.compute_variables(z)
        is_imputed = type(problem.likelihood) is ImputedGaussianLikelihood
        self.q = VariationalParameters(
            mean=mean,
            factor=np.stack([self.compute_variables(z + path) - mean for path in z_paths]),
            V=state.V,
            V_row_cov=state.covariance_parameters["Sigma"].to_dense(),
            V_column_cov=state.V_cov,
            covariances=self.build_covariance_factors(state.covariance_parameters),
            imputation_cov=residual_cov.to_dense(),
            imputation_theta=(
                state.auxiliary * problem.likelihood.coefficient_scale if is_imputed else None
            ),
        )

    def converge_auxiliary(self):
        """Iterate the auxiliary state alone, with half steps because full steps can oscillate."""
        state = self.state
        for _ in range(100):
            likelihood = updates.update_coefficients(self.problem, state).likelihood
            average = jax.tree.map(lambda x, y: (x + y) / 2, state.auxiliary, likelihood.auxiliary)
            state = state._replace(auxiliary=average)
        self.set_state(state)

    def compute_variables(self, z):
        """Return the array U of `tests.oracles.dense_elbo`."""
        theta = self.coefficients.prior.compute_theta(z)
        effects = self.coefficients.prior.compute_effects(z)
        D = self.prior.shrunk_count
        theta[:, D:] -= self.prior.loadings @ effects[: len(self.prior.effect_variance), D:]
        return np.vstack([theta, effects])

    def build_covariance_factors(self, parameters):
        counts = self.problem.count_vectors()
        return {
            site: InverseWishartFactor(prior.dof + counts[site], parameters[site].to_array())
            for site, prior in self.prior.covariances.items()
            if prior.is_random
        }

    def compute_elbo(self, q):
        observations = get_small_problem(self.name).dataset.observations
        return compute_dense_elbo(self.problem, observations, q)

    def estimate_max_derivative(self, q, perturb):
        """Return the largest central difference along `perturb(q, rng, step)` over three seeds."""
        step = 1e-5
        differences = [
            self.compute_elbo(perturb(q, np.random.default_rng(seed), step))
            - self.compute_elbo(perturb(q, np.random.default_rng(seed), -step))
            for seed in range(3)
        ]
        return np.abs(differences).max() / (2 * step)

    def assert_stationary(self, q, perturb):
        assert self.estimate_max_derivative(q, perturb) < MAX_STATIONARY_DERIVATIVE

    def assert_nonstationary(self, q, perturb):
        assert self.estimate_max_derivative(q, perturb) > MIN_NONSTATIONARY_DERIVATIVE


def perturb_covariance(covariance, rng, step):
    if covariance.ndim == 1:
        return covariance * (1 + step * rng.normal(size=covariance.shape))
    factor = np.linalg.cholesky(covariance)
    factor = factor + step * factor @ rng.normal(size=covariance.shape)
    return factor @ factor.T


def perturb_coefficients(q, rng, step):
    size = len(q.factor)
    return q._replace(
        mean=q.mean + step * np.tensordot(rng.normal(size=size), q.factor, 1),
        factor=q.factor + step * np.tensordot(rng.normal(size=(size, size)), q.factor, 1),
    )


def perturb_loadings(q, rng, step):
    return q._replace(
        V=q.V + step * rng.normal(size=q.V.shape),
        V_row_cov=perturb_covariance(q.V_row_cov, rng, step),
        V_column_cov=perturb_covariance(q.V_column_cov, rng, step),
    )


def perturb_covariance_factor(site, q, rng, step):
    dof, center = q.covariances[site]
    factor = InverseWishartFactor(
        dof * (1 + step * rng.normal()), perturb_covariance(center, rng, step)
    )
    return q._replace(covariances=q.covariances | {site: factor})


def perturb_imputation(q, rng, step):
    return q._replace(
        imputation_theta=q.imputation_theta + step * rng.normal(size=q.imputation_theta.shape),
        imputation_cov=perturb_covariance(q.imputation_cov, rng, step),
    )


def transform_latent_basis(q, A):
    """Return the distribution of VA and A⁻¹Z."""
    row_map = np.eye(len(q.mean))
    row_map[-len(A) :, -len(A) :] = np.linalg.inv(A)
    return q._replace(
        mean=row_map @ q.mean,
        factor=row_map @ q.factor,
        V=q.V @ A,
        V_column_cov=A.T @ q.V_column_cov @ A,
    )


def perturb_latent_basis(q, rng, step):
    K = q.V.shape[1]
    return transform_latent_basis(q, np.eye(K) + step * rng.normal(size=(K, K)))


def apply_loading_update(iteration):
    """Return the result of `update_loadings`, and the q that has it."""
    loadings = updates.update_loadings(iteration.prior, iteration.state, iteration.coefficients)
    V_cov = loadings.factor @ loadings.factor.T
    return loadings, iteration.q._replace(V=loadings.mean, V_column_cov=V_cov)


@pytest.mark.parametrize("mean_field", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_compute_elbo_matches_dense_elbo(name, mean_field):
    iteration = Iteration(name, mean_field)
    elbo = updates.compute_elbo(iteration.prior, iteration.state, iteration.coefficients)
    elbo += updates.compute_elbo_constant(iteration.problem)
    assert_allclose(elbo, iteration.compute_elbo(iteration.q), rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in PROBLEMS if name != "bernoulli"])
def test_update_coefficients_is_stationary(name):
    iteration = Iteration(name)
    q = iteration.q
    iteration.assert_stationary(q, perturb_coefficients)
    iteration.assert_nonstationary(q._replace(mean=1.01 * q.mean), perturb_coefficients)
    iteration.assert_nonstationary(q._replace(factor=1.01 * q.factor), perturb_coefficients)


def test_fixed_point_of_pseudo_observation_update_is_stationary():
    iteration = Iteration("bernoulli")
    iteration.assert_nonstationary(iteration.q, perturb_coefficients)
    iteration.converge_auxiliary()
    iteration.assert_stationary(iteration.q, perturb_coefficients)


def test_imputation_update_is_stationary():
    iteration = Iteration("few_missing")
    auxiliary = iteration.coefficients.likelihood.auxiliary
    theta = auxiliary * iteration.problem.likelihood.coefficient_scale
    iteration.assert_stationary(iteration.q._replace(imputation_theta=theta), perturb_imputation)
    iteration.assert_nonstationary(iteration.q, perturb_imputation)


@pytest.mark.parametrize("name", LATENT_PROBLEMS)
def test_update_loadings_is_stationary(name):
    iteration = Iteration(name)
    _, q = apply_loading_update(iteration)
    iteration.assert_stationary(q, perturb_loadings)
    iteration.assert_nonstationary(q._replace(V=iteration.q.V), perturb_loadings)
    iteration.assert_nonstationary(q._replace(V_column_cov=1.05 * q.V_column_cov), perturb_loadings)


@pytest.mark.parametrize("name", PROBLEMS)
def test_update_covariances_is_stationary(name):
    """Each factor is optimal given the previous values of the other two.

    q(Σ) is optimal for the updated q(V), and q(Ω) for the previous one.
    """
    iteration = Iteration(name)
    loadings, q_with_new_loadings = apply_loading_update(iteration)
    statistics = updates.compute_covariance_statistics(
        iteration.problem, iteration.coefficients, loadings
    )
    # The prior-dominated count lengthens the step of a diagonal past the maximum.
    exact_statistics = {
        site: site_statistics._replace(prior_dominated_count=0.0)
        for site, site_statistics in statistics.items()
    }
    parameters = updates.update_covariances(iteration.prior, iteration.state, exact_statistics)
    factors = iteration.build_covariance_factors(parameters)
    assert factors
    for site, factor in factors.items():
        q = iteration.q if site == "Omega" else q_with_new_loadings
        perturb = partial(perturb_covariance_factor, site)
        iteration.assert_stationary(q._replace(covariances=q.covariances | {site: factor}), perturb)
        iteration.assert_nonstationary(q, perturb)

    # The longer step has the same fixed point.
    optimum = iteration.state._replace(covariance_parameters=parameters)
    for site, parameter in updates.update_covariances(iteration.prior, optimum, statistics).items():
        assert_allclose(parameter.to_dense(), parameters[site].to_dense(), rtol=1e-10)


def compute_expansion_matrix(iteration, loadings):
    """Return the A by which `expand_parameters` multiplies V."""
    V, V_cov = updates.expand_parameters(iteration.prior, iteration.coefficients, loadings)
    A = np.linalg.lstsq(loadings.mean, V)[0]
    assert_allclose(loadings.mean @ A, V, atol=1e-10)
    assert_allclose(A.T @ loadings.factor @ loadings.factor.T @ A, V_cov, atol=1e-10)
    return A


@pytest.mark.parametrize("name", ["zero_latent_means", "few_missing", "long"])
def test_expand_parameters_increases_elbo_until_stationary(name):
    iteration = Iteration(name)
    loadings, q = apply_loading_update(iteration)
    iteration.assert_nonstationary(q, perturb_latent_basis)
    A = compute_expansion_matrix(iteration, loadings)
    elbo = iteration.compute_elbo(q)
    assert iteration.compute_elbo(transform_latent_basis(q, A)) > elbo
    assert iteration.compute_elbo(transform_latent_basis(q, np.linalg.inv(A))) < elbo

    for _ in range(100):
        A = compute_expansion_matrix(iteration, loadings)
        inverse = np.linalg.inv(A)
        moments = loadings.moments._replace(ZZ=inverse @ loadings.moments.ZZ @ inverse.T)
        loadings = updates.LoadingPosterior(loadings.mean @ A, A.T @ loadings.factor, moments)
        q = transform_latent_basis(q, A)
    iteration.assert_stationary(q, perturb_latent_basis)


def test_expand_parameters_is_identity_with_nonzero_latent_means():
    iteration = Iteration("inverse_wishart")
    loadings, _ = apply_loading_update(iteration)
    assert_allclose(compute_expansion_matrix(iteration, loadings), np.eye(2), atol=1e-12)
