"""The Gibbs engine, against Stein's identities and EM."""

import numpy as np
import pytest

from gmgig_ppl import GMGIG, fit
from tests.inference.engine_cases import (
    MAX_Z_SCORE,
    compute_case_stein_z_score,
    compute_max_shift,
    fit_case,
    sample_case,
)


@pytest.mark.parametrize(
    "name",
    [
        "wide",
        "tied_missing",
        pytest.param("paired_paper", marks=pytest.mark.slow),
        pytest.param("long", marks=pytest.mark.slow),
        pytest.param("weighted_missing", marks=pytest.mark.slow),
        pytest.param("bernoulli", marks=pytest.mark.slow),
    ],
)
def test_gibbs_satisfies_stein_identities_and_em_approximates_it(name):
    gibbs = fit_case(name, "gibbs")
    em = fit_case(name, "em")
    assert gibbs.converged
    assert compute_case_stein_z_score(name, sample_case(name, "gibbs")) < MAX_Z_SCORE
    assert compute_max_shift(em, gibbs) < 0.5
    assert 0.85 < np.median(em.coef_sd / gibbs.coef_sd) < 1.15


def test_gibbs_satisfies_stein_identities_with_lkj_feature_cov_on_shared_design():
    """EM's surrogate of an LKJ prior is a fixed Ω, whose cached spectrum Gibbs must not reuse."""
    assert fit_case("lkj_feature_cov", "gibbs").converged
    samples = sample_case("lkj_feature_cov", "gibbs")
    assert compute_case_stein_z_score("lkj_feature_cov", samples) < MAX_Z_SCORE


def test_stein_oracle_rejects_underdispersed_samples():
    samples = sample_case("wide", "gibbs")
    underdispersed = samples["R"].mean((0, 1)) * 0.2 + samples["R"] * 0.8
    assert compute_case_stein_z_score("wide", samples | {"R": underdispersed}) > MAX_Z_SCORE


@pytest.mark.slow
def test_chain_leaves_pooled_start_under_tied_residuals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 100))
    Y = X @ rng.normal(0, 0.03, (100, 15)) + rng.normal(size=(500, 15))
    model = GMGIG(task_cov="full", residual_cov="tied", rank=0, shared_mean=False)
    options = {"dispersed_start": True, "num_chains": 2, "num_warmup": 100, "num_samples": 100}
    posterior = fit(model, X, Y, method="gibbs", progress=False, **options)
    # The second chain starts with variances of a ten-thousandth of the first one's.
    variances = posterior.result.approximation.samples["theta"][..., :-1].var((1, 2, 3))
    assert variances[1] == pytest.approx(variances[0], rel=0.2)
