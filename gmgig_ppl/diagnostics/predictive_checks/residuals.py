"""The residuals of the training cells under posterior samples of the coefficients.

If the data come from the model, a posterior sample has the same joint distribution with them as
the true coefficients. The quantile residuals under that sample are therefore standard normal, and
independent of X, of the sampled predictor and of other rows, however few rows a task has. Residuals
from the posterior mean, and leave-one-out residuals, are correlated within a task. The same holds
for a sample of each row's factors given its cells.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import special

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.predictive_checks.cells import Cells
from gmgig_ppl.diagnostics.predictive_checks.quantile_residuals import compute_quantile_residuals
from gmgig_ppl.diagnostics.sampled_factors import (
    FactorInference,
    Sample,
    iter_samples,
    standardize_loadings,
)
from gmgig_ppl.linalg import Dense
from gmgig_ppl.model.cell_families import CellGroup
from gmgig_ppl.model.families import Family
from gmgig_ppl.model.row_factors import LOADINGS
from gmgig_ppl.pipeline import FitResult
from gmgig_ppl.prediction.link_covariance import compute_link_variances
from gmgig_ppl.prediction.predictor import Predictor

# The number of posterior samples decreases from the maximum to 1, to stay within this many values.
_MAX_SAMPLED_ELEMENTS = 2**19
_MAX_SAMPLE_COUNT = 25
# The bound on a residual in any statistic that a few outliers should not determine.
CLIP_BOUND = 3.0
# A task's residual variance is shrunk to the pooled one with the weight of this many cells.
_POOLED_VARIANCE_WEIGHT = 5
_DIFFERENCE_STEP = 1e-3  # in posterior SDs of η
_MAX_CORRELATION_ROWS = 200


class SampledFactors(NamedTuple):
    """The row factors' part of the predictors of n cells, in S posterior samples."""

    values: Array  # Λu, (S, n)
    variances: Array  # its variance in a new row, (S, n)


@dataclass(frozen=True, eq=False)
class Residuals:
    """The input of every check, for the n cells of one family and S posterior samples.

    Attributes:
        predictor: The fit's moments, with the rows of `cells`.
        features: The feature labels.
        cells: The observed cells.
        group: Their family. Variances and its parameters are fixed at their posterior means.
        eta: The sampled linear predictors without any row factors, (S, n).
        z: The quantile residuals given `eta` and `factors`, (S, n).
        factors: A sample given each row's cells, or None if the model has no row factors.
        includes_factors: Whether `z` includes `factors`, and so is correlated within a row.
    """

    predictor: Predictor
    features: tuple[Hashable, ...]
    cells: Cells
    group: CellGroup
    eta: Array
    z: Array
    factors: SampledFactors | None
    includes_factors: bool = False

    @property
    def family(self) -> Family:
        return self.group.family

    @property
    def has_mixed_families(self) -> bool:
        """Whether the fit has outputs of another family."""
        return self.group.positions is not None

    @property
    def factor_values(self) -> Array:
        """Λu, which broadcasts with `eta`."""
        return np.zeros((1, 1)) if self.factors is None else self.factors.values

    @cached_property
    def with_factors(self) -> "Residuals":
        """The residuals of a row whose factors are not known.

        They are (σz + Λu) / √(σ² + Var(Λu)), for the SD σ of the output's noise on the link scale.
        Under the model z and u are independent, so these are standard normal too. Unlike `z`, they
        show a trend that the outputs share, which the factors absorb.
        """
        if self.factors is None or self.includes_factors:
            return self
        noise_variance = self.group.scale**2
        if not self.family.has_scale:
            noise_variance = compute_link_variances(self.predictor.moments)[self.cells.task]
        total = noise_variance**0.5 * self.z + self.factors.values
        z = total / (noise_variance + self.factors.variances) ** 0.5
        return replace(self, z=z, includes_factors=True)

    @cached_property
    def is_binary(self) -> bool:
        """Whether every y is 0 or 1, so that its mean determines its distribution."""
        return not self.family.has_scale and bool(np.isin(self.cells.y, (0, 1)).all())

    @cached_property
    def standardized(self) -> Array:
        """`z`, clipped and divided by its task's SD where that exceeds 1, (S, n).

        Overdispersion and outliers do not inflate a statistic of these values.
        """
        by_task = self.cells.by_task
        clipped = self.z.clip(-CLIP_BOUND, CLIP_BOUND)
        variances = (
            by_task.effective_sizes * by_task.compute_means(clipped**2)
            + _POOLED_VARIANCE_WEIGHT * self.cells.pooled.compute_means(clipped**2)
        ) / (by_task.effective_sizes + _POOLED_VARIANCE_WEIGHT)
        return clipped / by_task.broadcast_to_cells(np.maximum(variances, 1) ** 0.5)

    @cached_property
    def magnitudes(self) -> Array:
        """The median of |z| over the posterior samples, (n,)."""
        return np.median(np.abs(self.z), axis=0)

    @cached_property
    def robust_scale(self) -> float:
        """The SD of `z` from its median absolute value, or 1 if that is smaller."""
        return max(float(np.median(self.magnitudes) / special.ndtri(0.75)), 1.0)

    @cached_property
    def leverages(self) -> Array:
        """Var(η) · −∂² log p(y | η)/∂η² for one copy of each cell, clipped to [0, 1], (n,).

        Any row factors are integrated out of p, in a quadratic approximation at their mean.
        """

        def compute_moments(rows: Observations) -> Array:
            predictive = self.predictor.build_predictive(rows)
            return np.stack([predictive.mean, predictive.variance], -1)

        moments = self.predictor.map_chunks(compute_moments)
        mean = self.cells.gather_values(moments[..., 0]) + self.factor_values.mean(0)
        variance = self.cells.gather_values(moments[..., 1])
        sd = variance**0.5
        left, right = (
            self.group.compute_derivatives(self.cells.y, mean + step * sd).eta_gradient
            for step in (-_DIFFERENCE_STEP, _DIFFERENCE_STEP)
        )
        leverages = (sd * (left - right) / (2 * _DIFFERENCE_STEP)).clip(0)
        if self.factors is not None:
            leverages *= variance / (variance + leverages * self.factors.variances.mean(0))
        return (leverages * np.minimum(self.cells.weights, 1)).clip(0, 1)

    @cached_property
    def _absolute_correlations(self) -> Array:
        """Rows of the correlation matrix of `z` between tasks."""
        moments = self.predictor.moments
        if self.includes_factors:
            loadings = standardize_loadings(moments)[np.unique(self.cells.task)]
            selected = np.arange(len(loadings))[:: len(loadings) // _MAX_CORRELATION_ROWS + 1]
            correlations = np.abs(loadings[selected] @ loadings.T)
            correlations[np.arange(len(selected)), selected] = 1
            return correlations
        if not self.predictor.has_correlated_cells:
            return np.ones((1, 1))
        return np.abs(Dense(moments.compute_residual_covariance()).to_correlation())

    def compute_design_effect(self, degree: int) -> float:
        """Return a bound on the factor by which correlated residuals inflate a sum's variance.

        Args:
            degree: 1 for a sum over tasks of linear functions of `z`, and 2 for even functions.
        """
        return float((self._absolute_correlations**degree).sum(1).mean())


def compute_residuals(result: FitResult, observations: Observations, seed: int) -> list[Residuals]:
    """Return the residuals of each family that has an observed cell."""
    rng = np.random.default_rng([seed, 2])
    moments = result.conditional_moments
    responses = result.model.responses
    cells = Cells.from_observations(observations, result.dataset.tasks, responses.has_scale, rng)
    rows = cells.observations
    predictor = Predictor(moments, rows)
    element_count = max(cells.count, moments.coefficient_means[0].size)
    sample_count = min(max(_MAX_SAMPLED_ELEMENTS // element_count, 1), _MAX_SAMPLE_COUNT)
    samples = list(iter_samples(result, moments.sample(sample_count, seed)))
    eta = np.empty((sample_count, cells.count))
    for index, sample in enumerate(samples):
        compute_eta = partial(_compute_eta, sample["W"], sample["mu"])
        eta[index] = cells.gather_values(predictor.map_chunks(compute_eta))
        if extra := result.extra_predictor:
            values = {name: sample[name] for name in extra.latent_sites}
            eta[index] += cells.gather_values(extra.evaluate(values, rows.X, rows.task))
    factors = _sample_factors(result, cells, samples, rng) if result.model.residual_rank else None

    relative_variance = rows.split_weights(responses.has_scale)[1].ravel()[cells.row]
    scale = (moments.residual_variance[cells.task] * relative_variance) ** 0.5
    trials = None if rows.trials is None else cells.gather_values(rows.trials)
    parts = []
    for group in responses.bind(moments.fitted.family_sites, scale, trials, cells.task).groups:
        if group.positions is not None and not len(group.positions):
            continue
        group_cells = cells if group.positions is None else cells.select(group.positions)
        group_eta = group.take(eta)
        group_factors = factors and SampledFactors(*map(group.take, factors))
        total_eta = group_eta + group_factors.values if group_factors else group_eta
        z = compute_quantile_residuals(group, group_cells.y, total_eta, rng)
        residuals = Residuals(
            predictor, result.dataset.features, group_cells, group, group_eta, z, group_factors
        )
        # Every check of a Gaussian output uses its whole residual, as it does under a full R.
        parts.append(residuals.with_factors if group.family.is_gaussian else residuals)
    return parts


def _sample_factors(
    result: FitResult, cells: Cells, samples: list[Sample], rng: np.random.Generator
) -> SampledFactors:
    """Sample each row's factors given its cells, once for each of the `samples`."""
    means = result.fitted_moments.fitted.family_sites | {
        "R": result.fitted_moments.residual_variance
    }
    shape = (len(samples), cells.observations.row_count, result.model.residual_rank)
    factors = rng.standard_normal(shape)
    for chunk in FactorInference.iter_chunks(result, cells.observations):
        for sample, noise in zip(samples, factors[:, chunk.positions], strict=True):
            mean, covariance = chunk.infer_factors({**sample, **means}).factors
            noise[:] = mean + (np.linalg.cholesky(covariance) @ noise[..., None])[..., 0]
    loadings = np.array([sample[LOADINGS] for sample in samples])
    values = [cells.gather_values(u @ x.T) for u, x in zip(factors, loadings, strict=True)]
    return SampledFactors(np.array(values), (loadings**2).sum(-1)[:, cells.task])


def _compute_eta(W: Array, mu: Array, rows: Observations) -> Array:
    if rows.task is not None:
        eta = np.einsum("nj,nj->n", rows.X, W[rows.task]) + mu[rows.task]
    elif rows.layout == "paired":
        eta = np.einsum("ntj,tj->nt", rows.X, W) + mu
    else:
        eta = rows.X @ W.T + mu
    return eta if rows.offset is None else eta + rows.offset
