"""The pointwise log-likelihood of rows or of cells, and the ArviZ groups that have its shape."""

import jax.numpy as jnp
import numpy as np

from gmgig_ppl import linalg
from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.sampled_factors import FactorInference, iter_samples
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.responses import ResponseModel
from gmgig_ppl.pipeline import FitResult


def select_pointwise_unit(
    pointwise: str | None, observations: Observations | None, posterior_predictive: bool
) -> str:
    """Return "row" or "cell". LOO-PIT compares each predictive draw with one observed value."""
    if pointwise not in (None, "row", "cell"):
        raise ValueError(f"pointwise must be 'row' or 'cell', got pointwise={pointwise!r}.")
    if observations is None or observations.task is not None:
        return "row"
    return pointwise or ("cell" if posterior_predictive else "row")


def compute_cell_log_likelihood(
    responses: ResponseModel,
    family_sites: dict[str, Array],
    observations: Observations,
    eta: Array,
    residual_cov: Covariance,
) -> Array:
    """Return log p(y[n, t] | the other observed cells of row n) times its frequency, (N, d).

    The entries of the missing cells are arbitrary.
    """
    mask = observations.observed_mask
    frequencies, relative_variance = observations.split_weights(responses.has_scale)
    variance = residual_cov.diagonal()
    Y = responses.bind_rows(family_sites, variance, observations).fill_unobserved(
        observations.Y, mask
    )
    if not residual_cov.is_diagonal:
        # With Λ = R⁻¹ over the observed cells, y[t] has variance 1 / Λ[t, t] given the others, and
        # differs from its conditional mean by (Λ r)[t] / Λ[t, t].
        patterns, pattern_indices = np.unique(mask, axis=0, return_inverse=True)
        precisions = jnp.linalg.inv(linalg.mask_covariance(residual_cov.to_dense(), patterns))
        precision = precisions[pattern_indices.ravel()] if len(patterns) > 1 else precisions
        variance = 1 / precision.diagonal(axis1=1, axis2=2)
        eta = Y - variance * (precision @ jnp.where(mask, Y - eta, 0)[..., None])[..., 0]
    cells = responses.bind(
        family_sites, jnp.sqrt(variance * relative_variance), observations.trials
    ).get_distribution(eta)
    return frequencies[:, None] * cells.log_prob(Y)


def integrate_row_factors(
    result: FitResult, observations: Observations, sites: dict[str, Array], by_cell: bool
) -> np.ndarray:
    """Return the log-likelihood without the factors u, times each row's frequency.

    Args:
        result: A fit with row factors.
        observations: Its N training rows.
        sites: Samples (chains, draws, ...).
        by_cell: If False, the result is (chains, draws, N). Otherwise it is (chains, draws, N, d),
            for each cell given the other observed cells of its row.
    """
    batch_shape = sites["mu"].shape[:2]
    point_shape = observations.Y.shape[: 1 + by_cell]
    log_likelihood = np.empty((batch_shape[0] * batch_shape[1], *point_shape))
    for chunk in FactorInference.iter_chunks(result, observations):
        frequencies = chunk.rows.split_weights(result.model.responses.has_scale)[0]
        for index, sample in enumerate(iter_samples(result, sites)):
            posterior = chunk.infer_factors(sample)
            if by_cell:
                values = frequencies[:, None] * posterior.cell_log_densities
            else:
                values = frequencies * posterior.compute_log_density()
            log_likelihood[index, chunk.positions] = values
    return log_likelihood.reshape(*batch_shape, *point_shape)


def cast_discrete_responses(responses: ResponseModel, Y: np.ndarray) -> np.ndarray:
    """Return `Y` as integers if the family is discrete, which ArviZ infers from the dtype.

    An array with NaN keeps its dtype.
    """
    groups = responses.bind(responses.get_prior_medians(), np.ones(()), np.ones(())).groups
    is_discrete = all(group.get_distribution(np.zeros(())).support.is_discrete for group in groups)
    return Y.astype(int) if is_discrete and (Y % 1 == 0).all() else Y


def flatten_observed_cells(
    groups: dict[str, dict], coords: dict[str, list], dims: dict[str, list[str]]
) -> None:
    """Replace the dimensions (row, task) of `Y` by `cell`, which omits the missing cells.

    The group `constant_data` gets the `cell_row` and the `cell_task` of each cell.
    """
    rows, tasks = np.nonzero(~np.isnan(groups["observed_data"]["Y"]))
    for group in groups.values():
        if "Y" in group:
            group["Y"] = group["Y"][..., rows, tasks]
    groups["constant_data"] = {
        "cell_row": np.array(coords["row"])[rows],
        "cell_task": np.array(coords[dims["Y"][1]])[tasks],
    }
    dims |= {name: ["cell"] for name in ("Y", "cell_row", "cell_task")}
