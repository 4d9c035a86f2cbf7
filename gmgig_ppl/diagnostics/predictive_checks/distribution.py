"""Checks of the residuals' marginal distribution: its variance, its tails and its extremes."""

import numpy as np
from scipy import special

from gmgig_ppl.backend import Array
from gmgig_ppl.diagnostics.predictive_checks.base import (
    CheckResult,
    Criterion,
    Evidence,
    Failure,
    ModelCheck,
    TaskEvidence,
    describe_cells,
)
from gmgig_ppl.diagnostics.predictive_checks.cells import Groups
from gmgig_ppl.diagnostics.predictive_checks.residuals import CLIP_BOUND, Residuals
from gmgig_ppl.model.families import Binomial, NegativeBinomial, Ordinal, Poisson, StudentT

# For n standard normal values, Geary's ratio mean|z| / rms(z) has about these moments.
_GEARY_LIMIT = (2 / np.pi) ** 0.5  # the mean is this times 1 + 1/(4n)
_GEARY_VARIANCE = 1 - 3 / np.pi  # divided by n
_GEARY_SKEWNESS = -1.77  # divided by √n
_MIN_GEARY_SIZE = 8
# An outlier is relevant if its squared residual is at least this fraction of its task's size.
_MIN_OUTLIER_VARIANCE_FRACTION = 0.1
_MIN_RESIDUAL_VARIANCE = 0.25


class OverdispersionCheck(ModelCheck):
    """The mean of the squared, clipped residuals. At 1.3, a 90% interval covers 85%."""

    name = "overdispersion"
    threshold = 1.3

    def is_applicable(self, residuals: Residuals) -> bool:
        return not residuals.is_binary

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        squares = np.minimum(residuals.z**2, CLIP_BOUND**2)
        evidence = TaskEvidence.from_unadjusted(
            _test_variance(squares, cells.by_task, 1),
            _test_variance(squares, cells.pooled, residuals.compute_design_effect(2)),
        )
        statistic, p_value = criterion.select_test(evidence.combined)
        if not len(criterion.find_failures(evidence.combined)):
            return CheckResult(statistic, p_value)
        coverage = cells.pooled.compute_means(np.abs(residuals.z) < special.ndtri(0.95)).mean()
        responses = "training responses"
        if residuals.has_mixed_families:
            responses = f"{residuals.family.name} responses"
        cause = (
            "The responses vary more than the likelihood allows "
            f"{evidence.describe_tasks(cells, criterion)}. Its 90% intervals cover "
            f"{coverage:.0%} of all {responses}."
        )
        advice = get_likelihood_advice(residuals)
        if residuals.family.has_scale and not residuals.has_mixed_families:
            advice = (
                "Try residual_cov='diagonal' with a smaller prior_strength, so that each task has "
                "its own residual scale."
            )
        return CheckResult(statistic, p_value, Failure(cause, advice))


class HeavyTailCheck(ModelCheck):
    """rms(z) / mean|z|, relative to a normal's. It is 1.09 for a t with 5 degrees of freedom."""

    name = "heavy tails"
    threshold = 1.1

    def is_applicable(self, residuals: Residuals) -> bool:
        return not residuals.is_binary

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        evidence = TaskEvidence.from_unadjusted(
            _test_geary_ratio(residuals.z, cells.by_task, 1),
            _test_geary_ratio(residuals.z, cells.pooled, residuals.compute_design_effect(2)),
        )
        statistic, p_value = criterion.select_test(evidence.combined)
        if not len(criterion.find_failures(evidence.combined)):
            return CheckResult(statistic, p_value)
        magnitudes = residuals.magnitudes
        largest = np.flatnonzero(magnitudes >= min(CLIP_BOUND, magnitudes.max()))
        largest = largest[np.argsort(-magnitudes[largest])]
        cause = (
            "The residuals have heavier tails than the likelihood "
            f"{evidence.describe_tasks(cells, criterion)}. The largest are in "
            f"{describe_cells(cells, largest)}."
        )
        return CheckResult(statistic, p_value, Failure(cause, get_likelihood_advice(residuals)))


class OutlierCheck(ModelCheck):
    """The largest |z| among the cells that can change their task's residual variance by 10%."""

    name = "outliers"
    threshold = 4.0

    def is_applicable(self, residuals: Residuals) -> bool:
        return not isinstance(residuals.family, StudentT)

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        magnitudes = residuals.magnitudes / residuals.robust_scale
        if residuals.family.is_gaussian:
            # The fit moves toward an outlier, and a residual's variance is 1 − leverage.
            magnitudes /= np.maximum(1 - residuals.leverages, _MIN_RESIDUAL_VARIANCE) ** 0.5
        # A fractional weight tempers the likelihood, and so widens the sampled residuals.
        magnitudes *= np.minimum(cells.weights, 1) ** 0.5
        task_weights = cells.by_task.broadcast_to_cells(cells.by_task.total_weights)
        variance_fractions = np.maximum(cells.weights, 1) * magnitudes**2 / task_weights
        indices = np.flatnonzero(
            variance_fractions >= min(_MIN_OUTLIER_VARIANCE_FRACTION, variance_fractions.max())
        )
        p_values = 2 * special.ndtr(-magnitudes[indices]) * cells.count
        evidence = Evidence(magnitudes[indices], p_values)
        statistic, p_value = criterion.select_test(evidence)
        outliers = indices[criterion.find_failures(evidence)]
        outliers = outliers[variance_fractions[outliers] >= _MIN_OUTLIER_VARIANCE_FRACTION]
        if not len(outliers):
            return CheckResult(statistic, p_value)
        cause = (
            f"The response is up to {statistic:.1f} SDs from the fit in "
            f"{describe_cells(cells, outliers)}. Verify those values."
        )
        return CheckResult(statistic, p_value, Failure(cause, get_likelihood_advice(residuals)))


def format_likelihood(residuals: Residuals, option: str) -> str:
    """Return how to give the outputs of `residuals` the family `option`, which is source code."""
    if residuals.has_mixed_families:
        return f"{option} in likelihood= for those outputs"
    return f"GMGIG(likelihood={option})"


def get_likelihood_advice(residuals: Residuals) -> str:
    """Return the likelihood to try if the tails of the current one are too light."""
    family = residuals.family
    if family.is_gaussian:
        option = format_likelihood(residuals, "'student_t'")
        return f"Try {option}, or a transformation of a skewed response."
    if isinstance(family, StudentT) and family.dof is None:
        return "Try a transformation of a skewed response, or a likelihood= function."
    if family.has_scale:
        option = format_likelihood(residuals, "StudentT(dof=None)")
        return f"Try {option}, which estimates the degrees of freedom."
    if isinstance(family, Poisson):
        option = format_likelihood(residuals, "'negative_binomial'")
        return f"Try {option}."
    if residuals.is_binary:
        return "Correct any wrong labels, or exclude their rows with weights= of 0."
    if isinstance(family, Binomial):
        return (
            "The trials of a row are not independent. Add the features that they share, or give "
            "each row its own intercept with task=, or with several outputs increase residual_rank."
        )
    if isinstance(family, Ordinal):
        return (
            "The odds are not proportional. Merge adjacent categories, or fit one 'bernoulli' "
            "output for each threshold."
        )
    if isinstance(family, NegativeBinomial):
        return "Try a likelihood= function with zero inflation or heavier tails."
    return (
        "Try a likelihood= function with a dispersion parameter or heavier tails, or "
        "'negative_binomial' for counts."
    )


def _test_variance(squares: Array, groups: Groups, design_effect: float) -> Evidence:
    variances = groups.compute_means(squares)
    dof = groups.effective_sizes / design_effect
    return Evidence.from_samples(variances, special.chdtrc(dof, dof * variances))


def _test_geary_ratio(z: Array, groups: Groups, design_effect: float) -> Evidence:
    """Test the lower tail of Geary's ratio, by a gamma distribution with its first 3 moments."""
    rms = groups.compute_means(z**2) ** 0.5
    ratios = np.divide(groups.compute_means(np.abs(z)), rms, out=np.ones_like(rms), where=rms > 0)
    sizes = groups.effective_sizes / design_effect
    scores = (_GEARY_LIMIT * (1 + 0.25 / sizes) - ratios) * (sizes / _GEARY_VARIANCE) ** 0.5
    shape = 4 * sizes / _GEARY_SKEWNESS**2
    p_values = special.gammaincc(shape, np.maximum(shape + scores * shape**0.5, 0))
    is_testable = sizes >= _MIN_GEARY_SIZE
    return Evidence.from_samples(
        np.where(is_testable, _GEARY_LIMIT / ratios, 1), np.where(is_testable, p_values, 1)
    )
