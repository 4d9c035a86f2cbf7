"""How the cells of a row depend on each other: not at all, through a full R, or through factors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.likelihoods import row_products
from gmgig_ppl.prediction.cells import PredictiveCells
from gmgig_ppl.prediction.moments import PosteriorMoments
from gmgig_ppl.prediction.predictive import compute_student_log_density
from gmgig_ppl.prediction.row_factors import RowFactorPosterior, RowFactors

_ARRAYS_PER_FACTOR_CELL = 8


@dataclass(frozen=True, eq=False)
class RowDependence(ABC):
    """In each method, `cells` are the marginal distributions of the cells of `rows`."""

    moments: PosteriorMoments

    @property
    def elements_per_row(self) -> int:
        """The size of the temporary arrays of a method, per row."""
        return self.moments.task_count

    @abstractmethod
    def condition(self, rows: Observations, cells: PredictiveCells) -> PredictiveCells:
        """Return the distribution of each missing cell, given the observed cells of its row."""

    @abstractmethod
    def compute_log_density(self, rows: Observations, cells: PredictiveCells) -> Array:
        """Return the joint log density of each row's observed cells, (n,)."""


class IndependentCells(RowDependence):
    def condition(self, rows: Observations, cells: PredictiveCells) -> PredictiveCells:
        return cells

    def compute_log_density(self, rows: Observations, cells: PredictiveCells) -> Array:
        mask = rows.observed_mask
        log_densities = np.where(mask, cells.compute_log_density(rows.Y, mask), 0)
        return log_densities if log_densities.ndim == 1 else log_densities.sum(1)


class JointlyGaussianCells(RowDependence):
    """A row has a multivariate t distribution, which accounts for the uncertainty of R."""

    @property
    def elements_per_row(self) -> int:
        return self.moments.task_count**2

    def condition(self, rows: Observations, cells: PredictiveCells) -> PredictiveCells:
        mask = rows.observed_mask
        predictor_cov = self.moments.compute_predictor_covariance(np.nan_to_num(rows.X))
        residual_cov = self.moments.compute_residual_covariance()
        covariance = predictor_cov + residual_cov
        # These map a row's residuals to their errors of prediction from the observed ones.
        gain = np.linalg.solve(
            linalg.mask_covariance(covariance, mask), mask[..., None] * covariance
        ).mT
        errors = np.eye(len(residual_cov)) - gain
        mean = cells.mean + (gain @ np.where(mask, rows.Y - cells.mean, 0)[..., None])[..., 0]
        variance, noise = (
            ((errors @ part) * errors).sum(-1).clip(0) for part in (predictor_cov, residual_cov)
        )
        families = self.moments.fitted.model.responses.bind({}, noise**0.5)
        return replace(cells, families=families, mean=mean, variance=variance)

    def compute_log_density(self, rows: Observations, cells: PredictiveCells) -> Array:
        mask = rows.observed_mask
        dof = float(self.moments.fitted.residual_dof.min())
        covariance = self.moments.compute_predictor_covariance(np.nan_to_num(rows.X))
        covariance = (covariance + self.moments.compute_residual_covariance()) * (1 - 2 / dof)
        distances, half_log_det = linalg.whiten_masked(rows.Y - cells.mean, covariance, mask)
        return compute_student_log_density(distances, mask.sum(1), dof) - half_log_det


class FactorCells(RowDependence):
    @property
    def elements_per_row(self) -> int:
        d, k = self.moments.loadings.mean.shape
        return _ARRAYS_PER_FACTOR_CELL * d + k * (k + self.moments.loadings.cross.shape[-1])

    def infer_factors(self, rows: Observations, cells: PredictiveCells) -> RowFactorPosterior:
        """Return the posterior of each row's factors, given its observed cells."""
        loadings = self.moments.loadings
        x = self.moments.transform_features(np.nan_to_num(rows.X))
        cells = replace(cells, variance=np.nan_to_num(cells.variance))

        def compute_variance(factors: RowFactors) -> Array:
            """Return Var(θx + Λ E[u]) plus the variance that Cov(Λ) Cov(u) adds."""
            u = factors.mean
            second_moments = row_products.pack(factors.covariance + u[:, :, None] * u[:, None])
            variance = (
                cells.variance + second_moments @ row_products.pack_weights(loadings.covariance).T
            )
            for column, cross in zip(u.T, loadings.cross.swapaxes(0, 1), strict=True):
                variance += 2 * column[:, None] * row_products.compute_predictors(x, cross)
            return variance.clip(0)

        return RowFactorPosterior.from_responses(
            cells, loadings.mean, rows.Y, rows.observed_mask, compute_variance
        )

    def condition(self, rows: Observations, cells: PredictiveCells) -> PredictiveCells:
        posterior = self.infer_factors(rows, cells)
        mean, variance = posterior.factors.compute_predictor_moments(posterior.loadings)
        return replace(posterior.cells, mean=cells.mean + mean, factor_variance=variance)

    def compute_log_density(self, rows: Observations, cells: PredictiveCells) -> Array:
        mask = rows.observed_mask
        joint = self.infer_factors(rows, cells).compute_log_density()
        # A single cell has the marginal that the other methods use.
        if (is_single := mask.sum(1) == 1).any():
            single = IndependentCells(self.moments).compute_log_density(rows, cells)
            return np.where(is_single, single, joint)
        return joint


def select_dependence(moments: PosteriorMoments, observations: Observations) -> RowDependence:
    if observations.task is not None:
        return IndependentCells(moments)
    if moments.fitted.model.residual_rank:
        return FactorCells(moments)
    is_diagonal = moments.fitted.approximation.covariances["R"].is_diagonal
    return IndependentCells(moments) if is_diagonal else JointlyGaussianCells(moments)
