"""The cross-validation procedure that selects the baselines' hyperparameters."""

from typing import NamedTuple

import numpy as np
from sklearn.model_selection import KFold, ParameterGrid

# Larger than the final fit's tolerance, because the search only ranks the settings.
SEARCH_TOLERANCE = 1e-3


class LinearModel(NamedTuple):
    """Coefficients (d, D) and intercepts (d,)."""

    coef: np.ndarray
    intercept: np.ndarray

    def predict(self, X):
        return np.einsum("ntj,tj->nt", X, self.coef) + self.intercept


def add_intercept(solve):
    """Convert `solve(X, Y, ...) -> W` into a function that returns a `LinearModel`.

    With `free_intercept=True` the intercept is not penalized. Otherwise it is the last column of W,
    as in the landmine experiment's 19 × 10 matrix, and informs the relations between tasks.
    """

    def fit(X, Y, *, free_intercept, **hyperparameters):
        if free_intercept:
            W = solve(X - X.mean(0), Y - Y.mean(0), **hyperparameters)
            return LinearModel(W, Y.mean(0) - np.sum(W * X.mean(0), axis=1))
        W = solve(np.dstack([X, np.ones_like(Y)]), Y, **hyperparameters)
        return LinearModel(W[:, :-1], W[:, -1])

    return fit


def count_concordant_pairs(Y, scores):
    """Count the (positive, negative) pairs within a task that `scores` orders correctly.

    A tie counts as 1/2.
    """
    is_positive_negative_pair = Y[:, None] > Y
    return np.sum(is_positive_negative_pair * (1 + np.sign(scores[:, None] - scores))) / 2


def fit_with_grid_search(fit, X, Y, **grid):
    """Fit the setting of `grid` with the most concordant pairs in 3-fold cross-validation.

    A fold has about 10 rows per task, often with no positive label, so a task's AUC can be
    undefined. The pairs are therefore summed over tasks.
    """
    folds = list(KFold(3, shuffle=True, random_state=0).split(X))

    def compute_validation_score(hyperparameters):
        score = 0
        for train, test in folds:
            model = fit(X[train], Y[train], **hyperparameters, tolerance=SEARCH_TOLERANCE)
            score += count_concordant_pairs(Y[test], model.predict(X[test]))
        return score

    return fit(X, Y, **max(ParameterGrid(grid), key=compute_validation_score))
