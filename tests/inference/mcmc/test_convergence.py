"""The vectorized rank-normalized R̂, against ArviZ."""

import arviz
import numpy as np
import pytest

from gmgig_ppl.inference.mcmc.convergence import compute_max_rhat


@pytest.mark.versions
@pytest.mark.parametrize("draw_count", [200, 201])
@pytest.mark.parametrize(
    ("shift", "scale"), [(0, 1), (2, 1), (0, 5)], ids=["stationary", "shifted", "scaled"]
)
def test_max_rhat_matches_arviz(draw_count, shift, scale):
    samples = np.random.default_rng(0).standard_t(3, (4, draw_count, 2, 3))
    samples[0, :, 1, 1] = shift + scale * samples[0, :, 1, 1]
    expected = np.max([float(arviz.rhat(samples[..., *index])) for index in np.ndindex(2, 3)])
    assert compute_max_rhat(samples) == pytest.approx(expected, abs=1e-4)
    assert (expected > 1.05) == (shift != 0 or scale != 1)


def test_max_rhat_ignores_constant_entries():
    samples = np.random.default_rng(0).normal(size=(2, 50, 1))
    padded = np.concatenate([samples, np.ones_like(samples)], -1)
    assert compute_max_rhat(padded) == compute_max_rhat(samples)


def test_max_rhat_is_nan_with_fewer_than_four_draws():
    assert np.isnan(compute_max_rhat(np.random.default_rng(0).normal(size=(2, 3, 1))))


def test_max_rhat_averages_tied_ranks():
    samples = np.random.default_rng(0).integers(3, size=(4, 200, 1)).astype(float)
    assert compute_max_rhat(samples) < 1.01


def test_max_rhat_propagates_nan():
    samples = np.random.default_rng(0).normal(size=(2, 50, 2))
    samples[0, 0, 1] = np.nan
    assert np.isnan(compute_max_rhat(samples))
