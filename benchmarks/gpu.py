"""Large workloads on the GPU and on the CPU of one machine, each in a separate process."""

import os

import jax
import numpy as np

from benchmarks.measurement import run_in_subprocess, time_call
from benchmarks.workloads import fit_default, make_wide_data
from gmgig_ppl import MGIG, fit


def prepare_many_outputs():
    X, Y = make_wide_data(2000, 200, 1000)
    return lambda: fit_default(X, Y).coef


def prepare_many_chains():
    X, Y = make_wide_data(1000, 16, 14)
    options = {"method": "gibbs", "num_chains": 256, "num_warmup": 50, "num_samples": 200}
    model = fit_default(X, Y).model
    return lambda: fit(model, X, Y, progress=False, **options).coef


def prepare_normalizers():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(256, 19, 40))
    psi = factors @ factors.mT
    nu = rng.uniform(12, 40, 256)
    compute_log_normalizers = jax.jit(lambda psi, nu: MGIG(psi, 5 * np.eye(19), nu).log_normalizer)
    return lambda: np.asarray(compute_log_normalizers(psi, nu))


# Each value prepares its inputs, and returns the function to time.
WORKLOADS = {
    "1,000 outputs, 200 features, 2,000 rows": prepare_many_outputs,
    "256 Gibbs chains of 250 iterations, 14 outputs": prepare_many_chains,
    "256 MGIG normalizers, p = 19": prepare_normalizers,
}


def time_workload(prepare_workload):
    """Return the formatted cold and warm times, and the workload's result."""
    results = []
    with jax.enable_x64(True):
        run_workload = prepare_workload()
        cold_seconds = time_call(run_workload)
        warm_seconds = time_call(lambda: results.append(run_workload()))
    return f"{cold_seconds:.1f} s, {warm_seconds:.2f} s", results[0]


def time_on_platform(platform, prepare_workload):
    os.environ["JAX_PLATFORMS"] = platform
    return run_in_subprocess(time_workload, prepare_workload)


def main():
    print("| Workload | CPU: cold, warm | GPU: cold, warm | Maximum difference |")
    print("|---|---|---|---|")
    for name, prepare_workload in WORKLOADS.items():
        cpu_times, cpu_result = time_on_platform("cpu", prepare_workload)
        gpu_times, gpu_result = time_on_platform("cuda", prepare_workload)
        max_difference = np.abs(gpu_result - cpu_result).max()
        print(f"| {name} | {cpu_times} | {gpu_times} | {max_difference:.1g} |", flush=True)


if __name__ == "__main__":
    main()
