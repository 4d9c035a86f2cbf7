"""Validation and parsing of the options `task_cov`, `feature_cov` and `residual_cov`."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import numpyro.distributions as dist
from numpyro.distributions import constraints

from gmgig_ppl.linalg import Covariance, parse_covariance
from gmgig_ppl.model.covariance_priors.base import (
    HORSESHOE,
    CovariancePrior,
    TiedCovariance,
    UnresolvedPrior,
)
from gmgig_ppl.model.covariance_priors.custom import (
    CHOLESKY_SUPPORTS,
    CORRELATION_SUPPORTS,
    DistributionPrior,
    FunctionPrior,
)
from gmgig_ppl.model.covariance_priors.fixed import FixedCovariance, IsotropicFixedCovariance

CovarianceOption: TypeAlias = (
    "str | npt.ArrayLike | dist.Distribution | Callable[[], object] | CovariancePrior | None"
)

_STRUCTURES = ("fixed", "diagonal", "full")
_EXTRA_KEYWORDS = {"feature_cov": (HORSESHOE,), "residual_cov": ("tied",)}
_MATRIX_SUPPORTS = (constraints.positive_definite, *CHOLESKY_SUPPORTS, *CORRELATION_SUPPORTS)


def parse_covariance_prior(argument: str, value: object) -> CovariancePrior:
    """Return the prior that `GMGIG(**{argument: value})` declares, or raise an error."""
    keywords = (*_STRUCTURES, *_EXTRA_KEYWORDS.get(argument, ()))
    if isinstance(value, CovariancePrior):
        return value
    if value is None:
        return UnresolvedPrior(None)
    if isinstance(value, str):
        keyword = value.lower()
        if keyword not in keywords:
            raise ValueError(f"{argument} must be one of {keywords}, got {argument}={value!r}.")
        return TiedCovariance() if keyword == "tied" else UnresolvedPrior(keyword)
    if isinstance(value, dist.Distribution):
        _validate_distribution(argument, value)
        return DistributionPrior(value)
    if callable(value):
        return FunctionPrior(value)
    try:
        array = np.array(value, float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{argument} must be a NumPyro distribution, a function that returns one, a fixed "
            f"matrix or one of {keywords}, got a {type(value).__name__}."
        ) from None
    return _parse_fixed_covariance(argument, array)


def _parse_fixed_covariance(argument: str, array: np.ndarray) -> CovariancePrior:
    if array.ndim > 2 or (array.ndim == 2 and array.shape[0] != array.shape[1]):
        raise ValueError(
            f"{argument} must be a square matrix or its diagonal, got shape {array.shape}."
        )
    array.flags.writeable = False
    covariance = parse_covariance(np.atleast_1d(array))
    if violation := _find_violated_property(covariance):
        raise ValueError(
            f"{argument} must be finite, symmetric and positive definite, but is not {violation}."
        )
    return FixedCovariance(covariance) if array.ndim else IsotropicFixedCovariance(float(array))


def _find_violated_property(covariance: Covariance) -> str | None:
    if not np.isfinite(covariance.to_array()).all():
        return "finite"
    if not (covariance.diagonal() > 0).all():
        return "positive definite"
    if covariance.is_diagonal:
        return None
    correlation = covariance.to_correlation()
    if not np.allclose(correlation, correlation.T, atol=1e-6):
        return "symmetric"
    return None if (np.linalg.eigvalsh(correlation) > 1e-14).all() else "positive definite"


def _validate_distribution(argument: str, distribution: dist.Distribution) -> None:
    shape = distribution.shape()
    support = getattr(distribution.support, "base_constraint", distribution.support)
    if len(shape) < 2 and np.all(getattr(support, "lower_bound", -1) >= 0):
        return
    if len(shape) != 2 or support not in _MATRIX_SUPPORTS:
        raise ValueError(
            f"{argument} must be a distribution over one covariance matrix or over positive "
            f"variances, got a {type(distribution).__name__} with shape {shape} and support "
            f"{support}."
        )
    if isinstance(distribution, dist.Wishart | dist.InverseWishart):
        if not distribution.concentration > shape[0] - 1:
            raise ValueError(
                f"{argument} is improper: its concentration must exceed {shape[0] - 1}, got "
                f"concentration={distribution.concentration}."
            )
        if not np.isfinite(distribution.scale_tril).all():
            raise ValueError(f"{argument} must have a positive definite scale matrix.")
