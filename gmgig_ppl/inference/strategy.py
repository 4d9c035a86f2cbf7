"""The choice of a likelihood term and a solver. Engines never look at the data's layout."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.sufficient_statistics import SufficientStatistics
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import LikelihoodTerm
from gmgig_ppl.inference.likelihoods.gaussian import (
    JointGaussianLikelihood,
    PerTaskGaussianLikelihood,
)
from gmgig_ppl.inference.likelihoods.gaussian_factors import GaussianFactorLikelihood
from gmgig_ppl.inference.likelihoods.missing import (
    ImputedGaussianLikelihood,
    MarginalizedGaussianLikelihood,
)
from gmgig_ppl.inference.likelihoods.quadrature import QuadratureLikelihood
from gmgig_ppl.inference.likelihoods.shared_rows import SharedRowLikelihood
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.solvers.base import Solver, SolverStructure
from gmgig_ppl.inference.solvers.precision import GramSpectrum, compute_design_factor
from gmgig_ppl.inference.solvers.selection import select_solver
from gmgig_ppl.inference.solvers.woodbury import WoodburySolver
from gmgig_ppl.linalg import Dense, Diagonal
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.spec import ModelSpec

# Above this fraction of missing cells, EM integrates them out instead of imputing them.
MARGINALIZATION_MISSING_FRACTION = 0.35
# The number of operations per iteration up to which that is also done for a single sparse output.
_MAX_CHEAP_MARGINALIZATION_COST = 5e8


class Strategy(NamedTuple):
    likelihood: LikelihoodTerm
    solver_type: type[Solver]
    operation_count: float  # roughly, per EM iteration


def supports_correlated_residuals(spec: ModelSpec, dataset: Dataset) -> bool:
    """Return True if the outputs of a row are jointly Gaussian, with the covariance R."""
    has_shared_rows = dataset.statistics.layout != "long"
    return spec.family.is_gaussian and has_shared_rows and not spec.residual_rank


def has_kronecker_structure(spec: ModelSpec, dataset: Dataset) -> bool:
    """Return True for one Gaussian design with only shrunk features: a full Σ or R is cheap."""
    has_one_design = spec.family.is_gaussian and dataset.statistics.layout == "wide"
    return has_one_design and spec.has_only_shrunk_features


def has_complete_gaussian_rows(spec: ModelSpec, dataset: Dataset) -> bool:
    """Return True if row factors keep the likelihood's precision a Kronecker product."""
    statistics = dataset.statistics
    is_complete = statistics.layout == "wide" and statistics.is_joint
    rows = dataset.observations
    return spec.family.is_gaussian and is_complete and (rows is None or rows.precisions is None)


def compute_missing_fractions(dataset: Dataset) -> np.ndarray:
    """Return the weighted fraction of the rows in which each output is missing, (d,)."""
    statistics = dataset.statistics
    task_weights = statistics.marginals.weight
    total = statistics.total_weight if statistics.layout == "wide" else task_weights.max()
    return 1 - task_weights / total


def is_marginalization_cheap(dataset: Dataset) -> bool:
    size = len(dataset.tasks) * (len(dataset.features) + 1)
    row_count = dataset.statistics.marginals.weight.max()
    return size**2 * (row_count + 10 * size) <= _MAX_CHEAP_MARGINALIZATION_COST


def _should_marginalize(dataset: Dataset) -> bool:
    if len(dataset.tasks) * (len(dataset.features) + 1) > limits.MAX_JOINT_COEFFICIENTS:
        return False
    fractions = compute_missing_fractions(dataset)
    if fractions.mean() > MARGINALIZATION_MISSING_FRACTION:
        return True
    return fractions.max() > MARGINALIZATION_MISSING_FRACTION and is_marginalization_cheap(dataset)


def select_strategy(
    model: ResolvedModel,
    dataset: Dataset,
    prior: Prior,
    design: DesignTransform,
    coefficient_scale: np.ndarray,
) -> Strategy:
    """Return the likelihood term for this family and layout, and the cheapest applicable solver.

    Args:
        model: Gives the family.
        dataset: The training data.
        prior: Gives the structure of Σ and R, and the effects.
        design: Centers and orders the features.
        coefficient_scale: The unit of each entry of θ, (d, P).
    """
    statistics = dataset.statistics
    is_correlated = prior.has_dense_residual_cov
    if is_correlated and not supports_correlated_residuals(model.spec, dataset):
        raise ValueError(
            "residual_cov is a full matrix or is tied to one, but residuals can be correlated only "
            "between Gaussian outputs that share their rows, without row factors. Use "
            "residual_cov='diagonal', and residual_rank for correlations."
        )
    has_cell_terms = not model.family.is_gaussian or (
        model.residual_rank > 0 and not has_complete_gaussian_rows(model.spec, dataset)
    )
    is_wide = not has_cell_terms and statistics.layout == "wide"
    is_joint = is_correlated or (is_wide and statistics.is_joint)
    is_marginalized = is_correlated and not statistics.is_joint and _should_marginalize(dataset)
    structure = SolverStructure(
        task_count=prior.task_count,
        effect_count=len(prior.effect_variance) + prior.rank,
        shrunk_count=prior.shrunk_count,
        column_count=coefficient_scale.shape[1],
        has_shared_design=is_wide and is_joint and not is_marginalized,
        couples_tasks=is_correlated or not prior.covariances["Sigma"].is_diagonal,
        has_independent_effects=bool(prior.independent_effect_scale.any()),
        design_rank=_bound_design_rank(model, dataset),
    )
    solver_type = select_solver(structure)

    likelihood: LikelihoodTerm
    if has_cell_terms:
        likelihood = _build_cell_likelihood(model, dataset, design, coefficient_scale)
    elif not is_joint:
        likelihood = PerTaskGaussianLikelihood.from_statistics(statistics, design)
    elif statistics.is_joint:
        residual_type = Dense if is_correlated else Diagonal
        joint = JointGaussianLikelihood.from_statistics(statistics, design, residual_type)
        likelihood = joint = _add_solver_hints(joint, model, prior, solver_type)
        if model.residual_rank:
            observations = dataset.require_observations("residual_rank > 0")
            likelihood = GaussianFactorLikelihood.from_observations(
                joint, observations, design, model.row_factor_term
            )
    else:
        observations = dataset.require_observations("A missing output with correlated residuals")
        complete_rows = observations.take(np.asarray(observations.observed_mask.all(1)))
        complete_statistics = SufficientStatistics.from_observations(
            complete_rows, prior.task_count
        )
        joint = JointGaussianLikelihood.from_statistics(complete_statistics, design, Dense)
        term_type = MarginalizedGaussianLikelihood if is_marginalized else ImputedGaussianLikelihood
        incomplete = term_type.from_observations(joint, observations, design, coefficient_scale)
        likelihood = replace(
            incomplete, complete=_add_solver_hints(incomplete.complete, model, prior, solver_type)
        )
    operation_count = solver_type.estimate_cost(structure) + likelihood.operation_count
    return Strategy(likelihood, solver_type, operation_count)


def _build_cell_likelihood(
    model: ResolvedModel, dataset: Dataset, design: DesignTransform, coefficient_scale: np.ndarray
) -> LikelihoodTerm:
    purpose = "residual_rank > 0" if model.residual_rank else f"The {model.family.name} likelihood"
    observations = dataset.require_observations(purpose)
    arguments = (observations, design, coefficient_scale, model.responses)
    if observations.task is not None:
        return QuadratureLikelihood.from_observations(*arguments)
    return SharedRowLikelihood.from_observations(*arguments, model.row_factor_term)


def _bound_design_rank(model: ResolvedModel, dataset: Dataset) -> int | None:
    """Return the number of rows, if many features have a random, diagonal Ω."""
    prior = model.covariance_priors["Omega"]
    has_many_features = len(dataset.features) > limits.MAX_UNFACTORED_FEATURES
    if not (has_many_features and prior.is_random and prior.is_diagonal):
        return None
    if dataset.observations is not None:
        return int(dataset.observations.used_row_mask.sum())
    return int(dataset.statistics.counts.rows.max())


def _add_solver_hints(
    likelihood: JointGaussianLikelihood,
    model: ResolvedModel,
    prior: Prior,
    solver_type: type[Solver],
) -> JointGaussianLikelihood:
    if solver_type is WoodburySolver:
        return replace(likelihood, design_factor=compute_design_factor(likelihood.gram[0, :, 0]))
    spectrum = None
    is_omega_fixed = not model.covariance_priors["Omega"].is_random
    if likelihood.has_shared_design and prior.shrunk_count and is_omega_fixed:
        feature_factor = prior.covariances["Omega"].reference.cholesky()
        spectrum = GramSpectrum.from_gram(likelihood.gram[0, :, 0], feature_factor)
    return replace(likelihood, cached_spectrum=spectrum, is_tied=model.spec.residual_cov.is_tied)
