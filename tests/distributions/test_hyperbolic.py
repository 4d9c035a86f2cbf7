"""The matrix generalized hyperbolic distribution, against Monte Carlo mixtures and SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from gmgig_ppl.distributions import (
    MGIG,
    MatrixGeneralizedHyperbolic,
    MatrixLaplace,
    MatrixT,
    MatrixVarianceGamma,
)

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)
SAMPLE_COUNT = 4000
PSI = np.array([[2.0, 0.6], [0.6, 1]])
PHI = np.array([[1.0, -0.8], [-0.8, 3]])
ROW_COV = np.array([[1.0, 0.5, 0], [0.5, 2, -0.3], [0, -0.3, 0.7]])
LOC, W = np.random.default_rng(0).normal(size=(2, 3, 2)) / 2
ONE = np.ones((1, 1))


@pytest.mark.parametrize(
    "marginal",
    [
        MatrixGeneralizedHyperbolic(LOC, ROW_COV, MGIG(PSI, PHI, 0.3)),
        MatrixGeneralizedHyperbolic(0, ROW_COV[:1, :1], MGIG(PSI, PHI, -2.0)),
        MatrixVarianceGamma(2.0, 0, ROW_COV[:1, :1], PHI),
        MatrixLaplace(LOC, ROW_COV, PHI),
    ],
    ids=["gap", "single_row", "singular_posterior_psi", "laplace"],
)
def test_log_prob_matches_mixture_of_matrix_normals(marginal):
    row_count = marginal.event_shape[0]
    Omega = np.asarray(marginal.column_cov.sample(KEY, (SAMPLE_COUNT,)))
    residual = W[:row_count] - marginal.loc
    scatter = residual.T @ np.linalg.solve(marginal.row_cov, residual)
    quadratic_forms = np.sum(np.linalg.inv(Omega) * scatter, axis=(1, 2))
    column_terms = np.linalg.det(2 * np.pi * Omega) ** (row_count / 2)
    densities = np.exp(-quadratic_forms / 2) / (column_terms * np.linalg.det(marginal.row_cov))
    actual = np.exp(marginal.log_prob(W[:row_count]))
    assert abs(actual - densities.mean()) < 4 * stats.sem(densities)


def test_samples_have_kronecker_covariance():
    marginal = MatrixGeneralizedHyperbolic(LOC, ROW_COV, MGIG(PSI, PHI, 0.3))
    residuals = np.reshape(marginal.sample(KEY, (SAMPLE_COUNT,)) - marginal.mean, (SAMPLE_COUNT, 6))
    products = residuals[:, None] * residuals[..., None]
    expected = np.kron(ROW_COV, marginal.column_cov.mean)
    assert np.all(np.abs(products.mean(axis=0) - expected) < 4 * stats.sem(products))
    np.testing.assert_allclose(marginal.variance.ravel(), np.diag(expected))


def test_univariate_log_prob_matches_scipy():
    x = np.array([-3.0, 0.5, 0.6, 8])
    for distribution, reference in (
        (
            MatrixGeneralizedHyperbolic(0.5, 4 * ONE, MGIG(2 * ONE, 3 * ONE, -0.7)),
            stats.genhyperbolic(-0.7, 6**0.5, 0, 0.5, 8**0.5),
        ),
        (MatrixLaplace(0.4, 4 * ONE, 9 * ONE), stats.laplace(0.4, 2 / 3)),
    ):
        actual = distribution.log_prob(x[:, None, None])
        np.testing.assert_allclose(actual, reference.logpdf(x), rtol=1e-10)
    assert MatrixVarianceGamma(0.4, 0, ONE, ONE).log_prob(0 * ONE) == np.inf


def test_matrix_t_matches_scipy_as_jit_argument():
    marginal = MatrixT(3.5, 0, 2 * ONE, PSI)
    expected = stats.multivariate_t(shape=2 * PSI / 3.5, df=3.5).logpdf(W[0])
    actual = jax.jit(lambda distribution: distribution.log_prob(W[:1]))(marginal)
    assert actual == pytest.approx(expected, rel=1e-10)
    # The transpose of a matrix T variable is also matrix T.
    transposed = MatrixT(3.5, 0, PSI, 2 * ONE).log_prob(W[:1].T)
    assert transposed == pytest.approx(expected, rel=1e-10)


def test_errors_name_invalid_argument():
    with pytest.raises(ValueError, match="loc has shape"):
        MatrixLaplace(LOC.T, ROW_COV, PHI)
    with pytest.raises(ValueError, match="row_cov must be a square"):
        MatrixLaplace(0, LOC, PHI)
    with pytest.raises(TypeError, match="column_cov must be an MGIG"):
        MatrixGeneralizedHyperbolic(0, ROW_COV, PSI)
