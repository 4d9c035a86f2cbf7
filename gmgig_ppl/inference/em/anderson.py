"""A fixed-point iteration with Anderson acceleration that never accepts a lower objective."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array, Scalar

_Info = TypeVar("_Info")

_HISTORY_SIZE = 8
_MAX_EXTRAPOLATION = 2.0  # in any one coordinate
_MIN_STEP_SIZE = 0.05
# Below this step of the map, a stall is attributed to rounding error in the objective.
_MAX_STALLED_RESIDUAL = 0.05
_CONVERGED_STEP_COUNT = 3
_RIDGE = 1e-8
_RELATIVE_ROUNDING_ERROR = 1e-14


class AndersonIteration(Generic[_Info]):
    """Maximizes an objective, given a map whose fixed points are its stationary points.

    A rejected candidate clears the history. The iteration then retries the map's own step from the
    best point, and halves that step after each further rejection. If that stalls, it starts again
    with only the coordinates in `ascent_mask`.

    Args:
        function: Returns the objective at a point, the map's image of that point, and by-products.
        initial_point: (n,).
        tolerance: A step counts towards convergence if it changes the objective by at most this.
        stall_tolerance: The same for the last, rejected step of a stalled iteration.
        ascent_mask: (n,): the coordinates in which the map's step is always an ascent direction.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], tuple[Scalar, Array, _Info]],
        initial_point: np.ndarray,
        tolerance: float,
        stall_tolerance: float = np.inf,
        ascent_mask: np.ndarray | None = None,
    ) -> None:
        self.best_point = initial_point
        self.best_value = -np.inf
        self.best_info: _Info | None = None
        self.trace: list[float] = []  # the best value after each iteration
        self._function = function
        self._tolerance = tolerance
        self._stall_tolerance = stall_tolerance
        self._ascent_mask = ascent_mask
        self._is_restricted = False  # whether `_residual` is 0 outside the mask
        self._candidate = initial_point
        self._residual = np.zeros_like(initial_point)  # the image of the best point, minus it
        self._image_differences = np.zeros((_HISTORY_SIZE, len(initial_point)))
        self._residual_differences = np.zeros_like(self._image_differences)
        # It is 2 for an extrapolated candidate, so that a rejection halves it to the plain step.
        self._step_size = 1.0
        self._last_change = 0.0  # of the objective; NaN if the last candidate was not finite
        self._converged_step_count = 0

    def has_converged(self) -> bool:
        """Return True if the iteration has stopped, and not at a large step that it cannot take."""
        if not (self.has_stopped() and np.isfinite(self._last_change)):
            return False
        is_flat = self._last_change <= max(self._stall_tolerance, self._tolerance)
        return bool(is_flat or np.abs(self._residual).max() <= _MAX_STALLED_RESIDUAL)

    def has_stopped(self) -> bool:
        """Return True after three steps within the tolerance, or once backtracking has stalled."""
        return (
            self._converged_step_count >= _CONVERGED_STEP_COUNT or self._step_size < _MIN_STEP_SIZE
        )

    def step(self) -> None:
        """Evaluate one candidate, and propose the next."""
        with np.errstate(all="ignore"):
            value, residual, info = self._evaluate(self._candidate)
            is_finite = bool(np.isfinite(value + residual.sum()))
            is_accepted = is_finite and value >= self.best_value
            change = abs(value - self.best_value)
            self._last_change = change if is_finite else np.nan
            extends_history = is_accepted and bool(self.trace) and not self._is_restricted
            if extends_history:
                slot = len(self.trace) % _HISTORY_SIZE
                residual_change = residual - self._residual
                self._residual_differences[slot] = residual_change
                self._image_differences[slot] = self._candidate - self.best_point + residual_change
            else:
                self._residual_differences[:] = 0
                self._image_differences[:] = 0
            if is_accepted:
                self._is_restricted = False
                self.best_point = self._candidate
                self.best_value = value
                self.best_info = info
                self._residual = residual
                self._step_size = 2.0 if extends_history else 1.0
            else:
                self._step_size /= 2
                self._restrict_if_stalled()

            if change <= self._tolerance + _RELATIVE_ROUNDING_ERROR * abs(self.best_value):
                self._converged_step_count += 1
            elif is_accepted:
                self._converged_step_count = 0
            self.trace.append(self.best_value)
            self._candidate = self.best_point + min(self._step_size, 1) * self._residual
            if extends_history:
                self._candidate += self._compute_extrapolation()

    def _restrict_if_stalled(self) -> None:
        mask = self._ascent_mask
        if self._step_size < _MIN_STEP_SIZE and not self._is_restricted and np.any(mask):
            self._is_restricted = True
            self._residual = self._residual * mask
            self._step_size = 1.0

    def _evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray, _Info | None]:
        try:
            value, image, info = self._function(point)
        except np.linalg.LinAlgError:  # an extrapolated covariance is not positive definite
            return np.nan, point, None
        return float(value), np.asarray(image) - point, info

    def _compute_extrapolation(self) -> np.ndarray:
        """Return the change of the image that minimizes the linearized residual's norm."""
        gram = self._residual_differences @ self._residual_differences.T
        try:
            factor = linalg.inverse_cholesky(gram + np.diag(_RIDGE * gram.diagonal() + 1e-30))
        except np.linalg.LinAlgError:  # the differences overflowed
            return np.zeros_like(self._residual)
        coefficients = self._residual_differences @ self._residual @ factor @ factor.T
        extrapolation = -coefficients @ self._image_differences
        if (self._residual + extrapolation) @ self._residual < 0:
            # The map leads away from this fixed point, so it is a saddle point of the objective.
            extrapolation = -extrapolation
        return extrapolation * min(1, _MAX_EXTRAPOLATION / np.abs(extrapolation).max())
