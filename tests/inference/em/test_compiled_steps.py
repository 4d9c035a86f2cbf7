"""A step has the same result on NumPy and under `jax.jit`, for each likelihood term."""

from functools import cache, partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmgig_ppl import GMGIG, backend
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.em.step import em_step
from tests.inference.small_problems import (
    binarize_responses,
    build_dataset,
    build_initial_problem,
    mask_responses,
    simulate_arguments,
)

pytestmark = pytest.mark.usefixtures("x64")

TERMS = [
    "JointGaussian",
    "PerTaskGaussian",
    "ImputedGaussian",
    "MarginalizedGaussian",
    "Quadrature",
]
# The functions that each term must sum over more than one chunk.
CHUNKED_FUNCTIONS = {
    "ImputedGaussian": {"_sum_imputed_rows"},
    "MarginalizedGaussian": {"_sum_imputed_rows", "_sum_lost_precisions"},
    "Quadrature": {"_sum_tiles"},
}


@cache
def build_step_inputs(term):
    """Return a problem with this likelihood term, and a state after one step."""
    rng = np.random.default_rng(0)
    model = GMGIG(rank=2, residual_cov="full")
    match term:
        case "JointGaussian":
            arguments = simulate_arguments("wide", rng)
        case "PerTaskGaussian":
            model = GMGIG(rank=2, common=[0], unshrunk=[3])
            arguments = simulate_arguments("long", rng)
        case "ImputedGaussian":
            model = GMGIG(rank=2, residual_cov="tied")
            arguments = mask_responses(simulate_arguments("wide", rng, 40_001), 0.3, rng)
        case "MarginalizedGaussian":
            arguments = simulate_arguments("paired", rng, 40_001)
            arguments = mask_responses(arguments, [0.1, 0.6, 0.6], rng)
        case "Quadrature":
            model = GMGIG(rank=2, likelihood="bernoulli")
            arguments = binarize_responses(simulate_arguments("long", rng, 5001))
    dataset = build_dataset(arguments)
    _, problem = build_initial_problem(model, dataset)
    assert type(problem.likelihood).__name__ == f"{term}Likelihood"
    is_grouped = term in ("PerTaskGaussian", "Quadrature")
    assert ("mu_slopes" in problem.prior.hyperpriors) == is_grouped
    state = EMState.from_problem(problem)._replace(V=rng.normal(size=(3, 2)))
    return problem, em_step(problem, state)[1]


def assert_same_on_both_backends(term, monkeypatch, step, *arguments):
    chunked_functions = set()
    sum_over_chunks = backend.sum_over_chunks

    def record_chunked_function(function: partial, weights, rows, chunk_size):
        if len(weights) > chunk_size:
            chunked_functions.add(function.func.__name__)
        return sum_over_chunks(function, weights, rows, chunk_size)

    monkeypatch.setattr(backend, "sum_over_chunks", record_chunked_function)
    expected = step(*arguments)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(expected))
    assert chunked_functions == CHUNKED_FUNCTIONS.get(term, set())
    assert_close = partial(assert_allclose, rtol=1e-7, atol=1e-9, equal_nan=False)
    jax.tree.map(assert_close, jax.jit(step)(*arguments), expected)


@pytest.mark.parametrize("term", TERMS)
def test_compiled_em_step_matches_numpy(term, monkeypatch):
    problem, state = build_step_inputs(term)
    assert_same_on_both_backends(term, monkeypatch, em_step, problem, state)
