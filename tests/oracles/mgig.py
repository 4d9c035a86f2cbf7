"""Exact values of the MGIG's log normalizer and moments, and an estimator's errors against them."""

import json
from pathlib import Path
from typing import NamedTuple, Unpack

import jax
import numpy as np
from scipy.integrate import cumulative_simpson
from scipy.special import multigammaln

from gmgig_ppl.distributions import MGIG
from gmgig_ppl.distributions.mgig_base import MGIGOptions

REFERENCE_PATH = Path(__file__).with_name("mgig_reference.json")

ORDINARY = "ordinary"
HARD_SMALL = "hard, p ≤ 20"
HARD_LARGE = "hard, larger p"

_MAX_LOG_EIGENVALUE = 40
_SEARCH_NODE_COUNT = 200_001
_QUADRATURE_NODE_COUNT = 20_001
_BASE_LOG_DROP = 50  # The integrand is truncated at exp(−50 − 2p) times its maximum.
_ORTHOGONALIZATION_PASSES = 3
_FINITE_DIFFERENCE_STEP = 1e-3


class ReferenceCase(NamedTuple):
    """Diagonal parameters and their exact moments, which are also diagonal.

    The arrays hold the diagonals, of shape (p,). The means are None if only log Z is known.
    """

    psi: np.ndarray
    phi: np.ndarray
    nu: float
    log_normalizer: float
    mean: np.ndarray | None = None
    reciprocal_mean: np.ndarray | None = None
    mean_log_det: float | None = None

    @property
    def region(self) -> str:
        """`ORDINARY`, `HARD_SMALL` or `HARD_LARGE`, as defined in docs/mgig.md."""
        p = len(self.psi)
        min_scale = np.sqrt(np.min(self.psi * self.phi))
        is_hard = p >= 10 and abs(self.nu) <= p / 2 and (min_scale < p / 2 or p > 64)
        if not is_hard:
            return ORDINARY
        return HARD_SMALL if p <= 20 else HARD_LARGE

    def build_dense_parameters(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a random T, and the Ψ and Φ of T G Tᵀ. |det T| is 1 and cond(T) is 100."""
        p = len(self.psi)
        rng = np.random.default_rng(seed)
        left_rotation, right_rotation = np.linalg.qr(rng.normal(size=(2, p, p))).Q
        singular_values = np.geomspace(0.1, 10, p) if p > 1 else 1
        T = left_rotation * singular_values @ right_rotation
        inverse = np.linalg.inv(T)
        return T, T * self.psi @ T.T, inverse.T * self.phi @ inverse

    def compute_errors(self, **options: Unpack[MGIGOptions]) -> dict[str, float]:
        """Run `MGIG(..., **options)` on the dense parameters, and compare with the exact values.

        Returns:
            "log_normalizer", the absolute error in nats, and "standard_error", the reported one.
            If the means are known, also "mean" and "reciprocal_mean", the largest relative error
            of a diagonal entry, and for ν ≠ 0 the relative error "mean_log_det".
        """
        T, psi, phi = self.build_dense_parameters()
        distribution = MGIG(psi, phi, self.nu, **options)
        moments = jax.device_get(distribution.moments)
        errors = {
            "log_normalizer": abs(moments.log_normalizer - self.log_normalizer),
            "standard_error": float(distribution.log_normalizer_error),
        }
        if self.mean is None:
            return errors
        mean = np.diag(np.linalg.solve(T, np.linalg.solve(T, moments.mean).T))
        reciprocal_mean = np.diag(T.T @ moments.reciprocal_mean @ T)
        errors["mean"] = np.max(np.abs(mean / self.mean - 1))
        errors["reciprocal_mean"] = np.max(np.abs(reciprocal_mean / self.reciprocal_mean - 1))
        if self.nu != 0:  # At ν = 0, the exact value is 0.
            errors["mean_log_det"] = abs(moments.mean_log_det / self.mean_log_det - 1)
        return errors


def load_reference_cases(p: int | None = None) -> list[ReferenceCase]:
    """Load the stored cases of dimension `p`, or all of them."""
    cases = []
    for record in json.loads(REFERENCE_PATH.read_text("utf-8")):
        if p is not None and record["p"] != p:
            continue
        for name in {"psi", "phi", "mean", "reciprocal_mean"} & set(record):
            record[name] = record[name] * np.ones(record["p"])
        cases.append(ReferenceCase(*(record.get(name) for name in ReferenceCase._fields)))
    return cases


def compute_pfaffian_log_normalizer(p: int, scale: float, nu: float) -> float:
    """Return log Z for Ψ = Φ = scale · I, by de Bruijn's formula.

    The integral over the ordered eigenvalues x = eᵘ is the Pfaffian of the matrix
    Aᵢⱼ = ∫∫ sign(v − u) fᵢ(u) fⱼ(v) du dv, where the fᵢ are a weight function times 1, x, 1/x,
    x², …. The fᵢ are orthonormalized for numerical stability.
    """
    search_nodes = np.linspace(-_MAX_LOG_EIGENVALUE, _MAX_LOG_EIGENVALUE, _SEARCH_NODE_COUNT)
    extreme_exponents = nu + np.array([[-p], [p]]) / 2
    log_integrands = extreme_exponents * search_nodes - scale * np.cosh(search_nodes)
    thresholds = log_integrands.max(axis=1, keepdims=True) - 2 * p - _BASE_LOG_DROP
    support = search_nodes[np.any(log_integrands > thresholds, axis=0)]
    u = np.linspace(support[0], support[-1], _QUADRATURE_NODE_COUNT)
    spacing = u[1] - u[0]
    log_weight = (nu - (p + 1) % 2 / 2) * u - scale * np.cosh(u)

    # Each function adds a power of x at alternate ends of the range of exponents. The logarithms
    # of the inverse leading coefficients give the determinant of the change of basis.
    basis = np.zeros((p, len(u)))
    log_scales = np.zeros(p)
    next_log_scale = log_weight.max()
    for k in range(p):
        if k == 0:
            candidate = np.exp(log_weight - next_log_scale)
        else:
            candidate = basis[k - 1] * np.exp(u if k % 2 else -u)
        residual = candidate
        for _ in range(_ORTHOGONALIZATION_PASSES):
            residual = residual - basis @ residual @ basis
        norm = np.linalg.norm(residual)
        basis[k] = residual / norm
        log_scales[k] = next_log_scale + np.log(norm)
        # The next function extends the other end, whose coefficient comes from function k − 1.
        if k > 0:
            next_log_scale = log_scales[k - 1] - np.log(abs(basis[k - 1] @ candidate))
        next_log_scale += np.log(norm)

    cumulative = cumulative_simpson(basis, dx=spacing, initial=0)
    skew_matrix = (cumulative @ basis.T - basis @ cumulative.T) * spacing
    if p % 2:
        skew_matrix = np.block([[skew_matrix, cumulative[:, -1:]], [-cumulative[:, -1], 0]])
    log_constant = p**2 / 2 * np.log(np.pi) - multigammaln(p / 2, p)
    return log_constant + log_scales.sum() + np.linalg.slogdet(skew_matrix).logabsdet / 2


def build_pfaffian_case(p: int, scale: float, nu: float) -> ReferenceCase:
    """Return the case Ψ = Φ = scale · I, with moments from central differences of log Z."""
    step = _FINITE_DIFFERENCE_STEP
    at_larger_scale = compute_pfaffian_log_normalizer(p, scale * np.exp(step), nu)
    at_smaller_scale = compute_pfaffian_log_normalizer(p, scale * np.exp(-step), nu)
    at_larger_nu = compute_pfaffian_log_normalizer(p, scale, nu + step)
    at_smaller_nu = compute_pfaffian_log_normalizer(p, scale, nu - step)
    # This is scale · (E[Gᵢᵢ] + E[G⁻¹ᵢᵢ]) / 2. By Stein's identity, the half difference is ν.
    half_sum = (at_smaller_scale - at_larger_scale) / (2 * step * p)
    ones = np.ones(p)
    return ReferenceCase(
        psi=scale * ones,
        phi=scale * ones,
        nu=nu,
        log_normalizer=compute_pfaffian_log_normalizer(p, scale, nu),
        mean=(half_sum + nu) / scale * ones,
        reciprocal_mean=(half_sum - nu) / scale * ones,
        mean_log_det=(at_larger_nu - at_smaller_nu) / (2 * step),
    )
