"""The diagnostics of outputs of different families, with and without row factors."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from gmgig_ppl import GMGIG, StudentT, fit
from gmgig_ppl.diagnostics.loo import fit_single_task
from gmgig_ppl.diagnostics.mcmc_comparison import compare_with_mcmc
from gmgig_ppl.diagnostics.predictive_checks.residuals import compute_residuals
from gmgig_ppl.diagnostics.predictive_checks.runner import run_model_checks
from gmgig_ppl.inference.approximation import MCMCSamples
from tests.diagnostics.family_cases import (
    CUTPOINTS,
    DISPERSION,
    MIXED_FAMILIES,
    TRIALS,
    fit_mixed_outputs,
    fit_outputs,
    simulate_outputs,
)

pytestmark = pytest.mark.filterwarnings("ignore:More chains", "ignore:Found chain dimension")


def get_draw(inference_data, index):
    return {name: x.values[index] for name, x in inference_data.posterior.data_vars.items()}


def compute_cutpoints(gaps):
    positions = np.cumsum(np.insert(gaps, 0, 0, -1), -1)
    return positions - positions.mean(-1, keepdims=True)


def integrate_mixed_row(draw, x, y):
    """Return log p(y), and each log p(y[t] | the other cells), on a grid over two factors."""
    grid = np.linspace(-6, 6, 81)
    factors = np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2)
    log_weights = special.log_softmax(-(factors**2).sum(1) / 2)
    eta = (draw["W"] @ x + draw["mu"] + factors @ draw["Lambda"].T).T
    size = 1 / draw["dispersion"][0]
    cutpoints = np.r_[-np.inf, compute_cutpoints(draw["cutpoint_gaps"]), np.inf]
    grade = int(np.nan_to_num(y[3], nan=1))
    log_densities = np.array(
        [
            stats.norm.logpdf(y[0], eta[0], draw["residual_scale"][0]),
            stats.bernoulli.logpmf(y[1], special.expit(eta[1])),
            stats.nbinom.logpmf(y[2], size, size / (size + np.exp(eta[2]))),
            np.log(
                np.diff(special.expit(cutpoints[grade - 1 : grade + 1] - eta[3, :, None]))[:, 0]
            ),
            stats.binom.logpmf(y[4], TRIALS, special.expit(eta[4])),
            stats.poisson.logpmf(y[5], np.exp(eta[5])),
        ]
    )
    log_densities[np.isnan(y)] = 0
    log_joint = log_weights + log_densities.sum(0)
    total = special.logsumexp(log_joint)
    return total, total - special.logsumexp(log_joint - log_densities, 1)


@pytest.mark.slow
@pytest.mark.versions
def test_log_likelihood_integrates_out_the_factors():
    posterior, simulation = fit_mixed_outputs(2)
    by_row = posterior.to_arviz(num_draws=4)
    by_cell = posterior.to_arviz(num_draws=4, pointwise="cell")
    rows = by_row.log_likelihood["row"].values[:40]
    assert 3 not in rows
    draw = get_draw(by_row, (2, 0))
    X, Y = simulation.X[rows], simulation.Y[rows]
    expected = [integrate_mixed_row(draw, x, y) for x, y in zip(X, Y, strict=True)]
    expected_rows, expected_cells = map(np.array, zip(*expected, strict=True))
    # Expectation propagation is an approximation. A row's log density is about −8.
    assert_allclose(by_row.log_likelihood["Y"].values[2, 0, :40], expected_rows, atol=0.02)
    expected_cells = expected_cells[~np.isnan(Y)]
    actual_cells = by_cell.log_likelihood["Y"].values[2, 0, : len(expected_cells)]
    # It takes a cell's predictor to be Gaussian given the other cells, which is inaccurate in the
    # tails. The error must be negligible beside the standard error of a sum over cells.
    errors = actual_cells - expected_cells
    assert errors.std() < 0.05 * expected_cells.std()
    assert abs(errors.mean()) < 0.05 * stats.sem(expected_cells)


@pytest.mark.versions
def test_new_sites_have_labelled_dimensions():
    sites = fit_mixed_outputs(2)[0].to_arviz(num_draws=4, log_likelihood=False).posterior
    assert sites["Lambda"].dims[2:] == ("task", "factor")
    assert list(sites["factor"]) == ["factor 1", "factor 2"]
    assert list(sites["dispersion"]["dispersion_output"]) == ["count"]
    assert list(sites["residual_scale"]["residual_scale_output"]) == ["height"]
    assert list(sites["cutpoint_gaps"]["cutpoint_gaps_category"]) == ["grade: 2", "grade: 3"]


@pytest.fixture(scope="module")
def gaussian_fit():
    """Return a fit with one factor, frequency weights and an offset, and its data."""
    simulation = simulate_outputs(["gaussian"] * 4, 120, 1, seed=0)
    rng = np.random.default_rng(1)
    weights = rng.integers(1, 4, 120)
    offset = rng.normal(size=simulation.Y.shape)
    Y = simulation.Y + offset
    options = {"weights": weights, "weight_type": "frequency", "offset": offset}
    return fit_outputs("gaussian", simulation.X, Y, 1, **options), simulation.X, Y, weights, offset


def test_gaussian_log_likelihood_has_low_rank_plus_diagonal_covariance(gaussian_fit):
    posterior, X, Y, weights, offset = gaussian_fit
    inference_data = posterior.to_arviz(num_draws=4)
    draw = get_draw(inference_data, (1, 0))
    covariance = draw["Lambda"] @ draw["Lambda"].T + np.diag(draw["R"])
    expected = [
        stats.multivariate_normal(cov=covariance[mask][:, mask]).logpdf(residuals[mask])
        for residuals, mask in zip(
            Y - offset - X @ draw["W"].T - draw["mu"], ~np.isnan(Y), strict=True
        )
    ]
    assert_allclose(inference_data.log_likelihood["Y"].values[1, 0], weights * expected, rtol=1e-7)


@pytest.mark.slow
def test_predictive_groups_draw_new_factors(gaussian_fit):
    posterior, X, _, _, offset = gaussian_fit
    inference_data = posterior.to_arviz(
        num_draws=100, posterior_predictive=True, prior_predictive=True, pointwise="row"
    )
    assert "row_factors" not in inference_data.prior
    for group in ("posterior", "prior"):
        sites = {name: x.values for name, x in inference_data[group].data_vars.items()}
        Y = inference_data[f"{group}_predictive"]["Y"].values
        residuals = Y - offset - X @ sites["W"].mT - sites["mu"][..., None, :]
        covariance = sites["Lambda"] @ sites["Lambda"].mT + sites["R"][..., None] * np.eye(4)
        scores = np.linalg.solve(np.linalg.cholesky(covariance), residuals.mT).mT.reshape(-1, 4)
        assert_allclose(np.cov(scores.T), np.eye(4), atol=4 * (2 / len(scores)) ** 0.5)


def test_family_table_has_labelled_parameters_and_cutpoints():
    posterior, _ = fit_mixed_outputs(1)
    table = posterior.summary().family_parameters
    cutpoint_labels = [("cutpoint", "grade", category) for category in (1, 2, 3)]
    labels = [("residual_scale", "height", ""), ("dispersion", "count", ""), *cutpoint_labels]
    assert list(table.index) == labels
    draws = posterior.draws(1000)
    cutpoints = compute_cutpoints(draws["cutpoint_gaps"])
    samples = np.c_[draws["residual_scale"], draws["dispersion"], cutpoints]
    assert (abs(table["mean"] - samples.mean(0)) < 4 * table["sd"] / 1000**0.5).all()
    errors = table["mean"].iloc[1:] - [DISPERSION, *CUTPOINTS]
    assert (abs(errors) < 4 * table["sd"].iloc[1:]).all()
    assert "cutpoint" in repr(posterior.summary())


def test_summary_of_mixed_outputs_includes_the_factors():
    posterior, _ = fit_mixed_outputs(2)
    summary = posterior.summary()
    components = summary.variance_components
    draws = posterior.draws(1000)
    factor_variances = (draws["Lambda"] ** 2).sum(-1)
    assert list(components.loc["residual"].index) == ["height"]
    for name, variances in [
        ("row factors", factor_variances),
        ("residual", factor_variances[:, :1] + draws["residual_scale"] ** 2),
    ]:
        sds = variances**0.5
        assert (abs(components.loc[name, "mean"] - sds.mean(0)) < 4 * sds.std(0) / 500**0.5).all()
    assert list(summary.tasks["family"]) == list(MIXED_FAMILIES.values())
    mean, sd = components.loc[("residual", "height"), ["mean", "sd"]]
    assert_allclose(summary.tasks["residual scale"], [mean, *[np.nan] * 5], atol=sd / 4)
    pairs = summary.pairs["residual correlation"]
    assert len(pairs)
    assert_allclose(pairs, [posterior.residual_correlation.loc[pair] for pair in pairs.index])


def test_long_form_has_one_dof_for_its_output():
    simulation = simulate_outputs(["student_t"], 200, 0, seed=0)
    frame = pd.DataFrame(
        {"x": simulation.X[:, 0], "y": simulation.Y[:, 0], "g": np.arange(200) % 4}
    )
    posterior = fit(GMGIG(likelihood=StudentT(dof=None)), "y ~ x", data=frame, task="g")
    assert list(posterior.summary().family_parameters.index) == [("dof", "y", "")]
    assert "residual" in posterior.summary().variance_components.index
    assert list(posterior.to_arviz(log_likelihood=False).posterior["dof_output"]) == ["y"]


@pytest.mark.slow
def test_sharing_fits_each_output_alone_with_its_own_family():
    posterior, simulation = fit_mixed_outputs(1)
    table = posterior.sharing()
    assert table["pooled"].isna().all()
    for index, (output, family) in enumerate(MIXED_FAMILIES.items()):
        y = simulation.Y[:, index]
        expected = fit_outputs(family, simulation.X, y, 0, task=0).sharing()["alone"].iloc[0]
        assert_allclose(table.loc[output, "alone"], expected, rtol=1e-4)


def test_single_task_fit_keeps_the_categories_that_its_rows_lack():
    result = fit_mixed_outputs(1)[0].result
    rows = list(result.dataset.observations.iter_tasks(6))[3]
    moments = fit_single_task(result, rows.take(rows.Y == 2), task=3)
    assert moments.fitted.model.responses.levels == ((1, 2, 3, 4),)


def test_residuals_of_each_family_are_standard_normal_given_the_factors():
    result = fit_mixed_outputs(2)[0].result
    families = compute_residuals(result, result.dataset.observations, seed=0)
    assert [residuals.cells.task_labels for residuals in families] == [(x,) for x in MIXED_FAMILIES]
    for residuals in families:
        for z in (residuals.z[0], residuals.with_factors.z[0]):
            assert abs(z.mean()) < 4 / len(z) ** 0.5
            assert abs(z.var() - 1) < 4 * (2 / len(z)) ** 0.5
    assert not run_model_checks(result, result.dataset.observations, seed=0).has_failures


def check_outputs(likelihood, simulation, rank):
    result = fit_outputs(likelihood, simulation.X, simulation.Y, rank).result
    return run_model_checks(result, result.dataset.observations, seed=0)


def test_overdispersed_output_among_mixed_families_is_named():
    simulation = simulate_outputs(["gaussian", "negative_binomial", "poisson"], 200, 0, seed=0)
    report = check_outputs(["gaussian", "poisson", "poisson"], simulation, 0)
    line = next(line for line in report.message.splitlines() if "for overdispersion" in line)
    assert "in task 1." in line
    assert "'negative_binomial' in likelihood=" in line
    likelihood = ["gaussian", "negative_binomial", "poisson"]
    assert not check_outputs(likelihood, simulation, 0).has_failures


@pytest.mark.parametrize(
    ("name", "compute_term"),
    [
        ("nonlinearity", lambda X: 0.5 * (X[:, :1] ** 2 - 1)),
        ("serial correlation", lambda X: np.sin(np.arange(len(X)) / 5)[:, None]),
    ],
)
def test_fault_is_detected_although_a_factor_absorbs_it(name, compute_term):
    simulation = simulate_outputs(["poisson"] * 8, 150, 0, 0, compute_term)
    assert not check_outputs("poisson", simulation, 1).table.loc[name, "passed"]


def test_comparison_ignores_rotations_and_detects_changed_parameters():
    result = fit_mixed_outputs(2)[0].result
    samples = result.approximation.sample(400, seed=0)
    approximation = replace(result.approximation, theta=samples["theta"].mean((0, 1)))
    fields = ("design", "index", "theta", "covariances", "site_means", "residual_dof")

    def replace_samples(**changes):
        values = (getattr(approximation, name) for name in fields)
        return replace(result, approximation=MCMCSamples(*values, samples | changes))

    def compute_shifts(**changes):
        table = compare_with_mcmc(replace_samples(**changes), replace_samples(), None, seed=0)
        return table["largest shift"]

    rotation = stats.ortho_group.rvs(2, random_state=0)
    assert_allclose(compute_shifts(Lambda=samples["Lambda"] @ rotation), 0, atol=1e-9)
    flipped = samples["Lambda"] * np.array([1, 1, -1, 1, 1, 1])[:, None]
    shifts = compute_shifts(Lambda=flipped, dispersion=2 * samples["dispersion"])
    assert_array_equal(shifts.index[shifts > 1e-9], ["residual correlations", "log dispersions"])
    assert_allclose(shifts["log dispersions"], np.log(2) / np.log(samples["dispersion"]).std())
