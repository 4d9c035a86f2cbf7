"""A covariance that is a constant of the model."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gmgig_ppl.backend import STATIC, Array, Scalar, pytree_dataclass
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.covariance_priors.base import (
    CenteredPrior,
    CovarianceMoments,
    CovariancePrior,
    CovarianceStatistics,
)
from gmgig_ppl.model.formatting import format_array, format_diagonal
from gmgig_ppl.model.gig_kernel import GIGKernel


@pytree_dataclass
class FixedCovariance(CenteredPrior):
    """G = center: the limit of `InverseWishartPrior` for infinite degrees of freedom."""

    center: Covariance
    is_learned: bool = field(default=False, metadata=STATIC)

    is_random = False

    @property
    def option(self) -> object:
        return self if self.is_learned else self.center.to_array()

    def with_center(self, center: Covariance) -> Self:
        return replace(self, center=center)

    def sample_site(self, site: str) -> Covariance:
        return self.center

    def describe(self) -> str:
        format_values = format_diagonal if self.is_diagonal else format_array
        return f"= {format_values(self.center.to_array())}"

    def compute_scale_likelihood(
        self, value: Covariance, statistics: CovarianceStatistics, key: Array | None = None
    ) -> GIGKernel:
        squared_norm = value.inverse().trace_product(statistics.scatter)
        count = (statistics.vector_count * np.ones(self.size)).sum()
        return GIGKernel.from_normals(squared_norm, count)

    def update(self, parameter: Covariance, statistics: CovarianceStatistics) -> Covariance:
        return self.center

    def compute_moments(self, parameter: Covariance, count: Scalar) -> CovarianceMoments:
        return CovarianceMoments(parameter, parameter, 0.0)

    def get_posterior(self, parameter: Covariance, count: Scalar) -> Self:
        return self

    def draw(self, key: Array, statistics: CovarianceStatistics, value: Covariance) -> Covariance:
        return self.center

    def sample(self, rng: np.random.Generator, sample_count: int) -> Array:
        value = self.center.to_array()
        return np.broadcast_to(value, (sample_count, *value.shape))


@dataclass(frozen=True)
class IsotropicFixedCovariance(CovariancePrior):
    """G = variance · I, with the size of the data."""

    variance: float

    is_random = False

    @property
    def option(self) -> float:
        return self.variance

    @property
    def is_diagonal(self) -> bool:
        return True

    def with_size(self, size: int) -> FixedCovariance:
        return FixedCovariance(Diagonal(np.full(size, self.variance)))

    def describe(self) -> str:
        return f"= {format_diagonal(self.variance)}"
