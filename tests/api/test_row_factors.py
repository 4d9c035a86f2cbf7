"""Row factors through `fit`, against known truths and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.decomposition import FactorAnalysis

from gmgig_ppl import GMGIG, fit, resolve
from tests.factor_data import ALL_FAMILIES, TRIALS, hide_cells, simulate_factor_data


def fit_families(families, X, Y, weights=None, **options):
    likelihood = families if len(set(families)) > 1 else families[0]
    trials = TRIALS if "binomial" in families else None
    model = GMGIG(likelihood=likelihood, **options)
    return fit(model, X, Y, trials=trials, weights=weights, progress=False)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", [*ALL_FAMILIES[1:], "mixed"])
def test_default_selects_true_rank_and_recovers_loadings(family, rank):
    families = ALL_FAMILIES * 2 if family == "mixed" else [family] * 14
    data = simulate_factor_data(families, 400, rank, loading_sd=1.0)
    post = fit_families(families, data.X, hide_cells(data.Y, 0.1))
    assert post.converged
    assert post.model.residual_rank == rank
    expected = data.loadings @ data.loadings.T
    assert np.linalg.norm(post.loadings @ post.loadings.T - expected) <= 0.35 * np.linalg.norm(
        expected
    )
    if not rank:
        assert_allclose(post.residual_correlation, np.eye(14))


def test_residual_correlation_of_labels_matches_latent_logistic_model():
    data = simulate_factor_data(["bernoulli"] * 8, 2000, 1, loading_sd=1.5)
    post = fit_families(["bernoulli"], data.X, data.Y)
    covariance = data.loadings @ data.loadings.T + np.pi**2 / 3 * np.eye(8)
    sds = covariance.diagonal() ** 0.5
    # A correlation's standard error is about 0.03.
    assert_allclose(post.residual_correlation, covariance / sds / sds[:, None], atol=0.09)


@pytest.mark.parametrize("missing_count", [0, 1], ids=["complete", "incomplete"])
def test_gaussian_factors_match_factor_analysis_and_least_squares(missing_count):
    data = simulate_factor_data(["gaussian"] * 8, 2000, 2)
    Y = data.Y.copy()
    Y[:missing_count, 0] = np.nan
    post = fit_families(["gaussian"], data.X, Y, residual_rank=2, unshrunk=[0, 1])

    design = np.column_stack([data.X, np.ones(2000)])
    coefficients = np.linalg.lstsq(design, data.Y)[0]
    covariance = FactorAnalysis(2, tol=1e-5).fit(data.Y - design @ coefficients).get_covariance()
    sds = covariance.diagonal() ** 0.5
    errors = np.outer(sds, np.linalg.inv(design.T @ design).diagonal()[:2] ** 0.5)
    assert_allclose(post.residual_correlation, covariance / sds / sds[:, None], atol=0.01)
    assert np.abs((post.coef - coefficients[:2].T) / errors).max() < 0.1
    # Given the factors, the SDs would be about half as large.
    assert_allclose(post.coef_sd, errors, rtol=0.02)
    X = data.X[:5]
    normal = stats.multivariate_normal(cov=covariance)
    expected = normal.logpdf(data.Y[:5] - design[:5] @ coefficients)
    assert_allclose(post.log_density(X, data.Y[:5]), expected, atol=0.1)


def test_default_uses_factors_of_unequal_strength_where_full_covariance_is_too_large():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3))
    loadings = rng.normal(size=(400, 2)) * [2.0, 0.4]
    factors = np.linalg.qr(np.column_stack([X, np.ones(80), rng.normal(size=(80, 2))])).Q[:, -2:]
    Y = X @ rng.normal(size=(3, 400)) + 80**0.5 * factors @ loadings.T + rng.normal(size=(80, 400))
    post = fit(GMGIG(), X, Y, progress=False)
    assert post.model.residual_rank == 2
    assert_allclose(*(np.linalg.svdvals(x) for x in (post.loadings, loadings)), rtol=0.15)
    assert fit(GMGIG(residual_cov="diagonal"), X, Y, progress=False).model.residual_rank == 0


@pytest.fixture(scope="module")
def labels():
    return simulate_factor_data(["bernoulli"] * 6, 300, 1, loading_sd=1.5)


def test_options_select_rank_of_labels(labels):
    def get_rank(model):
        return resolve(model, labels.X, labels.Y, progress=False).residual_rank

    model = GMGIG(likelihood="bernoulli")
    assert get_rank(model) == 1
    assert get_rank(model.replace(residual_cov="full")) == 5
    assert get_rank(model.replace(residual_cov="diagonal")) == 0
    without_factors = resolve(model.replace(residual_rank=0), labels.X, labels.Y, progress=False)
    assert get_rank(without_factors) == 0
    assert get_rank(without_factors.replace(residual_rank=None)) == 1
    assert fit(without_factors.replace(residual_rank=2), labels.X, labels.Y).loadings.shape == (
        6,
        2,
    )


def test_frequency_weights_equal_repeated_rows(labels):
    weights = np.random.default_rng(0).integers(0, 3, 300)
    weighted = fit_families(["bernoulli"], labels.X, labels.Y, weights)
    repeated = fit_families(["bernoulli"], labels.X.repeat(weights, 0), labels.Y.repeat(weights, 0))
    assert weighted.model.residual_rank == repeated.model.residual_rank > 0
    assert np.abs((weighted.coef - repeated.coef) / repeated.coef_sd).max() < 0.05
    assert_allclose(weighted.residual_correlation, repeated.residual_correlation, atol=0.01)


def test_paired_designs_and_empty_rows_give_same_fit(labels):
    post = fit_families(["bernoulli"], labels.X, labels.Y)
    X = np.vstack([labels.X, np.full((3, 2), np.nan)])[:, None].repeat(6, 1)
    other = fit_families(["bernoulli"], X, np.vstack([labels.Y, np.full((3, 6), np.nan)]))
    assert np.abs((other.coef - post.coef) / post.coef_sd).max() < 0.05
    given = hide_cells(labels.Y, 0.5)
    assert_allclose(
        other.predict(X[:300], given=given), post.predict(labels.X, given=given), atol=0.01
    )


def test_added_task_is_independent_of_given_cells(labels):
    post = fit_families(["bernoulli"], labels.X, labels.Y[:, :5]).add_task(
        5, labels.X, labels.Y[:, 5]
    )
    given = labels.Y.copy()
    given[:, 5] = np.nan
    assert_allclose(post.predict(labels.X, given=given)[:, 5], post.predict(labels.X)[:, 5])


@pytest.mark.parametrize("is_conditional", [False, True])
def test_predictions_for_new_rows_are_calibrated(is_conditional):
    families = ["bernoulli", "negative_binomial", "gaussian"] * 3
    data = simulate_factor_data(families, 2500, 2, seed=3, loading_sd=1.0)
    post = fit_families(families, data.X[:2000], hide_cells(data.Y[:2000], 0.1))
    X = data.X[2000:]
    Y = data.Y[2000:]
    given = np.where(np.arange(9) < 3, np.nan, Y) if is_conditional else None
    bound = 3.5  # standard errors

    probability = post.predict(X, given=given)[:, 0]
    variance = probability * (1 - probability)
    for covariate in (np.ones(500), probability - 0.5):
        assert abs(covariate @ (Y[:, 0] - probability)) < bound * (covariate**2 @ variance) ** 0.5
    # Of a count's interval, the interior covers at most the level, and the whole at least that.
    lower, upper = post.predict_interval(X, level=0.8, given=given)
    tolerance = bound * (0.8 * 0.2 / 500) ** 0.5
    assert (((lower < Y) & (upper > Y)).mean(0)[1:3] < 0.8 + tolerance).all()
    assert (((lower <= Y) & (upper >= Y)).mean(0)[1:3] > 0.8 - tolerance).all()
