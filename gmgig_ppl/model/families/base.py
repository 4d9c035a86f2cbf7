"""The interface of a family: the distribution of one observation y, given its predictor η."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.backend import Array, Scalar, get_array_namespace
from gmgig_ppl.model.families.augmentation import Augmentation
from gmgig_ppl.model.tracing import LatentSite

LikelihoodFunction: TypeAlias = Callable[..., dist.Distribution]
# What a cell's distribution depends on besides η and the scale, by name. Each array broadcasts with
# the cells. That of a vector has one more axis, the last.
Parameters: TypeAlias = Mapping[str, Array]

TRIALS = "trials"
LEVELS = "levels"  # a vector: the sorted categories of the cell's output, padded with infinity
_MAX_EXPONENT = 40.0  # beyond which one of the terms of 1 + exp(x) is lost in float64


def build_quadrature_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss–Hermite nodes and weights for the mean over a standard normal variable."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()


QUADRATURE_NODES, QUADRATURE_WEIGHTS = build_quadrature_rule(20)


class LogDensityDerivatives(NamedTuple):
    value: Array  # log p(y | η, scale, parameters)
    eta_gradient: Array
    log_scale_gradient: Scalar
    # In the log of each `FamilyParameter`, by name.
    log_parameter_gradients: Parameters = MappingProxyType({})


class FamilyParameter(NamedTuple):
    """Positive values that each output has, with a log-normal prior. Every engine infers them."""

    name: str  # of the sample site
    median: float
    log_sd: float
    size: int | None = None  # None for a scalar
    # Whether its estimate is asymptotically independent of the coefficients' estimates.
    is_orthogonal: bool = True
    is_pooled: bool = False  # whether `resolve` estimates its prior from the outputs


class FamilySpec(ABC):
    """A parsed `GMGIG(likelihood=...)`. Instances are hashable, for use as static arguments."""

    name: str
    # Whether there is a residual scale, whose square is the diagonal of R.
    has_scale: bool = False
    # Whether η is in the units of y. Otherwise it has none, as under a log or a logit link.
    has_units: bool = False
    # Whether log p is quadratic in η. Only then can R be a full matrix, and only then do sufficient
    # statistics replace the rows.
    is_gaussian: bool = False
    has_identity_link: bool = False
    # Whether `method="em"` accepts the family. For the others, EM only initializes SVI or MCMC.
    supports_em: bool = True
    # Whether y is 0 or 1, so that an interval is informative for its mean and not for y.
    is_binary: bool = False
    has_trials: bool = False  # whether `Parameters` has `TRIALS`
    has_levels: bool = False  # whether it has `LEVELS`, which come from the training data

    @property
    def option(self) -> object:
        """The value of `GMGIG(likelihood=...)` that selects this."""
        return self.name

    @property
    def latent_sites(self) -> dict[str, LatentSite]:
        """The sites that a user's function samples, at their prior medians."""
        return {}

    @abstractmethod
    def list_families(self, outputs: tuple[Hashable, ...] | None) -> tuple["Family", ...]:
        """Return the family of each output. None stands for the one output of long-form data."""

    def __deepcopy__(self, memo: dict) -> Self:
        return self


class Family(FamilySpec):
    """A distribution p(y | η, scale, parameters), evaluated elementwise.

    `get_distribution` defines the family in the NumPyro model. `compute_derivatives` gives the same
    log density to EM, which turns it into a quadratic in η. A family without a residual scale
    ignores `scale`.
    """

    is_log_concave: bool = True  # in η
    vector_parameters: tuple[str, ...] = ()  # the names of those `Parameters` that are vectors
    response_description: str = "finite numbers"

    def list_families(self, outputs: tuple[Hashable, ...] | None) -> tuple["Family", ...]:
        return (self,) * (1 if outputs is None else len(outputs))

    @abstractmethod
    def get_distribution(
        self, eta: Array, scale: Array, parameters: Parameters
    ) -> dist.Distribution:
        """Return the distribution of y, with the broadcast shape of the arguments."""

    @abstractmethod
    def compute_derivatives(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> LogDensityDerivatives:
        """Return log p(y | η, scale, parameters) and its gradients."""

    def compute_log_density(
        self, y: Array, eta: Array, scale: Array, parameters: Parameters
    ) -> Array:
        return self.compute_derivatives(y, eta, scale, parameters).value

    @abstractmethod
    def compute_mean(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        """Return E[y | η]."""

    @abstractmethod
    def compute_variance(self, eta: Array, scale: Array, parameters: Parameters) -> Array:
        """Return Var(y | η)."""

    @abstractmethod
    def estimate_constant_predictor(self, mean: float, responses: np.ndarray) -> float:
        """Return the η at which E[y], per trial, is `mean`. `responses` is a sample of y."""

    def linearize_response(
        self, y: Array, eta: Array, unit: Array, parameters: Parameters
    ) -> tuple[Array, Array]:
        """Return the value and the precision of each cell's first pseudo-observation.

        `eta` is the constant predictor plus any offset, and `unit` is the unit of the output. With
        a residual scale, the precision is multiplied by its square.
        """
        return eta, get_array_namespace(y).ones_like(y)

    def get_augmentation(
        self, y: Array, scale: Array, parameters: Parameters
    ) -> Augmentation | None:
        """Return the latent variables with which Gibbs sampling has Gaussian conditionals."""
        return None

    def compute_link_variance(self, mean: Array, scale: Array, parameters: Parameters) -> Array:
        """Return the variance of y's own noise on the scale of η, for an output with this mean."""
        return scale**2

    def is_valid_response(self, y: np.ndarray, parameters: Parameters) -> np.ndarray:
        """Return True where `y` is one of the `response_description`."""
        return np.isfinite(y)

    def select_placeholder(self, y: Array, observed_mask: Array) -> Scalar:
        """Return a response whose log density is finite, for the cells that are not observed."""
        return 0.0

    def list_parameters(self, levels: tuple[float, ...]) -> list[FamilyParameter]:
        """Return the parameters of one output, which has these `levels` if `has_levels`."""
        return []

    def estimate_parameters(
        self, y: np.ndarray, weights: np.ndarray, levels: tuple[float, ...]
    ) -> dict[str, np.ndarray]:
        """Return initial values from one output's responses. The default is the prior median."""
        return {}


class DiscreteFamily(Family):
    """A family whose responses are numbered 0, 1, … in increasing order."""

    @abstractmethod
    def compute_cdf(self, index: Array, eta: Array, parameters: Parameters) -> Array:
        """Return the probability of the responses up to this `index`, which is at least 0."""

    def to_index(self, y: Array, parameters: Parameters) -> Array:
        return y

    def from_index(self, index: Array, parameters: Parameters) -> Array:
        return index


def compute_logistic_variance(mean: Array) -> Array:
    """Return the variance of the latent variable whose thresholds a logit link describes."""
    return np.full(np.shape(mean), np.pi**2 / 3)


def compute_softplus(x: Array) -> tuple[Array, Array]:
    """Return log(1 + exp(x)) and its derivative, the sigmoid, to an absolute error of 1e-16.

    Most of a fit's time is spent here. NumPy's `logaddexp`, `log1p` and `tanh` are slower.
    """
    xp = get_array_namespace(x)
    total = 1 + xp.exp(xp.clip(x, -_MAX_EXPONENT, _MAX_EXPONENT))
    return xp.maximum(xp.log(total), x), 1 - 1 / total
