"""`copy_function`, and the JAX cache that makes it necessary."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl.model.function_copy import copy_function

GLOBAL_WEIGHTS = np.array([1.0, 2.0])


def multiply_by_global(x):
    return x * GLOBAL_WEIGHTS


def build_functions():
    """Return functions that multiply by [1, 2], each of which finds that array in another way."""
    weights = np.array([1.0, 2.0])
    container = {"weights": weights}

    def multiply_recursively(x, depth=1):
        return multiply_recursively(x, depth - 1) if depth else x * weights

    return {
        "global": multiply_by_global,
        "helper": lambda x: next(multiply_by_global(y) for y in [x]),
        "closure": lambda x: x * weights,
        "container": lambda x: x * container["weights"],
        "default": lambda x, factors=weights: x * factors,
        "keyword": lambda x, *, factors=weights: x * factors,
        "partial": partial(lambda x, factors: x * factors, factors=weights),
        "recursion": multiply_recursively,
    }


@pytest.mark.versions
@pytest.mark.parametrize("name", build_functions())
def test_original_runs_in_float32_after_copy_was_traced_in_float64(name):
    function = build_functions()[name]
    with jax.enable_x64(True):
        compiled_copy = jax.jit(copy_function(function))
        assert_allclose(compiled_copy(jnp.ones(2)), [1, 2])
    assert_allclose(jax.jit(lambda x: function(x))(jnp.ones(2)), [1, 2])


def test_copy_ignores_later_assignments():
    weights = np.array([1.0, 2.0])
    shift = 0.0
    copy = copy_function(lambda x: x * weights + shift)
    weights *= 10
    shift = 5.0
    assert_allclose(copy(1.0), [1, 2])
