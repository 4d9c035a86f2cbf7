"""A likelihood that lists the family of each output."""

from collections.abc import Hashable
from dataclasses import dataclass

from gmgig_ppl.data.labels import NOT_FOUND, format_labels, match_labels
from gmgig_ppl.model.families.base import Family, FamilySpec
from gmgig_ppl.model.tracing import LatentSite


@dataclass(frozen=True)
class OutputFamilies(FamilySpec):
    """If the families differ, R is unused, and a residual scale is a `FamilyParameter` instead."""

    families: tuple[Family, ...]
    labels: tuple[Hashable, ...] | None  # None if the families are in the order of the outputs

    def __post_init__(self) -> None:
        distinct = list(dict.fromkeys(self.families))
        is_uniform = len(distinct) == 1
        traits = {
            "name": " or ".join(dict.fromkeys(family.name for family in distinct)),
            "has_scale": is_uniform and distinct[0].has_scale,
            # Outputs of different families are not comparable, like outputs in their own units.
            "has_units": not is_uniform or distinct[0].has_units,
        }
        for name in ("is_gaussian", "has_identity_link", "supports_em", "is_binary"):
            traits[name] = all(getattr(family, name) for family in distinct)
        for name in ("has_trials", "has_levels"):
            traits[name] = any(getattr(family, name) for family in distinct)
        for name, value in traits.items():
            object.__setattr__(self, name, value)

    @property
    def option(self) -> object:
        options = [family.option for family in self.families]
        return options if self.labels is None else dict(zip(self.labels, options, strict=True))

    @property
    def latent_sites(self) -> dict[str, LatentSite]:
        return {name: site for x in self.families for name, site in x.latent_sites.items()}

    def list_families(self, outputs: tuple[Hashable, ...] | None) -> tuple[Family, ...]:
        if outputs is None:
            if len(set(self.families)) > 1:
                raise ValueError(
                    "With task=, the tasks are groups of one output, so likelihood must be one "
                    f"family, got {self.name}. Give each output its own column of Y instead."
                )
            return self.families[:1]
        if self.labels is None:
            if len(self.families) != len(outputs):
                raise ValueError(
                    f"likelihood lists {len(self.families)} families, but Y has {len(outputs)} "
                    "outputs."
                )
            return self.families

        indices = match_labels(self.labels, outputs, one_to_one=True)
        pairs = zip(self.labels, indices, strict=True)
        if unknown := [repr(label) for label, index in pairs if index == NOT_FOUND]:
            raise ValueError(
                f"likelihood names {format_labels(unknown)}, but the outputs are "
                f"{format_labels(outputs)}."
            )
        by_index = dict(zip(indices, self.families, strict=True))
        if omitted := [repr(label) for index, label in enumerate(outputs) if index not in by_index]:
            raise ValueError(f"likelihood has no family for the outputs {format_labels(omitted)}.")
        return tuple(by_index[index] for index in range(len(outputs)))
