"""The inverse Wishart prior, and independent inverse gamma priors for a diagonal."""

from dataclasses import field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import gammaln

from gmgig_ppl.backend import STATIC, Array, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.linalg import Covariance, Dense, Diagonal, TriangularFactor
from gmgig_ppl.model.covariance_priors.base import (
    CenteredPrior,
    CovarianceMoments,
    CovarianceStatistics,
)
from gmgig_ppl.model.formatting import format_call
from gmgig_ppl.model.gig_kernel import GIGKernel

# An accelerated update divides a variance by at most this factor.
_MAX_VARIANCE_DECREASE = 5.0


@pytree_dataclass
class InverseWishartPrior(CenteredPrior):
    """G ~ InverseWishart(dof, dof · center).

    With a `Diagonal` center, each variance is InverseGamma(dof/2, dof · centerᵢ/2) instead, and
    `dof` may have one entry per variance.
    """

    center: Covariance
    dof: Scalar
    is_learned: bool = field(default=False, metadata=STATIC)

    @classmethod
    def from_marginal_dof(
        cls, center: Covariance, marginal_dof: float, is_learned: bool = False
    ) -> Self:
        """Return the prior under which each variance has `marginal_dof` degrees of freedom."""
        return cls(center, np.array(marginal_dof + _count_other_variables(center)), is_learned)

    @property
    def _dof_offsets(self) -> np.ndarray:
        """The amount by which the dof of each pivot in Bartlett's decomposition is below `dof`."""
        return np.zeros(self.size) if self.is_diagonal else np.arange(self.size)

    def with_center(self, center: Covariance) -> Self:
        return replace(self, center=center)

    def get_distribution(self, fast_normalizer: bool = False) -> dist.Distribution:
        scale = self.center.scale(self.dof)
        if self.is_diagonal:
            return dist.InverseGamma(self.dof / 2, scale.diagonal() / 2).to_event(1)
        return dist.InverseWishart(self.dof, scale_tril=scale.cholesky().to_dense())

    def sample_site(self, site: str) -> Covariance:
        return self.center.from_array(numpyro.sample(site, self.get_distribution()))

    def describe(self) -> str:
        scale = self.center.scale(self.dof).to_array()
        if self.is_diagonal:
            call = format_call("InverseGamma", concentration=self.dof / 2, rate=scale / 2)
            return f"~ {call} on the diagonal"
        return f"~ {format_call('InverseWishart', concentration=self.dof, scale_matrix=scale)}"

    def compute_scale_likelihood(
        self, value: Covariance, statistics: CovarianceStatistics, key: Array | None = None
    ) -> GIGKernel:
        trace = self.center.scale(self.dof).trace_product(value.inverse())
        return GIGKernel(0.0, trace, (self.dof * np.ones(self.size)).sum() / 2)

    def update(self, parameter: Covariance, statistics: CovarianceStatistics) -> Covariance:
        """Return (dof · center + S) / (dof + n).

        A diagonal takes a longer step to the same fixed point: as in MacKay's update, the
        prior-dominated part of n is removed from the numerator and the denominator.
        """
        scatter = self.center.from_covariance(statistics.scatter)
        count = statistics.vector_count
        total_dof = self.dof + count
        optimum = self.center + (scatter - self.center.scale(count)).scale(1 / total_dof)
        if not self.is_diagonal:
            return optimum
        current = parameter.diagonal()
        target = optimum.diagonal()
        xp = get_array_namespace(current, target)
        step_size = 1 / (1 - statistics.prior_dominated_count / total_dof)
        lower_bound = xp.minimum(target, current / _MAX_VARIANCE_DECREASE)
        return Diagonal(xp.maximum(current + step_size * (target - current), lower_bound))

    def compute_moments(self, parameter: Covariance, count: Scalar) -> CovarianceMoments:
        xp = get_array_namespace(parameter.diagonal())
        log_det_ratio = parameter.log_det() - self.center.log_det()
        trace = self.center.trace_product(parameter.inverse())
        penalty = self.dof / 2 * (log_det_ratio + trace - self.size)

        total_dof = self.dof + count
        excess_dof = self.compute_variance_dof(count) - 2
        mean = parameter.scale(total_dof / xp.where(excess_dof > 0, excess_dof, total_dof))
        return CovarianceMoments(parameter, mean, penalty)

    def compute_variance_dof(self, count: Scalar) -> Scalar:
        return self.dof + count - _count_other_variables(self.center)

    def compute_penalty_constant(self, count: Scalar) -> float:
        def compute_log_normalizer(dof: Scalar) -> Array:
            half = dof / 2
            return gammaln(half - self._dof_offsets / 2) - half * np.log(half) + half

        difference = compute_log_normalizer(self.dof) - compute_log_normalizer(self.dof + count)
        return float(difference.sum())

    def get_posterior(self, parameter: Covariance, count: Scalar) -> "InverseWishartPrior":
        return InverseWishartPrior(parameter, self.dof + count)

    def draw(self, key: Array, statistics: CovarianceStatistics, value: Covariance) -> Covariance:
        scale = self.center.scale(self.dof) + statistics.scatter
        pivot_key, normal_key = jax.random.split(key)
        pivot_dof = self.dof + statistics.vector_count - self._dof_offsets
        pivots = 2 * jax.random.gamma(pivot_key, pivot_dof / 2)
        if self.is_diagonal:
            return Diagonal(scale.diagonal() / pivots)
        noise = jax.random.normal(normal_key, (self.size, self.size))
        bartlett_factor = TriangularFactor(jnp.tril(noise, -1) + jnp.diag(pivots**0.5))
        factor = bartlett_factor.solve(scale.cholesky().to_dense().T).T
        return Dense(factor @ factor.T)

    def sample_variances(self, rng: np.random.Generator, sample_count: int) -> Array:
        variates = rng.chisquare(self.compute_variance_dof(0), (sample_count, self.size))
        return self.center.scale(self.dof).diagonal() / variates

    def sample(self, rng: np.random.Generator, sample_count: int) -> Array:
        if self.is_diagonal:
            return self.sample_variances(rng, sample_count)
        from scipy.stats import invwishart  # slow to import

        scale = self.center.scale(self.dof).to_array()
        samples = invwishart(float(self.dof), scale).rvs(sample_count, rng)
        return samples.reshape(sample_count, *scale.shape)


def _count_other_variables(center: Covariance) -> int:
    """Return how many other variables each one is correlated with."""
    return 0 if center.is_diagonal else center.size - 1
