"""`GMGIGGuide` under `numpyro.infer.SVI`, in float32."""

import jax
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO

from gmgig_ppl import GMGIGGuide
from gmgig_ppl.inference.eager_fit import evaluate_eagerly, fit_em_to_observations
from gmgig_ppl.inference.em.optimization import EMConfig
from tests.inference.engine_cases import CASES, MAX_Z_SCORE, fit_case, resolve_case

STEP_COUNT = 3000
# The largest SD over seeds of an entry of Adam's last E[W] in the case "wide", in posterior SDs.
WIDE_STANDARD_ERROR = 0.016


def compute_em_optimum(model, case):
    """Return E[W] under EM's q. `Posterior.coef` adds a Laplace correction for any hyperpriors."""
    with evaluate_eagerly():
        _, result = fit_em_to_observations(*model.bind_arguments(case.X, case.Y), EMConfig())
        theta = result.coefficient_prior.compute_theta(result.info.z)
    return result.problem.design.to_user_coefficients(theta)[0]


def compute_shift_from_em(model, guide, case_name):
    """Run SVI, and return the largest difference from EM's E[W], in posterior SDs."""
    case = CASES[case_name]
    optimizer = numpyro.optim.Adam(lambda step: 0.1 * 0.01 ** (step / STEP_COUNT))
    svi = SVI(model, guide, optimizer, Trace_ELBO())

    @jax.jit  # NumPyro's eager initialization compiles each operation separately
    def fit_coefficient_mean(key):
        params = svi.run(key, STEP_COUNT, case.X, case.Y, progress_bar=False).params
        point_mass_params = params | {"W_log_scale": params["W_log_scale"] - 20}
        return handlers.seed(handlers.substitute(guide, point_mass_params), key)(case.X)["W"]

    W = np.asarray(fit_coefficient_mean(jax.random.PRNGKey(0)))
    expected = compute_em_optimum(resolve_case(case_name), case)
    return np.abs((W - expected) / fit_case(case_name, "em").coef_sd).max()


@pytest.mark.versions
def test_guide_remains_at_em_optimum_under_numpyro_svi():
    model = resolve_case("wide")
    shift = compute_shift_from_em(model, GMGIGGuide(model), "wide")
    assert shift < MAX_Z_SCORE * WIDE_STANDARD_ERROR


@pytest.mark.slow
def test_guide_reaches_em_optimum_for_unresolved_paper_model():
    model = CASES["paired_paper"].model
    assert compute_shift_from_em(model, GMGIGGuide(model, warm_start=False), "paired_paper") < 0.1
