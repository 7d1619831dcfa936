"""Readers for linear classifiers and regressors."""

from dataclasses import replace
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import (
    build_input_columns,
    build_reading,
    get_classes,
    get_sklearn_class_name,
)
from ede_core import BaseStep, Head, Operation, Reading, Reduction, Schema, Step, build_linear_model, require

_CLASSIFIERS = (
    "LinearDiscriminantAnalysis LinearSVC LogisticRegression LogisticRegressionCV "
    "PassiveAggressiveClassifier Perceptron RidgeClassifier RidgeClassifierCV SGDClassifier"
)
_REGRESSORS = (
    "ARDRegression BayesianRidge ElasticNet ElasticNetCV HuberRegressor Lars LarsCV Lasso LassoCV LassoLars "
    "LassoLarsCV LassoLarsIC LinearRegression LinearSVR MultiTaskElasticNet MultiTaskElasticNetCV "
    "MultiTaskLasso MultiTaskLassoCV OrthogonalMatchingPursuit OrthogonalMatchingPursuitCV "
    "PassiveAggressiveRegressor QuantileRegressor Ridge RidgeCV SGDRegressor TheilSenRegressor"
)
_GENERALIZED_REGRESSORS = "GammaRegressor PoissonRegressor TweedieRegressor"
_MODIFIED_HUBER_OPERATIONS: tuple[tuple[Operation, float], ...] = (
    ("maximum", -1),
    ("minimum", 1),
    ("add", 1),
    ("divide", 2),
)
_LINKS = {"IdentityLink": "identity", "LogLink": "exp"}


def read_linear_regressor(model: Any) -> Reading:
    return _build_linear_reading(model, _build_margin_head(model))


def read_generalized_regressor(model: Any) -> Reading:
    link_name = type(model._base_loss.link).__name__
    require(link_name in _LINKS, f"the link {link_name} is not supported. Fit with 'log' or 'identity'.")
    return _build_linear_reading(model, replace(_build_margin_head(model), link=_LINKS[link_name]))


def read_linear_classifier(model: Any) -> Reading:
    head = _build_margin_head(model)
    binarizer = getattr(model, "_label_binarizer", None)
    if binarizer is not None and binarizer.y_type_.startswith("multilabel"):
        head = replace(head, cutoff=0.0, is_multilabel=True)
    else:
        head = replace(head, classes=get_classes(model), cutoff=0.0 if head.n_outputs == 1 else None)
    return _build_linear_reading(model, _add_probability_link(model, head))


def _add_probability_link(model: Any, head: Head) -> Head:
    if not hasattr(model, "predict_proba"):
        return replace(head, has_probabilities=False)
    outputs, is_binary = tuple(range(head.n_outputs)), head.n_outputs == 1
    if _is_multinomial(model):
        # A binary multinomial model takes the softmax of (-margin, margin).
        return replace(head, link="sigmoid", link_scale=2.0) if is_binary else replace(head, link="softmax")
    steps: tuple[BaseStep, ...] = ()
    if getattr(model, "loss", None) == "modified_huber":
        steps = tuple(
            Step(operation, outputs, (operand,) * len(outputs))
            for operation, operand in _MODIFIED_HUBER_OPERATIONS
        )
    else:
        head = replace(head, link="sigmoid")
    return replace(
        head, steps=steps if is_binary else (*steps, Reduction("normalize", outputs, 1 / len(outputs)))
    )


def _is_multinomial(model: Any) -> bool:
    if get_sklearn_class_name(model) == "SGDClassifier":
        return False
    # scikit-learn 1.8 removed `multi_class`, and multiclass models fitted by liblinear.
    multi_class = getattr(model, "multi_class", "auto")
    if multi_class in ("auto", "deprecated"):
        return len(model.classes_) > 2 and model.solver != "liblinear"
    return bool(multi_class == "multinomial")


def _get_coefficients(model: Any) -> np.ndarray:
    """Return the (outputs, features) coefficients, which `sparsify` stores as a sparse matrix."""
    return np.atleast_2d(model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_)


def _build_margin_head(model: Any) -> Head:
    coefficients = _get_coefficients(model)
    return Head(
        (0.0,) * len(coefficients),
        precision="float32" if coefficients.dtype == np.float32 else "float64",
        offset=tuple(np.broadcast_to(model.intercept_, len(coefficients)).astype(np.float64).tolist()),
    )


def _build_linear_reading(model: Any, head: Head) -> Reading:
    schema = Schema(build_input_columns(model, {}, allow_missing=False, allow_infinite=False))
    return build_reading(model, build_linear_model(schema, head, _get_coefficients(model)))


READERS = {
    **dict.fromkeys(_CLASSIFIERS.split(), read_linear_classifier),
    **dict.fromkeys(_REGRESSORS.split(), read_linear_regressor),
    **dict.fromkeys(_GENERALIZED_REGRESSORS.split(), read_generalized_regressor),
}
