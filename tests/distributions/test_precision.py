"""In float32, the MGIG's results match exact values or raise an error."""

import jax
import numpy as np
import pytest
from scipy import stats

from gmgig_ppl.distributions import MGIG, MGIGCholesky
from tests.oracles.mgig import build_pfaffian_case

KEY = jax.random.key(0)
MAX_Z_SCORE = 4.5
SAMPLE_SHAPE = (1000,)
IDENTITY = np.eye(5, dtype=np.float32)
SMALL_SCALE_CASES = [(1e-4, 0.0), (1e-6, 0.0), (1e-6, -1.25), (1e-6, 2.0), (1e-8, 0.3)]


@pytest.fixture(autouse=True)
def disable_x64():
    with jax.enable_x64(False):
        yield


@pytest.mark.slow
def test_cholesky_samples_match_exact_moments():
    for scale, nu in SMALL_SCALE_CASES:
        case = build_pfaffian_case(5, scale, nu)
        distribution = MGIGCholesky(scale * IDENTITY, scale * IDENTITY, nu)
        samples = distribution.sample(KEY, SAMPLE_SHAPE)
        assert samples.dtype == np.float32
        L = np.asarray(samples, float)
        for values, expected in (
            (2 * np.log(np.linalg.diagonal(L)).sum(axis=1), case.mean_log_det),
            (np.sum(L**2, axis=(1, 2)), case.mean.sum()),
            (np.sum(np.linalg.inv(L) ** 2, axis=(1, 2)), case.reciprocal_mean.sum()),
        ):
            assert abs(values.mean() - expected) < MAX_Z_SCORE * stats.sem(values), (scale, nu)


@pytest.mark.slow
def test_traced_normalizer_matches_exact_value():
    @jax.jit
    def estimate_moments(matrix, nu):
        distribution = MGIG(matrix, matrix, nu, num_samples=2048)
        return distribution.moments, distribution.log_normalizer_error

    for scale, nu in SMALL_SCALE_CASES:
        case = build_pfaffian_case(5, scale, nu)
        moments, error = estimate_moments(scale * IDENTITY, nu)
        assert moments.log_normalizer.dtype == np.float32
        assert abs(moments.log_normalizer - case.log_normalizer) < MAX_Z_SCORE * error < 0.2
        assert all(np.all(np.isfinite(moment)) for moment in moments)


@pytest.mark.slow
def test_ill_conditioned_samples_raise():
    with pytest.raises(ValueError, match="Sample MGIGCholesky instead"):
        MGIG(1e-4 * IDENTITY, 1e-4 * IDENTITY, 0.0).sample(KEY, SAMPLE_SHAPE)

    @jax.jit
    def sample(scale):
        return MGIG(scale * np.eye(2), scale * np.eye(2), 0.0).sample(KEY, (10,))

    assert np.all(np.linalg.eigvalsh(sample(0.1)) > 0)
    # JAX's exception type for a failed callback depends on its dispatch path.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Sample MGIGCholesky"):
        sample(1e-4).block_until_ready()


def test_parameters_that_round_to_singular_raise():
    phi = np.ones((5, 5)) + 1e-10 * np.eye(5)
    distribution = MGIGCholesky(np.eye(5), phi, 0.0)
    with pytest.raises(ValueError, match="after rounding to float32"):
        jax.jit(lambda key: distribution.sample(key, SAMPLE_SHAPE))(KEY)
    with pytest.raises(ValueError, match="after rounding to float32"):
        distribution.sample(KEY, SAMPLE_SHAPE)


def test_log_prob_of_indefinite_matrix_is_negative_infinity():
    distribution = MGIG(np.zeros((2, 2)), np.eye(2), 2.0, validate_args=False)
    assert distribution.log_prob(np.array([[1.0, 2], [2, 1]])) == -np.inf
