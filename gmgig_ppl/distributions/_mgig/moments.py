"""The log normalizer and moments of a dense MGIG, differentiable at repeated eigenvalues.

The estimators are not differentiated. The MGIG is an exponential family, so custom JVP rules use
the means as the first derivatives of log Z, and the covariances as the second derivatives.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from gmgig_ppl.distributions._mgig.arrays import congruence_transform
from gmgig_ppl.distributions._mgig.canonical import (
    CanonicalForm,
    compute_canonical_form,
    compute_nullity,
)
from gmgig_ppl.distributions._mgig.closed_form import CanonicalMoments, compute_closed_form_moments
from gmgig_ppl.distributions._mgig.covariances import compute_covariances
from gmgig_ppl.distributions._mgig.push_pull import estimate_push_pull
from gmgig_ppl.distributions._mgig.sequential import estimate_sequential
from gmgig_ppl.distributions._mgig.wishart import (
    compute_wishart_log_normalizer,
    compute_wishart_mean_log_det,
)

ESTIMATOR_NAMES = ("sequential", "closed_form", "pull", "push")
PUSH_PULL_NAMES = ("pull", "push")

# The paper's distance t is 0 at the boundary of the gap, where its proposal would be improper.
_MIN_GAP_DISTANCE = 0.5


class MGIGMoments(NamedTuple):
    """The log normalizer and the means of the sufficient statistics of G ~ MGIG(Ψ, Φ, ν).

    A mean that does not exist is `inf`.

    Attributes:
        log_normalizer: log Z, shape `batch_shape`.
        mean: E[G], shape `batch_shape + (p, p)`.
        reciprocal_mean: E[G⁻¹], shape `batch_shape + (p, p)`.
        mean_log_det: E[log det G], shape `batch_shape`.
    """

    log_normalizer: Array
    mean: Array
    reciprocal_mean: Array
    mean_log_det: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EstimatorConfig:
    """An estimator and its options. Only `method` is static, so a new seed does not recompile.

    Attributes:
        method: "sequential", "closed_form" or "push_pull".
        sample_count: The number of samples, or 0 for the method's default.
        seed: The seed of the samples.
        is_push: Whether "push_pull" runs the push estimator.
        margin_scale: The paper's α for pull, or β for push.
    """

    method: str = field(metadata={"static": True})
    sample_count: int = 0
    seed: int = 0
    is_push: bool = False
    margin_scale: float = 1.0

    @classmethod
    def from_name(
        cls, estimator: str, sample_count: int = 0, seed: int = 0, margin_scale: float = 1.0
    ) -> Self:
        """Build the configuration of `estimator`, which is one of `ESTIMATOR_NAMES`."""
        method = "push_pull" if estimator in PUSH_PULL_NAMES else estimator
        return cls(method, sample_count, seed, estimator == "push", margin_scale)


class EstimatorResult(NamedTuple):
    """An estimate for one unbatched parameter set.

    Attributes:
        form: The canonical form, which carries the gradients of the parameters.
        canonical_moments: The estimated moments of H, without gradients.
        standard_error: The standard error of log Z.
        seed: The seed for estimating second derivatives, or None to use the closed form.
    """

    form: CanonicalForm
    canonical_moments: CanonicalMoments
    standard_error: Array
    seed: ArrayLike | None

    @jax.jit
    def compute_log_normalizer(self) -> Array:
        """Return log Z = log Z_H + a log|T Tᵀ|. Its gradient requires no covariances."""
        form = self.form
        value = _attach_log_normalizer_jvp(
            form.psi, form.concentration, self.canonical_moments, self.seed
        )
        return (value + form.concentration * form.log_det) * jnp.where(form.is_proper, 1, jnp.nan)

    @jax.jit
    def compute_moments(self) -> MGIGMoments:
        """Transform the moments of H to those of G."""
        form = self.form
        inverse_mean, mean_log_det = _attach_means_jvp(
            form.psi, form.concentration, self.canonical_moments, self.seed
        )
        identity = jnp.eye(len(form.psi), dtype=form.psi.dtype)
        # Stein's identity: E[H] = 2aI + E[H⁻¹] diag(y).
        mean = 2 * form.concentration * identity + inverse_mean @ form.psi
        mean = congruence_transform(form.basis, mean)
        inverse_mean = congruence_transform(form.dual_basis, inverse_mean)
        nullity = compute_nullity(form.eigenvalues)
        is_infinite = (nullity > 0) & (2 * form.concentration <= nullity + 1)
        inverse_mean = jnp.where(is_infinite, jnp.inf, inverse_mean)

        nan_mask = jnp.where(form.is_proper, 1, jnp.nan)
        sign = jnp.where(form.is_inverted, -1, 1)
        return MGIGMoments(
            log_normalizer=self.compute_log_normalizer(),
            mean=nan_mask * jnp.where(form.is_inverted, inverse_mean, mean),
            reciprocal_mean=nan_mask * jnp.where(form.is_inverted, mean, inverse_mean),
            mean_log_det=nan_mask * sign * (mean_log_det + form.log_det),
        )


def run_estimator(
    config: EstimatorConfig, psi: ArrayLike, phi: ArrayLike, nu: ArrayLike
) -> EstimatorResult:
    """Run an estimator on one unbatched parameter set.

    Args:
        config: The estimator and its options.
        psi: Ψ, shape (p, p).
        phi: Φ, shape (p, p).
        nu: ν, a scalar.

    Returns:
        The estimate. Its moments are NaN if the parameters are improper or the estimator fails.
    """
    form = compute_canonical_form(psi, phi, nu)
    canonical_moments, standard_error = _estimate_canonical_moments(config, stop_gradient(form))
    is_stochastic = config.method != "closed_form" and len(form.psi) > 1
    seed = config.seed if is_stochastic else None
    return EstimatorResult(form, canonical_moments, standard_error, seed)


@jax.jit
def _estimate_canonical_moments(
    config: EstimatorConfig, form: CanonicalForm
) -> tuple[CanonicalMoments, Array]:
    """Return the moments of H and the standard error of log Z."""
    p = len(form.psi)
    # Improper parameters are replaced by those of a Wishart, which needs no samples.
    y = jnp.where(form.is_proper, form.eigenvalues, 0)
    concentration = jnp.where(form.is_proper, form.concentration, p)
    key = jax.random.key(config.seed)
    sample_count = jnp.asarray(config.sample_count)

    if config.method == "push_pull":
        nu = jnp.where(form.is_inverted, -concentration, concentration)
        gap_distance = jnp.maximum((p - 1) / 2 - nu, _MIN_GAP_DISTANCE)
        moments, error = estimate_push_pull(
            y,
            concentration,
            key,
            sample_count,
            proposes_inverse=form.is_inverted ^ config.is_push,
            concentration_margin=config.margin_scale * gap_distance,
        )
    elif config.method == "sequential" and p > 1:
        moments, error = estimate_sequential(y, concentration, key, sample_count)
    else:
        moments = compute_closed_form_moments(y, concentration)
        error = jnp.full((), 0 if p == 1 else jnp.nan, y.dtype)

    is_wishart = jnp.all(y == 0)
    wishart_moments = CanonicalMoments(
        log_normalizer=compute_wishart_log_normalizer(concentration, y == 0),
        reciprocal_mean=y,  # A placeholder, which is replaced below.
        mean_log_det=compute_wishart_mean_log_det(concentration, y == 0),
    )
    moments = jax.tree.map(partial(jnp.where, is_wishart), wishart_moments, moments)

    # On the n coordinates where y = 0, E[Kᵢᵢ] = (1 + Σ E[Kⱼⱼ]) / (2a − n − 1), summed over yⱼ > 0.
    # If that mean is infinite, storing 0 keeps the gradients finite.
    active_sum = jnp.sum(moments.reciprocal_mean, where=y > 0)
    denominator = 2 * concentration - compute_nullity(y) - 1
    null_mean = jnp.where(denominator > 0, (1 + active_sum) / denominator, 0)
    moments = moments._replace(reciprocal_mean=jnp.where(y > 0, moments.reciprocal_mean, null_mean))
    return moments, jnp.where(form.is_proper, jnp.where(is_wishart, 0, error), jnp.nan)


# The arguments of the two functions below: canonical Ψ, a, the estimated moments and the seed.
_Arguments: TypeAlias = tuple[Array, Array, CanonicalMoments, ArrayLike | None]


@jax.custom_jvp
def _attach_log_normalizer_jvp(
    psi: Array, concentration: Array, moments: CanonicalMoments, seed: ArrayLike | None
) -> Array:
    """Return the estimated log Z as a differentiable function of `psi` and `concentration`."""
    return moments.log_normalizer


@_attach_log_normalizer_jvp.defjvp
def _differentiate_log_normalizer(primals: _Arguments, tangents: _Arguments) -> tuple[Array, Array]:
    """Apply d log Z = E[log|H|] da − tr(E[K] dΨ)/2."""
    psi_tangent, concentration_tangent, _, _ = tangents
    inverse_mean, mean_log_det = _attach_means_jvp(*primals)
    tangent = mean_log_det * concentration_tangent - jnp.sum(inverse_mean * psi_tangent) / 2
    return _attach_log_normalizer_jvp(*primals), tangent


@jax.custom_jvp
def _attach_means_jvp(
    psi: Array, concentration: Array, moments: CanonicalMoments, seed: ArrayLike | None
) -> tuple[Array, Array]:
    """Return E[K] and E[log|H|] as differentiable functions of `psi` and `concentration`."""
    return jnp.diag(moments.reciprocal_mean), moments.mean_log_det


@_attach_means_jvp.defjvp
def _differentiate_means(
    primals: _Arguments, tangents: _Arguments
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Apply dE[T] = Cov(T, log|H|) da − Cov(T, tr(K dΨ))/2, for T = K and T = log|H|."""
    psi, concentration, _, seed = primals
    psi_tangent, concentration_tangent, _, _ = tangents
    covariances = compute_covariances(jnp.diagonal(psi), concentration, seed)
    eigenvalue_tangent = jnp.diagonal(psi_tangent)
    diagonal_tangent = (
        covariances.diagonal_with_log_det * concentration_tangent
        - covariances.diagonal @ eigenvalue_tangent / 2
    )
    inverse_mean_tangent = jnp.diag(diagonal_tangent) - covariances.off_diagonal * psi_tangent
    log_det_tangent = (
        covariances.log_det * concentration_tangent
        - covariances.diagonal_with_log_det @ eigenvalue_tangent / 2
    )
    return _attach_means_jvp(*primals), (inverse_mean_tangent, log_det_tangent)
