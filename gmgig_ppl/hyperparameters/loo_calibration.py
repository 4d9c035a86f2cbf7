"""A leave-one-out correction of the signal variance, for one design with few rows per feature.

There the marginal likelihood depends strongly on the prior's shape when it sets the ratio of signal
to noise. The leave-one-out error of a model with a Kronecker structure has a closed form.
"""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.inference.em.result import EMResult

_LOG_MULTIPLIERS = np.linspace(*CONFIG.loo_log_multiplier_grid)


class Calibration(NamedTuple):
    signal_multiplier: float = 1.0  # of the prior covariance of W
    keeps_optional_effects: bool = True


def calibrate_signal_variance(
    result: EMResult, dataset: Dataset, is_effect_required: np.ndarray
) -> Calibration | None:
    """Minimize the leave-one-out deviance, with and without the optional effects.

    Args:
        result: A fit with a Kronecker structure.
        dataset: Its data. The result is None unless they are complete, with many features.
        is_effect_required: (Q,): the effects that the user asked for.
    """
    transform = result.coefficient_prior.transform
    d, _, D, _ = transform.sizes
    rows = dataset.observations
    total_weight = dataset.statistics.total_weight
    if not (rows and dataset.has_small_observations and dataset.statistics.is_joint):
        return None
    has_few_rows = 2 < total_weight <= CONFIG.loo_max_rows_per_feature * D
    if (
        not has_few_rows
        or CONFIG.loo_min_features > D
        or total_weight * (D + d) * d > CONFIG.loo_max_cost
    ):
        return None
    rows = rows.take(rows.used_row_mask)
    weights = rows.row_weights[:, None]
    Y = rows.Y - (0 if rows.offset is None else rows.offset)
    Y = Y - (weights * Y).sum(0) / total_weight
    is_varying = np.ptp(Y, axis=0) > 0
    if not is_varying.any():
        return None

    # In the two eigenbases of `KroneckerSolver`, each output is an independent ridge regression.
    X = result.problem.design.transform_features(rows.X)[:, :-1]
    X = transform.feature_factor.T.transform_rows(X)
    feature_eigenvalues, feature_eigenvectors = np.linalg.eigh(X.T @ (weights * X))
    X = X @ feature_eigenvectors
    X_squared = X**2
    residual_factor = result.residual_cov.cholesky()

    def compute_deviances(loadings: Array) -> np.ndarray:
        """Return the penalized leave-one-out deviance at each multiplier on the grid."""
        whitened = residual_factor.solve(np.hstack([transform.task_factor.to_dense(), loadings]))
        task_eigenvalues, task_eigenvectors = np.linalg.eigh(whitened @ whitened.T)
        rotated_Y = Y @ residual_factor.T.solve(task_eigenvectors)
        to_outputs = (residual_factor @ task_eigenvectors)[is_varying].T
        cross_products = X.T @ (weights * rotated_Y)
        eigenvalues = np.outer(feature_eigenvalues.clip(0), task_eigenvalues.clip(0))
        mean_log_errors = []
        for multiplier in np.exp(_LOG_MULTIPLIERS):
            variances = multiplier * task_eigenvalues / (1 + multiplier * eigenvalues)
            # A weight counts copies of a row, and one copy is left out.
            leverages = rows.single_copy_weights[:, None] * (
                1 / total_weight + X_squared @ variances
            )
            residuals = rotated_Y - X @ (variances * cross_products)
            errors = (residuals / np.maximum(1 - leverages, 1e-9)) @ to_outputs
            mean_log_errors.append(np.log((weights * errors**2).sum(0) + 1e-300).mean())
        penalties = (_LOG_MULTIPLIERS / CONFIG.loo_log_multiplier_sd) ** 2
        return total_weight * np.array(mean_log_errors) + penalties

    # The margin favors the evidence's choice if N > D, and otherwise the simpler model.
    margin = CONFIG.loo_deviance_margin if total_weight > D else -CONFIG.loo_deviance_margin
    with_effects = compute_deviances(transform.shrunk_loadings)
    without_effects = compute_deviances(transform.shrunk_loadings * is_effect_required) + margin
    keeps_effects = bool(with_effects.min() <= without_effects.min())
    deviances = with_effects if keeps_effects else without_effects
    return Calibration(np.exp(_LOG_MULTIPLIERS[deviances.argmin()]), keeps_effects)
