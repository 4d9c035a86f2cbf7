"""Conversion and validation of the MGIG's parameters."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions._mgig.canonical import SEMIDEFINITE_TOLERANCE

Shape: TypeAlias = tuple[int, ...]

_PROPRIETY_CONDITIONS = (
    "The density is proper if psi and phi are both positive definite; or if phi is positive "
    "definite, psi has a null space of dimension n and nu > (n - 1)/2; or if psi is positive "
    "definite, phi has a null space of dimension n and nu < -(n - 1)/2."
)


def is_concrete(*values: object) -> bool:
    """Return True if none of `values` is a JAX tracer."""
    return not any(isinstance(value, jax.core.Tracer) for value in values)


def convert_parameter(value: ArrayLike) -> Array:
    """Convert `value` to a floating array.

    A concrete input that is not a JAX array becomes a NumPy array, so that float64 values are not
    rounded when JAX is in float32 mode.
    """
    array: Array
    if isinstance(value, jax.Array):
        array = value
    elif is_concrete(*jax.tree.leaves(value)):
        array = np.asarray(value)
    else:
        array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return np.asarray(array, float) if is_concrete(array) else array.astype(float)


def validate_square_shape(name: str, shape: Shape) -> None:
    """Raise `ValueError` unless the argument `name` has a `shape` of (..., p, p) with p ≥ 1."""
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] == 0:
        raise ValueError(
            f"{name} must be a square matrix or a batch of square matrices, got shape {shape}."
        )


def compute_batch_shape(psi_shape: Shape, phi_shape: Shape, nu_shape: Shape) -> Shape:
    """Return the broadcast batch shape of the parameters, or raise `ValueError`."""
    validate_square_shape("psi", psi_shape)
    validate_square_shape("phi", phi_shape)
    if psi_shape[-1] != phi_shape[-1]:
        raise ValueError(
            f"psi and phi must be matrices of the same size, got shapes {psi_shape} and "
            f"{phi_shape}."
        )
    try:
        return np.broadcast_shapes(psi_shape[:-2], phi_shape[:-2], nu_shape)
    except ValueError:
        raise ValueError(
            "The batch shapes of psi, phi and nu do not broadcast: got "
            f"{psi_shape[:-2]}, {phi_shape[:-2]} and {nu_shape}."
        ) from None


def describe_impropriety(psi: Array, phi: Array, nu: Array) -> str | None:
    """Check whether concrete parameters have a finite normalizer.

    Args:
        psi: Ψ, shape (..., p, p).
        phi: Φ, shape (..., p, p).
        nu: ν, shape (...).

    Returns:
        An error message for the first improper batch element, or None if all are proper.

    Raises:
        ValueError: If a parameter is not finite, or a matrix is not symmetric and positive
            semidefinite.
    """
    for name, value in (("psi", psi), ("phi", phi), ("nu", nu)):
        if not np.all(np.isfinite(value)):
            raise ValueError(f"{name} must be finite, but contains NaN or infinity.")
    psi_nullity, phi_nullity, nu = np.broadcast_arrays(
        _compute_nullity("psi", psi), _compute_nullity("phi", phi), nu
    )
    diverges_at_zero = (psi_nullity > 0) & (2 * nu <= psi_nullity - 1)
    diverges_at_infinity = (phi_nullity > 0) & (-2 * nu <= phi_nullity - 1)
    is_improper = diverges_at_zero | diverges_at_infinity
    if not np.any(is_improper):
        return None
    return (
        f"The MGIG is improper: nu = {nu[is_improper][0]:g}, and the null spaces of psi and phi "
        f"have dimensions {psi_nullity[is_improper][0]} and {phi_nullity[is_improper][0]}. "
        f"{_PROPRIETY_CONDITIONS}"
    )


def _compute_nullity(name: str, matrices: Array) -> np.ndarray:
    """Validate the argument `name`, and return the dimension of each matrix's null space."""
    # Scaling to a unit diagonal makes the tolerances independent of the units.
    values = np.asarray(matrices, float)
    scale = np.sqrt(np.abs(np.diagonal(values, axis1=-2, axis2=-1)))
    scale = np.where(scale > 0, scale, 1)
    scaled = values / scale[..., None] / scale[..., None, :]
    if not np.allclose(scaled, scaled.mT, atol=SEMIDEFINITE_TOLERANCE):
        difference = np.max(np.abs(values - values.mT))
        raise ValueError(
            f"{name} must be symmetric, but differs from its transpose by up to {difference:g}."
        )
    eigenvalues = np.linalg.eigvalsh((scaled + scaled.mT) / 2)
    if np.any(eigenvalues < -SEMIDEFINITE_TOLERANCE):
        raise ValueError(f"{name} must be positive semidefinite, but has a negative eigenvalue.")
    rank_tolerance = (scaled.shape[-1] + 2) * jnp.finfo(matrices.dtype).eps
    return np.sum(eigenvalues <= rank_tolerance, axis=-1)
