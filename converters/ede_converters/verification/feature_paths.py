"""Traces features backwards through a schema's steps, to map split thresholds to column values."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.schema import Column, Schema
from ede_core.steps import CHECKS, BaseStep, Piecewise, Step

_INVERSE_OPERATIONS = {"add": np.subtract, "subtract": np.add, "multiply": np.divide, "divide": np.multiply}
# These leave every value that can reach a threshold unchanged.
_IDENTITY_OPERATIONS = ("copy", "fill", "blank", "minimum", "maximum", *CHECKS)
_POSITIVE_DOMAIN_OPERATIONS = ("require_positive", "log", "log1p", "power")


class _Node(NamedTuple):
    """Result `position` of `step`, computed from `parent`; for a root, which has no step, its column."""

    position: int
    step: BaseStep | None = None
    parent: _Node | None = None


class FeaturePaths:
    """The chain of steps from a column to each feature. Of several inputs, one is followed."""

    def __init__(self, schema: Schema) -> None:
        nodes = {slot: _Node(column) for slot, column in enumerate(schema.source_columns)}
        columns = dict(enumerate(schema.source_columns))
        self.positive_columns: set[int] = set()
        for step in schema.steps:
            inputs = [step.features[i % len(step.features)] for i in range(step.target_count)]
            results = [_Node(index, step, nodes[slot]) for index, slot in enumerate(inputs)]
            input_columns = [columns[slot] for slot in inputs]
            nodes.update(zip(step.written_slots, results, strict=True))
            columns.update(zip(step.written_slots, input_columns, strict=True))
            if step.operation in _POSITIVE_DOMAIN_OPERATIONS:
                self.positive_columns.update(input_columns)
        self._nodes = [nodes[slot] for slot in schema.feature_slots]
        self.columns = np.array([columns[slot] for slot in schema.feature_slots])

    def invert(self, feature: int, values: Array, *, is_float32: bool = False) -> Array:
        """Return the column values at which `feature` crosses `values`, up to rounding; NaN where unknown."""
        node, values = self._nodes[feature], values.astype(np.float64)
        while node.step is not None and node.parent is not None:
            values = _invert_step(node.step, node.position, values, is_float32)
            node = node.parent
        return values


def _invert_step(step: BaseStep, index: int, values: Array, is_float32: bool) -> Array:
    if isinstance(step, Piecewise):
        return _find_crossing_edges(*step.get_table(np.float32 if is_float32 else np.float64), values)
    if isinstance(step, Step) and step.operation in _INVERSE_OPERATIONS:
        operand = step.operands[index]
        return _INVERSE_OPERATIONS[step.operation](values, operand) if operand else values
    return values if step.operation in _IDENTITY_OPERATIONS else np.full(len(values), np.nan)


def _find_crossing_edges(edges: Array, results: Array, thresholds: Array) -> Array:
    """Return an edge at which `result <= threshold` changes, for each of `thresholds`."""
    is_defined = ~(np.isnan(results[:-2]) | np.isnan(results[1:-1]))
    crossings = np.full(len(thresholds), np.nan)
    for index, threshold in enumerate(thresholds):
        is_below = results[:-1] <= threshold
        if len(found := edges[is_defined & (is_below[:-1] != is_below[1:])]):
            crossings[index] = found[index % len(found)]
    return crossings


def remove_checks(schema: Schema) -> Schema:
    """Return a schema that computes the same features from numbers and codes, and rejects no value."""
    steps: list[Any] = list(schema.steps)
    steps = [replace(step, operation="copy") if step.operation in CHECKS else step for step in steps]
    columns = tuple(Column(column.name) for column in schema.columns)
    return replace(schema, columns=columns, steps=tuple(steps))
