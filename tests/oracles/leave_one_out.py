"""Leave-one-out errors of a multi-output ridge regression, by refitting once per row."""

import numpy as np


def compute_loo_errors(X, Y, weights, task_cov, feature_cov, residual_cov):
    """Return the errors (N, d) for W ~ N(0, task_cov ⊗ feature_cov) and flat intercepts.

    The fit for each row has that row's weight reduced by 1.
    """
    prior_precision = np.linalg.inv(np.kron(task_cov, feature_cov))
    residual_precision = np.linalg.inv(residual_cov)
    errors = []
    for row in range(len(X)):
        training_weights = weights - (np.arange(len(X)) == row)
        centered_X = X - np.average(X, 0, training_weights)
        centered_Y = Y - np.average(Y, 0, training_weights)
        gram = centered_X.T * training_weights @ centered_X
        gradient = residual_precision @ (centered_Y.T * training_weights @ centered_X)
        W = np.linalg.solve(prior_precision + np.kron(residual_precision, gram), gradient.ravel())
        errors.append(centered_Y[row] - W.reshape(gradient.shape) @ centered_X[row])
    return np.array(errors)
