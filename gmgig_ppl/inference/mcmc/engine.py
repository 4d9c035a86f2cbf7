"""What the Gibbs and NUTS engines have in common."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array, PyTree, pytree_dataclass
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.approximation import MIN_RESIDUAL_DOF, MCMCSamples
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.engine import Engine, EngineInput, validate_positive
from gmgig_ppl.inference.likelihood_sites import align_loadings
from gmgig_ppl.inference.mcmc.chains import Draw, MarkovKernel, MCMCConfig, run_chains
from gmgig_ppl.inference.mcmc.convergence import compute_max_rhat
from gmgig_ppl.inference.mcmc.initialization import DISPERSION_FACTORS
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    INTERCEPT_MULTIPLIER,
    RESIDUAL_MULTIPLIER,
)
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.row_factors import LOADINGS, ROW_FACTORS

MAX_RHAT = 1.05
# EM only initializes and preconditions a sampler, so it can stop early.
SAMPLER_EM_CONFIG = EMConfig(tolerance=1e-3)


@pytree_dataclass
class _WithoutRowFactors(MarkovKernel):
    """Does not record u, whose draws take memory in proportion to the number of rows."""

    kernel: MarkovKernel

    def step(self, state: PyTree) -> PyTree:
        return self.kernel.step(state)

    def record(self, state: PyTree) -> Draw:
        sites, sample_stats = self.kernel.record(state)
        return Draw({name: x for name, x in sites.items() if name != ROW_FACTORS}, sample_stats)


@dataclass(frozen=True, kw_only=True)
class MCMCEngine(MCMCConfig, Engine):
    # The fraction of divergent transitions up to which a run counts as converged.
    max_divergent_fraction: ClassVar[float]

    target_accept_prob: float | None = None
    # Whether the chains start far apart, the pooled and the per-task estimates among their starts.
    dispersed_start: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_accept_prob is not None:
            validate_positive("target_accept_prob", self.target_accept_prob)

    @property
    def em_config(self) -> EMConfig:
        return SAMPLER_EM_CONFIG

    def validate_inputs(self, model: ResolvedModel, dataset: Dataset) -> None:
        counts = model.count_site_elements()
        element_count = sum(counts[site] for site in counts if site not in self.summarize)
        limits.require_memory(
            element_count * self.num_chains * self.draw_count,
            "the draws",
            "Use thinning=, fewer draws or chains, or summarize=['Sigma', 'R'] to keep only the "
            "means of those sites.",
        )

    def list_dispersion_factors(self) -> list[float]:
        """Return the factor of the tasks' prior variances at the start of each chain."""
        return list(np.resize(DISPERSION_FACTORS if self.dispersed_start else 1.0, self.num_chains))

    @abstractmethod
    def init_chains(self, inputs: EngineInput, keys: Array) -> tuple[MarkovKernel, list[PyTree]]:
        """Return the kernel, and one initial state per key."""

    def run(self, inputs: EngineInput) -> tuple[MCMCSamples, Diagnostics]:
        keys = jax.random.split(jax.random.PRNGKey(inputs.seed), self.num_chains)
        kernel, states = self.init_chains(inputs, keys)
        report = inputs.progress.start_stage(self.name, self.step_count)
        sites, sample_stats = run_chains(_WithoutRowFactors(kernel), states, self, report)
        if not np.isfinite(sites["theta"]).all():
            raise FloatingPointError(
                "The sampler produced coefficients that are not finite. Check that the priors are "
                "proper."
            )
        approximation = build_mcmc_samples(inputs.em_result.problem, sites, self.summarize)
        return approximation, diagnose_chains(
            self.name, sites["theta"], sample_stats, self.max_divergent_fraction
        )


def build_mcmc_samples(
    problem: InferenceProblem, sites: dict[str, Array], summarize: Collection[str] = ()
) -> MCMCSamples:
    """Return the posterior of samples (chains, draws, ...), with "theta" instead of W and mu."""
    sites = {site: values for site, values in sites.items() if site != ROW_FACTORS}
    if LOADINGS in sites:
        sites[LOADINGS] = align_loadings(sites[LOADINGS])
    site_means = {"V": problem.prior.V0} | {site: x.mean((0, 1)) for site, x in sites.items()}
    theta = site_means.pop("theta")
    prior = problem.prior.with_hyperparameters(
        {name: site_means[name] for name in problem.prior.hyperpriors}
    )
    references = {site: covariance.reference for site, covariance in prior.covariances.items()}
    covariances = {
        site: covariance.from_array(site_means.pop(site)) if site in sites else covariance
        for site, covariance in references.items()
    }
    samples = {site: values for site, values in sites.items() if site not in summarize}
    residual_cov, residual_dof = _summarize_residuals(prior, covariances, samples)
    if (weights := samples.get(COVARIANCE_MULTIPLIERS["Sigma"])) is not None and "Omega" in samples:
        # Only Σ ⊗ Ω is identified. With these weights, the product of the means is its mean.
        Omega = np.tensordot(weights / weights.sum(), samples["Omega"])
        covariances["Omega"] = covariances["Omega"].from_array(Omega)
    return MCMCSamples(
        design=problem.design,
        index=problem.index,
        theta=theta,
        covariances=covariances | {"R": residual_cov},
        site_means=site_means,
        residual_dof=residual_dof,
        samples=samples,
    )


def diagnose_chains(
    method: str, theta: Array, sample_stats: dict[str, Array], max_divergent_fraction: float
) -> Diagnostics:
    """Return the convergence report of samples (chains, draws, d, P) of θ."""
    rhat = compute_max_rhat(theta)
    diverging = sample_stats["diverging"]
    has_diverged = diverging.mean() > max_divergent_fraction
    converged = bool(rhat < MAX_RHAT and not has_diverged)
    message = (
        f"{theta.shape[0]} chains of {theta.shape[1]} draws, R̂ {rhat:.3f}, "
        f"{diverging.sum()} divergences."
    )
    if not converged:
        options = "target_accept_prob" if has_diverged else "num_samples and num_warmup"
        message = f"The sampler did not converge: {message} Increase {options}."
    return Diagnostics(method, converged, message, sample_stats)


def _summarize_residuals(
    prior: Prior, means: dict[str, Covariance], samples: dict[str, Array]
) -> tuple[Covariance, Array]:
    """Return E[R] and the dof (d,) of its variances. `prior` has the hyperparameters' means."""
    site = prior.residual_site
    residual_cov = prior.get_residual_covariance(means)
    ratios: Array = np.ones((1, 1, prior.task_count))
    names = [RESIDUAL_MULTIPLIER] * (site != "R")
    if site in samples:
        ratios = means[site].from_array(samples[site]).diagonal() / means[site].diagonal()
    else:
        names.append(COVARIANCE_MULTIPLIERS[site])
    for name in samples.keys() & names:
        ratios = ratios * (samples[name] / samples[name].mean())[..., None]
    # The factors of a tied R are dependent, so the mean of their product needs a correction.
    residual_cov = residual_cov.scale_axes(ratios.mean((0, 1)) ** 0.5)
    if {INTERCEPT_MULTIPLIER, RESIDUAL_MULTIPLIER} <= samples.keys() and ratios.shape[1] > 1:
        # What R shares with the intercepts' variance does not change the spread of a prediction.
        centered = samples[INTERCEPT_MULTIPLIER] - samples[INTERCEPT_MULTIPLIER].mean()
        multipliers = samples[RESIDUAL_MULTIPLIER]
        slope = min((centered * multipliers).sum() / (centered**2).sum(), 0)
        adjusted = np.maximum(multipliers - slope * centered, np.quantile(multipliers, 0.1))
        ratios = ratios * (adjusted / multipliers)[..., None]
    # A gamma variable with `dof` degrees of freedom has variance / mean² = 2 / dof.
    relative_variance = (1 / ratios).var((0, 1)) / (1 / ratios).mean((0, 1)) ** 2
    dof = np.where(relative_variance > 0, 2 / (relative_variance + 1e-12), np.inf)
    return residual_cov, np.maximum(dof, MIN_RESIDUAL_DOF)
