"""`method="svi"`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers, optim
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState

from gmgig_ppl import backend
from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.approximation import VariationalPosterior
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.em.optimization import EMConfig, fit_em
from gmgig_ppl.inference.engine import Engine, EngineInput, validate_positive
from gmgig_ppl.inference.laplace import has_laplace_parameters
from gmgig_ppl.inference.log_density import ConditionedModel
from gmgig_ppl.inference.progress import ProgressCallback, run_in_chunks
from gmgig_ppl.inference.reparameterization import transform_loadings
from gmgig_ppl.inference.svi.guide import PreconditionedGuide, get_initial_em_config
from gmgig_ppl.inference.variational_posterior import GuideSummary, build_variational_posterior
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.row_factors import LOADINGS, ROW_FACTORS

_CHUNK_SIZE = 50
# SVI has converged if its means move by less than this many posterior SDs between the last two
# quarters of at least `_MIN_STEP_COUNT` steps, most of which have a finite loss.
_MAX_DRIFT = 0.25
_MIN_STEP_COUNT = 200
_MIN_FINITE_FRACTION = 0.9
_SAMPLE_ELEMENTS = 2e7
_SAMPLE_COUNT_RANGE = (20, 2000)


class _OptimizationResult(NamedTuple):
    params: dict[str, Array]  # averaged over the second half of the steps
    drift: float  # infinite if it cannot be assessed
    elbo: np.ndarray


@dataclass(frozen=True, kw_only=True)
class SVIEngine(Engine):
    name = "svi"

    num_steps: int = 3000
    learning_rate: float = 0.05
    warm_start: bool = True

    def __post_init__(self) -> None:
        validate_positive("num_steps", self.num_steps)
        validate_positive("learning_rate", self.learning_rate)

    @property
    def em_config(self) -> EMConfig:
        return get_initial_em_config(self.warm_start)

    def validate_inputs(self, model: ResolvedModel, dataset: Dataset) -> None:
        dataset.require_observations("SVI")

    def run(self, inputs: EngineInput) -> tuple[VariationalPosterior, Diagnostics]:
        model = ConditionedModel(inputs.model, inputs.dataset.require_observations("SVI"))
        guide = PreconditionedGuide(model.model, inputs.em_result, self.warm_start)
        optimization_key, sample_key = jax.random.split(jax.random.key(inputs.seed))
        report = inputs.progress.start_stage("SVI", self.num_steps)
        params, drift, elbo = self._optimize(model, guide, optimization_key, report)

        converged = bool(drift < _MAX_DRIFT)
        message = f"SVI converged in {len(elbo)} steps."
        if not converged:
            message = (
                f"SVI did not converge in {len(elbo)} steps: its means moved by {drift:.2g} "
                "posterior SDs between the last two quarters. Increase num_steps."
            )
        diagnostics = Diagnostics(self.name, converged, message, partial_elbo=elbo)
        return _build_posterior(model, guide, params, sample_key), diagnostics

    def _optimize(
        self,
        model: ConditionedModel,
        guide: PreconditionedGuide,
        key: Array,
        report: ProgressCallback,
    ) -> _OptimizationResult:
        """Run Adam, with a learning rate that falls tenfold over the first half of the steps."""

        def get_learning_rate(step: Array) -> Array:
            return self.learning_rate * 0.1 ** jnp.minimum(2 * step / self.num_steps, 1)

        svi = SVI(model, guide, optim.Adam(get_learning_rate, b2=0.99), Trace_ELBO())
        chunk_size = int(min(_CHUNK_SIZE, -(-self.num_steps // 4)))
        chunks_per_quarter = int(-(-self.num_steps // (4 * chunk_size)))

        def take_step(state: SVIState, _: None) -> tuple[SVIState, tuple]:
            state, loss = svi.stable_update(state)
            return state, (loss, svi.get_params(state))

        @backend.jit
        def take_steps(state: SVIState) -> tuple[SVIState, Array, dict[str, Array]]:
            state, (losses, params) = jax.lax.scan(take_step, state, length=chunk_size)
            return state, losses, jax.tree.map(lambda values: values.mean(0), params)

        state = backend.jit(svi.init, skip_optimization=True)(key)
        losses = []
        quarter_means: list[dict[str, Array]] = [{} for _ in range(4)]

        def run_chunk(start: int, step_count: int) -> None:
            nonlocal state
            state, chunk_losses, chunk_means = take_steps(state)
            losses.append(np.asarray(chunk_losses))
            means = quarter_means[start // (chunk_size * chunks_per_quarter)]
            for name, value in jax.device_get(chunk_means).items():
                means[name] = means.get(name, 0.0) + value / chunks_per_quarter

        step_count = 4 * chunks_per_quarter * chunk_size
        run_in_chunks(
            run_chunk, step_count, report, min_chunk_size=chunk_size, max_chunk_size=chunk_size
        )
        elbo = -np.concatenate(losses)
        third, fourth = quarter_means[2:]
        drift = np.inf
        finite_fraction = np.isfinite(elbo[len(elbo) // 2 :]).mean()
        if finite_fraction > _MIN_FINITE_FRACTION and len(elbo) >= _MIN_STEP_COUNT:
            changes = [fourth[name] - third[name] for name in fourth if name.endswith("_loc")]
            drift = max(np.sqrt(np.mean(change**2)) for change in changes)
        params = {name: (third[name] + fourth[name]) / 2 for name in fourth}
        return _OptimizationResult(params, drift, elbo)


def _build_posterior(
    model: ConditionedModel, guide: PreconditionedGuide, params: dict[str, Array], key: Array
) -> VariationalPosterior:
    em_result = guide.em_result
    problem = em_result.problem
    samples = _sample_non_gaussian_sites(model, guide, params, key)
    solution = em_result.extra_predictor
    extra_sites = {name: samples.pop(name) for name in (solution.sites.shapes if solution else ())}
    site_means = {site: values.mean(0) for site, values in samples.items()}
    for name, estimate in em_result.likelihood_estimates.sites.items():
        if estimate.is_positive:
            # The posterior of this site is log-normal, with this value as its median.
            site_means[name] = np.exp(np.log(samples[name]).mean(0))
    if LOADINGS in guide.site_transforms:
        site_means[LOADINGS], _ = guide.site_transforms[LOADINGS](params[f"{LOADINGS}_loc"])
        site_means[LOADINGS] = np.asarray(site_means[LOADINGS])
    covariances = dict(em_result.info.effective_covariances)
    for site in model.model.random_covariance_sites:
        covariances[site] = covariances[site].from_array(site_means.pop(site))
    V_coordinates = params.get("V_loc", np.zeros_like(em_result.state.V))
    site_means["V"], _ = transform_loadings(em_result, V_coordinates)

    z = guide.coefficient_transform.compute_z(params["W_loc"])
    theta = em_result.coefficient_prior.compute_theta(z)
    effects = em_result.coefficient_prior.compute_effects(z)
    coupled = None
    if solution:
        coupled, mean_change = solution.couple_samples(extra_sites)
        site_means |= {name: values.mean(0) for name, values in coupled.sites.items()}
        theta = theta + mean_change[: len(theta)]
        effects = effects + mean_change[len(theta) :]

    family = model.model.family
    needs_optimum = has_laplace_parameters(em_result) or not family.is_gaussian
    if family.latent_sites or (needs_optimum and not guide.warm_start):
        # The intervals need the curvatures at SVI's solution, not at its start.
        likelihood = problem.likelihood.with_sites({x: site_means[x] for x in family.latent_sites})
        em_result = fit_em(replace(problem, likelihood=likelihood), EMConfig())
        site_means.pop(LOADINGS, None)  # whose rotation may differ from that of this solution
    # The guide's hyperparameters are too narrow, so the Laplace approximation replaces them. The
    # covariances move to its mode, along with the multipliers that they depend on.
    for site, name in COVARIANCE_MULTIPLIERS.items():
        if name in samples and site in covariances:
            ratio = em_result.hyperparameters[name] / samples[name].mean()
            covariances[site] = covariances[site].scale(ratio)
            if site in samples:
                samples[site] = ratio * samples[site]
            else:
                covariances[site] = em_result.info.effective_covariances[site]
    residual_site = problem.prior.residual_site
    is_residual_random = residual_site in samples
    summary = GuideSummary(
        theta=theta,
        effects=effects,
        covariances=covariances,
        site_means=site_means,
        auxiliary=em_result.state.auxiliary,
        residual_dof=problem.count_vectors()[residual_site] + 2.0 if is_residual_random else np.inf,
        covariance_factors={},
        site_samples=samples,
    )
    return replace(build_variational_posterior(em_result, summary), coupled=coupled)


def _sample_non_gaussian_sites(
    model: ConditionedModel, guide: PreconditionedGuide, params: dict[str, Array], key: Array
) -> dict[str, Array]:
    """Return samples from the guide of the covariances and of any extra sites."""

    def sample_once(key: Array) -> dict[str, Array]:
        sites = handlers.seed(handlers.substitute(guide, params), key)()
        covariances = model.evaluate_covariances(sites, model.model.random_covariance_sites)
        extra_sites = {
            name: sites[name]
            for name in guide.site_transforms
            if name not in (LOADINGS, ROW_FACTORS)
        }
        return extra_sites | {site: value.to_array() for site, value in covariances.items()}

    covariances = guide.em_result.info.effective_covariances.values()
    element_count = sum(covariance.to_array().size for covariance in covariances)
    if guide.em_result.extra_predictor:
        element_count += guide.em_result.info.z.size
    count = int(np.clip(_SAMPLE_ELEMENTS // element_count, *_SAMPLE_COUNT_RANGE))

    def sample_all(key: Array) -> dict[str, Array]:
        return jax.lax.map(sample_once, jax.random.split(key, count))

    return jax.device_get(backend.jit(sample_all, skip_optimization=True)(key))
