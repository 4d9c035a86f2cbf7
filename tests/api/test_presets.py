"""The presets `GMGIG.paper` and `GMGIG.giw` give the results that the paper derives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import GMGIG, datasets, fit


@pytest.mark.versions
def test_paper_preset_recovers_toy_problem():
    toy = datasets.make_toy()
    posterior = fit(GMGIG.paper(rank=1), toy.X, toy.Y, progress=False)
    assert_allclose(posterior.coef, toy.coef, atol=0.04)
    assert_allclose(posterior.intercept, toy.intercept, atol=0.04)
    assert posterior.task_correlation[0, 1] <= -0.875
    assert np.abs(posterior.task_correlation[:2, 2]).max() < 0.1


def test_giw_preset_is_ridge_regression_with_estimated_feature_covariance():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3))
    W = np.outer(rng.normal(size=30), [1.0, -1.0, 0.0])
    Y = X @ (W + 0.1 * rng.normal(size=W.shape)).T + rng.normal(size=(40, 30))
    posterior = fit(GMGIG.giw().replace(residual_cov=1.0), X, Y, progress=False)

    precision_draws = np.linalg.inv(posterior.draws(4000)["Omega"])
    mean_precision = precision_draws.mean(0)
    X = X - X.mean(0)
    ridge_draws = np.linalg.solve(X.T @ X + precision_draws, X.T @ Y)
    standard_error = ridge_draws.std(0) / len(ridge_draws) ** 0.5
    expected = np.linalg.solve(X.T @ X + mean_precision, X.T @ Y)
    assert (np.abs(posterior.coef.T - expected) < 4 * standard_error + 1e-3).all()
    assert mean_precision[0, 1] > 0.3 * mean_precision[0, 0]
