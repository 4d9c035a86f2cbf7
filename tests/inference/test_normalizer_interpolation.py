"""The interpolated log-normalizer of an MGIG prior with a random ν."""

import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density

from gmgig_ppl import MGIG
from gmgig_ppl.inference.normalizer_interpolation import interpolate_normalizer
from gmgig_ppl.model.covariance_priors import FunctionPrior
from tests.inference.engine_cases import IDENTITY, MAX_Z_SCORE, d, declare_mgig_with_random_nu


def compute_log_density(prior, nu):
    sites = {"nu": np.array(nu), "Sigma": IDENTITY + 0.2}
    return log_density(prior.with_size(d).sample_site, ("Sigma",), {}, sites)[0]


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_interpolation_preserves_density_of_prior_with_random_nu():
    prior = FunctionPrior(declare_mgig_with_random_nu)
    interpolated = interpolate_normalizer("Sigma", prior)
    assert handlers.seed(interpolated.function, 0)().estimator == "closed_form"
    for nu in (-40.0, -3.3, -0.7, 0.05, 1.2, 6.0):
        # An interpolation node has the same standard error as this estimate.
        standard_error = 2**0.5 * MGIG(IDENTITY, 2 * IDENTITY, nu).log_normalizer_error
        difference = compute_log_density(interpolated, nu) - compute_log_density(prior, nu)
        assert abs(difference) < MAX_Z_SCORE * standard_error + 1e-3


def test_prior_with_random_psi_is_not_interpolated():
    def declare_mgig_with_random_psi():
        return MGIG(IDENTITY * np.exp(declare_mgig_with_random_nu().nu), IDENTITY, 1.0)

    prior = FunctionPrior(declare_mgig_with_random_psi)
    assert interpolate_normalizer("Sigma", prior) is prior
