"""The training data in the form that inference uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.labels import NOT_FOUND, Label, match_labels, sort_labels
from gmgig_ppl.data.observations import Observations, concatenate_observations
from gmgig_ppl.data.sufficient_statistics import PooledMoments, SufficientStatistics
from gmgig_ppl.data.validation import validate_finite_observations


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled training data, held as observations, as sufficient statistics, or as both.

    Attributes:
        tasks: The d task labels.
        features: The D feature names.
        observations: The rows, or None if they were discarded or not saved.
        cached_statistics: Precomputed statistics, or None to compute them on first use.
        weight_unit: For precision weights, the user's weight of a row whose weight here is 1. It
            is their mean, so a fit is independent of their scale. None for frequency weights.
        cached_row_counts: `row_counts`, for a dataset that cannot compute them.
        cached_pooled: `pooled`, for a dataset that cannot compute it.
    """

    tasks: tuple[Label, ...]
    features: tuple[Label, ...]
    observations: Observations | None
    cached_statistics: SufficientStatistics | None = None
    weight_unit: float | None = None
    cached_row_counts: np.ndarray | None = None
    cached_pooled: PooledMoments | None = None

    @classmethod
    def from_observations(
        cls, observations: Observations, tasks: tuple[Label, ...], features: tuple[Label, ...]
    ) -> "Dataset":
        """Check the number of tasks, and wrap `observations` without copying them."""
        limits.require_at_most(
            len(tasks),
            limits.MAX_TASKS,
            "Tasks",
            "Check that task= holds group labels, and not row numbers.",
        )
        weight_unit = None if observations.precisions is None else 1.0
        return cls(tasks, features, observations, None, weight_unit).normalize_precisions()

    @cached_property
    def statistics(self) -> SufficientStatistics:
        """The sufficient statistics. Computing them also checks that the data are finite."""
        if self.cached_statistics is not None:
            return self.cached_statistics
        self.require_statistics("Refitting this posterior")
        observations = self.require_observations("Refitting this posterior")
        with np.errstate(all="ignore"):
            statistics = SufficientStatistics.from_observations(observations, len(self.tasks))
        # A non-finite entry propagates to the sums, so valid data need no validation pass.
        if not all(np.isfinite(array).all() for array in statistics.marginals):
            validate_finite_observations(observations, self.tasks, self.features)
            raise ValueError(
                "X or Y has values whose squares overflow float64. Change their units."
            )
        return statistics

    @property
    def has_small_observations(self) -> bool:
        """Whether there are observations, of at most `MAX_STORED_OBSERVATION_BYTES`."""
        if self.observations is None:
            return False
        return self.observations.nbytes <= limits.MAX_STORED_OBSERVATION_BYTES

    @property
    def task_weights(self) -> np.ndarray:
        """The total weight of each task's observations, shape (d,)."""
        observations = self.observations
        if observations is None or self.cached_statistics is not None:
            return self.statistics.marginals.weight
        return observations.sum_by_task(observations.row_weights, len(self.tasks))

    @property
    def row_counts(self) -> np.ndarray:
        """The number of rows of positive weight that each task observes, shape (d,)."""
        if self.cached_row_counts is not None:
            return self.cached_row_counts
        if self.observations is None:
            return self.statistics.counts.rows
        return self.observations.sum_by_task(np.ones(self.observations.row_count), len(self.tasks))

    @property
    def pooled(self) -> PooledMoments:
        """The mean and variance of [x, y] over all tasks, which every saved posterior has."""
        return self.cached_pooled or self.statistics.pooled

    def copy_for_storage(self, include_statistics: bool = True) -> "Dataset":
        """Return a dataset that shares no memory with the caller's arrays.

        The observations are copied if `has_small_observations`, and otherwise dropped.
        """
        observations = None
        if self.observations is not None and self.has_small_observations:
            observations = self.observations.copy()
        statistics = self.statistics if include_statistics else None
        return replace(
            self,
            observations=observations,
            cached_statistics=statistics,
            cached_row_counts=self.row_counts if statistics is None else self.cached_row_counts,
        )

    def normalize_precisions(self, weight_unit: float | None = None) -> "Dataset":
        """Divide the user's precision weights by `weight_unit`, which by default is their mean.

        Frequency weights are unchanged.
        """
        if self.weight_unit is None:
            return self
        weight_unit = weight_unit or _compute_mean_weight([self])
        multiplier = self.weight_unit / weight_unit
        observations = self.observations and self.observations.scale_precisions(multiplier)
        statistics = self.cached_statistics and self.cached_statistics.scale_precisions(multiplier)
        return Dataset(self.tasks, self.features, observations, statistics, weight_unit)

    def normalize_labels(self, known_tasks: Sequence[Label]) -> "Dataset":
        """Replace each task label with its match in `known_tasks`, unless two would coincide."""
        indices = match_labels(self.tasks, known_tasks)
        tasks = tuple(
            label if index == NOT_FOUND else known_tasks[index]
            for label, index in zip(self.tasks, indices, strict=True)
        )
        return replace(self, tasks=tasks) if len(set(tasks)) == len(tasks) else self

    def require_statistics(self, purpose: str) -> None:
        """Raise a `ValueError` if there are neither statistics nor rows to compute them from."""
        if self.observations is None and self.cached_statistics is None:
            raise ValueError(
                f"{purpose} needs the training rows or their sufficient statistics, and this "
                "posterior has neither. A file has them only if it was saved with "
                "statistics=True or rows=True. Pass all rows to fit, or as data= to a method "
                "that has that parameter."
            )

    def require_observations(self, purpose: str) -> Observations:
        """Return the observations, or raise a `ValueError` whose message starts with `purpose`."""
        if self.observations is None:
            raise ValueError(
                f"{purpose} needs the training rows, which are stored only up to "
                f"{limits.MAX_STORED_OBSERVATION_BYTES // 2**20} MB, and saved only with "
                "rows=True. Pass all rows as in-memory arrays or a frame: to fit, or as data= to "
                "a method that has that parameter."
            )
        return self.observations

    def merge(self, other: "Dataset") -> "Dataset":
        """Return the union of both datasets. It has observations only if they remain small."""
        left = self
        right = other
        if self.weight_unit is not None:
            weight_unit = _compute_mean_weight([self, other])
            left = self.normalize_precisions(weight_unit)
            right = other.normalize_precisions(weight_unit)
        if self.tasks != other.tasks:
            tasks = sort_labels({*self.tasks, *other.tasks})
            left = left._reindex_tasks(tasks)
            right = right._reindex_tasks(tasks)

        observations = None
        if left.observations is not None and right.observations is not None:
            total_bytes = left.observations.nbytes + right.observations.nbytes
            if total_bytes <= limits.MAX_STORED_OBSERVATION_BYTES:
                observations = concatenate_observations([left.observations, right.observations])

        has_statistics = left.cached_statistics is not None or right.cached_statistics is not None
        statistics = None
        if observations is None or has_statistics:
            statistics = left.statistics.merge(right.statistics)
        return Dataset(left.tasks, left.features, observations, statistics, left.weight_unit)

    def _reindex_tasks(self, tasks: tuple[Label, ...]) -> "Dataset":
        """Return the same long-layout data, indexed by a superset of its task labels."""
        task_indices = np.array(match_labels(self.tasks, tasks), int)
        observations = self.observations
        if observations is not None:
            # Unused rows have task index 0, which must be valid even if there are no tasks.
            index_map = np.append(task_indices, 0)
            observations = observations._replace(task=index_map[observations.task])
        statistics = self.cached_statistics
        if statistics is not None:
            statistics = statistics.reindex_tasks(task_indices, len(tasks))
        return Dataset(tasks, self.features, observations, statistics, self.weight_unit)


def _compute_mean_weight(datasets: Sequence[Dataset]) -> float:
    """Return the mean of the user's precision weights over all observed entries, or 1 if none."""
    entry_count = sum(dataset.row_counts.sum() for dataset in datasets) or 1
    mean = sum((d.weight_unit or 1) * (d.task_weights.sum() / entry_count) for d in datasets)
    return float(mean) or 1.0
