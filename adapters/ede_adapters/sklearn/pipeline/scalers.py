"""Traces scalers and imputers, whose arithmetic the schema repeats bit for bit."""

from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import to_python_values
from ede_adapters.sklearn.pipeline.features import Block
from ede_adapters.sklearn.pipeline.operations import (
    FLOAT64,
    Check,
    Impute,
    Indicate,
    find_marker,
    promote_to_float,
)
from ede_core import convert_levels, is_missing


def trace_standard_scaler(step: Any, block: Block) -> Block:
    import sklearn
    from sklearn.utils.fixes import parse_version

    rounded = parse_version(sklearn.__version__).release >= (1, 8)
    block = block.validate_as_float()
    if step.with_mean:
        block = block.apply_arithmetic("subtract", step.mean_, rounded=rounded)
    return block.divide(step.scale_, rounded=rounded) if step.with_std else block


def trace_robust_scaler(step: Any, block: Block) -> Block:
    block = block.validate_as_float()
    if step.with_centering:
        block = block.apply_arithmetic("subtract", step.center_)
    return block.divide(step.scale_) if step.with_scaling else block


def trace_min_max_scaler(step: Any, block: Block) -> Block:
    block = (
        block.validate_as_float().apply_arithmetic("multiply", step.scale_).apply_arithmetic("add", step.min_)
    )
    return block.clip_values(*step.feature_range) if step.clip else block


def trace_max_abs_scaler(step: Any, block: Block) -> Block:
    block = block.validate_as_float().divide(step.scale_)
    return block.clip_values(-1.0, 1.0) if getattr(step, "clip", False) else block


def trace_simple_imputer(step: Any, block: Block) -> Block:
    marker = to_python_values([step.missing_values])[0]
    keeps_dtype = step.strategy in ("most_frequent", "constant")
    block = block.validate(Check(is_missing(marker), conversion="array" if keeps_dtype else "float"))
    types = block.types if keeps_dtype else promote_to_float(block.types)
    if step._fit_dtype.kind == "O":
        types = FLOAT64
    # A column that was empty in training has NaN for its statistic, and is dropped.
    kept = np.flatnonzero(step.keep_empty_features | ~find_marker(step.statistics_, np.nan))
    fills = to_python_values(
        step.statistics_[kept].astype(getattr(step, "_fill_dtype", step.statistics_.dtype))
    )
    features = [
        block.features[i].append(Impute(marker, _convert_fill(fill), types), types=types)
        for i, fill in zip(kept, fills, strict=True)
    ]
    if step.add_indicator:
        features += [
            block.features[i].append(Indicate(marker, types), types=types) for i in step.indicator_.features_
        ]
    return Block(tuple(features), block.is_sparse, block.is_sparse and (block.stores_zeros or 0 in fills))


def _convert_fill(fill: Any) -> Any:
    """A date or interval is compared with an encoder's categories as canonical text."""
    return fill if is_missing(fill) else convert_levels([fill], "to impute")[0][0]


def trace_missing_indicator(step: Any, block: Block) -> Block:
    marker = to_python_values([step.missing_values])[0]
    block = block.validate(Check(allow_missing=is_missing(marker)))
    indicate, types = Indicate(marker, block.types), frozenset({np.dtype(np.bool_)})
    features = tuple(block.features[i].append(indicate, types=types) for i in step.features_)
    return Block(features, block.is_sparse if step.sparse == "auto" else bool(step.sparse))
