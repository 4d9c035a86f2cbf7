"""The paper's mean-field restriction, which makes W independent of the effects under Ω."""

from typing import Self

import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array, get_array_namespace, pytree_dataclass
from gmgig_ppl.inference.solvers.base import CoefficientCovariance, CovarianceTraces, Solver
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance


@pytree_dataclass
class MeanFieldCovariance(CoefficientCovariance):
    """Cov(z) under q(θ) q(effects). Each factor has its covariance conditional on the other."""

    transform: WhiteningTransform
    conditional: Solver  # of θ, given the effects
    whitened_loadings: Array  # (d, Q): L_Σ⁻¹ times the loadings
    effect_factor: Array  # (Q, Q): of the covariance of each shrunk column of the effects, given θ

    @classmethod
    def from_precision(
        cls,
        solver_type: type[Solver],
        precision: LikelihoodPrecision,
        transform: WhiteningTransform,
    ) -> Self:
        conditional = solver_type.from_precision(precision, transform.without_shrunk_effects())
        loadings = transform.task_factor.solve(transform.shrunk_loadings)
        effect_factor = linalg.inverse_cholesky(np.eye(loadings.shape[1]) + loadings.T @ loadings)
        return cls(transform, conditional, loadings, effect_factor)

    def apply_factor(self, noise: Array) -> Array:
        d, _, D, _ = self.transform.sizes
        z = self.conditional.apply_factor(noise)
        effects = self.effect_factor @ z[..., d:, :D]
        # The deviations compensate for the effects, so that θ does not depend on them.
        deviations = z[..., :d, :D] - self.whitened_loadings @ effects
        xp = get_array_namespace(z)
        return xp.concatenate([xp.concatenate([deviations, effects], -2), z[..., D:]], -1)

    def compute_factor_log_det(self) -> Array:
        D = self.transform.feature_factor.size
        effect_log_det = D * linalg.log_det_triangular(self.effect_factor)
        return self.conditional.compute_factor_log_det() + effect_log_det

    def compute_traces(self) -> CovarianceTraces:
        traces = self.conditional.compute_traces()
        effects = self.effect_factor @ traces.effects @ self.effect_factor.T
        propagated = self.whitened_loadings @ effects
        tasks = traces.tasks + traces.tasks.from_product(propagated, self.whitened_loadings)
        task_effects = traces.task_effects - propagated
        return traces._replace(tasks=tasks, task_effects=task_effects, effects=effects)

    def get_task_covariances(self, tasks: slice = slice(None)) -> Array:
        return self.conditional.get_task_covariances(tasks)

    def compute_predictor_covariance(self, x: Array) -> Array:
        return self.conditional.compute_predictor_covariance(x)

    def sum_predictor_covariances(self, gram: Array, structure: type[Covariance]) -> Covariance:
        return self.conditional.sum_predictor_covariances(gram, structure)
