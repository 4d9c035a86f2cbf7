"""A stepwise search for the features that several independent Gaussian regressions share.

In regression t, the coefficient of feature j is N(0, σₜ² eₜ ωⱼ). Each σₜ² has an inverse gamma
prior, and is integrated out. A change of one ωⱼ is a rank-one update of every regression, as in the
fast marginal likelihood maximization of sparse Bayesian learning.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from gmgig_ppl.hyperparameters.config import CONFIG

# The ratios of ωⱼ to the least detectable variance, at the midpoints of equal steps in the log.
_LOG_STEP = 0.5
# A larger ratio would make the removal of a feature inaccurate.
_VARIANCE_RATIOS = np.exp(np.arange(_LOG_STEP / 2, 15, _LOG_STEP))
# Their probabilities in the horseshoe's tail, where the density of log ω is ∝ ω^(−½).
_LOG_WEIGHTS = -np.log(_VARIANCE_RATIOS) / 2 - logsumexp(-np.log(_VARIANCE_RATIOS) / 2)
# The number of features whose Bayes factors one step integrates.
_CANDIDATE_COUNT = 16
_TINY = 1e-12


class Regressions(NamedTuple):
    """The sufficient statistics of n regressions on the same D centered, standardized features."""

    grams: np.ndarray  # (n, D, D), or (1, D, D) if they share one design
    cross_products: np.ndarray  # (n, D)
    response_squares: np.ndarray  # (n,): including those of the prior of σₜ²
    dof: np.ndarray  # (n,): including those of that prior
    signal_shares: np.ndarray  # eₜ, (n,)

    def compute_detectable_variance(self) -> float:
        """Return the ω from which a typical feature's likelihood differs from that at ω = 0."""
        information = self.signal_shares * self.grams.diagonal(0, 1, 2).mean(1)
        return 1 / max(float(np.linalg.norm(information)), _TINY)


class StepwiseFit:
    """The regressions given ω, through C = I + eₜ X diag(ω) Xᵀ.

    Args:
        regressions: The data.
        variances: The initial ω, (D,), which is 0 for an excluded feature.
    """

    def __init__(self, regressions: Regressions, variances: np.ndarray) -> None:
        n, D = regressions.cross_products.shape
        self.regressions = regressions
        self.variances = np.zeros(D)
        self.information = np.broadcast_to(regressions.grams.diagonal(0, 1, 2), (n, D))  # xᵀC⁻¹x
        self.scores = regressions.cross_products  # xᵀC⁻¹y
        self.residual_squares = regressions.response_squares  # yᵀC⁻¹y
        self.variance_grid = regressions.compute_detectable_variance() * _VARIANCE_RATIOS
        # XᵀC⁻¹X = XᵀX − Σ gain · column columnᵀ, over the updates so far.
        self._columns = np.empty((n, 1, D))
        self._gains = np.empty((n, 0))
        for feature in np.flatnonzero(variances).tolist():
            self.set_variance(feature, variances[feature])

    def set_variance(self, feature: int, variance: float) -> None:
        count = self._gains.shape[1]
        if count == self._columns.shape[1]:
            self._columns = np.concatenate([self._columns, np.empty_like(self._columns)], 1)
        previous = self._columns[:, :count]
        reduction = (self._gains * previous[:, :, feature])[:, None] @ previous
        column = self.regressions.grams[:, feature] - reduction[:, 0]
        change = self.regressions.signal_shares * (variance - self.variances[feature])
        gain = change / np.maximum(1 + change * column[:, feature], _TINY)
        score = self.scores[:, feature]
        self.information = self.information - gain[:, None] * column**2
        self.scores = self.scores - (gain * score)[:, None] * column
        self.residual_squares = self.residual_squares - gain * score**2
        self.variances[feature] = variance
        self._columns[:, count] = column
        self._gains = np.column_stack([self._gains, gain])

    def compute_coefficients(self) -> np.ndarray:
        """Return the posterior means, (n, D)."""
        return np.outer(self.regressions.signal_shares, self.variances) * self.scores

    def compute_effective_dof(self) -> np.ndarray:
        """Return the data's share in each coefficient's posterior precision, (n, D)."""
        return np.outer(self.regressions.signal_shares, self.variances) * self.information

    def estimate_variances(self) -> np.ndarray:
        """Return ω, with MacKay's estimate wherever the grid's largest value limits it."""
        penalties = self.compute_coefficients() * self.scores
        noise = (self.residual_squares - penalties.sum(1)).clip(_TINY) / self.regressions.dof
        steps = (penalties / noise[:, None]).sum(0) / self.compute_effective_dof().sum(0).clip(
            _TINY
        )
        is_limited = self.variances * np.exp(_LOG_STEP) > self.variance_grid[-1]
        return self.variances * np.where(is_limited, steps.clip(1), 1)

    def compute_log_weights(self, is_optional: np.ndarray) -> np.ndarray:
        """Return the log prior of a new ω on `variance_grid`, given the selected optional features.

        It mixes the horseshoe's tail with a log-normal around each selected ω. So after many strong
        features, a barely detectable one is more probably noise.
        """
        selected = self.variances[is_optional & (self.variances > 0)]
        log_kernels = -(np.log(self.variance_grid / selected[:, None]) ** 2) / 2
        log_kernels -= logsumexp(log_kernels, 1, keepdims=True)
        weights = CONFIG.selection_tail_weight * np.exp(_LOG_WEIGHTS) + np.exp(log_kernels).sum(0)
        return np.log(weights / weights.sum())

    def find_best_addition(self, log_weights: np.ndarray) -> tuple[int, float, float]:
        """Return the excluded feature with the highest Bayes factor, its ω, and its log factor."""
        excluded = np.flatnonzero(self.variances == 0)
        information = self.regressions.signal_shares[:, None] * self.information[:, excluded].clip(
            0
        )
        weights = self.regressions.signal_shares / self.residual_squares.clip(_TINY)
        squares = weights[:, None] * self.scores[:, excluded] ** 2
        dof = self.regressions.dof

        def compute_log_factors(variances: np.ndarray, indices: slice | np.ndarray) -> np.ndarray:
            """Return the log Bayes factors (variances, indices) at fixed values of ω."""
            ratios = 1 + variances[:, None, None] * information[:, indices]
            explained = (variances[:, None, None] * squares[:, indices] / ratios).clip(0, 1 - _TINY)
            return -(np.log(ratios).sum(1) + dof @ np.log1p(-explained)) / 2

        # Two values of ω suffice to find the candidates.
        rough = compute_log_factors(self.variance_grid[[3, 9]], slice(None)).max(0)
        candidates = np.argsort(-rough, kind="stable")[:_CANDIDATE_COUNT]
        log_terms = compute_log_factors(self.variance_grid, candidates) + log_weights[:, None]
        log_factors = logsumexp(log_terms, 0)
        best = log_factors.argmax()
        variance = self.variance_grid[log_terms[:, best].argmax()]
        return excluded[candidates[best]], variance, log_factors[best]


def compute_prior_odds(selected_count: int, feature_count: int) -> float:
    """Return the odds of one more feature, under a uniform prior of the selected fraction."""
    return (selected_count + 1) / max(feature_count - selected_count, 1)


def improve_selection(
    regressions: Regressions, variances: np.ndarray, is_optional: np.ndarray, max_count: int
) -> np.ndarray:
    """Return ω after one pass that replaces or removes each selected feature, and then adds more.

    Args:
        regressions: The data.
        variances: The current ω, (D,).
        is_optional: (D,): False for a feature whose ω is positive and constant.
        max_count: The largest number of optional features to select.
    """
    fit = StepwiseFit(regressions, variances)
    optional_count = int(is_optional.sum())

    def count_selected() -> int:
        return int(np.count_nonzero(fit.variances[is_optional]))

    def propose_addition() -> tuple[int, float, float]:
        feature, variance, log_factor = fit.find_best_addition(fit.compute_log_weights(is_optional))
        odds = compute_prior_odds(count_selected(), optional_count)
        return feature, variance, log_factor + np.log(odds)

    selected = np.flatnonzero(is_optional & (variances > 0))
    for feature in selected[np.argsort(variances[selected], kind="stable")]:
        fit.set_variance(feature, 0.0)
        replacement, variance, log_odds = propose_addition()
        if log_odds > 0:
            fit.set_variance(replacement, variance)

    # Features can be detectable only together, because each is noise to the others.
    best_variances = fit.variances.copy()
    best_count = count_selected()
    gain = 0.0
    while count_selected() < min(
        best_count + CONFIG.selection_lookahead, max_count, optional_count
    ):
        feature, variance, log_odds = propose_addition()
        fit.set_variance(feature, variance)
        gain += log_odds
        if gain > 0:
            best_variances = fit.variances.copy()
            best_count = count_selected()
            gain = 0.0
    return best_variances
