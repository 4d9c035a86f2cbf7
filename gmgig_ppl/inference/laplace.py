"""The uncertainty of the hyperparameters around EM's solution, and its effect on θ.

The log of each variance is Gaussian, with the average information (Gilmour, Thompson and Cullis,
1995) as its precision. A Box–Cox power then gives each marginal its skewness. If a variance governs
the entries u of E[z], its log moves E[z] by Cov(z) u, which adds a low-rank term to the covariance
of θ (Kackar and Harville, 1984). docs/inference.md has the formulas.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.inference import hyperparameter_conditionals as conditionals
from gmgig_ppl.inference.em.result import EMResult
from gmgig_ppl.linalg import compute_symmetric_factor
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.covariance_priors import BetaPrimePrior
from gmgig_ppl.model.families import QUADRATURE_NODES, QUADRATURE_WEIGHTS
from gmgig_ppl.model.hyperpriors import (
    COVARIANCE_MULTIPLIERS,
    INTERCEPT_SLOPES,
    RESIDUAL_MULTIPLIER,
)

_SAMPLE_COUNT = 1000
# The low-rank term's share of a task's variance falls with the number of tasks. Past this number it
# is omitted, because it would triple the size of the posterior.
_MAX_TASKS_WITH_LOW_RANK_TERM = 500
# The Box–Cox powers for a variance that only its half-t prior determines, and for one whose
# estimates have no sampling error. In between, the power matches the likelihood's skewness.
_PRIOR_POWER = 1 / 2
_DATA_POWER = -1 / 3
_MIN_POWER = 1e-3
_MAX_LOG_SDS = 4.0
_MIN_RELIABILITY = 1e-6
# Under a horseshoe prior, the variance of a feature is a parameter if it has this many effective
# degrees of freedom. Each parameter has arrays of the size of z, so their number is limited.
_MIN_SELECTED_DOF = 0.25
_MAX_SELECTED_PARAMETERS = 100


class _Direction(NamedTuple):
    """One scalar parameter."""

    site: str
    u: Array  # (d + Q, P): the derivative of the prior covariance of z, times E[z]
    dof: Scalar  # of the entries of z that a variance governs
    prior_curvature: float


@dataclass(frozen=True, eq=False)
class HyperparameterPosterior:
    """There are H scalar parameters, each a deviation from EM's solution.

    A variance's parameter is the log of its ratio w to the solution. With a beta prime prior, an
    entry of Ω has the parameter of its product with the scale of Σ.
    """

    result: EMResult
    sites: np.ndarray  # (H,): the site of each parameter
    covariance: np.ndarray  # (H, H)
    # (H,): ρ, the variance's share in the sum of itself and its estimates' sampling variance.
    reliability: np.ndarray
    responses: np.ndarray  # (H, d + Q, P): the derivatives of E[z]

    @classmethod
    def from_em_result(cls, result: EMResult) -> "HyperparameterPosterior":
        solver = result.build_solver()
        directions = list(_iter_directions(result))
        sites = np.array([direction.site for direction in directions])
        u = np.stack([direction.u for direction in directions]).reshape(len(sites), -1)
        responses = np.stack([solver.compute_mean(direction.u) for direction in directions])
        products = u @ responses.reshape(u.shape).T
        norms = (u**2).sum(1)
        dof = np.array([direction.dof for direction in directions])
        # Twice the average information. A factor of R acts as the inverse factor of the prior.
        is_residual = sites == RESIDUAL_MULTIPLIER
        information = np.where(is_residual | is_residual[:, None], 0, u @ u.T) - products
        norms = np.where(is_residual, dof, norms)
        information += np.diag(is_residual * norms)
        reliability = information.diagonal() / np.where(norms > 0, norms, 1)
        reliability = reliability.clip(_MIN_RELIABILITY, 1)

        # The observed information is larger where the prior holds a variance above its estimate.
        excess = ((1 - reliability) * (dof - norms)).clip(0) * (sites != INTERCEPT_SLOPES)
        eigenvalues, eigenvectors = np.linalg.eigh(information + np.diag(excess))
        precision = eigenvectors * eigenvalues.clip(0) @ eigenvectors.T / 2
        to_sites = np.eye(len(sites))
        to_sites[np.ix_(sites == "Omega", sites == COVARIANCE_MULTIPLIERS["Sigma"])] = -1
        precision += to_sites.T * [direction.prior_curvature for direction in directions] @ to_sites
        return cls(result, sites, np.linalg.inv(precision), reliability, responses)

    @cached_property
    def _sds(self) -> np.ndarray:
        return self.covariance.diagonal() ** 0.5

    @cached_property
    def _is_variance(self) -> np.ndarray:
        return self.sites != INTERCEPT_SLOPES

    def _transform(self, normals: np.ndarray) -> np.ndarray:
        """Return the parameters (n, H) at these quantiles of their marginals, as normal scores.

        wᵖ is normal, with the mode and the curvature of the Gaussian in log w.
        """
        power = np.minimum(1 + (_DATA_POWER - 1) * self.reliability, _PRIOR_POWER)
        power = np.where(np.abs(power) < _MIN_POWER, _MIN_POWER, power)
        # At the bound of ½, the SD is half-normal.
        squares = np.minimum((power * self._sds) ** 2, np.where(power > 0, 1 / 2, 1 / 5))
        variance = squares / (1 - squares)
        powered = np.abs(1 - variance + np.sign(power) * variance**0.5 * normals)
        log_ratios = np.minimum(np.log(powered + 1e-12) / power, _MAX_LOG_SDS * self._sds)
        is_skewed = self._is_variance & self.responses.any((1, 2))
        return np.where(is_skewed, log_ratios, self._sds * normals)

    @cached_property
    def _nodes(self) -> np.ndarray:
        return self._transform(QUADRATURE_NODES[:, None])

    @cached_property
    def _total_variance_ratios(self) -> np.ndarray:
        """1 + ρ(w − 1) at each node: the ratio for the variance plus the sampling variance."""
        return 1 + self.reliability * np.expm1(self._is_variance * self._nodes)

    def get_typical_values(self) -> dict[str, Array]:
        """Return each site at the geometric mean of `_total_variance_ratios`.

        A normal interval with this variance has about the quantiles of the marginal Student t.
        """
        log_ratios = QUADRATURE_WEIGHTS @ np.log(self._total_variance_ratios)
        parameters = np.log1p(np.expm1(log_ratios) / self.reliability)
        parameters *= self.responses.any((1, 2))
        return {name: values[0] for name, values in self._to_sites(parameters[None]).items()}

    def get_residual_moments(self) -> tuple[float, float]:
        """Return the mean of R's ratio to EM's solution, and the variance of its log.

        The variance is conditional on the other parameters. What R shares with a variance between
        tasks does not change the spread of a prediction.
        """
        is_residual = self.sites == RESIDUAL_MULTIPLIER
        mean = (QUADRATURE_WEIGHTS @ np.exp(self._nodes[:, is_residual])).prod()
        return mean, (1 / np.linalg.inv(self.covariance).diagonal()[is_residual]).sum()

    def compute_z_moments(self) -> tuple[Array, Array]:
        """Return the mean (d + Q, P) and a factor (n, d + Q, P) of the change in E[z]."""
        # A shrinkage factor is linear in this function of w.
        changes = np.expm1(self._is_variance * self._nodes) / self._total_variance_ratios
        changes = np.where(self._is_variance, changes, self._nodes)
        means = QUADRATURE_WEIGHTS @ changes
        shift = np.tensordot(means, self.responses, 1)
        if self.result.problem.prior.task_count > _MAX_TASKS_WITH_LOW_RANK_TERM:
            return shift, self.responses[:0]
        scales = (QUADRATURE_WEIGHTS @ (changes - means) ** 2) ** 0.5 / self._sds
        factor = scales[:, None] * compute_symmetric_factor(self.covariance)
        return shift, np.tensordot(factor.T, self.responses, 1)

    def sample(self) -> dict[str, Array]:
        """Return samples (n, ...) of each hyperparameter, and of an Ω with a beta prime prior."""
        noise = np.random.default_rng(0).standard_normal((_SAMPLE_COUNT, len(self.sites)))
        normals = noise @ compute_symmetric_factor(self.covariance).T / self._sds
        return self._to_sites(self._transform(normals))

    def _to_sites(self, parameters: np.ndarray) -> dict[str, Array]:
        prior = self.result.problem.prior
        state = self.result.state
        changes = {site: parameters[:, self.sites == site] for site in dict.fromkeys(self.sites)}
        task_change = changes.get(COVARIANCE_MULTIPLIERS["Sigma"], 0)
        for name in conditionals.list_relative_multipliers(prior, "Sigma"):
            changes[name] = changes[name] - task_change
        values = {
            name: hyperprior.constrain(
                state.hyperparameters[name] + changes[name].reshape(-1, *hyperprior.shape)
            )
            for name, hyperprior in prior.hyperpriors.items()
        }
        if "Omega" in changes:
            Omega = state.covariance_parameters["Omega"].diagonal()
            feature_changes = np.zeros((len(parameters), len(Omega)))
            feature_changes[:, _list_parameter_features(self.result)] = changes["Omega"]
            values["Omega"] = Omega * np.exp(feature_changes - task_change)
        return values


def has_laplace_parameters(result: EMResult) -> bool:
    prior = result.problem.prior
    return bool(prior.hyperpriors) or not prior.covariances["Omega"].has_variational_factor


def _compute_feature_dof(result: EMResult) -> Array:
    _, count, prior_dominated_count = result.info.statistics["Omega"]
    return np.asarray(count - prior_dominated_count)


def _list_parameter_features(result: EMResult) -> np.ndarray:
    """Return the entries of Ω that are parameters: under a horseshoe prior, the best determined."""
    dof = _compute_feature_dof(result)
    if not result.prior.covariances["Omega"].selects_features:
        return np.arange(len(dof))
    count = np.clip(np.count_nonzero(dof > _MIN_SELECTED_DOF), 1, _MAX_SELECTED_PARAMETERS)
    return np.sort(np.argsort(-dof)[:count])


def _iter_directions(result: EMResult) -> Iterator[_Direction]:
    prior = result.prior
    d = prior.task_count
    D = prior.shrunk_count
    z = result.info.z
    traces = result.info.traces
    dof = conditionals.EffectiveDof.from_traces(traces)
    curvatures = {
        name: np.ravel(hyperprior.compute_curvature(result.state.hyperparameters[name]))
        for name, hyperprior in prior.hyperpriors.items()
    }

    def select(rows: slice | int, columns: slice | int) -> Array:
        u = np.zeros_like(z)
        u[rows, columns] = z[rows, columns]
        return u

    first_rows = {
        hyperpriors.SHARED_MULTIPLIER: d,
        hyperpriors.COVARIATE_MULTIPLIER: d + 1,
        hyperpriors.LATENT_MULTIPLIER: d + len(prior.effect_variance),
    }
    for name, first_row in first_rows.items():
        for row, curvature in enumerate(curvatures.get(name, ()), first_row):
            yield _Direction(name, select(row, slice(D)), dof.shrunk[row], curvature)
    name = hyperpriors.INTERCEPT_EFFECT_MULTIPLIER
    for row, curvature in enumerate(curvatures.get(name, ()), d + 1):
        yield _Direction(name, select(row, -1), dof.intercept[row], curvature)
    name = hyperpriors.INTERCEPT_MULTIPLIER
    for curvature in curvatures.get(name, ()):
        yield _Direction(name, select(slice(d), -1), dof.intercept[:d].sum(), curvature)
    for curvature in curvatures.get(RESIDUAL_MULTIPLIER, ()):
        residual_dof = result.problem.cell_count - conditionals.compute_total_dof(traces)
        yield _Direction(RESIDUAL_MULTIPLIER, -z, max(residual_dof, 0), curvature)

    feature_prior = prior.covariances["Omega"]
    has_feature_parameters = isinstance(feature_prior, BetaPrimePrior)
    if isinstance(feature_prior, BetaPrimePrior):
        column_dof = _compute_feature_dof(result)
        log_variances = np.log(result.info.effective_covariances["Omega"].diagonal())
        column_curvatures = feature_prior.marginal.compute_curvature(log_variances)
        for column in _list_parameter_features(result):
            u = select(slice(None), column) * prior.active_row_mask[:, None]
            yield _Direction("Omega", u, column_dof[column], float(column_curvatures[column]))
    for site in ("Sigma", "Omega"):
        name = COVARIANCE_MULTIPLIERS[site]
        for curvature in curvatures.get(name, ()):
            if site != prior.signal_site:  # only the covariance's own vectors determine it
                count = np.mean(result.info.statistics[site].vector_count) * d
                yield _Direction(name, np.zeros_like(z), 0.0, curvature + count / 2)
            elif has_feature_parameters:
                yield _Direction(name, np.zeros_like(z), 0.0, curvature)
            else:
                yield _Direction(name, select(slice(d), slice(D)), dof.shrunk[:d].sum(), curvature)

    if INTERCEPT_SLOPES in curvatures:
        regression = conditionals.SlopeRegression.from_coefficients(result.coefficient_prior, z)
        transform = result.coefficient_prior.transform.without_population()
        for column, scale in enumerate(prior.hyperpriors[INTERCEPT_SLOPES].scale):
            gradient = np.zeros((d, z.shape[1]))
            gradient[:, column] = regression.residuals / prior.deviation_scale[:, -1]
            u = transform.apply_transpose(gradient)
            u[:d, -1] += regression.design[:, column]
            yield _Direction(INTERCEPT_SLOPES, scale * u, 0.0, curvatures[INTERCEPT_SLOPES][column])
