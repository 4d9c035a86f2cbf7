"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.metrics import r2_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gmgig_ppl import GMGIG
from gmgig_ppl.sklearn import GMGIGClassifier, GMGIGRegressor
from tests import sample_data


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.slow
@parametrize_with_checks([GMGIGRegressor(), GMGIGClassifier()])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


def test_regressor_equals_default_fit_after_pickling():
    X, Y = sample_data.make_wide_data()
    posterior = sample_data.get_wide_posterior()
    regressor = pickle.loads(pickle.dumps(GMGIGRegressor().fit(X, Y)))
    mean, sd = regressor.predict(X, return_std=True)
    assert_array_equal(mean, posterior.predict(X))
    assert_array_equal(sd, posterior.predict_std(X))
    assert_allclose(X @ regressor.coef_.T + regressor.intercept_, mean)


def test_regressor_score_uses_only_observed_entries():
    X, Y = sample_data.make_wide_frames(missing_fraction=0.2)
    regressor = GMGIGRegressor().fit(X, Y)
    weights = np.arange(60) % 4
    predicted = regressor.predict(X)
    observed_mask = Y.notna().to_numpy()
    scores = [
        r2_score(
            Y.to_numpy()[row_mask, column],
            predicted[row_mask, column],
            sample_weight=weights[row_mask],
        )
        for column, row_mask in enumerate(observed_mask.T)
    ]
    assert_allclose(regressor.score(X, Y[["c", "a", "b"]], weights), np.mean(scores))
    assert_allclose(regressor.score(X, Y.assign(c=np.nan), weights), np.mean(scores[:2]))


def test_parameters_override_model_options_and_column_names_are_passed():
    X, Y = sample_data.make_wide_frames()
    regressor = GMGIGRegressor(GMGIG(rank=2, common=["rate"]), rank=0).fit(X, Y)
    assert regressor.posterior_.model.rank == 0
    assert regressor.tasks_ == sample_data.TASKS
    assert np.ptp(regressor.coef_[:, 3]) < 1e-12


@pytest.mark.versions
def test_task_is_routed_through_pipeline_and_grid_search(metadata_routing):
    X, y, task = sample_data.make_long_data()
    pipeline = make_pipeline(StandardScaler(), GMGIGRegressor())
    search = GridSearchCV(pipeline, {"gmgigregressor__rank": [0, 1]}, cv=2, error_score="raise")
    best_estimator = search.fit(X, y, task=task).best_estimator_
    assert best_estimator[-1].posterior_.model.rank == search.best_params_["gmgigregressor__rank"]
    assert_allclose(
        search.score(X, y, task=task), r2_score(y, best_estimator.predict(X, task=task))
    )
    # Two tasks have opposite coefficients, so a model that ignores `task` has R² near 0.
    assert search.best_score_ > 0.2


@pytest.mark.slow
def test_cross_validation_is_independent_of_n_jobs(metadata_routing):
    frame = sample_data.make_long_frame().set_axis(np.arange(60)[::-1])
    data = frame[sample_data.FEATURES], frame["y"]
    options = {"params": {"task": frame["group"]}, "cv": KFold(2), "error_score": "raise"}
    scores = [
        cross_validate(GMGIGRegressor(), *data, n_jobs=n_jobs, **options)["test_score"]
        for n_jobs in (1, 2)
    ]
    assert_allclose(*scores)


def test_held_out_task_requires_population_prediction(metadata_routing):
    X, y, task = sample_data.make_long_data()
    X = np.vstack([X, X])
    y = np.r_[y, y]
    task = np.r_[task, np.repeat("d", 60)]
    folds = list(GroupKFold(2).split(X, groups=task == "d"))
    folds = [fold for fold in folds if task[fold[1][0]] == "d"]
    options = {"params": {"task": task}, "cv": folds, "error_score": "raise"}
    with pytest.raises(ValueError, match="Unknown task: 'd'"):
        cross_validate(GMGIGRegressor(), X, y, **options)
    scores = cross_validate(GMGIGRegressor(new_tasks="population"), X, y, **options)["test_score"]
    assert np.isfinite(scores).all()


def test_classifier_accepts_any_two_labels_in_long_layout(metadata_routing):
    X, y, task = sample_data.make_long_data()
    labels = pd.Series(np.where(y > 2, "yes", "no")).where(np.arange(60) > 2)
    pipeline = make_pipeline(StandardScaler(), GMGIGClassifier()).fit(X, labels, task=task)
    probabilities = pipeline.predict_proba(X, task=task)
    predicted = pipeline.predict(X, task=task)
    assert_array_equal(pipeline.classes_[probabilities.argmax(1)], predicted)
    accuracy = pipeline.score(X, labels, task=task)
    assert accuracy == np.mean(predicted[3:] == labels[3:])
    assert accuracy > labels.value_counts(normalize=True).max() + 0.15


def test_classifier_accepts_multilabel_target_with_missing_values():
    X, Y = sample_data.make_wide_data(missing_fraction=0.2)
    Y = np.where(np.isnan(Y), np.nan, Y > 2)
    classifier = GMGIGClassifier().fit(X, Y)
    predicted = classifier.predict(X)
    assert_array_equal(predicted, classifier.predict_proba(X) > 0.5)
    assert classifier.score(X, Y) == np.mean((predicted == Y)[~np.isnan(Y)])


@pytest.mark.parametrize("input_type", ["pandas", "polars", "array"])
def test_task_column_gives_fit_with_task_argument(input_type):
    X, y, task = sample_data.make_long_data()
    frame = pd.DataFrame(X, columns=sample_data.FEATURES, index=np.arange(60)[::-1])
    frame.insert(1, "group", [2**60 + index % 3 for index in range(60)])
    inputs = {
        "pandas": frame,
        "polars": pl.DataFrame(frame.to_dict("list")),
        "array": frame.astype(object).to_numpy(),
    }[input_type]
    regressor = GMGIGRegressor(task_column=1 if input_type == "array" else "group").fit(inputs, y)
    posterior = sample_data.get_long_posterior()
    assert regressor.tasks_ == [2**60, 2**60 + 1, 2**60 + 2]
    assert regressor.n_features_in_ == 5
    mean, sd = regressor.predict(inputs, return_std=True)
    assert_allclose(mean, posterior.predict(X, task))
    assert_allclose(sd, posterior.predict_std(X, task))
    with pytest.raises(ValueError, match="task must be None"):
        regressor.predict(inputs, task=task)


def test_task_column_supports_named_scorers_and_pipelines():
    frame = sample_data.make_long_frame()
    y = frame.pop("y")
    scaler = make_column_transformer(
        (StandardScaler(), sample_data.FEATURES),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    pipeline = make_pipeline(scaler, GMGIGRegressor(task_column="group"))
    with pytest.raises(ValueError, match="set_output"):
        pipeline.fit(frame, y)
    pipeline.set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"gmgigregressor__rank": [0, 1]}, cv=2, scoring="r2")
    assert search.fit(frame, y).best_score_ > 0.2
    assert r2_score(y, cross_val_predict(pipeline, frame, y, cv=2)) > 0.2
    classifier = GMGIGClassifier(task_column="group")
    assert cross_validate(classifier, frame, y > 2, scoring="roc_auc")["test_score"].mean() > 0.7


@pytest.mark.versions
@pytest.mark.parametrize("routing", [False, True])
def test_search_whose_scorer_lacks_task_labels_fails(routing):
    X, y, task = sample_data.make_long_data()
    search = GridSearchCV(GMGIGRegressor(), {"rank": [0, 1]}, cv=2, scoring="r2")
    with sklearn.config_context(enable_metadata_routing=routing):
        with pytest.raises(UserWarning, match="task_column"):
            search.fit(X, y, task=task)
        with pytest.raises(ValueError, match="task_column"):
            search.set_params(error_score="raise").fit(X, y, task=task)


@pytest.mark.versions
@pytest.mark.parametrize("label_count", [2, 3])
def test_scorers_accept_any_number_of_label_columns(label_count):
    X, Y = sample_data.make_wide_data()
    Y = (Y[:, :label_count] > 2).astype(int)
    classifier = GMGIGClassifier().fit(X, Y)
    probabilities = classifier.predict_proba(X)
    expected = {
        "roc_auc": metrics.roc_auc_score(Y, probabilities),
        "average_precision": metrics.average_precision_score(Y, probabilities),
        "f1_macro": metrics.f1_score(Y, probabilities > 0.5, average="macro"),
    }
    assert {name: metrics.get_scorer(name)(classifier, X, Y) for name in expected} == expected
    assert cross_val_predict(classifier, X, Y, cv=2, method="predict_proba").shape == Y.shape


def test_fractional_sample_weight_is_precision():
    X, Y = sample_data.make_wide_data()
    weights = np.linspace(0.001, 0.01, 60)
    expected = sample_data.fit_default(X, Y, weights=weights, weight_type="precision")
    assert_array_equal(GMGIGRegressor().fit(X, Y, sample_weight=weights).coef_, expected.coef)


def make_correlated_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 2))
    eta = X[:, :1] + 3 * rng.normal(size=(240, 1))
    return X, (eta + rng.logistic(size=(240, 4)) > 0).astype(float)


def test_classifier_uses_row_factors_to_condition_on_other_labels():
    X, Y = make_correlated_labels()
    given = pd.DataFrame(Y[160:], index=np.arange(80)[::-1]).copy()
    given[0] = np.nan
    losses = {}
    for residual_rank in (None, 0):
        classifier = GMGIGClassifier(residual_rank=residual_rank).fit(X[:160], Y[:160])
        assert (classifier.posterior_.model.residual_rank > 0) == (residual_rank is None)
        probabilities = classifier.predict_proba(X[160:], given=given)
        assert_array_equal(classifier.predict(X[160:], given=given)[:, 1:], Y[160:, 1:])
        losses[residual_rank] = metrics.log_loss(Y[160:, 0], probabilities[:, 0])
    assert losses[None] < losses[0] - 0.1
    with pytest.raises(ValueError, match="multilabel"):
        GMGIGClassifier().fit(X, Y[:, 0]).predict(X, given=Y[:, 0])


def test_regressor_conditions_mean_and_sd_on_given_entries():
    X, Y = sample_data.make_wide_data()
    given = np.where([True, True, False], Y, np.nan)
    mean, sd = GMGIGRegressor().fit(X, Y).predict(X, return_std=True, given=given)
    assert_array_equal(mean, sample_data.get_wide_posterior().predict(X, given=given))
    assert_array_equal(sd, sample_data.get_wide_posterior().predict_std(X, given=given))


def test_regressor_accepts_ordered_categories_and_routes_trials(metadata_routing):
    X, Y = make_correlated_labels()
    codes = Y[:, :2].sum(1).astype(int)
    grade = pd.Categorical.from_codes(codes, ["low", "medium", "high"], ordered=True)
    y = pd.DataFrame({"grade": grade, "hits": Y[:, 2:].sum(1)}, index=np.arange(240)[::-1])
    trials = pd.Series(2, y.index)
    model = GMGIG(likelihood={"grade": "ordinal", "hits": "binomial"}, residual_rank=0, rank=0)
    pipeline = make_pipeline(StandardScaler(), GMGIGRegressor(model)).fit(X, y, trials=trials)
    assert pipeline[-1].posterior_.categories == {"grade": ["low", "medium", "high"]}
    expected = r2_score(np.c_[codes, y["hits"]], pipeline.predict(X, trials=2))
    assert expected > 0.02
    assert_allclose(pipeline.score(X, y[["hits", "grade"]], trials=trials), expected)
