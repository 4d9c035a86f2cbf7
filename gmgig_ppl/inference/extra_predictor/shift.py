"""How the coefficients' conditional mean depends on the value of the extra predictor.

The two compete for any part of Y that is linear in X, so they are strongly dependent. Every engine
moves the coefficients along with the predictor's sites. That has a unit Jacobian determinant.
"""

from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import backend, limits
from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.solvers.base import Solver
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision

_RELATIVE_EIGENVALUE_CUTOFF = 1e-10


class DesignProjection(NamedTuple):
    """Each task's weighted least-squares regression of values in the shape of Y on its x."""

    x: Array  # (N, P) or (N, d, P)
    task: Array | None
    weights: Array  # in the shape of Y; 0 in a cell that is not observed
    inverse_grams: Array  # (d, P, P)

    @classmethod
    def from_observations(
        cls, observations: Observations, design: DesignTransform, weights: Array
    ) -> Self:
        d = len(design.intercept_loc)
        limits.require_task_matrices(d, observations.X.shape[-1] + 1)
        x = design.transform_features(observations.X)
        # With the weights as Y, `iter_tasks` groups them like the rows.
        grouped = observations._replace(X=x, Y=weights).iter_tasks(d)
        grams = np.stack([rows.X.T * rows.Y @ rows.X for rows in grouped])
        norms = grams.diagonal(0, 1, 2) ** 0.5
        norms = np.where(norms > 0, norms, 1)
        scales = norms[:, :, None] * norms[:, None]
        inverse = np.linalg.pinv(grams / scales, _RELATIVE_EIGENVALUE_CUTOFF, hermitian=True)
        return cls(x, observations.task, weights, inverse / scales)

    def compute_coefficients(self, values: Array) -> Array:
        """Return the coefficients of the regression, (d, P)."""
        weighted = self.weights * values
        xp = get_array_namespace(weighted)
        if self.task is not None:
            d = len(self.inverse_grams)
            products = backend.segment_sum(weighted[:, None] * self.x, self.task, d)
        elif self.x.ndim == 3:
            products = xp.einsum("nt,ntp->tp", weighted, self.x)
        else:
            products = weighted.T @ self.x
        return xp.einsum("tpq,tq->tp", self.inverse_grams, products)


class CoefficientShift(NamedTuple):
    """The linear response of EM's solution to a change of the offset."""

    reference: Array  # the value of the extra predictor in EM's offset, in the shape of Y
    projection: DesignProjection
    precision: LikelihoodPrecision
    solver: Solver
    prior: CoefficientPrior

    def compute_z_change(self, values: Array) -> Array:
        """Return the change of E[z] if the extra predictor has these `values`."""
        # The likelihood's own precision makes the response to a linear function exact in any term.
        coefficients = self.projection.compute_coefficients(self.reference - values)
        gradient = self.precision.multiply(coefficients)
        return self.solver.compute_mean(self.solver.transform.apply_transpose(gradient))

    def compute_changes(self, values: Array) -> tuple[Array, Array]:
        """Return the changes of E[θ] and E[C]."""
        z = self.compute_z_change(values)
        effects = self.prior.compute_effects(z) - self.prior.compute_effects(0 * z)
        return self.prior.transform.apply(z), effects
