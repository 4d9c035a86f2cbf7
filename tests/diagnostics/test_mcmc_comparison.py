"""The verdict of `Posterior.check`."""

from dataclasses import replace

import pytest

from gmgig_ppl import ConvergenceWarning
from gmgig_ppl.diagnostics.mcmc_comparison import build_verdict, compare_with_mcmc
from tests.inference.engine_cases import fit_case


def test_check_trusts_accurate_fit():
    comparison = fit_case("wide", "em").check()
    assert comparison.trusted
    assert "can be trusted" in comparison.verdict
    assert comparison.table.loc["coefficients", "largest shift"] < 0.2


def test_check_gives_no_verdict_if_sampler_does_not_converge():
    with pytest.warns(ConvergenceWarning, match="num_samples"):
        comparison = fit_case("wide", "em").check(num_samples=6, num_warmup=0)
    assert not comparison.trusted
    assert comparison.verdict.startswith("No verdict")


@pytest.mark.parametrize(
    ("shift", "scale", "expected_text"), [(1, 1, "differ by"), (0, 0.8, "SDs of the")]
)
def test_verdict_rejects_shifted_or_underdispersed_fit(shift, scale, expected_text):
    exact = fit_case("wide", "gibbs").result
    approximation = exact.approximation
    theta_samples = approximation.samples["theta"]
    mean = approximation.theta + shift * theta_samples.std((0, 1))
    perturbed_theta = mean + scale * (theta_samples - approximation.theta)
    perturbed_samples = approximation.samples | {"theta": perturbed_theta}
    perturbed = replace(approximation, theta=mean, samples=perturbed_samples)
    table = compare_with_mcmc(replace(exact, approximation=perturbed), exact, None, seed=0)
    trusted, verdict = build_verdict(table, exact.diagnostics)
    assert not trusted
    assert expected_text in verdict
