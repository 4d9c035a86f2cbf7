"""Time and memory of the default fit, as ratios to a reference. Each part runs in a new process."""

import argparse
import multiprocessing
import subprocess
import sys
import warnings
from functools import partial
from itertools import pairwise

import jax
import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import MultiTaskElasticNetCV
from sklearn.preprocessing import scale

from benchmarks import measurement, peers, protocols
from benchmarks.measurement import time_call, time_interleaved, time_warm_call
from benchmarks.workloads import fit_default, make_long_data, make_wide_data
from gmgig_ppl import ConvergenceWarning, fit

_MEMORY_LIMIT_GIGABYTES = 2
_FIRST_FIT_SCRIPT = """
import os, numpy, gmgig_ppl
table = numpy.loadtxt(os.environ["GMGIG_DATA"] + "/wq.csv.gz", delimiter=",", skiprows=1)
gmgig_ppl.fit(gmgig_ppl.GMGIG(), table[:, :16], table[:, 16:], progress=False)
"""


def print_row(workload, measured, reference_name, reference, max_ratio, unit="s"):
    """Print one table row. The target is met if `measured` ≤ `max_ratio` · `reference`."""
    cells = [
        workload,
        f"{measured:.3g} {unit}",
        f"{reference_name}: {reference:.3g} {unit}",
        f"{measured / reference:.3g}",
        f"{max_ratio:g}",
        "met" if measured <= max_ratio * reference else "**missed**",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def fit_elastic_net(X, Y):
    with warnings.catch_warnings(action="ignore"):
        MultiTaskElasticNetCV().fit(X, Y)


def measure_shared_design():
    for name in ("wq", "yeast"):
        data = protocols.read_shared_design(name)
        X = scale(data.X)
        Y = scale(data.y)
        seconds, peer_seconds = time_interleaved(
            partial(fit_default, X, Y), partial(fit_elastic_net, X, Y)
        )
        print_row(f"`{name}`", seconds, "`MultiTaskElasticNetCV()`", peer_seconds, 0.1)


def measure_school():
    from statsmodels.regression.mixed_linear_model import MixedLM

    train, test = protocols.make_school_splits()[0]
    seconds = time_warm_call(partial(fit_default, train.X, train.y, task=train.task))
    if peers.has_r_package("lme4"):
        lme4_seconds, _ = peers.run_lme4(train, test.X, test.task)
        print_row("School", seconds, "lme4", lme4_seconds, 0.2)
    X = scale(train.X)
    ones = np.ones(len(X))
    fixed_design = np.c_[ones, PCA(1 - 1e-10, whiten=True).fit_transform(X)]
    random_design = np.c_[ones, X[:, peers.SCHOOL_RANDOM_SLOPE_COLUMNS]]
    model = MixedLM(train.y, fixed_design, train.task, random_design)
    with warnings.catch_warnings(action="ignore"):
        print_row("School", seconds, "`MixedLM`", time_call(model.fit), 0.2)


def measure_many_rows():
    X, Y = make_wide_data(10**7, 50, 20)
    run_fit = partial(fit_default, X, Y)
    seconds = time_warm_call(run_fit, 3)
    gram_seconds = time_warm_call(lambda: (X.T @ X, X.T @ Y, Y.T @ Y), 3)
    print_row("10 million rows", seconds, "XᵀX, XᵀY and YᵀY", gram_seconds, 2)
    extra_gigabytes = measurement.measure_extra_gigabytes(run_fit)
    data_gigabytes = (X.nbytes + Y.nbytes) / 2**30
    print_row(
        "10 million rows, extra memory", extra_gigabytes, "the data", data_gigabytes, 0.1, "GB"
    )


def measure_long_form_fit(task_count):
    """Return the warm seconds, and the extra and peak gigabytes including compilation."""
    X, y, task = make_long_data(task_count)
    initial_gigabytes = measurement.get_resident_gigabytes()
    seconds = time_warm_call(partial(fit_default, X, y, task=task), 3)
    peak_gigabytes = measurement.get_peak_gigabytes()
    return seconds, peak_gigabytes - initial_gigabytes, peak_gigabytes


def measure_many_tasks():
    reference_seconds, reference_extra, _ = measurement.run_in_subprocess(
        measure_long_form_fit, 1000
    )
    seconds, extra, peak = measurement.run_in_subprocess(measure_long_form_fit, 10_000)
    print_row("10,000 tasks", seconds, "1,000 tasks", reference_seconds, 12)
    print_row("10,000 tasks, extra memory", extra, "1,000 tasks", reference_extra, 12, "GB")
    print_row("10,000 tasks, peak memory", peak, "limit", _MEMORY_LIMIT_GIGABYTES, 1, "GB")


def measure_many_outputs():
    X, Y = make_wide_data(2000, 200, 1000)
    seconds = time_warm_call(partial(fit_default, X, Y), 1)
    peak = measurement.get_peak_gigabytes()
    print_row("1,000 outputs, peak memory", peak, "limit", _MEMORY_LIMIT_GIGABYTES, 1, "GB")

    peer_process = multiprocessing.get_context("spawn").Process(target=fit_elastic_net, args=(X, Y))
    peer_process.start()
    peer_seconds = time_call(partial(peer_process.join, timeout=5 * seconds))
    peer_name = "`MultiTaskElasticNetCV()`" + (", timed out" if peer_process.is_alive() else "")
    peer_process.kill()
    print_row("1,000 outputs", seconds, peer_name, peer_seconds, 1)


def measure_many_features():
    run_small_fit = partial(fit_default, *make_wide_data(300, 20_000, 10))
    run_large_fit = partial(fit_default, *make_wide_data(300, 200_000, 10))
    small_seconds = time_warm_call(run_small_fit)
    extra = measurement.measure_extra_gigabytes(run_small_fit)
    matrix_gigabytes = 8 * 20_000**2 / 2**30
    print_row("20,000 features, extra memory", extra, "a D × D matrix", matrix_gigabytes, 1, "GB")
    large_seconds = time_warm_call(run_large_fit, 3)
    print_row("200,000 features", large_seconds, "20,000 features", small_seconds, 10)


def time_em_iteration(model, X, Y, max_iterations, repeat_count):
    """Return the seconds per EM iteration of the resolved `model`.

    This is the time difference between fits of 2 and of up to `max_iterations` iterations, per
    additional iteration, so reading the data cancels. Each time is a minimum over `repeat_count`
    fits, because the difference of two medians has a much larger variance.
    """

    def run_em(iteration_limit):
        options = {"max_iterations": iteration_limit, "tolerance": 1e-300}
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return fit(model, X, Y, method="em", progress=False, **options)

    # EM can converge to rounding error before `max_iterations`. These calls also compile.
    iteration_difference = len(run_em(max_iterations).elbo) - len(run_em(2).elbo)
    times = [
        [time_call(partial(run_em, limit)) for limit in (2, max_iterations)]
        for _ in range(repeat_count)
    ]
    short_seconds, long_seconds = np.min(times, axis=0)
    return (long_seconds - short_seconds) / iteration_difference


def measure_missing_outputs():
    complete_data = make_wide_data(2000, 50, 20)
    incomplete_data = make_wide_data(2000, 50, 20, missing_fraction=0.2)
    incomplete_seconds, complete_seconds = time_interleaved(
        partial(fit_default, *incomplete_data), partial(fit_default, *complete_data), repeat_count=3
    )
    print_row("20% of Y missing", incomplete_seconds, "complete", complete_seconds, 10)

    model = fit_default(*incomplete_data).model
    seconds = {}
    for row_count in (2000, 20_000, 200_000):
        X, Y = make_wide_data(row_count, 50, 20, missing_fraction=0.2)
        seconds[row_count] = time_em_iteration(model, X, Y, max_iterations=12, repeat_count=3)
    for smaller, larger in pairwise(seconds):
        workload = f"An iteration with 20% of Y missing, {larger:,} rows"
        print_row(workload, seconds[larger], f"{smaller:,} rows", seconds[smaller], 10)


def measure_iteration():
    small_data = make_wide_data(10**3, 100, 20)
    large_data = make_wide_data(10**5, 100, 20)
    model = fit_default(*small_data).model
    large_seconds = time_em_iteration(model, *large_data, max_iterations=100, repeat_count=25)
    small_seconds = time_em_iteration(model, *small_data, max_iterations=100, repeat_count=25)
    print_row("An iteration, 100,000 rows", large_seconds, "1,000 rows", small_seconds, 1.2)


def measure_predict():
    X, Y = make_wide_data(10**6, 50, 20)
    posterior = fit_default(X[:2000], Y[:2000])
    W = posterior.coef
    seconds, product_seconds = time_interleaved(
        lambda: posterior.predict(X), lambda: X @ W.T, repeat_count=21
    )
    print_row("`predict`, a million rows", seconds, "XWᵀ", product_seconds, 2)


def time_python_script(script):
    return time_warm_call(partial(subprocess.run, [sys.executable, "-c", script], check=True))


def measure_cold_start():
    seconds = time_python_script(_FIRST_FIT_SCRIPT)
    import_seconds = time_python_script("import numpyro")
    print_row("A new process fits `wq`", seconds, "`import numpyro`", import_seconds, 4)


def measure_refits():
    compilation_events = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            compilation_events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    cases = [("complete", 0, 0), ("20% of Y missing", 0.2, 5)]
    for name, missing_fraction, max_compilations in cases:
        X, Y = make_wide_data(1000, 10, 5, missing_fraction)
        fit_default(X[:200], Y[:200])
        compilation_events.clear()
        # The first 50 fits trigger every compilation, so growth during the second 50 is a leak.
        gigabytes = []
        for first_row_count in (216, 210):
            for row_count in range(first_row_count, 1001, 16):
                fit_default(X[:row_count], Y[:row_count])
            gigabytes.append(measurement.get_resident_gigabytes())
        count = len(compilation_events)
        print_row(f"100 refits, {name}", count, "refits", 100, max_compilations / 100, "programs")
        workload = f"Memory after 100 refits, {name}"
        print_row(workload, gigabytes[1], "after 50", gigabytes[0], 1.02, "GB")


PARTS = {
    "one_design": measure_shared_design,
    "school": measure_school,
    "many_rows": measure_many_rows,
    "many_tasks": measure_many_tasks,
    "many_outputs": measure_many_outputs,
    "many_features": measure_many_features,
    "missing": measure_missing_outputs,
    "iteration": measure_iteration,
    "predict": measure_predict,
    "cold": measure_cold_start,
    "refits": measure_refits,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    args = parser.parse_args()
    print("| Workload | GMGIG | Reference | Ratio | Target | |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in args.parts:
        measurement.run_in_subprocess(PARTS[name])


if __name__ == "__main__":
    main()
