"""The projected problem has one feature per dimension of the centered rows' span."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import GMGIG
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.row_space_projection import find_row_space, project_dataset
from gmgig_ppl.inference.progress import Progress
from gmgig_ppl.pipeline import run_resolution
from tests.inference.small_problems import build_dataset

ROW_COUNT = 12
FEATURE_COUNT = CONFIG.max_learned_features + 1


def simulate_dataset(rank=ROW_COUNT, feature_count=FEATURE_COUNT, **arguments):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, rank)) @ rng.normal(size=(rank, feature_count)) + 3
    return build_dataset({"X": X, "Y": rng.normal(size=(ROW_COUNT, 2))} | arguments)


@pytest.mark.parametrize(
    ("options", "expected_dimension"),
    [
        ({}, ROW_COUNT - 1),
        ({"rank": 4}, 4),
        ({"weights": 1.0 * (np.arange(ROW_COUNT) < 7)}, 6),
    ],
)
def test_projected_dimension_is_rank_of_centered_rows(options, expected_dimension):
    dataset = simulate_dataset(**options)
    resolved = run_resolution(GMGIG(), dataset, None, Progress(False))
    assert resolved.dataset.observations.X.shape == (ROW_COUNT, expected_dimension)
    assert len(resolved.model.hyperparameters.features) == expected_dimension
    assert resolved.lift_model(dataset.features).covariance_priors["Omega"].size == FEATURE_COUNT


@pytest.mark.parametrize("is_default", [True, False])
def test_projection_preserves_prior_covariance_between_rows(is_default):
    dataset = simulate_dataset()
    X = dataset.observations.X - dataset.observations.X.mean(0)
    Omega = 1 / X.var(0) if is_default else np.linspace(0.5, 2, FEATURE_COUNT)
    row_space = find_row_space(GMGIG(feature_cov=None if is_default else Omega), dataset)
    projected = project_dataset(dataset, row_space).observations.X
    assert_allclose(projected @ projected.T, X * Omega @ X.T, atol=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"common": [0]},
        {"unshrunk": [0]},
        {"mean_features": True},
        {"Z0": 1.0},
        {"feature_cov": "diagonal"},
        {"feature_cov": "full"},
    ],
)
def test_projection_is_skipped_for_unsupported_options(options):
    assert find_row_space(GMGIG(**options), simulate_dataset()) is None


def test_projection_is_skipped_for_few_features():
    dataset = simulate_dataset(feature_count=CONFIG.max_learned_features)
    assert find_row_space(GMGIG(), dataset) is None
