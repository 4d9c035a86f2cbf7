"""The cumulative logit family: P(y ≤ level j) = sigmoid(cⱼ − η), with increasing cutpoints c.

The cutpoints of an output have the mean 0, so that its intercept is identified. The gaps between
them are therefore the parameters.
"""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
from scipy import special

from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.distributions.ordinal import OrdinalLogistic
from gmgig_ppl.model.families.augmentation import Augmentation, PolyaGammaAugmentation
from gmgig_ppl.model.families.base import (
    LEVELS,
    DiscreteFamily,
    FamilyParameter,
    LogDensityDerivatives,
    Parameters,
    compute_logistic_variance,
    compute_softplus,
)

CUTPOINT_GAPS = "cutpoint_gaps"
# Stands for an infinite cutpoint, at which a gradient would be NaN.
_OUTER_CUTPOINT = 1e4
_PRIOR_CUTPOINT_RANGE = 6.0  # the number of levels times the prior median of a gap
_PRIOR_LOG_SD = 1.25


@dataclass(frozen=True)
class Ordinal(DiscreteFamily):
    name = "ordinal"
    has_levels = True
    vector_parameters = (LEVELS, CUTPOINT_GAPS)
    response_description = "the categories that it had in the training data"

    def list_parameters(self, levels: tuple[float, ...]) -> list[FamilyParameter]:
        median = _PRIOR_CUTPOINT_RANGE / len(levels)
        size = len(levels) - 2
        return [FamilyParameter(CUTPOINT_GAPS, median, _PRIOR_LOG_SD, size, is_orthogonal=False)]

    def estimate_parameters(
        self, y: np.ndarray, weights: np.ndarray, levels: tuple[float, ...]
    ) -> dict[str, np.ndarray]:
        counts = np.bincount(np.searchsorted(levels, y), weights, len(levels)) + 0.5
        return {CUTPOINT_GAPS: np.diff(special.logit(counts.cumsum()[:-1] / counts.sum()))}

    def compute_cutpoints(self, parameters: Parameters) -> Array:
        """Return the upper cutpoint of each of J levels, (..., J). It is far for the last level."""
        gaps = parameters[CUTPOINT_GAPS]
        xp = get_array_namespace(gaps)
        zero = np.zeros((*gaps.shape[:-1], 1))
        positions = xp.concatenate([zero, gaps, zero], -1).cumsum(-1)
        center = (gaps * self._compute_center_weights(parameters)).sum(-1, keepdims=True)
        is_inner = np.arange(positions.shape[-1]) < self._count_cutpoints(parameters)
        return xp.where(is_inner, positions - center, _OUTER_CUTPOINT)

    def compute_bounds(self, y: Array, parameters: Parameters) -> tuple[Array, Array]:
        """Return the cutpoints below and above each response."""
        index = self.to_index(y, parameters)
        cutpoints = self.compute_cutpoints(parameters)
        lower = _select_entries(cutpoints, index - 1) - _OUTER_CUTPOINT * (index == 0)
        return lower, _select_entries(cutpoints, index)

    def _count_cutpoints(self, parameters: Parameters) -> Array:
        return (parameters[LEVELS] < np.inf).sum(-1, keepdims=True) - 1

    def _compute_center_weights(self, parameters: Parameters) -> Array:
        """Return the fraction of the cutpoints that lie above each gap, (..., J − 2)."""
        count = self._count_cutpoints(parameters)
        return (count - 1 - np.arange(parameters[CUTPOINT_GAPS].shape[-1])).clip(0) / count

    def to_index(self, y: Array, parameters: Parameters) -> Array:
        return (y[..., None] > parameters[LEVELS]).sum(-1)

    def from_index(self, index: Array, parameters: Parameters) -> Array:
        return _select_entries(parameters[LEVELS], index)

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return OrdinalLogistic(eta, self.compute_cutpoints(parameters), parameters[LEVELS])

    def _compute_tails(self, eta: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
        """Return the log probability between the cutpoints, and those above and below them."""
        xp = get_array_namespace(lower)
        upper_softplus, above = compute_softplus(eta - upper)
        lower_softplus, below = compute_softplus(lower - eta)
        return xp.log(-xp.expm1(lower - upper)) - upper_softplus - lower_softplus, above, below

    def compute_log_density(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> Array:
        return self._compute_tails(eta, *self.compute_bounds(y, parameters))[0]

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        lower, upper = self.compute_bounds(y, parameters)
        xp = get_array_namespace(lower)
        value, above, below = self._compute_tails(eta, lower, upper)
        gradient = below - above

        # A gap raises the cutpoints above it, and the centering lowers all of them.
        gaps = parameters[CUTPOINT_GAPS]
        index = self.to_index(y, parameters)[..., None]
        gap_index = np.arange(gaps.shape[-1])
        shift = self._compute_center_weights(parameters) - (gap_index < index - 1)
        upper_gradient = above - xp.exp(lower - upper) / xp.expm1(lower - upper)
        gap_gradient = gradient[..., None] * (gaps * shift)
        gap_gradient += upper_gradient[..., None] * (gaps * (gap_index == index - 1))
        return LogDensityDerivatives(value, gradient, 0.0, {CUTPOINT_GAPS: gap_gradient})

    def compute_probabilities(self, eta: Array, parameters: Parameters) -> Array:
        """Return the probability of each level, (..., J)."""
        cdf = special.expit(self.compute_cutpoints(parameters) - eta[..., None])
        return np.diff(cdf, prepend=0)

    def _compute_moment(
        self, eta: Array, parameters: Parameters, center: Array, power: int
    ) -> Array:
        levels = np.nan_to_num(parameters[LEVELS], posinf=0)
        deviations = levels - center[..., None]
        return (self.compute_probabilities(eta, parameters) * deviations**power).sum(-1)

    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return self._compute_moment(eta, parameters, np.zeros(()), 1)

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return self._compute_moment(eta, parameters, self.compute_mean(eta, scale, parameters), 2)

    def compute_cdf(self, index: Array, eta: Array, parameters: Parameters) -> Array:
        cutpoints = self.compute_cutpoints(parameters)
        upper = _select_entries(cutpoints, np.minimum(index, cutpoints.shape[-1] - 1))
        return special.expit(upper - eta)

    def get_augmentation(self, y: Array, scale: Array, parameters: Parameters) -> Augmentation:
        # P(y) is proportional to sigmoid(η − lower) sigmoid(upper − η). An outer level has only one
        # of these factors.
        bounds = self.compute_bounds(y, parameters)
        xp = get_array_namespace(*bounds)
        cutpoints = xp.stack(bounds)
        count = 1.0 * (xp.abs(cutpoints) < _OUTER_CUTPOINT / 2)
        successes = xp.stack([count[0], 0 * count[1]])
        return PolyaGammaAugmentation(successes, count, -count * cutpoints, has_binary_counts=True)

    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        return 0.0

    def compute_link_variance(self, mean: Array, scale: Array, parameters: Parameters) -> Array:
        return compute_logistic_variance(mean)

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        # The logistic distribution's information is 1/3, and an outer level is half open.
        lower, upper = self.compute_bounds(y, parameters)
        lower = np.where(lower > -_OUTER_CUTPOINT, lower, upper - 4)
        upper = np.where(upper < _OUTER_CUTPOINT, upper, lower + 4)
        return (lower + upper) / 2, np.full(np.shape(lower), 1 / 3)

    def is_valid_response(self, y: np.ndarray, parameters: Parameters) -> np.ndarray:
        return (y[..., None] == parameters[LEVELS]).any(-1)


def _select_entries(vectors: Array, index: Array) -> Array:
    """Return the entry of `vectors` (..., J) at each `index`, or 0 if that is out of range."""
    is_selected = index[..., None] == np.arange(vectors.shape[-1])
    return get_array_namespace(vectors, index).where(is_selected, vectors, 0).sum(-1)
