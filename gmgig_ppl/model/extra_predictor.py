"""The user's own term of the linear predictor: a NumPyro function of X."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from numpyro import handlers

from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.model.function_copy import copy_function

ExtraPredictorFunction: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class ExtraPredictor:
    """X is (N, D) or (N, d, D), as in `Observations`. `sites` has a value for each latent site."""

    function: ExtraPredictorFunction
    task_count: int
    has_constant_column: bool  # whether X has a last column that the function does not receive

    def sample_columns(self, X: Array) -> Array:
        """Declare the function's sites. Return its value, (N, 1) or with one column per task."""
        function = copy_function(self.function)
        result = function(jnp.asarray(X[..., :-1] if self.has_constant_column else X))
        if result is None:
            raise TypeError("extra_predictor must return an array, got None.")
        values = jnp.asarray(result, float)
        N = len(X)
        if values.shape not in ((), (N,), (N, 1), (N, self.task_count)):
            raise ValueError(
                f"extra_predictor must return shape (N,) or (N, {self.task_count}) for N rows, "
                f"got {values.shape} for {N} rows."
            )
        return values if values.ndim == 2 else jnp.broadcast_to(values, (N,))[:, None]

    def sample(self, X: Array, task: Array | None) -> Array:
        """Declare the function's sites. Return its value, (N,) with `task` and otherwise (N, d)."""
        values = self.sample_columns(X)
        if task is None:
            return jnp.broadcast_to(values, (len(X), self.task_count))
        return values[:, 0] if values.shape[1] == 1 else values[np.arange(len(X)), task]

    def evaluate(self, sites: Mapping[str, Array], X: Array, task: Array | None) -> Array:
        """Return the result of `sample` for these `sites`, and declare nothing."""
        with handlers.block(), handlers.substitute(data=_convert_to_jax(sites)):
            return self.sample(X, task)

    def validate_indices(self, sites: Mapping[str, Array], X: Array) -> None:
        """Raise ValueError if the function indexes out of bounds, where JAX would clamp."""
        evaluate = checkify.checkify(partial(self.evaluate, task=None), checkify.index_checks)
        if message := evaluate(dict(sites), X)[0].get():
            raise ValueError(
                f"extra_predictor has an invalid index for these rows: {message.strip()} Levels "
                "are numbered from 0, and a new level has no site."
            )

    def trace(self, sites: Mapping[str, Array], X: Array) -> dict[str, dict]:
        """Return NumPyro's trace of the function."""
        with handlers.block():
            function = handlers.substitute(self.sample_columns, _convert_to_jax(sites))
            return handlers.trace(function).get_trace(X)

    def bind_rows(self, observations: Observations) -> Callable[[], Array]:
        """Return `sample` for these rows, as a NumPyro function without arguments."""
        return partial(self.sample, fill_unused_features(observations), observations.task)


def _convert_to_jax(sites: Mapping[str, Array]) -> dict[str, Array]:
    """A NumPy array cannot be indexed by a traced X."""
    return {name: jnp.array(value) for name, value in sites.items()}


def fill_unused_features(observations: Observations) -> Array:
    """Return X with each unused feature vector replaced by a used one.

    An unused vector may be outside the function's domain, where even a masked gradient is NaN.
    """
    xp = get_array_namespace(*observations)
    X = observations.X
    is_used = observations.used_design_mask
    is_used = xp.where(is_used.any(), is_used, xp.isfinite(X).all(-1))  # Y may be unknown
    return xp.where(is_used[..., None], X, X.reshape(-1, X.shape[-1])[is_used.argmax()])


def add_to_offset(observations: Observations, values: Array) -> Observations:
    """Return the rows with `values`, which have the shape of Y, added to their offset."""
    offset = observations.offset
    return observations._replace(offset=values if offset is None else offset + values)
