"""The MGIG prior, of which the Wishart is the case Ψ = 0."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl import backend, limits
from gmgig_ppl.backend import STATIC, Array, Scalar, pytree_dataclass
from gmgig_ppl.distributions import MGIG
from gmgig_ppl.distributions._mgig import sample_mgig
from gmgig_ppl.distributions.mgig import MGIG_OPTION_NAMES
from gmgig_ppl.linalg import Covariance, Dense
from gmgig_ppl.model.covariance_priors.base import (
    ConjugatePrior,
    CovarianceMoments,
    CovariancePrior,
    CovarianceStatistics,
)
from gmgig_ppl.model.formatting import format_call

# The paper's estimators, which a user selects in order to run them in every iteration.
_PAPER_ESTIMATORS = ("pull", "push")


@pytree_dataclass
class MGIGPrior(ConjugatePrior):
    """G ~ MGIG(Ψ, Φ, ν). The conditional is MGIG(Ψ + S, Φ, ν − n/2), with parameter Ψ + S."""

    psi: Array
    phi: Array
    nu: Scalar
    # The keyword arguments of `MGIG` that configure its estimator, as (name, value) pairs.
    estimator_options: tuple[tuple[str, object], ...] = field(default=(), metadata=STATIC)
    # False admits the improper prior of `GMGIG.paper_giw`, whose normalizer is taken to be 1.
    is_proper: bool = field(default=True, metadata=STATIC)

    @classmethod
    def from_distribution(cls, distribution: MGIG) -> Self:
        return cls(
            np.asarray(distribution.psi, float),
            np.asarray(distribution.phi, float),
            np.asarray(distribution.nu, float),
            tuple((name, getattr(distribution, name)) for name in MGIG_OPTION_NAMES),
        )

    @property
    def reference(self) -> Covariance:
        return Dense(self.psi)

    @property
    def _uses_paper_estimator(self) -> bool:
        return dict(self.estimator_options).get("estimator") in _PAPER_ESTIMATORS

    def get_distribution(self, fast_normalizer: bool = False) -> MGIG:
        options: dict = dict(self.estimator_options)
        if fast_normalizer and not self._uses_paper_estimator:
            options = {"estimator": "closed_form"}
        if not self.is_proper:
            options["validate_args"] = False
        return MGIG(self.psi, self.phi, self.nu, **options)

    def sample_site(self, site: str) -> Covariance:
        return Dense(numpyro.sample(site, self.get_distribution()))

    def describe(self) -> str:
        return f"~ {format_call('MGIG', psi=self.psi, phi=self.phi, nu=self.nu)}"

    def init_parameter(self, variances: Array, count: Scalar) -> Covariance:
        return Dense(self.psi + count * np.diag(variances))

    def update(self, parameter: Covariance, statistics: CovarianceStatistics) -> Covariance:
        return self.reference + statistics.scatter

    def get_posterior(self, parameter: Covariance, count: Scalar) -> Self:
        return replace(self, psi=parameter.to_dense(), nu=self.nu - count / 2, is_proper=True)

    @backend.jax_only
    def compute_moments(self, parameter: Covariance, count: Scalar) -> CovarianceMoments:
        posterior = self.get_posterior(parameter, count)
        moments = posterior.get_distribution(fast_normalizer=True).moments
        precision = Dense(moments.reciprocal_mean)
        effective = precision.inverse()
        scatter = parameter - self.reference
        penalty = (count * precision.log_det() - scatter.trace_product(precision)) / 2
        mean = jnp.where(jnp.isfinite(moments.mean.sum()), moments.mean, effective.to_dense())
        return CovarianceMoments(effective, Dense(mean), penalty - moments.log_normalizer)

    def list_normalizer_terms(
        self, parameter: Covariance, count: Scalar
    ) -> list[tuple[int, dist.Distribution]]:
        """Replace the closed-form log Z of q by its sampled one, and subtract the prior's log Z."""
        posterior = self.get_posterior(parameter, count)
        terms = [
            (-1, posterior.get_distribution(fast_normalizer=True)),
            (1, posterior.get_distribution()),
        ]
        with suppress(ValueError):  # an improper prior has no normalizer
            terms.append((-1, MGIG(self.psi, self.phi, self.nu)))
        return terms

    def validate_solution(self, statistics: CovarianceStatistics) -> None:
        # In traced code a failed estimator returns NaN, and EM treats that as a rejected step.
        # With concrete parameters, the estimator raises an error that states the cause.
        posterior = self.get_posterior(self.reference + statistics.scatter, statistics.vector_count)
        distribution = posterior.get_distribution()
        if self._uses_paper_estimator:
            _ = distribution.moments

    def draw(self, key: Array, statistics: CovarianceStatistics, value: Covariance) -> Covariance:
        posterior = self.get_posterior(self.reference + statistics.scatter, statistics.vector_count)
        return Dense(sample_mgig(key, posterior.psi, posterior.phi, posterior.nu))

    def sample(self, rng: np.random.Generator, sample_count: int) -> Array:
        with jax.enable_x64(True):
            key = jax.random.key(rng.integers(2**31))
            return np.asarray(self.get_distribution().sample(key, (sample_count,)))


@dataclass(frozen=True)
class IsotropicMGIGPrior(CovariancePrior):
    """G ~ MGIG(psi · I, phi · I, p/2 + nu_offset), with the size p of the data."""

    psi: float
    phi: float
    nu_offset: float

    @property
    def is_diagonal(self) -> bool:
        return False

    def with_size(self, size: int) -> MGIGPrior:
        limits.require_at_most(
            size, limits.MAX_DENSE_TASKS, "The size of an MGIG prior", "Use 'diagonal'."
        )
        identity = np.eye(size)
        nu = np.array(size / 2 + self.nu_offset)
        return MGIGPrior(self.psi * identity, self.phi * identity, nu, is_proper=self.phi > 0)

    def describe(self) -> str:
        return f"~ MGIG(psi={self.psi:g} I, phi={self.phi:g} I, nu=size/2 + {self.nu_offset:g})"
