"""The comparison of a posterior's outputs with those that release 0.1.0 recorded."""

from pathlib import Path

import numpy as np
import pytest

from tests.reference_cases import CASES

FIXTURE_DIRECTORY = Path(__file__).parent / "io" / "fixtures"
# Relative to the largest entry of an output. Near the optimum, the ELBO cannot resolve a relative
# change of the parameters below the square root of the machine epsilon.
ROUNDING_TOLERANCE = 1e-6
# These cases estimate a normalizer by sampling, which takes seconds to compile.
_MGIG_CASES = ("paper", "paper_giw", "matrix_priors")


def list_cases(*methods, slow=False):
    """Return the names of the cases with these engines, as parameters of a test."""
    return [
        pytest.param(name, marks=[pytest.mark.slow] * (slow or name in _MGIG_CASES))
        for name, case in CASES.items()
        if case.method in methods
    ]


def read_expected_outputs(name):
    return dict(np.load(FIXTURE_DIRECTORY / "version_1" / f"{name}.expected.npz"))


def assert_outputs_match(outputs, expected_outputs, tolerance=ROUNDING_TOLERANCE):
    for name, actual in outputs.items():
        expected = expected_outputs[name]
        if expected.dtype.kind == "U":
            assert actual == expected, name
        else:
            assert np.isfinite(expected).all(), name
            scale = np.abs(expected).max(initial=0)
            np.testing.assert_allclose(
                actual, expected, rtol=0, atol=tolerance * scale, err_msg=name
            )
