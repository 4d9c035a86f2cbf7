"""STL: ridge logistic regression fitted to each task separately, with one penalty for all tasks.

Σₙ log(1 + exp(−yₙ (wᵀxₙ + b))) + penalty · ‖w‖² / 2
"""

import numpy as np
from scipy.special import expit

from benchmarks.baselines.solvers import (
    TOLERANCE,
    count_iterations,
    has_converged,
    multiply_batched,
)
from benchmarks.baselines.tuning import LinearModel, fit_with_grid_search

PENALTIES = np.logspace(-2, 3, 11)


def solve(X, Y, penalty, tolerance=TOLERANCE):
    """Run Newton's method batched over tasks, which avoids scikit-learn's per-call overhead."""
    has_both_classes = np.ptp(Y, axis=0) > 0
    signed_design = np.dstack([X, np.ones_like(Y)]) * Y[..., None]
    signed_design = signed_design[:, has_both_classes].transpose(1, 2, 0)
    ridge = np.diag(np.r_[np.full(X.shape[2], penalty), 0.0])
    W = np.zeros(signed_design.shape[:2])
    for _ in count_iterations("Newton's method", 100):
        error = expit(-multiply_batched(signed_design.mT, W))
        hessian = signed_design * (error * (1 - error))[:, None] @ signed_design.mT + ridge
        negative_gradient = multiply_batched(signed_design, error) - W @ ridge
        previous = W
        W = W + multiply_batched(np.linalg.inv(hessian), negative_gradient)
        if has_converged(W, previous, tolerance):
            break

    # A single-class task has no finite optimum. Its slopes are 0 and its intercept is its label.
    coef = np.zeros(X.shape[1:])
    intercept = Y[0].astype(float)
    coef[has_both_classes] = W[:, :-1]
    intercept[has_both_classes] = W[:, -1]
    return LinearModel(coef, intercept)


def fit(X, Y):
    return fit_with_grid_search(solve, X, Y, penalty=PENALTIES)
