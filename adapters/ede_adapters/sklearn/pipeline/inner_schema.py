"""Traces a pipeline's output through the schema of its final model, which may hold steps of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ede_adapters.sklearn.pipeline.breakpoints import build_exact_match
from ede_adapters.sklearn.pipeline.features import Block, Feature, Projection
from ede_adapters.sklearn.pipeline.operations import (
    Apply,
    Arithmetic,
    Check,
    Encode,
    Lookup,
    promote_to_float,
)
from ede_core import NULL_VALUES, BaseStep, Column, Schema, Step, require
from ede_core import Lookup as LookupStep


def trace_schema(schema: Schema, model: Any, block: Block) -> list[Feature]:
    """Return the features that `schema` makes of `block`, before its rounding and missing ranges."""
    if block.is_sparse and schema.absent != "zero":
        require(
            schema.absent == "missing" and not block.stores_zeros,
            "the pipeline imputes within a sparse matrix, whose absent entries its model treats as missing. "
            "Impute before encoding, or set sparse_threshold=0, and fit again.",
        )
        block = block.apply_arithmetic("blank", 0.0)

    inputs = list(block.features)
    if len(inputs) != len(schema.columns) and len(getattr(model, "feature_names_in_", ())) == len(inputs):
        # The model holds a pipeline of its own, which drops columns.
        by_name = dict(zip(model.feature_names_in_, inputs, strict=True))
        inputs = [by_name[name] for name in schema.names or ()]
    require(
        len(inputs) == len(schema.columns),
        f"the pipeline makes {len(block.features)} features, but its model takes {len(schema.columns)}. "
        "Fit the pipeline again as a whole.",
    )

    columns = [
        _encode_column(feature, column) for feature, column in zip(inputs, schema.columns, strict=True)
    ]
    slots = {slot: columns[source] for slot, source in enumerate(schema.source_columns)}
    for step in (schema.for_sparse if block.is_sparse else schema).steps:
        results = _trace_schema_step(step, [slots[slot] for slot in step.features], inputs)
        slots.update(zip(step.written_slots, results, strict=True))
    return [slots[slot] for slot in schema.feature_slots]


def _encode_column(feature: Feature, column: Column) -> Feature:
    if column.levels is not None:
        level_count = len(column.levels)
        null_codes = [np.nan if code < 0 else code for code in column.null_codes] or [np.nan]
        codes = np.array(
            [*range(level_count), *null_codes, level_count if column.unseen == "other" else np.nan]
        )
        categories = [*column.levels, *NULL_VALUES[: len(null_codes)]]
        encode = Encode(categories, column.unseen == "error", not column.null_codes, column.level_type)
        feature = feature.append(encode, Lookup(codes[:, None], 0))
    return feature.append(Check(column.allow_missing, column.allow_infinite))


def _trace_schema_step(step: Any, features: Sequence[Feature], inputs: Sequence[Feature]) -> list[Feature]:
    groups = [Block(tuple(inputs[index] for index in group)).types for group in step.typed_by]
    types = frozenset().union(*map(promote_to_float, groups)) or frozenset({np.dtype(step.precision)})
    if isinstance(step, Step):
        operands = step.operands or [None] * len(features)
        return [
            feature.append(Arithmetic(step.operation, operand, types, step.rounds_operands))
            for feature, operand in zip(features, operands, strict=True)
        ]
    if isinstance(step, LookupStep) and not step.multipliers:
        return [
            features[0].append(Apply(build_exact_match(step.keys, column), types)) for column in step.table.T
        ]
    if step.is_elementwise:
        single: BaseStep = replace(step, features=(0,), targets=())
        return [feature.append(Apply(single, types)) for feature in features]
    projection = Projection(tuple(features), step, types)
    return [Feature(output, types, (), projection) for output in range(step.target_count)]
