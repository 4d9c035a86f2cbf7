"""The estimate of a log-normal prior that pools a family's parameter over the outputs."""

from dataclasses import replace

import numpy as np

from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.likelihoods.base import SiteEstimate
from gmgig_ppl.inference.likelihoods.shared_rows import SharedRowLikelihood
from gmgig_ppl.model.responses import ParameterPrior, ParameterSite

_LOG_SDS = np.geomspace(*CONFIG.pooled_log_sd_grid)


def pool_family_parameters(result: EMResult) -> EMResult:
    """Return `result` with the priors in its likelihood that its estimates suggest."""
    likelihood = result.problem.likelihood
    if not isinstance(likelihood, SharedRowLikelihood):
        return result
    responses = likelihood.family.responses
    priors = tuple(
        _estimate_prior(name, site, result.likelihood_estimates.sites[name])
        for name, site in responses.parameter_sites.items()
        if site.is_pooled and site.size >= CONFIG.min_pooled_outputs
    )
    family = replace(likelihood.family, responses=replace(responses, priors=priors))
    return replace(
        result, problem=replace(result.problem, likelihood=replace(likelihood, family=family))
    )


def get_parameter_priors(result: EMResult) -> tuple[ParameterPrior, ...]:
    likelihood = result.problem.likelihood
    return likelihood.family.responses.priors if isinstance(likelihood, SharedRowLikelihood) else ()


def _estimate_prior(name: str, site: ParameterSite, estimate: SiteEstimate) -> ParameterPrior:
    """Return the posterior mean of the prior's log SD on a grid, and the best center for it."""
    # Without the current prior, each output gives a Gaussian likelihood of its log.
    precision = (estimate.sd**-2.0 - site.log_sd**-2.0).clip(CONFIG.min_pooled_precision)
    log_values = np.log(estimate.value)
    means = log_values + (log_values - site.log_median) / (site.log_sd**2 * precision)

    weights = 1 / (1 / precision + _LOG_SDS[:, None] ** 2)
    centers = weights @ means / weights.sum(1)
    deviances = (weights * (means - centers[:, None]) ** 2 - np.log(weights)).sum(1)
    deviances += np.log(weights.sum(1))
    probabilities = np.exp((deviances.min() - deviances) / 2)
    probabilities /= probabilities.sum()
    variance = probabilities @ (_LOG_SDS**2 + 1 / weights.sum(1))
    return ParameterPrior(name, float(np.exp(probabilities @ centers)), float(variance**0.5))
