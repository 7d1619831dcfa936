"""Runs the convertible parts of a fitted scikit-learn estimator on EDE, and the rest on scikit-learn."""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ede.integrations.column_branches import ExtractedBranches, Steps, extract_branches
from ede_converters.convert import convert
from ede_converters.verification.probes import generate_edge_probes
from ede_core.arrays import Array
from ede_core.errors import InputError, ModelError
from ede_runtime.predictor import Predictor

# Meta-estimators that use the fitted estimators in these attributes only through public methods.
_MEMBER_ATTRIBUTES = {
    "CalibratedClassifierCV": ("calibrated_classifiers_",),
    "_CalibratedClassifier": ("estimator",),
    "TransformedTargetRegressor": ("regressor_",),
    **dict.fromkeys(("FixedThresholdClassifier", "TunedThresholdClassifierCV"), ("estimator_", "estimator")),
    **dict.fromkeys(("StackingClassifier", "StackingRegressor"), ("estimators_", "final_estimator_")),
    **dict.fromkeys(("VotingClassifier", "VotingRegressor"), ("estimators_",)),
    **dict.fromkeys(("MultiOutputClassifier", "MultiOutputRegressor"), ("estimators_",)),
    **dict.fromkeys(("OneVsOneClassifier", "OneVsRestClassifier"), ("estimators_",)),
    **dict.fromkeys(("ClassifierChain", "RegressorChain"), ("estimators_",)),
}


def accelerate(model: Any, X: Any = None, **options: Any) -> AcceleratedEstimator:
    """Return an estimator with the methods of `model`, in which every convertible part runs on EDE.

    model: a fitted scikit-learn estimator. It is shared with the result, and is not modified.
    X: validation rows in the form that `model` takes. Without them, predictions are exact.
    options: the other arguments of `convert`.
    """
    if isinstance(model, AcceleratedEstimator):
        model = model.estimator
    if not isinstance(model, BaseEstimator) or not hasattr(model, "predict"):
        raise ModelError(
            "model must be a fitted scikit-learn estimator with a predict method, "
            f"not {type(model).__name__}. "
            "Use ede.convert for boosters and model files."
        )
    if not _is_fitted(model):
        raise ModelError(f"this {type(model).__name__} is not fitted. Call fit first.")
    row_options: dict[str, Any] = {name: options.pop(name) for name in ("y", "groups") if name in options}
    accelerated = AcceleratedEstimator(model, options)._convert_model(model, X, row_options)
    if not accelerated.predictors_:
        message = f"no part of this {type(model).__name__} runs on EDE: {accelerated.refusals_[-1]}"
        warnings.warn(message, stacklevel=2)
    return accelerated


def _has_method(name: str) -> Callable[[AcceleratedEstimator], bool]:
    return lambda self: hasattr(vars(self).get("_fitted", self.estimator), name)


class AcceleratedEstimator(BaseEstimator):
    """The result of `ede.accelerate`. Attributes that it does not define are read from the estimator.

    Attributes
    ----------
    predictors_ : list of ede.Predictor
        One for each converted part, for `report`, `audit` and `guard`.
    refusals_ : list of str
        Why each of the other parts runs on scikit-learn.
    """

    def __init__(self, estimator: Any, options: dict[str, Any] | None = None) -> None:
        self.estimator = estimator
        self.options = options

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit a clone of the estimator and convert it. It is exact, since `X` is not validation data."""
        return self._convert_model(clone(self.estimator).fit(X, y, **params), None, {})

    def _convert_model(self, model: Any, X: Any, row_options: dict[str, Any]) -> Self:
        """Convert the longest convertible suffix of the steps, or else the final estimator's members."""
        self._fitted = model
        self._predictor: Predictor | None = None
        self._branches: ExtractedBranches | None = None
        self.predictors_: list[Predictor] = []
        self.refusals_: list[str] = []
        options, steps = self.options or {}, _get_steps(model)
        for start in range(len(steps)):
            if start and X is not None:
                # A step with copy=False would overwrite the caller's rows.
                X = steps[start - 1][1].transform(copy.deepcopy(X) if start == 1 else X)
            self._transformers = [step for _, step in steps[:start]]
            self._suffix = Pipeline(steps[start:]) if start < len(steps) - 1 else steps[-1][1]
            if self._convert_suffix(X, row_options):
                return self
            if split := extract_branches(steps[start:]):
                self._branches, self._suffix = split
                if self._convert_suffix(X if X is None else split[0].transform(X), row_options):
                    return self
                self._branches = None
        if options.get("threshold") is not None:
            raise InputError(f"threshold needs a final estimator that EDE converts, but {self.refusals_[-1]}")
        self._suffix = self._replace_members(self._suffix)
        return self

    def _convert_suffix(self, X: Any, row_options: dict[str, Any]) -> bool:
        try:
            self._predictor = convert(self._suffix, X, **(self.options or {}), **row_options)
        except ModelError as error:
            if str(error) not in self.refusals_:
                self.refusals_.append(str(error))
            return False
        self.predictors_.append(self._predictor)
        self._example_prediction = _predict_example(self._suffix, self._predictor)
        return True

    def _replace_members(self, model: Any) -> Any:
        """Return a shallow copy of a meta-estimator whose members are accelerated.

        Members are exact: a bound on one member's labels would not bound the meta-estimator's.
        """
        attributes = _MEMBER_ATTRIBUTES.get(type(model).__name__, ())
        if not attributes or not type(model).__module__.startswith("sklearn."):
            return model
        model = copy.copy(model)
        for attribute in vars(model).keys() & attributes:
            value = getattr(model, attribute)
            is_list = isinstance(value, list | tuple)
            members = [self._accelerate_member(member) for member in (value if is_list else [value])]
            setattr(model, attribute, members if is_list else members[0])
        return model

    def _accelerate_member(self, member: Any) -> Any:
        if not isinstance(member, BaseEstimator):
            return self._replace_members(member)
        if not _is_fitted(member):
            return member
        options = {"threads": (self.options or {}).get("threads")}
        accelerated = AcceleratedEstimator(member, options)._convert_model(member, None, {})
        self.predictors_ += accelerated.predictors_
        self.refusals_ += [refusal for refusal in accelerated.refusals_ if refusal not in self.refusals_]
        return accelerated if accelerated.predictors_ else member

    def _call_method(self, method: str, X: Any, params: dict[str, Any], **predictor_params: Any) -> Any:
        check_is_fitted(self)
        if params:
            return getattr(self._fitted, method)(X, **params)
        for transformer in self._transformers:
            X = transformer.transform(X)
        if self._branches is not None:
            X = self._branches.transform(X)
        if self._predictor is not None and self._supports_method(self._predictor, method, X):
            result = getattr(self._predictor, method)(X, **predictor_params)
            return _format_like(self._example_prediction, result) if method == "predict" else result
        return getattr(self._suffix, method)(X)

    def _supports_method(self, predictor: Predictor, method: str, X: Any) -> bool:
        if method == "predict" and (self.options or {}).get("threshold") is not None:
            return True
        if hasattr(X, "tocsr") and predictor.sequence.schema.absent == "error":
            return False
        # For example, an SVM's Platt probabilities are not converted.
        return method != "predict_proba" or predictor.sequence.head.has_probabilities

    def predict(self, X: Any, *, exact: bool = False, **params: Any) -> Array:
        """Predict labels or values. Calls with the estimator's own `params` run on scikit-learn."""
        return self._call_method("predict", X, params, exact=exact)

    @available_if(_has_method("predict_proba"))
    def predict_proba(self, X: Any, **params: Any) -> Array:
        return self._call_method("predict_proba", X, params)

    @available_if(_has_method("predict_log_proba"))
    def predict_log_proba(self, X: Any, **params: Any) -> Array:
        if params or getattr(self, "_predictor", None) is None:
            return self._call_method("predict_log_proba", X, params)
        probabilities = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            return np.log(probabilities)

    @available_if(_has_method("decision_function"))
    def decision_function(self, X: Any, **params: Any) -> Array:
        return self._call_method("decision_function", X, params)

    @available_if(_has_method("score_samples"))
    def score_samples(self, X: Any, **params: Any) -> Array:
        return self._call_method("score_samples", X, params)

    @available_if(_has_method("score"))
    def score(self, X: Any, y: Any = None, **params: Any) -> float:
        """Return the estimator's own metric. Accuracy and R² use the accelerated `predict`."""
        check_is_fitted(self)
        final = self._fitted[-1] if isinstance(self._fitted, Pipeline) else self._fitted
        method = getattr(type(final), "score", None)
        if method in (ClassifierMixin.score, RegressorMixin.score):
            return method(self, X, y, **params)
        return self._fitted.score(X, y, **params)

    def __getattr__(self, name: str) -> Any:
        # Other training methods would change the estimator behind the converted predictor.
        if name.startswith(("_", "fit", "partial_fit")) or "_fitted" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._fitted, name)

    def __getitem__(self, key: Any) -> Any:
        return self._fitted[key]

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


def _predict_example(model: Any, predictor: Predictor) -> Any:
    """Return one prediction of a regressor or multi-label `model`, to show its format; else None."""
    if predictor.classes_ is None or predictor.sequence.head.is_multilabel:
        for probes in generate_edge_probes(predictor.sequence, None):
            with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError):
                return model.predict(probes.take(np.zeros(1, np.intp)))
    return None


def _format_like(example: Any, predictions: Array) -> Any:
    """Give `predictions` the row shape and dtype of `example`, and its sparse format if it has one."""
    if example is None:
        return predictions
    predictions = predictions.reshape(-1, *example.shape[1:]).astype(example.dtype, copy=False)
    return type(example)(predictions) if hasattr(example, "toarray") else predictions


def _is_fitted(model: Any) -> bool:
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return True


def _get_steps(model: Any, name: str = "model") -> Steps:
    """Return the (name, estimator) steps that `model` runs, without pipelines, searches and frozen wrappers.

    A subclass of one of those may predict differently, so it counts as a single step.
    """
    module = type(model).__module__
    if module in ("sklearn.pipeline", "imblearn.pipeline") and isinstance(model, Pipeline):
        # imbalanced-learn's pipeline runs its samplers only in fit.
        steps = [
            item
            for item in model.steps
            if module == "sklearn.pipeline" or not hasattr(item[1], "fit_resample")
        ]
        return [item for step_name, step in steps for item in _get_steps(step, step_name)]
    if type(model) is FrozenEstimator:
        return _get_steps(model.estimator, name)
    if module.startswith("sklearn.model_selection.") and hasattr(model, "best_estimator_"):
        return _get_steps(model.best_estimator_, name)
    return [] if model is None or isinstance(model, str) else [(name, model)]
