"""What an engine reports about its own convergence."""

from dataclasses import dataclass, field

import jax
import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.backend import Array


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """The convergence report of a fit.

    Attributes:
        method: The engine: "em", "svi", "gibbs" or "nuts".
        converged: Whether the engine's convergence criterion holds.
        message: One sentence with the iteration count, or with R̂ and the number of divergences.
        sample_stats: A sampler's statistics of each draw, (chains, draws), by name.
    """

    method: str
    converged: bool
    message: str
    sample_stats: dict[str, Array] = field(default_factory=dict)
    # The ELBO is this plus Σ sign · log Z over the pairs (sign, MGIG). Their estimator takes
    # seconds to compile, so it runs only when the ELBO is read.
    partial_elbo: np.ndarray = field(default_factory=lambda: np.zeros(0))
    normalizer_terms: tuple[tuple[int, dist.Distribution], ...] = ()

    def compute_elbo(self) -> np.ndarray:
        with jax.enable_x64(True):
            terms = [sign * float(mgig.log_normalizer) for sign, mgig in self.normalizer_terms]
        return self.partial_elbo + sum(terms)
