"""The starting points of the Gibbs sampler's chains."""

from gmgig_ppl.backend import Array
from gmgig_ppl.inference import hyperparameter_conditionals as conditionals
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.mcmc.hyperparameter_moves import PriorVariables
from gmgig_ppl.model.hyperpriors import COVARIANCE_MULTIPLIERS, INTERCEPT_MULTIPLIER

# The factors of the variances between tasks, by chain. The second gives the pooled estimates of the
# coefficients, and the third the per-task estimates.
DISPERSION_FACTORS = (1.0, 1e-4, 1e4, 0.1)


def disperse_start(
    em_result: EMResult, factor: float, sites: tuple[str, ...]
) -> tuple[PriorVariables, Array]:
    """Return EM's solution with the tasks' prior variances times `factor`, and the E[z] for it.

    Args:
        em_result: The solution.
        factor: One of `DISPERSION_FACTORS`.
        sites: The covariances and hyperparameters that may change.
    """
    problem = em_result.problem
    variables = PriorVariables(
        em_result.hyperparameters, em_result.info.effective_covariances, em_result.state.V
    )
    factors = {INTERCEPT_MULTIPLIER: factor}
    for site in ("Sigma", "Omega"):
        if site in sites or COVARIANCE_MULTIPLIERS[site] in sites:
            variables = variables.scale_covariances(problem.prior, {site: factor})
            factors[COVARIANCE_MULTIPLIERS[site]] = factor
            relative_names = conditionals.list_relative_multipliers(problem.prior, site)
            factors |= dict.fromkeys(relative_names, 1 / factor)
            break
    variables = variables.scale_multipliers(
        {name: factors[name] for name in factors if name in sites}
    )

    prior, coefficient_prior = variables.condition(problem.prior)
    residual_cov = prior.get_residual_covariance(variables.covariances)
    auxiliary = em_result.state.auxiliary
    expansion = problem.likelihood.expand(auxiliary, coefficient_prior.mean, residual_cov)
    transform = coefficient_prior.transform
    solver = problem.solver_type.from_precision(expansion.precision, transform)
    return variables, solver.compute_mean(transform.apply_transpose(expansion.gradient))
