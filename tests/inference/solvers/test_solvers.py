"""Every method of every solver, and of the mean-field covariance, against dense algebra."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl.inference.solvers.dense import DenseSolver
from gmgig_ppl.inference.solvers.kronecker import KroneckerSolver
from gmgig_ppl.inference.solvers.low_rank_factor import LowRankUpdateFactor
from gmgig_ppl.inference.solvers.mean_field import MeanFieldCovariance
from gmgig_ppl.inference.solvers.precision import (
    BlockDiagonalPrecision,
    DensePrecision,
    GramSpectrum,
    KroneckerPrecision,
    LikelihoodPrecision,
    compute_design_factor,
)
from gmgig_ppl.inference.solvers.schur import SchurSolver
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.inference.solvers.woodbury import WoodburySolver
from gmgig_ppl.linalg import Dense, Diagonal, LowRankPlusDiagonal
from tests.inference.small_problems import sample_positive_definite
from tests.oracles import dense_solver

ROW_COUNT = 7
SHRUNK_COUNT = 3
TOLERANCE = 1e-9


class Case(NamedTuple):
    solver_type: type
    precision: str  # "kronecker", "tied", "cached", "blocks" or "dense"
    task_structure: type = Diagonal  # of Σ and R
    feature_structure: type = Diagonal
    task_count: int = 4
    effect_count: int = 2
    population_count: int = 0
    has_intercept_slopes: bool = False
    shrunk_count: int = SHRUNK_COUNT


GROUPED = {"effect_count": 4, "population_count": 2, "has_intercept_slopes": True}
CASES = {
    "kronecker_diagonal": Case(KroneckerSolver, "kronecker"),
    "kronecker_dense": Case(KroneckerSolver, "kronecker", Dense, Dense),
    "kronecker_many_tasks": Case(KroneckerSolver, "kronecker", Dense, task_count=10),
    "kronecker_no_effects": Case(KroneckerSolver, "kronecker", Dense, effect_count=0),
    "kronecker_cached_spectrum": Case(KroneckerSolver, "cached", Dense, Dense),
    "kronecker_tied": Case(KroneckerSolver, "tied", Dense, Dense, task_count=10),
    "kronecker_tied_diagonal": Case(KroneckerSolver, "tied"),
    "kronecker_tied_few_tasks": Case(KroneckerSolver, "tied", Dense, task_count=2, effect_count=3),
    "kronecker_tied_no_effects": Case(KroneckerSolver, "tied", Dense, effect_count=0),
    "woodbury_diagonal": Case(WoodburySolver, "kronecker", shrunk_count=ROW_COUNT + 2),
    "woodbury_dense": Case(WoodburySolver, "kronecker", Dense, Dense, shrunk_count=ROW_COUNT + 2),
    "woodbury_full_rank": Case(WoodburySolver, "kronecker", Dense, effect_count=0),
    "schur_diagonal": Case(SchurSolver, "blocks"),
    "schur_dense_features": Case(SchurSolver, "blocks", feature_structure=Dense),
    "schur_shared_design": Case(SchurSolver, "kronecker"),
    "schur_no_effects": Case(SchurSolver, "blocks", effect_count=0),
    "schur_grouped": Case(SchurSolver, "blocks", **GROUPED),
    "schur_grouped_dense_features": Case(SchurSolver, "blocks", feature_structure=Dense, **GROUPED),
    "schur_population_only": Case(SchurSolver, "blocks", population_count=2),
    "dense_grouped": Case(DenseSolver, "dense", Dense, Dense, **GROUPED),
    "dense": Case(DenseSolver, "dense", Dense, Dense),
    "dense_blocks": Case(DenseSolver, "blocks"),
    "dense_shared_design": Case(DenseSolver, "kronecker", Dense),
}


class System(NamedTuple):
    precision: LikelihoodPrecision
    transform: WhiteningTransform
    x: np.ndarray  # the design, (n, 1 or d, P)
    dense_precision: np.ndarray  # Λ, (d P, d P)


def build_system(case):
    rng = np.random.default_rng(0)
    d = case.task_count
    Q = case.effect_count
    D = case.shrunk_count
    has_shared_design = case.solver_type in (KroneckerSolver, WoodburySolver)
    independent_count = 1 if has_shared_design else 3
    P = D + independent_count

    def sample_covariance(structure, size):
        return structure.from_covariance(Dense(sample_positive_definite(rng, size)))

    deviation_scale = rng.uniform(0.5, 2, (d, independent_count))
    effect_scale = np.zeros((Q, P))
    effect_scale[:, :D] = rng.uniform(0.5, 2, (Q, 1))
    if not has_shared_design:
        deviation_scale[:, 0] = 0  # as for a common feature
        effect_scale[:1, D:] = rng.uniform(0.5, 2, independent_count)
    effect_scale[: case.population_count, :D] = rng.uniform(0.5, 2, (case.population_count, D))
    Sigma = sample_covariance(case.task_structure, d)
    Omega = sample_covariance(case.feature_structure, D)
    transform = WhiteningTransform(
        Sigma.cholesky(),
        Omega.cholesky(),
        deviation_scale,
        rng.normal(size=(d, Q)),
        effect_scale,
        rng.normal(size=D) if case.has_intercept_slopes else None,
        case.population_count,
    )

    is_tied = case.precision == "tied"
    R = Sigma.scale(1.7) if is_tied else sample_covariance(case.task_structure, d)
    x = rng.normal(size=(ROW_COUNT, d if case.precision in ("blocks", "dense") else 1, P))
    x -= x.mean(0)
    x[..., -1] = 1
    designs = np.broadcast_to(x, (ROW_COUNT, d, P))
    matrix = np.einsum("nti,ts,nsj->tisj", designs, np.linalg.inv(R.to_dense()), designs)
    if case.precision == "dense":
        precision = DensePrecision(matrix)
    elif case.precision == "blocks":
        precision = BlockDiagonalPrecision(np.einsum("titj->tij", matrix))
    else:
        gram = x[:, 0].T @ x[:, 0]
        spectrum = None
        if case.precision == "cached":  # for another scale of Ω
            spectrum = GramSpectrum.from_gram(gram, Omega.scale(3.0).cholesky())
        precision = KroneckerPrecision(R, gram, spectrum, is_tied, compute_design_factor(gram))
    return System(precision, transform, x, matrix.reshape(d * P, d * P))


def get_z_shape(system):
    d, Q, _, P = system.transform.sizes
    return d + Q, P


def build_basis(system):
    """Return the identity matrix over z, with each row in the shape of z."""
    shape = get_z_shape(system)
    return np.eye(np.prod(shape)).reshape(-1, *shape)


def compute_sample_moments(solver_type, system, gradient):
    """Return the exact mean and covariance of `sample`, which is affine in its noise."""
    mean = solver_type.sample(system.precision, system.transform, gradient, np.zeros_like(gradient))
    paths = [
        (solver_type.sample(system.precision, system.transform, gradient, noise) - mean).ravel()
        for noise in build_basis(system)
    ]
    return mean.ravel(), np.transpose(paths) @ paths


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def system(case):
    return build_system(case)


def test_whitening_transform_matches_dense_matrix(system):
    d, _, _, P = system.transform.sizes
    A = dense_solver.build_whitening_matrix(system.transform)
    applied = system.transform.apply(build_basis(system))
    assert_allclose(applied.reshape(A.T.shape), A.T, atol=TOLERANCE)
    transposed = system.transform.apply_transpose(np.eye(d * P).reshape(-1, d, P))
    assert_allclose(transposed.reshape(A.shape), A, atol=TOLERANCE)


def test_precision_matches_dense_matrix(system):
    d, _, _, P = system.transform.sizes
    expected = system.dense_precision.reshape(d, P, d, P)
    assert_allclose(system.precision.to_dense(), expected, atol=TOLERANCE)
    blocks = np.einsum("titj->tij", expected)
    assert_allclose(system.precision.get_task_blocks(), blocks, atol=TOLERANCE)
    assert system.precision.couples_tasks == expected[0, :, 1].any()
    if factors := system.precision.factorize_tasks():
        task_precision, grams = factors
        product = task_precision[:, None, :, None] * grams.transpose(1, 0, 2)
        assert_allclose(product, expected, atol=TOLERANCE)


def test_low_rank_update_factor_matches_dense_matrix():
    rng = np.random.default_rng(0)
    covariance = Diagonal(rng.uniform(0.1, 3, 6)).add_low_rank(rng.normal(size=(6, 2)))
    assert isinstance(covariance, LowRankPlusDiagonal)
    expected = covariance.to_dense()
    factor = LowRankUpdateFactor.from_covariance(covariance)
    dense = factor.to_dense()
    assert_allclose(dense @ dense.T, expected, atol=TOLERANCE)
    assert_allclose(factor.T @ np.eye(6), dense.T, atol=TOLERANCE)
    assert_allclose(factor.transform_rows(expected), expected @ dense.T, atol=TOLERANCE)
    assert_allclose(factor.solve(dense), np.eye(6), atol=TOLERANCE)
    assert_allclose(2 * factor.log_det(), np.linalg.slogdet(expected)[1])
    sds, correlation_factor = factor.split_scales()
    assert_allclose(sds**2, expected.diagonal())
    assert_allclose(sds[:, None] * correlation_factor.to_dense(), dense, atol=TOLERANCE)


def test_apply_factor_transpose_is_adjoint_of_apply_factor(case, system):
    solver = case.solver_type.from_precision(system.precision, system.transform)
    basis = build_basis(system)
    factor = solver.apply_factor(basis).reshape(len(basis), -1).T
    actual = [solver.apply_factor_transpose(gradient).ravel() for gradient in basis]
    assert_allclose(actual, factor, atol=TOLERANCE)


def test_compute_mean_and_sample_match_dense_conditional(case, system):
    expected_cov = dense_solver.compute_exact_covariance(system.transform, system.dense_precision)
    gradient = np.random.default_rng(1).normal(size=get_z_shape(system))
    expected_mean = expected_cov @ gradient.ravel()
    solver = case.solver_type.from_precision(system.precision, system.transform)
    assert_allclose(solver.compute_mean(gradient).ravel(), expected_mean, atol=TOLERANCE)
    mean, covariance = compute_sample_moments(case.solver_type, system, gradient)
    assert_allclose(mean, expected_mean, atol=TOLERANCE)
    assert_allclose(covariance, expected_cov, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "uses_cholesky"),
    [
        ("kronecker_dense", True),
        ("kronecker_tied", True),
        ("kronecker_many_tasks", False),
        ("kronecker_cached_spectrum", False),
    ],
)
def test_kronecker_sample_selects_cholesky_path(name, uses_cholesky):
    """The two paths have different factors, so the same noise gives different draws."""
    system = build_system(CASES[name])
    noise = np.random.default_rng(1).normal(size=get_z_shape(system))
    draw = KroneckerSolver.sample(system.precision, system.transform, np.zeros_like(noise), noise)
    solver = KroneckerSolver.from_precision(system.precision, system.transform)
    assert np.allclose(draw, solver.apply_factor(noise)) != uses_cholesky


def test_sample_comparison_detects_incorrect_tied_flag():
    system = build_system(CASES["kronecker_many_tasks"])
    system = system._replace(precision=replace(system.precision, is_tied=True))
    _, covariance = compute_sample_moments(KroneckerSolver, system, np.zeros(get_z_shape(system)))
    expected = dense_solver.compute_exact_covariance(system.transform, system.dense_precision)
    assert np.abs(covariance - expected).max() > 0.01


@pytest.mark.parametrize("mean_field", [False, True], ids=["exact", "mean_field"])
class TestCoefficientCovariance:
    @pytest.fixture
    def covariance(self, case, system, mean_field):
        arguments = (system.precision, system.transform)
        if mean_field:
            return MeanFieldCovariance.from_precision(case.solver_type, *arguments)
        return case.solver_type.from_precision(*arguments)

    @pytest.fixture
    def z_cov(self, system, mean_field):
        arguments = (system.transform, system.dense_precision)
        if mean_field:
            return dense_solver.compute_mean_field_covariance(*arguments)
        return dense_solver.compute_exact_covariance(*arguments)

    @pytest.fixture
    def theta_cov(self, system, z_cov):
        d, _, _, P = system.transform.sizes
        A = dense_solver.build_whitening_matrix(system.transform)
        return (A @ z_cov @ A.T).reshape(d, P, d, P)

    def test_factor_and_log_det(self, system, covariance, z_cov):
        paths = covariance.apply_factor(build_basis(system)).reshape(z_cov.shape)
        assert_allclose(paths.T @ paths, z_cov, atol=TOLERANCE)
        log_det = np.linalg.slogdet(z_cov)[1]
        assert_allclose(2 * covariance.compute_factor_log_det(), log_det, atol=TOLERANCE)

    def test_traces(self, case, system, covariance, z_cov):
        d, Q, D, P = system.transform.sizes
        shrunk = z_cov.reshape(d + Q, P, d + Q, P)[:, :D, :, :D]
        row_traces = np.einsum("tjsj->ts", shrunk)
        tasks = case.task_structure.from_covariance(Dense(row_traces[:d, :d]))
        is_under_omega = np.r_[np.ones(d), np.arange(Q) >= case.population_count]
        column_traces = np.einsum("t,titj->ij", is_under_omega, shrunk)
        features = case.feature_structure.from_covariance(Dense(column_traces))
        variances = z_cov.diagonal().reshape(d + Q, P)

        traces = covariance.compute_traces()
        assert_allclose(traces.tasks.to_array(), tasks.to_array(), atol=TOLERANCE)
        assert_allclose(traces.task_effects, row_traces[:d, d:], atol=TOLERANCE)
        assert_allclose(traces.effects, row_traces[d:, d:], atol=TOLERANCE)
        assert_allclose(traces.features.to_array(), features.to_array(), atol=TOLERANCE)
        assert_allclose(traces.independent_variances, variances[:, D:], atol=TOLERANCE)

        if not case.has_intercept_slopes:
            assert traces.intercept_slopes is None
            return
        A = dense_solver.build_whitening_matrix(system.transform).reshape(d, P, d + Q, P)
        to_deviations = A[:, :D] * is_under_omega[:, None]
        with_intercepts = z_cov.reshape(d + Q, P, d + Q, P)[:d, -1]
        expected = np.einsum("tjrp,trp->j", to_deviations, with_intercepts)
        assert_allclose(traces.intercept_slopes, expected, atol=TOLERANCE)

    def test_task_covariances(self, covariance, theta_cov):
        expected = np.einsum("titj->tij", theta_cov)
        assert_allclose(covariance.get_task_covariances(), expected, atol=TOLERANCE)
        assert_allclose(covariance.get_task_covariances(slice(1, 2)), expected[1:2], atol=TOLERANCE)

    def test_predictor_variance(self, covariance, theta_cov):
        x = np.random.default_rng(1).normal(size=(5, theta_cov.shape[-1]))
        expected = np.einsum("ni,titj,nj->nt", x, theta_cov, x)
        assert_allclose(covariance.compute_predictor_variance(x), expected, atol=TOLERANCE)

    def test_predictor_covariances_and_their_sum(self, case, system, covariance, theta_cov):
        x = system.x
        designs = np.broadcast_to(x, (len(x), *theta_cov.shape[:2]))
        expected = np.einsum("nti,tisj,nsj->nts", designs, theta_cov, designs)
        assert_allclose(covariance.compute_predictor_covariance(x), expected, atol=TOLERANCE)

        gram = np.einsum("nti,nsj->tisj", x, x)
        for structure in [Diagonal] if case.solver_type is SchurSolver else [Diagonal, Dense]:
            actual = covariance.sum_predictor_covariances(gram, structure)
            expected_sum = structure.from_covariance(Dense(expected.sum(0)))
            assert_allclose(actual.to_array(), expected_sum.to_array(), atol=TOLERANCE)
