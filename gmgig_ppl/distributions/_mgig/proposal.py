"""The proposal that extends H one row at a time, built in a backward pass over the rows.

Given the leading block H₀, row k consists of the pivot s and the regression coefficients
b = H₀⁻¹h, with b | s ~ N(0, (φₖH₀ + Ψ₀/s)⁻¹). Integrating b out leaves the coupling factor
|φₖI + H₀⁻¹Ψ₀/s|^(−1/2). The backward pass approximates that factor by a correction to the ψ, φ
and concentrations of H₀, so that the proposal for each row accounts for the rows after it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gmgig_ppl.distributions._mgig.closed_form import solve_shift
from gmgig_ppl.distributions._mgig.gig import LogGIGKernel, build_adaptive_grid
from gmgig_ppl.distributions._mgig.piecewise_density import PiecewiseLogLinearDensity

_NODE_COUNT = 64
_GRID_LOG_DROP = 16  # The pivot's proposal is truncated at exp(−16) times its maximum.

# Near the gap, an eigenvalue below this lets a pivot vary over many orders of magnitude. A
# light-tailed proposal would then give rare, very large weights, so a tempered copy is mixed in.
_HEAVY_TAIL_MAX_EIGENVALUE = 1e-3
_HEAVY_TAIL_MAX_MARGIN = 0.25  # On a − (p − 1)/2.
_HEAVY_TAIL_GRID_LOG_DROP = 40
_HEAVY_TAIL_EXPONENT = 0.3
_HEAVY_TAIL_LOG_WEIGHT = -3

# Scales the interval on which the coupling factor is matched. It is tuned, and affects only the
# variance of the estimate.
_MATCHING_WIDTH_SCALE = 0.75


class BlockParameters(NamedTuple):
    """The diagonal parameters of a leading block of H, as in `GibbsTarget`. Each is (p,)."""

    psi: Array
    phi: Array
    concentrations: Array


class RowProposal(NamedTuple):
    """The proposal for row k.

    Attributes:
        parameters: The parameters of the block of rows 0 to k.
        correction: The term added to `parameters` for rows 0 to k − 1, which approximates the
            coupling factor of row k.
        kernel: The pivot's GIG kernel, without the coupling factor.
        log_kernel_maximum: The logarithm of that kernel at its mode.
        pivot_density: The proposal density of log(pivot / kernel.mode).
    """

    parameters: BlockParameters
    correction: BlockParameters
    kernel: LogGIGKernel
    log_kernel_maximum: Array
    pivot_density: PiecewiseLogLinearDensity


def has_heavy_tails(eigenvalues: Array, concentration: Array) -> Array:
    """Return whether some y is small and a is near the gap, on the coordinates where y > 0."""
    active = eigenvalues > 0
    active_count = jnp.sum(active, dtype=eigenvalues.dtype)
    is_near_gap = concentration - (active_count - 1) / 2 < _HEAVY_TAIL_MAX_MARGIN
    return jnp.any(active & (eigenvalues < _HEAVY_TAIL_MAX_EIGENVALUE)) & is_near_gap


def build_row_proposals(eigenvalues: Array, concentration: Array) -> RowProposal:
    """Build the proposals for MGIG(diag(y), I, a), restricted to the coordinates where y > 0.

    Args:
        eigenvalues: y, shape (p,).
        concentration: a, a scalar.

    Returns:
        One proposal per row, stacked on a leading axis of length p.
    """
    index = jnp.arange(len(eigenvalues))
    active = eigenvalues > 0
    needs_heavy_tails = has_heavy_tails(eigenvalues, concentration)

    def eliminate_row(
        parameters: BlockParameters, row_index: Array
    ) -> tuple[BlockParameters, RowProposal]:
        preceding = active & (index < row_index)
        proposal = _build_row_proposal(parameters, row_index, preceding, needs_heavy_tails)
        return jax.tree.map(jnp.add, parameters, proposal.correction), proposal

    full_parameters = BlockParameters(
        psi=jnp.where(active, eigenvalues, 1),
        phi=jnp.ones_like(eigenvalues),
        concentrations=jnp.full_like(eigenvalues, concentration),
    )
    _, proposals = lax.scan(eliminate_row, full_parameters, index, reverse=True)
    return proposals


def _build_row_proposal(
    parameters: BlockParameters, row_index: Array, preceding: Array, needs_heavy_tails: Array
) -> RowProposal:
    """Build the proposal for one row. `preceding`, shape (p,), masks the active rows before it."""
    psi, phi, concentration = (parameter[row_index] for parameter in parameters)
    pivot_nu = concentration - jnp.sum(preceding, dtype=concentration.dtype) / 2
    kernel = LogGIGKernel.from_parameters(psi, phi, pivot_nu)
    spectral_density = _SpectralDensity.from_parameters(parameters, preceding)

    def compute_offsets(x: Array) -> Array:
        """Return ψⱼ / (φₖs), shape (node_count, p), at the pivots s = mode · eˣ."""
        return parameters.psi / (phi * kernel.mode * jnp.exp(x[:, None]))

    def compute_log_density(x: Array) -> Array:
        mean_logs = spectral_density.compute_mean_log1p(compute_offsets(x))
        return -kernel.compute_log_drop(x) - jnp.sum(mean_logs, axis=1, where=preceding) / 2

    # The coupling factor adds between 0 and half the number of preceding rows to the pivot's ν.
    bounding_kernels = LogGIGKernel.from_parameters(psi, phi, jnp.stack([pivot_nu, concentration]))
    (lower, _), (_, upper) = (
        jnp.log(bounding_kernels.mode / kernel.mode) + bound
        for bound in bounding_kernels.compute_bounds(_GRID_LOG_DROP)
    )
    log_drop = jnp.where(needs_heavy_tails, _HEAVY_TAIL_GRID_LOG_DROP, _GRID_LOG_DROP)
    nodes = build_adaptive_grid(
        lambda x: compute_log_density(x)[None], lower, upper, _NODE_COUNT, log_drop
    )
    log_weights = jax.nn.log_softmax(compute_log_density(nodes))
    tempered = (
        _HEAVY_TAIL_EXPONENT * log_weights
        + (1 - _HEAVY_TAIL_EXPONENT) * jnp.max(log_weights)
        + _HEAVY_TAIL_LOG_WEIGHT
    )
    mixture = jnp.logaddexp(log_weights, jnp.where(needs_heavy_tails, tempered, -jnp.inf))

    weights = jnp.exp(log_weights)
    node_corrections = _match_coupling_factor(
        spectral_density.compute_matching_points(), compute_offsets(nodes)
    )
    correction = BlockParameters(*(preceding * (weights @ values) for values in node_corrections))
    log_kernel_maximum = (
        pivot_nu * jnp.log(kernel.mode) - kernel.left_coefficient - kernel.right_coefficient
    )
    pivot_density = PiecewiseLogLinearDensity.from_log_density(nodes, mixture)
    return RowProposal(parameters, correction, kernel, log_kernel_maximum, pivot_density)


class _SpectralDensity(NamedTuple):
    """For each coordinate, the large-p distribution of the eigenvalues g of a leading block.

    It is a mixture of a Marchenko–Pastur distribution and its reflection in log g, which have the
    same support.

    Attributes:
        center: The geometric mean of the support's endpoints, shape (p,).
        dispersion: The mean of the Marchenko–Pastur component divided by `center`, minus 1.
        reflected_weight: The mixture weight of the reflected component, shape (p,).
    """

    center: Array
    dispersion: Array
    reflected_weight: Array

    @classmethod
    def from_parameters(cls, parameters: BlockParameters, active: Array) -> "_SpectralDensity":
        """Build the density of the block that `active`, shape (p,), selects."""
        active_count = jnp.maximum(jnp.sum(active, dtype=parameters.psi.dtype), 1)
        mean_concentration = jnp.sum(parameters.concentrations, where=active) / active_count
        y = parameters.psi * parameters.phi
        # A very large eigenvalue removes an inactive coordinate from the shift equation.
        masked_y = jnp.where(active, y, jnp.finfo(y.dtype).max ** 0.5)
        shift = solve_shift(masked_y, jnp.maximum(mean_concentration, 0))
        z = jnp.sqrt(y + shift**2)
        return cls(
            center=(z + shift) / parameters.phi,
            dispersion=jnp.sum((active | jnp.eye(len(y), dtype=bool)) / (z + z[:, None]), axis=1),
            reflected_weight=y / (z + shift) / (2 * z),
        )

    def compute_mean_log1p(self, offsets: Array) -> Array:
        """Return E[log(1 + offsets / g)] up to a constant, for `offsets` of shape (..., p)."""
        d = self.dispersion

        def compute_mean_log(c: Array) -> Array:
            """Return E[log(g + c)] under the Marchenko–Pastur component, in units of `center`."""
            excess = (c + c * (c + 4 * d + 2) / (1 + jnp.sqrt(1 + c * (c + 4 * d + 2)))) / 2
            u = 1 + d + excess
            return jnp.log(u) - (1 + d) / u + jnp.log1p(d / (1 + excess)) / d

        min_ratio = jnp.finfo(d.dtype).tiny ** 0.4  # Keeps the squares of the ratios finite.
        ratios = jnp.clip(offsets / self.center, min_ratio, 1 / min_ratio)
        direct = compute_mean_log(ratios)
        reflected = compute_mean_log(1 / ratios) + jnp.log(ratios)
        return (1 - self.reflected_weight) * direct + self.reflected_weight * reflected

    def compute_matching_points(self) -> Array:
        """Return three ascending eigenvalues per coordinate, shape (3, p)."""
        d = _MATCHING_WIDTH_SCALE * self.dispersion
        width = 1 + d + jnp.sqrt(d * (2 + d))
        return jnp.stack([self.center / width, self.center, self.center * width])


def _match_coupling_factor(points: Array, offsets: Array) -> BlockParameters:
    """Fit a log g − φg/2 − ψ/2g to −½ log(1 + offset/g), by equating derivatives at three g.

    Args:
        points: The three values of g per coordinate, shape (3, p).
        offsets: Shape (node_count, p).

    Returns:
        ψ, φ and a, each of shape (node_count, p).
    """
    low, middle, high = points
    fractions = [point / (point + offsets) for point in points]
    psi = offsets * fractions[0] * fractions[1] * fractions[2]
    phi = offsets / (low + offsets) * offsets / (middle + offsets) / (high + offsets)
    return BlockParameters(psi, phi, (1 - fractions[1] + phi * middle - psi / middle) / 2)
