"""`GMGIG.replace` on a resolved model invalidates only the values that depend on the change."""

import re

from numpyro import handlers

from tests import sample_data

RESOLVED_OPTIONS = [
    "task_cov",
    "feature_cov",
    "residual_cov",
    "rank",
    "kappa2",
    "sigma",
    "shared_mean",
    "mean_features",
]


def get_unresolved_options(model):
    """Return the options that `model` reports as unresolved when it is called."""
    X, y, task = sample_data.make_long_data()
    try:
        handlers.seed(model, 0)(X, y, task)
    except ValueError as error:
        if "resolve" not in str(error):
            raise
        return [name for name in RESOLVED_OPTIONS if re.search(rf"\b{name}\b", str(error))]
    return []


def test_replace_invalidates_only_dependent_options():
    model = sample_data.get_long_posterior().model
    assert get_unresolved_options(model) == []
    assert get_unresolved_options(model.replace(kappa1=2)) == []
    assert get_unresolved_options(model.replace(common=[0])) == ["feature_cov"]
    assert "task_cov" in get_unresolved_options(model.replace(likelihood="bernoulli"))
