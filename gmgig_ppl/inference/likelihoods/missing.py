"""Gaussian likelihoods with correlated residuals and missing cells in Y.

Let Λ = R⁻¹, and let m be the missing outputs of a row. Given the row's other outputs, its missing
residuals are Gaussian with covariance Λ_mm⁻¹ and mean −Λ_mm⁻¹ Λ_mo r_o.
"""

from dataclasses import field, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np

from gmgig_ppl import backend, limits, linalg
from gmgig_ppl.backend import STATIC, Array, PyTree, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.inference.likelihoods.base import (
    CoefficientConditional,
    CoefficientDraw,
    ExpectedLogLikelihood,
    LikelihoodTerm,
    QuadraticExpansion,
)
from gmgig_ppl.inference.likelihoods.gaussian import JointGaussianLikelihood, compute_log_likelihood
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.inference.solvers.base import CoefficientCovariance
from gmgig_ppl.inference.solvers.precision import (
    BlockDiagonalPrecision,
    DensePrecision,
    LikelihoodPrecision,
)
from gmgig_ppl.linalg import Covariance, Dense

# Up to this many coefficients, intervals use the exact precision of the observed cells. Above it,
# they use each task's own rows and ignore the correlations.
_MAX_EXACT_COEFFICIENTS = 1500
# The number of array elements in the temporaries of one chunk of rows.
_CHUNK_ELEMENTS = 2**16
_PRECISION_CHUNK_ELEMENTS = 2**21
# From this many incomplete rows on, rows with few missing cells are processed separately.
_MIN_ROWS_FOR_GROUPS = 512


class IncompleteRows(NamedTuple):
    """Rows with at most h missing cells each.

    A row with fewer lists dummy outputs d, d + 1, … as missing too. They have unit variance and
    are independent of the real outputs, so every row has the same shapes and no mask is needed.
    """

    x: Array  # (n, 1 or d, P)
    y: Array  # (n, d), with 0 in the missing cells
    missing_indices: Array  # (n, h)
    precisions: Array  # (n,)


@pytree_dataclass
class ImputedGaussianLikelihood(LikelihoodTerm):
    """The missing cells are latent variables with their own factor in q.

    The auxiliary state is the θ that they are imputed from, divided by `coefficient_scale`.
    """

    # The Gram matrix and the weight of all rows, and the sums over y of the complete rows.
    complete: JointGaussianLikelihood
    groups: tuple[tuple[Array, IncompleteRows], ...]  # with their weights, (n,)
    coefficient_scale: Array  # (d, P)
    has_unit_frequencies: bool = field(metadata=STATIC)

    @classmethod
    def from_observations(
        cls,
        complete: JointGaussianLikelihood,
        observations: Observations,
        design: DesignTransform,
        coefficient_scale: Array,
    ) -> Self:
        """`complete` is the likelihood of the complete rows among `observations`."""
        d = len(coefficient_scale)
        has_unit_frequencies = bool(np.isin(observations.row_frequencies, (0, 1)).all())
        rows = observations.take(observations.used_row_mask & ~observations.observed_mask.all(1))
        observed_mask = rows.observed_mask
        missing_counts = d - observed_mask.sum(1)
        max_count = int(missing_counts.max())
        limits.require_memory(
            4 * rows.row_count * max_count**2,
            "the missing cells of Y",
            "Use residual_cov='diagonal'.",
        )
        x = design.transform_features(rows.X.reshape(rows.row_count, -1, rows.X.shape[-1]))
        if rows.layout == "paired":
            x = np.where(observed_mask[..., None], x, 0)
        offset = design.intercept_loc + (0 if rows.offset is None else rows.offset)
        y = np.where(observed_mask, rows.Y - offset, 0)

        flat_x = x.reshape(rows.row_count, -1)
        gram = (flat_x.T * rows.row_weights @ flat_x).reshape(complete.gram.shape)
        log_precisions = rows.row_frequencies * np.log(rows.row_precisions) @ observed_mask
        complete = replace(
            complete,
            gram=complete.gram + gram,
            weight=complete.weight + rows.row_frequencies.sum(),
            log_precision_sum=complete.log_precision_sum + log_precisions.sum(),
        )

        # The cost of a row is cubic in its group's h, and each group is compiled separately.
        widths = {max_count}
        if rows.row_count >= _MIN_ROWS_FOR_GROUPS:
            widths |= {-(-max_count // 4), -(-max_count // 2)}
        groups = []
        previous_width = 0
        for width in sorted(widths):
            selected = (previous_width < missing_counts) & (missing_counts <= width)
            previous_width = width
            if selected.any():
                candidates = np.pad(observed_mask[selected], ((0, 0), (0, width)))
                indices = np.argsort(candidates, axis=1, kind="stable")[:, :width].copy()
                group = IncompleteRows(
                    x[selected], y[selected], indices, rows.row_precisions[selected]
                )
                groups.append((rows.row_weights[selected], group))
        return cls(complete, tuple(groups), coefficient_scale, has_unit_frequencies)

    @property
    def total_weight(self) -> Array:
        return self.complete.total_weight

    @property
    def operation_count(self) -> float:
        d, P = self.coefficient_scale.shape
        shapes = [rows.missing_indices.shape for _, rows in self.groups]
        return float(sum(4 * n * (h**3 + d * (d + P)) for n, h in shapes))

    def has_conjugate_residuals(self, sampling: bool) -> bool:
        # A frequency is a power of the density of the observed cells. Sampling the other cells once
        # per row does not preserve that density as a function of R.
        return self.has_unit_frequencies or not sampling

    def init_auxiliary(self) -> Array:
        return np.zeros_like(self.coefficient_scale)

    def impute(
        self, theta: Array, residual_cov: Covariance, key: Array | None = None
    ) -> tuple[JointGaussianLikelihood, Scalar]:
        """Return the likelihood of the completed rows, and the entropy of the missing cells.

        With a `key` the missing cells are drawn. Otherwise the sums are expectations over them.
        """
        precision = residual_cov.inverse().to_dense()
        sums = (self.complete.cross_products, self.complete.response_scatter.to_dense(), 0.0)
        for group_index, (weights, rows) in enumerate(self.groups):
            shape = rows.missing_indices.shape
            noise = None
            if key is not None:
                noise = jax.random.normal(jax.random.fold_in(key, group_index), shape)
            chunk_size = max(_CHUNK_ELEMENTS // (shape[1] ** 2 + len(theta)), 1)
            sum_chunk = partial(_sum_imputed_rows, theta, _add_dummy_outputs(precision, shape[1]))
            group_sums = backend.sum_over_chunks(sum_chunk, weights, (rows, noise), chunk_size)
            sums = jax.tree.map(lambda total, part: total + part, sums, group_sums)
        cross_products, response_scatter, entropy = sums
        completed = replace(
            self.complete, cross_products=cross_products, response_scatter=Dense(response_scatter)
        )
        return completed, entropy

    def expand(
        self, auxiliary: Array, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        completed, entropy = self.impute(auxiliary * self.coefficient_scale, residual_cov)
        return completed.expand((), theta, residual_cov)._replace(context=(completed, entropy))

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        completed, entropy = expansion.context
        value, scatter, _ = completed.compute_expectation(
            expansion, theta, covariance, residual_cov
        )
        return ExpectedLogLikelihood(value + entropy, scatter, theta / self.coefficient_scale)

    def sample_coefficients(
        self,
        key: Array,
        conditional: CoefficientConditional,
        nuts_state: NUTSState | None,
        nuts_config: NUTSConfig,
    ) -> CoefficientDraw:
        imputation_key, coefficient_key = jax.random.split(key)
        completed, _ = self.impute(conditional.theta, conditional.residual_cov, imputation_key)
        return completed.sample_coefficients(coefficient_key, conditional, nuts_state, nuts_config)

    def compute_marginal_precision(self, residual_cov: Covariance) -> DensePrecision:
        """Return the precision over θ with the missing cells integrated out."""
        d, P = self.coefficient_scale.shape
        precision = residual_cov.inverse().to_dense()
        chunk_size = max(_PRECISION_CHUNK_ELEMENTS // ((d + P) ** 2 * len(self.complete.gram)), 1)
        total = self.complete.compute_dense_precision(precision)
        for weights, rows in self.groups:
            sum_chunk = partial(_sum_lost_precisions, precision)
            total = total - backend.sum_over_chunks(sum_chunk, weights, rows, chunk_size)
        return DensePrecision(total)

    def compute_observed_precision(
        self, auxiliary: PyTree, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        d, P = self.coefficient_scale.shape
        if d * P <= _MAX_EXACT_COEFFICIENTS:
            return self.compute_marginal_precision(residual_cov)
        grams = []
        for task in range(d):
            design = task % len(self.complete.gram)
            gram = self.complete.gram[design, :, design]
            for weights, rows in self.groups:
                is_missing = (rows.missing_indices == task).any(1)
                x = rows.x[is_missing, design]
                gram = gram - x.T * weights[is_missing] @ x
            grams.append(gram)
        return BlockDiagonalPrecision(np.stack(grams) / residual_cov.diagonal()[:, None, None])


@pytree_dataclass
class MarginalizedGaussianLikelihood(ImputedGaussianLikelihood):
    """EM integrates the missing cells out of q(θ), which needs a dense solve.

    Imputation makes q(θ) as narrow as if the missing cells were observed. With many of them, the
    ELBO then overestimates the cost of a signal, and shrinks it to 0. Gibbs sampling still imputes.
    """

    def init_auxiliary(self) -> PyTree:
        return ()

    def expand(
        self, auxiliary: PyTree, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        # By Fisher's identity, the completed rows have the gradient of the marginal likelihood.
        gradient = self.impute(theta, residual_cov)[0].compute_gradient(theta, residual_cov)
        return QuadraticExpansion(self.compute_marginal_precision(residual_cov), gradient, ())

    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        completed, entropy = self.impute(theta, residual_cov)
        scatter = completed.compute_scatter(theta) + completed.compute_scatter_increase(covariance)
        precision = residual_cov.inverse().to_dense()
        for weights, rows in self.groups:
            # The imputed cells depend on θ, so a change of the predictor changes the completed
            # residuals by this projection of it.
            lost_precisions = _compute_lost_precisions(precision, rows.missing_indices)
            projection = np.eye(len(theta)) - residual_cov @ lost_precisions
            covariances = weights[:, None, None] * covariance.compute_predictor_covariance(rows.x)
            scatter += Dense((projection @ covariances @ projection.mT - covariances).sum(0))
        value = compute_log_likelihood(scatter, self.total_weight, residual_cov)
        value = value + self.complete.log_precision_sum / 2
        return ExpectedLogLikelihood(value + entropy, scatter, ())


def _add_dummy_outputs(precision: Array, dummy_count: int) -> Array:
    return linalg.extend_with_identity(precision, len(precision) + dummy_count)


def _get_pair_indices(precision: Array, missing_indices: Array) -> Array:
    """Return the flat index in `precision` of each entry of Λ_mm, (n, h, h)."""
    return len(precision) * missing_indices[:, :, None] + missing_indices[:, None]


def _factorize_missing_covariances(precision: Array, missing_indices: Array) -> Array:
    """Return upper triangular factors of Λ_mm⁻¹, (n, h, h). `precision` has the dummy outputs."""
    return linalg.inverse_cholesky(precision.ravel()[_get_pair_indices(precision, missing_indices)])


def _sum_imputed_rows(
    theta: Array, precision: Array, weights: Array, chunk: tuple[IncompleteRows, Array | None]
) -> tuple[Array, Array, Array]:
    """Return Σ w x yᵀ, Σ w y yᵀ and the weighted entropy of the missing cells."""
    (x, y, missing_indices, row_precisions), noise = chunk
    xp = get_array_namespace(theta, precision, y)
    # A row's precision divides the covariance of its missing cells, and cancels in their scatter.
    frequencies = weights / row_precisions
    n, d = y.shape
    size = len(precision)
    predictor = x[:, 0] @ theta.T if x.shape[1] == 1 else (x * theta).sum(-1)
    factors = _factorize_missing_covariances(precision, missing_indices)

    # Missing entries of y are 0 and the log density is quadratic, so one Newton step gives
    # E[y_missing | y_observed].
    gradient = xp.take_along_axis((predictor - y) @ precision[:d], missing_indices, 1)
    whitened = xp.einsum("nij,ni->nj", factors, gradient)
    if noise is not None:
        whitened = whitened + noise / xp.where(weights > 0, weights, 1)[:, None] ** 0.5
    imputed = xp.einsum("nij,nj->ni", factors, whitened)
    cell_indices = size * np.arange(n)[:, None] + missing_indices
    imputed = backend.segment_sum(imputed.ravel(), cell_indices.ravel(), n * size)
    y = y + imputed.reshape(n, size)[:, :d]

    weighted_y = weights[:, None] * y
    scatter = y.T @ weighted_y
    if noise is None:
        covariances = backend.matmul_transposed(frequencies[:, None, None] * factors, factors)
        pair_indices = _get_pair_indices(precision, missing_indices)
        pair_sums = backend.segment_sum(covariances.ravel(), pair_indices.ravel(), size * size)
        scatter = scatter + pair_sums.reshape(size, size)[:d, :d]
    entropies = xp.log(factors.diagonal(axis1=1, axis2=2) * np.sqrt(2 * np.pi * np.e))
    entropy = frequencies @ (entropies * (missing_indices < d)).sum(1)
    cross_products = (x.reshape(n, -1).T @ weighted_y).reshape(*x.shape[1:], d)
    return cross_products, scatter, entropy


def _compute_lost_precisions(precision: Array, missing_indices: Array) -> Array:
    """Return Λ_·m Λ_mm⁻¹ Λ_m·, (n, d, d): how far a row's missing cells lower its precision."""
    extended = _add_dummy_outputs(precision, missing_indices.shape[1])
    factors = _factorize_missing_covariances(extended, missing_indices)
    whitened = factors.mT @ extended[:, : len(precision)][missing_indices]
    return whitened.mT @ whitened


def _sum_lost_precisions(precision: Array, weights: Array, rows: IncompleteRows) -> Array:
    """Return Σₙ wₙ lostₙ[t, u] xₙ[t, i] xₙ[u, j], (d, P, d, P)."""
    lost = weights[:, None, None] * _compute_lost_precisions(precision, rows.missing_indices)
    n, design_count, P = rows.x.shape
    d = len(precision)
    if design_count == 1:
        products = (rows.x.mT * rows.x).reshape(n, P * P)
        return (lost.reshape(n, d * d).T @ products).reshape(d, d, P, P).swapaxes(1, 2)
    weighted_x = (lost.swapaxes(0, 1)[..., None] * rows.x).reshape(d, n, d * P)
    return (rows.x.transpose(1, 2, 0) @ weighted_x).reshape(d, P, d, P)
