"""Latent row factors: row n adds Λ uₙ to its linear predictors, with uₙ ~ N(0, I)."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.model.formatting import Table

# The sample sites.
ROW_FACTORS = "row_factors"  # u, (N, k)
LOADINGS = "Lambda"  # (d, k)
LOADING_VARIANCES = "Lambda_variance"  # τ, (k,): of each column of Λ, in units of the outputs

# The inverse gamma prior of each τ. `resolve` replaces the rate.
VARIANCE_CONCENTRATION = 1.0
VARIANCE_RATE = 0.25


@dataclass(frozen=True, eq=False)
class RowFactorTerm:
    """Λ[t, j] ~ N(0, task_scale[t]² τ[j]). Its features are latent, so Λ is not a part of θ."""

    rank: int  # k
    task_scale: np.ndarray  # (d,)
    variance_rate: float
    initial_loadings: np.ndarray | None  # (d, k)

    def sample_predictor(self, observations: Observations) -> Array:
        """Declare the sites in a NumPyro model, and return u Λᵀ, (N, d)."""
        validate_rows(observations)
        prior = dist.InverseGamma(np.full(self.rank, VARIANCE_CONCENTRATION), self.variance_rate)
        variances = numpyro.sample(LOADING_VARIANCES, prior.to_event(1))
        scale = self.task_scale[:, None] * variances**0.5
        loadings = numpyro.sample(LOADINGS, dist.Normal(0.0, scale).to_event(2))
        with numpyro.plate("row", observations.row_count):
            factors = numpyro.sample(ROW_FACTORS, dist.Normal(np.zeros(self.rank)).to_event(1))
        return factors @ loadings.T


def describe_row_factors(rank: int, rate: float) -> Table:
    prior = f"InverseGamma(concentration={VARIANCE_CONCENTRATION:g}, rate={rate:.3g})"
    return [
        ("residual_rank", str(rank)),
        (ROW_FACTORS, "u ~ Normal(0, I) in each row"),
        (LOADINGS, f"~ Normal(0, {LOADING_VARIANCES}), in the unit of each output"),
        (LOADING_VARIANCES, f"~ {prior}"),
    ]


def validate_rows(observations: Observations) -> None:
    """Raise ValueError unless each row can have one vector of factors."""
    if observations.task is not None:
        raise ValueError(
            "A model with residual_rank > 0 needs one column of Y per output, not task=."
        )
    frequencies = observations.row_frequencies
    if isinstance(frequencies, np.ndarray) and not np.isin(frequencies, (0, 1)).all():
        raise ValueError(
            "With residual_rank > 0 each copy of a row has its own factors, so the model function "
            "accepts only the frequency weights 0 and 1. Repeat the rows, or use residual_rank=0."
        )
