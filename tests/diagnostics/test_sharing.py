"""The leave-one-out scores of `Posterior.sharing` agree with an oracle and with refitting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmgig_ppl import fit
from tests import sample_data
from tests.oracles.gaussian_process import (
    FULL_RESIDUAL_COV,
    LONG_FORM_RESIDUAL_VARIANCE,
    GaussianProcessOracle,
    fit_fixed_covariance_model,
    fit_long_form_example,
)
from tests.sample_data import fit_default


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_shared_score_is_exact_with_fixed_covariances(layout):
    if layout == "wide":
        X, Y = sample_data.make_wide_data(18)
        residual_cov = FULL_RESIDUAL_COV
        posterior = fit_fixed_covariance_model(X, Y, residual_cov)
    else:
        posterior, X, Y = fit_long_form_example()
        residual_cov = LONG_FORM_RESIDUAL_VARIANCE * np.eye(3)
    oracle = GaussianProcessOracle(posterior.model, X, Y, X[:0], residual_cov)
    scores = []
    for row_index, y in enumerate(Y):
        mean, covariance = oracle.predict_left_out_row(row_index)
        scores.append(stats.norm.logpdf(y, mean, covariance.diagonal() ** 0.5))
    assert_allclose(posterior.sharing()["shared"], np.nansum(scores, 0), 1e-6)


def test_alone_score_of_small_task_equals_leave_one_out_refits():
    X, y, task = sample_data.make_long_data()
    task = np.r_[["one"], ["few"] * 5, task[6:]]
    scores = []
    for row_index in range(1, 6):
        train = np.setdiff1d(range(1, 6), row_index)
        posterior = fit_default(X[train], y[train], task=task[train])
        scores.append(posterior.log_density(X[[row_index]], y[[row_index]], "few")[0])
    report = fit_default(X, y, task=task).sharing()
    assert_allclose(report.loc["few", "alone"], sum(scores), 1e-6)
    assert np.isnan(report.loc["one", "alone"])
    assert np.isfinite(report.loc["one", ["shared", "pooled"]]).all()


def test_shared_and_pooled_scores_approximate_leave_one_out_refits():
    X, y, task = sample_data.make_long_data()
    report = sample_data.get_long_posterior().sharing()
    row_indices = np.arange(60)

    def compute_refit_scores(labels):
        """Return the log density of each row of task "a" under a fit that excludes the row."""
        model = fit_default(X, y, task=labels).model
        scores = []
        for row_index in row_indices[task == "a"]:
            posterior = fit(model, X, y, task=labels, weights=row_indices != row_index)
            test = [row_index]
            scores.append(posterior.log_density(X[test], y[test], labels[test])[0])
        return np.array(scores)

    for column, labels in {"shared": task, "pooled": np.zeros(60, int)}.items():
        scores = compute_refit_scores(labels)
        # `sharing` fixes the variances. The bias must be under half the score's standard error.
        assert abs(report.loc["a", column] - scores.sum()) < 0.5 * scores.std() * np.sqrt(20)
    assert_allclose(report["gain"], report["shared"] - report["alone"])
