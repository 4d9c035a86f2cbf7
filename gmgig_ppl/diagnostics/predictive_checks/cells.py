"""The observed cells of any data layout, as vectors that are sorted by task and then by row."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations

# Larger data are subsampled in blocks of consecutive rows, which bounds time and memory.
MAX_CELL_COUNT = 2**21
_MIN_BLOCK_COUNT = 32
_MAX_BLOCK_SIZE = 64


@dataclass(frozen=True, eq=False)
class Groups:
    """A partition of n cells into k consecutive, non-empty groups."""

    sizes: Array  # (k,)
    weights: Array  # (n,)

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes

    def compute_sums(self, values: Array) -> Array:
        """Return the unweighted sum of `values` (..., n) in each group, (..., k)."""
        return np.add.reduceat(values, self._starts, axis=-1, dtype=float)

    def compute_means(self, values: Array) -> Array:
        """Return the weighted mean of `values` (..., n) in each group, (..., k)."""
        return self.compute_sums(self.weights * values) / self.total_weights

    def broadcast_to_cells(self, values: Array) -> Array:
        """Repeat each group's entry of `values` (..., k) for its cells, (..., n)."""
        return np.repeat(values, self.sizes, axis=-1)

    @cached_property
    def total_weights(self) -> Array:
        return self.compute_sums(self.weights)

    @cached_property
    def variance_weights(self) -> Array:
        """Each cell's contribution to the variance of a weighted sum of standard normals, (n,).

        The copies of a row share one residual, so a weight w contributes w². Below 1 it contributes
        w, so that a row never counts as more evidence than it does in the fit.
        """
        return self.weights * np.maximum(self.weights, 1)

    @cached_property
    def effective_sizes(self) -> Array:
        """The number of unit-weight cells whose mean has the variance of the group's mean, (k,)."""
        return self.total_weights**2 / self.compute_sums(self.variance_weights)


@dataclass(frozen=True, eq=False)
class Cells:
    """The n observed cells of the training rows, or of a subsample of them.

    Attributes:
        observations: The rows that are tested.
        row_positions: The position of each of them in the user's data.
        row: The index of each cell's row in `observations`, (n,).
        task: The index of each cell's task in the fit, (n,).
        task_labels: The label of each group of `by_task`.
        by_task: One group for each task that has a cell.
    """

    observations: Observations
    row_positions: Array
    row: Array
    task: Array
    task_labels: tuple[Hashable, ...]
    by_task: Groups

    @classmethod
    def from_observations(
        cls,
        observations: Observations,
        tasks: tuple[Hashable, ...],
        has_scale: bool,
        rng: np.random.Generator,
    ) -> Self:
        """If `has_scale`, precision weights divide R, and are not the cells' weights."""
        row_positions = _select_rows(observations, rng)
        if len(row_positions) < observations.row_count:
            observations = observations.take(row_positions)
        task: Array
        if observations.task is None:
            task, row = np.nonzero(observations.observed_mask.T)
        else:
            row = np.flatnonzero(observations.observed_mask)
            row = row[np.argsort(observations.task[row], kind="stable")]
            task = observations.task[row]
        sizes = np.bincount(task)
        task_labels = tuple(tasks[index] for index in np.flatnonzero(sizes))
        by_task = Groups(sizes[sizes > 0], observations.split_weights(has_scale)[0][row])
        return cls(observations, row_positions, row, task, task_labels, by_task)

    def select(self, indices: Array) -> Self:
        """Return the cells at these increasing indices, which cover whole tasks."""
        groups = self.by_task.broadcast_to_cells(np.arange(len(self.task_labels)))[indices]
        groups, sizes = np.unique(groups, return_counts=True)
        return replace(
            self,
            row=self.row[indices],
            task=self.task[indices],
            task_labels=tuple(self.task_labels[group] for group in groups),
            by_task=Groups(sizes, self.weights[indices]),
        )

    @property
    def count(self) -> int:
        return len(self.row)

    @property
    def weights(self) -> Array:
        return self.by_task.weights

    @cached_property
    def pooled(self) -> Groups:
        """One group of all cells."""
        return Groups(np.array([self.count]), self.weights)

    @cached_property
    def y(self) -> Array:
        return self.gather_values(self.observations.Y)

    def gather_values(self, values: Array) -> Array:
        """Return the cells' entries, (n,), of an array with the shape of Y or one entry per row."""
        selected = values[self.row] if values.ndim == 1 else values[self.row, self.task]
        return np.asarray(selected, float)

    def gather_feature(self, feature_index: int) -> Array:
        """Return one feature of each cell, (n,)."""
        return self.gather_values(self.observations.X[..., feature_index])


def _select_rows(observations: Observations, rng: np.random.Generator) -> Array:
    """Return the positions of the used rows, or of random blocks with `MAX_CELL_COUNT` cells."""
    positions = np.flatnonzero(observations.used_row_mask)
    cell_count = np.count_nonzero(observations.observed_mask)
    if cell_count <= MAX_CELL_COUNT:
        return positions
    row_count = max(len(positions) * MAX_CELL_COUNT // int(cell_count), 1)
    block_size = min(max(row_count // _MIN_BLOCK_COUNT, 1), _MAX_BLOCK_SIZE)
    blocks = rng.choice(len(positions) // block_size, row_count // block_size, replace=False)
    return positions[(block_size * np.sort(blocks)[:, None] + np.arange(block_size)).ravel()]
