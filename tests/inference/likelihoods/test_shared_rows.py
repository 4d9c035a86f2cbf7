"""The likelihood's part of the ELBO with row factors, against Monte Carlo over SciPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from gmgig_ppl import GMGIG, resolve
from gmgig_ppl.inference.eager_fit import fit_em_to_observations
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.em.step import em_step
from gmgig_ppl.inference.em.updates import compute_elbo, update_coefficients
from gmgig_ppl.inference.likelihoods.row_products import unpack
from tests.factor_data import ALL_FAMILIES, TRIALS, hide_cells, simulate_factor_data

FAMILIES = ["gaussian", "bernoulli", "negative_binomial", "student_t"]
SAMPLE_COUNT = 4000


@pytest.fixture(scope="module")
def solution():
    data = simulate_factor_data(FAMILIES, 40, 2, loading_sd=1.2)
    Y = hide_cells(data.Y, 0.1)
    declared = GMGIG(likelihood=FAMILIES, residual_rank=2, rank=0)
    model, rows = resolve(declared, data.X, Y, progress=False).bind_arguments(data.X, Y)
    return model, rows, fit_em_to_observations(model, rows, EMConfig(tolerance=1e-10))[1]


def draw_with_log_density(rng, mean, factor):
    """Return samples of N(mean, factor factorᵀ) in each row of `mean`, and their log density."""
    noise = rng.normal(size=(SAMPLE_COUNT, *factor.shape[:2]))
    log_density = stats.norm.logpdf(noise).sum((1, 2)) - np.linalg.slogdet(factor)[1].sum()
    return mean + (factor @ noise[..., None])[..., 0], log_density


def test_expected_log_likelihood_matches_monte_carlo(solution):
    model, rows, result = solution
    rng = np.random.default_rng(0)
    state = result.state.auxiliary
    covariances = result.build_solver().get_task_covariances()
    theta, _ = draw_with_log_density(rng, result.theta, np.linalg.cholesky(covariances))
    conditional = result.likelihood_estimates.loadings
    loadings, log_q = draw_with_log_density(
        rng, conditional.compute_mean(theta), conditional.factor
    )
    row_factor = np.linalg.cholesky(unpack(state.factors.covariances))
    u, log_q_u = draw_with_log_density(rng, state.factors.means, row_factor)

    W, mu = result.problem.design.to_user_coefficients(theta)
    eta = (rows.X @ W.mT + mu[:, None] + u @ loadings.mT).transpose(2, 0, 1)
    scales = np.exp(state.log_parameters["residual_scale"])
    (dispersion,) = np.exp(state.log_parameters["dispersion"])
    y = rows.Y.T
    cells = [
        stats.norm.logpdf(y[0], eta[0], scales[0]),
        stats.bernoulli.logpmf(y[1], special.expit(eta[1])),
        stats.nbinom.logpmf(y[2], 1 / dispersion, 1 / (1 + dispersion * np.exp(eta[2]))),
        stats.t.logpdf(y[3], 4, eta[3], scales[1]),
    ]
    units = model.hyperparameters.task_scale
    variances = np.exp(state.factors.log_variances)
    rate = model.hyperparameters.loading_variance_rate
    samples = (
        np.nansum(cells, (0, 2))
        + stats.norm.logpdf(u).sum((1, 2))
        + stats.norm.logpdf(loadings, 0, units[:, None] * variances**0.5).sum((1, 2))
        - log_q
        - log_q_u
        + (stats.invgamma.logpdf(variances, 1, scale=rate) + np.log(variances)).sum()
        + stats.norm.logpdf(np.log(scales), np.log(0.6 * units[[0, 3]]), 1.5).sum()
        + stats.norm.logpdf(np.log(dispersion), np.log(0.5), 1.5)
    )
    assert abs(samples.mean() - result.info.expected_log_likelihood) < 4 * stats.sem(samples)


@pytest.mark.parametrize("field", ["sums", "log_parameters", "factors"])
def test_fixed_point_maximizes_elbo(solution, field):
    _, _, result = solution
    problem = replace(result.problem, prior=result.prior)
    auxiliary = result.state.auxiliary

    def compute_objective(step):
        rng = np.random.default_rng(0)

        def perturb(array):
            noise = rng.normal(size=array.shape)
            return array * (1 + step * ((noise + noise.mT) / 2 if array.ndim == 3 else noise))

        moved = auxiliary._replace(**{field: jax.tree.map(perturb, getattr(auxiliary, field))})
        state = result.state._replace(auxiliary=moved)
        return compute_elbo(result.prior, state, update_coefficients(problem, state))

    left, center, right = map(compute_objective, (-1e-3, 0, 1e-3))
    # The maximum of the parabola through these lies within a tenth of the step.
    assert abs(right - left) / 2 < 0.1 * (2 * center - left - right)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("families", [ALL_FAMILIES, ["gaussian"] * 4], ids=["mixed", "gaussian"])
def test_compiled_step_equals_numpy_step(families):
    data = simulate_factor_data(families, 40, 2)
    trials = TRIALS if "binomial" in families else None
    declared = GMGIG(likelihood=families, residual_rank=2)
    resolved = resolve(declared, data.X, data.Y, trials=trials, progress=False)
    model, rows = resolved.bind_arguments(data.X, data.Y, trials=trials)
    _, result = fit_em_to_observations(model, rows, EMConfig(max_iterations=3))

    def take_step(problem, state):
        objective, new_state, _ = em_step(problem, state)
        return objective, new_state.to_vector(problem)

    arguments = (result.problem, result.state)
    for actual, expected in zip(jax.jit(take_step)(*arguments), take_step(*arguments), strict=True):
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)
