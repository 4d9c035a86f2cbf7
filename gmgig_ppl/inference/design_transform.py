"""The map between the user's X, W and μ and the engines' x and θ."""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array, get_array_namespace


class DesignTransform(NamedTuple):
    """W X + μ = θ x + intercept_loc, where x is X centered and reordered, followed by a 1."""

    feature_order: Array  # (P − 1,): the column of X for each column of θ
    feature_mean: Array  # (P − 1,): the center, in the order of X
    intercept_loc: Array  # (d,)

    def transform_features(self, X: Array) -> Array:
        """Return x, (..., P), for X of shape (..., P − 1)."""
        centered = (X - self.feature_mean)[..., self.feature_order]
        return np.concatenate([centered, np.ones((*X.shape[:-1], 1))], -1)

    def transform_combinations(self, W_weights: Array, mu_weights: Array) -> Array:
        """Return x, (n, P), such that θ[t] · x = a · W[t] + b μ[t] up to a constant.

        Args:
            W_weights: a, (n, P − 1).
            mu_weights: b, (n,).
        """
        centered = W_weights - mu_weights[:, None] * self.feature_mean
        return np.column_stack([centered[:, self.feature_order], mu_weights])

    def to_user_coefficients(self, theta: Array) -> tuple[Array, Array]:
        """Return W (..., d, P − 1) and μ (..., d), for θ of shape (..., d, P)."""
        W = theta[..., self.feature_order.argsort()]
        mu = self.intercept_loc + theta[..., -1] - W @ self.feature_mean
        return W, mu

    def from_user_coefficients(self, W: Array, mu: Array) -> Array:
        """Invert `to_user_coefficients`."""
        intercept = mu + W @ self.feature_mean - self.intercept_loc
        parts = [W[..., self.feature_order], intercept[..., None]]
        return get_array_namespace(*parts).concatenate(parts, -1)
