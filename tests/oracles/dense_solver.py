"""The Gaussian conditional of the whitened coefficients z, with explicit matrices."""

import numpy as np
from scipy.linalg import block_diag


def build_whitening_matrix(transform):
    """Return A (d P, (d + Q) P), with θ − E[θ] = A z for row-major flattened arrays."""
    _, _, D, P = transform.sizes
    column_factor = block_diag(transform.feature_factor.to_dense(), np.eye(P - D))
    if transform.intercept_slopes is not None:
        column_factor[-1, :D] = transform.intercept_slopes @ column_factor[:D, :D]
    d, Q = transform.loadings.shape
    is_population = (np.arange(d + Q) >= d) & (np.arange(d + Q) < d + transform.population_count)
    matrix = 0
    for column in range(P):
        deviation_factor = transform.task_factor.to_dense()
        if column >= D:
            deviation_factor = np.diag(transform.deviation_scale[:, column - D])
        loadings = transform.loadings * transform.effect_scale[:, column]
        row_factor = np.hstack([deviation_factor, loadings])
        is_column = np.arange(P) == column
        matrix = matrix + np.kron(row_factor * ~is_population, column_factor * is_column)
        matrix = matrix + np.kron(row_factor * is_population, np.diag(is_column))
    return matrix


def compute_exact_covariance(transform, likelihood_precision):
    """Return (I + Aᵀ Λ A)⁻¹, for Λ of shape (d P, d P)."""
    A = build_whitening_matrix(transform)
    return np.linalg.inv(np.eye(A.shape[1]) + A.T @ likelihood_precision @ A)


def compute_mean_field_covariance(transform, likelihood_precision):
    """Return Cov(z) under the optimal q in which the effects under Ω are independent of θ."""
    d, Q, D, P = transform.sizes
    # The product of this matrix and z has the whitened W in place of its deviations.
    row_map = np.zeros((d + Q, d + Q))
    loadings = transform.loadings * transform.effect_scale[:, 0]
    loadings[:, : transform.population_count] = 0
    row_map[:d, d:] = np.linalg.solve(transform.task_factor.to_dense(), loadings)
    is_shrunk = np.arange(P) < D
    to_coefficients = np.eye((d + Q) * P) + np.kron(row_map, np.diag(is_shrunk))

    exact = compute_exact_covariance(transform, likelihood_precision)
    precision = np.linalg.inv(to_coefficients @ exact @ to_coefficients.T)
    is_shrunk_effect = np.outer(
        np.arange(d + Q) >= d + transform.population_count, is_shrunk
    ).ravel()
    precision *= is_shrunk_effect[:, None] == is_shrunk_effect
    return np.linalg.inv(to_coefficients.T @ precision @ to_coefficients)
