"""Independent beta prime priors of a diagonal: mixtures of gammas, with GIG conditionals."""

from dataclasses import field, replace
from typing import Self

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl.backend import STATIC, Array, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.covariance_priors.base import (
    CenteredPrior,
    CovarianceMoments,
    CovarianceStatistics,
)
from gmgig_ppl.model.covariance_priors.fixed import FixedCovariance
from gmgig_ppl.model.gig_kernel import GIGKernel
from gmgig_ppl.model.hyperpriors import ScalePrior


@pytree_dataclass
class BetaPrimePrior(CenteredPrior):
    """Each variance is beta prime, and its log has the mode log centerᵢ.

    Unlike an inverse gamma, the prior has mass near 0. A factor q(G) that is independent of the
    coefficients would underestimate such a variance, so EM finds the mode of its log instead.
    """

    center: Covariance
    a: Array
    b: Array
    is_learned: bool = field(default=False, metadata=STATIC)

    has_variational_factor = False

    @property
    def marginal(self) -> ScalePrior:
        return ScalePrior(self.a, self.b, self.center.diagonal() * self.b / self.a)

    def with_center(self, center: Covariance) -> Self:
        return replace(self, center=center)

    def get_distribution(self, fast_normalizer: bool = False) -> dist.Distribution:
        return self.marginal.get_distribution()

    def sample_site(self, site: str) -> Covariance:
        return Diagonal(numpyro.sample(site, self.get_distribution()))

    def describe(self) -> str:
        return f"{self.marginal.describe()} on the diagonal"

    def compute_log_kernel(self, log_variances: Array) -> Array:
        return self.marginal.compute_log_kernel(log_variances)

    def _compute_kernel(self, value: Covariance, key: Array | None) -> GIGKernel:
        """Return the kernel of a factor of each variance, with a `key` given drawn rates."""
        variances = value.diagonal()
        if key is None:
            return self.marginal.compute_tangent_kernel(variances)
        rates = self.marginal.compute_rate_conditional(variances).draw(key)
        return self.marginal.compute_conditional_kernel(variances, rates)

    def compute_scale_likelihood(
        self, value: Covariance, statistics: CovarianceStatistics, key: Array | None = None
    ) -> GIGKernel:
        return self._compute_kernel(value, key).reduce().invert()

    def update(self, parameter: Covariance, statistics: CovarianceStatistics) -> Covariance:
        """Take MacKay's step, in which the prior-dominated part of n cancels."""
        scatter, count, prior_dominated_count = statistics
        squared_norm = scatter.diagonal() / parameter.diagonal() - prior_dominated_count
        likelihood = GIGKernel.from_normals(squared_norm, count - prior_dominated_count)
        kernel = likelihood.multiply(self._compute_kernel(parameter, None))
        return parameter.scale(kernel.compute_step())

    def compute_moments(self, parameter: Covariance, count: Scalar) -> CovarianceMoments:
        variances = parameter.diagonal()
        log_density = self.marginal.compute_log_density(
            get_array_namespace(variances).log(variances)
        )
        return CovarianceMoments(parameter, parameter, -log_density)

    def get_posterior(self, parameter: Covariance, count: Scalar) -> FixedCovariance:
        return FixedCovariance(parameter)

    def draw(self, key: Array, statistics: CovarianceStatistics, value: Covariance) -> Covariance:
        rate_key, factor_key = jax.random.split(key)
        squared_norms = statistics.scatter.diagonal() / value.diagonal()
        likelihood = GIGKernel.from_normals(squared_norms, statistics.vector_count)
        return value.scale(
            likelihood.multiply(self._compute_kernel(value, rate_key)).draw(factor_key)
        )

    def sample(self, rng: np.random.Generator, sample_count: int) -> Array:
        shape = (sample_count, self.size)
        return self.marginal.scale * rng.gamma(self.a, size=shape) / rng.gamma(self.b, size=shape)
