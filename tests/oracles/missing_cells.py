"""The conditional distribution of a Gaussian row's missing entries, in covariance form."""

import numpy as np


def condition_on_observed(covariance, is_observed):
    """Return G, C and H for a residual r ~ N(0, covariance) with these observed entries.

    Given those entries, r has the mean G r, which ignores the other entries of r, the covariance C
    and the entropy H.
    """
    observed_block = covariance[np.ix_(is_observed, is_observed)]
    gain = np.zeros_like(covariance)
    gain[:, is_observed] = covariance[:, is_observed] @ np.linalg.inv(observed_block)
    conditional_cov = covariance - gain @ covariance
    missing_block = conditional_cov[np.ix_(~is_observed, ~is_observed)]
    return gain, conditional_cov, np.linalg.slogdet(2 * np.pi * np.e * missing_block)[1] / 2
