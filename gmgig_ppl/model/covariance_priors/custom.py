"""Priors that a user gives as a NumPyro distribution or as a function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions import GIG, MGIG
from gmgig_ppl.linalg import Covariance, Dense, Diagonal, TriangularFactor, parse_covariance
from gmgig_ppl.model.covariance_priors.base import ConjugatePrior, CovariancePrior
from gmgig_ppl.model.covariance_priors.gig import GIGPrior
from gmgig_ppl.model.covariance_priors.inverse_wishart import InverseWishartPrior
from gmgig_ppl.model.covariance_priors.mgig import MGIGPrior
from gmgig_ppl.model.formatting import format_call
from gmgig_ppl.model.function_copy import copy_function
from gmgig_ppl.model.tracing import CHOLESKY_SUFFIX, COVARIANCE_OPTIONS

CHOLESKY_SUPPORTS = (constraints.lower_cholesky, constraints.corr_cholesky)
CORRELATION_SUPPORTS = (constraints.corr_matrix, constraints.corr_cholesky)
_PRINTED_PARAMETERS = ("psi", "phi", "nu", "concentration", "rate", "scale_matrix", "loc", "scale")


@dataclass(frozen=True, eq=False)
class DistributionPrior(CovariancePrior):
    """A distribution over a covariance, its Cholesky factor, its diagonal, or each variance."""

    distribution: dist.Distribution

    @property
    def option(self) -> dist.Distribution:
        return self.distribution

    @property
    def is_diagonal(self) -> bool:
        return len(self.distribution.shape()) < 2

    @property
    def is_correlation(self) -> bool:
        return self.distribution.support in CORRELATION_SUPPORTS

    @property
    def selects_features(self) -> bool:
        prior = self.with_size(1).conjugate_form
        return prior is not None and prior.selects_features

    @property
    def is_conjugate(self) -> bool:
        return self.with_size(1).conjugate_form is not None

    @cached_property
    def conjugate_form(self) -> ConjugatePrior | None:
        return _convert_to_conjugate(self.distribution)

    @property
    def size(self) -> int | None:
        shape = self.distribution.shape()
        return shape[0] if shape else None

    def with_size(self, size: int) -> "DistributionPrior":
        if self.size is not None:
            return self
        return DistributionPrior(self.distribution.expand((size,)))

    def sample_site(self, site: str) -> Covariance:
        if self.distribution.support in CHOLESKY_SUPPORTS:
            factor = TriangularFactor(numpyro.sample(site + CHOLESKY_SUFFIX, self.distribution))
            return Dense(numpyro.deterministic(site, factor.to_covariance().to_dense()))
        batch_rank = len(self.distribution.batch_shape)
        return parse_covariance(numpyro.sample(site, self.distribution.to_event(batch_rank)))

    def describe(self) -> str:
        base = _get_base_distribution(self.distribution)
        names = [name for name in _PRINTED_PARAMETERS if name in base.arg_constraints]
        call = format_call(type(base).__name__, **{name: getattr(base, name) for name in names})
        return f"~ {call} on the diagonal" if self.is_diagonal else f"~ {call}"


@dataclass(frozen=True, eq=False)
class FunctionPrior(CovariancePrior):
    """A function, possibly with sample sites, that returns a distribution or the covariance."""

    function: Callable[[], dist.Distribution | Array]
    expected_size: int | None = None

    @property
    def option(self) -> object:
        return self.function

    @property
    def is_diagonal(self) -> bool:
        return False

    @property
    def is_conjugate(self) -> bool:
        return False

    @property
    def size(self) -> int | None:
        return self.expected_size

    def with_size(self, size: int) -> Self:
        return replace(self, expected_size=size)

    def sample_site(self, site: str) -> Covariance:
        assert self.size is not None
        result = copy_function(self.function)()
        if isinstance(result, dist.Distribution):
            prior = DistributionPrior(result).with_size(self.size)
            self._validate_shape(site, prior.distribution.shape())
            return prior.sample_site(site)
        self._validate_shape(site, np.shape(result))
        return parse_covariance(numpyro.deterministic(site, result))

    def _validate_shape(self, site: str, shape: tuple[int, ...]) -> None:
        if shape not in ((self.size,), (self.size, self.size)):
            raise ValueError(
                f"{COVARIANCE_OPTIONS[site]} must return shape ({self.size}, {self.size}) or "
                f"({self.size},), got shape {shape}."
            )

    def describe(self) -> str:
        return f"~ {getattr(self.function, '__name__', 'function')}()"

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def _get_base_distribution(distribution: dist.Distribution) -> dist.Distribution:
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _convert_to_conjugate(distribution: dist.Distribution) -> ConjugatePrior | None:
    base = _get_base_distribution(distribution)
    # Exact types, because a subclass may have another density.
    if type(base) is MGIG:
        return MGIGPrior.from_distribution(base)
    if type(base) in (dist.InverseWishart, dist.Wishart):
        dof = np.asarray(base.concentration, float)
        scale = TriangularFactor(np.asarray(base.scale_tril, float)).to_covariance()
        if type(base) is dist.InverseWishart:
            return InverseWishartPrior(scale.scale(1 / dof), dof)
        return MGIGPrior(np.zeros(distribution.shape()), scale.inverse().to_dense(), dof / 2)
    if type(base) is dist.InverseGamma and np.ptp(base.concentration) == 0:
        concentration = np.asarray(base.concentration, float)
        center = np.full(distribution.shape(), np.asarray(base.rate, float) / concentration)
        return InverseWishartPrior(Diagonal(center), np.array(2 * concentration.max()))
    if type(base) is GIG:
        return GIGPrior.from_parameters(base.psi, base.phi, base.nu, distribution.shape())
    if type(base) in (dist.Gamma, dist.Exponential):
        nu = base.concentration if type(base) is dist.Gamma else 1.0
        return GIGPrior.from_parameters(0.0, 2 * base.rate, nu, distribution.shape())
    return None
