"""The generalized inverse Gaussian distribution, which is the MGIG with p = 1."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from gmgig_ppl.distributions._mgig.arrays import promote_to_float
from gmgig_ppl.distributions._mgig.gig import compute_gig_log_normalizer
from gmgig_ppl.distributions._mgig.random_variates import (
    GIG_UNIFORM_COUNT,
    sample_gig,
    sample_uniforms,
)
from gmgig_ppl.distributions.mgig import MGIG
from gmgig_ppl.distributions.parameters import convert_parameter


class GIG(Distribution):
    """The generalized inverse Gaussian distribution over positive scalars g.

    The density is

        g^(ν−1) exp(−ψ/2g − φg/2) / Z.

    ψ = 0 gives Gamma(ν, φ/2), and φ = 0 gives InverseGamma(−ν, ψ/2). The normalizer and moments
    are computed by quadrature, without Monte Carlo error. The three parameters broadcast.

    Args:
        psi: ψ ≥ 0.
        phi: φ ≥ 0.
        nu: ν. It must be positive if ψ = 0, and negative if φ = 0.
        validate_args: Whether NumPyro validates arguments. False also accepts improper concrete
            parameters.

    Raises:
        ValueError: If concrete parameters are invalid or improper.
    """

    arg_constraints = {
        "psi": constraints.nonnegative,
        "phi": constraints.nonnegative,
        "nu": constraints.real,
    }
    reparametrized_params = ["psi", "phi", "nu"]
    support = constraints.positive

    def __init__(
        self, psi: ArrayLike, phi: ArrayLike, nu: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        self.psi = convert_parameter(psi)
        self.phi = convert_parameter(phi)
        self.nu = convert_parameter(nu)
        matrix = self._build_matrix(validate_args)
        super().__init__(matrix.batch_shape, validate_args=validate_args)

    def as_matrix(self) -> MGIG:
        """Convert to the same distribution over 1 × 1 matrices.

        Returns:
            An `MGIG` with the same batch shape and the event shape (1, 1).
        """
        return self._build_matrix(self._validate_args)

    def _build_matrix(self, validate_args: bool | None) -> MGIG:
        psi = convert_parameter(self.psi)[..., None, None]
        phi = convert_parameter(self.phi)[..., None, None]
        return MGIG(psi, phi, self.nu, validate_args=validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw independent samples, which are differentiable with respect to the parameters.

        Args:
            key: A PRNG key.
            sample_shape: The leading shape of the result.

        Returns:
            Samples of g, shape `sample_shape + batch_shape`.
        """
        psi, phi, nu = promote_to_float(self.psi, self.phi, self.nu)
        uniforms = sample_uniforms(key, (*self.shape(sample_shape), GIG_UNIFORM_COUNT), nu.dtype)
        is_integrable_at_zero = (psi > 0) | ((psi == 0) & (nu > 0))
        is_integrable_at_infinity = (phi > 0) | ((phi == 0) & (nu < 0))
        is_proper = is_integrable_at_zero & is_integrable_at_infinity
        return sample_gig(uniforms, psi, phi, nu) * jnp.where(is_proper, 1, jnp.nan)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Compute the log density.

        Args:
            value: Positive numbers, of any shape that broadcasts with `batch_shape`.

        Returns:
            The log density, with the broadcast shape.
        """
        g = jnp.asarray(value)
        return (self.nu - 1) * jnp.log(g) - (self.psi / g + self.phi * g) / 2 - self.log_normalizer

    @property
    def log_normalizer(self) -> jax.Array:
        """log Z = log(2 (ψ/φ)^(ν/2) K_ν(√(ψφ))), shape `batch_shape`."""
        return compute_gig_log_normalizer(self.psi, self.phi, self.nu)

    @property
    def mean(self) -> jax.Array:
        """E[g], shape `batch_shape`. It is `inf` if it does not exist."""
        return self.as_matrix().mean[..., 0, 0]

    @property
    def reciprocal_mean(self) -> jax.Array:
        """E[1/g], shape `batch_shape`. It is `inf` if it does not exist."""
        return self.as_matrix().reciprocal_mean[..., 0, 0]

    @property
    def mean_log(self) -> jax.Array:
        """E[log g], shape `batch_shape`."""
        return self.as_matrix().mean_log_det

    @property
    def mode(self) -> jax.Array:
        """The nonnegative root g of φg² − 2(ν − 1)g = ψ, shape `batch_shape`."""
        return self.as_matrix().mode[..., 0, 0]

    @property
    def variance(self) -> jax.Array:
        """Var(g), shape `batch_shape`. It is `inf` if it does not exist."""
        return self.as_matrix().variance[..., 0, 0]

    def entropy(self) -> jax.Array:
        """Compute log Z − (ν − 1) E[log g] + E[ψ/g + φg]/2.

        Returns:
            The differential entropy in nats, shape `batch_shape`.
        """
        return self.as_matrix().entropy()
