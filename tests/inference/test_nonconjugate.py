"""The engines on models with a non-conjugate prior or likelihood."""

import numpy as np
import pytest

from tests.inference.engine_cases import (
    MAX_Z_SCORE,
    compute_case_stein_z_score,
    compute_max_shift,
    fit_case,
    sample_case,
)
from tests.oracles.monte_carlo import compute_max_mean_z_score


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lkj_student_t", "poisson", "likelihood_site"])
def test_gibbs_satisfies_stein_identities_and_svi_approximates_it(name):
    gibbs = fit_case(name, "gibbs")
    svi = fit_case(name, "svi" if name == "poisson" else "auto")  # EM supports the Poisson
    assert gibbs.converged
    assert compute_case_stein_z_score(name, sample_case(name, "gibbs")) < MAX_Z_SCORE
    assert svi.method == "svi"
    assert svi.converged
    assert compute_max_shift(svi, gibbs) < 0.5
    assert 0.85 < np.median(svi.coef_sd / gibbs.coef_sd) < 1.15


@pytest.mark.slow
def test_nuts_agrees_with_gibbs_on_nonconjugate_model():
    assert fit_case("lkj_student_t", "nuts").converged
    nuts = sample_case("lkj_student_t", "nuts")
    gibbs = sample_case("lkj_student_t", "gibbs")
    assert compute_max_mean_z_score(nuts["W"], gibbs["W"]) < MAX_Z_SCORE
    assert compute_max_mean_z_score(nuts["R"], gibbs["R"]) < MAX_Z_SCORE
    correlations = [samples["Sigma"][..., 0, 1:] for samples in (nuts, gibbs)]
    assert compute_max_mean_z_score(*correlations) < MAX_Z_SCORE
