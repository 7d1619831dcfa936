"""Traces features through fitted transformers, without any rows. This module has the structural steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import get_sklearn_class_name, require_fitted, require_no_overrides
from ede_adapters.sklearn.pipeline import encoders, functions, scalers
from ede_adapters.sklearn.pipeline.features import Block, Feature, Projection
from ede_adapters.sklearn.pipeline.operations import Check
from ede_core import Array, Linear, ModelError, require

type Steps = list[tuple[str, Any]]

# The product is computed on dense rows, so a wider one, as for text features, is faster in scikit-learn.
MAX_PROJECTION_INPUTS = 4096
ACCELERATE_HINT = "Use ede.accelerate, which keeps that step in scikit-learn and converts the rest."


class StepError(ModelError):
    """A refusal that already names its step."""


def flatten_steps(name: str, step: Any) -> Iterator[tuple[str, Any]]:
    """Yield the (name, step) pairs that act at prediction time, without pipelines and frozen estimators."""
    class_name = get_sklearn_class_name(step)
    if class_name == "Pipeline":
        require_no_overrides(step)
        for inner_name, inner in step.steps:
            # imbalanced-learn's pipeline runs its samplers only in fit.
            if not (_is_imblearn(step) and hasattr(inner, "fit_resample")):
                yield from flatten_steps(inner_name, inner)
    elif class_name == "FrozenEstimator":
        require_no_overrides(step)
        yield from flatten_steps(name, step.estimator)
    elif not (step is None or (isinstance(step, str) and step == "passthrough")):
        yield name, step


def _is_imblearn(pipeline: Any) -> bool:
    return any(cls.__module__ == "imblearn.pipeline" for cls in type(pipeline).__mro__)


def get_step_kind(step: Any) -> str:
    """Return the key under which the tracer of `step` would be registered."""
    if type(step).__module__.startswith("category_encoders."):
        return "category_encoders" if type(step).__name__ in encoders.CATEGORY_ENCODERS else ""
    if any(cls.__module__ == "sklearn.feature_selection._base" for cls in type(step).__mro__):
        return "selector"
    return get_sklearn_class_name(step)


def require_supported(name: str, step: Any) -> None:
    kind = get_step_kind(step)
    if kind not in _TRACERS:
        raise StepError(
            f"the pipeline's step {name!r} is a {type(step).__name__}, which is not supported. "
            f"{ACCELERATE_HINT}"
        )


def trace_step(name: str, step: Any, block: Block) -> Block:
    """Return the output of `step`, which may be a pipeline, for the input `block`."""
    for inner_name, inner in flatten_steps(name, step):
        require_supported(inner_name, inner)
        try:
            output = _trace_transformer(inner, replace(block, dropped=()))
        except StepError:
            raise
        except ModelError as error:
            raise StepError(
                f"the pipeline's step {inner_name!r} ({type(inner).__name__}) cannot be converted: "
                f"{str(error).rstrip('.')}. {ACCELERATE_HINT}"
            ) from None
        block = replace(output, dropped=block.dropped + output.dropped)
    return block


def _trace_transformer(step: Any, block: Block) -> Block:
    kind = get_step_kind(step)
    if kind != "category_encoders":
        require_no_overrides(step)
    if kind not in ("FunctionTransformer", "Binarizer", "FeatureUnion"):
        require_fitted(step)
    column_count = getattr(step, "n_features_in_", len(block.features))
    require(
        column_count == len(block.features),
        f"it takes {column_count} columns, but is given {len(block.features)}. Fit the pipeline as a whole",
    )
    return _TRACERS[kind](step, block)


def get_branches(step: Any) -> list[tuple[str, Any, list[int] | None]]:
    """Return the name, transformer and input indices of each part of a ColumnTransformer or FeatureUnion.

    The indices are None for a part that takes every column. Parts without output are omitted.
    """
    if get_sklearn_class_name(step) == "FeatureUnion":
        parts = [(name, part, None) for name, part in step.transformer_list]
    else:
        indices = step._transformer_to_input_indices
        parts = [(name, part, indices[name]) for name, part, _ in step.transformers_ if len(indices[name])]
    return [part for part in parts if not (isinstance(part[1], str) and part[1] == "drop")]


def _returns_frame(step: Any) -> bool:
    from sklearn.utils._set_output import _get_output_config

    return bool(_get_output_config("transform", step)["dense"] != "default")


def _trace_branches(step: Any, block: Block) -> Block:
    parts = []
    for name, transformer, indices in get_branches(step):
        inputs = block if indices is None else block.with_features(block.features[i] for i in indices)
        part = trace_step(name, transformer, inputs)
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            part = part.apply_arithmetic("multiply", weight, rounded=True)
            part = replace(part, stores_zeros=part.stores_zeros or weight == 0)
        parts.append(part)
    stacked = Block(
        tuple(feature for part in parts for feature in part.features),
        bool(getattr(step, "sparse_output_", any(part.is_sparse for part in parts))),
        any(part.is_sparse and part.stores_zeros for part in parts),
        tuple(feature for part in parts for feature in part.dropped),
    )
    # A data frame has a dtype for each column, and an array has one for all.
    return stacked if _returns_frame(step) else stacked.validate(Check(allow_infinite=True))


def _trace_selector(step: Any, block: Block) -> Block:
    from sklearn.utils import get_tags

    allows_nan = get_tags(step).input_tags.allow_nan
    check = Check(allow_missing=allows_nan, allow_infinite=allows_nan)
    checked = block.with_features(f.append(check) for f in block.features)
    features = (checked if _returns_frame(step) else block.validate(check)).features
    support = step.get_support()
    return replace(
        block, features=tuple(compress(features, support)), dropped=tuple(compress(features, ~support))
    )


def _trace_pca(step: Any, block: Block) -> Block:
    block = _trace_projection(step.components_, block)
    offsets = np.reshape(step.mean_, (1, -1)) @ step.components_.T
    block = block.apply_arithmetic("subtract", offsets[0])
    if not step.whiten:
        return block
    scales = np.sqrt(step.explained_variance_)
    return block.apply_arithmetic("divide", np.maximum(scales, np.finfo(scales.dtype).eps))


def _trace_projection(components: Array, block: Block) -> Block:
    require(
        len(block.features) <= MAX_PROJECTION_INPUTS,
        f"it has {len(block.features):,} input columns, and at most {MAX_PROJECTION_INPUTS:,} are supported",
    )
    block = block.validate_as_float(Check(allow_missing=False))
    types = block.types | {components.dtype}
    weights = np.ascontiguousarray(components, np.float64)
    step = Linear(tuple(range(len(block.features))), weights, np.zeros(len(weights)))
    projection = Projection(block.features, step, types, is_approximate=True)
    return Block(tuple(Feature(output, types, (), projection) for output in range(len(weights))))


_TRACERS: dict[str, Callable[[Any, Block], Block]] = {
    "ColumnTransformer": _trace_branches,
    "FeatureUnion": _trace_branches,
    "selector": _trace_selector,
    "PCA": _trace_pca,
    "IncrementalPCA": _trace_pca,
    "TruncatedSVD": lambda step, block: _trace_projection(step.components_, block),
    "MaxAbsScaler": scalers.trace_max_abs_scaler,
    "MinMaxScaler": scalers.trace_min_max_scaler,
    "MissingIndicator": scalers.trace_missing_indicator,
    "RobustScaler": scalers.trace_robust_scaler,
    "SimpleImputer": scalers.trace_simple_imputer,
    "StandardScaler": scalers.trace_standard_scaler,
    "Binarizer": functions.trace_binarizer,
    "FunctionTransformer": functions.trace_function_transformer,
    "KBinsDiscretizer": functions.trace_discretizer,
    "PowerTransformer": functions.trace_power_transformer,
    "QuantileTransformer": functions.trace_quantile_transformer,
    "OneHotEncoder": encoders.trace_one_hot_encoder,
    "OrdinalEncoder": encoders.trace_ordinal_encoder,
    "TargetEncoder": encoders.trace_target_encoder,
    "category_encoders": encoders.trace_category_encoder,
}
