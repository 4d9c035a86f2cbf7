"""`sample_coefficients`: the GMGIG prior of W as a part of any NumPyro model."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import numpyro.distributions as dist
from numpyro import handlers

from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.data.validation import validate_integer
from gmgig_ppl.distributions.matrix_normal import sample_matrix_normal
from gmgig_ppl.linalg import Covariance, Dense, Diagonal, DiagonalFactor, parse_covariance
from gmgig_ppl.model.covariance_priors import (
    CovarianceOption,
    CovariancePrior,
    FixedCovariance,
    InverseWishartPrior,
    UnresolvedPrior,
    parse_covariance_prior,
)
from gmgig_ppl.model.covariance_priors.custom import DistributionPrior
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

_DEFAULT_RANK = 2
_DEFAULT_DOF = 8.0  # of each variance


def sample_coefficients(
    name: str,
    num_tasks: int,
    num_features: int,
    *,
    rank: int | None = None,
    task_cov: CovarianceOption = None,
    feature_cov: CovarianceOption = None,
    mean: npt.ArrayLike = 0.0,
    kappa1: npt.ArrayLike = 1.0,
    kappa2: npt.ArrayLike = 1.0,
    V0: npt.ArrayLike = 0.0,
    Z0: npt.ArrayLike = 0.0,
    centered: bool = True,
    prefix: str | None = None,
) -> Array:
    """Declare W ~ N(mean + VZ, Σ ⊗ Ω) in a NumPyro model, with Σ, Ω, V and Z, and return W.

    V ~ N(V₀, Σ ⊗ κ₁I) and Z ~ N(Z₀, κ₂I ⊗ Ω). The default priors suit standardized features and
    outputs: they give each entry of `X @ W.T` a variance of about 1. Any array may be the value of
    another site.

    Args:
        name: The site of W. The others are `{name}_Sigma`, `{name}_Omega`, `{name}_V` and
            `{name}_Z`. A fixed covariance has no site, and neither do V and Z at rank 0.
        num_tasks: d.
        num_features: D.
        rank: K. By default the least of 2, d − 1 and D.
        task_cov: The prior of Σ, in any form that `GMGIG` accepts. "diagonal", which is the
            default, and "full" give each variance an inverse gamma prior with 8 degrees of freedom.
        feature_cov: The prior of Ω, in the same forms.
        mean: The part of W's prior mean besides VZ, broadcastable to (d, D).
        kappa1: κ₁: a number, or shape (K,).
        kappa2: κ₂: a number, or shape (K,).
        V0: The prior mean of V, broadcastable to (d, K).
        Z0: The prior mean of Z, broadcastable to (K, D).
        centered: If False, W, V and Z are deterministic functions of standard normal sites, whose
            names end in `_base`. That form samples faster if the data say little about W.
        prefix: Replaces `{name}_` in the names of the other sites.

    Returns:
        W, (d, D).
    """
    d = validate_integer("num_tasks", num_tasks, 1)
    D = validate_integer("num_features", num_features, 0)
    K = min(_DEFAULT_RANK, d - 1, D) if rank is None else validate_integer("rank", rank, 0)
    mean = _broadcast("mean", mean, (d, D))
    kappa1 = _broadcast("kappa1", kappa1, (K,), is_positive=True)
    kappa2 = _broadcast("kappa2", kappa2, (K,), is_positive=True)
    prefix = f"{name}_" if prefix is None else prefix
    with handlers.scope(prefix=prefix, divider="") if prefix else nullcontext():
        task_factor = _sample_covariance("Sigma", task_cov, d, 1 / (1 + K)).cholesky()
        feature_factor = _sample_covariance("Omega", feature_cov, D, 1 / max(D, 1)).cholesky()
    if K:
        V0 = _broadcast("V0", V0, (d, K))
        Z0 = _broadcast("Z0", Z0, (K, D))
        V_factor = DiagonalFactor(kappa1**0.5)
        Z_factor = DiagonalFactor(kappa2**0.5)
        V = sample_matrix_normal(f"{prefix}V", V0, task_factor, V_factor, centered)
        Z = sample_matrix_normal(f"{prefix}Z", Z0, Z_factor, feature_factor, centered)
        mean = mean + V @ Z
    return sample_matrix_normal(name, mean, task_factor, feature_factor, centered)


def _broadcast(
    argument: str, value: npt.ArrayLike, shape: tuple[int, ...], is_positive: bool = False
) -> Array:
    xp = get_array_namespace(value)
    array = xp.asarray(value, float)
    if is_positive and xp is np and not (array > 0).all():
        raise ValueError(f"{argument} must be positive, got {argument}={value!r}.")
    try:
        return xp.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{argument} must be broadcastable to shape {shape}, got shape {array.shape}."
        ) from None


def _sample_covariance(
    site: str, option: CovarianceOption, size: int, default_variance: float
) -> Covariance:
    argument = COVARIANCE_OPTIONS[site]
    prior = _parse_prior(argument, option, size)
    if isinstance(prior, UnresolvedPrior):
        prior = _build_default_prior(prior, Diagonal(np.full(size, default_variance)))
    prior = prior.with_size(size)
    if prior.size != size:
        raise ValueError(f"{argument} must have size {size}, got size {prior.size}.")
    return prior.sample_site(site)


def _parse_prior(argument: str, option: CovarianceOption, size: int) -> CovariancePrior:
    """Parse an option. One that depends on another site has no values to validate."""
    if isinstance(option, CovariancePrior) or not any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(option)
    ):
        return parse_covariance_prior(argument, option)
    if isinstance(option, dist.Distribution):
        return DistributionPrior(option)
    array = jnp.asarray(option)
    return FixedCovariance(parse_covariance(array if array.ndim else jnp.full(size, array)))


def _build_default_prior(request: UnresolvedPrior, mean: Diagonal) -> CovariancePrior:
    if request.structure == "fixed":
        return FixedCovariance(mean)
    center = mean if request.is_diagonal else Dense(mean.to_dense())
    prior = InverseWishartPrior.from_marginal_dof(center, _DEFAULT_DOF)
    return prior.scale((_DEFAULT_DOF - 2) / prior.dof)
