"""The second derivatives that couple a family's parameters with the coefficients."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg import block_diag

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.inference.likelihoods.base import Coupling
from gmgig_ppl.inference.likelihoods.cell_expectations import (
    CellSums,
    FamilyState,
    add_prior_precision,
)

_DIFFERENCE_STEP = 1e-5


def iter_parameter_couplings(
    family: FamilyState, compute_gradients: Callable[[FamilyState], tuple[Array, CellSums]]
) -> Iterator[Coupling]:
    """Yield the coupling of each learned site that is not orthogonal to θ, by finite differences.

    Args:
        family: At EM's solution.
        compute_gradients: Returns the expected log-likelihood's gradient in θ, and its `CellSums`.
    """
    for name in family.learned:
        site = family.responses.parameter_sites[name]
        if site.is_orthogonal:
            continue
        theta_gradient, sums = compute_gradients(family)
        if site.size * theta_gradient.size > limits.MAX_COUPLING_ELEMENTS:
            continue
        output_count, width = site.positions.shape
        # A task's cells depend on its own output's parameters only, so all outputs move at once.
        task_masks = np.eye(output_count)[..., None]
        cross = np.zeros((site.size + 1, *theta_gradient.shape))
        information = np.zeros((output_count, width, width))
        for column, indices in enumerate(site.positions.T):
            steps = _DIFFERENCE_STEP * np.isin(np.arange(site.size), indices)
            moved = family.with_log_parameters({name: np.log(family.sites[name]) + steps})
            new_theta_gradient, new_sums = compute_gradients(moved)
            cross[indices] = task_masks * (theta_gradient - new_theta_gradient) / _DIFFERENCE_STEP
            change = sums.parameters[name].gradient - new_sums.parameters[name].gradient
            information[:, column] = change / _DIFFERENCE_STEP
        blocks = add_prior_precision(site, (information + information.mT) / 2)
        is_used = site.is_used.ravel()
        curvature = block_diag(*blocks)[np.ix_(is_used, is_used)]
        yield Coupling(cross[:-1], curvature, site.log_sd.max() ** -2.0, name)
