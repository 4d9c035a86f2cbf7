"""The families with parameters, and a family per output, through `fit`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

from gmgig_ppl import GMGIG, StudentT, fit, load, resolve
from tests.factor_data import ALL_FAMILIES, TRIALS, draw_responses, simulate_factor_data

ROW_COUNT = 1500


def compute_ordinal_log_likelihood(y, eta, parameters):
    gaps = np.exp(parameters)
    inner = np.r_[0, gaps.cumsum()]
    cutpoints = np.r_[-np.inf, inner - inner.mean(), np.inf]
    index = y.astype(int)
    return np.log(special.expit(cutpoints[index] - eta) - special.expit(cutpoints[index - 1] - eta))


def compute_negative_binomial_log_likelihood(y, eta, parameters):
    dispersion = np.exp(parameters[0])
    return stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * np.exp(eta)))


def compute_student_log_likelihood(y, eta, parameters):
    return stats.t.logpdf(y, np.exp(parameters[0]), eta, np.exp(parameters[1]))


# The likelihood, its site, SciPy's log density, and that function's number of log parameters.
MAXIMUM_LIKELIHOOD_CASES = {
    "ordinal": ("ordinal", "cutpoint_gaps", compute_ordinal_log_likelihood, 2),
    "negative_binomial": (
        "negative_binomial",
        "dispersion",
        compute_negative_binomial_log_likelihood,
        1,
    ),
    "student_t": (StudentT(dof=None), "dof", compute_student_log_likelihood, 2),
}


def maximize_likelihood(compute_log_likelihood, x, y, parameter_count):
    """Return the estimates of (intercept, slope, log parameters), and their standard errors."""

    def compute_loss(values):
        return -compute_log_likelihood(y, values[0] + values[1] * x, values[2:]).sum()

    estimates = optimize.minimize(compute_loss, np.zeros(2 + parameter_count)).x
    steps = 1e-3 * np.eye(len(estimates))
    hessian = [
        [
            sum(s * t * compute_loss(estimates + s * a + t * b) for s in (-1, 1) for t in (-1, 1))
            for a in steps
        ]
        for b in steps
    ]
    return estimates, np.linalg.inv(np.array(hessian) / 4e-6).diagonal() ** 0.5


@pytest.mark.parametrize("layout", ["wide", "long"])
@pytest.mark.parametrize("name", MAXIMUM_LIKELIHOOD_CASES)
def test_large_sample_posterior_matches_maximum_likelihood(name, layout):
    likelihood, site, compute_log_likelihood, parameter_count = MAXIMUM_LIKELIHOOD_CASES[name]
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    y = draw_responses(rng, name, 0.5 + 1.5 * x).astype(float)
    task = np.zeros(ROW_COUNT, int) if layout == "long" else None
    post = fit(GMGIG(likelihood=likelihood), x[:, None], y, task=task, progress=False)

    estimates, errors = maximize_likelihood(compute_log_likelihood, x, y, parameter_count)
    log_draws = np.log(post.draws()[site])
    means = np.r_[post.intercept, post.coef[0], log_draws.mean(0)]
    count = len(means)
    assert post.method == "em"
    assert np.abs((means - estimates[:count]) / errors[:count]).max() < 0.3
    # Without the coupling with the cutpoints, the ordinal slope's ratio is 0.85.
    assert_allclose(post.coef_sd[0, 0], errors[1], rtol=0.05)
    if name != "student_t":  # whose scale is correlated with its dof
        assert_allclose(log_draws.std(0), errors[2:count], rtol=0.1)


@pytest.fixture(scope="module")
def mixed_fit():
    data = simulate_factor_data(ALL_FAMILIES, 300, rank=1)
    names = [f"{family}_output" for family in ALL_FAMILIES]
    X = pd.DataFrame(data.X, columns=["a", "b"])
    Y = pd.DataFrame(data.Y, columns=names).mask(
        np.random.default_rng(0).random(data.Y.shape) < 0.1
    )
    model = GMGIG(likelihood=dict(zip(names, ALL_FAMILIES, strict=True)))
    return model, X, Y, fit(model, X, Y, trials=TRIALS, progress=False)


def test_mixed_fit_is_invariant_to_column_order_and_units(mixed_fit):
    model, X, Y, post = mixed_fit
    changed = Y.iloc[:, ::-1].assign(
        gaussian_output=1e4 * Y["gaussian_output"] + 1e6, ordinal_output=10 * Y["ordinal_output"]
    )
    other = fit(model, X, changed, trials=TRIALS, progress=False)
    coef = other.coef.loc[post.coef.index]
    coef.loc["gaussian_output"] /= 1e4
    assert np.abs((coef - post.coef) / post.coef_sd).to_numpy().max() < 0.05
    assert other.categories == {"ordinal_output": [10, 20, 30, 40]}


def test_list_of_families_equals_dict(mixed_fit):
    _, X, Y, post = mixed_fit
    other = fit(GMGIG(likelihood=ALL_FAMILIES), X, Y, trials=TRIALS, progress=False)
    assert_array_equal(other.coef, post.coef)


def test_saved_mixed_fit_gives_identical_outputs(mixed_fit, tmp_path):
    _, X, Y, post = mixed_fit
    post.save(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz")
    given = Y.iloc[:, :3]
    assert loaded.model.residual_rank == post.model.residual_rank == 1
    assert repr(loaded.model) == repr(post.model)
    assert_array_equal(loaded.residual_correlation, post.residual_correlation)
    assert_array_equal(loaded.draws(8)["Lambda"], post.draws(8)["Lambda"])
    assert_array_equal(*(x.log_density(X, Y, given=given, trials=TRIALS) for x in (loaded, post)))


def test_resolved_model_gives_same_fit(mixed_fit):
    _, X, Y, post = mixed_fit
    assert_array_equal(fit(post.model, X, Y, trials=TRIALS, progress=False).coef, post.coef)


def test_category_probabilities_give_mean_and_density(mixed_fit):
    _, X, Y, post = mixed_fit
    X = X[:20]
    given = Y[:20].drop(columns="ordinal_output")
    probabilities = post.predict_proba(X, given=given, trials=TRIALS)["ordinal_output"]
    assert list(probabilities) == [1, 2, 3, 4]
    assert_allclose(probabilities.sum(axis=1), 1)
    mean = post.predict(X, given=given, trials=TRIALS)["ordinal_output"]
    assert_allclose(probabilities @ np.arange(1, 5), mean)
    responses = pd.DataFrame({"ordinal_output": np.full(20, 3)})
    log_density = post.log_density(X, responses, given=given, trials=TRIALS)
    assert_allclose(np.exp(log_density), probabilities[3], atol=0.01)


def test_prediction_of_one_task_equals_its_column(mixed_fit):
    _, X, Y, post = mixed_fit
    task = np.resize(Y.columns[1:5], 12)
    expected = [
        post.predict(X[:12], trials=TRIALS),
        *post.predict_interval(X[:12].to_numpy(), trials=TRIALS),
    ]
    actual = [
        post.predict(X[:12], task, trials=TRIALS),
        *post.predict_interval(X[:12], task, trials=TRIALS),
    ]
    for values, table in zip(actual, expected, strict=True):
        assert_allclose(values, np.asarray(table)[np.arange(12), np.resize([1, 2, 3, 4], 12)])


@pytest.mark.parametrize(
    ("family", "value"),
    [("bernoulli", 2), ("poisson", -1), ("negative_binomial", 0.5), ("binomial", 9)],
)
def test_invalid_response_error_names_output_row_and_value(mixed_fit, family, value):
    model, X, Y, post = mixed_fit
    Y = Y.copy()
    Y.loc[7, f"{family}_output"] = value
    message = f"has {float(value)} in task '{family}_output', row 7"
    with pytest.raises(ValueError, match=message):
        resolve(model, X, Y, trials=TRIALS)
    with pytest.raises(ValueError, match=message):
        post.predict(X, given=Y, trials=TRIALS)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"likelihood": {"u": "poisson"}}, {}, "no family for the outputs 'v'"),
        ({"likelihood": {"u": "poisson", "w": "poisson"}}, {}, "likelihood names 'w'"),
        ({"likelihood": ["gaussian"] * 3}, {}, "lists 3 families, but Y has 2"),
        ({"likelihood": "binomial"}, {}, "trials= is needed by the binomial"),
        ({"likelihood": "poisson"}, {"trials": 3}, "trials= applies only to the binomial"),
        ({"likelihood": "binomial"}, {"trials": 2.5}, "trials has 2.5 in task 'u', row 0"),
        ({"likelihood": "ordinal"}, {}, "'v' is ordinal, so it needs at least two categories"),
        ({"residual_rank": 3}, {}, "exceeds the number of outputs, 2"),
        ({"residual_rank": 1, "residual_cov": "full"}, {}, "both model the residual correlations"),
    ],
)
def test_fit_rejects_inconsistent_options(options, arguments, message):
    Y = pd.DataFrame({"u": [0, 1, 2, 1], "v": [1, 1, 1, 1]})
    with pytest.raises(ValueError, match=message):
        fit(GMGIG(**options), np.arange(4.0)[:, None], Y, **arguments)


def test_long_form_rejects_several_families_and_row_factors():
    data = (np.arange(4.0)[:, None], np.array([0, 1, 0, 1]))
    with pytest.raises(ValueError, match="likelihood must be one family"):
        fit(GMGIG(likelihood=["poisson", "gaussian"]), *data, task=[0, 0, 1, 1])
    with pytest.raises(ValueError, match="needs several outputs that share their rows"):
        fit(GMGIG(residual_rank=1), *data, task=[0, 0, 1, 1])


@pytest.mark.parametrize("family", ["negative_binomial", "ordinal", "binomial"])
def test_added_group_agrees_with_joint_fit(family):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(12), 60)
    X = rng.normal(size=(len(task), 1))
    y = draw_responses(
        rng, family, rng.normal(size=12)[task] + X[:, 0] * rng.normal(1, 0.4, 12)[task]
    )
    options = {"trials": TRIALS} if family == "binomial" else {}
    model = GMGIG(likelihood=family)
    is_new = task == 11
    joint = fit(model, X, y, task=task, progress=False, **options)
    post = fit(model, X[~is_new], y[~is_new], task=task[~is_new], progress=False, **options)
    post = post.add_task(11, X[is_new], y[is_new], **options)
    assert abs(post.coef[11, 0] - joint.coef[11, 0]) < 0.5 * joint.coef_sd[11, 0]
