"""The runner of several chains of any Markov kernel, with thinning and bounded buffers.

`numpyro.infer.MCMC` runs CPU chains in parallel only after a global change of the device count,
and cannot keep only the mean of a site. This runner uses threads instead.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gmgig_ppl import backend
from gmgig_ppl.backend import Array, PyTree
from gmgig_ppl.data.validation import validate_integer
from gmgig_ppl.inference.progress import ProgressCallback, ignore_progress, run_in_chunks
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

# The capacity of the buffers that one call of `advance_chains` fills.
_MAX_BUFFER_DRAWS = 250
_MAX_BUFFER_ELEMENTS = 2**18


class Draw(NamedTuple):
    sites: dict[str, Array]  # with "theta" instead of W and mu
    sample_stats: dict[str, Array]  # includes "diverging"


class MarkovKernel(ABC):
    """A transition kernel. Subclasses are pytrees, so that data sets share compiled programs."""

    @abstractmethod
    def step(self, state: PyTree) -> PyTree:
        """Return the next state."""

    @abstractmethod
    def record(self, state: PyTree) -> Draw:
        """Return the values to store for this state."""


@dataclass(frozen=True, kw_only=True)
class MCMCConfig:
    num_samples: int = 1000
    num_warmup: int = 500
    num_chains: int = 4
    thinning: int = 1
    summarize: Sequence[str] = ()  # the sites of which only the mean is kept
    vectorize: bool | None = None  # whether the chains run as one program; by default off the CPU

    def __post_init__(self) -> None:
        validate_integer("num_samples", self.num_samples, 1)
        validate_integer("num_warmup", self.num_warmup, 0)
        validate_integer("num_chains", self.num_chains, 1)
        validate_integer("thinning", self.thinning, 1)
        if self.thinning > self.num_samples:
            raise ValueError(
                f"thinning must be at most num_samples, got thinning={self.thinning} and "
                f"num_samples={self.num_samples}."
            )
        if isinstance(self.summarize, str) or not set(self.summarize) <= set(COVARIANCE_OPTIONS):
            raise ValueError(
                f"summarize must be a list of sites among {tuple(COVARIANCE_OPTIONS)}, got "
                f"summarize={self.summarize!r}."
            )

    @property
    def draw_count(self) -> int:
        """The number of draws that each chain keeps."""
        return self.num_samples // self.thinning

    @property
    def step_count(self) -> int:
        """The number of transitions of all chains together."""
        return self.num_chains * (self.num_warmup + self.draw_count * self.thinning)


def _get_buffer_length(draw: Draw) -> int:
    element_count = sum(leaf.size for leaf in jax.tree.leaves(draw))
    return int(np.clip(_MAX_BUFFER_ELEMENTS // element_count, 1, _MAX_BUFFER_DRAWS))


@partial(backend.jit, static_argnums=(0,))
def advance_chains(
    vectorize: bool, kernel: MarkovKernel, state: PyTree, draw_count: Array, thinning: Array
) -> tuple[PyTree, Draw]:
    """Take `draw_count` × `thinning` steps from one state or, if `vectorize`, a batch of them.

    Returns:
        The next state, and buffers (chains, buffer length, ...) with `draw_count` draws filled in.
    """

    def add_draw(index: Array, carry: tuple[PyTree, Draw]) -> tuple[PyTree, Draw]:
        state, buffers = carry
        state = lax.fori_loop(0, thinning, lambda _, state: kernel.step(state), state)
        draw = kernel.record(state)
        return state, jax.tree.map(lambda buffer, x: buffer.at[index].set(x), buffers, draw)

    def advance_chain(state: PyTree) -> tuple[PyTree, Draw]:
        shapes = jax.eval_shape(kernel.record, state)
        length = _get_buffer_length(shapes)
        buffers = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
        return lax.fori_loop(0, draw_count, add_draw, (state, buffers))

    if vectorize:
        return jax.vmap(advance_chain)(state)
    state, buffers = advance_chain(state)
    return state, jax.tree.map(lambda buffer: buffer[None], buffers)


def _count_workers() -> int:
    """Return the number of chains to run at once.

    Before JAX 0.11.2, a batched LAPACK call waits for XLA's thread pool from one of that pool's
    threads, and the pool has one thread per core. As many concurrent calls as cores deadlock.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return core_count if jax.__version_info__ >= (0, 11, 2) else max(core_count // 2, 1)


def run_chains(
    kernel: MarkovKernel, states: list[PyTree], config: MCMCConfig, report: ProgressCallback
) -> Draw:
    """Run one chain from each state.

    Returns:
        Arrays (chains, draws, ...). A site in `config.summarize` has one draw, the chain's mean.
    """
    vectorize = jax.default_backend() != "cpu" if config.vectorize is None else config.vectorize
    advance = partial(advance_chains, vectorize, jax.device_put(kernel))
    batches = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)] if vectorize else states
    batch_size = len(states) // len(batches)
    # This call compiles the program, which each thread would otherwise do separately.
    _, buffers = advance(batches[0], np.array(0), np.array(1))
    template = jax.tree.map(lambda buffer: np.asarray(buffer)[0, 0], buffers)

    def allocate(name: str, value: Array) -> Array:
        draw_count = 1 if name in config.summarize else config.draw_count
        return np.zeros((len(states), draw_count, *value.shape), value.dtype)

    result = Draw(*({name: allocate(name, part[name]) for name in part} for part in template))
    stop_event = threading.Event()

    def run_batch(batch_index: int) -> None:
        state = batches[batch_index]
        chains = slice(batch_index * batch_size, (batch_index + 1) * batch_size)

        def take_steps(draw_count: int, thinning: int) -> Draw:
            nonlocal state
            with jax.enable_x64(True):  # the caller's setting is local to its thread
                state, buffers = advance(state, np.array(draw_count), np.array(thinning))
            report(batch_size * draw_count * thinning)
            return jax.device_get(buffers)

        def store_draws(start: int, draw_count: int) -> None:
            for outputs, buffers in zip(
                result, take_steps(draw_count, config.thinning), strict=True
            ):
                for name, buffer in buffers.items():
                    draws = buffer[:, :draw_count]
                    if name in config.summarize:
                        outputs[name][chains, 0] += draws.sum(1) / config.draw_count
                    else:
                        outputs[name][chains, start : start + draw_count] = draws

        run = partial(
            run_in_chunks,
            report=ignore_progress,
            max_chunk_size=_get_buffer_length(template),
            should_stop=stop_event.is_set,
        )
        run(lambda start, count: take_steps(count, 1), config.num_warmup)
        run(store_draws, config.draw_count)

    with ThreadPoolExecutor(_count_workers()) as pool:
        try:
            list(pool.map(run_batch, range(len(batches))))
        finally:
            stop_event.set()  # after an interrupt or an error, the other threads stop too
    return result
