"""The labels of the entries of the families' sites, and the cutpoints that those imply."""

from collections.abc import Hashable

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.model.families.base import LEVELS
from gmgig_ppl.model.families.ordinal import CUTPOINT_GAPS, Ordinal
from gmgig_ppl.pipeline import FitResult


def list_outputs(result: FitResult) -> tuple[Hashable, ...]:
    """Return the labels of the fitted outputs. In long form there is one."""
    return result.schema.outputs if result.schema.layout == "long" else result.dataset.tasks


def list_categories(result: FitResult, output: int) -> list[Hashable]:
    """Return the categories of one output, which has none unless it is ordinal."""
    levels = result.model.responses.levels[output]
    return [int(level) if level.is_integer() else level for level in levels]


def list_entry_labels(result: FitResult, name: str) -> list[Hashable]:
    """Return a label for each entry of one of `parameter_sites`.

    It is that of the output or, for a gap between cutpoints, "output: the category in the gap".
    """
    outputs = list_outputs(result)
    if name == CUTPOINT_GAPS:
        return [
            f"{label}: {category}"
            for output, label in enumerate(outputs)
            for category in list_categories(result, output)[1:-1]
        ]
    site = result.model.responses.parameter_sites[name]
    return [outputs[output] for output in np.nonzero(site.is_used)[0]]


def compute_cutpoints(result: FitResult, gaps: Array, output: int) -> Array:
    """Return an ordinal output's cutpoints (n, J − 1), for samples `gaps` (n, ...) of the site."""
    responses = result.model.responses
    site = responses.parameter_sites[CUTPOINT_GAPS]
    parameters = {
        CUTPOINT_GAPS: gaps[:, site.positions[output, site.is_used[output]]],
        LEVELS: np.array(responses.levels[output]),
    }
    return Ordinal().compute_cutpoints(parameters)[:, :-1]
