"""The covariance of a row's residuals on the link scale, under any families."""

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.prediction.moments import PosteriorMoments


def compute_link_variances(moments: PosteriorMoments) -> Array:
    """Return the variance of each output's own noise on the link scale at the center of X, (d,)."""
    fitted = moments.fitted
    eta = np.array(moments.coefficient_means[1])
    eta[: fitted.task_count] = (
        fitted.approximation.theta[:, -1] + fitted.approximation.design.intercept_loc
    )
    # This is the mean under a log link, and no other link's variance depends on the mean.
    log_means = eta + (moments.loadings.mean**2).sum(1) / 2
    families = fitted.model.responses.bind(
        fitted.family_sites, moments.residual_variance**0.5, np.ones(1)
    )
    return families.map_groups(
        lambda group, mean: group.family.compute_link_variance(mean, group.scale, group.parameters),
        np.exp(log_means.clip(-30, 30)),
    )


def compute_link_covariance(moments: PosteriorMoments) -> Array:
    """Return E[R] or, with row factors, E[ΛΛᵀ] plus `compute_link_variances`, (d, d)."""
    covariance = moments.compute_residual_covariance()
    if not moments.fitted.model.residual_rank:
        return covariance
    mean, loading_covariance, _ = moments.loadings
    variances = compute_link_variances(moments) + loading_covariance.diagonal(0, 1, 2).sum(1)
    return mean @ mean.T + np.diag(variances)
