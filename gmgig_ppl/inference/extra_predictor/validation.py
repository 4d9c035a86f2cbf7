"""The conditions under which an `extra_predictor` can be fitted, and evaluated at new rows."""

from functools import partial

import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_feasible

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.model.extra_predictor import ExtraPredictor
from gmgig_ppl.model.hyperpriors import HYPERPARAMETER_SITES
from gmgig_ppl.model.tracing import CHOLESKY_SUFFIX, COVARIANCE_OPTIONS, trace_at_prior_median

_RESERVED_NAMES = frozenset(
    {
        *("W", "mu", "V", "Z", "m", "B", "Y", "row", "theta"),
        *("W_shrunk", "W_common", "W_unshrunk", "mu_effects"),
        *COVARIANCE_OPTIONS,
        *(site + CHOLESKY_SUFFIX for site in COVARIANCE_OPTIONS),
        *HYPERPARAMETER_SITES,
    }
)
_TESTED_ROW_COUNT = 3
_TOLERANCE = 1e-4  # relative to the largest value; the function may compute in float32


def validate_extra_predictor(predictor: ExtraPredictor, X: Array, other_sites: set[str]) -> None:
    """Raise ValueError unless the sites are supported and each row's value depends on it alone.

    Args:
        predictor: The function.
        X: The training features, with the unused rows filled.
        other_sites: The model's sites whose names depend on its options.
    """
    with handlers.block():
        # A site without a sampler, such as an improper prior, needs a substituted value.
        function = handlers.substitute(
            handlers.seed(predictor.sample_columns, 0), substitute_fn=_get_feasible_value
        )
        _validate_sites(handlers.trace(function).get_trace(X), _RESERVED_NAMES | other_sites)
    values, latent_sites = trace_at_prior_median(partial(predictor.sample_columns, X))
    limits.require_at_most(
        sum(site.value.size for site in latent_sites.values()),
        limits.MAX_EXTRA_PREDICTOR_SIZE,
        "Elements in the sample sites of extra_predictor",
        "Use fewer parameters, or sample_coefficients in a NumPyro model of your own.",
    )
    if np.isnan(values).any():
        row = int(np.isnan(values).any(1).argmax())
        raise ValueError(f"extra_predictor returned NaN for row {row} of X, counted from 0.")

    # Reversed rows from both ends also expose a dependence on the order of the rows.
    rows = np.unique(np.linspace(0, len(X) - 1, _TESTED_ROW_COUNT).astype(int))[::-1]
    sites = {name: site.value for name, site in latent_sites.items()}
    predictor.validate_indices(sites, X)
    requirement = (
        "extra_predictor must compute each row from that row of X alone, because it is also "
        "evaluated at new rows"
    )
    try:
        subset, subset_sites = trace_at_prior_median(partial(predictor.sample_columns, X[rows]))
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{requirement}, but it fails for {len(rows)} rows: {error}") from error
    for name, site in subset_sites.items():
        if name not in sites or site.value.shape != sites[name].shape:
            raise ValueError(f"{requirement}, but the shape of its site {name!r} depends on X.")
    subset = predictor.evaluate(sites, X[rows], None)
    expected = np.asarray(values)[rows]
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if not np.allclose(subset, expected, rtol=0, atol=_TOLERANCE * scale):
        raise ValueError(
            f"{requirement}, but its value depends on the other rows. Compute statistics such as "
            "X.mean(0) or spline knots once, outside the function."
        )


def _get_feasible_value(site: dict) -> Array | None:
    is_continuous = site["type"] == "sample" and not site["fn"].is_discrete
    return init_to_feasible(site) if is_continuous else None


def _validate_sites(trace: dict[str, dict], reserved_names: frozenset[str]) -> None:
    for name, site in trace.items():
        if name in reserved_names:
            raise ValueError(
                f"extra_predictor uses the name {name!r}, as the model does. Rename it."
            )
        if site["type"] == "param":
            raise ValueError(
                f"extra_predictor has the numpyro.param {name!r}, which no engine optimizes. Give "
                "it a prior with numpyro.sample."
            )
        if site["type"] == "sample" and not site["is_observed"] and site["fn"].is_discrete:
            raise ValueError(f"extra_predictor has the discrete site {name!r}. Sum it out.")
