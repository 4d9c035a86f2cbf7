"""Reduction of MGIG(Ψ, Φ, ν) to H ~ MGIG(diag(y), I, a) with a ≥ 0, by two identities.

If G ~ MGIG(Ψ, Φ, ν) and T is invertible, then

    G⁻¹ ~ MGIG(Φ, Ψ, −ν)    and    T G Tᵀ ~ MGIG(T Ψ Tᵀ, T⁻ᵀ Φ T⁻¹, ν).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from gmgig_ppl.distributions._mgig.arrays import promote_to_float

# The largest asymmetry or negative eigenvalue accepted in a matrix scaled to a unit diagonal.
# It admits a singular correlation matrix that was rounded to float32.
SEMIDEFINITE_TOLERANCE = 1e-4


class CanonicalForm(NamedTuple):
    """The parameters of H, and the T for which T H Tᵀ is G, or G⁻¹ if `is_inverted`.

    Attributes:
        psi: diag(y) with y ascending, shape (p, p). Its tangent is a dense matrix, so that no
            eigenvector is differentiated.
        concentration: a = |ν|.
        basis: T, shape (p, p).
        dual_basis: T⁻ᵀ, shape (p, p).
        log_det: log|T Tᵀ|.
        is_inverted: Whether ν < 0.
        is_proper: Whether the parameters are valid and Z is finite.
    """

    psi: Array
    concentration: Array
    basis: Array
    dual_basis: Array
    log_det: Array
    is_inverted: Array
    is_proper: Array

    @property
    def eigenvalues(self) -> Array:
        """y, the eigenvalues of ΦΨ, without a gradient. Shape (p,)."""
        return stop_gradient(jnp.diagonal(self.psi))


@jax.jit
def compute_canonical_form(psi: ArrayLike, phi: ArrayLike, nu: ArrayLike) -> CanonicalForm:
    """Reduce one unbatched parameter set to its canonical form.

    With Φ = C Cᵀ and Cᵀ Ψ C = U diag(y) Uᵀ, the basis is T = C⁻ᵀ U. If ν < 0, Ψ and Φ are
    exchanged first.

    Args:
        psi: Ψ, shape (p, p).
        phi: Φ, shape (p, p).
        nu: ν, a scalar.

    Returns:
        The canonical form.
    """
    psi, phi, nu = promote_to_float(psi, phi, nu)
    is_inverted = nu < 0
    oriented_psi = jnp.where(is_inverted, phi, psi)
    oriented_phi = jnp.where(is_inverted, psi, phi)
    concentration = jnp.where(is_inverted, -nu, nu)

    phi_factor = jnp.linalg.cholesky(oriented_phi)
    whitened_psi = phi_factor.T @ (oriented_psi + oriented_psi.T) @ phi_factor / 2

    # The SVD of a factor reveals the rank, and resolves eigenvalues down to ε² max(y). An
    # eigendecomposition of `whitened_psi` would resolve only ε max(y).
    psi_factor = _factorize_semidefinite(stop_gradient(oriented_psi))
    whitened_factor = stop_gradient(phi_factor).T @ psi_factor
    singular_vectors, singular_values, _ = jnp.linalg.svd(whitened_factor)
    rank = jnp.sum(jnp.any(whitened_factor != 0, axis=0))
    # `0 * singular_values` propagates the NaN of invalid parameters.
    descending = jnp.where(jnp.arange(len(psi)) < rank, singular_values**2, 0 * singular_values)
    eigenvalues = descending[::-1]
    rotation = singular_vectors[:, ::-1]
    rotated_psi = rotation.T @ whitened_psi @ rotation

    pivots = jnp.diagonal(phi_factor) ** 2
    is_definite = jnp.all(pivots > _get_rank_tolerance(oriented_phi) * jnp.diagonal(oriented_phi))
    is_finite = jnp.isfinite(jnp.sum(eigenvalues) + concentration)
    is_integrable = 2 * concentration > compute_nullity(eigenvalues) - 1
    return CanonicalForm(
        psi=jnp.diag(eigenvalues) + (rotated_psi - stop_gradient(rotated_psi)),
        concentration=concentration,
        basis=solve_triangular(phi_factor, rotation, lower=True, trans="T"),
        dual_basis=phi_factor @ rotation,
        log_det=-jnp.sum(jnp.log(pivots)),
        is_inverted=is_inverted,
        is_proper=is_definite & is_finite & is_integrable,
    )


def compute_nullity(eigenvalues: Array) -> Array:
    """Return the number n of zero eigenvalues, as a float. H is proper if 2a > n − 1."""
    return jnp.sum(eigenvalues == 0, dtype=eigenvalues.dtype)


def _get_rank_tolerance(matrix: Array) -> float:
    """Return (p + 2)ε, the relative size below which an eigenvalue or pivot counts as zero."""
    return (len(matrix) + 2) * float(jnp.finfo(matrix.dtype).eps)


def _factorize_semidefinite(matrix: Array) -> Array:
    """Return R with R Rᵀ = `matrix` and one zero column per null direction.

    The rank is determined after scaling to a unit diagonal, so it does not depend on the units.
    An eigenvalue below −`SEMIDEFINITE_TOLERANCE` gives NaN.
    """
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(matrix)))
    divisor = jnp.where(scale > 0, scale, 1)
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix / divisor / divisor[:, None])
    tolerance = _get_rank_tolerance(matrix)
    is_zero = (eigenvalues <= tolerance) & (eigenvalues >= -SEMIDEFINITE_TOLERANCE)
    return scale[:, None] * eigenvectors * jnp.sqrt(jnp.where(is_zero, 0, eigenvalues))
