"""Small problems that together use every solver, likelihood term and conjugate prior."""

from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from gmgig_ppl import GMGIG, MGIG, resolve
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.hyperparameters.covariates import build_covariates
from gmgig_ppl.hyperparameters.data_scales import list_data_scales
from gmgig_ppl.hyperparameters.default_priors import initialize_model
from gmgig_ppl.hyperparameters.structures import list_covariance_structures
from gmgig_ppl.inference.em.optimization import EMConfig, fit_em
from gmgig_ppl.inference.problem import InferenceProblem

ROW_COUNT = 24
FEATURE_COUNT = 4
TASK_COUNT = 3

GAUSSIAN_PROBLEMS = [
    "paper",
    "shared_design",
    "few_missing",
    "many_missing",
    "marginalized",
    "long",
]
ALL_PROBLEMS = [*GAUSSIAN_PROBLEMS, "bernoulli"]


class SmallProblem(NamedTuple):
    model: GMGIG  # resolved
    arguments: dict[str, np.ndarray]  # of `fit` and of the model function
    dataset: Dataset


def sample_positive_definite(rng, size):
    factor = rng.normal(size=(size, size + 3))
    return factor @ factor.T / (size + 3)


def simulate_arguments(layout, rng, row_count=ROW_COUNT):
    """Return weighted Gaussian data with a rank-1 signal and correlated residuals."""
    design_shape = (TASK_COUNT, FEATURE_COUNT) if layout == "paired" else (FEATURE_COUNT,)
    X = rng.normal(size=(row_count, *design_shape)) * [1, 2, 0.5, 1] + 1
    W = np.outer([1, -1, 0.5], rng.normal(size=FEATURE_COUNT))
    W += 0.3 * rng.normal(size=W.shape)
    Y = ((X * W).sum(-1) if layout == "paired" else X @ W.T) + [1, 2, 3]
    residual_cov = 0.5 + 0.5 * np.eye(TASK_COUNT)
    Y += rng.multivariate_normal(np.zeros(TASK_COUNT), residual_cov, row_count, method="cholesky")
    arguments = {"X": X, "Y": Y, "weights": rng.uniform(0.5, 2, row_count)}
    if layout == "long":
        task = np.arange(row_count) % TASK_COUNT
        arguments |= {"Y": Y[np.arange(row_count), task], "task": task}
    return arguments


def mask_responses(arguments, missing_fraction, rng):
    Y = arguments["Y"]
    return arguments | {"Y": np.where(rng.random(Y.shape) < missing_fraction, np.nan, Y)}


def binarize_responses(arguments):
    return arguments | {"Y": 1.0 * (arguments["Y"] > np.median(arguments["Y"]))}


def build_dataset(arguments):
    """Return the dataset of these arrays, with indices as its labels."""
    observations = Observations(**arguments)
    is_long = observations.layout == "long"
    task_count = observations.task.max() + 1 if is_long else observations.Y.shape[1]
    features = tuple(range(observations.X.shape[-1]))
    return Dataset.from_observations(observations, tuple(range(task_count)), features)


def build_initial_model(model, dataset, task_features=None):
    """Return the first candidate's specification, and its model with the initial scales."""
    spec = list_covariance_structures(model.spec, dataset)[0]
    scales = list_data_scales(spec, dataset, is_projected=False)[0]
    covariates = build_covariates(spec, dataset, task_features, scales.feature_scale)
    return spec, initialize_model(spec, dataset, scales, covariates, is_projected=False)


def build_initial_problem(model, dataset, task_features=None):
    """Return the first candidate's specification, and its problem with the initial scales."""
    spec, resolved_model = build_initial_model(model, dataset, task_features)
    return spec, InferenceProblem.from_model(resolved_model, dataset)


def _build_model_with_dense_priors(rng):
    return GMGIG(
        rank=2,
        task_cov=MGIG(
            sample_positive_definite(rng, TASK_COUNT),
            sample_positive_definite(rng, TASK_COUNT),
            -4.0,
        ),
        feature_cov=dist.InverseWishart(9.0, 9 * sample_positive_definite(rng, FEATURE_COUNT)),
        residual_cov=dist.InverseWishart(8.0, 8 * sample_positive_definite(rng, TASK_COUNT)),
        kappa1=0.7,
        kappa2=[1.5, 0.5],
        V0=rng.normal(size=(TASK_COUNT, 2)),
        Z0=rng.normal(size=(2, FEATURE_COUNT)),
        shared_mean=True,
    )


@cache
def get_small_problem(name):
    """Return one of `ALL_PROBLEMS`, "inverse_wishart", "zero_latent_means" or "grouped"."""
    rng = np.random.default_rng(0)
    task_features = None
    with jax.enable_x64(True):
        model = _build_model_with_dense_priors(rng)
        inverse_wishart = dist.InverseWishart(7.0, 7 * np.eye(TASK_COUNT))
    match name:
        case "paper":
            model = GMGIG.paper(rank=2, sigma=2.0)
            arguments = simulate_arguments("paired", rng)
        case "shared_design":
            arguments = simulate_arguments("wide", rng)
        case "inverse_wishart":
            model = model.replace(task_cov=inverse_wishart)
            arguments = simulate_arguments("wide", rng)
        case "zero_latent_means":
            model = model.replace(task_cov=inverse_wishart, V0=0.0, Z0=0.0)
            arguments = simulate_arguments("paired", rng)
        case "few_missing":
            model = GMGIG(rank=1, task_cov="full", residual_cov="tied")
            arguments = mask_responses(simulate_arguments("wide", rng), 0.1, rng)
        case "many_missing":
            model = GMGIG(rank=0, residual_cov="full")
            arguments = mask_responses(simulate_arguments("paired", rng), 0.45, rng)
        case "marginalized":
            model = GMGIG(rank=0, residual_cov="full")
            arguments = mask_responses(simulate_arguments("paired", rng), [0.1, 0.6, 0.6], rng)
        case "long":
            model = GMGIG(rank=1, common=[0], unshrunk=[3], feature_cov="full")
            arguments = simulate_arguments("long", rng)
            task_features = np.array([0.0, 1.0, 3.0])
        case "grouped":
            model = GMGIG(rank=1)
            arguments = simulate_arguments("long", rng)
            task_features = np.array([0.0, 1.0, 3.0])
        case "bernoulli":
            model = GMGIG(rank=0, likelihood="bernoulli")
            arguments = binarize_responses(simulate_arguments("long", rng))
    model = resolve(
        model, **arguments, weight_type="frequency", task_features=task_features, progress=False
    )
    return SmallProblem(model, arguments, build_dataset(arguments))


@cache
def get_inference_problem(name):
    model, _, dataset = get_small_problem(name)
    with jax.enable_x64(True):
        return InferenceProblem.from_model(model.to_resolved().copy_for_tracing(), dataset)


@cache
def get_em_result(name, tolerance=EMConfig.tolerance):
    with jax.enable_x64(True):
        return fit_em(get_inference_problem(name), EMConfig(tolerance))
