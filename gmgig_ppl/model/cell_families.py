"""The families of an array of cells, with each cell's scale and parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.backend import Array, PyTree, get_array_namespace
from gmgig_ppl.distributions.interleaved import Interleaved
from gmgig_ppl.model.families import Family, Parameters
from gmgig_ppl.model.families.base import LogDensityDerivatives


class CellGroup(NamedTuple):
    """The cells of one family."""

    family: Family
    positions: np.ndarray | None  # on the last axis, or None for all
    outputs: np.ndarray  # the output at each position, or one for all
    scale: Array
    parameters: Parameters

    def take(self, array: Array) -> Array:
        """Return this group's part of an array that broadcasts with all cells."""
        if self.positions is None or np.shape(array)[-1:] in ((), (1,)):
            return array
        return array[..., self.positions]

    def flatten(self, shape: tuple[int, ...]) -> "CellGroup":
        """Return the group with one entry of each array per cell, for cells of this shape."""

        def flatten_array(array: Array, vector_shape: tuple[int, ...]) -> Array:
            broadcast = np.broadcast_to(array, shape + vector_shape)
            return broadcast.reshape(math.prod(shape), *vector_shape)

        return self._map_arrays(flatten_array)

    def select(self, index: slice | Array) -> "CellGroup":
        """Return some cells of a flattened group."""
        return self._map_arrays(lambda array, _: array[index])

    def _map_arrays(self, function: Callable[[Array, tuple[int, ...]], Array]) -> "CellGroup":
        """Apply `function` to each array that varies by cell, and the shape of a cell's entry."""
        family = self.family
        parameters = {
            name: value
            if name in family.latent_sites
            else function(value, value.shape[-1:] if name in family.vector_parameters else ())
            for name, value in self.parameters.items()
        }
        return self._replace(scale=function(self.scale, ()), parameters=parameters)

    def compute_derivatives(self, y: Array, eta: Array) -> LogDensityDerivatives:
        return self.family.compute_derivatives(y, eta, self.scale, self.parameters)

    def compute_log_density(self, y: Array, eta: Array) -> Array:
        return self.family.compute_log_density(y, eta, self.scale, self.parameters)

    def compute_mean(self, eta: Array) -> Array:
        return self.family.compute_mean(eta, self.scale, self.parameters)

    def get_distribution(self, eta: Array) -> dist.Distribution:
        return self.family.get_distribution(eta, self.scale, self.parameters)

    def linearize_response(self, y: Array, eta: Array, unit: Array) -> tuple[Array, Array]:
        """Return the value and the precision of a first pseudo-observation of η."""
        value, precision = self.family.linearize_response(y, eta, unit, self.parameters)
        return value, precision / self.scale**2 if self.family.has_scale else precision


class CellFamilies(NamedTuple):
    """The groups partition the last axis of the cells. Leading axes broadcast."""

    groups: tuple[CellGroup, ...]

    def map_groups(self, function: Callable[..., PyTree], *arrays: Array) -> PyTree:
        """Return `function(group, *its part of each array)`, merged along the last axis."""
        return self.merge([function(group, *map(group.take, arrays)) for group in self.groups])

    def merge(self, results: list[PyTree]) -> PyTree:
        """Merge one pytree of arrays per group along their last axes."""
        if self.groups[0].positions is None:
            return results[0]
        order = np.concatenate([np.asarray(group.positions) for group in self.groups]).argsort()
        return jax.tree.map(
            lambda *parts: get_array_namespace(*parts).concatenate(parts, -1)[..., order], *results
        )

    def get_distribution(self, eta: Array) -> dist.Distribution:
        parts = [group.get_distribution(group.take(eta)) for group in self.groups]
        if len(parts) == 1:
            return parts[0]
        return Interleaved(parts, [np.asarray(group.positions).tolist() for group in self.groups])

    def fill_unobserved(self, Y: Array, observed_mask: Array) -> Array:
        """Return `Y` with a response of finite log density and gradient in each unobserved cell."""

        def fill_group(group: CellGroup, y: Array, mask: Array) -> Array:
            placeholder = group.family.select_placeholder(y, mask)
            return get_array_namespace(y, mask).where(mask, y, placeholder)

        return self.map_groups(fill_group, Y, observed_mask)
