"""Geweke's test and simulation-based calibration of the Gibbs sampler.

    python -m benchmarks.exactness [problem ...]

The NumPyro model samples the parameters and the data. Each test gives z-scores, which are standard
normal if the sampler is exact. As a negative control, each test must fail when the conditional of
each multiplier has one extra degree of freedom, or that of Σ if the model has no multiplier.
"""

import argparse

import jax

from tests.oracles.exactness import (
    MAX_Z_SCORE,
    Experiment,
    build_problems,
    compute_calibration_z_scores,
    compute_geweke_z_scores,
)
from tests.oracles.monte_carlo import compute_max_abs

GEWEKE_SWEEP_COUNT = 40


def compute_max_z_scores(experiment, size, extra_dof):
    """Return the largest |z| of Geweke's test and of the calibration with `size` data sets."""
    geweke = compute_geweke_z_scores(experiment, size // 10, GEWEKE_SWEEP_COUNT, extra_dof)
    calibration = compute_calibration_z_scores(experiment, size, extra_dof)
    return compute_max_abs(geweke), compute_max_abs(calibration)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(build_problems()))
    parser.add_argument("--size", type=int, default=1000, help="data sets for the calibration")
    options = parser.parse_args()
    print("| Largest z | Geweke | Negative control | Calibration | Negative control |")
    print("|---|---|---|---|---|")
    failed_problems = []
    for name in options.problems:
        experiment = Experiment(name, 20 * options.size)
        exact = compute_max_z_scores(experiment, options.size, extra_dof=False)
        control = compute_max_z_scores(experiment, options.size, extra_dof=True)
        cells = [f"{z:.1f}" for pair in zip(exact, control, strict=True) for z in pair]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if not max(exact) < MAX_Z_SCORE < min(control):
            failed_problems.append(name)
    if failed_problems:
        raise SystemExit(
            f"The largest z-score must be below {MAX_Z_SCORE}, and above it in the negative "
            f"controls. This fails for {failed_problems}."
        )


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()
