"""The estimate of a default prior's degrees of freedom, by marginal likelihood."""

import numpy as np
from scipy.special import gammaln

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.hyperparameters.config import CONFIG
from gmgig_ppl.linalg import Covariance, Dense
from gmgig_ppl.model.covariance_priors import CovarianceStatistics

_STRENGTHS = np.geomspace(*CONFIG.strength_grid)
_MAX_NEWTON_STEPS = 40
_NEWTON_TOLERANCE = 1e-3


def estimate_prior_strength(
    initial_center: Covariance, statistics: CovarianceStatistics, variances: Array
) -> tuple[Covariance, float]:
    """Return a center, up to its scale, and the marginal dof of an inverse Wishart prior.

    Args:
        initial_center: Diagonal in value, with the structure of the covariance.
        statistics: The expected statistics under the current q.
        variances: The diagonal of the current effective covariance, (p,).
    """
    p = initial_center.size
    scale = initial_center.diagonal()
    # The prior-dominated part of the scatter repeats `variances`, and carries no information.
    scatter, count, prior_dominated_count = statistics
    sums_of_squares = (scatter.diagonal() - prior_dominated_count * variances) / scale
    strength, relative_variances = _maximize_evidence(
        sums_of_squares, count - prior_dominated_count, np.zeros(p)
    )
    if initial_center.is_diagonal:
        return initial_center, strength
    # One dof cannot both shrink the correlations and leave the variances free. So the center takes
    # the variances' estimates, and the dof is estimated from the eigenvalues that remain.
    scale = scale * relative_variances / np.exp(np.log(relative_variances).mean())
    eigenvalues = np.linalg.eigvalsh(scatter.scale_axes(scale**-0.5).to_dense())
    strength, _ = _maximize_evidence(eigenvalues, count, np.arange(p))
    return Dense(np.diag(scale)), strength


def _maximize_evidence(
    sums_of_squares: Array, counts: Scalar, dof_offsets: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the most probable strength on the grid, and the posterior variances under it.

    Args:
        sums_of_squares: (p,): the diagonal or the eigenvalues of the scatter.
        counts: The number of observations in each, or in all.
        dof_offsets: (p,): 0, …, p − 1 for an inverse Wishart, and zeros for inverse gammas.
    """
    squares = np.maximum(sums_of_squares, 0)
    counts = np.maximum(np.broadcast_to(counts, len(squares)), 0)
    if not (squares.sum() > 0 and counts.sum() > 0):
        return CONFIG.prior_strength, np.ones(len(squares))
    squares = squares * counts.sum() / squares.sum()
    prior_dof = _STRENGTHS[:, None] + dof_offsets.max()
    posterior_dof = prior_dof + counts

    # For each strength, Newton's method on the log of the prior's scale.
    prior_scale = prior_dof.copy()
    for _ in range(_MAX_NEWTON_STEPS):
        fraction = squares / (prior_scale + squares)
        gradient = (posterior_dof * fraction - counts).sum(1, keepdims=True)
        curvature = (posterior_dof * fraction * (1 - fraction)).sum(1, keepdims=True)
        step = (gradient / (curvature + 1e-12)).clip(-1, 1)
        prior_scale *= np.exp(step)
        if np.abs(step).max() < _NEWTON_TOLERANCE:
            break

    # Twice the log evidence, and twice the log hyperprior.
    evidence = prior_dof * np.log(prior_scale) - posterior_dof * np.log(prior_scale + squares)
    evidence += 2 * gammaln((posterior_dof - dof_offsets) / 2)
    evidence -= 2 * gammaln((prior_dof - dof_offsets) / 2)
    hyperprior = -((np.log(_STRENGTHS / CONFIG.prior_strength) / CONFIG.strength_log_sd) ** 2)
    best = np.argmax(evidence.sum(1) + hyperprior)
    return _STRENGTHS[best], (prior_scale[best] + squares) / posterior_dof[best]
