"""Errors for samples of the MGIG that the caller's precision cannot represent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions._mgig.sampling import estimate_condition_number, is_near_gap
from gmgig_ppl.distributions.evaluation import map_over_batch
from gmgig_ppl.distributions.parameters import describe_impropriety, is_concrete

# At this condition number, rounding to float32 changes the least eigenvalue by about a tenth.
_MAX_FLOAT32_CONDITION_NUMBER = 1e6


def may_be_near_gap(p: int, nu: Array) -> bool:
    """Return True if `nu` is traced, or any of its elements has |ν| < (p + 1)/2."""
    return not is_concrete(nu) or bool(np.any(is_near_gap(p, np.abs(np.asarray(nu)))))


def validate_condition_number(samples: jax.Array, psi: Array, phi: Array, nu: Array) -> jax.Array:
    """Return `samples` of G, unless float32 cannot resolve the eigenvalues of a typical sample.

    Raises:
        ValueError: If the condition number is too large. With traced parameters, a host callback
            raises it at run time, and JAX wraps it in its own exception. The callback runs only
            in that case.
    """
    p = samples.shape[-1]
    if samples.dtype == np.float64 or p == 1 or not may_be_near_gap(p, nu):
        return samples
    parameters = (psi, phi, nu)
    estimator = jax.tree_util.Partial(estimate_condition_number)
    if is_concrete(*parameters):
        with jax.core.eval_context():
            _raise_if_ill_conditioned(np.asarray(map_over_batch(estimator, *parameters)))
        return samples

    condition_numbers = map_over_batch(estimator, *lax.stop_gradient(parameters))

    def validate_on_host(scale: jax.Array, values: jax.Array) -> jax.Array:
        _raise_if_ill_conditioned(np.asarray(values))
        return scale

    def call_host(_: int, scale: jax.Array) -> jax.Array:
        return jax.pure_callback(
            validate_on_host,
            jax.ShapeDtypeStruct((), np.float32),
            scale,
            condition_numbers,
            vmap_method="sequential",
        )

    # A loop of 0 or 1 iterations, because under `vmap` a `cond` would always call the host.
    should_raise = jnp.any(condition_numbers > _MAX_FLOAT32_CONDITION_NUMBER)
    return samples * lax.fori_loop(0, should_raise.astype(int), call_host, np.float32(1))


def _raise_if_ill_conditioned(condition_numbers: np.ndarray) -> None:
    if np.any(condition_numbers > _MAX_FLOAT32_CONDITION_NUMBER):
        raise ValueError(
            "Samples of this MGIG have a condition number of about "
            f"{np.nanmax(condition_numbers):.0e}, and float32 resolves at most "
            f"{_MAX_FLOAT32_CONDITION_NUMBER:.0e}. Sample MGIGCholesky instead, or enable float64 "
            "with numpyro.enable_x64()."
        )


def validate_sample_precision(factors: jax.Array, psi: Array, phi: Array, nu: Array) -> None:
    """Raise `ValueError` if proper concrete parameters cannot be sampled in the dtype of `factors`.

    If the key is traced, so are `factors`, and only the rounded parameters are checked.
    """
    if is_concrete(factors):
        is_invalid = bool(np.isnan(factors).any())
    else:
        rounded = (np.asarray(parameter, factors.dtype) for parameter in (psi, phi, nu))
        is_invalid = describe_impropriety(*rounded) is not None
    if is_invalid:
        raise ValueError(
            f"psi or phi is singular or out of range after rounding to {factors.dtype}, so the "
            "MGIG cannot be sampled. Rescale them, or enable float64 with numpyro.enable_x64()."
        )
