"""Exact samples of H, by rejection from a proposal that adds one row at a time.

Given the pivots s and the leading block H₀, the regression coefficients of row k are sampled from
their exact distribution N(0, (H₀ + Ψ₀/sₖ)⁻¹). The density left for the pivots is that of
independent GIG(yₖ, 1, a − k/2) variables, times |I + H₀⁻¹Ψ₀/sₖ|^(−1/2) for each row.

The singular values of a triangular matrix log-majorize its diagonal. With uⱼₖ = yⱼ / (sⱼsₖ), any
tⱼₖ in [0, 1] and the binary entropy h, that gives

    log|I + H₀⁻¹Ψ₀/sₖ| ≥ Σⱼ log(1 + uⱼₖ) ≥ Σⱼ (tⱼₖ log uⱼₖ + h(tⱼₖ)),    summed over j < k.

The right side is linear in log s, so under this envelope the pivots are independent GIG variables.
The slopes t affect only the acceptance rate.

A proposal is a Gibbs sweep from L = I, so the two samplers share their compiled code.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import entr, xlogy

from gmgig_ppl.distributions._mgig.gibbs import GibbsTarget, resample_factor

# For equal eigenvalues, the acceptance rate exceeds 1% if p ≤ 5 or p³ ≤ 250 √y.
_UNCONDITIONAL_MAX_DIMENSION = 5
_MAX_CUBED_DIMENSION_RATIO = 250
_MAX_ROUND_COUNT = 4096  # At a rate of 1%, all rounds reject a sample with probability 10⁻¹⁸.

_SLOPE_ITERATION_COUNT = 48


def is_rejection_affordable(eigenvalues: Array) -> Array:
    """Return whether the acceptance rate is high enough for y = `eigenvalues`, shape (p,)."""
    p = len(eigenvalues)
    is_concentrated = jnp.sqrt(jnp.min(eigenvalues)) >= p**3 / _MAX_CUBED_DIMENSION_RATIO
    return is_concentrated | (p <= _UNCONDITIONAL_MAX_DIMENSION)


def _approximate_gig_mean_log(eigenvalues: Array, nu: Array) -> Array:
    """Approximate E[log s] for s ~ GIG(y, 1, ν). A quadrature would be slower to compile.

    With λ = √y, it is log λ + asinh(ν/λ) for large |ν| or λ. For small λ, it is log λ + νL²/3 near
    ν = 0, where L = log(2/λ).
    """
    scale = jnp.sqrt(jnp.maximum(eigenvalues, jnp.finfo(nu.dtype).tiny ** 0.5))
    smoothed_nu = jnp.sqrt(nu**2 + (3 / (3 + jnp.log1p(2 / scale))) ** 2)
    return jnp.log(scale) + jnp.arcsinh(smoothed_nu / scale) * nu / smoothed_nu


class Envelope(NamedTuple):
    """An upper bound on the density of H.

    Attributes:
        eigenvalues: y, ascending, shape (p,).
        concentration: a, a scalar.
        slopes: tⱼₖ at the index (k, j), strictly lower triangular, shape (p, p).
        is_enabled: Whether to use rejection. If not, the slopes are not optimized.
    """

    eigenvalues: Array
    concentration: Array
    slopes: Array
    is_enabled: Array

    @classmethod
    def from_parameters(
        cls, eigenvalues: Array, concentration: Array, is_enabled: Array
    ) -> "Envelope":
        """Minimize the envelope's mass by Frank–Wolfe steps, which run only if `is_enabled`.

        The logarithm of the mass is convex in t, and is least at t = sigmoid(E[log u]).
        """
        p = len(eigenvalues)

        def update_slopes(iteration: Array, slopes: Array) -> Array:
            pivot_nu = cls(eigenvalues, concentration, slopes, is_enabled).pivot_nu
            mean_logs = _approximate_gig_mean_log(eigenvalues, pivot_nu)
            optimum = jax.nn.sigmoid(jnp.log(eigenvalues) - mean_logs - mean_logs[:, None])
            return slopes + (jnp.tril(optimum, -1) - slopes) * 2 / (iteration + 4)

        initial = jnp.tri(p, k=-1, dtype=eigenvalues.dtype) * (eigenvalues > 0) / 2
        iteration_count = jnp.where(is_enabled, _SLOPE_ITERATION_COUNT, 0)
        slopes = lax.fori_loop(0, iteration_count, update_slopes, initial)
        return cls(eigenvalues, concentration, slopes, is_enabled)

    @property
    def pivot_nu(self) -> Array:
        """The ν of each pivot's GIG(yₖ, 1, ν) proposal, shape (p,)."""
        index = jnp.arange(len(self.slopes), dtype=self.slopes.dtype)
        return self.concentration + (jnp.sum(self.slopes + self.slopes.T, axis=0) - index) / 2

    @property
    def proposal_target(self) -> GibbsTarget:
        """The target for which `resample_factor` maps L = I to a proposal, without row scales."""
        ones = jnp.ones_like(self.eigenvalues)
        column_offsets = (len(ones) - 1) / 2 - jnp.arange(len(ones), dtype=ones.dtype)
        concentrations = self.pivot_nu - column_offsets
        return GibbsTarget(jnp.diag(self.eigenvalues), ones, concentrations, ones > 0)

    def compute_log_acceptance(self, factor: Array, half_log_det: Array) -> Array:
        """Return the log acceptance probability of a proposal, given by `resample_factor`."""
        t = self.slopes
        log_pivots = 2 * jnp.log(jnp.diagonal(factor))
        later_row_counts = jnp.arange(len(t), dtype=t.dtype)[::-1]
        log_coupling = later_row_counts @ log_pivots / 2 - half_log_det
        tangents = xlogy(t, self.eigenvalues) - t * (log_pivots + log_pivots[:, None])
        return log_coupling + jnp.sum(tangents + entr(t) + entr(1 - t)) / 2


class SamplePool(NamedTuple):
    """The proposals that were accepted first, in rounds of n.

    Attributes:
        factors: The Cholesky factors of H, shape (n, p, p). The leading `accepted_count` are valid.
        accepted_count: The number of accepted proposals, which can exceed n.
        remaining_round_count: The number of rounds before the round limit.
    """

    factors: Array
    accepted_count: Array
    remaining_round_count: Array

    @classmethod
    def create_empty(cls, factors: Array, is_enabled: bool | Array) -> "SamplePool":
        """Return a pool with the buffer `factors`, which needs no round unless `is_enabled`."""
        return cls(factors, jnp.zeros((), int), jnp.where(is_enabled, _MAX_ROUND_COUNT, 0))

    @property
    def needs_round(self) -> Array:
        """Whether the pool is incomplete and the round limit is not reached."""
        return (self.accepted_count < len(self.factors)) & (self.remaining_round_count > 0)

    def get_stream_index(self, chunk_index: Array) -> Array:
        """Return the next round's random stream. It is negative, unlike those of the chains."""
        return -(chunk_index * _MAX_ROUND_COUNT + self.remaining_round_count)

    def fill_missing(self, fallback_factors: Array) -> Array:
        """Return the accepted factors, followed by the remaining `fallback_factors`."""
        is_accepted = jnp.arange(len(self.factors)) < self.accepted_count
        return jnp.where(is_accepted[:, None, None], self.factors, fallback_factors)

    def run_round(self, envelope: Envelope, uniforms: Array) -> "SamplePool":
        """Draw one round of proposals from `uniforms`, shape (n, p, p + SWEEP_EXTRA_UNIFORMS)."""
        identity = jnp.eye(len(envelope.eigenvalues), dtype=uniforms.dtype)
        propose = jax.vmap(resample_factor, in_axes=(0, None, None, None))
        proposals, half_log_dets = propose(uniforms, identity, envelope.proposal_target, False)
        return self.add_round(envelope, uniforms, proposals, half_log_dets)

    def add_round(
        self, envelope: Envelope, uniforms: Array, proposals: Array, half_log_dets: Array
    ) -> "SamplePool":
        """Append the accepted proposals.

        Args:
            envelope: The envelope.
            uniforms: The argument of `resample_factor` for each proposal, shape (n, p, ...).
            proposals: Its first result, shape (n, p, p).
            half_log_dets: Its second result, shape (n,).
        """
        log_probabilities = jax.vmap(envelope.compute_log_acceptance)(proposals, half_log_dets)
        # The last uniform belongs to the row scales, which a proposal skips.
        is_accepted = jnp.log(uniforms[:, -1, -1]) < log_probabilities
        ranks = self.accepted_count + jnp.cumsum(is_accepted) - 1
        indices = jnp.where(is_accepted, ranks, len(proposals))
        return SamplePool(
            factors=self.factors.at[indices].set(proposals, mode="drop"),
            accepted_count=self.accepted_count + jnp.sum(is_accepted),
            remaining_round_count=self.remaining_round_count - 1,
        )
