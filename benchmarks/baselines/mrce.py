"""MRCE: multivariate regression with covariance estimation (Rothman, Levina and Zhu 2010).

The objective in the manual of Rothman's R package MRCE, for the N × d residuals E of paired rows:

    tr(Eᵀ E P) / N − log|P| + sparsity · ‖P‖₁ + 2 · penalty · ‖W‖₁

The package penalizes P's diagonal only when D ≥ N. This module always does, because a task with a
single class has zero residual variance. As in the package, the intercept is not penalized.
"""

import numpy as np

from benchmarks.baselines import solvers
from benchmarks.baselines.tuning import add_intercept, fit_with_grid_search


def solve_with_precision(X, Y, penalty, sparsity, tolerance=solvers.TOLERANCE):
    """Return (W, P), by alternating the graphical lasso for P and a lasso for W, from W = 0."""
    N, d, D = X.shape
    stacked_X = X.reshape(N, d * D)
    gram = stacked_X.T @ stacked_X / N
    cross = (stacked_X.T @ Y / N).reshape(d, D, d)

    def solve_lasso(P, initial_W):
        hessian = gram * np.kron(P, np.ones((D, D)))
        linear_term = solvers.multiply_batched(cross, P).ravel()
        # The tasks' precisions differ widely, so use Gershgorin's bound for each coefficient.
        step_size = 1 / (np.abs(hessian).sum(1) + penalty)
        return solvers.run_fista(
            lambda w: hessian @ w - linear_term,
            lambda w, step_size: solvers.apply_soft_threshold(w, step_size * penalty),
            initial_W.ravel(),
            step_size,
            tolerance,
        ).reshape(d, D)

    W = np.zeros((d, D))
    for _ in solvers.count_iterations("MRCE", 100):
        E = Y - np.einsum("ntj,tj->nt", X, W)
        P = solvers.solve_graphical_lasso(E.T @ E / N, sparsity, tolerance)
        previous = W
        W = solve_lasso(P, W)
        if solvers.has_converged(W, previous, 30 * tolerance):
            break
    return W, P


def solve(X, Y, **hyperparameters):
    return solve_with_precision(X, Y, **hyperparameters)[0]


def fit(X, Y):
    grid = {"penalty": [0.015, 0.05, 0.15], "sparsity": [0.05, 0.3], "free_intercept": [True]}
    return fit_with_grid_search(add_intercept(solve), X, Y, **grid)
