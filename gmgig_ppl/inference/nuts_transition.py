"""Adaptive Hamiltonian transitions whose target may change between calls, as in a Gibbs sweep."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import hmc_util

from gmgig_ppl.backend import Array, PyTree

_MAX_TREE_DEPTH = 8
_LEAPFROG_STEP_COUNT = 3
_INITIAL_STEP_SIZE = 0.3
# The fraction of the warm-up during which the mass adapts. The rest tunes the step size to it.
_MASS_ADAPTATION_FRACTION = 0.7
# The initial mass has the weight of about half this many iterations.
_MASS_ITERATION_OFFSET = 20
_MAX_MASS_RATIO = 20
# Changes of the log step size are proportional to 1 / gamma. With NumPyro's default of 0.05, a
# warm-up of 20 sweeps can end at a step size at which transitions diverge.
_DUAL_AVERAGING_GAMMA = 0.2

_init_dual_averaging, _update_dual_averaging = hmc_util.dual_averaging(gamma=_DUAL_AVERAGING_GAMMA)


class NUTSConfig(NamedTuple):
    iteration: Array
    num_warmup: Array
    target_accept_prob: Array


class NUTSState(NamedTuple):
    step_size: Array
    dual_averaging: tuple
    # A running mean of the squared gradient, which estimates each coordinate's conditional
    # precision. The variance of the positions would estimate the marginal covariance instead.
    mass: Array
    diverging: Array


def init(size: int) -> NUTSState:
    dual_averaging = jax.device_get(_init_dual_averaging(np.log(np.array(_INITIAL_STEP_SIZE))))
    return NUTSState(np.array(_INITIAL_STEP_SIZE), dual_averaging, np.ones(size), np.array(False))


def step(
    key: Array,
    potential: Callable[[PyTree], Array],
    position: PyTree,
    state: NUTSState,
    config: NUTSConfig,
    adapt_mass: bool,
) -> tuple[PyTree, NUTSState]:
    """Return the next position and state.

    Args:
        key: A random key.
        potential: The negative log density of the target.
        position: The current position, a pytree of arrays.
        state: From `init` or the previous step.
        config: Determines whether, and to what acceptance probability, the step size adapts.
        adapt_mass: False if `position` is preconditioned already.
    """
    flat_position, unravel = ravel_pytree(position)
    momentum_key, tree_key = jax.random.split(key)
    init_integrator, integrate = hmc_util.velocity_verlet(
        lambda flat: potential(unravel(flat)), hmc_util.euclidean_kinetic_energy
    )
    momentum = state.mass**0.5 * jax.random.normal(momentum_key, flat_position.shape)
    tree = hmc_util.build_tree(
        integrate,
        hmc_util.euclidean_kinetic_energy,
        init_integrator(flat_position, momentum),
        1 / state.mass,
        state.step_size,
        tree_key,
        max_tree_depth=_MAX_TREE_DEPTH,
    )

    accept_prob = tree.sum_accept_probs / tree.num_proposals
    state = _adapt(state, config, accept_prob, tree.z_proposal_grad if adapt_mass else None)
    return unravel(tree.z_proposal), state._replace(diverging=tree.diverging)


def step_fixed_length(
    key: Array,
    potential: Callable[[PyTree], Array],
    position: PyTree,
    state: NUTSState,
    config: NUTSConfig,
) -> tuple[PyTree, NUTSState]:
    """Take a short Hamiltonian step, which compiles much faster than `step`."""
    start, unravel = ravel_pytree(position)
    momentum_key, jitter_key, accept_key = jax.random.split(key, 3)
    initial_momentum = state.mass**0.5 * jax.random.normal(momentum_key, start.shape)
    step_size = state.step_size * jax.random.uniform(jitter_key, minval=0.5, maxval=1.0)

    # The first size is 0, so that the program has a single copy of the gradient.
    def take_leapfrog_step(carry: tuple, size: Array) -> tuple[tuple, tuple]:
        point, momentum, gradient = carry
        momentum = momentum - size / 2 * gradient
        point = point + size * momentum / state.mass
        value, gradient = jax.value_and_grad(lambda flat: potential(unravel(flat)))(point)
        momentum = momentum - size / 2 * gradient
        return (point, momentum, gradient), (value + momentum**2 @ (0.5 / state.mass), gradient)

    sizes = step_size * (np.arange(_LEAPFROG_STEP_COUNT + 1) > 0)
    carry = (start, initial_momentum, jnp.zeros_like(start))
    (end, _, _), (energies, gradients) = jax.lax.scan(take_leapfrog_step, carry, sizes)
    accept_prob = jnp.nan_to_num(jnp.exp(jnp.minimum(energies[0] - energies[-1], 0)))
    is_accepted = jax.random.uniform(accept_key) < accept_prob
    state = _adapt(state, config, accept_prob, jnp.where(is_accepted, gradients[-1], gradients[0]))
    return unravel(jnp.where(is_accepted, end, start)), state


def _adapt(
    state: NUTSState, config: NUTSConfig, accept_prob: Array, gradient: Array | None
) -> NUTSState:
    """Return the state with its next step size and, given a `gradient`, its next mass."""
    dual_averaging = _update_dual_averaging(
        config.target_accept_prob - accept_prob, state.dual_averaging
    )
    log_step_size, mean_log_step_size = dual_averaging[:2]
    is_last = config.iteration == config.num_warmup - 1
    adapted_step_size = jnp.exp(jnp.where(is_last, mean_log_step_size, log_step_size))
    step_size = jnp.where(config.iteration < config.num_warmup, adapted_step_size, state.step_size)

    mass = state.mass
    if gradient is not None:
        is_adapting = config.iteration < _MASS_ADAPTATION_FRACTION * config.num_warmup
        rate = is_adapting * 2 / (config.iteration + _MASS_ITERATION_OFFSET)
        mass = mass + rate * (jnp.minimum(gradient**2, _MAX_MASS_RATIO * mass) - mass)
    return NUTSState(step_size, dual_averaging, mass, state.diverging)
