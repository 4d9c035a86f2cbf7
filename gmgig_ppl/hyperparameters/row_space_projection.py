"""An exact, smaller problem for more features than rows, which needs no D × D matrix.

With a fixed, diagonal Ω, the part of W outside the span of the rows does not affect the likelihood,
and keeps its prior.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.row_space import RowSpace
from gmgig_ppl.data.validation import validate_finite_observations
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model.covariance_priors import (
    CovariancePrior,
    FixedCovariance,
    IsotropicFixedCovariance,
    UnresolvedPrior,
)
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.model.resolved import ResolvedModel, size_covariance_prior


def find_row_space(model: GMGIG, dataset: Dataset) -> RowSpace | None:
    """Return the span of the rows, or None if the projection does not apply."""
    spec = model.spec
    if model.hyperparameters and model.hyperparameters.feature_center is not None:
        return None
    observations = dataset.observations
    D = len(dataset.features)
    if observations is None or observations.layout == "paired" or CONFIG.max_learned_features >= D:
        return None
    if not spec.has_only_shrunk_features or spec.mean_features or np.any(spec.Z0):
        return None
    if spec.extra_predictor is not None:
        return None
    prior = spec.feature_cov
    is_default = prior in (UnresolvedPrior(None), UnresolvedPrior("fixed"))
    row_count = int(observations.used_row_mask.sum())
    if not (1 < row_count < D and (is_default or (prior.is_diagonal and not prior.is_random))):
        return None
    limits.require_at_most(
        row_count,
        limits.MAX_DENSE_FEATURES,
        "The number of rows, with even more features",
        "Use fewer rows or fewer features.",
    )
    validate_finite_observations(observations, dataset.tasks, dataset.features)
    if is_default:
        return RowSpace.from_observations(observations, None, spec.has_separate_intercept)
    Omega = size_covariance_prior("Omega", prior, D).sample_site("Omega")
    return RowSpace.from_observations(
        observations, np.asarray(Omega.diagonal()), spec.has_separate_intercept
    )


def project_dataset(dataset: Dataset, row_space: RowSpace) -> Dataset:
    observations = dataset.require_observations("A fit with more features than rows")
    projected = observations._replace(X=row_space.project(observations.X))
    return Dataset(dataset.tasks, _get_axis_labels(row_space), projected)


def project_model(model: GMGIG, row_space: RowSpace) -> GMGIG:
    """Return the model over the row space's axes, along which Ω = I."""
    return _replace_features(model, _get_axis_labels(row_space), IsotropicFixedCovariance(1.0))


def lift_model(
    model: ResolvedModel, row_space: RowSpace, features: tuple[Hashable, ...]
) -> ResolvedModel:
    """Invert `project_model`."""
    feature_cov = FixedCovariance(Diagonal(row_space.scale**2))
    lifted = _replace_features(GMGIG.from_resolved(model), features, feature_cov)
    return lifted.to_resolved()


def _get_axis_labels(row_space: RowSpace) -> tuple[int, ...]:
    return tuple(range(row_space.axes.shape[1]))


def _replace_features(
    model: GMGIG, features: tuple[Hashable, ...], feature_cov: CovariancePrior
) -> GMGIG:
    spec = replace(model.spec, feature_cov=feature_cov, mean_features=False, Z0=0.0)
    hyperparameters = model.hyperparameters and replace(
        model.hyperparameters, features=features, unshrunk_scale=np.ones(len(features))
    )
    return GMGIG.from_spec(spec, hyperparameters)
