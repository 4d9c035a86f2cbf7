"""Independent cells whose columns have different distributions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from gmgig_ppl.backend import Array


class Interleaved(Distribution):
    """A batch (..., d) in which the columns `columns[i]` follow `parts[i]`.

    Args:
        parts: Scalar distributions, each with one entry of its last batch axis per column.
        columns: A partition of 0, …, d − 1.
    """

    support = constraints.real
    pytree_data_fields = ("parts",)
    pytree_aux_fields = ("columns",)

    def __init__(self, parts: Sequence[Distribution], columns: Sequence[Sequence[int]]) -> None:
        self.parts = tuple(parts)
        self.columns = tuple(map(tuple, columns))
        shape = (*parts[0].batch_shape[:-1], sum(map(len, columns)))
        super().__init__(shape, validate_args=False)

    def _interleave(self, values: list[Array]) -> Array:
        order = np.concatenate(self.columns).argsort()
        return jnp.concatenate(values, -1, dtype=jnp.result_type(float))[..., order]

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        pairs = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        return self._interleave([part.sample(part_key, sample_shape) for part, part_key in pairs])

    def log_prob(self, value: Array) -> Array:
        pairs = zip(self.parts, self.columns, strict=True)
        return self._interleave([part.log_prob(value[..., list(index)]) for part, index in pairs])
