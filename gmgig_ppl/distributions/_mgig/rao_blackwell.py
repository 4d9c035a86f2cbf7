"""Rao–Blackwellized moments of K = H⁻¹, conditional on all of H except row and column i.

Given that minor H₀, the pivot s = 1/Kᵢᵢ has a density in log s proportional to

    s^(a − (p−1)/2) exp(−s/2 − yᵢ/2s) |H₀ + Ψ₀/s|^(−1/2).

One SVD per sample gives it for every i, because |H₀ + tΨ₀| = |H + tΨ| ((H + tΨ)⁻¹)ᵢᵢ.
The conditional moments have a much smaller variance than K.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gmgig_ppl.distributions._mgig.arrays import invert_factor
from gmgig_ppl.distributions._mgig.gig import LogGIGKernel, build_adaptive_grid

_NODE_COUNT = 48
_GRID_LOG_DROP = 20  # Each integrand is truncated at exp(−20) times its maximum.

_Result = TypeVar("_Result")


class ConditionalMoments(NamedTuple):
    """Moments of Kᵢᵢ and T = (K₁₁, …, Kₚₚ, log|H| − its sampled value). Row i is given minor i.

    Attributes:
        diagonal_mean: E[Kᵢᵢ], shape (p,).
        statistic_means: E[T], shape (p, p + 1).
        covariances: Cov(Kᵢᵢ, T), shape (p, p + 1).
        off_diagonal_squares: E[Kᵢⱼ²] for j ≠ i and 0 for j = i, shape (p, p).
    """

    diagonal_mean: Array
    statistic_means: Array
    covariances: Array
    off_diagonal_squares: Array


class PivotQuadrature(NamedTuple):
    """For one sample of H, a quadrature rule for the conditional distribution of each Kᵢᵢ.

    Attributes:
        nodes: The values t = 1/s of Kᵢᵢ, shape (p, node_count).
        weights: Shape (p, node_count). Each row sums to 1.
        eigenvectors: Q, shape (p, p), with (H + tΨ)⁻¹ = Q diag(1 / (1 + tμ)) Qᵀ.
        eigenvalues: μ, the eigenvalues of H⁻¹Ψ, shape (p,).
    """

    nodes: Array
    weights: Array
    eigenvectors: Array
    eigenvalues: Array

    def compute_mean(self) -> Array:
        """Return E[Kᵢᵢ | minor i], shape (p,)."""
        return jnp.sum(self.weights * self.nodes, axis=1)

    def compute_second_moments(self) -> ConditionalMoments:
        """Return the conditional moments that the covariances of K and log|H| require."""
        # The axes of the three-dimensional arrays are (i, node, j).
        t = self.nodes[..., None]
        Q = self.eigenvectors
        is_diagonal = jnp.eye(len(Q), dtype=bool)

        # The entries of M = (H + tΨ)⁻¹. Its Schur complement is Cov(b | s), for b = H₀⁻¹h.
        shrinkage = 1 / (1 + t * self.eigenvalues)
        M_jj = shrinkage @ (Q**2).T
        M_ij = (shrinkage * Q[:, None]) @ Q.T
        M_ii = jnp.sum(shrinkage * Q[:, None] ** 2, axis=2, keepdims=True)
        regression_term = jnp.where(is_diagonal[:, None], 0, t * (M_jj - M_ij**2 / M_ii))

        # For j ≠ i, Kⱼⱼ = (H₀⁻¹)ⱼⱼ + bⱼ²/s and Kᵢⱼ = −bⱼ/s. `regression_term` is E[bⱼ² | s] / s.
        K = Q @ Q.T
        sampled_diagonal = jnp.diagonal(K)[:, None]
        minor_inverse = sampled_diagonal.T - K**2 / sampled_diagonal
        diagonals = jnp.where(is_diagonal[:, None], t, minor_inverse[:, None] + regression_term)
        statistics = jnp.concatenate([diagonals, jnp.log(sampled_diagonal[:, None] / t)], axis=2)

        weights = self.weights[..., None]
        mean = self.compute_mean()
        statistic_means = jnp.sum(weights * statistics, axis=1)
        products = weights * (t - mean[:, None, None]) * (statistics - statistic_means[:, None])
        return ConditionalMoments(
            diagonal_mean=mean,
            statistic_means=statistic_means,
            covariances=jnp.sum(products, axis=1),
            off_diagonal_squares=jnp.sum(weights * t * regression_term, axis=1),
        )


def map_pivot_quadratures(
    function: Callable[[PivotQuadrature], _Result],
    factors: Array,
    eigenvalues: Array,
    concentration: Array,
) -> _Result:
    """Apply `function` to the quadrature rule of each sample.

    All samples share one grid, which is adapted to the first sample.

    Args:
        function: Computes conditional moments from one rule.
        factors: The Cholesky factors of the samples of H, shape (n, p, p).
        eigenvalues: y, shape (p,).
        concentration: a, a scalar.

    Returns:
        The results of `function`, stacked on a leading axis of length n.
    """
    p = len(eigenvalues)
    dtype = eigenvalues.dtype
    # The SVD resolves small singular values only if the largest columns come first.
    inverse_factors = jax.vmap(invert_factor)(factors).mT[..., ::-1]
    whitened_psi_factors = jnp.sqrt(eigenvalues)[:, None] * inverse_factors
    _, singular_values, rotations = jnp.linalg.svd(whitened_psi_factors)
    all_vectors = inverse_factors @ rotations.mT
    all_values = singular_values**2

    pivot_nu = concentration - (p - 1) / 2
    # A positive ψ keeps the kernel proper where yᵢ = 0.
    psi = jnp.maximum(eigenvalues, jnp.finfo(dtype).eps ** 3)[:, None]
    phi = jnp.ones((), dtype)
    kernel = LogGIGKernel.from_parameters(psi, phi, pivot_nu)

    # The log density of x = log(s / mode) is a shared term plus a term for each sample. The shared
    # term holds the first sample's determinant, which saves p logarithms per node and sample.
    def compute_shared_term(x: Array) -> Array:
        log_scales = jnp.log1p((jnp.exp(-x) / kernel.mode)[..., None] * all_values[0])
        return -kernel.compute_log_drop(x) - jnp.sum(log_scales, axis=2) / 2

    def compute_sample_term(x: Array, vectors: Array, values: Array) -> tuple[Array, Array]:
        """Return t = 1/s and the sample's term, each of shape (p, node_count)."""
        t = jnp.exp(-x)[..., None] / kernel.mode[..., None]
        scales = 1 + t * values
        determinant_ratio = jnp.prod(scales / (1 + t * all_values[0]), axis=2)
        inverse_diagonal = jnp.sum(vectors[:, None] ** 2 / scales, axis=2)
        return t[..., 0], -jnp.log(determinant_ratio * inverse_diagonal) / 2

    def compute_log_integrands(x: Array) -> Array:
        """Return the first sample's log integrands for E[1], E[t] and E[t²]."""
        _, sample_term = compute_sample_term(x, all_vectors[0], all_values[0])
        log_density = compute_shared_term(x) + sample_term
        return jnp.stack([log_density, log_density - x, log_density - 2 * x])

    # The factor t² subtracts 2 from the pivot's ν, and the determinant adds at most (p − 1)/2.
    bounding_nu = jnp.stack([pivot_nu - 2, concentration])
    bounding_kernels = LogGIGKernel.from_parameters(psi, phi, bounding_nu)
    lower, upper = (
        jnp.log(bounding_kernels.mode / kernel.mode) + bound
        for bound in bounding_kernels.compute_bounds(_GRID_LOG_DROP)
    )
    grid = build_adaptive_grid(
        compute_log_integrands, lower[:, 0], upper[:, 1], _NODE_COUNT, _GRID_LOG_DROP
    )
    shared_term = compute_shared_term(grid)

    def apply_to_sample(decomposition: tuple[Array, Array]) -> _Result:
        vectors, values = decomposition
        nodes, sample_term = compute_sample_term(grid, vectors, values)
        weights = jax.nn.softmax(shared_term + sample_term)
        return function(PivotQuadrature(nodes, weights, vectors, values))

    return lax.map(apply_to_sample, (all_vectors, all_values))
