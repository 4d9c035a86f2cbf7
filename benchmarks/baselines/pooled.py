"""Pooled: one ridge logistic regression on the rows of all tasks.

The penalty is fixed at scikit-learn's default. On the landmine data, cross-validating it gives the
same AUC at n = 30 and n = 40, and an AUC that is 0.37 points lower at n = 80.
"""

from benchmarks.baselines import stl
from benchmarks.baselines.tuning import LinearModel

PENALTY = 1.0


def solve(X, Y, **hyperparameters):
    _, d, D = X.shape
    coef, intercept = stl.solve(X.reshape(-1, 1, D), Y.reshape(-1, 1), **hyperparameters)
    return LinearModel(coef.repeat(d, axis=0), intercept.repeat(d))


def fit(X, Y):
    return solve(X, Y, penalty=PENALTY)
