"""A test of posterior samples against the NumPyro model's density, with no reference sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.util import potential_energy

from tests.oracles.monte_carlo import compute_max_abs, compute_standard_error


def compute_max_stein_z_score(model, model_args, model_kwargs, samples):
    """Return the largest error, in standard errors, in two of Stein's identities.

    With U the model's potential energy and u any unconstrained coordinate, the exact posterior has
    E[∂U/∂u] = 0 and E[(u − E[u]) ∂U/∂u] = 1.

    Args:
        model: A NumPyro model function.
        model_args: Its positional arguments, including the observations.
        model_kwargs: Its keyword arguments.
        samples: (chains, draws, ...) for every latent site, by name.
    """

    def compute_coordinates_and_gradient(sites):
        trace = handlers.trace(handlers.substitute(model, sites)).get_trace(
            *model_args, **model_kwargs
        )
        coordinates = {
            name: dist.biject_to(site["fn"].support).inv(site["value"])
            for name, site in trace.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        gradient = jax.grad(potential_energy, 3)(model, model_args, model_kwargs, coordinates)
        return [
            jnp.concatenate([by_site[name].ravel() for name in coordinates])
            for by_site in (coordinates, gradient)
        ]

    batch_shape = next(iter(samples.values())).shape[:2]
    flat_samples = {
        name: np.asarray(values, np.float64).reshape(-1, *values.shape[2:])
        for name, values in samples.items()
    }
    with jax.enable_x64(True):
        evaluate = jax.jit(lambda batch: jax.lax.map(compute_coordinates_and_gradient, batch))
        outputs = jax.device_get(evaluate(flat_samples))
    u, gradient = (output.reshape(*batch_shape, -1) for output in outputs)
    errors = np.concatenate([gradient, (u - u.mean((0, 1))) * gradient - 1], -1)
    return compute_max_abs(errors.mean((0, 1)) / compute_standard_error(errors))
