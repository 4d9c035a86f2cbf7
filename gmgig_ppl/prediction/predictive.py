"""The distribution of an observation whose linear predictor is Gaussian."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.model.cell_families import CellGroup
from gmgig_ppl.model.families import (
    QUADRATURE_NODES,
    QUADRATURE_WEIGHTS,
    DiscreteFamily,
    Family,
    Parameters,
    Poisson,
)
from gmgig_ppl.model.families.base import build_quadrature_rule
from gmgig_ppl.model.families.continuous import DOF, StudentT


def _build_grid(limit: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes = np.linspace(-limit, limit, count)
    return nodes, special.softmax(-(nodes**2) / 2)


# A likelihood can be much narrower than the predictor's distribution, so densities use an evenly
# spaced grid instead of Gauss–Hermite nodes.
_GRID_NODES, _GRID_WEIGHTS = _build_grid(6, 193)
_MAX_GRID_VARIANCE_RATIO = 100.0  # of a predictor to its likelihood, which that grid resolves
_CDF_NODES, _CDF_WEIGHTS = _build_grid(4.5, 65)
_TILTED_NODES, _TILTED_WEIGHTS = _build_grid(5.5, 24)
# Row factors can make a predictor much wider than the range in which its link is nonlinear.
_FACTOR_RULE = build_quadrature_rule(48)
_CHUNK_ELEMENTS = 2**16
_QUANTILE_SAMPLE_COUNT = 4000
_BISECTION_COUNT = 12
_MAX_QUANTILE_INDEX = 2.0**52
# A larger dof gives the same density, with more rounding error.
_MAX_DOF = 1e7
# The least fraction of a predictor's precision that remains when its own cell is left out.
_MIN_REMAINING_PRECISION = 1e-3
# The least ratio of a tilted variance to that of the grid on which it is computed.
_MIN_TILTED_VARIANCE_RATIO = 0.1


class PseudoObservation(NamedTuple):
    """The function exp(shift · η − precision · η² / 2), which stands for a likelihood of η."""

    shift: Array
    precision: Array


@dataclass(frozen=True, eq=False)
class CellPredictive(ABC):
    """Independent cells of one family, with η ~ N(mean, variance + factor_variance).

    The arrays broadcast against each other.

    Attributes:
        cells: The family, with the posterior means of its scale and parameters.
        mean: Of η.
        variance: The part of Var(η) that the uncertainty of the coefficients causes.
        residual_dof: Of the squared scale.
        factor_variance: The part that the row factors cause, which counts as noise.
    """

    cells: CellGroup
    mean: Array
    variance: Array
    residual_dof: Array
    factor_variance: Array | None = None

    @property
    def family(self) -> Family:
        return self.cells.family

    @property
    def residual_variance(self) -> Array:
        return self.cells.scale**2

    @property
    def total_variance(self) -> Array:
        return self.variance + (0 if self.factor_variance is None else self.factor_variance)

    def average(self, function: Callable[[Array], Array]) -> Array:
        """Return the mean of `function(η)`."""
        has_factors = self.factor_variance is not None
        rule = _FACTOR_RULE if has_factors else (QUADRATURE_NODES, QUADRATURE_WEIGHTS)
        sd = self.total_variance**0.5
        terms = (
            weight * function(self.mean + sd * node) for node, weight in zip(*rule, strict=True)
        )
        return sum(terms, np.zeros(()))

    def compute_mean(self) -> Array:
        """Return E[y]."""
        return self.mean if self.family.has_identity_link else self.average(self.cells.compute_mean)

    def compute_variance(self) -> Array:
        """Return Var(y)."""
        family, _, _, scale, parameters = self.cells
        if family.has_identity_link:
            return self.total_variance + family.compute_variance(self.mean, scale, parameters)
        mean = self.compute_mean()
        return self.average(
            lambda eta: (
                family.compute_variance(eta, scale, parameters)
                + (self.cells.compute_mean(eta) - mean) ** 2
            )
        )

    def compute_mean_quantile(self, probability: float) -> Array:
        """Return E[y | coefficients] at this quantile of their predictor, taken to be Gaussian."""
        eta = self.mean + special.ndtri(probability) * self.variance**0.5
        if self.factor_variance is None:
            return self.cells.compute_mean(eta)
        return replace(self, mean=eta, variance=np.zeros(())).compute_mean()

    @abstractmethod
    def compute_quantile(self, probability: float) -> Array:
        """Return this quantile of y."""

    @abstractmethod
    def compute_log_density(self, y: Array) -> Array:
        """Return log p(y)."""

    @abstractmethod
    def match_moments(self, y: Array, guess: PseudoObservation) -> tuple[Array, PseudoObservation]:
        """Return log p(y), and the pseudo-observation that gives η its moments given y.

        The result is accurate if `guess` is roughly the same. Its precision is at least 0.
        """

    @abstractmethod
    def _compute_expected_derivatives(self, y: Array) -> tuple[Array, Array]:
        """Return the means over the coefficients of ∂ log p(y | η)/∂η and −∂² log p(y | η)/∂η².

        The row factors are integrated out of p.
        """

    def leave_out(self, y: Array, weight: Array) -> Self:
        """Return the distribution of training cells with this much of their own weight removed."""
        gradient, curvature = self._compute_expected_derivatives(y)
        remaining = np.maximum(1 - weight * curvature * self.variance, _MIN_REMAINING_PRECISION)
        variance = self.variance / remaining
        return replace(self, mean=self.mean - weight * variance * gradient, variance=variance)


class GaussianPredictive(CellPredictive):
    """A Student t distribution, which accounts for the uncertainty of the residual variance."""

    @property
    def _scale(self) -> Array:
        # A t with ν dof and scale s has the variance s²ν/(ν − 2), which is to be Var(y).
        return (self.compute_variance() * (1 - 2 / self.residual_dof)) ** 0.5

    def compute_quantile(self, probability: float) -> Array:
        distinct_dof, indices = np.unique(self.residual_dof, return_inverse=True)
        return self.mean + special.stdtrit(distinct_dof, probability)[indices] * self._scale

    def compute_log_density(self, y: Array) -> Array:
        scale = self._scale
        distance = ((y - self.mean) / scale) ** 2
        return compute_student_log_density(distance, 1, self.residual_dof) - np.log(scale)

    def match_moments(self, y: Array, guess: PseudoObservation) -> tuple[Array, PseudoObservation]:
        variance = self.compute_variance()
        log_density = -((y - self.mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
        precision = np.ones_like(y) / self.residual_variance
        return log_density, PseudoObservation(precision * y, precision)

    def _compute_expected_derivatives(self, y: Array) -> tuple[Array, Array]:
        noise = self.residual_variance + (
            0 if self.factor_variance is None else self.factor_variance
        )
        return (y - self.mean) / noise, 1 / noise


class QuadraturePredictive(CellPredictive):
    """Any family: densities by quadrature over η, and quantiles by simulation."""

    def compute_quantile(self, probability: float) -> Array:
        family, _, _, scale, parameters = self.cells
        shared = {name: parameters[name] for name in family.latent_sites}
        names = tuple(parameters.keys() - shared.keys())
        function = partial(_simulate_quantiles, family, names, shared, probability)
        arrays = (self.mean, self.total_variance**0.5, scale, *(parameters[x] for x in names))
        return backend.map_elementwise(function, *arrays)

    def _map_cells(
        self, function: Callable[..., tuple[Array, ...]], node_count: int, *arrays: Array
    ) -> tuple[Array, ...]:
        """Return `function(cells, *arrays)`, evaluated on chunks of the flattened cells."""
        arrays = np.broadcast_arrays(*arrays, self.mean)[:-1]
        shape = arrays[0].shape
        cells = self.cells.flatten(shape)
        flat_arrays = [array.ravel() for array in arrays]
        chunk_size = _CHUNK_ELEMENTS // node_count
        with np.errstate(over="ignore"):
            results = [
                function(cells.select(chunk), *(array[chunk] for array in flat_arrays))
                for start in range(0, max(arrays[0].size, 1), chunk_size)
                for chunk in [slice(start, start + chunk_size)]
            ]
        return tuple(np.concatenate(parts).reshape(shape) for parts in zip(*results, strict=True))

    def compute_log_density(self, y: Array) -> Array:
        def integrate(cells: CellGroup, y: Array, mean: Array, sd: Array) -> tuple[Array]:
            values = cells.compute_log_density(y, mean + sd * _GRID_NODES[:, None])
            return (special.logsumexp(values, axis=0, b=_GRID_WEIGHTS[:, None]),)

        return self._map_cells(integrate, len(_GRID_NODES), y, self.mean, self.total_variance**0.5)[
            0
        ]

    def match_moments(self, y: Array, guess: PseudoObservation) -> tuple[Array, PseudoObservation]:
        log_density, *observation = self._map_cells(
            _match_moments, len(_TILTED_NODES), y, self.mean, self.total_variance, *guess
        )
        return log_density, PseudoObservation(*observation)

    def _compute_expected_derivatives(self, y: Array) -> tuple[Array, Array]:
        sd = self.variance**0.5

        def compute_log_density(eta: Array) -> Array:
            if self.factor_variance is None:
                return self.cells.compute_log_density(y, eta)
            return replace(self, mean=eta, variance=np.zeros(())).compute_log_density(y)

        # By Stein's identity, each is the mean of log p times a Hermite polynomial.
        rule = build_quadrature_rule(len(QUADRATURE_NODES) if self.factor_variance is None else 3)
        gradient = np.zeros(np.shape(y))
        curvature = np.zeros(np.shape(y))
        with np.errstate(over="ignore"):
            for node, weight in zip(*rule, strict=True):
                values = weight * compute_log_density(self.mean + sd * node)
                gradient += node * values
                curvature += (1 - node**2) * values
        return gradient / sd, curvature / self.variance


class DiscretePredictive(QuadraturePredictive):
    """Quantiles by a search in the distribution function."""

    def compute_log_density(self, y: Array) -> Array:
        log_density = super().compute_log_density(y)
        value, precision = self.cells.linearize_response(y, self.mean, self.cells.scale)
        is_narrow = precision * self.total_variance > _MAX_GRID_VARIANCE_RATIO
        if not is_narrow.any():
            return log_density
        # The likelihood of a large count can lie between two nodes of the grid.
        guess = PseudoObservation(precision * value, precision)
        with np.errstate(all="ignore"):
            adapted, _ = self.match_moments(y, self.match_moments(y, guess)[1])
        return np.where(is_narrow, adapted, log_density)

    def compute_quantile(self, probability: float) -> Array:
        if isinstance(self.family, Poisson) and self.factor_variance is None:
            # A saved posterior keeps its results, and a search can differ from them by one count.
            return super().compute_quantile(probability)
        search = partial(_search_quantiles, probability)
        return self._map_cells(search, len(_CDF_NODES), self.mean, self.total_variance**0.5)[0]


class LearnedStudentPredictive(QuadraturePredictive):
    """Quantiles by bisection, because simulation with a dof per cell is much slower."""

    def compute_quantile(self, probability: float) -> Array:
        def bisect(cells: CellGroup, sd: Array) -> tuple[Array]:
            dof = cells.parameters[DOF.name]
            tail = min(probability, 1 - probability)
            # The quantile of a sum lies within the sum of its terms' quantiles at half the tail.
            upper = -sd * special.ndtri(tail / 2) - cells.scale * special.stdtrit(dof, tail / 2)
            lower = -upper
            for _ in range(_BISECTION_COUNT):
                middle = (lower + upper) / 2
                scores = (middle - sd * _CDF_NODES[:, None]) / cells.scale
                is_reached = _CDF_WEIGHTS @ special.stdtr(dof, scores) >= probability
                upper = np.where(is_reached, middle, upper)
                lower = np.where(is_reached, lower, middle)
            return ((lower + upper) / 2,)

        return self.mean + self._map_cells(bisect, len(_CDF_NODES), self.total_variance**0.5)[0]


def select_predictive_type(family: Family) -> type[CellPredictive]:
    if family == StudentT(dof=None):
        return LearnedStudentPredictive
    if family.is_gaussian:
        return GaussianPredictive
    return DiscretePredictive if isinstance(family, DiscreteFamily) else QuadraturePredictive


def _match_moments(
    cells: CellGroup, y: Array, mean: Array, variance: Array, shift: Array, precision: Array
) -> tuple[Array, Array, Array]:
    """Integrate on a grid over the distribution that the pseudo-observation gives η."""
    ratio = 1 / (1 + precision * variance)
    prior_sd = variance**0.5
    displacement = ratio * prior_sd * (shift - precision * mean)  # in prior SDs
    nodes = _TILTED_NODES[:, None]
    scores = displacement + ratio**0.5 * nodes
    log_terms = cells.compute_log_density(y, mean + prior_sd * scores) + (nodes**2 - scores**2) / 2
    peak = log_terms.max(0)
    terms = np.exp(log_terms - peak)
    total, first, second = (_TILTED_WEIGHTS * _TILTED_NODES ** np.arange(3)[:, None]) @ terms
    node_mean = first / total
    node_variance = np.maximum(second / total - node_mean**2, _MIN_TILTED_VARIANCE_RATIO)
    new_ratio = np.minimum(ratio * node_variance, 1)
    new_precision = (1 / new_ratio - 1) / variance
    new_shift = (displacement + ratio**0.5 * node_mean) / (
        new_ratio * prior_sd
    ) + new_precision * mean
    return peak + np.log(total * ratio**0.5), new_shift, new_precision


def _search_quantiles(probability: float, cells: CellGroup, mean: Array, sd: Array) -> tuple[Array]:
    """Find the least index whose distribution function reaches `probability`, by bisection."""
    family = cells.family
    assert isinstance(family, DiscreteFamily)
    eta = mean + sd * _CDF_NODES[:, None]
    lower = np.full(len(mean), -1.0)
    upper = np.where(np.isnan(eta[0]), np.nan, np.inf)
    while (active := np.flatnonzero((upper - lower > 1) & (lower < _MAX_QUANTILE_INDEX))).size:
        # Without an upper bound, the lower one is doubled.
        index = np.minimum((lower + upper) / 2, 2 * lower + 2)[active] // 1
        cdf = _CDF_WEIGHTS @ family.compute_cdf(
            index, eta[:, active], cells.select(active).parameters
        )
        is_reached = cdf >= probability
        upper[active[is_reached]] = index[is_reached]
        lower[active[~is_reached]] = index[~is_reached]
    return (np.where(np.isnan(upper), np.nan, family.from_index(upper, cells.parameters)),)


@partial(jax.jit, static_argnums=(0, 1))
def _simulate_quantiles(
    family: Family, names: tuple[str, ...], shared: Parameters, probability: float, *arrays: Array
) -> Array:
    """`arrays` are the mean and the SD of η, the scale, and each cell's parameters `names`."""
    # Every cell uses the same random numbers, so its result does not depend on the other cells.
    normal_scores = special.ndtri(
        (np.arange(_QUANTILE_SAMPLE_COUNT) + 0.5) / _QUANTILE_SAMPLE_COUNT
    )

    def simulate_quantile(mean: Array, sd: Array, scale: Array, *values: Array) -> Array:
        parameters = {**shared, **dict(zip(names, values, strict=True))}
        distribution = family.get_distribution(mean + sd * normal_scores, scale, parameters)
        samples = distribution.sample(jax.random.key(0))
        return jnp.quantile(samples.astype(float), probability, method="nearest")

    return jax.vmap(simulate_quantile)(*arrays)


def compute_student_log_density(distance: Array, size: Scalar, dof: Scalar) -> Array:
    """Return the log density of a standard multivariate t at a squared distance from its center."""
    dof = np.minimum(dof, _MAX_DOF)
    log_gamma_ratio = special.gammaln((dof + size) / 2) - special.gammaln(dof / 2)
    log_normalizer = log_gamma_ratio - size / 2 * np.log(np.pi * dof)
    return log_normalizer - (dof + size) / 2 * np.log1p(distance / dof)
