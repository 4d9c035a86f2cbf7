"""The interface of a check, and the rule that turns its hypothesis tests into a result."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.diagnostics.predictive_checks.cells import Cells
from gmgig_ppl.diagnostics.predictive_checks.residuals import Residuals


class Evidence(NamedTuple):
    """The results of k one-sided hypothesis tests. A larger statistic is a larger misfit."""

    statistics: Array  # (k,)
    p_values: Array  # (k,); they may exceed 1 after `adjust_p_values`

    @classmethod
    def from_samples(cls, statistics: Array, p_values: Array) -> Self:
        """Return the medians of two arrays (S, k) over the posterior samples."""
        return cls(np.median(statistics, axis=0), np.median(p_values, axis=0))

    @classmethod
    def concatenate(cls, parts: Sequence["Evidence"]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def adjust_p_values(self, family_count: int = 1) -> Self:
        """Apply the Bonferroni correction, as one of `family_count` equally weighted sets."""
        return self._replace(p_values=self.p_values * len(self.p_values) * family_count)


class Criterion(NamedTuple):
    """A test fails if its misfit is both significant and large enough to be relevant."""

    significance_level: float
    threshold: float

    def find_failures(self, tests: Evidence) -> Array:
        """Return the indices of the failed tests, the most significant first."""
        order = np.lexsort((-tests.statistics, tests.p_values))
        is_failed = (tests.p_values < self.significance_level) & (
            tests.statistics >= self.threshold
        )
        return order[is_failed[order]]

    def select_test(self, tests: Evidence) -> tuple[float, float]:
        """Return the statistic and p-value of the most significant failed test, or else test."""
        failures = self.find_failures(tests)
        index = failures[0] if len(failures) else np.argmin(tests.p_values)
        return float(tests.statistics[index]), min(float(tests.p_values[index]), 1.0)


class Failure(NamedTuple):
    cause: str  # a sentence that names the rows or tasks
    advice: str  # a sentence that names the option to try


class CheckResult(NamedTuple):
    statistic: float
    p_value: float
    failure: Failure | None = None


class ModelCheck(ABC):
    """One posterior predictive check. `runner.CHECKS` lists the instances."""

    name: str
    # The least value of the statistic that is relevant in practice.
    threshold: float
    # Whether `run` receives `Residuals.with_factors`.
    includes_factors: bool = False

    def is_applicable(self, residuals: Residuals) -> bool:
        """Return False if the check has no meaning for this family or these data."""
        return True

    @abstractmethod
    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        """Test the residuals, with p-values that are adjusted for all tests of this check."""


class TaskEvidence(NamedTuple):
    """One hypothesis, tested in each task and in all tasks together, with adjusted p-values."""

    per_task: Evidence
    pooled: Evidence

    @classmethod
    def from_unadjusted(cls, per_task: Evidence, pooled: Evidence, family_count: int = 1) -> Self:
        """Give half of the significance level to the tasks, and half to the pooled tests."""
        return cls(
            per_task.adjust_p_values(2 * family_count), pooled.adjust_p_values(2 * family_count)
        )

    @property
    def combined(self) -> Evidence:
        return Evidence.concatenate([self.pooled, self.per_task])

    def describe_tasks(self, cells: Cells, criterion: Criterion) -> str:
        """Return a phrase that names the failed tasks, or else those with the most evidence."""
        indices = criterion.find_failures(self.per_task)
        if len(indices):
            return f"in {format_items('task', [cells.task_labels[index] for index in indices])}"
        indices = criterion._replace(significance_level=np.inf).find_failures(self.per_task)[:3]
        if not len(indices):
            return "across all tasks"
        labels = [cells.task_labels[index] for index in indices]
        return f"across the tasks, most clearly in {format_items('task', labels)}"


def format_items(noun: str, labels: Sequence[Hashable]) -> str:
    """Return a phrase such as "task a" or "tasks a, b"."""
    return f"{noun}{'s' if len(labels) > 1 else ''} {format_labels(labels)}"


def describe_cells(cells: Cells, indices: Array) -> str:
    """Return a phrase that names the rows and the tasks of these cells, in their order."""
    rows = cells.row_positions[cells.row[indices]].tolist()
    groups = np.searchsorted(np.cumsum(cells.by_task.sizes), indices, side="right").tolist()
    labels = [cells.task_labels[group] for group in dict.fromkeys(groups)]
    return f"{format_items('row', list(dict.fromkeys(rows)))} ({format_items('task', labels)})"
