"""Gaussian likelihoods of complete rows, which depend on sufficient statistics only."""

from abc import abstractmethod
from dataclasses import field, replace
from typing import Self

import jax
import numpy as np

from gmgig_ppl.backend import STATIC, Array, PyTree, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.data.sufficient_statistics import SufficientStatistics
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import (
    CoefficientConditional,
    CoefficientDraw,
    ExpectedLogLikelihood,
    LikelihoodTerm,
    QuadraticExpansion,
)
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.inference.solvers.precision import (
    BlockDiagonalPrecision,
    DensePrecision,
    GramSpectrum,
    KroneckerPrecision,
    LikelihoodPrecision,
)
from gmgig_ppl.linalg import Covariance, Dense, Diagonal


class GaussianLikelihood(LikelihoodTerm):
    """−[tr(R⁻¹ S(θ)) + N log |2πR|] / 2, where S(θ) = Σₙ wₙ rₙ rₙᵀ is the residuals' scatter.

    N is the sum of the rows' frequencies. Precision weights add `log_precision_sum` / 2.
    """

    log_precision_sum: Scalar  # Σ log wₙ over the observed cells, for precision weights

    @abstractmethod
    def compute_precision(self, residual_cov: Covariance) -> LikelihoodPrecision:
        """Return the negative Hessian in θ."""

    @abstractmethod
    def compute_gradient(self, theta: Array, residual_cov: Covariance) -> Array:
        """Return the gradient in θ, (d, P)."""

    @abstractmethod
    def compute_scatter(self, theta: Array) -> Covariance:
        """Return S(θ)."""

    @abstractmethod
    def compute_scatter_increase(self, covariance: CoefficientCovariance) -> Covariance:
        """Return E[S(θ)] − S(E[θ])."""

    def expand(
        self, auxiliary: PyTree, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        gradient = self.compute_gradient(theta, residual_cov)
        return QuadraticExpansion(self.compute_precision(residual_cov), gradient, ())

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        scatter = self.compute_scatter(theta) + self.compute_scatter_increase(covariance)
        value = compute_log_likelihood(scatter, self.total_weight, residual_cov)
        return ExpectedLogLikelihood(value + self.log_precision_sum / 2, scatter, ())

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        return compute_log_likelihood(self.compute_scatter(theta), self.total_weight, residual_cov)

    def compute_observed_precision(
        self, auxiliary: PyTree, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        return self.compute_precision(residual_cov)

    def sample_coefficients(
        self,
        key: Array,
        conditional: CoefficientConditional,
        nuts_state: NUTSState | None,
        nuts_config: NUTSConfig,
    ) -> CoefficientDraw:
        prior = conditional.coefficient_prior
        gradient = self.compute_gradient(prior.mean, conditional.residual_cov)
        z = conditional.solver_type.sample(
            self.compute_precision(conditional.residual_cov),
            prior.transform,
            prior.transform.apply_transpose(gradient),
            jax.random.normal(key, conditional.z.shape),
        )
        return CoefficientDraw(z, self, None)


def compute_log_likelihood(
    scatter: Covariance, total_weight: Scalar, residual_cov: Covariance
) -> Array:
    pivots = residual_cov.cholesky().diagonal()
    log_normalizers = total_weight * get_array_namespace(pivots).log(2 * np.pi * pivots**2)
    return -(residual_cov.inverse().trace_product(scatter) + log_normalizers.sum()) / 2


@pytree_dataclass
class PerTaskGaussianLikelihood(GaussianLikelihood):
    """Each task has its own rows, and R is diagonal."""

    grams: Array  # (d, P, P): Σₙ wₙ xₙ xₙᵀ
    cross_products: Array  # (d, P): Σₙ wₙ yₙ xₙ
    response_squares: Array  # (d,): Σₙ wₙ yₙ²
    frequencies: Array  # (d,): N
    log_precision_sum: Scalar

    @classmethod
    def from_statistics(cls, statistics: SufficientStatistics, design: DesignTransform) -> Self:
        feature_means = np.tile(design.feature_mean, (len(design.intercept_loc), 1))
        centers = np.column_stack([feature_means, design.intercept_loc])
        # The products are those of [X, y, 1].
        products = statistics.task_moments.compute_products_about(centers)
        y = len(design.feature_order)
        x = np.append(design.feature_order, y + 1)
        grams = np.ascontiguousarray(products[:, x[:, None], x])
        _, frequencies, log_precisions = statistics.counts
        return cls(grams, products[:, x, y], products[:, y, y], frequencies, log_precisions.sum())

    @property
    def total_weight(self) -> Array:
        return self.frequencies

    def _multiply_grams(self, theta: Array) -> Array:
        return (self.grams @ theta[:, :, None])[..., 0]

    def compute_precision(self, residual_cov: Covariance) -> LikelihoodPrecision:
        return BlockDiagonalPrecision(self.grams / residual_cov.diagonal()[:, None, None])

    def compute_gradient(self, theta: Array, residual_cov: Covariance) -> Array:
        return residual_cov.inverse() @ (self.cross_products - self._multiply_grams(theta))

    def compute_scatter(self, theta: Array) -> Covariance:
        change = theta * (self._multiply_grams(theta) - 2 * self.cross_products)
        return Diagonal(self.response_squares + change.sum(1))

    def compute_scatter_increase(self, covariance: CoefficientCovariance) -> Covariance:
        covariances = covariance.get_task_covariances()
        return Diagonal(
            get_array_namespace(covariances).einsum("tij,tij->t", self.grams, covariances)
        )


@pytree_dataclass
class JointGaussianLikelihood(GaussianLikelihood):
    """Every row has every output. There are s = 1 shared or s = d paired designs."""

    gram: Array  # (s, P, s, P)
    cross_products: Array  # (s, P, d)
    response_scatter: Covariance  # Σₙ wₙ yₙ yₙᵀ, with the structure of R
    weight: Array  # N
    log_precision_sum: Scalar
    # Passed on to a `KroneckerPrecision`.
    cached_spectrum: GramSpectrum | None = None
    is_tied: bool = field(default=False, metadata=STATIC)
    design_factor: Array | None = None

    @classmethod
    def from_statistics(
        cls, statistics: SufficientStatistics, design: DesignTransform, structure: type[Covariance]
    ) -> Self:
        design_count = statistics.task_count if statistics.layout == "paired" else 1
        centers = np.append(np.tile(design.feature_mean, design_count), design.intercept_loc)
        # The products are those of [X of each design, Y, 1].
        products = statistics.moments.compute_products_about(centers)
        feature_columns = statistics.column_indices[:design_count, design.feature_order]
        x = np.column_stack([feature_columns, np.full(design_count, -1)])
        y = statistics.column_indices[:, -1]
        return cls(
            gram=products[x[:, :, None, None], x],
            cross_products=products[x[:, :, None], y],
            response_scatter=structure.from_covariance(Dense(products[y[:, None], y])),
            weight=np.asarray(statistics.counts.frequencies[0]),
            log_precision_sum=statistics.counts.log_precisions.sum(),
        )

    @property
    def total_weight(self) -> Array:
        return self.weight

    @property
    def has_shared_design(self) -> bool:
        return len(self.gram) == 1

    def compute_dense_precision(self, residual_precision: Array) -> Array:
        """Return the negative Hessian, (d, P, d, P), given R⁻¹."""
        return self.gram * residual_precision[:, None, :, None]

    def compute_precision(self, residual_cov: Covariance) -> LikelihoodPrecision:
        if self.has_shared_design:
            return KroneckerPrecision(
                residual_cov,
                self.gram[0, :, 0],
                self.cached_spectrum,
                self.is_tied,
                self.design_factor,
            )
        return DensePrecision(self.compute_dense_precision(residual_cov.inverse().to_dense()))

    def compute_observed_precision(
        self, auxiliary: PyTree, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        # Intervals use another Ω than the fit, to which the cached spectrum does not apply.
        return replace(self, cached_spectrum=None).compute_precision(residual_cov)

    def _multiply_shared_gram(self, theta: Array) -> Array:
        """Return θ times the Gram matrix of the shared design, which is centered."""
        if self.design_factor is None:
            return theta @ self.gram[0, :, 0]
        slopes = theta[:, :-1] @ self.design_factor.T @ self.design_factor
        intercepts = theta[:, -1:] * self.gram[0, -1, 0, -1]
        return get_array_namespace(slopes).concatenate([slopes, intercepts], 1)

    def compute_gradient(self, theta: Array, residual_cov: Covariance) -> Array:
        precision = residual_cov.inverse()
        if self.has_shared_design:
            return precision @ (self.cross_products[0].T - self._multiply_shared_gram(theta))
        residual_products = self.cross_products - (self.gram * theta).sum(-1)
        return (residual_products * precision.to_dense()[:, None]).sum(-1)

    def compute_scatter(self, theta: Array) -> Covariance:
        if self.has_shared_design:
            half = self._multiply_shared_gram(theta) / 2 - self.cross_products[0].T
            change = self.response_scatter.from_symmetrized_product(theta, half)
            return self.response_scatter + change
        half = (theta[:, :, None] * ((self.gram * theta).sum(-1) / 2 - self.cross_products)).sum(1)
        return self.response_scatter + Dense(half + half.T)

    def compute_scatter_increase(self, covariance: CoefficientCovariance) -> Covariance:
        return covariance.sum_predictor_covariances(self.gram, type(self.response_scatter))
