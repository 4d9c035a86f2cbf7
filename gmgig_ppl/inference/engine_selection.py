"""The choice of an engine from `fit`'s `method` and options."""

from collections.abc import Mapping
from dataclasses import fields

from gmgig_ppl.inference.em_engine import EMEngine
from gmgig_ppl.inference.engine import Engine
from gmgig_ppl.inference.mcmc.gibbs import GibbsEngine
from gmgig_ppl.inference.mcmc.nuts import NUTSEngine
from gmgig_ppl.inference.nonconjugate import list_nonconjugate_sites
from gmgig_ppl.inference.svi.engine import SVIEngine
from gmgig_ppl.model.spec import ModelSpec

ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (EMEngine, SVIEngine, GibbsEngine, NUTSEngine)
}


def select_engine(method: str, spec: ModelSpec, options: Mapping[str, object]) -> Engine:
    """Return the configured engine, or raise an error if it rejects the model or an option."""
    methods = ("auto", *ENGINES)
    if method not in methods:
        raise ValueError(f"method must be one of {methods}, got method={method!r}.")
    nonconjugate_sites = list_nonconjugate_sites(spec)
    if method == "auto":
        # EM is exact only for a Gaussian, so an option of SVI selects it for any other family.
        has_svi_option = not options.keys().isdisjoint(field.name for field in fields(SVIEngine))
        needs_svi = nonconjugate_sites or (has_svi_option and not spec.family.is_gaussian)
        method = "svi" if needs_svi else "em"
    if method == "em" and nonconjugate_sites:
        raise ValueError(
            "method='em' needs conjugate sites, but there is no closed-form update for "
            f"{' and '.join(nonconjugate_sites)}. Use method='svi', 'gibbs' or 'nuts'."
        )
    option_names = {field.name for field in fields(ENGINES[method])}
    if unknown_names := options.keys() - option_names:
        raise TypeError(
            f"method={method!r} accepts the options {sorted(option_names)}, got "
            f"{sorted(unknown_names)}."
        )
    return ENGINES[method](**options)
