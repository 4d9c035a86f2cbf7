"""Peak memory, including XLA buffers, measured in one worker process for the whole module."""

import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import GMGIG, fit, limits
from tests import sample_data
from tests.error_messages import build_message_pattern
from tests.peak_memory import is_measurement_supported, measure_peak_memory

pytestmark = pytest.mark.skipif(not is_measurement_supported(), reason="requires Linux's /proc")

MAX_REJECTION_BYTES = 20e6
FEATURE_COUNT = 20_000
# Ten times the size of X.
MAX_ROW_SPACE_FIT_BYTES = 10 * 60 * FEATURE_COUNT * 8


def initialize_worker():
    """Import and compile what a fit needs, so that no measurement includes that memory."""
    # Enables the persistent compilation cache.
    importlib.import_module("tests.conftest")
    X, Y = sample_data.make_wide_data()
    X = sample_data.embed_features(X, 600)
    sample_data.fit_default(X, Y).predict_interval(X)


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initialize_worker) as pool:
        yield pool


def measure_rejected_fit(options, X_shape, Y_shape):
    """Return the message of the ValueError that `fit` raises, or "", and the peak memory."""
    # A broadcast array has the requested shape and occupies 8 bytes.
    X = np.broadcast_to(1.0, X_shape)
    Y = np.broadcast_to(1.0, Y_shape)

    def get_error_message():
        try:
            fit(GMGIG(**options), X, Y)
        except ValueError as error:
            return str(error)
        return ""

    return measure_peak_memory(get_error_message)


@pytest.mark.parametrize(
    ("options", "X_shape", "Y_shape", "expected_terms"),
    [
        ({}, (60, 4), (60, limits.MAX_TASKS + 1), ["Y", "1,000,001"]),
        ({}, (6000, limits.MAX_DENSE_FEATURES + 1), (6000,), ["5,001", "feature_cov"]),
        ({"feature_cov": "full"}, (60, 20_000), (60, 3), ["20,000", "feature_cov"]),
        (
            {"task_cov": "full"},
            (60, 4),
            (60, limits.MAX_DENSE_TASKS + 1),
            ["task_cov", "'diagonal'"],
        ),
        (
            {"residual_cov": "full"},
            (60, 4),
            (60, limits.MAX_DENSE_TASKS + 1),
            ["residual_cov", "'diagonal'"],
        ),
        ({}, (10, 500, 1000), (10, 500), ["500", "1,000", "features"]),
        ({"rank": 10**6}, (60, 4), (60, 3), ["rank", "1,000,000"]),
    ],
    ids=["tasks", "features", "feature_cov", "task_cov", "residual_cov", "designs", "rank"],
)
def test_size_limit_is_checked_before_allocation(worker, options, X_shape, Y_shape, expected_terms):
    message, peak = worker.submit(measure_rejected_fit, options, X_shape, Y_shape).result()
    assert re.search(build_message_pattern("limit", *expected_terms), message)
    assert peak.resident_bytes < MAX_REJECTION_BYTES
    assert peak.traced_bytes < MAX_REJECTION_BYTES


def measure_row_space_fit():
    """Return (coef_sd, mean, interval) of a fit with `FEATURE_COUNT` features, and peak memory."""
    X, Y = sample_data.make_wide_data()
    X = sample_data.embed_features(X, FEATURE_COUNT)

    def fit_and_predict():
        posterior = sample_data.fit_default(X, Y)
        return posterior.coef_sd, posterior.predict(X), posterior.predict_interval(X)

    return measure_peak_memory(fit_and_predict)


def test_row_space_fit_allocates_no_feature_by_feature_matrix(worker):
    (coef_sd, mean, (lower, upper)), peak = worker.submit(measure_row_space_fit).result()
    assert MAX_ROW_SPACE_FIT_BYTES < FEATURE_COUNT**2
    assert peak.resident_bytes < MAX_ROW_SPACE_FIT_BYTES
    assert peak.traced_bytes < MAX_ROW_SPACE_FIT_BYTES

    X, _ = sample_data.make_wide_data()
    expected = sample_data.get_wide_posterior()
    expected_lower, expected_upper = expected.predict_interval(X)
    assert coef_sd.shape == (3, FEATURE_COUNT)
    assert (abs(mean - expected.predict(X)) < expected.predict_std(X, of="mean")).all()
    assert_allclose(upper - lower, expected_upper - expected_lower, rtol=0.1)


def measure_jax_allocation(byte_count):
    """Return the peak memory of a call that allocates a JAX array and frees it before returning."""

    def allocate_array():
        jnp.ones(byte_count // 4, jnp.float32).block_until_ready()

    return measure_peak_memory(allocate_array)[1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="device memory is not resident")
def test_resident_memory_detects_temporary_jax_array(worker):
    """Negative control: the array exceeds both limits above, and tracemalloc does not count it."""
    byte_count = 128 * 2**20
    peak = worker.submit(measure_jax_allocation, byte_count).result()
    assert peak.resident_bytes > 0.9 * byte_count
    assert peak.resident_bytes > max(MAX_REJECTION_BYTES, MAX_ROW_SPACE_FIT_BYTES)
    assert peak.traced_bytes < MAX_REJECTION_BYTES
