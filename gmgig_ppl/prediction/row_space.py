"""The posterior over all features, for a fit in the span of the training rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.row_space import RowSpace
from gmgig_ppl.linalg import compute_symmetric_factor
from gmgig_ppl.prediction.moments import FittedMoments, PosteriorMoments, require_task_matrix_memory


@dataclass(frozen=True, eq=False)
class RowSpaceMoments(PosteriorMoments):
    """Inside the row space W has the fitted posterior. Orthogonal to it, W keeps its prior."""

    projected: FittedMoments
    row_space: RowSpace

    @property
    def fitted(self) -> FittedMoments:
        return self.projected

    @cached_property
    def coefficient_means(self) -> tuple[Array, Array]:
        return self.row_space.lift_coefficients(*self.projected.coefficient_means)

    @cached_property
    def _prior_variance(self) -> Array:
        return self.projected.task_covariance.diagonal()

    def compute_coefficient_sds(self) -> tuple[Array, Array]:
        _, scale, axes = self.row_space
        origin = np.zeros((1, len(scale)))
        inside = self.projected.compute_combination_variances(
            scale[:, None] * axes, np.zeros(len(scale))
        )
        orthogonal = np.outer(self._prior_variance, scale**2 * (1 - (axes**2).sum(1)))
        W_sd = (inside + orthogonal).clip(0) ** 0.5
        return W_sd, self.compute_predictor_variance(origin, None)[0] ** 0.5

    def compute_predictor_variance(self, X: Array, task: Array | None) -> Array:
        inside = self.projected.compute_predictor_variance(self.row_space.project(X), task)
        orthogonal = self.row_space.compute_orthogonal_variance(X)
        if task is None:
            return inside + np.outer(orthogonal, self._prior_variance)
        return inside + orthogonal * self._prior_variance[task]

    def transform_features(self, X: Array) -> Array:
        return self.projected.transform_features(self.row_space.project(X))

    def _get_prior_covariance(self) -> Array:
        require_task_matrix_memory(self.task_count)
        return self.projected.task_covariance.to_dense()

    def compute_predictor_covariance(self, X: Array) -> Array:
        inside = self.projected.compute_predictor_covariance(self.row_space.project(X))
        orthogonal = self.row_space.compute_orthogonal_variance(X)
        return inside + orthogonal[:, None, None] * self._get_prior_covariance()

    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        """The result omits the effects, which are known only inside the row space."""
        center, scale, axes = self.row_space
        sites = self.projected.sample(sample_count, seed, self.coefficient_means[0].size)
        W, mu = self.row_space.lift_coefficients(sites["W"], sites["mu"])
        noise = np.random.default_rng([seed, 1]).standard_normal(W.shape)
        prior_sample = compute_symmetric_factor(self._get_prior_covariance()) @ noise
        orthogonal = (prior_sample - prior_sample @ axes @ axes.T) * scale
        sites = {name: values for name, values in sites.items() if name not in ("m", "B", "Z")}
        return sites | {"W": W + orthogonal, "mu": mu - orthogonal @ center}
