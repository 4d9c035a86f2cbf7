"""EM on the arguments of a NumPyro model function, for the guide and the Gibbs kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from numpyro import handlers

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.initial_solution import fit_initial_solution
from gmgig_ppl.model.resolved import ResolvedModel


@contextmanager
def evaluate_eagerly() -> Iterator[None]:
    """Compute concrete float64 values, outside the caller's JAX trace and NumPyro handlers."""
    with jax.core.eval_context(), jax.enable_x64(True), handlers.block():
        yield


def fit_em_to_observations(
    model: ResolvedModel, observations: Observations, config: EMConfig
) -> tuple[Dataset, EMResult]:
    tasks = model.hyperparameters.tasks
    dataset = Dataset.from_observations(observations.copy(), tasks, model.hyperparameters.features)
    return dataset, fit_initial_solution(model.copy_for_tracing(), dataset, config)
