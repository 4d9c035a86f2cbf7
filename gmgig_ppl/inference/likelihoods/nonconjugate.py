"""The Gibbs update of the coefficients under a likelihood without a Gaussian conditional."""

from abc import abstractmethod

import jax
import jax.numpy as jnp
import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.inference import nuts_transition
from gmgig_ppl.inference.likelihoods.base import (
    CoefficientConditional,
    CoefficientDraw,
    LikelihoodTerm,
)
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.linalg import Covariance, Diagonal


class NonconjugateLikelihood(LikelihoodTerm):
    @abstractmethod
    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        """Return the exact log-likelihood."""

    def has_conjugate_residuals(self, sampling: bool) -> bool:
        return False

    def compute_scatter(self, theta: Array) -> Covariance:
        """Return zeros. R is not conjugate, so no conditional uses the residuals' scatter."""
        return Diagonal(np.zeros(len(theta)))

    def init_nuts_state(self, size: int) -> NUTSState:
        return nuts_transition.init(size)

    def sample_coefficients(
        self,
        key: Array,
        conditional: CoefficientConditional,
        nuts_state: NUTSState | None,
        nuts_config: NUTSConfig,
    ) -> CoefficientDraw:
        """Take a NUTS step, preconditioned by the conditional under EM's quadratic."""
        assert nuts_state is not None
        prior = conditional.coefficient_prior
        residual_cov = conditional.residual_cov
        precision = self.expand(conditional.auxiliary, conditional.theta, residual_cov).precision
        solver = conditional.solver_type.from_precision(precision, prior.transform)
        unused_key, nuts_key = jax.random.split(key)
        unused_entries = jax.random.normal(unused_key, conditional.z.shape)
        start = jnp.where(prior.transform.entry_scales > 0, conditional.z, unused_entries)

        def compute_potential(displacement: Array) -> Array:
            z = start + solver.apply_factor(displacement)
            log_likelihood = self.compute_log_likelihood(prior.compute_theta(z), residual_cov)
            return (z**2).sum() / 2 - log_likelihood

        displacement, nuts_state = nuts_transition.step(
            nuts_key,
            compute_potential,
            jnp.zeros_like(start),
            nuts_state,
            nuts_config,
            adapt_mass=False,
        )
        return CoefficientDraw(start + solver.apply_factor(displacement), self, nuts_state)
