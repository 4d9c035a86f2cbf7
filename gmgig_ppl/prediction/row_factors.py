"""The posterior of each row's factors given its observed cells, by expectation propagation.

Each cell's likelihood is replaced by the Gaussian pseudo-observation that reproduces the moments of
its predictor (Minka, 2001). That is exact for Gaussian cells. Unlike the variational factor that EM
uses, it does not underestimate Var(u). Each cell's predictor also has independent noise, from the
uncertainty of its coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import backend, linalg
from gmgig_ppl.backend import Array
from gmgig_ppl.inference.likelihoods.row_products import pack, pack_weights, unpack
from gmgig_ppl.prediction.cells import PredictiveCells
from gmgig_ppl.prediction.predictive import CellPredictive, PseudoObservation

# It is constant, so that a row's result does not depend on the other rows.
_ITERATION_COUNT = 8
_STEP_SIZE = 0.8
_MIN_CAVITY_FRACTION = 1e-12
_MIN_RELATIVE_VARIANCE = 1e-10


class RowFactors(NamedTuple):
    """A Gaussian over each row's u."""

    mean: Array  # (n, k)
    covariance: Array  # (n, k, k), or (1, k, k) for all rows

    def compute_predictor_moments(self, loadings: Array) -> tuple[Array, Array]:
        """Return the means and the variances of Λu, which broadcast to (n, d)."""
        products = pack_weights(loadings[:, :, None] * loadings[:, None])
        return self.mean @ loadings.T, (pack(self.covariance) @ products.T).clip(0)


@dataclass(frozen=True, eq=False)
class RowFactorPosterior:
    """The factors of n rows, given one pseudo-observation of η for each of their d cells.

    Attributes:
        cells: Their predictors without the factors.
        loadings: Λ, (d, k).
        Y: The responses, with placeholders outside `observed_mask`.
        observed_mask: (n, d).
        observations: Zeros in the cells that are not observed.
    """

    cells: PredictiveCells
    loadings: Array
    Y: Array
    observed_mask: Array
    observations: PseudoObservation

    @classmethod
    def from_responses(
        cls,
        cells: PredictiveCells,
        loadings: Array,
        Y: Array,
        observed_mask: Array,
        compute_variance: Callable[[RowFactors], Array] | None = None,
    ) -> Self:
        """Run expectation propagation.

        Args:
            cells: As the attribute.
            loadings: As the attribute.
            Y: The responses, (n, d).
            observed_mask: As the attribute.
            compute_variance: Returns `cells.variance` given the factors, if it depends on them.
        """
        Y = cells.families.fill_unobserved(Y, observed_mask)
        value, precision = cells.families.map_groups(
            lambda group, y, eta: group.linearize_response(y, eta, group.scale), Y, cells.mean
        )
        precision = np.where(observed_mask, precision, 0)
        start = PseudoObservation(np.where(observed_mask, precision * value, 0), precision)
        posterior = cls(cells, loadings, Y, observed_mask, start)
        is_exact = all(group.family.is_gaussian for group in cells.families.groups)
        for iteration in range(1 if is_exact else _ITERATION_COUNT):
            if compute_variance and iteration in (0, _ITERATION_COUNT // 2):
                variance = compute_variance(posterior.factors)
                posterior = replace(posterior, cells=replace(cells, variance=variance))
            if not is_exact:
                posterior = posterior.step()
        return posterior

    def step(self, step_size: float = _STEP_SIZE) -> Self:
        """Move every pseudo-observation towards the one that matches its cell's moments."""
        pairs = zip(self.observations, self._matched[1], strict=True)
        observations = PseudoObservation(*(old + step_size * (new - old) for old, new in pairs))
        return replace(self, observations=observations)

    @cached_property
    def _messages(self) -> PseudoObservation:
        """The pseudo-observations of Λu."""
        shift, precision = self.observations
        ratio = 1 / (1 + precision * self.cells.variance)
        shift = np.where(self.observed_mask, ratio * (shift - precision * self.cells.mean), 0)
        return PseudoObservation(shift, np.where(self.observed_mask, ratio * precision, 0))

    @cached_property
    def _covariance_factor(self) -> Array:
        products = pack(self.loadings[:, :, None] * self.loadings[:, None])
        information = unpack(self._messages.precision @ products)
        return linalg.inverse_cholesky(np.eye(self.loadings.shape[1]) + information)

    @cached_property
    def factors(self) -> RowFactors:
        covariance = backend.matmul_transposed(self._covariance_factor, self._covariance_factor)
        mean = np.einsum("nij,nj->ni", covariance, self._messages.shift @ self.loadings)
        return RowFactors(mean, covariance)

    @cached_property
    def _cavities(self) -> tuple[Array, Array]:
        """The mean and the variance of each cell's Λu, given the other cells of its row."""
        mean, variance = self.factors.compute_predictor_moments(self.loadings)
        shift, precision = self._messages
        fraction = np.maximum(1 - precision * variance, _MIN_CAVITY_FRACTION)
        return (mean - variance * shift) / fraction, variance / fraction

    @cached_property
    def _matched(self) -> tuple[Array, PseudoObservation]:
        def match(
            cells: CellPredictive, y: Array, *guess: Array
        ) -> tuple[Array, PseudoObservation]:
            floor = _MIN_RELATIVE_VARIANCE * cells.residual_variance
            return replace(cells, variance=cells.variance + floor).match_moments(
                y, PseudoObservation(*guess)
            )

        mean, variance = self._cavities
        cavities = replace(self.cells, mean=self.cells.mean + mean, factor_variance=variance)
        with np.errstate(all="ignore"):
            log_densities, observations = cavities.map_predictives(
                match, self.Y, *self.observations
            )
        shift, precision = (np.where(self.observed_mask, array, 0) for array in observations)
        return np.where(self.observed_mask, log_densities, 0), PseudoObservation(shift, precision)

    @property
    def cell_log_densities(self) -> Array:
        """log p(y[n, t] | the other observed cells of row n), or 0 if it is not observed."""
        return self._matched[0]

    def compute_log_density(self) -> Array:
        """Return the log density of each row's observed cells with u integrated out, (n,)."""
        shift, precision = self._messages
        mean, variance = self._cavities
        # The log of the mean of each pseudo-observation over its cavity.
        exponents = (shift**2 * variance + (2 * shift - precision * mean) * mean) / (
            1 + precision * variance
        )
        corrections = self.cell_log_densities - (exponents - np.log1p(precision * variance)) / 2
        log_det = np.log(self._covariance_factor.diagonal(0, 1, 2)).sum(1)
        return corrections.sum(1) + log_det + (shift @ self.loadings * self.factors.mean).sum(1) / 2
