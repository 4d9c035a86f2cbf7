"""The Gibbs sampler's update of the coefficients and of any row factors, by kind of likelihood."""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gmgig_ppl.backend import STATIC, Array, pytree_dataclass
from gmgig_ppl.inference import nuts_transition
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.likelihoods.base import (
    CoefficientConditional,
    CompleteLikelihood,
    LikelihoodTerm,
)
from gmgig_ppl.inference.likelihoods.gaussian import PerTaskGaussianLikelihood
from gmgig_ppl.inference.likelihoods.gaussian_factors import GaussianFactorLikelihood
from gmgig_ppl.inference.likelihoods.row_factors import RowFactorLikelihood, RowFactorModel
from gmgig_ppl.inference.mcmc import factor_moves
from gmgig_ppl.inference.mcmc.cells import CellLikelihood, Cells, get_cells
from gmgig_ppl.inference.mcmc.factor_moves import RowFactors, multiply_vectors
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.inference.solvers.precision import BlockDiagonalPrecision
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.cell_families import CellGroup

# The least ratio of a coefficient's variance given the cells' latent variables to its variance
# without them. The autocorrelation of data augmentation is about 1 minus this ratio.
MIN_AUGMENTATION_EFFICIENCY = 0.55
# Its square is the autocorrelation that over-relaxation adds to the coefficients' squares.
_MAX_OVERRELAXATION = 0.6
# Of the central difference that gives a cell's curvature, in units of any residual scale.
_CURVATURE_STEP = 0.5
_ROW_LEAPFROG_STEP_COUNT = 4
_ROW_STEP_SIZE_RANGE = (0.1, 0.6)


class SamplerInput(NamedTuple):
    likelihood: LikelihoodTerm  # given the families' sites, but not given the row factors
    conditional: CoefficientConditional
    factors: RowFactors | None
    nuts_state: NUTSState | None
    nuts_config: NUTSConfig


class SamplerOutput(NamedTuple):
    z: Array
    factors: RowFactors | None
    likelihood: CompleteLikelihood  # given `factors`
    # The same, also given any latent variables of the cells. A later update that uses `likelihood`
    # invalidates their draw, so it must follow every update that uses this.
    augmented_likelihood: CompleteLikelihood
    nuts_state: NUTSState | None


class CoefficientSampler(ABC):
    """Subclasses are pytrees."""

    def has_conjugate_residuals(self, likelihood: LikelihoodTerm) -> bool:
        if cells := get_cells(likelihood):
            return cells.family.responses.is_gaussian
        return likelihood.has_conjugate_residuals(sampling=True)

    def init_nuts_state(
        self, likelihood: LikelihoodTerm, z: Array, factors: RowFactors | None
    ) -> NUTSState | None:
        """Return the state for `sample`, which is None if its draws are exact."""
        return None

    @abstractmethod
    def sample(self, key: Array, inputs: SamplerInput) -> SamplerOutput:
        """Apply a transition that leaves the conditional of z, u, Λ and τ invariant."""


@pytree_dataclass
class DirectSampler(CoefficientSampler):
    """The likelihood's own transition, for a model without row factors."""

    def init_nuts_state(
        self, likelihood: LikelihoodTerm, z: Array, factors: RowFactors | None
    ) -> NUTSState | None:
        return likelihood.init_nuts_state(z.size)

    def sample(self, key: Array, inputs: SamplerInput) -> SamplerOutput:
        z, completed, nuts_state = inputs.likelihood.sample_coefficients(
            key, inputs.conditional, inputs.nuts_state, inputs.nuts_config
        )
        return SamplerOutput(z, None, completed, completed, nuts_state)


@pytree_dataclass
class GaussianFactorSampler(CoefficientSampler):
    """Draws u, Λ and θ in turn, so that the precision of θ stays a Kronecker product."""

    def has_conjugate_residuals(self, likelihood: LikelihoodTerm) -> bool:
        return True

    def sample(self, key: Array, inputs: SamplerInput) -> SamplerOutput:
        likelihood, conditional, factors, _, nuts_config = inputs
        assert isinstance(likelihood, GaussianFactorLikelihood)
        assert factors is not None
        row_key, move_key, loading_key, coefficient_key = jax.random.split(key, 4)
        x = likelihood.x
        model = likelihood.factor_model
        precisions = 1 / conditional.residual_cov.diagonal()[:, None]
        is_used = model.frequencies[:, None] > 0

        weighted = precisions * factors.loadings
        linear = likelihood.y @ weighted - x @ (conditional.theta.T @ weighted)
        row_factor = factor_moves.factorize_rows(factors.loadings, precisions.T)
        row_factors = jnp.where(is_used[..., None], row_factor, np.eye(linear.shape[1]))
        factors = factors._replace(values=factor_moves.draw_normal(row_key, row_factors, linear))
        z, factors = _move_factors(move_key, inputs, x, factors)

        theta = conditional.coefficient_prior.compute_theta(z)
        values = is_used * factors.values
        factor = factors.factorize_loadings(model, precisions[..., None] * (values.T @ values))
        linear = precisions * (likelihood.y.T @ values - theta @ (x.T @ values))
        factors = factors._replace(loadings=factor_moves.draw_normal(loading_key, factor, linear))

        joint = likelihood.with_sites(factors.to_sites()).joint
        z, _, _ = joint.sample_coefficients(coefficient_key, conditional, None, nuts_config)
        return SamplerOutput(z, factors, joint, joint, None)


@pytree_dataclass
class AugmentationSampler(CoefficientSampler):
    """Draws the cells' latent variables, then u, and then θ and Λ jointly.

    The draw of z is over-relaxed (Adler, 1981): with the conditional N(m, SSᵀ), it is
    m − α(z − m) + √(1 − α²) S noise. That offsets the autocorrelation from the latent variables.
    """

    overrelaxation: Array  # α
    has_binary_weights: bool = field(metadata=STATIC)

    def sample(self, key: Array, inputs: SamplerInput) -> SamplerOutput:
        likelihood, conditional, factors, _, _ = inputs
        z = conditional.z
        prior = conditional.coefficient_prior
        cells = _require_cells(likelihood)
        cell_key, row_key, move_key, coefficient_key, loading_key = jax.random.split(key, 5)
        P = conditional.theta.shape[1]
        predictors = CellLikelihood(cells, factors).compute_predictors(conditional.theta)
        precision, linear = cells.sample_quadratic(
            cell_key, predictors, conditional.residual_cov, self.has_binary_weights
        )
        if factors:
            residuals = linear - precision * cells.compute_predictors(conditional.theta)
            row_factors = factor_moves.factorize_rows(factors.loadings, precision)
            values = factor_moves.draw_normal(row_key, row_factors, residuals @ factors.loadings)
            z, factors = _move_factors(move_key, inputs, cells.x, factors._replace(values=values))

        grams = cells.sum_grams(precision, factors)
        sums = cells.sum_rows(linear, factors)
        task_grams = grams[:, :P, :P]
        task_sums = sums[:, :P]
        if factors:
            factor, whitened = _eliminate_loadings(likelihood, factors, grams)
            task_grams = task_grams - whitened.mT @ whitened
            task_sums = task_sums - multiply_vectors((factor @ whitened).mT, sums[:, P:])
        gaussian = _build_gaussian(task_grams, task_sums, conditional.residual_cov)
        gradient = gaussian.compute_gradient(prior.mean, conditional.residual_cov)
        z = -self.overrelaxation * z + conditional.solver_type.sample(
            BlockDiagonalPrecision(task_grams),
            prior.transform,
            (1 + self.overrelaxation) * prior.transform.apply_transpose(gradient),
            (1 - self.overrelaxation**2) ** 0.5 * jax.random.normal(coefficient_key, z.shape),
        )
        if factors:
            theta = prior.compute_theta(z)
            loading_sums = sums[:, P:] - multiply_vectors(grams[:, P:, :P], theta)
            loadings = factor_moves.draw_normal(loading_key, factor, loading_sums)
            factors = factors._replace(loadings=loadings)
            task_sums = sums[:, :P] - multiply_vectors(grams[:, :P, P:], loadings)
            gaussian = _build_gaussian(grams[:, :P, :P], task_sums, conditional.residual_cov)
        return SamplerOutput(z, factors, CellLikelihood(cells, factors), gaussian, None)


@pytree_dataclass
class HamiltonianFactorSampler(CoefficientSampler):
    """Takes a Hamiltonian step on each row's u, and then one NUTS step on θ and Λ.

    Each is preconditioned by its conditional under Gaussian cells with constant precisions.
    """

    curvatures: Array  # (N, d): of the cells' log densities at EM's solution, times R

    def init_nuts_state(
        self, likelihood: LikelihoodTerm, z: Array, factors: RowFactors | None
    ) -> NUTSState:
        assert factors is not None
        return nuts_transition.init(z.size + factors.loadings.size)

    def sample(self, key: Array, inputs: SamplerInput) -> SamplerOutput:
        likelihood, conditional, old_factors, nuts_state, nuts_config = inputs
        assert old_factors is not None
        assert nuts_state is not None
        cells = _require_cells(likelihood)
        row_key, move_key, unused_key, nuts_key = jax.random.split(key, 4)
        prior = conditional.coefficient_prior
        P = conditional.theta.shape[1]
        precision = self.curvatures / conditional.residual_cov.diagonal()
        values = _step_rows(row_key, cells, conditional, old_factors, precision)
        z, factors = _move_factors(move_key, inputs, cells.x, old_factors._replace(values=values))

        grams = cells.sum_grams(precision, factors)
        factor, whitened = _eliminate_loadings(likelihood, factors, grams)
        solver = conditional.solver_type.from_precision(
            BlockDiagonalPrecision(grams[:, :P, :P] - whitened.mT @ whitened), prior.transform
        )
        unused_entries = jax.random.normal(unused_key, z.shape)
        start = jnp.where(prior.transform.entry_scales > 0, z, unused_entries)
        start_theta = prior.compute_theta(start)
        prior_variances = factors.compute_prior_variances(_get_factor_model(likelihood))

        def displace(displacements: tuple[Array, Array]) -> tuple[Array, Array, RowFactors]:
            z = start + solver.apply_factor(displacements[0])
            theta = prior.compute_theta(z)
            change = displacements[1] - multiply_vectors(whitened, theta - start_theta)
            loadings = factors.loadings + multiply_vectors(factor, change)
            return z, theta, factors._replace(loadings=loadings)

        def compute_potential(displacements: tuple[Array, Array]) -> Array:
            z, theta, moved = displace(displacements)
            squares = (z**2).sum() + (moved.loadings**2 / prior_variances).sum()
            complete = CellLikelihood(cells, moved)
            return squares / 2 - complete.compute_log_likelihood(theta, conditional.residual_cov)

        origin = (jnp.zeros_like(start), jnp.zeros_like(factors.loadings))
        displacements, nuts_state = nuts_transition.step(
            nuts_key, compute_potential, origin, nuts_state, nuts_config, adapt_mass=False
        )
        z, _, moved = displace(displacements)
        complete = CellLikelihood(cells, moved)
        return SamplerOutput(z, moved, complete, complete, nuts_state)


def _step_rows(
    key: Array,
    cells: Cells,
    conditional: CoefficientConditional,
    factors: RowFactors,
    precision: Array,
) -> Array:
    """Return u after a Hamiltonian step in each row, with its own step size and acceptance."""
    momentum_key, uniform_key = jax.random.split(key)
    row_factors = factor_moves.factorize_rows(factors.loadings, precision)
    predictors = cells.compute_predictors(conditional.theta)

    def compute_potentials(displacement: Array) -> tuple[Array, tuple[Array, Array]]:
        values = factors.values + multiply_vectors(row_factors, displacement)
        log_densities = cells.compute_log_densities(
            predictors + values @ factors.loadings.T, conditional.residual_cov
        )
        potentials = (values**2).sum(1) / 2 - log_densities.sum(1)
        return potentials.sum(), (potentials, values)

    # The first size is 0, so that the program has a single copy of the gradient.
    def take_leapfrog_step(carry: tuple, size: Array) -> tuple[tuple, tuple]:
        displacement, momentum, gradient = carry
        momentum = momentum - size / 2 * gradient
        displacement = displacement + size * momentum
        gradient, (potentials, values) = jax.grad(compute_potentials, has_aux=True)(displacement)
        momentum = momentum - size / 2 * gradient
        return (displacement, momentum, gradient), (potentials + (momentum**2).sum(1) / 2, values)

    momentum = jax.random.normal(momentum_key, factors.values.shape)
    uniforms = jax.random.uniform(uniform_key, (2, len(momentum), 1))
    smallest, largest = _ROW_STEP_SIZE_RANGE
    is_step = np.arange(_ROW_LEAPFROG_STEP_COUNT + 1)[:, None, None] > 0
    sizes = is_step * (smallest + (largest - smallest) * uniforms[0])
    zeros = jnp.zeros_like(momentum)
    _, (energies, values) = jax.lax.scan(take_leapfrog_step, (zeros, momentum, zeros), sizes)
    is_accepted = jnp.log(uniforms[1]) < (energies[0] - energies[-1])[:, None]
    return jnp.where(is_accepted, values[-1], factors.values)


def _move_factors(
    key: Array, inputs: SamplerInput, x: Array, factors: RowFactors
) -> tuple[Array, RowFactors]:
    """Apply the updates that leave every predictor constant. Return the new z and `factors`."""
    shift_key, scale_key = jax.random.split(key)
    model = _get_factor_model(inputs.likelihood)
    transform = inputs.conditional.coefficient_prior.transform
    z, factors = factor_moves.shift_factors(
        shift_key, model, x, transform, inputs.conditional.z, factors
    )
    return z, factor_moves.draw_scales(scale_key, model, factors)


def _eliminate_loadings(
    likelihood: LikelihoodTerm, factors: RowFactors, grams: Array
) -> tuple[Array, Array]:
    """Return a factor F of Cov(Λ[t] | θ), and Fᵀ times the precision between Λ[t] and θ[t]."""
    k = factors.rank
    factor = factors.factorize_loadings(_get_factor_model(likelihood), grams[:, -k:, -k:])
    return factor, factor.mT @ grams[:, -k:, :-k]


def _build_gaussian(
    grams: Array, sums: Array, residual_cov: Covariance
) -> PerTaskGaussianLikelihood:
    """Return Σₜ sums[t] · θ[t] − θ[t]ᵀ grams[t] θ[t] / 2, as a function of θ at this R only."""
    variances = residual_cov.diagonal()[:, None]
    zeros = np.zeros(len(sums))
    return PerTaskGaussianLikelihood(
        grams * variances[..., None], sums * variances, zeros, zeros, 0.0
    )


def _require_cells(likelihood: LikelihoodTerm) -> Cells:
    cells = get_cells(likelihood)
    assert cells is not None
    return cells


def _get_factor_model(likelihood: LikelihoodTerm) -> RowFactorModel:
    assert isinstance(likelihood, RowFactorLikelihood)
    return likelihood.factor_model


def get_estimated_sites(em_result: EMResult) -> dict[str, Array]:
    """Return EM's value of each of the likelihood's sites."""
    return {name: site.value for name, site in em_result.likelihood_estimates.sites.items()}


def select_coefficient_sampler(em_result: EMResult) -> CoefficientSampler:
    """Return the exact conditionals, unless a family has none or they would mix slowly."""
    likelihood = em_result.problem.likelihood
    if isinstance(likelihood, GaussianFactorLikelihood):
        return GaussianFactorSampler()
    if em_result.extra_predictor or not get_cells(likelihood):
        return DirectSampler()
    sites = get_estimated_sites(em_result)
    factors = RowFactors.from_sites(sites)
    family_sites = {name: sites[name] for name in sites.keys() - set(factor_moves.FACTOR_SITES)}
    cells = _require_cells(likelihood.with_sites(family_sites))
    eta = CellLikelihood(cells, factors).compute_predictors(em_result.theta) + cells.data.offset
    has_augmentation = all(cells.list_augmentations(cells.bind(em_result.residual_cov)))
    if not (has_augmentation or factors):
        return DirectSampler()
    curvatures = _compute_curvatures(cells, eta, em_result.residual_cov)
    if has_augmentation:
        efficiency = _estimate_efficiency(em_result, cells, eta, curvatures)
        if efficiency >= MIN_AUGMENTATION_EFFICIENCY:
            overrelaxation = np.array(np.clip(1 / efficiency - 1, 0, _MAX_OVERRELAXATION))
            return AugmentationSampler(overrelaxation, bool(np.isin(cells.weights, (0, 1)).all()))
    if not factors:
        return DirectSampler()
    return HamiltonianFactorSampler(curvatures * em_result.residual_cov.diagonal())


def _compute_curvatures(cells: Cells, eta: Array, residual_cov: Covariance) -> Array:
    """Return the negative second derivative of each cell's weighted log density, or else 0."""

    def differentiate(group: CellGroup, y: Array, eta: Array) -> Array:
        step = _CURVATURE_STEP * (group.scale if group.family.has_scale else 1)
        below = group.compute_derivatives(y, eta - step).eta_gradient
        above = group.compute_derivatives(y, eta + step).eta_gradient
        return np.asarray(below - above) / (2 * step)

    eta = np.where(cells.weights > 0, eta, cells.data.offset)
    curvatures = cells.bind(residual_cov).map_groups(differentiate, cells.data.y, eta)
    return np.where(cells.weights > 0, cells.weights * curvatures, 0).clip(0)


def _estimate_efficiency(em_result: EMResult, cells: Cells, eta: Array, curvatures: Array) -> float:
    """Return the least ratio of a coefficient's variances with and without augmentation."""
    families = cells.bind(em_result.residual_cov)
    parts = [
        augmentation.compute_mean_precision(group.take(eta), group.take(cells.weights))
        for group, augmentation in zip(
            families.groups, cells.list_augmentations(families), strict=True
        )
        if augmentation
    ]

    def compute_variances(precision: Array) -> Array:
        solver = em_result.problem.solver_type.from_precision(
            BlockDiagonalPrecision(cells.sum_grams(precision, None)),
            em_result.coefficient_prior.transform,
        )
        return solver.get_task_covariances().diagonal(0, 1, 2)

    augmented = compute_variances(families.merge(parts))
    marginal = compute_variances(curvatures)
    return float(np.min(augmented[marginal > 0] / marginal[marginal > 0], initial=1))
