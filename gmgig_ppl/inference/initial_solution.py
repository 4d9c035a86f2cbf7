"""The solution from which the engines start: EM, in alternation with a fit of any extra predictor.

A Gaussian over its sites maximizes an ELBO over fixed samples, with the coefficients at their
conditional mean. A mode would not do: a hierarchical prior has its mode at a scale of 0.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import constrain_fn, potential_energy
from scipy import optimize

from gmgig_ppl import backend
from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.em.optimization import EMConfig, fit_em
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.extra_predictor.shift import CoefficientShift, DesignProjection
from gmgig_ppl.inference.extra_predictor.solution import ExtraPredictorSolution, ExtraSites
from gmgig_ppl.inference.extra_predictor.validation import validate_extra_predictor
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.progress import ProgressCallback, ignore_progress
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.cell_families import CellGroup
from gmgig_ppl.model.extra_predictor import add_to_offset, fill_unused_features
from gmgig_ppl.model.numpyro_model import compute_linear_predictor, sample_observations
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.model.tracing import trace_at_prior_median

_SAMPLE_PAIR_COUNT = 16
_MAX_ROUND_COUNT = 12
_MAX_OPTIMIZER_ITERATIONS = 100
# The rounds end when each mean changes by less than this many SDs, and each log SD by less than it.
_TOLERANCE = 0.3
_DIFFERENCE_STEP = 1e-3  # in SDs
# In one round, the curvature widens the Gaussian by at most the inverse root of this.
_MIN_CURVATURE = 1e-3
# In multiples of a prior draw. Exactly 0 would be a saddle point of a product of two sites.
_INITIAL_CENTERS = (1.0, 0.1, 1e-4)
_INITIAL_SCALES = 10.0 ** -np.arange(1, 9)  # in prior SDs


def fit_initial_solution(
    model: ResolvedModel,
    dataset: Dataset,
    config: EMConfig,
    report: ProgressCallback = ignore_progress,
) -> EMResult:
    """Return EM's solution, from which every engine starts."""
    if model.extra_predictor is None:
        return fit_em(InferenceProblem.from_model(model, dataset), config, report)
    observations = dataset.require_observations("extra_predictor").copy()
    observations = observations._replace(X=fill_unused_features(observations))
    validate_extra_predictor(model.extra_predictor, observations.X, set(model.responses.site_names))
    sites, prior_draws = _draw_from_prior(model, observations)
    objective = _Objective(model, dataset, sites)
    em_result, state = objective.run_em(np.zeros(observations.Y.shape), None, report)
    center, factor = _select_start(objective, state, prior_draws)
    for round_index in range(_MAX_ROUND_COUNT):
        center, factor, change = _maximize_elbo(objective, state, center, factor)
        mean, scatter = objective.compute_moments(state, center, factor)
        em_result, state = objective.run_em(mean, scatter, report)
        # The first round starts at the optimum for its axes, which are not yet adapted.
        if not center.size or (round_index and change < _TOLERANCE):
            break
        factor = _adapt_to_curvature(objective, state, center, factor)

    reference_sites = constrain_fn(
        sites.predictor.bind_rows(observations), (), {}, sites.split(center)
    )
    triangular = np.linalg.qr(factor.T).R.T
    triangular = triangular * np.sign(triangular.diagonal())
    # The engine may trace the rows in another precision, for which JAX needs other arrays.
    sites = replace(sites, observations=observations.copy())
    solution = ExtraPredictorSolution(
        sites, center, triangular, jax.device_get(reference_sites), state.shift
    )
    return replace(em_result, extra_predictor=solution)


def add_mean_to_dataset(dataset: Dataset, values: Array) -> Dataset:
    """Return the training data with `values` of the extra predictor as a known offset."""
    observations = add_to_offset(dataset.require_observations("extra_predictor"), values)
    return replace(dataset, observations=observations, cached_statistics=None, cached_pooled=None)


class _EMSummary(NamedTuple):
    """The arguments of the compiled objective that change from round to round."""

    shift: CoefficientShift
    z: Array
    residual_cov: Covariance
    family_sites: dict[str, Array]


class _Objective:
    """The negative log density of u, with the coefficients at their conditional mean."""

    def __init__(self, model: ResolvedModel, dataset: Dataset, sites: ExtraSites) -> None:
        self.model = model
        self.dataset = dataset
        self.sites = sites
        # A copy, because the engine may trace the model's arrays in another precision.
        self.design = copy.deepcopy(InferenceProblem.from_model(model, dataset).design)
        self.family_sites = model.responses.get_prior_medians()
        size = sum(np.prod(shape, dtype=int) for shape in sites.shapes.values())
        half = np.random.default_rng(0).standard_normal((_SAMPLE_PAIR_COUNT, size))
        self.noise = np.vstack([half, -half]) / np.sqrt((half**2).mean(0))
        self._evaluate_batch = backend.jit(self._compute_batch)

    def run_em(
        self, mean: Array, scatter: Array | None, report: ProgressCallback
    ) -> tuple[EMResult, _EMSummary]:
        """Run EM with the predictor's `mean` as an offset, and `scatter` for its variance."""
        dataset = add_mean_to_dataset(self.dataset, mean)
        problem = InferenceProblem.from_model(self.model, dataset)
        if self.model.family.has_scale:
            problem = replace(problem, residual_jitter=scatter)
        result = fit_em(problem, EMConfig(), report)
        observations = self.sites.observations
        eta = self._compute_eta(result.theta, mean)
        estimates = result.likelihood_estimates.sites
        family_sites = self.family_sites | {name: site.value for name, site in estimates.items()}
        weights = _compute_curvatures(
            self.model.responses, family_sites, observations, eta, result.residual_cov
        )
        shift = CoefficientShift(
            reference=mean,
            projection=DesignProjection.from_observations(observations, self.design, weights),
            precision=result.compute_precision(),
            solver=result.build_solver(),
            prior=result.coefficient_prior,
        )
        return result, _EMSummary(shift, result.info.z, result.residual_cov, family_sites)

    def _compute_eta(self, theta: Array, values: Array) -> Array:
        rows = add_to_offset(self.sites.observations, values)
        return compute_linear_predictor(rows, *self.design.to_user_coefficients(theta))

    def _compute_potential(self, u: Array, state: _EMSummary) -> tuple[Array, tuple[Array, Array]]:
        """Also return the predictor's value, and the whole linear predictor."""
        observations = self.sites.observations
        outputs = []

        def sample_model() -> None:
            values = self.sites.predictor.sample(observations.X, observations.task)
            z = state.z + state.shift.compute_z_change(values)
            eta = self._compute_eta(state.shift.prior.compute_theta(z), values)
            sample_observations(
                self.model.responses,
                state.family_sites,
                observations,
                eta,
                state.residual_cov,
                condition=True,
            )
            outputs.extend([values, eta, z])

        with handlers.block():
            potential = potential_energy(sample_model, (), {}, self.sites.split(u))
        values, eta, z = outputs
        return potential + (z**2).sum() / 2, (values, eta)

    def _compute_batch(self, batch: Array, state: _EMSummary) -> tuple[Array, Array, Array]:
        """Return the means of the value, of η and of η², and each row's potential and gradient."""
        reference_eta = self._compute_eta(
            state.shift.prior.compute_theta(state.z), state.shift.reference
        )

        def add_sample(sums: jax.Array, u: jax.Array) -> tuple[jax.Array, tuple]:
            (potential, (values, eta)), gradient = jax.value_and_grad(
                self._compute_potential, has_aux=True
            )(u, state)
            change = eta - reference_eta
            return sums + jnp.stack([values, change, change**2]), (potential, gradient)

        sums = jnp.zeros((3, *self.sites.observations.Y.shape))
        sums, (potentials, gradients) = jax.lax.scan(add_sample, sums, jnp.asarray(batch))
        return sums / len(batch), potentials, gradients

    def evaluate(self, state: _EMSummary, center: Array, factor: Array) -> tuple[float, np.ndarray]:
        """Return the mean potential over the fixed samples, and each one's gradient in u."""
        _, potentials, gradients = self._evaluate_batch(center + self.noise @ factor.T, state)
        potential = float(np.mean(potentials))
        is_finite = np.isfinite(potential) and np.isfinite(gradients).all()
        return (potential if is_finite else np.inf), np.asarray(gradients)

    def compute_moments(
        self, state: _EMSummary, center: Array, factor: Array
    ) -> tuple[Array, Array]:
        """Return the predictor's mean, and each task's weighted sum of the variances of η."""
        means, _, _ = self._evaluate_batch(center + self.noise @ factor.T, state)
        values, change, squared_change = np.asarray(means)
        observations = self.sites.observations
        variances = np.where(observations.observed_mask, squared_change - change**2, 0).clip(0)
        weighted = (variances.T * observations.row_weights).T
        if observations.task is None:
            return values, weighted.sum(0)
        return values, np.bincount(observations.task, weighted, self.model.task_count)


def _compute_curvatures(
    responses: ResponseModel,
    family_sites: dict[str, Array],
    observations: Observations,
    eta: Array,
    residual_cov: Covariance,
) -> Array:
    """Return each cell's weight times the mean of −∂² log p/∂η² within one scale of `eta`."""
    mask = observations.observed_mask
    families = responses.bind_rows(family_sites, residual_cov.diagonal(), observations)

    def compute_curvature(group: CellGroup, y: Array, eta: Array) -> Array:
        left, right = (
            group.compute_derivatives(y, eta + sign * group.scale).eta_gradient for sign in (-1, 1)
        )
        return (left - right) / (2 * group.scale)

    curvatures = families.map_groups(
        compute_curvature, families.fill_unobserved(observations.Y, mask), eta
    )
    curvatures = np.where(mask, np.nan_to_num(curvatures).clip(0), 0)
    return (curvatures.T * observations.split_weights(responses.has_scale)[0]).T


def _draw_from_prior(
    model: ResolvedModel, observations: Observations
) -> tuple[ExtraSites, list[dict[str, Array]]]:
    """Return the sites, and two typical unconstrained values of each under the prior."""
    assert model.extra_predictor is not None
    draws: list[dict[str, Array]] = []
    for seed in range(2):
        _, sites = trace_at_prior_median(model.extra_predictor.bind_rows(observations), seed)
        draws.append(
            {
                name: np.asarray(biject_to(site.distribution.support).inv(site.value))
                for name, site in sites.items()
            }
        )
    shapes = {name: value.shape for name, value in draws[0].items()}
    batch_ranks = {name: len(site.distribution.batch_shape) for name, site in sites.items()}
    return ExtraSites(model.extra_predictor, observations, shapes, batch_ranks), draws


def _select_start(
    objective: _Objective, state: _EMSummary, prior_draws: list[dict[str, Array]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best of the optima from a few starts between a prior draw and 0."""
    first, second = prior_draws
    center = np.concatenate([np.zeros(0), *(value.ravel() for value in first.values())])
    spreads = [
        np.full(value.size, np.sqrt(np.mean((value - second[name]) ** 2)) or 1.0)
        for name, value in first.items()
    ]
    spread = np.concatenate([np.zeros(0), *spreads])

    def compute_loss(gaussian: tuple[np.ndarray, np.ndarray]) -> float:
        return objective.evaluate(state, *gaussian)[0] - np.log(gaussian[1].diagonal()).sum()

    # A broad prior's draw can lie where the function is constant, so each center is optimized.
    optima = []
    for multiple in _INITIAL_CENTERS:
        starts = [(multiple * center, np.diag(scale * spread)) for scale in _INITIAL_SCALES]
        start = min(starts, key=compute_loss)
        if np.isfinite(compute_loss(start)):
            optima.append(_maximize_elbo(objective, state, *start)[:2])
    if not optima:
        raise ValueError(
            "The log density or its gradient is not finite at typical values of the sites of "
            "extra_predictor. Check the function's domain, and the scales of its priors."
        )
    return min(optima, key=compute_loss)


def _maximize_elbo(
    objective: _Objective, state: _EMSummary, center: np.ndarray, factor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Shift and rescale the Gaussian along the columns of `factor`. Also return the change."""
    if not center.size:
        return center, factor, 0.0

    def build_gaussian(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        loc, log_scale = np.split(parameters, 2)
        return center + factor @ loc, factor * np.exp(log_scale)

    initial_loss, _ = objective.evaluate(state, center, factor)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        _, log_scale = np.split(parameters, 2)
        with np.errstate(over="ignore", invalid="ignore"):
            potential, gradients = objective.evaluate(state, *build_gaussian(parameters))
        if potential == np.inf:  # L-BFGS backtracks from a finite loss, but stops at infinity
            return 1.0 + parameters @ parameters, 2 * parameters
        gradients = gradients @ factor
        scale_gradient = (gradients * objective.noise).mean(0) * np.exp(log_scale) - 1
        loss = potential - initial_loss - log_scale.sum()
        return loss, np.append(gradients.mean(0), scale_gradient)

    options = {"maxiter": _MAX_OPTIMIZER_ITERATIONS, "gtol": _TOLERANCE / 30}
    start = np.zeros(2 * center.size)
    parameters = optimize.minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", options=options
    ).x
    return *build_gaussian(parameters), float(np.abs(parameters).max())


def _adapt_to_curvature(
    objective: _Objective, state: _EMSummary, center: np.ndarray, factor: np.ndarray
) -> np.ndarray:
    """Return the factor whose covariance is the inverse of the potential's mean Hessian."""

    def compute_gradient(point: np.ndarray) -> np.ndarray:
        return objective.evaluate(state, point, factor)[1].mean(0) @ factor

    gradients = np.stack([compute_gradient(center + _DIFFERENCE_STEP * axis) for axis in factor.T])
    hessian = (gradients - compute_gradient(center)) / _DIFFERENCE_STEP
    if not np.isfinite(hessian).all():
        return factor
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    # A direction of negative curvature keeps its scale, or shrinks.
    curvatures = np.where(eigenvalues > 0, eigenvalues.clip(_MIN_CURVATURE), 1 - eigenvalues)
    adapted = factor @ eigenvectors / curvatures**0.5
    return adapted if np.isfinite(objective.evaluate(state, center, adapted)[0]) else factor
