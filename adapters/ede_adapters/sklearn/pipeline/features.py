"""Symbolic features: an input column or a projection, and the operations that the steps apply to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ede_adapters.sklearn.pipeline.operations import (
    Arithmetic,
    Check,
    Encode,
    Impute,
    Indicate,
    Monotone,
    Numeric,
    Op,
    Types,
    promote_to_float,
)
from ede_core import BaseStep, Operation


@dataclass(frozen=True, eq=False)
class Projection:
    """A schema step that reads several features, such as the matrix product of PCA."""

    inputs: tuple[Feature, ...]
    step: BaseStep
    types: Types
    is_approximate: bool = False  # the framework's summation order is unspecified


@dataclass(frozen=True)
class Feature:
    """index: the input column that `ops` start from, or the output of `projection` if there is one."""

    index: int
    types: Types
    ops: tuple[Op, ...] = ()
    projection: Projection | None = None

    def append(self, *ops: Op, types: Types | None = None) -> Feature:
        return Feature(self.index, types or self.types, (*self.ops, *ops), self.projection)

    @cached_property
    def encoding_prefix(self) -> tuple[Op, ...]:
        """The operations up to the first encoder or indicator of the column's own values; else ()."""
        for index, op in enumerate(self.ops if self.projection is None else ()):
            if isinstance(op, Encode | Indicate):
                return self.ops[: index + 1]
            if isinstance(op, Numeric):
                break
        return ()

    @property
    def is_encoded(self) -> bool:
        return bool(self.encoding_prefix) and any(isinstance(op, Encode) for op in self.ops)

    @property
    def has_function(self) -> bool:
        return any(isinstance(op, Monotone) for op in self.ops)

    @property
    def has_none_category(self) -> bool:
        """Whether the column's missing values were None, rather than NaN, in training."""
        return any(
            op.has_none_category
            if isinstance(op, Encode)
            else isinstance(op, Impute | Indicate) and op.marker is None
            for op in self.encoding_prefix
        )


def iterate_column_features(features: Iterable[Feature]) -> Iterator[Feature]:
    """Yield the features that start from an input column, including the inputs of projections."""
    projections: dict[Projection, None] = {}
    for feature in features:
        if feature.projection is None:
            yield feature
        else:
            projections[feature.projection] = None
    for projection in projections:
        yield from iterate_column_features(projection.inputs)


@dataclass(frozen=True)
class Block:
    """The output of one step, which is the input of the next.

    stores_zeros: a sparse matrix may hold explicit zeros.
    dropped: the features that a selector has discarded.
    """

    features: tuple[Feature, ...]
    is_sparse: bool = False
    stores_zeros: bool = False
    dropped: tuple[Feature, ...] = ()

    @property
    def types(self) -> Types:
        return frozenset().union(*{feature.types for feature in self.features})

    def with_features(self, features: Iterable[Feature]) -> Block:
        return replace(self, features=tuple(features))

    def validate(self, check: Check) -> Block:
        """Convert to one array of the features' common dtype, and apply `check`."""
        types, check = self.types, replace(check, conversion=check.conversion or "array")
        return self.with_features(feature.append(check, types=types) for feature in self.features)

    def validate_as_float(self, check: Check | None = None) -> Block:
        """Convert to one float array, and apply `check`, which by default rejects infinity."""
        types, check = promote_to_float(self.types), replace(check or Check(), conversion="float")
        return self.with_features(feature.append(check, types=types) for feature in self.features)

    def apply_arithmetic(self, operation: Operation, operands: Any, *, rounded: bool = False) -> Block:
        """Apply `operation` with one operand for each feature, or a single one for all."""
        pairs = zip(self.features, np.broadcast_to(operands, len(self.features)).tolist(), strict=True)
        return self.with_features(
            feature.append(Arithmetic(operation, float(operand), feature.types, rounded))
            for feature, operand in pairs
        )

    def divide(self, scales: Any, *, rounded: bool = False) -> Block:
        if self.is_sparse:
            return self.apply_arithmetic("multiply", 1 / scales)
        operands = zip(self.features, scales.tolist(), (1 / scales).tolist(), strict=True)
        return self.with_features(
            feature.append(Arithmetic("divide", scale, feature.types, rounded, reciprocal))
            for feature, scale, reciprocal in operands
        )

    def clip_values(self, low: float, high: float) -> Block:
        return self.apply_arithmetic("maximum", low).apply_arithmetic("minimum", high)
