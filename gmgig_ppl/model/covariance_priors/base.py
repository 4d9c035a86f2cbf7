"""The interfaces of a prior over a p × p covariance G."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import numpyro.distributions as dist

from gmgig_ppl.backend import Array, Scalar
from gmgig_ppl.linalg import Covariance, Diagonal
from gmgig_ppl.model.formatting import UNRESOLVED
from gmgig_ppl.model.gig_kernel import GIGKernel

HORSESHOE = "horseshoe"


class CovariancePrior(ABC):
    """The parsed value of `task_cov`, `feature_cov` or `residual_cov`."""

    # Whether `resolve` must replace the prior by one that it estimates.
    is_unresolved: bool = False
    # Whether `resolve` estimated the prior, so that a change of other options can invalidate it.
    is_learned: bool = False
    # Whether R is σ²Σ, with no site of its own.
    is_tied: bool = False
    # Whether G has a sample site.
    is_random: bool = True
    # Of a prior that selects features, (D,): the estimates from `resolve`, with 0 for an excluded
    # feature. The posterior has a mode for each set of features, so the engines start from these.
    selected_variances: Array | None = None

    @property
    def option(self) -> object:
        """The value of the option of `GMGIG` that gives this prior."""
        return self

    @property
    @abstractmethod
    def is_diagonal(self) -> bool:
        """Whether G is known to be diagonal."""

    @property
    def is_correlation(self) -> bool:
        """Whether G has a unit diagonal, and therefore no scale."""
        return False

    @property
    def selects_features(self) -> bool:
        """Whether, as the prior of Ω, it is a scale mixture that can remove single features."""
        return False

    @property
    def is_conjugate(self) -> bool:
        """Whether `with_size(p).conjugate_form` is not None."""
        return True

    @property
    def conjugate_form(self) -> "ConjugatePrior | None":
        """The equivalent prior with closed-form updates, if there is one. Needs a size."""
        return None

    @property
    def size(self) -> int | None:
        """p, or None if the prior takes the size of the data."""
        return None

    def with_size(self, size: int) -> "CovariancePrior":
        """Return the prior for p = `size`. A prior that has a size returns itself."""
        return self

    def scale(self, multiplier: Scalar) -> Self:
        """Return the prior of `multiplier` · G."""
        raise TypeError(f"The scale of a {type(self).__name__} cannot be a hyperparameter.")

    def sample_site(self, site: str) -> Covariance:
        """Declare G in a NumPyro model under the name `site`. Needs a size."""
        raise TypeError(f"{type(self).__name__} has no sample site, got site={site!r}.")

    @abstractmethod
    def describe(self) -> str:
        """Return the right-hand side of the line that defines G in a printed model."""


@dataclass(frozen=True)
class UnresolvedPrior(CovariancePrior):
    """A request for a default prior, whose scale `resolve` estimates."""

    # "fixed", "diagonal", "full" or, for Ω, "horseshoe". None selects it from the data.
    structure: str | None

    is_unresolved = True

    @property
    def option(self) -> str | None:
        return self.structure

    @property
    def is_diagonal(self) -> bool:
        return self.structure != "full"

    @property
    def selects_features(self) -> bool:
        return self.structure == HORSESHOE

    def describe(self) -> str:
        return f"{self.structure}, with its scale {UNRESOLVED}" if self.structure else UNRESOLVED


@dataclass(frozen=True)
class TiedCovariance(CovariancePrior):
    """R = σ²Σ."""

    is_tied = True
    is_random = False

    @property
    def option(self) -> str:
        return "tied"

    @property
    def is_diagonal(self) -> bool:
        return False

    def describe(self) -> str:
        return "= sigma² Sigma"


class CovarianceStatistics(NamedTuple):
    """The sufficient statistics of n vectors xᵢ ~ N(0, G)."""

    scatter: Covariance  # S = Σᵢ E[xᵢ xᵢᵀ]
    vector_count: Scalar  # n; for a diagonal G, optionally one count per entry
    # The part of n whose posterior equals its prior, and which only repeats the current G in S.
    prior_dominated_count: Scalar = 0.0


class CovarianceMoments(NamedTuple):
    """What the other factors and the ELBO need of q(G)."""

    effective: Covariance  # E[G⁻¹]⁻¹
    mean: Covariance  # E[G], or the effective covariance if E[G] is infinite
    # KL(q ‖ p) + n/2 (E log|G| − log|effective|), up to `compute_penalty_constant`: the amount by
    # which the ELBO is below that of a model with G fixed at the effective covariance.
    elbo_penalty: Scalar


class ConjugatePrior(CovariancePrior):
    """A prior whose conditional, given Gaussian vectors with covariance G, is in the same class.

    EM represents q(G) by one covariance-valued `parameter`, and by the count n, which the model
    fixes. Gibbs sampling draws from the conditional. Subclasses are pytrees.
    """

    # If False, EM's q(G) is a point mass, whose uncertainty the Laplace approximation adds.
    has_variational_factor: bool = True

    @property
    def conjugate_form(self) -> Self:
        return self

    @property
    def size(self) -> int:
        return self.reference.size

    @property
    def is_diagonal(self) -> bool:
        return self.reference.is_diagonal

    @property
    @abstractmethod
    def reference(self) -> Covariance:
        """A matrix with the size and structure of G."""

    @property
    def initial_value(self) -> Covariance:
        """The G from which EM starts, unless `init_parameter` uses the data."""
        if (selected := self.selected_variances) is None:
            return self.reference
        return Diagonal(selected + (selected == 0) * self.reference.diagonal())

    def init_parameter(self, variances: Array, count: Scalar) -> Covariance:
        """Return the initial parameter of q(G), given rough `variances` (p,) from the data."""
        return self.initial_value

    @abstractmethod
    def update(self, parameter: Covariance, statistics: CovarianceStatistics) -> Covariance:
        """Return the next parameter. A fixed point maximizes the ELBO over q(G)."""

    @abstractmethod
    def compute_moments(self, parameter: Covariance, count: Scalar) -> CovarianceMoments:
        """Return the moments of q(G)."""

    @abstractmethod
    def get_posterior(self, parameter: Covariance, count: Scalar) -> "ConjugatePrior":
        """Return q(G)."""

    @abstractmethod
    def draw(self, key: Array, statistics: CovarianceStatistics, value: Covariance) -> Covariance:
        """Draw G from its conditional, in JAX. A mixture draws its component given `value`."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, sample_count: int) -> Array:
        """Return independent samples from this distribution, (sample_count, ...), in NumPy."""

    def sample_variances(self, rng: np.random.Generator, sample_count: int) -> Array:
        """Return samples of the diagonal of G, (sample_count, p), each with its own marginal."""
        return self.reference.from_array(self.sample(rng, sample_count)).diagonal()

    def get_distribution(self, fast_normalizer: bool = False) -> dist.Distribution:
        """Return the NumPyro distribution, optionally with an approximate normalizer."""
        raise TypeError(f"{type(self).__name__} is not a NumPyro distribution.")

    def compute_log_kernel(self, log_variances: Array) -> Array:
        """Return the log density of each of `log_variances` (..., p), up to a constant."""
        raise TypeError(f"{type(self).__name__} has no elementwise density.")

    def compute_variance_dof(self, count: Scalar) -> Scalar:
        """Return the dof of the inverse gamma that approximates q of each variance in G."""
        return count + 2.0

    def compute_penalty_constant(self, count: Scalar) -> float:
        """Return the part of the ELBO's penalty that is independent of the parameter."""
        return 0.0

    def list_normalizer_terms(
        self, parameter: Covariance, count: Scalar
    ) -> list[tuple[int, dist.Distribution]]:
        """Return pairs (sign, distribution) whose sampled log-normalizers complete the ELBO."""
        return []

    def validate_solution(self, statistics: CovarianceStatistics) -> None:
        """Raise ValueError if the moments of the optimal q(G) cannot be computed."""
        return


class CenteredPrior(ConjugatePrior):
    """A scale family around `center`, whose parameter is the effective covariance."""

    center: Covariance

    @property
    def reference(self) -> Covariance:
        return self.center

    @abstractmethod
    def with_center(self, center: Covariance) -> Self:
        """Return the prior with another center."""

    def scale(self, multiplier: Scalar) -> Self:
        return self.with_center(self.center.scale(multiplier))

    @abstractmethod
    def compute_scale_likelihood(
        self, value: Covariance, statistics: CovarianceStatistics, key: Array | None = None
    ) -> GIGKernel:
        """Return the likelihood of a factor of the center, given G and its vectors.

        A mixture is conditioned on a draw of its component, or without a `key` is linearized.
        """
