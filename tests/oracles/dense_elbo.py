"""The ELBO from its definition, for any value of every factor of q and with dense matrices.

The Gaussian variables are one array U (d + Q, P). Its first d rows are W in the shrunk columns and
the deviations in the other columns, and its last Q rows are the effects C.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from tests.oracles.missing_cells import condition_on_observed

LOG_2PI = np.log(2 * np.pi)
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


class InverseWishartFactor(NamedTuple):
    """InverseWishart(dof, dof · center). With a center (p,), each variance has that with p = 1."""

    dof: np.ndarray
    center: np.ndarray

    @property
    def blocks(self):
        """The dof (b,) and the scale matrices (b, p, p) of the independent blocks."""
        centers = self.center[None] if self.center.ndim == 2 else self.center[:, None, None]
        dof = np.broadcast_to(self.dof, len(centers))
        return dof, dof[:, None, None] * centers

    def compute_expected_log_dets(self):
        dof, scales = self.blocks
        digammas = special.digamma((dof[:, None] - np.arange(scales.shape[-1])) / 2)
        return np.linalg.slogdet(scales / 2)[1] - digammas.sum(1)

    def compute_expected_log_density(self, other):
        """Return the expectation of the log density of `other` under this distribution."""
        dof, scales = self.blocks
        other_dof, other_scales = other.blocks
        p = scales.shape[-1]
        traces = dof * (other_scales * np.linalg.inv(scales)).sum((1, 2))
        log_normalizers = special.multigammaln(other_dof / 2, p)
        log_normalizers = log_normalizers - other_dof / 2 * np.linalg.slogdet(other_scales / 2)[1]
        log_dets = self.compute_expected_log_dets()
        return -(log_normalizers + (other_dof + p + 1) / 2 * log_dets + traces / 2).sum()


class VariationalParameters(NamedTuple):
    mean: np.ndarray  # E[U], (d + Q, P)
    factor: np.ndarray  # (n, d + Q, P): U = mean + Σᵢ εᵢ factor[i], for ε ~ N(0, I)
    V: np.ndarray  # q(V) = N(V, V_row_cov ⊗ V_column_cov)
    V_row_cov: np.ndarray
    V_column_cov: np.ndarray
    covariances: dict[str, InverseWishartFactor]  # for the random covariances
    # A missing cell has its Gaussian conditional under this R and this θ, or under θ itself.
    imputation_cov: np.ndarray
    imputation_theta: np.ndarray | None


def compute_dense_elbo(problem, observations, q):
    """Return the ELBO. `problem` gives only the prior, the centering and the family."""
    prior = problem.prior
    precisions = {}
    # E log |G| − log |E[G⁻¹]⁻¹|, in each block.
    log_det_gaps = {}
    elbo = 0.0
    for site, covariance in prior.covariances.items():
        precisions[site] = np.linalg.inv(covariance.center.to_dense())
        log_det_gaps[site] = np.zeros(1)
        if covariance.is_random:
            factor = q.covariances[site]
            is_dense = factor.center.ndim == 2
            precisions[site] = np.linalg.inv(factor.center if is_dense else np.diag(factor.center))
            log_dets = np.linalg.slogdet(factor.center)[1] if is_dense else np.log(factor.center)
            log_det_gaps[site] = factor.compute_expected_log_dets() - log_dets
            prior_factor = InverseWishartFactor(covariance.dof, covariance.center.to_array())
            elbo += factor.compute_expected_log_density(prior_factor)
            elbo -= factor.compute_expected_log_density(factor)
    log_dets = {
        site: log_det_gaps[site].sum() - np.linalg.slogdet(precisions[site])[1]
        for site in precisions
    }
    residual_precision = precisions[prior.residual_site] / prior.residual_multiplier
    return (
        elbo
        - _compute_gaussian_divergence(prior, q, precisions, log_dets)
        + _compute_expected_log_likelihood(
            problem, observations, q, residual_precision, log_det_gaps[prior.residual_site]
        )
    )


def _compute_gaussian_divergence(prior, q, precisions, log_dets):
    """Return E[log q(U) + log q(V) − log p(U | V, Σ, Ω) − log p(V | Σ)]."""
    d, K = q.V.shape
    D = prior.shrunk_count
    Q = len(q.mean) - d
    latent = slice(d + Q - K, None)

    def compute_row_moments(mean):
        paths = np.concatenate([mean[None], q.factor[..., :D]])
        return (paths @ precisions["Omega"] @ paths.mT).sum(0)

    moments = compute_row_moments(q.mean[:, :D])
    to_deviations = np.hstack([np.eye(d), -prior.loadings, -q.V])
    V_row_trace = np.trace(precisions["Sigma"] @ q.V_row_cov)
    deviance = (
        np.trace(precisions["Sigma"] @ to_deviations @ moments @ to_deviations.T)
        + V_row_trace * np.trace(q.V_column_cov @ moments[latent, latent])
        + D * log_dets["Sigma"]
        + d * (log_dets["Omega"] + D * LOG_2PI)
    )

    centered = q.mean[:, :D].copy()
    centered[latent] -= prior.Z0
    effect_variances = np.r_[prior.effect_variance, prior.kappa2]
    row_squares = compute_row_moments(centered).diagonal()
    entry_squares = q.mean**2 + (q.factor**2).sum(0)
    for row, variance in enumerate(effect_variances, d):
        if variance > 0 and row < latent.start and prior.population_scale is not None:
            variances = variance * prior.population_scale**2
            deviance += (entry_squares[row, :D] / variances + np.log(2 * np.pi * variances)).sum()
        elif variance > 0:
            deviance += row_squares[row] / variance + log_dets["Omega"]
            deviance += D * np.log(2 * np.pi * variance)

    if prior.intercept_slopes is not None:
        paths = np.concatenate([q.mean[None], q.factor])
        deviations = paths[:, :d, :D] - prior.loadings @ paths[:, d : latent.start, :D]
        residuals = paths[:, :d, -1] - deviations @ prior.intercept_slopes
        entry_squares[:d, -1] = (residuals**2).sum(0)

    scales = np.vstack([prior.deviation_scale, prior.independent_effect_scale])
    scales = np.pad(scales, ((0, K), (0, 0)))
    squares = entry_squares[:, D:][scales > 0]
    variances = scales[scales > 0] ** 2
    deviance += (squares / variances + np.log(2 * np.pi * variances)).sum()

    V_squares = np.trace((q.V - prior.V0).T @ precisions["Sigma"] @ (q.V - prior.V0))
    deviance += (V_squares + V_row_trace * np.trace(q.V_column_cov)) / prior.kappa1
    deviance += K * (log_dets["Sigma"] + d * np.log(2 * np.pi * prior.kappa1))

    is_active_row = np.r_[np.ones(d), effect_variances] > 0
    is_variable = np.hstack([np.tile(is_active_row[:, None], D), scales > 0])
    factor = q.factor[:, is_variable]
    entropy = sum(
        np.linalg.slogdet(2 * np.pi * np.e * covariance)[1] / 2
        for covariance in (factor.T @ factor, np.kron(q.V_row_cov, q.V_column_cov))
    )
    return deviance / 2 - entropy


def _compute_theta(prior, U):
    d, known_effect_count = prior.loadings.shape
    is_independent = np.arange(U.shape[-1]) >= prior.shrunk_count
    effects = U[..., d : d + known_effect_count, :]
    return U[..., :d, :] + is_independent * (prior.loadings @ effects)


def _compute_expected_log_likelihood(problem, observations, q, precision, log_det_gaps):
    d = problem.prior.task_count
    theta = _compute_theta(problem.prior, q.mean)
    theta_factor = _compute_theta(problem.prior, q.factor)
    x = problem.design.transform_features(observations.X)
    intercept_loc = problem.design.intercept_loc
    weights = observations.row_weights

    if observations.layout == "long":
        task = observations.task
        mean = (x * theta[task]).sum(-1) + intercept_loc[task]
        variance = ((x * theta_factor[:, task]).sum(-1) ** 2).sum(0)
        if hasattr(problem.likelihood, "family"):
            assert problem.likelihood.family.responses.families[0].name == "bernoulli"
            eta = mean + variance**0.5 * _NODES[:, None]
            log_densities = special.log_expit((2 * observations.Y - 1) * eta)
            return _NODE_WEIGHTS @ log_densities @ weights / _NODE_WEIGHTS.sum()
        precisions = precision.diagonal()[task]
        log_variances = np.broadcast_to(log_det_gaps, d)[task] - np.log(precisions)
        squares = (observations.Y - mean) ** 2 + variance
        return -weights @ (precisions * squares + log_variances + LOG_2PI) / 2

    log_det = log_det_gaps.sum() - np.linalg.slogdet(precision)[1]
    total = 0.0
    for design, y, weight in zip(x, observations.Y - intercept_loc, weights, strict=True):
        is_observed = ~np.isnan(y)
        if not is_observed.any():
            continue
        if observations.layout == "paired":  # the features of a missing cell are not data
            design = design * is_observed[:, None]
        mean = (design * theta).sum(-1)
        paths = (design * theta_factor).sum(-1)
        gain, conditional_cov, entropy = condition_on_observed(q.imputation_cov, is_observed)
        if q.imputation_theta is None:
            reference = mean
            paths = paths @ gain.T
        else:
            reference = (design * q.imputation_theta).sum(-1)
        residual = reference + gain @ (np.nan_to_num(y) - reference) - mean
        scatter = np.outer(residual, residual) + paths.T @ paths + conditional_cov
        total += weight * (entropy - ((precision * scatter).sum() + log_det + d * LOG_2PI) / 2)
    return total
