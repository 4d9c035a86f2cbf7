"""Size limits, which callers check before they allocate a large array."""

from typing import SupportsFloat

MAX_TASKS = 1_000_000
MAX_DENSE_TASKS = 5_000
MAX_DENSE_FEATURES = 5_000
MAX_JOINT_COEFFICIENTS = 8_000
# With more features, a random diagonal Ω uses a factor of XᵀX if that is cheaper.
MAX_UNFACTORED_FEATURES = 500
# Tasks × features³, if more features than that have a selecting prior and no shared design.
MAX_SELECTION_OPERATIONS = 10**10
MAX_ORDINAL_LEVELS = 100
MAX_RESIDUAL_RANK = 50
# The elements of the low-rank term that row factors or cutpoints add to the covariance of θ.
MAX_COUPLING_ELEMENTS = 4 * 10**6
MAX_EXTRA_PREDICTOR_SIZE = 2_000
MAX_ARRAY_BYTES = 2 * 2**30
MAX_STORED_OBSERVATION_BYTES = 64 * 2**20

MAX_FORMULA_TOKENS = 10_000
MAX_FORMULA_TERMS = 100_000
MAX_FORMULA_BRACKETS = 50
MAX_FORMULA_DEPTH = 200
MAX_INTERACTION_ORDER = 50
MAX_INTERACTING_CATEGORIES = 8
MAX_BASIS_SIZE = 1_000

# The number of (d, D, D) arrays that exist at once: the moments and the solver's workspace.
_TASK_ARRAY_COUNT = 8
_BYTES_PER_ELEMENT = 8
_BYTES_PER_MEGABYTE = 2**20


def require_at_most(size: SupportsFloat, limit: int, description: str, remedy: str) -> None:
    """Raise a `ValueError` if `size` exceeds `limit`.

    Args:
        size: The requested size.
        limit: The largest permitted size.
        description: The quantity that `size` measures. It starts the error message.
        remedy: A sentence that says how to stay within the limit. It ends the error message.
    """
    size = float(size)
    if size > limit:
        raise ValueError(f"{description}: {size:,.0f} exceeds the limit of {limit:,}. {remedy}")


def require_memory(element_count: SupportsFloat, description: str, remedy: str) -> None:
    """Raise a `ValueError` if `element_count` float64 values exceed `MAX_ARRAY_BYTES`.

    Args:
        element_count: The number of array elements to be allocated.
        description: A noun phrase for the arrays, as in "Megabytes for {description}".
        remedy: A sentence that says how to stay within the limit.
    """
    require_at_most(
        float(element_count) * _BYTES_PER_ELEMENT / _BYTES_PER_MEGABYTE,
        MAX_ARRAY_BYTES // _BYTES_PER_MEGABYTE,
        f"Megabytes for {description}",
        remedy,
    )


def require_task_matrices(task_count: int, feature_count: int) -> None:
    """Raise a `ValueError` if a matrix over the features for each task needs too much memory."""
    require_memory(
        _TASK_ARRAY_COUNT * task_count * feature_count**2,
        f"{task_count:,} tasks, each with its own design of {feature_count:,} features",
        "Use fewer features, or one X with a complete Y and no common or unshrunk features.",
    )
