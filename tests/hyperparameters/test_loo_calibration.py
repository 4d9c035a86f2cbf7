"""`calibrate_signal_variance` against a leave-one-out error that refits once per row."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import GMGIG
from gmgig_ppl.hyperparameters import loo_calibration
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.loo_calibration import calibrate_signal_variance
from gmgig_ppl.inference.em.optimization import EMConfig, fit_em
from tests.inference.small_problems import (
    build_dataset,
    build_initial_problem,
    sample_positive_definite,
)
from tests.oracles.leave_one_out import compute_loo_errors

TASK_COUNT = 3
FEATURE_COUNT = 10
MAX_ROWS_PER_FEATURE = 5
# Finer than the default grid, so that a small error in the deviance changes its minimizer.
LOG_MULTIPLIERS = np.linspace(-3, 3, 61)


@pytest.fixture(autouse=True)
def admit_small_problems(monkeypatch):
    config = replace(
        CONFIG, loo_min_features=FEATURE_COUNT, loo_max_rows_per_feature=MAX_ROWS_PER_FEATURE
    )
    monkeypatch.setattr(loo_calibration, "CONFIG", config)


def fit_simulated_data(row_count, shared_scale, max_weight=1):
    """Return an EM result with fixed, dense covariances and a shared mean, and its dataset."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, FEATURE_COUNT)) + 1
    W = 0.4 * rng.normal(size=(TASK_COUNT, FEATURE_COUNT))
    W += shared_scale * rng.normal(size=FEATURE_COUNT)
    Y = X @ W.T + rng.normal(size=(row_count, TASK_COUNT)) + 5
    weights = 1.0 * rng.integers(1, max_weight + 1, row_count)
    dataset = build_dataset({"X": X, "Y": Y, "weights": weights})
    model = GMGIG(
        rank=0,
        shared_mean=True,
        task_cov=0.05 * sample_positive_definite(rng, TASK_COUNT),
        feature_cov=sample_positive_definite(rng, FEATURE_COUNT),
        residual_cov=sample_positive_definite(rng, TASK_COUNT),
    )
    return fit_em(build_initial_problem(model, dataset)[1], EMConfig()), dataset


def compute_deviances(result, dataset, includes_shared_mean):
    X, Y, _, weights, *_ = dataset.observations
    prior = result.prior
    Sigma, Omega, R = (
        prior.covariances[site].center.to_dense() for site in ("Sigma", "Omega", "R")
    )
    shared_cov = prior.loadings * prior.effect_variance @ prior.loadings.T
    task_cov = Sigma + includes_shared_mean * shared_cov
    deviances = []
    for log_multiplier in LOG_MULTIPLIERS:
        errors = compute_loo_errors(X, Y, weights, np.exp(log_multiplier) * task_cov, Omega, R)
        penalty = (log_multiplier / CONFIG.loo_log_multiplier_sd) ** 2
        deviances.append(weights.sum() * np.log(weights @ errors**2).mean() + penalty)
    return np.array(deviances)


@pytest.mark.parametrize(
    ("row_count", "shared_scale", "max_weight", "is_required", "keeps_effects"),
    [
        (20, 1.0, 1, False, True),
        (15, 1.0, 3, False, True),
        (8, 0.0, 1, False, False),
        (8, 0.0, 1, True, False),
    ],
)
def test_calibration_minimizes_brute_force_deviance(
    monkeypatch, row_count, shared_scale, max_weight, is_required, keeps_effects
):
    monkeypatch.setattr(loo_calibration, "_LOG_MULTIPLIERS", LOG_MULTIPLIERS)
    result, dataset = fit_simulated_data(row_count, shared_scale, max_weight)
    margin = CONFIG.loo_deviance_margin * (1 if row_count > FEATURE_COUNT else -1)
    with_effects = compute_deviances(result, dataset, True)
    without_effects = compute_deviances(result, dataset, is_required) + margin
    assert (with_effects.min() <= without_effects.min()) == keeps_effects
    best_index = np.argmin(with_effects if keeps_effects else without_effects)
    assert 0 < best_index < len(LOG_MULTIPLIERS) - 1

    calibration = calibrate_signal_variance(result, dataset, np.array([is_required]))
    assert calibration.keeps_optional_effects == keeps_effects
    assert_allclose(calibration.signal_multiplier, np.exp(LOG_MULTIPLIERS[best_index]))


@pytest.mark.parametrize("row_count", [2, MAX_ROWS_PER_FEATURE * FEATURE_COUNT + 1])
def test_calibration_is_skipped_outside_row_count_range(row_count):
    result, dataset = fit_simulated_data(row_count, shared_scale=1.0)
    assert calibrate_signal_variance(result, dataset, np.array([False])) is None


def test_calibration_is_skipped_without_observations():
    result, dataset = fit_simulated_data(20, shared_scale=1.0)
    statistics_only = replace(dataset.copy_for_storage(), observations=None)
    assert calibrate_signal_variance(result, statistics_only, np.array([False])) is None
