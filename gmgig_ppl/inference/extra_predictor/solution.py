"""What the engines know of the extra predictor's sites before they start."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import Transform

from gmgig_ppl import backend
from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.approximation import DEFAULT_SAMPLE_COUNT, CoupledSamples
from gmgig_ppl.inference.extra_predictor.shift import CoefficientShift
from gmgig_ppl.model.extra_predictor import ExtraPredictor


@dataclass(frozen=True, eq=False)
class ExtraSites:
    """The latent sites of an extra predictor, as one unconstrained vector u."""

    predictor: ExtraPredictor
    observations: Observations  # with the unused rows of X filled
    shapes: dict[str, tuple[int, ...]]  # of each site's part of u, in the order of declaration
    batch_ranks: dict[str, int]  # the number of each site's axes that are not part of an event

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self.shapes.values())])
        return {name: slice(*ends[index : index + 2]) for index, name in enumerate(self.shapes)}

    def split(self, u: Array) -> dict[str, Array]:
        return {name: u[self.slices[name]].reshape(shape) for name, shape in self.shapes.items()}

    def evaluate(self, sites: Mapping[str, Array]) -> Array:
        """Return the predictor's value in the shape of Y. `sites` may include other sites."""
        own_sites = {name: sites[name] for name in self.shapes}
        return self.predictor.evaluate(own_sites, self.observations.X, self.observations.task)


@dataclass(frozen=True, eq=False)
class ExtraPredictorSolution:
    """u is about N(center, factor factorᵀ), and the coefficients depend on it through `shift`."""

    sites: ExtraSites
    center: np.ndarray  # (n,)
    factor: np.ndarray  # (n, n), lower triangular
    reference_sites: dict[str, Array]  # at `center`
    shift: CoefficientShift

    def compute_coefficient_changes(self, sites: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the changes of E[θ] and E[C] from EM's solution, given these `sites`."""
        return jax.tree.map(jnp.asarray, self.shift).compute_changes(self.sites.evaluate(sites))

    def couple_samples(self, sites: dict[str, Array]) -> tuple[CoupledSamples, Array]:
        """Return samples (S, ...) with the changes of [θ; C] around their mean, and that mean."""

        def compute_change(sample: dict[str, Array]) -> Array:
            return jnp.vstack(self.compute_coefficient_changes(sample))

        def compute_changes(samples: dict[str, Array]) -> Array:
            length = None if samples else DEFAULT_SAMPLE_COUNT
            return jax.lax.scan(lambda _, x: (None, compute_change(x)), None, samples, length)[1]

        changes = np.asarray(backend.jit(compute_changes, skip_optimization=True)(sites))
        return CoupledSamples(sites, changes - changes.mean(0)), changes.mean(0)

    def compute_conditional(
        self, name: str, sites: Mapping[str, Array]
    ) -> tuple[Transform, Array, np.ndarray]:
        """Return a site's map from u, and the mean and factor of that part of u.

        They are conditional on the earlier `sites`, on which even the support may depend.
        """
        earlier_names = list(itertools.takewhile(lambda other: other != name, self.sites.shapes))
        values = self.reference_sites | {other: sites[other] for other in earlier_names}
        trace = self.sites.predictor.trace(values, self.sites.observations.X)
        own = self.sites.slices[name]
        mean: Array = self.center[own]
        if earlier_names:
            earlier = slice(own.start)
            parts = [
                biject_to(trace[x]["fn"].support).inv(values[x]).ravel() for x in earlier_names
            ]
            slopes = np.linalg.solve(self.factor[earlier, earlier].T, self.factor[own, earlier].T)
            mean = mean + (jnp.concatenate(parts) - self.center[earlier]) @ slopes
        return biject_to(trace[name]["fn"].support), mean, self.factor[own, own]
