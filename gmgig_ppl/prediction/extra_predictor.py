"""The posterior of a linear predictor that includes an `extra_predictor`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np
from scipy import special

from gmgig_ppl import backend
from gmgig_ppl.backend import Array
from gmgig_ppl.inference.approximation import CoupledSamples, PosteriorApproximation
from gmgig_ppl.model.extra_predictor import ExtraPredictor
from gmgig_ppl.model.tracing import trace_at_prior_median
from gmgig_ppl.prediction.moments import FittedMoments, PosteriorMoments

_CHUNK_ELEMENTS = 2**22
_MIN_CHUNK_SIZE = 16
_FINGERPRINT_TOLERANCE = 1e-4  # relative to the largest value
_EXAMPLE_ROW_COUNT = 8


def build_example_rows(mean: Array, sd: Array) -> Array:
    """Return rows within one SD of the mean. Saved fingerprints depend on their values."""
    indices = np.arange(_EXAMPLE_ROW_COUNT * len(mean)).reshape(_EXAMPLE_ROW_COUNT, len(mean))
    return mean + sd * np.sin(indices**2)


@dataclass(frozen=True, eq=False)
class ExtraPredictorPosterior:
    """The samples of the extra predictor's sites, and its value in each."""

    predictor: ExtraPredictor
    approximation: PosteriorApproximation
    example_X: Array  # typical rows, (n, D) or (n, d, D), at which the function is traced

    def __reduce__(self) -> tuple:
        """Omit the cached traces and compiled functions from a pickle."""
        return type(self), (self.predictor, self.approximation, self.example_X)

    @cached_property
    def _traces(self) -> list[dict[str, dict]]:
        """The traces for two numbers of rows."""
        with jax.enable_x64(True):
            _, sites = trace_at_prior_median(partial(self.predictor.sample_columns, self.example_X))
            values = {name: site.value for name, site in sites.items()}
            return [self.predictor.trace(values, self.example_X.repeat(n, 0)) for n in (1, 2)]

    @cached_property
    def latent_sites(self) -> list[str]:
        sites = self._traces[0].items()
        return [name for name, x in sites if x["type"] == "sample" and not x["is_observed"]]

    @cached_property
    def _deterministic_sites(self) -> list[str]:
        """The deterministic sites that have no axis of rows."""
        first, second = self._traces
        return [
            name
            for name, site in first.items()
            if site["type"] == "deterministic"
            and np.shape(site["value"]) == np.shape(second[name]["value"])
        ]

    def get_dimensions(self) -> dict[str, list[str]]:
        """Return the name of each axis of each site: its plate's, or else a numbered one."""
        dimensions = {}
        for name in (*self.latent_sites, *self._deterministic_sites):
            site = self._traces[0][name]
            names = [f"{name}_dim_{axis}" for axis in range(np.ndim(site["value"]))]
            event_count = site["fn"].event_dim if site["type"] == "sample" else 0
            for plate in site["cond_indep_stack"]:
                if (axis := len(names) - event_count + plate.dim) >= 0:
                    names[axis] = plate.name
            if event_names := site.get("infer", {}).get("event_dims"):
                names[-len(event_names) :] = event_names
            dimensions[name] = names
        return dimensions

    @cached_property
    def has_task_columns(self) -> bool:
        """Whether the function returns one column per task."""
        with jax.enable_x64(True):
            values, _ = trace_at_prior_median(
                partial(self.predictor.sample_columns, self.example_X)
            )
        return values.shape[1] > 1

    @cached_property
    def coupled_samples(self) -> CoupledSamples:
        return self.approximation.get_coupled_samples(self.latent_sites)

    @property
    def _first_sample(self) -> dict[str, Array]:
        return {name: samples[0] for name, samples in self.coupled_samples.sites.items()}

    def compute_fingerprint(self) -> dict:
        """Return the names of the sites, and the value at `example_X` in their first sample."""
        sites = self._first_sample
        return {"sites": tuple(self.latent_sites), "values": self.evaluate(sites, self.example_X)}

    def validate_fingerprint(self, expected: dict) -> None:
        """Raise ValueError unless the function agrees with the one that `expected` came from."""
        mismatch = "extra_predictor is not the function of the saved model"
        means = self.approximation.site_means
        shapes = {name: np.shape(self._traces[0][name]["value"]) for name in self.latent_sites}
        expected_shapes = {name: np.shape(means[name]) for name in expected["sites"]}
        if shapes != expected_shapes:
            raise ValueError(f"{mismatch}: its sites are {shapes}, and not {expected_shapes}.")
        values = self.compute_fingerprint()["values"]
        tolerance = _FINGERPRINT_TOLERANCE * np.abs(values[np.isfinite(values)]).max(initial=0)
        if not np.allclose(values, expected["values"], 0, tolerance, equal_nan=True):
            raise ValueError(f"{mismatch}: its value at typical training features differs.")

    def evaluate(self, sites: dict[str, Array], X: Array, task: Array | None = None) -> np.ndarray:
        """Return the value for one sample of the `sites`, in the shape of Y."""
        with jax.enable_x64(True):
            return np.asarray(self.predictor.evaluate(sites, X, task))

    def compute_deterministic_sites(self, sites: dict[str, Array]) -> dict[str, Array]:
        """Return the deterministic sites, for samples (chains, draws, ...) of the latent ones."""
        if not (self._deterministic_sites and self.latent_sites):
            return {}

        def evaluate(sample: dict[str, Array]) -> dict[str, Array]:
            trace = self.predictor.trace(sample, self.example_X)
            return {name: trace[name]["value"] for name in self._deterministic_sites}

        with jax.enable_x64(True):
            return jax.device_get(
                jax.vmap(jax.vmap(evaluate))({x: sites[x] for x in self.latent_sites})
            )

    @cached_property
    def _evaluate_samples(self) -> Callable[[dict[str, Array], Array, Array | None], Array]:
        sample_count = len(self.coupled_samples.deviations)
        return backend.jit(
            jax.vmap(self.predictor.evaluate, (0, None, None), axis_size=sample_count)
        )

    def map_chunks(
        self, function: Callable[..., Array], X: Array, task: Array | None, *arrays: Array
    ) -> Array:
        """Concatenate `function` over chunks of rows, whose `compute_values` fit in memory."""
        S, d, P = self.coupled_samples.deviations.shape
        # A power of two, which `compute_values` does not pad.
        size = 1 << max(_CHUNK_ELEMENTS // (S * (d if task is None else P)), 1).bit_length()
        chunks = [slice(start, start + size) for start in range(0, len(X), size)]
        return np.concatenate(
            [function(*(None if x is None else x[c] for x in (X, task, *arrays))) for c in chunks]
        )

    def compute_mean(self, X: Array, task: Array | None) -> Array:
        return self.map_chunks(lambda *rows: self.compute_values(*rows).mean(0), X, task)

    def compute_values(self, X: Array, task: Array | None) -> np.ndarray:
        """Return the value in each of the S `coupled_samples`, (S, n) or (S, n, d)."""
        row_count = len(X)
        if self.example_X.ndim > X.ndim:  # one task's design, after a fit with one design per task
            X = X[:, None].repeat(self.predictor.task_count, 1)
        # Few distinct numbers of rows are compiled.
        rows = np.resize(
            np.arange(row_count), max(1 << (row_count - 1).bit_length(), _MIN_CHUNK_SIZE)
        )
        with jax.enable_x64(True):
            self.predictor.validate_indices(self._first_sample, X[rows].astype(float))
            values = self._evaluate_samples(
                self.coupled_samples.sites,
                X[rows].astype(float),
                None if task is None else task[rows],
            )
        return np.asarray(values)[:, :row_count]


@dataclass(frozen=True, eq=False)
class ExtraPredictorMoments(PosteriorMoments):
    """The moments of W x + μ + f(x), from those of W x + μ and paired samples of both parts."""

    base: PosteriorMoments
    extra: ExtraPredictorPosterior
    # (P, Q): the weights of the effects in each coefficient of a last task that was not fitted.
    new_task_loadings: Array | None = None

    @property
    def fitted(self) -> FittedMoments:
        return self.base.fitted

    @property
    def coefficient_means(self) -> tuple[Array, Array]:
        return self.base.coefficient_means

    @property
    def residual_variance(self) -> Array:
        return self.base.residual_variance

    @property
    def residual_dof(self) -> Array:
        return self.base.residual_dof

    def compute_coefficient_sds(self) -> tuple[Array, Array]:
        return self.base.compute_coefficient_sds()

    def sample(self, sample_count: int | None, seed: int) -> dict[str, Array]:
        sites = self.base.sample(sample_count, seed)
        return sites | self.extra.compute_deterministic_sites(sites)

    @cached_property
    def _theta_deviations(self) -> Array:
        """The part of θ − E[θ] that is paired with each sample of the sites, (S, tasks, P)."""
        deviations = self.extra.coupled_samples.deviations[:, : self.fitted.task_count]
        if self.new_task_loadings is None:
            return deviations
        effects = self.extra.approximation.effect_samples
        new_task = np.einsum("pq,sqp->sp", self.new_task_loadings, effects - effects.mean(0))
        return np.concatenate([deviations, new_task[:, None]], 1)

    def _compute_deviations(self, X: Array, task: Array | None) -> tuple[Array, Array]:
        """Return the paired parts of θ x and of θ x + f, (S, n) or (S, n, d), over √(S − 1)."""
        x = self.fitted.approximation.design.transform_features(X)
        theta = self._theta_deviations
        if task is not None:
            linear = np.einsum("snp,np->sn", theta[:, task], x)
        elif x.ndim == 3:
            linear = np.einsum("stp,ntp->snt", theta, x, optimize=True)
        else:
            linear = np.tensordot(theta, x, (2, 1)).swapaxes(1, 2)
        values = self.extra.compute_values(X, task)
        scale = max(len(theta) - 1, 1) ** -0.5
        return scale * linear, scale * (linear + values - values.mean(0))

    def compute_predictor_mean(self, X: Array, task: Array | None) -> Array:
        mean = self.base.compute_predictor_mean(X, task)
        return mean + self.extra.compute_mean(X, task) if len(X) else mean

    def compute_predictor_variance(self, X: Array, task: Array | None) -> Array:
        def compute_increase(X: Array, task: Array | None) -> Array:
            linear, total = self._compute_deviations(X, task)
            return (total**2 - linear**2).sum(0)

        variance = self.base.compute_predictor_variance(X, task)
        return (
            (variance + self.extra.map_chunks(compute_increase, X, task)).clip(0)
            if len(X)
            else variance
        )

    def compute_quantile_shifts(
        self, X: Array, task: Array | None, probabilities: Array, noise_variance: Array
    ) -> Array:
        if not len(X):
            return super().compute_quantile_shifts(X, task, probabilities, noise_variance)
        S = len(self._theta_deviations)
        scores = special.ndtri((np.arange(S) + 0.5) / S)
        scores = (scores / scores.std()).reshape(-1, *[1] * (1 + (task is None)))
        noise_scores = np.random.default_rng(0).permutation(scores)
        variance = self.base.compute_predictor_variance(X, task) + noise_variance

        def compute_shifts(X: Array, task: Array | None, variance: Array) -> Array:
            linear, total = self._compute_deviations(X, task)
            noise = (variance - (linear**2).sum(0)).clip(0) ** 0.5 * noise_scores
            samples = np.sort(total, 0) * S**0.5
            # The normal samples get the same noise, so most of its Monte Carlo error cancels.
            actual, normal = (
                np.quantile(values + noise, probabilities, 0)
                for values in (samples, samples.std(0) * scores)
            )
            return np.moveaxis(actual - normal, 0, -1)

        return self.extra.map_chunks(compute_shifts, X, task, variance)

    def compute_predictor_covariance(self, X: Array) -> Array:
        def compute_increase(X: Array, task: Array | None) -> Array:
            linear, total = (part.swapaxes(0, 1) for part in self._compute_deviations(X, task))
            # A row without features has been set to 0, which may be outside the function's domain.
            return np.nan_to_num(total.mT @ total - linear.mT @ linear)

        covariance = self.base.compute_predictor_covariance(X)
        return (
            covariance + self.extra.map_chunks(compute_increase, X, None) if len(X) else covariance
        )
