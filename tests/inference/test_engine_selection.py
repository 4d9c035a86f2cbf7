"""The models and the data that each `method` accepts."""

import numpy as np
import pytest

from gmgig_ppl import fit
from tests.inference.engine_cases import CASES, MISSING_MASK, compute_max_shift, fit_case


@pytest.mark.parametrize(
    ("name", "sites"),
    [
        ("lkj_student_t", "Sigma"),
        ("lkj_feature_cov", "Omega"),
        ("random_nu", "Sigma"),
        ("likelihood_site", "Y"),
    ],
)
def test_em_rejects_nonconjugate_model_and_names_its_sites(name, sites):
    case = CASES[name]
    with pytest.raises(ValueError, match=rf"no closed-form update for {sites}\."):
        fit(case.model, case.X, case.Y, method="em", **case.model_kwargs)


def compute_least_squares_sd(X):
    """Return the SD of each least squares slope, for a residual variance of 1."""
    centered = X - X.mean(0)
    return np.diag(np.linalg.inv(centered.T @ centered)) ** 0.5


@pytest.mark.parametrize(
    "method",
    [
        "em",
        "gibbs",
        pytest.param("svi", marks=pytest.mark.slow),
        pytest.param("nuts", marks=pytest.mark.slow),
    ],
)
def test_every_engine_uses_rows_with_missing_outputs(method):
    """The posterior SDs are below those of least squares on each task's observed rows."""
    X = CASES["tied_missing"].X
    posterior = fit_case("tied_missing", method)
    residual_variance = posterior.result.approximation.covariances["R"].diagonal()
    posterior_sd = posterior.coef_sd / residual_variance[:, None] ** 0.5
    observed_rows_sd = np.array([compute_least_squares_sd(X[rows]) for rows in ~MISSING_MASK.T])
    complete_rows_sd = compute_least_squares_sd(X[~MISSING_MASK.any(1)])
    assert np.mean(posterior_sd / observed_rows_sd) < 1
    assert np.mean(posterior_sd / complete_rows_sd) < 0.8
    assert compute_max_shift(posterior, fit_case("tied_missing", "em")) < 0.2
