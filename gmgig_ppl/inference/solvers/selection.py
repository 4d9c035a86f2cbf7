"""The choice of a solver."""

from gmgig_ppl.inference.solvers.base import Solver, SolverStructure
from gmgig_ppl.inference.solvers.dense import DenseSolver
from gmgig_ppl.inference.solvers.kronecker import KroneckerSolver
from gmgig_ppl.inference.solvers.schur import SchurSolver
from gmgig_ppl.inference.solvers.woodbury import WoodburySolver

SOLVERS: tuple[type[Solver], ...] = (KroneckerSolver, WoodburySolver, SchurSolver, DenseSolver)


def select_solver(structure: SolverStructure) -> type[Solver]:
    """Return the solver with the least estimated cost, or raise ValueError past its size limit."""
    solver_type = min(SOLVERS, key=lambda candidate: candidate.estimate_cost(structure))
    solver_type.validate_size(structure)
    return solver_type
