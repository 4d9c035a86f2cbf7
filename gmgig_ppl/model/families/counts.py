"""The families of counts, with a logit or a log link."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from gmgig_ppl.backend import Array, Scalar, get_array_namespace, get_special_namespace
from gmgig_ppl.model.families.augmentation import Augmentation, PolyaGammaAugmentation
from gmgig_ppl.model.families.base import (
    TRIALS,
    DiscreteFamily,
    FamilyParameter,
    LogDensityDerivatives,
    Parameters,
    compute_logistic_variance,
    compute_softplus,
)

DISPERSION = FamilyParameter("dispersion", median=0.5, log_sd=1.5, is_pooled=True)
_INITIAL_DISPERSION_RANGE = (0.01, 10.0)
_MIN_TANGENT_POINT = 1e-3


def _is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.round(y))


def _compute_logit(probability: float) -> float:
    return np.log(probability / (1 - probability))


@dataclass(frozen=True)
class Bernoulli(DiscreteFamily):
    name = "bernoulli"
    is_binary = True
    response_description = "0 or 1"

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return dist.BernoulliLogits(eta)

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        softplus, sigmoid = compute_softplus(eta)
        return LogDensityDerivatives(y * eta - softplus, y - sigmoid, 0.0)

    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return get_special_namespace(eta).expit(eta)

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return special.expit(eta) * special.expit(-eta)

    def compute_cdf(self, index: Array, eta: Array, parameters: Parameters) -> Array:
        return np.where(index > 0, 1.0, special.expit(-eta))

    def get_augmentation(self, y: Array, scale: Array, parameters: Parameters) -> Augmentation:
        return PolyaGammaAugmentation(y[None], np.ones((1,) * (y.ndim + 1)), has_binary_counts=True)

    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        return _compute_logit(mean)

    def compute_link_variance(self, mean: Array, scale: Array, parameters: Parameters) -> Array:
        return compute_logistic_variance(mean)

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        # The quadratic lower bound that touches the log density at η (Jaakkola and Jordan, 2000).
        xp = get_array_namespace(y, eta)
        magnitude = xp.maximum(xp.abs(eta), _MIN_TANGENT_POINT)
        precision = xp.tanh(magnitude / 2) / (2 * magnitude)
        return (y - 0.5) / precision, precision

    def is_valid_response(self, y: np.ndarray, parameters: Parameters) -> np.ndarray:
        return (y == 0) | (y == 1)


@dataclass(frozen=True)
class Binomial(DiscreteFamily):
    name = "binomial"
    has_trials = True
    response_description = "whole numbers of successes from 0 to trials"

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return dist.BinomialLogits(eta, parameters[TRIALS].astype(int))

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        trials = parameters[TRIALS]
        gammaln = get_special_namespace(y, trials).gammaln
        log_coefficient = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
        softplus, sigmoid = compute_softplus(eta)
        value = y * eta - trials * softplus + log_coefficient
        return LogDensityDerivatives(value, y - trials * sigmoid, 0.0)

    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return parameters[TRIALS] * get_special_namespace(eta).expit(eta)

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return parameters[TRIALS] * special.expit(eta) * special.expit(-eta)

    def compute_cdf(self, index: Array, eta: Array, parameters: Parameters) -> Array:
        failures = parameters[TRIALS] - index
        tail = special.betainc(np.maximum(failures, 1), index + 1, special.expit(-eta))
        return np.where(failures > 0, tail, 1.0)

    def get_augmentation(self, y: Array, scale: Array, parameters: Parameters) -> Augmentation:
        return PolyaGammaAugmentation(y[None], parameters[TRIALS][None])

    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        return _compute_logit(mean)

    def compute_link_variance(self, mean: Array, scale: Array, parameters: Parameters) -> Array:
        return compute_logistic_variance(mean)

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        trials = parameters[TRIALS]
        odds = (y + 0.5) / (trials - y + 0.5)
        return get_array_namespace(odds).log(odds), trials * odds / (1 + odds) ** 2

    def is_valid_response(self, y: np.ndarray, parameters: Parameters) -> np.ndarray:
        return _is_count(y) & np.asarray(y <= parameters[TRIALS])


class _LogLinkFamily(DiscreteFamily):
    response_description = "counts"

    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return get_array_namespace(eta).exp(eta)

    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        return np.log(mean)

    def compute_link_variance(self, mean: Array, scale: Array, parameters: Parameters) -> Array:
        # That of a log-normal variable with the same mean and variance (Nakagawa et al., 2017).
        return np.log1p(self.compute_variance(np.log(mean), scale, parameters) / mean**2)

    def is_valid_response(self, y: np.ndarray, parameters: Parameters) -> np.ndarray:
        return _is_count(y)


@dataclass(frozen=True)
class Poisson(_LogLinkFamily):
    name = "poisson"

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return dist.Poisson(jnp.exp(eta))

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        rate = self.compute_mean(eta, scale, parameters)
        value = y * eta - rate - get_special_namespace(y).gammaln(y + 1)
        return LogDensityDerivatives(value, y - rate, 0.0)

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        return np.exp(eta)

    def compute_cdf(self, index: Array, eta: Array, parameters: Parameters) -> Array:
        with np.errstate(over="ignore"):
            return special.pdtr(index, np.exp(eta))

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        return get_array_namespace(y).log(y + 0.5), y + 0.5


@dataclass(frozen=True)
class NegativeBinomial(_LogLinkFamily):
    """Var(y) = E[y] + dispersion · E[y]²."""

    name = "negative_binomial"

    def list_parameters(self, levels: tuple[float, ...]) -> list[FamilyParameter]:
        return [DISPERSION]

    def estimate_parameters(
        self, y: np.ndarray, weights: np.ndarray, levels: tuple[float, ...]
    ) -> dict[str, np.ndarray]:
        if not weights @ y > 0:
            return {}
        mean = np.average(y, weights=weights)
        excess = np.average((y - mean) ** 2, weights=weights) - mean
        return {DISPERSION.name: np.clip(excess / mean**2, *_INITIAL_DISPERSION_RANGE)}

    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        return dist.NegativeBinomial2(jnp.exp(eta), 1 / parameters[DISPERSION.name])

    def compute_logit(self, eta: Array, parameters: Parameters) -> tuple[Array, Scalar]:
        """Return a and r in p(y) ∝ exp(ya) / (1 + exp(a))^(y + r)."""
        dispersion = parameters[DISPERSION.name]
        return eta + get_array_namespace(dispersion).log(dispersion), 1 / dispersion

    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        logit, r = self.compute_logit(eta, parameters)
        functions = get_special_namespace(y, r)
        log_coefficient = functions.gammaln(y + r) - functions.gammaln(r) - functions.gammaln(y + 1)
        softplus, sigmoid = compute_softplus(logit)
        value = y * logit - (y + r) * softplus + log_coefficient
        gradient = y - (y + r) * sigmoid
        digamma_difference = functions.digamma(y + r) - functions.digamma(r)
        dispersion_gradient = gradient + r * (softplus - digamma_difference)
        return LogDensityDerivatives(value, gradient, 0.0, {DISPERSION.name: dispersion_gradient})

    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        mean = np.exp(eta)
        return mean + parameters[DISPERSION.name] * mean**2

    def compute_cdf(self, index: Array, eta: Array, parameters: Parameters) -> Array:
        logit, r = self.compute_logit(eta, parameters)
        return special.betainc(r, index + 1, special.expit(-logit))

    def get_augmentation(self, y: Array, scale: Array, parameters: Parameters) -> Augmentation:
        shift, r = self.compute_logit(np.zeros(()), parameters)
        return PolyaGammaAugmentation(y[None], (y + r)[None], shift)

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        precision = 1 / (1 / (y + 0.5) + parameters[DISPERSION.name])
        return get_array_namespace(y).log(y + 0.5), precision
