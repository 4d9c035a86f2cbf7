"""Response families."""

from collections.abc import Mapping
from typing import TypeAlias

import numpyro.distributions as dist

from gmgig_ppl.model.families.base import (
    QUADRATURE_NODES,
    QUADRATURE_WEIGHTS,
    DiscreteFamily,
    Family,
    FamilySpec,
    LikelihoodFunction,
    Parameters,
)
from gmgig_ppl.model.families.continuous import Gaussian, StudentT
from gmgig_ppl.model.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from gmgig_ppl.model.families.custom import CustomFamily
from gmgig_ppl.model.families.ordinal import Ordinal
from gmgig_ppl.model.families.per_output import OutputFamilies

__all__ = [
    "FAMILIES",
    "QUADRATURE_NODES",
    "QUADRATURE_WEIGHTS",
    "DiscreteFamily",
    "Family",
    "FamilyOption",
    "FamilySpec",
    "LikelihoodFunction",
    "Parameters",
    "parse_family",
]

FamilyOption: TypeAlias = str | Family | LikelihoodFunction

# The families that `GMGIG(likelihood=...)` selects by name.
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        Gaussian(),
        Bernoulli(),
        Binomial(),
        Poisson(),
        NegativeBinomial(),
        Ordinal(),
        StudentT(),
    )
}


def parse_family(likelihood: object) -> FamilySpec:
    """Return the family or the families that `GMGIG(likelihood=...)` selects."""
    if isinstance(likelihood, Mapping) and likelihood:
        families = (_parse_one(f"likelihood[{label!r}]", likelihood[label]) for label in likelihood)
        return OutputFamilies(tuple(families), tuple(likelihood))
    if isinstance(likelihood, list | tuple) and likelihood:
        families = (_parse_one(f"likelihood[{index}]", x) for index, x in enumerate(likelihood))
        return OutputFamilies(tuple(families), None)
    return _parse_one("likelihood", likelihood)


def _parse_one(argument: str, value: object) -> Family:
    if isinstance(value, Family):
        return value
    if callable(value) and not isinstance(value, dist.Distribution):
        return CustomFamily.from_function(value)
    if not isinstance(value, str) or value.lower() not in FAMILIES:
        raise ValueError(
            f"likelihood must be one of {tuple(FAMILIES)}, a function of (eta) or (eta, scale) "
            "that returns a NumPyro distribution, or a dict or list with one of these per output, "
            f"got {argument}={value!r}."
        )
    return FAMILIES[value.lower()]
