"""`GMGIGGuide`, which has the interface of NumPyro's autoguides."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.scipy.special import ndtri
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.autoguide import AutoGuide

from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.eager_fit import evaluate_eagerly, fit_em_to_observations
from gmgig_ppl.inference.log_density import ConditionedModel
from gmgig_ppl.inference.svi.adaptive_guide import AdaptiveGuide, rescale_initial_variances
from gmgig_ppl.inference.svi.guide import (
    PreconditionedGuide,
    get_initial_em_config,
    get_noise_site,
    sample_delta,
)
from gmgig_ppl.inference.wrapped_model import SiteShapes, WrappedModel

# The number of samples from which the quantiles of a site that is not Gaussian are estimated.
_QUANTILE_SAMPLE_COUNT = 4000
_BATCH_SIZE = 100


class _Setup(NamedTuple):
    """What the first call of the guide determines."""

    guide: PreconditionedGuide
    dataset: Dataset
    shapes: SiteShapes
    model_args: tuple
    model_kwargs: dict


class GMGIGGuide(AutoGuide):
    """The mean-field guide of a `GMGIG` model, for `numpyro.infer.SVI`.

    V and the coefficients have Gaussian factors. An MGIG or Wishart prior has an MGIG factor, and
    an inverse Wishart or inverse gamma prior has a factor of its own family. Any other site has a
    Gaussian factor in unconstrained space.

    The first call, which `SVI.init` makes, runs EM. Each parameter is then a displacement from
    EM's solution in units of a posterior SD, so that zeros give that solution. After a cold start,
    or if a handler fixes a latent site, each step also recomputes the coefficients' optimal factor
    given the other factors, and the coefficients' parameters are displacements from that.

    Args:
        model: A `GMGIG` with no unresolved option, optionally inside any nesting of NumPyro's
            `condition`, `substitute`, `scope` and `seed`. The guide is conditional on every site
            that `condition` or `substitute` fixes.
        warm_start: If False, the guide starts from EM's initial state instead of its solution.
    """

    def __init__(self, model: Callable, *, warm_start: bool = True) -> None:
        super().__init__(model)
        self.warm_start = warm_start
        self._wrapped = WrappedModel.from_function(model)
        self._setup: _Setup | None = None

    def __call__(self, *args: object, **kwargs: object) -> dict[str, Array]:
        """Sample every latent site, and return the values. The arguments are the model's."""
        setup = self._get_setup(args, kwargs)

        def sample_sites() -> dict[str, Array]:
            values = {}
            sampled = setup.guide()
            for name in (*setup.shapes.latent, "Y"):
                site = self._wrapped.get_site(name)
                if site.value is None and name in sampled:
                    values[site.name] = sampled[name]
                elif site.value is not None and not site.is_observed:
                    # NumPyro counts a substituted site as latent, and expects it in the guide.
                    value = jnp.asarray(site.value, float)
                    batch_rank = setup.shapes.batch_ranks.get(name, 1)  # Y has a plate of rows
                    values[site.name] = sample_delta(name, value, 0.0, batch_rank)
            return values

        return self._wrapped.apply_scopes(sample_sites)()

    def sample_posterior(
        self,
        rng_key: Array,
        params: dict[str, Array],
        *args: object,
        sample_shape: Sequence[int] = (),
        **kwargs: object,
    ) -> dict[str, Array]:
        """Return samples (*sample_shape, ...) of the model's latent and deterministic sites.

        Args:
            rng_key: A random key.
            params: The parameters, as in `SVI.run(...).params`.
            *args: The model's arguments. They default to those of the guide's first call.
            sample_shape: The shape of the batch of samples.
            **kwargs: The model's keyword arguments.
        """
        setup = self._get_setup(args, kwargs)
        if args or kwargs:
            setup = setup._replace(model_args=args, model_kwargs=kwargs)

        def sample_once(key: Array) -> dict[str, Array]:
            trace = self._trace_model(setup, key, params)
            return {name: site["value"] for name, site in trace.items()}

        keys = jax.random.split(rng_key, math.prod(sample_shape))
        samples = _map_in_batches(sample_once, keys)
        return {name: x.reshape(*sample_shape, *x.shape[1:]) for name, x in samples.items()}

    def median(self, params: dict[str, Array]) -> dict[str, Array]:
        """Return the median of each entry of the model's latent and deterministic sites.

        If the medians of a matrix are outside its support, they are taken in unconstrained space.

        Args:
            params: The parameters, as in `SVI.run(...).params`.
        """
        samples = self._sample_for_quantiles(params)
        medians = self._compute_quantiles(params, samples, jnp.array(0.5))

        @jax.jit
        def restrict_to_supports(medians: dict, samples: dict) -> dict[str, Array]:
            trace = self._trace_model(self._get_setup(), jax.random.key(0), params)
            for name, site in trace.items():
                if site["type"] == "sample" and (support := site["fn"].support).event_dim:
                    bijection = biject_to(support)
                    inside = bijection(jnp.median(bijection.inv(samples[name]), 0))
                    medians[name] = jnp.where(support(medians[name]).all(), medians[name], inside)
            return medians

        return restrict_to_supports(medians, samples)

    def quantiles(self, params: dict[str, Array], quantiles: npt.ArrayLike) -> dict[str, Array]:
        """Return the quantiles (len(quantiles), ...) of each entry of the sites of `median`.

        Those of V are exact, as are those of the coefficients without an `extra_predictor`. The
        others are estimated from 4,000 samples with a fixed seed.

        Args:
            params: The parameters, as in `SVI.run(...).params`.
            quantiles: The probabilities, between 0 and 1.
        """
        samples = self._sample_for_quantiles(params)
        return self._compute_quantiles(params, samples, jnp.ravel(jnp.asarray(quantiles, float)))

    @property
    def dataset(self) -> Dataset | None:
        """The data of the guide's first call, or None before it."""
        return self._setup.dataset if self._setup else None

    def _get_setup(self, args: tuple = (), kwargs: dict | None = None) -> _Setup:
        """Return the result of the first call. If there was none, run EM on these arguments."""
        if self._setup is not None:
            return self._setup
        if not (args or kwargs):
            raise RuntimeError(
                "The guide has not been called with data. Run SVI.init or SVI.run with it first."
            )
        kwargs = kwargs or {}
        with evaluate_eagerly():
            model, observations = self._wrapped.bind_arguments(*args, **kwargs)
            shapes = SiteShapes.from_model(model, observations)
            fixed_values = self._wrapped.get_fixed_values(shapes.latent)
            config = get_initial_em_config(self.warm_start)
            dataset, em_result = fit_em_to_observations(model, observations, config)
            if not self.warm_start:
                em_result = rescale_initial_variances(em_result)
            if self.warm_start and not fixed_values:
                guide = PreconditionedGuide(model.copy_for_tracing(), em_result, warm_start=True)
            else:
                conditioned_model = ConditionedModel(model, observations)
                guide = AdaptiveGuide(conditioned_model, em_result, fixed_values)
        self._setup = _Setup(guide, dataset, shapes, args, kwargs)
        return self._setup

    def _trace_model(self, setup: _Setup, key: Array, values: dict[str, Array]) -> dict[str, dict]:
        """Return the model's latent and deterministic sites, at one sample from the guide."""
        with handlers.block(), handlers.seed(rng_seed=key), handlers.substitute(data=values):
            latent_values = self()
            with handlers.trace() as trace, handlers.substitute(data=latent_values):
                self.model(*setup.model_args, **setup.model_kwargs)
        return {
            name: site
            for name, site in trace.items()
            if name in latent_values or site["type"] == "deterministic"
        }

    def _sample_for_quantiles(self, params: dict[str, Array]) -> dict[str, Array]:
        sample_shape = (_QUANTILE_SAMPLE_COUNT,)
        return self.sample_posterior(jax.random.key(0), params, sample_shape=sample_shape)

    def _compute_quantiles(
        self, params: dict[str, Array], samples: dict[str, Array], probabilities: Array
    ) -> dict[str, Array]:
        means, sds = self._compute_gaussian_moments(params)
        return {
            name: means[name]
            + jnp.where(sds[name] > 0, jnp.tensordot(ndtri(probabilities), sds[name], 0), 0)
            if name in means
            else jnp.quantile(values, probabilities, axis=0)
            for name, values in samples.items()
        }

    def _compute_gaussian_moments(
        self, params: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the means and the SDs of the sites that are affine in the guide's noise."""
        setup = self._get_setup()
        em_result = setup.guide.em_result
        z = em_result.info.z
        V = em_result.state.V
        coefficient_sites = (site.name for _, site in em_result.problem.index.sites)
        # With an extra predictor, the coefficients also depend on its sites.
        affine_sites = ("V",) if em_result.extra_predictor else ("W", "mu", "V", *coefficient_sites)
        names = [self._wrapped.get_site(name).name for name in affine_sites]

        def evaluate_sites(noise: Array) -> dict[str, Array]:
            parts = {"W": noise[: z.size].reshape(z.shape), "V": noise[z.size :].reshape(V.shape)}
            values = {self._wrapped.get_site(get_noise_site(x)).name: parts[x] for x in parts}
            trace = self._trace_model(setup, jax.random.key(0), params | values)
            return {name: trace[name]["value"] for name in names if name in trace}

        @jax.jit
        def compute_moments() -> tuple[dict[str, Array], dict[str, Array]]:
            size = z.size + V.size
            means, apply_jacobian = jax.linearize(evaluate_sites, jnp.zeros(size))

            def add_column(variances: dict, index: Array) -> tuple[dict, None]:
                column = apply_jacobian(jax.nn.one_hot(index, size))
                return jax.tree.map(lambda total, x: total + x**2, variances, column), None

            zeros = jax.tree.map(jnp.zeros_like, means)
            variances, _ = jax.lax.scan(add_column, zeros, np.arange(size))
            return means, jax.tree.map(jnp.sqrt, variances)

        return compute_moments()


def _map_in_batches(function: Callable[[Array], dict[str, Array]], keys: Array) -> dict[str, Array]:
    """Map `function` over `keys`, in full batches, so that it is compiled only once."""
    batch_size = min(len(keys), _BATCH_SIZE) or 1
    indices = np.resize(np.arange(len(keys)), (-(-len(keys) // batch_size), batch_size))
    batches = jax.lax.map(jax.vmap(function), keys[indices])
    return {
        name: values.reshape(indices.size, *values.shape[2:])[: len(keys)]
        for name, values in batches.items()
    }
