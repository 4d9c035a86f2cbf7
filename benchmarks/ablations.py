"""Ablations on the landmine data: one change at a time to the model, engine or protocol."""

import argparse
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from benchmarks import landmine, protocols
from benchmarks.baselines.tuning import LinearModel
from benchmarks.landmine import RANK, REFERENCE_METHOD
from benchmarks.reporting import format_markdown_table
from gmgig_ppl import GMGIG, MGIG, fit

CODE_HASH = landmine.GMGIG_CODE_HASH + protocols.compute_code_hash("benchmarks/ablations.py")
FIELD_COUNT = 19
PAPER_MODEL = GMGIG.paper(RANK)


def fit_published_updates(X, Y, rank=RANK, sigma=10.0, iteration_count=30):
    """Run the updates of the paper's section 3 verbatim, with Ω = I, κ₁ = κ₂ = 1 and ν₂ = d + 1.

    The paper gives only first moments, so each expectation of a product is a product of means. Its
    update of W assumes a shared X, so it is applied to each task's X separately.
    """
    X = np.dstack([X, np.ones_like(Y)])
    N, d, D = X.shape
    Omega_W = np.linalg.inv(np.eye(D) + np.einsum("nti,ntj->tij", X, X) / sigma**2)
    cross = np.einsum("nt,ntj->tj", Y, X) / sigma**2
    identity = np.eye(rank)
    V = np.random.default_rng(0).normal(size=(d, rank))
    Z = np.zeros((rank, D))
    precision = np.eye(d)
    for _ in range(iteration_count):
        W = np.einsum("ti,tij->tj", V @ Z + cross, Omega_W)
        Z = np.linalg.solve(identity + V.T @ precision @ V, V.T @ precision @ W)
        V = W @ Z.T @ np.linalg.inv(identity + Z @ Z.T)
        residuals = (Y - np.einsum("ntj,tj->nt", X, W)) / sigma
        scatter_factor = np.hstack([V, W - V @ Z, residuals.T])
        psi = np.eye(d) + scatter_factor @ scatter_factor.T
        nu = d + 1 - (d + N + D + rank) / 2
        with jax.enable_x64(True):
            Sigma = MGIG(psi, 5 * np.eye(d), nu, estimator="closed_form")
            precision = np.asarray(Sigma.reciprocal_mean)
    return LinearModel(W[:, :-1], W[:, -1])


def sample_lkj_covariance():
    sd = numpyro.sample("scale", dist.HalfNormal(1.0).expand([FIELD_COUNT]).to_event(1))
    scale_tril = sd[:, None] * numpyro.sample("correlation", dist.LKJCholesky(FIELD_COUNT, 1.0))
    return scale_tril @ scale_tril.T


def build_mgig_prior(nu=FIELD_COUNT / 2 + 1, **options):
    return MGIG(np.eye(FIELD_COUNT), 5 * np.eye(FIELD_COUNT), nu, **options)


def build_variant(model_options, **fit_options):
    model = PAPER_MODEL.replace(**model_options)
    return landmine.build_gmgig_method(model, CODE_HASH, **fit_options)


def build_model_variants():
    inverse_wishart = dist.InverseWishart(FIELD_COUNT + 2.0, np.eye(FIELD_COUNT))
    return {
        "No low-rank term": build_variant({"rank": 0}),
        "No residual structure: R = σ²I": build_variant({"residual_cov": PAPER_MODEL.sigma**2}),
        "Inverse Wishart(d + 2, I) prior": build_variant({"task_cov": inverse_wishart}),
        "The updates as printed": landmine.build_linear_method(fit_published_updates, CODE_HASH),
        "ν₂ = d + 1 in the corrected update": build_variant(
            {"task_cov": build_mgig_prior(FIELD_COUNT + 1)}
        ),
        "A free intercept per field": landmine.build_linear_method(
            partial(fit, PAPER_MODEL, progress=False), CODE_HASH
        ),
    }


def build_engine_variants():
    return {
        "LKJ prior, by SVI": build_variant({"task_cov": sample_lkj_covariance}),
        "The pull estimator": build_variant({"task_cov": build_mgig_prior(estimator="pull")}),
        "The push estimator": build_variant({"task_cov": build_mgig_prior(estimator="push")}),
        "SVI": build_variant({}, method="svi"),
        "The exact posterior, by Gibbs": build_variant(
            {}, method="gibbs", num_chains=1, num_warmup=300, num_samples=1000
        ),
    }


def report_variants(variants, run_count):
    """Format each variant's AUC at n = 30, and its paired difference from the paper's model."""
    reference = {REFERENCE_METHOD: landmine.METHODS[REFERENCE_METHOD]}
    scores = [landmine.measure_auc(reference, run_count, [30])]
    failures = []
    for name, method in variants.items():
        try:
            scores.append(landmine.measure_auc({name: method}, run_count, [30]))
        except ValueError as error:
            failures.append(f"\n\n{name} failed: {error}")
    auc = pd.concat(scores)["per-field"]
    table = landmine.summarize_auc(auc).set_axis([f"AUC, {run_count} runs"], axis=1)
    if len(scores) > 1:
        table["paired difference"] = landmine.summarize_paired_differences(auc)["n = 30"]
    return format_markdown_table(table.fillna("")) + "".join(failures)


def report_protocol_variants(run_count):
    """Format the AUC of the paper's model and the logistic baselines under each protocol."""
    methods = {name: landmine.METHODS[name] for name in ("STL", "Pooled", REFERENCE_METHOD)}
    standard_scores = landmine.measure_auc(methods, run_count)
    auc_by_protocol = {
        "standard protocol": standard_scores["per-field"],
        "AUC pooled over fields": standard_scores["pooled"],
        "stratified": landmine.measure_auc(methods, run_count, stratified=True)["per-field"],
        "unscaled": landmine.measure_auc(methods, run_count, standardized=False)["per-field"],
    }
    tables = [
        landmine.summarize_auc(auc).add_suffix(f", {protocol}", axis=0)
        for protocol, auc in auc_by_protocol.items()
    ]
    return format_markdown_table(pd.concat(tables).add_prefix("n = "))


def report_in_sample_auc():
    """Format the in-sample AUC of an unpenalized logistic regression on all rows of each field."""
    data = protocols.read_landmine()
    scores = np.zeros(len(data.y))
    for field in np.unique(data.task):
        mask = data.task == field
        X = scale(data.X[mask])
        model = LogisticRegression(C=1e6, max_iter=1000).fit(X, data.y[mask])
        scores[mask] = model.decision_function(X)
    auc = protocols.compute_task_auc(data, scores)
    return f"In-sample AUC of a logistic regression on all rows of each field: {auc:.1f}"


PARTS = {
    "model": lambda args: report_variants(build_model_variants(), args.runs),
    "engines": lambda args: report_variants(build_engine_variants(), args.costly_runs),
    "protocol": lambda args: f"{report_protocol_variants(args.runs)}\n\n{report_in_sample_auc()}",
}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablations", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    parser.add_argument("--runs", type=int, default=30, help="random splits (default: 30)")
    parser.add_argument(
        "--costly-runs", type=int, default=3, help="random splits for 'engines' (default: 3)"
    )
    args = parser.parse_args(argv)
    if min(args.runs, args.costly_runs) < 2:
        parser.error("--runs and --costly-runs must be at least 2 to estimate a standard error")
    for name in args.parts:
        print(f"## {name.capitalize()}\n\n{PARTS[name](args)}\n", flush=True)


if __name__ == "__main__":
    main()
