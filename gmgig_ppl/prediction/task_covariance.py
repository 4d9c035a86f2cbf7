"""The prior covariance of W between tasks, at posterior means or in each posterior sample."""

from collections.abc import Mapping

import numpy as np

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference.approximation import PosteriorApproximation
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.hyperpriors import get_multiplier
from gmgig_ppl.model.resolved import ResolvedModel


def compute_effect_variances(
    model: ResolvedModel, approximation: PosteriorApproximation, sites: Mapping[str, Array]
) -> Array:
    """Return κ_m and κ_B, (..., 1 + q): the variances of m and of B's rows as multiples of Ω.

    Under a population prior, each is the squared norm of the row over the trace of Ω, with the
    features standardized. `sites` has means or samples.
    """
    term = model.shrunk_term
    count = len(term.effect_variance)
    if term.population_scale is None or not term.column_count:
        shared = get_multiplier(sites, hyperpriors.SHARED_MULTIPLIER)
        covariates = get_multiplier(sites, hyperpriors.COVARIATE_MULTIPLIER)
        multipliers = hyperpriors.stack_effect_multipliers(shared, covariates, count - 1, count)
        return term.effect_variance * multipliers
    Omega = approximation.covariances["Omega"]
    Omega = Omega.from_array(sites["Omega"]) if "Omega" in sites else Omega
    effects = approximation.index.assemble_effects(sites, sites["theta"].shape[:-2])
    weights = term.population_scale**-2
    squared_norms = effects[..., :count, : term.column_count] ** 2 @ weights
    return squared_norms / np.asarray(Omega.diagonal() @ weights)[..., None]


def compute_task_covariance(
    model: ResolvedModel,
    Sigma: Covariance,
    latent_factor: Array,
    effect_variances: Array,
    shared_correction: Scalar = 0.0,
) -> Covariance:
    """Return Σ + κ_m aaᵀ + U diag(κ_B) Uᵀ + V diag(κ₂) Vᵀ, for the first n tasks.

    This is the covariance of a column of W over tasks, in units of Ω, with m, B and Z integrated
    out. Each argument but `model` may have the same batch axes.

    Args:
        model: Gives the loadings a of m, and U.
        Sigma: The leading n × n block of Σ.
        latent_factor: V diag(κ₂)^½, or any other factor of its outer product, (n, any).
        effect_variances: From `compute_effect_variances`.
        shared_correction: Added to a, (n,).
    """
    batch_shape = latent_factor.shape[:-2]
    loadings = np.tile(model.shrunk_term.loadings[: Sigma.size], (*batch_shape, 1, 1))
    loadings[..., 0] += shared_correction
    factor = np.concatenate([loadings * effect_variances[..., None, :] ** 0.5, latent_factor], -1)
    return Sigma.add_low_rank(factor)


def compute_task_correlation(
    model: ResolvedModel,
    approximation: PosteriorApproximation,
    Sigma: Covariance,
    latent_factor: Array,
    sites: Mapping[str, Array],
    include_shared_mean: bool = True,
) -> Array:
    """Return the correlation of `compute_task_covariance`, with corrected loadings of m.

    The model gives every task the same loading on m, so a task that is unrelated to m cancels it
    by its deviation e. The correction is the regression of e on m.

    Args:
        model: As for `compute_task_covariance`.
        approximation: Gives E[Ω] and the index.
        Sigma: As for `compute_task_covariance`.
        latent_factor: As for `compute_task_covariance`.
        sites: Means or samples of "theta", V and the effects, with the batch axes of `Sigma`.
        include_shared_mean: If False, the result is the correlation of W − 1mᵀ.
    """
    term = model.shrunk_term
    variances = compute_effect_variances(model, approximation, sites)
    if term.population_scale is None and hyperpriors.SHARED_MULTIPLIER in sites:
        # An uncertain variance has a large mean, which is no evidence that the tasks share m.
        m = sites["m"]
        realized = (m @ (approximation.covariances["Omega"].inverse() @ m.mT))[..., 0]
        variances = np.concatenate([realized / term.column_count, variances[..., 1:]], -1)
    correction: Scalar = 0.0
    if not include_shared_mean:
        variances = variances * (np.arange(variances.shape[-1]) > 0)
    elif term.has_shared_mean:
        n = Sigma.size
        D = term.column_count
        theta = sites["theta"]
        effects = approximation.index.assemble_effects(sites, theta.shape[:-2])[..., :D]
        known_loadings = np.hstack(list(model.loadings.values()))[:n]
        prior_mean = known_loadings @ effects[..., : known_loadings.shape[1], :]
        if model.rank:
            prior_mean = prior_mean + sites["V"][..., :n, :] @ sites["Z"]
        deviations = theta[..., :n, :D] - prior_mean
        m = sites["m"]
        if term.population_scale is None:
            weighted = approximation.covariances["Omega"].inverse() @ m.mT
            squared_norm = D * variances[..., :1]
        else:
            weighted = Diagonal(term.population_scale**-2) @ m.mT
            squared_norm = (m @ weighted)[..., 0]
        correction = (deviations @ weighted)[..., 0] / np.where(squared_norm > 0, squared_norm, 1)
        if hyperpriors.SHARED_MULTIPLIER in sites:
            # The average of d independent tasks would give m this much variance by chance.
            spread = (Sigma.diagonal() + (latent_factor**2).sum(-1)) / term.loadings[:n, 0] ** 2
            chance = spread.mean(-1, keepdims=True) / model.task_count
            variances = np.maximum(variances - chance * (np.arange(variances.shape[-1]) == 0), 0)
    return compute_task_covariance(
        model, Sigma, latent_factor, variances, correction
    ).to_correlation()
