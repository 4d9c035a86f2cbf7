"""The exact predictive distribution of a model with fixed covariances, by dense linear algebra.

With Σ, Ω and R fixed and rank 0, the entries of Y are jointly Gaussian:

    Cov(y_ns, y_mt) = x_nᵀ Ω x_m (Σ + S)_st + C_st + δ_nm R_st,

where x is centered on the training mean, S is the covariance that the shared mean m induces between
tasks, and C is the prior covariance of the intercepts at that mean. `resolve` estimates S and C, so
they are read from the resolved NumPyro model, which does not use the solvers.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import log_density

from gmgig_ppl import GMGIG, fit, resolve
from tests import sample_data

TASK_VARIANCES = np.array([0.5, 1.0, 0.2])
FEATURE_VARIANCES = np.array([1.0, 0.3, 0.6, 0.1])
FULL_RESIDUAL_COV = 0.7 + np.diag([0.3, 0.5, 0.2])
LONG_FORM_RESIDUAL_VARIANCE = 0.7


def fit_fixed_covariance_model(X, Y, residual_cov, feature_variances=FEATURE_VARIANCES, task=None):
    """Fit a model of three tasks without hyperpriors, whose posterior is exactly Gaussian."""
    model = GMGIG(
        task_cov=TASK_VARIANCES,
        feature_cov=feature_variances,
        residual_cov=residual_cov,
        rank=0,
        shared_mean=True,
        mean_features=False,
    )
    resolved = resolve(model, X, Y, task=task)
    fixed = replace(
        resolved.hyperparameters, hyperpriors={}, has_population_prior=False, feature_center=None
    )
    return fit(GMGIG.from_spec(resolved.spec, fixed), X, Y, task=task)


def fit_long_form_example():
    """Return a fit to 18 long-form rows, X (18, 4), and Y (18, 3) with one observation per row."""
    X, y, task = sample_data.make_long_data(18)
    Y = np.where(task[:, None] == sample_data.TASKS, y[:, None], np.nan)
    residual_cov = np.full(3, LONG_FORM_RESIDUAL_VARIANCE)
    return fit_fixed_covariance_model(X, y, residual_cov, task=task), X, Y


class EstimatedPrior(NamedTuple):
    """The part of the prior that `resolve` estimates: S (d, d), E[intercept] (d,) and C (d, d)."""

    shared_cov: np.ndarray
    intercept_mean: np.ndarray
    intercept_cov: np.ndarray

    def add_exchangeable_task(self):
        """Return the prior with one more task. Valid in long form, where all tasks are alike."""
        task_count = len(self.intercept_mean) + 1
        diagonal = np.eye(task_count, dtype=bool)
        return EstimatedPrior(
            np.full((task_count, task_count), self.shared_cov[0, 1]),
            np.full(task_count, self.intercept_mean[0]),
            np.where(diagonal, self.intercept_cov[0, 0], self.intercept_cov[0, 1]),
        )


def compute_estimated_prior(model, feature_variances):
    """Return the `EstimatedPrior` of a resolved model, from the Hessian of its log prior."""
    # At X = 0 the site mu equals the centered intercept, and is independent of W.
    arguments = (np.zeros((1, len(feature_variances))), np.zeros((1, len(TASK_VARIANCES))))
    prior_model = handlers.block(model, hide=["Y"])
    with jax.enable_x64(True):
        trace = handlers.trace(handlers.seed(prior_model, 0)).get_trace(*arguments)
        sites = {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}
        point, unravel = ravel_pytree(sites)

        def compute_log_prior(point):
            return log_density(prior_model, arguments, {}, unravel(point))[0]

        origin = np.zeros(point.size)
        gradient = np.asarray(jax.jit(jax.grad(compute_log_prior))(origin))
        precision = -np.asarray(jax.jit(jax.hessian(compute_log_prior))(origin))
        indices = jax.tree.map(
            lambda leaf: np.asarray(leaf, int), unravel(np.arange(point.size, dtype=float))
        )

    covariance = np.linalg.inv(precision)
    intercept_block = np.ix_(indices["mu"], indices["mu"])
    # For the first column w of W, Cov(w) − Cov(w | m) = Ω₀₀ S.
    column_block = np.ix_(indices["W"][:, 0], indices["W"][:, 0])
    shared_cov = covariance[column_block] - np.linalg.inv(precision[column_block])
    return EstimatedPrior(
        shared_cov / feature_variances[0],
        (covariance @ gradient)[indices["mu"]],
        covariance[intercept_block],
    )


class GaussianProcessOracle:
    """The joint distribution of the entries of the training rows and the new rows.

    Args:
        model: The model of `fit_fixed_covariance_model`.
        X: Training features, (N, D).
        Y: Training outputs, (N, 3). NaN marks a missing entry.
        X_new: Features of the new rows, (M, D).
        residual_cov: R, (d, d).
        feature_variances: The diagonal of Ω, (D,).
        added_task_variance: If given, d = 4, and this is Σ₃₃ of a task without training data.

    Attributes:
        Y: The training outputs padded with NaN to (N + M, d).
    """

    def __init__(
        self,
        model,
        X,
        Y,
        X_new,
        residual_cov,
        feature_variances=FEATURE_VARIANCES,
        added_task_variance=None,
    ):
        prior = compute_estimated_prior(model, feature_variances)
        task_variances = TASK_VARIANCES
        if added_task_variance is not None:
            prior = prior.add_exchangeable_task()
            task_variances = np.r_[task_variances, added_task_variance]

        centered_X = np.vstack([X, X_new]) - X.mean(0)
        row_count = len(centered_X)
        kernel = centered_X * feature_variances @ centered_X.T
        self.covariance = (
            np.kron(kernel, np.diag(task_variances) + prior.shared_cov)
            + np.kron(np.ones((row_count, row_count)), prior.intercept_cov)
            + np.kron(np.eye(row_count), residual_cov)
        )
        self.mean = np.tile(prior.intercept_mean, row_count)
        padding = [(0, len(X_new)), (0, len(task_variances) - Y.shape[1])]
        self.Y = np.pad(Y, padding, constant_values=np.nan)
        self.training_row_count = len(X)

    def predict_new_row(self, row_index, Y=None):
        """Return the mean (d,) and covariance (d, d) of row `row_index` of `X_new`."""
        return self.predict_left_out_row(self.training_row_count + row_index, Y)

    def predict_left_out_row(self, row_index, Y=None):
        """Return the mean and covariance of `Y[row_index]` given the other rows of Y.

        `Y` defaults to `self.Y`.
        """
        Y = self.Y if Y is None else Y
        y = Y.ravel()
        targets = np.arange(y.size).reshape(Y.shape)[row_index]
        observed = ~np.isnan(y)
        observed[targets] = False
        cross_cov = self.covariance[np.ix_(targets, observed)]
        gain = np.linalg.solve(self.covariance[np.ix_(observed, observed)], cross_cov.T).T
        mean = self.mean[targets] + gain @ (y - self.mean)[observed]
        return mean, self.covariance[np.ix_(targets, targets)] - gain @ cross_cov.T
