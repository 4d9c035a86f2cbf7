"""The Pólya-Gamma distribution PG(b, c) of Polson, Scott and Windle (2013).

It is that of Σₖ gₖ / (2π²(k − ½)² + c²/2), over k = 1, 2, …, for independent gₖ ~ Gamma(b, 1).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from gmgig_ppl.backend import Array, get_array_namespace

_TERM_COUNT = 4
_MIN_TILT = 1e-6
# The Taylor coefficients of (sinh c − c) / c³ in c², the highest first, for c < 1.
_VARIANCE_SERIES = [1 / math.factorial(2 * n + 3) for n in reversed(range(7))]


def compute_unit_mean(tilt: Array) -> Array:
    """Return the mean of PG(1, `tilt`). That of PG(b, `tilt`) is b times as large."""
    xp = get_array_namespace(tilt)
    magnitude = xp.maximum(xp.abs(tilt), _MIN_TILT)
    return xp.tanh(magnitude / 2) / (2 * magnitude)


def _compute_unit_variance(tilt: Array) -> Array:
    """Return (sinh c − c) / (4c³ cosh²(c/2)), without overflow or cancellation."""
    magnitude = jnp.abs(tilt)
    tanh = jnp.tanh(magnitude / 2)
    series = jnp.polyval(jnp.array(_VARIANCE_SERIES), magnitude**2) * (1 - tanh**2)
    closed_form = (2 * tanh - magnitude * (1 - tanh**2)) / jnp.maximum(magnitude, 1) ** 3
    return jnp.where(magnitude < 1, series, closed_form) / 4


def sample_polya_gamma(key: Array, count: Array, tilt: Array, is_binary: bool = False) -> Array:
    """Return samples of PG(`count`, `tilt`), at a cost that depends on neither.

    The first four terms of the series are exact. An inverse Gaussian variable with the mean and
    the variance of the other terms replaces them, which is also their limit for a large `tilt`.

    Args:
        key: A random key.
        count: b, which is any number from 0.
        tilt: c, which broadcasts with `count`.
        is_binary: Whether every `count` is 0 or 1, so that no rejection sampling is needed.
    """
    count, tilt = jnp.broadcast_arrays(jnp.asarray(count, float), jnp.asarray(tilt, float))
    gamma_key, uniform_key = jax.random.split(key)
    frequencies = 2 * np.pi**2 * (np.arange(_TERM_COUNT) + 0.5) ** 2
    scales = [1 / (frequency + tilt**2 / 2) for frequency in frequencies.tolist()]
    uniforms = _sample_uniforms(uniform_key, (3 + _TERM_COUNT * is_binary, *tilt.shape))
    gammas: Array
    if is_binary:
        gammas = -count * jnp.log(uniforms[3:])
    else:
        gammas = sample_gamma(gamma_key, jnp.broadcast_to(count, (_TERM_COUNT, *tilt.shape)))

    unit_mean = compute_unit_mean(tilt) - sum(scales)
    unit_variance = _compute_unit_variance(tilt) - sum(scale**2 for scale in scales)
    relative_variance = unit_variance.clip(0) / (jnp.where(count > 0, count, 1) * unit_mean**2)
    # The two roots of Michael, Schucany and Haas (1976) are the mean times and over this ratio.
    spread = relative_variance * _transform_to_normal(uniforms) ** 2 / 2
    ratio = 1 + spread + jnp.sqrt(spread * (2 + spread))
    remainder = count * unit_mean * jnp.where(uniforms[2] * (1 + ratio) < 1, ratio, 1 / ratio)
    return remainder + sum(scale * gamma for scale, gamma in zip(scales, gammas, strict=True))


def sample_gamma(key: Array, concentration: Array) -> Array:
    """Return samples of Gamma(`concentration`, 1), by Marsaglia and Tsang's (2000) method.

    Each round of rejection is vectorized, whereas `jax.random.gamma` loops over the entries on a
    CPU. A concentration of 0 gives 0.
    """
    key, boost_key = jax.random.split(key)
    shape = jnp.shape(concentration)
    center = jnp.asarray(concentration, float) + 2 / 3  # for the concentration plus 1

    def propose(carry: tuple) -> tuple:
        key, samples, is_pending = carry
        key, uniform_key = jax.random.split(key)
        uniforms = _sample_uniforms(uniform_key, (3, *shape))
        step = _transform_to_normal(uniforms) / jnp.sqrt(9 * center)
        log_ratio = 3 * center * (jnp.log1p(step) - step * (1 - step / 2 + step**2 / 3))
        # A NaN concentration fails both comparisons, so it cannot keep the loop running.
        is_rejected = (step <= -1) | (jnp.log(uniforms[2]) > log_ratio)
        return key, jnp.where(is_pending, (1 + step) ** 3, samples), is_pending & is_rejected

    initial = (key, jnp.zeros_like(center), jnp.ones(shape, bool))
    _, samples, _ = jax.lax.while_loop(lambda carry: carry[2].any(), propose, initial)
    return center * samples * jnp.exp(jnp.log(_sample_uniforms(boost_key, shape)) / concentration)


def _transform_to_normal(uniforms: Array) -> Array:
    """Apply the Box–Muller transform to the first two arrays. It compiles faster than `erf_inv`."""
    return jnp.sqrt(-2 * jnp.log(uniforms[0])) * jnp.cos(np.pi * uniforms[1])


def _sample_uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """Return uniforms on the open interval (0, 1)."""
    # With one axis, the generator compiles several times faster.
    uniforms = jax.random.uniform(key, (math.prod(shape),))
    return jax.lax.optimization_barrier(uniforms + jnp.finfo(uniforms.dtype).eps / 2).reshape(shape)
