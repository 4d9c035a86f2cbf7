"""`BetaPrime` against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmgig_ppl.distributions.beta_prime import BetaPrime

pytestmark = pytest.mark.usefixtures("x64")

A = np.array([0.5, 0.75, 10.0])
B = np.array([0.5, 1.5, 1.0])
SCALE = 2.5
REFERENCE = stats.betaprime(A, B, scale=SCALE)


def test_log_prob_matches_scipy():
    values = np.geomspace(1e-12, 1e12, 9)[:, None]
    assert_allclose(BetaPrime(A, B, SCALE).log_prob(values), REFERENCE.logpdf(values), rtol=1e-6)


def test_samples_match_scipy_quantiles():
    sample_count = 20_000
    samples = np.asarray(BetaPrime(A, B, SCALE).sample(jax.random.key(0), (sample_count,)))
    assert samples.shape == (sample_count, 3)
    levels = np.array([0.01, 0.25, 0.5, 0.75, 0.99])[:, None]
    frequencies = (samples[:, None] < REFERENCE.ppf(levels)).mean(0)
    standard_errors = (levels * (1 - levels) / sample_count) ** 0.5
    assert (np.abs(frequencies - levels) < 4 * standard_errors).all()
