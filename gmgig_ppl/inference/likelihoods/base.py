"""The interface between the data and the engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, Self

from gmgig_ppl.backend import Array, PyTree, Scalar
from gmgig_ppl.inference.conditionals import CoefficientPrior
from gmgig_ppl.inference.nuts_transition import NUTSConfig, NUTSState
from gmgig_ppl.inference.solvers.base import CoefficientCovariance, Solver
from gmgig_ppl.inference.solvers.precision import LikelihoodPrecision
from gmgig_ppl.linalg import Covariance


class QuadraticExpansion(NamedTuple):
    """A log-likelihood that is quadratic in θ, expanded at one point."""

    precision: LikelihoodPrecision  # the negative Hessian
    gradient: Array  # (d, P)
    context: PyTree  # intermediate results that `compute_expectation` reuses


class ExpectedLogLikelihood(NamedTuple):
    value: Scalar  # the likelihood's term of the ELBO
    residual_scatter: Covariance  # the statistic that updates R, with R's structure
    auxiliary: PyTree  # the next auxiliary state


class SiteEstimate(NamedTuple):
    """Independent Gaussians that approximate the entries of a site, or their logs."""

    value: Array  # at the Gaussians' means
    sd: Array
    is_positive: bool = False  # whether the Gaussians are over the logs
    batch_rank: int = 0  # the number of the site's axes that belong to plates


class LoadingConditional(NamedTuple):
    """Given θ, each Λ[t] is N(mean_at_zero[t] + gain[t] θ[t], factor[t] factor[t]ᵀ)."""

    mean_at_zero: Array  # (d, k)
    gain: Array  # (d, k, P)
    factor: Array  # (d, k, k)

    def compute_mean(self, theta: Array) -> Array:
        """Return E[Λ | θ], (..., d, k)."""
        return self.mean_at_zero + (self.gain @ theta[..., None])[..., 0]


class Coupling(NamedTuple):
    """The negative second derivatives of the log posterior in n variables that q(θ) ignores."""

    cross: Array  # (n, d, P): in them and in θ
    curvature: Array  # (n, n): in them alone
    min_precision: float  # a lower bound on their precision when θ is integrated out
    site: str | None = None  # whose log they are


class LikelihoodEstimates(NamedTuple):
    """EM's approximation of the sites that belong to the likelihood."""

    sites: dict[str, SiteEstimate]
    loadings: LoadingConditional | None = None
    iter_couplings: Callable[[], Iterable[Coupling]] = tuple


class CoefficientConditional(NamedTuple):
    """What Gibbs sampling conditions on when it draws z."""

    solver_type: type[Solver]
    coefficient_prior: CoefficientPrior
    residual_cov: Covariance
    theta: Array  # the current draw, (d, P)
    z: Array  # the same draw in the coordinates of `coefficient_prior`, (d + Q, P)
    auxiliary: PyTree  # from EM's solution


class CompleteLikelihood(Protocol):
    """A likelihood given the current draw of any latent variables that it has."""

    def compute_log_likelihood(self, theta: Array, residual_cov: Covariance) -> Scalar: ...

    def compute_scatter(self, theta: Array) -> Covariance: ...


class CoefficientDraw(NamedTuple):
    z: Array
    likelihood: CompleteLikelihood
    nuts_state: NUTSState | None


class LikelihoodTerm(ABC):
    """The log-likelihood of θ and R. Given an auxiliary state, it is quadratic in θ.

    The auxiliary state is a pytree of arrays without units, which EM optimizes together with the
    other variational parameters. Subclasses are pytrees.
    """

    @property
    @abstractmethod
    def total_weight(self) -> Scalar:
        """The sum of the rows' frequencies: one number, or one per task."""

    @property
    def operation_count(self) -> float:
        """The rough number of floating-point operations per EM iteration that grows with N."""
        return 0.0

    def has_conjugate_residuals(self, sampling: bool) -> bool:
        """Whether the conditional of R is conjugate: in Gibbs `sampling`, or else in the guide."""
        return True

    def with_sites(self, sites: dict[str, Array]) -> Self:
        """Return the term conditional on any of its own sites that are in `sites`."""
        return self

    def init_auxiliary(self) -> PyTree:
        return ()

    @property
    def residual_rank(self) -> int:
        """The number of row factors that `add_row_factors` adds."""
        return 0

    def add_row_factors(self, auxiliary: PyTree, theta: Array, residual_cov: Covariance) -> PyTree:
        """Return the auxiliary state with its initial row factors, given a fit without them."""
        return auxiliary

    def estimate_sites(
        self,
        auxiliary: PyTree,
        theta: Array,
        build_covariance: Callable[[], CoefficientCovariance],
        residual_cov: Covariance,
    ) -> LikelihoodEstimates:
        """Return the estimates under the q(θ) with mean `theta`. NumPy only."""
        return LikelihoodEstimates({})

    @abstractmethod
    def expand(
        self, auxiliary: PyTree, theta: Array, residual_cov: Covariance
    ) -> QuadraticExpansion:
        """Return the quadratic that updates q(θ), expanded at `theta`."""

    @abstractmethod
    def compute_expectation(
        self,
        expansion: QuadraticExpansion,
        theta: Array,
        covariance: CoefficientCovariance,
        residual_cov: Covariance,
    ) -> ExpectedLogLikelihood:
        """Return the expectation under the q(θ) with mean `theta` and this `covariance`."""

    @abstractmethod
    def compute_observed_precision(
        self, auxiliary: PyTree, residual_cov: Covariance
    ) -> LikelihoodPrecision:
        """Return the precision of the observed cells alone, for intervals. NumPy only."""

    def init_nuts_state(self, size: int) -> NUTSState | None:
        """Return the state for `sample_coefficients`, which is None if its draws are exact."""
        return None

    @abstractmethod
    def sample_coefficients(
        self,
        key: Array,
        conditional: CoefficientConditional,
        nuts_state: NUTSState | None,
        nuts_config: NUTSConfig,
    ) -> CoefficientDraw:
        """Apply a transition that leaves the conditional distribution of z invariant."""
