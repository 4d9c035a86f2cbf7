"""The priors of Σ, Ω and R. `parse_covariance_prior` turns a user's option into one of them."""

from gmgig_ppl.model.covariance_priors.base import (
    HORSESHOE,
    CenteredPrior,
    ConjugatePrior,
    CovarianceMoments,
    CovariancePrior,
    CovarianceStatistics,
    TiedCovariance,
    UnresolvedPrior,
)
from gmgig_ppl.model.covariance_priors.beta_prime import BetaPrimePrior
from gmgig_ppl.model.covariance_priors.custom import DistributionPrior, FunctionPrior
from gmgig_ppl.model.covariance_priors.fixed import FixedCovariance, IsotropicFixedCovariance
from gmgig_ppl.model.covariance_priors.gig import GIGPrior
from gmgig_ppl.model.covariance_priors.horseshoe import HorseshoePrior
from gmgig_ppl.model.covariance_priors.inverse_wishart import InverseWishartPrior
from gmgig_ppl.model.covariance_priors.mgig import IsotropicMGIGPrior, MGIGPrior
from gmgig_ppl.model.covariance_priors.parsing import CovarianceOption, parse_covariance_prior

__all__ = [
    "CenteredPrior",
    "ConjugatePrior",
    "CovarianceMoments",
    "CovarianceOption",
    "CovariancePrior",
    "CovarianceStatistics",
    "DistributionPrior",
    "FixedCovariance",
    "FunctionPrior",
    "BetaPrimePrior",
    "GIGPrior",
    "HORSESHOE",
    "HorseshoePrior",
    "InverseWishartPrior",
    "IsotropicFixedCovariance",
    "IsotropicMGIGPrior",
    "MGIGPrior",
    "TiedCovariance",
    "UnresolvedPrior",
    "parse_covariance_prior",
]
