"""Files that release 0.1.0 wrote give the outputs that they gave then."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from gmgig_ppl import load
from tests import reference_cases, sample_data
from tests.reference_cases import CASES
from tests.reference_outputs import (
    FIXTURE_DIRECTORY,
    assert_outputs_match,
    list_cases,
    read_expected_outputs,
)

STORED_CLASSES = """
    Basis Blocks Centered Context Covariates Dataset Dense Diagnostics Draws Factors Formula Frame
    GMGIG Isotropic Kronecker Layout NewTask RowSpace Rows Scatter Schema Statistics
"""
STORED_DISTRIBUTIONS = """
    ExpandedDistribution Exponential GIG Gamma HalfCauchy HalfNormal Independent InverseGamma
    InverseWishart LKJ LKJCholesky LogNormal MGIG MGIGCholesky Wishart
"""
ALL_CASES = list_cases("em", "svi", "gibbs", "nuts")
# The covariance of the effects in a new task's prior is estimated from 2,000 samples, so an SD has
# a relative standard error of at most 1.6%. The samples depend on LAPACK's choice of eigenvectors.
NEW_TASK_TOLERANCE = 4 * 0.016 * 2**0.5
NEW_TASK_OUTPUTS = ("population_std", "add_task_coef", "add_task_coef_sd")


def load_fixture(name):
    return load(FIXTURE_DIRECTORY / "version_1" / f"{name}.npz", **CASES[name].load_functions)


def compute_expected_update(name):
    """`update` resolves the declared model again, so the record holds only if that was resolved."""
    if name == "resolved_model":
        return read_expected_outputs(name)
    # A model of version 1 has no row factors.
    case = replace(
        CASES[name], build_model=lambda: CASES[name].build_model().replace(residual_rank=0)
    )
    return reference_cases.compute_update_outputs(case, reference_cases.fit_case(case))


def test_fixtures_cover_every_stored_class():
    class_names = set()
    for name in CASES:
        header = np.load(FIXTURE_DIRECTORY / "version_1" / f"{name}.npz")["header"]
        class_names.update(re.findall(r'"class": "(\w+)"', header.tobytes().decode()))
    assert class_names == {*STORED_CLASSES.split(), *STORED_DISTRIBUTIONS.split()}


@pytest.mark.parametrize("name", ALL_CASES)
def test_loaded_fixture_gives_recorded_outputs(name):
    outputs = reference_cases.compute_outputs(CASES[name], load_fixture(name))
    assert_outputs_match(outputs, read_expected_outputs(name), tolerance=1e-9)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].supports_new_tasks])
def test_loaded_fixture_predicts_and_adds_new_tasks(name):
    outputs = reference_cases.compute_new_task_outputs(CASES[name], load_fixture(name))
    expected = read_expected_outputs(name)
    sampled_outputs = {key: outputs.pop(key) for key in NEW_TASK_OUTPUTS}
    assert_outputs_match(outputs, expected)
    assert_outputs_match(sampled_outputs, expected, NEW_TASK_TOLERANCE)


@pytest.mark.parametrize("name", list_cases("em"))
def test_loaded_fixture_updates_like_new_fit(name):
    posterior = load_fixture(name)
    if reference_cases.can_update(CASES[name]):
        outputs = reference_cases.compute_update_outputs(CASES[name], posterior)
        assert_outputs_match(outputs, compute_expected_update(name))
    else:
        with pytest.raises(ValueError, match="added task|needs the training rows"):
            reference_cases.compute_update_outputs(CASES[name], posterior)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["correlation_priors", "function_prior", "gibbs_wide"])
def test_loaded_fixture_updates_with_its_stochastic_engine(name):
    posterior = load_fixture(name)
    updated = posterior.update(**CASES[name].make_data(3), progress=False)
    # The priors of the first case are all explicit, so its record still applies.
    expected = (
        read_expected_outputs(name)
        if name == "correlation_priors"
        else compute_expected_update(name)
    )
    assert updated.method == posterior.method
    # 800 draws, or SVI's averaged iterates, have a standard error below 0.05 posterior SDs.
    shifts = (updated.coef - expected["update_coef"]) / expected["update_coef_sd"]
    assert np.abs(shifts).max() < 4 * 0.05 * 2**0.5


@pytest.mark.parametrize("name", ALL_CASES)
def test_fixture_saved_again_in_current_format_gives_identical_outputs(name, tmp_path):
    case = CASES[name]
    posterior = load_fixture(name)
    posterior.save(tmp_path / "fit.npz", rows=case.save_rows)
    reloaded = load(tmp_path / "fit.npz", **case.load_functions)
    assert repr(reloaded) == repr(posterior)
    np.testing.assert_equal(reloaded.draws(8), posterior.draws(8))
    np.testing.assert_equal(
        reference_cases.compute_outputs(case, reloaded),
        reference_cases.compute_outputs(case, posterior),
    )


@pytest.mark.versions
def test_formula_fixture_gives_recorded_outputs():
    posterior = load(FIXTURE_DIRECTORY / "version_1_formula.npz")
    expected = json.loads((FIXTURE_DIRECTORY / "version_1_formula.json").read_text())
    frame = sample_data.make_long_frame().head(3)
    lower, upper = posterior.predict_interval(frame)
    outputs = {
        "mean": posterior.predict(frame),
        "lower": lower,
        "upper": upper,
        "coef": posterior.coef,
        "correlation": posterior.task_correlation,
        "elbo": posterior.elbo,
    }
    for name, actual in outputs.items():
        np.testing.assert_allclose(actual, expected[name], rtol=1e-10)
    assert [posterior.tasks, posterior.features] == expected["names"]
    assert [posterior.method, posterior.converged, posterior.diagnostics.message] == expected["fit"]
