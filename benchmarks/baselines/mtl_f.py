"""MTL-F: multi-task feature learning (Argyriou, Evgeniou and Pontil 2006).

    L(W) + penalty · Σⱼ ‖(W U)ⱼ‖,   a sum over columns, with U orthogonal.

With `rotate=True`, U is estimated, and the sum is the trace norm of W. With `rotate=False`, U = I,
and the penalty selects features. Squaring the sum gives the same solution path.
"""

from functools import partial

import numpy as np

from benchmarks.baselines import solvers
from benchmarks.baselines.tuning import add_intercept, fit_with_grid_search


def solve(X, Y, penalty, rotate, tolerance=solvers.TOLERANCE):
    def apply_prox(W, step_size):
        threshold = step_size * penalty
        if rotate:
            shrink = partial(solvers.apply_soft_threshold, threshold=threshold)
            return solvers.map_singular_values(shrink, W)
        return W * (1 - threshold / np.maximum(np.linalg.norm(W, axis=0), threshold))

    return solvers.solve_penalized_least_squares(X, Y, apply_prox, tolerance)


def fit(X, Y):
    grid = {
        "penalty": [0.05, 0.15, 0.3, 0.6, 1.2],
        "rotate": [True, False],
        "free_intercept": [True, False],
    }
    return fit_with_grid_search(add_intercept(solve), X, Y, **grid)
