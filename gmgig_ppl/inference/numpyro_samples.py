"""Samples of the NumPyro model's sites, converted to the form that the samplers record."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
from numpyro import handlers

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.wrapped_model import SiteShapes, WrappedModel
from gmgig_ppl.model.numpyro_model import sample_model
from gmgig_ppl.model.resolved import ResolvedModel


def read_samples(
    samples: Mapping[str, Array],
    wrapped: WrappedModel,
    model: ResolvedModel,
    observations: Observations,
    design: DesignTransform,
) -> dict[str, Array]:
    """Return every site in float64, without its scope, and with "theta" instead of W and mu.

    Args:
        samples: (chains, draws, ...) by site. Deterministic and fixed sites may be absent.
        wrapped: Gives the sites' names in `samples`, and the fixed values.
        model: Gives the sites and their shapes.
        observations: The rows.
        design: Defines θ.
    """
    if not isinstance(samples, Mapping) or not samples:
        raise ValueError("The run's samples must be a dict of the model's sites, and not empty.")
    shapes = SiteShapes.from_model(model, observations)
    fixed_values = wrapped.get_fixed_values(shapes.latent)
    batch_shape = np.shape(next(iter(samples.values())))[:2]
    sites: dict[str, Array] = {}
    for name, shape in shapes.latent.items():
        scoped_name = wrapped.get_site(name).name
        if name in fixed_values:
            values = np.broadcast_to(fixed_values[name], batch_shape + shape)
        elif scoped_name in samples:
            values = np.asarray(samples[scoped_name])
        else:
            raise ValueError(
                f"The run has no samples of the model's site {scoped_name!r}, only of "
                f"{sorted(samples)}. Pass the model of the run."
            )
        if values.shape[2:] != shape:
            raise ValueError(
                f"The run's site {scoped_name!r} has shape {values.shape[2:]}, but the model has "
                f"{shape} on these data. Pass the model and the data of the run."
            )
        if not np.isfinite(values).all():
            raise ValueError(f"The run's samples of the site {scoped_name!r} are not finite.")
        sites[name] = np.array(values, float)
    if shapes.deterministic:
        sites |= _evaluate_deterministic_sites(model, observations, sites)
    sites["theta"] = design.from_user_coefficients(sites.pop("W"), sites.pop("mu"))
    # A saved file has this memory order, on which the rounding of a sum depends.
    return {name: np.ascontiguousarray(values) for name, values in sites.items()}


def _evaluate_deterministic_sites(
    model: ResolvedModel, observations: Observations, latent_sites: dict[str, Array]
) -> dict[str, Array]:
    """Omit those of any extra predictor, which the posterior computes on request."""
    linear_model = replace(model, spec=replace(model.spec, extra_predictor=None))

    def evaluate_draw(values: dict[str, Array]) -> dict[str, Array]:
        with handlers.block(), handlers.trace() as trace, handlers.substitute(data=values):
            sample_model(linear_model.copy_for_tracing(), observations.copy())
        return {name: x["value"] for name, x in trace.items() if x["type"] == "deterministic"}

    def evaluate_chain(values: dict[str, Array]) -> dict[str, Array]:
        return jax.lax.map(evaluate_draw, values)

    return jax.device_get(jax.lax.map(evaluate_chain, latent_sites))
