"""The variational factors of u, Λ and τ, for the likelihoods that have latent row factors.

q(u) is Gaussian in each row, q(Λ) is Gaussian for each output, and log τ has a point estimate.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import field, replace
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import backend, limits, linalg
from gmgig_ppl.backend import STATIC, Array, PyTree, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.likelihoods.base import Coupling, SiteEstimate
from gmgig_ppl.inference.likelihoods.nonconjugate import NonconjugateLikelihood
from gmgig_ppl.inference.likelihoods.row_products import pack, unpack
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.row_factors import (
    LOADING_VARIANCES,
    LOADINGS,
    ROW_FACTORS,
    VARIANCE_CONCENTRATION,
    RowFactorTerm,
)

_INITIAL_RELIABILITY_RANGE = (0.2, 0.9)
_INITIAL_VARIANCE = 0.5
_MAX_RESIDUAL = 4.0  # in SDs, for the principal components
_EXTRA_COMPONENT_COUNT = 10
_POWER_ITERATION_COUNT = 12
# Added to the curvature along a rotation, which is 0 between columns with equal τ, per output.
_ROTATION_DAMPING = 0.1
_STEP_PENALTY = 3.0  # the inverse of the largest relative change of u by one expansion step
_MIN_GRAM_EIGENVALUE = 1e-9  # of the design's correlation matrix
_STATE_COPY_COUNT = 24  # most of them in the history of Anderson acceleration


class RowFactorState(NamedTuple):
    means: Array  # of u, (N, k)
    covariances: Array  # of u, from `pack`: one per row, or one for all
    log_variances: Array  # log τ, (k,)

    @classmethod
    def empty(cls, row_count: int) -> Self:
        return cls(np.zeros((row_count, 0)), np.zeros((1, 0)), np.zeros(0))

    @property
    def rank(self) -> int:
        return self.means.shape[1]

    def select(self, mask: np.ndarray) -> "RowFactorState":
        return self.transform(np.eye(self.rank)[mask])._replace(
            log_variances=self.log_variances[mask]
        )

    def transform(self, matrix: Array) -> "RowFactorState":
        """Return the state of the factors `matrix @ u`, with τ unchanged."""
        basis = unpack(np.eye(self.covariances.shape[1]))
        covariances = self.covariances @ pack(matrix @ basis @ matrix.T)
        return self._replace(means=self.means @ matrix.T, covariances=covariances)


class LoadingMoments(NamedTuple):
    mean: Array  # (d, k)
    covariance: Array  # (d, k, k)

    @property
    def second_moments(self) -> Array:
        return self.covariance + self.mean[:, :, None] * self.mean[:, None]

    @property
    def variances(self) -> Array:
        return self.covariance.diagonal(0, 1, 2)


@pytree_dataclass
class RowFactorModel:
    """The priors of u, Λ and τ, and the updates that do not depend on the family."""

    frequencies: Array  # (N,): 0 for a row with no observed cell
    units: Array  # (d,): of the outputs
    variance_rate: Scalar  # of the prior of each τ
    initial_loadings: Array | None  # (d, k)
    rank: int = field(metadata=STATIC)  # the number of factors that `init_state` returns

    @classmethod
    def from_term(cls, term: RowFactorTerm, observations: Observations) -> Self:
        rank = term.rank
        frequencies = observations.row_frequencies * observations.used_row_mask
        limits.require_memory(
            _STATE_COPY_COUNT * len(frequencies) * rank * (rank + 3) // 2,
            f"{rank} factors in each of {len(frequencies):,} rows",
            "Use a smaller residual_rank, or fit a sample of the rows.",
        )
        return cls(
            frequencies, term.task_scale, np.array(term.variance_rate), term.initial_loadings, rank
        )

    def init_state(self, residuals: Array, row_count: int) -> RowFactorState:
        """Start at the principal components of `residuals`, with `row_count` equal covariances."""
        eigenvalues, scores = compute_principal_components(residuals, self.frequencies, self.rank)
        reliability = (1 - 1 / eigenvalues).clip(*_INITIAL_RELIABILITY_RANGE)
        covariances = np.tile(pack(np.diag(1 - reliability)), (row_count, 1))
        log_variances = np.full(self.rank, np.log(_INITIAL_VARIANCE))
        return RowFactorState(scores * reliability**0.5, covariances, log_variances)

    def init_state_at_loadings(self, loadings: Array, row_count: int) -> RowFactorState:
        """Return the prior of u, with `row_count` covariances, and a τ that matches `loadings`."""
        variances = (((loadings / self.units[:, None]) ** 2).sum(0) + 2 * self.variance_rate) / len(
            loadings
        )
        covariances = np.tile(pack(np.eye(self.rank)), (row_count, 1))
        return RowFactorState(
            np.zeros((len(self.frequencies), self.rank)), covariances, np.log(variances)
        )

    def compute_prior_variances(self, state: RowFactorState) -> Array:
        """Return the prior variance of each entry of Λ, (d, k)."""
        xp = get_array_namespace(state.log_variances)
        return self.units[:, None] ** 2 * xp.exp(state.log_variances)

    def factorize_loadings(self, state: RowFactorState, information: Array) -> Array:
        """Return a factor of each output's covariance, given the likelihood's part (d, k, k)."""
        prior_precision = np.eye(state.rank) / self.compute_prior_variances(state)[:, None]
        return linalg.inverse_cholesky(information + prior_precision)

    def sum_second_moments(self, means: Array, covariances: Array) -> Array:
        """Return Σₙ E[uₙ uₙᵀ], (k, k), weighted by the frequencies."""
        weights = self.frequencies.reshape(len(covariances), -1).sum(1)
        return means.T * self.frequencies @ means + unpack(weights @ covariances)

    def compute_divergence(
        self, state: RowFactorState, loadings: LoadingMoments, loading_factor: Array
    ) -> Scalar:
        """Return KL(q ‖ p) of u and Λ, minus the log density of log τ.

        `loading_factor` (d, k, k) is triangular, and gives the covariance of Λ conditional on θ.
        """
        xp = get_array_namespace(state.means, loading_factor)
        pivots = backend.cholesky(unpack(state.covariances)).diagonal(0, 1, 2)
        squares = self.sum_second_moments(state.means, state.covariances).diagonal().sum()
        row_terms = squares / 2 - (self.frequencies * (xp.log(pivots) + 0.5).sum(1)).sum()
        prior_variances = self.compute_prior_variances(state)
        ratios = (loadings.mean**2 + loadings.variances) / prior_variances
        loading_terms = (ratios + xp.log(prior_variances) - 1).sum() / 2
        loading_terms = loading_terms - linalg.log_det_triangular(loading_factor)
        a = VARIANCE_CONCENTRATION
        b = self.variance_rate
        log_prior = a * (xp.log(b) - state.log_variances) - b * xp.exp(-state.log_variances)
        return row_terms + loading_terms - (log_prior - math.lgamma(a)).sum()

    def _compute_variance_dof(self, state: RowFactorState, loadings: LoadingMoments) -> Array:
        """Return the entries per column of Λ that the data determine, plus the dof of τ's prior."""
        dof = (1 - loadings.variances / self.compute_prior_variances(state)).sum(0).clip(0)
        return dof + 2 * VARIANCE_CONCENTRATION

    def expand_parameters(
        self, state: RowFactorState, loadings: LoadingMoments
    ) -> tuple[RowFactorState, Array]:
        """Update τ, and take a Newton step over T in Λu = (ΛT⁻¹)(Tu). Also return T.

        The likelihood does not depend on T, so the other updates converge slowly along it. The
        update of τ is MacKay's.
        """
        xp = get_array_namespace(state.means, loadings.mean)
        d, k = loadings.mean.shape
        N = self.frequencies.sum()
        squares = ((loadings.mean / self.units[:, None]) ** 2).sum(0)
        variances = (squares + 2 * self.variance_rate) / self._compute_variance_dof(state, loadings)

        old_variances = xp.exp(state.log_variances)
        row_moments = self.sum_second_moments(state.means, state.covariances)
        loading_moments = (loadings.second_moments / self.units[:, None, None] ** 2).sum(0)
        gradient = loading_moments / old_variances - row_moments
        # At a stationary point, the Hessian couples each entry of T with its transpose only.
        curvature = N + d * (old_variances[:, None] / old_variances + _ROTATION_DAMPING)
        determinant = curvature * curvature.T - (N + d) ** 2
        step = (curvature.T * gradient - (N + d) * gradient.T) / determinant * (1 - np.eye(k))
        step = step / (1 + _STEP_PENALTY * xp.abs(step).max(initial=0))
        # A column's scale moves together with its τ.
        squared_scales = row_moments.diagonal() + 2 * self.variance_rate / variances
        squared_scales = squared_scales / (N + 2 * VARIANCE_CONCENTRATION)
        transform = (np.eye(k) + step) / squared_scales[:, None] ** 0.5
        log_variances = xp.log(variances * squared_scales)
        return state.transform(transform)._replace(log_variances=log_variances), transform

    def compute_signal_ratios(self, state: RowFactorState) -> Array:
        """Return the mean of E[u]² over the mean of Var(u), (k,)."""
        explained = self.frequencies @ state.means**2
        return explained / (
            self.sum_second_moments(state.means, state.covariances).diagonal() - explained
        )

    def estimate_sites(
        self, state: RowFactorState, loadings: LoadingMoments
    ) -> dict[str, SiteEstimate]:
        sds = unpack(state.covariances).diagonal(0, 1, 2) ** 0.5 * np.ones_like(state.means)
        log_sd = (self._compute_variance_dof(state, loadings) / 2) ** -0.5
        return {
            LOADING_VARIANCES: SiteEstimate(np.exp(state.log_variances), log_sd, is_positive=True),
            LOADINGS: SiteEstimate(loadings.mean, loadings.variances**0.5),
            ROW_FACTORS: SiteEstimate(state.means, sds, batch_rank=1),
        }

    def iter_couplings(
        self, x: Array, loadings: Array, precision: LikelihoodPrecision
    ) -> Iterator[Coupling]:
        """Yield the coupling of θ with A in uₙ + A xₙ, unless it is too large.

        The change θ − ΛA leaves the likelihood constant, so the factorization of q between u and θ
        misses this variance. With paired designs, only the intercept's column is shared.
        """
        d, k = loadings.shape
        P = x.shape[-1]
        if not (k and is_shift_coupling_feasible(x, loadings)):
            return
        shared = x if x.ndim == 2 else x[:, 0] * (np.arange(P) == P - 1)
        gram = shared.T * self.frequencies @ shared
        scales = np.where(gram.diagonal() > 0, gram.diagonal(), 1) ** -0.5
        eigenvalues, eigenvectors = np.linalg.eigh(gram * scales * scales[:, None])
        is_used = eigenvalues > _MIN_GRAM_EIGENVALUE
        # Along each of these axes, the prior of u gives A the precision 1.
        axes = scales * (eigenvectors[:, is_used] / eigenvalues[is_used] ** 0.5).T
        directions = (loadings.T[:, None, :, None] * axes[:, None]).reshape(-1, d, P)
        cross = np.stack([precision.multiply(direction) for direction in directions])
        curvature = directions.reshape(-1, d * P) @ cross.reshape(-1, d * P).T
        yield Coupling(cross, np.eye(len(cross)) + curvature, 1.0)


def is_shift_coupling_feasible(x: Array, loadings: Array) -> bool:
    P = x.shape[-1]
    direction_count = loadings.shape[1] * (P if x.ndim == 2 else 1)
    return direction_count * max(len(loadings) * P, direction_count) <= limits.MAX_COUPLING_ELEMENTS


def compute_principal_components(
    residuals: Array, frequencies: Array, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvalues (count,) of a correlation matrix, and scores (N, count).

    Each column of scores has the mean square 1, unless the matrix has a lower rank. Subspace
    iteration keeps the cost linear in both sizes of `residuals`, (N, d), which is 0 where missing.
    """
    weights = np.asarray(frequencies / frequencies.sum())

    def standardize(values: Array) -> Array:
        return values / (weights @ values**2).clip(1e-300) ** 0.5

    is_observed = residuals != 0
    bound = _MAX_RESIDUAL / (weights @ is_observed).clip(1e-12) ** 0.5
    values = standardize(residuals).clip(-bound, bound)
    values = standardize(
        values - is_observed * (weights @ values) / (weights @ is_observed).clip(1e-12)
    )
    d = values.shape[1]
    basis = np.random.default_rng(0).standard_normal((d, min(d, count + _EXTRA_COMPONENT_COUNT)))
    for _ in range(_POWER_ITERATION_COUNT):
        basis = np.linalg.qr(values.T @ (weights[:, None] * (values @ basis))).Q
    projections = values @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(projections.T * weights @ projections)
    eigenvalues = eigenvalues[::-1][:count].clip(1e-12)
    eigenvectors = eigenvectors[:, ::-1][:, :count]
    signs = np.where((basis @ eigenvectors).sum(0) < 0, -1, 1)
    return eigenvalues, projections @ eigenvectors * signs / eigenvalues**0.5


class RowFactorLikelihood(NonconjugateLikelihood):
    """A likelihood whose auxiliary state has a field `factors`, which initially has the rank 0."""

    factor_model: RowFactorModel

    @property
    def residual_rank(self) -> int:
        return self.factor_model.rank

    def with_factors(self, rank: int, variance_rate: float) -> Self:
        factor_model = replace(self.factor_model, rank=rank, variance_rate=np.array(variance_rate))
        return replace(self, factor_model=factor_model)  # type: ignore[type-var]

    @abstractmethod
    def select_row_factors(self, auxiliary: PyTree, mask: np.ndarray) -> PyTree:
        """Return the state with only the factors in `mask`, (k,)."""

    @abstractmethod
    def compute_residuals(self, auxiliary: PyTree, theta: Array, residual_cov: Covariance) -> Array:
        """Return the residuals (N, d) without factors, up to a scale per output, or else 0."""
