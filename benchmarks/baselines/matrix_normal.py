"""MTL(Ω & Σ): a sparse matrix-normal penalty (Zhang and Schneider 2010).

With P the precision over tasks and Q over features:

    L(W) + penalty · [tr(P W Q Wᵀ) − D log|P| − d log|Q| + sparsity · √(dD) (‖P‖₁ + ‖Q‖₁)] / 2

Iterating to convergence shrinks W to 0, so `solve` makes one pass: W at P = I and Q = I;
`iteration_count` alternating graphical lasso updates of P and Q; then W again. The first W is
scaled to unit mean square before P and Q are estimated, which makes `sparsity` dimensionless.
"""

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve

from benchmarks.baselines.solvers import TOLERANCE, compute_task_moments, solve_graphical_lasso
from benchmarks.baselines.tuning import add_intercept, fit_with_grid_search


def solve_coefficients(X, Y, penalty, P, Q):
    gram, cross = compute_task_moments(X, Y)
    hessian = block_diag(*gram) + penalty * np.kron(P, Q)
    return cho_solve(cho_factor(hessian), cross.ravel()).reshape(cross.shape)


def solve_precisions(W, sparsity, iteration_count, tolerance):
    d, D = W.shape
    weight = sparsity * np.sqrt(d * D)
    Q = np.eye(D)
    for _ in range(iteration_count):
        P = solve_graphical_lasso(W @ Q @ W.T / D, weight / D, tolerance)
        Q = solve_graphical_lasso(W.T @ P @ W / d, weight / d, tolerance)
        # Only the ℓ₁ terms depend on c in (cP, Q / c). Alternation converges slowly along c, so
        # minimize over it in closed form.
        scale = np.sqrt(np.abs(Q).sum() / np.abs(P).sum())
        P = P * scale
        Q = Q / scale
    return P, Q


def solve(X, Y, penalty, sparsity, iteration_count=2, tolerance=TOLERANCE):
    W = solve_coefficients(X, Y, penalty, np.eye(X.shape[1]), np.eye(X.shape[2]))
    if not W.any():
        return W
    P, Q = solve_precisions(W / np.sqrt(np.mean(W**2)), sparsity, iteration_count, tolerance)
    return solve_coefficients(X, Y, penalty, P, Q)


def fit(X, Y):
    grid = {"penalty": [0.3, 1, 3], "sparsity": [0.02, 0.2], "free_intercept": [True, False]}
    return fit_with_grid_search(add_intercept(solve), X, Y, **grid)
