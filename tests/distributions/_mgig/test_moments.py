"""log Z, the moments and their derivatives, against exact values and identities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gmgig_ppl.distributions import MGIG
from tests.distributions.random_parameters import generate_parameters
from tests.oracles.mgig import (
    HARD_LARGE,
    HARD_SMALL,
    ORDINARY,
    build_pfaffian_case,
    compute_pfaffian_log_normalizer,
    load_reference_cases,
)

pytestmark = pytest.mark.usefixtures("x64")

# In nats for log Z, relative for E[G] and E[G⁻¹], and relative for E[log|G|].
TOLERANCES_BY_REGION = {
    ORDINARY: (0.02, 0.01, 0.02),
    HARD_SMALL: (0.1, 0.03, 0.02),
    HARD_LARGE: (1, 0.05, 0.05),
}


def assert_within_tolerance(case):
    errors = case.compute_errors()
    absolute_tolerance, mean_tolerance, log_det_tolerance = TOLERANCES_BY_REGION[case.region]
    max_error = min(absolute_tolerance, 4 * errors["standard_error"] + 1e-6)
    assert errors["log_normalizer"] < max_error, (case, errors)
    assert errors.get("mean", 0) < mean_tolerance, (case, errors)
    assert errors.get("reciprocal_mean", 0) < mean_tolerance, (case, errors)
    assert errors.get("mean_log_det", 0) < log_det_tolerance, (case, errors)


@pytest.mark.parametrize("p", [1, 2, 10])
def test_moments_match_reference_cases(p):
    for case in load_reference_cases(p):
        assert_within_tolerance(case)


def test_pfaffian_oracle_matches_reference_cases():
    for case in load_reference_cases(p=3) + load_reference_cases(p=10):
        actual = compute_pfaffian_log_normalizer(len(case.psi), case.psi[0], case.nu)
        assert actual == pytest.approx(case.log_normalizer, abs=1e-6)


@pytest.mark.parametrize(
    ("p", "scale", "nu"),
    [(2, 1e-6, 0.7), (2, 1e4, -1e6), (10, 1e-6, 2.5), (10, 1e-6, -500), (10, 1e4, 1)],
)
def test_moments_at_extreme_parameters(p, scale, nu):
    case = build_pfaffian_case(p, scale, nu)
    if nu < -1e4 * scale:
        # Finite differences cannot resolve a mean this small, so use its leading-order term.
        mean = scale / (-2 * nu - p - 1)
        case = case._replace(mean=mean, reciprocal_mean=mean - 2 * nu / scale)
    assert_within_tolerance(case)


@pytest.mark.parametrize(("p", "index"), [(2, 5), (10, 5)], ids=["ordinary", "hard"])
def test_standard_errors_are_calibrated(p, index):
    case = load_reference_cases(p)[index]
    runs = [case.compute_errors(seed=seed) for seed in range(40)]
    z_scores = np.array([errors["log_normalizer"] / errors["standard_error"] for errors in runs])
    assert np.mean(z_scores < 3) >= 0.95
    assert 0.6 < np.sqrt(np.mean(z_scores**2)) < 1.4


@pytest.mark.slow
def test_standard_error_covers_error_in_gap_at_small_scale():
    errors = build_pfaffian_case(10, 1e-6, 0).compute_errors(num_samples=24_576)
    assert errors["log_normalizer"] < 3 * errors["standard_error"]
    # The Monte Carlo part alone is below the systematic error, which is about 0.02 nats at p = 10.
    assert 0.02 < errors["standard_error"] < 0.03


def test_standard_error_decreases_with_num_samples():
    case = load_reference_cases(p=2)[4]
    small_sample_error = case.compute_errors(num_samples=256)["standard_error"]
    large_sample_error = case.compute_errors(num_samples=256 * 16)["standard_error"]
    assert large_sample_error < small_sample_error / 2.5


@pytest.mark.parametrize("seed", range(6))
def test_moments_are_equivariant_under_inversion_and_congruence(seed):
    psi, phi, nu, T = generate_parameters(seed)
    inverse = np.linalg.inv(T)
    log_det = 2 * np.linalg.slogdet(T)[1]
    original = MGIG(psi, phi, nu)
    # The distribution of T G⁻¹ Tᵀ, estimated with a different seed.
    transformed = MGIG(T @ phi @ T.T, inverse.T @ psi @ inverse, -nu, seed=1)
    error = np.hypot(original.log_normalizer_error, transformed.log_normalizer_error)
    assert abs(transformed.log_normalizer + nu * log_det - original.log_normalizer) < 4 * error
    for actual, expected in (
        (inverse @ transformed.mean @ inverse.T, original.reciprocal_mean),
        (T.T @ transformed.reciprocal_mean @ T, original.mean),
    ):
        ratios = np.linalg.eigvals(np.linalg.solve(expected, actual))
        np.testing.assert_allclose(ratios, 1, rtol=0.02)


def test_moments_are_continuous_at_singular_psi():
    _, _, _, T = generate_parameters(0, p=10)
    diagonal = np.r_[np.zeros(7), 0.5, 3, 40]
    singular = MGIG(T * diagonal @ T.T, np.eye(10), 7.0)
    definite = MGIG(T * (diagonal + 1e-9) @ T.T, np.eye(10), 7.0)
    error = np.hypot(singular.log_normalizer_error, definite.log_normalizer_error)
    assert abs(singular.log_normalizer - definite.log_normalizer) < 4 * error
    ratios = np.linalg.eigvals(np.linalg.solve(singular.reciprocal_mean, definite.reciprocal_mean))
    np.testing.assert_allclose(ratios, 1, rtol=0.02)


@pytest.mark.parametrize("nu", [0.25, -4.0, -500.0])
def test_gradients_at_repeated_eigenvalues(nu):
    compute_gradients = jax.grad(lambda *args: MGIG(*args).log_normalizer, argnums=(0, 1, 2))
    identity = np.eye(2)
    scales = (1e-6, 5**0.5, 2000) if nu == -500 else (5**0.5,)
    for scale in scales:
        case = build_pfaffian_case(2, scale, nu)
        matrix = scale * identity
        psi_gradient, phi_gradient, nu_gradient = compute_gradients(matrix, matrix, nu)
        assert nu_gradient == pytest.approx(case.mean_log_det, rel=0.02)
        np.testing.assert_allclose(-2 * psi_gradient / case.reciprocal_mean, identity, atol=0.02)
        if scale > 1:
            np.testing.assert_allclose(-2 * phi_gradient / case.mean, identity, atol=0.02)


@pytest.mark.slow
def test_second_derivatives_match_finite_differences_of_exact_moments():
    def estimate_means(scale, nu):
        moments = MGIG(scale * jnp.eye(2), scale * jnp.eye(2), nu).moments
        return jnp.stack([moments.reciprocal_mean[0, 0], moments.mean_log_det])

    def compute_exact_means(point):
        case = build_pfaffian_case(2, *point)
        return np.array([case.reciprocal_mean[0], case.mean_log_det])

    for point in np.array([(2.0, 0.4), (0.3, -1.5)]):
        for direction in np.eye(2):
            step = 0.01 * direction
            difference = compute_exact_means(point + step) - compute_exact_means(point - step)
            _, actual = jax.jvp(estimate_means, tuple(point), tuple(direction))
            np.testing.assert_allclose(actual, difference / 0.02, rtol=0.02)
