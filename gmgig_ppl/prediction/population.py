"""The population of tasks in the user's units: its mean, and the variation around that mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gmgig_ppl import limits
from gmgig_ppl.backend import Array
from gmgig_ppl.data.row_space import RowSpace
from gmgig_ppl.model import hyperpriors
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.responses import RESIDUAL_SCALE, ResponseModel
from gmgig_ppl.model.row_factors import LOADINGS
from gmgig_ppl.model.terms import COMMON, COVARIATES, SHARED, CommonTerm
from gmgig_ppl.prediction.moments import PosteriorMoments
from gmgig_ppl.prediction.task_variation import TaskVariation, get_variance_samples

# Each exact SD costs one product with the solver's factor. Past this number, a bound replaces it.
_MAX_EXACT_COLUMNS = 300
_SAMPLE_ELEMENTS = 1e7
_SAMPLE_COUNT_RANGE = (50, 2000)


class Estimates(NamedTuple):
    """The intercept at X = 0 is first, and the features follow in the order of X."""

    mean: Array
    sd: Array


def compute_squared_scales(
    responses: ResponseModel, variances: Array, sites: Mapping[str, Array]
) -> Array:
    """Return the square of each task's residual scale, (..., d), or NaN if its family has none.

    Args:
        responses: The families.
        variances: The diagonal of R, (..., d).
        sites: Has `residual_scale`, (..., size), if that replaces R.
    """
    if responses.has_scale:
        return variances
    site = responses.parameter_sites.get(RESIDUAL_SCALE)
    if site is None:
        return np.full(variances.shape, np.nan)
    scales = np.asarray(sites[RESIDUAL_SCALE])
    squares = np.full((*scales.shape[:-1], len(site.positions)), np.nan)
    squares[..., site.is_used[:, 0]] = scales**2
    return squares


@dataclass(frozen=True, eq=False)
class Population:
    model: ResolvedModel  # over all features
    moments: PosteriorMoments  # of the fitted tasks
    row_space: RowSpace | None

    @property
    def _center(self) -> Array:
        """The center of X, in the order of X."""
        return (
            self.row_space.center
            if self.row_space
            else self.moments.fitted.approximation.design.feature_mean
        )

    @cached_property
    def _column_weights(self) -> Array:
        """(P, P): each row maps a row of θ to one entry of `Estimates`."""
        identity = np.eye(len(self._center) + 1)
        design = self.moments.fitted.approximation.design
        return design.transform_combinations(identity[:, 1:], identity[:, 0])

    def compute_mean(self) -> Estimates:
        """Return the population mean of each coefficient.

        It is an effect of the model for a common feature, and for the intercept and the shrunk
        features if the intercepts are pooled. Otherwise it is the average over the tasks, whose SD
        includes their sampling error.
        """
        model = self.model
        d = model.task_count
        W, mu = self.moments.coefficient_means
        W_sd, mu_sd = self.moments.compute_coefficient_sds()
        means = np.column_stack([mu, W])
        mean_variances = (np.column_stack([mu_sd, W_sd]) ** 2).mean(0)
        between_variances = means.var(0, ddof=1) if d > 1 else np.zeros(means.shape[1])
        if self.row_space or (means.shape[1] > _MAX_EXACT_COLUMNS and not model.has_population):
            return Estimates(means.mean(0), (mean_variances + between_variances / d) ** 0.5)

        approximation = self.moments.fitted.approximation
        index = approximation.index
        effect_weights = np.zeros((index.effect_count, index.column_count))
        effect_weights[index.get_rows(COMMON), index.get_columns(CommonTerm.name)] = 1
        if model.has_population and d > 1:
            loading = model.loadings[SHARED].mean()
            effect_weights[index.get_rows(SHARED), -1] = loading * (not model.has_free_intercepts)
            shrunk = index.get_columns(model.shrunk_term.name)
            effect_weights[index.get_rows(SHARED), shrunk] = (
                loading * model.shrunk_term.has_shared_mean
            )
        is_averaged = effect_weights.sum(0) == 0
        theta_weights = np.tile(is_averaged / d, (d, 1))
        mean, sd = self._estimate_combinations(theta_weights, effect_weights)
        mean[0] += model.intercept_term.loc.mean()

        # The expected variance between the tasks, beyond the uncertainty of their average.
        spread = (between_variances + mean_variances - sd**2).clip(0)
        feature_spread = is_averaged[:-1] * spread[1:][model.feature_order]
        intercept_spread = (
            spread[0] if is_averaged[-1] else self._column_weights[0, :-1] ** 2 @ feature_spread
        )
        spread = np.r_[intercept_spread, feature_spread[model.feature_order.argsort()]]
        return Estimates(mean, (sd**2 + spread / d) ** 0.5)

    def compute_covariate_effects(self) -> list[Estimates]:
        """Return the change of each coefficient per unit of each of the user's task features."""
        hyperparameters = self.model.hyperparameters
        approximation = self.moments.fitted.approximation
        index = approximation.index
        covariates = hyperparameters.covariates
        units = hyperparameters.task_scale.mean() * covariates.inverse_scale
        estimates = []
        for covariate in range(len(covariates.names)):
            weights = np.zeros((index.effect_count, index.column_count))
            row = index.get_rows(COVARIATES).start + covariate
            weights[row] = units[covariate] / hyperparameters.effect_units[1 + covariate]
            estimates.append(
                self._estimate_combinations(np.zeros_like(approximation.theta), weights)
            )
        return estimates

    def _estimate_combinations(self, theta_weights: Array, effect_weights: Array) -> Estimates:
        """Return the estimates of the row that sums θ and C with these weights, over their rows."""
        approximation = self.moments.fitted.approximation
        effects = approximation.index.assemble_effects(approximation.site_means)
        row = (theta_weights * approximation.theta).sum(0) + (effect_weights * effects).sum(0)
        variances = [
            approximation.compute_combination_variance(
                theta_weights * weights, effect_weights * weights
            )
            for weights in self._column_weights
        ]
        return Estimates(self._column_weights @ row, np.sqrt(variances))

    @cached_property
    def _sites(self) -> dict[str, Array]:
        D = len(self.model.feature_indices.shrunk)
        is_diagonal = self.model.covariance_priors["Omega"].is_diagonal
        element_count = self.model.task_count + (self.model.rank + 1) * D + (not is_diagonal) * D**2
        count = int(np.clip(_SAMPLE_ELEMENTS // element_count, *_SAMPLE_COUNT_RANGE))
        return self.moments.fitted.approximation.sample_variance_sites(count)

    def _get_variance_samples(self, site: str) -> Array:
        approximation = self.moments.fitted.approximation
        return get_variance_samples(
            self.model, approximation.covariances, approximation.site_means, self._sites, site
        )

    @cached_property
    def _variation(self) -> TaskVariation:
        Sigma = self._get_variance_samples("Sigma")
        if self.row_space is None:
            return TaskVariation.from_sites(
                self.model, self._sites, Sigma, self._get_variance_samples("Omega")
            )
        # Z is known only inside the row space, so the prior mean of ZᵀZ takes its place.
        sites = {name: values for name, values in self._sites.items() if name != "Z"}
        kappa2 = self.model.shrunk_term.kappa2 * hyperpriors.get_multiplier(
            sites, hyperpriors.LATENT_MULTIPLIER
        )
        variation = TaskVariation.from_sites(
            self.model, sites, Sigma, self.row_space.scale[None] ** 2
        )
        inflation = 1 + self.model.spec.kappa1 * kappa2.sum(-1)
        return replace(variation, task_variance=inflation * variation.task_variance)

    @property
    def _intercept_weights(self) -> Array:
        """(1, D + 1): the intercept at X = 0, from the shrunk coefficients and the centered one.

        Without an intercept there is no row.
        """
        weights = np.r_[-self._center[self.model.feature_indices.shrunk], 1][None]
        return weights[:0] if self.model.intercept_term.is_absent else weights

    def sample_between_task_sds(self) -> Array:
        """Return samples (n, 1 + D) of the SDs of the intercept and the shrunk coefficients.

        They are per unit of output, and those of a task whose Σₜₜ is the mean.
        """
        intercepts = self._variation.compute_covariance(self._intercept_weights).diagonal(0, 1, 2)
        slopes = self._variation.compute_slope_variances()
        count = max(len(intercepts), len(slopes))
        return (
            np.hstack([np.broadcast_to(x, (count, x.shape[1])) for x in (intercepts, slopes)])
            ** 0.5
        )

    def sample_output_scales(self) -> Array:
        """Return samples (n, d) of the factor that converts those SDs to each output's."""
        return (self._get_variance_samples("Sigma") / self._variation.task_variance[:, None]) ** 0.5

    def sample_residual_variances(self) -> Array:
        """Return samples (n, d) of each squared residual scale plus the variance of Λu.

        They are NaN for an output whose family has no scale.
        """
        variances = compute_squared_scales(
            self.model.responses, self._get_variance_samples("R"), self._sites
        )
        if not self.model.residual_rank:
            return variances
        return variances + self.factor_variance_samples

    @cached_property
    def factor_variance_samples(self) -> Array:
        """Samples (n, d) of the diagonal of ΛΛᵀ, if the model has row factors."""
        if LOADINGS in self._sites:
            return (self._sites[LOADINGS] ** 2).sum(-1)
        # In the eigenvectors of its covariance, an output's loadings are independent.
        mean, covariance, _ = self.moments.loadings
        variances, axes = np.linalg.eigh(covariance)
        shape = (len(next(iter(self._sites.values()))), len(mean))
        rng = np.random.default_rng(1)
        samples = np.zeros(shape)
        for center, variance in zip((mean[:, None] @ axes)[:, 0].T, variances.T, strict=True):
            samples += rng.normal(center, variance.clip(0) ** 0.5, shape) ** 2
        return samples

    def get_family_samples(self) -> dict[str, Array]:
        """Return samples (n, size) of each of the families' `parameter_sites`."""
        return {name: self._sites[name] for name in self.model.responses.parameter_sites}

    def sample_correlations(self) -> Array:
        """Return samples (n, 1 + D, 1 + D) of the correlations of the intercept and those D."""
        size = len(self.model.feature_indices.shrunk) + 1
        limits.require_memory(
            4 * _SAMPLE_COUNT_RANGE[0] * size**2, "the correlations of all features", "Use draws()."
        )
        count = max(int(_SAMPLE_ELEMENTS) // size**2, _SAMPLE_COUNT_RANGE[0])
        variation = TaskVariation(
            *(values[:: len(values) // count + 1] for values in vars(self._variation).values())
        )
        covariance = variation.compute_covariance(
            np.vstack([self._intercept_weights, np.eye(size - 1, size)])
        )
        sds = covariance.diagonal(0, 1, 2) ** 0.5
        return covariance / sds[:, None] / sds[:, :, None]
