"""Merges the schemas of several models into one that computes the features of all of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ede_core.arrays import Array, Precision
from ede_core.errors import require
from ede_core.schema import NULL_IS_MISSING, NULL_IS_REFUSED, Column, MissingRange, Schema
from ede_core.step_graph import StepGraph
from ede_core.steps import Lookup


class MergedSchema(NamedTuple):
    """feature_indices: for each original schema, the index in `schema` of each of its features."""

    schema: Schema
    feature_indices: tuple[Array, ...]


def merge_schemas(schemas: Sequence[Schema]) -> MergedSchema:
    """Match columns by name, or by index if a schema has no names. Equal features are computed once."""
    if all(schema == schemas[0] for schema in schemas):
        return MergedSchema(schemas[0], (np.arange(schemas[0].n_features),) * len(schemas))
    schemas = _restore_spaces(schemas)
    names, column_indices = _align_columns(schemas)
    readers: list[list[tuple[Schema, Column]]] = [[] for _ in names]
    for schema, indices in zip(schemas, column_indices, strict=True):
        for index in sorted(set(schema.source_columns)):
            readers[indices[index]].append((schema, schema.columns[index]))
    columns = [
        _merge_columns(name, [c for _, c in pairs]) for name, pairs in zip(names, readers, strict=True)
    ]

    graph = StepGraph()
    inputs = graph.add_inputs(len(columns))
    precision: Precision = "float32" if all(s.precision == "float32" for s in schemas) else "float64"
    features: dict[tuple[int, tuple[tuple[float, float], ...]], int] = {}
    feature_indices = []
    for schema, indices in zip(schemas, column_indices, strict=True):
        sources = [
            _add_recoding_step(graph, inputs[indices[i]], columns[indices[i]], schema.columns[i])
            for i in schema.source_columns
        ]
        slots = graph.inline_steps((_reindex_columns(step, indices) for step in schema.steps), sources)
        slots = tuple(slots[slot] for slot in schema.feature_slots)
        if schema.precision != precision:
            slots = graph.apply("copy", slots, precision="float32")
        ranges: list[tuple[tuple[float, float], ...]] = [()] * len(slots)
        for rule in schema.missing:
            for feature in rule.features:
                ranges[feature] += ((rule.low, rule.high),)
        keys = zip(slots, ranges, strict=True)
        feature_indices.append(np.array([features.setdefault(key, len(features)) for key in keys]))

    program = graph.extract_program([slot for slot, _ in features])
    missing: dict[tuple[float, float], list[int]] = {}
    for (_, feature_ranges), feature in features.items():
        for bounds in feature_ranges:
            missing.setdefault(bounds, []).append(feature)
    sources_or_features = (
        program.inputs if program.steps else tuple(program.inputs[s] for s in program.outputs)
    )
    holds_codes, requires_names = _merge_array_rules(columns, readers)
    training_names = _find_training_names(schemas)
    merged = Schema(
        tuple(columns),
        precision,
        sources=None if sources_or_features == inputs else sources_or_features,
        steps=program.steps,
        selected=program.outputs if program.steps else None,
        missing=tuple(MissingRange(tuple(members), *bounds) for bounds, members in missing.items()),
        integer_arrays="float32" if all(map(_rounds_integers, schemas)) else "float64",
        arrays_hold_codes=holds_codes,
        absent=schemas[0].absent if len({schema.absent for schema in schemas}) == 1 else "error",
        requires_names=requires_names or any(schema.requires_names for schema in schemas),
        arrow_holds_codes=any(schema.arrow_holds_codes for schema in schemas),
        training_names=training_names if len(training_names) > len(names) else (),
    )
    return MergedSchema(merged, tuple(feature_indices))


def _restore_spaces(schemas: Sequence[Schema]) -> list[Schema]:
    """LightGBM stores "a b" as "a_b". Rename such a column if another schema has the original name."""
    names = {name for schema in schemas for name in schema.training_names or schema.names or ()}
    originals = {name.replace(" ", "_"): name for name in sorted(names) if " " in name}
    for schema in schemas:
        member_names = set(schema.training_names or schema.names or ())
        originals = {new: old for new, old in originals.items() if not {new, old} <= member_names}
    return [
        replace(
            schema, columns=tuple(replace(c, name=originals.get(str(c.name), c.name)) for c in schema.columns)
        )
        if not (schema.training_names or originals.keys().isdisjoint(schema.names or ()))
        else schema
        for schema in schemas
    ]


def _align_columns(schemas: Sequence[Schema]) -> tuple[Sequence[str | None], list[Sequence[int]]]:
    """The merged column names, and each schema's columns as indices among them."""
    widest_first = sorted(schemas, key=lambda schema: -len(schema.columns))
    names = list(dict.fromkeys(name for schema in widest_first for name in schema.names or ()))
    names = [name for name in _find_training_names(schemas) if name in names] or names
    index_of = {name: index for index, name in enumerate(names)}
    column_count = len(names) or len(schemas[0].columns)
    for schema in schemas:
        require(
            schema.names is not None or len(schema.columns) == column_count,
            f"a member takes {len(schema.columns)} unnamed columns, but the others take {column_count}. "
            "Fit every member on the same columns, or on tables with column names.",
        )
    indices = [[index_of[name] for name in s.names] if s.names else range(column_count) for s in schemas]
    return names or [None] * column_count, list(indices)


def _find_training_names(schemas: Sequence[Schema]) -> tuple[str, ...]:
    """The `training_names` of a schema, if they include the columns of all the others."""
    names = {name for schema in schemas for name in schema.names or ()}
    return next((s.training_names for s in schemas if names.issubset(s.training_names)), ())


def _merge_columns(name: str | None, columns: Sequence[Column]) -> Column:
    """A column that accepts a value only if every one of `columns` does."""
    if not columns:
        return Column(name)
    merged = _merge_encodings(name, columns)
    if not any(column.null_codes for column in columns):
        return merged
    return replace(merged, null_codes=tuple(_merge_null_code(merged, columns, kind) for kind in range(3)))


def _merge_encodings(name: str | None, columns: Sequence[Column]) -> Column:
    merged = replace(
        columns[0],
        name=name,
        null_codes=(),
        allow_missing=all(column.allow_missing for column in columns),
        allow_infinite=all(column.allow_infinite for column in columns),
        refused_dtypes=tuple(sorted({dtype for column in columns for dtype in column.refused_dtypes})),
        narrow_floats=columns[0].narrow_floats if len({c.narrow_floats for c in columns}) == 1 else "refused",
    )
    has_same_encoding = all(_has_same_encoding(column, merged) for column in columns)
    level_types = {column.level_type for column in columns}
    require(
        len(level_types) == 1 or level_types == {"plain", "hashed"},
        f"the categories of column {name!r} differ in type between members. Fit them on the same table.",
    )
    if has_same_encoding:
        return merged
    if any(column.levels is None for column in columns):
        require(
            not any(column.is_text or column.level_type == "hashed" for column in columns),
            f"column {name!r} holds text for one member and numbers for another. Fit them on the same table.",
        )
        return replace(merged, levels=None, unseen="missing")
    strict = [column for column in columns if column.unseen == "error"]
    if "hashed" in level_types:
        return _merge_hashed_columns(merged, columns, strict)
    levels = dict.fromkeys(level for column in columns for level in column.codes)
    accepted = tuple(level for level in levels if all(level in column.codes for column in strict))
    return replace(merged, levels=accepted, unseen="error" if strict else "other")


def _merge_hashed_columns(merged: Column, columns: Sequence[Column], strict: Sequence[Column]) -> Column:
    """Identify the levels of all `columns` by their hashes. A plain column's level is kept as the name."""
    levels: dict[int, Any] = {}
    for column in sorted(columns, key=lambda column: column.level_type == "plain"):
        hashed = replace(column, level_type="hashed")  # validates the levels
        levels |= dict(zip(hashed.hash_codes, hashed.codes, strict=True))
    accepted = tuple(level for key, level in levels.items() if all(key in c.hash_codes for c in strict))
    return replace(merged, levels=accepted, unseen="error" if strict else "other", level_type="hashed")


def _merge_null_code(merged: Column, columns: Sequence[Column], kind: int) -> int:
    """The code in `merged` that gives each of `columns` its own code for this kind of null, or a refusal."""
    codes = [column.null_codes[kind] if column.null_codes else NULL_IS_MISSING for column in columns]
    if len(set(codes)) == 1 and (codes[0] < 0 or all(_has_same_encoding(c, merged) for c in columns)):
        return codes[0]
    is_unseen = all(
        column.levels is not None
        and (column.unseen, code) in (("other", len(column.levels)), ("missing", NULL_IS_MISSING))
        for column, code in zip(columns, codes, strict=True)
    )
    return len(merged.codes) if is_unseen and merged.unseen == "other" else NULL_IS_REFUSED


def _has_same_encoding(first: Column, second: Column) -> bool:
    return first.levels == second.levels and (first.levels is None or first.unseen == second.unseen)


def _add_recoding_step(graph: StepGraph, slot: int, merged: Column, column: Column) -> int:
    """Add a step, if one is needed, from the merged column's value or code to the member's own code."""
    if column.levels is None or _has_same_encoding(column, merged):
        return slot
    unseen = len(column.levels) if column.unseen == "other" else np.nan
    if merged.levels is None:
        codes = dict(sorted((float(level), float(code)) for level, code in column.codes.items()))
    elif merged.level_type == "hashed":
        codes = {float(code): column.hash_codes.get(key, unseen) for key, code in merged.hash_codes.items()}
    else:
        codes = {float(code): column.codes.get(level, unseen) for level, code in merged.codes.items()}
    table = np.array([*codes.values(), unseen, np.nan], np.float64)[:, None]
    return graph.add_step(Lookup((slot,), np.array(list(codes), np.float64), table))[0]


def _reindex_columns(step: Any, indices: Sequence[int]) -> Any:
    return replace(step, typed_by=tuple(tuple(indices[i] for i in group) for group in step.typed_by))


def _merge_array_rules(
    columns: Sequence[Column], readers: Sequence[Sequence[tuple[Schema, Column]]]
) -> tuple[bool, bool]:
    """Whether arrays hold codes for all members, and whether members disagree on what a number means."""
    pairs = [
        (schema.arrays_hold_codes, member_column, merged)
        for merged, column_readers in zip(columns, readers, strict=True)
        for schema, member_column in column_readers
        if member_column.levels is not None
    ]
    if all(
        holds_codes and member_column.levels == merged.levels for holds_codes, member_column, merged in pairs
    ):
        return any(schema.arrays_hold_codes for group in readers for schema, _ in group), False
    # Numbers are refused in a text column, so only numeric levels can be misread.
    return False, any(holds_codes and not member_column.is_text for holds_codes, member_column, _ in pairs)


def _rounds_integers(schema: Schema) -> bool:
    return schema.integer_arrays == "float32" or (schema.precision == "float32" and not schema.steps)
