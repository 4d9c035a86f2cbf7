"""Independent Gaussian regressions that approximate the model, for the stepwise search."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.sufficient_statistics import (
    CenteredMoments,
    SufficientStatistics,
    is_nonconstant,
)
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.data_scales import build_response_model
from gmgig_ppl.hyperparameters.stepwise import Regressions, StepwiseFit
from gmgig_ppl.model.cell_families import CellGroup
from gmgig_ppl.model.spec import ModelSpec

_MIN_NOISE_VARIANCE = 1e-10  # of a standardized response
_MAX_SHARE_STEP = 4.0
_MIN_DEVIATION_SHARE = 1e-3


class Surrogate(ABC):
    """Holds the current `regressions`, whose noise and signal shares depend on the selection."""

    regressions: Regressions
    feature_scale: np.ndarray  # the unit of each feature in `regressions`, (D,)

    @abstractmethod
    def update(self, fit: StepwiseFit) -> None:
        """Replace `regressions`, given a fit to them."""


def build_surrogate(spec: ModelSpec, dataset: Dataset) -> Surrogate:
    """Return the surrogate for this family and layout."""
    family = spec.family
    statistics = dataset.statistics
    if not family.is_gaussian:
        rows = dataset.require_observations(f"The {family.name} likelihood")
        Y = np.asarray(rows.Y, float)
        responses = build_response_model(spec, dataset)
        sites = responses.get_prior_medians() | responses.estimate_parameters(rows)
        families = responses.bind(sites, np.ones(()), rows.trials, rows.task)
        Y = families.map_groups(_linearize_responses, Y)
        statistics = SufficientStatistics.from_observations(rows._replace(Y=Y), len(dataset.tasks))
    if not spec.has_separate_intercept:
        statistics = _remove_centering(statistics)
    if statistics.is_joint and statistics.layout == "wide":
        return SharedDesignSurrogate(statistics)
    return SeparateDesignSurrogate(statistics)


def _linearize_responses(group: CellGroup, Y: np.ndarray) -> np.ndarray:
    if group.family.has_units:
        return Y
    linearized, _ = group.linearize_response(Y, np.zeros_like(Y), np.ones(()))
    # A family without its own linearization returns the predictor, which is 0.
    return np.where(np.isnan(Y), Y, linearized) if np.any(linearized) else Y


def _remove_centering(statistics: SufficientStatistics) -> SufficientStatistics:
    """Return statistics with means of 0, whose centered products are those about the origin."""
    origin = np.zeros_like(statistics.moments.mean)
    products = statistics.moments.compute_products_about(origin)[..., :-1, :-1]
    return replace(statistics, moments=CenteredMoments(statistics.moments.weight, origin, products))


def _compute_inverse_scales(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return 1 / SD, or 0 for a constant column."""
    return np.where(is_nonconstant(mean, variance), variance, np.inf) ** -0.5


class SharedDesignSurrogate(Surrogate):
    """The combinations of the outputs in which both the noise and the signal are uncorrelated."""

    def __init__(self, statistics: SufficientStatistics) -> None:
        self.feature_scale = feature_scale = statistics.feature_scale
        D = len(feature_scale)
        weight, mean, products = statistics.moments
        scales = _compute_inverse_scales(mean[D:], products.diagonal()[D:] / weight)
        scales = np.r_[1 / feature_scale, scales]
        products = products * scales * scales[:, None]
        self._gram = products[:D, :D]
        self._cross_products = products[D:, :D]
        self._response_scatter = products[D:, D:]
        self._dof = max(statistics.counts.frequencies[0] - 1, 1)
        self._weight = float(weight)
        self._rotate(np.zeros_like(self._cross_products), np.zeros(D))

    def update(self, fit: StepwiseFit) -> None:
        self._rotate(np.linalg.solve(self._rotation, fit.compute_coefficients()), fit.variances)

    def _rotate(self, coefficients: np.ndarray, variances: np.ndarray) -> None:
        d = len(coefficients)
        selected = np.flatnonzero(variances)
        W = coefficients[:, selected]
        explained = self._cross_products[:, selected] @ W.T
        scatter = self._response_scatter - explained - explained.T
        scatter += W @ self._gram[np.ix_(selected, selected)] @ W.T
        sds = (scatter.diagonal() / self._weight).clip(_MIN_NOISE_VARIANCE) ** 0.5

        # Both covariances are shrunk towards a multiple of I, by d pseudo-observations.
        shrinkage = d / (d + max(self._dof - len(selected), 1))
        correlation = scatter / self._weight / sds / sds[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        eigenvalues = (1 - shrinkage) * eigenvalues.clip(0) + shrinkage
        whitening = (eigenvectors * eigenvalues**-0.5) @ eigenvectors.T / sds
        signals = whitening @ W
        signals = signals / np.linalg.norm(signals, axis=0).clip(_MIN_NOISE_VARIANCE)
        shares, axes = np.linalg.eigh(signals @ signals.T + np.eye(d))
        self._rotation = axes.T @ whitening

        squares = (self._rotation @ self._response_scatter * self._rotation).sum(1)
        prior_dof = CONFIG.selection_noise_dof
        self.regressions = Regressions(
            grams=self._gram[None],
            cross_products=self._rotation @ self._cross_products,
            response_squares=squares + prior_dof * self._weight / self._dof,
            dof=np.full(d, self._dof + prior_dof),
            signal_shares=shares / shares.mean(),
        )


class SeparateDesignSurrogate(Surrogate):
    """One regression within all tasks, one between their means, and one per task.

    The first two detect a shared coefficient, and the others a task's deviation from it.
    """

    def __init__(self, statistics: SufficientStatistics) -> None:
        self.feature_scale = feature_scale = statistics.feature_scale
        weight, mean, products = statistics.task_moments
        d = len(weight)
        is_long = statistics.layout == "long"
        if is_long:
            output_scales = np.full(d, _compute_inverse_scales(*statistics.pooled)[-1])
        else:
            variances = products[:, -1, -1] / np.where(weight > 0, weight, 1)
            output_scales = _compute_inverse_scales(mean[:, -1], variances)
        scales = np.column_stack([np.tile(1 / feature_scale, (d, 1)), output_scales])
        products = products * scales[:, None] * scales[:, :, None]
        # Only the groups of one output have comparable means.
        means = is_long * (scales * mean)[weight > 0]
        means = means - means.mean(0)
        self._products = np.concatenate([[products.sum(0), means.T @ means], products])
        dof = (statistics.counts.frequencies - 1).clip(0)
        self._dof = np.r_[dof.sum(), is_long * (len(means) - 1), dof]
        self._deviation_share = CONFIG.selection_deviation_share if d > 1 else 0.0
        self._build_regressions(np.zeros((d + 2, len(feature_scale))))

    def update(self, fit: StepwiseFit) -> None:
        coefficients = fit.compute_coefficients()
        selected = np.flatnonzero(fit.variances)
        if self._deviation_share and len(selected):
            # MacKay's step for the deviations, relative to that for the first regression.
            regressions = self.regressions
            noise = fit.residual_squares / regressions.dof
            squares = (coefficients[:, selected] ** 2 / fit.variances[selected]).sum(1)
            squares /= noise * regressions.signal_shares
            dof = fit.compute_effective_dof().sum(1)
            step = (squares[2:].sum() + 1) / (dof[2:].sum() + 1) * (dof[0] + 1) / (squares[0] + 1)
            share = self._deviation_share * np.clip(step, 1 / _MAX_SHARE_STEP, _MAX_SHARE_STEP)
            self._deviation_share = np.clip(share, _MIN_DEVIATION_SHARE, len(coefficients))
        coefficients[2:] += coefficients[0]
        self._build_regressions(coefficients)

    def _compute_residual_squares(self, coefficients: np.ndarray) -> np.ndarray:
        weights = np.column_stack([-coefficients, np.ones(len(coefficients))])
        return ((self._products @ weights[..., None])[..., 0] * weights).sum(1)

    def _build_regressions(self, coefficients: np.ndarray) -> None:
        """`coefficients` (2 + d, D) include the shared ones in the rows of the tasks."""
        is_task = np.arange(len(coefficients)) >= 2
        grams = self._products[:, :-1, :-1]
        shared = is_task[:, None] * coefficients[0]
        residual_squares = self._compute_residual_squares(coefficients)
        # The tasks share the prior of their noise variances.
        noise = residual_squares / self._dof.clip(1)
        noise[is_task] = residual_squares[is_task].sum() / max(self._dof[0], 1)
        noise = noise.clip(_MIN_NOISE_VARIANCE)
        # A shared coefficient has the same variance within and between tasks.
        shares = np.where(is_task, self._deviation_share, 1.0)
        if self._dof[:2].all():
            shares[1] = noise[0] / max(noise[1], noise[0] * self._dof[1] / self._dof[0])
        prior_dof = CONFIG.selection_noise_dof
        self.regressions = Regressions(
            grams=grams,
            cross_products=self._products[:, -1, :-1] - (grams @ shared[..., None])[..., 0],
            response_squares=self._compute_residual_squares(shared) + prior_dof * noise,
            dof=self._dof + prior_dof,
            signal_shares=shares,
        )
