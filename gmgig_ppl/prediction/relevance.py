"""A measure of each feature's relevance that is independent of units and of the engine."""

import numpy as np

from gmgig_ppl.prediction.moments import PosteriorMoments


def compute_feature_relevance(moments: PosteriorMoments) -> np.ndarray:
    """Return Σₜ E[W]² / Σₜ E[W²], (D,), with W in the unit of each fitted task's output."""
    weights = moments.fitted.model.hyperparameters.task_scale**-2
    squared_means = weights @ moments.coefficient_means[0] ** 2
    second_moments = squared_means + weights @ moments.compute_coefficient_sds()[0] ** 2
    return np.asarray(squared_means / np.where(second_moments > 0, second_moments, 1))
