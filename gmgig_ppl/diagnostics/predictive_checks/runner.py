"""The list of checks, and the report of all that apply to a fit."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from gmgig_ppl.data.observations import Observations
from gmgig_ppl.diagnostics.predictive_checks.base import CheckResult, Criterion, ModelCheck
from gmgig_ppl.diagnostics.predictive_checks.distribution import (
    HeavyTailCheck,
    OutlierCheck,
    OverdispersionCheck,
)
from gmgig_ppl.diagnostics.predictive_checks.leverage import FeatureOutlierCheck, LeverageCheck
from gmgig_ppl.diagnostics.predictive_checks.residuals import Residuals, compute_residuals
from gmgig_ppl.diagnostics.predictive_checks.structure import (
    HeteroscedasticityCheck,
    NonlinearityCheck,
    SerialCorrelationCheck,
)
from gmgig_ppl.diagnostics.report import build_index
from gmgig_ppl.pipeline import FitResult

# Failures are reported in this order, in which a fault tends to cause the later ones.
CHECKS: tuple[ModelCheck, ...] = (
    FeatureOutlierCheck(),
    OverdispersionCheck(),
    LeverageCheck(),
    NonlinearityCheck(),
    HeteroscedasticityCheck(),
    OutlierCheck(),
    HeavyTailCheck(),
    SerialCorrelationCheck(),
)
# The nominal probability of any false alarm, which is divided equally among `CHECKS`.
FAMILYWISE_LEVEL = 0.04

_COLUMN_TYPES = {"statistic": float, "threshold": float, "p-value": float, "passed": bool}


class ModelCheckReport(NamedTuple):
    table: pd.DataFrame  # `MCMCComparison.model_checks`
    message: str  # the model's part of the verdict

    @property
    def is_tested(self) -> bool:
        return not self.table.empty

    @property
    def has_failures(self) -> bool:
        return not self.table["passed"].all()


def run_model_checks(
    result: FitResult, observations: Observations | None, seed: int
) -> ModelCheckReport:
    """Run every applicable check of `CHECKS`.

    Args:
        result: The fit. Tasks from `add_task` are not tested.
        observations: Its training rows, or None if they are not available.
        seed: The seed of the posterior samples and of the randomized residuals.
    """
    if observations is None:
        return _build_untested_report(
            "this posterior does not hold its training rows. Pass them in memory as "
            "check(data=frame) for a formula, or as check(data=(X, Y, task, weights, offset, "
            "trials)), where the tuple may end early."
        )
    try:
        families = compute_residuals(result, observations, seed)
    except NotImplementedError:
        return _build_untested_report(
            "the distribution that likelihood= returns implements neither cdf nor sample."
        )
    results = {
        check: check_results for check in CHECKS if (check_results := _run_check(check, families))
    }
    message = _describe_results(results)
    tested_row_count = families[0].cells.observations.row_count
    row_count = np.count_nonzero(observations.used_row_mask)
    if tested_row_count < row_count:
        message += f" The checks used a random {tested_row_count:,} of the {row_count:,} rows."
    return ModelCheckReport(_build_table(results), message)


def _build_untested_report(reason: str) -> ModelCheckReport:
    return ModelCheckReport(_build_table({}), f"The model was not tested, because {reason}")


def _run_check(check: ModelCheck, families: list[Residuals]) -> list[CheckResult]:
    """Return the result in each family that the check applies to, with any failures first.

    The families share the check's significance level equally.
    """
    families = [residuals for residuals in families if check.is_applicable(residuals)]
    results = []
    for residuals in families:
        criterion = Criterion(FAMILYWISE_LEVEL / len(CHECKS) / len(families), check.threshold)
        result = check.run(
            residuals.with_factors if check.includes_factors else residuals, criterion
        )
        p_value = float(np.minimum(result.p_value * len(families), 1))
        results.append(result._replace(p_value=p_value))
    return sorted(
        results, key=lambda x: (x.failure is None, np.nan_to_num(x.p_value), -x.statistic)
    )


def _build_table(results: dict[ModelCheck, list[CheckResult]]) -> pd.DataFrame:
    rows = [
        (result.statistic, check.threshold, result.p_value, result.failure is None)
        for check, (result, *_) in results.items()
    ]
    index = build_index((check.name for check in results), "check")
    return pd.DataFrame(rows, index, list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)


def _describe_results(results: dict[ModelCheck, list[CheckResult]]) -> str:
    failures = [
        (check.name, result.failure)
        for check, check_results in results.items()
        for result in check_results
        if result.failure
    ]
    if not failures:
        return f"The model passed all {len(results)} posterior predictive checks."
    failed_check_count = len({name for name, _ in failures})
    lines = [
        f"Do not trust this model: it failed {failed_check_count} of {len(results)} posterior "
        "predictive checks. Row numbers are positions in the data, from 0."
    ]
    reported_advice = set()
    for name, (cause, advice) in failures:
        suffix = "" if advice in reported_advice else f" {advice}"
        lines.append(f"- Failed check for {name}: {cause}{suffix}")
        reported_advice.add(advice)
    if failed_check_count > 1:
        lines.append("One fault can fail several checks, so refit after each change.")
    return "\n".join(lines)
