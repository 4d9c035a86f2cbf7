"""Each primitive has the same result on NumPy arrays and on JAX arrays."""

from dataclasses import FrozenInstanceError, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import backend

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=["numpy", "jax"])
def evaluate(request):
    """Return a function that calls its first argument on one backend, and checks the array type."""

    def call_on_backend(function, *arguments):
        is_compiled = request.param == "jax"
        result = (backend.jit(function) if is_compiled else function)(*arguments)
        assert all(isinstance(x, jax.Array) == is_compiled for x in jax.tree.leaves(result))
        return result

    return call_on_backend


def test_namespace_is_jax_if_any_argument_is_jax_array():
    assert backend.get_array_namespace(1.0, np.ones(1), None) is np
    assert backend.get_array_namespace(np.ones(1), jax.device_put(1.0)) is jnp
    assert backend.get_special_namespace(np.ones(1)).__name__ == "scipy.special"
    assert backend.get_special_namespace(jax.device_put(1.0)) is jax.scipy.special


def test_pytree_dataclass_is_frozen_and_omits_static_fields_from_leaves():
    @backend.pytree_dataclass
    class LabelledValue:
        value: float
        label: str = field(metadata=backend.STATIC)

    doubled = jax.tree.map(lambda leaf: 2 * leaf, LabelledValue(1.0, "a"))
    assert (doubled.value, doubled.label) == (2.0, "a")
    with pytest.raises(FrozenInstanceError):
        doubled.value = 3.0


@pytest.mark.parametrize("lower", [False, True])
def test_solve_triangular_inverts_product(evaluate, lower):
    rng = np.random.default_rng(0)
    factors = (np.tril if lower else np.triu)(rng.normal(size=(2, 4, 4))) + 3 * np.eye(4)
    expected = rng.normal(size=(2, 4, 3))
    solve = partial(backend.solve_triangular, lower=lower)
    assert_allclose(evaluate(solve, factors, factors @ expected), expected, atol=1e-12)


def test_invert_upper_triangular_is_exactly_triangular(evaluate):
    factors = np.triu(np.random.default_rng(0).normal(size=(2, 4, 4))) + 3 * np.eye(4)
    inverses = np.asarray(evaluate(backend.invert_upper_triangular, factors))
    assert_allclose(inverses @ factors, [np.eye(4)] * 2, atol=1e-12)
    assert not np.tril(inverses, -1).any()


@pytest.mark.parametrize("row_shape", [(), (1,), (2, 3)])
def test_segment_sum_includes_empty_segments(evaluate, row_shape):
    values = np.random.default_rng(0).normal(size=(5, *row_shape))
    indices = np.array([2, 0, 2, 2, 0])
    expected = [values[indices == segment].sum(0) for segment in range(4)]
    sum_segments = partial(backend.segment_sum, segment_count=4)
    assert_allclose(evaluate(sum_segments, values, indices), expected, atol=1e-12)


@pytest.mark.parametrize("chunk_size", [1, 4, 5, 10])
def test_sum_over_chunks_matches_single_call(evaluate, chunk_size):
    rng = np.random.default_rng(0)
    weights = rng.uniform(size=10)
    x = rng.uniform(1, 2, (10, 2))

    def sum_rows(weights, rows):
        assert len(weights) <= chunk_size
        # A padding row of zeros would make this NaN.
        return weights @ (1 / rows["x"]), weights.sum()

    sum_chunks = partial(backend.sum_over_chunks, sum_rows, chunk_size=chunk_size)
    total, total_weight = evaluate(sum_chunks, weights, {"x": x, "unused": None})
    assert_allclose(total, weights @ (1 / x))
    assert_allclose(total_weight, weights.sum())


@pytest.mark.parametrize("row_count", [0, 1, 7])
def test_map_elementwise_broadcasts_arguments(evaluate, row_count):
    x = np.arange(row_count)[:, None]
    y = np.array([1.0, 2.0, 3.0])
    function = partial(backend.map_elementwise, lambda x, y: (x + y, x / y), chunk_size=4)
    total, ratio = evaluate(function, x, y)
    assert_allclose(total, x + y)
    assert_allclose(ratio, x / y)


def test_map_elementwise_passes_fixed_size_chunks():
    shapes = []

    def record_shape(chunk):
        shapes.append(chunk.shape)
        return chunk

    backend.map_elementwise(record_shape, np.ones((3, 3)), chunk_size=4)
    assert shapes == [(4,)] * 3


def test_jax_only_returns_array_type_of_arguments(evaluate):
    set_first_entry = backend.jax_only(lambda x: x.at[0].set(5.0))
    assert_allclose(evaluate(set_first_entry, np.zeros(2)), [5, 0])


@pytest.mark.parametrize(
    ("platform", "operation_count", "is_compiled"),
    [("cpu", 1e12, False), ("gpu", 1e3, False), ("gpu", 1e12, True)],
)
def test_bind_to_backend_compiles_only_large_problems_on_accelerator(
    monkeypatch, platform, operation_count, is_compiled
):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    function = backend.bind_to_backend(
        lambda scale, x: scale * x, np.full(2, 3.0), operation_count=operation_count
    )
    result = function(np.ones(2))
    assert isinstance(result, jax.Array) == is_compiled
    assert_allclose(result, 3)
