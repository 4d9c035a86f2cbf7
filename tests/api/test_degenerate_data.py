"""Degenerate data give a finite posterior, which matches the exact answer where that is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gmgig_ppl import GMGIG, fit, load
from tests import sample_data

X, Y = sample_data.make_wide_data()
_, y, task = sample_data.make_long_data()


@pytest.fixture
def fit_and_validate(tmp_path):
    """Return a function that fits a model, and asserts that every output is finite."""

    def fit_and_validate(X, Y, task=None, **options):
        posterior = fit(GMGIG(**options), X, Y, task=task, progress=False)
        assert posterior.converged
        lower, upper = posterior.predict_interval(X, task)
        mean = posterior.predict(X, task)
        assert mean.shape == Y.shape
        assert (lower < upper).all()
        outputs = {
            "coef_sd": posterior.coef_sd,
            "task_correlation": posterior.task_correlation,
            "residual_correlation": posterior.residual_correlation,
            "elbo": posterior.elbo,
            "predict": mean,
            "log_density": posterior.log_density(X, Y, task),
            "summary": posterior.summary().coefficients,
            "lower": lower,
            "upper": upper,
            "population": posterior.predict_interval(X, "new", new_tasks="population"),
            "add_task": posterior.add_task("new", X[:1], Y.ravel()[:1]).coef,
            **posterior.draws(8),
        }
        nonfinite_names = [
            name for name, values in outputs.items() if not np.isfinite(values).all(axis=None)
        ]
        assert nonfinite_names == []
        posterior.save(tmp_path / "fit.npz")
        assert_array_equal(load(tmp_path / "fit.npz").predict(X, task), mean)
        return posterior

    return fit_and_validate


def test_single_row_is_interpolated_with_positive_sd(fit_and_validate):
    posterior = fit_and_validate(X[:1], Y[:1])
    assert_allclose(posterior.predict(X[:1]), Y[:1])
    assert (posterior.predict_std(X) > 0.1).all()


def test_more_tasks_than_rows_gives_positive_sd(fit_and_validate):
    posterior = fit_and_validate(X[:2], Y[:2])
    assert (posterior.predict_std(X[2:]) > 0.01).all()


def test_single_row_per_task_gives_positive_sd(fit_and_validate):
    posterior = fit_and_validate(X[:3], y[:3], task[:3])
    assert (posterior.predict_std(X[3:], task[3:]) > 0.01).all()


@pytest.mark.slow
@pytest.mark.parametrize("labels", [None, np.zeros(60, int)], ids=["wide", "long"])
def test_single_task_approximates_least_squares(fit_and_validate, labels):
    posterior = fit_and_validate(X, Y[:, 0], labels)
    least_squares = np.linalg.lstsq(np.column_stack([X, np.ones(60)]), Y[:, 0])[0]
    assert (np.abs(posterior.coef - least_squares[:4]) < posterior.coef_sd).all()


@pytest.mark.parametrize("value", [0.0, 0.1, 1e9])
def test_constant_output_is_predicted_without_affecting_other_tasks(fit_and_validate, value):
    posterior = fit_and_validate(X, np.column_stack([Y[:, :2], np.full(60, value)]))
    assert_allclose(posterior.predict(X)[:, 2], value, rtol=1e-7, atol=1e-7)
    expected = sample_data.get_wide_posterior()
    assert (np.abs(posterior.coef - expected.coef)[:2] < expected.coef_sd[:2]).all()


def test_constant_outputs_or_features_predict_the_mean(fit_and_validate):
    assert_allclose(fit_and_validate(X, np.full_like(Y, 5)).predict(X), 5, atol=1e-6)
    assert_allclose(fit_and_validate(X, np.full_like(y, 5), task).predict(X, task), 5, atol=1e-6)
    constant_X = np.full_like(X, 5)
    assert_allclose(fit_and_validate(constant_X, Y).predict(constant_X)[0], Y.mean(0), atol=1e-6)


def test_noiseless_outputs_recover_coefficients(fit_and_validate):
    W = np.random.default_rng(1).normal(size=(3, 4))
    noiseless_Y = X @ W.T
    assert_allclose(fit_and_validate(X, noiseless_Y).coef, W, atol=1e-4)
    noiseless_y = noiseless_Y[np.arange(60), np.arange(60) % 3]
    assert_allclose(fit_and_validate(X, noiseless_y, task).coef, W, atol=1e-4)
    partly_noiseless_Y = np.column_stack([noiseless_Y[:, 0], Y[:, 1:]])
    assert_allclose(fit_and_validate(X, partly_noiseless_Y).coef[0], W[0], atol=1e-2)


@pytest.mark.slow
def test_zero_features_fits_intercepts(fit_and_validate):
    assert_allclose(fit_and_validate(X[:, :0], Y).intercept, Y.mean(0))
    task_means = np.array([y[task == label].mean() for label in sample_data.TASKS])
    intercepts = fit_and_validate(X[:, :0], y, task).intercept
    assert_array_equal(np.argsort(intercepts), np.argsort(task_means))
    assert 0 < np.ptp(intercepts) < np.ptp(task_means)


@pytest.mark.slow
def test_all_features_common_approximates_pooled_least_squares(fit_and_validate):
    response = X @ [1, 2, 3, 4] + y
    posterior = fit_and_validate(X, response, task, common=range(4))
    assert np.ptp(posterior.add_task("new", X, y).coef, axis=0).max() < 1e-10
    design = np.column_stack([X, task[:, None] == sample_data.TASKS])
    least_squares = np.linalg.lstsq(design, response)[0]
    assert (np.abs(posterior.coef - least_squares[:4]) < 2 * posterior.coef_sd).all()


def test_single_class_gives_probabilities_strictly_between_zero_and_one(fit_and_validate):
    posterior = fit_and_validate(X, np.where(task == "c", 1.0, y > 2), task, likelihood="bernoulli")
    probabilities = posterior.predict(X, "c")
    assert 0.8 < probabilities.mean() < 1
    assert probabilities.max() < 1

    posterior = fit_and_validate(X, np.zeros(60), task, likelihood="bernoulli")
    probabilities = posterior.predict(X, task)
    assert 0 < probabilities.min() <= probabilities.max() < 0.2
