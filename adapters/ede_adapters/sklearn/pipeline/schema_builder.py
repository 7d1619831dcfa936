"""Builds the schema that computes a list of symbolic features from the input columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ede_adapters.sklearn.pipeline.breakpoints import build_exact_match, build_piecewise
from ede_adapters.sklearn.pipeline.columns import MISSING, UNSEEN, InputColumn
from ede_adapters.sklearn.pipeline.features import Feature, Projection, iterate_column_features
from ede_adapters.sklearn.pipeline.lowering import Primitive, lower_ops
from ede_adapters.sklearn.pipeline.operations import (
    FLOAT64,
    PRECISIONS,
    Apply,
    Arithmetic,
    Sum,
    Types,
    get_dtype_column_groups,
    resolve_dtype,
)
from ede_adapters.sklearn.pipeline.transformers import ACCELERATE_HINT
from ede_core import Array, Linear, Lookup, MissingRange, Precision, Schema, Slots, Step, StepGraph, require

type Ranges = tuple[tuple[float, float], ...]

# Up to this many edges, a step function of a category code is smaller than a look-up table and as fast.
_MAX_CODE_EDGES = 2
# A column with no more terms than this in a weighted sum keeps a feature for each.
_MAX_SEPARATE_TERMS = 4


class Source(NamedTuple):
    """A feature of the new schema: `ops` applied to a column, or to an output of `projection`."""

    origin: int
    ops: tuple[Primitive, ...] = ()
    projection: Projection | None = None
    missing: Ranges = ()


class SchemaBuilder:
    """The arguments are as for `fold_features`, and `features` are all that the model reads."""

    def __init__(
        self, features: Sequence[Feature], dropped: Sequence[Feature], names: Mapping[int, str | None]
    ) -> None:
        features_by_column = defaultdict(list)
        for feature in iterate_column_features(features):
            features_by_column[feature.index].append(feature)
        # The framework still encodes a column whose features are all dropped, so it keeps its levels.
        dropped_by_column = defaultdict(list)
        for feature in iterate_column_features(dropped):
            if feature.is_encoded:
                dropped_by_column[feature.index].append(feature)
        features_by_column = dropped_by_column | features_by_column
        self.columns = {i: InputColumn(i, name, features_by_column[i]) for i, name in names.items()}
        self._graph = StepGraph()
        self._column_slots = dict(zip(names, self._graph.add_inputs(len(names)), strict=True))
        self._projection_slots: dict[Projection, Slots] = {}

    def get_tabulating_column(self, feature: Feature) -> InputColumn | None:
        """Return the column of `feature` if its value is a function of the column's level."""
        column = self.columns[feature.index] if feature.projection is None else None
        return column if column is not None and column.is_tabulated(feature) else None

    def lower_feature(self, feature: Feature, breakpoints: Array | None = None) -> Source:
        """Return the source of `feature`, up to `breakpoints` as in `lower_ops`."""
        column = self.get_tabulating_column(feature)
        if column is None:
            return Source(feature.index, lower_ops(feature.ops, breakpoints), feature.projection)
        tables = _tabulate_feature(column, feature)
        if column.is_categorical and np.array_equal(tables[0], tables[1], equal_nan=True):
            return Source(feature.index, (Apply(_build_code_table(tables[-1])),))
        return Source(feature.index, (self._build_level_table(feature, column, tables),))

    def lower_weighted_sums(self, features: Sequence[Feature], weights: Array) -> tuple[list[Source], Array]:
        """Return sources and (outputs, sources) weights whose product is that of `weights` and `features`.

        The terms of a one-hot encoded column are added up in advance, into one look-up for each output.
        """
        indices_by_column: dict[InputColumn | None, list[int]] = defaultdict(list)
        for index, feature in enumerate(features):
            column = self.get_tabulating_column(feature)
            indices_by_column[column if column and column.is_categorical else None].append(index)
        sources: list[Source] = []
        blocks = []
        for column, indices in indices_by_column.items():
            group, sums = [features[index] for index in indices], None
            if column is not None and len(indices) > max(len(weights), _MAX_SEPARATE_TERMS):
                sums = _sum_tables(column, group, weights[:, indices])
            if column is None or sums is None:
                sources += map(self.lower_feature, group)
                blocks.append(weights[:, indices])
            else:
                sources += [Source(column.index, (Apply(_build_code_table(table)),)) for table in sums]
                blocks.append(np.eye(len(weights)))
        return sources, np.hstack(blocks)

    def _build_level_table(self, feature: Feature, column: InputColumn, tables: list[Array]) -> Apply:
        """Build a step function of the column's code or number, with a table for each precision."""
        typed = {op.types for op in feature.ops[len(feature.encoding_prefix) :] if hasattr(op, "types")}
        typed = {types for types in typed if get_dtype_column_groups(types)}
        if np.array_equal(tables[0], tables[1], equal_nan=True):
            typed, tables = {FLOAT64}, tables[-1:]
        require(
            len({repr(get_dtype_column_groups(types)) for types in typed}) == 1,
            f"the encoding of column {column.label!r} goes through steps whose precision depends on the "
            "dtypes of different columns. Leave its encoder's dtype as float64 and fit again. "
            + ACCELERATE_HINT,
        )
        if column.is_categorical:
            pairs = [(np.arange(len(column.levels), dtype=np.float64), table) for table in tables]
        else:
            indices = [i for i, level in enumerate(column.levels) if not isinstance(level, str)]
            keys = np.array([column.levels[i] for i in indices], np.float64)
            steps = [build_exact_match(keys, table[[*indices, UNSEEN, MISSING]]) for table in tables]
            pairs = [(step.edges, step.values) for step in steps]
        return Apply(build_piecewise(*pairs), typed.pop())

    def build(self, sources: Sequence[Source], precision: Precision) -> Schema:
        slots = self._emit_sources(sources)
        categorical = [self._column_slots[i] for i, column in self.columns.items() if column.is_categorical]
        program = self._graph.extract_program(slots + categorical)
        outputs = program.outputs[: len(slots)]
        is_selection = not program.steps and set(categorical) <= set(slots)
        features_by_range = defaultdict(list)
        for feature, source in enumerate(sources):
            for limits in source.missing:
                features_by_range[limits].append(feature)
        inputs = tuple(program.inputs[i] for i in outputs) if is_selection else program.inputs
        return Schema(
            tuple(column.column for column in self.columns.values()),
            precision,
            sources=None if inputs == tuple(range(len(self.columns))) else inputs,
            steps=program.steps,
            selected=None if is_selection else outputs,
            missing=tuple(
                MissingRange(tuple(indices), *limits) for limits, indices in features_by_range.items()
            ),
        )

    def _emit_sources(self, sources: Sequence[Source]) -> list[int]:
        slots = [
            self._column_slots[source.origin]
            if source.projection is None
            else self._emit_projection(source.projection)[source.origin]
            for source in sources
        ]
        return self._emit_chains(slots, [source.ops for source in sources])

    def _emit_projection(self, projection: Projection) -> Slots:
        if projection not in self._projection_slots:
            step = projection.step
            if isinstance(step, Linear) and projection.is_approximate:
                sources, weights = self.lower_weighted_sums(projection.inputs, step.weights)
                step = Linear(tuple(range(len(sources))), weights, step.bias)
            else:
                sources = [self.lower_feature(feature) for feature in projection.inputs]
            self._projection_slots[projection] = self._add_step(
                step, self._emit_sources(sources), projection.types
            )
        return self._projection_slots[projection]

    def _emit_chains(self, slots: list[int], chains: Sequence[Sequence[Primitive]]) -> list[int]:
        """Apply `chains[i]` to `slots[i]`. Arithmetic of one kind and at the same depth shares a step."""
        for depth in range(max(map(len, chains), default=0)):
            groups: dict[tuple[Any, ...], dict[int, Arithmetic]] = defaultdict(dict)
            for index, chain in enumerate(chains):
                match chain[depth] if depth < len(chain) else None:
                    case Arithmetic() as op:
                        groups[op.operation, op.types, op.rounds_operand, op.reciprocal is None][index] = op
                    case Apply(step, types):
                        slots[index] = self._add_step(step, [slots[index]], types)[0]
                    case Sum(branches, types):
                        terms = self._emit_chains([slots[index]] * len(branches), branches)
                        step = Linear(tuple(terms), np.ones((1, len(terms))), np.zeros(1))
                        slots[index] = self._add_step(step, terms, types)[0]
            for (operation, types, rounds_operands, _), group in groups.items():
                operands = tuple(op.operand for op in group.values() if op.operand is not None)
                reciprocals = tuple(op.reciprocal for op in group.values() if op.reciprocal is not None)
                inputs = tuple(slots[index] for index in group)
                step = Step(operation, inputs, operands, (), rounds_operands, reciprocals)
                for index, slot in zip(group, self._add_step(step, inputs, types), strict=True):
                    slots[index] = slot
        return slots

    def _add_step(self, step: Any, inputs: Sequence[int], types: Types) -> Slots:
        # The slots of the graph's inputs are also the indices of the schema's columns.
        typed_by = tuple(
            tuple(self._column_slots[i] for i in group) for group in get_dtype_column_groups(types)
        )
        precision = np.dtype(resolve_dtype(types, np.float64)).name
        changes = {"features": tuple(inputs), "targets": (), "typed_by": typed_by, "precision": precision}
        return self._graph.add_step(replace(step, **changes))


def _tabulate_feature(column: InputColumn, feature: Feature) -> list[Array]:
    """Return the table of `feature` in each of `PRECISIONS`, with an arbitrary value for rejected cases."""
    tables, is_possible = [column.tabulate(feature, dtype) for dtype in PRECISIONS], column.is_possible
    return [np.where(is_possible, table, table[is_possible.argmax()]) for table in tables]


def _sum_tables(column: InputColumn, features: Sequence[Feature], weights: Array) -> Array | None:
    """Return the (outputs, cases) weighted sums of `features`; None if one has NaN or depends on dtypes."""
    sums = np.zeros((len(weights), len(column.is_possible)))
    for feature, feature_weights in zip(features, weights.T, strict=True):
        narrow, table = _tabulate_feature(column, feature)
        if not np.array_equal(narrow, table):
            return None
        cases = np.flatnonzero(table)
        sums[:, cases] += np.outer(feature_weights, table[cases])
    return sums


def _build_code_table(table: Array) -> Any:
    """Build the step from a category code to its entry in `table`, which ends with UNSEEN and MISSING."""
    codes = np.arange(len(table) - 2, dtype=np.float64)
    step = build_piecewise((codes, table))
    return step if len(step.edges) <= _MAX_CODE_EDGES else Lookup((0,), codes, table[:, None])
