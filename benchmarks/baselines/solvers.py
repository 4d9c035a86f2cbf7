"""Numerical routines shared by the baselines."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

TOLERANCE = 1e-6


def compute_task_moments(X, Y):
    """Return each task's XᵀX / N, (d, D, D), and Xᵀy / N, (d, D)."""
    gram = X.transpose(1, 2, 0) @ X.transpose(1, 0, 2) / len(X)
    cross = np.mean(X * Y[..., None], axis=0)
    return gram, cross


def multiply_batched(matrices, vectors):
    """Return the products of matrices (..., m, n) and vectors (..., n), of shape (..., m)."""
    return (matrices @ vectors[..., None])[..., 0]


def count_iterations(solver_name, max_iterations=10_000):
    """Yield iteration indices, and issue a `ConvergenceWarning` if the loop exhausts them."""
    yield from range(max_iterations)
    message = f"{solver_name} did not converge in max_iterations={max_iterations}."
    warnings.warn(message, ConvergenceWarning, stacklevel=2)


def has_converged(current, previous, tolerance):
    """Return True if ‖current − previous‖ ≤ tolerance · ‖current‖."""
    return np.linalg.norm(current - previous) <= tolerance * np.linalg.norm(current)


def run_fista(compute_gradient, apply_prox, initial_value, step_size, tolerance):
    """Minimize a smooth function plus a convex penalty by FISTA with adaptive restarts.

    Args:
        compute_gradient: The gradient of the smooth function.
        apply_prox: `apply_prox(V, step_size)` minimizes ‖W − V‖² / 2 + step_size · penalty(W).
        initial_value: The first iterate.
        step_size: A scalar, or one value per entry.
        tolerance: The norm of the gradient mapping at convergence, relative to the gradient at 0.
    """
    W = initial_value
    extrapolated = initial_value
    steps_since_restart = 0
    gradient_scale = np.linalg.norm(compute_gradient(np.zeros_like(initial_value)))
    for _ in count_iterations("FISTA"):
        previous = W
        W = apply_prox(extrapolated - step_size * compute_gradient(extrapolated), step_size)
        if np.linalg.norm((W - extrapolated) / step_size) <= tolerance * gradient_scale:
            break
        should_restart = np.vdot(extrapolated - W, W - previous) > 0
        steps_since_restart = 0 if should_restart else steps_since_restart + 1
        extrapolated = W + steps_since_restart / (steps_since_restart + 3) * (W - previous)
    return W


def solve_penalized_least_squares(X, Y, apply_prox, tolerance):
    """Minimize L(W) plus the convex penalty whose proximal operator is `apply_prox`."""
    gram, cross = compute_task_moments(X, Y)

    def compute_gradient(W):
        return multiply_batched(gram, W) - cross

    step_size = 1 / np.linalg.eigvalsh(gram).max()
    return run_fista(compute_gradient, apply_prox, np.zeros_like(cross), step_size, tolerance)


def map_singular_values(function, W):
    left, singular_values, right = np.linalg.svd(W, full_matrices=False)
    return left * function(singular_values) @ right


def apply_soft_threshold(values, threshold):
    return values - np.clip(values, -threshold, threshold)


def solve_graphical_lasso(scatter, penalty, tolerance):
    """Minimize tr(scatter · P) − log|P| + penalty · Σ|Pᵢⱼ| over P, by ADMM.

    scikit-learn's coordinate descent does not converge on the singular scatter matrices used here.
    """
    # P's diagonal is positive, so its penalty is linear and can be added to `scatter`.
    identity = np.eye(len(scatter))
    scatter = scatter + penalty * identity
    # Scaling `scatter` to a unit diagonal makes one ADMM parameter ρ suitable for all entries.
    scale = np.sqrt(np.outer(np.diag(scatter), np.diag(scatter)))
    scatter = scatter / scale
    weights = penalty * (1 - identity) / scale
    rho = np.mean(penalty / scale)

    sparse_P = identity
    dual = np.zeros_like(identity)
    for _ in count_iterations("The graphical lasso"):
        eigenvalues, eigenvectors = np.linalg.eigh(rho * (sparse_P - dual) - scatter)
        roots = eigenvalues + np.sqrt(eigenvalues**2 + 4 * rho)
        P = eigenvectors * roots / (2 * rho) @ eigenvectors.T
        previous = sparse_P
        sparse_P = apply_soft_threshold(P + dual, weights / rho)
        dual += P - sparse_P
        if has_converged(sparse_P, P, tolerance) and has_converged(sparse_P, previous, tolerance):
            break
    return P / scale
