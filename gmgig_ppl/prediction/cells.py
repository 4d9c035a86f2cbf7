"""The marginal distributions of an array of cells, whose outputs may have different families."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from gmgig_ppl.backend import Array, PyTree
from gmgig_ppl.model.cell_families import CellFamilies, CellGroup
from gmgig_ppl.prediction.predictive import CellPredictive, select_predictive_type


@dataclass(frozen=True, eq=False)
class PredictiveCells:
    """The fields are those of `CellPredictive`, over the cells of all families."""

    families: CellFamilies
    mean: Array
    variance: Array
    residual_dof: Array
    factor_variance: Array | None = None

    def _build_predictive(self, group: CellGroup) -> CellPredictive:
        arrays = (self.mean, self.variance, self.residual_dof, self.factor_variance)
        parts = (array if array is None else group.take(array) for array in arrays)
        return select_predictive_type(group.family)(group, *parts)  # type: ignore[arg-type]

    def map_predictives(self, function: Callable[..., PyTree], *arrays: Array) -> PyTree:
        """Return `function(predictive, *its part of each array)` of each family, merged."""
        return self.families.map_groups(
            lambda group, *parts: function(self._build_predictive(group), *parts), *arrays
        )

    def compute_mean(self) -> Array:
        return self.map_predictives(CellPredictive.compute_mean)

    def compute_log_density(self, y: Array, observed_mask: Array) -> Array:
        """Return log p(y) of each cell. It is arbitrary where the cell is not observed."""
        y = self.families.fill_unobserved(y, observed_mask)
        return self.map_predictives(lambda cells, y: cells.compute_log_density(y), y)

    def leave_out(self, y: Array, observed_mask: Array, weight: Array) -> Self:
        """Apply `CellPredictive.leave_out`."""

        def compute_moments(cells: CellPredictive, y: Array, weight: Array) -> tuple[Array, Array]:
            remainder = cells.leave_out(y, weight)
            return remainder.mean, remainder.variance

        y = self.families.fill_unobserved(y, observed_mask)
        mean, variance = self.map_predictives(compute_moments, y, weight)
        return replace(self, mean=mean, variance=variance)
