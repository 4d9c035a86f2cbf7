"""A model that was not resolved, called without Y inside NumPyro's handlers."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Predictive

from gmgig_ppl import GMGIG
from tests.inference.engine_cases import MAX_Z_SCORE, D, X, d

KEY = jax.random.key(0)


@pytest.mark.versions
def test_predictive_infers_task_count_from_samples():
    draw = {
        "W": np.arange(d * D, dtype=float).reshape(d, D),
        "mu": np.ones(d),
        "V": np.ones((d, 1)),
        "Z": np.ones((1, D)),
        "Sigma": 0.01 * np.eye(d),  # R = σ²Σ = I
    }
    samples = {name: np.stack([value] * 100) for name, value in draw.items()}
    Y = Predictive(GMGIG.paper(1), samples)(KEY, X)["Y"]
    z_scores = (Y.mean(0) - X @ draw["W"].T - 1) * 100**0.5
    assert np.abs(z_scores).max() < MAX_Z_SCORE


@pytest.mark.parametrize(
    ("site", "shape"), [("mu", (5,)), ("V", (5, 1)), ("Sigma", (5,)), ("Y", (len(X), 5))]
)
@pytest.mark.parametrize("task", [None, np.zeros(len(X), int)], ids=["wide", "long"])
def test_any_site_with_task_axis_determines_task_count(site, shape, task):
    with handlers.substitute(data={f"a/{site}": np.ones(shape)}), handlers.scope(prefix="a"):
        assert GMGIG.paper(1).bind_arguments(X, task=task)[0].task_count == 5


def test_error_if_no_visible_site_determines_task_count():
    with pytest.raises(ValueError, match="number of tasks is unknown.*W or mu"):
        Predictive(GMGIG.paper(1), {"Z": np.ones((2, 1, D))})(KEY, X)
    blocked = handlers.substitute(handlers.block(GMGIG.paper(1)), {"mu": np.ones(d)})
    with pytest.raises(ValueError, match="number of tasks is unknown"):
        blocked(X)
