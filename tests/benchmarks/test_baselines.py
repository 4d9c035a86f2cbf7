"""Each baseline agrees with a generic optimizer, its optimality conditions or a limiting case."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, sqrtm
from scipy.optimize import minimize
from sklearn.linear_model import BayesianRidge, Lasso, LogisticRegression, MultiTaskLasso, Ridge
from sklearn.metrics import roc_auc_score

from benchmarks.baselines import (
    matrix_normal,
    mrce,
    mtl_c,
    mtl_f,
    mtrl,
    pooled,
    sbmtl,
    solvers,
    stl,
    tuning,
)
from gmgig_ppl.datasets import make_toy

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

N = 40  # rows
d = 5  # tasks
D = 3  # features
TOLERANCE = 1e-10


@pytest.fixture
def data():
    """Return X (N, d, D) and Y (N, d): two task clusters, correlated residuals, and W[:, 2] = 0."""
    rng = np.random.default_rng(0)
    W = np.array([[1, 0.5, 0]] * 3 + [[-0.5, 1, 0]] * 2) + rng.normal(0, 0.2, (d, D)) * [1, 1, 0]
    X = rng.normal(size=(N, d, D))
    return X, np.sum(X * W, axis=2) + rng.normal(0, 0.5, (N, d)) + rng.normal(0, 0.5, (N, 1))


def compute_residuals(X, Y, W):
    return Y - np.sum(X * W, axis=2)


def compute_loss(X, Y, W):
    return np.sum(compute_residuals(X, Y, W) ** 2) / (2 * N)


def compute_negative_gradient(X, residuals):
    return np.einsum("ntj,nt->tj", X, residuals) / N


def find_minimizer(objective, initial_value):
    shape = initial_value.shape
    result = minimize(
        lambda vector: objective(vector.reshape(shape)), initial_value.ravel(), tol=1e-8
    )
    return result.x.reshape(shape)


def assert_l1_optimal(values, negative_gradient, penalty):
    """Assert that `negative_gradient` is a subgradient of penalty · ‖·‖₁ at sparse `values`."""
    active = np.abs(values) > 1e-7
    assert 0 < active.sum() < active.size
    assert_allclose(negative_gradient[active], penalty * np.sign(values[active]), atol=1e-6)
    assert np.abs(negative_gradient).max() <= penalty + 1e-6


def test_stl_matches_logistic_regression_and_handles_single_class(data):
    X, Y = data
    labels = np.sign(Y - 0.5)
    labels[:, 0] = -1
    scores = stl.solve(X, labels, penalty=4).predict(X)
    assert_allclose(scores[:, 0], -1)
    for task in range(1, d):
        # Halving X changes scikit-learn's default penalty from 1 to 4.
        expected = LogisticRegression(tol=TOLERANCE).fit(X[:, task] / 2, labels[:, task])
        assert_allclose(scores[:, task], expected.decision_function(X[:, task] / 2), atol=1e-5)


def test_pooled_matches_logistic_regression_on_all_rows(data):
    X, Y = data
    labels = np.sign(Y - 0.5)
    expected = LogisticRegression(tol=TOLERANCE).fit(np.vstack(X) / 2, labels.ravel())
    scores = pooled.solve(X, labels, penalty=4).predict(X)
    assert_allclose(scores.ravel(), expected.decision_function(np.vstack(X) / 2), atol=1e-5)


@pytest.mark.parametrize("cluster_count", [1, 2, 3, 5])
def test_mtl_c_matches_generic_optimizer(data, cluster_count):
    mean_penalty = 0.1
    between_penalty = 0.5
    within_penalty = 4.0
    alpha = 1 / within_penalty
    beta = 1 / between_penalty

    def compute_objective(parameters):
        eigenvalues = parameters[:d]
        W = parameters[d:].reshape(d, D)
        scatter_eigenvalues = np.linalg.eigvalsh(np.cov(W.T, bias=True) * d)
        cluster_norm = np.sum(scatter_eigenvalues / np.sort(eigenvalues)[-D:])
        penalty = mean_penalty * d * np.sum(W.mean(0) ** 2) + cluster_norm
        return compute_loss(*data, W) + penalty / 2

    trace = (d - cluster_count + 1) * alpha + (cluster_count - 1) * beta
    expected = minimize(
        compute_objective,
        np.r_[np.linspace(alpha, beta, d), np.zeros(d * D)],
        bounds=[(alpha, beta)] * d + [(None, None)] * (d * D),
        constraints={"type": "eq", "fun": lambda parameters: parameters[:d].sum() - trace},
        options={"ftol": 1e-13, "maxiter": 500},
    )
    W = mtl_c.solve(*data, mean_penalty, between_penalty, within_penalty, cluster_count, TOLERANCE)
    assert_allclose(W.ravel(), expected.x[d:], atol=1e-4)


def test_mtl_f_on_shared_design_matches_multi_task_lasso(data):
    X, Y = data
    X = X[:, :1].repeat(d, axis=1)
    expected = MultiTaskLasso(0.6, fit_intercept=False, tol=TOLERANCE).fit(X[:, 0], Y).coef_
    assert 0 < np.count_nonzero(expected) < expected.size
    assert_allclose(mtl_f.solve(X, Y, 0.6, rotate=False, tolerance=TOLERANCE), expected, atol=1e-6)


def test_mtl_f_with_rotation_matches_factorized_optimizer(data):
    # The trace norm of W is the minimum of (‖A‖² + ‖B‖²) / 2 over W = A Bᵀ. `factors` is [A; B].
    def compute_objective(factors):
        return compute_loss(*data, factors[:d] @ factors[d:].T) + 0.4 * np.sum(factors**2) / 2

    factors = find_minimizer(compute_objective, np.random.default_rng(0).normal(size=(d + D, D)))
    W = mtl_f.solve(*data, 0.4, rotate=True, tolerance=TOLERANCE)
    assert np.linalg.matrix_rank(W) == 2
    assert_allclose(W, factors[:d] @ factors[d:].T, atol=1e-5)


def test_mtrl_matches_generic_optimizer_over_task_covariance(data):
    # With Ω = R Rᵀ and W = R B, the penalty is ‖B‖², even if Ω is singular. `factors` is [R, B].
    def compute_coefficients(factors):
        return factors[:, :d] / np.linalg.norm(factors[:, :d]) @ factors[:, d:]

    def compute_objective(factors):
        W = compute_coefficients(factors)
        return (
            compute_loss(*data, W) + (0.2 * np.sum(W**2) + 0.15 * np.sum(factors[:, d:] ** 2)) / 2
        )

    W = mtrl.solve(*data, ridge=0.2, penalty=0.15, tolerance=TOLERANCE)
    expected = compute_coefficients(find_minimizer(compute_objective, np.eye(d, d + D)))
    assert np.linalg.matrix_rank(W) == 2
    assert_allclose(W, expected, atol=1e-5)


def test_graphical_lasso_is_optimal_on_singular_scatter(data):
    _, Y = data
    scatter = np.cov(Y[:3].T)
    P = solvers.solve_graphical_lasso(scatter, 0.2, TOLERANCE)
    assert_l1_optimal(P, np.linalg.inv(P) - scatter, 0.2)


def test_matrix_normal_precisions_are_optimal():
    W = np.random.default_rng(0).normal(size=(d, D))
    P, Q = matrix_normal.solve_precisions(W, 0.2, iteration_count=40, tolerance=TOLERANCE)
    assert_l1_optimal(P, D * np.linalg.inv(P) - W @ Q @ W.T, 0.2 * np.sqrt(d * D))
    assert_l1_optimal(Q, d * np.linalg.inv(Q) - W.T @ P @ W, 0.2 * np.sqrt(d * D))


def test_matrix_normal_coefficients_match_generic_optimizer(data):
    X, Y = data
    P = np.cov(Y.T)
    Q = np.cov(X[:, 0].T)
    P_sqrt = sqrtm(P)
    Q_sqrt = sqrtm(Q)

    def compute_objective(W):
        return compute_loss(X, Y, W) + 0.3 * np.sum((P_sqrt @ W @ Q_sqrt) ** 2) / 2

    expected = find_minimizer(compute_objective, np.ones((d, D)))
    assert_allclose(matrix_normal.solve_coefficients(X, Y, 0.3, P, Q), expected, atol=1e-5)


def test_mrce_is_optimal_in_coefficients_and_precision(data):
    X, Y = data
    W, P = mrce.solve_with_precision(X, Y, penalty=0.1, sparsity=0.22, tolerance=TOLERANCE)
    residuals = compute_residuals(X, Y, W)
    assert_l1_optimal(W, compute_negative_gradient(X, residuals @ P), 0.1)
    assert_l1_optimal(P, np.linalg.inv(P) - residuals.T @ residuals / N, 0.22)


def test_mrce_with_diagonal_precision_matches_per_task_lasso(data):
    X, Y = data
    W, P = mrce.solve_with_precision(X, Y, penalty=0.02, sparsity=5, tolerance=TOLERANCE)
    for task in range(d):
        lasso = Lasso(0.02 / P[task, task], fit_intercept=False, tol=TOLERANCE)
        assert_allclose(W[task], lasso.fit(X[:, task], Y[:, task]).coef_, atol=1e-6)


def test_sbmtl_without_rank_or_sparsity_matches_bayesian_ridge(data):
    X, Y = data
    posterior = sbmtl.infer_posterior(X, Y, rank=0, shape=1e12, tolerance=TOLERANCE)
    ridge = BayesianRidge(fit_intercept=False, tol=TOLERANCE)
    ridge.fit(block_diag(*X.swapaxes(0, 1)), Y.T.ravel())
    assert_allclose(posterior.W.ravel(), ridge.coef_, atol=1e-6)
    variances = [posterior.residual_variance, posterior.tau]
    assert_allclose(variances, 1 / np.r_[ridge.alpha_, ridge.lambda_], 1e-4)


def test_sbmtl_maximizes_elbo(data):
    """Compare with a generic optimizer at rank 1, where q(γⱼ) = Gamma(a, a / E[γⱼ])."""
    X, Y = data
    shape = 2.0
    a = shape + (d + 1) / 2
    gram = np.einsum("nti,ntj->tij", X, X)
    split_indices = np.cumsum([d * D, d, D])

    def compute_negative_elbo(parameters):
        W, v, z, log_parameters = np.split(parameters, split_indices)
        W = W.reshape(d, D)
        gamma, z_variance, scalar_variances = np.exp(log_parameters).reshape(3, D)
        v_variance, tau, residual_variance = scalar_variances
        v_second_moment = v @ v + d * v_variance
        z_second_moment = z**2 + z_variance
        squared_deviations = (
            np.sum(W**2, axis=0) - 2 * z * (v @ W) + v_second_moment * z_second_moment
        )
        # At the optimal covariance of q(W), its terms reduce to this log determinant.
        log_det = np.linalg.slogdet(gram / residual_variance + np.diag(gamma / tau))[1].sum()
        squared_error = np.sum(compute_residuals(X, Y, W) ** 2)
        likelihood_term = squared_error / residual_variance + N * d * np.log(residual_variance)
        prior_term = (
            gamma @ (squared_deviations / tau + z_second_moment + 2 * shape)
            + v_second_moment / tau
            + d * (D + 1) * np.log(tau)
        )
        entropy = 2 * a * np.log(gamma).sum() + np.log(z_variance).sum() + d * np.log(v_variance)
        return (likelihood_term + prior_term + log_det - entropy) / 2

    initial_value = np.r_[np.zeros(d * D), np.ones(d + D), np.zeros(3 * D)]
    optimum = find_minimizer(compute_negative_elbo, initial_value)
    W, v, z, log_parameters = np.split(optimum, split_indices)
    posterior = sbmtl.infer_posterior(X, Y, rank=1, shape=shape, tolerance=TOLERANCE)
    assert np.abs(np.outer(v, z)).max() > 0.1
    assert_allclose(posterior.W.ravel(), W, atol=1e-4)
    assert_allclose(posterior.V @ posterior.Z, np.outer(v, z), atol=1e-3)
    assert_allclose(posterior.gamma, np.exp(log_parameters[:D]), rtol=1e-3)


def test_sbmtl_recovers_opposite_toy_tasks():
    toy = make_toy()
    posterior = sbmtl.infer_posterior(toy.X - toy.X.mean(0), toy.Y - toy.Y.mean(0), rank=1)
    assert posterior.task_correlation[0, 1] < -0.3
    assert_allclose(posterior.task_correlation[2], [0, 0, 1], atol=0.05)


@pytest.mark.parametrize("free_intercept", [True, False])
def test_add_intercept_matches_ridge(data, free_intercept):
    X = data[0] + 1
    Y = data[1] + 3
    fit_ridge = tuning.add_intercept(mtrl.solve)
    model = fit_ridge(
        X, Y, free_intercept=free_intercept, ridge=0.5, penalty=1e-12, tolerance=TOLERANCE
    )
    design = np.c_[X[:, 0], np.ones(N)]
    expected = Ridge(0.5 * N, fit_intercept=free_intercept).fit(design, Y[:, 0]).predict(design)
    assert_allclose(model.predict(X)[:, 0], expected, atol=1e-6)


def test_concordant_pair_fraction_equals_auc(data):
    X, Y = data
    labels = np.sign(Y[:, :1])
    scores = X[:, :1, 0].round()
    auc = tuning.count_concordant_pairs(labels, scores) / (np.sum(labels > 0) * np.sum(labels < 0))
    assert auc == pytest.approx(roc_auc_score(labels, scores))


def test_grid_search_rejects_overfitting_setting():
    # All tasks are identical, and with 20 features and 15 rows STL separates any labels.
    X = np.random.default_rng(0).normal(size=(15, 10, 20))
    Y = np.sign(X[..., 0])

    def fit(X, Y, method, tolerance=None):
        return method.solve(X, Y, penalty=0.1)

    selected = tuning.fit_with_grid_search(fit, X, Y, method=[stl, pooled])
    assert_allclose(selected.coef, fit(X, Y, pooled).coef)


@pytest.mark.parametrize("method", [stl, pooled, mtl_c, mtl_f, matrix_normal, mtrl, mrce, sbmtl])
def test_baseline_has_high_held_out_auc(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(230, d, D))
    Y = np.sign(X @ [1, -1, 0] - 0.5 + rng.normal(0, 0.5, (230, d)))
    # Task 0 has a single class in its training rows, as some landmine fields do.
    Y[:30, 0] = -1
    scores = method.fit(X[:30], Y[:30]).predict(X[30:])
    assert np.isfinite(scores).all()
    assert roc_auc_score(Y[30:, 1:], scores[:, 1:]) > 0.9
