"""Gaussian sufficient statistics that merge across batches, and stay accurate for large means."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.observations import Observations

# A chunk of this many float64 values fits in the processor's cache.
_CHUNK_ELEMENT_COUNT = 2**16
# The number of leading rows that are checked for NaN before Y is assumed to be complete.
_MISSING_CHECK_ROW_COUNT = 1000
# A standard deviation below this fraction of the mean is rounding error.
_CONSTANT_RELATIVE_TOLERANCE = 1e-14
_FEATURE_LIMIT_REMEDY = (
    "More features require a single in-memory X with fewer rows than that limit, "
    "feature_cov='fixed', and no common or unshrunk features."
)


class CenteredMoments(NamedTuple):
    """The weighted moments of vectors v of length P, with any leading batch dimensions.

    Attributes:
        weight: Σ w, shape (...).
        mean: Σ w v / Σ w, shape (..., P).
        centered_products: Σ w (v − mean)(v − mean)ᵀ, shape (..., P, P).
    """

    weight: np.ndarray
    mean: np.ndarray
    centered_products: np.ndarray

    def merge(self, other: "CenteredMoments") -> "CenteredMoments":
        """Return the moments of the union of both sets of vectors."""
        weight = self.weight + other.weight
        other_fraction = (other.weight / np.where(weight > 0, weight, 1))[..., None]
        difference = other.mean - self.mean
        weighted_difference = self.weight[..., None] * other_fraction * difference
        between_products = weighted_difference[..., None] * difference[..., None, :]
        return CenteredMoments(
            weight=weight,
            mean=self.mean + other_fraction * difference,
            centered_products=self.centered_products + other.centered_products + between_products,
        )

    def compute_products_about(self, center: np.ndarray) -> np.ndarray:
        """Return Σ w u uᵀ for u = [v − center, 1], shape (..., P + 1, P + 1)."""
        ones = np.ones((*self.mean.shape[:-1], 1))
        shifted_mean = np.concatenate([self.mean - center, ones], -1)
        products = (self.weight[..., None] * shifted_mean)[..., None] * shifted_mean[..., None, :]
        products[..., :-1, :-1] += self.centered_products
        return products


class TaskMarginals(NamedTuple):
    """The univariate moments of each task's [x, y].

    Attributes:
        weight: The total weight of the task's observations, shape (d,).
        mean: The means, shape (d, D + 1).
        sum_of_squares: The weighted sums of squared deviations from `mean`, shape (d, D + 1).
    """

    weight: np.ndarray
    mean: np.ndarray
    sum_of_squares: np.ndarray


class TaskCounts(NamedTuple):
    """Sums over the rows that each task observes, each of shape (d,).

    Attributes:
        rows: The number of rows.
        frequencies: The number of observations, which is the degrees of freedom that R gains. It
            is the total weight for frequency weights, and `rows` for precision weights.
        log_precisions: The sum of the logarithms of the precision weights.
    """

    rows: np.ndarray
    frequencies: np.ndarray
    log_precisions: np.ndarray

    @classmethod
    def from_observations(cls, observations: Observations, task_count: int) -> "TaskCounts":
        frequencies = observations.row_frequencies
        log_precisions = frequencies * np.log(observations.row_precisions)
        row_values = (np.ones(observations.row_count), frequencies, log_precisions)
        return cls._make(observations.sum_by_task(values, task_count) for values in row_values)


class PooledMoments(NamedTuple):
    """The mean and variance of [x, y] over the observations of all tasks, each (D + 1,)."""

    mean: np.ndarray
    variance: np.ndarray

    @property
    def feature_scale(self) -> np.ndarray:
        """The scale of each feature, as defined by `compute_scale`. Shape (D,)."""
        return compute_scale(self.mean[:-1], self.variance[:-1])


@dataclass(frozen=True)
class SufficientStatistics:
    """The first and second moments of the features and of the responses minus the offset.

    Attributes:
        moments: If every used row has every output, the *joint* moments of the flattened row
            [X, Y], without a batch dimension. Otherwise the moments of [x, y] in each task, with
            a batch dimension of size d.
        task_count: d.
        layout: The layout of the observations.
        total_weight: The total weight of the feature vectors that have an observed response.
        feature_mean: The weighted mean of those feature vectors, shape (D,).
        weighted_counts: The `counts` of weighted rows. None means that every weight is 1.
    """

    moments: CenteredMoments
    task_count: int
    layout: str
    total_weight: float
    feature_mean: np.ndarray
    weighted_counts: TaskCounts | None = None

    @classmethod
    def from_observations(
        cls, observations: Observations, task_count: int
    ) -> "SufficientStatistics":
        """Compute the joint moments where they exist, and otherwise the per-task moments."""
        layout = observations.layout
        feature_count = observations.X.shape[-1]
        limits.require_at_most(
            feature_count, limits.MAX_DENSE_FEATURES, "Features", _FEATURE_LIMIT_REMEDY
        )

        counts = None
        if observations.weights is not None:
            counts = TaskCounts.from_observations(observations, task_count)

        joint_moments = _compute_joint_moments(observations, task_count)
        if joint_moments is not None:
            design_count = task_count if layout == "paired" else 1
            design_means = joint_moments.mean[:-task_count].reshape(design_count, feature_count)
            total_weight = np.float64(joint_moments.weight * design_count)
            return cls(
                joint_moments, task_count, layout, total_weight, design_means.mean(0), counts
            )

        moments = _compute_task_moments(observations, task_count)
        if layout == "wide":
            # The tasks share rows, so summing over tasks would count a row more than once.
            row_weight, row_mean = observations.compute_feature_mean()
            row_mean = np.asarray(row_mean)
            return cls(moments, task_count, layout, np.float64(row_weight), row_mean, counts)
        total_weight = moments.weight.sum()
        feature_mean = moments.weight @ moments.mean[:, :-1] / (total_weight or 1)
        return cls(moments, task_count, layout, total_weight, feature_mean, counts)

    @property
    def counts(self) -> TaskCounts:
        """The numbers of rows and of observations in each task."""
        if self.weighted_counts is not None:
            return self.weighted_counts
        weight = np.broadcast_to(self.moments.weight, self.task_count).copy()
        return TaskCounts(weight, weight, np.zeros(self.task_count))

    @property
    def is_joint(self) -> bool:
        """Whether `moments` holds the joint moments of [X, Y]."""
        return self.moments.weight.ndim == 0

    @cached_property
    def column_indices(self) -> np.ndarray:
        """The indices of each task's [x, y] in the joint vector, shape (d, D + 1)."""
        feature_count = len(self.feature_mean)
        design_count = self.task_count if self.layout == "paired" else 1
        x_size = design_count * feature_count
        design_indices = np.arange(x_size).reshape(design_count, feature_count)
        x_indices = np.broadcast_to(design_indices, (self.task_count, feature_count))
        y_indices = x_size + np.arange(self.task_count)
        return np.column_stack([x_indices, y_indices])

    @cached_property
    def task_moments(self) -> CenteredMoments:
        """The moments of each task's [x, y], with a batch dimension of size d."""
        if not self.is_joint:
            return self.moments
        indices = self.column_indices
        limits.require_task_matrices(*indices.shape)
        products = self.moments.centered_products[indices[:, :, None], indices[:, None, :]]
        return CenteredMoments(
            weight=np.full(self.task_count, self.moments.weight),
            mean=self.moments.mean[indices],
            centered_products=products,
        )

    @property
    def marginals(self) -> TaskMarginals:
        """The diagonal of `task_moments`, computed without allocating its matrices."""
        sum_of_squares = self.moments.centered_products.diagonal(axis1=-2, axis2=-1)
        if not self.is_joint:
            return TaskMarginals(self.moments.weight, self.moments.mean, sum_of_squares)
        return TaskMarginals(
            weight=np.full(self.task_count, self.moments.weight),
            mean=self.moments.mean[self.column_indices],
            sum_of_squares=sum_of_squares[self.column_indices],
        )

    @cached_property
    def pooled(self) -> PooledMoments:
        """The mean and variance of [x, y] over all observed entries."""
        weight, mean, sum_of_squares = self.marginals
        total_weight = weight.sum() or 1
        weight_fractions = weight / total_weight
        # Subtracting one task's mean gives a constant column a variance of exactly 0.
        origin = mean[weight.argmax()]
        shifted_means = mean - origin
        shifted_pooled_mean = weight_fractions @ shifted_means
        within_variance = sum_of_squares.sum(0) / total_weight
        between_variance = weight_fractions @ (shifted_means - shifted_pooled_mean) ** 2
        return PooledMoments(origin + shifted_pooled_mean, within_variance + between_variance)

    @property
    def feature_scale(self) -> np.ndarray:
        """The pooled scale of each feature, as defined by `compute_scale`. Shape (D,)."""
        return self.pooled.feature_scale

    def merge(self, other: "SufficientStatistics") -> "SufficientStatistics":
        """Return the statistics of both sets of observations, which have the same tasks."""
        if self.is_joint and other.is_joint:
            moments = self.moments.merge(other.moments)
        else:
            moments = self.task_moments.merge(other.task_moments)
        total_weight = self.total_weight + other.total_weight
        difference = other.feature_mean - self.feature_mean
        feature_mean = self.feature_mean + difference * other.total_weight / (total_weight or 1)
        counts = None
        if self.weighted_counts is not None or other.weighted_counts is not None:
            counts = TaskCounts._make(map(np.add, self.counts, other.counts))
        return replace(
            self,
            moments=moments,
            total_weight=total_weight,
            feature_mean=feature_mean,
            weighted_counts=counts,
        )

    def scale_precisions(self, multiplier: float) -> "SufficientStatistics":
        """Return the statistics of the same rows, with each precision times `multiplier`."""
        weight, mean, centered_products = self.moments
        moments = CenteredMoments(
            np.asarray(weight * multiplier), mean, centered_products * multiplier
        )
        log_precisions = self.counts.log_precisions + self.counts.frequencies * np.log(multiplier)
        return replace(
            self,
            moments=moments,
            total_weight=self.total_weight * multiplier,
            weighted_counts=self.counts._replace(log_precisions=log_precisions),
        )

    def reindex_tasks(self, task_indices: np.ndarray, task_count: int) -> "SufficientStatistics":
        """Move task t to `task_indices[t]` among `task_count` tasks. The others have weight 0."""
        if np.array_equal(task_indices, np.arange(task_count)):
            return self
        source_moments = self.task_moments
        moments = _allocate_task_moments(task_count, len(self.feature_mean))
        for target, source in zip(moments, source_moments, strict=True):
            target[task_indices] = source
        counts = self.weighted_counts and TaskCounts._make(
            np.bincount(task_indices, values, task_count) for values in self.weighted_counts
        )
        return replace(self, moments=moments, task_count=task_count, weighted_counts=counts)


def is_nonconstant(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return True where `variance` exceeds the rounding error of a column with this `mean`."""
    return variance > (_CONSTANT_RELATIVE_TOLERANCE * mean) ** 2


def compute_scale(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or |mean| if it is constant, or 1 if it is zero.

    Dividing a constant column by its magnitude keeps its rounding errors negligible.
    """
    constant_scale = np.where(mean, np.abs(mean), 1)
    return np.where(is_nonconstant(mean, variance), np.abs(variance) ** 0.5, constant_scale)


def _compute_moments(observations: Observations) -> CenteredMoments:
    """Return the moments of the flattened rows [X, Y − offset], in one pass over chunks."""
    x_size = math.prod(observations.X.shape[1:])
    y_size = math.prod(observations.Y.shape[1:])
    vector_size = x_size + y_size
    chunk_size = max(_CHUNK_ELEMENT_COUNT // vector_size, 2 * vector_size)
    # A last column of ones makes one matrix product give the weight and the sums as well.
    buffer = np.empty((min(chunk_size, observations.row_count), vector_size + 1))
    products = np.zeros((vector_size + 1, vector_size + 1))
    origin = np.zeros(vector_size)
    for chunk_index, chunk in enumerate(observations.iter_chunks(chunk_size)):
        responses = chunk.Y if chunk.offset is None else chunk.Y - chunk.offset
        block = buffer[: chunk.row_count]
        block[:, :x_size] = chunk.X.reshape(chunk.row_count, x_size)
        block[:, x_size:-1] = responses.reshape(chunk.row_count, y_size)
        if chunk_index == 0:
            # Subtracting any one row avoids cancellation, and makes a constant column exactly 0.
            origin_row = 0 if chunk.weights is None else int(chunk.weights.argmax())
            origin = block[origin_row, :-1].copy()
        block[:, :-1] -= origin
        block[:, -1] = 1
        if chunk.weights is not None:
            block *= np.sqrt(chunk.weights)[:, None]
        products += block.T @ block
    weight = products[-1, -1]
    shifted_sum = products[-1, :-1]
    shifted_mean = shifted_sum / (weight or 1)
    return CenteredMoments(
        weight=np.asarray(weight),
        mean=origin + shifted_mean,
        centered_products=products[:-1, :-1] - shifted_mean[:, None] * shifted_sum,
    )


def _compute_joint_moments(observations: Observations, task_count: int) -> CenteredMoments | None:
    """Return the moments of [X, Y], or None if they are too large or a used row is incomplete."""
    vector_size = math.prod(observations.X.shape[1:]) + task_count
    max_vector_size = limits.MAX_DENSE_FEATURES + limits.MAX_DENSE_TASKS
    if observations.layout == "long" or vector_size > max_vector_size:
        return None
    # Assuming that Y is complete saves a pass. If it is not, NaN propagates to the mean.
    if not np.isnan(observations.Y[:_MISSING_CHECK_ROW_COUNT]).any():
        moments = _compute_moments(observations)
        if not np.isnan(moments.mean).any():
            return moments
    observed_mask = observations.observed_mask
    has_partial_rows = (observed_mask.all(1) != observed_mask.any(1)).any()
    return None if has_partial_rows else _compute_moments(observations.take(observed_mask[:, 0]))


def _compute_task_moments(observations: Observations, task_count: int) -> CenteredMoments:
    feature_count = observations.X.shape[-1]
    limits.require_task_matrices(task_count, feature_count)
    moments = _allocate_task_moments(task_count, feature_count)
    for task_index, task_observations in enumerate(observations.iter_tasks(task_count)):
        task_moments = _compute_moments(task_observations)
        moments.weight[task_index] = task_moments.weight
        moments.mean[task_index] = task_moments.mean
        moments.centered_products[task_index] = task_moments.centered_products
    return moments


def _allocate_task_moments(task_count: int, feature_count: int) -> CenteredMoments:
    vector_size = feature_count + 1
    return CenteredMoments(
        weight=np.zeros(task_count),
        mean=np.zeros((task_count, vector_size)),
        centered_products=np.zeros((task_count, vector_size, vector_size)),
    )
