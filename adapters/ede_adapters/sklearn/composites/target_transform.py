"""The reader for `TransformedTargetRegressor`, whose inverse transform becomes the end of the head."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ede_adapters.sklearn.composites.members import replace_outputs
from ede_adapters.sklearn.estimators import get_sklearn_class_name, require_no_overrides
from ede_adapters.sklearn.wrappers import read_inner_model, replace_predictions
from ede_core import Interpolation, ModelError, Operation, Precision, Reading, Slots, StepGraph, require

type Operations = tuple[tuple[Operation, Any], ...]

# By the name of a NumPy or SciPy ufunc.
_UFUNC_OPERATIONS: dict[str, Operations] = {
    "exp": (("exp", None),),
    "expm1": (("expm1", None),),
    "exp2": (("multiply", math.log(2)), ("exp", None)),
    "exp10": (("multiply", math.log(10)), ("exp", None)),
    "log": (("log", None),),
    "log1p": (("log1p", None),),
    "log2": (("log", None), ("divide", math.log(2))),
    "log10": (("log", None), ("divide", math.log(10))),
    "square": (("power", 2.0),),
    "sqrt": (("power", 0.5),),
    "reciprocal": (("power", -1.0),),
    "negative": (("multiply", -1.0),),
    "expit": (("sigmoid", None),),
    "logit": (("logit", None),),
    "ndtr": (("normal_cdf", None),),
}
_QUANTILE_BOUND = 1e-7
_LAMBDA_EPSILON = float(np.spacing(1.0))


def read_transformed_target(model: Any) -> Reading:
    reading, stages = read_inner_model(model.regressor_, "TransformedTargetRegressor")
    head = stages.head
    require(head.classes is None, "TransformedTargetRegressor is supported around regressors only.")

    def add_outputs(graph: StepGraph, margins: Slots) -> Slots:
        return _add_inverse(graph, head.add_outputs(graph, margins), model.transformer_, head.precision)

    return Reading(
        replace(stages, head=replace_outputs(head, add_outputs)),
        f"{reading.source}, with a transformed target",
        reading.notes,
        reading.oracle and partial(replace_predictions, model, reading.oracle),
    )


def _add_inverse(graph: StepGraph, slots: Slots, transformer: Any, precision: Precision) -> Slots:
    """Add `transformer.inverse_transform`, computed in float64 and rounded to `precision`."""
    class_name = get_sklearn_class_name(transformer)
    if class_name not in _INVERSES:
        raise ModelError(
            f"the target transformer {type(transformer).__name__} is not supported. Use a scaler, "
            "PowerTransformer, QuantileTransformer or a NumPy function, or use ede.accelerate."
        )
    require_no_overrides(transformer)
    return graph.apply(
        "copy", _INVERSES[class_name](graph, slots, transformer, precision), precision=precision
    )


def _apply_operations(
    graph: StepGraph, slots: Slots, operations: Operations, precision: Precision = "float64"
) -> Slots:
    for operation, operand in operations:
        slots = graph.apply(operation, slots, operand, precision=precision)
    return slots


def _invert_function(graph: StepGraph, slots: Slots, transformer: Any, precision: Precision) -> Slots:
    function = transformer.inverse_func
    if function is None:
        return slots
    name = getattr(function, "__name__", type(function).__name__)
    require(
        isinstance(function, np.ufunc) and name in _UFUNC_OPERATIONS and not transformer.inv_kw_args,
        f"the target's inverse_func, {name}, cannot be stored. Use one of NumPy's or SciPy's "
        f"{', '.join(_UFUNC_OPERATIONS)}, or use ede.accelerate.",
    )
    return _apply_operations(graph, slots, _UFUNC_OPERATIONS[name])


def _invert_scaler(graph: StepGraph, slots: Slots, scaler: Any, precision: Precision) -> Slots:
    operations: Operations
    match get_sklearn_class_name(scaler):
        case "StandardScaler":
            scale, center = scaler.scale_ if scaler.with_std else 1, scaler.mean_ if scaler.with_mean else 0
            operations = ("multiply", scale), ("add", center)
        case "RobustScaler":
            scale = scaler.scale_ if scaler.with_scaling else 1
            operations = ("multiply", scale), ("add", scaler.center_ if scaler.with_centering else 0)
        case "MinMaxScaler":
            operations = ("subtract", scaler.min_), ("divide", scaler.scale_)
        case _:
            operations = (("multiply", scaler.scale_),)
    return _apply_operations(graph, slots, operations, precision)


def _invert_power(graph: StepGraph, slots: Slots, transformer: Any, precision: Precision) -> Slots:
    if transformer.standardize:
        slots = _invert_scaler(graph, slots, transformer._scaler, precision)
    results: Slots = ()
    for slot, exponent in zip(slots, transformer.lambdas_.tolist(), strict=True):
        if transformer.method == "box-cox":
            results += _apply_operations(graph, (slot,), (*_get_log_inverse(exponent), ("exp", None)))
            continue
        # Each branch of Yeo-Johnson is 0 outside its half-line, so the result is their difference.
        positive: Operations = ("maximum", 0), *_get_log_inverse(exponent), ("expm1", None)
        negative: Operations = (
            ("multiply", -1),
            ("maximum", 0),
            *_get_log_inverse(2 - exponent),
            ("expm1", None),
        )
        branches = [_apply_operations(graph, (slot,), branch) for branch in (positive, negative)]
        results += graph.add_weighted_sum(branches, [1, -1])
    return results


def _get_log_inverse(exponent: float) -> Operations:
    """The operations for the logarithm of the inverse Box-Cox transform, `log1p(exponent * x) / exponent`."""
    if abs(exponent) < _LAMBDA_EPSILON:
        return ()
    return ("multiply", exponent), ("log1p", None), ("divide", exponent)


def _invert_quantiles(graph: StepGraph, slots: Slots, transformer: Any, precision: Precision) -> Slots:
    is_normal, results = transformer.output_distribution == "normal", []
    slots = graph.apply("normal_cdf", slots) if is_normal else slots
    for slot, quantiles in zip(slots, transformer.quantiles_.T, strict=True):
        x, y = transformer.references_.astype(np.float64), quantiles.astype(np.float64)
        if is_normal:
            # Within _QUANTILE_BOUND of 0 or 1, scikit-learn jumps to the extreme quantile.
            low, high = _QUANTILE_BOUND, 1 - _QUANTILE_BOUND
            inner = np.r_[low, x[(x > low) & (x < high)], high]
            x, y = (
                np.r_[np.nextafter(low, 0), inner, np.nextafter(high, 1)],
                np.r_[y[0], np.interp(inner, x, y), y[-1]],
            )
        results.append(graph.add_step(Interpolation((slot,), x, y))[0])
    return tuple(results)


def _invert_pipeline(graph: StepGraph, slots: Slots, pipeline: Any, precision: Precision) -> Slots:
    for _, step in reversed(pipeline.steps):
        if step is not None and step != "passthrough":
            slots = _add_inverse(graph, slots, step, precision)
    return slots


_INVERSES: dict[str, Callable[[StepGraph, Slots, Any, Precision], Slots]] = {
    **dict.fromkeys(("MaxAbsScaler", "MinMaxScaler", "RobustScaler", "StandardScaler"), _invert_scaler),
    "FunctionTransformer": _invert_function,
    "Pipeline": _invert_pipeline,
    "PowerTransformer": _invert_power,
    "QuantileTransformer": _invert_quantiles,
}

READERS = {"TransformedTargetRegressor": read_transformed_target}
