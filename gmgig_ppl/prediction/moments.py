"""The posterior of W and μ in the user's units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.inference.approximation import (
    DEFAULT_SAMPLE_COUNT,
    LoadingSummary,
    PosteriorApproximation,
)
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.prediction.task_covariance import (
    compute_effect_variances,
    compute_task_correlation,
    compute_task_covariance,
)


class PosteriorMoments(ABC):
    """Moments and samples for d tasks and D features.

    X is (n, D), or (n, d, D) with one design per task. With `task` (n,), a result has one entry
    per row, for that row's task. With `task=None`, it has one column per task.
    """

    @property
    @abstractmethod
    def fitted(self) -> "FittedMoments":
        """The moments that the engine computed, which any wrapper extends."""

    @property
    @abstractmethod
    def coefficient_means(self) -> tuple[Array, Array]:
        """E[W], (d, D), and E[μ], (d,)."""

    @abstractmethod
    def compute_coefficient_sds(self) -> tuple[Array, Array]:
        """Return the SDs of W and of μ."""

    @abstractmethod
    def compute_predictor_variance(self, X: Array, task: Array | None) -> Array:
        """Return Var(W x + μ), (n,) or (n, d)."""

    @abstractmethod
    def compute_predictor_covariance(self, X: Array) -> Array:
        """Return the covariance of W x + μ between tasks, (n, d, d)."""

    @abstractmethod
    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        """Return samples (chains, draws, ...) by site. None keeps a sampler's chains unchanged."""

    @property
    def task_count(self) -> int:
        return len(self.residual_dof)

    @property
    def residual_variance(self) -> Array:
        """The diagonal of E[R], (d,)."""
        return self.fitted.approximation.covariances["R"].diagonal()

    @property
    def residual_dof(self) -> Array:
        """The degrees of freedom of each residual variance, (d,)."""
        return self.fitted.approximation.residual_dof

    @cached_property
    def loadings(self) -> LoadingSummary:
        """The moments of Λ, which are 0 for a task that was not in the fit."""
        if not self.fitted.model.residual_rank:
            d = self.task_count
            return LoadingSummary(np.zeros((d, 0)), np.zeros((d, 0, 0)), np.zeros((d, 0, 0)))
        added_count = self.task_count - self.fitted.task_count
        return LoadingSummary._make(
            np.pad(array, [(0, added_count)] + [(0, 0)] * (array.ndim - 1))
            for array in self.fitted.approximation.summarize_row_loadings()
        )

    def transform_features(self, X: Array) -> Array:
        """Return the rows x that θ multiplies."""
        return self.fitted.approximation.design.transform_features(X)

    def compute_residual_covariance(self) -> Array:
        """Return E[R], (d, d). A task that was not in the fit is independent of the others."""
        require_task_matrix_memory(self.task_count)
        fitted_tasks = slice(self.fitted.task_count)
        covariance = np.diag(self.residual_variance)
        covariance[fitted_tasks, fitted_tasks] = self.fitted.approximation.covariances[
            "R"
        ].to_dense()
        return covariance

    def compute_quantile_shifts(
        self, X: Array, task: Array | None, probabilities: Array, noise_variance: Array
    ) -> Array:
        """Return the quantiles of η plus normal noise, minus those of a normal with their moments.

        The result broadcasts with (n, k) or (n, d, k), for k `probabilities`.
        """
        return np.zeros(len(probabilities))

    def compute_predictor_mean(self, X: Array, task: Array | None) -> Array:
        """Return E[W x + μ], (n,) or (n, d)."""
        W, mu = self.coefficient_means
        if task is not None:
            return np.einsum("nj,nj->n", X, W.take(task, 0)) + mu[task]
        eta = np.einsum("ntj,tj->nt", X, W) if X.ndim == 3 else X @ W.T
        eta += mu
        return eta


@dataclass(frozen=True, eq=False)
class FittedMoments(PosteriorMoments):
    """The tasks and the features that the engine saw."""

    model: ResolvedModel
    approximation: PosteriorApproximation

    @property
    def fitted(self) -> "FittedMoments":
        return self

    @cached_property
    def coefficient_means(self) -> tuple[Array, Array]:
        return self.approximation.design.to_user_coefficients(self.approximation.theta)

    def compute_combination_variances(self, W_weights: Array, mu_weights: Array) -> Array:
        """Return Var(a · W[t] + b μ[t]), (d, n), for n pairs of weights a (n, D) and b (n,)."""
        x = self.approximation.design.transform_combinations(W_weights, mu_weights)
        return self.approximation.compute_predictor_variance(x).T.clip(0)

    def compute_coefficient_sds(self) -> tuple[Array, Array]:
        identity = np.eye(self.approximation.index.column_count)
        sds = self.compute_combination_variances(identity[:, :-1], identity[:, -1]) ** 0.5
        return sds[:, :-1], sds[:, -1]

    def compute_predictor_variance(self, X: Array, task: Array | None) -> Array:
        x = self.approximation.design.transform_features(X)
        get_covariance = self.approximation.get_task_covariance
        if task is not None:
            variance = np.zeros(len(x))
            for index, rows in iter_task_rows(task):
                variance[rows] = compute_quadratic_forms(get_covariance(index), x[rows])
            return variance
        if x.ndim == 2:
            return self.approximation.compute_predictor_variance(x).clip(0)
        tasks = range(x.shape[1])
        return np.stack([compute_quadratic_forms(get_covariance(t), x[:, t]) for t in tasks], 1)

    def compute_predictor_covariance(self, X: Array) -> Array:
        x = self.approximation.design.transform_features(X)
        return self.approximation.compute_predictor_covariance(x if x.ndim == 3 else x[:, None])

    def sample_approximation(
        self, sample_count: int | None, seed: int, extra_elements: int = 0
    ) -> dict[str, Array]:
        """Return `approximation.sample`, if it fits in memory with `extra_elements` per sample."""
        limits.require_memory(
            (sample_count or DEFAULT_SAMPLE_COUNT)
            * (self.approximation.count_sample_elements() + extra_elements),
            "the draws",
            "Request fewer draws.",
        )
        return self.approximation.sample(sample_count, seed)

    def sample(
        self, sample_count: int | None, seed: int, extra_elements: int = 0
    ) -> dict[str, Array]:
        extra_elements += self.approximation.theta.size
        sites = self.sample_approximation(sample_count, seed, extra_elements)
        W, mu = self.approximation.design.to_user_coefficients(sites.pop("theta"))
        return {"W": W, "mu": mu} | sites

    def get_covariance_samples(self, site: str, sites: dict[str, Array]) -> Covariance:
        """Return Σ, Ω or R in each sample of `sites`, also if it is fixed, tied or summarized."""
        mean = self.approximation.covariances[site]
        if site in sites:
            return mean.from_array(sites[site])
        name = COVARIANCE_MULTIPLIERS[site]
        if site == "R" and self.model.residual_site == "Sigma":
            values = self.get_covariance_samples("Sigma", sites).to_array()
            return mean.from_array(
                (values.T * np.transpose(self.model.compute_residual_multiplier(sites))).T
            )
        if name in sites:
            ratios = sites[name] / self.approximation.site_means[name]
            return mean.from_array(np.multiply.outer(ratios, mean.to_array()))
        batch_shape = next(iter(sites.values())).shape[:2]
        return mean.from_array(
            np.broadcast_to(mean.to_array(), batch_shape + mean.to_array().shape)
        )

    @cached_property
    def family_sites(self) -> dict[str, Array]:
        """The posterior means of the family's extra parameters."""
        names = self.model.responses.site_names
        return {name: self.approximation.site_means[name] for name in names}

    def _get_task_covariance_parts(self) -> tuple[Covariance, Array]:
        """Return S and F with S + F Fᵀ = E[Σ + V diag(κ₂) Vᵀ]."""
        factor, multiple = self.approximation.compute_loading_moments(self.model.shrunk_term.kappa2)
        return self.approximation.covariances["Sigma"].scale(1 + multiple), factor

    @cached_property
    def task_covariance(self) -> Covariance:
        """The prior covariance of each column of W between tasks, in units of Ω."""
        variances = compute_effect_variances(self.model, self.approximation, self._means)
        return compute_task_covariance(self.model, *self._get_task_covariance_parts(), variances)

    @property
    def _means(self) -> dict[str, Array]:
        return self.approximation.site_means | {"theta": self.approximation.theta}

    def compute_task_correlation(self, include_shared_mean: bool = True) -> Array:
        require_task_matrix_memory(self.task_count)
        Sigma, latent_factor = self._get_task_covariance_parts()
        return compute_task_correlation(
            self.model, self.approximation, Sigma, latent_factor, self._means, include_shared_mean
        )


def require_task_matrix_memory(task_count: int) -> None:
    limits.require_memory(task_count**2, "a matrix over all tasks", "Use coef, or V in draws().")


def iter_task_rows(task: Array) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct value of `task` (n,), with the indices of its rows."""
    order = np.argsort(task, kind="stable")
    tasks, starts = np.unique(task[order], return_index=True)
    return zip(tasks, np.split(order, starts)[1:], strict=True)


def compute_quadratic_forms(covariance: Array, x: Array) -> Array:
    """Return xₙᵀ covariance xₙ for each row of x, clipped at 0."""
    return np.einsum("nj,nj->n", x @ covariance, x).clip(0)
