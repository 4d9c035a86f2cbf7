"""The Gaussian q(θ, C) conditional on the values of some of its sites, such as W, Z or μ."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.reparameterization import CoefficientTransform
from gmgig_ppl.inference.solvers.base import CoefficientCovariance, Solver
from gmgig_ppl.inference.svi.guide import CoefficientMap


def condition_coefficients(
    problem: InferenceProblem,
    transform: CoefficientTransform,
    solver: Solver,
    fixed_values: Mapping[str, Array],
) -> CoefficientMap:
    """Return `transform`, restricted to the θ and C at which these sites have these values.

    The fixed sites are affine in the coordinates u, with the Jacobian (QR)ᵀ. The result projects u
    on the orthogonal complement of Q. The model does not use Qᵀu, so its standard normal log
    density is added to the determinant, as `CoefficientTransform` does for unused entries.

    Args:
        problem: Gives the sites of θ and C.
        transform: Standardizes the unconditional q(θ, C).
        solver: Its covariance without any mean-field restriction, which determines the mean.
        fixed_values: By site. Other sites than those of θ and C are ignored.
    """
    shape = transform.mean.shape

    def compute_residuals(z: Array) -> Array:
        theta = transform.prior.compute_theta(z)
        effects = transform.prior.compute_effects(z)
        sites = problem.index.extract_latent_sites(problem.design, theta, effects)
        residuals = [
            jnp.ravel(value - jnp.asarray(fixed_values[name]))
            for name, value in sites.items()
            if name in fixed_values
        ]
        return jnp.concatenate([jnp.zeros(0), *residuals])

    def factorize_jacobian(covariance: CoefficientCovariance) -> tuple[Array, Array]:
        differentiate = jax.jacrev(lambda u: compute_residuals(covariance.apply_factor(u)))
        return jnp.linalg.qr(differentiate(jnp.zeros(shape)).reshape(residuals.size, -1).T)

    residuals = compute_residuals(transform.mean)
    if not residuals.size:
        return transform
    limits.require_memory(
        4 * residuals.size * transform.mean.size,
        "the Jacobian of the conditioned coefficients",
        "Condition on fewer coefficients, or use another guide.",
    )
    Q, R = factorize_jacobian(solver)
    shift = -Q @ solve_triangular(R.T, residuals, lower=True)
    shifted = transform._replace(mean=transform.mean + solver.apply_factor(shift.reshape(shape)))
    if transform.covariance is not solver:
        Q, R = factorize_jacobian(transform.covariance)

    def apply_transform(coordinates: Array) -> tuple[Array, Array, Array]:
        unused = coordinates.ravel() @ Q
        theta, effects, log_det = shifted(coordinates - (Q @ unused).reshape(shape))
        log_det += dist.Normal().log_prob(unused).sum() - jnp.log(jnp.abs(R.diagonal())).sum()
        return theta, effects, log_det

    return apply_transform
