"""MTL-C: clustered multi-task learning (Jacob, Bach and Vert 2008).

The convex relaxation that Zhang and Yang's "A Survey on Multi-Task Learning" gives as problem 15.
With w̄ the mean over the d tasks, C = W − w̄, and r = cluster_count:

    L(W) + mean_penalty · d ‖w̄‖² / 2 + tr(Cᵀ Σ⁻¹ C) / 2,
    α I ⪯ Σ ⪯ β I,   tr Σ = (d − r + 1) α + (r − 1) β,
    α = 1 / within_penalty,   β = 1 / between_penalty.
"""

from functools import partial

import numpy as np

from benchmarks.baselines import solvers
from benchmarks.baselines.tuning import add_intercept, fit_with_grid_search


def solve(
    X,
    Y,
    mean_penalty,
    between_penalty,
    within_penalty,
    cluster_count,
    tolerance=solvers.TOLERANCE,
):
    def shrink_singular_values(values, step_size):
        # Σ has C's singular vectors. Its eigenvalues plus `step_size` are a clipped multiple of C's
        # singular values, and their sum is piecewise linear in the multiplier.
        bounds = step_size + np.array([1 / within_penalty, 1 / between_penalty])
        knots = np.sort(np.outer(bounds, 1 / np.maximum(values, 1e-100)), axis=None)
        excess_trace = np.sum(np.outer(knots, values).clip(*bounds) - bounds[0], axis=1)
        multiplier = np.interp((cluster_count - 1) * (bounds[1] - bounds[0]), excess_trace, knots)
        return values * (1 - step_size / (multiplier * values).clip(*bounds))

    def apply_prox(W, step_size):
        mean = W.mean(0)
        shrink = partial(shrink_singular_values, step_size=step_size)
        deviations = solvers.map_singular_values(shrink, W - mean)
        return mean / (1 + step_size * mean_penalty) + deviations

    return solvers.solve_penalized_least_squares(X, Y, apply_prox, tolerance)


def fit(X, Y):
    # The method requires mean_penalty < between_penalty < within_penalty.
    def solve_with_fixed_ratios(X, Y, penalty, **hyperparameters):
        return solve(X, Y, penalty / 10, penalty, 10 * penalty, **hyperparameters)

    grid = {"penalty": [0.3, 1, 3, 10], "cluster_count": [2, 4], "free_intercept": [True, False]}
    return fit_with_grid_search(add_intercept(solve_with_fixed_ratios), X, Y, **grid)
