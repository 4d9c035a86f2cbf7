"""The posterior of the families' parameters and of Λ, and their effect on the covariance of θ."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.inference.approximation import LinearGaussianModel
from gmgig_ppl.inference.likelihoods.base import Coupling, LikelihoodEstimates, LoadingConditional
from gmgig_ppl.inference.solvers.base import Solver
from gmgig_ppl.model.row_factors import LOADINGS, ROW_FACTORS

_SAMPLE_COUNT = 1000


class LikelihoodPosterior(NamedTuple):
    means: dict[str, Array]  # by site
    samples: dict[str, Array]  # (n, ...): of the sites other than Λ
    loadings: LoadingConditional | None
    low_rank_factor: Array  # (n, d + Q, P): of the covariance that they add to [θ; C]


def build_likelihood_posterior(
    estimates: LikelihoodEstimates,
    guide_means: Mapping[str, Array],
    theta: Array,
    gaussian: LinearGaussianModel,
) -> LikelihoodPosterior:
    """Return EM's estimates, moved to any `guide_means`, with their coupling to θ restored.

    Args:
        estimates: At EM's solution.
        guide_means: The means of SVI's guide, by site.
        theta: The E[θ] at which Λ has its mean.
        gaussian: Gives the covariance of θ conditional on these sites.
    """
    sites = {name: site for name, site in estimates.sites.items() if name != ROW_FACTORS}
    factors: list[Array] = [np.zeros((0, len(theta) + len(gaussian.effect_scale), theta.shape[1]))]
    for coupling in estimates.iter_couplings():
        factor, sds = _marginalize(coupling, gaussian.solver)
        factors.append(factor)
        if coupling.site:
            sites[coupling.site] = sites[coupling.site]._replace(sd=sds)

    means = {name: guide_means.get(name, site.value) for name, site in sites.items()}
    rng = np.random.default_rng(1)
    samples: dict[str, Array] = {
        name: means[name] * np.exp(site.sd * rng.standard_normal((_SAMPLE_COUNT, len(site.sd))))
        for name, site in sites.items()
        if site.is_positive
    }
    if loadings := estimates.loadings:
        change = means[LOADINGS] - loadings.compute_mean(theta)
        loadings = loadings._replace(mean_at_zero=loadings.mean_at_zero + change)
    return LikelihoodPosterior(means, samples, loadings, np.concatenate(factors))


def _marginalize(coupling: Coupling, solver: Solver) -> tuple[Array, Array]:
    """Return the factor that the coupled variables add to Cov([θ; C]), and their marginal SDs."""
    transform = solver.transform
    gradients = transform.apply_transpose(coupling.cross)
    responses = np.stack([solver.compute_mean(gradient) for gradient in gradients])
    n = len(responses)
    precision = coupling.curvature - gradients.reshape(n, -1) @ responses.reshape(n, -1).T
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    factor = eigenvectors / eigenvalues.clip(coupling.min_precision) ** 0.5
    z = np.tensordot(factor.T, responses, 1)
    rows = np.concatenate([transform.apply(z), transform.apply_to_effects(z)], 1)
    return rows, np.linalg.norm(factor, axis=1)


def align_loadings(samples: Array) -> Array:
    """Rotate each sample of Λ, (..., d, k), to their mean. The likelihood is invariant to that."""
    units = np.linalg.norm(samples.reshape(-1, *samples.shape[-2:]), axis=(0, 2))[:, None] ** 0.5
    reference = samples.reshape(-1, *samples.shape[-2:])[0]
    for _ in range(3):
        left, _, right = np.linalg.svd((samples / units).mT @ (reference / units))
        samples = samples @ left @ right
        reference = samples.reshape(-1, *reference.shape).mean(0)
    return samples
