"""One EM iteration, composed of the named updates."""

from dataclasses import replace

from gmgig_ppl.backend import Scalar
from gmgig_ppl.inference.em import hyperparameter_updates, updates
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.updates import EMInfo
from gmgig_ppl.inference.problem import InferenceProblem


def em_step(problem: InferenceProblem, state: EMState) -> tuple[Scalar, EMState, EMInfo]:
    """Return the objective at `state`, the next state, and the by-products.

    The objective is the ELBO given the hyperparameters, plus the log density of their coordinates.
    """
    prior = problem.prior.with_hyperparameters(problem.prior.constrain(state.hyperparameters))
    problem = replace(problem, prior=prior)
    coefficients = updates.update_coefficients(problem, state)
    objective = updates.compute_elbo(prior, state, coefficients)
    loadings = updates.update_loadings(prior, state, coefficients)
    statistics = updates.compute_covariance_statistics(problem, coefficients, loadings)
    parameters = updates.update_covariances(prior, state, statistics)
    V, V_cov = updates.expand_parameters(prior, coefficients, loadings)
    new_state = EMState(parameters, V, V_cov, coefficients.likelihood.auxiliary, {})
    if prior.hyperpriors:
        objective += hyperparameter_updates.compute_hyperprior_log_density(prior, state)
        new_state = hyperparameter_updates.update_hyperparameters(
            problem, state, new_state, coefficients, statistics
        )
    return objective, new_state, EMInfo.from_updates(coefficients, statistics)
