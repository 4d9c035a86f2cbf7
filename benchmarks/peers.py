"""Methods from other libraries. Each `predict_*` is `(train, X, task) -> predictions`."""

import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import MultiTaskElasticNetCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.baselines import pooled

RIDGE_PENALTIES = np.logspace(-4, 4, 25)
# Two of the three years, gender, and two of the three verbal-reasoning bands.
SCHOOL_RANDOM_SLOPE_COLUMNS = (1, 2, 6, 8, 9)

LME4_SCRIPT = """
args <- commandArgs(TRUE)
rows <- read.csv(args[1])
library(lme4)
time <- system.time(model <- lmer(as.formula(args[2]), rows[!is.na(rows$y), ]))
cat(time[["elapsed"]], predict(model, rows[is.na(rows$y), ]))
"""


def add_standardization(estimator):
    return make_pipeline(StandardScaler(), estimator)


def predict_pooled_logistic(train, X, task):
    """Fit the Pooled baseline of `benchmarks.landmine` on standardized features."""
    standardize = StandardScaler().fit(train.X).transform
    model = pooled.fit(standardize(train.X)[:, None], 2.0 * train.y[:, None] - 1)
    return model.predict(standardize(X)[:, None])[:, 0]


def predict_pooled_ridge(train, X, task):
    return add_standardization(RidgeCV(RIDGE_PENALTIES)).fit(train.X, train.y).predict(X)


def predict_per_task_ridge(train, X, task):
    # Standardizing per task would amplify the columns that are nearly constant in a small task.
    standardize = StandardScaler().fit(train.X).transform
    prediction = np.empty(len(X))
    for label in np.unique(task):
        task_train = train.select_rows(train.task == label)
        ridge = RidgeCV(RIDGE_PENALTIES).fit(standardize(task_train.X), task_train.y)
        prediction[task == label] = ridge.predict(standardize(X[task == label]))
    return prediction


def predict_random_intercept(train, X, task):
    """Fit common slopes and a Gaussian intercept per task, by REML in statsmodels."""
    from statsmodels.regression.mixed_linear_model import MixedLM

    # MixedLM requires a full-rank design.
    projection = add_standardization(PCA(1 - 1e-10, whiten=True)).fit(train.X)

    def build_design(X):
        return np.c_[np.ones(len(X)), projection.transform(X)]

    model = MixedLM(train.y, build_design(train.X), train.task).fit(method="powell")
    intercepts = {label: effect.item() for label, effect in model.random_effects.items()}
    return model.predict(build_design(X)) + [intercepts[label] for label in task]


@cache
def has_r_package(name):
    """Return True if `Rscript` is on PATH and can load the package."""
    if not shutil.which("Rscript"):
        return False
    command = ["Rscript", "-e", f"library({name})"]
    return subprocess.run(command, capture_output=True).returncode == 0


def predict_lme4(train, X, task):
    return run_lme4(train, X, task)[1]


def run_lme4(train, X, task, random_slope_columns=SCHOOL_RANDOM_SLOPE_COLUMNS):
    """Fit a correlated random intercept and slopes. Return (seconds in `lmer`, predictions)."""
    features = StandardScaler().fit(train.X).transform(np.r_[train.X, X])
    frame = pd.DataFrame(features).add_prefix("x")
    fixed_terms = " + ".join(frame.columns)
    random_terms = " + ".join(["1", *frame.columns[list(random_slope_columns)]])
    # The test rows follow the training rows, and have y = NaN.
    frame = frame.assign(y=pd.Series(train.y), task=np.r_[train.task, task])
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "rows.csv")
        frame.to_csv(csv_path, index=False)
        command = ["Rscript", "-", csv_path, f"y ~ {fixed_terms} + ({random_terms} | task)"]
        result = subprocess.run(command, input=LME4_SCRIPT, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"lme4 failed:\n{result.stderr}")
    seconds, *predictions = map(float, result.stdout.split())
    return seconds, np.array(predictions)


def predict_ridge_cv(train, X, task=None):
    return _predict_shared_design(RidgeCV(RIDGE_PENALTIES, alpha_per_target=True), train, X)


def predict_elastic_net_cv(train, X, task=None):
    # With many features, the smallest penalties reach scikit-learn's default iteration limit.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return _predict_shared_design(MultiTaskElasticNetCV(alphas=20), train, X)


def _predict_shared_design(estimator, train, X):
    model = TransformedTargetRegressor(add_standardization(estimator), transformer=StandardScaler())
    return model.fit(train.X, train.y).predict(X)
