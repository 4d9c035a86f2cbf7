"""The SVI engine, against EM."""

import pytest

from tests.inference.engine_cases import MAX_Z_SCORE, compute_max_shift, fit_case


@pytest.mark.slow
def test_svi_reaches_em_optimum_without_warm_start():
    svi = fit_case("paired_paper", "svi", warm_start=False)
    em = fit_case("paired_paper", "em")
    assert svi.converged
    assert compute_max_shift(svi, em) < 0.1
    final_elbos = svi.elbo[-1000:]
    standard_error = final_elbos.std() / len(final_elbos) ** 0.5
    # Without hyperpriors, the guide's family is a subset of EM's, whose ELBO is an upper bound.
    assert em.elbo[-1] - 0.5 < final_elbos.mean() < em.elbo[-1] + MAX_Z_SCORE * standard_error


@pytest.mark.slow
def test_svi_with_hyperpriors_reaches_same_optimum_from_cold_and_warm_start():
    # The resolved κ₂ of this case is 1,000 times below its posterior mode.
    cold = fit_case("long", "svi", warm_start=False, num_steps=10_000)
    warm = fit_case("long", "svi", num_steps=10_000)
    assert cold.converged
    assert compute_max_shift(cold, fit_case("long", "em")) < 0.1
    assert cold.elbo[-3000:].mean() == pytest.approx(warm.elbo[-3000:].mean(), abs=0.5)
