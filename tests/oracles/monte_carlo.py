"""Monte Carlo standard errors and z-scores of samples with leading axes (chains, draws)."""

import numpy as np
from numpyro.diagnostics import effective_sample_size


def compute_standard_error(samples):
    """Return the standard error of each entry's mean. The ESS is capped at the sample count."""
    sample_count = np.prod(samples.shape[:2])
    ess = np.minimum(np.abs(effective_sample_size(samples)), sample_count)
    return samples.std((0, 1)) / ess**0.5


def compute_max_abs(z_scores):
    """Return max |z|. Raise AssertionError if a z-score is not finite."""
    assert np.isfinite(z_scores).all(), f"z_scores must be finite, got {z_scores}."
    return np.abs(z_scores).max()


def compute_max_mean_z_score(samples, reference_samples):
    """Return the largest difference between two samplers' means, in standard errors."""
    error = np.hypot(compute_standard_error(samples), compute_standard_error(reference_samples))
    return compute_max_abs((samples.mean((0, 1)) - reference_samples.mean((0, 1))) / error)
