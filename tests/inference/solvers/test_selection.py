"""`select_solver` returns the cheapest solver that applies."""

import pytest

from gmgig_ppl.inference.solvers.base import SolverStructure
from gmgig_ppl.inference.solvers.dense import DenseSolver
from gmgig_ppl.inference.solvers.kronecker import KroneckerSolver
from gmgig_ppl.inference.solvers.schur import SchurSolver
from gmgig_ppl.inference.solvers.selection import select_solver

SHARED_DESIGN = SolverStructure(
    task_count=20,
    effect_count=3,
    shrunk_count=30,
    column_count=31,
    has_shared_design=True,
    couples_tasks=False,
    has_independent_effects=False,
)
NON_KRONECKER_CHANGES = [
    {"has_shared_design": False},
    {"has_independent_effects": True},
    {"column_count": 32},
    {"shrunk_count": 0, "column_count": 1},
]


@pytest.mark.parametrize("couples_tasks", [False, True])
def test_selects_kronecker_for_shared_design(couples_tasks):
    assert select_solver(SHARED_DESIGN._replace(couples_tasks=couples_tasks)) is KroneckerSolver


@pytest.mark.parametrize("changes", NON_KRONECKER_CHANGES)
def test_selects_schur_or_dense_without_kronecker_structure(changes):
    structure = SHARED_DESIGN._replace(**changes)
    assert select_solver(structure) is SchurSolver
    assert select_solver(structure._replace(couples_tasks=True)) is DenseSolver


def test_selects_schur_for_many_independent_tasks():
    structure = SHARED_DESIGN._replace(task_count=5000)
    assert select_solver(structure) is SchurSolver
    assert select_solver(structure._replace(couples_tasks=True)) is KroneckerSolver


def test_rejects_too_many_coupled_coefficients():
    structure = SHARED_DESIGN._replace(task_count=300, has_shared_design=False, couples_tasks=True)
    with pytest.raises(ValueError, match="9,300 exceeds the limit of 8,000"):
        select_solver(structure)


def test_rejects_task_blocks_above_memory_limit():
    structure = SHARED_DESIGN._replace(task_count=100_000, has_shared_design=False)
    with pytest.raises(ValueError, match="100,000 tasks, each with its own design of 30"):
        select_solver(structure)
