"""The interface of a solver."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Covariance, Diagonal

# The number of array elements in the temporaries of `compute_predictor_variance`.
_CHUNK_ELEMENTS = 2**22


class SolverStructure(NamedTuple):
    """The sizes and the structure that determine which solvers apply, and what they cost."""

    task_count: int  # d
    effect_count: int  # Q
    shrunk_count: int  # D
    column_count: int  # P
    has_shared_design: bool  # whether Λ = R⁻¹ ⊗ XᵀX
    couples_tasks: bool  # whether Σ or Λ has an entry between two tasks
    has_independent_effects: bool  # whether an effect has a positive scale in a column past D
    design_rank: int | None = None  # a bound on the rows of Λ's `design_factor`, if it has one


class CovarianceTraces(NamedTuple):
    """The partial traces of Cov(z) that the other conditionals need."""

    tasks: Covariance  # between the deviations' rows, summed over the shrunk columns; like Σ
    task_effects: Array  # (d, Q): the same between a deviation and an effect
    effects: Array  # (Q, Q): the same between effects
    # Between the shrunk columns, summed over all rows but the population effects'; like Ω.
    features: Covariance
    independent_variances: Array  # (d + Q, F): the variances in the other columns
    # (D,): Σₜ Cov(z[t, −1], wₜ), for the deviations wₜ that γ multiplies. None without γ.
    intercept_slopes: Array | None = None

    @classmethod
    def zeros(cls, transform: WhiteningTransform) -> Self:
        """Return the traces of a z that is known exactly."""
        d, Q, D, P = transform.sizes
        return cls(
            Diagonal(np.zeros(d)),
            np.zeros((d, Q)),
            np.zeros((Q, Q)),
            Diagonal(np.zeros(D)),
            np.zeros((d + Q, P - D)),
        )


class CoefficientCovariance(ABC):
    """Cov(z) = S Sᵀ for a Gaussian over z (d + Q, P), and the Cov(θ) that follows from it.

    A task's predictor at a row x (P,) is θ[t] · x. Subclasses are pytrees.
    """

    transform: WhiteningTransform

    @abstractmethod
    def apply_factor(self, noise: Array) -> Array:
        """Return S noise, for noise of shape (..., d + Q, P)."""

    @abstractmethod
    def compute_factor_log_det(self) -> Array:
        """Return log |S|."""

    @abstractmethod
    def compute_traces(self) -> CovarianceTraces:
        """Return the partial traces of Cov(z)."""

    @abstractmethod
    def get_task_covariances(self, tasks: slice = slice(None)) -> Array:
        """Return Cov(θ[t]) for these tasks, (tasks, P, P)."""

    @abstractmethod
    def compute_predictor_covariance(self, x: Array) -> Array:
        """Return the covariance between the tasks' predictors, (n, d, d), for x (n, 1 or d, P)."""

    def compute_predictor_variance(self, x: Array) -> Array:
        """Return the variance of each task's predictor, (n, d), for x (n, P). NumPy only."""
        chunk_size = max(_CHUNK_ELEMENTS // max(x.size, 1), 1)
        variances = [
            ((x @ self.get_task_covariances(slice(start, start + chunk_size))) * x).sum(-1)
            for start in range(0, self.transform.task_factor.size, chunk_size)
        ]
        return np.concatenate(variances).T

    def sum_predictor_covariances(self, gram: Array, structure: type[Covariance]) -> Covariance:
        """Return the sum of `compute_predictor_covariance` over the rows of a design.

        Args:
            gram: Σₙ wₙ xₙ xₙᵀ, (s, P, s, P), for s = 1 shared design or s = d designs.
            structure: The type of the result. This default supports `Diagonal` only.
        """
        if structure is not Diagonal:
            raise NotImplementedError(
                f"{type(self).__name__} must override sum_predictor_covariances for a full R."
            )
        xp = get_array_namespace(gram)
        task_grams = xp.moveaxis(gram.diagonal(axis1=0, axis2=2), -1, 0)
        return Diagonal((task_grams * self.get_task_covariances()).sum((1, 2)))


class Solver(CoefficientCovariance):
    """The exact conditional of z, with Cov(z) = (I + Aᵀ Λ A)⁻¹.

    A is the `WhiteningTransform` and Λ the `LikelihoodPrecision`. If g is the gradient of the
    log-likelihood in z at z = 0, the conditional mean is Cov(z) g.
    """

    @classmethod
    @abstractmethod
    def estimate_cost(cls, structure: SolverStructure) -> float:
        """Return the rough number of operations of a solve, or infinity if it does not apply."""

    @classmethod
    def validate_size(cls, structure: SolverStructure) -> None:
        """Raise ValueError if the problem is past this solver's limit."""
        return

    @classmethod
    @abstractmethod
    def from_precision(cls, precision: LikelihoodPrecision, transform: WhiteningTransform) -> Self:
        """Factorize I + Aᵀ Λ A."""

    @abstractmethod
    def apply_factor_transpose(self, gradient: Array) -> Array:
        """Return Sᵀ g, for g of shape (d + Q, P)."""

    def compute_mean(self, gradient: Array) -> Array:
        """Return Cov(z) g."""
        return self.apply_factor(self.apply_factor_transpose(gradient))

    @classmethod
    def sample(
        cls,
        precision: LikelihoodPrecision,
        transform: WhiteningTransform,
        gradient: Array,
        noise: Array,
    ) -> Array:
        """Return a draw from N(Cov(z) g, Cov(z)), given standard normal `noise` (d + Q, P)."""
        solver = cls.from_precision(precision, transform)
        return solver.apply_factor(noise + solver.apply_factor_transpose(gradient))
