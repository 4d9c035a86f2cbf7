"""Plots of a posterior. Each function draws on `ax` or on a new figure, and returns the axes."""

from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.patches import Rectangle
from scipy.special import ndtri

from gmgig_ppl import plot_helpers
from gmgig_ppl.api.incremental import get_training_data
from gmgig_ppl.api.posterior import Posterior
from gmgig_ppl.api.prediction_request import PredictionRequest
from gmgig_ppl.backend import Array
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.frames import DataInput
from gmgig_ppl.data.labels import locate_features
from gmgig_ppl.data.validation import validate_interval_level
from gmgig_ppl.diagnostics.loo import fit_single_task
from gmgig_ppl.diagnostics.mcmc_comparison import MAX_SHIFT, SD_RATIO_RANGE, MCMCComparison
from gmgig_ppl.diagnostics.sampled_factors import standardize_loadings
from gmgig_ppl.model.extra_predictor import add_to_offset
from gmgig_ppl.plot_helpers import MAX_LABELLED_TASKS, REFERENCE_LINE_STYLE, prepare_axes
from gmgig_ppl.prediction.predictor import Predictor

__all__ = [
    "calibration",
    "coefficients",
    "elbo",
    "fast_against_exact",
    "latent_tasks",
    "ordination",
    "residual_correlation",
    "shrinkage",
    "task_correlation",
]

_DEFAULT_FEATURE_COUNT = 12
_CALIBRATION_BIN_COUNT = 10
_CALIBRATION_LEVELS = np.r_[1:10, 9.5] / 10
_MIN_SINGULAR_VALUE = 1e-3


def task_correlation(post: Posterior, ax: Axes | None = None) -> Axes:
    """Plot `post.task_correlation` as a heat map, with similar tasks adjacent.

    Args:
        post: The posterior.
        ax: The axes to draw on. By default those of a new figure.
    """
    ax = prepare_axes(ax, "Task correlation")
    return plot_helpers.draw_correlation_matrix(ax, np.asarray(post.task_correlation), post.tasks)


def residual_correlation(post: Posterior, ax: Axes | None = None) -> Axes:
    """Plot `post.residual_correlation` as a heat map, with similar tasks adjacent.

    Args:
        post: The posterior.
        ax: The axes to draw on. By default those of a new figure.
    """
    ax = prepare_axes(ax, "Residual correlation")
    correlation = np.asarray(post.residual_correlation)
    return plot_helpers.draw_correlation_matrix(ax, correlation, post.tasks)


def coefficients(
    post: Posterior,
    ax: Axes | None = None,
    *,
    features: Hashable | Sequence[Hashable] | None = None,
    level: float = 0.9,
    standardized: bool = False,
) -> Axes:
    """Plot posterior means and intervals, with one band per feature and one line per task.

    If the tasks are groups, a shaded range shows the interval of the population mean.

    Args:
        post: The posterior.
        ax: The axes to draw on. By default those of a new figure.
        features: Names or indices. By default the 12 that are farthest from 0 in posterior SDs.
        level: The probability of each interval.
        standardized: Whether to plot the change of the output, in its SDs if it has a scale, per
            SD of the feature.
    """
    level = validate_interval_level(level)
    if features is None:
        selected = np.sort(_rank_features(post)[:_DEFAULT_FEATURE_COUNT])
    else:
        selected = _locate_features(post, features)
    scale = _compute_coefficient_scale(post) if standardized else np.ones((1, 1))
    mean = (np.asarray(post.coef) / scale)[:, selected]
    half_width = ndtri((1 + level) / 2) * (np.asarray(post.coef_sd) / scale)[:, selected]
    title = f"Coefficients with {100 * level:g}% intervals"
    if len(selected) < len(post.features):
        title += f" ({len(selected)} of {len(post.features)} features)"
    ax = prepare_axes(ax, title)

    # Colors cannot distinguish many tasks, so each band then sorts them by value.
    d = len(mean)
    ranks = np.arange(d)[:, None] if d <= MAX_LABELLED_TASKS else mean.argsort(0).argsort(0)
    y = np.arange(len(selected)) + 0.8 * ((ranks + 0.5) / d - 0.5)
    handles: list[Artist | Container] = []
    labels: list[Hashable] = []
    if d <= MAX_LABELLED_TASKS:
        handles += [ax.errorbar(mean[t], y[t], xerr=half_width[t], fmt="o", ms=4) for t in range(d)]
        labels += post.tasks
    else:
        ax.errorbar(
            mean.ravel(), y.ravel(), xerr=half_width.ravel(), fmt=".", ms=2, ecolor="#bcd6ea"
        )
        plot_helpers.label_intervals(ax, post.tasks, mean + half_width, y)
    # Outputs in different units have no population that could share an axis with them.
    if post.result.model.has_population and d > 1:
        first = int(not post.result.model.intercept_term.is_absent)
        table = post.summary(level).population.to_numpy()[first : first + len(post.features)]
        population = table / scale[:1].T
        handles.append(plot_helpers.draw_population(ax, *population[selected][:, [0, 2, 3]].T))
        labels.append("population")
    if handles:
        plot_helpers.add_legend(ax, handles, labels, outside=True)
    ax.axvline(0, **REFERENCE_LINE_STYLE)
    for band in range(1, len(selected), 2):
        ax.axhspan(band - 0.5, band + 0.5, color="0.95", zorder=-1)
    plot_helpers.set_tick_labels(ax.yaxis, [post.features[index] for index in selected])
    ax.set_ylim(len(selected) - 0.5, -0.5)
    ax.set_xlabel("standardized coefficient" if standardized else "coefficient")
    return ax


def shrinkage(
    post: Posterior,
    ax: Axes | None = None,
    *,
    feature: Hashable | None = None,
    data: object | None = None,
) -> Axes:
    """Plot one feature's coefficient in each task against that of a fit to the task alone.

    The separate fit is least squares or, for other likelihoods, the default model. If least squares
    has many solutions, it is the one nearest to the joint fit. Tasks in which the feature is
    constant are omitted.

    Args:
        post: The posterior.
        ax: The axes to draw on. By default those of a new figure.
        feature: A name or an index. By default the one that is farthest from 0 in posterior SDs.
        data: The training data, if the posterior does not hold its rows.
    """
    candidates = _rank_features(post) if feature is None else _locate_features(post, [feature])
    separate_coef = _fit_tasks_separately(post, data)
    index = candidates[np.isfinite(separate_coef[:, candidates]).any(0).argmax()]
    separate = separate_coef[:, index]
    joint = np.asarray(post.coef)[: len(separate), index]
    is_defined = np.isfinite(separate)
    if not is_defined.any():
        raise ValueError(
            f"feature={post.features[index]!r} is constant within every task. Pass another feature."
        )
    title = f"Shrinkage of {post.features[index]}"
    if not is_defined.all():
        title += f" ({is_defined.sum()} of {len(is_defined)} tasks)"
    ax = prepare_axes(ax, title)
    weights = post.result.task_weights[is_defined]
    colors = weights if np.ptp(weights) else None
    points = ax.scatter(separate[is_defined], joint[is_defined], s=20, c=colors)
    if colors is not None:
        ax.figure.colorbar(points, ax=ax, label="rows")
    plot_helpers.label_points(ax, post.tasks, separate, joint)
    limits = np.sort(np.r_[separate[is_defined], joint[is_defined]])[[0, -1]]
    plot_helpers.add_legend(ax, ax.plot(limits, limits, **REFERENCE_LINE_STYLE), ["no shrinkage"])
    ax.set(xlabel="fitted alone", ylabel="fitted together")
    return ax


def latent_tasks(post: Posterior, ax: Axes | None = None) -> Axes:
    """Plot the tasks along the two principal directions of V, in units of each task's prior SD.

    With one direction, the tasks are ranked along it. With none, as at rank 0, the directions are
    the principal components of the standardized coefficients, and the title says so.

    Args:
        post: The posterior.
        ax: The axes to draw on. By default those of a new figure.
    """
    moments = post.result.moments.fitted
    tasks = post.tasks[: moments.task_count]
    # Only VVᵀ is identified, so the mean of a sampler's V is not meaningful.
    factor, _ = moments.approximation.compute_loading_moments(moments.model.shrunk_term.kappa2)
    points = _compute_principal_scores(factor / moments.task_covariance.diagonal()[:, None] ** 0.5)
    title = "Tasks in the space of V"
    if not points.size:
        W = (np.asarray(post.coef) / _compute_coefficient_scale(post))[: len(tasks)]
        points = _compute_principal_scores(W - W.mean(0))
        title = "No low-rank term: the coefficients' components"
    ax = prepare_axes(ax, title)
    x = points[:, 0] if points.size else np.zeros(len(tasks))
    ax.axvline(0, **REFERENCE_LINE_STYLE)
    ax.set_xlabel("first direction")
    if points.shape[1] < 2:
        ax.scatter(np.sort(x), np.arange(len(x)), s=20)
        plot_helpers.set_tick_labels(ax.yaxis, [tasks[index] for index in np.argsort(x)])
        return ax
    ax.scatter(x, points[:, 1], s=20)
    plot_helpers.label_points(ax, tasks, x, points[:, 1])
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    ax.set_ylabel("second direction")
    ax.set_aspect("equal", "datalim")
    return ax


def ordination(
    post: Posterior,
    ax: Axes | None = None,
    *,
    color: DataInput | None = None,
    data: object | None = None,
) -> Axes:
    """Plot the training rows' factors as points, and the outputs' loadings as arrows.

    The axes are the two principal axes of the loadings. An arrow, on the upper and right scales, is
    the correlation of an output's link-scale residual with each axis. With one factor, the vertical
    axis is the row's position. Rows without an observed cell are omitted.

    Args:
        post: A posterior with row factors.
        ax: The axes to draw on. By default those of a new figure.
        color: One value per training row, in their order. Up to 10 distinct values get a legend,
            and more must be numbers, which get a color bar.
        data: The training data, if the posterior does not hold its rows.
    """
    result = post.result
    if not result.model.residual_rank:
        raise ValueError(
            "The ordination plot needs row factors, but the model has residual_rank=0. Fit "
            "GMGIG(residual_rank=2) to several outputs."
        )
    observations = get_training_data(result, data).require_observations("The ordination plot")
    positions = np.flatnonzero(observations.used_row_mask)
    codes = None
    labels: list[Hashable] = []
    if color is not None:
        codes, labels = plot_helpers.encode_colors(color, observations.row_count)
        codes = codes[positions]
    factors = Predictor(result.fitted_moments, observations.take(positions)).predict_row_factors()
    loadings = np.asarray(standardize_loadings(result.fitted_moments))
    _, singular_values, rotation = np.linalg.svd(loadings, full_matrices=False)
    arrows = loadings @ rotation[:2].T
    signs = np.copysign(1, arrows[np.abs(arrows).argmax(0), np.arange(arrows.shape[1])])
    arrows *= signs
    points = np.asarray(factors) @ rotation[:2].T * signs
    # The longest arrow reaches about as far as the points do.
    arrow_scale = float(
        (np.abs(points).max() or 1) / max(np.abs(arrows).max(), _MIN_SINGULAR_VALUE)
    )
    shares = singular_values**2 / ((singular_values**2).sum() or 1)
    axis_labels = [
        f"axis {index + 1} ({share:.0%} of the factors' variance)"
        for index, share in enumerate(shares[:2])
    ]

    ax = prepare_axes(ax, "Ordination")
    ax.axvline(0, **REFERENCE_LINE_STYLE)
    conversions = (lambda x: np.divide(x, arrow_scale), lambda x: np.multiply(x, arrow_scale))
    ax.secondary_xaxis("top", conversions).set_xlabel("correlation of an output with the axis")
    tails = np.zeros((len(arrows), 2))
    heads = arrow_scale * arrows
    if len(axis_labels) == 1:
        ranks = arrows[:, 0].argsort().argsort()
        tails[:, 1] = (ranks + 0.5) / len(ranks) * positions[-1]
        heads = np.c_[heads, tails[:, 1]]
        points = np.c_[points, positions]
        axis_labels.append("row")
    else:
        ax.axhline(0, **REFERENCE_LINE_STYLE)
        ax.secondary_yaxis("right", conversions)
        ax.set_aspect("equal", "datalim")
    plot_helpers.draw_colored_points(ax, points, codes, labels)
    plot_helpers.draw_arrows(ax, tails, heads, result.dataset.tasks)
    ax.set(xlabel=axis_labels[0], ylabel=axis_labels[1])
    return ax


def elbo(post: Posterior, ax: Axes | None = None) -> Axes:
    """Plot the evidence lower bound at each iteration of EM or SVI.

    Args:
        post: The posterior.
        ax: The axes to draw on. By default those of a new figure.
    """
    values = post.elbo
    if not len(values):
        raise ValueError(f"A {post.method!r} fit has no ELBO. Use az.plot_trace(post.to_arviz()).")
    status = "converged" if post.converged else "not converged"
    ax = prepare_axes(ax, f"{post.method.upper()}: {status}")
    ax.plot(1 + np.arange(len(values)), values, ".-" if len(values) < 100 else "-", linewidth=0.8)
    ax.locator_params("x", integer=True)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="iteration", ylabel="ELBO")
    return ax


def fast_against_exact(check: MCMCComparison[Posterior], ax: Axes | None = None) -> Axes:
    """Plot each coefficient's error in mean against its ratio of SDs. Agreement is at (0, 1).

    Args:
        check: The result of `Posterior.check`.
        ax: The axes to draw on. By default those of a new figure.
    """
    if not isinstance(check, MCMCComparison):
        raise TypeError(f"check must be the result of post.check(), got a {type(check).__name__}.")
    fast = check.fast.result.fitted_moments
    exact = check.exact.result.fitted_moments
    ax = prepare_axes(ax, f"{check.fast.method.upper()} against the exact posterior")
    handles: list[Artist] = []
    for mean, sd, exact_mean, exact_sd in zip(
        fast.coefficient_means,
        fast.compute_coefficient_sds(),
        exact.coefficient_means,
        exact.compute_coefficient_sds(),
        strict=True,
    ):
        is_varying = exact_sd > 0
        shifts = (mean - exact_mean)[is_varying] / exact_sd[is_varying]
        sd_ratios = sd[is_varying] / exact_sd[is_varying]
        handles.append(ax.scatter(shifts, sd_ratios, s=20 if mean.size < 100 else 5))
    min_ratio, max_ratio = SD_RATIO_RANGE
    tolerance_region = Rectangle(
        (-MAX_SHIFT, min_ratio), 2 * MAX_SHIFT, max_ratio - min_ratio, fc="0.93", zorder=-1
    )
    handles.append(ax.add_patch(tolerance_region))
    ax.axvline(0, **REFERENCE_LINE_STYLE)
    ax.axhline(1, **REFERENCE_LINE_STYLE)
    plot_helpers.add_legend(ax, handles, ["coefficients", "intercepts", "tolerance"])
    ax.set(xlabel="(fast mean − exact mean) / exact SD", ylabel="fast SD / exact SD")
    return ax


def calibration(
    post: Posterior,
    X: DataInput,
    Y: DataInput | None = None,
    task: DataInput | None = None,
    ax: Axes | None = None,
    *,
    given: DataInput | None = None,
    offset: DataInput | None = None,
    trials: DataInput | None = None,
) -> Axes:
    """Plot the coverage of the predictive intervals on held-out rows against their level.

    For "bernoulli", plot the fraction of ones against the predicted probability, in ten bins. An
    interval of counts or categories includes both of its ends, so a correct model lies above the
    diagonal. Each family has its own curve. The error bars are two binomial standard errors, which
    assume independent cells.

    Args:
        post: The posterior.
        X: As for `Posterior.log_density`.
        Y: As for `Posterior.log_density`.
        task: As for `Posterior.log_density`.
        ax: The axes to draw on. By default those of a new figure.
        given: As for `Posterior.predict`. The plot is of the cells that `Y` has and this lacks.
        offset: As for `Posterior.log_density`.
        trials: As for `Posterior.log_density`.
    """
    batch = Batch(X, None, task, None, offset, trials)
    request = PredictionRequest.from_batch(post.result, batch, "error")
    rows = request.with_responses(
        "Y", post.result.schema.get_response_input(Batch(X, Y))
    ).observations
    predictor = request.condition_on(given)
    y = rows.Y
    is_scored = ~np.isnan(y) & (given is None or np.isnan(predictor.observations.Y))
    if not is_scored.any():
        suffix = "" if given is None else ", other than those in given"
        raise ValueError(f"Y has no observed value to compare the predictions with{suffix}.")
    responses = post.result.model.responses
    families = np.array(responses.families)
    if rows.task is not None and not responses.is_shared:
        families = families[rows.task]
    masks = {
        family: is_scored & (families == family) for family in dict.fromkeys(responses.families)
    }
    masks = {family: mask for family, mask in masks.items() if mask.any()}
    is_binary = [family.is_binary for family in masks]
    is_covered = []
    for level in () if all(is_binary) else _CALIBRATION_LEVELS:
        lower, upper = predictor.predict_interval(level, includes_noise=True)
        is_covered.append((lower <= y) & (y <= upper))

    ax = prepare_axes(ax, "Calibration")
    handles = []
    for family, mask in masks.items():
        if family.is_binary:
            expected, observed, counts = _bin_probabilities(predictor.predict_mean()[mask], y[mask])
        else:
            expected = _CALIBRATION_LEVELS
            observed = np.array([cells[mask].mean() for cells in is_covered])
            counts = np.full(len(expected), mask.sum())
        errors = 2 * np.sqrt(expected * (1 - expected) / counts)
        handles.append(ax.errorbar(expected, observed, errors, fmt="o-", ms=4))
    if all(is_binary):
        ax.set(xlabel="predicted probability", ylabel="fraction of ones")
    elif any(is_binary):
        ax.set(xlabel="level of the interval, or probability", ylabel="observed fraction")
    else:
        ax.set(xlabel="level of the interval", ylabel="fraction of values inside")
    if len(masks) > 1:
        plot_helpers.add_legend(ax, handles, [family.name for family in masks])
    ax.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    return ax


def _bin_probabilities(probabilities: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return the mean probability, the fraction of ones and the size of each bin."""
    bins = np.array_split(np.argsort(probabilities), min(_CALIBRATION_BIN_COUNT, len(y)))
    return (
        np.array([probabilities[cells].mean() for cells in bins]),
        np.array([y[cells].mean() for cells in bins]),
        np.array([len(cells) for cells in bins]),
    )


def _locate_features(post: Posterior, features: Hashable | Sequence[Hashable]) -> np.ndarray:
    requested = tuple(np.atleast_1d(np.asarray(features, object)))
    return np.array(locate_features("features", requested, tuple(post.features)), int)


def _rank_features(post: Posterior) -> np.ndarray:
    """Return the features' indices, by decreasing mean distance from 0 in posterior SDs."""
    if not post.features:
        raise ValueError("The model has only intercepts, so there is no coefficient to plot.")
    sd = np.asarray(post.coef_sd)
    z_scores = np.asarray(post.coef) / np.where(sd > 0, sd, np.inf)
    return np.argsort(-np.abs(z_scores).mean(0), kind="stable")


def _compute_coefficient_scale(post: Posterior) -> np.ndarray:
    """Return the coefficient, (d, D), that changes the output by one unit per SD of the feature."""
    result = post.result
    hyperparameters = result.model.hyperparameters
    sds = hyperparameters.output_sds
    sds = np.pad(
        hyperparameters.task_scale if sds is None else sds, (0, len(result.added_tasks)), "median"
    )
    return sds[:, None] / result.dataset.pooled.feature_scale[: len(post.features)]


def _compute_principal_scores(matrix: Array) -> np.ndarray:
    """Return the rows' coordinates along up to two principal directions of nonzero length."""
    vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    scores = (vectors * singular_values)[:, :2][:, singular_values[:2] > _MIN_SINGULAR_VALUE]
    return scores * np.sign(scores[np.abs(scores).argmax(0), np.arange(scores.shape[1])])


def _fit_tasks_separately(post: Posterior, data: object | None) -> np.ndarray:
    """Return each fitted task's own coefficients, with NaN for a feature that is constant in it."""
    dataset = get_training_data(post.result, data)
    observations = dataset.require_observations("The shrinkage plot")
    if extra := post.result.extra_predictor:
        observations = add_to_offset(
            observations, extra.compute_mean(observations.X, observations.task)
        )
    task_rows = observations.iter_tasks(len(dataset.tasks))
    has_intercept = post.result.model.spec.has_separate_intercept
    estimates = []
    responses = post.result.model.responses
    for task, rows in enumerate(task_rows):
        joint_coef = post.result.moments.coefficient_means[0][task]
        family = responses.families[0 if responses.is_shared else task]
        is_varying = (rows.X[:1] != rows.X).any(0)
        coef = joint_coef
        if is_varying.any() and not family.is_gaussian:
            coef = fit_single_task(post.result, rows, task).coefficient_means[0][0]
        elif is_varying.any():
            scale = dataset.statistics.feature_scale
            root_weights = rows.row_weights**0.5
            center = np.average(rows.X, 0, rows.row_weights) * has_intercept
            X = root_weights[:, None] * (rows.X - center) / scale
            residuals = rows.Y - rows.X @ joint_coef - (0 if rows.offset is None else rows.offset)
            coef = joint_coef + np.linalg.lstsq(X, root_weights * residuals, rcond=1e-8)[0] / scale
        estimates.append(np.where(is_varying, coef, np.nan))
    return np.array(estimates)
