"""Sampler efficiency relative to peers, NUTS convergence, and `check()` on real data.

    taskset -c 0 python -m benchmarks.samplers [speed] [landmine] [check]

Times are CPU seconds of this process, so pin it to one core. Warm times include the sampler's
warm-up and exclude compilation. All samplers use the same standardized data.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import NUTS, init_to_median

from benchmarks import peers, protocols
from gmgig_ppl import GMGIG, fit

SHARED_DESIGN_DATA_SETS = ("jura", "wq", "yeast")
# For both GMGIG's and BGLR's Gibbs samplers.
GIBBS_WARMUP_COUNT = 200
GIBBS_SAMPLE_COUNT = 2000
NUTS_CHAIN_COUNT = 2
# The number of warm-up steps and also of draws.
NUMPYRO_NUTS_SAMPLE_COUNT = 200


def measure_cpu_time(function, *args, **options):
    """Return the result of the call and its CPU seconds."""
    start_time = time.process_time()
    result = function(*args, **options)
    return result, time.process_time() - start_time


def measure_compilation_time(function, *args, **options):
    """Return the result of the call, its CPU seconds, and those that JAX spent compiling.

    JAX reports tracing, lowering and compilation as wall-clock spans, which may be nested. Their
    union is converted to CPU time by interpolating between readings of both clocks.
    """
    spans = []
    clock_readings = [(time.time(), time.process_time())]

    def record_span(event, start_time, end_time, **metadata):
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))
            clock_readings.append((time.time(), time.process_time()))

    jax.monitoring.register_event_time_span_listener(record_span)
    try:
        result, total_seconds = measure_cpu_time(function, *args, **options)
    finally:
        jax.monitoring.unregister_event_time_span_listener(record_span)

    wall_times, cpu_times = np.transpose(sorted(clock_readings))
    compilation_seconds = 0.0
    latest_end = -np.inf
    for span in sorted(spans):
        start, end = np.interp(span, wall_times, cpu_times)
        compilation_seconds += max(end - max(start, latest_end), 0)
        latest_end = max(latest_end, end)
    return result, total_seconds, compilation_seconds


def standardize_columns(values):
    return (values - values.mean(0)) / values.std(0)


def compute_rhat_and_ess(draws):
    """Return the maximum split R̂ and minimum ESS over the varying entries of (chain, draw, ...)."""
    draws = draws.reshape(*draws.shape[:2], -1)
    draws = draws[..., np.ptp(draws, axis=(0, 1)) > 0]
    return split_gelman_rubin(draws).max(), np.abs(effective_sample_size(draws)).min()


def measure_nuts(model, X, Y, task=None):
    """Run `method="nuts"`, which compiles in every call, with 1,000 draws per chain."""
    posterior, total_seconds, compilation_seconds = measure_compilation_time(
        fit, model, X, Y, task=task, method="nuts", num_chains=NUTS_CHAIN_COUNT, progress=False
    )
    warm_seconds = total_seconds - compilation_seconds
    inference_data = posterior.to_arviz(log_likelihood=False)
    r_hat, ess = compute_rhat_and_ess(inference_data.posterior["W"].values)
    return {
        "NUTS R̂": r_hat,
        "NUTS divergences": inference_data.sample_stats["diverging"].values.sum(),
        "NUTS leapfrog steps per draw": inference_data.sample_stats["n_steps"].values.mean(),
        "NUTS ESS/s": ess / warm_seconds,
        "NUTS 1,000 draws, cold s": compilation_seconds + warm_seconds / NUTS_CHAIN_COUNT,
        "NUTS 1,000 draws, warm s": warm_seconds / NUTS_CHAIN_COUNT,
    }


def measure_numpyro_nuts(model, X, Y):
    """Return the ESS per second of NumPyro's NUTS on `model`, without EM preconditioning."""
    kernel = NUTS(model, init_strategy=init_to_median)

    def step(state, _):
        state = kernel.sample(state, (X, Y), {})
        return state, state.z["W"]

    def run_chain(state):
        return jax.lax.scan(step, state, length=2 * NUMPYRO_NUTS_SAMPLE_COUNT)[1]

    with jax.enable_x64(True):
        initial_state = kernel.init(jax.random.key(0), NUMPYRO_NUTS_SAMPLE_COUNT, None, (X, Y), {})
        compiled_chain = jax.jit(run_chain).lower(initial_state).compile()
        W, seconds = measure_cpu_time(lambda: np.asarray(compiled_chain(initial_state)))
    _, ess = compute_rhat_and_ess(W[None, NUMPYRO_NUTS_SAMPLE_COUNT:])
    return ess / seconds


def measure_bglr(X, Y):
    """Return the ESS per second of BGLR's `Multitrait`, or NaN if R or BGLR is not installed."""
    if not peers.has_r_package("BGLR"):
        return np.nan
    script_path = Path(__file__).with_name("multitrait.R")
    command = ["Rscript", script_path, str(GIBBS_WARMUP_COUNT), str(GIBBS_SAMPLE_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "X.txt"), X)
        np.savetxt(Path(directory, "Y.txt"), Y)
        output = subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout
        draws = np.fromfile(Path(directory, "draws.bin")).reshape(X.shape[1] * Y.shape[1], -1)
    _, ess = compute_rhat_and_ess(draws.T[None, -GIBBS_SAMPLE_COUNT:])
    return ess / float(output.split()[-1])


def time_cold_and_warm_fit(*args, **options):
    """Fit twice, and return the posterior and the CPU seconds of each fit."""
    _, cold_seconds = measure_cpu_time(fit, *args, progress=False, **options)
    posterior, warm_seconds = measure_cpu_time(fit, *args, progress=False, **options)
    return posterior, cold_seconds, warm_seconds


def measure_speed(data_set):
    data = protocols.read_shared_design(data_set)
    X = standardize_columns(data.X)
    Y = standardize_columns(data.y)
    posterior, default_cold_seconds, default_warm_seconds = time_cold_and_warm_fit(GMGIG(), X, Y)
    model = posterior.model
    _, _, em_seconds = time_cold_and_warm_fit(model, X, Y)

    gibbs_options = {
        "num_chains": 1,
        "num_warmup": GIBBS_WARMUP_COUNT,
        "num_samples": GIBBS_SAMPLE_COUNT,
    }
    gibbs_posterior, gibbs_cold_seconds, gibbs_warm_seconds = time_cold_and_warm_fit(
        model, X, Y, method="gibbs", **gibbs_options
    )
    gibbs_draws = gibbs_posterior.to_arviz(log_likelihood=False).posterior["W"].values
    _, gibbs_ess = compute_rhat_and_ess(gibbs_draws)

    results = {
        "Gibbs cold s": gibbs_cold_seconds,
        "Gibbs warm s": gibbs_warm_seconds,
        "Gibbs ESS/s": gibbs_ess / gibbs_warm_seconds,
        **measure_nuts(model, X, Y),
        "NumPyro NUTS ESS/s": measure_numpyro_nuts(model, X, Y),
        "BGLR ESS/s": measure_bglr(X, Y),
    }
    for peer in ("NUTS", "NumPyro NUTS", "BGLR"):
        results[f"ESS/s ratio, Gibbs / {peer}"] = results["Gibbs ESS/s"] / results[f"{peer} ESS/s"]
    nuts_seconds = results["NUTS 1,000 draws, warm s"]
    return results | {
        "EM warm s": em_seconds,
        "default fit, cold s": default_cold_seconds,
        "default fit, warm s": default_warm_seconds,
        "time ratio, NUTS / EM": nuts_seconds / em_seconds,
        "time ratio, NUTS / default fit": nuts_seconds / default_warm_seconds,
    }


def measure_landmine(_data_set):
    X, y, task = protocols.make_landmine_splits(80, run_count=1)[0].train
    posterior = fit(GMGIG(likelihood="bernoulli"), X, y, task=task, progress=False)
    return measure_nuts(posterior.model, X, y, task)


def measure_check(data_set):
    if data_set == "school":
        X, y, task = protocols.make_school_splits()[0].train
    else:
        X, y, task = protocols.read_shared_design(data_set)
    posterior = fit(GMGIG(), X, y, task=task, progress=False)
    comparison, seconds = measure_cpu_time(posterior.check, progress=False)
    results = comparison.table.loc["coefficients"].to_dict()
    return results | {"trusted": comparison.trusted, "cold s": seconds}


# {part: (function from a data set's name to {label: value}, default data sets)}
PARTS = {
    "speed": (measure_speed, SHARED_DESIGN_DATA_SETS),
    "landmine": (measure_landmine, ["landmine"]),
    "check": (measure_check, [*SHARED_DESIGN_DATA_SETS, "computer", "school"]),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.samplers", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--data", nargs="+", help="data sets to use instead of each part's default")
    args = parser.parse_args()
    if unknown_parts := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown_parts)}: choose from {', '.join(PARTS)}")
    for part in args.parts or PARTS:
        measure, default_data_sets = PARTS[part]
        for data_set in args.data or default_data_sets:
            lines = (f"  {label}: {value:.4g}" for label, value in measure(data_set).items())
            print(data_set, *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
