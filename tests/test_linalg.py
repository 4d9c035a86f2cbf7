"""The covariance and factor types against dense NumPy, on seeded random matrices."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag

from gmgig_ppl import linalg
from gmgig_ppl.linalg import Dense, Diagonal, LowRankPlusDiagonal

STRUCTURES = [Dense, Diagonal, LowRankPlusDiagonal]
SIZES = [1, 2, 5]

assert_allclose = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-11, equal_nan=False)


def sample_covariance(structure, size, rng):
    """Return a covariance of this type, and its matrix."""
    variances = rng.uniform(0.2, 3, size)
    if structure is Diagonal:
        return Diagonal(variances), np.diag(variances)
    factor = rng.normal(size=(size, 2))
    matrix = np.diag(variances) + factor @ factor.T
    return Dense(matrix) if structure is Dense else LowRankPlusDiagonal(factor, variances), matrix


@pytest.fixture
def rng(size):
    return np.random.default_rng(size)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("structure", STRUCTURES)
class TestCovariance:
    def test_accessors(self, structure, size, rng):
        covariance, S = sample_covariance(structure, size, rng)
        assert covariance.size == size
        assert covariance.is_diagonal == (structure is Diagonal)
        assert_allclose(covariance.to_dense(), S)
        assert_allclose(covariance.diagonal(), S.diagonal())
        scales = S.diagonal() ** 0.5
        assert_allclose(covariance.to_correlation(), S / np.outer(scales, scales))
        assert_allclose(covariance.take_leading(size - 1).to_dense(), S[:-1, :-1])

    def test_round_trips(self, structure, size, rng):
        covariance, S = sample_covariance(structure, size, rng)
        assert_allclose(structure.from_array(covariance.to_array()).to_dense(), S)
        assert_allclose(linalg.parse_covariance(covariance.to_array()).to_dense(), S)
        assert_allclose(structure.from_unconstrained(covariance.to_unconstrained()).to_dense(), S)

    def test_unary_operations(self, structure, size, rng):
        covariance, S = sample_covariance(structure, size, rng)
        M = rng.normal(size=(size, 3))
        scales = rng.uniform(0.5, 2, size)
        assert_allclose(covariance @ M, S @ M)
        assert_allclose(covariance.scale(2.5).to_dense(), 2.5 * S)
        assert_allclose(covariance.scale_axes(scales).to_dense(), np.outer(scales, scales) * S)
        assert_allclose(covariance.add_low_rank(M).to_dense(), S + M @ M.T)
        assert_allclose(covariance.inverse().to_dense(), np.linalg.inv(S))
        assert_allclose(covariance.log_det(), np.linalg.slogdet(S)[1])
        assert_allclose(covariance.cholesky().to_dense(), np.linalg.cholesky(S))
        inverse_factor = np.linalg.inv(np.linalg.cholesky(S)).T
        assert_allclose(covariance.inverse_cholesky().to_dense(), inverse_factor)

    @pytest.mark.parametrize("other_structure", STRUCTURES)
    def test_binary_operations(self, structure, other_structure, size, rng):
        covariance, S = sample_covariance(structure, size, rng)
        other, T = sample_covariance(other_structure, size, rng)
        assert_allclose((covariance + other).to_dense(), S + T)
        assert_allclose((covariance - other).to_dense(), S - T)
        assert (covariance + other).is_diagonal == (covariance.is_diagonal and other.is_diagonal)
        assert_allclose(covariance.trace_product(other), np.trace(S @ T))
        L = np.linalg.cholesky(S)
        assert_allclose(covariance.cholesky().transform_covariance(other).to_dense(), L @ T @ L.T)

    def test_constructors_keep_only_entries_of_structure(self, structure, size, rng):
        mask = np.eye(size) if structure is Diagonal else 1
        left = rng.normal(size=(size, 3))
        right = rng.normal(size=(size, 3))
        S = left @ left.T
        assert_allclose(structure.from_covariance(Dense(S)).to_dense(), mask * S)
        assert_allclose(structure.from_product(2 * left, left).to_dense(), mask * 2 * S)
        symmetrized = structure.from_symmetrized_product(left, right)
        assert_allclose(symmetrized.to_dense(), mask * (left @ right.T + right @ left.T))

    @pytest.mark.parametrize("method", ["cholesky", "inverse_cholesky"])
    def test_factor_operations(self, structure, method, size, rng):
        covariance, S = sample_covariance(structure, size, rng)
        factor = getattr(covariance, method)()
        L = factor.to_dense()
        M = rng.normal(size=(2, size, 3))
        assert factor.size == size
        assert factor.structure is type(factor.to_covariance())
        assert_allclose(factor.diagonal(), L.diagonal())
        assert_allclose(factor.log_det(), np.linalg.slogdet(L)[1])
        assert_allclose(factor.to_covariance().to_dense(), L @ L.T)
        assert_allclose(factor @ M, L @ M)
        assert_allclose(factor.T @ M, L.T @ M)
        assert_allclose(factor.solve(M[0]), np.linalg.solve(L, M[0]))
        assert_allclose(factor.T.solve(M[0]), np.linalg.solve(L.T, M[0]))
        assert_allclose(factor.transform_rows(M.mT), M.mT @ L.T)
        assert_allclose(factor.transform_matrices(M @ M.mT + S), L @ (M @ M.mT + S) @ L.T)
        assert_allclose(factor.extend_with_identity(size + 2).to_dense(), block_diag(L, np.eye(2)))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_compiled_operations_match_numpy(structure, x64):
    def apply_operations(covariance, M):
        factor = covariance.cholesky().extend_with_identity(4)
        inverse = covariance.inverse()
        restored = covariance.from_unconstrained(covariance.to_unconstrained())
        return factor.solve(M), factor.T.solve(M), inverse, covariance.log_det(), restored

    rng = np.random.default_rng(0)
    arguments = (sample_covariance(structure, 3, rng)[0], rng.normal(size=(4, 2)))
    expected = apply_operations(*arguments)
    jax.tree.map(assert_allclose, jax.jit(apply_operations)(*arguments), expected)


def test_symmetric_factor_accepts_singular_matrix_with_mixed_units():
    factor = np.random.default_rng(0).normal(size=(4, 2)) * [[1e-8], [1], [1e8], [0]]
    actual = linalg.compute_symmetric_factor(factor @ factor.T)
    units = np.outer([1e-8, 1, 1e8, 1], [1e-8, 1, 1e8, 1])
    assert_allclose(actual @ actual.T / units, factor @ factor.T / units)


def test_whiten_masked_matches_selected_block():
    rng = np.random.default_rng(0)
    _, S = sample_covariance(Dense, 3, rng)
    masks = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]], bool)
    residuals = np.where(masks, rng.normal(size=masks.shape), np.nan)
    squares, half_log_dets = linalg.whiten_masked(residuals, S, masks)
    for row, mask in enumerate(masks):
        block = S[np.ix_(mask, mask)]
        selected = residuals[row, mask]
        assert_allclose(squares[row], selected @ np.linalg.solve(block, selected))
        assert_allclose(2 * half_log_dets[row], np.linalg.slogdet(block)[1])
