"""The column of ones that makes the intercept a coefficient."""

from gmgig_ppl.backend import Array, get_array_namespace

INTERCEPT_LABEL = "(intercept)"


def append_constant_column(X: Array) -> Array:
    """Return X (..., D) followed by a column of ones, (..., D + 1). An empty row stays all NaN."""
    xp = get_array_namespace(X)
    is_empty = xp.isnan(X).all(-1, keepdims=True) & (X.shape[-1] > 0)
    return xp.concatenate([X, xp.where(is_empty, xp.nan, 1.0)], -1)
