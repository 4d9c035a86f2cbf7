"""The candidate structures for the covariances that a specification leaves unresolved."""

from dataclasses import replace

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.feature_selection import resolve_selecting_prior
from gmgig_ppl.inference import strategy
from gmgig_ppl.model.covariance_priors import TiedCovariance, UnresolvedPrior
from gmgig_ppl.model.spec import ModelSpec
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

_OMITTED = UnresolvedPrior(None)
_FULL = UnresolvedPrior("full")
_DIAGONAL = UnresolvedPrior("diagonal")
_FIXED = UnresolvedPrior("fixed")


def remove_residual_correlation(spec: ModelSpec) -> ModelSpec:
    """Make R diagonal if it is "full" or tied to a full Σ, for data that cannot identify it."""
    is_tied_to_full = spec.residual_cov.is_tied and not spec.task_cov.is_diagonal
    if spec.residual_cov == _FULL or is_tied_to_full:
        return replace(spec, residual_cov=_DIAGONAL, sigma=None)
    return spec


def list_covariance_structures(spec: ModelSpec, dataset: Dataset) -> list[ModelSpec]:
    """Return copies of `spec` in which every unresolved covariance has a structure."""
    if spec.feature_cov.selects_features:
        spec = replace(spec, feature_cov=resolve_selecting_prior(spec, dataset))
    d = len(dataset.tasks)
    D = len(spec.partition_features(dataset.features).shrunk)
    rows_per_task = dataset.statistics.marginals.weight.mean()
    is_correlated = d > 1 and is_full_residual_cov_feasible(spec, dataset)
    defaults = {
        "task_cov": _FULL if is_correlated and spec.residual_cov.is_tied else _DIAGONAL,
        "feature_cov": _DIAGONAL if CONFIG.max_learned_features >= D else _FIXED,
        "residual_cov": _FULL if is_correlated else _DIAGONAL,
    }
    changes: dict = {
        name: defaults[name]
        for name in COVARIANCE_OPTIONS.values()
        if getattr(spec, name) == _OMITTED
    }
    default = replace(spec, **changes)
    candidates = [default]
    if not (is_correlated and spec.residual_cov == _OMITTED):
        return candidates

    can_be_full = spec.task_cov in (_OMITTED, _FULL)
    if can_be_full and D > 0 and d <= min(rows_per_task, CONFIG.max_tied_tasks):
        candidates.append(replace(default, task_cov=_FULL, residual_cov=TiedCovariance()))
    # Among few tasks, a full Σ detects a related pair that would not justify a column of V. It
    # also makes V redundant, so rank defaults to 0.
    if spec.task_cov == _OMITTED and 1 < D < rows_per_task and d <= CONFIG.max_separate_full_tasks:
        candidates.append(replace(default, task_cov=_FULL, rank=spec.rank or 0))
    return candidates


def is_full_residual_cov_feasible(spec: ModelSpec, dataset: Dataset) -> bool:
    statistics = dataset.statistics
    if not strategy.supports_correlated_residuals(spec, dataset):
        return False
    if not (statistics.is_joint or dataset.has_small_observations):
        return False
    missing_fraction = strategy.compute_missing_fractions(dataset).mean()
    if missing_fraction > strategy.MARGINALIZATION_MISSING_FRACTION:
        return strategy.is_marginalization_cheap(dataset)
    d = len(dataset.tasks)
    if not strategy.has_kronecker_structure(spec, dataset):
        return d * len(dataset.features) <= CONFIG.max_full_coefficients
    rows_per_task = statistics.marginals.weight.mean()
    return d <= np.clip(rows_per_task, CONFIG.max_full_tasks_with_few_rows, CONFIG.max_full_tasks)
