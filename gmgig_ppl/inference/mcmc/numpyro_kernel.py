"""The Gibbs sampler as a kernel for `numpyro.infer.MCMC`."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.eager_fit import evaluate_eagerly, fit_em_to_observations
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.mcmc.engine import SAMPLER_EM_CONFIG
from gmgig_ppl.inference.mcmc.factor_moves import RowFactors
from gmgig_ppl.inference.mcmc.gibbs import ChainState, GibbsKernel
from gmgig_ppl.inference.mcmc.hyperparameter_moves import PriorVariables
from gmgig_ppl.linalg import parse_covariance
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.resolved import ResolvedModel


class GibbsState(NamedTuple):
    z: dict[str, Array]  # the value of each site; NumPyro's name for this field
    diverging: Array
    chain: ChainState
    # Part of the state and not of `GMGIGGibbs`, because `MCMC` may reuse its program on new data.
    kernel: GibbsKernel

    @classmethod
    def from_chain(cls, kernel: GibbsKernel, chain: ChainState) -> Self:
        sites = kernel.record(chain).sites
        sites["W"], sites["mu"] = kernel.problem.design.to_user_coefficients(sites.pop("theta"))
        return cls(sites, chain.diverging, chain, kernel)

    def replace_sites(self, values: dict[str, Array]) -> Self:
        """Return the state in which these sites have these values."""
        shapes = {name: jnp.shape(value) for name, value in self.z.items()}
        for name, value in values.items():
            if jnp.shape(value) != shapes.get(name):
                raise ValueError(
                    f"init_params has {name!r} with shape {jnp.shape(value)}, but the sites and "
                    f"their shapes are {shapes}."
                )
        values = {name: jnp.asarray(value, self.z[name].dtype) for name, value in values.items()}
        sites = self.z | values
        chain = self.chain
        theta, effects = self._assemble_coefficients(values)
        covariances = chain.variables.covariances | {
            site: parse_covariance(sites[site]) for site in self.kernel.conjugate_sites
        }
        coordinates = dict(chain.coordinates)
        if block := self.kernel.nonconjugate:
            for name, transform in block.transforms.items():
                coordinates[name] = transform.invert_given(sites[name], sites)
            latent_sites = {name: sites[name] for name in block.transforms}
            covariances |= block.model.evaluate_covariances(latent_sites, block.covariance_sites)
        hyperparameters = {name: sites[name] for name in chain.variables.hyperparameters}
        prior = self.kernel.problem.prior.with_hyperparameters(hyperparameters)
        V = sites.get("V", chain.variables.V)
        chain = chain._replace(
            variables=PriorVariables(hyperparameters, prior.complete_covariances(covariances), V),
            theta=theta,
            effects=effects,
            coordinates=coordinates,
            factors=RowFactors.from_sites(sites),
        )
        return self.from_chain(self.kernel, chain)

    def _assemble_coefficients(self, values: dict[str, Array]) -> tuple[Array, Array]:
        """Return the chain's θ and C, with the entries that `values` define replaced."""
        design = self.kernel.problem.design
        W = values.get("W", self.z["W"])
        theta = design.from_user_coefficients(W, values.get("mu", self.z["mu"]))
        # Every other site is a block of the stacked array, so it selects its own flat indices.
        stacked = jnp.concatenate([theta, self.chain.effects])
        indices = np.split(np.arange(stacked.size).reshape(stacked.shape), [len(theta)])
        entries = stacked.ravel()
        for name, site_indices in self.kernel.problem.index.extract_sites(*indices).items():
            if name in values:
                entries = entries.at[site_indices].set(values[name])
        stacked = entries.reshape(stacked.shape)
        return stacked[: len(theta)], stacked[len(theta) :]


class GMGIGGibbs(MCMCKernel):
    """The blocked Gibbs sampler of a `GMGIG` model, for `numpyro.infer.MCMC`.

    Every chain starts from EM's solution or from `init_params`, and runs in the caller's precision.

    Args:
        model: A model with no unresolved option.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, model: GMGIG) -> None:
        self.model = model
        self._cache: dict[tuple, tuple[EMResult, GibbsKernel]] = {}

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: dict[str, Array] | None,
        model_args: tuple,
        model_kwargs: dict,
    ) -> GibbsState:
        """Return the initial state, or a batch of states for a batch of keys. `MCMC` calls this.

        Args:
            rng_key: One random key, or one per chain.
            num_warmup: The number of sweeps in which any NUTS steps adapt.
            init_params: Initial values of any sites, as `MCMC.get_samples` gives them, so not
                unconstrained. For several chains, they have a leading axis of chains.
            model_args: The model's positional arguments, as concrete arrays.
            model_kwargs: The model's keyword arguments.
        """
        with evaluate_eagerly():  # `MCMC` may call this under `pmap` or `vmap`
            model, observations = self.model.bind_arguments(*model_args, **model_kwargs)
            em_result, kernel = self._get_kernel(model, observations, num_warmup)

        def init_chain(key: Array, sites: dict[str, Array] | None) -> GibbsState:
            arrays = jax.tree.map(jnp.asarray, (kernel, kernel.init(em_result, key)))
            state = GibbsState.from_chain(*arrays)
            return state.replace_sites(sites) if sites else state

        key_rank = 0 if jnp.issubdtype(rng_key.dtype, jax.dtypes.prng_key) else 1
        init_chains = jax.vmap(init_chain) if rng_key.ndim > key_rank else init_chain
        return init_chains(rng_key, init_params)

    def _get_kernel(
        self, model: ResolvedModel, observations: Observations, num_warmup: int
    ) -> tuple[EMResult, GibbsKernel]:
        """Chains on the same rows share one kernel, and therefore one compiled program."""
        contents = (None if x is None else np.asarray(x).tobytes() for x in observations)
        cache_key = (num_warmup, *contents)
        if cache_key not in self._cache:
            dataset, em_result = fit_em_to_observations(model, observations, SAMPLER_EM_CONFIG)
            kernel = GibbsKernel.from_em_result(model, dataset, em_result, num_warmup)
            self._cache = {cache_key: (em_result, kernel)}
        return self._cache[cache_key]

    def sample(self, state: GibbsState, model_args: tuple, model_kwargs: dict) -> GibbsState:
        """Return the state after one sweep. `MCMC` calls this."""

        def step_chain(state: GibbsState) -> GibbsState:
            return GibbsState.from_chain(state.kernel, state.kernel.step(state.chain))

        return jax.vmap(step_chain)(state) if state.diverging.ndim else step_chain(state)
