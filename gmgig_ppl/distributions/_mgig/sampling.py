"""Independent, reparameterized MGIG samples, from a continued fraction or from Gibbs chains.

Where rejection sampling is affordable, each chain starts from an exact sample. Its sweeps preserve
that distribution, and supply the derivatives that rejection does not have.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from gmgig_ppl.distributions._mgig.arrays import divide_rounding_up, invert_factor
from gmgig_ppl.distributions._mgig.canonical import CanonicalForm, compute_canonical_form
from gmgig_ppl.distributions._mgig.gibbs import SWEEP_EXTRA_UNIFORMS, GibbsTarget, resample_factor
from gmgig_ppl.distributions._mgig.gig import LogGIGKernel
from gmgig_ppl.distributions._mgig.random_variates import sample_uniforms
from gmgig_ppl.distributions._mgig.rejection import Envelope, SamplePool, is_rejection_affordable
from gmgig_ppl.distributions._mgig.wishart import sample_bartlett_factors

# Chunks of this many uniforms fit in the CPU cache, and are up to twice as fast as one array.
_UNIFORMS_PER_CHUNK = 2**16

# The continued fraction is used if m = a − (p − 1)/2 ≥ 1 and max(y) < 6am. Its terms decay by
# about exp(−2 asinh(a / √y)) each, and for a smaller m its Wisharts are nearly singular.
_FRACTION_MIN_MARGIN = 1
_FRACTION_MAX_EIGENVALUE_RATIO = 6
_MIN_STEP_LIMIT = 64

# The Gibbs chain length is a fit to measured decay rates, for a bias near 0.01 standard deviations.
_MIN_SWEEP_COUNT = 5
_SWEEP_DIMENSION_EXPONENT = 0.7
_SWEEP_COUNT_DIVISOR = 5
_LOG_SEPARATION_OFFSET = 3
_MAX_LOG_SEPARATION = 18.0

_Scalar = TypeVar("_Scalar", float, Array)
_Array = TypeVar("_Array", np.ndarray, Array)


def is_near_gap(p: int, concentration: _Array) -> _Array:
    """Return whether a is in the gap, or too close to it for the continued fraction."""
    return concentration - (p - 1) / 2 < _FRACTION_MIN_MARGIN


@jax.jit
def estimate_condition_number(psi: ArrayLike, phi: ArrayLike, nu: ArrayLike) -> Array:
    """Return the order of magnitude of the condition number of a typical H, or NaN if improper.

    It is the largest ratio of the scale of Hₖₖ to the mode of its pivot, GIG(yₖ, 1, a − k/2).
    """
    form = compute_canonical_form(psi, phi, nu)
    y = form.eigenvalues
    index = jnp.arange(len(y), dtype=y.dtype)
    kernel = LogGIGKernel.from_parameters(y, jnp.ones_like(y), form.concentration - index / 2)
    return jnp.where(form.is_proper, 1 + jnp.max(index / kernel.mode), jnp.nan)


@jax.jit
def sample_mgig(key: Array, psi: ArrayLike, phi: ArrayLike, nu: ArrayLike) -> Array:
    """Sample one G ~ MGIG(Ψ, Φ, ν), without compiling the rejection sampler.

    It is intended for a posterior, whose ν is rarely near the gap.

    Args:
        key: A PRNG key.
        psi: Ψ, shape (p, p).
        phi: Φ, shape (p, p).
        nu: ν, a scalar.

    Returns:
        G, shape (p, p). It is NaN if the parameters are improper.
    """
    factor = sample_mgig_factors(key, psi, phi, nu, 1, allows_rejection=False)[0]
    return factor @ factor.T


@partial(jax.jit, static_argnames=("sample_count", "allows_rejection"))
def sample_mgig_factors(
    key: Array,
    psi: ArrayLike,
    phi: ArrayLike,
    nu: ArrayLike,
    sample_count: int,
    allows_rejection: bool,
) -> Array:
    """Sample square matrices F such that the F Fᵀ are independent samples of MGIG(Ψ, Φ, ν).

    Args:
        key: A PRNG key.
        psi: Ψ, shape (p, p).
        phi: Φ, shape (p, p).
        nu: ν, a scalar.
        sample_count: The number of samples.
        allows_rejection: Whether to compile the rejection sampler, which runs only near the gap.

    Returns:
        The factors, which are not triangular, shape (sample_count, p, p). They are NaN if the
        parameters are improper.
    """
    form = compute_canonical_form(psi, phi, nu)
    p = len(form.psi)
    uniform_count = sample_count * p * (p + SWEEP_EXTRA_UNIFORMS)
    chunk_count = max(divide_rounding_up(uniform_count, _UNIFORMS_PER_CHUNK), 1)
    chunk_size = divide_rounding_up(sample_count, chunk_count)

    envelope = _build_envelope(form) if allows_rejection else None

    @jax.checkpoint
    def sample_chunk(chunk_index: Array) -> Array:
        factors = _sample_canonical(
            chunk_size, key, chunk_index, envelope, form.psi, form.concentration
        )
        # A QR factorization of Fᵀ resolves small pivots only if F's largest columns come first.
        inverse_factors = form.dual_basis @ jax.vmap(invert_factor)(factors).mT[..., ::-1]
        return jnp.where(form.is_inverted, inverse_factors, form.basis @ factors)

    factors = lax.map(sample_chunk, jnp.arange(chunk_count)).reshape(-1, p, p)[:sample_count]
    return factors * jnp.where(form.is_proper, 1, jnp.nan)


def _build_envelope(form: CanonicalForm) -> Envelope:
    """Return the envelope for rejection sampling, which has no gradient."""
    y = form.eigenvalues
    concentration = lax.stop_gradient(form.concentration)
    is_enabled = (
        form.is_proper
        & (y[-1] > 0)
        & is_near_gap(len(y), concentration)
        & is_rejection_affordable(y)
    )
    return Envelope.from_parameters(y, concentration, is_enabled)


class _ContinuedFraction(NamedTuple):
    """H = W₀ + R (W₁ + R (W₂ + …)⁻¹ R)⁻¹ R, with R² = Ψ and Wishart Wₙ (Matsumoto–Yor).

    It is evaluated by block elimination, as an alternating series whose partial sums bracket H.
    Term n ≥ 1 is ±Cᵀ (Wₙ + S)⁻¹ C. Each attribute has the shape (sample_count, p, p).

    Attributes:
        partial_sum: The sum of the terms so far.
        coupling: C for the next term.
        schur_term: S for the next term.
    """

    partial_sum: Array
    coupling: Array
    schur_term: Array

    def add_term(
        self, term_index: int | Array, wishart: Array, psi_root: Array
    ) -> tuple["_ContinuedFraction", Array]:
        """Add the term of Wₙ = `wishart`, with R = `psi_root`.

        Returns:
            The updated series, and whether the term changed a diagonal entry of any sample by
            more than a relative √ε.
        """
        p = psi_root.shape[-1]
        factor = lax.linalg.cholesky(wishart + self.schur_term, symmetrize_input=False)
        right_sides = jnp.concatenate([self.coupling, psi_root], axis=-1)
        whitened = solve_triangular(factor, right_sides, lower=True)
        products = whitened.mT @ whitened
        sign = jnp.where(term_index % 2, 1, -1)
        term = jnp.where(term_index == 0, wishart, sign * products[:, :p, :p])
        updated = _ContinuedFraction(
            partial_sum=self.partial_sum + term,
            coupling=jnp.where(term_index == 0, psi_root, products[:, p:, :p]),
            schur_term=jnp.where(term_index == 0, 0, products[:, p:, p:]),
        )
        exceeds_tolerance = jnp.abs(term) > jnp.finfo(term.dtype).eps ** 0.5 * self.partial_sum
        return updated, jnp.any(jnp.eye(p, dtype=bool) & exceeds_tolerance)


class _SamplerState(NamedTuple):
    """The loop state of all methods. `factors` holds the Gibbs chains."""

    step_index: int | Array
    factors: Array
    fraction: _ContinuedFraction
    pool: SamplePool
    should_continue: bool | Array


_Step: TypeAlias = Callable[[_SamplerState], _SamplerState]


def _run_sampler(
    sample_count: int,
    key: Array,
    chunk_index: Array,
    envelope: Envelope | None,
    psi: Array,
    concentration: Array,
    is_differentiated: bool,
) -> Array:
    """Sample H by the continued fraction if it converges quickly, or by one Gibbs chain each.

    Args:
        sample_count: The number of samples.
        key: The PRNG key shared by all chunks.
        chunk_index: Selects this chunk's random stream.
        envelope: If it is enabled, the chains start from exact samples, and not from a Wishart.
        psi: The canonical Ψ = diag(y), with y ascending, shape (p, p).
        concentration: a, a scalar.
        is_differentiated: Whether to use a fixed trip count, as reverse mode requires.

    Returns:
        The Cholesky factors of H, shape (sample_count, p, p).
    """
    p = len(psi)
    y = lax.stop_gradient(jnp.diagonal(psi))
    margin = concentration - (p - 1) / 2
    uses_fraction = (
        ~is_near_gap(p, concentration)
        & (y[-1] < _FRACTION_MAX_EIGENVALUE_RATIO * concentration * margin)
        & (y[-1] > 0)
    )
    # A chain mixes slowly if the eigenvalues of H form two clusters separated by a large ratio.
    log_separation = jnp.log(p) - jnp.log(y[0] + jnp.maximum(margin - 0.5, 0) ** 2) / 2
    sweep_count = _compute_sweep_count(
        p, jnp.clip(log_separation - _LOG_SEPARATION_OFFSET, 0, _MAX_LOG_SEPARATION)
    )
    step_limit = max(_MIN_STEP_LIMIT, int(_compute_sweep_count(p, _MAX_LOG_SEPARATION)))

    # The second term is 0, and its tangent is that of the matrix square root.
    root_sums = jnp.sqrt(y) + jnp.sqrt(y)[:, None]
    divisors = jnp.where(root_sums > 0, root_sums, jnp.inf)
    psi_root = jnp.diag(jnp.sqrt(y)) + (psi - jnp.diag(y)) / divisors
    ones = jnp.ones(p, psi.dtype)
    target = GibbsTarget(psi, ones, concentration * ones, ones > 0)
    zeros = jnp.zeros((sample_count, p, p), psi.dtype)

    def sample_step_uniforms(pool: SamplePool, step_index: int | Array) -> Array:
        stream_index = chunk_index * step_limit + step_index
        if envelope is not None:
            round_stream_index = pool.get_stream_index(chunk_index)
            stream_index = jnp.where(pool.needs_round, round_stream_index, stream_index)
        shape = (sample_count, p, p + SWEEP_EXTRA_UNIFORMS)
        return sample_uniforms(jax.random.fold_in(key, stream_index), shape, psi.dtype)

    def sample_wishart_term(state: _SamplerState, uniforms: Array) -> _SamplerState:
        # This step also initializes the Gibbs chains, and is the exact sample if y = 0.
        wishart_concentration = jnp.where(uses_fraction | (y[-1] == 0), concentration, p)
        factors = sample_bartlett_factors(uniforms, wishart_concentration)
        wishart = jnp.where(uses_fraction, factors @ factors.mT, jnp.diag(ones))
        fraction, is_unconverged = state.fraction.add_term(
            state.step_index, wishart, psi_root + zeros
        )
        if envelope is not None:
            factors = state.pool.fill_missing(factors)
        should_continue = jnp.where(uses_fraction, is_unconverged, y[-1] > 0)
        return _SamplerState(state.step_index + 1, factors, fraction, state.pool, should_continue)

    def sweep_or_propose(
        state: _SamplerState, uniforms: Array, is_proposal: bool | Array
    ) -> _SamplerState:
        """Sweep the chains, or add a round to the pool. A round does not count as a step."""
        resample = jax.vmap(resample_factor, in_axes=(0, 0, None, None))
        if envelope is None or is_proposal is False:
            factors = resample(uniforms, state.factors, target, True)[0]
            pool = state.pool
        else:
            select = partial(jnp.where, is_proposal)
            step_target = jax.tree.map(select, envelope.proposal_target, target)
            inputs = jnp.where(is_proposal, jnp.diag(ones), state.factors)
            should_scale_rows = jnp.logical_not(is_proposal)
            factors, half_log_dets = resample(uniforms, inputs, step_target, should_scale_rows)
            next_pool = state.pool.add_round(envelope, uniforms, factors, half_log_dets)
            pool = jax.tree.map(select, next_pool, state.pool)
        step_index = jnp.add(state.step_index, jnp.logical_not(is_proposal))
        return _SamplerState(step_index, factors, state.fraction, pool, step_index <= sweep_count)

    def run_step(state: _SamplerState) -> _SamplerState:
        # All methods share one loop, because the generator and the sweep are slow to compile.
        is_proposal = False if envelope is None or is_differentiated else state.pool.needs_round
        return lax.cond(
            (uses_fraction | (state.step_index == 0)) & jnp.logical_not(is_proposal),
            sample_wishart_term,
            partial(sweep_or_propose, is_proposal=is_proposal),
            state,
            sample_step_uniforms(state.pool, state.step_index),
        )

    pool = SamplePool.create_empty(zeros, False if envelope is None else envelope.is_enabled)
    initial = _SamplerState(0, zeros, _ContinuedFraction(zeros, zeros, zeros), pool, True)
    if is_differentiated:
        if envelope is not None:
            # The rounds have no derivative and no fixed count, so they run in a separate loop.
            pool = lax.while_loop(
                lambda pool: pool.needs_round,
                lambda pool: pool.run_round(envelope, sample_step_uniforms(pool, 0)),
                pool,
            )
        final = _run_differentiable_loop(run_step, initial._replace(pool=pool), step_limit)
    else:
        final = _run_while_loop(run_step, initial, step_limit)
    fraction_factors = lax.linalg.cholesky(final.fraction.partial_sum, symmetrize_input=False)
    return jnp.where(uses_fraction, fraction_factors, final.factors)


def _compute_sweep_count(p: int, log_separation: _Scalar) -> _Scalar:
    """Return the length of a Gibbs chain, not rounded."""
    return _MIN_SWEEP_COUNT + log_separation * p**_SWEEP_DIMENSION_EXPONENT / _SWEEP_COUNT_DIVISOR


def _run_while_loop(step: _Step, initial: _SamplerState, step_limit: int) -> _SamplerState:
    """Apply `step` while `should_continue` is True, at most `step_limit` times."""
    return lax.while_loop(
        lambda state: state.should_continue & (state.step_index < step_limit), step, initial
    )


def _run_differentiable_loop(step: _Step, initial: _SamplerState, step_limit: int) -> _SamplerState:
    """Compute the result of `_run_while_loop` with a fixed trip count, as reverse mode requires."""

    @jax.checkpoint
    def run_or_skip_step(state: _SamplerState) -> _SamplerState:
        return lax.cond(state.should_continue, step, lambda unchanged: unchanged, state)

    return lax.fori_loop(0, step_limit, lambda _, state: run_or_skip_step(state), initial)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sample_canonical(
    sample_count: int,
    key: Array,
    chunk_index: Array,
    envelope: Envelope | None,
    psi: Array,
    concentration: Array,
) -> Array:
    """Call `_run_sampler` with a while loop, or with a fixed trip count if differentiated."""
    return _run_sampler(
        sample_count, key, chunk_index, envelope, psi, concentration, is_differentiated=False
    )


@_sample_canonical.defjvp
def _differentiate_samples(
    sample_count: int, primals: tuple[Any, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    key, chunk_index, envelope = primals[:3]
    sample = partial(_run_sampler, sample_count, key, chunk_index, envelope, is_differentiated=True)
    return jax.jvp(sample, primals[3:], tangents[3:])
