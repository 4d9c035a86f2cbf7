"""The data sets, splits and metrics shared by the benchmarks, and a disk cache for scores.

Data files are read from the directory `GMGIG_DATA`. A *method* is a function
`(train, X, task) -> predictions`, so it has no access to the test targets. A *metric* is a function
`(splits, predictions) -> float`, with one array of predictions per split.
"""

import os
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from gmgig_ppl.datasets import load_landmine

REPOSITORY_ROOT = Path(__file__).parents[1]
LANDMINE_TRAINING_SIZES = (30, 40, 80)
# The number of trailing target columns in each data set whose tasks share one design matrix.
SHARED_DESIGN_TARGET_COUNTS = {
    "andro": 6,
    "atp1d": 6,
    "enb": 2,
    "jura": 3,
    "oes10": 16,
    "slump": 3,
    "wq": 14,
    "yeast": 18,
    "mice": 83,
    "computer": 190,
    "tecator": 3,
}


class Observations(NamedTuple):
    """`X` (N, D), with `y` (N,) and `task` (N,) in long form, or `y` (N, d) for a shared design."""

    X: np.ndarray
    y: np.ndarray
    task: np.ndarray | None = None

    def select_rows(self, index):
        return Observations(*(None if array is None else array[index] for array in self))


class Split(NamedTuple):
    train: Observations
    test: Observations

    def predict(self, method):
        return method(self.train, self.test.X, self.test.task)


def read_table(name):
    data_directory = os.environ.get("GMGIG_DATA")
    if not data_directory:
        raise FileNotFoundError(f"Set GMGIG_DATA to the directory that contains {name}.csv.gz.")
    return pd.read_csv(Path(data_directory, f"{name}.csv.gz"))


def read_long_form(name, target, excluded_columns=()):
    table = read_table(name)
    X = table.drop(columns=["task", target, *excluded_columns])
    return Observations(X.to_numpy(float), table[target].to_numpy(float), table["task"].to_numpy())


def read_shared_design(name):
    values = read_table(name).to_numpy(float)
    return Observations(*np.hsplit(values, [-SHARED_DESIGN_TARGET_COUNTS[name]]))


def read_landmine():
    return Observations(*load_landmine())


def split_within_tasks(data, training_size, seed, *, stratified=False):
    """Train on `training_size` random rows per task, sorted by task, and test on the other rows.

    With `stratified=True`, a task's training rows have its fraction of positive labels, and at
    least one positive label.
    """
    rng = np.random.default_rng(seed)
    train_indices = []
    for task in np.unique(data.task):
        indices = rng.permutation(np.flatnonzero(data.task == task))
        if stratified:
            is_positive = data.y[indices] == 1
            positive_count = max(1, round(training_size * is_positive.mean()))
            positives = indices[is_positive][:positive_count]
            negatives = indices[~is_positive][: training_size - positive_count]
            # Without this shuffle, all tasks would have their positives in the same paired rows.
            indices = rng.permutation(np.r_[positives, negatives])
        train_indices.extend(indices[:training_size])
    test_indices = np.setdiff1d(np.arange(len(data.y)), train_indices)
    return Split(data.select_rows(train_indices), data.select_rows(test_indices))


def make_landmine_splits(training_size, run_count=30, *, stratified=False):
    data = read_landmine()
    return [
        split_within_tasks(data, training_size, seed, stratified=stratified)
        for seed in range(run_count)
    ]


def make_parkinsons_splits(training_size):
    data = read_long_form("parkinsons", "total_UPDRS", excluded_columns=["motor_UPDRS"])
    return [split_within_tasks(data, training_size, seed) for seed in range(10)]


def make_school_splits():
    data = read_long_form("school", "score")
    train_masks = read_table("school_splits").drop(columns="task").to_numpy(bool).T
    return [Split(data.select_rows(mask), data.select_rows(~mask)) for mask in train_masks]


def make_shared_design_splits(name):
    data = read_shared_design(name)
    folds = KFold(5, shuffle=True, random_state=0).split(data.X)
    return [Split(data.select_rows(train), data.select_rows(test)) for train, test in folds]


def compute_task_auc(test, prediction):
    """Return the AUC within each task, averaged over tasks, in percent."""
    task_masks = [test.task == task for task in np.unique(test.task)]
    return 100 * np.mean([roc_auc_score(test.y[mask], prediction[mask]) for mask in task_masks])


def compute_mean_auc(splits, predictions):
    """Return `compute_task_auc` averaged over splits."""
    pairs = zip(splits, predictions, strict=True)
    return np.mean([compute_task_auc(split.test, prediction) for split, prediction in pairs])


def compute_nmse(splits, predictions):
    """Return the test MSE divided by the test variance, averaged over splits."""
    errors = [
        np.mean((split.test.y - prediction) ** 2) / split.test.y.var()
        for split, prediction in zip(splits, predictions, strict=True)
    ]
    return np.mean(errors)


def compute_arrmse(splits, predictions):
    """Return the test RMSE relative to that of the training mean, averaged over varying targets."""
    y = np.concatenate([split.test.y for split in splits])
    errors = y - np.concatenate(predictions)
    baseline_errors = np.concatenate([split.test.y - split.train.y.mean(0) for split in splits])
    is_varying = np.ptp(y, axis=0) > 0
    error_norms = np.linalg.norm(errors, axis=0)[is_varying]
    return np.mean(error_norms / np.linalg.norm(baseline_errors, axis=0)[is_varying])


def compute_coverage(splits, intervals):
    """Return the percentage of test values of varying targets inside their (lower, upper)."""
    y = np.concatenate([split.test.y for split in splits])
    lower, upper = np.concatenate(intervals, axis=1)
    is_varying = np.ptp(y, axis=0) > 0
    return 100 * ((lower <= y) & (y <= upper))[..., is_varying].mean()


def compute_code_hash(*patterns):
    """Hash this file, the files matching the glob `patterns`, and the library versions."""
    paths = [Path(__file__)]
    for pattern in patterns:
        paths.extend(sorted(REPOSITORY_ROOT.glob(pattern)))
    sources = [path.read_text("utf-8") for path in paths]
    versions = [version(name) for name in ("numpy", "scipy", "scikit-learn", "jax", "numpyro")]
    return joblib.hash([sources, versions])


@joblib.Memory(REPOSITORY_ROOT / "benchmarks" / "results", verbose=0).cache(ignore=["compute"])
def compute_cached(key, compute):
    """Return `compute()`, cached on disk. `key` must include the data and a `compute_code_hash`."""
    return compute()
