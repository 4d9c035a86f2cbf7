"""The parameters of the variational distribution that EM iterates on."""

from typing import NamedTuple, Self

import jax
import numpy as np

from gmgig_ppl.backend import Array, PyTree, get_array_namespace
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.linalg import Covariance, Dense


class EMState(NamedTuple):
    """Every factor of q but q(θ, C), which follows from the others in closed form."""

    covariance_parameters: dict[str, Covariance]  # of q(Σ), q(Ω) and q(R), by site
    V: Array  # (d, K): q(V) = N(V, effective Σ ⊗ V_cov)
    V_cov: Array  # (K, K)
    auxiliary: PyTree  # the likelihood's
    hyperparameters: dict[str, Array]  # the coordinates of each, by site

    @classmethod
    def from_problem(cls, problem: InferenceProblem) -> Self:
        """Return the initial state."""
        prior = problem.prior
        counts = problem.count_vectors()
        parameters = {
            site: covariance.init_parameter(problem.initial_variances[site], counts[site])
            for site, covariance in prior.covariances.items()
        }
        V_cov = np.diag(1 / (1 / prior.kappa1 + prior.shrunk_count * prior.kappa2))
        hyperparameters: dict[str, Array] = {
            name: np.zeros(hyperprior.shape) for name, hyperprior in prior.hyperpriors.items()
        }
        auxiliary = problem.likelihood.init_auxiliary()
        return cls(parameters, prior.V0, V_cov, auxiliary, hyperparameters)

    def to_vector(self, problem: InferenceProblem) -> Array:
        """Return coordinates without units, in which extrapolation keeps variances positive."""
        leaves = jax.tree.leaves(
            (
                {site: x.to_unconstrained() for site, x in self.covariance_parameters.items()},
                self.V / _get_loading_scale(problem),
                Dense(self.V_cov).to_unconstrained(),
                self.auxiliary,
                self.hyperparameters,
            )
        )
        return get_array_namespace(*leaves).concatenate([leaf.ravel() for leaf in leaves])

    def get_auxiliary_mask(self) -> np.ndarray:
        """Return True at the entries of `to_vector` that hold the auxiliary state."""
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(field)) for field in self]
        return np.repeat([name == "auxiliary" for name in self._fields], sizes)

    def from_vector(self, problem: InferenceProblem, vector: Array) -> "EMState":
        """Invert `to_vector`, for a state with the same shapes as this one."""
        templates, structure = jax.tree.flatten(self)
        leaves = []
        start = 0
        for template in templates:
            leaves.append(vector[start : start + template.size].reshape(template.shape))
            start += template.size
        state = jax.tree.unflatten(structure, leaves)
        parameters = {
            site: coordinates.from_unconstrained(coordinates.to_array())
            for site, coordinates in state.covariance_parameters.items()
        }
        return state._replace(
            covariance_parameters=parameters,
            V=state.V * _get_loading_scale(problem),
            V_cov=Dense.from_unconstrained(state.V_cov).to_dense(),
        )


def _get_loading_scale(problem: InferenceProblem) -> Array:
    return problem.initial_variances["Sigma"][:, None] ** 0.5
