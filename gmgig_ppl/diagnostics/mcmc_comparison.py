"""The comparison of an approximate fit with MCMC samples from the same model."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pandas as pd

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.predictive_checks.runner import ModelCheckReport
from gmgig_ppl.diagnostics.report import Report
from gmgig_ppl.inference.diagnostics import Diagnostics
from gmgig_ppl.inference.mcmc.convergence import compute_max_rhat, compute_min_ess
from gmgig_ppl.linalg import Dense
from gmgig_ppl.model.families.continuous import DOF
from gmgig_ppl.model.families.counts import DISPERSION
from gmgig_ppl.model.families.ordinal import CUTPOINT_GAPS
from gmgig_ppl.model.hyperpriors import LATENT_MULTIPLIER, get_multiplier
from gmgig_ppl.model.row_factors import LOADINGS
from gmgig_ppl.pipeline import FitResult
from gmgig_ppl.prediction.link_covariance import compute_link_variances
from gmgig_ppl.prediction.population import compute_squared_scales
from gmgig_ppl.prediction.task_covariance import compute_task_correlation

_Posterior = TypeVar("_Posterior")

MAX_SHIFT = 0.5  # of any mean, in exact posterior SDs
SD_RATIO_RANGE = (0.85, 1.3)  # of the median ratio of the approximate SD to the exact one
_MIN_LOW_SD_RATIO = 0.7  # of the 5% quantile of that ratio
_MIN_ESS = 100
_MAX_TASKS_IN_CORRELATIONS = 30
# The quantities that determine `trusted`.
_PRIMARY_QUANTITIES = ("coefficients", "intercepts", "extra predictor values")
_MAX_EXTRA_PREDICTOR_ROWS = 50
# The row of the table for each of the families' sites. `residual_scale` is in "residual SDs".
_FAMILY_QUANTITIES = {
    DISPERSION.name: "log dispersions",
    DOF.name: "log degrees of freedom",
    CUTPOINT_GAPS: "log cutpoint gaps",
}


@dataclass(frozen=True, eq=False, repr=False)
class MCMCComparison(Report, Generic[_Posterior]):
    """The result of `Posterior.check`.

    Attributes:
        trusted: Whether the coefficients and intercepts, and so the predictions, agree with MCMC,
            and no check in `model_checks` failed.
        verdict: That conclusion, its figures and the next step, in a few sentences.
        table: For each group of quantities, the shifts of the means in exact SDs, the ratios of
            the SDs, and the sampler's R̂ and ESS.
        fast: The `Posterior` that was checked.
        exact: The sampler's `Posterior`.
        model_checks: For each posterior predictive check that applies, its `statistic`, the
            `threshold` from which that is relevant, its `p-value`, and whether it `passed`. The
            table is empty if the model was not tested.
    """

    trusted: bool
    verdict: str
    table: pd.DataFrame
    fast: _Posterior
    exact: _Posterior
    model_checks: pd.DataFrame

    def _list_parts(self) -> list[str | pd.DataFrame]:
        if self.model_checks.empty:
            return [self.verdict, self.table]
        return [self.verdict, self.table, self.model_checks]


def compare_with_mcmc(
    fast: FitResult, exact: FitResult, observations: Observations | None, seed: int
) -> pd.DataFrame:
    """Return the `table` of an `MCMCComparison`, for the training rows `observations`."""
    coefficient_samples = exact.fitted_moments.sample(None, seed)
    # Both fits use these, so that a correlation's shift is that of the loadings and the scales.
    link_variances = np.ones(exact.model.task_count)
    if exact.model.residual_rank:
        link_variances = np.asarray(compute_link_variances(exact.fitted_moments))
    exact_samples = {
        "coefficients": coefficient_samples["W"],
        "intercepts": coefficient_samples["mu"],
        **_sample_extra_predictor(exact, observations),
        **_sample_covariance_summaries(exact, link_variances, seed),
    }
    means = fast.fitted_moments.coefficient_means
    sds = fast.fitted_moments.compute_coefficient_sds()
    fast_moments = dict(zip(_PRIMARY_QUANTITIES[:2], zip(means, sds, strict=True), strict=True))
    fast_samples = _sample_extra_predictor(fast, observations) | _sample_covariance_summaries(
        fast, link_variances, seed
    )
    for name, samples in fast_samples.items():
        fast_moments[name] = (samples.mean((0, 1)), samples.std((0, 1)))

    rows = {}
    for name, samples in exact_samples.items():
        mean = samples.mean((0, 1))
        sd = samples.std((0, 1))
        is_varying = sd > 1e-12 * np.abs(mean)
        if not is_varying.any():
            continue
        fast_mean, fast_sd = fast_moments[name]
        shifts = np.abs(fast_mean - mean)[is_varying] / sd[is_varying]
        sd_ratios = fast_sd[is_varying] / sd[is_varying]
        varying_samples = samples[:, :, is_varying]
        rows[name] = {
            "median shift": np.median(shifts),
            "largest shift": shifts.max(),
            "SD ratio": np.median(sd_ratios),
            "low SD ratio": np.quantile(sd_ratios, 0.05),
            "R̂": compute_max_rhat(varying_samples),
            "ESS": compute_min_ess(varying_samples),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def _sample_extra_predictor(
    result: FitResult, observations: Observations | None
) -> dict[str, Array]:
    """Return samples (chains, draws, entries) of its value in some rows, and of its sites."""
    extra = result.extra_predictor
    if not (extra and extra.latent_sites and observations):
        return {}
    used_rows = np.flatnonzero(observations.used_row_mask)
    rows = observations.take(used_rows[:: len(used_rows) // _MAX_EXTRA_PREDICTOR_ROWS + 1])
    values = extra.compute_values(rows.X, rows.task)[:, rows.observed_mask]
    sites = [x.reshape(len(x), -1) for x in extra.coupled_samples.sites.values()]
    chain_count = len(result.diagnostics.sample_stats.get("diverging", [0]))
    samples = {_PRIMARY_QUANTITIES[2]: values, "extra predictor sites": np.hstack(sites)}
    return {name: x.reshape(chain_count, -1, x.shape[1]) for name, x in samples.items()}


def _sample_covariance_summaries(
    result: FitResult, link_variances: Array, seed: int
) -> dict[str, Array]:
    """Return samples (chains, draws, entries) of functions that no rotation of V or Λ changes.

    `link_variances` (d,) are the noise variances of the outputs whose family has no scale.
    """
    model = result.model
    moments = result.moments.fitted
    sites = moments.sample_approximation(None, seed)
    n = min(model.task_count, _MAX_TASKS_IN_CORRELATIONS)
    upper = np.triu_indices(n, 1)
    V = sites.get("V", np.zeros((*sites["theta"].shape[:3], 0)))
    kappa2 = model.shrunk_term.kappa2 * get_multiplier(sites, LATENT_MULTIPLIER)
    task_correlation = compute_task_correlation(
        model,
        result.approximation,
        moments.get_covariance_samples("Sigma", sites).take_leading(n),
        V[..., :n, :] * kappa2[..., None, :] ** 0.5,
        sites,
    )
    residual_cov = moments.get_covariance_samples("R", sites)
    variances = compute_squared_scales(model.responses, residual_cov.diagonal(), sites)
    variances = np.where(np.isnan(variances), link_variances, variances)
    residual_cov = residual_cov.take_leading(n)
    if model.residual_rank:
        loadings = sites[LOADINGS][..., :n, :]
        residual_cov = Dense(loadings @ loadings.mT + variances[..., :n, None] * np.eye(n))
        variances = variances + (sites[LOADINGS] ** 2).sum(-1)
    summaries = {
        "residual SDs": variances**0.5,
        "task correlations": task_correlation[..., *upper],
        "residual correlations": residual_cov.to_correlation()[..., *upper],
    }
    for name, quantity in _FAMILY_QUANTITIES.items():
        if name in model.responses.parameter_sites:
            summaries[quantity] = np.log(sites[name])
    return summaries


def build_verdict(
    table: pd.DataFrame, diagnostics: Diagnostics, model_report: ModelCheckReport | None = None
) -> tuple[bool, str]:
    """Return `trusted` and `verdict`.

    Args:
        table: The result of `compare_with_mcmc`.
        diagnostics: The sampler's diagnostics.
        model_report: The posterior predictive checks, or None to judge only the approximation.
    """
    if model_report is None:
        return _judge_approximation(table, diagnostics, is_model_accepted=True)
    if model_report.has_failures:
        _, comparison = _judge_approximation(table, diagnostics, is_model_accepted=False)
        return False, f"{model_report.message}\nComparison with MCMC: {comparison}"
    trusted, comparison = _judge_approximation(table, diagnostics, is_model_accepted=True)
    verdict = f"{comparison} {model_report.message}"
    if trusted and model_report.is_tested and not _list_discrepancies(table):
        verdict += " Nothing more is needed."
    return trusted, verdict


def _judge_approximation(
    table: pd.DataFrame, diagnostics: Diagnostics, is_model_accepted: bool
) -> tuple[bool, str]:
    """Return whether the fit agrees with MCMC, and the sentences that say so."""
    primary = table[table.index.isin(_PRIMARY_QUANTITIES)]
    min_ess = primary["ESS"].min()
    if not (diagnostics.converged and min_ess >= _MIN_ESS):
        return False, (
            f"No verdict: the exact sampler has not mixed well enough ({diagnostics.message} "
            f"Least ESS {min_ess:.0f}.) Run check again with a larger num_samples."
        )
    discrepancies = _list_discrepancies(table)
    details = "; ".join(discrepancies.values())
    if not discrepancies.keys().isdisjoint(_PRIMARY_QUANTITIES):
        return False, (
            f"Do not trust the fast fit: {details}. Use this check's .exact, or fit with "
            "method='gibbs'."
        )
    conclusion = "can be trusted for" if is_model_accepted else "reproduces this model's"
    verdict = (
        f"The fast fit {conclusion} coefficients and predictions: they are within "
        f"{primary['largest shift'].max():.2f} posterior SDs of the exact ones, and their SDs are "
        f"{primary['SD ratio'].iloc[0]:.2f} times the exact ones."
    )
    if discrepancies:
        return True, f"{verdict} But {details}: for those, use this check's .exact."
    return True, verdict


def _list_discrepancies(table: pd.DataFrame) -> dict[Hashable, str]:
    return {
        name: description
        for name, row in table.iterrows()
        if (description := _describe_discrepancy(str(name), row))
    }


def _describe_discrepancy(name: str, row: pd.Series) -> str | None:
    if row["largest shift"] > MAX_SHIFT:
        return f"the {name} differ by up to {row['largest shift']:.2f} posterior SDs"
    if not SD_RATIO_RANGE[0] <= row["SD ratio"] <= SD_RATIO_RANGE[1]:
        return f"the SDs of the {name} are {row['SD ratio']:.2f} times the exact ones"
    if row["low SD ratio"] < _MIN_LOW_SD_RATIO:
        return f"5% of the {name} have an SD under {row['low SD ratio']:.2f} times the exact one"
    return None
