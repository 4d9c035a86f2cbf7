"""`method="nuts"`: NumPyro's NUTS on the model function, preconditioned by EM's solution."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState

from gmgig_ppl import backend
from gmgig_ppl.backend import STATIC, Array, PyTree, Scalar, pytree_dataclass
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.engine import EngineInput
from gmgig_ppl.inference.log_density import ConditionedModel
from gmgig_ppl.inference.mcmc.chains import Draw, MarkovKernel
from gmgig_ppl.inference.mcmc.engine import MCMCEngine
from gmgig_ppl.inference.mcmc.initialization import disperse_start
from gmgig_ppl.inference.nonconjugate import list_nonconjugate_sites
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.reparameterization import (
    CoefficientTransform,
    apply_site_transforms,
    build_site_transforms,
    scale_features,
    transform_loadings,
)
from gmgig_ppl.inference.solvers.base import Solver
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.resolved import ResolvedModel

_INITIAL_STEP_SIZE = 0.1
_CONJUGATE_TARGET_ACCEPT_PROB = 0.9
# EM fits only a surrogate of a non-conjugate model, so its preconditioner is less accurate.
_NONCONJUGATE_TARGET_ACCEPT_PROB = 0.98
_VARIANCE_PROBE_COUNT = 64
# Few tasks leave the variances so uncertain that no fixed preconditioner fits their whole range. Up
# to these sizes, each gradient factorizes the conditional of the coefficients again.
_MAX_REFACTORIZED_TASK_COUNT = 10
_MAX_REFACTORIZATION_COST = 1e6


class Reparameterization:
    """The map from NUTS's coordinates to all latent sites. It does not change the posterior."""

    def __init__(self, model: ConditionedModel, em_result: EMResult) -> None:
        self.model = model
        self.em_result = em_result
        self.covariance_sites = model.model.random_covariance_sites
        self.site_transforms = build_site_transforms(
            model.model, em_result, self.covariance_sites, model.model.hyperpriors
        )
        self.solver_type = _select_refactorizing_solver(em_result)
        self.solver = (self.solver_type or em_result.problem.solver_type).from_precision(
            em_result.compute_precision(), em_result.coefficient_prior.transform
        )
        self.coefficient_transform = CoefficientTransform(
            em_result.coefficient_prior, self.solver, em_result.info.z
        )
        self.shapes = {name: transform.shape for name, transform in self.site_transforms.items()}
        self.shapes |= {"W": em_result.info.z.shape, "V": em_result.state.V.shape}

        # The posterior over the prior variance of each entry of z, by Monte Carlo.
        noise = np.random.default_rng(0).standard_normal((_VARIANCE_PROBE_COUNT, *self.shapes["W"]))
        ratios = (self.solver.apply_factor(noise) ** 2).mean(0).clip(0, 1)
        self.variance_ratios = ratios * (self.solver.transform.entry_scales > 0)

    def __call__(
        self, coordinates: dict[str, Array]
    ) -> tuple[dict[str, Array], Array, Array, Scalar]:
        """Return the sites that θ and C depend on, θ, C, and the log Jacobian determinant."""
        sites, site_log_det = apply_site_transforms(self.site_transforms, coordinates)
        covariances = self.model.evaluate_covariances(sites, self.covariance_sites)
        V, V_log_det = transform_loadings(self.em_result, coordinates["V"])
        prior = self.em_result.problem.prior
        prior = prior.with_hyperparameters({name: sites[name] for name in prior.hyperpriors})
        all_covariances = prior.complete_covariances(
            self.em_result.info.effective_covariances | covariances
        )
        if self.solver_type:
            # The prior SD of V follows Σ.
            reference = self.em_result.info.effective_covariances["Sigma"]
            ratios = all_covariances["Sigma"].diagonal() / reference.diagonal()
            V = prior.V0 + ratios[:, None] ** 0.5 * (V - prior.V0)
            V_log_det += prior.rank * jnp.log(ratios).sum() / 2
            transform = self._build_conditional_transform(
                self.solver_type, prior, all_covariances, V
            )
            theta, effects, coefficient_log_det = transform(coordinates["W"])
        elif prior.covariances["Omega"].selects_features:
            # These variances span orders of magnitude, over which `variance_ratios` would change.
            Omega = self.em_result.info.effective_covariances["Omega"]
            theta, effects, log_det = self._apply_partial_noncentering(
                prior, all_covariances | {"Omega": Omega}, V, coordinates["W"]
            )
            variances = all_covariances["Omega"].diagonal()
            theta, effects, feature_log_det = scale_features(
                self.em_result, variances, theta, effects
            )
            coefficient_log_det = log_det + feature_log_det
        else:
            theta, effects, coefficient_log_det = self._apply_partial_noncentering(
                prior, all_covariances, V, coordinates["W"]
            )
        theta, effects = self.em_result.shift_coefficients(theta, effects, sites)
        sites |= {site: covariance.to_array() for site, covariance in covariances.items()}
        if V.size:
            sites["V"] = V
        return sites, theta, effects, site_log_det + V_log_det + coefficient_log_det

    def _build_conditional_transform(
        self, solver_type: type[Solver], prior: Prior, covariances: dict[str, Covariance], V: Array
    ) -> CoefficientTransform:
        """Return the transform that standardizes the coefficients given all other sites."""
        problem = self.em_result.problem
        coefficient_prior = CoefficientPrior.from_covariances(prior, covariances, V)
        whitening = coefficient_prior.transform
        expansion = problem.likelihood.expand(
            self.em_result.state.auxiliary,
            coefficient_prior.mean,
            prior.get_residual_covariance(covariances),
        )
        solver = solver_type.from_precision(expansion.precision, whitening)
        mean = solver.compute_mean(whitening.apply_transpose(expansion.gradient))
        return CoefficientTransform(coefficient_prior, solver, mean)

    def _apply_partial_noncentering(
        self, prior: Prior, covariances: dict[str, Covariance], V: Array, coordinates: Array
    ) -> tuple[Array, Array, Array]:
        """Move each coefficient with its prior, in proportion to its variance ratio.

        A coefficient that the data determine is centered, and one that they do not is non-centered.
        This removes the funnels between the coefficients and their variances and V.
        """
        em_result = self.em_result
        theta, effects, log_det = self.coefficient_transform(coordinates)
        d = prior.task_count
        D = prior.shrunk_count
        log_sds = _compute_log_prior_sds(prior, covariances)
        reference_log_sds = _compute_log_prior_sds(
            em_result.prior, em_result.info.effective_covariances
        )
        log_scales = self.variance_ratios * (log_sds - reference_log_sds)
        new_effects = effects * jnp.exp(log_scales[d:])

        def move(reference_mean: Array, mean: Array, columns: slice) -> Array:
            deviations = (theta[:, columns] - reference_mean) * jnp.exp(log_scales[:d, columns])
            return (
                reference_mean
                + deviations
                + self.variance_ratios[:d, columns] * (mean - reference_mean)
            )

        def compute_intercept_mean(prior: Prior, effects: Array, W: Array) -> Array:
            known_mean = prior.loadings @ effects[: prior.loadings.shape[1]]
            slopes = np.zeros(D) if prior.intercept_slopes is None else prior.intercept_slopes
            return known_mean[:, -1:] + (W[:, :D] - known_mean[:, :D]) @ slopes[:, None]

        W = move(
            np.hstack([prior.loadings, em_result.state.V]) @ effects[:, :-1],
            jnp.hstack([prior.loadings, V]) @ new_effects[:, :-1],
            slice(-1),
        )
        intercepts = move(
            compute_intercept_mean(em_result.prior, effects, theta),
            compute_intercept_mean(prior, new_effects, W),
            slice(-1, None),
        )
        return jnp.hstack([W, intercepts]), new_effects, log_det + log_scales.sum()

    def compute_start_coordinates(self, factor: float) -> Array:
        """Return the coordinates of E[θ] with the tasks' prior variances times `factor`."""
        em_result = self.em_result
        problem = em_result.problem
        variables, z = disperse_start(em_result, factor, ("Sigma", *problem.prior.hyperpriors))
        _, coefficient_prior = variables.condition(problem.prior)
        reference = em_result.coefficient_prior
        change = coefficient_prior.compute_theta(z) - em_result.theta
        # The least-squares solution of A S u = change, in the metric of the likelihood's precision.
        precision = em_result.compute_precision()
        gradient = reference.transform.apply_transpose(
            (precision.get_task_blocks() @ change[..., None])[..., 0]
        )
        return self.solver.apply_factor_transpose(gradient)

    def compute_potential(self, coordinates: dict[str, Array]) -> Array:
        problem = self.em_result.problem
        sites, theta, effects, log_det = self(coordinates)
        sites |= problem.index.extract_latent_sites(problem.design, theta, effects)
        return -self.model.compute_log_density(sites) - log_det


def _select_refactorizing_solver(em_result: EMResult) -> type[Solver] | None:
    """Return the solver that each gradient runs, or None for a fixed preconditioner."""
    prior = em_result.problem.prior
    if not prior.hyperpriors or prior.task_count > _MAX_REFACTORIZED_TASK_COUNT:
        return None
    return em_result.select_smooth_solver(_MAX_REFACTORIZATION_COST)


def _compute_log_prior_sds(prior: Prior, covariances: dict[str, Covariance]) -> Array:
    """Return the log of the prior SD behind each entry of z, (d + Q, P), or 0 if it is unused."""
    D = prior.shrunk_count
    task_sds = covariances["Sigma"].diagonal()[:, None] ** 0.5 * np.ones(D)
    rows = [
        jnp.hstack([task_sds, prior.deviation_scale]),
        prior.build_effect_scale(prior.kappa2**0.5),
    ]
    sds = jnp.vstack(rows)
    feature_terms = prior.active_row_mask[:, None] * jnp.log(covariances["Omega"].diagonal()) / 2
    return jnp.log(jnp.where(sds > 0, sds, 1)) + jnp.pad(
        feature_terms, ((0, 0), (0, sds.shape[1] - D))
    )


@pytree_dataclass
class NUTSKernel(MarkovKernel):
    nuts: NUTS = field(metadata=STATIC)
    reparameterization: Reparameterization = field(metadata=STATIC)

    def step(self, state: HMCState) -> HMCState:
        return self.nuts.sample(state, (), {})

    def record(self, state: HMCState) -> Draw:
        sites, theta, effects, _ = self.reparameterization(state.z)
        sites |= self.reparameterization.em_result.problem.index.extract_sites(theta, effects)
        sample_stats = {
            "diverging": state.diverging,
            "energy": state.energy,
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
        }
        return Draw(sites | {"theta": theta}, sample_stats)


@dataclass(frozen=True, kw_only=True)
class NUTSEngine(MCMCEngine):
    name = "nuts"
    max_divergent_fraction = 0.0

    max_tree_depth: int = 10

    def validate_inputs(self, model: ResolvedModel, dataset: Dataset) -> None:
        super().validate_inputs(model, dataset)
        dataset.require_observations("NUTS")

    def init_chains(self, inputs: EngineInput, keys: Array) -> tuple[NUTSKernel, list[PyTree]]:
        model = ConditionedModel(inputs.model, inputs.dataset.require_observations("NUTS"))
        reparameterization = Reparameterization(model, inputs.em_result)
        default_accept_prob = _CONJUGATE_TARGET_ACCEPT_PROB
        spec = inputs.model.spec
        if list_nonconjugate_sites(spec) or spec.feature_cov.selects_features:
            default_accept_prob = _NONCONJUGATE_TARGET_ACCEPT_PROB
        nuts = NUTS(
            potential_fn=reparameterization.compute_potential,
            step_size=_INITIAL_STEP_SIZE,
            target_accept_prob=self.target_accept_prob or default_accept_prob,
            max_tree_depth=self.max_tree_depth,
        )

        def init_chain(key: Array, coordinates: dict[str, np.ndarray]) -> HMCState:
            return nuts.init(key, self.num_warmup, coordinates, (), {})

        compiled_init = backend.jit(init_chain, skip_optimization=True)
        rng = np.random.default_rng(inputs.seed)
        shapes = reparameterization.shapes
        states = []
        for key, factor in zip(keys, self.list_dispersion_factors(), strict=True):
            coordinates = {name: rng.uniform(-1, 1, shapes[name]) for name in shapes}
            if factor != 1:
                coordinates["W"] += reparameterization.compute_start_coordinates(factor)
            states.append(compiled_init(key, coordinates))
        return NUTSKernel(nuts, reparameterization), states
