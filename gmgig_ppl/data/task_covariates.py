"""The standardized task-level covariates U in the prior mean 1mᵀ + UB + VZ."""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.data.labels import Label

# A principal component with a smaller singular value is set to 0.
_MIN_SINGULAR_VALUE = 1e-6


class TaskCovariates(NamedTuple):
    """U = ([task features, feature means] − center) @ projection.

    The columns of U are the user's k standardized task features, followed by principal components
    of the tasks' feature means.

    Attributes:
        values: U, shape (d, q).
        center: The mean of [task features, feature means] over tasks, shape (k + D,).
        projection: Shape (k + D, q).
        names: The names of the k task features.
    """

    values: np.ndarray
    center: np.ndarray
    projection: np.ndarray
    names: tuple[Label, ...] = ()

    @classmethod
    def empty(cls, task_count: int, feature_count: int) -> "TaskCovariates":
        """Return covariates with q = 0."""
        return cls(np.zeros((task_count, 0)), np.zeros(feature_count), np.zeros((feature_count, 0)))

    @classmethod
    def from_task_features(
        cls,
        task_features: np.ndarray,
        names: tuple[Label, ...],
        feature_means: np.ndarray,
        whitening_matrix: np.ndarray,
        component_count: int,
    ) -> "TaskCovariates":
        """Standardize the task features, and append principal components of the feature means.

        Args:
            task_features: The user's task features, shape (d, k). A constant column becomes 0.
            names: Their k names.
            feature_means: The mean of X in each task, shape (d, D).
            whitening_matrix: Whitens X within tasks, shape (D, n) with n ≥ `component_count`.
            component_count: The number of principal components, so that q = k + component_count.
        """
        k = len(names)
        raw_values = np.hstack([task_features, feature_means])
        center = raw_values.mean(0)
        projection = np.zeros((raw_values.shape[1], k + component_count))
        is_nonconstant = np.ptp(task_features, axis=0) > 0
        scale = np.where(is_nonconstant, task_features.std(0), 1)
        projection[:k, :k] = np.diag(is_nonconstant / scale)
        if component_count:
            task_count = len(feature_means)
            whitened_means = (feature_means - center[k:]) @ whitening_matrix / np.sqrt(task_count)
            _, singular_values, axes = np.linalg.svd(whitened_means, full_matrices=False)
            divisors = np.where(singular_values > _MIN_SINGULAR_VALUE, singular_values, np.inf)
            projection[k:, k:] = (whitening_matrix @ axes.T / divisors)[:, :component_count]
        return cls((raw_values - center) @ projection, center, projection, names)

    @property
    def task_features(self) -> np.ndarray:
        """The user's task features in their original units, shape (d, k)."""
        k = len(self.names)
        return self.center[:k] + (self.values / self.inverse_scale)[:, :k]

    @property
    def inverse_scale(self) -> np.ndarray:
        """The change of each column of U per unit of its task feature, or else 1. Shape (q,)."""
        k = len(self.names)
        scales = np.ones(self.values.shape[1])
        scales[:k] = self.projection.diagonal()[:k]
        return np.where(scales, scales, 1)

    def select(self, columns: np.ndarray) -> "TaskCovariates":
        """Return the covariates with only the given `columns` of U."""
        return self._replace(values=self.values[:, columns], projection=self.projection[:, columns])

    def transform_task(
        self, task_features: np.ndarray | None, feature_mean: np.ndarray | None
    ) -> np.ndarray:
        """Return the row of U for a new task, shape (q,).

        Args:
            task_features: The task's features, shape (k,), or None for the mean over tasks.
            feature_mean: The mean of X in the task, shape (D,), or None for the mean over tasks.
        """
        k = len(self.names)
        if task_features is None:
            task_features = self.center[:k]
        if feature_mean is None:
            feature_mean = self.center[k:]
        return (np.concatenate([task_features, feature_mean]) - self.center) @ self.projection
