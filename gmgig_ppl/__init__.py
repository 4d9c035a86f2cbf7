"""Many related Bayesian regressions at once, on NumPyro, JAX and ArviZ."""

from gmgig_ppl import datasets, distributions
from gmgig_ppl.api.fitting import fit, load, resolve
from gmgig_ppl.api.numpyro_results import from_numpyro
from gmgig_ppl.api.posterior import Posterior
from gmgig_ppl.distributions import (
    GIG,
    MGIG,
    MatrixGeneralizedHyperbolic,
    MGIGCholesky,
    log_matrix_bessel,
)
from gmgig_ppl.inference.mcmc.numpyro_kernel import GMGIGGibbs
from gmgig_ppl.inference.svi.autoguide import GMGIGGuide
from gmgig_ppl.model.coefficient_prior import sample_coefficients
from gmgig_ppl.model.families import StudentT
from gmgig_ppl.model.families.custom import Likelihood
from gmgig_ppl.model.gmgig import GMGIG
from gmgig_ppl.pipeline import ConvergenceWarning

__all__ = [
    "GIG",
    "GMGIG",
    "MGIG",
    "ConvergenceWarning",
    "GMGIGGibbs",
    "GMGIGGuide",
    "Likelihood",
    "MGIGCholesky",
    "MatrixGeneralizedHyperbolic",
    "Posterior",
    "StudentT",
    "datasets",
    "distributions",
    "fit",
    "from_numpyro",
    "load",
    "log_matrix_bessel",
    "resolve",
    "sample_coefficients",
]
