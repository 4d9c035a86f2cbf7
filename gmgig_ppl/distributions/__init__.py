"""NumPyro distributions built on the MGIG, and the Bessel functions in their normalizers."""

from gmgig_ppl.distributions import divergences  # noqa: F401  (registers the KL divergences)
from gmgig_ppl.distributions._mgig import log_bessel_k
from gmgig_ppl.distributions.gig import GIG
from gmgig_ppl.distributions.hyperbolic import (
    MatrixGeneralizedHyperbolic,
    MatrixLaplace,
    MatrixT,
    MatrixVarianceGamma,
)
from gmgig_ppl.distributions.mgig import MGIG, MGIGCholesky
from gmgig_ppl.distributions.special import log_matrix_bessel

__all__ = [
    "GIG",
    "MGIG",
    "MGIGCholesky",
    "MatrixGeneralizedHyperbolic",
    "MatrixLaplace",
    "MatrixT",
    "MatrixVarianceGamma",
    "log_bessel_k",
    "log_matrix_bessel",
]
