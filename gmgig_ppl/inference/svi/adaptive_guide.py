"""A guide for an optimum that is far from EM's state: after a cold start, or given fixed sites.

EM's state then determines the wrong correlations between the coefficients. So this guide derives
its Gaussian factors from the current parameters of the other factors, at one solve per step. The
ELBO is stationary in a factor that is optimal given the others, so that solve needs no gradient.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import ndtri

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions.matrix_normal import MatrixNormal
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.em.optimization import run_em
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.em.updates import update_covariances
from gmgig_ppl.inference.log_density import ConditionedModel
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.reparameterization import CoefficientTransform, transform_loadings
from gmgig_ppl.inference.svi import guide
from gmgig_ppl.inference.svi.fixed_coefficients import condition_coefficients
from gmgig_ppl.linalg import Covariance, Dense
from gmgig_ppl.model.hyperpriors import ScalePrior

_QUADRATURE_POINT_COUNT = 32
_MAX_CHOLESKY_SOLVER_COST = 1e8


class AdaptiveGuide(guide.PreconditionedGuide):
    """The mean-field guide of the sites other than `fixed_values`, given those values."""

    # A factor that starts too wide has large gradients, which slow Adam for thousands of steps.
    initial_site_scale = 0.1

    def __init__(
        self, model: ConditionedModel, em_result: EMResult, fixed_values: dict[str, Array]
    ) -> None:
        super().__init__(model.model, em_result, warm_start=False)
        self.model = model
        self.fixed_values = fixed_values
        self.conjugate_sites = [site for site in self.conjugate_sites if site not in fixed_values]
        self.site_transforms = {
            name: transform
            for name, transform in self.site_transforms.items()
            if name not in fixed_values
        }
        solver_type = em_result.select_smooth_solver(_MAX_CHOLESKY_SOLVER_COST)
        self.problem = replace(
            em_result.problem, solver_type=solver_type or em_result.problem.solver_type
        )

    def _sample_conjugate_site(self, site: str) -> Array:
        """Omit the score term, whose variance grows with the number of rows."""
        parameter = self._get_parameter(site)
        value = self._build_conjugate_factor(site, parameter).sample(numpyro.prng_key())
        constant_factor = self._build_conjugate_factor(site, jax.lax.stop_gradient(parameter))
        return guide.sample_delta(site, value, constant_factor.log_prob(value))

    def _sample_gaussian_sites(self, other_sites: dict[str, Array]) -> dict[str, Array]:
        prior, covariances = self._compute_effective_prior()
        sites = {}
        V: Array = jnp.asarray(self.fixed_values.get("V", self.em_result.state.V))
        V_cov: Array = jnp.zeros((prior.rank, prior.rank))
        if prior.rank and "V" not in self.fixed_values:
            sites["V"], V, V_cov = self._sample_loadings(covariances["Sigma"])
        coefficient_prior = CoefficientPrior.from_covariances(prior, covariances, V, V_cov)
        transform = self._build_optimal_transform(
            coefficient_prior, prior.get_residual_covariance(covariances)
        )
        return sites | self._sample_coefficients(transform, other_sites)

    def _compute_effective_prior(self) -> tuple[Prior, dict[str, Covariance]]:
        """Return the prior and each covariance, with E[G⁻¹]⁻¹ for every random variance G."""
        prior = jax.tree.map(jnp.asarray, self.problem.prior)
        counts = self.problem.count_vectors()
        covariances = dict(self.em_result.info.effective_covariances)
        for site in self.conjugate_sites:
            parameter = jax.lax.stop_gradient(self._get_parameter(site))
            moments = prior.covariances[site].compute_moments(parameter, counts[site])
            covariances[site] = moments.effective

        random_sites = self.model.model.random_covariance_sites
        other_sites = [site for site in random_sites if site not in self.conjugate_sites]

        def evaluate_point(coordinates: dict[str, Array]) -> tuple[dict, dict]:
            sites: dict[str, Array] = {
                name: jnp.asarray(value, float) for name, value in self.fixed_values.items()
            }
            for name, transform in self.site_transforms.items():
                sites[name], _ = transform.apply_given(coordinates[name], sites)
            values = self.model.evaluate_covariances(sites, other_sites)
            precisions = {site: value.inverse().to_array() for site, value in values.items()}
            return {name: sites[name] for name in prior.hyperpriors}, precisions

        evaluate_points = jax.vmap(evaluate_point, axis_size=_QUADRATURE_POINT_COUNT)
        hyperparameters, precisions = evaluate_points(self._get_quadrature_points())
        for site, values in precisions.items():
            covariances[site] = covariances[site].from_array(values.mean(0)).inverse()
        for name, values in hyperparameters.items():
            is_variance = isinstance(prior.hyperpriors[name], ScalePrior)
            hyperparameters[name] = 1 / (1 / values).mean(0) if is_variance else values.mean(0)
        prior = prior.with_hyperparameters(hyperparameters)
        return prior, jax.tree.map(jnp.asarray, prior.complete_covariances(covariances))

    def _get_quadrature_points(self) -> dict[str, Array]:
        """Return a constant Latin hypercube sample of each transformed site's coordinates."""
        rng = np.random.default_rng(0)
        scores = ndtri((np.arange(_QUADRATURE_POINT_COUNT) + 0.5) / _QUADRATURE_POINT_COUNT)
        points = {}
        for name, transform in self.site_transforms.items():
            shape = transform.shape
            noise = rng.permuted(np.multiply.outer(scores / scores.std(), np.ones(shape)), axis=0)
            scale = jnp.exp(guide.declare_log_scale(name, shape, self.initial_site_scale))
            points[name] = guide.declare_loc(name, shape) + scale * noise
        return jax.lax.stop_gradient(points)

    def _sample_loadings(self, task_cov: Covariance) -> tuple[Array, Array, Array]:
        """Return a sample from q(V) = N(mean, `task_cov` ⊗ V_cov), then the mean and V_cov."""
        state = self.em_result.state
        mean, _ = transform_loadings(self.em_result, guide.declare_loc("V", state.V.shape))
        V_cov = guide.declare_covariance_parameter(
            "V_cov", Dense(state.V_cov), guide.COLD_START_COUNT
        )
        noise = guide.sample_noise("V", state.V.shape)
        V = mean + V_cov.cholesky().transform_rows(task_cov.cholesky() @ noise)
        mean, V_cov = jax.lax.stop_gradient((mean, V_cov))
        factor = MatrixNormal.from_factors(mean, task_cov.cholesky(), V_cov.cholesky())
        log_density = factor.log_prob(V)
        log_density -= dist.Normal().log_prob(noise).sum()
        return guide.sample_delta("V", V, log_density), mean, V_cov.to_dense()

    def _build_optimal_transform(
        self, coefficient_prior: CoefficientPrior, residual_cov: Covariance
    ) -> guide.CoefficientMap:
        """Return the map under which the optimal q(θ, C) is standard normal."""
        problem = jax.tree.map(jnp.asarray, self.problem)
        whitening = coefficient_prior.transform
        expansion = problem.likelihood.expand(
            self.em_result.state.auxiliary, coefficient_prior.mean, residual_cov
        )
        solver = problem.solver_type.from_precision(expansion.precision, whitening)
        mean = solver.compute_mean(whitening.apply_transpose(expansion.gradient))
        covariance = problem.build_guide_covariance(expansion.precision, whitening, solver)
        transform = CoefficientTransform(coefficient_prior, covariance, mean)
        return condition_coefficients(self.problem, transform, solver, self.fixed_values)


def rescale_initial_variances(em_result: EMResult) -> EMResult:
    """Return EM's initial state with the variances, but not the correlations, of its first update.

    That state has each covariance at its prior's center, which may be on another scale than the
    data. Adam would remember the resulting gradients for thousands of steps.
    """
    state = em_result.state
    updated = update_covariances(em_result.prior, state, em_result.info.statistics)
    parameters = {
        site: parameter.scale_axes((updated[site].diagonal() / parameter.diagonal()) ** 0.5)
        for site, parameter in state.covariance_parameters.items()
    }
    state = state._replace(covariance_parameters=parameters)
    result = run_em(em_result.problem, state, guide.get_initial_em_config(warm_start=False))
    return replace(result, extra_predictor=em_result.extra_predictor)
