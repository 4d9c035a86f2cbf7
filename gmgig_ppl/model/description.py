"""The printed form of a model."""

from gmgig_ppl.data.labels import format_labels
from gmgig_ppl.model.formatting import UNRESOLVED, Table, format_array
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.row_factors import VARIANCE_RATE, describe_row_factors
from gmgig_ppl.model.spec import ModelSpec
from gmgig_ppl.model.terms import describe_latent_effects


def describe_resolved_model(model: ResolvedModel) -> Table:
    features = model.hyperparameters.features
    term_lines = [line for term in model.terms for line in term.describe(features)]
    hyperprior_lines = [(name, prior.describe()) for name, prior in model.hyperpriors.items()]
    spec = model.spec
    return [
        *_describe_covariances(spec),
        *term_lines,
        *_describe_likelihood(spec, model.hyperparameters.loading_variance_rate),
        *_describe_family_parameters(model),
        *hyperprior_lines,
    ]


def describe_spec(spec: ModelSpec) -> Table:
    table = _describe_covariances(spec)
    summands = []
    if spec.shared_mean is not False:
        summands.append("m")
        table.append(("m", f"~ Normal, with its variance {UNRESOLVED}"))
    table.append(("rank", UNRESOLVED if spec.rank is None else str(spec.rank)))
    if spec.rank != 0:
        summands.append("V Z")
        kappa2 = UNRESOLVED if spec.kappa2 is None else format_array(spec.kappa2)
        table += describe_latent_effects(spec.V0, spec.Z0, spec.kappa1, kappa2)
    table.append(("W", f"~ Normal({' + '.join(summands) or 0}, Sigma ⊗ Omega)"))
    for name, features in (("common", spec.common), ("unshrunk", spec.unshrunk)):
        if features:
            table.append((name, format_labels(features)))
    return [*table, *_describe_likelihood(spec)]


def _describe_covariances(spec: ModelSpec) -> Table:
    table = [("Sigma", spec.task_cov.describe()), ("Omega", spec.feature_cov.describe())]
    if spec.family.has_scale:
        description = spec.residual_cov.describe()
        if spec.residual_cov.is_tied:
            description += f", sigma = {UNRESOLVED if spec.sigma is None else f'{spec.sigma:.3g}'}"
        table.append(("R", description))
    return table


def _describe_likelihood(spec: ModelSpec, loading_variance_rate: float = VARIANCE_RATE) -> Table:
    predictor = {"auto": "W x + mu", "none": "W x", "coefficient": "W [x, 1]"}[spec.intercept]
    if (function := spec.extra_predictor) is not None:
        name = getattr(function, "__name__", "")
        predictor += f" + {name if name.isidentifier() else 'extra_predictor'}(x)"
    table = []
    if spec.residual_rank:
        predictor += " + Lambda u"
        table = describe_row_factors(spec.residual_rank, loading_variance_rate)
    return [*table, ("Y", f"~ {spec.family.name}({predictor})")]


def _describe_family_parameters(model: ResolvedModel) -> Table:
    return [
        (
            name,
            f"~ LogNormal(loc={format_array(site.log_median)}, scale={format_array(site.log_sd)})",
        )
        for name, site in model.responses.parameter_sites.items()
    ]
