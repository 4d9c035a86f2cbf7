"""A demonstration: the paper's toy problem, and the diabetes data fitted by EM and by NUTS."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gmgig_ppl import GMGIG, Posterior, datasets, fit
from gmgig_ppl.data.frames import LabelledArray

FEATURES = ["age", "sex", "bmi", "bp"]
OUTPUT_NAMES = {
    "s1": "cholesterol",
    "s2": "LDL",
    "s3": "HDL",
    "s4": "chol/HDL",
    "s5": "log trig",
    "s6": "glucose",
}


def print_table(title: str, table: LabelledArray) -> None:
    print(f"\n{title}\n{np.round(table, 3)}")  # type: ignore[arg-type]


def run_timed_fit(title: str, run_fit: Callable[[], Posterior]) -> Posterior:
    """Call `run_fit`, and print its duration and its convergence message."""
    start_time = time.perf_counter()
    posterior = run_fit()
    elapsed_seconds = time.perf_counter() - start_time
    print(f"\n{title} ({elapsed_seconds:.1f} s, with compilation): {posterior.diagnostics.message}")
    return posterior


def run_toy_example() -> None:
    toy = datasets.make_toy()
    model = GMGIG.paper(rank=1)
    posterior = run_timed_fit("THE TOY PROBLEM", lambda: fit(model, toy.X, toy.Y, progress=False))
    fitted = np.column_stack([np.asarray(posterior.coef), np.asarray(posterior.intercept)])
    print_table("True coefficients and intercepts", np.column_stack([toy.coef, toy.intercept]))
    print_table("Fitted", fitted)
    print_table("Task correlation", posterior.task_correlation)


def run_diabetes_example() -> None:
    frame = load_diabetes(as_frame=True, scaled=False).data
    outputs = frame[list(OUTPUT_NAMES)].rename(columns=OUTPUT_NAMES)
    X, X_test, Y, Y_test = train_test_split(frame[FEATURES], outputs, random_state=0)

    em = run_timed_fit("SIX BLOOD MEASUREMENTS, BY EM", lambda: fit(GMGIG(), X, Y, progress=False))
    print_table("Coefficients", em.coef)
    print_table("Task correlation", em.task_correlation)
    print_table("Residual correlation", em.residual_correlation)

    nuts = run_timed_fit(
        "THE SAME MODEL, BY NUTS",
        lambda: fit(
            em.model,
            X,
            Y,
            method="nuts",
            num_chains=2,
            num_warmup=200,
            num_samples=400,
            progress=False,
        ),
    )
    print_table("Coefficients", nuts.coef)
    nuts_sd = np.asarray(nuts.coef_sd)
    standardized_error = np.abs(np.asarray(em.coef) - np.asarray(nuts.coef)) / nuts_sd
    sd_ratio = np.asarray(em.coef_sd) / nuts_sd
    print(
        f"\nEM is within {standardized_error.max():.2f} posterior SDs of NUTS, with "
        f"{np.median(sd_ratio):.2f} times its SDs."
    )

    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4), alpha_per_target=True))
    predictions = {
        "training mean": Y.mean(),
        "RidgeCV": ridge.fit(X, Y).predict(X_test),
        "EM": em.predict(X_test),
        "NUTS": nuts.predict(X_test),
    }
    rmse = pd.DataFrame(
        {name: ((Y_test - Y_pred) ** 2).mean() ** 0.5 for name, Y_pred in predictions.items()}
    )
    print_table(f"Root mean squared error on {len(X_test)} held-out patients", rmse)


if __name__ == "__main__":
    run_toy_example()
    run_diabetes_example()
