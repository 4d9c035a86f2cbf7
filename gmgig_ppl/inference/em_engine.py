"""`method="em"`."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.validation import validate_integer
from gmgig_ppl.inference.approximation import VariationalPosterior
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.em.optimization import EMConfig
from gmgig_ppl.inference.em.point_estimates import compute_point_estimate_correction
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.inference.engine import Engine, EngineInput
from gmgig_ppl.inference.variational_posterior import GuideSummary, build_variational_posterior
from gmgig_ppl.model.resolved import ResolvedModel


@dataclass(frozen=True, kw_only=True)
class EMEngine(Engine):
    name = "em"

    tolerance: float = EMConfig.tolerance
    max_iterations: int = EMConfig.max_iterations

    def __post_init__(self) -> None:
        validate_integer("max_iterations", self.max_iterations, 1)
        if not (isinstance(self.tolerance, Real) and 0 <= self.tolerance < np.inf):
            raise ValueError(
                f"tolerance must be finite and at least 0, got tolerance={self.tolerance!r}."
            )

    @property
    def em_config(self) -> EMConfig:
        return EMConfig(self.tolerance, self.max_iterations)

    def prepare_dataset(self, model: ResolvedModel, dataset: Dataset) -> Dataset:
        return dataset

    def run(self, inputs: EngineInput) -> tuple[VariationalPosterior, Diagnostics]:
        result = inputs.em_result
        counts = result.problem.count_vectors()
        parameters = result.state.covariance_parameters
        normalizer_terms = tuple(
            term
            for site, prior in result.problem.prior.covariances.items()
            for term in prior.list_normalizer_terms(parameters[site], counts[site])
        )
        message = f"EM converged in {len(result.elbo)} iterations."
        if not result.converged:
            remedy = "Increase max_iterations."
            if len(result.elbo) < self.max_iterations:
                remedy = "No step raises the ELBO. Check the priors' scales."
            message = f"EM did not converge in {len(result.elbo)} iterations. {remedy}"
        diagnostics = Diagnostics(
            self.name,
            result.converged,
            message,
            partial_elbo=result.elbo + compute_point_estimate_correction(result),
            normalizer_terms=normalizer_terms,
        )
        return build_em_posterior(result), diagnostics


def build_em_posterior(result: EMResult) -> VariationalPosterior:
    prior = result.prior
    counts = result.problem.count_vectors()
    factors = {
        site: covariance.get_posterior(result.state.covariance_parameters[site], counts[site])
        for site, covariance in prior.covariances.items()
        if covariance.is_random and covariance.has_variational_factor
    }
    site = prior.residual_site
    dof = prior.covariances[site].compute_variance_dof(counts[site]) if site in factors else np.inf
    guide = GuideSummary(
        theta=result.theta,
        effects=result.coefficient_prior.compute_effects(result.info.z),
        covariances=result.info.mean_covariances,
        site_means={"V": result.state.V},
        auxiliary=result.state.auxiliary,
        residual_dof=dof,
        covariance_factors=factors,
        site_samples={},
    )
    return build_variational_posterior(result, guide)
