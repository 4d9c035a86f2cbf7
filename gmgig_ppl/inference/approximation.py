"""What an engine returns: moments and samples of the posterior behind one interface, in NumPy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference.coefficient_index import CoefficientIndex
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import LoadingConditional
from gmgig_ppl.inference.solvers.base import Solver, SolverStructure
from gmgig_ppl.inference.solvers.low_rank_factor import LowRankUpdateFactor
from gmgig_ppl.inference.solvers.precision import BlockDiagonalPrecision, LikelihoodPrecision
from gmgig_ppl.inference.solvers.selection import select_solver
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Factor, LowRankPlusDiagonal
from gmgig_ppl.model.covariance_priors import ConjugatePrior
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    LATENT_MULTIPLIER,
    RESIDUAL_MULTIPLIER,
    get_multiplier,
)
from gmgig_ppl.model.row_factors import LOADINGS

# A Student t predictive distribution needs more than 2 degrees of freedom to have a variance.
MIN_RESIDUAL_DOF = 3
DEFAULT_SAMPLE_COUNT = 1000
# Independent samples are arranged as this many chains, where their number allows, for ArviZ.
_PSEUDO_CHAIN_COUNT = 4
_EFFECT_SAMPLE_ELEMENTS = 2e6
_EFFECT_SAMPLE_COUNT_RANGE = (32, 2000)
_CHUNK_ELEMENTS = 2**22


class CoupledSamples(NamedTuple):
    """S samples of an extra predictor's sites, and of the coefficients' response to them."""

    sites: dict[str, Array]  # (S, ...)
    deviations: Array  # (S, d + Q, P): of the rows [θ; C] from their mean


class LoadingSummary(NamedTuple):
    """The posterior moments of each task's loadings on k row factors."""

    mean: Array  # (d, k)
    covariance: Array  # (d, k, k)
    cross: Array  # (d, k, P): the covariance with the task's θ

    @property
    def factor_variances(self) -> Array:
        """The diagonal of E[ΛΛᵀ], (d,): the variance that the factors add to each predictor."""
        return (self.mean**2 + self.covariance.diagonal(0, 1, 2)).sum(1)


@dataclass(frozen=True, eq=False)
class PosteriorApproximation(ABC):
    """A task's predictor at a row x (P,), from `design.transform_features`, is θ[t] · x."""

    design: DesignTransform
    index: CoefficientIndex
    theta: Array  # E[θ], (d, P)
    covariances: dict[str, Covariance]  # E[Σ], E[Ω] and E[R], also where they are fixed or tied
    site_means: dict[str, Array]  # of every other site but W and mu. V is present even at rank 0.
    residual_dof: Array  # (d,): the dof of an inverse gamma that approximates each variance in R

    def condition_on_hyperparameters(self) -> Self:
        """Return the approximation without their effect on E[θ], if it can separate that."""
        return self

    @abstractmethod
    def get_task_covariance(self, task: int) -> Array:
        """Return Cov(θ[task]), (P, P)."""

    @abstractmethod
    def compute_predictor_variance(self, x: Array) -> Array:
        """Return the variance of each task's predictor, (n, d), for x (n, P)."""

    @abstractmethod
    def compute_predictor_covariance(self, x: Array) -> Array:
        """Return the covariance between the tasks' predictors, (n, d, d), for x (n, 1 or d, P)."""

    @abstractmethod
    def compute_combination_variance(self, theta_weights: Array, effect_weights: Array) -> float:
        """Return the variance of the weighted sum of all entries of θ (d, P) and of C (Q, P)."""

    @abstractmethod
    def summarize_row_loadings(self) -> LoadingSummary:
        """Return the moments of Λ, if the model has row factors."""

    @abstractmethod
    def compute_loading_moments(self, kappa2: Array) -> tuple[Array, Scalar]:
        """Return F (d, any) and c such that E[V diag(κ₂) Vᵀ] = F Fᵀ + c E[Σ]."""

    @property
    @abstractmethod
    def effect_samples(self) -> Array:
        """Samples of the effects C, (n, Q, P)."""

    @abstractmethod
    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        """Return samples (chains, draws, ...) by site, with "theta" instead of W and mu.

        With `sample_count=None`, a sampler returns its chains unchanged.
        """

    @abstractmethod
    def sample_variance_sites(self, sample_count: int) -> dict[str, Array]:
        """Return samples (n, ...) of C, Ω, the hyperparameters and the diagonals of Σ and R.

        n may differ from `sample_count`. A site that is fixed or summarized is omitted.
        """

    @abstractmethod
    def get_coupled_samples(self, names: list[str]) -> CoupledSamples:
        """Return the samples of these sites, in the order of `effect_samples`.

        The sample covariance of the deviations is part of Cov(θ), and the rest is independent of
        the sites.
        """

    @abstractmethod
    def count_sample_elements(self) -> int:
        """Return the number of array elements that `sample` needs per sample."""


@dataclass(frozen=True, eq=False)
class LinearGaussianModel:
    """A Gaussian prior and a likelihood precision, which together determine Cov(θ, C).

    The other fields than `precision` are a `WhiteningTransform`, with covariances for its factors.
    """

    task_cov: Covariance
    feature_cov: Covariance
    deviation_scale: Array
    loadings: Array
    effect_scale: Array
    precision: LikelihoodPrecision
    intercept_slopes: Array | None = None
    population_count: int = 0

    def _factorize_feature_covariance(self) -> Factor:
        if self.precision.design_rank and isinstance(self.feature_cov, LowRankPlusDiagonal):
            return LowRankUpdateFactor.from_covariance(self.feature_cov)
        return self.feature_cov.cholesky()

    @cached_property
    def solver(self) -> Solver:
        transform = WhiteningTransform(
            self.task_cov.cholesky(),
            self._factorize_feature_covariance(),
            self.deviation_scale,
            self.loadings,
            self.effect_scale,
            self.intercept_slopes,
            self.population_count,
        )
        structure = SolverStructure(
            *transform.sizes,
            has_shared_design=self.precision.has_shared_design,
            couples_tasks=self.precision.couples_tasks or not self.task_cov.is_diagonal,
            has_independent_effects=bool(self.effect_scale[:, self.feature_cov.size :].any()),
            design_rank=self.precision.design_rank,
        )
        return select_solver(structure).from_precision(self.precision, transform)


@dataclass(frozen=True, eq=False)
class VariationalPosterior(PosteriorApproximation):
    """A Gaussian over θ and C, and independent factors for V and for each other site."""

    gaussian: LinearGaussianModel
    # (n, d + Q, P): a factor of the covariance that the hyperparameters add to the rows [θ; C].
    low_rank_factor: Array
    V_cov: Array  # (K, K): q(V) = N(E[V], Σ ⊗ V_cov)
    # Both hold a covariance that has a multiplier as its ratio to that multiplier.
    covariance_factors: dict[str, ConjugatePrior]  # q(G), where it has a closed form
    site_samples: dict[str, Array]  # (n, ...): of the sites with no such factor
    coupled: CoupledSamples | None = None  # of any extra predictor
    row_loadings: LoadingConditional | None = None  # Λ

    def summarize_row_loadings(self) -> LoadingSummary:
        assert self.row_loadings is not None
        _, gain, factor = self.row_loadings
        cross = gain
        if gain.any():
            cross = gain @ self.gaussian.solver.get_task_covariances()
        return LoadingSummary(
            self.site_means[LOADINGS], factor @ factor.mT + cross @ gain.mT, cross
        )

    def condition_on_hyperparameters(self) -> Self:
        return replace(self, low_rank_factor=self.low_rank_factor[:0])

    def get_coupled_samples(self, names: list[str]) -> CoupledSamples:
        assert self.coupled is not None
        return self.coupled

    @cached_property
    def _total_factor(self) -> Array:
        """`low_rank_factor`, and a factor of the covariance that the coupled sites add."""
        if self.coupled is None:
            return self.low_rank_factor
        deviations = self.coupled.deviations
        S = len(deviations)
        triangular = np.asarray(np.linalg.qr(deviations.reshape(S, -1), "r"))
        factor = triangular.reshape(-1, *deviations.shape[1:])
        return np.concatenate([self.low_rank_factor, factor / (S - 1) ** 0.5])

    @property
    def _theta_factor(self) -> Array:
        return self._total_factor[:, : len(self.theta)]

    def get_task_covariance(self, task: int) -> Array:
        factor = self._theta_factor[:, task]
        return (
            self.gaussian.solver.get_task_covariances(slice(task, task + 1))[0] + factor.T @ factor
        )

    def compute_predictor_variance(self, x: Array) -> Array:
        variance = self.gaussian.solver.compute_predictor_variance(x)
        for component in self._theta_factor:
            variance += (x @ component.T) ** 2
        return variance

    def compute_predictor_covariance(self, x: Array) -> Array:
        factors = (x.swapaxes(0, 1) @ self._theta_factor.transpose(1, 2, 0)).swapaxes(0, 1)
        return self.gaussian.solver.compute_predictor_covariance(x) + factors @ factors.mT

    def compute_combination_variance(self, theta_weights: Array, effect_weights: Array) -> float:
        solver = self.gaussian.solver
        gradient = np.array(solver.transform.apply_transpose(theta_weights))
        gradient[len(theta_weights) :] += solver.transform.apply_transpose_to_effects(
            effect_weights
        )
        low_rank = np.tensordot(self._total_factor, np.vstack([theta_weights, effect_weights]))
        return float((solver.apply_factor_transpose(gradient) ** 2).sum() + low_rank @ low_rank)

    def compute_loading_moments(self, kappa2: Array) -> tuple[Array, Scalar]:
        kappa2 = kappa2 * get_multiplier(self.site_means, LATENT_MULTIPLIER)
        return self.site_means["V"] * kappa2**0.5, kappa2 @ self.V_cov.diagonal()

    def count_sample_elements(self) -> int:
        z_size = self.theta.size + self.index.effect_count * self.index.column_count
        factors = self.covariance_factors.values()
        factor_size = sum(factor.reference.to_array().size for factor in factors)
        sample_size = sum(np.size(samples[0]) for samples in self.site_samples.values())
        sample_size += 3 * np.size(self.site_means.get(LOADINGS, ()))
        return 3 * z_size + factor_size + sample_size  # the noise, z and the result

    def _sample_coefficients(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        solver = self.gaussian.solver
        d, Q, _, P = solver.transform.sizes
        z = solver.apply_factor(rng.standard_normal((count, d + Q, P)))
        weights = rng.standard_normal((count, len(self.low_rank_factor)))
        low_rank = np.tensordot(weights, self.low_rank_factor, 1)
        effects = self.index.assemble_effects(self.site_means) + solver.transform.apply_to_effects(
            z
        )
        return self.theta + solver.transform.apply(z) + low_rank[:, :d], effects + low_rank[:, d:]

    @cached_property
    def effect_samples(self) -> Array:
        count = np.clip(_EFFECT_SAMPLE_ELEMENTS // self.theta.size, *_EFFECT_SAMPLE_COUNT_RANGE)
        if self.coupled is None:
            return self._sample_coefficients(np.random.default_rng(0), int(count))[1]
        deviations = self.coupled.deviations[:, len(self.theta) :]
        return self._sample_coefficients(np.random.default_rng(0), len(deviations))[1] + deviations

    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        count = sample_count or DEFAULT_SAMPLE_COUNT
        rng = np.random.default_rng(seed)
        theta, effects = self._sample_coefficients(rng, count)
        sites = {
            site: factor.sample(rng, count) for site, factor in self.covariance_factors.items()
        }
        if self.V_cov.size:
            V = self.site_means["V"]
            noise = rng.standard_normal((count, *V.shape)) @ np.linalg.cholesky(self.V_cov).T
            sites["V"] = V + self.covariances["Sigma"].cholesky() @ noise
        sites = _apply_multipliers(sites | self._select_site_samples(rng, count))
        if RESIDUAL_MULTIPLIER in sites and "R" in sites:
            theta = self._couple_with_residual_variances(theta, sites["R"])
        if self.coupled:
            selected = np.resize(rng.permutation(len(self.coupled.deviations)), count)
            sites |= {name: samples[selected] for name, samples in self.coupled.sites.items()}
            theta = theta + self.coupled.deviations[selected, : len(self.theta)]
            effects = effects + self.coupled.deviations[selected, len(self.theta) :]
        if loadings := self.row_loadings:
            noise = rng.standard_normal((count, *loadings.mean_at_zero.shape, 1))
            sites[LOADINGS] = loadings.compute_mean(theta) + (loadings.factor @ noise)[..., 0]
        sites = self.index.extract_sites(theta, effects) | {"theta": theta} | sites
        return {site: arrange_as_chains(samples) for site, samples in sites.items()}

    def sample_variance_sites(self, sample_count: int) -> dict[str, Array]:
        rng = np.random.default_rng(0)
        effects = np.resize(self.effect_samples, (sample_count, *self.effect_samples.shape[1:]))
        sites = _take_diagonals(self._select_site_samples(rng, sample_count))
        for site, factor in self.covariance_factors.items():
            sample = factor.sample if site == "Omega" else factor.sample_variances
            sites[site] = sample(rng, sample_count)
        return _apply_multipliers(sites) | self.index.extract_effect_sites(effects)

    def _select_site_samples(self, rng: np.random.Generator, count: int) -> dict[str, Array]:
        if not self.site_samples:
            return {}
        stored_count = len(next(iter(self.site_samples.values())))
        selected = np.resize(rng.permutation(stored_count), count)
        return {site: samples[selected] for site, samples in self.site_samples.items()}

    def _couple_with_residual_variances(self, theta: Array, R: Array) -> Array:
        """Scale each task's sampling error with its draw of R, as the exact posterior does."""
        precision = self.gaussian.precision
        if not isinstance(precision, BlockDiagonalPrecision) or R.ndim > 2:
            return theta
        # The eigenvalues of this product are the shares of the data in each posterior precision.
        shares = precision.blocks @ self.gaussian.solver.get_task_covariances()
        total = np.trace(shares, axis1=1, axis2=2)
        share = np.einsum("tij,tji->t", shares, shares) / np.where(total > 0, total, 1)
        variance_ratios = 1 + share.clip(0, 1) * (R / self.covariances["R"].diagonal() - 1)
        return self.theta + variance_ratios[..., None] ** 0.5 * (theta - self.theta)


def arrange_as_chains(samples: Array) -> Array:
    """Reshape independent samples (n, ...) to (chains, draws, ...)."""
    chain_count = _PSEUDO_CHAIN_COUNT if len(samples) % _PSEUDO_CHAIN_COUNT == 0 else 1
    return samples.reshape(chain_count, len(samples) // chain_count, *samples.shape[1:])


def _apply_multipliers(sites: dict[str, Array]) -> dict[str, Array]:
    """Replace the noise that all variances of a covariance share by the draw of its multiplier."""
    sites = dict(sites)
    for site, name in COVARIANCE_MULTIPLIERS.items():
        if site in sites and name in sites:
            values = sites[site]
            log_scales = np.log(values if values.ndim == 2 else values.diagonal(0, 1, 2)).mean(1)
            sites[site] = (values.T * sites[name] * np.exp(log_scales.mean() - log_scales)).T
    return sites


def _take_diagonals(sites: dict[str, Array]) -> dict[str, Array]:
    """Replace samples (n, d, d) of Σ and R by their diagonals."""
    dense_sites = (site for site in ("Sigma", "R") if np.ndim(sites.get(site, 0)) == 3)
    return sites | {site: sites[site].diagonal(0, 1, 2) for site in dense_sites}


@dataclass(frozen=True, eq=False)
class MCMCSamples(PosteriorApproximation):
    samples: dict[str, Array]  # (chains, draws, ...), with "theta" instead of W and mu

    @cached_property
    def _theta_factor(self) -> Array:
        """F (d, P, draws), with Cov(θ[t], θ[u]) = F[t] F[u]ᵀ."""
        deviations = self.samples["theta"].reshape(-1, *self.theta.shape) - self.theta
        return deviations.transpose(1, 2, 0) / max(len(deviations) - 1, 1) ** 0.5

    def summarize_row_loadings(self) -> LoadingSummary:
        mean = self.site_means[LOADINGS]
        deviations = self.samples[LOADINGS].reshape(-1, *mean.shape) - mean
        factor = deviations.transpose(1, 2, 0) / max(len(deviations) - 1, 1) ** 0.5
        return LoadingSummary(mean, factor @ factor.mT, factor @ self._theta_factor.mT)

    def get_task_covariance(self, task: int) -> Array:
        return self._theta_factor[task] @ self._theta_factor[task].T

    def compute_predictor_variance(self, x: Array) -> Array:
        tasks = range(len(self.theta))
        return np.stack([(x @ self.get_task_covariance(task) * x).sum(1) for task in tasks], 1)

    def compute_predictor_covariance(self, x: Array) -> Array:
        chunk_count = len(x) * self._theta_factor[:, 0].size // _CHUNK_ELEMENTS + 1
        covariances = []
        for chunk in np.array_split(x, chunk_count):
            factors = (chunk.swapaxes(0, 1) @ self._theta_factor).swapaxes(0, 1)
            covariances.append(factors @ factors.mT)
        return np.concatenate(covariances)

    def compute_combination_variance(self, theta_weights: Array, effect_weights: Array) -> float:
        from_theta = np.tensordot(self.samples["theta"], theta_weights).ravel()
        return float((from_theta + np.tensordot(self.effect_samples, effect_weights)).var())

    def sample_variance_sites(self, sample_count: int) -> dict[str, Array]:
        sites = {site: x.reshape(-1, *x.shape[2:]) for site, x in self.samples.items() if x.size}
        step = max(len(sites.pop("theta")) // sample_count, 1)
        return _take_diagonals({site: samples[::step] for site, samples in sites.items()})

    def compute_loading_moments(self, kappa2: Array) -> tuple[Array, Scalar]:
        if not kappa2.size:
            return self.site_means["V"], 0.0
        variances = kappa2 * get_multiplier(self.samples, LATENT_MULTIPLIER)
        V = self.samples["V"] * variances[..., None, :] ** 0.5
        V = V.reshape(-1, *self.site_means["V"].shape)
        return np.hstack(list(V)) / len(V) ** 0.5, 0.0

    @cached_property
    def effect_samples(self) -> Array:
        effects = self.index.assemble_effects(self.samples, self.samples["theta"].shape[:2])
        return effects.reshape(-1, *effects.shape[2:])

    def get_coupled_samples(self, names: list[str]) -> CoupledSamples:
        sites: dict[str, Array] = {name: np.concatenate(self.samples[name]) for name in names}
        rows = np.concatenate([np.concatenate(self.samples["theta"]), self.effect_samples], 1)
        return CoupledSamples(sites, rows - rows.mean(0))

    def count_sample_elements(self) -> int:
        return sum(np.size(samples[0, 0]) for samples in self.samples.values())

    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        if sample_count is None:
            return dict(self.samples)
        shape = self.samples["theta"].shape[:2]
        order = np.random.default_rng(seed).permutation(shape[0] * shape[1])
        chains, draws = np.unravel_index(np.resize(order, sample_count), shape)
        return {site: samples[chains, draws][None] for site, samples in self.samples.items()}


def compute_marginal_feature_covariance(Omega: Covariance, Z: Array, kappa1: Scalar) -> Covariance:
    """Return Ω + κ₁ZᵀZ. Given Z and with V integrated out, W has the covariance Σ ⊗ this."""
    return Omega.add_low_rank(kappa1**0.5 * Z.T) if len(Z) else Omega
