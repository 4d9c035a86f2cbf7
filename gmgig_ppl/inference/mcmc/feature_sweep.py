"""A Gibbs sweep that draws each feature's variance with its coefficients integrated out.

Given its coefficients, a variance changes by a small factor per sweep. Under a prior that selects
features it spans many orders of magnitude, so a feature would rarely enter or leave the model.
"""

import jax
import jax.numpy as jnp
import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.inference.likelihoods.base import CompleteLikelihood
from gmgig_ppl.inference.likelihoods.gaussian import GaussianLikelihood
from gmgig_ppl.inference.mcmc.hyperparameter_moves import PriorVariables
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.linalg import Diagonal

# The candidates for log Ωⱼⱼ are equally spaced, with the current value at a uniform index. Each
# candidate would generate the same grid with the same probability, so a draw among them is exact.
_CANDIDATE_COUNT = 24
_SPACING_RANGE = (0.5, 1.5)


def sweep_features(
    key: Array, prior: Prior, likelihood: CompleteLikelihood, variables: PriorVariables, z: Array
) -> tuple[PriorVariables, Array]:
    """Draw Ωⱼⱼ and column j of z given the other columns, for each j in turn.

    Column j of θ − E[θ] is √ω M zⱼ. Let MᵀΛⱼⱼM = U diag(a) Uᵀ, and let b be UᵀMᵀ times the
    gradient at zⱼ = 0. The marginal log-likelihood of ω is Σ [ωb² / (1 + ωa) − log(1 + ωa)] / 2.

    Args:
        key: A random key.
        prior: Not conditioned on the hyperparameters. Its Ω selects features.
        likelihood: Given the current draw of any missing cells.
        variables: The current values.
        z: The current draw, (d + Q, P).

    Returns:
        The new `variables` and `z`. They are unchanged unless the likelihood is Gaussian, Ω scales
        every effect, and the sweep costs about as much as a draw of z.
    """
    has_only_scaled_effects = not prior.population_count and prior.intercept_slopes is None
    is_applicable = prior.shrunk_count > 0 and has_only_scaled_effects
    if not (is_applicable and isinstance(likelihood, GaussianLikelihood)):
        return variables, z
    prior, coefficient_prior = variables.condition(prior)
    transform = coefficient_prior.transform
    D = prior.shrunk_count
    residual_cov = prior.get_residual_covariance(variables.covariances)
    factors = likelihood.compute_precision(residual_cov).factorize_tasks()
    if factors is None:
        return variables, z
    task_precision, grams = map(jnp.asarray, factors)

    row_factor = jnp.hstack([transform.task_factor.to_dense(), transform.shrunk_loadings])
    eigenvalues, eigenvectors = _decompose_columns(row_factor, task_precision, grams[:, :D, :D])
    gradient = jnp.asarray(likelihood.compute_gradient(coefficient_prior.mean, residual_cov))

    grid_key, choice_key, noise_key = jax.random.split(key, 3)
    log_variances = _sample_grids(grid_key, jnp.log(variables.covariances["Omega"].diagonal()))
    scores = prior.covariances["Omega"].compute_log_kernel(log_variances)
    scores += jax.random.gumbel(choice_key, scores.shape)

    def draw_column(deviations: jax.Array, inputs: tuple) -> tuple[jax.Array, tuple]:
        j, candidates, prior_scores, a, noise = inputs
        axes = eigenvectors[j % len(eigenvectors)]
        deviations = deviations.at[:, j].set(0)
        column_gradient = gradient[:, j] - task_precision @ (grams[:, j] * deviations).sum(1)
        b = column_gradient @ row_factor @ axes
        precisions = 1 + candidates[:, None] * a
        log_likelihoods = (candidates[:, None] * b**2 / precisions - jnp.log(precisions)).sum(1) / 2
        choice = jnp.nanargmax(prior_scores + log_likelihoods)
        sd = candidates[choice] ** 0.5
        column = axes @ (sd * b / precisions[choice] + noise / precisions[choice] ** 0.5)
        return deviations.at[:, j].set(sd * row_factor @ column), (candidates[choice], column)

    noise = jax.random.normal(noise_key, eigenvalues.shape)
    inputs = (np.arange(D), jnp.exp(log_variances).T, scores.T, eigenvalues, noise)
    _, (variances, columns) = jax.lax.scan(draw_column, jnp.asarray(transform.apply(z)), inputs)
    covariances = variables.covariances | {"Omega": Diagonal(variances)}
    return variables._replace(covariances=covariances), jnp.hstack([columns.T, z[:, D:]])


def _decompose_columns(
    row_factor: Array, task_precision: Array, grams: Array
) -> tuple[Array, jax.Array]:
    """Return a, (D, d + Q), and U, (D or 1, d + Q, d + Q), which a shared design has only once."""
    squares = grams.diagonal(0, 1, 2).T
    if len(grams) == 1:
        eigenvalues, eigenvectors = jnp.linalg.eigh(row_factor.T @ task_precision @ row_factor)
        return squares * eigenvalues.clip(0), eigenvectors[None]
    blocks = task_precision * squares[:, None]
    eigenvalues, eigenvectors = jnp.linalg.eigh(row_factor.T @ blocks @ row_factor)
    return eigenvalues.clip(0), eigenvectors


def _sample_grids(key: Array, log_variances: Array) -> Array:
    """Return the candidates for each of `log_variances` (D,), (`_CANDIDATE_COUNT`, D)."""
    index_key, spacing_key = jax.random.split(key)
    shape = log_variances.shape
    current_indices = jax.random.randint(index_key, shape, 0, _CANDIDATE_COUNT)
    spacings = jax.random.uniform(spacing_key, shape, float, *_SPACING_RANGE)
    return log_variances + spacings * (np.arange(_CANDIDATE_COUNT)[:, None] - current_indices)
