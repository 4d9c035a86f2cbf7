"""What NumPyro's effect handlers do to a sample site, found without declaring the site."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger

from gmgig_ppl.backend import Array
from gmgig_ppl.model.tracing import CHOLESKY_SUFFIX

# These handlers have no state, so an additional message does not change their later results.
_STATELESS_HANDLERS = (
    handlers.block,
    handlers.condition,
    handlers.replay,
    handlers.scope,
    handlers.substitute,
)
# The sites whose first axis has one entry per task.
_TASK_SITES = ("W", "mu", "V", "W_shrunk", "W_unshrunk", "Sigma", "Sigma" + CHOLESKY_SUFFIX, "R")


class HandledSite(NamedTuple):
    name: str  # with the prefix of every `scope`
    value: Array | None  # None if no handler sets it
    is_observed: bool


def look_up_site(name: str, stack: Iterable[Messenger] | None = None) -> HandledSite:
    """Return the result of `stack`, innermost handler first, or of the active handlers."""
    # A `substitute_fn` may be an initialization strategy, which samples from "fn".
    message: dict = {
        "type": "sample",
        "name": name,
        "fn": dist.Normal(),
        "args": (),
        "kwargs": {"rng_key": np.zeros(2, np.uint32), "sample_shape": ()},
        "value": None,
        "is_observed": False,
        "cond_indep_stack": [],
        "infer": {},
    }
    for handler in reversed(_PYRO_STACK) if stack is None else stack:
        if isinstance(handler, _STATELESS_HANDLERS) and not message.get("stop"):
            handler.process_message(message)
    return HandledSite(message["name"], message["value"], message["is_observed"])


def look_up_observed_responses() -> Array | None:
    """Return the value on which an active `condition` handler conditions the site `Y`."""
    site = look_up_site("Y")
    return site.value if site.is_observed else None


def look_up_task_count() -> int | None:
    """Return d, if the active handlers set a site whose shape determines it."""
    for name, axis in (*((name, 0) for name in _TASK_SITES), ("Y", 1)):
        shape = np.shape(look_up_site(name).value)  # type: ignore[arg-type]
        if len(shape) > axis:
            return shape[axis]
    return None
