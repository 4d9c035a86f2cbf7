"""The log Jacobian determinants of NUTS's coordinates and of the guide, against autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

from gmgig_ppl.inference.log_density import ConditionedModel
from gmgig_ppl.inference.mcmc.nuts import Reparameterization
from gmgig_ppl.inference.svi.guide import PreconditionedGuide
from gmgig_ppl.model.tracing import COVARIANCE_OPTIONS
from tests.inference.small_problems import get_em_result, get_small_problem

pytestmark = pytest.mark.usefixtures("x64")

# Groups with a beta prime Ω, groups with common features and a full Ω, and outputs with a tied R.
PROBLEMS = ["grouped", "long", "few_missing"]


def assert_log_det_matches_autodiff(transform, shapes, coefficient_transform):
    """Check `transform`, which maps coordinates with these `shapes` to sites and a log determinant.

    The entries of z that the model does not use complete the sites to a bijection, and their
    standard normal log density is part of the determinant.
    """
    rng = np.random.default_rng(0)
    point, unravel = ravel_pytree({name: rng.normal(size=shapes[name]) for name in shapes})
    is_unused = np.asarray(coefficient_transform.prior.transform.entry_scales == 0)

    def compute_outputs(flat_coordinates):
        coordinates = unravel(flat_coordinates)
        sites, log_det = transform(coordinates)
        unused_z = coefficient_transform.compute_z(coordinates["W"])[is_unused]
        free_entries = [
            value[np.tril_indices(len(value))]
            if name in COVARIANCE_OPTIONS and value.ndim == 2
            else value.ravel()
            for name, value in sites.items()
        ]
        return jnp.concatenate([*free_entries, unused_z]), (unused_z, log_det)

    jacobian, (unused_z, log_det) = jax.jit(jax.jacfwd(compute_outputs, has_aux=True))(point)
    expected = np.linalg.slogdet(jacobian)[1] + stats.norm.logpdf(unused_z).sum()
    assert_allclose(log_det, expected, atol=1e-6)


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("max_cost", [0, np.inf], ids=["fixed", "refactorized"])
def test_nuts_log_det_matches_autodiff(name, max_cost, monkeypatch):
    monkeypatch.setattr("gmgig_ppl.inference.mcmc.nuts._MAX_REFACTORIZATION_COST", max_cost)
    model, _, dataset = get_small_problem(name)
    result = get_em_result(name)
    problem = result.problem
    assert problem.prior.hyperpriors
    conditioned_model = ConditionedModel(model.to_resolved(), dataset.observations)
    reparameterization = Reparameterization(conditioned_model, result)

    def transform(coordinates):
        sites, theta, effects, log_det = reparameterization(coordinates)
        return sites | problem.index.extract_latent_sites(problem.design, theta, effects), log_det

    assert_log_det_matches_autodiff(
        transform, reparameterization.shapes, reparameterization.coefficient_transform
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_guide_log_det_matches_autodiff(name):
    result = get_em_result(name)
    model = get_small_problem(name).model.to_resolved().copy_for_tracing()
    guide = PreconditionedGuide(model, result, warm_start=True)
    shapes = {site: transform.shape for site, transform in guide.site_transforms.items()}
    shapes |= {"W": result.info.z.shape, "V": result.state.V.shape}
    covariances = {
        site: result.info.effective_covariances[site].to_array() for site in guide.conjugate_sites
    }

    def transform(coordinates):
        noise = {f"_{site}_noise": values for site, values in coordinates.items()}
        substituted = handlers.substitute(handlers.seed(guide, 0), noise | covariances)
        sites = {
            site: message
            for site, message in handlers.trace(substituted).get_trace().items()
            if message["type"] == "sample" and site not in noise | covariances
        }
        log_density = sum(message["fn"].log_prob(message["value"]) for message in sites.values())
        return {site: message["value"] for site, message in sites.items()}, -log_density

    assert_log_det_matches_autodiff(transform, shapes, guide.coefficient_transform)
