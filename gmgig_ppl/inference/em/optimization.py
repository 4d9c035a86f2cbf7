"""The EM loop and its initialization."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference.em.anderson import AndersonIteration
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.step import em_step
from gmgig_ppl.inference.em.updates import EMInfo, compute_elbo_constant
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.progress import ProgressCallback, ignore_progress, run_in_chunks

# Past this many coefficients, the tolerance grows in proportion to their number.
_COEFFICIENTS_PER_TOLERANCE = 100
# The ELBO is almost constant along rotations of the row factors, which change no prediction.
_COLUMNS_PER_ROW_FACTOR = 30
# If backtracking stalls at a step that loses more than this, EM has not converged.
_STALL_TOLERANCE = 0.05
# The number of iterations before V is initialized, if R is diagonal. A full R gets only one,
# because it would absorb the directions along which V should start.
_INITIALIZATION_ITERATIONS = 4
_RELATIVE_SINGULAR_VALUE_CUTOFF = 1e-8


@dataclass(frozen=True)
class EMConfig:
    """EM stops when backtracking stalls, or after three steps within the tolerance.

    Each changes the ELBO by at most `tolerance` · max(1, d(P + 30k) / 100), for k row factors.
    """

    tolerance: float = 1e-5
    max_iterations: int = 2000


def fit_em(
    problem: InferenceProblem, config: EMConfig, report: ProgressCallback = ignore_progress
) -> EMResult:
    """Initialize the state and run EM to convergence."""
    prior = problem.prior
    state = EMState.from_problem(problem)
    likelihood = problem.likelihood
    if prior.kappa2.any() or likelihood.residual_rank:
        iteration_count = 1 if prior.has_dense_residual_cov else _INITIALIZATION_ITERATIONS
        # With V at V₀, the hyperparameters would move far from their estimates.
        preliminary = run_em(
            replace(problem, prior=replace(prior, hyperpriors={})),
            state._replace(hyperparameters={}),
            EMConfig(max_iterations=iteration_count),
        )
        V, _ = compute_principal_loadings(preliminary)
        auxiliary = likelihood.add_row_factors(
            preliminary.state.auxiliary, preliminary.theta, preliminary.residual_cov
        )
        state = state._replace(V=V, auxiliary=auxiliary)
    result = run_em(problem, state, config, report)
    for site, covariance in prior.covariances.items():
        covariance.validate_solution(result.info.statistics[site])
    return result


def run_em(
    problem: InferenceProblem,
    state: EMState,
    config: EMConfig,
    report: ProgressCallback = ignore_progress,
) -> EMResult:
    """Iterate `em_step` from `state`, with Anderson acceleration."""
    function = backend.bind_to_backend(
        _apply_step, problem, state, operation_count=float(problem.operation_count)
    )
    factor_columns = _COLUMNS_PER_ROW_FACTOR * problem.likelihood.residual_rank
    coefficient_count = problem.prior.task_count * (problem.index.column_count + factor_columns)
    tolerance_scale = max(1, coefficient_count / _COEFFICIENTS_PER_TOLERANCE)
    # The other updates assume an optimal auxiliary state, and may lower the ELBO far from it.
    iteration = AndersonIteration(
        function,
        np.asarray(state.to_vector(problem)),
        tolerance=config.tolerance * tolerance_scale,
        stall_tolerance=_STALL_TOLERANCE * tolerance_scale,
        ascent_mask=state.get_auxiliary_mask(),
    )
    run_in_chunks(
        lambda start, count: iteration.step(),
        config.max_iterations,
        report,
        should_stop=iteration.has_stopped,
    )
    if iteration.best_info is None:
        raise ValueError(
            "EM cannot start, because the ELBO is not finite at its initial state. Check that the "
            "priors are proper and on the scale of the data, and that Y is in the likelihood's "
            "support."
        )
    return EMResult(
        problem=problem,
        state=state.from_vector(problem, iteration.best_point),
        info=jax.device_get(iteration.best_info),
        elbo=np.array(iteration.trace) + compute_elbo_constant(problem),
        converged=iteration.has_converged(),
    )


def _apply_step(
    problem: InferenceProblem, template: EMState, vector: Array
) -> tuple[Scalar, Array, EMInfo]:
    objective, state, info = em_step(problem, template.from_vector(problem, vector))
    return objective, state.to_vector(problem), info


def compute_principal_loadings(result: EMResult) -> tuple[Array, Array]:
    """Return a V (d, K) along the principal directions of W's deviations, and a matching κ₂ (K,).

    V = 0 is a fixed point of EM, so the initial V must differ from it. A column beyond the rank of
    the deviations stays at V₀, and gets κ₂ = 0.
    """
    prior = result.prior
    d = prior.task_count
    D = prior.shrunk_count
    task_factor = result.coefficient_prior.transform.task_factor
    task_scale = result.problem.initial_variances["Sigma"][:, None] ** 0.5
    deviations = task_factor @ result.info.z[:d, :D]
    vectors, singular_values, _ = np.linalg.svd(deviations / task_scale, full_matrices=False)
    is_nonzero = singular_values > _RELATIVE_SINGULAR_VALUE_CUTOFF * singular_values[:1]
    count = min(prior.rank, int(is_nonzero.sum()))

    directions = task_scale * vectors[:, :count]
    # Under its prior, a column of L_Σ⁻¹ V has the squared norm d κ₁.
    multipliers = np.sqrt(d * prior.kappa1) / np.linalg.norm(task_factor.solve(directions), axis=0)
    V = np.array(prior.V0)
    V[:, :count] += directions * multipliers
    kappa2 = np.zeros(prior.rank)
    kappa2[:count] = (singular_values[:count] / multipliers) ** 2 / max(D, 1)
    return V, kappa2
