"""Numeric observations in the wide, paired or long layout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array, get_array_namespace


class Observations(NamedTuple):
    """The arguments of the NumPyro model function, with `precisions` before `trials`.

    | Layout | X         | Y      | task |
    |--------|-----------|--------|------|
    | wide   | (N, D)    | (N, d) | None |
    | paired | (N, d, D) | (N, d) | None |
    | long   | (N, D)    | (N,)   | (N,) |

    Attributes:
        X: The features.
        Y: The responses. NaN marks a missing entry, so unknown responses are all NaN.
        task: The task index of each row, in the long layout.
        weights: Each row's frequency times its precision, shape (N,). None means 1.
        offset: A known term of the linear predictor, with the shape of `Y`. None means 0.
        precisions: The positive divisor of R in each row, shape (N,). None means 1. In a family
            without a scale, it multiplies the log density, as a frequency does.
        trials: The number of trials behind each binomial response, with the shape of `Y`.
    """

    X: Array
    Y: Array
    task: Array | None = None
    weights: Array | None = None
    offset: Array | None = None
    precisions: Array | None = None
    trials: Array | None = None

    @property
    def layout(self) -> str:
        """One of "wide", "paired" and "long"."""
        if self.task is not None:
            return "long"
        return "paired" if self.X.ndim == 3 else "wide"

    @property
    def row_count(self) -> int:
        return len(self.X)

    @property
    def nbytes(self) -> int:
        """The size of `self.copy()`, which has 8 bytes per element."""
        return 8 * sum(array.size for array in self if array is not None)

    @property
    def row_weights(self) -> Array:
        """`weights`, or ones if it is None. Shape (N,)."""
        return np.ones(self.row_count) if self.weights is None else self.weights

    @property
    def row_precisions(self) -> Array:
        """`precisions`, or ones if it is None. Shape (N,)."""
        return np.ones(self.row_count) if self.precisions is None else self.precisions

    @property
    def row_frequencies(self) -> Array:
        """The number of times that each row counts, shape (N,)."""
        return self.row_weights if self.precisions is None else self.row_weights / self.precisions

    @property
    def single_copy_weights(self) -> Array:
        """The part of each row's weight that leaving out one copy of it removes, shape (N,)."""
        return np.minimum(self.row_weights, self.row_precisions)

    @property
    def observed_mask(self) -> Array:
        """True where `Y` is not NaN and the row weight is positive. It has the shape of `Y`."""
        is_present = ~get_array_namespace(self.Y).isnan(self.Y)
        return (is_present.T & (self.row_weights > 0)).T

    @property
    def used_row_mask(self) -> Array:
        """True for each row with at least one observed entry. Shape (N,)."""
        observed_mask = self.observed_mask
        if observed_mask.ndim == 1:
            return observed_mask
        return get_array_namespace(observed_mask).any(observed_mask, axis=1)

    @property
    def used_design_mask(self) -> Array:
        """True for each feature vector with an observed response. Shape `X.shape[:-1]`."""
        return self.used_row_mask if self.layout == "wide" else self.observed_mask

    def compute_feature_mean(self) -> tuple[Array, Array]:
        """Return the total weight and the mean (D,) of the feature vectors that are used."""
        xp = get_array_namespace(*self)
        is_used = self.used_design_mask
        weights = (is_used.T * self.row_weights).T.ravel()
        X = xp.where(is_used[..., None], self.X, 0).reshape(len(weights), self.X.shape[-1])
        total_weight = weights.sum()
        return total_weight, weights @ X / xp.where(total_weight > 0, total_weight, 1)

    def split_weights(self, has_scale: bool) -> tuple[Array, Array]:
        """Return the multipliers of the log density and of R, which broadcast with (N,) and Y."""
        if self.precisions is None or not has_scale:
            return self.row_weights, np.ones((self.row_count, 1)[: self.Y.ndim])
        return self.row_frequencies, 1 / self.precisions.reshape((-1, 1)[: self.Y.ndim])

    def sum_by_task(self, row_values: Array, task_count: int) -> np.ndarray:
        """Sum `row_values` (N,) over the rows that each task observes. Return shape (d,)."""
        observed_mask = self.observed_mask
        if self.task is None:
            return np.asarray(row_values @ observed_mask)
        return np.bincount(self.task[observed_mask], row_values[observed_mask], task_count)

    def scale_precisions(self, multiplier: float) -> "Observations":
        """Multiply each row's precision, and therefore its weight, by `multiplier`."""
        return self._replace(
            weights=self.row_weights * multiplier, precisions=self.row_precisions * multiplier
        )

    def take(self, index: slice | Array) -> "Observations":
        """Return the rows selected by a slice, a boolean mask or an array of indices."""
        return Observations._make(None if array is None else array[index] for array in self)

    def repeat_rows(self) -> "Observations":
        """Return each row as many times as its frequency, if all frequencies are whole numbers."""
        frequencies = np.asarray(self.row_frequencies)
        if np.any(frequencies % 1) or frequencies.max() <= 1:
            return self
        limits.require_memory(
            frequencies.sum() * self.nbytes / 8 / self.row_count,
            "the rows, each repeated by its weight",
            "Use method='em', or residual_rank=0.",
        )
        rows = self.take(np.repeat(np.arange(self.row_count), frequencies.astype(int)))
        return rows._replace(weights=rows.precisions)

    def copy(self) -> "Observations":
        """Return a copy in NumPy arrays: `task` as integers, and the others as float64."""
        return Observations(
            X=np.array(self.X, float),
            Y=np.array(self.Y, float),
            task=None if self.task is None else np.array(self.task, int),
            weights=None if self.weights is None else np.array(self.weights, float),
            offset=None if self.offset is None else np.array(self.offset, float),
            precisions=None if self.precisions is None else np.array(self.precisions, float),
            trials=None if self.trials is None else np.array(self.trials, float),
        )

    def iter_chunks(self, chunk_size: int) -> Iterator["Observations"]:
        """Yield views of at most `chunk_size` consecutive rows."""
        for start in range(0, self.row_count, chunk_size):
            yield self.take(slice(start, start + chunk_size))

    def iter_tasks(self, task_count: int) -> Iterator["Observations"]:
        """Yield the n observed entries of each task, with `X` (n, D) and `Y` (n,)."""
        observed_mask = self.observed_mask
        if self.task is not None:
            row_indices = np.flatnonzero(observed_mask)
            task_indices = self.task[row_indices]
            sorted_row_indices = row_indices[np.argsort(task_indices, kind="stable")]
            task_ends = np.cumsum(np.bincount(task_indices, minlength=task_count))
            for task_row_indices in np.split(sorted_row_indices, task_ends)[:-1]:
                yield self.take(task_row_indices)
            return
        for task_index in range(task_count):
            task_observations = Observations(
                X=self.X[:, task_index] if self.layout == "paired" else self.X,
                Y=self.Y[:, task_index],
                weights=self.weights,
                offset=None if self.offset is None else self.offset[:, task_index],
                precisions=self.precisions,
                trials=None if self.trials is None else self.trials[:, task_index],
            )
            yield task_observations.take(observed_mask[:, task_index])


def concatenate_observations(parts: Sequence[Observations]) -> Observations:
    """Concatenate rows of one layout. Omitted weights are 1, and omitted offsets are 0."""
    if any(part.weights is not None for part in parts):
        parts = [part._replace(weights=part.row_weights) for part in parts]
    if any(part.precisions is not None for part in parts):
        parts = [part._replace(precisions=part.row_precisions) for part in parts]
    if any(part.offset is not None for part in parts):
        parts = [
            part._replace(offset=np.zeros(part.Y.shape)) if part.offset is None else part
            for part in parts
        ]
    return Observations._make(
        None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*parts, strict=True)
    )
