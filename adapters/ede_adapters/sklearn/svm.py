"""Binary kernel SVMs, whose stages are their support vectors."""

from functools import partial
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import (
    FRAMEWORK,
    build_input_columns,
    get_classes,
    get_sklearn_class_name,
    suppress_warnings,
)
from ede_adapters.support_vectors import KERNELS, SupportVectors
from ede_core import Answers, Array, Head, Reading, Schema, require

MAX_SPARSE_VALUES = 50_000_000


def read_svc(model: Any) -> Reading:
    class_name, classes = get_sklearn_class_name(model), get_classes(model) or ()
    kernel = "callable" if callable(model.kernel) else model.kernel
    require(
        kernel in KERNELS,
        f"this {class_name} has a {kernel} kernel, which is computed outside the model. "
        "Fit it with kernel='rbf', 'poly', 'sigmoid' or 'linear'.",
    )
    require(
        len(classes) == 2,
        f"this {class_name} is multiclass: its {len(classes)} classes are chosen by a vote among pairs, "
        "not by a "
        "sum. Only binary SVMs are supported.",
    )
    vector_count, feature_count = model.support_vectors_.shape
    require(
        isinstance(model.support_vectors_, np.ndarray) or vector_count * feature_count <= MAX_SPARSE_VALUES,
        f"this {class_name} has {vector_count:,} sparse support vectors of {feature_count:,} features, "
        "and they are stored dense, "
        f"up to {MAX_SPARSE_VALUES:,} values. Fit it on fewer features.",
    )
    schema = Schema(build_input_columns(model, {}, allow_missing=False, allow_infinite=False))
    # libsvm adds the intercept last, and predicts the second class for a margin of exactly 0.
    head = Head(
        (0.0,), classes=classes, cutoff=float(np.nextafter(0, -1)), offset=(float(model.intercept_[0]),)
    )
    arrays = {
        "vectors": _to_dense(model.support_vectors_),
        "coefficients": _to_dense(model.dual_coef_).ravel(),
        "kernel": np.array([KERNELS.index(kernel), model.degree], np.int32),
        "parameters": np.array([model._gamma, model.coef0], np.float64),
    }
    notes = ("Its Platt probabilities are not kept, so predict_proba is refused.",)
    return Reading(
        SupportVectors.from_arrays(arrays, schema, head),
        f"{FRAMEWORK} {class_name}, {kernel} kernel",
        notes if hasattr(model, "predict_proba") else (),
        partial(_compute_answers, model),
    )


def _to_dense(matrix: Any) -> Array:
    return np.array(matrix, np.float64, order="C") if isinstance(matrix, np.ndarray) else matrix.toarray()


def _compute_answers(model: Any, X: Any) -> Answers:
    with suppress_warnings():
        return Answers(model.predict(X), model.decision_function(X))


READERS = dict.fromkeys(("SVC", "NuSVC"), read_svc)
