"""A `GMGIG` inside any nesting of NumPyro's `condition`, `substitute`, `scope` and `seed`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
import numpy.typing as npt
from numpyro import handlers
from numpyro.primitives import Messenger

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.handler_lookup import HandledSite, look_up_site
from gmgig_ppl.model.numpyro_model import sample_model
from gmgig_ppl.model.resolved import ResolvedModel

_SUPPORTED_HANDLERS = (handlers.condition, handlers.substitute, handlers.scope, handlers.seed)


class AbstractSite(NamedTuple):
    type: str  # as in NumPyro's trace
    shape: tuple[int, ...]
    batch_rank: int  # the number of a sample site's axes that are not part of an event


def trace_abstractly(function: Callable[[], object]) -> dict[str, AbstractSite]:
    """Return the sites of `function` that are not observed, without computing their values."""
    sites = {}

    def record_sites() -> None:
        with handlers.block(), handlers.trace() as trace, handlers.seed(rng_seed=0):
            function()
        for name, site in trace.items():
            if not site.get("is_observed"):
                batch_rank = len(site["fn"].batch_shape) if site["type"] == "sample" else 0
                sites[name] = AbstractSite(site["type"], np.shape(site["value"]), batch_rank)

    jax.eval_shape(record_sites)
    return sites


class SiteShapes(NamedTuple):
    """The shape of each site of a model but `Y`, by its name without any scope."""

    latent: dict[str, tuple[int, ...]]
    deterministic: dict[str, tuple[int, ...]]
    batch_ranks: dict[str, int]

    @classmethod
    def from_model(cls, model: ResolvedModel, observations: Observations) -> Self:
        trace = trace_abstractly(
            partial(sample_model, model.copy_for_tracing(), observations.copy())
        )
        return cls(
            latent={name: site.shape for name, site in trace.items() if site.type == "sample"},
            deterministic={
                name: site.shape for name, site in trace.items() if site.type == "deterministic"
            },
            batch_ranks={name: site.batch_rank for name, site in trace.items()},
        )


class WrappedModel(NamedTuple):
    model: GMGIG
    stack: tuple[Messenger, ...]  # the innermost handler is first

    @classmethod
    def from_function(cls, function: object) -> Self:
        stack: list[Messenger] = []
        while isinstance(function, _SUPPORTED_HANDLERS):
            stack.insert(0, function)
            function = function.fn
        if not isinstance(function, GMGIG):
            raise TypeError(
                "model must be a GMGIG, optionally wrapped in NumPyro's condition, substitute, "
                f"scope or seed, got a {type(function).__name__}."
            )
        return cls(function, tuple(stack))

    def get_site(self, name: str) -> HandledSite:
        return look_up_site(name, self.stack)

    def bind_arguments(
        self,
        X: npt.ArrayLike,
        Y: npt.ArrayLike | None = None,
        *args: npt.ArrayLike | None,
        **kwargs: npt.ArrayLike | None,
    ) -> tuple[ResolvedModel, Observations]:
        """Return `GMGIG.bind_arguments` for the observed Y, which a handler may have set."""
        if (fixed_responses := self.get_site("Y").value) is not None:
            Y = fixed_responses
        if Y is None or isinstance(Y, jax.core.Tracer):
            raise ValueError(
                "The run, and the first call of the guide, need X and Y as concrete arrays, got "
                f"Y={'None' if Y is None else 'a tracer'}."
            )
        return self.model.bind_arguments(X, Y, *args, **kwargs)

    def get_fixed_values(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        """Return the value of each site in `shapes` that a handler sets."""
        values = {}
        for name, shape in shapes.items():
            site = self.get_site(name)
            if site.value is None:
                continue
            if np.shape(site.value) != shape:
                raise ValueError(
                    f"The site {site.name!r} has shape {shape}, but it is conditioned on or "
                    f"substituted by a value of shape {np.shape(site.value)}."
                )
            values[name] = site.value
        return values

    def apply_scopes(self, function: Callable) -> Callable:
        """Return `function` inside the model's `scope` handlers."""
        for handler in self.stack:
            if isinstance(handler, handlers.scope):
                function = handlers.scope(
                    function, handler.prefix, handler.divider, hide_types=handler.hide_types
                )
        return function
