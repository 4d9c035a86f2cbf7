"""The NumPyro model conditioned on its data, for the engines that differentiate its density."""

from collections.abc import Iterable
from dataclasses import replace

from numpyro import handlers
from numpyro.infer.util import log_density

from gmgig_ppl.backend import Array
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.inference.normalizer_interpolation import interpolate_normalizer
from gmgig_ppl.inference.problem import InferenceProblem
from gmgig_ppl.linalg import Covariance
from gmgig_ppl.model.numpyro_model import sample_model
from gmgig_ppl.model.resolved import ResolvedModel
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS


class ConditionedModel:
    """A NumPyro model function without arguments."""

    def __init__(self, model: ResolvedModel, observations: Observations) -> None:
        self.model = model.copy_for_tracing()
        self.observations = observations
        fast_priors: dict = {
            COVARIANCE_OPTIONS[site]: interpolate_normalizer(site, prior)
            for site, prior in self.model.spec.covariance_priors.items()
        }
        self._fast_model = replace(self.model, spec=replace(self.model.spec, **fast_priors))

    def __call__(self) -> None:
        sample_model(self._fast_model, self.observations)

    def compute_log_density(self, sites: dict[str, Array]) -> Array:
        """Return the joint log density, given a value for every latent site."""
        return log_density(self, (), {}, sites)[0]

    def evaluate_covariances(
        self, sites: dict[str, Array], covariance_sites: Iterable[str]
    ) -> dict[str, Covariance]:
        """Return these covariances, which may be deterministic functions of the latent `sites`."""
        priors = self.model.covariance_priors
        with handlers.block(), handlers.substitute(data=sites):
            return {site: priors[site].sample_site(site) for site in covariance_sites}


def list_nonconjugate_covariances(
    model: ResolvedModel, problem: InferenceProblem, has_conjugate_residuals: bool, sampling: bool
) -> list[str]:
    """Return the random covariances without a conjugate conditional, in `sampling` or the guide."""
    return [
        site
        for site in model.random_covariance_sites
        if not model.covariance_priors[site].is_conjugate
        or not (sampling or problem.prior.covariances[site].has_variational_factor)
        or (site == model.residual_site and not has_conjugate_residuals)
    ]
