"""The matrix generalized inverse Gaussian distribution, and that of its Cholesky factor."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from gmgig_ppl.distributions._mgig.arrays import get_diagonal
from gmgig_ppl.distributions._mgig.moments import MGIGMoments
from gmgig_ppl.distributions._mgig.summaries import compute_mode, compute_variance
from gmgig_ppl.distributions.mgig_base import MGIG_OPTION_NAMES, MGIGBase
from gmgig_ppl.distributions.precision import validate_condition_number

__all__ = ["MGIG", "MGIG_OPTION_NAMES", "MGIGCholesky"]


class MGIG(MGIGBase):
    """The matrix generalized inverse Gaussian distribution over p × p covariance matrices G.

    With etr(A) = exp(tr A), the density is

        |G|^(ν − (p+1)/2) etr(−ΨG⁻¹/2 − ΦG/2) / Z.

    Ψ = 0 gives Wishart(2ν, Φ⁻¹), and Φ = 0 gives InverseWishart(−2ν, Ψ). The batch shapes of the
    three parameters broadcast.

    Args:
        psi: Ψ, positive semidefinite, shape (..., p, p).
        phi: Φ, positive semidefinite, shape (..., p, p).
        nu: ν, shape (...). It can be any real number if Ψ and Φ are positive definite. If Ψ has a
            null space of dimension n, ν > (n − 1)/2 is required, and if Φ has, ν < −(n − 1)/2.
        estimator: The estimator of Z and the moments: "sequential", "closed_form", "pull" or
            "push".
        num_samples: The number of Monte Carlo samples. By default, "sequential" samples until its
            standard errors meet a tolerance, and "pull" and "push" use 4,096.
        seed: The seed of those samples. For a given seed, Z is a deterministic function of the
            parameters.
        alpha: For |ν| ≤ (p − 1)/2, scales the distance of the Wishart proposal of "pull" from that
            interval. The default is 1.
        beta: The same scale for the inverse Wishart proposal of "push".
        validate_args: Whether NumPyro validates arguments. False also accepts improper concrete
            parameters, and uses Z = 1 for them.

    Raises:
        ValueError: If an option or a shape is invalid, or if concrete parameters are invalid or
            improper. Improper traced parameters give NaN instead.
    """

    support = constraints.positive_definite

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw independent samples, which are differentiable with respect to the parameters.

        Args:
            key: A PRNG key.
            sample_shape: The leading shape of the result.

        Returns:
            Samples of G, shape `sample_shape + batch_shape + (p, p)`.

        Raises:
            ValueError: If a typical sample is too ill-conditioned for float32. `MGIGCholesky` has
                no such limit.
        """
        factors = self._sample_factors(key, sample_shape)
        return validate_condition_number(factors @ factors.mT, *self._parameters)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Compute the log density.

        Args:
            value: Positive definite matrices, shape (..., p, p).

        Returns:
            The log density, with the broadcast shape of (...) and `batch_shape`. It is −inf where
            a finite `value` is not positive definite in its precision.
        """
        factor = jnp.linalg.cholesky(value)
        is_indefinite = jnp.isnan(factor[..., -1, -1]) & jnp.isfinite(value).all(axis=(-2, -1))
        return jnp.where(is_indefinite, -jnp.inf, self._compute_matrix_log_density(factor))

    @property
    def mean(self) -> jax.Array:
        """E[G], shape `batch_shape + (p, p)`. It is `inf` if it does not exist."""
        return self.moments.mean

    @property
    def reciprocal_mean(self) -> jax.Array:
        """E[G⁻¹], shape `batch_shape + (p, p)`. It is `inf` if it does not exist."""
        return self.moments.reciprocal_mean

    @property
    def mean_log_det(self) -> jax.Array:
        """E[log det G], shape `batch_shape`."""
        return self.moments.mean_log_det

    @property
    def mode(self) -> jax.Array:
        """The solution G of GΦG − (2ν − p − 1)G = Ψ, shape `batch_shape + (p, p)`."""
        return self._evaluate(compute_mode)

    @property
    def variance(self) -> jax.Array:
        """Var(Gᵢⱼ), shape `batch_shape + (p, p)`.

        It is `inf` if it does not exist, and is not differentiable for p > 1.
        """
        seed = None if self._uses_closed_form else self.seed
        return self._evaluate(compute_variance, seed)

    def entropy(self) -> jax.Array:
        """Compute log Z − (ν − (p + 1)/2) E[log det G] + E[tr(ΨG⁻¹ + ΦG)]/2.

        Returns:
            The differential entropy in nats, shape `batch_shape`.
        """
        moments = self.moments
        exponent = self.nu - (self.event_shape[0] + 1) / 2
        mean_trace = self._compute_mean_trace(moments)
        return moments.log_normalizer - exponent * moments.mean_log_det + mean_trace

    def _compute_mean_trace(self, moments: MGIGMoments) -> jax.Array:
        """Return E[tr(ΨG⁻¹ + ΦG)]/2, using E[tr ΦG] − E[tr ΨG⁻¹] = 2νp.

        E[G] always exists if ν ≥ 0, and E[G⁻¹] if ν < 0, so only that mean is used.
        """
        is_nonnegative = jnp.asarray(self.nu >= 0)[..., None, None]
        coefficient = jnp.where(is_nonnegative, self.phi, self.psi)
        mean = jnp.where(is_nonnegative, moments.mean, moments.reciprocal_mean)
        absolute_nu = jnp.where(self.nu >= 0, self.nu, -self.nu)
        return jnp.sum(coefficient * mean, axis=(-2, -1)) - absolute_nu * self.event_shape[0]


class MGIGCholesky(MGIGBase):
    """The distribution of the lower Cholesky factor L of G ~ MGIG(Ψ, Φ, ν).

    The density is that of G = L Lᵀ times the Jacobian 2ᵖ Πᵢ Lᵢᵢ^(p − i + 1), for i = 1, …, p.
    `moments`, `log_normalizer` and `log_normalizer_error` refer to G.

    Args:
        psi: Ψ, positive semidefinite, shape (..., p, p).
        phi: Φ, positive semidefinite, shape (..., p, p).
        nu: ν, shape (...).
        estimator: The estimator of Z and the moments, as in `MGIG`.
        num_samples: The number of Monte Carlo samples, as in `MGIG`.
        seed: The seed of those samples.
        alpha: The proposal scale of "pull", as in `MGIG`.
        beta: The proposal scale of "push", as in `MGIG`.
        validate_args: Whether to validate arguments, as in `MGIG`.
    """

    support = constraints.lower_cholesky

    def as_matrix(self) -> MGIG:
        """Convert to the distribution of G = L Lᵀ.

        Returns:
            An `MGIG` with the same parameters and options.
        """
        parameters, auxiliary_data = self.tree_flatten()
        return MGIG.tree_unflatten(auxiliary_data, parameters)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw independent samples, which are differentiable with respect to the parameters.

        Args:
            key: A PRNG key.
            sample_shape: The leading shape of the result.

        Returns:
            Samples of L, shape `sample_shape + batch_shape + (p, p)`.
        """
        # A QR factorization avoids forming G, which would square the condition number.
        factors = jnp.linalg.qr(self._sample_factors(key, sample_shape).mT, mode="r").mT
        return factors * jnp.sign(get_diagonal(factors))[..., None, :]

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Compute the log density.

        Args:
            value: Lower triangular matrices with positive diagonals, shape (..., p, p).

        Returns:
            The log density, with the broadcast shape of (...) and `batch_shape`.
        """
        factor = jnp.asarray(value)
        p = self.event_shape[0]
        exponents = jnp.arange(p, 0, -1, dtype=factor.dtype)
        log_abs_det_jacobian = p * math.log(2) + jnp.log(get_diagonal(factor)) @ exponents
        return self._compute_matrix_log_density(factor) + log_abs_det_jacobian
