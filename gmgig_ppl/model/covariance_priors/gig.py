"""Independent GIG priors of a diagonal, of which gamma priors are the case ψ = 0."""

from typing import Self

import jax
import numpy as np
import numpy.typing as npt
import numpyro
import numpyro.distributions as dist
from scipy.special import kve

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.distributions import GIG
from gmgig_ppl.distributions._mgig.gig import compute_gig_log_normalizer
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.covariance_priors.base import (
    ConjugatePrior,
    CovarianceMoments,
    CovarianceStatistics,
)
from gmgig_ppl.model.formatting import format_call
from gmgig_ppl.model.gig_kernel import GIGKernel

# An accelerated update exceeds the plain one only up to this factor of the parameter.
_MAX_STEP = 5.0
_MAX_CONVERGENCE_RATE = 0.99


@pytree_dataclass
class GIGPrior(ConjugatePrior):
    """Gᵢᵢ ~ GIG(ψᵢ, φᵢ, νᵢ). The conditional is GIG(ψ + S, φ, ν − n/2), with parameter ψ + S."""

    psi: Array  # (p,)
    phi: Array  # (p,)
    nu: Array  # (p,)
    selected_variances: Array | None = None

    @classmethod
    def from_parameters(
        cls, psi: npt.ArrayLike, phi: npt.ArrayLike, nu: npt.ArrayLike, shape: tuple[int, ...]
    ) -> Self:
        return cls(*(np.full(shape, np.asarray(values, float)) for values in (psi, phi, nu)))

    @property
    def reference(self) -> Covariance:
        """The variances at which the density of their logs is highest."""
        xp = get_array_namespace(self.psi, self.phi, self.nu)
        root = xp.abs(self.nu) + xp.hypot(self.nu, self.psi**0.5 * self.phi**0.5)
        is_negative = self.nu < 0
        return Diagonal(
            xp.where(is_negative, self.psi, root) / xp.where(is_negative, root, self.phi)
        )

    @property
    def selects_features(self) -> bool:
        return True

    def get_distribution(self, fast_normalizer: bool = False) -> dist.Distribution:
        return GIG(self.psi, self.phi, self.nu, validate_args=False).to_event(1)

    def sample_site(self, site: str) -> Covariance:
        return Diagonal(numpyro.sample(site, self.get_distribution()))

    def describe(self) -> str:
        return f"~ {format_call('GIG', psi=self.psi, phi=self.phi, nu=self.nu)} on the diagonal"

    def _compute_log_normalizer(self, power: int = 0) -> Array:
        """Return log ∫ g^(ν + power − 1) exp(−ψ/2g − φg/2) dg, or NaN if it is infinite."""
        nu = self.nu + power
        if get_array_namespace(self.psi, self.phi, nu) is np:
            # The Bessel function needs no compilation, but overflows at large orders and at 0.
            with np.errstate(all="ignore"):
                argument = self.psi**0.5 * self.phi**0.5
                log_bessel = np.log(kve(nu, argument)) - argument
                values = np.log(2) + nu / 2 * np.log(self.psi / self.phi) + log_bessel
            if np.isfinite(values).all():
                return values
        return backend.map_elementwise(compute_gig_log_normalizer, self.psi, self.phi, nu)

    def compute_log_kernel(self, log_variances: Array) -> Array:
        variances = get_array_namespace(log_variances).exp(log_variances)
        return self.nu * log_variances - (self.psi / variances + self.phi * variances) / 2

    def compute_log_density(self, log_variances: Array) -> Array:
        """Return `compute_log_kernel`, normalized."""
        return self.compute_log_kernel(log_variances) - self._compute_log_normalizer()

    def _compute_moment(self, power: int, log_normalizer: Array) -> Array:
        log_moment = self._compute_log_normalizer(power) - log_normalizer
        return get_array_namespace(log_moment).exp(log_moment)

    def init_parameter(self, variances: Array, count: Scalar) -> Covariance:
        return Diagonal(self.psi + count * self.initial_value.diagonal())

    def get_posterior(self, parameter: Covariance, count: Scalar) -> Self:
        return type(self)(parameter.diagonal(), self.phi, self.nu - count / 2)

    def update(self, parameter: Covariance, statistics: CovarianceStatistics) -> Covariance:
        """Step towards ψ + S in the log, and further where that update converges slowly.

        The prior-dominated part of S is proportional to the effective variance. Its elasticity in
        the parameter follows from ψ E[g⁻²] + 2(ν − 1) E[g⁻¹] = φ, and gives the rate.
        """
        scatter, count, prior_dominated_count = statistics
        posterior = self.get_posterior(parameter, count)
        precision = posterior._compute_moment(-1, posterior._compute_log_normalizer())
        elasticity = (self.phi / precision - posterior.psi * precision) / 2 + 1 - posterior.nu
        target = self.psi + scatter.diagonal()
        xp = get_array_namespace(target, precision)
        rate = elasticity * prior_dominated_count / (precision * target)
        step = xp.log(target / posterior.psi)
        bound = xp.maximum(xp.abs(step), np.log(_MAX_STEP))
        step = xp.clip(step / (1 - xp.clip(rate, 0, _MAX_CONVERGENCE_RATE)), -bound, bound)
        return parameter.scale(xp.exp(step))

    def compute_moments(self, parameter: Covariance, count: Scalar) -> CovarianceMoments:
        posterior = self.get_posterior(parameter, count)
        log_normalizer = posterior._compute_log_normalizer()
        precision = posterior._compute_moment(-1, log_normalizer)
        mean = posterior._compute_moment(1, log_normalizer)
        xp = get_array_namespace(precision)
        scatter = posterior.psi - self.psi
        penalty = (count * xp.log(precision) - scatter * precision) / 2 - log_normalizer
        mean = xp.where(xp.isfinite(mean), mean, 1 / precision)
        return CovarianceMoments(Diagonal(1 / precision), Diagonal(mean), penalty.sum())

    def compute_penalty_constant(self, count: Scalar) -> float:
        return float(self._compute_log_normalizer().sum())

    def draw(self, key: Array, statistics: CovarianceStatistics, value: Covariance) -> Covariance:
        likelihood = GIGKernel.from_normals(statistics.scatter.diagonal(), statistics.vector_count)
        return Diagonal(GIGKernel(self.psi, self.phi, self.nu).multiply(likelihood).draw(key))

    def sample(self, rng: np.random.Generator, sample_count: int) -> Array:
        # One sample at a time, because each entry needs dozens of uniform variates.
        with jax.enable_x64(True):
            keys = jax.random.split(jax.random.key(rng.integers(2**31)), sample_count)
            return np.asarray(_draw_each(GIGKernel(self.psi, self.phi, self.nu), keys))


@backend.jit
def _draw_each(kernel: GIGKernel, keys: Array) -> Array:
    return jax.lax.map(kernel.draw, keys)
