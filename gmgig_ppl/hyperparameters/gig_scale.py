"""The global scale under which a GIG prior of Ω agrees best with a selection of features."""

import numpy as np
from scipy.integrate import cumulative_trapezoid

from gmgig_ppl.model.covariance_priors import GIGPrior

# The candidates for the log of the least detectable variance, minus that of the prior's mode.
_LOG_MARGINS = np.arange(-10.0, 50.0, 0.1)
_MAX_TAIL_PROBABILITY = 0.999


def estimate_gig_unit(
    prior: GIGPrior, variances: np.ndarray, detectable_variances: np.ndarray
) -> float | None:
    """Return the u that maximizes the likelihood of u · `variances` under `prior`.

    An excluded feature is censored: its variance is anywhere below the detectable one.

    Args:
        prior: Of Ω.
        variances: (D,), with 0 for an excluded feature.
        detectable_variances: The least variance that changes the likelihood, (D,).

    Returns:
        u, or None if the tail of the prior is too light for both kinds of feature to be probable.
    """
    is_selected = variances > 0
    log_units = _LOG_MARGINS + np.log(prior.reference.diagonal() / detectable_variances).mean()
    log_variances = np.log(np.where(is_selected, variances, detectable_variances))
    log_densities = prior.compute_log_density(log_units[:, None] + log_variances)
    reversed_densities = np.exp(log_densities[::-1, ~is_selected])
    tails = cumulative_trapezoid(reversed_densities, -log_units[::-1], axis=0, initial=0)[::-1]
    log_likelihoods = np.log1p(-tails.clip(0, _MAX_TAIL_PROBABILITY)).sum(1)
    best = np.argmax(log_likelihoods + log_densities[:, is_selected].sum(1))
    # With a negative margin, the excluded features would still change the fit.
    return float(np.exp(log_units[best])) if _LOG_MARGINS[best] > 0 else None
