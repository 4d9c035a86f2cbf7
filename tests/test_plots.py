"""Each plot draws the posterior's values, and handles arbitrary labels."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from gmgig_ppl import GMGIG, fit, plots
from tests.diagnostics.family_cases import (
    MIXED_FAMILIES,
    TRIALS,
    build_mixed_frames,
    fit_mixed_outputs,
    fit_outputs,
)

plt.switch_backend("agg")

# "$x^$" is invalid mathtext, and matplotlib omits legend labels that start with an underscore.
TASKS = ["_a", "$x^$", "c", "d"]
FEATURES = ["weak", "$y^$", "none"]
# Tasks with the same sign have equal coefficients and positively correlated residuals.
TASK_SIGNS = np.array([1, -1, 1, -1])
LONG_FORM_TASK_COUNT = 139
WIDE_MODEL = GMGIG.paper(
    rank=1, task_cov=dist.InverseWishart(6.0, np.eye(4)), sigma=1.0, mean_field=False
)
LONG_MODEL = GMGIG.paper(rank=2, task_cov=0.1, residual_cov=1.0, mean_field=False)


def make_wide_frames(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    residuals = rng.normal(size=(row_count, 1)) * TASK_SIGNS + 0.7 * rng.normal(size=(row_count, 4))
    Y = np.outer(X @ [1, 5, 0], TASK_SIGNS) + residuals
    return pd.DataFrame(X, columns=FEATURES), pd.DataFrame(Y, columns=TASKS)


@pytest.fixture(scope="module")
def posterior():
    return fit(WIDE_MODEL, *make_wide_frames(200, 0))


@pytest.fixture(scope="module")
def mcmc_comparison(posterior):
    return posterior.check(num_samples=200, num_warmup=50, num_chains=1, progress=False)


@pytest.fixture(scope="module")
def long_data():
    """Return X, y and task. Task 0 has one row, so it has no least-squares fit."""
    rng = np.random.default_rng(0)
    row_counts = np.r_[1, rng.integers(6, 30, LONG_FORM_TASK_COUNT - 1)]
    task = np.repeat(np.arange(LONG_FORM_TASK_COUNT), row_counts)
    X = rng.normal(size=(len(task), 3))
    W = rng.normal(size=(LONG_FORM_TASK_COUNT, 2)) @ np.array([[2, 0, 1], [0, 1, 1]])
    return X, rng.normal((X * W[task]).sum(1)), task


@pytest.fixture(scope="module")
def long_posterior(long_data):
    X, y, task = long_data
    return fit(LONG_MODEL, X, y, task=task)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def get_label_texts(labels):
    return [label.get_text() for label in labels]


def get_scatter_points(ax, collection_index=0):
    return np.asarray(ax.collections[collection_index].get_offsets())


def get_errorbar_centers(ax):
    """Return (x, y) of the first errorbar series."""
    return ax.containers[0].lines[0].get_data()


@pytest.mark.parametrize("name", plots.__all__)
def test_plot_draws_special_labels_on_given_axes(name, posterior, request):
    arguments = [posterior]
    if name == "fast_against_exact":
        arguments = [request.getfixturevalue("mcmc_comparison")]
    elif name == "ordination":
        arguments = [fit_mixed_outputs(2)[0]]
    elif name == "calibration":
        arguments += make_wide_frames(9, 1)
    figure, ax = plt.subplots()
    assert getattr(plots, name)(*arguments, ax=ax) is ax
    assert ax.has_data()
    assert plt.get_fignums() == [figure.number]
    figure.canvas.draw()


@pytest.mark.parametrize("name", ["task_correlation", "residual_correlation"])
def test_correlation_matrix_is_clustered_with_matching_labels(name, posterior):
    ax = getattr(plots, name)(posterior)
    labels = get_label_texts(ax.get_yticklabels())
    assert get_label_texts(ax.get_xticklabels()) == labels
    assert set(labels[:2]) in ({"_a", "c"}, {"$x^$", "d"})
    assert_allclose(ax.images[0].get_array(), getattr(posterior, name).loc[labels, labels])
    assert ax.images[0].get_clim() == (-1, 1)


def test_tick_labels_of_many_tasks_do_not_overlap(long_posterior):
    ax = plots.task_correlation(long_posterior)
    ax.figure.canvas.draw()
    tick_indices = ax.get_yticks().astype(int)
    tasks = [int(text) for text in get_label_texts(ax.get_yticklabels())]
    plotted = ax.images[0].get_array()[np.ix_(tick_indices, tick_indices)]
    assert_allclose(plotted, long_posterior.task_correlation[np.ix_(tasks, tasks)])
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        bounding_boxes = [label.get_window_extent() for label in labels]
        assert all(box.count_overlaps(bounding_boxes) == 1 for box in bounding_boxes)


def test_coefficients_plot_draws_intervals_at_level(posterior):
    features = ["weak", "none"]
    ax = plots.coefficients(posterior, features=features, level=0.8)
    assert get_label_texts(ax.get_yticklabels()) == features
    assert get_label_texts(ax.get_legend().get_texts()) == TASKS
    for task, errorbars in zip(TASKS, ax.containers, strict=True):
        mean = posterior.coef.loc[task, features]
        sd = posterior.coef_sd.loc[task, features]
        endpoints = np.array(errorbars.lines[2][0].get_segments())
        assert_allclose(endpoints[..., 0].T, norm.interval(0.8, mean, sd))
        assert_array_equal(endpoints[:, 0, 1].round(), [0, 1])


def test_standardized_coefficients_are_in_standard_deviations(posterior):
    X, Y = make_wide_frames(200, 0)
    plotted, _ = get_errorbar_centers(plots.coefficients(posterior, standardized=True))
    assert_allclose(plotted, posterior.coef.iloc[0] * X.std() / Y["_a"].std())


def test_coefficients_of_many_tasks_are_sorted_within_feature(long_posterior):
    x, y = get_errorbar_centers(plots.coefficients(long_posterior, features=1))
    assert_allclose(x[np.argsort(y)], np.sort(long_posterior.coef[:, 1]))


def test_shrinkage_compares_with_per_task_least_squares(long_posterior, long_data):
    X, y, task = long_data
    design = np.c_[X, np.ones(len(X))]
    least_squares = [
        np.linalg.lstsq(design[task == label], y[task == label])[0][1]
        for label in range(1, LONG_FORM_TASK_COUNT)
    ]
    ax = plots.shrinkage(long_posterior, feature=1)
    assert_allclose(get_scatter_points(ax), np.c_[least_squares, long_posterior.coef[1:, 1]])
    assert "138 of 139" in ax.get_title()


def test_shrinkage_defaults_to_feature_with_largest_z_score(posterior):
    assert_allclose(get_scatter_points(plots.shrinkage(posterior))[:, 1], posterior.coef["$y^$"])


def test_two_latent_directions_reproduce_task_correlation(long_posterior):
    points = get_scatter_points(plots.latent_tasks(long_posterior))
    pairs = np.triu_indices(LONG_FORM_TASK_COUNT, 1)
    assert_allclose((points @ points.T)[pairs], long_posterior.task_correlation[pairs], atol=1e-8)


@pytest.mark.parametrize("rank", [0, 1])
def test_latent_tasks_separates_opposite_tasks_below_rank_two(rank):
    ax = plots.latent_tasks(fit(WIDE_MODEL.replace(rank=rank), *make_wide_frames(200, 0)))
    assert ("V" in ax.get_title().split()) == bool(rank)
    if rank:
        labels = get_label_texts(ax.get_yticklabels())
        coordinates = dict(zip(labels, get_scatter_points(ax)[:, 0], strict=True))
    else:
        coordinates = {text.get_text(): text.xy[0] for text in ax.texts}
    assert abs(np.sign([coordinates[task] for task in TASKS]) @ TASK_SIGNS) == 4


def test_elbo_plot_draws_every_iteration(posterior):
    assert_array_equal(plots.elbo(posterior).lines[0].get_ydata(), posterior.elbo)


def test_fast_against_exact_is_in_units_of_exact_sd(posterior, mcmc_comparison):
    exact = mcmc_comparison.exact
    ax = plots.fast_against_exact(mcmc_comparison)
    mean_error = (posterior.coef - exact.coef) / exact.coef_sd
    sd_ratio = posterior.coef_sd / exact.coef_sd
    assert_allclose(get_scatter_points(ax), np.c_[np.ravel(mean_error), np.ravel(sd_ratio)])
    assert len(get_scatter_points(ax, 1)) == len(TASKS)


def test_calibration_matches_columns_by_name_and_skips_missing_entries(posterior):
    X, Y = make_wide_frames(1000, 1)
    Y.iloc[::2, 0] = np.nan
    levels, coverage = get_errorbar_centers(plots.calibration(posterior, X, Y[TASKS[::-1]]))
    assert_allclose(coverage.astype(float), levels.astype(float), atol=0.05)
    _, coverage = get_errorbar_centers(plots.calibration(posterior, X, Y + 20))
    assert not coverage.any()


def test_bernoulli_calibration_bins_predicted_probabilities(long_data):
    X, y, task = long_data
    selected = task < 20
    X = X[selected]
    y = y[selected] > 0
    task = task[selected]
    model = LONG_MODEL.replace(likelihood="bernoulli", rank=0, task_cov=1.0)
    posterior = fit(model, X, y, task=task)
    predicted, observed = get_errorbar_centers(plots.calibration(posterior, X, y, task))
    probabilities = posterior.predict(X, task)
    first_bin = np.array_split(np.argsort(probabilities), 10)[0]
    assert predicted[0] == pytest.approx(probabilities[first_bin].mean())
    assert observed[0] == pytest.approx(y[first_bin].mean())
    assert observed[-1] > 0.8


def test_plots_reject_invalid_arguments(posterior):
    with pytest.raises(ValueError, match="'wek'"):
        plots.coefficients(posterior, features="wek")
    with pytest.raises(ValueError, match="level"):
        plots.coefficients(posterior, level=90)
    with pytest.raises(TypeError, match=r"check\(\)"):
        plots.fast_against_exact(posterior)


@pytest.mark.parametrize("rank", [1, 2])
def test_ordination_preserves_the_products_of_factors_and_loadings(rank):
    posterior, simulation = fit_mixed_outputs(rank)
    is_used = ~np.isnan(simulation.Y).all(1)
    ax = plots.ordination(posterior)
    ax.figure.canvas.draw()
    scatter, quiver = ax.collections
    points = scatter.get_offsets().data[:, :rank]
    arrows = np.c_[quiver.U, quiver.V][:, :rank]
    factors = np.asarray(posterior.row_factors(*build_mixed_frames(simulation), trials=TRIALS))[
        is_used
    ]
    ratios = points @ arrows.T / (factors @ posterior.loadings.to_numpy().T)
    assert_allclose(ratios / ratios[0], 1, rtol=1e-6)
    assert {text.get_text() for text in ax.texts} == set(MIXED_FAMILIES)

    # On the upper scale, the arrows' inner products are the residual correlations.
    scale = ax.get_xlim()[1] / ax.child_axes[0].get_xlim()[1]
    upper = np.triu_indices(len(arrows), 1)
    products = arrows @ arrows.T / scale**2
    assert_allclose(products[upper], posterior.residual_correlation.to_numpy()[upper])
    assert_allclose(np.triu(arrows.T @ arrows, 1), 0, atol=1e-9)


def test_ordination_colors_rows_by_category_or_number():
    posterior, simulation = fit_mixed_outputs(2)
    is_used = ~np.isnan(simulation.Y).all(1)
    categories = np.resize(np.array(["_a", "$x^$", None]), len(is_used))
    ax = plots.ordination(posterior, color=categories)
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$x^$", "_a"]
    counts = [len(points.get_offsets()) for points in ax.collections[:3]]
    assert counts == [(categories[is_used] == value).sum() for value in (None, "$x^$", "_a")]
    ax = plots.ordination(posterior, color=simulation.X[:, 0])
    assert_array_equal(ax.collections[0].get_array(), simulation.X[is_used, 0])
    with pytest.raises(ValueError, match="each of the 300 training rows"):
        plots.ordination(posterior, color=[1, 2])
    with pytest.raises(ValueError, match="at most 10 distinct"):
        plots.ordination(posterior, color=simulation.X[:, 0].astype(str))


def test_ordination_requires_row_factors(posterior):
    with pytest.raises(ValueError, match="residual_rank"):
        plots.ordination(posterior)


def test_calibration_has_a_curve_for_each_family_that_is_not_given():
    posterior, simulation = fit_mixed_outputs(1)
    X, Y = (frame[:60] for frame in build_mixed_frames(simulation))
    given = Y[["height", "visits"]]
    ax = plots.calibration(posterior, X, Y, given=given, trials=TRIALS)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["bernoulli", "negative_binomial", "ordinal", "binomial"]
    lower, upper = posterior.predict_interval(X, given=given, trials=TRIALS)
    coverage = ((lower <= Y) & (upper >= Y)).sum() / Y.count()
    assert_allclose([curve[0].get_ydata()[-2] for curve in ax.containers[1:]], coverage.iloc[2:5])
    with pytest.raises(ValueError, match="other than those in given"):
        plots.calibration(posterior, X, Y, given=Y, trials=TRIALS)


def test_shrinkage_fits_each_output_alone_with_its_own_family():
    posterior, simulation = fit_mixed_outputs(1)
    separate = plots.shrinkage(posterior, feature="x").collections[0].get_offsets()[:, 0]
    X = simulation.X
    Y = simulation.Y
    is_observed = ~np.isnan(Y[:, 0])
    design = np.c_[X, np.ones(len(X))][is_observed]
    assert_allclose(separate[0], np.linalg.lstsq(design, Y[is_observed, 0])[0][0])
    assert_allclose(separate[3], fit_outputs("ordinal", X, Y[:, 3], 0, task=0).coef[0, 0], 1e-4)
