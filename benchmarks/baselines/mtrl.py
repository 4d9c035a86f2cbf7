"""MTRL: multi-task relationship learning (Zhang and Yeung 2010).

The formulation that Zhang and Yang's "A Survey on Multi-Task Learning" gives as problem 21:

    L(W) + ridge · ‖W‖² / 2 + penalty · tr(Wᵀ Ω⁻¹ W) / 2,   Ω ⪰ 0,   tr Ω ≤ 1.

The optimal Ω is (W Wᵀ)^½ scaled to unit trace, which gives the squared trace norm of W.
"""

from functools import partial

import numpy as np

from benchmarks.baselines import solvers
from benchmarks.baselines.tuning import add_intercept, fit_with_grid_search


def solve(X, Y, ridge, penalty, tolerance=solvers.TOLERANCE):
    def shrink_singular_values(values, step_size):
        # A soft threshold, proportional to the sum of the values that remain nonzero.
        scale = 1 + step_size * ridge
        nonzero_counts = np.arange(1, len(values) + 1)
        threshold = np.max(values.cumsum() / (scale / (step_size * penalty) + nonzero_counts))
        return np.maximum(values - threshold, 0) / scale

    def apply_prox(W, step_size):
        return solvers.map_singular_values(partial(shrink_singular_values, step_size=step_size), W)

    return solvers.solve_penalized_least_squares(X, Y, apply_prox, tolerance)


def fit(X, Y):
    grid = {
        "ridge": [0.01, 0.3],
        "penalty": [0.01, 0.03, 0.1, 0.3, 1],
        "free_intercept": [True, False],
    }
    return fit_with_grid_search(add_intercept(solve), X, Y, **grid)
