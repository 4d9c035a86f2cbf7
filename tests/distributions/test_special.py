"""The Bessel functions, against mpmath and exact identities."""

import jax
import mpmath
import numpy as np
import pytest
from scipy.special import multigammaln

from gmgig_ppl.distributions import log_bessel_k, log_matrix_bessel
from tests.distributions.random_parameters import generate_parameters
from tests.oracles.mgig import load_reference_cases

pytestmark = pytest.mark.usefixtures("x64")


def test_log_bessel_k_and_order_derivative_match_mpmath():
    def compute_exact(order, x):
        return mpmath.log(mpmath.besselk(order, x, maxprec=30_000))

    pairs = [(order, x) for order in (0, 0.3, -2.5, 40.1, -500.2) for x in (1e-6, 0.1, 7, 70, 1e4)]
    pairs += [(1e6 + 0.3, 1e-6)]
    values, derivatives = jax.vmap(jax.value_and_grad(log_bessel_k))(*np.transpose(pairs))
    with mpmath.workdps(30):
        for (order, x), value, derivative in zip(pairs, values, derivatives, strict=True):
            assert abs(float(value) - compute_exact(order, x)) < 1e-8
            step = mpmath.mpf(1e-8)
            difference = compute_exact(order + step, x) - compute_exact(order - step, x)
            assert derivative == pytest.approx(float(difference / (2 * step)), rel=1e-8, abs=1e-10)


@pytest.mark.versions
def test_log_bessel_k_derivative_in_float32_at_large_order():
    x = np.array([1e-6, 1, 70, 2000], np.float32)
    with jax.enable_x64(False):
        derivatives = jax.vmap(jax.grad(log_bessel_k), in_axes=(None, 0))(-500.0, x)
    assert derivatives.dtype == np.float32
    np.testing.assert_allclose(derivatives, -np.arcsinh(499.5 / x), rtol=1e-3)


def test_log_matrix_bessel_satisfies_reflection_and_matches_exact_values():
    Z, W, order, _ = generate_parameters(2)
    # Proposition 1 of the paper: B_δ(WZ) = |WZ|^(−δ) B_−δ(ZW).
    reflected = log_matrix_bessel(-order, W, Z, seed=1) - order * np.linalg.slogdet(W @ Z)[1]
    assert log_matrix_bessel(order, Z, W) == pytest.approx(float(reflected), abs=0.02)
    assert log_matrix_bessel(-2.5, np.zeros((2, 2)), W) == pytest.approx(multigammaln(2.5, 2))
    case = load_reference_cases(p=2)[3]
    expected = case.log_normalizer - case.nu * np.sum(np.log(case.psi / 2))
    actual = log_matrix_bessel(case.nu, np.diag(case.psi * case.phi / 4))
    assert actual == pytest.approx(expected, abs=0.02)
    with pytest.raises(ValueError, match="nu = -order.*improper"):
        log_matrix_bessel(1.0, np.zeros((2, 2)))
