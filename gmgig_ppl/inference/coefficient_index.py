"""The named blocks of the coefficients θ (d, P) and of the effects C (Q, P)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.inference.design_transform import DesignTransform
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.terms import LATENT, CoefficientSite


class _Block(NamedTuple):
    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class CoefficientIndex:
    """One block of columns per term, and one block of rows of C per effect. Hashable."""

    term_blocks: tuple[_Block, ...]
    effect_blocks: tuple[_Block, ...]
    sites: tuple[tuple[str, CoefficientSite], ...]  # with the name of the term of each
    # False if `W` or `mu` is a deterministic site.
    is_W_latent: bool
    is_mu_latent: bool

    @classmethod
    def from_model(cls, model: ResolvedModel) -> Self:
        effect_sizes = [(name, loadings.shape[1]) for name, loadings in model.loadings.items()]
        return cls(
            _stack_blocks((term.name, term.column_count) for term in model.terms),
            _stack_blocks([*effect_sizes, (LATENT, model.rank)]),
            tuple((term.name, site) for term in model.terms for site in term.list_sites()),
            model.shrunk_term.has_all_features,
            not model.intercept_term.is_absent,
        )

    @property
    def column_count(self) -> int:
        return self.term_blocks[-1].stop

    @property
    def effect_count(self) -> int:
        return self.effect_blocks[-1].stop

    @property
    def latent_site_names(self) -> list[str]:
        """The keys of `extract_latent_sites`."""
        is_latent = {"W": self.is_W_latent, "mu": self.is_mu_latent}
        return [name for name in is_latent if is_latent[name]] + [x.name for _, x in self.sites]

    def get_columns(self, *terms: str) -> slice:
        """Return the columns of θ and C that belong to these adjacent terms."""
        return _join_blocks(self.term_blocks, terms)

    def get_rows(self, *effects: str) -> slice:
        """Return the rows of C that belong to these adjacent effects."""
        return _join_blocks(self.effect_blocks, effects)

    def _get_site_index(self, term: str, site: CoefficientSite) -> tuple:
        rows = self.get_rows(*site.effects) if site.effects else slice(None)
        columns = self.get_columns(term)
        return (
            ...,
            rows if site.row_dimension else rows.start,
            columns if site.column_dimension else columns.start,
        )

    def extract_sites(self, theta: Array, effects: Array) -> dict[str, Array]:
        """Return the terms' sites other than `W` and `mu`. Both arrays may have batch axes."""
        return {
            site.name: (effects if site.effects else theta)[self._get_site_index(term, site)]
            for term, site in self.sites
        }

    def extract_effect_sites(self, effects: Array) -> dict[str, Array]:
        """Return the sites that hold C."""
        return {
            site.name: effects[self._get_site_index(term, site)]
            for term, site in self.sites
            if site.effects
        }

    def extract_latent_sites(
        self, design: DesignTransform, theta: Array, effects: Array
    ) -> dict[str, Array]:
        """Return every Gaussian latent site of the NumPyro model but `V`."""
        W, mu = design.to_user_coefficients(theta)
        sites = {"W": W} if self.is_W_latent else {}
        if self.is_mu_latent:
            sites["mu"] = mu
        return sites | self.extract_sites(theta, effects)

    def assemble_effects(
        self, sites: Mapping[str, Array], batch_shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Return C, (*batch_shape, Q, P), from the sites that hold it. Other entries are 0."""
        effects = np.zeros((*batch_shape, self.effect_count, self.column_count))
        for term, site in self.sites:
            if site.effects:
                effects[self._get_site_index(term, site)] = sites[site.name]
        return effects


def _stack_blocks(sizes: Iterable[tuple[str, int]]) -> tuple[_Block, ...]:
    blocks = []
    start = 0
    for name, size in sizes:
        blocks.append(_Block(name, start, start + size))
        start += size
    return tuple(blocks)


def _join_blocks(blocks: tuple[_Block, ...], names: tuple[str, ...]) -> slice:
    """Return the slice that spans the named blocks. It is empty if the model has none of them."""
    selected = [block for block in blocks if block.name in names]
    return slice(selected[0].start, selected[-1].stop) if selected else slice(0, 0)
