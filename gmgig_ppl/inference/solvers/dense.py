"""The solver for any precision: one Cholesky factorization over all coefficients."""

from typing import Self

import numpy as np

from gmgig_ppl import limits, linalg
from gmgig_ppl.backend import Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.inference.solvers.base import CovarianceTraces, Solver, SolverStructure
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Dense


@pytree_dataclass
class DenseSolver(Solver):
    transform: WhiteningTransform
    factor: Array  # S, upper triangular, over the flattened z
    theta_covariance: Array  # (d, P, d, P)

    @classmethod
    def estimate_cost(cls, structure: SolverStructure) -> float:
        row_count = structure.task_count + structure.effect_count
        return 10.0 * (row_count * structure.column_count) ** 3

    @classmethod
    def validate_size(cls, structure: SolverStructure) -> None:
        limits.require_at_most(
            structure.task_count * structure.column_count,
            limits.MAX_JOINT_COEFFICIENTS,
            "The number of coefficients that a full task_cov or residual_cov couples",
            "With task_cov='diagonal' and residual_cov='diagonal', the cost is linear in the "
            "number of tasks.",
        )

    @classmethod
    def from_precision(cls, precision: LikelihoodPrecision, transform: WhiteningTransform) -> Self:
        d, Q, _, P = transform.sizes
        size = (d + Q) * P
        half_transformed = transform.apply_transpose(precision.to_dense().reshape(d * P, d, P))
        half_transformed = half_transformed.reshape(d * P, size).T.reshape(size, d, P)
        whitened_precision = transform.apply_transpose(half_transformed).reshape(size, size)
        identity = get_array_namespace(whitened_precision).eye(size)
        factor = linalg.inverse_cholesky(identity + whitened_precision)
        theta_factor = transform.apply(factor.T.reshape(size, d + Q, P)).reshape(size, d * P)
        return cls(transform, factor, (theta_factor.T @ theta_factor).reshape(d, P, d, P))

    def apply_factor(self, noise: Array) -> Array:
        return (noise.reshape(*noise.shape[:-2], -1) @ self.factor.T).reshape(noise.shape)

    def apply_factor_transpose(self, gradient: Array) -> Array:
        return (gradient.ravel() @ self.factor).reshape(gradient.shape)

    def compute_factor_log_det(self) -> Array:
        return linalg.log_det_triangular(self.factor)

    def compute_traces(self) -> CovarianceTraces:
        d, Q, D, P = self.transform.sizes
        size = len(self.factor)
        factor = self.factor.reshape(d + Q, P, size)
        by_row = factor[:, :D].reshape(d + Q, D * size)
        rows = np.r_[:d, d + self.transform.population_count : d + Q]
        by_column = factor[rows, :D].swapaxes(0, 1).reshape(D, len(rows) * size)
        intercept_slopes = None
        if self.transform.intercept_slopes is not None:
            columns = factor.transpose(2, 0, 1)
            deviations = self.transform.without_population().apply(columns)[..., :D]
            intercept_slopes = (columns[:, :d, -1:] * deviations).sum((0, 1))
        row_traces = by_row @ by_row.T
        return CovarianceTraces(
            tasks=self.transform.task_factor.structure.from_covariance(Dense(row_traces[:d, :d])),
            task_effects=row_traces[:d, d:],
            effects=row_traces[d:, d:],
            features=self.transform.feature_factor.structure.from_product(by_column, by_column),
            independent_variances=(factor[:, D:] ** 2).sum(-1),
            intercept_slopes=intercept_slopes,
        )

    def get_task_covariances(self, tasks: slice = slice(None)) -> Array:
        return self.theta_covariance.diagonal(axis1=0, axis2=2).transpose(2, 0, 1)[tasks]

    def compute_predictor_covariance(self, x: Array) -> Array:
        d, _, _, P = self.transform.sizes
        n = len(x)
        if x.shape[1] == 1:
            products = (x.mT * x).reshape(n, P * P)
            by_column_pair = self.theta_covariance.transpose(1, 3, 0, 2).reshape(P * P, d * d)
            return (products @ by_column_pair).reshape(n, d, d)
        half = (x.swapaxes(0, 1) @ self.theta_covariance.reshape(d, P, d * P)).reshape(d, n, d, P)
        return (half * x).sum(-1).swapaxes(0, 1)

    def sum_predictor_covariances(self, gram: Array, structure: type[Covariance]) -> Covariance:
        return structure.from_covariance(Dense((gram * self.theta_covariance).sum((1, 3))))
