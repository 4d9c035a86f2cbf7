"""Matplotlib helpers of `gmgig_ppl.plots`. Labels are drawn as text, never as mathematics."""

from collections.abc import Hashable, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import Container
from matplotlib.patches import Rectangle
from scipy.cluster import hierarchy

MAX_LABELLED_TASKS = 10  # up to this many, each task has its own label and color
REFERENCE_LINE_STYLE: dict = {"color": "0.6", "linewidth": 0.8, "zorder": 0}

_MAX_TICKS = 24
_MAX_COLOR_COUNT = 10
_MAX_ARROW_LABELS = 25
_MISSING_COLOR = "0.75"
_MAX_INTERVAL_LABELS = 45
_MAX_HORIZONTAL_CHARACTERS = 30
_MAX_ANNOTATED_TASKS = 8
_MAX_OPTIMALLY_ORDERED_TASKS = 300
_LABEL_EXTENT = (0.3, 0.08)  # relative to the largest distance of a point from the center


def prepare_axes(ax: Axes | None, title: str) -> Axes:
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.set_title(title, parse_math=False)
    return ax


def set_tick_labels(axis: Axis, labels: Sequence[Hashable], rotation: float = 0) -> None:
    ticks = range(0, len(labels), -(-len(labels) // _MAX_TICKS))
    axis.set_ticks(
        ticks, [str(labels[tick]) for tick in ticks], parse_math=False, rotation=rotation
    )


def add_legend(
    ax: Axes,
    handles: Sequence[Artist | Container],
    labels: Sequence[Hashable],
    outside: bool = False,
) -> None:
    location: dict = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {}
    # The labels are set afterwards, because `legend` drops those that start with an underscore.
    legend = ax.legend(handles, ["label"] * len(labels), fontsize="small", **location)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), parse_math=False)


def label_points(ax: Axes, labels: Sequence[Hashable], x: np.ndarray, y: np.ndarray) -> None:
    """Of many points, label only the outermost ones whose labels do not overlap."""
    positions = np.c_[x, y] - np.nanmean(np.c_[x, y], 0)
    positions /= np.nanmax(np.abs(positions)) or 1
    labelled: list[int] = []
    for index in np.argsort(-np.hypot(*positions.T))[:MAX_LABELLED_TASKS]:
        overlaps = (np.abs(positions[labelled] - positions[index]) < _LABEL_EXTENT).all(1).any()
        if np.isfinite(x[index]) and not (overlaps and len(x) > MAX_LABELLED_TASKS):
            ax.annotate(
                str(labels[index]),
                (x[index], y[index]),
                (3, 3),
                textcoords="offset points",
                size="small",
                parse_math=False,
            )
            labelled.append(index)


def label_intervals(ax: Axes, labels: Sequence[Hashable], x: np.ndarray, y: np.ndarray) -> None:
    """Label the points (tasks, bands): all if they fit, and else the two ends of each band."""
    is_end = (y == y.min(0)) | (y == y.max(0))
    for task, band in np.argwhere(is_end | (y.size <= _MAX_INTERVAL_LABELS)):
        ax.annotate(
            str(labels[task]),
            (x[task, band], y[task, band]),
            (2, 0),
            textcoords="offset points",
            va="center",
            size="xx-small",
            parse_math=False,
        )


def encode_colors(color: object, row_count: int) -> tuple[np.ndarray, list[Hashable]]:
    """Return each row's index among the labels, or its number and no labels. Missing is NaN."""
    values = color if isinstance(color, pd.Series | pd.Categorical) else np.asarray(color, object)
    if np.shape(values) != (row_count,):
        raise ValueError(
            f"color must have one value for each of the {row_count} training rows, got shape "
            f"{np.shape(values)}."
        )
    series = pd.Series(values).infer_objects()
    codes, labels = series.factorize(sort=True)
    if len(labels) <= _MAX_COLOR_COUNT:
        return np.where(codes < 0, np.nan, codes), list(labels)
    if not pd.api.types.is_numeric_dtype(series):
        raise ValueError(
            f"color must have numbers or at most {_MAX_COLOR_COUNT} distinct values, got "
            f"{len(labels)} of type {series.dtype}."
        )
    return series.to_numpy(float, na_value=np.nan), []


def draw_colored_points(
    ax: Axes, points: np.ndarray, codes: np.ndarray | None, labels: Sequence[Hashable]
) -> None:
    """Draw `points` (n, 2), in the colors from `encode_colors`, and gray where there is none."""
    style: dict = {"s": 14, "linewidths": 0}
    is_missing = np.ones(len(points), bool) if codes is None else np.isnan(codes)
    if is_missing.any():
        ax.scatter(*points[is_missing].T, color=_MISSING_COLOR, **style)
    if codes is None or is_missing.all():
        return
    if labels:
        handles = [
            ax.scatter(*points[codes == code].T, color=f"C{code}", **style)
            for code in range(len(labels))
        ]
        add_legend(ax, handles, labels)
    else:
        x, y = points[~is_missing].T
        ax.figure.colorbar(ax.scatter(x, y, c=codes[~is_missing], **style), ax=ax)


def draw_arrows(ax: Axes, tails: np.ndarray, heads: np.ndarray, labels: Sequence[Hashable]) -> None:
    """Draw arrows between points (n, 2). Of many, label the longest whose labels do not overlap."""
    vectors = heads - tails
    ax.quiver(*tails.T, *vectors.T, angles="xy", scale_units="xy", scale=1, width=0.003, alpha=0.6)
    ax.update_datalim(heads)
    ax.margins(0.12)
    positions = heads / np.maximum(np.ptp(np.r_[tails, heads], axis=0) / 2, np.finfo(float).tiny)
    labelled: list[int] = []
    for index in np.argsort(-np.hypot(*vectors.T))[:_MAX_ARROW_LABELS]:
        overlaps = (np.abs(positions[labelled] - positions[index]) < _LABEL_EXTENT).all(1).any()
        if overlaps and len(heads) > MAX_LABELLED_TASKS:
            continue
        is_leftward = vectors[index, 0] < 0
        ax.annotate(
            str(labels[index]),
            heads[index],
            (-2 if is_leftward else 2, 0),
            textcoords="offset points",
            ha="right" if is_leftward else "left",
            va="center",
            size="small",
            parse_math=False,
        )
        labelled.append(index)


def draw_population(ax: Axes, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Artist:
    """Draw one mean and one interval across each band, and return the handle for a legend."""
    bands = np.arange(len(mean))
    for band in bands:
        corner = (lower[band], band - 0.45)
        ax.add_patch(Rectangle(corner, upper[band] - lower[band], 0.9, color="0.8", zorder=0))
    return ax.vlines(mean, bands - 0.45, bands + 0.45, color="black", linewidth=1)


def draw_correlation_matrix(ax: Axes, correlation: np.ndarray, labels: Sequence[Hashable]) -> Axes:
    """Draw a heat map, in the leaf order of an average-linkage clustering."""
    size = len(labels)
    order = np.arange(size)
    distances = (1 - correlation)[np.triu_indices(size, 1)].clip(0)
    if size > 2 and np.ptp(distances):
        optimal_ordering = size <= _MAX_OPTIMALLY_ORDERED_TASKS
        tree = hierarchy.linkage(distances, "average", optimal_ordering=optimal_ordering)
        order = hierarchy.leaves_list(tree)
    correlation = correlation[np.ix_(order, order)]
    labels = [labels[index] for index in order.tolist()]
    image = ax.imshow(correlation, "RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, shrink=0.8)
    character_count = size * max(len(str(label)) for label in labels)
    set_tick_labels(ax.xaxis, labels, 90 if character_count > _MAX_HORIZONTAL_CHARACTERS else 0)
    set_tick_labels(ax.yaxis, labels)
    if size <= _MAX_ANNOTATED_TASKS:
        for (row, column), value in np.ndenumerate(correlation):
            color = "white" if abs(value) > 0.6 else "black"
            ax.text(
                column, row, f"{value:z.2f}", ha="center", va="center", color=color, size="small"
            )
    return ax
