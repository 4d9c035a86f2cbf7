"""Projection onto the row space of X, for data with more features than rows.

The likelihood depends on W only through its component in that space.
"""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.sufficient_statistics import compute_scale

# An eigenvalue of the Gram matrix below this fraction of the largest is rounding error.
_RANK_TOLERANCE = 1e-11


class RowSpace(NamedTuple):
    """The r-dimensional span of the training rows (X − center) * scale.

    Attributes:
        center: The weighted mean of the rows, shape (D,).
        scale: The square root of the diagonal feature covariance Ω, shape (D,).
        axes: An orthonormal basis of the span, shape (D, r).
    """

    center: np.ndarray
    scale: np.ndarray
    axes: np.ndarray

    @classmethod
    def from_observations(
        cls,
        observations: Observations,
        feature_variances: np.ndarray | None,
        is_centered: bool = True,
    ) -> "RowSpace":
        """Compute the row space from the eigenvectors of the (N, N) Gram matrix.

        Args:
            observations: The training rows, with `X` of shape (N, D).
            feature_variances: The diagonal of Ω, shape (D,), or None for the Ω that standardizes
                the features.
            is_centered: If False, the center is 0.
        """
        observations = observations.take(observations.used_row_mask)
        weights = observations.row_weights / observations.row_weights.sum()
        # Subtracting one row first makes a constant column exactly 0.
        origin = np.asarray(observations.X[0]) * is_centered
        X = np.subtract(observations.X, origin, dtype=float)
        shifted_mean = np.asarray(weights @ X) * is_centered
        X -= shifted_mean
        center = origin + shifted_mean
        if feature_variances is None:
            scale = 1 / compute_scale(center, np.einsum("n,nj,nj->j", weights, X, X))
        else:
            scale = feature_variances**0.5
        X *= scale
        eigenvalues, eigenvectors = np.linalg.eigh(X @ X.T)
        is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
        axes = X.T @ (eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero] ** 0.5)
        return cls(center, scale, axes)

    def project(self, X: Array) -> np.ndarray:
        """Map features (..., D) to coordinates in the row space, (..., r)."""
        return (np.asarray(X) - self.center) * self.scale @ self.axes

    def lift_coefficients(self, W: Array, mu: Array) -> tuple[Array, Array]:
        """Map coefficients (..., d, r) and intercepts (..., d) to the original D features."""
        lifted_W = W @ self.axes.T * self.scale
        return lifted_W, mu - lifted_W @ self.center

    def compute_orthogonal_variance(self, X: Array) -> np.ndarray:
        """Return the prior variance of each row's predictor outside the row space, per unit of Σ.

        The training data do not reduce this variance. `X` is (..., D), and the result is (...).
        """
        total_variance = (((np.asarray(X) - self.center) * self.scale) ** 2).sum(-1)
        row_space_variance = (self.project(X) ** 2).sum(-1)
        return np.maximum(total_variance - row_space_variance, 0)
