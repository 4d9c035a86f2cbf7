"""SBMTL: sparse Bayesian multi-task learning (Archambeau, Guo and Zoeter 2011).

This formulation has one group for each feature j, whose column of W is wⱼ:

    y ~ N(W x, σ² I),   wⱼ ~ N(V zⱼ, τ I / γⱼ),   zⱼ ~ N(0, I / γⱼ),   V ~ N(0, τ I),

with V of size d × rank. The method allows any generalized inverse Gaussian prior on γⱼ; we use its
Gamma(shape, shape) case, which is sparser for a smaller shape. Variational EM fits mean-field
factors for W, Z, V and γ, and point estimates of σ² and τ. The task covariance is V Vᵀ + τ I.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.baselines import solvers
from benchmarks.baselines.tuning import add_intercept, fit_with_grid_search


class SBMTLPosterior(NamedTuple):
    """The variational means of W, V, Z and γ, and the point estimates of τ and σ²."""

    W: np.ndarray
    V: np.ndarray
    Z: np.ndarray
    gamma: np.ndarray
    tau: float
    residual_variance: float

    @property
    def task_correlation(self):
        covariance = self.V @ self.V.T + self.tau * np.eye(len(self.V))
        scale = np.sqrt(np.diag(covariance))
        return covariance / np.outer(scale, scale)


def infer_posterior(X, Y, rank, shape=1.0, tolerance=solvers.TOLERANCE):
    """Run variational EM. The model has no intercept: center X and Y, or add a constant feature."""
    N, d, D = X.shape
    gram, cross = solvers.compute_task_moments(X, Y)
    identity = np.eye(rank)
    residual_variance = np.mean(Y**2) or 1.0
    tau = residual_variance / np.mean(X**2)
    gamma = np.ones(D)
    # V = 0 is a fixed point, so initialize V randomly.
    V = np.random.default_rng(0).normal(0, np.sqrt(tau), (d, rank))
    VtV = V.T @ V
    Z = np.zeros((rank, D))
    state = 0
    for _ in solvers.count_iterations("SBMTL"):
        W_cov = np.linalg.inv(N * gram / residual_variance + np.diag(gamma / tau))
        W = solvers.multiply_batched(W_cov, N * cross / residual_variance + V @ Z * gamma / tau)

        Z_cov = np.linalg.inv(identity + VtV / tau)  # γⱼ Cov(zⱼ)
        Z = Z_cov @ V.T @ W / tau
        ZZt = Z.T[:, :, None] * Z.T[:, None] + Z_cov / gamma[:, None, None]

        V_cov = tau * np.linalg.inv(identity + np.tensordot(gamma, ZZt, 1))  # Cov of a row of V
        V = W * gamma @ Z.T @ V_cov / tau
        VtV = V.T @ V + d * V_cov

        # E‖wⱼ − V zⱼ‖² for each feature j.
        squared_deviations = (
            np.sum(W * (W - 2 * V @ Z), 0) + np.einsum("tjj->j", W_cov) + (ZZt * VtV).sum((1, 2))
        )
        gamma = (2 * shape + d + rank) / (
            2 * shape + squared_deviations / tau + np.einsum("jkk->j", ZZt)
        )

        tau = (gamma @ squared_deviations + np.trace(VtV)) / (d * (D + rank))
        residuals = Y - np.einsum("ntj,tj->nt", X, W)
        residual_variance = np.mean(residuals**2) + np.vdot(gram, W_cov) / d

        # For large N, W converges long before its prior does, so the test includes both.
        previous = state
        state = np.r_[W.ravel(), (V @ Z).ravel(), np.sqrt(tau / gamma)]
        if solvers.has_converged(state, previous, tolerance):
            break
    return SBMTLPosterior(W, V, Z, gamma, tau, residual_variance)


def solve(X, Y, **hyperparameters):
    return infer_posterior(X, Y, **hyperparameters).W


def fit(X, Y, rank=7):
    grid = {"rank": [rank], "shape": [1, 100], "free_intercept": [True, False]}
    return fit_with_grid_search(add_intercept(solve), X, Y, **grid)
