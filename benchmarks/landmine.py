"""Table 1 of Yang, Li and Zhang (2013): measured and published AUC on the landmine data."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from benchmarks import protocols
from benchmarks.accuracy import predict_default_classifier
from benchmarks.baselines import matrix_normal, mrce, mtl_c, mtl_f, mtrl, pooled, sbmtl, stl
from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GMGIG, fit

REFERENCE_METHOD = "MTL-GMGIG"
RANK = 7
# {method: {training rows per field: (mean AUC, standard error)}}
PUBLISHED_AUC = {
    "STL": {30: (63.71, 0.91), 40: (66.72, 0.60), 80: (70.67, 0.45)},
    "MTL-C": {30: (64.23, 1.10), 40: (69.39, 0.87), 80: (79.75, 0.95)},
    "MTL-F": {30: (62.77, 0.94), 40: (66.94, 1.11), 80: (70.09, 1.26)},
    "MTL(Ω&Σ)": {30: (65.46, 1.91), 40: (73.66, 1.63), 80: (83.01, 0.61)},
    "MTRL": {30: (78.31, 0.62), 40: (80.64, 0.65), 80: (87.02, 1.00)},
    "MRCE": {30: (75.53, 0.53), 40: (76.86, 0.54), 80: (77.12, 0.83)},
    "SBMTL": {30: (80.28, 0.62), 40: (82.39, 0.61), 80: (85.84, 0.88)},
    "MTL-GIW": {30: (82.36, 0.65), 40: (83.63, 0.64), 80: (85.60, 0.37)},
    "MTL-GMGIG": {30: (84.90, 0.44), 40: (86.94, 0.34), 80: (89.00, 0.45)},
}
BASELINE_CODE_HASH = protocols.compute_code_hash(
    "benchmarks/landmine.py", "benchmarks/baselines/*.py"
)
GMGIG_CODE_HASH = protocols.compute_code_hash(
    "benchmarks/landmine.py", "benchmarks/accuracy.py", "gmgig_ppl/**/*.py"
)


class Method(NamedTuple):
    """`predict(train, X, task)`, and a hash of all the code that its result depends on."""

    predict: Callable
    code_hash: str


def convert_to_paired_rows(train):
    """Reshape n rows per field, sorted by field, to X (n, d, D) and labels Y (n, d) of ±1."""
    d = len(np.unique(train.task))
    D = train.X.shape[1]
    return train.X.reshape(d, -1, D).swapaxes(0, 1), 2.0 * train.y.reshape(d, -1).T - 1


def build_linear_method(fit_paired_rows, code_hash):
    """Build a `Method` from `fit_paired_rows(X, Y)`, whose result has `coef` and `intercept`."""

    def predict(train, X, task):
        model = fit_paired_rows(*convert_to_paired_rows(train))
        task_indices = np.searchsorted(np.unique(train.task), task)
        return np.sum(X * model.coef[task_indices], axis=1) + model.intercept[task_indices]

    return Method(predict, code_hash)


def fit_paper_model(model, X, Y, **options):
    """Fit the paper's 19 × 10 matrix W, whose last column is the intercept."""
    return fit(model.replace(intercept="coefficient"), X, Y, progress=False, **options)


def build_gmgig_method(model, code_hash=GMGIG_CODE_HASH, **options):
    return build_linear_method(partial(fit_paper_model, model, **options), code_hash)


METHODS = {
    "STL": build_linear_method(stl.fit, BASELINE_CODE_HASH),
    "MTL-C": build_linear_method(mtl_c.fit, BASELINE_CODE_HASH),
    "MTL-F": build_linear_method(mtl_f.fit, BASELINE_CODE_HASH),
    "MTL(Ω&Σ)": build_linear_method(matrix_normal.fit, BASELINE_CODE_HASH),
    "MTRL": build_linear_method(mtrl.fit, BASELINE_CODE_HASH),
    "MRCE": build_linear_method(mrce.fit, BASELINE_CODE_HASH),
    "SBMTL": build_linear_method(partial(sbmtl.fit, rank=RANK), BASELINE_CODE_HASH),
    "MTL-GIW": build_gmgig_method(GMGIG.paper_giw(RANK)),
    "MTL-GMGIG": build_gmgig_method(GMGIG.paper(RANK)),
    "Pooled": build_linear_method(pooled.fit, BASELINE_CODE_HASH),
    "Default": Method(predict_default_classifier, GMGIG_CODE_HASH),
}
BASELINE_NAMES = [
    name for name, method in METHODS.items() if method.code_hash == BASELINE_CODE_HASH
]


def standardize_split(split):
    """Standardize the features by the training rows of all fields together."""
    standardize = StandardScaler().fit(split.train.X).transform
    return protocols.Split(*(data._replace(X=standardize(data.X)) for data in split))


def score_method(method, split):
    prediction = split.predict(method.predict)
    return {
        "per-field": protocols.compute_task_auc(split.test, prediction),
        "pooled": 100 * roc_auc_score(split.test.y, prediction),
    }


def measure_auc(
    methods,
    run_count=30,
    training_sizes=protocols.LANDMINE_TRAINING_SIZES,
    *,
    stratified=False,
    standardized=True,
):
    """Return a table of AUCs with columns "per-field" and "pooled", indexed by (method, n, run).

    Args:
        methods: {name: `Method`}. Scores are cached by name, code hash and split, so two settings
            of one method need different names.
        run_count: The number of random splits per training size.
        training_sizes: The numbers n of training rows per field.
        stratified: Whether the training rows preserve each field's fraction of positive labels.
        standardized: Whether to standardize the features.
    """
    splits = {
        size: protocols.make_landmine_splits(size, run_count, stratified=stratified)
        for size in training_sizes
    }
    scores = {}
    progress = tqdm(list(product(methods, training_sizes, range(run_count))), unit="fit")
    for name, size, run in progress:
        progress.set_description(f"{name}, n = {size}", refresh=False)
        method = methods[name]
        split = standardize_split(splits[size][run]) if standardized else splits[size][run]
        key = (name, method.code_hash, split)
        scores[name, size, run] = protocols.compute_cached(
            key, partial(score_method, method, split)
        )
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis(["method", "n", "run"])


def summarize_auc(auc):
    """Format one column of `measure_auc` as "mean (standard error)", by method and n."""
    cells = auc.groupby(["method", "n"], sort=False).agg(
        lambda values: f"{values.mean():.2f} ({values.sem():.2f})"
    )
    return cells.unstack(sort=False)


def compare_with_published(auc):
    columns = {}
    for size, measured in summarize_auc(auc).items():
        columns[f"n = {size}"] = measured
        columns[f"paper, n = {size}"] = [
            "{:.2f} ({:.2f})".format(*PUBLISHED_AUC[name][size]) if name in PUBLISHED_AUC else ""
            for name in measured.index
        ]
    return pd.DataFrame(columns)


def summarize_paired_differences(auc, reference=REFERENCE_METHOD):
    """Summarize each method's AUC minus that of `reference` on the same split."""
    other_auc = auc.drop(reference, level="method")
    reference_auc = auc[reference].reindex(other_auc.index.droplevel("method")).to_numpy()
    return summarize_auc(other_auc - reference_auc).add_prefix("n = ")


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.landmine", description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=30, help="random splits per training size (default: 30)"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write {method: {n: mean AUC in percent}}"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[*METHODS, "baselines"],
        default=METHODS,
        help="(default: all)",
    )
    parser.add_argument(
        "--stratified", action="store_true", help="preserve each field's fraction of mines"
    )
    parser.add_argument("--unscaled", action="store_true", help="do not standardize the features")
    parser.add_argument(
        "--auc", choices=["per-field", "pooled"], default="per-field", help="(default: per-field)"
    )
    args = parser.parse_args(argv)
    if args.runs < 1:
        parser.error(f"--runs must be at least 1, got {args.runs}")
    return args


def main(argv=None):
    args = parse_arguments(argv)
    names = [*args.methods, *(BASELINE_NAMES if "baselines" in args.methods else [])]
    methods = {name: method for name, method in METHODS.items() if name in names}
    scores = measure_auc(
        methods, args.runs, stratified=args.stratified, standardized=not args.unscaled
    )
    auc = scores[args.auc]

    print(f"## AUC in percent, {args.auc}: mean (standard error) of {args.runs} runs\n")
    print(format_markdown_table(compare_with_published(auc)))
    print('\nPooled is one logistic model. Default is GMGIG(likelihood="bernoulli").')
    if REFERENCE_METHOD in methods and len(methods) > 1:
        print(f"\n## Paired differences from {REFERENCE_METHOD}\n")
        print(format_markdown_table(summarize_paired_differences(auc)))
    if args.json:
        means = auc.groupby(["method", "n"], sort=False).mean()
        results = {name: means[name].to_dict() for name in methods}
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
