"""The task-level covariates U: the user's task features, and components of the mean features."""

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.task_covariates import TaskCovariates
from gmgig_ppl.data.task_features import TaskFeatures
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.inference.hyperparameter_conditionals import EffectiveDof
from gmgig_ppl.model.spec import ModelSpec


def build_covariates(
    spec: ModelSpec, dataset: Dataset, task_features: TaskFeatures | None, feature_scale: np.ndarray
) -> TaskCovariates:
    statistics = dataset.statistics
    d = len(dataset.tasks)
    is_long = statistics.layout == "long"
    if spec.mean_features and not is_long:
        raise ValueError(
            "mean_features=True needs long-form data, in which each task has its own rows."
        )
    uses_mean_features = spec.mean_features
    if uses_mean_features is None:
        uses_mean_features = is_long and d >= CONFIG.min_mean_feature_tasks
        # Each component combines all features, which would undo a selection.
        uses_mean_features &= not spec.feature_cov.selects_features

    whitening = np.zeros((len(dataset.features), 0))
    if uses_mean_features:
        whitening = _compute_within_task_whitening(dataset, feature_scale)
        if spec.mean_features and not whitening.size:
            raise ValueError(
                "mean_features=True needs features that vary within tasks, with at least "
                f"{CONFIG.min_mean_feature_rows} rows per task on average. Otherwise the tasks' "
                "means would absorb the slopes."
            )
    component_count = min(CONFIG.max_mean_feature_components, whitening.shape[1], d - 1)
    weight, means, _ = statistics.marginals
    feature_means = np.where(weight[:, None] > 0, means[:, :-1], statistics.feature_mean)
    values, names = task_features or (np.zeros((d, 0)), ())
    covariates = TaskCovariates.from_task_features(
        values, names, feature_means, whitening, component_count
    )
    if spec.mean_features or not component_count:
        return covariates
    # Sampling alone gives the tasks' means this much variance (Marchenko and Pastur, 1967).
    noise = (1 + (whitening.shape[1] / d) ** 0.5) ** 2 * np.mean(1 / weight.clip(1))
    is_real = (
        _compute_separations(dataset, covariates) > CONFIG.min_mean_feature_noise_ratio * noise
    )
    return covariates.select(np.r_[np.ones(len(names), bool), is_real])


def select_covariates(
    spec: ModelSpec, dataset: Dataset, covariates: TaskCovariates, dof: EffectiveDof
) -> np.ndarray:
    """Return the mask (q,) of the user's task features and of the components that the model keeps.

    A component is kept if the data support its effects, or if it separates the tasks. The slope
    along it would then come mostly from the differences between tasks, which may be confounded.
    """
    user_count = len(covariates.names)
    mask = np.ones(covariates.values.shape[1], bool)
    if len(mask) == user_count:
        return mask
    D = len(spec.partition_features(dataset.features).shrunk)
    deviance = _compute_deviance(dof.shrunk, D) + _compute_deviance(dof.intercept, 1)
    is_kept = (deviance >= CONFIG.min_mean_feature_deviance) | bool(spec.mean_features)
    if CONFIG.min_features_for_weak_components <= D:
        is_kept |= np.maximum(*dof) >= CONFIG.min_effective_dof
    is_separating = _compute_separations(dataset, covariates) >= CONFIG.min_mean_feature_separation
    mask[user_count:] = (is_kept & covariates.values.any(0))[user_count:] | is_separating
    return mask


def _compute_separations(dataset: Dataset, covariates: TaskCovariates) -> np.ndarray:
    """Return each component's variance between tasks over its variance within them."""
    user_count = len(covariates.names)
    projection = covariates.projection[user_count:, user_count:]
    within_squares = (_compute_within_scatter(dataset) @ projection * projection).sum(0)
    within_dof = dataset.statistics.total_weight - len(dataset.tasks)
    return within_dof / np.where(within_squares > 0, within_squares, np.inf)


def _compute_deviance(dof: Array, count: int) -> Array:
    """Return twice the log-likelihood ratio to 0 of a variance with `count` equal entries."""
    reliability = np.minimum(dof / max(count, 1), 1 - 1e-12)
    return count * (reliability / (1 - reliability) + np.log1p(-reliability))


def _compute_within_scatter(dataset: Dataset) -> np.ndarray:
    return dataset.statistics.task_moments.centered_products.sum(0)[:-1, :-1]


def _compute_within_task_whitening(dataset: Dataset, feature_scale: np.ndarray) -> np.ndarray:
    """Return the directions (D, n) of X whose slopes the variation within tasks identifies.

    Each is scaled to a unit variance within tasks, so the components are the directions in which
    the tasks' means differ most relative to that variance.
    """
    statistics = dataset.statistics
    D = len(feature_scale)
    if statistics.total_weight < CONFIG.min_mean_feature_rows * len(dataset.tasks):
        return np.zeros((D, 0))
    scatter = _compute_within_scatter(dataset)
    eigenvalues, eigenvectors = np.linalg.eigh(scatter / feature_scale / feature_scale[:, None])
    is_identified = eigenvalues >= CONFIG.min_within_dof
    variances = (eigenvalues[is_identified] + D) / statistics.total_weight
    return eigenvectors[:, is_identified] / variances**0.5 / feature_scale[:, None]
