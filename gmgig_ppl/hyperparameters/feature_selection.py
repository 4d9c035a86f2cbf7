"""The resolution of a prior that selects features: its global scale and its starting point.

The joint mode of the global and the local scales overestimates the global one, and then selects
noise. So a stepwise search selects the features, and their number sets the global scale.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.data_scales import compute_output_sds
from gmgig_ppl.hyperparameters.gig_scale import estimate_gig_unit
from gmgig_ppl.hyperparameters.stepwise import StepwiseFit, compute_prior_odds, improve_selection
from gmgig_ppl.hyperparameters.surrogate_regressions import build_surrogate
from gmgig_ppl.inference.nonconjugate import get_conjugate_surrogate
from gmgig_ppl.inference.strategy import has_kronecker_structure
from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model.covariance_priors import (
    CovariancePrior,
    FixedCovariance,
    GIGPrior,
    HorseshoePrior,
)
from gmgig_ppl.model.resolved import size_covariance_prior
from gmgig_ppl.model.spec import ModelSpec

# The ω of a common or unshrunk feature in the search, over the least detectable one.
_REQUIRED_VARIANCE_RATIO = 1e4


class _Selection(NamedTuple):
    """The result of the search, over the shrunk features. ω is that of a standardized feature."""

    variances: np.ndarray  # ω, (D,): 0 for an excluded feature, and above 0 for at least one
    detectable_variance: float  # the least ω that changes the likelihood
    feature_variances: np.ndarray  # the squared units of the features, (D,)


def resolve_selecting_prior(spec: ModelSpec, dataset: Dataset) -> CovariancePrior:
    """Return `spec.feature_cov`, with `selected_variances` if the search applies to it."""
    _validate_selection_size(spec, dataset)
    prior = spec.feature_cov
    shrunk = spec.partition_features(dataset.features).shrunk
    if not shrunk:
        return FixedCovariance(Diagonal(np.zeros(0)), True) if prior.is_unresolved else prior
    if prior.is_unresolved:
        return _build_horseshoe_prior(spec, dataset, _search_variances(spec, dataset, shrunk))
    gig_prior = size_covariance_prior("Omega", prior, len(shrunk)).conjugate_form
    # A GIG prior has its own scale, so only an estimated Σ can carry the global one.
    has_free_scale = spec.task_cov.is_unresolved and spec.sigma is None
    if not (has_free_scale and isinstance(gig_prior, GIGPrior)):
        return prior
    variances, detectable_variance, feature_variances = _search_variances(spec, dataset, shrunk)
    variances = variances / feature_variances
    unit = estimate_gig_unit(gig_prior, variances, detectable_variance / feature_variances)
    return prior if unit is None else replace(gig_prior, selected_variances=unit * variances)


def _validate_selection_size(spec: ModelSpec, dataset: Dataset) -> None:
    """Raise ValueError if a selecting prior needs a factorization per task that is too large."""
    if has_kronecker_structure(spec, dataset) and dataset.statistics.is_joint:
        return
    d = len(dataset.tasks)
    max_feature_count = round((limits.MAX_SELECTION_OPERATIONS / d) ** (1 / 3))
    limits.require_at_most(
        len(dataset.features),
        max(max_feature_count, limits.MAX_UNFACTORED_FEATURES),
        f"Features under a horseshoe or GIG prior, with a separate design for each of {d:,} tasks",
        "More features require a Gaussian likelihood, one X with a complete Y, and no common or "
        "unshrunk features.",
    )


def _build_horseshoe_prior(
    spec: ModelSpec, dataset: Dataset, selection: _Selection
) -> HorseshoePrior:
    variances = selection.variances
    # Under this scale, the prior odds that a feature is detectable are those of the selection.
    odds = compute_prior_odds(int(np.count_nonzero(variances)) - 1, len(variances))
    center = selection.detectable_variance * (np.pi / 2 * odds) ** 2
    units = _compute_variance_sum(spec, dataset) / variances.sum() / selection.feature_variances
    return HorseshoePrior.from_center(center * units, variances * units)


def _search_variances(spec: ModelSpec, dataset: Dataset, shrunk: list[int]) -> _Selection:
    surrogate = build_surrogate(spec, dataset)
    is_optional = np.isin(np.arange(len(dataset.features)), shrunk)
    required_variance = (
        _REQUIRED_VARIANCE_RATIO * surrogate.regressions.compute_detectable_variance()
    )
    variances = np.where(is_optional, 0.0, required_variance)
    row_count = dataset.statistics.counts.frequencies.sum()
    if dataset.statistics.layout != "long":
        row_count = dataset.statistics.counts.frequencies.max()
    max_count = int(min(CONFIG.max_selected_fraction * row_count, CONFIG.max_learned_features))
    unchanged_count = 0
    for _ in range(CONFIG.max_selection_passes):
        previous = variances
        variances = improve_selection(surrogate.regressions, variances, is_optional, max_count)
        unchanged_count = (unchanged_count + 1) * np.array_equal(previous > 0, variances > 0)
        if unchanged_count == CONFIG.unchanged_selection_passes:
            break
        surrogate.update(StepwiseFit(surrogate.regressions, variances))
    fit = StepwiseFit(surrogate.regressions, variances)
    variances = fit.estimate_variances()[shrunk]
    detectable_variance = surrogate.regressions.compute_detectable_variance()
    if not variances.any():
        # The other scales need one feature. The best one would bias them, so this is the median.
        order = np.argsort((fit.scores[:, shrunk] ** 2).sum(0))
        variances[order[len(order) // 2]] = detectable_variance
    return _Selection(variances, detectable_variance, surrogate.feature_scale[shrunk] ** 2)


def _compute_variance_sum(spec: ModelSpec, dataset: Dataset) -> float:
    """Return Σⱼ Ωⱼⱼ Var(xⱼ). It is 1 unless Σ has a given scale, so that Ω has to carry it."""
    if spec.task_cov.is_unresolved:
        return 1.0
    prior = size_covariance_prior("Sigma", spec.task_cov, len(dataset.tasks))
    task_variances = get_conjugate_surrogate("Sigma", prior).reference.diagonal()
    output_sds = compute_output_sds(dataset.statistics) if spec.family.has_units else 1.0
    ratios = output_sds**2 / np.where(task_variances > 0, task_variances, 1)
    return CONFIG.signal_fraction * float(np.exp(np.log(ratios).mean()))
