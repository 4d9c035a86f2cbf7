"""Geweke tests of data augmentation and of the row factors' conditionals, and their selection.

The NumPyro model samples the parameters and the data. The covariances and the families' parameters
are constant, so that each test compiles one sampler only.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers

from gmgig_ppl import GMGIG, backend
from gmgig_ppl.inference import nuts_transition
from gmgig_ppl.inference.eager_fit import fit_em_to_observations
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.likelihoods.base import CoefficientConditional
from gmgig_ppl.inference.likelihoods.gaussian_factors import GaussianFactorLikelihood
from gmgig_ppl.inference.likelihoods.quadrature import QuadratureLikelihood
from gmgig_ppl.inference.likelihoods.row_factors import RowFactorModel
from gmgig_ppl.inference.likelihoods.shared_rows import SharedRowLikelihood
from gmgig_ppl.inference.mcmc import coefficient_samplers as samplers
from gmgig_ppl.inference.mcmc import factor_moves
from gmgig_ppl.inference.mcmc.factor_moves import RowFactors, shift_factors
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.linalg import Dense
from gmgig_ppl.model.numpyro_model import compute_linear_predictor, sample_model
from gmgig_ppl.model.resolved import ResolvedHyperparameters
from tests.oracles.exactness import MAX_Z_SCORE
from tests.oracles.monte_carlo import compute_max_abs

pytestmark = pytest.mark.usefixtures("x64")

N = 8
D = 2
d = 6
CHAIN_COUNT = 600
SWEEP_COUNT = 4
# A prior of τ with lighter tails than the model's, under which Poisson rates stay moderate.
CONCENTRATION = 4.0
RATE = 1.5

_rng = np.random.default_rng(0)
X = _rng.normal(0.5, 0.7, (N, D))
OFFSET = _rng.normal(0, 0.5, (N, d))
TRIALS = _rng.integers(2, 6, (N, d)).astype(float)
MISSING_MASK = np.eye(N, d, -2, dtype=bool)
FAMILIES = ["bernoulli", "binomial", "negative_binomial", "ordinal", "student_t", "gaussian"]


class Case(NamedTuple):
    sampler_type: type
    options: dict
    X: np.ndarray = X
    model_kwargs: dict = {}
    missing_mask: np.ndarray | bool = False


CASES = {
    "mixed": Case(
        samplers.AugmentationSampler,
        {"likelihood": FAMILIES, "residual_rank": 2},
        model_kwargs={"trials": TRIALS, "offset": OFFSET},
        missing_mask=MISSING_MASK,
    ),
    "long": Case(
        samplers.AugmentationSampler,
        {"likelihood": "student_t", "residual_rank": 0, "residual_cov": 0.6, "common": [0]},
        np.tile(X, (2, 1)),
        {"task": np.arange(2 * N) % d, "offset": OFFSET[:, :2].ravel()},
    ),
    "gaussian": Case(
        samplers.GaussianFactorSampler, {"residual_rank": 2, "residual_cov": 0.6, "common": [0]}
    ),
    "poisson": Case(
        samplers.HamiltonianFactorSampler,
        {"likelihood": "poisson", "residual_rank": 1},
        model_kwargs={"offset": OFFSET},
        missing_mask=MISSING_MASK,
    ),
}


def fit_fixed_model(X, Y, options, **model_kwargs):
    """Return a model with constant covariances, its observations and EM's solution."""
    hyperparameters = replace(
        ResolvedHyperparameters.from_sizes(d, D),
        unshrunk_scale=np.ones(D),
        intercept_scale=np.full(d, 0.7),
        effect_variance=np.full(1, 0.5),
        intercept_effect_variance=np.zeros(1),
        effect_units=np.ones(1),
        levels=((0.0, 1.0, 2.0, 3.0),) * d if options.get("likelihood") == FAMILIES else None,
    )
    spec = GMGIG(rank=0, shared_mean=True, task_cov=0.4, feature_cov=0.6, **options).spec
    model = GMGIG.from_spec(spec, hyperparameters)
    model, observations = model.bind_arguments(X, Y, **model_kwargs)
    _, em_result = fit_em_to_observations(model, observations, EMConfig(tolerance=0.1))
    return model, observations, em_result


def replace_outputs(likelihood, Y, observations, design):
    """Return `likelihood` with the responses `Y`, without the constants that no draw depends on."""
    if isinstance(likelihood, GaussianFactorLikelihood):
        y = Y - design.intercept_loc
        joint = replace(likelihood.joint, cross_products=(likelihood.x.T @ y)[None])
        return replace(likelihood, y=y, joint=joint)
    if isinstance(likelihood, QuadratureLikelihood):
        is_used = np.nonzero(likelihood.weights)
        y = jnp.zeros(likelihood.weights.shape)
        y = y.at[is_used].set(Y[observations.task.argsort(kind="stable")])
        return replace(likelihood, tiles=likelihood.tiles._replace(y=y))
    return replace(likelihood, rows=likelihood.rows._replace(y=Y.astype(float)))


@cache
def build_geweke_test(name):
    """Return a function from `controls` to z-scores, which are standard normal for ones."""
    case = CASES[name]
    shape = (len(case.X),) if "task" in case.model_kwargs else (N, d)
    initial_Y = np.random.default_rng(1).integers(0, 2, shape).astype(float)
    if name == "mixed":
        initial_Y[:, FAMILIES.index("ordinal")] = np.arange(N) % 4
    initial_Y = np.where(case.missing_mask, np.nan, initial_Y)
    model, observations, em_result = fit_fixed_model(
        case.X, initial_Y, case.options, **case.model_kwargs
    )
    problem = em_result.problem
    design = problem.design
    prior = em_result.coefficient_prior
    sampler = samplers.select_coefficient_sampler(em_result)
    assert type(sampler) is case.sampler_type
    if isinstance(sampler, samplers.AugmentationSampler):
        sampler = replace(sampler, overrelaxation=np.array(0.5))
    family_sites = model.responses.get_prior_medians()
    complete_rows = observations._replace(Y=np.nan_to_num(initial_Y))

    def sample_remaining_sites(key, sites):
        function = handlers.seed(handlers.substitute(sample_model, sites | family_sites), key)
        trace = handlers.trace(function).get_trace(model, complete_rows, condition=False)
        return {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}

    def assemble_effects(sites):
        shape = (problem.index.effect_count, D + 1)
        indices = np.arange(np.prod(shape)).reshape(shape)
        effects = jnp.zeros(indices.size)
        for site, site_indices in problem.index.extract_effect_sites(indices).items():
            effects = effects.at[site_indices].set(sites[site])
        return effects.reshape(shape)

    def compute_statistics(theta, effects, factors, Y):
        eta = compute_linear_predictor(observations, *design.to_user_coefficients(theta))
        values = [theta[:2], effects.sum()]
        squares = [(theta**2).mean(0), (effects**2).mean()]
        if factors:
            u, loadings, variances = factors
            eta += factors.compute_predictors()
            values += [jnp.log(variances), (X.T @ u @ loadings.T * theta.T[:D]).sum()]
            values += [(u.T @ u * (loadings.T @ loadings)).sum() - (u**2).sum()]
            squares += [(u**2).mean(0), (loadings**2).mean(1), (loadings**2 / variances).mean()]
            squares += [((X.T @ u) ** 2).mean(), (u.mean(0) ** 2).sum(), u.prod(1).mean() ** 2]
        Y = jnp.where(case.missing_mask, 0, Y)
        values += [(jnp.arcsinh(Y) * jnp.tanh(eta)).mean(0), jnp.tanh(eta).mean(0)]
        squares += [((Y - eta) ** 2).mean(0)]
        return jnp.hstack([*map(jnp.ravel, values), jnp.log(jnp.hstack(squares))])

    def run_chain(key, controls):
        """Return the mean of the statistics over the sweeps, minus their initial values."""
        variance_key, prior_key, sweep_key = jax.random.split(key, 3)
        variances = dist.InverseGamma(CONCENTRATION, RATE).sample(
            variance_key, (model.residual_rank,)
        )
        sites = sample_remaining_sites(prior_key, {"Lambda_variance": variances})
        theta = design.from_user_coefficients(sites["W"], sites["mu"])
        state = (theta, assemble_effects(sites), RowFactors.from_sites(sites))
        likelihood = problem.likelihood.with_sites(family_sites)
        if model.residual_rank:
            units = likelihood.factor_model.units * controls["loading_scale"]
            factor_model = replace(likelihood.factor_model, units=units, variance_rate=RATE)
            likelihood = replace(likelihood, factor_model=factor_model)
        if isinstance(likelihood, SharedRowLikelihood):
            weights = likelihood.rows.weights * controls["precision"]
            likelihood = replace(likelihood, rows=likelihood.rows._replace(weights=weights))
        residual_cov = em_result.residual_cov.scale(1 / controls["precision"])
        nuts_state = sampler.init_nuts_state(likelihood, em_result.info.z, state[2])

        def sweep(state, key):
            theta, effects, factors = state
            data_key, step_key = jax.random.split(key)
            sites = problem.index.extract_latent_sites(design, theta, effects)
            Y = sample_remaining_sites(data_key, sites | (factors.to_sites() if factors else {}))[
                "Y"
            ]
            z = prior.compute_z(em_result.prior, em_result.state.V, theta, effects)
            inputs = samplers.SamplerInput(
                replace_outputs(likelihood, Y, observations, design),
                CoefficientConditional(problem.solver_type, prior, residual_cov, theta, z, ()),
                factors,
                nuts_state,
                nuts_transition.NUTSConfig(np.array(0), np.array(0), np.array(0.9)),
            )
            z, factors, *_ = sampler.sample(step_key, inputs)
            state = (prior.compute_theta(z), prior.compute_effects(z), factors)
            return state, compute_statistics(*state, Y)

        _, statistics = jax.lax.scan(sweep, state, jax.random.split(sweep_key, SWEEP_COUNT))
        return statistics.mean(0) - compute_statistics(*state, sites["Y"])

    def run_chains(controls):
        keys = jax.random.split(jax.random.key(0), CHAIN_COUNT)
        concentration = CONCENTRATION * controls["concentration"]
        with mock.patch.object(factor_moves, "VARIANCE_CONCENTRATION", concentration):
            changes = jax.lax.map(lambda key: run_chain(key, controls), keys)
        return changes.mean(0) / changes.std(0) * CHAIN_COUNT**0.5

    return backend.jit(run_chains, skip_optimization=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "control"),
    [
        *((name, control) for name in CASES for control in (None, "precision")),
        ("gaussian", "concentration"),
        ("gaussian", "loading_scale"),
        ("poisson", "loading_scale"),
    ],
)
def test_geweke_test_fails_only_with_negative_control(name, control, monkeypatch):
    monkeypatch.setattr(samplers, "MIN_AUGMENTATION_EFFICIENCY", 0.0)
    controls = {
        key: np.array(1.5 if key == control else 1.0)
        for key in ("precision", "concentration", "loading_scale")
    }
    z_scores = np.asarray(build_geweke_test(name)(controls))
    assert (compute_max_abs(z_scores) > MAX_Z_SCORE) == (control is not None)


@pytest.mark.parametrize("is_paired", [False, True])
def test_shift_keeps_predictors_constant_under_every_kind_of_prior_column(is_paired):
    rng = np.random.default_rng(0)
    deviation_scale = np.column_stack([np.zeros(d), rng.uniform(0.5, 2, (d, 2))])
    P = D + deviation_scale.shape[1]
    transform = WhiteningTransform(
        task_factor=Dense(0.3 + np.eye(d)).cholesky(),
        feature_factor=Dense(0.5 + np.eye(D)).cholesky(),
        deviation_scale=deviation_scale,
        loadings=rng.normal(size=(d, 2)),
        effect_scale=np.array([[0.5], [2.0]]) * np.ones(P),
        intercept_slopes=rng.normal(size=D),
        population_count=1,
    )
    x = rng.normal(size=(N, d, P) if is_paired else (N, P))
    x[..., -1] = 1
    z = rng.normal(size=(d + 2, P))
    factors = RowFactors(rng.normal(size=(N, 2)), rng.normal(size=(d, 2)), np.array([0.5, 2.0]))
    factor_model = RowFactorModel(
        np.ones(N), np.ones(d), variance_rate=RATE, initial_loadings=None, rank=2
    )

    def compute_predictors(z, factors):
        linear = (x.reshape(N, -1, P) * transform.apply(z)).sum(-1)
        return linear + factors.values @ factors.loadings.T

    shift = backend.jit(shift_factors, skip_optimization=True)
    new_z, moved = jax.device_get(shift(jax.random.key(0), factor_model, x, transform, z, factors))
    assert np.abs(transform.apply(new_z - z)).max() > 0.01
    assert np.abs(moved.loadings - factors.loadings).max() > 0.01
    np.testing.assert_allclose(compute_predictors(new_z, moved), compute_predictors(z, factors))


@pytest.mark.parametrize(
    ("likelihood", "mean", "residual_rank", "expected"),
    [
        ("bernoulli", 0.5, 0, samplers.AugmentationSampler),
        ("bernoulli", 0.02, 0, samplers.DirectSampler),
        ("negative_binomial", 1000.0, 0, samplers.DirectSampler),
        ("negative_binomial", 1000.0, 1, samplers.HamiltonianFactorSampler),
        ("poisson", 1.0, 0, samplers.DirectSampler),
    ],
)
def test_rare_events_and_large_counts_take_nuts_step(likelihood, mean, residual_rank, expected):
    rng = np.random.default_rng(0)
    shape = (300, d)
    Y = (
        rng.random(shape) < mean
        if likelihood == "bernoulli"
        else rng.geometric(1 / (1 + mean), shape) - 1
    )
    options = {"likelihood": likelihood, "residual_rank": residual_rank}
    _, _, em_result = fit_fixed_model(rng.normal(size=(len(Y), D)), Y.astype(float), options)
    assert type(samplers.select_coefficient_sampler(em_result)) is expected
