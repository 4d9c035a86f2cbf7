"""The horseshoe prior of a diagonal Ω."""

from typing import Self

import numpy as np

from gmgig_ppl.backend import Array, pytree_dataclass
from gmgig_ppl.linalg import Diagonal
from gmgig_ppl.model.covariance_priors.beta_prime import BetaPrimePrior
from gmgig_ppl.model.formatting import format_call

_HALF_CAUCHY_SHAPE = 0.5


@pytree_dataclass
class HorseshoePrior(BetaPrimePrior):
    """√Ωⱼⱼ ~ HalfCauchy(√centerⱼ), which is the beta prime prior with a = b = ½."""

    selected_variances: Array | None = None

    @classmethod
    def from_center(cls, center: Array, selected_variances: Array | None = None) -> Self:
        shape = np.array(_HALF_CAUCHY_SHAPE)
        return cls(Diagonal(center), shape, shape, selected_variances=selected_variances)

    @property
    def selects_features(self) -> bool:
        return True

    def describe(self) -> str:
        call = format_call("HalfCauchy", scale=self.center.diagonal() ** 0.5)
        return f"~ {call}² on the diagonal (horseshoe)"
