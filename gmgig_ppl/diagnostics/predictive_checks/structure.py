"""Checks for dependence of the residuals on a feature, the fitted value or the previous row."""

from typing import NamedTuple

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
    format_items,
)
from gmgig_ppl.diagnostics.predictive_checks.cells import Groups
from gmgig_ppl.diagnostics.predictive_checks.distribution import (
    format_likelihood,
    get_likelihood_advice,
)
from gmgig_ppl.diagnostics.predictive_checks.residuals import CLIP_BOUND, Residuals

_NONLINEAR_DEGREES = (2, 3)
_MAX_FEATURE_COUNT = 50
_SCREENING_ELEMENTS = 2**20
# A polynomial whose rms falls below this fraction by orthogonalization is rounding error.
_RANK_TOLERANCE = 1e-7
# Randomization dilutes a binary residual. With this correction, the threshold of nonlinearity
# corresponds to an omitted term with an SD of about 0.5 on the logit scale.
_BINARY_SIGNAL_FRACTION = 0.25
# The information in a randomized binary residual, relative to that in y − E[y | η].
_BINARY_RANDOMIZATION_EFFICIENCY = 0.6
# A lower bound on p(1 − p), which keeps the score test conservative for rare events.
_MIN_BINARY_VARIANCE = 0.02
_MIN_ATTENUATION = 0.25


class NonlinearityCheck(ModelCheck):
    """The fraction of the residual variance that a covariate's square and cube explain.

    At 0.1, the missing terms increase the prediction error by 5%.
    """

    name = "nonlinearity"
    threshold = 0.1
    includes_factors = True

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        feature_indices = _select_features(residuals)
        family_count = len(feature_indices) + 1

        def test_covariate(covariate: Array, has_common_units: bool) -> TaskEvidence:
            per_task, pooled = _test_polynomials(
                residuals, residuals.standardized, covariate, _NONLINEAR_DEGREES, has_common_units
            )
            if residuals.family.is_binary:
                pooled = Evidence.concatenate([pooled, _test_binary_score(residuals, covariate)])
            return TaskEvidence.from_unadjusted(per_task, pooled, family_count)

        evidence = [test_covariate(cells.gather_feature(index), True) for index in feature_indices]
        evidence.append(test_covariate(residuals.eta, _has_common_predictor_units(residuals)))
        selected = Evidence(*np.array([criterion.select_test(e.combined) for e in evidence]).T)
        statistic, p_value = criterion.select_test(selected)
        failures = criterion.find_failures(selected)
        if not len(failures):
            return CheckResult(statistic, p_value)

        # A feature is the more specific cause, so the fitted value is named only if none fails.
        feature_failures = failures[failures < len(feature_indices)]
        if len(feature_failures):
            features = [residuals.features[feature_indices[index]] for index in feature_failures]
            covariate = format_items("feature", features)
            tasks = evidence[feature_failures[0]].describe_tasks(cells, criterion)
            advice = (
                f"Add nonlinear terms of feature {features[0]} to X or to the formula, as in "
                "'y ~ poly(x, 3)' or 'y ~ bs(x, df=5)'."
            )
        else:
            covariate = "the fitted value"
            tasks = evidence[-1].describe_tasks(cells, criterion)
            advice = (
                "Add interactions to the formula, as in 'y ~ x * z', transform the response, or "
                "pass a likelihood= function with another link."
            )
        cause = f"The residuals are a nonlinear function of {covariate} {tasks}."
        return CheckResult(statistic, p_value, Failure(cause, advice))


class HeteroscedasticityCheck(ModelCheck):
    """The fraction of the variance of |z|'s normal scores that the fitted value explains.

    At 0.05, the residual SD changes by about 20% per SD of the fitted value.
    """

    name = "heteroscedasticity"
    threshold = 0.05

    def is_applicable(self, residuals: Residuals) -> bool:
        return not residuals.is_binary

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        scores = -special.ndtri(2 * special.ndtr(-np.abs(residuals.standardized)))
        scores = scores.clip(-CLIP_BOUND, CLIP_BOUND)
        has_common_units = _has_common_predictor_units(residuals)
        evidence = TaskEvidence.from_unadjusted(
            *_test_polynomials(residuals, scores, residuals.eta, (1,), has_common_units)
        )
        statistic, p_value = criterion.select_test(evidence.combined)
        if not len(criterion.find_failures(evidence.combined)):
            return CheckResult(statistic, p_value)
        cause = (
            "The variance of the standardized residuals changes with the fitted value "
            f"{evidence.describe_tasks(residuals.cells, criterion)}."
        )
        advice = get_likelihood_advice(residuals)
        if residuals.family.has_scale:
            option = format_likelihood(residuals, "'negative_binomial'")
            advice = (
                f"Transform the response, as in 'log(y) ~ x', or if it is a count try {option}."
            )
        return CheckResult(statistic, p_value, Failure(cause, advice))


class SerialCorrelationCheck(ModelCheck):
    """The correlation of a task's consecutive residuals. At 0.2, a mean's SD is 22% too small."""

    name = "serial correlation"
    threshold = 0.2
    includes_factors = True

    def run(self, residuals: Residuals, criterion: Criterion) -> CheckResult:
        cells = residuals.cells
        weights = _compute_pair_weights(residuals)
        current = residuals.standardized
        previous = np.roll(current, 1, axis=1)
        terms = (
            weights * current * previous,
            weights * (current**2 + previous**2) / 2,
            weights,
            weights * np.maximum(weights, 1),
        )

        def test_groups(groups: Groups, design_effect: float) -> Evidence:
            products, squares, total_weights, variances = map(groups.compute_sums, terms)
            correlations = _divide_or_zero(products, squares)
            sizes = _divide_or_zero(total_weights**2, variances) / design_effect
            return Evidence.from_samples(correlations, special.ndtr(-correlations * sizes**0.5))

        evidence = TaskEvidence.from_unadjusted(
            test_groups(cells.by_task, 1),
            test_groups(cells.pooled, residuals.compute_design_effect(2)),
        )
        statistic, p_value = criterion.select_test(evidence.combined)
        if not len(criterion.find_failures(evidence.combined)):
            return CheckResult(statistic, p_value)
        cause = (
            f"The residuals of consecutive rows have a correlation of {statistic:.2f} "
            f"{evidence.describe_tasks(cells, criterion)}, so the rows are not independent."
        )
        advice = (
            "Add the variable that orders the rows, as in 'y ~ x + bs(time, df=5)', or the "
            "previous row's response as a feature."
        )
        return CheckResult(statistic, p_value, Failure(cause, advice))


def _compute_pair_weights(residuals: Residuals) -> Array:
    """Return the weight of the pair of each cell and its predecessor in the same task, (n,).

    It is 0 where the row order depends on the response: in a task that is sorted by y, and in a
    frequency table of a discrete response.
    """
    cells = residuals.cells
    by_task = cells.by_task
    has_predecessor = np.diff(cells.task, prepend=-1) == 0
    differences = np.diff(cells.y, prepend=0) * has_predecessor
    is_ordered_by_response = (by_task.compute_sums(differences > 0) == 0) | (
        by_task.compute_sums(differences < 0) == 0
    )
    if not residuals.family.has_scale:
        is_ordered_by_response |= by_task.compute_sums(cells.weights > 1) > 0
    is_used = has_predecessor & ~by_task.broadcast_to_cells(is_ordered_by_response)
    return is_used * np.minimum(cells.weights, np.roll(cells.weights, 1))


def _estimate_attenuation(residuals: Residuals) -> float:
    """Return the fraction of an omitted term's variance that remains in the residuals.

    The fitted coefficients absorb a part of the term, which is about the mean leverage.
    """
    attenuation = max((1 - float(residuals.leverages.mean())) ** 2, _MIN_ATTENUATION)
    return attenuation * (_BINARY_SIGNAL_FRACTION if residuals.is_binary else 1)


def _has_common_predictor_units(residuals: Residuals) -> bool:
    return residuals.cells.observations.layout == "long" or not residuals.family.has_units


def _select_features(residuals: Residuals) -> Array:
    """Return the indices of all features, or of the 50 with the largest standardized effects."""
    cells = residuals.cells
    feature_count = len(residuals.features)
    if feature_count <= _MAX_FEATURE_COUNT:
        return np.arange(feature_count)
    subsample = slice(None, None, -(-cells.count * feature_count // _SCREENING_ELEMENTS))
    X = cells.observations.X
    rows = cells.row[subsample]
    X = X[rows, cells.task[subsample]] if X.ndim == 3 else X[rows]
    effects = residuals.predictor.moments.coefficient_means[0] ** 2 * X.var(0)
    fractions = _divide_or_zero(effects, effects.sum(1, keepdims=True)).sum(0)
    return np.argsort(-fractions, kind="stable")[:_MAX_FEATURE_COUNT]


class _Projection(NamedTuple):
    """The weighted sums of values times one polynomial in k groups, and their null variances."""

    sums: Array  # (S, k)
    variances: Array  # (S, k) or (k,); 0 where the covariate has too few distinct values


def _test_polynomials(
    residuals: Residuals,
    values: Array,
    covariate: Array,
    degrees: tuple[int, ...],
    has_common_units: bool,
) -> tuple[Evidence, Evidence]:
    """Return the per-task and the pooled tests of a regression on orthogonal polynomials.

    Args:
        residuals: Gives the cells and their dependence.
        values: The response, (S, n), which is standard normal under the model.
        covariate: (n,) or (S, n).
        degrees: The degrees of the polynomials.
        has_common_units: Whether the covariate is comparable between tasks. Only then is there a
            test that ignores the tasks, which has power also with one row per task.
    """
    cells = residuals.cells
    task_sizes = cells.by_task.effective_sizes
    total_size = cells.pooled.effective_sizes
    linear_effect = residuals.compute_design_effect(1)
    quadratic_effect = residuals.compute_design_effect(2)
    projections = _project_on_polynomials(values, covariate, cells.by_task, degrees)
    chi_square, dof = _compute_chi_square(projections)
    per_task = _test_chi_square(chi_square, dof, task_sizes)

    # The alternatives are a separate curve in each task, and the same curve in all tasks.
    separate_curves = _test_chi_square(
        chi_square.sum(-1, keepdims=True) / quadratic_effect,
        dof.sum(-1, keepdims=True) / quadratic_effect,
        task_sizes.sum() / quadratic_effect,
    )
    common_curves = [
        [
            _Projection(sums.sum(-1, keepdims=True), variances.sum(-1, keepdims=True))
            for sums, variances in projections
        ]
    ]
    if has_common_units:
        common_curves.append(_project_on_polynomials(values, covariate, cells.pooled, degrees))
    pooled = [separate_curves]
    for curve in common_curves:
        chi_square, dof = _compute_chi_square(curve)
        pooled.append(_test_chi_square(chi_square / linear_effect, dof, total_size / linear_effect))
    all_pooled = Evidence.concatenate(pooled)
    attenuation = _estimate_attenuation(residuals)
    return (
        per_task._replace(statistics=per_task.statistics / attenuation),
        all_pooled._replace(statistics=all_pooled.statistics / attenuation),
    )


def _test_binary_score(residuals: Residuals, covariate: Array) -> Evidence:
    """Test for one curve in all tasks with y − E[y | η], which has no randomization noise."""
    pooled = residuals.cells.pooled
    probabilities = special.expit(residuals.eta + residuals.factor_values)
    variances = np.maximum(probabilities * (1 - probabilities), _MIN_BINARY_VARIANCE)
    projections = _project_on_polynomials(
        residuals.cells.y - probabilities, covariate, pooled, _NONLINEAR_DEGREES, variances
    )
    evidence = _test_chi_square(*_compute_chi_square(projections), pooled.effective_sizes)
    attenuation = _estimate_attenuation(residuals) / _BINARY_RANDOMIZATION_EFFICIENCY
    return evidence._replace(statistics=evidence.statistics / attenuation)


def _project_on_polynomials(
    values: Array,
    covariate: Array,
    groups: Groups,
    degrees: tuple[int, ...],
    variances: Array | float = 1.0,
) -> list[_Projection]:
    """Project `values`, of these `variances`, on polynomials that are orthonormal in each group."""
    linear = _orthonormalize(covariate, [], groups)
    basis = [linear]
    while len(basis) < max(degrees):
        basis.append(_orthonormalize(linear * basis[-1], basis, groups))
    return [
        _Projection(
            groups.compute_sums(groups.weights * basis[degree - 1] * values),
            groups.compute_sums(groups.variance_weights * variances * basis[degree - 1] ** 2),
        )
        for degree in degrees
    ]


def _orthonormalize(vector: Array, basis: list[Array], groups: Groups) -> Array:
    """Remove each group's mean and components along `basis`, and scale to an rms of 1 or 0."""
    initial_rms = groups.compute_means(vector**2) ** 0.5
    vector = vector - groups.broadcast_to_cells(groups.compute_means(vector))
    for other in basis:
        vector -= other * groups.broadcast_to_cells(groups.compute_means(vector * other))
    rms = groups.compute_means(vector**2) ** 0.5
    multipliers = _divide_or_zero(rms > _RANK_TOLERANCE * initial_rms, rms)
    return vector * groups.broadcast_to_cells(multipliers)


def _compute_chi_square(projections: list[_Projection]) -> tuple[Array, Array]:
    """Return the sum of the squared standardized projections, and its degrees of freedom."""
    squares = [_divide_or_zero(sums**2, variances) for sums, variances in projections]
    return np.sum(squares, 0), np.sum([variances > 0 for _, variances in projections], 0)


def _test_chi_square(chi_square: Array, dof: Array, sizes: Array) -> Evidence:
    """The statistic is the explained fraction of the variance, less its mean under the model."""
    p_values = special.chdtrc(np.where(dof > 0, dof, 1), chi_square)
    return Evidence.from_samples((chi_square - dof) / sizes, p_values)


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return numerator / np.where(denominator > 0, denominator, np.inf)
