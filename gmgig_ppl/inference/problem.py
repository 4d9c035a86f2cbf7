"""A resolved model and its data, as one pytree that NumPy code and compiled code both accept."""

from dataclasses import field
from typing import Self

import numpy as np

from gmgig_ppl.backend import STATIC, Array, Scalar, pytree_dataclass
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.inference.coefficient_index import CoefficientIndex
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import LikelihoodTerm
from gmgig_ppl.inference.prior import Prior
from gmgig_ppl.inference.solvers.base import CoefficientCovariance, Solver
from gmgig_ppl.inference.solvers.mean_field import MeanFieldCovariance
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.inference.solvers.whitening import WhiteningTransform
from gmgig_ppl.inference.strategy import select_strategy
from gmgig_ppl.model.resolved import ResolvedModel


@pytree_dataclass
class InferenceProblem:
    prior: Prior
    likelihood: LikelihoodTerm
    design: DesignTransform
    initial_variances: dict[str, Array]  # a rough diagonal of each covariance, in the data's units
    operation_count: Scalar  # roughly, per EM iteration
    index: CoefficientIndex = field(metadata=STATIC)
    solver_type: type[Solver] = field(metadata=STATIC)
    mean_field: bool = field(metadata=STATIC)
    # (d,): added to the residuals' scatter. It keeps R positive definite in model selection, and is
    # the variance of any extra predictor.
    residual_jitter: Array | None = None

    @classmethod
    def from_model(cls, model: ResolvedModel, dataset: Dataset) -> Self:
        statistics = dataset.statistics
        index = CoefficientIndex.from_model(model)
        prior = Prior.from_model(model, index)
        center = model.feature_center
        feature_scale = model.hyperparameters.feature_scale
        if center is None:
            center = statistics.feature_mean
            feature_scale = statistics.feature_scale
        design = DesignTransform(model.feature_order, center, model.intercept_term.loc)
        feature_scale = feature_scale[model.feature_order]
        task_scale = model.hyperparameters.task_scale
        coefficient_scale = task_scale[:, None] / np.append(feature_scale, 1)
        strategy = select_strategy(model, dataset, prior, design, coefficient_scale)
        initial_variances: dict[str, Array] = {
            "Sigma": task_scale**2 / model.residual_multiplier,
            "Omega": feature_scale[: prior.shrunk_count] ** -2.0,
            "R": task_scale**2,
        }
        return cls(
            prior=prior,
            likelihood=strategy.likelihood,
            design=design,
            initial_variances=initial_variances,
            operation_count=strategy.operation_count,
            index=index,
            solver_type=strategy.solver_type,
            mean_field=model.spec.mean_field and prior.shrunk_count > 0,
        )

    @property
    def cell_count(self) -> Scalar:
        """The total weight of the cells that the likelihood counts."""
        return (self.likelihood.total_weight * np.ones(self.prior.task_count)).sum()

    def count_vectors(self) -> dict[str, Scalar]:
        """Return the number n of Gaussian vectors whose covariance is Σ, Ω and R, by site."""
        prior = self.prior
        counts = {
            "Sigma": prior.shrunk_count + (prior.kappa2 > 0).sum(),
            "Omega": prior.active_row_mask.sum(),
        }
        site = prior.residual_site
        return counts | {site: counts.get(site, 0) + self.likelihood.total_weight}

    def build_guide_covariance(
        self,
        precision: LikelihoodPrecision,
        transform: WhiteningTransform,
        solver: Solver | None = None,
    ) -> CoefficientCovariance:
        """Return the optimal Cov(z) under q. `solver` is the exact conditional, if it is known."""
        if self.mean_field:
            return MeanFieldCovariance.from_precision(self.solver_type, precision, transform)
        return solver or self.solver_type.from_precision(precision, transform)
