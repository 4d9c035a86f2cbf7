"""Reading of the `weights` argument, as frequencies or as precisions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gmgig_ppl.data import frames
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.observations import Observations

if TYPE_CHECKING:
    import pandas as pd

WEIGHT_TYPES = ("frequency", "precision")


def validate_weight_type(weight_type: str | None) -> None:
    if weight_type is not None and weight_type not in WEIGHT_TYPES:
        raise ValueError(f"weight_type must be 'frequency' or 'precision', got {weight_type!r}.")


def read_weights(batch: Batch, row_index: pd.Index | None) -> np.ndarray:
    """Return `batch.weights`, or ones, with shape (N,). NaN is a missing weight."""
    if batch.weights is None:
        return np.broadcast_to(1.0, batch.row_count)
    table = frames.to_numeric_table("weights", batch.weights)
    weights = frames.align_rows("weights", table, batch.row_count, row_index)
    if weights.ndim != 1:
        raise ValueError(f"weights must be one number for each row, got shape {weights.shape}.")
    return weights.astype(float)


def attach_weights(
    observations: Observations, weights: np.ndarray, weight_type: str | None
) -> Observations:
    """Validate `weights`, and return unweighted `observations` with them.

    Args:
        observations: The rows, whose `Y` determines which weights matter.
        weights: A result of `read_weights`.
        weight_type: One of `WEIGHT_TYPES`. None accepts only whole numbers, as frequencies.
    """
    has_response = observations.used_row_mask
    weights = np.where(np.isnan(weights) & ~has_response, 0, weights)
    invalid_rows = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if invalid_rows.size:
        row = invalid_rows[0]
        raise ValueError(
            f"weights must be finite and non-negative, but row {row} has {weights[row]}."
        )
    if weight_type == "precision":
        weights = np.where(has_response, weights, 0)
        return observations._replace(weights=weights, precisions=np.where(weights > 0, weights, 1))
    fractional_rows = np.flatnonzero(has_response & (weights % 1 != 0))
    if weight_type is None and fractional_rows.size:
        row = fractional_rows[0]
        raise ValueError(
            f"weights are ambiguous unless they are whole numbers, and row {row} has "
            f"{weights[row]}. Pass weight_type='precision' if a row's variance is inversely "
            "proportional to its weight, as in lme4, or weight_type='frequency' if a weight is "
            "the number of times that the row counts."
        )
    return observations._replace(weights=weights)
