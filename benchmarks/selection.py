"""Feature selection by the horseshoe and GIG priors, against `MultiTaskLassoCV` in the same run.

Each data set has 300 rows, 10 tasks and 2,000 correlated features, of which 10 matter by default.
The error is the Frobenius norm of the coefficients' error. The targets are at most half the peer's
error, in less CPU time. The oracle is least squares on the features that matter.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import MultiTaskLassoCV

from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GIG, GMGIG, fit
from tests.sparse_data import DESIGNS, simulate_sparse_data

LEVEL = 0.9
PRIORS = {"horseshoe": "horseshoe", "gig": GIG(1e-6, 0.01, -0.5)}
TARGETS = {"error ratio": 0.5, "squared error ratio": 0.5, "time ratio": 1.0}


def measure_cpu_time(function, *arguments, **options):
    """Return the result of the call, and its CPU seconds."""
    start_time = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start_time


def score_lasso(data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        lasso, seconds = measure_cpu_time(MultiTaskLassoCV().fit, data.X, data.Y)
    return {"lasso error": np.linalg.norm(lasso.coef_ - data.W), "lasso seconds": seconds}


def score_prior(data, prior, method):
    model = GMGIG(feature_cov=PRIORS[prior])
    post, seconds = measure_cpu_time(fit, model, data.X, data.Y, method=method, progress=False)
    is_covered = np.abs(post.coef - data.W) <= ndtri((1 + LEVEL) / 2) * post.coef_sd
    lower, upper = post.predict_interval(data.X_test, level=LEVEL)
    is_selected = post.feature_relevance > 0.5
    return {
        "error": np.linalg.norm(post.coef - data.W),
        "oracle error": data.compute_oracle_error(),
        "seconds": seconds,
        "found": (is_selected & data.active_mask).sum(),
        "false": (is_selected & ~data.active_mask).sum(),
        "active coverage": is_covered[:, data.active_mask].mean(),
        "response coverage": ((lower <= data.Y_test) & (data.Y_test <= upper)).mean(),
    }


def score_data_set(data, options):
    """Return the scores under each prior, with their ratios to those of the peer."""
    peer = {} if options.no_peer else score_lasso(data)
    scores = {prior: score_prior(data, prior, options.method) | peer for prior in options.priors}
    for score in scores.values() if peer else ():
        score["error ratio"] = score["error"] / score["lasso error"]
        score["oracle ratio"] = score["oracle error"] / score["lasso error"]
        score["squared error ratio"] = score["error ratio"] ** 2
        score["time ratio"] = score["seconds"] / score["lasso seconds"]
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--coefficient-sd", type=float, default=1.0)
    parser.add_argument("--active-count", type=int, default=10)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--priors", nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--method", default="em")
    parser.add_argument("--no-peer", action="store_true", help="skip MultiTaskLassoCV")
    options = parser.parse_args()
    rows = {}
    for design in options.designs:
        for seed in options.seeds:
            data = simulate_sparse_data(
                seed, design, options.coefficient_sd, active_count=options.active_count
            )
            for prior, score in score_data_set(data, options).items():
                rows[f"{design}, {prior}", seed] = score
                rounded = {name: round(float(value), 3) for name, value in score.items()}
                print(design, prior, seed, rounded, flush=True)
    means = pd.DataFrame(rows).T.groupby(level=0).mean()
    print(format_markdown_table(means.map("{:.3g}".format)))
    for name, target in {} if options.no_peer else TARGETS.items():
        missed_rows = list(means.index[means[name] > target])
        print(f"{name} at most {target}:", f"missed by {missed_rows}" if missed_rows else "met")


if __name__ == "__main__":
    main()
