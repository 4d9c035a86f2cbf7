"""Complete Gaussian rows of one design, whose residual covariance is ΛΛᵀ plus a diagonal R.

q(Λ) is independent of q(θ) here. The precision of θ then stays a Kronecker product, so an iteration
costs O(Ndk) more than one without factors.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import backend, linalg
from gmgig_ppl.backend import Array, pytree_dataclass
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import (
    ExpectedLogLikelihood,
    LikelihoodEstimates,
    LoadingConditional,
    QuadraticExpansion,
)
from gmgig_ppl.inference.likelihoods.gaussian import JointGaussianLikelihood
from gmgig_ppl.inference.likelihoods.row_factors import (
    LoadingMoments,
    RowFactorLikelihood,
    RowFactorModel,
    RowFactorState,
    is_shift_coupling_feasible,
)
from gmgig_ppl.inference.likelihoods.row_products import pack
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.row_factors import LOADINGS, ROW_FACTORS, RowFactorTerm


class GaussianFactorState(NamedTuple):
    loadings: Array  # E[Λ], (d, k), in the unit of each output
    factors: RowFactorState  # with one covariance for all rows


@pytree_dataclass
class GaussianFactorLikelihood(RowFactorLikelihood):
    joint: JointGaussianLikelihood  # without factors
    x: Array  # (N, P)
    y: Array  # (N, d), without the offset
    factor_model: RowFactorModel

    @classmethod
    def from_observations(
        cls,
        joint: JointGaussianLikelihood,
        observations: Observations,
        design: DesignTransform,
        term: RowFactorTerm,
    ) -> Self:
        is_used = observations.used_row_mask
        offset = design.intercept_loc + (0 if observations.offset is None else observations.offset)
        x = np.where(is_used[:, None], design.transform_features(observations.X), 0)
        y = np.where(is_used[:, None], observations.Y - offset, 0)
        return cls(joint, x, y, RowFactorModel.from_term(term, observations))

    @property
    def total_weight(self) -> Array:
        return self.joint.total_weight

    @property
    def operation_count(self) -> float:
        return 8.0 * self.y.size * self.residual_rank

    def with_sites(self, sites: dict[str, Array]) -> Self:
        if LOADINGS not in sites:
            return self
        factors = sites[ROW_FACTORS]
        second_moments = factors.T * self.factor_model.frequencies @ factors
        return replace(self, joint=self._subtract_factors(sites[LOADINGS], factors, second_moments))

    def _subtract_factors(
        self, loadings: Array, means: Array, second_moments: Array
    ) -> JointGaussianLikelihood:
        """Return the expected likelihood of y − Λu, over a u with these moments."""
        weighted = self.factor_model.frequencies[:, None] * means
        change = loadings * (loadings @ second_moments - 2 * (self.y.T @ weighted))
        return replace(
            self.joint,
            cross_products=self.joint.cross_products - self.x.T @ weighted @ loadings.T,
            response_scatter=self.joint.response_scatter + Diagonal(change.sum(1)),
        )

    def init_auxiliary(self) -> GaussianFactorState:
        return GaussianFactorState(
            np.zeros((self.y.shape[1], 0)), RowFactorState.empty(len(self.y))
        )

    def compute_residuals(
        self, auxiliary: GaussianFactorState, theta: Array, residual_cov: Covariance
    ) -> Array:
        return self.y - self.x @ theta.T

    def add_row_factors(
        self, auxiliary: GaussianFactorState, theta: Array, residual_cov: Covariance
    ) -> GaussianFactorState:
        residuals = self.compute_residuals(auxiliary, theta, residual_cov)
        factors = self.factor_model.init_state(residuals, 1)
        loadings = self._update_loadings(factors, theta, residual_cov)[0].mean
        return GaussianFactorState(loadings / self.factor_model.units[:, None], factors)

    def select_row_factors(
        self, auxiliary: GaussianFactorState, mask: np.ndarray
    ) -> GaussianFactorState:
        return GaussianFactorState(auxiliary.loadings[:, mask], auxiliary.factors.select(mask))

    def _get_loadings(self, auxiliary: GaussianFactorState) -> Array:
        return auxiliary.loadings * self.factor_model.units[:, None]

    def _sum_second_moments(self, factors: RowFactorState) -> Array:
        return self.factor_model.sum_second_moments(factors.means, factors.covariances)

    def expand(
        self, auxiliary: GaussianFactorState, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        factors = auxiliary.factors
        expected = self._subtract_factors(
            self._get_loadings(auxiliary), factors.means, self._sum_second_moments(factors)
        )
        return expected.expand((), theta, residual_cov)._replace(context=(auxiliary, expected))

    def _update_loadings(
        self, factors: RowFactorState, theta: Array, residual_cov: Covariance
    ) -> tuple[LoadingMoments, Array]:
        """Return the optimal q(Λ), and a triangular factor of its covariances."""
        variances = residual_cov.diagonal()[:, None]
        information = self._sum_second_moments(factors) / variances[..., None]
        factor = self.factor_model.factorize_loadings(factors, information)
        covariance = backend.matmul_transposed(factor, factor)
        weighted = self.factor_model.frequencies[:, None] * factors.means
        gradient = (self.y.T @ weighted - theta @ (self.x.T @ weighted)) / variances
        return LoadingMoments((covariance * gradient[:, None]).sum(-1), covariance), factor

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        state, expected = expansion.context
        factors = state.factors
        loadings, loading_factor = self._update_loadings(factors, theta, residual_cov)
        value, scatter, _ = expected.compute_expectation(expansion, theta, covariance, residual_cov)
        increase = Diagonal((loadings.covariance * self._sum_second_moments(factors)).sum((1, 2)))
        current = loadings._replace(mean=self._get_loadings(state))
        value = value - increase.trace_product(residual_cov.inverse()) / 2
        value = value - self.factor_model.compute_divergence(factors, current, loading_factor)

        variances = residual_cov.diagonal()[:, None]
        information = (loadings.second_moments / variances[..., None]).sum(0)
        factor = linalg.inverse_cholesky(np.eye(factors.rank) + information)
        gain = loadings.mean / variances @ factor @ factor.T
        factors = factors._replace(
            means=self.y @ gain - self.x @ (theta.T @ gain),
            covariances=pack(factor @ factor.T)[None],
        )
        factors, transform = self.factor_model.expand_parameters(factors, loadings)
        mean = loadings.mean @ backend.get_array_namespace(transform).linalg.inv(transform)
        new_state = GaussianFactorState(mean / self.factor_model.units[:, None], factors)
        return ExpectedLogLikelihood(value, scatter + increase, new_state)

    def compute_observed_precision(
        self, auxiliary: GaussianFactorState, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        loadings = self._get_loadings(auxiliary)
        if not is_shift_coupling_feasible(self.x, loadings):
            # Without the coupling, the factors' variance is added to each cell's.
            residual_cov = residual_cov + Diagonal((loadings**2).sum(1))
        return self.joint.compute_observed_precision((), residual_cov)

    def estimate_sites(
        self,
        auxiliary: GaussianFactorState,
        theta: Array,
        build_covariance: Callable[[], CoefficientCovariance],
        residual_cov: Covariance,
    ) -> LikelihoodEstimates:
        loadings, factor = self._update_loadings(auxiliary.factors, theta, residual_cov)
        gain = np.zeros((*loadings.mean.shape, self.x.shape[1]))
        precision = self.joint.compute_precision(residual_cov)
        return LikelihoodEstimates(
            self.factor_model.estimate_sites(auxiliary.factors, loadings),
            LoadingConditional(loadings.mean, gain, factor),
            partial(self.factor_model.iter_couplings, self.x, loadings.mean, precision),
        )

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        return self.joint.compute_log_likelihood(theta, residual_cov)
