"""The model as a NumPyro function. It uses no solver, so tests can use it as their oracle."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.distributions.masked_normal import MaskedMultivariateNormal
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.model.terms import PriorContext


def sample_model(model: ResolvedModel, observations: Observations, condition: bool = True) -> None:
    """Declare W ~ N(1mᵀ + UB + VZ, Σ ⊗ Ω) and, for each row, y ~ N(Wx + μ, R) or another family.

    Args:
        model: Gives the priors, the terms and the family.
        observations: The rows.
        condition: Whether the site `Y` is observed. If not, it is sampled.
    """
    hyperparameters = {
        name: numpyro.sample(name, prior.get_distribution())
        for name, prior in model.hyperpriors.items()
    }
    covariances = {
        site: prior.sample_site(site)
        for site, prior in model.scale_covariance_priors(hyperparameters).items()
    }
    residual_multiplier = model.compute_residual_multiplier(hyperparameters)
    residual_cov = covariances[model.residual_site].scale(residual_multiplier)

    context = PriorContext(covariances["Sigma"], covariances["Omega"], hyperparameters)
    samples = [term.sample_coefficients(context) for term in model.feature_terms]
    blocks = [sample.coefficients for sample in samples]
    if model.shrunk_term.has_all_features:
        W = blocks[0]
    else:
        W = numpyro.deterministic("W", jnp.hstack(blocks)[:, model.feature_order.argsort()])
    center: Array | None = model.feature_center
    if center is None:
        _, center = observations.compute_feature_mean()
    shift = sum(sample.intercept_shift for sample in samples) - W @ center
    mu = model.intercept_term.sample_intercept(shift, hyperparameters)

    eta = compute_linear_predictor(observations, W, mu)
    if model.extra_predictor:
        eta = eta + model.extra_predictor.bind_rows(observations)()
    if model.residual_rank:
        eta = eta + model.row_factor_term.sample_predictor(observations)
    family_sites = model.responses.sample_parameters()
    sample_observations(model.responses, family_sites, observations, eta, residual_cov, condition)


def compute_linear_predictor(observations: Observations, W: Array, mu: Array) -> Array:
    """Return η in the shape of Y, for W (d, D) and μ (d,)."""
    xp = get_array_namespace(*observations)
    X = xp.nan_to_num(observations.X)
    offset = 0 if observations.offset is None else xp.nan_to_num(observations.offset)
    if observations.task is not None:
        return (W[observations.task] * X).sum(-1) + mu[observations.task] + offset
    if observations.layout == "paired":
        return (W * X).sum(-1) + mu + offset
    return X @ W.T + mu + offset


def sample_observations(
    responses: ResponseModel,
    family_sites: Mapping[str, Array],
    observations: Observations,
    eta: Array,
    residual_cov: Covariance,
    condition: bool,
) -> None:
    """Declare the site `Y` in a plate of rows, with each row's log density times its weight.

    Args:
        responses: The distribution of each cell.
        family_sites: The values of its sites, as for `ResponseModel.bind`.
        observations: The rows. A cell that is not observed adds nothing to the log density.
        eta: The linear predictor, in the shape of Y.
        residual_cov: R. Only Gaussian rows with several outputs use its correlations.
        condition: Whether `Y` is observed.
    """
    xp = get_array_namespace(*observations)
    observed_mask = observations.observed_mask
    is_complete = xp is np and observed_mask.all()
    families = responses.bind_rows(family_sites, jnp.asarray(residual_cov.diagonal()), observations)
    Y = families.fill_unobserved(observations.Y, observed_mask)
    row_weights, relative_variance = observations.split_weights(responses.has_scale)

    if residual_cov.is_diagonal or observations.task is not None or not responses.is_gaussian:
        cells = families.get_distribution(eta)
        row = (cells if is_complete else cells.mask(observed_mask)).to_event(eta.ndim - 1)
    elif observations.precisions is not None:
        covariance = residual_cov.to_dense() * relative_variance[:, None]
        row = MaskedMultivariateNormal(eta, covariance, observed_mask)
    elif is_complete:
        row = dist.MultivariateNormal(eta, scale_tril=residual_cov.cholesky().to_dense())
    else:
        row = MaskedMultivariateNormal(eta, residual_cov.to_dense(), observed_mask)

    # NumPyro requires a positive scale. The cells of a row of weight 0 are masked.
    weights = 1.0 if observations.weights is None else xp.where(row_weights > 0, row_weights, 1)
    with numpyro.plate("row", observations.row_count), numpyro.handlers.scale(scale=weights):
        numpyro.sample("Y", row, obs=Y if condition else None)
