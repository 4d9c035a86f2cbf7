"""Small problems that cover every data layout, option and kind of prior, and their cached fits."""

from functools import cache
from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl import GMGIG, MGIG, fit, resolve
from tests.oracles.stein import compute_max_stein_z_score

MAX_Z_SCORE = 4.5  # for the largest of about 100 z-scores

N = 60
D = 4
d = 3
_rng = np.random.default_rng(0)
X = _rng.normal(1, 1, (N, D))
_PAIRED_X = _rng.normal(1, 1, (N, d, D))
_W = np.outer([1, -1, 0.5], [0.8, -0.5, 0.3, 0]) + 0.3 * _rng.normal(size=(d, D))
_NOISE = _rng.multivariate_normal(np.zeros(d), 0.4 + 0.6 * np.eye(d), N, method="cholesky")
Y = X @ _W.T + _NOISE + [1, 2, 3]
_PAIRED_Y = (_PAIRED_X * _W).sum(-1) + _NOISE
MISSING_MASK = _rng.random((N, d)) < 0.2
_INCOMPLETE_Y = np.where(MISSING_MASK, np.nan, Y)
_TASK = np.r_[0, np.arange(N - 1) % 2 + 1]  # task 0 has one row
_LONG_Y = Y[np.arange(N), _TASK]
_WEIGHTS = np.r_[1, 0, _rng.uniform(0.3, 2.5, N - 2)]
_OFFSET = _rng.normal(0.5, 0.5, (N, d))
_COUNTS = _rng.poisson(np.exp((X - 1) @ _W.T / 2 + _OFFSET))
_LABELS = _rng.random((N, d)) < 1 / (1 + np.exp(-(X - 1) @ _W.T))
IDENTITY = np.eye(d)
_MINIMAL_MODEL = GMGIG(rank=0, feature_cov="fixed", shared_mean=False, residual_rank=0)


def declare_mgig_with_random_nu():
    nu = numpyro.sample("nu", dist.Normal(-2.0, 2.0))
    return MGIG(IDENTITY, 2 * IDENTITY, nu)


def declare_normal_with_random_scale(eta):
    # The prior median, 6.7, is far from the residual SD of the data, 1.
    return dist.Normal(eta, numpyro.sample("noise_scale", dist.HalfNormal(10.0)))


class Case(NamedTuple):
    model: GMGIG
    X: np.ndarray
    Y: np.ndarray
    model_kwargs: dict = {}
    task_features: np.ndarray | None = None


CASES = {
    # EM supports these.
    "wide": Case(GMGIG(rank=1, residual_cov="full", shared_mean=True, kappa2=1.0), X, Y),
    "tied_missing": Case(
        GMGIG(rank=0, residual_cov="tied", task_cov="full", shared_mean=True), X, _INCOMPLETE_Y
    ),
    "paired_paper": Case(
        GMGIG.paper(rank=1, sigma=1.0, V0=np.array([[0.5], [-0.5], [0]]), Z0=0.3),
        _PAIRED_X,
        _PAIRED_Y,
    ),
    "long": Case(
        GMGIG(rank=1, common=[3], unshrunk=[1], shared_mean=True, feature_cov="full"),
        X,
        _LONG_Y,
        {"task": _TASK, "weights": _WEIGHTS},
        np.array([[0.0], [1.0], [3.0]]),
    ),
    "weighted_missing": Case(
        _MINIMAL_MODEL.replace(residual_cov=dist.InverseWishart(6.0, 3 * IDENTITY), task_cov=0.3),
        X,
        _INCOMPLETE_Y,
        {"weights": _WEIGHTS},
    ),
    "bernoulli": Case(
        GMGIG(likelihood="bernoulli", rank=1, residual_rank=0),
        X,
        np.where(MISSING_MASK, np.nan, _LABELS),
    ),
    # Each of these has a non-conjugate site.
    "lkj_student_t": Case(
        _MINIMAL_MODEL.replace(task_cov=dist.LKJ(d, 2.0), likelihood="student_t"), X, _INCOMPLETE_Y
    ),
    "lkj_feature_cov": Case(_MINIMAL_MODEL.replace(feature_cov=dist.LKJ(D, 2.0)), X, Y),
    "random_nu": Case(
        _MINIMAL_MODEL.replace(task_cov=declare_mgig_with_random_nu, residual_cov="diagonal"), X, Y
    ),
    "poisson": Case(_MINIMAL_MODEL.replace(likelihood="poisson"), X, _COUNTS, {"offset": _OFFSET}),
    "likelihood_site": Case(
        _MINIMAL_MODEL.replace(likelihood=declare_normal_with_random_scale), X, Y
    ),
}
_SAMPLER_OPTIONS = {
    "gibbs": {"num_chains": 2, "num_samples": 2000},
    "nuts": {"num_chains": 2, "num_samples": 1000, "num_warmup": 300},
}


@cache
def resolve_case(name):
    case = CASES[name]
    return resolve(
        case.model,
        case.X,
        case.Y,
        weight_type="frequency",
        task_features=case.task_features,
        progress=False,
        **case.model_kwargs,
    )


@cache
def fit_case(name, method, **options):
    case = CASES[name]
    arguments = case.model_kwargs | _SAMPLER_OPTIONS.get(method, {}) | options
    arguments["weight_type"] = "frequency"
    return fit(resolve_case(name), case.X, case.Y, method=method, progress=False, **arguments)


def sample_case(name, method, **options):
    """Return a sampler's draws (chains, draws, ...) by site."""
    return fit_case(name, method, **options).result.moments.sample(None, 0)


def compute_case_stein_z_score(name, samples):
    """Return the largest z-score of Stein's identities for the posterior of this case."""
    case = CASES[name]
    model_args = (case.X, case.Y)
    return compute_max_stein_z_score(resolve_case(name), model_args, case.model_kwargs, samples)


def compute_max_shift(posterior, reference):
    """Return the largest difference between coefficient means, in posterior SDs of `reference`."""
    return np.abs((posterior.coef - reference.coef) / reference.coef_sd).max()
