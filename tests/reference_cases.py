"""Fits that cover every engine, data layout, family and kind of prior, through the public API.

    python -m tests.reference_cases OUTPUT_DIRECTORY [case ...]

writes `<case>.npz`, the saved posterior, and `<case>.expected.npz`, its outputs. The files in
`tests/io/fixtures/version_1` were written by commit 7e0d2c9 and must never be regenerated.
"""

import datetime
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from sklearn.datasets import load_diabetes

from gmgig_ppl import GIG, GMGIG, MGIG, MGIGCholesky, fit, load, resolve

ROW_COUNT = 48
FEATURE_COUNT = 4
TASK_COUNT = 3
IDENTITY = np.eye(TASK_COUNT)

# EM runs to its fixed point, so that its outputs do not depend on the sequence of iterates.
EM = {"method": "em", "tolerance": 1e-12}
SVI = {"method": "svi", "num_steps": 1200}
GIBBS = {"method": "gibbs", "num_chains": 2, "num_samples": 400, "num_warmup": 150}
NUTS = {"method": "nuts", "num_chains": 2, "num_samples": 400, "num_warmup": 200}


def make_arrays(seed, layout="wide", family="gaussian", missing_fraction=0.0, task_count=3):
    """Return the keyword arguments X, Y and, in long form, task."""
    parameter_rng = np.random.default_rng(0)
    W = np.outer(np.linspace(1, -1, task_count), [1.0, -0.5, 0.8, 0.3]) + 0.4
    W += 0.2 * parameter_rng.normal(size=W.shape)
    rng = np.random.default_rng(seed)
    row_count = ROW_COUNT * (task_count // 3 if layout == "long" else 1)
    design_count = task_count if layout == "paired" else 1
    X = rng.normal(size=(row_count, design_count, FEATURE_COUNT)) * [1, 2, 0.5, 1] + 0.5
    task = np.arange(row_count) % task_count
    if layout == "long":
        X += np.linspace(-1, 1, task_count)[task, None, None]
    eta = (X * W).sum(-1) + np.linspace(-1, 1, task_count)
    if family == "bernoulli":
        Y = 1.0 * (rng.logistic(size=eta.shape) < eta)
    elif family == "poisson":
        Y = 1.0 * rng.poisson(np.exp(eta / 4))
    else:
        Y = eta + 0.7 * rng.normal(size=eta.shape) + 0.7 * rng.normal(size=(row_count, 1))
    Y = np.where(rng.random(Y.shape) < missing_fraction, np.nan, Y)
    if layout == "long":
        return {"X": X[:, 0], "Y": Y[np.arange(row_count), task], "task": task}
    return {"X": X if layout == "paired" else X[:, 0], "Y": Y}


def configure_arrays(**options):
    return lambda seed: make_arrays(seed, **options)


def make_diabetes(seed):
    patients = load_diabetes(as_frame=True, scaled=False).data
    patients = patients if seed == 0 else patients.sample(40, random_state=seed)
    return {"X": patients[["age", "sex", "bmi", "bp"]], "Y": patients.loc[:, "s1":"s6"]}


def make_grouped_frame(seed):
    arrays = make_arrays(seed, "long", task_count=9)
    frame = pd.DataFrame(arrays["X"], columns=["age", "dose", "size", "rate"])
    frame["dose"] = frame["dose"].clip(-2, 3)  # a spline does not extrapolate
    frame["site"] = np.array(["north", "south"])[np.arange(len(frame)) % 2]
    frame["weight"] = 1.0 + np.arange(len(frame)) % 4
    frame["group"] = [f"group {task}" for task in arrays["task"]]
    return {"X": frame.assign(y=arrays["Y"])}


def make_many_features(seed):
    arrays = make_arrays(seed)
    X = arrays["X"][:12] @ np.random.default_rng(0).normal(size=(FEATURE_COUNT, 510))
    return {"X": X + np.random.default_rng(seed).normal(size=X.shape), "Y": arrays["Y"][:12]}


def make_counts_with_offset(seed):
    offset = np.linspace(-0.3, 0.3, ROW_COUNT)
    return make_arrays(seed, family="poisson") | {"offset": offset}


def configure_labels(labels):
    def make_labelled_arrays(seed):
        arrays = make_arrays(seed, "long")
        return arrays | {"task": [labels[task] for task in arrays["task"]]}

    return make_labelled_arrays


def make_single_row_task(seed):
    arrays = make_arrays(seed, "long")
    return arrays | {"task": np.r_[0, 1 + np.arange(ROW_COUNT - 1) % 2]}


def sample_scaled_correlation():
    scale = numpyro.sample("scale", dist.HalfNormal(1.0).expand([TASK_COUNT]).to_event(1))
    factor = scale[:, None] * numpyro.sample("correlation", dist.LKJCholesky(TASK_COUNT, 2.0))
    return factor @ factor.T


def build_normal_with_own_scale(eta):
    return dist.Normal(eta, numpyro.sample("noise_scale", dist.HalfNormal(2.0)))


def build_laplace(eta, scale):
    return dist.Laplace(eta, scale)


def configure_priors(**priors):
    return GMGIG(rank=0, shared_mean=False, **priors)


@dataclass(frozen=True)
class Case:
    build_model: Callable[[], GMGIG] = GMGIG
    make_data: Callable[[int], dict] = make_arrays  # a function of the seed
    fit_options: dict = field(default_factory=lambda: EM)
    formula: str | None = None
    save_rows: bool = False
    save_added_task: bool = False
    load_functions: dict = field(default_factory=dict)
    supports_new_tasks: bool = True
    supports_update: bool = True  # after loading

    @property
    def method(self):
        return self.fit_options["method"]


CASES = {
    "readme": Case(make_data=make_diabetes),
    "wide_diagonal": Case(lambda: GMGIG(residual_cov="diagonal", feature_cov="fixed")),
    "wide_tied": Case(lambda: GMGIG(residual_cov="tied", prior_strength=20), save_added_task=True),
    "wide_common": Case(lambda: GMGIG(common=[0], unshrunk=[2], residual_cov="full")),
    "wide_missing": Case(make_data=configure_arrays(missing_fraction=0.15), save_rows=True),
    "wide_mostly_missing": Case(
        lambda: GMGIG(residual_cov="full"), configure_arrays(missing_fraction=0.5), save_rows=True
    ),
    "many_features": Case(make_data=make_many_features, save_rows=True, supports_new_tasks=False),
    "paired": Case(make_data=configure_arrays(layout="paired")),
    "long": Case(make_data=configure_arrays(layout="long", task_count=12), save_added_task=True),
    "long_full_task_cov": Case(lambda: GMGIG(task_cov="full"), configure_arrays(layout="long")),
    "long_formula": Case(
        lambda: GMGIG(rank=1, common=["site"], unshrunk=["rate"], feature_cov="full"),
        make_grouped_frame,
        EM
        | {
            "task": "group",
            "weights": "weight",
            "task_features": pd.DataFrame(
                {"budget": np.arange(9.0) ** 2}, [f"group {task}" for task in range(9)]
            ),
        },
        formula="y ~ scale(age) + bs(dose, df=3) + C(site) + rate",
        save_rows=True,
        save_added_task=True,
    ),
    "date_labels": Case(
        make_data=configure_labels([datetime.date(2020, 1, day) for day in (1, 2, 3)])
    ),
    "datetime_labels": Case(
        make_data=configure_labels([datetime.datetime(2020, 1, 1, hour) for hour in (1, 2, 3)])
    ),
    "tuple_labels": Case(make_data=configure_labels([("a", 1), ("a", 2), ("b", 1)])),
    "single_row_task": Case(make_data=make_single_row_task, supports_update=False),
    "resolved_model": Case(lambda: resolve(GMGIG(), **make_arrays(0), progress=False)),
    "paper": Case(
        lambda: GMGIG.paper(2, sigma=2.0, V0=np.full((3, 2), [0.5, -0.2]), Z0=0.3, kappa1=0.7),
        configure_arrays(layout="paired"),
    ),
    "paper_giw": Case(lambda: GMGIG.paper_giw(1)),
    "giw": Case(GMGIG.giw),
    "fixed_priors": Case(
        lambda: GMGIG(
            rank=2,
            kappa2=[0.5, 2.0],
            task_cov=IDENTITY + 0.3,
            feature_cov=np.array([1.0, 0.5, 2.0, 1.0]),
            residual_cov=1.5,
        )
    ),
    "matrix_priors": Case(
        lambda: configure_priors(
            task_cov=MGIG(IDENTITY, 2 * IDENTITY, -2.0, num_samples=512, seed=3),
            feature_cov=dist.Wishart(7.0, np.eye(FEATURE_COUNT) / 7),
            residual_cov=dist.InverseWishart(5.0, IDENTITY),
        )
    ),
    "inverse_gamma_priors": Case(
        lambda: configure_priors(
            task_cov=dist.InverseGamma(2.0, 1.0),
            feature_cov=dist.InverseGamma(3.0, 2.0).expand([FEATURE_COUNT]).to_event(1),
            residual_cov=dist.InverseGamma(2.0, np.array([1.0, 2.0, 3.0])),
        )
    ),
    "bernoulli_long": Case(
        lambda: GMGIG(likelihood="bernoulli"),
        configure_arrays(layout="long", family="bernoulli", task_count=9),
        save_rows=True,
    ),
    "bernoulli_wide": Case(
        lambda: GMGIG(likelihood="bernoulli", task_cov="full"),
        configure_arrays(family="bernoulli", missing_fraction=0.1),
        save_rows=True,
    ),
    "poisson": Case(
        lambda: GMGIG(likelihood="poisson"), make_counts_with_offset, SVI, save_rows=True
    ),
    "student_t": Case(lambda: GMGIG(likelihood="student_t"), fit_options=SVI, save_rows=True),
    "correlation_priors": Case(
        lambda: configure_priors(
            task_cov=dist.LKJ(TASK_COUNT, 2.0),
            feature_cov=dist.HalfNormal(1.0),
            residual_cov=dist.LKJCholesky(TASK_COUNT, 2.0),
        ),
        fit_options=SVI,
        save_rows=True,
    ),
    "positive_priors": Case(
        lambda: configure_priors(
            task_cov=dist.Gamma(2.0, 2.0),
            feature_cov=dist.LogNormal(0.0, 0.5),
            residual_cov=dist.Exponential(1.0),
        ),
        fit_options=SVI,
        save_rows=True,
    ),
    "gig_priors": Case(
        lambda: configure_priors(
            task_cov=GIG(1.0, 2.0, 0.5),
            feature_cov=dist.HalfCauchy(1.0),
            residual_cov=MGIGCholesky(IDENTITY, 2 * IDENTITY, 3.0),
        ),
        fit_options=SVI,
        save_rows=True,
    ),
    "function_prior": Case(
        lambda: configure_priors(task_cov=sample_scaled_correlation, likelihood=build_laplace),
        fit_options=SVI,
        save_rows=True,
        load_functions={"task_cov": sample_scaled_correlation, "likelihood": build_laplace},
    ),
    "likelihood_site": Case(
        lambda: configure_priors(likelihood=build_normal_with_own_scale),
        fit_options=SVI,
        save_rows=True,
        load_functions={"likelihood": build_normal_with_own_scale},
    ),
    "gibbs_wide": Case(
        lambda: GMGIG(rank=1, residual_cov="full"), fit_options=GIBBS | {"summarize": ["Omega"]}
    ),
    "gibbs_bernoulli": Case(
        lambda: GMGIG(likelihood="bernoulli", rank=0),
        configure_arrays(layout="long", family="bernoulli"),
        GIBBS,
        save_rows=True,
    ),
    "nuts_long": Case(
        lambda: GMGIG(rank=0, common=[1]), configure_arrays(layout="long"), NUTS, save_rows=True
    ),
}


def add_reference_task(case, posterior, label):
    """Return `posterior` with a task learned from 8 new rows."""
    data = case.make_data(2)
    if case.formula:
        return posterior.add_task(label, data["X"][:8], task_features=[10.0])
    X = data["X"][:8]
    y = np.asarray(data["Y"]).reshape(len(data["Y"]), -1)[:8, 0]
    offset = data["offset"][:8] if "offset" in data else None
    return posterior.add_task(label, X[:, 0] if X.ndim == 3 else X, y, offset=offset)


def fit_case(case):
    with jax.enable_x64(True):
        model = case.build_model()
    data = case.make_data(0)
    if case.formula:
        data = {"X": case.formula, "data": data["X"]}
    posterior = fit(model, **data, **case.fit_options, progress=False)
    if case.save_added_task:
        posterior = add_reference_task(case, posterior, "added")
    return posterior


def compute_outputs(case, posterior):
    """Return the arrays that the posterior gives without any further fit."""
    data = case.make_data(1)
    Y = data.pop("Y", None)
    outputs = {
        "coef": posterior.coef,
        "coef_sd": posterior.coef_sd,
        "intercept": posterior.intercept,
        "coefficient_table": posterior.summary().coefficients,
        "task_correlation": posterior.task_correlation,
        "residual_correlation": posterior.residual_correlation,
        "final_elbo": posterior.elbo[-1:],
        "predict": posterior.predict(**data),
        "predict_std": posterior.predict_std(**data, of="mean"),
        "predict_interval": posterior.predict_interval(**data),
        "labels": repr([posterior.tasks, posterior.features]),
        "site_shapes": repr({name: x.shape for name, x in sorted(posterior.draws(4).items())}),
    }
    if np.ndim(Y) == 2:
        Y = np.column_stack([Y, np.full((len(Y), int(case.save_added_task)), np.nan)])
        Y = pd.DataFrame(Y, getattr(data["X"], "index", None), posterior.tasks)
        given = Y.copy()
        given.iloc[:, 0] = np.nan
        outputs["predict_given"] = posterior.predict(**data, given=given)
    outputs["log_density"] = posterior.log_density(**data, Y=Y)
    return {name: np.asarray(value) for name, value in outputs.items()}


def compute_new_task_outputs(case, posterior):
    """Return the predictions for an unknown task, and the coefficients that `add_task` learns."""
    data = case.make_data(1)
    X = data["X"][:, 0] if data["X"].ndim == 3 else data["X"]
    options = {"task": "unknown", "new_tasks": "population", "offset": data.get("offset")}
    extended = add_reference_task(case, posterior, "added after loading")
    outputs = {
        "population_mean": posterior.predict(X, **options),
        "population_std": posterior.predict_std(X, **options, of="mean"),
        "add_task_coef": np.asarray(extended.coef)[-1],
        "add_task_coef_sd": np.asarray(extended.coef_sd)[-1],
    }
    return {name: np.asarray(value) for name, value in outputs.items()}


def can_update(case):
    # In wide form, an added task shares no rows with the others, and `update` raises an error.
    is_long = case.formula is not None or "task" in case.make_data(0)
    return case.supports_update and (is_long or not case.save_added_task)


def compute_update_outputs(case, posterior):
    updated = posterior.update(**case.make_data(3), progress=False)
    return {"update_coef": np.asarray(updated.coef), "update_coef_sd": np.asarray(updated.coef_sd)}


def write_case(name, output_directory):
    case = CASES[name]
    path = output_directory / f"{name}.npz"
    posterior = fit_case(case)
    posterior.save(path, rows=case.save_rows)
    outputs = compute_outputs(case, posterior)
    posterior = load(path, **case.load_functions)
    if case.supports_new_tasks:
        outputs |= compute_new_task_outputs(case, posterior)
    if can_update(case):
        outputs |= compute_update_outputs(case, posterior)
    np.savez_compressed(output_directory / f"{name}.expected.npz", **outputs)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for case_name in sys.argv[2:] or CASES:
        write_case(case_name, Path(sys.argv[1]))
        print(case_name, flush=True)
