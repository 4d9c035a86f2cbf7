"""Predictions given other cells of a row, against quadrature and dense Gaussian algebra."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from gmgig_ppl import GMGIG, StudentT, fit
from gmgig_ppl.model.families import parse_family
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.prediction.cells import PredictiveCells
from gmgig_ppl.prediction.row_factors import RowFactorPosterior
from tests.factor_data import hide_cells, simulate_factor_data

FAMILIES = ["bernoulli", "poisson", "negative_binomial", "gaussian", "binomial"]
SITES = {"dispersion": np.array([0.4]), "residual_scale": np.array([0.7])}


def compute_scipy_log_densities(y, eta):
    return [
        stats.bernoulli.logpmf(y[0], special.expit(eta[0])),
        stats.poisson.logpmf(y[1], np.exp(eta[1])),
        stats.nbinom.logpmf(y[2], 2.5, 1 / (1 + 0.4 * np.exp(eta[2]))),
        stats.norm.logpdf(y[3], eta[3], 0.7),
        stats.binom.logpmf(y[4], 8, special.expit(eta[4])),
    ]


def build_cells(mean, variance):
    responses = ResponseModel.from_spec(parse_family(FAMILIES), tuple(range(5)), None)
    families = responses.bind(SITES, np.ones(5), np.full(mean.shape, 8.0))
    return PredictiveCells(families, mean, np.full(mean.shape, variance), np.full(5, np.inf))


def test_row_density_and_factor_moments_match_quadrature():
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(5, 2))
    Y = np.array([[1, 0, 3, 0.5, 8], [0, 400, 0, -1.0, 2], [1, np.nan, np.nan, np.nan, 0]])
    mean = rng.normal(size=Y.shape) + np.array([[0], [1], [0]]) * (np.arange(5) == 1) * 5
    mask = ~np.isnan(Y)
    posterior = RowFactorPosterior.from_responses(build_cells(mean, 0.0), loadings, Y, mask)

    axis = np.linspace(-6, 6, 601)
    grid = np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
    log_prior = stats.norm.logpdf(grid).sum(0) + 2 * np.log(axis[1] - axis[0])
    for row, y in enumerate(Y):
        terms = np.array(compute_scipy_log_densities(y, mean[row, :, None] + loadings @ grid))
        log_joint = log_prior + terms[mask[row]].sum(0)
        weights = special.softmax(log_joint)
        log_density = special.logsumexp(log_joint)
        assert_allclose(posterior.compute_log_density()[row], log_density, atol=0.02)
        assert_allclose(posterior.factors.mean[row], grid @ weights, atol=0.02)
        assert_allclose(
            posterior.factors.covariance[row], np.cov(grid, aweights=weights), atol=0.03
        )
        without_first = special.logsumexp(log_joint - terms[0])
        assert_allclose(
            posterior.cell_log_densities[row, 0], log_density - without_first, atol=0.02
        )


@pytest.mark.parametrize("probability", [0.05, 0.5, 0.95])
def test_count_quantiles_invert_mixture_distribution_function(probability):
    cells = build_cells(np.array([[0.3, 4.0, 2.0, 0.0, -0.5]]), 0.3)
    cells = replace(cells, variance=cells.variance / 3, factor_variance=np.full(5, 0.2))
    quantiles = cells.map_predictives(lambda x: x.compute_quantile(probability))[0]
    scores = special.ndtri((np.arange(2000) + 0.5) / 2000)
    eta = cells.mean[0, :, None, None] + 0.3**0.5 * scores
    counts = np.arange(400)[:, None]
    probabilities = np.exp(compute_scipy_log_densities([counts] * 5, eta)).mean(-1)
    for output in (0, 1, 2, 4):
        assert quantiles[output] == np.searchsorted(probabilities[output].cumsum(), probability)


def test_density_of_large_count_matches_log_normal_limit():
    cells = build_cells(np.full((1, 5), 6.0), 2.25)
    Y = np.array([[0, 8100, 0, 0, 0]])
    expected = stats.lognorm.logpdf(8100, 1.5, scale=np.exp(6))
    assert_allclose(cells.compute_log_density(Y, Y >= 0)[0, 1], expected, atol=1e-3)


def test_quantiles_with_learned_dof_match_simulation():
    responses = ResponseModel.from_spec(StudentT(dof=None), (0, 1), None)
    dof = np.array([2.0, 10.0])
    families = responses.bind({"dof": dof}, np.array([1.0, 0.3]))
    cells = PredictiveCells(families, np.ones((1, 2)), np.full((1, 2), 0.25), np.full(2, np.inf))
    rng = np.random.default_rng(0)
    samples = rng.normal(1, 0.5, (100_000, 2)) + rng.standard_t(dof, (100_000, 2)) * [1.0, 0.3]
    coverage = (samples < cells.map_predictives(lambda x: x.compute_quantile(0.05))).mean(0)
    assert_allclose(coverage, 0.05, atol=4 * (0.05 * 0.95 / 100_000) ** 0.5)


@pytest.mark.parametrize("options", [{"residual_cov": "full"}, {"residual_rank": 2}], ids=str)
def test_gaussian_conditionals_match_dense_algebra(options):
    data = simulate_factor_data(["gaussian"] * 6, 3000, 2)
    post = fit(GMGIG(**options), data.X, data.Y, progress=False)
    X = data.X[:4]
    Y = data.Y[:4]
    given = np.where(np.arange(6) < 2, np.nan, Y)
    sds = post.predict_std(X).mean(0)
    covariance = post.residual_correlation * sds * sds[:, None]
    gain = covariance[:2, 2:] @ np.linalg.inv(covariance[2:, 2:])
    mean = post.predict(X)[:, :2] + (Y - post.predict(X))[:, 2:] @ gain.T
    normal = stats.multivariate_normal(cov=covariance[:2, :2] - gain @ covariance[2:, :2])
    expected_sds = np.tile(normal.cov.diagonal() ** 0.5, (4, 1))

    assert_allclose(post.predict(X, given=given), np.c_[mean, Y[:, 2:]], atol=0.01)
    assert_allclose(
        post.predict_std(X, given=given), np.c_[expected_sds, np.zeros((4, 4))], rtol=0.01
    )
    _, upper = post.predict_interval(X, level=0.9, given=given)
    assert_allclose(upper, np.c_[mean + stats.norm.ppf(0.95) * expected_sds, Y[:, 2:]], atol=0.02)
    assert_allclose(post.log_density(X, Y, given=given), normal.logpdf(Y[:, :2] - mean), atol=0.03)


@pytest.fixture(scope="module")
def label_fit():
    data = simulate_factor_data(["bernoulli"] * 4, 400, 1, loading_sd=2.0)
    return data, fit(GMGIG(likelihood="bernoulli", residual_rank=1), data.X, data.Y, progress=False)


def test_joint_density_of_labels_sums_to_one_and_has_predicted_marginals(label_fit):
    data, post = label_fit
    patterns = np.array(list(np.ndindex(2, 2, 2, 2)), float)
    X = data.X[:1].repeat(16, 0)
    probabilities = np.exp(post.log_density(X, patterns))
    assert_allclose(probabilities.sum(), 1, atol=0.01)
    assert_allclose(probabilities @ patterns, post.predict(X)[0], atol=0.01)


def test_conditional_prediction_is_independent_of_other_rows(label_fit):
    data, post = label_fit
    given = hide_cells(data.Y, 0.5)
    given[1] = np.nan
    predictions = post.predict(data.X, given=given)
    assert_allclose(post.predict(data.X[:3], given=given[:3]), predictions[:3], rtol=1e-10)
    assert_allclose(predictions[1], post.predict(data.X)[1])
    assert_array_equal(post.row_factors(data.X, given)[1], 0)
    assert post.predict(data.X[:0], given=given[:0]).shape == (0, 4)


def test_log_density_rejects_given_that_contradicts_responses(label_fit):
    data, post = label_fit
    with pytest.raises(ValueError, match="in the same cell of row 0"):
        post.log_density(data.X, data.Y, given=1 - data.Y)
