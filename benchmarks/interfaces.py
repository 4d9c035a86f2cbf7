"""Cold and warm times of each public entry point, and the scaling of the default fit."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from benchmarks import protocols
from benchmarks.measurement import run_in_subprocess, time_call, time_warm_call
from benchmarks.reporting import format_markdown_table
from benchmarks.workloads import fit_default, make_long_data, make_wide_data
from gmgig_ppl import MGIG, load
from gmgig_ppl.sklearn import GMGIGRegressor

# (rows, features, tasks)
PROBLEM_SIZES = {"small": (200, 5, 3), "large": (100_000, 40, 25)}
# {axis label: (function from a size to the data, sizes)}
SCALING_CASES = {
    "rows N (D = 50, d = 20)": (
        lambda size: make_wide_data(size, 50, 20),
        [10**exponent for exponent in range(3, 8)],
    ),
    "features D (N = 300, d = 10)": (
        lambda size: make_wide_data(300, size, 10),
        [20, 200, 2000, 200_000],
    ),
    "outputs d (N = 2,000, D = 200)": (
        lambda size: make_wide_data(2000, 200, size),
        [3, 30, 100, 300],
    ),
    "tasks d, long form (25 rows, D = 12)": (make_long_data, [30, 300, 3000, 30_000]),
}


def generate_calls(row_count, feature_count, task_count, save_path):
    """Yield (name, function) in a typical order of use. A call may reuse earlier compilations."""
    X, Y = make_wide_data(row_count, feature_count, task_count, seed=1)
    X_frame = pd.DataFrame(X).add_prefix("x")
    Y_frame = pd.DataFrame(Y).add_prefix("y")
    formula = f"{' + '.join(Y_frame.columns)} ~ {' + '.join(X_frame.columns)}"
    yield "`fit`", partial(fit_default, X, Y)
    posterior = fit_default(X, Y)
    yield "`fit`, DataFrames", partial(fit_default, X_frame, Y_frame)
    yield "`fit`, a formula", partial(fit_default, formula, data=X_frame.join(Y_frame))
    yield "`GMGIGRegressor.fit`", partial(GMGIGRegressor().fit, X, Y)
    yield "`predict`", partial(posterior.predict, X)
    yield "`predict_interval`", partial(posterior.predict_interval, X)
    yield "`log_density`", partial(posterior.log_density, X, Y)
    yield "`add_task`, 20 rows", partial(posterior.add_task, "new", X[:20], Y[:20, 0])
    yield "`update`, 20 rows", partial(posterior.update, X[:20], Y[:20], progress=False)
    yield "`check`", partial(posterior.check, progress=False)
    yield "`to_arviz`, 200 draws", partial(posterior.to_arviz, num_draws=200)
    yield "`save`", partial(posterior.save, save_path)
    yield "`load`", partial(load, save_path)
    rng = np.random.default_rng(0)

    def build_mgig():
        # The normalizer is cached by parameter value, so each call uses a new Ψ.
        psi = np.diag(rng.uniform(1, 2, task_count))
        return MGIG(psi, 5 * np.eye(task_count), task_count + 1.0)

    yield "`MGIG.log_normalizer`, p = d", lambda: float(build_mgig().log_normalizer)
    yield (
        "`MGIG.sample`, 1,000",
        lambda: np.asarray(build_mgig().sample(jax.random.key(0), (1000,))),
    )


def time_calls(problem_size):
    """Return a table of seconds, with a row per call and the columns "cold" and "warm"."""
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, function in generate_calls(*problem_size, Path(directory, "fit.npz")):
            seconds[name, "cold"] = time_call(function)
            seconds[name, "warm"] = time_call(function)
    return pd.Series(seconds).unstack(sort=False)


def print_timing_table(size_names):
    tables = [
        run_in_subprocess(time_calls, PROBLEM_SIZES[name]).add_prefix(f"{name}, ")
        for name in size_names
    ]
    print(format_markdown_table(pd.concat(tables, axis=1).map("{:.2g}".format)))


def time_default_fit(X, Y, task=None):
    return time_warm_call(partial(fit_default, X, Y, task=task), repeat_count=1)


def plot_scaling(output_path):
    figure, axes = plt.subplots(1, 4, figsize=(12, 3), sharey=True, layout="constrained")
    for ax, (label, (make_data, sizes)) in zip(axes, SCALING_CASES.items(), strict=True):
        times = [time_default_fit(*make_data(size)) for size in sizes]
        cells = (f"{size:,}: {seconds:.2g} s" for size, seconds in zip(sizes, times, strict=True))
        print(label, *cells, sep="; ")
        ax.loglog(sizes, times, "o-", label="measured")
        last_sizes = np.array(sizes[-2:])
        ax.loglog(last_sizes, times[-1] * last_sizes / sizes[-1], ":", color="gray", label="linear")
        ax.set_xlabel(label)
    axes[0].set_ylabel("warm default fit, seconds")
    axes[0].legend()
    Path(output_path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=100)


PARTS = {
    "table": lambda args: print_timing_table(args.sizes),
    "growth": lambda args: plot_scaling(args.output_path),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=PROBLEM_SIZES,
        default=PROBLEM_SIZES,
        help="the problem sizes of 'table' (default: all)",
    )
    parser.add_argument(
        "--to",
        dest="output_path",
        default=protocols.REPOSITORY_ROOT / "benchmarks" / "results" / "growth.png",
        help="the figure of 'growth' (default: benchmarks/results/growth.png)",
    )
    args = parser.parse_args()
    for name in args.parts:
        PARTS[name](args)


if __name__ == "__main__":
    main()
