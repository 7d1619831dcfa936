"""Rewrites a model that reads transformed features so that it reads the input columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ede_adapters.sklearn.pipeline.breakpoints import find_preimages
from ede_adapters.sklearn.pipeline.columns import MISSING, UNSEEN, InputColumn
from ede_adapters.sklearn.pipeline.features import Feature
from ede_adapters.sklearn.pipeline.operations import PRECISIONS
from ede_adapters.sklearn.pipeline.schema_builder import Ranges, SchemaBuilder, Source
from ede_core import Array, Column, MissingRange, Schema, Trees, encode_matrix

# Splits on an encoded feature become category splits, which need no step, unless it has more distinct
# values than this. Beyond that, one look-up and numeric splits are smaller and faster.
MAX_VALUES_FOR_CATEGORY_SPLITS = 16


def fold_features(
    models: Sequence[tuple[Any, Sequence[Feature]]],
    dropped: Sequence[Feature],
    names: Mapping[int, str | None],
) -> Iterator[Any]:
    """Yield each (sequence, features) of `models` under a schema that computes its features from columns.

    dropped: features that the pipeline computes and then discards.
    names: the name of each input column, by index.
    """
    breakpoints = _pool_breakpoints(models)
    for sequence, features in models:
        builder, ranges = SchemaBuilder(features, dropped, names), _get_missing_ranges(sequence.schema)
        if _is_linear_model(sequence):
            yield _fold_into_linear_model(sequence, features, builder)
        elif isinstance(sequence, Trees):
            yield _fold_into_trees(sequence, features, builder, breakpoints)
        else:
            sources = [
                builder.lower_feature(f)._replace(missing=r) for f, r in zip(features, ranges, strict=True)
            ]
            yield replace(sequence, schema=builder.build(sources, sequence.schema.precision))


def _pool_breakpoints(models: Sequence[tuple[Any, Sequence[Feature]]]) -> dict[Feature, Array]:
    """Return the values that any tree compares each function's result with, so that members share a table."""
    pooled: dict[Feature, Array] = {}
    for trees, features in models:
        if not isinstance(trees, Trees):
            continue
        ranges, splits_by_feature = _get_missing_ranges(trees.schema), dict(_group_indices(trees.feature))
        for index, feature in enumerate(features):
            if not feature.has_function:
                continue
            limits = [limit for low, high in ranges[index] for limit in (np.nextafter(low, -np.inf), high)]
            values = np.union1d(trees.threshold[splits_by_feature.get(index, [])], limits)
            if trees.schema.precision == "float32":
                values = find_preimages(lambda x: x.astype(np.float32), values, np.float64)
            pooled[feature] = np.union1d(pooled.get(feature, []), values)
    return pooled


def _is_linear_model(sequence: Any) -> bool:
    """Whether `sequence` is only weighted sums of its features, with no rounding or missing ranges."""
    is_linear = (
        isinstance(sequence, Trees) and sequence.linear_leaves is not None and not len(sequence.feature)
    )
    return is_linear and sequence.schema.precision == "float64" and not sequence.schema.missing


def _fold_into_linear_model(trees: Trees, features: Sequence[Feature], builder: SchemaBuilder) -> Trees:
    leaves = trees.linear_leaves
    assert leaves is not None
    weights = np.zeros((trees.n_stages, len(features)))
    stages = np.repeat(np.arange(trees.n_stages), np.diff(leaves.term_starts))
    np.add.at(weights, (stages, leaves.features), leaves.coefficients)
    sources, weights = builder.lower_weighted_sums(features, weights)
    leaves = replace(
        leaves,
        term_starts=np.append(0, np.count_nonzero(weights, axis=1).cumsum()).astype(np.int64),
        features=weights.nonzero()[1].astype(np.int32),
        coefficients=weights[weights.nonzero()],
    )
    return replace(trees, schema=builder.build(sources, "float64"), linear_leaves=leaves)


def _fold_into_trees(
    trees: Trees, features: Sequence[Feature], builder: SchemaBuilder, breakpoints: Mapping[Feature, Array]
) -> Trees:
    ranges = _get_missing_ranges(trees.schema)
    linear_features = set(() if trees.linear_leaves is None else trees.linear_leaves.features.tolist())
    splits_by_feature = dict(_group_indices(trees.feature))
    arrays = {name: getattr(trees, name).copy() for name in ("threshold", "missing_left", "children")}
    code_set = trees.code_set.copy()
    sets = [tuple(trees.set_codes[start:stop].tolist()) for start, stop in pairwise(trees.set_starts)]

    sources: dict[Source, int] = {}
    new_indices = np.zeros(len(features), np.int32)
    for index, feature in enumerate(features):
        splits = splits_by_feature.get(index, np.empty(0, np.intp))
        column, outcomes = builder.get_tabulating_column(feature), None
        if column is not None and column.is_categorical and index not in linear_features:
            outcomes = _evaluate_splits(trees, splits, column, feature, ranges[index])
        if column is None or outcomes is None:
            reads_value = index in linear_features or (trees.code_set[splits] >= 0).any()
            source = builder.lower_feature(feature, None if reads_value else breakpoints.get(feature))
            source = source._replace(missing=ranges[index])
        else:
            source = Source(column.index)
            for group, goes_left in outcomes:
                codes, missing_left, is_swapped = _build_category_split(column, goes_left)
                arrays["threshold"][group], arrays["missing_left"][group] = 0.0, missing_left
                code_set[group] = len(sets)
                sets.append(codes)
                if is_swapped:
                    arrays["children"][group] = trees.children[group, ::-1]
        new_indices[index] = sources.setdefault(source, len(sources))

    distinct_sets: dict[tuple[int, ...], int] = {}
    for old_index, group in _group_indices(code_set.copy()):
        if old_index >= 0:
            code_set[group] = distinct_sets.setdefault(sets[old_index], len(distinct_sets))
    return replace(
        trees.remap_features(builder.build(list(sources), trees.schema.precision), new_indices),
        code_set=code_set,
        set_starts=np.cumsum([0, *map(len, distinct_sets)], dtype=np.int64),
        set_codes=np.array([code for codes in distinct_sets for code in codes], np.int32),
        **arrays,
    )


def _group_indices(keys: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct key, with the indices at which it occurs."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


def _get_missing_ranges(schema: Schema) -> list[Ranges]:
    ranges: list[Ranges] = [()] * schema.n_features
    for rule in schema.missing:
        for feature in rule.features:
            ranges[feature] += ((rule.low, rule.high),)
    return ranges


def _evaluate_splits(
    trees: Trees, splits: Array, column: InputColumn, feature: Feature, ranges: Ranges
) -> list[tuple[Array, Array]] | None:
    """Group the equivalent `splits` of an encoded feature, each with the mask of the cases that go left.

    Returns None if the feature should be computed instead: it has many values, or a mask depends on dtypes.
    """
    rules = tuple(MissingRange((0,), *limits) for limits in ranges)
    rounding = Schema((Column(),), trees.schema.precision, missing=rules)
    tables = np.column_stack([column.tabulate(feature, dtype) for dtype in PRECISIONS])
    narrow, wide = encode_matrix(rounding, tables.reshape(-1, 1)).reshape(-1, 2).T
    is_numeric = trees.code_set[splits] < 0
    if len(np.unique(wide)) > MAX_VALUES_FOR_CATEGORY_SPLITS and is_numeric.any():
        return None

    # Thresholds between the same two values are equivalent.
    rank = np.searchsorted(np.unique([wide, narrow]), trees.threshold[splits], "right")
    condition = np.where(is_numeric, rank, -1 - trees.code_set[splits].astype(np.int64))
    outcomes = []
    for _, group in _group_indices(2 * condition + trees.missing_left[splits]):
        split = np.full(len(wide), splits[group[0]])
        goes_left = trees.goes_left(split, wide.astype(np.float64))
        if (goes_left != trees.goes_left(split, narrow.astype(np.float64))).any():
            return None
        outcomes.append((splits[group], goes_left))
    return outcomes


def _build_category_split(column: InputColumn, goes_left: Array) -> tuple[tuple[int, ...], bool, bool]:
    """Return the left codes, `missing_left`, and whether the children are swapped to make the set smaller."""
    by_code = goes_left[: UNSEEN if column.column.unseen == "error" else MISSING]
    is_swapped = bool(2 * by_code.sum() > len(by_code))
    codes = tuple(np.flatnonzero(by_code != is_swapped).tolist())
    return codes, bool(goes_left[MISSING] != is_swapped), is_swapped
