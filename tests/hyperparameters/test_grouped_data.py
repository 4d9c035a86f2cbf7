"""The default fit of difficult grouped data, against the known truth and per-task least squares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from gmgig_ppl import GMGIG, fit, limits, resolve
from gmgig_ppl.model.families import Bernoulli

FAMILIES = ("gaussian", "student_t", "bernoulli", "poisson")


def simulate_groups(seed=0, task_count=10, rows_per_task=30, family="gaussian", intercepts=None):
    """Return X, y, task and the true W, whose population mean is (1, −1)."""
    rng = np.random.default_rng(seed)
    W = [1, -1] + 0.3 * rng.normal(size=(task_count, 2))
    task = np.repeat(np.arange(task_count), rows_per_task)
    X = rng.normal(size=(len(task), 2))
    intercepts = rng.normal(size=task_count) if intercepts is None else intercepts
    eta = (X * W[task]).sum(1) + intercepts[task]
    if family == "bernoulli":
        return X, 1.0 * rng.binomial(1, expit(eta)), task, W
    if family == "poisson":
        return X, 1.0 * rng.poisson(np.exp(eta)), task, W
    return X, eta + rng.normal(size=len(task)), task, W


def fit_groups(X, y, task, **options):
    posterior = fit(GMGIG(**options), X, y, task=task, progress=False)
    assert posterior.converged
    return posterior


def fit_least_squares(X, y, task):
    designs = [np.c_[X[task == t] - X[task == t].mean(0)] for t in np.unique(task)]
    return np.array([np.linalg.lstsq(x, y[task == t])[0] for t, x in enumerate(designs)])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("column", ["x", "y"])
def test_contaminated_task_barely_moves_other_tasks(family, column):
    seed = FAMILIES.index(family)
    X, y, task, _ = simulate_groups(seed, family=family)
    clean = fit_groups(X, y, task, likelihood=family)
    if column == "x":
        X[0, 0] = 9999
    else:
        y[0] = 1 - y[0] if family == "bernoulli" else 1e5
    contaminated = fit_groups(X, y, task, likelihood=family)
    shifts = np.abs(contaminated.coef - clean.coef)[1:] / clean.coef_sd[1:]
    assert shifts.mean() < 0.5
    assert 0.7 < (contaminated.coef_sd / clean.coef_sd)[1:].mean() < 1.6


@pytest.mark.parametrize("seed", range(6))
def test_many_rows_give_least_squares_wherever_features_lie(seed):
    rng = np.random.default_rng([1, seed])
    task_count = rng.integers(2, 12)
    X, y, task, _ = simulate_groups(seed, task_count, rows_per_task=1000)
    X += 10.0 ** rng.uniform(-1, 4) * rng.normal(size=(task_count, 2))[task]
    standard_error = 1000**-0.5
    coef = fit_groups(X, y, task).coef
    assert_allclose(coef, fit_least_squares(X, y, task), atol=standard_error)


@pytest.mark.parametrize("family", FAMILIES)
def test_disjoint_feature_ranges_give_within_task_slopes(family):
    X, y, task, W = simulate_groups(family=family)
    X[:, 0] += 100 * task
    summary = fit_groups(X, y, task, likelihood=family).summary()
    slope = summary.population.loc[0]
    assert abs(slope["mean"] - W[:, 0].mean()) < min(2 * slope["sd"], 0.3)
    assert "within-task effects" in " ".join(summary.notes)


def test_scales_are_robust_without_stored_rows(monkeypatch):
    X, y, task, W = simulate_groups()
    X[0, 0] = 9999
    monkeypatch.setattr(limits, "MAX_STORED_OBSERVATION_BYTES", 0)
    batches = ((X[rows], y[rows], task[rows]) for rows in np.array_split(np.arange(len(X)), 3))
    posterior = fit(GMGIG(), batches, progress=False)
    assert posterior.result.dataset.observations is None
    assert abs(posterior.coef[1:, 0].mean() - W[1:, 0].mean()) < 0.2


@pytest.mark.parametrize("outlier", [0, 9999])
def test_tasks_of_one_row_keep_their_slopes(outlier):
    X, y, task, _ = simulate_groups(task_count=240, rows_per_task=1)
    X[0, 0] += outlier
    posterior = fit_groups(X, y, task)
    assert not posterior.model.mean_features
    assert_allclose(posterior.coef[1:].mean(0), [1, -1], atol=0.3)


def test_mean_features_are_rejected_without_variation_within_tasks():
    X, y, task, _ = simulate_groups(task_count=40, rows_per_task=1)
    with pytest.raises(ValueError, match="mean_features=True needs features that vary"):
        fit_groups(X, y, task, mean_features=True)


def test_rates_that_differ_by_a_factor_of_1000_are_fitted():
    X, y, task, _ = simulate_groups(family="poisson", intercepts=np.linspace(0, np.log(1000), 10))
    posterior = fit_groups(X, y, task, likelihood="poisson")
    totals = np.bincount(task, y)
    assert np.abs((np.bincount(task, posterior.predict(X, task)) - totals) / totals**0.5).max() < 1
    assert posterior.summary().variance_components.loc["(intercept)", "5%"] > 1.5


def test_small_variance_is_not_estimated_as_zero():
    """The likelihood is flat in the log of such a variance, where unaccelerated EM stalls."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(1500), 6)
    X = rng.normal(size=(len(task), 3))
    y = (X * rng.normal(0.2, 0.15, (1500, 3))[task]).sum(1) + rng.normal(size=len(task))
    sds = fit_groups(X, y, task).summary().variance_components.loc[[0, 1, 2]]
    assert (np.abs(sds["mean"] - 0.15) < 3 * sds["sd"]).all()
    assert (sds["sd"] < 0.05).all()


def test_prior_does_not_depend_on_estimates():
    """Permuting y within tasks removes the signal, but keeps the centers and the units."""
    X, y, task, _ = simulate_groups()
    permuted = np.random.default_rng(0).permuted(y.reshape(10, -1), axis=1).ravel()
    model = GMGIG(rank=0, mean_features=False)
    estimates = []
    prior_scales = []
    for responses in (y, permuted):
        resolved = resolve(model, X, responses, task=task, progress=False).to_resolved()
        variances = {
            "Sigma_multiplier": resolved.spec.task_cov.center.diagonal()[0],
            "R_multiplier": resolved.spec.residual_cov.center.diagonal()[0],
            "m_multiplier": resolved.hyperparameters.effect_variance[0],
            "mu_multiplier": resolved.hyperparameters.intercept_scale[0] ** 2,
        }
        estimates.append(variances["R_multiplier"])
        prior_scales.append(
            [variances[name] * resolved.hyperpriors[name].scale for name in variances]
        )
    assert estimates[1] > 2 * estimates[0]
    assert_allclose(*prior_scales)


@pytest.mark.parametrize("has_informative_start", [True, False])
def test_many_small_binary_tasks_keep_their_slopes(has_informative_start, monkeypatch):
    if not has_informative_start:  # as for a custom family; a full step then lowers the ELBO
        monkeypatch.delattr(Bernoulli, "linearize_response")
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(2000), 5)
    X = rng.normal(size=(len(task), 3))
    W = rng.normal([0.0, -0.6, 0.5], 0.4, (2000, 3))
    y = rng.random(len(task)) < expit((X * W[task]).sum(1) + rng.normal(0, 0.5, 2000)[task])
    posterior = fit(GMGIG(likelihood="bernoulli"), X, y, task=task, progress=False)
    population = posterior.summary().population.iloc[1:]
    assert (abs(population["mean"] - W.mean(0)) < 4 * population["sd"]).all()
