"""One candidate model, and the three stages of empirical Bayes that fit it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.hyperparameters.parameter_pooling import get_parameter_priors, pool_family_parameters
from gmgig_ppl.hyperparameters.prior_strength import estimate_prior_strength
from gmgig_ppl.hyperparameters.residual_rank import fit_row_factors, select_row_factors
from gmgig_ppl.hyperparameters.selected_model import restrict_to_selection
from gmgig_ppl.inference.em.optimization import EMConfig, compute_principal_loadings, run_em
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.em.state import EMState
from gmgig_ppl.inference.hyperparameter_conditionals import EffectiveDof, compute_total_dof
from gmgig_ppl.inference.likelihoods.row_factors import RowFactorLikelihood
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.progress import ProgressCallback
from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import BetaPrimePrior, InverseWishartPrior
from gmgig_ppl.model.hyperpriors import LATENT_MULTIPLIER, ScalePrior
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.spec import ModelSpec
from gmgig_ppl.model.terms import LATENT


@dataclass(frozen=True, eq=False)
class Candidate:
    spec: ModelSpec  # whose unresolved options are being estimated
    initial_model: ResolvedModel
    result: EMResult  # of the last stage

    @classmethod
    def start(
        cls,
        spec: ModelSpec,
        initial_model: ResolvedModel,
        dataset: Dataset,
        report: ProgressCallback,
    ) -> Self:
        """Run the first stage, which estimates the scales without V."""
        problem = InferenceProblem.from_model(*restrict_to_selection(initial_model, dataset))
        prior = replace(problem.prior, hyperpriors=_flatten_optional_hyperpriors(initial_model))
        if spec.kappa2 is None:
            prior = replace(prior, kappa2=np.zeros(prior.rank))
        if spec.residual_cov.is_unresolved and prior.has_dense_residual_cov:
            # Free residual correlations would absorb the related signals that V should find.
            center = Diagonal.from_covariance(prior.covariances["R"].reference)
            prior = prior.with_covariance("R", InverseWishartPrior(center, CONFIG.prior_strength))
        jitter = _compute_residual_jitter(initial_model, problem, dataset)
        problem = replace(problem, prior=prior, residual_jitter=jitter)
        return cls(spec, initial_model, _run_stage(problem, EMState.from_problem(problem), report))

    def add_row_factors(self, dataset: Dataset, max_rank: int, report: ProgressCallback) -> Self:
        """Run a stage with the model's row factors, or with up to `max_rank` candidates."""
        result = pool_family_parameters(self.result)
        run_stage = partial(_run_stage, report=report)
        if max_rank:
            model = ResolvedModel(
                replace(self.initial_model.spec, residual_rank=max_rank),
                replace(
                    self.initial_model.hyperparameters,
                    parameter_priors=get_parameter_priors(result),
                ),
            )
            likelihood = InferenceProblem.from_model(
                *restrict_to_selection(model, dataset)
            ).likelihood
            assert isinstance(likelihood, RowFactorLikelihood)
            result = select_row_factors(result, likelihood, run_stage)
        elif (
            isinstance(likelihood := result.problem.likelihood, RowFactorLikelihood)
            and likelihood.residual_rank
        ):
            result = fit_row_factors(result, likelihood, likelihood.residual_rank, run_stage)
        return replace(self, result=result)

    def add_latent_factors(self, report: ProgressCallback) -> Self:
        """Run the second stage, with all columns of V."""
        prior, state = self._update_prior_strengths()
        if prior.rank:
            V, kappa2 = compute_principal_loadings(self.result)
            prior = replace(prior, kappa2=kappa2) if self.spec.kappa2 is None else prior
            V_cov = EMState.from_problem(replace(self.result.problem, prior=prior)).V_cov
            state = state._replace(V=V, V_cov=V_cov)
        return self._continue_from(prior, state, report)

    def prune_and_refit(self, report: ProgressCallback) -> Self:
        """Run the third stage, without the columns of V that the data do not support."""
        prior, state = self._update_prior_strengths()
        if self.spec.rank is None:
            is_supported = self.get_effective_dof(LATENT).shrunk >= CONFIG.min_effective_dof
            prior = replace(prior, kappa2=prior.kappa2 * is_supported)
            state = state._replace(V=state.V * is_supported)
        return self._continue_from(prior, state, report)

    @property
    def objective(self) -> float:
        return self.result.elbo[-1]

    @property
    def predictive_score(self) -> float:
        """The estimate of the log density of new rows by the deviance information criterion.

        Unlike the objective, it does not penalize a prior for being wide.
        """
        info = self.result.info
        return float(info.expected_log_likelihood - compute_total_dof(info.traces) / 2)

    def get_effective_dof(self, *effects: str) -> EffectiveDof:
        """Return the dof of each row of these effects."""
        problem = self.result.problem
        rows = problem.index.get_rows(*effects)
        all_rows = EffectiveDof.from_traces(self.result.info.traces)
        return EffectiveDof(*(dof[problem.prior.task_count :][rows] for dof in all_rows))

    def _continue_from(self, prior: Prior, state: EMState, report: ProgressCallback) -> Self:
        problem = replace(pool_family_parameters(self.result).problem, prior=prior)
        return replace(self, result=_run_stage(problem, state, report))

    def _update_prior_strengths(self) -> tuple[Prior, EMState]:
        """Return the prior with each default prior's center and dof estimated, and its state."""
        prior = self.result.problem.prior
        info = self.result.info
        parameters = dict(self.result.state.covariance_parameters)
        for site, initial_prior in self.initial_model.covariance_priors.items():
            if not self.spec.covariance_priors[site].is_unresolved:
                continue
            evidence = (info.statistics[site], info.effective_covariances[site].diagonal())
            if isinstance(initial_prior, InverseWishartPrior):
                center, strength = estimate_prior_strength(initial_prior.center, *evidence)
                strength = self.spec.prior_strength or strength
                new_prior = InverseWishartPrior.from_marginal_dof(center, strength, is_learned=True)
                prior = prior.with_covariance(site, new_prior)
                parameters[site] = center.from_covariance(parameters[site])
            elif isinstance(initial_prior, BetaPrimePrior) and not self.spec.prior_strength:
                _, strength = estimate_prior_strength(initial_prior.center, *evidence)
                ratio = max(strength / CONFIG.prior_strength, 1)
                stronger = replace(
                    initial_prior, a=initial_prior.a * ratio, b=initial_prior.b * ratio
                )
                prior = prior.with_covariance(site, stronger)
        return prior, self.result.state._replace(covariance_parameters=parameters)


def _run_stage(problem: InferenceProblem, state: EMState, report: ProgressCallback) -> EMResult:
    return run_em(problem, state, EMConfig(CONFIG.tolerance, CONFIG.max_iterations), report)


def _flatten_optional_hyperpriors(model: ResolvedModel) -> dict[str, hyperpriors.Hyperprior]:
    """Return the hyperpriors, with flat ones for the effects that the data have to support."""
    hyperparameters = model.hyperparameters
    covariates = hyperparameters.covariates
    is_component = np.arange(covariates.values.shape[1]) >= len(covariates.names)
    is_optional: dict[str, bool | np.ndarray] = {
        hyperpriors.SHARED_MULTIPLIER: not hyperparameters.has_population_prior,
        hyperpriors.COVARIATE_MULTIPLIER: is_component,
        hyperpriors.INTERCEPT_EFFECT_MULTIPLIER: is_component,
        LATENT_MULTIPLIER: True,
    }
    priors = dict(model.hyperpriors)
    for name in is_optional.keys() & priors.keys():
        prior = priors[name]
        assert isinstance(prior, ScalePrior)
        a, b = (np.where(is_optional[name], 0.0, values) for values in (prior.a, prior.b))
        priors[name] = replace(prior, a=a, b=b)
    return priors


def _compute_residual_jitter(
    model: ResolvedModel, problem: InferenceProblem, dataset: Dataset
) -> np.ndarray:
    weight = dataset.statistics.counts.frequencies
    sums_of_squares = dataset.statistics.marginals.sum_of_squares
    has_few_rows = weight <= CONFIG.few_rows_per_coefficient * problem.index.column_count
    min_fraction = np.where(
        has_few_rows, CONFIG.min_residual_fraction_with_few_rows, CONFIG.min_residual_fraction
    )
    # A constant output has its own tiny unit. Its residual variance stays at the initial fraction
    # of that unit, so that it does not lower the prior scale of the other outputs' variances.
    is_constant = (sums_of_squares[:, -1] == 0) & (not model.intercept_term.is_pooled)
    fraction = np.where(is_constant, CONFIG.residual_fraction, min_fraction)
    return fraction * weight * problem.initial_variances["R"] * model.family.has_scale
