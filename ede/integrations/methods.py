"""Utilities shared by the integrations: resolve a predictor or path, and call a method by name."""

import os
from typing import Any

from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.names import format_list
from ede_runtime.predictor import Predictor, load

ModelSource = Predictor | str | os.PathLike[str]
METHODS = ("predict", "predict_proba", "decision_function", "predict_contributions")


def load_source(model: ModelSource) -> Predictor:
    if isinstance(model, Predictor):
        return model
    if isinstance(model, str | os.PathLike):
        return load(model)
    raise InputError(
        f"model must be a predictor or the path of a .ede file, not a {type(model).__name__}. "
        "Pass it through ede.convert first."
    )


def call_method(predictor: Predictor, method: str, X: Any, *, exact: bool) -> Array:
    """Return the method's result, with dates and durations as text. Only `predict` has an early exit."""
    if method not in METHODS:
        raise InputError(f"method is {method!r}; expected one of {format_list(METHODS)}.")
    result = predictor.predict(X, exact=exact) if method == "predict" else getattr(predictor, method)(X)
    return result.astype(str) if result.dtype.kind in "mM" else result
