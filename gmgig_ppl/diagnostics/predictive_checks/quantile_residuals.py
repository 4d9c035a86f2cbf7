"""Randomized quantile residuals Φ⁻¹(F(y | η)), which are standard normal in every family."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from gmgig_ppl import backend
from gmgig_ppl.backend import Array
from gmgig_ppl.model.cell_families import CellGroup
from gmgig_ppl.model.families import DiscreteFamily, Family, Parameters, StudentT

_MIN_TAIL_PROBABILITY = 1e-15
# The Student t likelihood discounts a gross outlier, so one must not dominate a statistic either.
_MAX_STUDENT_T_RESIDUAL = 3.5
_REPLICATE_COUNT = 200
_CHUNK_SIZE = 2**12


def compute_quantile_residuals(
    cells: CellGroup, y: Array, eta: Array, rng: np.random.Generator
) -> Array:
    """Return the residuals of `y` (n,), in the shape of `eta` (..., n).

    For a discrete family, F is uniformly distributed between P(Y < y) and P(Y ≤ y).
    """
    family, _, _, scale, parameters = cells
    if family.is_gaussian:
        return (y - eta) / scale
    if isinstance(family, StudentT):
        residuals = special.ndtri(special.stdtr(family.get_dof(parameters), (y - eta) / scale))
        return residuals.clip(-_MAX_STUDENT_T_RESIDUAL, _MAX_STUDENT_T_RESIDUAL)
    if isinstance(family, DiscreteFamily):
        index = family.to_index(y, parameters)
        lower = np.where(
            index > 0, family.compute_cdf(np.maximum(index - 1, 0), eta, parameters), 0
        )
        upper = family.compute_cdf(index, eta, parameters)
    else:
        cell_seeds = rng.integers(2**31, size=eta.shape)
        function = partial(_compute_cdf_bounds, family, parameters)
        lower, upper = backend.map_elementwise(
            function, y, eta, scale, cell_seeds, chunk_size=_CHUNK_SIZE
        )
    probability = lower + rng.random(eta.shape) * (upper - lower)
    return special.ndtri(probability.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))


@partial(jax.jit, static_argnums=0)
def _compute_cdf_bounds(
    family: Family, parameters: Parameters, y: Array, eta: Array, scale: Array, cell_seeds: Array
) -> tuple[Array, Array]:
    """Return P(Y < y) and P(Y ≤ y), from the NumPyro distribution's `cdf` or else its samples."""
    get_distribution = partial(family.get_distribution, parameters=parameters)
    distribution = get_distribution(eta, scale)

    def compute_rank_bounds(y: Array, eta: Array, scale: Array, seed: Array) -> tuple[Array, Array]:
        key = jax.random.key(seed.astype(int))
        replicates = get_distribution(jnp.full(_REPLICATE_COUNT, eta), scale).sample(key)
        # The rank of y among the replicates is uniform on 0, …, _REPLICATE_COUNT.
        lower_rank = (replicates < y).sum()
        upper_rank = (replicates <= y).sum() + 1
        return lower_rank / (_REPLICATE_COUNT + 1), upper_rank / (_REPLICATE_COUNT + 1)

    try:
        upper = distribution.cdf(y)
    except NotImplementedError:
        return jax.vmap(compute_rank_bounds)(y, eta, scale, cell_seeds)
    if not distribution.support.is_discrete:
        return upper, upper
    return jnp.maximum(upper - jnp.exp(distribution.log_prob(y)), 0), upper
