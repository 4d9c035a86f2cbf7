"""The calibration measures of `benchmarks.row_factors`, on distributions that are known."""

import numpy as np
import pytest
from scipy.stats import poisson

from benchmarks.row_factors import compute_randomized_coverage


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_randomized_coverage_equals_level_only_for_true_distribution(level):
    rng = np.random.default_rng(0)
    rates = np.exp(np.linspace(-2, 4, 50))
    probabilities = (np.arange(100) + 0.5) / 100
    quantiles = np.tile(poisson.ppf(probabilities[:, None], rates), 400)
    rates = np.tile(rates, 400)
    coverage = compute_randomized_coverage(rng.poisson(rates), quantiles, level)
    assert abs(coverage.mean() - level) < 3 * coverage.std() / len(rates) ** 0.5
    overdispersed = rng.poisson(rates * rng.gamma(4, 1 / 4, len(rates)))
    assert compute_randomized_coverage(overdispersed, quantiles, level).mean() < level - 0.1
