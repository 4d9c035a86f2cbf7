"""The accuracy, standard error calibration and speed of the MGIG's estimators and sampler.

    python -m benchmarks.mgig [accuracy] [extremes] [coverage] [picture] [speed]

The default is `speed`. Tables are printed as Markdown, for docs/mgig.md.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size

from gmgig_ppl.distributions import MGIG
from gmgig_ppl.distributions._mgig.moments import EstimatorConfig, run_estimator
from tests.oracles.mgig import (
    ORDINARY,
    ReferenceCase,
    build_pfaffian_case,
    compute_pfaffian_log_normalizer,
    load_reference_cases,
)

PLOT_PATH = Path(__file__).parents[1] / "docs/images/mgig-estimators.png"

# The minimum effective samples per second of Hamura, Irie and Sugasawa's R code on one core, by p,
# for Ψ = I and Φ = 5I, at ν = 0 and ν = p + 1. This script does not run R.
R_GIBBS_RATES = {5: (1460, 1850), 19: (210, 290), 50: (35, 64)}
TIMED_SAMPLE_COUNTS = {5: 8000, 19: 1000, 50: 200}

# Each case is (p, λ, ν), with Ψ = Φ = λI.
EXTREME_CASES = [
    (5, 1e-6, 0),
    (5, 1e-6, 1.25),
    (5, 1e-6, 2.1),
    (5, 1e4, 0),
    (5, 1e4, -1e6),
    (19, 1e-6, 0),
    (19, 1e-6, 4.75),
    (19, 9.5, 0),
    (50, 1e-4, 0),
    (50, 2, 25.5),
    (200, 1e4, 1),
    (200, 2, 201),
]
PLOTTED_CASES = [(5, 2, 6), (5, 2, 0), (19, 2, 20), (19, 19, 9.5), (19, 2, 4.75), (50, 2, 12.5)]
PLOT_STYLES = {"sequential": "C0o-", "closed_form": "C1D", "pull": "C2s-", "push": "C3x--"}


class Timing(NamedTuple):
    """The duration of a function's first call, and the median duration of its later calls."""

    first_seconds: float
    warm_seconds: float

    @property
    def compile_seconds(self) -> float:
        """The excess duration of the first call."""
        return self.first_seconds - self.warm_seconds


def measure_timing(function: Callable[..., object], *args: object, repeat_count: int = 5) -> Timing:
    """Time `function(*args)` once, and then `repeat_count` more times."""
    durations = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        durations.append(time.perf_counter() - start)
    return Timing(durations[0], float(np.median(durations[1:])))


def estimate_log_normalizer(
    estimator: str, p: int, scale: float, nu: float, sample_count: int = 0, seed: int = 0
) -> float:
    """Estimate log Z, bypassing the cache of `MGIG`.

    Args:
        estimator: The name of the estimator.
        p: The dimension.
        scale: λ, with Ψ = Φ = λI.
        nu: ν.
        sample_count: The number of samples, or 0 for the estimator's default.
        seed: The seed of the samples.

    Returns:
        The estimate, or NaN if the estimator fails.
    """
    matrix = scale * np.eye(p)
    config = EstimatorConfig.from_name(estimator, sample_count, seed)
    return float(run_estimator(config, matrix, matrix, np.float64(nu)).compute_log_normalizer())


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    """Print the header of a Markdown table."""
    print_row(*titles)
    print("|" + "---|" * len(titles))


def report_accuracy() -> None:
    """Print each estimator's maximum errors over the reference cases, by region."""
    for estimator in ("sequential", "closed_form"):
        errors_by_region: dict[str, list[dict[str, float]]] = {}
        for case in load_reference_cases():
            errors = case.compute_errors(estimator=estimator)
            errors_by_region.setdefault(case.region, []).append(errors)
        print(f"\n{estimator}")
        print_header("Region", "Cases", "log Z, nats", "E[G]", "E[G⁻¹]", "E[log det G]")
        for region in sorted(errors_by_region, reverse=True):
            region_errors = errors_by_region[region]
            absolute_error, *relative_errors = (
                np.max([errors.get(name, 0) for errors in region_errors])
                for name in ("log_normalizer", "mean", "reciprocal_mean", "mean_log_det")
            )
            percentages = [f"{error:.2%}" for error in relative_errors]
            print_row(region, len(region_errors), f"{absolute_error:.3f}", *percentages)


def report_extremes() -> None:
    """Print the errors and times at extreme parameters, which the reference cases do not cover."""
    print_header(
        "p", "λ", "ν", "Region", "Error in log Z", "Standard error", "Error in means", "Seconds"
    )
    for p, scale, nu in EXTREME_CASES:
        case = build_pfaffian_case(p, scale, nu)
        _ = MGIG(np.eye(p), np.eye(p), 1e6).moments  # Compiles the estimator before the timing.
        start = time.perf_counter()
        errors = case.compute_errors()
        seconds = time.perf_counter() - start
        print_row(
            p,
            f"{scale:g}",
            f"{nu:g}",
            case.region,
            f"{errors['log_normalizer']:.3f}",
            f"{errors['standard_error']:.3f}",
            f"{max(errors['mean'], errors['reciprocal_mean']):.2%}",
            f"{seconds:.2f}",
        )


def get_coverage_seed_count(case: ReferenceCase) -> int:
    """Return the number of runs of `case` in `report_coverage`."""
    p = len(case.psi)
    if p in (5, 19):
        return 15
    if p == 50 and case.region != ORDINARY:
        return 7
    return 0


def report_coverage() -> None:
    """Print how often the exact log Z is within three standard errors, by region."""
    z_scores_by_region: dict[str, list[float]] = {}
    for case_index, case in enumerate(load_reference_cases()):
        for run_index in range(get_coverage_seed_count(case)):
            errors = case.compute_errors(seed=100 * case_index + run_index)
            z_score = errors["log_normalizer"] / errors["standard_error"]
            z_scores_by_region.setdefault(case.region, []).append(z_score)
    for region, z_scores in z_scores_by_region.items():
        coverage = np.mean(np.less(z_scores, 3))
        root_mean_square = np.sqrt(np.mean(np.square(z_scores)))
        print(
            f"{region}: {coverage:.1%} of {len(z_scores)} runs; "
            f"root mean square {root_mean_square:.2f} standard errors"
        )


def report_sampler_speed() -> None:
    """Print the effective samples per second and the compile time of `MGIG.sample`."""
    print_header("p", "ν", "Effective samples per second", "R baseline", "Ratio")
    key = jax.random.key(0)
    compile_seconds: dict[int, float] = {}
    for p, sample_count in TIMED_SAMPLE_COUNTS.items():
        for nu, baseline in zip((0.0, p + 1.0), R_GIBBS_RATES[p], strict=True):
            distribution = MGIG(np.eye(p), 5 * np.eye(p), nu)
            timing = measure_timing(distribution.sample, key, (sample_count,), repeat_count=3)
            compile_seconds.setdefault(p, timing.compile_seconds)
            diagonals = np.diagonal(distribution.sample(key, (sample_count,)), axis1=1, axis2=2)
            # The median over the diagonal, because the minimum of p noisy estimates is biased low.
            effective_count = min(np.median(effective_sample_size(diagonals[None])), sample_count)
            rate = effective_count / timing.warm_seconds
            print_row(p, f"{nu:g}", f"{rate:,.0f}", f"{baseline:,}", f"{rate / baseline:.1f}")
    print()
    for p, seconds in compile_seconds.items():
        print(f"Compile time of `sample` at p = {p}: {seconds:.1f} s")


def report_normalizer_speed() -> None:
    """Print the compile time of the default estimator, and its warm time beside that of pull."""
    for p in (19, 50):
        timing = measure_timing(estimate_log_normalizer, "sequential", p, 70, -500, repeat_count=1)
        print(f"Compile time of `log_normalizer` at p = {p}: {timing.compile_seconds:.1f} s")
    print()
    print_header("λ", "ν", "sequential, ms", "pull with 4,096 samples, ms")
    p = 19
    for case in load_reference_cases(p):
        if case.region != ORDINARY or case.mean is None:
            continue
        scale = case.psi[0]
        timings = [
            measure_timing(estimate_log_normalizer, estimator, p, scale, case.nu)
            for estimator in ("sequential", "pull")
        ]
        milliseconds = [f"{1e3 * timing.warm_seconds:.0f}" for timing in timings]
        print_row(f"{scale:.3g}", f"{case.nu:g}", *milliseconds)


def report_speed() -> None:
    """Print the speed of the sampler and of the normalizer."""
    report_sampler_speed()
    report_normalizer_speed()


def get_plotted_sample_counts(estimator: str, p: int) -> list[int]:
    """Return the sample counts at which `plot_error_against_time` runs `estimator`."""
    if estimator == "closed_form":
        return [0]
    if estimator == "sequential":
        return [256, 1024] if p == 50 else [256, 1024, 4096]
    return [1024, 4096, 16384]


def plot_error_against_time() -> None:
    """Plot each estimator's root mean square error in log Z against its time, to `PLOT_PATH`."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 3, figsize=(10, 6), sharex=True, sharey=True, layout="tight")
    for axis, (p, scale, nu) in zip(axes.flat, PLOTTED_CASES, strict=True):
        exact = compute_pfaffian_log_normalizer(p, scale, nu)
        seeds = range(3 if p == 50 else 8)
        failed_estimators = []
        for estimator, style in PLOT_STYLES.items():
            durations = []
            rms_errors = []
            for sample_count in get_plotted_sample_counts(estimator, p):
                arguments = (estimator, p, scale, nu, sample_count)
                estimates = np.array([estimate_log_normalizer(*arguments, seed) for seed in seeds])
                rms_errors.append(np.sqrt(np.mean((estimates - exact) ** 2)))
                timing = measure_timing(estimate_log_normalizer, *arguments, repeat_count=1)
                durations.append(timing.warm_seconds)
            axis.loglog(durations, rms_errors, style, label=estimator)
            if np.all(np.isnan(rms_errors)):
                failed_estimators.append(estimator)
        if failed_estimators:
            label = "failed: " + ", ".join(failed_estimators)
            axis.text(0.03, 0.04, label, transform=axis.transAxes)
        axis.set_title(f"p = {p}, λ = {scale:g}, ν = {nu:g}")
        axis.grid(alpha=0.3)
    axes[0, 0].legend()
    figure.supxlabel("seconds")
    figure.supylabel("error in log Z, nats")
    figure.savefig(PLOT_PATH, dpi=90)


BENCHMARKS = {
    "accuracy": report_accuracy,
    "extremes": report_extremes,
    "coverage": report_coverage,
    "picture": plot_error_against_time,
    "speed": report_speed,
}


def main() -> None:
    """Run the benchmarks named on the command line, in float64."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="benchmark", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or ["speed"]
    unknown_names = set(names) - set(BENCHMARKS)
    if unknown_names:
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown_names))}")
    with jax.enable_x64(True):
        for name in names:
            BENCHMARKS[name]()


if __name__ == "__main__":
    main()
