"""The posterior extended by tasks that were not in the fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.linalg import compute_symmetric_factor
from gmgig_ppl.prediction.moments import (
    FittedMoments,
    PosteriorMoments,
    compute_quadratic_forms,
    iter_task_rows,
)


class TaskDistribution(NamedTuple):
    """The distribution of one task's coefficients and residual variance."""

    theta: np.ndarray  # the mean, (P,), in the fit's design but with an `intercept_loc` of 0
    covariance: np.ndarray  # (P, P)
    residual_variance: float
    residual_dof: float


class AddedTask(NamedTuple):
    posterior: TaskDistribution
    dataset: Dataset  # with this task's label and rows
    total_weight: float
    task_features: np.ndarray | None  # (q,), in the user's units


@dataclass(frozen=True, eq=False)
class AddedTaskMoments(PosteriorMoments):
    """The added tasks follow the fitted ones, and are independent of all other tasks."""

    base: FittedMoments
    added: tuple[TaskDistribution, ...]

    @property
    def fitted(self) -> FittedMoments:
        return self.base

    @cached_property
    def _design(self) -> DesignTransform:
        return self.base.approximation.design._replace(intercept_loc=np.zeros(len(self.added)))

    @cached_property
    def coefficient_means(self) -> tuple[Array, Array]:
        W, mu = self.base.coefficient_means
        theta = np.stack([task.theta for task in self.added])
        added_W, added_mu = self._design.to_user_coefficients(theta)
        return np.concatenate([W, added_W]), np.concatenate([mu, added_mu])

    @cached_property
    def residual_variance(self) -> Array:
        return np.r_[self.base.residual_variance, [task.residual_variance for task in self.added]]

    @cached_property
    def residual_dof(self) -> Array:
        return np.r_[self.base.residual_dof, [task.residual_dof for task in self.added]]

    def compute_coefficient_sds(self) -> tuple[Array, Array]:
        identity = np.eye(self.base.approximation.index.column_count)
        x = self._design.transform_combinations(identity[:, :-1], identity[:, -1])
        sds = np.stack([compute_quadratic_forms(task.covariance, x) for task in self.added]) ** 0.5
        W_sd, mu_sd = self.base.compute_coefficient_sds()
        return np.concatenate([W_sd, sds[:, :-1]]), np.concatenate([mu_sd, sds[:, -1]])

    def _compute_added_variance(self, index: int, X: Array) -> Array:
        x = self._design.transform_features(X)
        return compute_quadratic_forms(self.added[index].covariance, x)

    def compute_predictor_variance(self, X: Array, task: Array | None) -> Array:
        d = self.base.task_count
        if task is None:
            is_paired = X.ndim == 3
            columns = [
                self._compute_added_variance(index, X[:, d + index] if is_paired else X)
                for index in range(len(self.added))
            ]
            fitted_variance = self.base.compute_predictor_variance(
                X[:, :d] if is_paired else X, None
            )
            return np.column_stack([fitted_variance, *columns])
        variance = np.zeros(len(X))
        is_fitted = task < d
        variance[is_fitted] = self.base.compute_predictor_variance(X[is_fitted], task[is_fitted])
        for index, rows in iter_task_rows(task):
            if index >= d:
                variance[rows] = self._compute_added_variance(index - d, X[rows])
        return variance

    def compute_predictor_covariance(self, X: Array) -> Array:
        d = self.base.task_count
        covariance = (
            np.eye(self.task_count) * np.asarray(self.compute_predictor_variance(X, None))[:, None]
        )
        covariance[:, :d, :d] = self.base.compute_predictor_covariance(
            X[:, :d] if X.ndim == 3 else X
        )
        return covariance

    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        sites = self.base.sample(sample_count, seed, sum(task.theta.size for task in self.added))
        rng = np.random.default_rng([seed, 1])
        shape = (*sites["mu"].shape[:2], self.base.approximation.index.column_count)
        theta = [
            task.theta + rng.standard_normal(shape) @ compute_symmetric_factor(task.covariance).T
            for task in self.added
        ]
        W, mu = self._design.to_user_coefficients(np.stack(theta, 2))
        return sites | {
            "W": np.concatenate([sites["W"], W], 2),
            "mu": np.concatenate([sites["mu"], mu], 2),
        }
