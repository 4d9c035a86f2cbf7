"""The parameters, normalizer and sampler that `MGIG` and `MGIGCholesky` share."""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from gmgig_ppl.backend import Array
from gmgig_ppl.distributions._mgig.arrays import compute_log_det
from gmgig_ppl.distributions._mgig.moments import (
    ESTIMATOR_NAMES,
    PUSH_PULL_NAMES,
    EstimatorConfig,
    MGIGMoments,
    run_estimator,
)
from gmgig_ppl.distributions._mgig.sampling import sample_mgig_factors
from gmgig_ppl.distributions.evaluation import Result, evaluate_cached, map_over_batch
from gmgig_ppl.distributions.parameters import (
    Shape,
    compute_batch_shape,
    convert_parameter,
    describe_impropriety,
    is_concrete,
)
from gmgig_ppl.distributions.precision import may_be_near_gap, validate_sample_precision

# The keyword arguments of `MGIG` that configure its estimator. Each is also an attribute.
MGIG_OPTION_NAMES = ("estimator", "num_samples", "seed", "alpha", "beta")


class MGIGOptions(TypedDict, total=False):
    """The keyword arguments of `MGIG`, for functions that forward them."""

    estimator: str
    num_samples: int | None
    seed: int
    alpha: float | None
    beta: float | None
    validate_args: bool | None


class MGIGBase(Distribution):
    """The base class of `MGIG` and `MGIGCholesky`. `MGIG` documents the arguments."""

    arg_constraints = {
        # NumPyro's semidefinite constraint rejects most singular matrices, so
        # `describe_impropriety` validates these instead.
        "psi": constraints.real_matrix,
        "phi": constraints.real_matrix,
        "nu": constraints.real,
    }
    reparametrized_params = ["psi", "phi", "nu"]
    pytree_aux_fields = (*MGIG_OPTION_NAMES, "_is_improper")

    def __init__(
        self,
        psi: ArrayLike,
        phi: ArrayLike,
        nu: ArrayLike,
        *,
        estimator: str = "sequential",
        num_samples: int | None = None,
        seed: int = 0,
        alpha: float | None = None,
        beta: float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if estimator not in ESTIMATOR_NAMES:
            raise ValueError(f"estimator must be one of {ESTIMATOR_NAMES}, got {estimator!r}.")
        for name, value in (("num_samples", num_samples), ("alpha", alpha), ("beta", beta)):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive finite number, got {value!r}.")
        self.estimator = estimator
        self.num_samples = num_samples
        self.seed = seed
        self.alpha = alpha
        self.beta = beta
        self.psi = convert_parameter(psi)
        self.phi = convert_parameter(phi)
        self.nu = convert_parameter(nu)
        batch_shape, event_shape = self.infer_shapes(self.psi.shape, self.phi.shape, self.nu.shape)

        parameters = self._parameters
        impropriety = describe_impropriety(*parameters) if is_concrete(*parameters) else None
        if impropriety is not None and validate_args is not False:
            raise ValueError(impropriety)
        self._is_improper = impropriety is not None
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @classmethod
    def infer_shapes(
        cls, psi: Shape, phi: Shape, nu: Shape, **options: object
    ) -> tuple[Shape, Shape]:
        """Infer the distribution's shapes from the shapes of its parameters.

        Args:
            psi: The shape of Ψ.
            phi: The shape of Φ.
            nu: The shape of ν.
            **options: Ignored.

        Returns:
            `(batch_shape, event_shape)`.
        """
        return compute_batch_shape(psi, phi, nu), psi[-2:]

    @property
    def moments(self) -> MGIGMoments:
        """log Z, E[G], E[G⁻¹] and E[log det G], from one run of the estimator.

        The result is a named tuple. Its fields `log_normalizer` and `mean_log_det` have the shape
        `batch_shape`, and `mean` and `reciprocal_mean` the shape `batch_shape + (p, p)`. With
        traced parameters, each access of a moment runs the estimator, so read this once instead.
        """
        moments, _ = self._estimate_moments()
        return moments

    @property
    def log_normalizer(self) -> jax.Array:
        """log Z, shape `batch_shape`.

        It is 0 for improper concrete parameters that were accepted with `validate_args=False`.
        """
        if self._is_improper and not self.batch_shape:
            return jnp.zeros(())
        if is_concrete(*self._parameters):
            return self.moments.log_normalizer
        log_normalizer = self._evaluate(_compute_log_normalizer, self._estimator_config)
        return self._replace_improper_normalizer(log_normalizer)

    @property
    def log_normalizer_error(self) -> jax.Array:
        """The standard error of log Z in nats, shape `batch_shape`.

        It is 0 where log Z is exact, and NaN where the "closed_form" estimator is approximate.
        """
        _, standard_error = self._estimate_moments()
        return standard_error

    @property
    def _parameters(self) -> tuple[Array, Array, Array]:
        """(Ψ, Φ, ν), converted again because pytree unflattening bypasses `__init__`."""
        return convert_parameter(self.psi), convert_parameter(self.phi), convert_parameter(self.nu)

    @property
    def _estimator_config(self) -> EstimatorConfig:
        margin_scale = self.beta if self.estimator == "push" else self.alpha
        return EstimatorConfig.from_name(
            self.estimator,
            sample_count=math.ceil(self.num_samples or 0),
            seed=self.seed,
            margin_scale=float(margin_scale or 1),
        )

    @property
    def _uses_closed_form(self) -> bool:
        """Whether the closed form, which compiles faster, is requested or is known to be exact."""
        if self.estimator == "closed_form":
            return True
        if not is_concrete(*self._parameters):
            return False
        return not np.asarray(self.psi).any() or not np.asarray(self.phi).any()

    def _evaluate(self, function: Callable[..., Result], *options: Hashable) -> Result:
        """Map `function(*options, psi, phi, nu)` over the batch, in the caller's precision."""
        parameters = self._parameters
        if not is_concrete(*parameters):
            return map_over_batch(Partial(function, *options), *parameters)
        dtype = jnp.result_type(float, *parameters)
        result = evaluate_cached(function, options, *parameters)
        return jax.tree.map(lambda value: jnp.asarray(value, dtype), result)

    def _estimate_moments(self) -> tuple[MGIGMoments, jax.Array]:
        """Return the moments and the standard error of log Z."""
        if self._uses_closed_form:
            config = EstimatorConfig.from_name("closed_form")
        else:
            config = self._estimator_config
        if is_concrete(*self._parameters):
            # The cached NumPy result can be inspected inside `jit`, unlike that of `_evaluate`.
            _, cached_error = evaluate_cached(_compute_moments, (config,), *self._parameters)
            self._raise_if_estimator_failed(cached_error)
        moments, standard_error = self._evaluate(_compute_moments, config)
        log_normalizer = self._replace_improper_normalizer(moments.log_normalizer)
        return moments._replace(log_normalizer=log_normalizer), standard_error

    def _raise_if_estimator_failed(self, result: Array) -> None:
        """Raise `ValueError` if "pull" or "push" returned a concrete `result` with a NaN."""
        if self.estimator not in PUSH_PULL_NAMES or self._is_improper or not is_concrete(result):
            return
        if np.any(np.isnan(result)):
            raise ValueError(
                f"estimator={self.estimator!r} is out of its range for these parameters: its "
                "importance sampling proposal does not cover the density. Use the default, "
                "estimator='sequential'."
            )

    def _replace_improper_normalizer(self, log_normalizer: jax.Array) -> jax.Array:
        """Replace NaN by 0 if `validate_args=False` accepted improper parameters."""
        if not self._is_improper:
            return log_normalizer
        return jnp.where(jnp.isnan(log_normalizer), 0, log_normalizer)

    def _sample_factors(
        self, key: jax.Array, sample_shape: Shape, batch_shape: Shape = ()
    ) -> jax.Array:
        """Sample square matrices F such that F Fᵀ is a sample of G.

        Args:
            key: A PRNG key.
            sample_shape: The leading shape of the result.
            batch_shape: A shape to broadcast with the batch shape of the parameters.

        Returns:
            The factors, shape `sample_shape + broadcast batch shape + (p, p)`.
        """
        psi, phi, nu = self._parameters
        parameter_batch_shape = compute_batch_shape(psi.shape, phi.shape, nu.shape)
        batch_shape = np.broadcast_shapes(batch_shape, parameter_batch_shape)
        typed_key = jax.random.wrap_key_data(key) if key.ndim else key
        p = self.event_shape[0]
        # For p = 1, one Gibbs sweep is exact.
        allows_rejection = p > 1 and may_be_near_gap(p, nu)
        factors = map_over_batch(
            _get_factor_sampler(math.prod(sample_shape), allows_rejection),
            psi,
            phi,
            jnp.broadcast_to(nu, batch_shape),
            jax.random.split(typed_key, batch_shape),
        )
        if is_concrete(psi, phi, nu) and not self._is_improper:
            validate_sample_precision(factors, psi, phi, nu)
        shape = (*sample_shape, *batch_shape, *self.event_shape)
        return jnp.moveaxis(factors, -3, 0).reshape(shape)

    def _compute_matrix_log_density(self, factor: jax.Array) -> jax.Array:
        """Return the log density of G = L Lᵀ, for L = `factor` of shape (..., p, p)."""
        p = factor.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(p, dtype=factor.dtype), factor.shape)
        inverse_factor = solve_triangular(factor, identity, lower=True)
        psi_terms = (inverse_factor @ self.psi) * inverse_factor
        phi_terms = (factor @ factor.mT) * self.phi
        trace = jnp.sum(psi_terms + phi_terms, axis=(-2, -1))
        return compute_log_det(factor) * (self.nu - (p + 1) / 2) - trace / 2 - self.log_normalizer


@cache
def _get_factor_sampler(sample_count: int, allows_rejection: bool) -> Callable[..., jax.Array]:
    """Return the same function object for equal arguments, so that `jit` reuses its program."""
    return Partial(
        lambda psi, phi, nu, key: sample_mgig_factors(
            key, psi, phi, nu, sample_count, allows_rejection
        )
    )


def _compute_moments(
    config: EstimatorConfig, psi: Array, phi: Array, nu: Array
) -> tuple[MGIGMoments, jax.Array]:
    result = run_estimator(config, psi, phi, nu)
    return result.compute_moments(), result.standard_error


def _compute_log_normalizer(
    config: EstimatorConfig, psi: Array, phi: Array, nu: Array
) -> jax.Array:
    return run_estimator(config, psi, phi, nu).compute_log_normalizer()
