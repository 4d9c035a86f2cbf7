"""The mode and the entrywise variance, for one unbatched parameter set."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gmgig_ppl.distributions._mgig.arrays import congruence_transform
from gmgig_ppl.distributions._mgig.canonical import (
    CanonicalForm,
    compute_canonical_form,
    compute_nullity,
)
from gmgig_ppl.distributions._mgig.covariances import compute_covariances


@jax.jit
def compute_mode(psi: ArrayLike, phi: ArrayLike, nu: ArrayLike) -> Array:
    """Solve the Riccati equation GΦG − (2ν − p − 1)G = Ψ for the mode G.

    In the canonical form the solution is H = cI + (c²I + diag(y))^½, where c = a − (p + 1)/2, or
    c = a + (p + 1)/2 if G is the inverse of T H Tᵀ.

    Args:
        psi: Ψ, shape (p, p).
        phi: Φ, shape (p, p).
        nu: ν, a scalar.

    Returns:
        The mode, shape (p, p). It is singular if the density is largest on the boundary.
    """
    form = compute_canonical_form(psi, phi, nu)
    y = form.eigenvalues
    identity = jnp.eye(len(y), dtype=y.dtype)
    c = form.concentration + jnp.where(form.is_inverted, 1, -1) * (len(y) + 1) / 2
    constant_c = jax.lax.stop_gradient(c)
    z = jnp.sqrt(y + constant_c**2)
    # For c < 0, y / (z − c) equals c + z without cancellation.
    diagonal = jnp.where(
        constant_c < 0, y / jnp.where(constant_c < 0, z - constant_c, 1), constant_c + z
    )
    # `perturbation` is 0, and its tangent gives the first derivative of the solution.
    perturbation = form.psi - jnp.diag(y) + jnp.diag(2 * diagonal * (c - constant_c))
    pair_sums = z + z[:, None]
    H = jnp.diag(diagonal) + perturbation / jnp.where(pair_sums > 0, pair_sums, jnp.inf)

    inverse = jnp.linalg.inv(jnp.where(form.is_inverted, H, identity))
    mode = jnp.where(
        form.is_inverted,
        congruence_transform(form.dual_basis, inverse),
        congruence_transform(form.basis, H),
    )
    return mode * jnp.where(form.is_proper, 1, jnp.nan)


@jax.jit
def compute_variance(
    seed: ArrayLike | None, psi: ArrayLike, phi: ArrayLike, nu: ArrayLike
) -> Array:
    """Compute Var(Gᵢⱼ) from the covariances of the canonical form.

    Args:
        seed: The seed of the Monte Carlo estimate, or None to use the closed form.
        psi: Ψ, shape (p, p).
        phi: Φ, shape (p, p).
        nu: ν, a scalar.

    Returns:
        The variances, shape (p, p). They are `inf` if they do not exist.
    """
    form = compute_canonical_form(psi, phi, nu)
    y = jnp.diagonal(form.psi)
    p = len(y)
    if p > 1:
        form, y = _forbid_differentiation((form, y))
    covariances = compute_covariances(y, form.concentration, seed if p > 1 else None)

    # If ν ≥ 0, convert the covariances of K to those of H. By Stein's identity, they are yᵢyⱼ times
    # those of K, plus those of Wishart(2a, I).
    identity = jnp.eye(p, dtype=y.dtype)
    scale = jnp.where(form.is_inverted, 1, y * y[:, None])
    wishart_dof = jnp.where(form.is_inverted, 0, 2 * form.concentration)
    diagonal = scale * covariances.diagonal + 2 * wishart_dof * identity
    off_diagonal = scale * covariances.off_diagonal + wishart_dof * (1 - identity)

    T = jnp.where(form.is_inverted, form.dual_basis, form.basis)
    row_products = T[:, None] * T  # TᵢₖTⱼₖ, with the axes (i, j, k).
    variance = jnp.sum(row_products @ (diagonal + off_diagonal) * row_products, axis=2)
    variance += T**2 @ off_diagonal @ T.T**2

    nullity = compute_nullity(y)
    is_infinite = form.is_inverted & (nullity > 0) & (2 * form.concentration <= nullity + 3)
    return jnp.where(form.is_proper, jnp.where(is_infinite, jnp.inf, variance), jnp.nan)


@jax.custom_jvp
def _forbid_differentiation(value: tuple[CanonicalForm, Array]) -> tuple[CanonicalForm, Array]:
    """Return `value`, and raise `NotImplementedError` if it is differentiated."""
    return value


@_forbid_differentiation.defjvp
def _raise_not_differentiable(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError(
        "MGIG.variance is not differentiable for p > 1. Differentiate the sample variance of "
        "MGIG.sample instead."
    )
