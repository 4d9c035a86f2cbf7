"""The number of latent row factors: when it is selected, and which factors the data support."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gmgig_ppl.backend import Scalar
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.structures import is_full_residual_cov_feasible
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.likelihoods.row_factors import (
    RowFactorLikelihood,
    RowFactorModel,
    compute_principal_components,
)
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.strategy import has_complete_gaussian_rows
from gmgig_ppl.model.covariance_priors import IsotropicFixedCovariance, UnresolvedPrior
from gmgig_ppl.model.row_factors import VARIANCE_RATE
from gmgig_ppl.model.spec import ModelSpec

_StageRunner: TypeAlias = Callable[[InferenceProblem, EMState], EMResult]
_OMITTED = UnresolvedPrior(None)
_FULL = UnresolvedPrior("full")


def plan_row_factors(spec: ModelSpec, dataset: Dataset) -> tuple[ModelSpec, int]:
    """Return `spec` with a `residual_rank`, and the largest rank that selection may replace it by.

    The second is 0 if the rank is not selected.
    """
    output_count = 1 if dataset.statistics.layout == "long" else len(dataset.tasks)
    family = spec.family
    max_rank = min(output_count - 1, CONFIG.max_residual_rank) * (spec.extra_predictor is None)
    rank = spec.residual_rank
    if rank:
        _validate_rank(spec, rank, output_count)
    elif rank is None and spec.residual_cov == _FULL and not family.is_gaussian:
        rank = max_rank
    if rank is not None or not max_rank or not _is_selectable(spec, dataset):
        max_rank = 0
    spec = replace(spec, residual_rank=rank or 0)
    if not family.has_scale:
        spec = replace(spec, residual_cov=IsotropicFixedCovariance(1.0))
    return spec, max_rank and _limit_rank(spec, dataset, max_rank)


def _validate_rank(spec: ModelSpec, rank: int, output_count: int) -> None:
    if output_count == 1:
        raise ValueError(
            f"residual_rank={rank} needs several outputs that share their rows, but the data have "
            "one output per row. Give each output its own column of Y."
        )
    if rank > output_count:
        raise ValueError(f"residual_rank={rank} exceeds the number of outputs, {output_count}.")
    if spec.family.is_gaussian and spec.residual_cov == _FULL:
        raise ValueError(
            f"residual_rank={rank} and residual_cov='full' both model the residual correlations. "
            "Use one of them."
        )


def _is_selectable(spec: ModelSpec, dataset: Dataset) -> bool:
    if spec.family.has_scale and spec.residual_cov != _OMITTED:
        return False
    if spec.residual_cov == UnresolvedPrior("diagonal") or dataset.observations is None:
        return False
    # A sampler repeats each row by its frequency.
    rows = dataset.observations
    has_whole_frequencies = rows.weights is None or not np.any(rows.row_frequencies % 1)
    return has_whole_frequencies and not is_full_residual_cov_feasible(spec, dataset)


def _limit_rank(spec: ModelSpec, dataset: Dataset, rank: int) -> int:
    """Return the largest rank up to `rank` whose time and memory stay within the limits."""
    row_count = dataset.require_observations("residual_rank").row_frequencies.sum()
    cell_count = row_count * len(dataset.tasks)
    if cell_count > CONFIG.max_factor_cells:
        return 0
    # Without factors, an iteration on Gaussian outputs would need only their sufficient statistics.
    is_incomplete = spec.family.is_gaussian and not has_complete_gaussian_rows(spec, dataset)
    if is_incomplete and cell_count * (len(dataset.features) + 1) ** 2 > CONFIG.max_factor_cost:
        return 0
    memory_rank = int((2 * CONFIG.max_factor_elements / row_count) ** 0.5 - 1.5)
    return max(min(rank, memory_rank, int(row_count) // CONFIG.min_rows_per_factor), 0)


def select_row_factors(
    result: EMResult,
    likelihood: RowFactorLikelihood,
    run_stage: _StageRunner,
) -> EMResult:
    """Return a fit with the row factors that the data support, or `result` if there are none.

    Args:
        result: A fit without row factors.
        likelihood: Of the same data, with the largest permitted number of factors.
        run_stage: Runs EM.
    """
    auxiliary = result.state.auxiliary or likelihood.init_auxiliary()
    residuals = likelihood.compute_residuals(auxiliary, result.theta, result.residual_cov)
    frequencies = likelihood.factor_model.frequencies
    eigenvalues, _ = compute_principal_components(residuals, frequencies, likelihood.residual_rank)
    N = frequencies.sum()
    d = residuals.shape[1]
    threshold = compute_noise_eigenvalue(N, d)
    significant_count = int((eigenvalues > threshold).sum())
    if not significant_count:
        return result

    # Strong factors lower the other eigenvalues, so these are candidates too.
    remaining_counts = d - np.arange(len(eigenvalues))
    remaining_means = (d - eigenvalues.cumsum() + eigenvalues) / remaining_counts
    is_candidate = eigenvalues > remaining_means * compute_noise_eigenvalue(N, remaining_counts)
    candidate_count = max(int(is_candidate.cumprod().sum()), significant_count)
    # With many rows most candidates are spurious, so all are tried only if the first few are kept.
    first_count = math.ceil(CONFIG.first_candidate_ratio * significant_count)
    for rank in sorted({min(first_count, candidate_count), candidate_count}):
        fit = fit_row_factors(result, likelihood, rank, run_stage)
        ratios = np.asarray(
            likelihood.factor_model.compute_signal_ratios(fit.state.auxiliary.factors)
        )
        is_significant = (-ratios).argsort().argsort() < significant_count
        # A factor that fits only noise has the ratio of an eigenvalue's excess over 1 + d/N.
        mask = ratios > np.where(
            is_significant, CONFIG.min_factor_ratio * (d / N) ** 0.5, threshold - 1 - d / N
        )
        if not mask.all():
            break
    if mask.all() or not mask.any():
        return fit if mask.any() else result
    likelihood = likelihood.with_factors(int(mask.sum()), get_variance_rate(fit))
    auxiliary = likelihood.select_row_factors(fit.state.auxiliary, mask)
    return run_stage(
        replace(fit.problem, likelihood=likelihood), fit.state._replace(auxiliary=auxiliary)
    )


def fit_row_factors(
    result: EMResult, likelihood: RowFactorLikelihood, rank: int, run_stage: _StageRunner
) -> EMResult:
    """Continue from `result` with `rank` factors, whose τ cannot fall below a detectable value."""
    rate = _compute_variance_rate(result, likelihood.factor_model)
    likelihood = likelihood.with_factors(rank, rate)
    auxiliary = result.state.auxiliary or likelihood.init_auxiliary()
    auxiliary = likelihood.add_row_factors(auxiliary, result.theta, result.residual_cov)
    fit = run_stage(
        replace(result.problem, likelihood=likelihood), result.state._replace(auxiliary=auxiliary)
    )
    # Strong factors lower the noise, and so make weaker ones detectable.
    rate = min(rate, _compute_variance_rate(fit, likelihood.factor_model))
    return replace(
        fit, problem=replace(fit.problem, likelihood=likelihood.with_factors(rank, rate))
    )


def _compute_variance_rate(result: EMResult, model: RowFactorModel) -> float:
    """Return the rate of τ's prior that adds a part of the least detectable τ to its estimate.

    The mean-field ELBO underestimates τ, and would otherwise remove the weaker factors. With the
    precision p per cell, a factor is detectable from τ = 1 / (p√(Nd)) on.
    """
    intercepts = np.zeros(result.theta.shape)
    intercepts[:, -1] = model.units**2
    task_precisions = result.compute_precision().multiply(intercepts)[:, -1]
    size = len(model.units) * model.frequencies.sum()
    return float(CONFIG.factor_variance_floor * size**0.5 / np.mean(task_precisions) / 2)


def get_variance_rate(result: EMResult) -> float:
    """Return the rate of the prior of τ in this fit."""
    likelihood = result.problem.likelihood
    if isinstance(likelihood, RowFactorLikelihood):
        return float(likelihood.factor_model.variance_rate)
    return VARIANCE_RATE


def compute_noise_eigenvalue(N: Scalar, d: Scalar) -> Scalar:
    """Return a high quantile of the largest eigenvalue of d independent columns' correlations.

    It is that of the Tracy–Widom law, for N rows (Johnstone, 2001).
    """
    edge = N**0.5 + d**0.5
    return edge * (edge + CONFIG.residual_eigenvalue_score * (N**-0.5 + d**-0.5) ** (1 / 3)) / N
