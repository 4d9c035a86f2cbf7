"""A fit modifies no argument or global setting, and reports only progress and warnings."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tqdm import tqdm

from gmgig_ppl import GMGIG, ConvergenceWarning, fit
from tests import sample_data
from tests.error_messages import build_message_pattern
from tests.sample_data import fit_default


def test_input_arrays_and_jax_config_are_not_modified():
    X, Y = sample_data.make_wide_data(missing_fraction=0.2)
    weights = np.ones(60)
    offset = np.zeros((60, 3))
    initial_config = dict(jax.config.values)
    for array in (X, Y, weights, offset):
        array.flags.writeable = False
    posterior = fit_default(X, Y, weights=weights, offset=offset)
    posterior.predict(X, given=Y, offset=offset)
    posterior.log_density(X, Y, offset=offset)
    posterior.update(X, Y, weights=weights, offset=offset)
    assert jax.config.values == initial_config
    assert jax.numpy.ones(1).dtype == np.float32


def test_posterior_does_not_alias_inputs_or_outputs():
    X, Y = sample_data.make_wide_data()
    posterior = fit_default(X, Y)
    for array in (X, Y, posterior.coef, posterior.intercept, posterior.coef_sd):
        array[:] = 0
    expected = sample_data.get_wide_posterior()
    sample_data.assert_same_fit(posterior, expected)

    # to_arviz computes both groups from the posterior's stored X and Y.
    inference_data = posterior.to_arviz(num_draws=20)
    assert_array_equal(inference_data.observed_data["Y"], sample_data.make_wide_data()[1])
    expected_log_likelihood = expected.to_arviz(num_draws=20).log_likelihood["Y"]
    assert_allclose(inference_data.log_likelihood["Y"], expected_log_likelihood)


@pytest.mark.parametrize("progress", [False, True])
def test_progress_bar_is_written_to_stderr_only_if_enabled(progress, capfd, monkeypatch):
    initialize_bar = tqdm.__init__

    def initialize_bar_without_delay(self, *args, **options):
        initialize_bar(self, *args, **options | {"delay": 0})

    monkeypatch.setattr(tqdm, "__init__", initialize_bar_without_delay)
    fit(GMGIG(), *sample_data.make_wide_data(), progress=progress)
    output = capfd.readouterr()
    assert output.out == ""
    assert bool(output.err) == progress


def test_reaching_max_iterations_issues_convergence_warning():
    with pytest.warns(ConvergenceWarning, match="max_iterations"):
        posterior = fit_default(*sample_data.make_wide_data(), max_iterations=1)
    assert not posterior.converged


def test_weights_summing_to_one_issue_warning():
    with pytest.warns(UserWarning, match=build_message_pattern("weights", "sum", "1")):
        fit_default(
            *sample_data.make_wide_data(), weights=np.full(60, 1 / 60), weight_type="frequency"
        )
