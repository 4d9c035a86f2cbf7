"""The solution of EM, from which every engine starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.updates import EMInfo
from gmgig_ppl.inference.extra_predictor.solution import ExtraPredictorSolution
from gmgig_ppl.inference.likelihoods.base import LikelihoodEstimates
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.solvers.base import CoefficientCovariance, Solver, SolverStructure
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.inference.solvers.selection import SOLVERS, select_solver
from gmgig_ppl.linalg import Covariance


@dataclass(frozen=True, eq=False)
class EMResult:
    problem: InferenceProblem
    state: EMState
    info: EMInfo  # at `state`
    elbo: np.ndarray  # after each iteration, without the sampled normalizers of any MGIG
    converged: bool
    extra_predictor: ExtraPredictorSolution | None = None  # whose mean is in `problem`'s offset

    @cached_property
    def hyperparameters(self) -> dict[str, Array]:
        """The value of each hyperparameter's site."""
        return self.problem.prior.constrain(self.state.hyperparameters)

    @cached_property
    def prior(self) -> Prior:
        """The prior conditional on `hyperparameters`."""
        return self.problem.prior.with_hyperparameters(self.hyperparameters)

    @cached_property
    def coefficient_prior(self) -> CoefficientPrior:
        """The prior that defines `info.z`."""
        return CoefficientPrior.from_covariances(
            self.prior, self.info.effective_covariances, self.state.V, self.state.V_cov
        )

    @cached_property
    def residual_cov(self) -> Covariance:
        """The effective R."""
        return self.prior.get_residual_covariance(self.info.effective_covariances)

    @cached_property
    def theta(self) -> Array:
        """E[θ], (d, P)."""
        return self.coefficient_prior.compute_theta(self.info.z)

    @cached_property
    def likelihood_estimates(self) -> LikelihoodEstimates:
        """The estimates of the families' parameters and of any row factors."""
        return self.problem.likelihood.estimate_sites(
            self.state.auxiliary, self.theta, self.build_guide_covariance, self.residual_cov
        )

    def shift_coefficients(
        self, theta: Array, effects: Array, sites: Mapping[str, Array], sign: int = 1
    ) -> tuple[Array, Array]:
        """Return θ and C plus `sign` times their response to any extra predictor's `sites`."""
        if self.extra_predictor is None:
            return theta, effects
        theta_change, effect_change = self.extra_predictor.compute_coefficient_changes(sites)
        return theta + sign * theta_change, effects + sign * effect_change

    def compute_precision(self) -> LikelihoodPrecision:
        mean = self.coefficient_prior.mean
        return self.problem.likelihood.expand(
            self.state.auxiliary, mean, self.residual_cov
        ).precision

    def build_solver(self) -> Solver:
        """Return the conditional of z, without any mean-field restriction."""
        transform = self.coefficient_prior.transform
        return self.problem.solver_type.from_precision(self.compute_precision(), transform)

    def select_smooth_solver(self, max_cost: float) -> type[Solver] | None:
        """Return a solver without eigendecompositions, or None if its cost exceeds `max_cost`.

        An eigenbasis can jump when its matrix changes slightly.
        """
        is_diagonal = self.problem.prior.covariances["Sigma"].is_diagonal
        structure = SolverStructure(
            *self.coefficient_prior.transform.sizes,
            has_shared_design=False,
            couples_tasks=self.compute_precision().couples_tasks or not is_diagonal,
            has_independent_effects=True,
        )
        cost = min(solver_type.estimate_cost(structure) for solver_type in SOLVERS)
        return select_solver(structure) if cost <= max_cost else None

    def build_guide_covariance(self) -> CoefficientCovariance:
        """Return Cov(z) under q."""
        transform = self.coefficient_prior.transform
        return self.problem.build_guide_covariance(self.compute_precision(), transform)
