"""The toy problem and Figure 3 of Yang, Li and Zhang (2013), and the README's figure."""

import argparse
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

from benchmarks import landmine, protocols
from benchmarks.baselines import sbmtl
from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GMGIG, datasets, fit, plots

RANKS = (0, 1, 3, 5, 7, 9)


def plot_toy_problem():
    """Plot Figure 2 with the fitted planes, and print each method's task correlation."""
    X, Y, *_ = datasets.make_toy()
    posterior = fit(GMGIG.paper(rank=1), X, Y, progress=False)
    figure = plt.figure(figsize=(6, 5), layout="constrained")
    ax = figure.add_subplot(projection="3d", xlabel="x", ylabel="y", zlabel="z", azim=-35, elev=14)
    grid = np.linspace(-5, 5, 5)
    x, y = np.meshgrid(grid, grid)
    for task_index, (x_slope, y_slope) in enumerate(posterior.coef):
        intercept = posterior.intercept[task_index]
        color = f"C{task_index}"
        label = f"z{task_index + 1} = {x_slope:z.3f} x {y_slope:+z.3f} y {intercept:+.3f}"
        ax.scatter(*X[:, task_index].T, Y[:, task_index], s=2, color=color, label=label)
        ax.plot_wireframe(x, y, x_slope * x + y_slope * y + intercept, color=color, linewidth=0.6)
        print(label)
    ax.legend(markerscale=4, loc="upper left")

    posteriors = {
        "MTL-GMGIG, K = 1": posterior,
        "MTL-GMGIG, K = 0": fit(GMGIG.paper(rank=0), X, Y, progress=False),
        "SBMTL, K = 1": sbmtl.infer_posterior(X - X.mean(0), Y - Y.mean(0), rank=1),
    }
    for name, posterior in posteriors.items():
        print(f"\n{name}\n{posterior.task_correlation.round(3)}")
    return figure


def plot_auc_by_rank(run_count):
    """Plot Figure 3: AUC against K, with 30 training rows per field."""
    method_builders = {
        "MTL-GMGIG": lambda rank: landmine.build_gmgig_method(GMGIG.paper(rank)),
        "SBMTL": lambda rank: landmine.build_linear_method(
            partial(sbmtl.fit, rank=rank), landmine.BASELINE_CODE_HASH
        ),
    }
    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, build_method in method_builders.items():
        methods = {f"{name}, K = {rank}": build_method(rank) for rank in RANKS}
        auc = landmine.measure_auc(methods, run_count, [30])["per-field"]
        auc_by_rank = auc.groupby("method", sort=False)
        ax.errorbar(RANKS, auc_by_rank.mean(), auc_by_rank.sem(), fmt="o-", capsize=3, label=name)
        print(f"\n{format_markdown_table(landmine.summarize_auc(auc).add_prefix('n = '))}")
    title = f"n = 30: mean ± SE of {run_count} runs"
    ax.set(xlabel="K", ylabel="AUC, %", xticks=RANKS, title=title)
    ax.legend()
    return figure


def plot_readme_example():
    """Plot the regression of six serum measurements on four covariates in the diabetes data."""
    frame = load_diabetes(as_frame=True, scaled=False).data
    posterior = fit(GMGIG(), frame.loc[:, "age":"bp"], frame.loc[:, "s1":"s6"], progress=False)
    figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(9.5, 3.9), layout="constrained")
    plots.coefficients(posterior, left_ax, standardized=True)
    plots.residual_correlation(posterior, right_ax)
    return figure


FIGURES = {
    "toy": lambda args: plot_toy_problem(),
    "rank": lambda args: plot_auc_by_rank(args.runs),
    "readme": lambda args: plot_readme_example(),
}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument(
        "--figures", nargs="+", choices=FIGURES, default=FIGURES, help="(default: all)"
    )
    parser.add_argument(
        "--runs", type=int, default=30, help="random splits for Figure 3 (default: 30)"
    )
    parser.add_argument(
        "--to",
        dest="output_directory",
        type=Path,
        default=protocols.REPOSITORY_ROOT / "docs" / "images",
        help="(default: docs/images)",
    )
    args = parser.parse_args(argv)
    args.output_directory.mkdir(parents=True, exist_ok=True)
    for name in args.figures:
        FIGURES[name](args).savefig(args.output_directory / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()
