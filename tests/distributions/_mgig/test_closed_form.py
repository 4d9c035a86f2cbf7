"""The closed-form approximation, against exact values and its own finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gmgig_ppl.distributions._mgig.canonical import compute_canonical_form
from gmgig_ppl.distributions._mgig.closed_form import compute_closed_form_moments
from gmgig_ppl.distributions._mgig.moments import EstimatorResult
from tests.distributions.random_parameters import generate_parameters
from tests.oracles.mgig import load_reference_cases

pytestmark = pytest.mark.usefixtures("x64")


@jax.jit
def approximate_moments(psi, phi, nu):
    """Return the closed-form `MGIGMoments` of one unbatched parameter set."""
    form = compute_canonical_form(psi, phi, nu)
    moments = compute_closed_form_moments(form.eigenvalues, form.concentration)
    return EstimatorResult(form, moments, jnp.array(jnp.nan), seed=None).compute_moments()


def test_closed_form_is_accurate_far_from_gap():
    for case in load_reference_cases(p=2):
        if abs(case.nu) >= 40:
            errors = case.compute_errors(estimator="closed_form")
            names = ("log_normalizer", "mean", "reciprocal_mean", "mean_log_det")
            assert max(errors[name] for name in names) < 2e-3


def test_closed_form_moments_are_gradients_of_its_log_normalizer():
    psi, phi, nu, _ = generate_parameters(1)
    phi_step = 1e-5 * np.array([[1.0, 2], [2, -1]])
    nu_step = 1e-5
    forward = approximate_moments(psi, phi + phi_step, nu + nu_step).log_normalizer
    backward = approximate_moments(psi, phi - phi_step, nu - nu_step).log_normalizer
    moments = approximate_moments(psi, phi, nu)
    expected = nu_step * moments.mean_log_det - np.sum(phi_step * moments.mean) / 2
    assert (forward - backward) / 2 == pytest.approx(float(expected), rel=1e-5)
