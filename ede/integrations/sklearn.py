"""Early exit as a scikit-learn estimator. Unlike the rest of the package, this imports scikit-learn."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from ede_converters.convert import convert
from ede_core.arrays import Array
from ede_core.defaults import (
    DEFAULT_CONFIDENCE,
    DEFAULT_GUARANTEE,
    DEFAULT_SEED,
    DEFAULT_STOPPER,
    DEFAULT_TOLERANCE,
)
from ede_core.errors import InputError
from ede_core.stoppers import Stopper
from ede_runtime.predictor import Predictor


class EarlyExitClassifier(ClassifierMixin, BaseEstimator):
    """Wraps a fitted model, and predicts its labels with early exit.

    `fit` never trains the model. It calibrates early exit, on rows that the model was not trained on.

    Parameters
    ----------
    estimator : fitted model or path
        Anything that `ede.convert` takes. Clones share it, as they do under `FrozenEstimator`.
    weights, stopper, tolerance, confidence, guarantee, threshold, seed, threads, guard
        As for `ede.convert`.

    Attributes
    ----------
    predictor_ : ede.Predictor
        For `report`, `audit`, `evaluate` and `save`.
    classes_ : ndarray of shape (n_classes,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only if `fit` was given a table with names.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        weights: Sequence[float] | None = None,
        stopper: str | Stopper = DEFAULT_STOPPER,
        tolerance: float = DEFAULT_TOLERANCE,
        confidence: float = DEFAULT_CONFIDENCE,
        guarantee: str | None = DEFAULT_GUARANTEE,
        threshold: float | None = None,
        seed: int = DEFAULT_SEED,
        threads: int | None = None,
        guard: bool = True,
    ) -> None:
        self.estimator = estimator
        self.weights = weights
        self.stopper = stopper
        self.tolerance = tolerance
        self.confidence = confidence
        self.guarantee = guarantee
        self.threshold = threshold
        self.seed = seed
        self.threads = threads
        self.guard = guard

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Calibrate on `X`. Only `guarantee="accuracy"` reads `y`. `groups` is as for `convert`."""
        _validate_array_shape(X)
        if y is not None:
            check_consistent_length(X, y)
        parameters = self.get_params()
        predictor = convert(parameters.pop("estimator"), X, y, groups=groups, **parameters)
        head = predictor.sequence.head
        if head.classes is None and (head.is_multilabel or head.n_outputs > 1):
            raise InputError("a model with several outputs or labels has no early exit. Use ede.accelerate.")
        if predictor.classes_ is None:
            raise InputError("the model is a regressor. Set threshold to classify its value.")
        validate_data(self, X, skip_check_array=True)
        self.predictor_, self.classes_ = predictor, predictor.classes_
        return self

    def predict(self, X: Any) -> Array:
        """Predict the model's labels, with early exit."""
        return self._get_checked_predictor(X).predict(X)

    def _estimator_lacks(self, method_name: str) -> bool:
        """Whether the model is a scikit-learn classifier without this method. False for a file or booster."""
        is_estimator = isinstance(self.estimator, BaseEstimator) and is_classifier(self.estimator)
        return is_estimator and not hasattr(self.estimator, method_name)

    def _has_probabilities(self) -> bool:
        if self._estimator_lacks("predict_proba"):
            return False
        return not hasattr(self, "predictor_") or self.predictor_.sequence.head.predicts_probabilities

    def _is_anomaly_detector(self) -> bool:
        return hasattr(self, "predictor_") and self.predictor_.sequence.head.is_anomaly_detector

    @available_if(_is_anomaly_detector)
    def score_samples(self, X: Any) -> Array:
        """Return the full model's anomaly scores, of shape (n_rows,)."""
        return self._get_checked_predictor(X).score_samples(X)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Return the full model's probabilities, of shape (n_rows, n_classes)."""
        return self._get_checked_predictor(X).predict_proba(X)

    @available_if(lambda self: not self._estimator_lacks("decision_function"))
    def decision_function(self, X: Any) -> Array:
        """Return the full model's margins: (n_rows,) for two classes, otherwise (n_rows, n_classes)."""
        margins = self._get_checked_predictor(X).decision_function(X)
        return margins[:, 1] - margins[:, 0] if margins.shape[1:] == (2,) else margins

    def _get_checked_predictor(self, X: Any) -> Predictor:
        check_is_fitted(self)
        _validate_array_shape(X)
        if self.predictor_.sequence.schema.names is None:
            # The model reads by position, so only the names seen in `fit` can show that columns have moved.
            validate_data(self, X, reset=False, skip_check_array=True)
        return self.predictor_

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, excluding the fitted model's own, on which `fit` does not act."""
        return super().get_params(deep=False)

    def set_params(self, **params: Any) -> Self:
        if nested := [name for name in params if "__" in name]:
            raise InputError(f"{nested[0]} cannot be set, as fit does not train. Pass another fitted model.")
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.guarantee == "accuracy"
        # The model's schema validates the input.
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags


def _validate_array_shape(X: Any) -> None:
    """Raise scikit-learn's own errors for an array that is 1-D, complex or without columns."""
    if isinstance(X, np.ndarray) and X.dtype.kind in "biufc":
        check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=0)
