"""New fits against the reference outputs of each engine, data layout and family.

Each fit uses the model that the reference resolved, so it does not depend on today's defaults.
"""

from dataclasses import replace

import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size

from gmgig_ppl import load
from tests import reference_cases
from tests.reference_cases import CASES
from tests.reference_outputs import (
    FIXTURE_DIRECTORY,
    assert_outputs_match,
    list_cases,
    read_expected_outputs,
)

MAX_STANDARD_ERRORS = 4.0
# SVI follows the reference's random numbers only if the JAX version is the same. Otherwise it
# differs by the Monte Carlo error of its averaged iterates.
MAX_SVI_SHIFT = 0.1


def load_reference(name):
    return load(FIXTURE_DIRECTORY / "version_1" / f"{name}.npz", **CASES[name].load_functions)


def refit_reference(name):
    case = CASES[name]
    options = {key: value for key, value in case.fit_options.items() if key != "task_features"}
    case = replace(case, build_model=lambda: load_reference(name).model, fit_options=options)
    return reference_cases.fit_case(case)


@pytest.mark.parametrize("name", list_cases("em"))
def test_em_matches_reference_to_rounding_error(name):
    outputs = reference_cases.compute_outputs(CASES[name], refit_reference(name))
    del outputs["labels"]  # a saved pandas Timestamp is loaded as a datetime
    assert_outputs_match(outputs, read_expected_outputs(name))


@pytest.mark.parametrize("name", list_cases("svi", slow=True))
def test_svi_matches_reference(name):
    posterior = refit_reference(name)
    expected = read_expected_outputs(name)
    assert np.abs((posterior.coef - expected["coef"]) / expected["coef_sd"]).max() < MAX_SVI_SHIFT
    assert np.abs(posterior.coef_sd / expected["coef_sd"] - 1).max() < MAX_SVI_SHIFT


@pytest.mark.parametrize("name", list_cases("gibbs", "nuts", slow=True))
def test_sampler_matches_reference_within_monte_carlo_error(name):
    posteriors = [refit_reference(name), load_reference(name)]
    samples = [posterior.result.moments.sample(None, 0)["W"] for posterior in posteriors]
    center = samples[1].mean((0, 1))
    for values in (samples, [np.abs(W - center) for W in samples]):
        variance = sum(x.var((0, 1)) / np.abs(effective_sample_size(x)) for x in values)
        difference = values[0].mean((0, 1)) - values[1].mean((0, 1))
        assert np.abs(difference / variance**0.5).max() < MAX_STANDARD_ERRORS
