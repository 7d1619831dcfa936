"""Traces the steps that apply a monotone function to each column: power, quantile, bins and ufuncs."""

from copy import copy
from functools import partial
from typing import Any

import numpy as np

from ede_adapters.sklearn.pipeline.breakpoints import build_piecewise, find_preimages
from ede_adapters.sklearn.pipeline.encoders import trace_one_hot_encoder
from ede_adapters.sklearn.pipeline.features import Block, Feature
from ede_adapters.sklearn.pipeline.operations import (
    PRECISIONS,
    Apply,
    Arithmetic,
    Check,
    Monotone,
    Sum,
    Types,
    promote_to_float,
)
from ede_adapters.sklearn.pipeline.scalers import trace_standard_scaler
from ede_core import Array, Interpolation, require

type Recipe = tuple[tuple[Any, ...], ...]
"""The (operation,) or (operation, operand) of each `Arithmetic` in a formula."""

# Monotone ufuncs by name, with their formulas. One without a formula is supported before splits only.
_UFUNCS: dict[str, Recipe | None] = {
    **{name: ((name,),) for name in ("exp", "expm1", "log", "log1p", "logit")},
    "exp2": (("multiply", np.log(2)), ("exp",)),
    "expit": (("sigmoid",),),
    "log2": (("log",), ("divide", np.log(2))),
    "log10": (("log",), ("divide", np.log(10))),
    "negative": (("multiply", -1.0),),
    "positive": (),
    "sqrt": (("power", 0.5),),
    "tanh": (("multiply", 2.0), ("sigmoid",), ("multiply", 2.0), ("subtract", 1.0)),
    **dict.fromkeys(("arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cbrt", "sinh")),
    **dict.fromkeys(("ceil", "floor", "rint", "sign", "trunc")),
}
_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt"), (0.0, np.inf)),
    **dict.fromkeys(("arccos", "arcsin", "arctanh"), (-1.0, 1.0)),
    "arccosh": (1.0, np.inf),
    "log1p": (-1.0, np.inf),
    "logit": (0.0, 1.0),
}
# A ufunc computes these in float16 or float32, whereas scikit-learn's transformers cast them to float64.
_NARROW_DTYPES = ("bool", "float16", "int8", "int16", "uint8", "uint16")


def _build_formula(recipe: Recipe, types: Types) -> tuple[Arithmetic, ...]:
    return tuple(Arithmetic(name, float(rest[0]) if rest else None, types) for name, *rest in recipe)


def trace_function_transformer(step: Any, block: Block) -> Block:
    import scipy.special

    if step.validate:
        block = block.validate(Check(allow_missing=False))
    function, arguments = step.func, step.kw_args or {}
    if function is None:
        return block
    if function is np.clip:
        return _trace_clip(arguments, block)
    name = getattr(function, "__name__", type(function).__name__)
    require(
        name in _UFUNCS and function is getattr(np, name, getattr(scipy.special, name, None)),
        f"its function {name} is not one of NumPy's monotone ufuncs",
    )
    require(not arguments, f"it passes kw_args to {name}")
    recipe, domain = _UFUNCS[name], _DOMAINS.get(name, (-np.inf, np.inf))

    def trace_feature(feature: Feature) -> Feature:
        types = promote_to_float(feature.types)
        formula = None if recipe is None else _build_formula(recipe, types)
        # An earlier step may have cast the column to float already.
        refused = ("float16",) if types == feature.types else _NARROW_DTYPES
        return feature.append(Monotone(name, function, formula, types, domain, refused), types=types)

    is_zero_preserving = name in ("expm1", "log1p", "negative", "sqrt", "tanh", "arcsinh", "arctan", "sign")
    require(not block.is_sparse or is_zero_preserving, f"it applies {name} to a sparse matrix")
    return block.with_features(map(trace_feature, block.features))


def _trace_clip(arguments: dict[str, Any], block: Block) -> Block:
    limits = {name.removeprefix("a_"): value for name, value in arguments.items() if value is not None}
    require(
        limits.keys() <= {"min", "max"} and all(type(value) in (int, float) for value in limits.values()),
        "the limits of clip must be Python numbers",
    )
    block = block.with_features(f.append(types=promote_to_float(f.types)) for f in block.features)
    return block.clip_values(limits.get("min", -np.inf), limits.get("max", np.inf))


def trace_power_transformer(step: Any, block: Block) -> Block:
    from scipy.special import boxcox
    from scipy.stats import yeojohnson

    def evaluate(exponent: np.floating, values: Array) -> Array:
        # scikit-learn 1.7 has its own formula, which rounds differently from SciPy's.
        function = boxcox if step.method == "box-cox" else getattr(step, "_yeo_johnson_transform", yeojohnson)
        return function(values, exponent).astype(values.dtype)

    def trace_feature(feature: Feature, exponent: np.floating) -> Feature:
        types, power = feature.types, float(exponent)
        if step.method == "box-cox":
            formula: Any = _build_formula((("log",), *_get_power_recipe(power)), types)
        else:
            positive = ("maximum", 0), ("log1p",), *_get_power_recipe(power)
            negative = ("minimum", 0), ("multiply", -1), ("log1p",), *_get_power_recipe(2 - exponent)
            recipes = positive, (*negative, ("multiply", -1))
            formula = (Sum(tuple(_build_formula(recipe, types) for recipe in recipes), types),)
        domain = (0.0 if step.method == "box-cox" else -np.inf, np.inf)
        return feature.append(Monotone(step.method, partial(evaluate, exponent), formula, types, domain))

    block = block.validate_as_float(Check(requires_positive=step.method == "box-cox"))
    block = block.with_features(map(trace_feature, block.features, step.lambdas_, strict=True))
    return trace_standard_scaler(step._scaler, block) if step.standardize else block


def _get_power_recipe(power: float) -> Recipe:
    """Return the recipe from log(x) to (x ** power - 1) / power, whose limit at power 0 is log(x)."""
    return () if abs(power) < np.finfo(float).eps else (("multiply", power), ("expm1",), ("divide", power))


def trace_quantile_transformer(step: Any, block: Block) -> Block:
    require(not block.is_sparse, "it is given a sparse matrix, and transforms only the stored entries")

    def evaluate(quantiles: Array, values: Array) -> Array:
        return step._transform_col(values.copy(), quantiles, inverse=False).astype(values.dtype)

    def trace_feature(feature: Feature, quantiles: Array) -> Feature:
        require(np.isfinite(quantiles).all(), "one of its columns had only missing values in training")
        formula = _build_quantile_formula(step, quantiles, feature.types)
        return feature.append(Monotone("quantile", partial(evaluate, quantiles), formula, feature.types))

    block = block.validate_as_float()
    return block.with_features(map(trace_feature, block.features, step.quantiles_.T, strict=True))


def _build_quantile_formula(step: Any, quantiles: Array, types: Types) -> tuple[Any, ...]:
    from scipy.special import ndtri
    from sklearn.preprocessing._data import BOUNDS_THRESHOLD

    # The function jumps at a repeated quantile, so that gets a knot on each side.
    distinct, counts = np.unique(quantiles.astype(np.float64), return_counts=True)
    repeated = distinct[counts > 1]
    knots = np.unique(np.r_[distinct, np.nextafter(repeated, -np.inf), np.nextafter(repeated, np.inf)])
    if step.output_distribution == "uniform":
        ranks = step._transform_col(knots.copy(), quantiles, inverse=False)
        return (Apply(Interpolation((0,), knots, ranks), types),)

    # With distant outer quantiles, the transformer interpolates without its rule for the bounds.
    unbounded = copy(step).set_params(output_distribution="uniform")
    unbounded.references_ = np.r_[0.0, step.references_, 1.0]
    largest = np.finfo(np.float64).max / 4
    ranks = unbounded._transform_col(knots.copy(), np.r_[-largest, quantiles, largest], inverse=False)
    # The rank is 0 or 1 within BOUNDS_THRESHOLD of the bounds, as computed in the input's precision.
    lowest, highest = float(np.nextafter(distinct[0], -np.inf)), float(distinct[-1])
    above_lowest = Arithmetic("subtract", BOUNDS_THRESHOLD, types), Arithmetic("greater", lowest)
    above_highest = Arithmetic("add", BOUNDS_THRESHOLD, types), Arithmetic("greater", highest)
    branches = (
        (Apply(Interpolation((0,), knots, ranks), types),),
        (*above_lowest, Arithmetic("subtract", 1.0), Arithmetic("multiply", 2.0)),
        above_highest,
    )
    limit = BOUNDS_THRESHOLD - np.spacing(1)
    to_normal = ("maximum", 0), ("minimum", 1), ("probit",)
    clip = ("maximum", ndtri(limit)), ("minimum", ndtri(1 - limit))
    return Sum(branches, types), *_build_formula(to_normal + clip, types)


def trace_discretizer(step: Any, block: Block) -> Block:
    block = block.validate_as_float(Check(allow_missing=False))
    types = block.types if step.dtype is None else frozenset({np.dtype(step.dtype)})

    def trace_feature(feature: Feature, bin_edges: Array) -> Feature:
        # A value on an edge belongs to the upper bin.
        edges = np.nextafter(bin_edges[1:-1].astype(np.float64), -np.inf)
        if step.dtype == np.float32:
            edges = np.array([_find_last_rounded_below(edge) for edge in edges])
        bins = np.append(np.arange(len(edges) + 1), np.nan)
        return feature.append(Apply(build_piecewise((edges, bins))), types=types)

    block = block.with_features(map(trace_feature, block.features, step.bin_edges_, strict=True))
    if step.encode == "ordinal":
        return block
    encoder = copy(step._encoder).set_params(dtype=np.float64)
    encoded = trace_one_hot_encoder(encoder, block)
    return encoded.with_features(feature.append(types=types) for feature in encoded.features)


def _find_last_rounded_below(edge: float) -> float:
    """Return the largest float64 that is at most `edge` after rounding to float32."""
    preimages = find_preimages(lambda x: x.astype(np.float32), np.array([edge]), np.float64)
    return float(preimages[np.abs(preimages - edge).argmin()])


def trace_binarizer(step: Any, block: Block) -> Block:
    require(not block.is_sparse or step.threshold >= 0, "it has a negative threshold and sparse input")
    block = block.validate(Check(allow_missing=False))
    # A Python number is rounded to the precision of the values, and a NumPy float64 is not.
    thresholds = [np.result_type(dtype, step.threshold).type(step.threshold) for dtype in PRECISIONS]
    tables = [(np.array([threshold], np.float64), np.array([0, 1, np.nan])) for threshold in thresholds]
    binarize = Apply(build_piecewise(*tables), promote_to_float(block.types))
    return Block(tuple(feature.append(binarize) for feature in block.features), block.is_sparse)
