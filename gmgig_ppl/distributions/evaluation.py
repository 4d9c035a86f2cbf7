"""Batched evaluation of functions of the MGIG's parameters, with a cache for concrete ones."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions.parameters import Shape, compute_batch_shape

_MAX_VECTORIZED_WORK = 2**21  # The number of batch elements evaluated together, times p³.
_CACHE_SIZE = 64

Result = TypeVar("Result")


def map_over_batch(
    function: Callable[..., Result], psi: Array, phi: Array, nu: Array, *extra_arguments: Array
) -> Result:
    """Apply `function(psi, phi, nu, *extra_arguments)` to each batch element.

    Args:
        function: A `jax.tree_util.Partial` of unbatched parameters that returns a pytree of arrays.
        psi: Ψ, shape (..., p, p).
        phi: Φ, shape (..., p, p).
        nu: ν, shape (...).
        *extra_arguments: Arrays with the batch shape.

    Returns:
        The result of `function`, with the batch shape prepended to each array.
    """
    if compute_batch_shape(psi.shape, phi.shape, nu.shape):
        return _map_over_nonscalar_batch(function, psi, phi, nu, *extra_arguments)
    return function(psi, phi, nu, *extra_arguments)


@jax.jit
def _map_over_nonscalar_batch(
    function: Callable[..., Result], psi: Array, phi: Array, nu: Array, *extra_arguments: Array
) -> Result:
    batch_shape = compute_batch_shape(psi.shape, phi.shape, nu.shape)
    p = psi.shape[-1]
    matrices = [
        jnp.broadcast_to(matrix, (*batch_shape, p, p)).reshape(-1, p, p) for matrix in (psi, phi)
    ]
    scalars = [jnp.broadcast_to(scalar, batch_shape).ravel() for scalar in (nu, *extra_arguments)]
    # Batch elements differ in their branches and sample counts, so a CPU is faster sequentially.
    should_vectorize = p == 1 or jax.default_backend() != "cpu"
    chunk_size = _MAX_VECTORIZED_WORK // p**3 + 1 if should_vectorize else None
    results = lax.map(
        lambda arguments: function(*arguments), (*matrices, *scalars), batch_size=chunk_size
    )
    return jax.tree.map(lambda value: value.reshape(batch_shape + value.shape[1:]), results)


def evaluate_cached(
    function: Callable[..., Result],
    options: tuple[Hashable, ...],
    psi: Array,
    phi: Array,
    nu: Array,
) -> Result:
    """Apply `function(*options, psi, phi, nu)` to each batch element, eagerly and in float64.

    The result is cached by the parameters' values, because a NumPyro model constructs its
    distributions again each time it is traced.

    Args:
        function: A function of unbatched parameters that returns a pytree of arrays.
        options: The leading arguments of `function`.
        psi: Concrete Ψ, shape (..., p, p).
        phi: Concrete Φ, shape (..., p, p).
        nu: Concrete ν, shape (...).

    Returns:
        The result of `function` as NumPy arrays, which remain constants inside `jit`, with the
        batch shape prepended to each.
    """
    arrays = [np.asarray(parameter, float) for parameter in (psi, phi, nu)]
    serialized = [(array.tobytes(), array.shape) for array in arrays]
    return cast(Result, _evaluate_serialized(function, options, *serialized))


@lru_cache(maxsize=_CACHE_SIZE)
def _evaluate_serialized(
    function: Callable[..., object], options: tuple[Hashable, ...], *serialized: tuple[bytes, Shape]
) -> object:
    psi, phi, nu = (np.frombuffer(buffer).reshape(shape) for buffer, shape in serialized)
    batch_shape = compute_batch_shape(psi.shape, phi.shape, nu.shape)
    p = psi.shape[-1]
    with jax.core.eval_context(), jax.enable_x64(True):
        if p == 1 or 0 in batch_shape:
            return jax.device_get(map_over_batch(Partial(function, *options), psi, phi, nu))
        # With a Python loop, all batch shapes share one compiled program.
        psi = np.broadcast_to(psi, (*batch_shape, p, p))
        phi = np.broadcast_to(phi, (*batch_shape, p, p))
        nu = np.broadcast_to(nu, batch_shape)
        results = [
            function(*options, psi[index], phi[index], nu[index])
            for index in np.ndindex(batch_shape)
        ]
        return jax.tree.map(
            lambda *values: np.reshape(values, batch_shape + values[0].shape), *results
        )
