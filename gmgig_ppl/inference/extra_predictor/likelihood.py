"""The likelihood in a Gibbs sweep, whose offset changes with the extra predictor's sites."""

from dataclasses import field, replace
from typing import Self

from numpyro.infer.util import log_density

from gmgig_ppl.backend import STATIC, Array, PyTree, Scalar, pytree_dataclass
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.extra_predictor.solution import ExtraPredictorSolution, ExtraSites
from gmgig_ppl.inference.likelihoods.base import (
    ExpectedLogLikelihood,
    LikelihoodTerm,
    QuadraticExpansion,
)
from gmgig_ppl.inference.likelihoods.nonconjugate import NonconjugateLikelihood
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.extra_predictor import add_to_offset
from gmgig_ppl.model.numpyro_model import compute_linear_predictor, sample_observations
from gmgig_ppl.model.responses import ResponseModel


@pytree_dataclass
class ExtraPredictorLikelihood(NonconjugateLikelihood):
    """The exact log density of the rows. Its quadratic, a preconditioner, is that of `base`."""

    base: LikelihoodTerm  # with the predictor's mean in its offset
    design: DesignTransform
    values: Array  # of the extra predictor, in the shape of Y
    family_sites: dict[str, Array]
    extra_sites: ExtraSites = field(metadata=STATIC)
    responses: ResponseModel = field(metadata=STATIC)

    @classmethod
    def from_solution(
        cls, problem: InferenceProblem, solution: ExtraPredictorSolution, responses: ResponseModel
    ) -> Self:
        values = solution.shift.reference
        return cls(problem.likelihood, problem.design, values, {}, solution.sites, responses)

    @property
    def total_weight(self) -> Scalar:
        return self.base.total_weight

    def with_sites(self, sites: dict[str, Array]) -> Self:
        family_sites = {name: sites[name] for name in self.responses.site_names}
        return replace(self, values=self.extra_sites.evaluate(sites), family_sites=family_sites)

    def expand(
        self, auxiliary: PyTree, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        return self.base.expand(auxiliary, theta, residual_cov)

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        return self.base.compute_expectation(expansion, theta, covariance, residual_cov)

    def compute_observed_precision(
        self, auxiliary: PyTree, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        return self.base.compute_observed_precision(auxiliary, residual_cov)

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Array:
        observations = self.extra_sites.observations
        eta = compute_linear_predictor(
            add_to_offset(observations, self.values), *self.design.to_user_coefficients(theta)
        )
        arguments = (self.responses, self.family_sites, observations, eta, residual_cov, True)
        return log_density(sample_observations, arguments, {}, {})[0]
