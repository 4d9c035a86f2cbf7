"""EM's solution against the guide's Monte Carlo ELBO, and against the paper's dense updates."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.handlers import seed
from numpyro.infer import Trace_ELBO

from gmgig_ppl import GMGIG, MGIG, ConvergenceWarning, GMGIGGuide, fit
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.step import em_step
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, FixedCovariance
from tests.inference.small_problems import ALL_PROBLEMS, get_em_result, get_small_problem

pytestmark = pytest.mark.usefixtures("x64")

STEP_SIZE = 1e-6


@pytest.mark.parametrize("name", ALL_PROBLEMS)
def test_elbo_increases_until_convergence(name):
    model, arguments, _ = get_small_problem(name)
    posterior = fit(model, **arguments, weight_type="frequency", progress=False)
    assert posterior.converged
    assert (np.diff(posterior.elbo) >= 0).all()
    assert posterior.elbo[-1] > posterior.elbo[0]


def test_fit_warns_at_max_iterations():
    model, arguments, _ = get_small_problem("long")
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not fit(
            model, **arguments, weight_type="frequency", max_iterations=2, progress=False
        ).converged


@pytest.mark.parametrize(
    "name",
    [
        "bernoulli",
        pytest.param("paper", marks=pytest.mark.slow),
        pytest.param("long", marks=pytest.mark.slow),
        pytest.param("shared_design", marks=pytest.mark.slow),
        pytest.param("many_missing", marks=pytest.mark.slow),
        pytest.param("marginalized", marks=pytest.mark.slow),
    ],
)
def test_elbo_matches_monte_carlo_elbo_of_guide(name):
    model, arguments, _ = get_small_problem(name)
    # EM's objective is an ELBO only given the variables of which it finds the mode.
    spec = model.spec
    if isinstance(spec.feature_cov, BetaPrimePrior):
        spec = replace(spec, feature_cov=FixedCovariance(spec.feature_cov.center))
    model = GMGIG.from_spec(spec, replace(model.hyperparameters, hyperpriors={}))
    guide = GMGIGGuide(model)
    keys = jax.random.split(jax.random.key(0), 2000)
    seed(guide, 0)(**arguments)

    def compute_loss(key):
        return Trace_ELBO().loss(key, {}, model, guide, **arguments)

    losses = jax.jit(lambda keys: jax.lax.map(compute_loss, keys))(keys)
    standard_error = losses.std() / len(keys) ** 0.5
    assert standard_error < 0.1
    gap = -losses.mean() - fit(model, **arguments, weight_type="frequency", progress=False).elbo[-1]
    has_missing_cells = np.isnan(arguments["Y"]).any()
    # EM's missing cells are independent of R under q, so its ELBO is a lower bound on the guide's.
    assert -4 * standard_error < gap < (0.5 if has_missing_cells else 4 * standard_error)


@pytest.mark.parametrize("name", ALL_PROBLEMS)
def test_elbo_gradient_is_zero_at_fixed_point(name):
    result = get_em_result(name, tolerance=1e-12)
    problem = result.problem
    optimum = result.state
    rng = np.random.default_rng(0)

    def sample_symmetric_step(matrix):
        noise = STEP_SIZE * rng.normal(size=matrix.shape)
        return matrix * (noise + noise.T)

    def sample_step():
        step = jax.tree.map(lambda leaf: STEP_SIZE * rng.normal(size=leaf.shape), optimum)
        parameters = {
            site: jax.tree.map(sample_symmetric_step, parameter).scale(
                float(problem.prior.covariances[site].is_random)
            )
            for site, parameter in optimum.covariance_parameters.items()
        }
        # The Gram matrices in the auxiliary state must stay symmetric.
        auxiliary = jax.tree.map(lambda x: x + x.mT if x.ndim == 3 else x, step.auxiliary)
        V_cov = sample_symmetric_step(optimum.V_cov)
        return EMState(parameters, step.V, V_cov, auxiliary, step.hyperparameters)

    def estimate_directional_derivative(state):
        step = sample_step()
        forward = em_step(problem, jax.tree.map(np.add, state, step))[0]
        backward = em_step(problem, jax.tree.map(np.subtract, state, step))[0]
        return abs(forward - backward) / (2 * STEP_SIZE)

    assert np.max([estimate_directional_derivative(optimum) for _ in range(5)]) < 1e-3
    parameters = optimum.covariance_parameters
    perturbed = optimum._replace(
        covariance_parameters=parameters | {"Sigma": parameters["Sigma"].scale(1.1)}
    )
    assert np.max([estimate_directional_derivative(perturbed) for _ in range(5)]) > 1e-2


@pytest.mark.parametrize("name", ALL_PROBLEMS)
def test_state_round_trips_through_vector(name):
    result = get_em_result(name, tolerance=1e-12)
    state = result.state
    restored = state.from_vector(result.problem, state.to_vector(result.problem))
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-10, atol=1e-14), restored, state)


def test_solution_is_fixed_point_of_dense_paper_updates():
    """The updates include the documented corrections. vec stacks rows, and μ is the last column."""
    model, arguments, _ = get_small_problem("paper")
    result = get_em_result("paper", tolerance=1e-12)
    state = result.state
    weights = arguments["weights"]
    Y = arguments["Y"] - model.hyperparameters.intercept_loc
    X = arguments["X"]
    N, d, D = X.shape
    K = model.rank
    V = state.V
    Z = result.coefficient_prior.compute_effects(result.info.z)[-K:, :D]
    Sigma = result.info.effective_covariances["Sigma"].to_dense()
    task_precision = np.linalg.inv(Sigma)
    residual_precision = task_precision / model.sigma**2
    X = np.concatenate([X - np.average(X.mean(1), 0, weights), np.ones((N, d, 1))], 2)
    design = np.einsum("ntj,ts->ntsj", X, np.eye(d)).reshape(N, d, -1)
    select_W = np.kron(np.eye(d), np.eye(D + 1)[:D])
    intercept_precision = np.kron(
        np.diag(model.hyperparameters.intercept_scale**-2.0), np.diag(np.eye(D + 1)[D])
    )

    prior_precision = select_W.T @ np.kron(task_precision, np.eye(D))
    theta_cov = np.linalg.inv(
        prior_precision @ select_W
        + intercept_precision
        + np.einsum("n,nti,ts,nsj->ij", weights, design, residual_precision, design)
    )
    gradient = np.einsum("n,nti,ts,ns->i", weights, design, residual_precision, Y)
    theta = theta_cov @ (prior_precision @ (V @ Z).ravel() + gradient)
    assert_allclose(theta, result.coefficient_prior.compute_theta(result.info.z).ravel(), atol=1e-6)
    W = (select_W @ theta).reshape(d, D)

    Z_cov = np.linalg.inv(np.eye(K) / model.kappa2 + V.T @ task_precision @ V + d * state.V_cov)
    assert_allclose(Z_cov @ V.T @ task_precision @ W, Z, atol=1e-6)
    ZZ = Z @ Z.T + D * Z_cov
    V_cov = np.linalg.inv(np.eye(K) / model.kappa1 + ZZ)
    assert_allclose(V_cov, state.V_cov, atol=1e-4)
    assert_allclose(W @ Z.T @ V_cov, V, atol=1e-4)

    WW = W @ W.T + np.einsum("tjsj->ts", (select_W @ theta_cov @ select_W.T).reshape(d, D, d, D))
    VZW = V @ Z @ W.T
    VV = V @ V.T + np.trace(V_cov) * Sigma
    deviation_scatter = WW - VZW - VZW.T + V @ ZZ @ V.T + np.trace(V_cov @ ZZ) * Sigma
    residuals = Y - design @ theta
    residual_scatter = residuals.T * weights @ residuals
    residual_scatter += np.einsum("n,nti,ij,nsj->ts", weights, design, theta_cov, design)
    psi = np.eye(d) + VV / model.kappa1 + deviation_scatter + residual_scatter / model.sigma**2
    assert_allclose(psi, state.covariance_parameters["Sigma"].to_dense(), rtol=1e-4)

    factor = MGIG(psi, 5 * np.eye(d), d / 2 + 1 - (weights.sum() + D + K) / 2)
    assert_allclose(factor.reciprocal_mean, task_precision, rtol=0.01, atol=0.002)


def test_paper_giw_rejects_improper_posterior():
    arguments = get_small_problem("paper").arguments
    X = arguments["X"]
    Y = arguments["Y"]
    assert fit(GMGIG.paper_giw(rank=2), X, Y, progress=False).converged
    with pytest.raises(ValueError, match="proper"):
        fit(
            GMGIG.paper_giw(rank=2),
            X,
            Y,
            weights=np.full(len(X), 0.01),
            weight_type="frequency",
            progress=False,
        )


@pytest.mark.slow
def test_pull_estimator_matches_default_or_raises():
    arguments = get_small_problem("paper").arguments

    def fit_with_estimator(phi, estimator):
        prior = MGIG(np.eye(3), phi * np.eye(3), 0.0, estimator=estimator)
        return fit(
            GMGIG.paper(rank=0, sigma=2.0, task_cov=prior),
            **arguments,
            weight_type="frequency",
            progress=False,
        )

    actual = fit_with_estimator(0.5, "pull")
    expected = fit_with_estimator(0.5, "sequential")
    assert np.abs((actual.coef - expected.coef) / expected.coef_sd).max() < 0.02
    with pytest.raises(ValueError, match="out of its range|cannot start"):
        fit_with_estimator(500.0, "pull")
