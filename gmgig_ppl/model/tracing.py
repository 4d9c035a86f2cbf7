"""Evaluation of a user's NumPyro function at representative values of its sample sites."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_median

from gmgig_ppl.backend import Array

_Result = TypeVar("_Result")

# The option of `GMGIG` that holds the prior of each covariance site.
COVARIANCE_OPTIONS = {"Sigma": "task_cov", "Omega": "feature_cov", "R": "residual_cov"}
# A prior over a Cholesky factor has its own site, whose name is the covariance's with this suffix.
CHOLESKY_SUFFIX = "_root"


class LatentSite(NamedTuple):
    distribution: dist.Distribution
    value: np.ndarray


def trace_at_prior_median(
    function: Callable[[], _Result], seed: int = 0
) -> tuple[_Result, dict[str, LatentSite]]:
    """Call `function` with each latent site at the median of a few prior samples.

    Returns:
        The function's result, and its latent sites by name.
    """
    with handlers.block(), handlers.trace() as trace:
        result = handlers.substitute(handlers.seed(function, seed), substitute_fn=_get_median)()
    sites = {
        name: LatentSite(site["fn"], np.asarray(site["value"], float))
        for name, site in trace.items()
        if _is_latent(site)
    }
    return result, sites


def _is_latent(site: dict) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _get_median(site: dict) -> Array | None:
    if not _is_latent(site):
        return None
    # A covariance site is initialized from EM's solution, so any value in its support suffices.
    if site["name"].removesuffix(CHOLESKY_SUFFIX) in COVARIANCE_OPTIONS:
        return site["fn"].support.feasible_like(np.ones(site["fn"].shape()))
    return init_to_median(site, num_samples=1 if site["fn"].event_dim else 15)
