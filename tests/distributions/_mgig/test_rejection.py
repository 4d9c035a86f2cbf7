"""The rejection sampler, against exact normalizers and moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import entr, kve, xlogy

from gmgig_ppl.distributions import MGIG
from gmgig_ppl.distributions._mgig import sampling
from gmgig_ppl.distributions._mgig.gibbs import SWEEP_EXTRA_UNIFORMS, resample_factor
from gmgig_ppl.distributions._mgig.rejection import Envelope, is_rejection_affordable
from tests.oracles.mgig import build_pfaffian_case, load_reference_cases

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)
MAX_Z_SCORE = 4.5


@jax.jit
def draw_proposals(eigenvalues, concentration, uniforms):
    envelope = Envelope.from_parameters(eigenvalues, concentration, True)
    identity = jnp.eye(len(eigenvalues))
    propose = jax.vmap(resample_factor, in_axes=(0, None, None, None))
    proposals = propose(uniforms, identity, envelope.proposal_target, False)
    return envelope.slopes, envelope.pivot_nu, jax.vmap(envelope.compute_log_acceptance)(*proposals)


def assert_acceptance_rate_matches_normalizer(case):
    """The acceptance rate of an exact sampler is Z divided by the envelope's mass."""
    p = len(case.psi)
    y = np.sort(case.psi * case.phi)
    uniforms = np.random.default_rng(0).random((5000, p, p + SWEEP_EXTRA_UNIFORMS))
    slopes, nu, log_probabilities = jax.device_get(draw_proposals(y, float(case.nu), uniforms))
    log_pivot_masses = np.log(2 * kve(nu, np.sqrt(y))) - np.sqrt(y) + nu * np.log(y) / 2
    log_mass = log_pivot_masses.sum() + p * (p - 1) * np.log(2 * np.pi) / 4
    log_mass -= np.sum(xlogy(slopes, y) + entr(slopes) + entr(1 - slopes)) / 2
    expected_rate = np.exp(case.log_normalizer + case.nu * np.log(case.phi).sum() - log_mass)
    probabilities = np.exp(log_probabilities)
    assert is_rejection_affordable(y)
    assert probabilities.max() < 1 + 1e-9
    assert abs(probabilities.mean() - expected_rate) < MAX_Z_SCORE * stats.sem(probabilities)
    assert expected_rate > 0.01


def test_acceptance_rate_matches_pfaffian_normalizer():
    for scale, nu in [(1e-6, 0), (1e-6, 0.25), (1e-6, 2.1), (0.1, 1), (2, 0), (100, 1.25)]:
        assert_acceptance_rate_matches_normalizer(build_pfaffian_case(5, scale, nu))


def test_acceptance_rate_matches_normalizer_for_unequal_eigenvalues():
    cases = [
        case
        for case in load_reference_cases(p=2)
        if case.nu >= 0 and np.all(case.psi * case.phi > 0) and np.ptp(case.psi * case.phi) > 0
    ]
    assert cases
    for case in cases:
        assert_acceptance_rate_matches_normalizer(case)


@pytest.mark.slow
def test_chains_of_one_sweep_are_exact_only_with_rejection(monkeypatch):
    monkeypatch.setattr(sampling, "_compute_sweep_count", lambda p, log_separation: 1)
    p = 4
    scale = 1e-3

    @jax.jit
    def sample_factors(nu, is_enabled):
        y = jnp.full(p, scale**2)
        envelope = Envelope.from_parameters(y, nu, is_enabled)
        return sampling._run_sampler(4000, KEY, jnp.array(0), envelope, jnp.diag(y), nu, False)

    def compute_max_z_score(nu, is_enabled):
        case = build_pfaffian_case(p, scale, nu)
        L = np.asarray(sample_factors(nu, is_enabled)) / scale**0.5
        errors = [
            2 * np.log(np.linalg.diagonal(L)).sum(axis=1) - case.mean_log_det,
            np.sum(L**2, axis=(1, 2)) - case.mean.sum(),
            np.sum(np.linalg.inv(L) ** 2, axis=(1, 2)) - case.reciprocal_mean.sum(),
        ]
        assert len(np.unique(L[:, 0, 0])) == len(L)
        return np.max(np.abs(np.mean(errors, axis=1) / stats.sem(errors, axis=1)))

    for nu in (0.0, 0.5, 1.25):
        assert compute_max_z_score(nu, True) < MAX_Z_SCORE
    assert compute_max_z_score(0.5, False) > 2 * MAX_Z_SCORE


@pytest.mark.slow
def test_differentiation_preserves_samples():
    def sample(nu):
        return MGIG(0.01 * np.eye(2), np.eye(2), nu).sample(KEY, (4000,))

    samples, _ = jax.jvp(sample, (0.2,), (1.0,))
    np.testing.assert_allclose(samples, sample(0.2), rtol=1e-6)
