"""scikit-learn estimators for the GMGIG model."""

import numbers
import warnings
from collections.abc import Callable, Sized
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, cast

import numpy as np
import numpy.typing as npt
import pandas as pd
from numpyro.distributions import Distribution
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from gmgig_ppl.api.fitting import fit
from gmgig_ppl.data import frames
from gmgig_ppl.data.categories import find_ordered_categories
from gmgig_ppl.data.columns import require_column
from gmgig_ppl.data.frames import DataInput
from gmgig_ppl.data.normalization import to_pandas_series
from gmgig_ppl.data.task_features import TaskFeaturesInput
from gmgig_ppl.model.gmgig import GMGIG

__all__ = ["GMGIGClassifier", "GMGIGRegressor"]

_CovarianceOption: TypeAlias = str | npt.ArrayLike | Distribution | Callable[..., Distribution]

# The estimator parameters that override the `GMGIG` option of the same name.
_MODEL_OPTIONS = (
    "rank",
    "task_cov",
    "feature_cov",
    "residual_cov",
    "residual_rank",
    "shared_mean",
    "prior_strength",
)


class _ScoredColumn(NamedTuple):
    """The observed entries of one column of y, with their predictions and weights."""

    y_true: np.ndarray
    y_pred: np.ndarray
    weights: np.ndarray


class _GMGIGEstimator(BaseEstimator):
    """The parameters, fitting and input validation that both estimators share."""

    # The long layout always needs `task`, so metadata routing passes it without a request.
    __metadata_request__fit = {"task": True}
    __metadata_request__predict = {"task": True}
    __metadata_request__score = {"task": True}

    def __init__(
        self,
        model: GMGIG | None = None,
        *,
        rank: int | None = None,
        task_cov: _CovarianceOption | None = None,
        feature_cov: _CovarianceOption | None = None,
        residual_cov: _CovarianceOption | None = None,
        residual_rank: int | None = None,
        shared_mean: bool | None = None,
        prior_strength: float | None = None,
        task_column: str | int | None = None,
        task_features: TaskFeaturesInput | None = None,
        new_tasks: str = "error",
        method: str = "auto",
        options: dict[str, object] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.model = model
        self.rank = rank
        self.task_cov = task_cov
        self.feature_cov = feature_cov
        self.residual_cov = residual_cov
        self.residual_rank = residual_rank
        self.shared_mean = shared_mean
        self.prior_strength = prior_strength
        self.task_column = task_column
        self.task_features = task_features
        self.new_tasks = new_tasks
        self.method = method
        self.options = options
        self.random_state = random_state

    def _fit_posterior(
        self,
        X: DataInput,
        Y: DataInput,
        task: DataInput | None,
        sample_weight: npt.ArrayLike | None,
        trials: DataInput | None = None,
        **model_overrides: object,
    ) -> Self:
        for name in _MODEL_OPTIONS:
            if getattr(self, name) is not None:
                model_overrides[name] = getattr(self, name)
        X, task = self._split_input(X, task, reset=True)
        weights = None if sample_weight is None else _validate_sample_weight(sample_weight)
        weight_type = "precision" if weights is not None and (weights % 1).any() else None
        fit_options: dict = {"progress": False, "weight_type": weight_type} | (self.options or {})
        self.posterior_ = fit(
            (self.model or GMGIG()).replace(**model_overrides),
            X,
            Y,
            task=task,
            weights=weights,
            trials=_drop_row_index(trials),
            task_features=self.task_features,
            method=self.method,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            **fit_options,
        )
        self.tasks_ = self.posterior_.tasks
        self.coef_ = np.asarray(self.posterior_.coef)
        self.intercept_ = np.asarray(self.posterior_.intercept)
        return self

    def _build_prediction_arguments(
        self,
        X: DataInput,
        task: DataInput | None,
        given: DataInput | None,
        trials: DataInput | None = None,
    ) -> dict[str, Any]:
        """Return the arguments of `Posterior.predict`, with rows that are matched by position."""
        check_is_fitted(self)
        X, task = self._split_input(X, task)
        if task is None and self.posterior_.result.schema.layout == "long":
            _raise_missing_task_error()
        return {
            "X": X,
            "task": task,
            "given": _drop_row_index(given),
            "trials": _drop_row_index(trials),
            "new_tasks": self.new_tasks,
        }

    def _split_input(
        self, X: DataInput, task: DataInput | None, reset: bool = False
    ) -> tuple[np.ndarray | pd.DataFrame, DataInput | None]:
        """Apply scikit-learn's validation. Return the features, with any names, and the labels."""
        if self.task_column is None:
            values = validate_data(self, X, reset=reset, dtype=np.float64)
            names = getattr(self, "feature_names_in_", None)
        elif task is not None:
            raise ValueError(f"task must be None, because task_column={self.task_column!r}.")
        else:
            X = X if frames.is_frame(X) else _to_label_preserving_frame(X)
            validate_data(self, X, reset=reset, skip_check_array=True)
            index = self._locate_task_column(X)
            frame = frames.to_narwhals_frame("X", X)
            task = to_pandas_series(frame.get_column(frame.columns[index]).to_native())
            features = frame.drop([frame.columns[index]]).to_native()
            values = check_array(features, dtype=np.float64, input_name="X", estimator=self)
            names = getattr(self, "feature_names_in_", None)
            names = None if names is None else np.delete(names, index)
        features = values if names is None else pd.DataFrame(values, columns=names, copy=False)
        return features, _drop_row_index(task)

    def _locate_task_column(self, X: DataInput) -> int:
        columns = frames.get_column_names("X", X)
        if isinstance(self.task_column, numbers.Integral):
            index = int(self.task_column)
            if not -len(columns) <= index < len(columns):
                raise ValueError(f"task_column={index}, but X has {len(columns)} columns.")
            return index
        if not any(isinstance(column, str) for column in columns):
            raise ValueError(
                f"task_column={self.task_column!r} is a name, but X has no column names. Pass an "
                "index, or in a pipeline call set_output(transform='pandas')."
            )
        return columns.index(require_column(X, "task_column", str(self.task_column)).name)

    def _validate_target(self, y: DataInput, dtype: type | None) -> np.ndarray:
        if y is None:
            # scikit-learn's estimator checks require this wording.
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return check_array(
            y, input_name="y", ensure_2d=False, ensure_all_finite="allow-nan", dtype=dtype
        )

    def _reorder_target_columns(self, y: DataInput) -> DataInput:
        """Put the columns of a frame in the training order, and replace categories by codes."""
        check_is_fitted(self)
        schema = self.posterior_.result.schema
        has_names = frames.is_frame(y) and schema.has_output_names and len(schema.outputs) > 1
        if has_names or schema.categories:
            return schema.read_responses("y", y, len(cast(Sized, y)), row_index=None)
        return y


class GMGIGRegressor(RegressorMixin, _GMGIGEstimator):
    """Multi-task linear regression with the GMGIG prior.

    `y` is (N, d), or (N,) with one `task` label per row. NaN in `y` is a missing value. Rows are
    matched by position, as elsewhere in scikit-learn.

    The parameters from `rank` to `prior_strength` override the option of the same name in `model`
    unless they are None, so that a parameter search can vary them.

    Args:
        model: The model. The default is `GMGIG()`. Its `likelihood` may be any family, or one
            per column of `y`.
        rank: The rank of the low-rank term of the coefficients.
        task_cov: The task covariance Σ, or its prior.
        feature_cov: The feature covariance Ω, or its prior.
        residual_cov: The residual covariance R, or its prior.
        residual_rank: The number of latent row factors, which correlate the columns of `y`.
        shared_mean: Whether the coefficients have a mean that all tasks share.
        prior_strength: The weight of the default covariance priors, in observations.
        task_column: The name or the index of the column of `X` that holds the task labels, in
            place of the argument `task`. It is not a feature.
        task_features: Task-level covariates, as in `gmgig_ppl.fit`.
        new_tasks: "error" rejects a task label that was not in the training data. "population"
            predicts it from the population distribution, as cross-validation over tasks requires.
        method: The inference engine, as in `gmgig_ppl.fit`.
        options: Further keyword arguments of `gmgig_ppl.fit`, such as `num_samples`.
        random_state: Determines the seed of a stochastic engine.

    Attributes:
        posterior_ (Posterior): The fitted posterior.
        tasks_ (list): The d task labels, in the row order of `coef_` and `intercept_`.
        coef_ (np.ndarray): The posterior mean of the coefficients, shape (d, D).
        intercept_ (np.ndarray): The posterior mean of the intercepts, shape (d,).
    """

    # A binomial likelihood always needs `trials`.
    __metadata_request__fit = {"task": True, "trials": True}
    __metadata_request__predict = {"task": True, "trials": True}
    __metadata_request__score = {"task": True, "trials": True}

    def fit(
        self,
        X: DataInput,
        y: DataInput,
        sample_weight: npt.ArrayLike | None = None,
        task: DataInput | None = None,
        trials: DataInput | None = None,
    ) -> Self:
        """Fit the posterior.

        Args:
            X: The features, shape (N, D).
            y: The responses, shape (N, d) or (N,). NaN is a missing value. An ordinal column may
                have ordered categories.
            sample_weight: The weight of each row, shape (N,). Whole numbers are frequencies. If any
                is fractional, they are precision weights.
            task: The task label of each row, shape (N,), for a `y` of shape (N,).
            trials: The number of trials of each binomial response: a number, (N,) or (N, d).

        Returns:
            The fitted estimator.
        """
        if find_ordered_categories("y", y):
            Y = _drop_row_index(y)
        else:
            Y = _restore_column_names(y, self._validate_target(y, dtype=float))
        return self._fit_posterior(X, Y, task, sample_weight, trials)

    def predict(
        self,
        X: DataInput,
        return_std: bool = False,
        task: DataInput | None = None,
        given: DataInput | None = None,
        trials: DataInput | None = None,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Compute the posterior predictive mean.

        Args:
            X: The features, shape (N, D).
            return_std: Whether to also return the standard deviation of a new observation.
            task: The task label of each row, shape (N,). It is required if `fit` had `task`.
            given: The known entries of `y`, shape (N, d), with NaN in those to predict.
            trials: As for `fit`. It is required if `fit` had `trials`.

        Returns:
            The mean, shape (N, d), or (N,) with `task` or after a 1-D `y`. With `return_std`, a
                tuple of the mean and the standard deviation, which has the same shape.
        """
        arguments = self._build_prediction_arguments(X, task, given, trials)
        mean = np.array(self.posterior_.predict(**arguments))
        return (mean, np.array(self.posterior_.predict_std(**arguments))) if return_std else mean

    def score(
        self,
        X: DataInput,
        y: DataInput,
        sample_weight: npt.ArrayLike | None = None,
        task: DataInput | None = None,
        trials: DataInput | None = None,
    ) -> float:
        """Compute R² on the observed entries of `y`.

        Args:
            X: The features, shape (N, D).
            y: The responses, shape (N, d) or (N,). NaN is a missing value.
            sample_weight: The weight of each row, shape (N,).
            task: The task label of each row, shape (N,).
            trials: As for `fit`.

        Returns:
            The mean of R² over the columns of `y` that have at least two observed entries.
        """
        y_true = self._validate_target(self._reorder_target_columns(y), dtype=float)
        y_pred = np.asarray(self.predict(X, task=task, trials=trials))
        columns = _split_observed_columns(y_true, y_pred, sample_weight)
        # R² of a single entry is NaN, which would propagate to the mean.
        columns = [column for column in columns if len(column.y_true) > 1] or columns
        scores = [
            r2_score(column.y_true, column.y_pred, sample_weight=column.weights)
            for column in columns
        ]
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class GMGIGClassifier(ClassifierMixin, _GMGIGEstimator):
    """Multi-task logistic regression with the GMGIG prior.

    `y` is (N,) with any two class labels, with or without `task`; or it is multilabel, (N, d) with
    0, 1 and NaN. Latent row factors correlate the columns of a multilabel `y`, and `residual_rank`
    is their number, which by default is selected. The parameters are those of `GMGIGRegressor`.

    Attributes:
        classes_ (np.ndarray): The two class labels, or 0 to d − 1 for a multilabel `y`. With two
            columns it is [[0, 1], [0, 1]], the classes of each.
        posterior_ (Posterior): The fitted posterior.
        tasks_ (list): The d task labels, in the row order of `coef_` and `intercept_`.
        coef_ (np.ndarray): The posterior mean of the coefficients, shape (d, D).
        intercept_ (np.ndarray): The posterior mean of the intercepts, shape (d,).
    """

    __metadata_request__predict_proba = {"task": True}

    def fit(
        self,
        X: DataInput,
        y: DataInput,
        sample_weight: npt.ArrayLike | None = None,
        task: DataInput | None = None,
    ) -> Self:
        """Fit the posterior with a Bernoulli likelihood.

        Args:
            X: The features, shape (N, D).
            y: Two class labels, shape (N,); or 0 and 1, shape (N, d). NaN is a missing value.
            sample_weight: The weight of each row, shape (N,). Whole numbers are frequencies. If any
                is fractional, they are precision weights.
            task: The task label of each row, shape (N,), for a `y` of shape (N,).

        Returns:
            The fitted estimator.
        """
        labels = self._validate_target(y, dtype=None)
        if labels.ndim == 2 and labels.shape[1] > 1:
            # scikit-learn's scorers recognize a multilabel classifier by these classes. They would
            # take [0, 1] for those of a binary one.
            label_count = labels.shape[1]
            self.classes_ = np.arange(label_count) if label_count > 2 else np.tile([0, 1], (2, 1))
            Y = _restore_column_names(y, labels)
        else:
            labels = column_or_1d(labels, warn=True)
            is_observed = ~pd.isna(labels)
            check_classification_targets(labels[is_observed])
            self.classes_ = np.unique(labels[is_observed])
            if len(self.classes_) != 2:
                raise ValueError(
                    f"Only binary classification is supported, but y has {len(self.classes_)} "
                    "class(es). For more than two, pass one column of 0 and 1 for each class."
                )
            Y = np.where(is_observed, labels == self.classes_[1], np.nan)
        return self._fit_posterior(X, Y, task, sample_weight, likelihood="bernoulli")

    def _predict_mean(
        self, X: DataInput, task: DataInput | None, given: DataInput | None
    ) -> np.ndarray:
        arguments = self._build_prediction_arguments(X, task, given)
        if given is not None and self.posterior_.result.schema.response_column_count == 1:
            raise ValueError("given= needs a multilabel y, but the classifier was fitted to 1-D y.")
        return np.array(self.posterior_.predict(**arguments))

    def predict_proba(
        self, X: DataInput, task: DataInput | None = None, given: DataInput | None = None
    ) -> np.ndarray:
        """Compute the posterior predictive class probabilities.

        Args:
            X: The features, shape (N, D).
            task: The task label of each row, shape (N,). It is required if `fit` had `task`.
            given: The known entries of a multilabel `y`, shape (N, d), with NaN in those to
                predict. They are returned unchanged.

        Returns:
            The probabilities of `classes_`, shape (N, 2). After a multilabel `y`, the probability
                of 1 in each column, shape (N, d).
        """
        probability = self._predict_mean(X, task, given)
        if probability.ndim == 2:
            return probability
        return np.column_stack([1 - probability, probability])

    def predict(
        self, X: DataInput, task: DataInput | None = None, given: DataInput | None = None
    ) -> np.ndarray:
        """Predict the more probable class.

        Args:
            X: The features, shape (N, D).
            task: The task label of each row, shape (N,). It is required if `fit` had `task`.
            given: As for `predict_proba`.

        Returns:
            The class labels, shape (N,). After a multilabel `y`, 0 and 1, shape (N, d).
        """
        class_indices = (self._predict_mean(X, task, given) > 0.5).astype(int)
        return class_indices if class_indices.ndim == 2 else self.classes_[class_indices]

    def score(
        self,
        X: DataInput,
        y: DataInput,
        sample_weight: npt.ArrayLike | None = None,
        task: DataInput | None = None,
    ) -> float:
        """Compute the accuracy on the observed entries of `y`.

        Args:
            X: The features, shape (N, D).
            y: The true labels, shape (N,) or (N, d). NaN is a missing value.
            sample_weight: The weight of each row, shape (N,).
            task: The task label of each row, shape (N,).

        Returns:
            The weighted fraction of the observed entries that are predicted correctly.
        """
        y_true = self._validate_target(self._reorder_target_columns(y), dtype=None)
        columns = _split_observed_columns(y_true, self.predict(X, task=task), sample_weight)
        is_correct = np.concatenate([column.y_true == column.y_pred for column in columns])
        weights = np.concatenate([column.weights for column in columns])
        return float(np.average(is_correct, weights=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.classifier_tags.multi_label = True
        return tags


def _split_observed_columns(
    y_true: np.ndarray, y_pred: np.ndarray, sample_weight: npt.ArrayLike | None
) -> list[_ScoredColumn]:
    """Return the non-missing entries with positive weight, for each column that has any."""
    check_consistent_length(y_true, y_pred, sample_weight)
    y_true = y_true.reshape(len(y_true), -1)
    y_pred = y_pred.reshape(len(y_true), -1)
    if y_true.shape != y_pred.shape:
        raise ValueError(f"y has shape {y_true.shape}, but the predictions have {y_pred.shape}.")
    weights = np.ones(len(y_true))
    if sample_weight is not None:
        weights = _validate_sample_weight(sample_weight)
    observed_mask = ~pd.isna(y_true) & (weights > 0)[:, None]
    if not observed_mask.any():
        raise ValueError("y has no observed value to score.")
    return [
        _ScoredColumn(y_true[row_mask, column], y_pred[row_mask, column], weights[row_mask])
        for column, row_mask in enumerate(observed_mask.T)
        if row_mask.any()
    ]


def _to_label_preserving_frame(X: DataInput) -> pd.DataFrame:
    """Wrap an array or a list of rows, whose entries may be text or large integers."""
    values = X if hasattr(X, "dtype") else np.array(X, object)
    return pd.DataFrame(check_array(values, dtype=None, ensure_all_finite=False, input_name="X"))


def _drop_row_index(value: DataInput | None) -> DataInput | None:
    """Reset the index of a pandas object, so that its rows are matched by position."""
    return value.reset_index(drop=True) if isinstance(value, pd.Series | pd.DataFrame) else value


def _raise_missing_task_error() -> NoReturn:
    # A search or cross-validation catches a scorer's error, issues it as a warning, and continues
    # with a score of NaN. This filter matches only the warning that quotes the error below.
    warnings.filterwarnings("error", "(?s)Scoring failed.*pass task_column=", UserWarning)
    raise ValueError(
        "The estimator was fitted with task=, so each row needs a task label here too. Named "
        "scorers and cross_val_predict do not pass task=: keep the labels in a column of X, and "
        "pass task_column= to the estimator."
    )


def _validate_sample_weight(sample_weight: npt.ArrayLike) -> np.ndarray:
    weights = check_array(sample_weight, input_name="sample_weight", ensure_2d=False, dtype=float)
    if not weights.any():
        raise ValueError("sample_weight must have at least one weight that is not zero.")
    return weights


def _restore_column_names(y: DataInput, values: np.ndarray) -> np.ndarray | pd.DataFrame:
    names = frames.get_column_names("y", y)
    return pd.DataFrame(values, columns=list(names)) if frames.is_frame(y) else values
