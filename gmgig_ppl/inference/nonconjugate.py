"""Priors without closed-form updates, and the conjugate surrogates that initialize their fits."""

import jax
import numpy as np
from numpyro import handlers

from gmgig_ppl import backend
from gmgig_ppl.backend import Array
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.covariance_priors import (
    ConjugatePrior,
    CovariancePrior,
    FixedCovariance,
    InverseWishartPrior,
)
from gmgig_ppl.model.spec import ModelSpec
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

_SURROGATE_SAMPLE_COUNT = 32
# A prior whose log variances span less than this has a constant diagonal.
_CONSTANT_LOG_VARIANCE_RANGE = 1e-5


def list_nonconjugate_sites(spec: ModelSpec) -> list[str]:
    """Return the sites that EM cannot update in closed form."""
    sites = [site for site, prior in spec.covariance_priors.items() if not prior.is_conjugate]
    if not spec.family.supports_em:
        sites.append("Y")
    return sites if spec.extra_predictor is None else [*sites, "extra_predictor"]


def get_conjugate_surrogate(site: str, prior: CovariancePrior) -> ConjugatePrior:
    """Return the conjugate form of a prior that has a size, or else one that approximates it."""
    return prior.conjugate_form or _fit_surrogate_prior(site, prior)


def _fit_surrogate_prior(site: str, prior: CovariancePrior) -> ConjugatePrior:
    """Match the mean and the variance of the log variances in samples from `prior`."""

    def sample_covariance(key: Array) -> Covariance:
        return handlers.block(handlers.seed(prior.sample_site, key))(site)

    keys = jax.random.split(jax.random.key(0), _SURROGATE_SAMPLE_COUNT)
    samples = jax.device_get(backend.jit(jax.vmap(sample_covariance), skip_optimization=True)(keys))
    log_variances = np.log(samples.diagonal())
    if not np.isfinite(log_variances).all():
        raise ValueError(f"Samples from {COVARIANCE_OPTIONS[site]} are not positive definite.")
    center = samples.from_covariance(Diagonal(np.exp(log_variances.mean(0))))
    if np.ptp(log_variances, axis=0).max() <= _CONSTANT_LOG_VARIANCE_RANGE:
        return FixedCovariance(center)
    # The log of an inverse gamma variable has a variance of about 2 / dof.
    return InverseWishartPrior.from_marginal_dof(center, max(2 / log_variances.var(0).mean(), 1.0))
