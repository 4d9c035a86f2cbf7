"""The expected log density of independent cells with Gaussian predictors, and its derivatives.

The derivatives in a predictor's mean and variance, computed by Gauss–Hermite quadrature, define the
pseudo-observation whose posterior is a stationary point of the ELBO (Opper and Archambeau, 2009).
"""

from collections.abc import Mapping
from dataclasses import field, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl import backend
from gmgig_ppl.backend import STATIC, Array, Scalar, get_array_namespace, pytree_dataclass
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.likelihoods.base import SiteEstimate
from gmgig_ppl.model.cell_families import CellFamilies, CellGroup
from gmgig_ppl.model.families.base import build_quadrature_rule
from gmgig_ppl.model.responses import RESIDUAL_SCALE, ParameterSite, ResponseModel

# Added to each predictor's variance, in units of R, because a derivative divides by its root.
VARIANCE_JITTER = 1e-12
CHUNK_CELLS = 2048  # whose values at all nodes stay in the processor's cache
_GAUSSIAN_NODE_COUNT = 3  # exact up to the squared gradient in the log scale
_MAX_LOG_STEP = 1.0

_get_rule = cache(build_quadrature_rule)


class ParameterSums(NamedTuple):
    """Weighted sums over each output's cells, of the gradient g in its log parameters."""

    gradient: Array  # (outputs, width): of E[g]
    information: Array  # (outputs, width, width): of E[g] E[g]ᵀ
    variance: Array  # (outputs, width): of Var(g)


class CellExpectations(NamedTuple):
    """The derivatives of each cell's expected log density, times the cell's weight."""

    gradient: Array  # in the predictor's mean
    precision: Array  # −2 times that in the predictor's variance
    log_scale_gradient: Array


class CellSums(NamedTuple):
    value: Scalar  # the expected log-likelihood
    parameters: dict[str, ParameterSums]  # by site


@pytree_dataclass
class FamilyState:
    """The families and their sites. EM finds the mode of the log of each `learned` site."""

    sites: dict[str, Array]  # the initial or the fixed value of each
    learned: tuple[str, ...] = field(metadata=STATIC)
    responses: ResponseModel = field(metadata=STATIC)
    node_count: int = field(metadata=STATIC)

    @classmethod
    def from_observations(
        cls, responses: ResponseModel, observations: Observations, node_count: int
    ) -> Self:
        sites = responses.get_prior_medians() | responses.estimate_parameters(observations)
        return cls(sites, tuple(responses.parameter_sites), responses, node_count)

    def with_sites(self, sites: Mapping[str, Array]) -> Self:
        """Return the state with any of its sites in `sites` fixed at those values."""
        values = {name: sites.get(name, value) for name, value in self.sites.items()}
        learned = tuple(name for name in self.learned if name not in sites)
        return replace(self, sites=values, learned=learned)

    def init_log_parameters(self) -> dict[str, Array]:
        return {name: np.log(self.sites[name]) for name in self.learned}

    def with_log_parameters(self, log_parameters: Mapping[str, Array]) -> Self:
        values = {name: get_array_namespace(x).exp(x) for name, x in log_parameters.items()}
        return replace(self, sites=self.sites | values)

    def bind(self, scale: Array, trials: Array | None) -> CellFamilies:
        return self.responses.bind(self.sites, scale, trials)

    def integrate(
        self, cells: CellFamilies, y: Array, weights: Array, mean: Array, sd: Array
    ) -> tuple[CellSums, CellExpectations]:
        """Integrate over η ~ N(mean, sd²). The arrays have two axes, and equal shapes."""
        value: Scalar = 0.0
        parameter_sums: dict[str, ParameterSums] = {}
        expectations = []
        for group in cells.groups:
            sums, expectation = self._integrate_group(
                group, *map(group.take, (y, weights, mean, sd))
            )
            value = value + sums.value
            expectations.append(expectation)
            for name, new in sums.parameters.items():
                old = parameter_sums.get(name, (0, 0, 0))
                parameter_sums[name] = ParameterSums(
                    *(a + b for a, b in zip(old, new, strict=True))
                )
        return CellSums(value, parameter_sums), cells.merge(expectations)

    def _integrate_group(
        self, group: CellGroup, y: Array, weights: Array, mean: Array, sd: Array
    ) -> tuple[CellSums, CellExpectations]:
        xp = get_array_namespace(mean, sd, weights)
        family = group.family
        nodes, node_weights = _get_rule(
            _GAUSSIAN_NODE_COUNT if family.is_gaussian else self.node_count
        )
        derivatives = group.compute_derivatives(y, mean + sd * nodes[:, None, None])

        def average(values: Array, rule: np.ndarray = node_weights) -> Array:
            total = (rule @ values.reshape(len(nodes), -1)).reshape(values.shape[1:])
            return xp.where(weights.T > 0, total.T, 0).T

        gradients = dict(derivatives.log_parameter_gradients)
        log_scale_gradient = xp.zeros(weights.shape)
        if family.has_scale:
            gradients[RESIDUAL_SCALE] = xp.asarray(derivatives.log_scale_gradient)
            log_scale_gradient = weights * average(gradients[RESIDUAL_SCALE])

        parameter_sums = {}
        for name in gradients.keys() & self.learned:
            values = gradients[name].reshape(len(nodes), *weights.shape, -1)
            means = average(values)
            weighted = weights[..., None] * means
            variances = weights[..., None] * average(values**2) - weighted * means
            information = weighted.transpose(1, 2, 0) @ means.swapaxes(0, 1)
            outputs = np.broadcast_to(group.outputs, weights.shape[1:])
            parameter_sums[name] = ParameterSums(
                *(
                    backend.segment_sum(sums, outputs, len(self.responses.families))
                    for sums in (weighted.sum(0), information, variances.sum(0))
                )
            )
        sd_gradient = average(derivatives.eta_gradient, node_weights * nodes)
        expectations = CellExpectations(
            weights * average(derivatives.eta_gradient),
            -weights * sd_gradient / sd,
            log_scale_gradient,
        )
        return CellSums((weights * average(derivatives.value)).sum(), parameter_sums), expectations

    def compute_log_prior(self) -> Scalar:
        """Return the log density of the logs of the learned sites."""
        total: Scalar = 0.0
        for name in self.learned:
            site = self.responses.parameter_sites[name]
            squares = self._standardize(name) ** 2
            total = total - (squares + np.log(2 * np.pi * site.log_sd**2)).sum() / 2
        return total

    def _standardize(self, name: str) -> Array:
        site = self.responses.parameter_sites[name]
        values = self.sites[name]
        return (get_array_namespace(values).log(values) - site.log_median) / site.log_sd

    def update(self, sums: Mapping[str, ParameterSums]) -> dict[str, Array]:
        """Return the log of each learned site after one bounded step of Fisher scoring."""
        log_parameters = {}
        for name in self.learned:
            site = self.responses.parameter_sites[name]
            gradient, information, variance = sums[name]
            xp = get_array_namespace(gradient)
            gradient = gradient - site.to_table(self._standardize(name) / site.log_sd)
            curvature = add_prior_precision(
                site, information + variance[..., None] * np.eye(gradient.shape[1])
            )
            step = xp.linalg.solve(curvature, gradient[..., None])[..., 0][site.is_used]
            log_parameters[name] = xp.log(self.sites[name]) + _MAX_LOG_STEP * xp.tanh(
                step / _MAX_LOG_STEP
            )
        return log_parameters

    def estimate_sites(self, sums: Mapping[str, ParameterSums]) -> dict[str, SiteEstimate]:
        """Return each learned site, with the SD that the empirical information gives its log."""
        estimates = {}
        for name in self.learned:
            site = self.responses.parameter_sites[name]
            covariance = np.linalg.inv(add_prior_precision(site, sums[name].information))
            sd = covariance.diagonal(0, 1, 2)[site.is_used] ** 0.5
            estimates[name] = SiteEstimate(self.sites[name], sd, is_positive=True)
        return estimates


def add_prior_precision(site: ParameterSite, information: Array) -> Array:
    """Return `information` (outputs, width, width) plus the prior's, or plus 1 at the padding."""
    return information + site.to_table(site.log_sd**-2.0, 1.0)[..., None] * np.eye(
        site.positions.shape[1]
    )
