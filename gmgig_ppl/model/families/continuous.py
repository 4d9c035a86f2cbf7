"""The families of real responses, whose linear predictor is their location."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.backend import Array, Scalar, get_array_namespace, get_special_namespace
from gmgig_ppl.model.families.augmentation import (
    Augmentation,
    GammaAugmentation,
    GaussianAugmentation,
)
from gmgig_ppl.model.families.base import (
    Family,
    FamilyParameter,
    LogDensityDerivatives,
    Parameters,
)

DOF = FamilyParameter("dof", median=8.0, log_sd=1.0)
# The distance from the constant predictor at which a first pseudo-observation has half its weight.
_OUTLIER_UNITS = 10.0
_DEFAULT_DOF = 4.0


class _LocationScaleFamily(Family):
    has_scale = True
    has_units = True
    has_identity_link = True

    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return eta

    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        return mean


@dataclass(frozen=True)
class Gaussian(_LocationScaleFamily):
    name = "gaussian"
    is_gaussian = True

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return dist.Normal(eta, scale)

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        xp = get_array_namespace(y, eta, scale)
        residual = (y - eta) / scale
        value = -(residual**2 + np.log(2 * np.pi)) / 2 - xp.log(scale)
        return LogDensityDerivatives(value, residual / scale, residual**2 - 1)

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return scale**2

    def get_augmentation(self, y: Array, scale: Array, parameters: Parameters) -> Augmentation:
        return GaussianAugmentation(y, scale)

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        return y, get_array_namespace(y).ones_like(y)


@dataclass(frozen=True)
class StudentT(_LocationScaleFamily):
    """A Student t likelihood, for `GMGIG(likelihood=...)`. "student_t" is `StudentT(dof=4)`.

    Args:
        dof: The degrees of freedom. With None each output has its own, as the site `dof`.
    """

    name = "student_t"
    is_log_concave = False

    dof: float | None = _DEFAULT_DOF

    def __post_init__(self) -> None:
        if not (self.dof is None or (isinstance(self.dof, Real) and 0 < self.dof < np.inf)):
            raise ValueError(f"dof must be a positive number or None, got dof={self.dof!r}.")

    @property
    def option(self) -> object:
        return self.name if self.dof == _DEFAULT_DOF else self

    def list_parameters(self, levels: tuple[float, ...]) -> list[FamilyParameter]:
        return [DOF] if self.dof is None else []

    def get_dof(self, parameters: Parameters) -> Scalar:
        return parameters[DOF.name] if self.dof is None else self.dof

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return dist.StudentT(self.get_dof(parameters), eta, scale)

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        dof = self.get_dof(parameters)
        xp = get_array_namespace(y, eta, scale, dof)
        special = get_special_namespace(dof)
        residual = (y - eta) / scale
        squared = residual * residual
        log_normalizer = special.betaln(0.5, dof / 2) + xp.log(dof) / 2
        log_kernel = xp.log1p(squared / dof)
        value = -(dof + 1) / 2 * log_kernel - (xp.log(scale) + log_normalizer)
        weight = (dof + 1) / (dof + squared)
        log_scale_gradient = weight * squared - 1
        gradients = {}
        if self.dof is None:
            digamma_difference = special.digamma((dof + 1) / 2) - special.digamma(dof / 2)
            gradients[DOF.name] = (dof * (digamma_difference - log_kernel) + log_scale_gradient) / 2
        return LogDensityDerivatives(
            value, weight * residual / scale, log_scale_gradient, gradients
        )

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        dof = np.asarray(self.get_dof(parameters))
        return np.where(dof > 2, scale**2 * dof / np.where(dof > 2, dof - 2, 1), np.inf)

    def get_augmentation(self, y: Array, scale: Array, parameters: Parameters) -> Augmentation:
        return GammaAugmentation(y, scale, self.get_dof(parameters))

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        # The log density is not concave in its tails, so EM has to start near a robust fit.
        return y, 1 / (1 + ((y - eta) / (_OUTLIER_UNITS * unit)) ** 4)
