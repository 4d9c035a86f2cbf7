"""With more features than rows, the fit is computed in the row space of X."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmgig_ppl import GMGIG, fit, load, resolve
from tests import sample_data
from tests.sample_data import assert_same_fit, embed_features, fit_default


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_row_space_fit_supports_posterior_methods(layout, tmp_path):
    if layout == "wide":
        X, Y = sample_data.make_wide_data()
        task = None
    else:
        X, Y, task = sample_data.make_long_data()
    X = pd.DataFrame(embed_features(X, 600)).add_prefix("x")
    posterior = fit_default(X, Y, task=task)
    sample_data.assert_row_space_fit(posterior)

    coefficients = posterior.summary().coefficients
    assert list(coefficients.loc[posterior.tasks[0]].index[1:]) == list(X.columns)
    assert np.isfinite(posterior.sharing()).all(axis=None)
    resolved_model = resolve(GMGIG(), X, Y, task=task)
    assert_same_fit(fit(resolved_model, X, Y, task=task), posterior)

    posterior.save(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz")
    assert_array_equal(loaded.predict_interval(X, task), posterior.predict_interval(X, task))
    assert loaded.to_arviz((X, Y, task), num_draws=20).posterior["W"].shape == (4, 5, 3, 600)

    expected_update = fit_default(X, Y, task=task, weights=np.full(60, 2))
    assert_same_fit(posterior.update(X, Y, task=task), expected_update)


def test_batches_above_dense_feature_limit_match_in_memory_fit():
    X, Y = sample_data.make_wide_data()
    X = embed_features(X, 6000)
    batches = iter([(X[:20], Y[:20]), (X[20:], Y[20:])])
    assert_same_fit(fit_default(batches), fit_default(X, Y))


def test_row_space_fit_matches_dense_posterior():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(20, 600)) + 2
    Y = rng.normal(size=(20, 2))
    Omega = rng.uniform(0.5, 2, 600)
    model = GMGIG(rank=0, shared_mean=False, task_cov=0.01, feature_cov=Omega, residual_cov=1.0)
    posterior = fit(model, X, Y, progress=False)
    sample_data.assert_row_space_fit(posterior)
    X = X - X.mean(0)
    covariance = np.linalg.inv(X.T @ X + np.diag(100 / Omega))
    assert_allclose(posterior.coef.T, covariance @ X.T @ Y, atol=1e-9)
    assert_allclose(posterior.coef_sd[0] ** 2, covariance.diagonal(), rtol=1e-7)
