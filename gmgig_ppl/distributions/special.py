"""The matrix Bessel function of the second kind, computed from the MGIG's normalizer."""

from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gmgig_ppl.distributions.mgig import MGIG
from gmgig_ppl.distributions.mgig_base import MGIGOptions
from gmgig_ppl.distributions.parameters import convert_parameter


def log_matrix_bessel(
    order: ArrayLike, z: ArrayLike, w: ArrayLike | None = None, **options: Unpack[MGIGOptions]
) -> jax.Array:
    """Compute the logarithm of the matrix Bessel function of the second kind.

    With an integral over the positive definite p × p matrices S, the function is

        B_δ(WZ) = |W|^(−δ) ∫ |S|^(−δ − (p+1)/2) etr(−SW − S⁻¹Z) dS.

    Args:
        order: δ, shape (...).
        z: Z, positive semidefinite, shape (..., p, p). If it has a null space of dimension n,
            δ < −(n − 1)/2 is required.
        w: W, positive definite, shape (..., p, p). The default is the identity.
        **options: The keyword arguments of `MGIG`, which select and configure the estimator.

    Returns:
        log B_δ(WZ), with the broadcast batch shape of the arguments.

    Raises:
        ValueError: If concrete arguments are invalid, or the integral diverges.
    """
    delta = convert_parameter(order)
    Z = convert_parameter(z)
    W = np.eye(Z.shape[-1] if Z.ndim else 1) if w is None else convert_parameter(w)
    try:
        distribution = MGIG(2 * Z, 2 * W, -delta, **options)
    except ValueError as error:
        raise ValueError(f"With psi = 2z, phi = 2w and nu = -order: {error}") from None
    return distribution.log_normalizer - delta * jnp.linalg.slogdet(W)[1]
