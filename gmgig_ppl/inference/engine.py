"""The interface of an inference engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.approximation import PosteriorApproximation
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.progress import Progress
from gmgig_ppl.model.resolved import ResolvedModel


class EngineInput(NamedTuple):
    model: ResolvedModel
    dataset: Dataset
    em_result: EMResult  # of EM under the engine's `em_config`
    seed: int
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class Engine(ABC):
    """Turns EM's solution into a posterior. The fields are the options that `fit` accepts."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def em_config(self) -> EMConfig:
        """The stopping rule of the EM run that precedes `run`."""

    def validate_inputs(self, model: ResolvedModel, dataset: Dataset) -> None:
        """Raise ValueError, before EM runs, if the engine cannot fit this model to these data."""
        return

    def prepare_dataset(self, model: ResolvedModel, dataset: Dataset) -> Dataset:
        """Return equivalent data for the model function, which has one set of factors per row."""
        if not model.residual_rank:
            return dataset
        return replace(
            dataset, observations=dataset.require_observations("residual_rank > 0").repeat_rows()
        )

    @abstractmethod
    def run(self, inputs: EngineInput) -> tuple[PosteriorApproximation, Diagnostics]:
        """Return the posterior and the convergence report."""


def validate_positive(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be positive, got {name}={value!r}.")
