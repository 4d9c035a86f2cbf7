"""The Pólya-Gamma and gamma samplers, against exact moments and distribution functions."""

import jax
import numpy as np
import pytest
from scipy import stats

from gmgig_ppl.distributions import polya_gamma

pytestmark = pytest.mark.usefixtures("x64")

MAX_Z_SCORE = 4.0
SAMPLE_COUNT = 20_000
TILTS = np.array([0.0, 0.5, -2.0, 6.0, 40.0])


def compute_series_scales(tilts):
    return 1 / (2 * np.pi**2 * (np.arange(200_000)[:, None] + 0.5) ** 2 + tilts**2 / 2)


def compute_log_laplace_transform(rate, count, tilt):
    """Return log E[exp(−rate · ω)], by equation 6 of Polson, Scott and Windle (2013)."""
    return count * np.log(np.cosh(tilt / 2) / np.cosh((tilt**2 / 4 + rate / 2) ** 0.5))


@pytest.mark.parametrize(
    ("counts", "is_binary"),
    [([1.0], True), pytest.param([0.3, 1.0, 7.0, 500.0], False, marks=pytest.mark.slow)],
)
def test_samples_have_exact_moments_and_laplace_transform(counts, is_binary):
    counts = np.array(counts)[:, None]
    sample = jax.jit(polya_gamma.sample_polya_gamma, static_argnums=3)
    tilts = np.tile(TILTS, (SAMPLE_COUNT, 1, 1))
    samples = np.asarray(sample(jax.random.key(0), counts, tilts, is_binary))
    scales = compute_series_scales(TILTS)
    mean = counts * (scales.sum(0) + 1 / (2 * np.pi**2 * len(scales)))
    variance = counts * (scales**2).sum(0)
    rate = variance**-0.5 / 2
    errors = np.stack(
        [
            samples - mean,
            (samples - mean) ** 2 - variance,
            (samples - mean) ** 3 - 2 * counts * (scales**3).sum(0),
            np.expm1(-rate * samples - compute_log_laplace_transform(rate, counts, TILTS)),
        ]
    )
    assert np.abs(errors.mean(1) / errors.std(1)).max() * SAMPLE_COUNT**0.5 < MAX_Z_SCORE


@pytest.mark.parametrize(("max_tilt", "max_error"), [(5.0, 2e-5), (10.0, 4e-4), (200.0, 0.031)])
def test_remainder_changes_third_cumulant_within_documented_bound(max_tilt, max_error):
    tilts = np.linspace(0, max_tilt, 41)
    scales = compute_series_scales(tilts)
    head = scales[: polya_gamma._TERM_COUNT]
    variance = np.asarray(polya_gamma._compute_unit_variance(tilts))
    np.testing.assert_allclose(variance, (scales**2).sum(0), rtol=1e-10)
    remainder_mean = polya_gamma.compute_unit_mean(tilts) - head.sum(0)
    # An inverse Gaussian variable has the third cumulant 3 variance² / mean.
    cumulant = 2 * (head**3).sum(0) + 3 * (variance - (head**2).sum(0)) ** 2 / remainder_mean
    np.testing.assert_allclose(cumulant, 2 * (scales**3).sum(0), rtol=max_error)


@pytest.mark.parametrize("is_binary", [False, True])
def test_float32_samples_are_positive_unless_count_is_zero(is_binary):
    tilts = np.tile([0.0, 1e-4, 0.999, 30.0, -1e4], (200, 1, 1))
    with jax.enable_x64(False):
        sample = jax.jit(polya_gamma.sample_polya_gamma, static_argnums=3)
        samples = np.asarray(sample(jax.random.key(0), np.array([[0.0], [1.0]]), tilts, is_binary))
    assert (samples[:, 0] == 0).all()
    assert (np.isfinite(samples[:, 1]) & (samples[:, 1] > 0)).all()


def test_gamma_samples_match_scipy_and_propagate_nan():
    concentrations = np.array([0.05, 1.0, 2.5, 1e6, np.nan])
    sample = jax.jit(polya_gamma.sample_gamma)
    samples = np.asarray(sample(jax.random.key(0), np.tile(concentrations, (SAMPLE_COUNT, 1))))
    assert np.isnan(samples[:, -1]).all()
    for concentration, column in zip(concentrations[:-1], samples.T[:-1], strict=True):
        assert stats.kstest(column, stats.gamma(concentration).cdf).pvalue > 1e-3
