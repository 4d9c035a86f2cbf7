"""`estimate_prior_strength` recovers the degrees of freedom of a simulated covariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.prior_strength import estimate_prior_strength
from gmgig_ppl.linalg import Dense, Diagonal
from gmgig_ppl.model.covariance_priors import CovarianceStatistics

# The ratio of adjacent strengths on the grid.
GRID_RATIO = np.exp(np.diff(np.log(np.geomspace(*CONFIG.strength_grid)))[0])


def simulate_diagonal(dof, size=2000, count=40):
    """Return a center, and statistics of variances that are inverse gamma around 7 times it."""
    rng = np.random.default_rng(0)
    center = rng.lognormal(size=size)
    variances = 7 * center * dof / rng.chisquare(dof, size)
    scatter = Diagonal(variances * rng.chisquare(count, size))
    return Diagonal(center), CovarianceStatistics(scatter, count), variances


@pytest.mark.parametrize("dof", [4, 12, 50])
def test_recovers_inverse_gamma_dof(dof):
    center, statistics, variances = simulate_diagonal(dof)
    estimated_center, strength = estimate_prior_strength(center, statistics, variances)
    assert dof / GRID_RATIO < strength < dof * GRID_RATIO
    assert estimated_center is center


@pytest.mark.parametrize("marginal_dof", [30, 120])
def test_recovers_inverse_wishart_marginal_dof(marginal_dof):
    rng = np.random.default_rng(0)
    size = 40
    count = 2000
    dof = marginal_dof + size - 1
    covariance = stats.invwishart(dof, dof * np.eye(size)).rvs(random_state=rng)
    scatter = Dense(stats.wishart(count, covariance).rvs(random_state=rng))
    center, strength = estimate_prior_strength(
        Dense(np.eye(size)), CovarianceStatistics(scatter, count), covariance.diagonal()
    )
    assert marginal_dof / GRID_RATIO < strength < marginal_dof * GRID_RATIO
    assert np.corrcoef(center.diagonal(), covariance.diagonal())[0, 1] > 0.9
    assert_allclose(center.to_correlation(), np.eye(size))


def test_equal_variances_give_large_strength():
    assert estimate_prior_strength(*simulate_diagonal(dof=1e9))[1] > 400


def test_prior_dominated_vectors_do_not_change_estimate():
    center, statistics, _ = simulate_diagonal(dof=12)
    variances = 7 * center.diagonal()
    padded = CovarianceStatistics(statistics.scatter + Diagonal(200 * variances), 240, 200)
    expected = estimate_prior_strength(center, statistics, variances)[1]
    assert estimate_prior_strength(center, padded, variances)[1] == expected
    unmarked = padded._replace(prior_dominated_count=0)
    assert estimate_prior_strength(center, unmarked, variances)[1] > 2 * expected


def test_empty_statistics_give_default_strength():
    statistics = CovarianceStatistics(Diagonal(np.zeros(3)), 0.0)
    _, strength = estimate_prior_strength(Diagonal(np.ones(3)), statistics, np.ones(3))
    assert strength == CONFIG.prior_strength
