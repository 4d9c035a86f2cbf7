"""Accuracy of the default model and its peers on the same splits, as Markdown tables."""

import argparse
import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import gmean
from tqdm import tqdm

from benchmarks import peers, protocols
from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GMGIG, fit

GMGIG_COLUMN = "GMGIG()"
COVERAGE_COLUMN = "90% coverage (target 86 to 94)"
RATIO_COLUMN = "GMGIG() / best peer"
PEER_CODE_HASH = protocols.compute_code_hash("benchmarks/peers.py", "benchmarks/baselines/*.py")
REGRESSION_PEERS = {
    "pooled ridge": peers.predict_pooled_ridge,
    "per-task ridge": peers.predict_per_task_ridge,
    "random intercept": peers.predict_random_intercept,
}


def predict_default_classifier(train, X, task):
    model = GMGIG(likelihood="bernoulli")
    posterior = fit(model, train.X, train.y, task=train.task, progress=False)
    return posterior.predict(X, task=task)


def predict_default_regressor(train, X, task):
    """Return the predictions and their 90% intervals."""
    posterior = fit(GMGIG(), train.X, train.y, task=train.task, progress=False)
    return posterior.predict(X, task=task), posterior.predict_interval(X, task=task, level=0.9)


def predict_splits(name, method, splits):
    return [split.predict(method) for split in tqdm(splits, name, leave=False, disable=None)]


def score_peer(name, method, splits, metric, refresh_cache):
    def compute_score():
        return metric(splits, predict_splits(name, method, splits))

    key = (PEER_CODE_HASH, method.__name__, metric.__name__, splits)
    if refresh_cache:
        return protocols.compute_cached.call(key, compute_score)[0]
    return protocols.compute_cached(key, compute_score)


def score_default_model(splits, metric):
    """Return {column: value} with the metric and, for regression, the interval coverage."""
    if metric is protocols.compute_mean_auc:
        predictions = predict_splits(GMGIG_COLUMN, predict_default_classifier, splits)
        return {GMGIG_COLUMN: metric(splits, predictions)}
    results = predict_splits(GMGIG_COLUMN, predict_default_regressor, splits)
    predictions, intervals = zip(*results, strict=True)
    return {
        GMGIG_COLUMN: metric(splits, predictions),
        COVERAGE_COLUMN: protocols.compute_coverage(splits, intervals),
    }


def compare_methods(cases, methods, metric, *, refresh_cache=False, peers_only=False):
    """Return a table with a row per case, {name: splits}, and a column per method."""
    rows = {}
    for case, splits in cases.items():
        rows[case] = {
            name: score_peer(name, method, splits, metric, refresh_cache)
            for name, method in methods.items()
        }
        if not peers_only:
            rows[case] |= score_default_model(splits, metric)
    return pd.DataFrame(rows).T


def run_landmine_suite(compare):
    cases = {
        f"n = {size}": protocols.make_landmine_splits(size)
        for size in protocols.LANDMINE_TRAINING_SIZES
    }
    methods = {"pooled logistic": peers.predict_pooled_logistic}
    table = compare(cases, methods, protocols.compute_mean_auc)
    return "Landmine: mean AUC in percent (higher is better)", table.assign(target=[75, 76, 78])


def run_school_suite(compare):
    methods = dict(REGRESSION_PEERS)
    if peers.has_r_package("lme4"):
        methods["lme4, five random slopes"] = peers.predict_lme4
    else:
        print("Skipping lme4: no Rscript on PATH can load it.", file=sys.stderr)
    table = compare({"ten splits": protocols.make_school_splits()}, methods, protocols.compute_nmse)
    return "School: nMSE (lower is better)", table.assign(target=0.612)


def run_parkinsons_suite(compare):
    cases = {f"n = {size}": protocols.make_parkinsons_splits(size) for size in (10, 30)}
    table = compare(cases, REGRESSION_PEERS, protocols.compute_nmse)
    table["target (best peer)"] = table[list(REGRESSION_PEERS)].min(axis=1)
    return "Parkinson's: nMSE (lower is better)", table


def run_shared_design_suite(compare):
    methods = {
        "RidgeCV": peers.predict_ridge_cv,
        "MultiTaskElasticNetCV": peers.predict_elastic_net_cv,
    }
    cases = {
        name: protocols.make_shared_design_splits(name)
        for name in protocols.SHARED_DESIGN_TARGET_COUNTS
    }
    table = compare(cases, methods, protocols.compute_arrmse)
    if GMGIG_COLUMN in table:
        ratios = table[GMGIG_COLUMN] / table[list(methods)].min(axis=1)
        table[RATIO_COLUMN] = ratios
        table["target"] = 1.03
        table.loc["geometric mean", RATIO_COLUMN] = gmean(ratios)
        table.loc["geometric mean", "target"] = 0.99
    return "Shared design: aRRMSE (lower is better)", table


SUITES = {
    "landmine": run_landmine_suite,
    "school": run_school_suite,
    "parkinsons": run_parkinsons_suite,
    "one-design": run_shared_design_suite,
}


def format_score(value):
    return "" if np.isnan(value) else f"{value:.{1 if value > 10 else 4}f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--fresh", action="store_true", help="recompute the cached peer scores")
    parser.add_argument("--peers-only", action="store_true", help="omit GMGIG")
    args = parser.parse_args()
    if unknown_suites := set(args.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown_suites)}: choose from {', '.join(SUITES)}")
    compare = partial(compare_methods, refresh_cache=args.fresh, peers_only=args.peers_only)
    for name in args.suites or SUITES:
        title, table = SUITES[name](compare)
        print(f"## {title}\n\n{format_markdown_table(table.map(format_score))}\n", flush=True)


if __name__ == "__main__":
    main()
