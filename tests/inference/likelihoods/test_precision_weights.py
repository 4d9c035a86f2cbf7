"""With precision weights, each likelihood term and the NumPyro model have y ~ p(η, R / w)."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

from gmgig_ppl import GMGIG
from gmgig_ppl.inference.likelihoods.gaussian import compute_log_likelihood
from gmgig_ppl.linalg import Dense, Diagonal
from gmgig_ppl.model.numpyro_model import sample_observations
from gmgig_ppl.model.responses import ResponseModel
from tests.inference.small_problems import (
    build_dataset,
    build_initial_problem,
    mask_responses,
    sample_positive_definite,
    simulate_arguments,
)

STEP_SIZE = 1e-6


def compute_reference(family, rows, eta, R):
    total = 0.0
    for index, (y, weight) in enumerate(zip(rows.Y, rows.weights, strict=True)):
        observed = ~np.isnan(y)
        if not observed.any():
            continue
        covariance = R[np.ix_(observed, observed)] / weight
        residuals = (y - eta[index])[observed]
        if family == "student_t":
            total += stats.t.logpdf(residuals, 4, scale=covariance.diagonal() ** 0.5).sum()
        else:
            total += stats.multivariate_normal.logpdf(residuals, cov=covariance)
    return total


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("family", "structure", "missing_fraction"),
    [
        ("gaussian", "diagonal", 0),
        ("gaussian", "diagonal", [0.1, 0.3, 0.6]),
        ("gaussian", "full", 0),
        ("gaussian", "full", 0.1),  # imputed
        ("gaussian", "full", 0.5),  # marginalized
        ("student_t", "diagonal", 0.2),
    ],
)
def test_log_likelihood_and_its_gradient_in_residual_cov(family, structure, missing_fraction):
    rng = np.random.default_rng(0)
    arguments = mask_responses(simulate_arguments("wide", rng, 40), missing_fraction, rng)
    weights = rng.lognormal(3, 1, 40)
    dataset = build_dataset(arguments | {"weights": weights, "precisions": weights})
    rows = dataset.observations
    model = GMGIG(likelihood=family, residual_cov=structure)
    spec, problem = build_initial_problem(model, dataset)
    theta = 0.3 * rng.normal(size=(3, 5))
    eta = problem.design.transform_features(rows.X) @ theta.T + problem.design.intercept_loc
    covariance_type = Dense if structure == "full" else Diagonal
    R = covariance_type.from_covariance(Dense(sample_positive_definite(rng, 3)))
    expected = compute_reference(family, rows, eta, R.to_dense())

    with handlers.trace() as trace:
        sample_observations(
            ResponseModel.from_spec(spec.family, None, None), {}, rows, eta, R, condition=True
        )
    site = trace["Y"]
    assert_allclose((site["scale"] * site["fn"].log_prob(site["value"])).sum(), expected)

    likelihood = problem.likelihood
    point_mass = SimpleNamespace(
        get_task_covariances=lambda: np.zeros((3, 5, 5)),
        sum_predictor_covariances=lambda gram, structure: R.scale(0.0),
        compute_predictor_covariance=lambda x: np.zeros((len(x), 3, 3)),
    )
    auxiliary = likelihood.init_auxiliary()
    if hasattr(likelihood, "coefficient_scale"):
        auxiliary = theta / likelihood.coefficient_scale
    expansion = likelihood.expand(auxiliary, theta, R)
    value, scatter, _ = likelihood.compute_expectation(expansion, theta, point_mass, R)
    assert_allclose(value, expected)

    # The update of R sees only the scatter and the count, which must give the same gradient.
    step = covariance_type.from_covariance(Dense(sample_positive_definite(rng, 3)))
    ends = [R + step.scale(sign * STEP_SIZE) for sign in (-1, 1)]
    assert_allclose(
        np.diff([compute_log_likelihood(scatter, likelihood.total_weight, end) for end in ends]),
        np.diff([compute_reference(family, rows, eta, end.to_dense()) for end in ends]),
        rtol=1e-5,
    )
