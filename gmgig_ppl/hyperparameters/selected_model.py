"""The model of the selected features alone, on which the other options are estimated."""

from dataclasses import replace

import numpy as np

from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.sufficient_statistics import CenteredMoments
from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import FixedCovariance, InverseWishartPrior
from gmgig_ppl.model.resolved import ResolvedModel

# The multipliers of the variances that multiply Ω.
_GLOBAL_SCALE_SITES = (
    hyperpriors.COVARIANCE_MULTIPLIERS["Sigma"],
    hyperpriors.SHARED_MULTIPLIER,
    hyperpriors.COVARIATE_MULTIPLIER,
    hyperpriors.LATENT_MULTIPLIER,
)


def restrict_to_selection(model: ResolvedModel, dataset: Dataset) -> tuple[ResolvedModel, Dataset]:
    """Return both without the features that the search excluded, and with Ω constant."""
    spec = model.spec
    variances = spec.feature_cov.selected_variances
    if variances is None:
        return model, dataset
    indices = model.feature_indices
    is_selected = variances > 0
    columns = np.r_[np.compress(is_selected, indices.shrunk), indices.common, indices.unshrunk]
    columns = columns.astype(int)
    dataset = _take_features(dataset, columns)
    common_start = int(is_selected.sum())
    unshrunk_start = common_start + len(indices.common)
    spec = replace(
        spec,
        feature_cov=FixedCovariance(Diagonal(variances[is_selected])),
        common=dataset.features[common_start:unshrunk_start],
        unshrunk=dataset.features[unshrunk_start:],
        Z0=model.shrunk_term.Z0[:, is_selected],
    )
    center = model.hyperparameters.feature_center
    hyperparameters = replace(
        model.hyperparameters,
        features=dataset.features,
        unshrunk_scale=model.hyperparameters.unshrunk_scale[columns],
        feature_center=None if center is None else center[columns],
    )
    return ResolvedModel(spec, hyperparameters), dataset


def _take_features(dataset: Dataset, columns: np.ndarray) -> Dataset:
    """Return the data of these columns of X, labelled by their new indices."""
    statistics = dataset.statistics
    entries = np.r_[columns, -1]
    if statistics.is_joint:
        indices = statistics.column_indices
        designs = indices if statistics.layout == "paired" else indices[:1]
        entries = np.r_[designs[:, columns].ravel(), indices[:, -1]]
    weight, mean, products = statistics.moments
    moments = CenteredMoments(weight, mean[..., entries], products[..., entries[:, None], entries])
    rows = dataset.observations
    return Dataset(
        tasks=dataset.tasks,
        features=tuple(range(len(columns))),
        observations=rows and rows._replace(X=rows.X[..., columns]),
        cached_statistics=replace(
            statistics, moments=moments, feature_mean=statistics.feature_mean[columns]
        ),
        weight_unit=dataset.weight_unit,
    )


def fix_global_scale(model: ResolvedModel) -> ResolvedModel:
    """Return the model with the scale of Σ ⊗ Ω held at the estimate from the search.

    Each selected feature adds half a nat per unit of log scale to EM's objective. So an estimated
    prior of Σ gets at least twice as many degrees of freedom, over all tasks, as there are such
    features.
    """
    spec = model.spec
    variances = spec.feature_cov.selected_variances
    if variances is None:
        return model
    task_prior = spec.task_cov
    if isinstance(task_prior, InverseWishartPrior) and task_prior.is_learned:
        min_dof = 2 * np.count_nonzero(variances) / model.task_count
        dof = np.asarray(np.maximum(task_prior.dof, min_dof))
        spec = replace(spec, task_cov=replace(task_prior, dof=dof))
    priors = {name: x for name, x in model.hyperpriors.items() if name not in _GLOBAL_SCALE_SITES}
    return ResolvedModel(spec, replace(model.hyperparameters, hyperpriors=priors))
