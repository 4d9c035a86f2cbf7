"""`feature_cov="horseshoe"` and GIG priors through the public interface."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from gmgig_ppl import GIG, GMGIG, fit, load
from tests.sparse_data import simulate_sparse_data

PRIORS = {"horseshoe": "horseshoe", "gig": GIG(1e-6, 0.01, -0.5)}
HORSESHOE_MODEL = GMGIG(feature_cov="horseshoe")
# The largest accepted error, over that of least squares on the features that matter.
MAX_ORACLE_RATIO = 1.25


@pytest.fixture(params=PRIORS)
def model(request):
    return GMGIG(feature_cov=PRIORS[request.param])


def simulate_small_data(**options):
    """Return data in which each active feature is far above the threshold of detection."""
    defaults = {"row_count": 100, "feature_count": 520, "task_count": 4, "active_count": 3}
    return simulate_sparse_data(7, **defaults | {"coefficient_sd": 2.0} | options)


def assert_recovers_support(post, data):
    assert_array_equal(post.feature_relevance > 0.5, data.active_mask)


def assert_near_oracle(post, data):
    error = np.linalg.norm(post.coef - data.W)
    assert error < MAX_ORACLE_RATIO * data.compute_oracle_error()


@pytest.mark.parametrize(("prior", "design"), [("horseshoe", "factor"), ("gig", "ar0.9")])
def test_em_selects_10_of_2000_features(prior, design):
    data = simulate_sparse_data(7, design)
    post = fit(GMGIG(feature_cov=PRIORS[prior]), data.X, data.Y)
    is_selected = post.feature_relevance > 0.5
    assert post.diagnostics.converged
    assert is_selected[data.active_mask].all()
    assert is_selected[~data.active_mask].sum() <= 1  # the best of 1,990 can pass by chance
    assert_near_oracle(post, data)


def test_data_without_signal_select_no_feature(model):
    data = simulate_small_data(coefficient_sd=0.0)
    post = fit(model, data.X, data.Y)
    assert post.feature_relevance.max() < 0.5
    assert np.abs(post.coef).max() < 0.1  # the standard error of one coefficient


def test_dense_coefficients_are_all_kept(model):
    data = simulate_small_data(feature_count=30, active_count=30)
    post = fit(model, data.X, data.Y)
    assert_recovers_support(post, data)
    assert_near_oracle(post, data)


def test_nearly_noiseless_data_keep_their_precision():
    data = simulate_small_data(coefficient_sd=1e5)
    assert_near_oracle(fit(HORSESHOE_MODEL, data.X, data.Y), data)


def test_horseshoe_fit_is_equivariant_to_units():
    data = simulate_small_data()
    feature_units = np.geomspace(1e-3, 1e3, data.X.shape[1])
    output_units = np.geomspace(1e-2, 1e2, data.Y.shape[1])
    expected = fit(HORSESHOE_MODEL, data.X, data.Y)
    actual = fit(HORSESHOE_MODEL, (data.X + 5) * feature_units, (data.Y - 3) * output_units)
    assert_allclose(actual.coef * feature_units / output_units[:, None], expected.coef, atol=1e-3)


@pytest.mark.parametrize(("intercept", "shift"), [("none", 0.0), ("coefficient", 5.0)])
def test_selection_without_separate_intercept(model, intercept, shift):
    data = simulate_small_data()
    post = fit(model.replace(intercept=intercept), data.X + 2, data.Y + 2 * data.W.sum(1) + shift)
    expected = np.r_[data.active_mask, [True] * bool(shift)]
    assert_array_equal(post.feature_relevance > 0.5, expected)


@pytest.mark.parametrize("case", ["long", "missing", "bernoulli", "poisson", "unshrunk"])
def test_other_layouts_and_families_rank_active_features_first(model, case):
    data = simulate_small_data(
        coefficient_sd=1.0, row_count=400, feature_count=40, shared_fraction=0.5
    )
    rng = np.random.default_rng(0)
    predictors = data.X @ data.W.T
    task = np.arange(len(data.X)) % len(data.W)
    options, Y, arguments = {
        "long": ({}, data.Y[np.arange(len(task)), task], {"task": task}),
        "missing": ({}, np.where(rng.uniform(size=data.Y.shape) < 0.1, np.nan, data.Y), {}),
        "bernoulli": ({"likelihood": "bernoulli"}, rng.binomial(1, expit(predictors)), {}),
        "poisson": ({"likelihood": "poisson"}, rng.poisson(np.exp(predictors / 2)), {}),
        "unshrunk": ({"unshrunk": [int(data.active_mask.argmax())]}, data.Y, {}),
    }[case]
    post = fit(model.replace(**options), data.X, Y, **arguments)
    relevance = post.feature_relevance
    assert relevance[data.active_mask].min() > max(0.5, relevance[~data.active_mask].max())


def test_posterior_methods_and_storage_with_more_than_500_features(model, tmp_path):
    data = simulate_small_data()
    post = fit(model.replace(rank=1), data.X, data.Y)
    lower, upper = post.predict_interval(data.X_test, level=0.9)
    coverage = ((lower < data.Y_test) & (data.Y_test < upper)).mean()
    assert abs(coverage - 0.9) < 4 * (0.09 / data.Y_test.size) ** 0.5
    assert len(post.summary().coefficients) >= data.W.size
    assert post.to_arviz(num_draws=40).posterior["W"].shape[2:] == data.W.shape
    added = post.add_task("new", data.X_test, data.Y_test[:, 0])
    assert_allclose(added.coef[-1], data.W[0], atol=0.4)  # four standard errors
    assert_recovers_support(post.update(data.X_test, data.Y_test), data)

    post.save(tmp_path / "post.npz")
    loaded = load(tmp_path / "post.npz")
    assert_allclose(loaded.coef_sd, post.coef_sd)
    assert_allclose(loaded.predict_interval(data.X_test, level=0.9), (lower, upper))
    assert_allclose(fit(loaded.model, data.X, data.Y).coef, post.coef, atol=1e-8)


def test_relevance_is_labelled_for_frames():
    data = simulate_small_data(feature_count=5, active_count=2)
    X = pd.DataFrame(data.X, columns=list("abcde"))
    relevance = fit(HORSESHOE_MODEL, X, pd.DataFrame(data.Y)).feature_relevance
    assert list(relevance.index[relevance > 0.5]) == list(X.columns[data.active_mask])


@pytest.mark.parametrize("feature_count", [0, 1])
def test_fit_accepts_at_most_one_feature(model, feature_count):
    data = simulate_small_data()
    post = fit(model, data.X[:, :feature_count], data.Y)
    assert np.isfinite(post.predict(data.X_test[:, :feature_count])).all()


def test_separate_designs_are_rejected_past_limit(model):
    data = simulate_small_data(feature_count=1001, task_count=10)
    with pytest.raises(ValueError, match="10 tasks: 1,001 exceeds the limit of 1,000"):
        fit(model.replace(likelihood="bernoulli"), data.X, data.Y > 0)


def test_horseshoe_is_rejected_as_task_prior():
    with pytest.raises(ValueError, match="task_cov='horseshoe'"):
        GMGIG(task_cov="horseshoe")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gmgig_ppl.ConvergenceWarning")  # the runs are short
@pytest.mark.parametrize(
    ("prior", "method", "options"),
    [
        ("horseshoe", "svi", {"num_steps": 200}),
        ("gig", "gibbs", {"num_chains": 1, "num_warmup": 30, "num_samples": 100}),
        (
            "horseshoe",
            "nuts",
            {"num_chains": 1, "num_warmup": 100, "num_samples": 100},
        ),
    ],
)
def test_engines_select_among_more_than_500_features(prior, method, options):
    data = simulate_small_data()
    post = fit(GMGIG(feature_cov=PRIORS[prior]), data.X, data.Y, method=method, **options)
    assert_recovers_support(post, data)
    assert_near_oracle(post, data)
