"""Coverage of the default fit's 90% intervals, on simulated data with a known truth."""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri
from tqdm import tqdm

from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GMGIG, fit

FEATURE_COUNT = 3
FAMILIES = ("gaussian", "bernoulli", "poisson")
# The SDs of each feature's population mean, and of a task's deviation from it.
SIGNALS = {"weak": (0.2, 0.1), "strong": (0.6, 0.4)}
INTERCEPT_SD = 0.5
# (tasks, rows per task). An output's own intercept and scale need several rows in wide form.
SIZES = {
    "long": [(3, 10), (3, 50), (12, 5), (12, 50), (100, 1), (100, 10), (2000, 1), (2000, 5)],
    "wide": [(3, 10), (3, 50), (12, 10), (12, 50), (100, 10), (100, 50)],
}
HALF_WIDTH = ndtri(0.95)


class Cell(NamedTuple):
    layout: str
    family: str
    signal: str
    task_count: int
    rows_per_task: int


def sample_responses(rng, family, eta):
    if family == "gaussian":
        return eta + rng.normal(size=eta.shape)
    return rng.binomial(1, expit(eta)) if family == "bernoulli" else rng.poisson(np.exp(eta))


def simulate_data(cell, rng):
    """Return the arguments of `fit`, and the true W."""
    d = cell.task_count
    mean_sd, deviation_sd = SIGNALS[cell.signal]
    W = rng.normal(0, mean_sd, FEATURE_COUNT) + rng.normal(0, deviation_sd, (d, FEATURE_COUNT))
    mu = rng.normal(0, INTERCEPT_SD, d)
    if cell.layout == "wide":
        X = rng.normal(size=(cell.rows_per_task, FEATURE_COUNT))
        return {"X": X, "Y": sample_responses(rng, cell.family, X @ W.T + mu)}, W
    task = np.repeat(np.arange(d), cell.rows_per_task)
    X = rng.normal(size=(len(task), FEATURE_COUNT))
    y = sample_responses(rng, cell.family, (X * W[task]).sum(1) + mu[task])
    return {"X": X, "Y": y, "task": task}, W


def measure_coverage(cell, fit_count, seed, model_options=()):
    """Return the fraction of covered coefficients in each of `fit_count` fits."""
    model = GMGIG(likelihood=cell.family, **dict(model_options))
    fractions = []
    for index in range(fit_count):
        arguments, W = simulate_data(cell, np.random.default_rng([seed, index]))
        posterior = fit(model, **arguments, progress=False)
        fractions.append(np.mean(np.abs(posterior.coef - W) <= HALF_WIDTH * posterior.coef_sd))
    return np.array(fractions)


def measure_covariate_coverage(fit_count, seed, task_count=12, rows_per_task=20):
    """Return whether each fit covers the effect of a task-level covariate, in its three forms."""
    rows = []
    task = np.repeat(np.arange(task_count), rows_per_task)
    for index in range(fit_count):
        rng = np.random.default_rng([seed, index])
        u = rng.normal(size=task_count)
        x = rng.normal(size=len(task))
        slopes = rng.normal(1, 0.3, task_count)
        intercepts = 0.5 * u + rng.normal(size=task_count)
        y = intercepts[task] + slopes[task] * x + rng.normal(size=len(task))
        frame = pd.DataFrame({"x": x, "u": u[task], "g": task, "y": y})
        options = {"data": frame, "task": "g", "progress": False}
        with_features = fit(GMGIG(), "y ~ x", task_features=pd.DataFrame({"u": u}), **options)
        estimates = {
            "a feature": fit(GMGIG(), "y ~ x + u", **options).summary().population.loc["u"],
            "common": fit(GMGIG(common="u"), "y ~ x + u", **options).summary().population.loc["u"],
            "task_features": with_features.summary().covariate_effects.loc["u", "(intercept)"],
        }
        rows.append({name: row["5%"] <= 0.5 <= row["95%"] for name, row in estimates.items()})
    return pd.DataFrame(rows)


def format_percentage(fractions):
    standard_error = np.std(fractions, ddof=1) / len(fractions) ** 0.5
    return f"{100 * np.mean(fractions):.1f} ({100 * standard_error:.1f})"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--fits", type=int, default=100, help="per cell; a fifth for 2,000 tasks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES)
    parser.add_argument("--layouts", nargs="*", default=list(SIZES), choices=list(SIZES))
    parser.add_argument("--covariate-fits", type=int, default=300)
    args = parser.parse_args()
    rows = {}
    sizes = [(layout, *size) for layout in args.layouts for size in SIZES[layout]]
    for layout, d, n in tqdm(sizes, leave=False, disable=None):
        fit_count = args.fits // 5 if d > 1000 else args.fits
        rows[f"{layout}, {d:,} × {n}"] = {
            f"{family}, {signal}": format_percentage(
                measure_coverage(Cell(layout, family, signal, d, n), fit_count, args.seed)
            )
            for family, signal in itertools.product(args.families, SIGNALS)
        }
    print("## Coefficients: coverage in percent, with its standard error (target 88 to 95)\n")
    print(format_markdown_table(pd.DataFrame(rows).T))
    if args.covariate_fits:
        covered = measure_covariate_coverage(args.covariate_fits, args.seed)
        print("\n## A task-level covariate with 12 tasks (target at least 87)\n")
        print(format_markdown_table(covered.apply(format_percentage).to_frame("coverage")))


if __name__ == "__main__":
    main()
