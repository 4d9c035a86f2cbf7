"""A user's own `MCMC` or `SVI` run, as a source of samples and of a convergence report."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from numpyro.infer import MCMC, Predictive
from numpyro.infer.svi import SVIRunResult

from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.approximation import arrange_as_chains
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.mcmc.engine import diagnose_chains
from gmgig_ppl.inference.mcmc.gibbs import GibbsEngine
from gmgig_ppl.inference.mcmc.numpyro_kernel import GMGIGGibbs
from gmgig_ppl.inference.mcmc.nuts import NUTSEngine
from gmgig_ppl.inference.svi.autoguide import GMGIGGuide
from gmgig_ppl.inference.svi.engine import SVIEngine
from gmgig_ppl.inference.wrapped_model import WrappedModel, trace_abstractly

# ArviZ's names for NumPyro's extra fields.
_SAMPLE_STAT_NAMES = {
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}
# SVI has converged if its mean loss changes by less than this many nats, plus two standard errors,
# between the last two quarters of at least `_MIN_STEP_COUNT` steps.
_MAX_LOSS_CHANGE = 0.5
_MIN_STEP_COUNT = 200


class NumPyroRun(ABC):
    @property
    @abstractmethod
    def model(self) -> Callable | None:
        """The model function of the run, if it records one."""

    @property
    @abstractmethod
    def engine_name(self) -> str:
        """The most similar `method` of `fit`, with which `Posterior.update` refits."""

    @abstractmethod
    def get_dataset(self, model: WrappedModel) -> Dataset | None:
        """Return the data of the run, if it records them."""

    @abstractmethod
    def get_samples(self, model_args: tuple, model_kwargs: dict) -> dict[str, Array]:
        """Return samples (chains, draws, ...) by site."""

    @abstractmethod
    def diagnose(self, theta: Array) -> Diagnostics:
        """Return the convergence report, given the samples of θ."""


@dataclass(frozen=True, eq=False)
class MCMCRun(NumPyroRun):
    mcmc: MCMC

    def __post_init__(self) -> None:
        if self.mcmc.last_state is None:
            raise ValueError("The MCMC has no samples. Call mcmc.run before from_numpyro.")

    @property
    def model(self) -> Callable | None:
        model = getattr(self.mcmc.sampler, "model", None)
        # A kernel such as `HMCGibbs` holds `partial(wrapper, model)`.
        while isinstance(model, partial) and model.args and callable(model.args[0]):
            model = model.args[0]
        return model

    @property
    def engine_name(self) -> str:
        return GibbsEngine.name if isinstance(self.mcmc.sampler, GMGIGGibbs) else NUTSEngine.name

    def get_dataset(self, model: WrappedModel) -> Dataset | None:
        if self.model is None or not (self.mcmc._args or self.mcmc._kwargs):
            return None
        resolved, observations = model.bind_arguments(*self.mcmc._args, **self.mcmc._kwargs)
        labels = resolved.hyperparameters
        return Dataset.from_observations(observations.copy(), labels.tasks, labels.features)

    def get_samples(self, model_args: tuple, model_kwargs: dict) -> dict[str, Array]:
        return self.mcmc.get_samples(group_by_chain=True)

    def diagnose(self, theta: Array) -> Diagnostics:
        shape = theta.shape[:2]
        sample_stats: dict[str, Array] = {"diverging": np.zeros(shape, bool)}
        for field, values in self.mcmc.get_extra_fields(group_by_chain=True).items():
            name = field.removeprefix("hmc_state.")
            if getattr(values, "shape", None) == shape:
                sample_stats[_SAMPLE_STAT_NAMES.get(name, name)] = np.asarray(values)
        if isinstance(self.mcmc.sampler, GMGIGGibbs):
            return diagnose_chains(
                GibbsEngine.name, theta, sample_stats, GibbsEngine.max_divergent_fraction
            )
        method = type(self.mcmc.sampler).__name__.lower()
        return diagnose_chains(method, theta, sample_stats, NUTSEngine.max_divergent_fraction)


@dataclass(frozen=True, eq=False)
class SVIRun(NumPyroRun):
    result: SVIRunResult
    guide: Callable
    sample_count: int
    seed: int

    @property
    def model(self) -> Callable | None:
        return getattr(self.guide, "model", None)

    @property
    def engine_name(self) -> str:
        return SVIEngine.name

    def get_dataset(self, model: WrappedModel) -> Dataset | None:
        return self.guide.dataset if isinstance(self.guide, GMGIGGuide) else None

    def get_samples(self, model_args: tuple, model_kwargs: dict) -> dict[str, Array]:
        key = jax.random.key(self.seed)
        params = self.result.params
        self._validate_params(model_args, model_kwargs)
        if sample_posterior := getattr(self.guide, "sample_posterior", None):
            sample_shape = (self.sample_count,)
            samples = sample_posterior(
                key, params, *model_args, sample_shape=sample_shape, **model_kwargs
            )
        else:
            predictive = Predictive(self.guide, params=params, num_samples=self.sample_count)
            samples = predictive(key, *model_args, **model_kwargs)
        return {name: arrange_as_chains(values) for name, values in samples.items()}

    def _validate_params(self, model_args: tuple, model_kwargs: dict) -> None:
        """Raise ValueError if a parameter is missing, which would keep its initial value."""
        is_uncalled = (
            self.guide.dataset is None
            if isinstance(self.guide, GMGIGGuide)
            else getattr(self.guide, "prototype_trace", True) is None
        )
        if is_uncalled:
            raise ValueError("guide must be the guide of this run, but SVI has never called it.")
        trace = trace_abstractly(partial(self.guide, *model_args, **model_kwargs))
        expected = {name: site.shape for name, site in trace.items() if site.type == "param"}
        actual = {name: np.shape(value) for name, value in self.result.params.items()}
        if not expected.items() <= actual.items():
            raise ValueError(
                f"guide must be the guide of this run, but its parameters have the shapes "
                f"{expected}, and those of the run have {actual}."
            )

    def diagnose(self, theta: Array) -> Diagnostics:
        elbo = -np.asarray(self.result.losses, float)
        converged = False
        problem = f"at least {_MIN_STEP_COUNT} are needed to assess that"
        if len(elbo) >= _MIN_STEP_COUNT:
            quarters = [part[np.isfinite(part)] for part in np.array_split(elbo, 4)[2:]]
            problem = "most of its last losses are not finite"
            if min(map(len, quarters)) > len(elbo) / 8:
                change = quarters[1].mean() - quarters[0].mean()
                standard_error = sum(part.var() / len(part) for part in quarters) ** 0.5
                converged = bool(abs(change) < _MAX_LOSS_CHANGE + 2 * standard_error)
                problem = f"its mean ELBO changed by {change:.3g} between the last two quarters"
        message = f"SVI converged in {len(elbo)} steps."
        if not converged:
            message = f"SVI did not converge in {len(elbo)} steps: {problem}. Increase num_steps."
        return Diagnostics(SVIEngine.name, converged, message, partial_elbo=elbo)
