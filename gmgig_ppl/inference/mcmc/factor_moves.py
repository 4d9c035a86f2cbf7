"""The Gibbs sampler's updates of the row factors u, their loadings Λ and the variances τ."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array
from gmgig_ppl.inference.likelihoods.row_factors import RowFactorModel
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.model.row_factors import (
    LOADING_VARIANCES,
    LOADINGS,
    ROW_FACTORS,
    VARIANCE_CONCENTRATION,
)

FACTOR_SITES = (ROW_FACTORS, LOADINGS, LOADING_VARIANCES)


class RowFactors(NamedTuple):
    values: Array  # u, (N, k)
    loadings: Array  # Λ, (d, k)
    variances: Array  # τ, (k,)

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    @classmethod
    def from_sites(cls, sites: dict[str, Array]) -> Self | None:
        """Return None if the model has no row factors."""
        if LOADINGS not in sites:
            return None
        return cls(sites[ROW_FACTORS], sites[LOADINGS], sites[LOADING_VARIANCES])

    def to_sites(self) -> dict[str, Array]:
        return dict(zip(FACTOR_SITES, self, strict=True))

    def compute_predictors(self) -> Array:
        return self.values @ self.loadings.T

    def compute_prior_variances(self, model: RowFactorModel) -> Array:
        """Return the prior variance of each entry of Λ, (d, k)."""
        return model.units[:, None] ** 2 * self.variances

    def factorize_loadings(self, model: RowFactorModel, information: Array) -> Array:
        """Return a factor of each Cov(Λ[t]), given the likelihood's precision (d, k, k)."""
        identity = np.eye(self.rank)
        prior_precision = identity / self.compute_prior_variances(model)[:, None]
        return linalg.inverse_cholesky(information + prior_precision)


def multiply_vectors(matrices: Array, vectors: Array) -> Array:
    """Return each of `matrices` (..., p, q) times its vector (..., q)."""
    return (matrices * vectors[..., None, :]).sum(-1)


def draw_normal(key: Array, factor: Array, linear: Array) -> Array:
    """Draw from N(F Fᵀ `linear`, F Fᵀ), for F = `factor` (..., p, p) and `linear` (..., p)."""
    noise = jax.random.normal(key, linear.shape)
    return multiply_vectors(factor, multiply_vectors(factor.mT, linear) + noise)


def factorize_rows(loadings: Array, precision: Array) -> Array:
    """Return a factor of each Cov(u[n]), (N, k, k), given the cells' `precision` (N, d)."""
    d, k = loadings.shape
    products = (loadings[:, :, None] * loadings[:, None]).reshape(d, k * k)
    return linalg.inverse_cholesky(np.eye(k) + (precision @ products).reshape(-1, k, k))


def draw_scales(key: Array, model: RowFactorModel, factors: RowFactors) -> RowFactors:
    """Draw τ given Λ, and then the scale c of each factor in (cuⱼ, Λⱼ/c, τⱼ/c²).

    The likelihood does not depend on c. With the Jacobian and the Haar measure dc/c, the
    conditional of c² is a gamma distribution (Liu and Sabatti, 2000).
    """
    values, loadings, _ = factors
    counts = np.array([[len(loadings)], [len(values)]])
    gammas = jax.random.gamma(key, VARIANCE_CONCENTRATION + counts / 2, (2, factors.rank))
    loading_squares = ((loadings / model.units[:, None]) ** 2).sum(0)
    variances = (model.variance_rate + loading_squares / 2) / gammas[0]
    scales = (gammas[1] / ((values**2).sum(0) / 2 + model.variance_rate / variances)) ** 0.5
    return RowFactors(values * scales, loadings / scales, variances / scales**2)


def shift_factors(
    key: Array,
    model: RowFactorModel,
    x: Array,
    transform: WhiteningTransform,
    z: Array,
    factors: RowFactors,
) -> tuple[Array, RowFactors]:
    """Add to each factor in turn a linear function of the features and of the other factors.

    For factor j the move is uⱼ + x a + u b, with θ − Λⱼaᵀ and Λ − Λⱼbᵀ and with bⱼ = 0. It leaves
    every predictor constant, so the Gaussian priors alone give the exact conditional of a and b.

    Args:
        key: A random key.
        model: Gives the prior of Λ.
        x: The design, (N, P) or (N, d, P). Paired designs share only the intercept's column.
        transform: Defines z.
        z: The current draw, (d + Q, P).
        factors: The current draw.

    Returns:
        The new z and `factors`.
    """
    _, _, D, P = transform.sizes
    k = factors.rank
    # A column can move only if every task has its own coefficient in it.
    is_free = jnp.concatenate([np.ones(D, bool), (transform.deviation_scale > 0).all(0)])
    if x.ndim == 3:
        is_free &= np.arange(P) == P - 1
        x = x[:, 0]
    design = is_free * transform.column_factor.T.transform_rows(x)
    gram = design.T @ design
    loading_sds = factors.compute_prior_variances(model) ** 0.5

    def shift_factor(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        z, values, loadings = carry
        j, key = inputs
        column = loadings[:, j]
        is_other = np.arange(k) != j
        z_directions = is_free * _compute_z_directions(transform, column)
        loading_directions = is_other * column[:, None] / loading_sds
        others = is_other * values

        cross = design.T @ others
        prior_precision = jnp.concatenate(
            [(z_directions**2).sum(0) + ~is_free, (loading_directions**2).sum(0) + ~is_other]
        )
        precision = jnp.block([[gram, cross], [cross.T, others.T @ others]])
        linear = jnp.concatenate(
            [
                (z_directions * z).sum(0) - values[:, j] @ design,
                (loading_directions * loadings / loading_sds).sum(0) - values[:, j] @ others,
            ]
        )
        factor = jnp.linalg.cholesky(precision + jnp.diag(prior_precision))
        whitened = jax.scipy.linalg.solve_triangular(factor, linear, lower=True)
        noise = jax.random.normal(key, linear.shape)
        step = jax.scipy.linalg.solve_triangular(factor.T, whitened + noise)
        # Collinear features under a wide prior can make the precision numerically singular.
        a, b = jnp.split(jnp.where(jnp.isfinite(step).all(), step, 0), [P])
        values = values.at[:, j].add(design @ a + others @ b)
        return (z - z_directions * a, values, loadings - column[:, None] * (is_other * b)), None

    carry = (jnp.asarray(z), jnp.asarray(factors.values), jnp.asarray(factors.loadings))
    inputs = (np.arange(k), jax.random.split(key, k))
    (z, values, loadings), _ = jax.lax.scan(shift_factor, carry, inputs)
    return z, factors._replace(values=values, loadings=loadings)


def _compute_z_directions(transform: WhiteningTransform, column: Array) -> Array:
    """Return the z, (d + Q, P), whose every column gives `column` (d,) before the column factor.

    In a shrunk column it has the least norm, so the shared effects explain what they can. The move
    would otherwise be short if the tasks' own deviations have a small variance.
    """
    _, Q, D, P = transform.sizes
    scales = transform.deviation_scale
    own = column[:, None] / jnp.where(scales > 0, scales, 1)
    independent = jnp.concatenate([own, jnp.zeros((Q, P - D))])
    if not D:
        return independent
    whitened = transform.task_factor.solve(column[:, None])[:, 0]
    loadings = transform.task_factor.solve(transform.shrunk_loadings)
    effects = jnp.linalg.solve(np.eye(Q) + loadings.T @ loadings, whitened @ loadings)
    shrunk = jnp.concatenate([whitened - loadings @ effects, effects])
    return jnp.concatenate([jnp.tile(shrunk[:, None], (1, D)), independent], 1)
