"""Geweke's joint-distribution test and simulation-based calibration of the Gibbs sampler.

The NumPyro model samples the parameters and the data, independently of the sampler's conditionals.
Each test returns z-scores, which are standard normal if the sampler is exact. In the negative
control, `extra_dof=True`, the conditional of each multiplier has one extra degree of freedom, or
that of Σ if the model has no multiplier.

Everything here needs `jax.enable_x64`.
"""

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from gmgig_ppl import GIG, GMGIG, MGIG, backend
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.task_covariates import TaskCovariates
from gmgig_ppl.inference.em.optimization import fit_em
from gmgig_ppl.inference.mcmc.chains import advance_chains
from gmgig_ppl.inference.mcmc.engine import SAMPLER_EM_CONFIG
from gmgig_ppl.inference.mcmc.gibbs import GibbsKernel
from gmgig_ppl.inference.mcmc.hyperparameter_moves import PriorVariables
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.linalg import Dense, Diagonal
from gmgig_ppl.model.covariance_priors import (
    BetaPrimePrior,
    FixedCovariance,
    HorseshoePrior,
    InverseWishartPrior,
    MGIGPrior,
)
from gmgig_ppl.model.hyperpriors import ScalePrior, SlopePrior
from gmgig_ppl.model.resolved import ResolvedHyperparameters
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS

MAX_Z_SCORE = 4.0

N = 4
D = 3
d = 4

# The calibration ranks each true value among `_RANK_COUNT - 1` posterior draws.
_RANK_COUNT = 10
_WARMUP_DRAW_COUNT = 4
_THINNING = 8


class Problem(NamedTuple):
    model: GMGIG
    X: np.ndarray
    task: np.ndarray | None = None  # of each row, in long form
    missing_mask: np.ndarray | bool = False  # True in the cells of Y that are not observed


def _build_inverse_wishart(size):
    return dist.InverseWishart(size + 3.0, 3 * np.eye(size))


def _build_inverse_gamma():
    return dist.InverseGamma(3.0, 2.0)


def _build_scale_priors(**shapes):
    """Return a light-tailed prior for the multiplier of each named site, with the given shape."""
    return {
        f"{site}_multiplier": ScalePrior.from_mode(3.0, 2.5, np.full(shape, 0.8))
        for site, shape in shapes.items()
    }


def _build_model(has_covariate=False, hyperpriors=None, is_grouped=False, **options):
    """Return a resolved model with a shared mean, in which every prior has a small variance."""
    covariates = TaskCovariates.empty(d, D)
    if has_covariate:
        covariates = TaskCovariates.from_task_features(
            np.arange(d)[:, None], ("u",), np.zeros((d, D)), np.eye(D), 0
        )
    effect_count = 2 if has_covariate else 1
    hyperparameters = replace(
        ResolvedHyperparameters.from_sizes(d, D),
        unshrunk_scale=np.array([8.0, 10.0, 14.0]) if is_grouped else np.ones(D),
        intercept_scale=np.ones(d),
        covariates=covariates,
        effect_variance=np.full(effect_count, 0.5),
        intercept_effect_variance=np.full(effect_count, 0.5 if has_covariate else 0.0),
        effect_units=np.ones(effect_count),
        has_population_prior=is_grouped,
        hyperpriors=hyperpriors or {},
    )
    defaults = {
        "rank": 1,
        "residual_rank": 0,
        "kappa2": 0.5,
        "task_cov": _build_inverse_gamma(),
        "feature_cov": _build_inverse_gamma(),
    }
    return GMGIG.from_spec(GMGIG(**defaults | options).spec, hyperparameters)


def _build_grouped_model():
    """Return a model with every site that the default model of groups can have."""
    hyperpriors = _build_scale_priors(Sigma=(), R=(), m=(), B=1, Z=1, mu=(), mu_effects=1)
    hyperpriors["mu_slopes"] = SlopePrior(np.array([0.3, 0.5, 0.4]), np.array([0.2, -0.1, 0.0]))
    task_prior = InverseWishartPrior(Diagonal(np.full(d, 0.7)), np.array(6.0), is_learned=True)
    feature_center = Diagonal(np.array([0.5, 1.0, 1.5]))
    return _build_model(
        has_covariate=True,
        hyperpriors=hyperpriors,
        is_grouped=True,
        task_cov=task_prior,
        feature_cov=BetaPrimePrior(feature_center, np.array(3.0), np.array(4.0), is_learned=True),
        residual_cov=task_prior,
    )


def _build_tied_model_with_multipliers():
    """Return a model in which the transfer between Σ and Ω also changes σ² and Var(m) / Ω."""
    return _build_model(
        hyperpriors=_build_scale_priors(Sigma=(), R=(), m=(), Z=1),
        task_cov=InverseWishartPrior(Dense(0.5 * np.eye(d)), np.array(d + 4.0), is_learned=True),
        feature_cov=InverseWishartPrior(Diagonal(np.ones(D)), np.array(6.0), is_learned=True),
        sigma=2.0,
    )


def _build_fixed_model_with_multipliers():
    """Return a model in which Σ, Ω and R are multiples of constants, and V₀ and Z₀ are not 0."""
    task_prior = FixedCovariance(Diagonal(np.full(d, 0.7)), is_learned=True)
    return _build_model(
        has_covariate=True,
        hyperpriors=_build_scale_priors(Sigma=(), Omega=(), R=(), m=(), B=1, Z=1),
        task_cov=task_prior,
        feature_cov=FixedCovariance(Diagonal(np.ones(D)), is_learned=True),
        sigma=2.0,
        V0=0.5,
        Z0=-0.5,
    )


def build_problems():
    """Return each `Problem` by name."""
    rng = np.random.default_rng(0)
    X = rng.normal(0.5, 0.5, (N, D))
    long_X = rng.normal(0.5, 0.5, (7, D))
    paired_X = rng.normal(0.5, 0.5, (N, d, D))
    tied_model = _build_model(
        task_cov=_build_inverse_wishart(d), feature_cov=_build_inverse_wishart(D), sigma=2.0
    )
    long_model = _build_model(
        has_covariate=True, common=[0], unshrunk=[2], residual_cov=_build_inverse_gamma()
    )
    mgig_model = _build_model(
        task_cov=MGIG(np.eye(d), 5 * np.eye(d), 1.0), sigma=2.0, V0=0.5, Z0=-0.5
    )
    wishart_model = _build_model(
        residual_cov=_build_inverse_wishart(d), feature_cov=dist.Wishart(6.0, np.eye(D) / 6)
    )
    horseshoe_model = _build_model(
        feature_cov=HorseshoePrior.from_center(np.array([0.1, 0.3, 1.0])),
        residual_cov=_build_inverse_wishart(d),
        Z0=-0.5,
    )
    gig_model = _build_model(
        has_covariate=True,
        common=[0],
        feature_cov=GIG(0.2, 0.3, -0.4),
        residual_cov=_build_inverse_gamma(),
    )
    task = np.array([0, 1, 1, 2, 2, 3, 3])
    return {
        "tied": Problem(tied_model, X),
        "long": Problem(long_model, long_X, task),
        "paired_mgig": Problem(mgig_model, paired_X),
        "missing_wishart": Problem(wishart_model, X, missing_mask=np.tri(N, d, -1, dtype=bool)),
        "bernoulli": Problem(_build_model(likelihood="bernoulli"), X),
        "horseshoe": Problem(horseshoe_model, X),
        "long_gig": Problem(gig_model, long_X, task),
        "grouped": Problem(_build_grouped_model(), long_X, task),
        "tied_multipliers": Problem(_build_tied_model_with_multipliers(), X),
        "fixed_multipliers": Problem(_build_fixed_model_with_multipliers(), X),
    }


class Experiment:
    """Samples from one problem's joint prior, and its Gibbs kernel for any Y."""

    def __init__(self, problem_name, prior_sample_count):
        self.model, self.X, self.task, self.missing_mask = build_problems()[problem_name]
        self.sample_remaining_sites = backend.jit(self._sample_remaining_sites)
        keys = jax.random.split(jax.random.PRNGKey(0), prior_sample_count)
        sample_prior = backend.jit(jax.vmap(self._sample_remaining_sites))
        self.prior_samples = jax.device_get(sample_prior(keys, {}))

        model, dataset = self._bind_outputs(self.prior_samples["Y"][-1])
        self.em_result = fit_em(InferenceProblem.from_model(model, dataset), SAMPLER_EM_CONFIG)
        self.kernel = GibbsKernel.from_em_result(model, dataset, self.em_result, num_warmup=0)

    def _sample_remaining_sites(self, key, sites):
        """Return `sites`, and a sample of every other site given them."""
        model = handlers.seed(handlers.substitute(self.model, sites), key)
        trace = handlers.trace(model).get_trace(self.X, task=self.task)
        sites = {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}
        return sites | {"Y": sites["Y"] + np.where(self.missing_mask, np.nan, 0)}

    def _bind_outputs(self, Y):
        """Return the resolved model and the data set with the outputs `Y`."""
        model, observations = self.model.bind_arguments(self.X, Y, self.task)
        labels = model.hyperparameters
        return model, Dataset.from_observations(observations, labels.tasks, labels.features)

    def init_chain(self, sample_index, key):
        """Return the chain state that equals one of the prior samples."""
        sites = {name: values[sample_index] for name, values in self.prior_samples.items()}
        state = self.kernel.init(self.em_result, key)
        problem = self.kernel.problem
        design = problem.design
        intercept = sites["mu"] + sites["W"] @ design.feature_mean - design.intercept_loc
        hyperparameters = {name: sites[name] for name in problem.prior.hyperpriors}
        covariances = {
            site: prior.reference.from_array(sites[site]) if site in sites else prior.reference
            for site, prior in problem.prior.with_hyperparameters(
                hyperparameters
            ).covariances.items()
        }
        return state._replace(
            variables=PriorVariables(hyperparameters, covariances, sites["V"]),
            theta=np.column_stack([sites["W"][:, design.feature_order], intercept]),
            effects=problem.index.assemble_effects(sites),
        )

    def advance_chain(self, state, Y, draw_count, thinning, extra_dof):
        """Return the chain's next state given `Y`, and its draws (draw_count, ...) by site."""
        problem = self.kernel.problem
        problem = replace(
            problem,
            likelihood=InferenceProblem.from_model(*self._bind_outputs(Y)).likelihood,
            prior=_add_degree_of_freedom(problem.prior) if extra_dof else problem.prior,
        )
        kernel = replace(self.kernel, problem=problem)
        state, buffers = advance_chains(
            False, kernel, state, np.array(draw_count), np.array(thinning)
        )
        sites = {name: np.asarray(buffer)[0, :draw_count] for name, buffer in buffers.sites.items()}
        sites["W"], sites["mu"] = problem.design.to_user_coefficients(sites.pop("theta"))
        return state, sites

    def compute_statistics(self, sites, Y):
        """Return the test statistics, (draws, statistics).

        They are the log residual sum of squares, one entry and the log magnitude of each site, and
        the product of the logs of each pair of multipliers.
        """
        X = self.X if self.X.ndim == 3 else np.repeat(self.X[:, None], d, 1)
        eta = np.einsum("stj,ntj->snt", sites["W"], X) + sites["mu"][:, None]
        if self.task is not None:
            eta = eta[:, np.arange(len(X)), self.task]
        draw_count = len(eta)
        columns = [np.log(np.nansum((Y - eta).reshape(draw_count, -1) ** 2, 1))]
        for name in sorted(sites.keys() - {"Y"}):
            entries = sites[name].reshape(draw_count, -1)
            columns.append(np.arcsinh(entries[:, min(1, entries.shape[1] - 1)]))
            if name in COVARIANCE_OPTIONS and sites[name].ndim == 3:
                columns.append(np.linalg.slogdet(sites[name])[1])
            else:
                columns.append(np.log(np.abs(entries)).mean(1))
        log_multipliers = [
            np.log(sites[name]).reshape(draw_count, -1).mean(1)
            for name in sorted(sites)
            if name.endswith("_multiplier")
        ]
        columns += [x * y for x, y in combinations_with_replacement(log_multipliers, 2)]
        statistics = np.column_stack(columns)
        # A comparison with NaN is False, so a NaN statistic would still have a finite rank.
        assert np.isfinite(statistics).all(), "Every test statistic must be finite."
        return statistics

    def compute_prior_statistics(self):
        return self.compute_statistics(self.prior_samples, self.prior_samples["Y"])


def _add_degree_of_freedom(prior):
    """Return `prior` with the same scales, and one more dof for each multiplier or else for Σ."""
    if prior.hyperpriors:
        hyperpriors = {
            name: replace(x, b=np.asarray(x.b + 0.5)) if isinstance(x, ScalePrior) else x
            for name, x in prior.hyperpriors.items()
        }
        return replace(prior, hyperpriors=hyperpriors)
    task_prior = prior.covariances["Sigma"]
    if isinstance(task_prior, MGIGPrior):
        return prior.with_covariance("Sigma", replace(task_prior, nu=task_prior.nu - 0.5))
    dof = task_prior.dof + 1
    center = task_prior.center.scale(task_prior.dof / dof)
    return prior.with_covariance("Sigma", replace(task_prior, center=center, dof=dof))


def compute_geweke_z_scores(experiment, chain_count, sweep_count, extra_dof=False):
    """Test that a sweep followed by a new sample of Y leaves the joint prior invariant.

    The chains start from independent prior samples, so the variance between their means gives the
    standard error.
    """
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(1), (chain_count, sweep_count + 1)))
    chain_means = []
    for index in range(chain_count):
        state = experiment.init_chain(index, keys[index, 0])
        Y = experiment.prior_samples["Y"][index]
        statistics = []
        for key in keys[index, 1:]:
            state, sites = experiment.advance_chain(state, Y, 1, 1, extra_dof)
            statistics.append(experiment.compute_statistics(sites, Y))
            draw = {name: values[0] for name, values in sites.items()}
            Y = np.asarray(experiment.sample_remaining_sites(key, draw)["Y"])
        chain_means.append(np.vstack(statistics).mean(0))
    reference = experiment.compute_prior_statistics()[chain_count:]
    variance = np.var(chain_means, 0, ddof=1) / chain_count + reference.var(0) / len(reference)
    return (np.mean(chain_means, 0) - reference.mean(0)) / variance**0.5


def compute_calibration_z_scores(experiment, replicate_count, extra_dof=False):
    """Test the mean and the variance of the true value's rank, which is uniform if exact."""
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(2), replicate_count))
    true_statistics = experiment.compute_prior_statistics()
    draw_count = _WARMUP_DRAW_COUNT + _RANK_COUNT - 1
    ranks = []
    for index, key in enumerate(keys):
        # The initial state is independent of the true value, so that slow mixing fails the test.
        state = experiment.init_chain(replicate_count + index, key)
        Y = experiment.prior_samples["Y"][index]
        _, sites = experiment.advance_chain(state, Y, draw_count, _THINNING, extra_dof)
        statistics = experiment.compute_statistics(sites, Y)[_WARMUP_DRAW_COUNT:]
        ranks.append((statistics < true_statistics[index]).sum(0))
    centered_ranks = np.arange(_RANK_COUNT) - (_RANK_COUNT - 1) / 2
    mean_scores = []
    for moment in (centered_ranks, centered_ranks**2):
        scores = (moment - moment.mean()) / moment.std()
        mean_scores.append(scores[np.array(ranks)].mean(0))
    return np.concatenate(mean_scores) * replicate_count**0.5
