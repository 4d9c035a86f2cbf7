"""`method="gibbs"`: blocked Gibbs sampling from the conditionals that EM uses."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gmgig_ppl.backend import STATIC, Array, PyTree, pytree_dataclass
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference import conditionals, nuts_transition
from gmgig_ppl.inference.conditionals import CoefficientPrior, DeviationMoments
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.engine import EngineInput
from gmgig_ppl.inference.extra_predictor.likelihood import ExtraPredictorLikelihood
from gmgig_ppl.inference.hyperparameter_conditionals import (
    compute_effect_likelihoods,
    get_transfer_powers,
)
from gmgig_ppl.inference.likelihoods.base import CoefficientConditional
from gmgig_ppl.inference.likelihoods.gaussian import GaussianLikelihood
from gmgig_ppl.inference.log_density import ConditionedModel, list_nonconjugate_covariances
from gmgig_ppl.inference.mcmc import hyperparameter_moves as moves
from gmgig_ppl.inference.mcmc.chains import Draw, MarkovKernel
from gmgig_ppl.inference.mcmc.coefficient_samplers import (
    CoefficientSampler,
    SamplerInput,
    get_estimated_sites,
    select_coefficient_sampler,
)
from gmgig_ppl.inference.mcmc.engine import MCMCEngine
from gmgig_ppl.inference.mcmc.factor_moves import FACTOR_SITES, RowFactors
from gmgig_ppl.inference.mcmc.feature_sweep import sweep_features
from gmgig_ppl.inference.mcmc.hyperparameter_moves import PriorVariables
from gmgig_ppl.inference.mcmc.initialization import disperse_start
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.reparameterization import (
    SiteTransform,
    apply_site_transforms,
    build_site_transforms,
)
from gmgig_ppl.inference.solvers.base import CovarianceTraces
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.covariance_priors import CenteredPrior, CovarianceStatistics, FixedCovariance
from gmgig_ppl.model.gig_kernel import GIGKernel
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    INTERCEPT_MULTIPLIER,
    INTERCEPT_SLOPES,
    RESIDUAL_MULTIPLIER,
)
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.row_factors import validate_rows

# High, because the conditional that a NUTS step targets changes in every sweep.
DEFAULT_TARGET_ACCEPT_PROB = 0.95
_KEY_NAMES = (
    *("next", "nonconjugate", "coefficients", "V", "Sigma", "Omega", "R"),
    *("noncentered", "slopes", "multipliers", "sigma", "transfer", "exchange"),
    *COVARIANCE_MULTIPLIERS.values(),
)


class ChainState(NamedTuple):
    variables: PriorVariables
    theta: Array
    effects: Array
    coordinates: dict[str, Array]  # of the sites in the `NonconjugateBlock`
    # Of that block, of the coefficients and of the non-centered move; None if it has no NUTS step.
    nuts_states: dict[str, NUTSState | None]
    iteration: Array
    key: Array
    factors: RowFactors | None = None

    @property
    def diverging(self) -> Array:
        flags = [state.diverging for state in self.nuts_states.values() if state is not None]
        return jnp.stack([jnp.zeros_like(self.iteration, bool), *flags]).any(0)


@dataclass(frozen=True, eq=False)
class NonconjugateBlock:
    """The sites that take a joint NUTS step on the NumPyro model's log density."""

    model: ConditionedModel
    covariance_sites: list[str]
    transforms: dict[str, SiteTransform]  # for their sites and multipliers, and the user's own
    em_result: EMResult


@pytree_dataclass
class GibbsKernel(MarkovKernel):
    """A sweep updates the non-conjugate sites, the coefficients, Ω, V, Σ, R and multipliers."""

    problem: InferenceProblem
    sampler: CoefficientSampler  # of θ, C and any row factors
    auxiliary: PyTree  # of the likelihood, from EM's solution
    num_warmup: Array
    target_accept_prob: Array
    conjugate_sites: tuple[str, ...] = field(metadata=STATIC)
    hyperparameter_sites: tuple[str, ...] = field(metadata=STATIC)  # outside `nonconjugate`
    nonconjugate: NonconjugateBlock | None = field(metadata=STATIC)

    @classmethod
    def from_em_result(
        cls,
        model: ResolvedModel,
        dataset: Dataset,
        em_result: EMResult,
        num_warmup: int,
        target_accept_prob: float = DEFAULT_TARGET_ACCEPT_PROB,
    ) -> Self:
        problem = em_result.problem
        if solution := em_result.extra_predictor:
            likelihood = ExtraPredictorLikelihood.from_solution(problem, solution, model.responses)
            problem = replace(problem, likelihood=likelihood)
        if model.residual_rank:
            validate_rows(dataset.require_observations("residual_rank > 0"))
        sampler = select_coefficient_sampler(em_result)
        has_conjugate_residuals = sampler.has_conjugate_residuals(problem.likelihood)
        sites = list_nonconjugate_covariances(
            model, problem, has_conjugate_residuals, sampling=True
        )
        multipliers = []
        if not has_conjugate_residuals:
            names = {RESIDUAL_MULTIPLIER, COVARIANCE_MULTIPLIERS[model.residual_site]}
            multipliers = [name for name in model.hyperpriors if name in names]
        block = None
        transforms = build_site_transforms(model, em_result, sites, multipliers)
        if transforms := {name: x for name, x in transforms.items() if name not in FACTOR_SITES}:
            observations = dataset.require_observations("A site that is not conjugate")
            conditioned = ConditionedModel(model, observations)
            block = NonconjugateBlock(conditioned, sites, transforms, em_result)
        return cls(
            problem=problem,
            sampler=sampler,
            auxiliary=em_result.state.auxiliary,
            num_warmup=np.array(num_warmup),
            target_accept_prob=np.array(target_accept_prob),
            conjugate_sites=tuple(s for s in model.random_covariance_sites if s not in sites),
            hyperparameter_sites=tuple(s for s in model.hyperpriors if s not in multipliers),
            nonconjugate=block,
        )

    def init(self, em_result: EMResult, key: Array, dispersion: float = 1.0) -> ChainState:
        """Return the state at EM's solution, with the tasks' prior variances times `dispersion`."""
        sites = (*self.conjugate_sites, *self.hyperparameter_sites)
        variables, z = disperse_start(em_result, dispersion, sites)
        _, coefficient_prior = variables.condition(self.problem.prior)
        transforms = self.nonconjugate.transforms if self.nonconjugate else {}
        coordinates: dict[str, Array] = {
            name: np.zeros(transform.shape) for name, transform in transforms.items()
        }
        shapes = moves.get_noncentered_shapes(self.problem.prior, self.hyperparameter_sites)
        sizes = {
            "nonconjugate": sum(values.size for values in coordinates.values()),
            "noncentered": sum(map(math.prod, shapes.values())),
        }
        nuts_states = {
            name: nuts_transition.init(size) if size else None for name, size in sizes.items()
        }
        factors = RowFactors.from_sites(get_estimated_sites(em_result))
        nuts_states["coefficients"] = self.sampler.init_nuts_state(
            self.problem.likelihood, z, factors
        )
        return ChainState(
            variables=variables,
            theta=coefficient_prior.compute_theta(z),
            effects=coefficient_prior.compute_effects(z),
            coordinates=coordinates,
            nuts_states=nuts_states,
            iteration=np.array(0),
            key=key,
            factors=factors,
        )

    def step(self, state: ChainState) -> ChainState:
        keys = dict(zip(_KEY_NAMES, jax.random.split(state.key, len(_KEY_NAMES)), strict=True))
        nuts_config = NUTSConfig(state.iteration, self.num_warmup, self.target_accept_prob)
        if self.nonconjugate:
            state = self._update_nonconjugate_sites(keys["nonconjugate"], state, nuts_config)
        state, residual_scatter = self._update_coefficients(keys, state, nuts_config)
        state = self._update_covariances(keys, state, residual_scatter)
        return state._replace(iteration=state.iteration + 1, key=keys["next"])

    def _update_coefficients(
        self, keys: dict[str, Array], state: ChainState, nuts_config: NUTSConfig
    ) -> tuple[ChainState, Covariance]:
        """Draw θ and C, move the hyperparameters given z, and draw γ. Also return the scatter."""
        variables = state.variables
        nuts_states = dict(state.nuts_states)
        prior, coefficient_prior = variables.condition(self.problem.prior)
        z = coefficient_prior.compute_z(prior, variables.V, state.theta, state.effects)
        likelihood = self.problem.likelihood.with_sites(self._get_nonconjugate_sites(state))
        has_both = {INTERCEPT_MULTIPLIER, RESIDUAL_MULTIPLIER} <= set(self.hyperparameter_sites)
        if has_both and prior.residual_site == "R" and isinstance(likelihood, GaussianLikelihood):
            # The draw below is exact, so it does not depend on the stale intercepts in z.
            variables = moves.exchange_residual_variance(
                keys["exchange"], self.problem.prior, likelihood, variables, state.theta, z
            )
            prior, coefficient_prior = variables.condition(self.problem.prior)
        conditional = CoefficientConditional(
            solver_type=self.problem.solver_type,
            coefficient_prior=coefficient_prior,
            residual_cov=prior.get_residual_covariance(variables.covariances),
            theta=state.theta,
            z=z,
            auxiliary=self.auxiliary,
        )
        inputs = SamplerInput(
            likelihood, conditional, state.factors, nuts_states["coefficients"], nuts_config
        )
        z, factors, completed, augmented, nuts_states["coefficients"] = self.sampler.sample(
            keys["coefficients"], inputs
        )
        if prior.covariances["Omega"].selects_features:
            sweep_key = jax.random.fold_in(keys["Omega"], 1)
            variables, z = sweep_features(sweep_key, self.problem.prior, augmented, variables, z)
        if (nuts_state := nuts_states["noncentered"]) is not None:
            variables, nuts_states["noncentered"] = moves.move_noncentered(
                keys["noncentered"],
                self.problem.prior,
                self.hyperparameter_sites,
                variables,
                z,
                completed.compute_log_likelihood,
                nuts_state,
                nuts_config,
            )
            prior, coefficient_prior = variables.condition(self.problem.prior)
        theta = coefficient_prior.compute_theta(z)
        if INTERCEPT_SLOPES in self.hyperparameter_sites:
            slopes = moves.draw_intercept_slopes(keys["slopes"], prior, coefficient_prior, z)
            hyperparameters = variables.hyperparameters | {INTERCEPT_SLOPES: slopes}
            variables = variables._replace(hyperparameters=hyperparameters)
        effects = coefficient_prior.compute_effects(z)
        state = state._replace(
            variables=variables,
            theta=theta,
            effects=effects,
            nuts_states=nuts_states,
            factors=factors,
        )
        return state, completed.compute_scatter(theta)

    def _update_covariances(
        self, keys: dict[str, Array], state: ChainState, residual_scatter: Covariance
    ) -> ChainState:
        """Draw Ω, V, Σ and R, and then the multipliers, given θ and C."""
        counts = self.problem.count_vectors()
        hyperparameters, covariances, V = state.variables
        covariances = dict(covariances)
        prior, coefficient_prior = state.variables.condition(self.problem.prior)
        statistics = {}

        def draw_covariances(scatters: dict[str, Covariance]) -> None:
            for site, scatter in scatters.items():
                statistics[site] = CovarianceStatistics(scatter, counts[site])
                if site in self.conjugate_sites:
                    covariances[site] = prior.covariances[site].draw(
                        keys[site], statistics[site], covariances[site]
                    )

        z = coefficient_prior.compute_z(prior, V, state.theta, state.effects)
        traces = CovarianceTraces.zeros(coefficient_prior.transform)
        scatter = conditionals.compute_feature_scatter(prior, coefficient_prior, z, traces.features)
        draw_covariances({"Omega": scatter})
        pending_sites = set(hyperparameters)
        feature_prior = prior.covariances["Omega"]
        name = COVARIANCE_MULTIPLIERS["Omega"]
        if name in pending_sites and isinstance(feature_prior, FixedCovariance):
            # The other multipliers' conditionals depend on this one, which is the scale of Ω.
            pending_sites.remove(name)
            kernel = feature_prior.compute_scale_likelihood(
                feature_prior.center, statistics["Omega"]
            )
            variables, _ = moves.draw_multipliers(
                keys[name], self.problem.prior, state.variables, {name: kernel}
            )
            hyperparameters = variables.hyperparameters
            covariances["Omega"] = variables.covariances["Omega"]

        # The definition of z depends on Ω, which has changed.
        coefficient_prior = CoefficientPrior.from_covariances(prior, covariances, V)
        z = coefficient_prior.compute_z(prior, V, state.theta, state.effects)
        moments = DeviationMoments.from_coefficients(coefficient_prior, V, z, traces)
        V_mean, V_factor = moments.compute_loading_conditional(prior)
        noise = jax.random.normal(keys["V"], V.shape)
        V = V_mean + (coefficient_prior.transform.task_factor @ noise) @ V_factor.T

        scatters = {"Sigma": moments.compute_task_scatter(prior, V)}
        draw_covariances(conditionals.add_residual_scatter(prior, scatters, residual_scatter))
        state = state._replace(variables=PriorVariables(hyperparameters, covariances, V))

        likelihoods = compute_effect_likelihoods(prior, coefficient_prior, z, traces)
        for site, covariance in prior.covariances.items():
            if (name := COVARIANCE_MULTIPLIERS[site]) in pending_sites:
                assert isinstance(covariance, CenteredPrior)
                likelihoods[name] = covariance.compute_scale_likelihood(
                    covariances[site], statistics[site], keys[name]
                )
        return self._update_multipliers(keys, state, likelihoods, statistics, residual_scatter)

    def _update_multipliers(
        self,
        keys: dict[str, Array],
        state: ChainState,
        likelihoods: dict[str, GIGKernel],
        statistics: dict[str, CovarianceStatistics],
        residual_scatter: Covariance,
    ) -> ChainState:
        prior = self.problem.prior
        variables = state.variables
        likelihoods = {
            name: x for name, x in likelihoods.items() if name in self.hyperparameter_sites
        }
        rates: dict[str, Array] = {}
        if likelihoods:
            variables, rates = moves.draw_multipliers(
                keys["multipliers"], prior, variables, likelihoods
            )
        if prior.residual_site == "Sigma" and RESIDUAL_MULTIPLIER in self.hyperparameter_sites:
            # σ² has its own draw, because a fixed Σ has just changed with its multiplier.
            conditioned = prior.with_hyperparameters(variables.hyperparameters)
            precision = conditioned.get_residual_covariance(variables.covariances).inverse()
            squared_norm = precision.trace_product(residual_scatter)
            likelihoods = {
                RESIDUAL_MULTIPLIER: GIGKernel.from_normals(squared_norm, self.problem.cell_count)
            }
            variables, residual_rates = moves.draw_multipliers(
                keys["sigma"], prior, variables, likelihoods
            )
            rates |= residual_rates
        powers = get_transfer_powers(prior)
        if not (powers and powers.keys() <= rates.keys()):
            return state._replace(variables=variables)
        variables, factor = moves.transfer_scale(
            keys["transfer"], prior, variables, rates, statistics["Omega"]
        )
        is_latent = np.arange(len(state.effects))[:, None] >= len(prior.effect_variance)
        effects = state.effects * jnp.where(is_latent, factor**-0.5, 1)
        return state._replace(variables=variables, effects=effects)

    def _update_nonconjugate_sites(
        self, key: Array, state: ChainState, nuts_config: NUTSConfig
    ) -> ChainState:
        block = self.nonconjugate
        nuts_state = state.nuts_states["nonconjugate"]
        assert block is not None
        assert nuts_state is not None
        problem = self.problem
        hyperparameters, covariances, V = state.variables
        other_sites = {
            "V": V,
            **hyperparameters,
            **(state.factors.to_sites() if state.factors else {}),
            **{site: covariances[site].to_array() for site in self.conjugate_sites},
        }
        # The step keeps these constant, so that the coefficients follow any extra predictor.
        shift = block.em_result.shift_coefficients
        unshifted = shift(state.theta, state.effects, self._get_nonconjugate_sites(state), -1)

        def compute_potential(coordinates: dict[str, Array]) -> Array:
            sites, log_det = apply_site_transforms(block.transforms, coordinates)
            sites |= problem.index.extract_latent_sites(problem.design, *shift(*unshifted, sites))
            return -block.model.compute_log_density(other_sites | sites) - log_det

        coordinates, nuts_state = nuts_transition.step(
            key, compute_potential, state.coordinates, nuts_state, nuts_config, adapt_mass=True
        )
        sites, _ = apply_site_transforms(block.transforms, coordinates)
        covariances = covariances | block.model.evaluate_covariances(sites, block.covariance_sites)
        hyperparameters = {name: sites.get(name, value) for name, value in hyperparameters.items()}
        prior = problem.prior.with_hyperparameters(hyperparameters)
        theta, effects = shift(*unshifted, sites)
        return state._replace(
            variables=PriorVariables(hyperparameters, prior.complete_covariances(covariances), V),
            theta=theta,
            effects=effects,
            coordinates=coordinates,
            nuts_states=state.nuts_states | {"nonconjugate": nuts_state},
        )

    def _get_nonconjugate_sites(self, state: ChainState) -> dict[str, Array]:
        if self.nonconjugate is None:
            return {}
        return apply_site_transforms(self.nonconjugate.transforms, state.coordinates)[0]

    def record(self, state: ChainState) -> Draw:
        nonconjugate_sites = self.nonconjugate.covariance_sites if self.nonconjugate else []
        sites = (
            self._get_nonconjugate_sites(state)
            | {"theta": state.theta}
            | state.variables.hyperparameters
        )
        for site in (*self.conjugate_sites, *nonconjugate_sites):
            sites[site] = state.variables.covariances[site].to_array()
        sites |= self.problem.index.extract_sites(state.theta, state.effects)
        if self.problem.prior.rank:
            sites["V"] = state.variables.V
        if state.factors:
            sites |= state.factors.to_sites()
        return Draw(sites, {"diverging": state.diverging})


@dataclass(frozen=True, kw_only=True)
class GibbsEngine(MCMCEngine):
    name = "gibbs"
    # Each NUTS step targets a new conditional, so a rare divergence cannot trap the chain.
    max_divergent_fraction = 0.005

    num_warmup: int = 200

    def init_chains(self, inputs: EngineInput, keys: Array) -> tuple[GibbsKernel, list[PyTree]]:
        kernel = GibbsKernel.from_em_result(
            inputs.model,
            inputs.dataset,
            inputs.em_result,
            self.num_warmup,
            self.target_accept_prob or DEFAULT_TARGET_ACCEPT_PROB,
        )
        starts = zip(keys, self.list_dispersion_factors(), strict=True)
        return kernel, [kernel.init(inputs.em_result, key, factor) for key, factor in starts]
