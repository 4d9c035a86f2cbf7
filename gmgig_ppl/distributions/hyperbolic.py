"""The matrix normal with its MGIG column covariance marginalized, and special cases of it."""

import math
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from gmgig_ppl.distributions._mgig.arrays import get_diagonal
from gmgig_ppl.distributions._mgig.moments import EstimatorConfig, run_estimator
from gmgig_ppl.distributions.evaluation import map_over_batch
from gmgig_ppl.distributions.mgig import MGIG
from gmgig_ppl.distributions.mgig_base import MGIGOptions
from gmgig_ppl.distributions.parameters import convert_parameter, validate_square_shape


class MatrixGeneralizedHyperbolic(Distribution):
    """The distribution of a d × D matrix W, where W | Ω ~ N(loc, Σ ⊗ Ω) and Ω ~ MGIG(Ψ, Φ, ν).

    With R = W − loc and Z the normalizer of the MGIG, the density is

        (2π)^(−dD/2) |Σ|^(−D/2) Z(Ψ + RᵀΣ⁻¹R, Φ, ν − d/2) / Z(Ψ, Φ, ν).

    Args:
        loc: The location, broadcastable to (..., d, D).
        row_cov: Σ, positive definite, shape (..., d, d). For the marginal distribution of W in the
            GMGIG model, it is Σ + κ₂VVᵀ.
        column_cov: The distribution of Ω, with the event shape (D, D). Its estimator computes both
            normalizers.
        validate_args: Whether NumPyro validates arguments.

    Raises:
        TypeError: If `column_cov` is not an `MGIG`.
        ValueError: If the shapes are inconsistent.
    """

    arg_constraints = {"loc": constraints.real_matrix, "row_cov": constraints.positive_definite}
    reparametrized_params = ["loc", "row_cov"]
    support = constraints.real_matrix
    pytree_data_fields = ("loc", "row_cov", "column_cov")

    def __init__(
        self,
        loc: ArrayLike,
        row_cov: ArrayLike,
        column_cov: MGIG,
        *,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(column_cov, MGIG):
            raise TypeError(f"column_cov must be an MGIG, got {type(column_cov).__name__}.")
        location = convert_parameter(loc)
        self.row_cov = convert_parameter(row_cov)
        self.column_cov = column_cov
        validate_square_shape("row_cov", self.row_cov.shape)
        event_shape = (self.row_cov.shape[-1], column_cov.event_shape[0])
        for size, event_size in zip(location.shape[::-1], event_shape[::-1], strict=False):
            if size not in (1, event_size):
                raise ValueError(
                    f"loc has shape {location.shape}, which does not broadcast to the event shape "
                    f"{event_shape} of row_cov and column_cov."
                )
        self.loc = location + np.zeros(event_shape, location.dtype)
        batch_shape = np.broadcast_shapes(
            self.loc.shape[:-2], self.row_cov.shape[:-2], column_cov.batch_shape
        )
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw independent samples, by sampling Ω and then W | Ω.

        Args:
            key: A PRNG key.
            sample_shape: The leading shape of the result.

        Returns:
            Samples of W, shape `sample_shape + batch_shape + (d, D)`.
        """
        mixing_key, normal_key = jax.random.split(key)
        column_factors = self.column_cov._sample_factors(mixing_key, sample_shape, self.batch_shape)
        normals = jax.random.normal(normal_key, self.shape(sample_shape), column_factors.dtype)
        return self.loc + jnp.linalg.cholesky(self.row_cov) @ normals @ column_factors.mT

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Compute the log density, which runs the estimator once per matrix in `value`.

        Args:
            value: Matrices of shape (..., d, D).

        Returns:
            The log density, with the broadcast shape of (...) and `batch_shape`. It is `inf` at a
            pole, which can occur only if Ψ is singular.
        """
        row_count, column_count = self.event_shape
        prior = self.column_cov
        row_factor = jnp.linalg.cholesky(self.row_cov)
        whitened = jnp.linalg.inv(row_factor) @ (jnp.asarray(value) - self.loc)
        posterior_log_normalizer = map_over_batch(
            Partial(_compute_posterior_log_normalizer, prior._estimator_config),
            jnp.asarray(prior.psi + whitened.mT @ whitened),
            jnp.asarray(prior.phi),
            jnp.asarray(prior.nu - row_count / 2),
        )
        prior._raise_if_estimator_failed(posterior_log_normalizer)
        half_log_det = jnp.sum(jnp.log(get_diagonal(row_factor)), axis=-1)
        gaussian_constant = column_count * (half_log_det + row_count * math.log(2 * math.pi) / 2)
        return posterior_log_normalizer - prior.log_normalizer - gaussian_constant

    @property
    def mean(self) -> jax.Array:
        """`loc`, shape `batch_shape + (d, D)`. It equals E[W] if that exists."""
        return jnp.broadcast_to(self.loc, self.shape())

    @property
    def variance(self) -> jax.Array:
        """Var(Wᵢⱼ) = Σᵢᵢ E[Ωⱼⱼ], shape `batch_shape + (d, D)`."""
        row_variances = get_diagonal(jnp.asarray(self.row_cov))
        column_variances = get_diagonal(self.column_cov.mean)
        variances = row_variances[..., None] * column_variances[..., None, :]
        return jnp.broadcast_to(variances, self.shape())


def _compute_posterior_log_normalizer(
    config: EstimatorConfig, psi: jax.Array, phi: jax.Array, nu: jax.Array
) -> jax.Array:
    """Return log Z of Ω | W for unbatched parameters, or `inf` if that MGIG is improper."""
    result = run_estimator(config, psi, phi, nu)
    is_pole = ~result.form.is_proper & jnp.isfinite(jnp.sum(psi))
    return jnp.where(is_pole, jnp.inf, result.compute_log_normalizer())


class MatrixT(MatrixGeneralizedHyperbolic):
    """The matrix T distribution, as in SciPy's `matrix_t`.

    It is the `MatrixGeneralizedHyperbolic` with Φ = 0 and ν = −(df + D − 1)/2. Its density has no
    Monte Carlo error.

    Args:
        df: The degrees of freedom, positive, shape (...).
        loc: The location, broadcastable to (..., d, D).
        row_cov: Σ, positive definite, shape (..., d, d).
        psi: The column scale matrix Ψ, positive definite, shape (..., D, D).
        validate_args: Whether NumPyro validates arguments.
    """

    def __init__(
        self,
        df: ArrayLike,
        loc: ArrayLike,
        row_cov: ArrayLike,
        psi: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        phi = np.zeros(np.shape(psi)[-2:])
        nu = -(convert_parameter(df) + len(phi) - 1) / 2
        column_cov = MGIG(psi, phi, nu, estimator="closed_form")
        super().__init__(loc, row_cov, column_cov, validate_args=validate_args)


class MatrixVarianceGamma(MatrixGeneralizedHyperbolic):
    """The matrix variance-gamma distribution, also called the matrix Bessel distribution.

    It is the `MatrixGeneralizedHyperbolic` with Ψ = 0.

    Args:
        nu: ν > (D − 1)/2, shape (...).
        loc: The location, broadcastable to (..., d, D).
        row_cov: Σ, positive definite, shape (..., d, d).
        phi: Φ, positive definite, shape (..., D, D).
        **options: The keyword arguments of `MGIG`, which select and configure the estimator.
    """

    def __init__(
        self,
        nu: ArrayLike,
        loc: ArrayLike,
        row_cov: ArrayLike,
        phi: ArrayLike,
        **options: Unpack[MGIGOptions],
    ) -> None:
        column_cov = MGIG(np.zeros(np.shape(phi)[-2:]), phi, nu, **options)
        super().__init__(loc, row_cov, column_cov, validate_args=options.get("validate_args"))


class MatrixLaplace(MatrixVarianceGamma):
    """The matrix Laplace distribution, which is the `MatrixVarianceGamma` with ν = (d + D)/2.

    For D = 1 and R = W − loc, the density is proportional to exp(−√(φ RᵀΣ⁻¹R)).

    Args:
        loc: The location, broadcastable to (..., d, D).
        row_cov: Σ, positive definite, shape (..., d, d).
        phi: Φ, positive definite, shape (..., D, D).
        **options: The keyword arguments of `MGIG`, which select and configure the estimator.
    """

    def __init__(
        self, loc: ArrayLike, row_cov: ArrayLike, phi: ArrayLike, **options: Unpack[MGIGOptions]
    ) -> None:
        # Slicing the shapes leaves a scalar argument to the validation of the base classes.
        nu = sum(np.shape(row_cov)[-1:] + np.shape(phi)[-1:]) / 2
        super().__init__(nu, loc, row_cov, phi, **options)
