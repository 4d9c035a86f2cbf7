"""A fast log-normalizer for an MGIG prior in which only ν is random."""

import jax.numpy as jnp
import numpy as np
import numpyro

from gmgig_ppl.distributions import MGIG
from gmgig_ppl.model.covariance_priors import CovariancePrior, FunctionPrior
from gmgig_ppl.model.tracing import trace_at_prior_median

# The closed form's error is largest for |ν| < p/2, so the nodes are densest near 0.
_NODES = np.sinh(np.linspace(-4, 4, 65))


def interpolate_normalizer(site: str, prior: CovariancePrior) -> CovariancePrior:
    """Return an equivalent prior that does not estimate log Z by sampling at every evaluation.

    This applies to a function that returns an MGIG with a fixed Ψ and Φ. Its log Z becomes the
    closed form plus a linear interpolation of that form's error in ν. Other priors are unchanged.
    """
    if not isinstance(prior, FunctionPrior):
        return prior
    function = prior.function
    first = trace_at_prior_median(function, seed=0)[0]
    second = trace_at_prior_median(function, seed=1)[0]
    if not (type(first) is MGIG and type(second) is MGIG):
        return prior
    if first.estimator != "sequential" or first.batch_shape:
        return prior
    if not (np.array_equal(first.psi, second.psi) and np.array_equal(first.phi, second.phi)):
        return prior
    psi = np.array(first.psi, float)
    phi = np.array(first.phi, float)

    def compute_closed_form_error(nu: float) -> float:
        sampled = MGIG(
            psi, phi, nu, num_samples=first.num_samples, seed=first.seed, validate_args=False
        )
        closed_form = MGIG(psi, phi, nu, estimator="closed_form", validate_args=False)
        return float(sampled.log_normalizer) - float(closed_form.log_normalizer)

    nodes = _NODES * max(1, len(psi) / 4)
    errors = np.array([compute_closed_form_error(nu) for nu in nodes])

    def declare_corrected_prior() -> MGIG:
        distribution = function()
        assert isinstance(distribution, MGIG)
        numpyro.factor(f"_{site}_normalizer", -jnp.interp(distribution.nu, nodes, errors))
        return MGIG(psi, phi, distribution.nu, estimator="closed_form")

    return FunctionPrior(declare_corrected_prior)
