"""The paper's pull and push estimators."""

import jax
import numpy as np
import pytest

from gmgig_ppl.distributions import MGIG
from tests.oracles.mgig import load_reference_cases

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("estimator", ["pull", "push"])
def test_estimate_is_accurate_or_raises(estimator):
    success_count = 0
    for case in load_reference_cases(p=2):
        try:
            errors = case.compute_errors(estimator=estimator, alpha=2, beta=1.5)
        except ValueError as error:
            error_message = str(error)
        else:
            success_count += 1
            assert errors["log_normalizer"] < 4 * errors["standard_error"], case
            assert max(errors["mean"], errors["reciprocal_mean"]) < 0.15, case
    assert success_count >= 4
    assert "out of its range" in error_message


@pytest.mark.versions
def test_failed_estimate_is_nan_if_traced():
    def compute_log_normalizer(nu):
        return MGIG(1e4 * np.eye(2), 1e4 * np.eye(2), nu, estimator="pull").log_normalizer

    value, _ = jax.value_and_grad(compute_log_normalizer)(1.0)
    assert np.isnan(value)


def test_alpha_affects_only_pull_and_beta_only_push():
    def run_estimator(estimator, **options):
        return MGIG(np.eye(2), np.eye(2), 0.2, estimator=estimator, **options).log_normalizer

    assert run_estimator("pull", alpha=2) != run_estimator("pull") == run_estimator("pull", beta=2)
    assert run_estimator("push", beta=2) != run_estimator("push") == run_estimator("push", alpha=2)
