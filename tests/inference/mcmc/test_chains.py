"""The options that both samplers accept."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gmgig_ppl import fit
from tests.inference.engine_cases import X, Y, fit_case, resolve_case, sample_case


def test_thinning_and_summarize_do_not_change_chain():
    samples = sample_case("wide", "gibbs")
    thinned = sample_case("wide", "gibbs", thinning=4)
    np.testing.assert_array_equal(thinned["W"], samples["W"][:, 3::4])
    summarized = fit_case("wide", "gibbs", summarize=("R",)).result.approximation
    assert "R" not in summarized.samples
    np.testing.assert_allclose(summarized.covariances["R"].to_array(), samples["R"].mean((0, 1)))


def test_samples_differ_between_chains_and_seeds():
    W = sample_case("wide", "gibbs")["W"]
    assert (W[0] != W[1]).all()
    assert (sample_case("wide", "gibbs", seed=1)["W"] != W).all()


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_sampler_rejects_num_samples_above_memory_limit(method):
    with pytest.raises(ValueError, match="thinning="):
        fit(resolve_case("wide"), X, Y, method=method, num_samples=10**9)


@pytest.mark.slow
def test_chains_with_batched_factorizations_do_not_deadlock():
    script = """
import numpy as np, gmgig_ppl
rng = np.random.default_rng(0)
X = rng.normal(size=(4000, 13))
task = np.arange(4000) % 200
y = (X * rng.normal(1, 0.5, (200, 13))[task]).sum(1) + rng.normal(size=4000)
posterior = gmgig_ppl.fit(gmgig_ppl.GMGIG(), X, y, task=task, method="gibbs", num_samples=200)
print(posterior.diagnostics.message)
"""
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, timeout=600, env=environment)
    assert b"4 chains of 200 draws" in result.stdout
