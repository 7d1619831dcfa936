"""Converts LightGBM's trees and split rules to `Trees`."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ede_adapters.lightgbm.parser import ModelText
from ede_core import Array, Column, Head, LinearLeaf, MissingRange, Schema, TreeBuilder, Trees, require

ZERO_THRESHOLD = float(np.float32(1e-35))
"""LightGBM's kZeroThreshold: values with an absolute value up to this are read as zero."""

_NO_MISSING, _ZERO_MISSING, _NAN_MISSING = range(3)


class _Splits(NamedTuple):
    """Split attributes, concatenated over all trees."""

    feature: Array
    threshold: Array
    missing_left: Array
    zero_left: Array  # whether 0.0 goes left when it is not treated as missing
    zero_is_missing: Array
    categories: dict[int, list[int]]


def read_trees(text: ModelText, columns: tuple[Column, ...], head: Head) -> Trees:
    leaves_per_tree = text.get_tree_field("num_leaves", np.int32).astype(np.int64)
    require((leaves_per_tree > 0).all(), "a tree has no leaves")
    splits_per_tree = leaves_per_tree - 1
    values = text.get_tree_field("leaf_value", np.float64, leaves_per_tree)
    splits = _read_splits(text, splits_per_tree)
    require(((splits.feature >= 0) & (splits.feature < len(columns))).all(), "split_feature is out of range")
    linear_leaves = _read_linear_leaves(text, leaves_per_tree, len(columns))
    linear_columns = {column for leaves in linear_leaves for leaf in leaves.values() for column in leaf[1]}
    schema, feature = _build_schema(splits, columns, linear_columns)
    left, right = (_read_children(text, side, splits_per_tree) for side in ("left_child", "right_child"))
    split_covers = _read_row_counts(text, "internal_count", splits_per_tree)
    leaf_covers = _read_row_counts(text, "leaf_count", leaves_per_tree)
    leaf_covers[np.repeat(leaves_per_tree == 1, leaves_per_tree)] = 1  # LightGBM stores 0 or nothing
    counts = _read_training_counts(text, leaves_per_tree)

    # Within a tree, the splits come first and the leaves after them.
    sizes = splits_per_tree + leaves_per_tree
    starts = np.cumsum(sizes) - sizes
    is_split = np.arange(sizes.sum()) < np.repeat(starts + splits_per_tree, sizes)
    split_fields = {"left": left, "right": right, "feature": feature, "threshold": splits.threshold}
    nodes = {key: _scatter_values(array, is_split) for key, array in split_fields.items()}
    nodes["missing_left"] = _scatter_values(splits.missing_left, is_split)
    nodes["value"], nodes["count"] = _scatter_values(values, ~is_split), _scatter_values(counts, ~is_split)
    nodes["cover"] = _scatter_values(leaf_covers, ~is_split)
    nodes["cover"][is_split] = split_covers

    # LightGBM truncates category values towards zero, so every value in (-1, 0] is code 0.
    builder = TreeBuilder(schema, head, lowest_code=float(np.nextafter(-1, 0)))
    first_split = 0
    for index, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
        tree_splits = range(first_split, first_split + size // 2)
        builder.add_tree(
            **{key: array[start : start + size] for key, array in nodes.items()},
            categories={
                split - first_split: splits.categories[split]
                for split in tree_splits
                if split in splits.categories
            },
            output=index % head.n_outputs,
            linear=linear_leaves[index],
        )
        first_split = tree_splits.stop
    trees = builder.build()
    require(len(trees.leaf_values) == len(values), "a leaf is unreachable")
    return trees


def _scatter_values(values: Array, mask: Array) -> Array:
    scattered = np.full(len(mask), -1, values.dtype)
    scattered[mask] = values
    return scattered


def _read_children(text: ModelText, side: str, splits_per_tree: Array) -> Array:
    child = text.get_tree_field(side, np.int32, splits_per_tree)
    split_counts = np.repeat(splits_per_tree, splits_per_tree)
    require((child < split_counts).all(), f"{side} is out of range")
    return np.where(child < 0, split_counts + ~child, child)


def _read_splits(text: ModelText, splits_per_tree: Array) -> _Splits:
    threshold = text.get_tree_field("threshold", np.float64, splits_per_tree)
    decision_type = text.get_tree_field("decision_type", np.int32, splits_per_tree)
    is_category, default_left, missing = (decision_type & 1) > 0, (decision_type & 2) > 0, decision_type >> 2
    require(
        ((missing >= _NO_MISSING) & (missing <= _NAN_MISSING)).all(),
        "decision_type has an unknown missing type",
    )

    split_trees = np.repeat(np.arange(len(splits_per_tree)), splits_per_tree)
    categories = _read_categories(text, split_trees, is_category, threshold)
    zero_left = threshold >= 0
    zero_left[is_category] = [codes[:1] == [0] for codes in categories.values()]
    # Values within ZERO_THRESHOLD follow zero, so a threshold inside that interval moves to its boundary.
    is_near_zero = (threshold >= -ZERO_THRESHOLD) & (threshold < ZERO_THRESHOLD)
    return _Splits(
        feature=text.get_tree_field("split_feature", np.int32, splits_per_tree),
        threshold=np.where(
            is_near_zero, np.where(zero_left, ZERO_THRESHOLD, np.nextafter(-ZERO_THRESHOLD, -1)), threshold
        ),
        missing_left=~is_category & np.where(missing == _NO_MISSING, zero_left, default_left),
        zero_left=zero_left,
        zero_is_missing=~is_category & (missing == _ZERO_MISSING),
        categories=categories,
    )


def _read_categories(
    text: ModelText, tree: Array, is_category: Array, threshold: Array
) -> dict[int, list[int]]:
    """Return the codes that go left at each categorical split, whose threshold is a bitset index."""
    bitset_counts = text.get_tree_field("num_cat", np.int32).astype(np.int64)
    require((bitset_counts >= 0).all(), "num_cat is negative")
    boundary_counts = bitset_counts + (bitset_counts > 0)
    boundaries = np.split(
        text.get_tree_field("cat_boundaries", np.int32, boundary_counts), np.cumsum(boundary_counts)[:-1]
    )
    word_counts = np.array([offsets[-1] if len(offsets) else 0 for offsets in boundaries], np.int64)
    words = text.get_tree_field("cat_threshold", np.uint32, word_counts).astype("<u4")
    first_word = np.cumsum(word_counts) - word_counts
    require(
        all(
            offsets[0] == 0 and (offsets[1:] >= offsets[:-1]).all() for offsets in boundaries if len(offsets)
        ),
        "cat_boundaries is not a non-decreasing sequence from 0",
    )
    splits = np.flatnonzero(is_category)
    tree_indices, bitset_indices = tree[splits], threshold[splits]
    is_valid = (bitset_indices >= 0) & (bitset_indices < bitset_counts[tree_indices])
    require((is_valid & (bitset_indices % 1 == 0)).all(), "a split's category bitset index is out of range")
    require(
        len(np.unique(np.cumsum(bitset_counts)[tree_indices] - bitset_indices)) == len(splits),
        "two splits share a category bitset",
    )
    categories = {}
    for split, index, bitset_index in zip(
        splits.tolist(), tree_indices, bitset_indices.astype(int), strict=True
    ):
        start, stop = first_word[index] + boundaries[index][bitset_index : bitset_index + 2]
        bits = np.unpackbits(words[start:stop].view(np.uint8), bitorder="little")
        categories[split] = bits.nonzero()[0].tolist()
    return categories


def _read_linear_leaves(
    text: ModelText, leaves_per_tree: Array, column_count: int
) -> list[dict[int, LinearLeaf]]:
    """Return each tree's linear leaves by node index. A tree with constant leaves has none."""
    linear_counts = leaves_per_tree * [tree.get("is_linear") == "1" for tree in text.trees]
    constants = text.get_tree_field("leaf_const", np.float64, linear_counts).tolist()
    term_counts = text.get_tree_field("num_features", np.uint32, linear_counts)
    term_starts, leaf_starts = (
        np.append(0, term_counts.cumsum(dtype=np.int64)),
        np.append(0, linear_counts.cumsum()),
    )
    terms_per_tree = np.diff(term_starts[leaf_starts])
    features = text.get_tree_field("leaf_features", np.int32, terms_per_tree).tolist()
    coefficients = text.get_tree_field("leaf_coeff", np.float64, terms_per_tree).tolist()
    require(all(0 <= feature < column_count for feature in features), "leaf_features is out of range")
    leaves = [
        (constant, features[start:stop], coefficients[start:stop])
        for constant, (start, stop) in zip(constants, pairwise(term_starts.tolist()), strict=True)
    ]
    # A tree's leaves follow its splits, of which it has one fewer.
    return [
        dict(enumerate(leaves[start:stop], stop - start - 1))
        for start, stop in pairwise(leaf_starts.tolist())
    ]


def _build_schema(
    splits: _Splits, columns: tuple[Column, ...], linear_columns: set[int]
) -> tuple[Schema, Array]:
    """Return a schema that maps zero to NaN where a split needs it, and each split's feature index."""
    differs = splits.missing_left != splits.zero_left
    needs_nan = differs & splits.zero_is_missing
    # Linear leaves, and splits trained with another zero_as_missing, also need the unmapped column.
    unmapped_columns = np.array([*splits.feature[differs & ~needs_nan], *linear_columns], np.int32)
    duplicated_columns = np.intersect1d(splits.feature[needs_nan], unmapped_columns)
    reads_duplicate = needs_nan & np.isin(splits.feature, duplicated_columns)
    feature = np.where(
        reads_duplicate, len(columns) + np.searchsorted(duplicated_columns, splits.feature), splits.feature
    )
    nan_features = tuple(np.unique(feature[needs_nan]).tolist())
    schema = Schema(
        columns,
        sources=(*range(len(columns)), *duplicated_columns.tolist()) if len(duplicated_columns) else None,
        missing=(MissingRange(nan_features, -ZERO_THRESHOLD, ZERO_THRESHOLD),) if nan_features else (),
        integer_arrays="float32",
        arrays_hold_codes=True,
        arrow_holds_codes=any(column.levels for column in columns),
    )
    return schema, feature


def _read_row_counts(text: ModelText, key: str, nodes_per_tree: Array) -> Array:
    """Return field `key` of all trees as float64, with NaN for the nodes of a tree that omits it."""
    has_counts = np.array([bool(tree.get(key)) for tree in text.trees])
    counts = np.full(nodes_per_tree.sum(), np.nan)
    counts[np.repeat(has_counts, nodes_per_tree)] = text.get_tree_field(
        key, np.uint32, nodes_per_tree * has_counts
    )
    return counts


def _read_training_counts(text: ModelText, leaves_per_tree: Array) -> Array:
    """Return each leaf's training row count, or NaN if the trees were not all grown on the same rows."""
    params = text.parameters
    fractions = {params.get(f"{prefix}bagging_fraction", "1") for prefix in ("", "pos_", "neg_")}
    is_bagged = params.get("bagging_freq") != "0" and fractions != {"1"}
    is_goss = "goss" in (params.get("boosting"), params.get("data_sample_strategy"))
    # Older versions leave the count of a tree with one leaf empty.
    counts = np.nan_to_num(_read_row_counts(text, "leaf_count", leaves_per_tree))
    totals = np.unique(
        np.add.reduceat(counts, np.cumsum(leaves_per_tree) - leaves_per_tree)[leaves_per_tree > 1]
    )
    is_exact = params and not is_bagged and not is_goss and len(totals) == 1 and totals[0] > 0
    return counts if is_exact else np.full(len(counts), np.nan)
