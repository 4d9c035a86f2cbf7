"""The posterior of the training rows' factors, given one posterior sample of the other sites."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.model.numpyro_model import compute_linear_predictor
from gmgig_ppl.model.row_factors import LOADINGS
from gmgig_ppl.pipeline import FitResult
from gmgig_ppl.prediction.cells import PredictiveCells
from gmgig_ppl.prediction.link_covariance import compute_link_variances
from gmgig_ppl.prediction.moments import PosteriorMoments
from gmgig_ppl.prediction.row_factors import RowFactorPosterior

_CHUNK_ELEMENTS = 2**18

Sample = Mapping[str, Array]  # one value of each site, where "R" is the diagonal of R


def standardize_loadings(moments: PosteriorMoments) -> Array:
    """Return the correlation of each output's link-scale residual with each factor, (d, k)."""
    loadings = moments.loadings
    variances = compute_link_variances(moments) + loadings.factor_variances
    return loadings.mean / variances[:, None] ** 0.5


def iter_samples(result: FitResult, sites: dict[str, Array]) -> Iterator[Sample]:
    """Yield each sample of `sites` (chains, draws, ...)."""
    variances = result.moments.fitted.get_covariance_samples("R", sites).diagonal()
    arrays = {name: np.asarray(values) for name, values in (sites | {"R": variances}).items()}
    for index in np.ndindex(sites["mu"].shape[:2]):
        yield {name: values[index] for name, values in arrays.items()}


@dataclass(frozen=True, eq=False)
class FactorInference:
    """Expectation propagation in one chunk of rows, started at the posterior mean's solution."""

    result: FitResult
    positions: slice  # of `rows` among all rows
    rows: Observations
    start: RowFactorPosterior

    @classmethod
    def iter_chunks(cls, result: FitResult, observations: Observations) -> Iterator[Self]:
        moments = result.fitted_moments
        W, mu = moments.coefficient_means
        means = moments.fitted.approximation.site_means | {
            "W": W,
            "mu": mu,
            "R": moments.residual_variance,
        }
        row_size = moments.task_count + result.model.residual_rank**2
        chunk_size = max(_CHUNK_ELEMENTS // row_size, 1)
        for first in range(0, observations.row_count, chunk_size):
            positions = slice(first, first + chunk_size)
            rows = observations.take(positions)
            cells = _build_cells(result, rows, means)
            start = RowFactorPosterior.from_responses(
                cells, means[LOADINGS], rows.Y, rows.observed_mask
            )
            yield cls(result, positions, rows, start)

    def infer_factors(self, sample: Sample) -> RowFactorPosterior:
        """Return the posterior after one undamped step, which is exact for Gaussian cells."""
        posterior = RowFactorPosterior(
            _build_cells(self.result, self.rows, sample),
            sample[LOADINGS],
            self.start.Y,
            self.start.observed_mask,
            self.start.observations,
        )
        return posterior.step(step_size=1.0)


def _build_cells(result: FitResult, rows: Observations, sample: Sample) -> PredictiveCells:
    """Return the cells without the factors, whose predictors the sample determines."""
    d = result.model.task_count
    eta = compute_linear_predictor(rows, sample["W"][:d], sample["mu"][:d])
    families = result.model.responses.bind_rows(sample, sample["R"], rows)
    return PredictiveCells(families, eta, np.zeros(()), np.full((), np.inf))
