"""False-alarm rates, detection rates and cost of the posterior predictive checks of `check()`."""

import argparse
import time
import tracemalloc
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special

from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GMGIG, ConvergenceWarning, fit
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.predictive_checks.runner import run_model_checks

FAMILIES = ("gaussian", "bernoulli", "poisson", "student_t")


class Setting(NamedTuple):
    layout: str
    task_count: int
    rows_per_task: int

    def __str__(self):
        return f"{self.layout}, {self.task_count:,} × {self.rows_per_task:,}"


SETTINGS = (
    Setting("long", 3, 5),
    Setting("long", 3, 50),
    Setting("long", 30, 10),
    Setting("long", 200, 1),
    Setting("long", 200, 3),
    Setting("wide", 3, 50),
    Setting("wide", 30, 10),
)
LARGE_SETTINGS = (
    Setting("long", 2000, 1),
    Setting("long", 2000, 5),
    Setting("wide", 2000, 5),
    Setting("long", 2000, 50),
)
# The families that each fault applies to, and the checks that count as detecting it.
FAULTS = {
    "gamma-distributed rates": (("poisson",), ("overdispersion",)),
    "t(3) noise": (("gaussian",), ("heavy tails", "outliers")),
    "one y off by 15 SDs": (("gaussian",), ("heavy tails", "outliers")),
    "one x of 9999": (FAMILIES, ("feature outliers",)),
    "one x of 30": (("gaussian",), ("high leverage",)),
    "quadratic term": (FAMILIES, ("nonlinearity",)),
    "SD grows with the mean": (("gaussian", "student_t"), ("heteroscedasticity",)),
    "AR(1) noise": (("gaussian",), ("serial correlation",)),
}


def simulate_data(family, setting, seed, fault=None):
    """Return `Observations` with two features, from the model or with one of `FAULTS`."""
    rng = np.random.default_rng(seed)
    layout, task_count, row_count = setting
    shape = (row_count, task_count)
    X = rng.normal(size=(row_count, 1 if layout == "wide" else task_count, 2))
    W = [1, -1] + 0.3 * rng.normal(size=(task_count, 2))
    eta = (X * W).sum(-1) + rng.normal(size=task_count)
    if fault == "quadratic term":
        eta += 0.7 * (X[..., 0] ** 2 - 1)

    if family == "bernoulli":
        Y = 1.0 * (rng.random(shape) < special.expit(eta))
    elif family == "poisson":
        rate = np.exp(1 + 0.5 * eta)
        if fault == "gamma-distributed rates":
            rate *= rng.gamma(3, 1 / 3, shape)
        Y = 1.0 * rng.poisson(rate)
    else:
        noise = rng.standard_t(4, shape) if family == "student_t" else rng.normal(size=shape)
        if fault == "t(3) noise":
            noise = rng.standard_t(3, shape)
        elif fault == "one y off by 15 SDs":
            noise[0, 0] = 15
        elif fault == "SD grows with the mean":
            noise *= np.exp(0.3 * eta)
        elif fault == "AR(1) noise":
            noise = signal.lfilter([0.8], [1, -0.6], noise, axis=0)
        Y = eta + noise

    if fault in ("one x of 9999", "one x of 30"):
        X[0, 0, 0] = float(fault.split()[-1])
    if layout == "wide":
        return Observations(X[:, 0], Y)
    return Observations(X.reshape(-1, 2), Y.ravel(), np.tile(np.arange(task_count), row_count))


def fit_observations(family, observations):
    X, Y, task, weights, offset, *_ = observations
    model = GMGIG(likelihood=family)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit(model, X, Y, task=task, weights=weights, offset=offset, progress=False)


def list_failed_checks(family, setting, seed, fault=None):
    observations = simulate_data(family, setting, seed, fault)
    result = fit_observations(family, observations).result
    table = run_model_checks(result, observations, seed).table
    return list(table.index[~table["passed"]])


def report_false_alarms(args):
    table = {}
    check_counts = Counter()
    for setting in (*SETTINGS, *LARGE_SETTINGS):
        run_count = args.runs if setting in SETTINGS else args.large_runs
        table[str(setting)] = {}
        for family in args.families:
            failures = [list_failed_checks(family, setting, seed) for seed in range(run_count)]
            check_counts.update(name for names in failures for name in names)
            table[str(setting)][family] = f"{sum(map(bool, failures))}/{run_count}"
    markdown = format_markdown_table(pd.DataFrame.from_dict(table, orient="index"))
    return f"{markdown}\n\nFalse alarms by check: {dict(check_counts)}"


def report_detection(args):
    table = {}
    for fault, (families, expected_checks) in FAULTS.items():
        for family in (family for family in families if family in args.families):
            row = table.setdefault(f"{fault}, {family}", {})
            for setting in (Setting("long", 10, 30), Setting("long", 100, 5), SETTINGS[5]):
                detection_count = sum(
                    not set(expected_checks).isdisjoint(
                        list_failed_checks(family, setting, seed, fault)
                    )
                    for seed in range(args.detection_runs)
                )
                row[str(setting)] = f"{detection_count}/{args.detection_runs}"
    return format_markdown_table(pd.DataFrame.from_dict(table, orient="index"))


def report_cost(args):
    table = {}
    for family in args.families:
        for setting in (Setting("long", 1000, 1000), Setting("wide", 100, 10_000)):
            observations = simulate_data(family, setting, seed=0)
            result = fit_observations(family, observations).result
            tracemalloc.start()
            start_time = time.process_time()
            report = run_model_checks(result, observations, seed=0)
            seconds = time.process_time() - start_time
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            table[f"{family}, {setting}"] = {
                "CPU seconds": f"{seconds:.1f}",
                "peak MB": f"{peak_bytes / 2**20:.0f}",
                "passed": "no" if report.has_failures else "yes",
            }
    return format_markdown_table(pd.DataFrame.from_dict(table, orient="index"))


PARTS = {"false-alarms": report_false_alarms, "detection": report_detection, "cost": report_cost}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--runs", type=int, default=100, help="fits per setting (default: 100)")
    parser.add_argument(
        "--large-runs", type=int, default=20, help="fits with 2,000 tasks (default: 20)"
    )
    parser.add_argument(
        "--detection-runs", type=int, default=20, help="fits per fault and setting (default: 20)"
    )
    args = parser.parse_args(argv)
    for name in args.parts:
        print(f"## {name.capitalize()}\n\n{PARTS[name](args)}\n", flush=True)


if __name__ == "__main__":
    main()
