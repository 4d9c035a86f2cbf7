"""A matrix normal distribution that keeps its factors' structure and can be reparameterized."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import (
    ExpandedDistribution,
    Normal,
    TransformedDistribution,
    constraints,
    transforms,
)
from numpyro.primitives import Messenger

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.linalg import DiagonalFactor, Factor


class _MatrixAffineTransform(transforms.Transform):
    """x ↦ loc + scale ∘ (A x Bᵀ), for the factors A and B of two correlation matrices."""

    domain = constraints.real_matrix
    codomain = constraints.real_matrix

    def __init__(self, loc: Array, scale: Array, factors: tuple[Factor, Factor]) -> None:
        self.loc = loc
        self.scale = scale
        self.factors = factors

    def __call__(self, x: Array) -> Array:
        row_factor, column_factor = self.factors
        return self.loc + self.scale * column_factor.transform_rows(row_factor @ x)

    def _inverse(self, y: Array) -> Array:
        row_factor, column_factor = self.factors

        def whiten(matrix: Array) -> Array:
            return column_factor.solve(row_factor.solve(matrix).T).T

        return jnp.vectorize(whiten, signature="(n,p)->(n,p)")((y - self.loc) / self.scale)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        row_factor, column_factor = self.factors
        log_det = column_factor.size * row_factor.log_det()
        log_det += row_factor.size * column_factor.log_det()
        return jnp.broadcast_to(log_det + jnp.log(self.scale).sum(), jnp.shape(x)[:-2])

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.loc, self.scale, self.factors), (("loc", "scale", "factors"), {})


class MatrixNormal(TransformedDistribution):
    """A normal distribution over n × p matrices, with a Kronecker product as its correlation.

    NumPyro's version needs dense factors, and works with neither of its reparameterizers.

    Args:
        loc: The mean, (n, p).
        scale: The SD of each entry, (n, p).
        factors: Of the correlations between rows and between columns. None means independence.
    """

    def __init__(
        self, loc: Array, scale: Array, factors: tuple[Factor, Factor] | None = None
    ) -> None:
        n, p = jnp.shape(scale)
        factors = factors or (DiagonalFactor(np.ones(n)), DiagonalFactor(np.ones(p)))
        transform = _MatrixAffineTransform(*jax.tree.map(jnp.asarray, (loc, scale, factors)))
        noise = Normal(validate_args=False).expand((n, p)).to_event(2)
        super().__init__(noise, transform, validate_args=False)

    @classmethod
    def from_factors(cls, loc: Scalar, row_factor: Factor, column_factor: Factor) -> Self:
        """Return N(loc, AAᵀ ⊗ BBᵀ), for the factors A of the rows and B of the columns."""
        row_sds, row_correlation = row_factor.split_scales()
        column_sds, column_correlation = column_factor.split_scales()
        scale = row_sds[:, None] * column_sds
        return cls(jnp.broadcast_to(loc, scale.shape), scale, (row_correlation, column_correlation))

    @property
    def loc(self) -> Array:
        return self.transforms[0].loc

    @property
    def scale(self) -> Array:
        return self.transforms[0].scale

    @property
    def mean(self) -> Array:
        return self.loc

    @property
    def variance(self) -> Array:
        return self.scale**2


class _CorrelationHandler(Messenger):
    """Restores the correlations that `LocScaleReparam` drops when it rebuilds a distribution."""

    def __init__(self, distribution: MatrixNormal) -> None:
        self._distribution = distribution
        super().__init__()

    def process_message(self, message: dict) -> None:
        fn = message.get("fn")
        rebuilt = fn.base_dist if isinstance(fn, ExpandedDistribution) else fn
        if isinstance(rebuilt, MatrixNormal) and rebuilt is not self._distribution:
            factors = self._distribution.transforms[0].factors
            restored = MatrixNormal(rebuilt.loc, rebuilt.scale, factors)
            message["fn"] = restored.expand(message["fn"].batch_shape)


def sample_matrix_normal(
    site: str, loc: Scalar, row_factor: Factor, column_factor: Factor, centered: bool = True
) -> Array:
    """Declare a site with the distribution N(loc, AAᵀ ⊗ BBᵀ) in a NumPyro model.

    Args:
        site: Its name.
        loc: The mean, broadcastable to (n, p).
        row_factor: A, of size n.
        column_factor: B, of size p.
        centered: If False, the site is deterministic, and `{site}_base` is standard normal.
    """
    distribution = MatrixNormal.from_factors(loc, row_factor, column_factor)
    if not centered:
        noise = numpyro.sample(f"{site}_base", distribution.base_dist)
        return numpyro.deterministic(site, distribution.transforms[0](noise))
    with _CorrelationHandler(distribution):
        return numpyro.sample(site, distribution)
