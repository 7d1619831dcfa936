"""Lists the distinct split conditions of each tree group.

A bitvector is one register with a bit per row of a tile. `Workspace.bitvectors` holds a full one, an empty
one, a spare one, the conjunctions of the current segment (see `matches.py`), and the group's conditions.
"""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.trees import Trees
from ede_engine.layout.binned_features import (
    CATEGORY_BIN_COUNT,
    CategoryBins,
    NumericBins,
    count_remaining_in_groups,
    index_within_groups,
)
from ede_engine.layout.kernel_structs import TREE_GROUP
from ede_engine.layout.leaf_indices import MAX_SHALLOW_LEAVES
from ede_engine.simd.codegen import LANES

SEGMENT_SPLIT_COUNT = 512
"""A segment ends with the tree that reaches this many splits, so that its conjunctions stay in L1 cache."""
EMPTY_BITVECTOR, _SPARE_BITVECTOR, FIRST_CONJUNCTION_BITVECTOR = 1, 2, 4
FIRST_CONDITION_BITVECTOR = FIRST_CONJUNCTION_BITVECTOR + SEGMENT_SPLIT_COUNT + MAX_SHALLOW_LEAVES
BITVECTOR_UNIT = 8
"""Bitvectors are addressed by uint16 offsets in units of this many bytes."""
_MAX_CONDITIONS = 7000
"""The number of condition bitvectors that fit in the L2 cache, and whose offsets fit in uint16."""

NUMERIC_CONDITION = np.dtype(
    [("binned_feature", np.uint32), ("bin", np.uint32), ("remaining_count", np.uint32)]
)


class TopSplits(NamedTuple):
    """The splits evaluated for every row, ordered by the plan's trees and then by leaf index.

    `tree_index` is each split's tree in that order. `numeric_bins` and `category_bins` describe the numeric
    and categorical splits. `feature_order` gives the final index of their binned features, numeric first.
    """

    splits: Array
    tree_index: Array
    false_leaf_index: Array
    true_leaf_index: Array
    is_category: Array
    numeric_bins: NumericBins
    category_bins: CategoryBins
    feature_order: Array


class Conditions(NamedTuple):
    """The conditions of every tree group. Binned features are named by their offset in `Workspace.bins`.

    numeric_conditions: these fill a group's first bitvectors. `bin` repeats its byte four times, and
        `remaining_count` counts the group's conditions on the same binned feature, from this one on.
    categorical_features, categorical_members, categorical_bitvectors: (lookups,), (lookups,
        CATEGORY_BIN_COUNT) and (lookups, 8). A look-up tests a binned feature against eight category sets,
        one per bit, and ORs each result into its bitvector.
    """

    tree_groups: Array
    numeric_conditions: Array
    categorical_features: Array
    categorical_members: Array
    categorical_bitvectors: Array


def build_conditions(
    trees: Trees, top_splits: TopSplits, group_starts: Array, first_match: Array, stride: int
) -> tuple[Conditions, Array]:
    """Return the conditions, and the index of each split's bitvector.

    Each of the trees `group_starts` starts a group. `first_match` has one entry per tree, then the total.
    """
    is_category, feature_order = top_splits.is_category, top_splits.feature_order
    numeric_bins, category_bins = top_splits.numeric_bins, top_splits.category_bins
    numeric_key_count = len(feature_order) * 256
    keys = np.empty(len(is_category), np.int64)
    keys[~is_category] = feature_order[numeric_bins.binned_feature] * 256 + numeric_bins.bin + 128
    category_splits = top_splits.splits[is_category]
    pairs = trees.feature[category_splits].astype(np.int64) << 32 | trees.code_set[category_splits]
    keys[is_category] = numeric_key_count + 2 * pairs + trees.missing_left[category_splits]
    distinct_keys, key_index = np.unique(keys, return_inverse=True)
    key_count = max(len(distinct_keys), 1)
    if key_count > _MAX_CONDITIONS:
        is_full = np.diff(first_match[:-1] // _MAX_CONDITIONS)
        group_starts = np.union1d(group_starts, np.flatnonzero(is_full) + 1)

    group_of_split = np.searchsorted(group_starts, top_splits.tree_index, "right") - 1
    group_keys, condition = np.unique(group_of_split * key_count + key_index, return_inverse=True)
    group, key = group_keys // key_count, distinct_keys[group_keys % key_count]
    bitvector, is_numeric = FIRST_CONDITION_BITVECTOR + index_within_groups(group), key < numeric_key_count
    numeric_conditions = np.empty(is_numeric.sum(), NUMERIC_CONDITION)
    numeric_conditions["binned_feature"] = key[is_numeric] // 256 * stride
    run = group[is_numeric] * len(feature_order) + key[is_numeric] // 256
    numeric_conditions["remaining_count"] = count_remaining_in_groups(run)
    numeric_conditions["bin"] = (key[is_numeric] % 256 ^ 128) * 0x01010101

    member_conditions = condition[is_category][category_bins.split]
    member_features = feature_order[len(numeric_bins.binned_features) + category_bins.binned_feature]
    lookup_group, lookup_features, members, bitvectors = _build_category_lookups(
        member_conditions, member_features, category_bins.code, group, bitvector
    )
    groups = np.zeros(len(group_starts), TREE_GROUP)
    groups["first_tree"], groups["condition_count"] = group_starts, np.bincount(group, minlength=len(groups))
    for name, item_group in ("numeric", group[is_numeric]), ("categorical", lookup_group):
        starts = np.searchsorted(item_group, np.arange(len(groups) + 1))
        groups[f"first_{name}"], groups[f"stop_{name}"] = starts[:-1], starts[1:]
    conditions = Conditions(groups, numeric_conditions, lookup_features * stride, members, bitvectors)
    return conditions, bitvector[condition]


def _build_category_lookups(
    condition: Array, binned_feature: Array, code: Array, group: Array, bitvector: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the tree group, binned feature, members and bitvectors of each categorical look-up.

    The first three arguments describe the members of all conditions, and the last two the conditions.
    """
    group_features, pair = np.unique(group[condition] << 32 | binned_feature, return_inverse=True)
    pair_conditions, set_index = np.unique(pair << 32 | condition, return_inverse=True)
    bit = index_within_groups(pair_conditions >> 32) % 8
    lookup, keys = np.cumsum(bit == 0) - 1, group_features[pair_conditions[bit == 0] >> 32]
    members = np.zeros((len(keys), CATEGORY_BIN_COUNT), np.uint8)
    np.bitwise_or.at(members, (lookup[set_index], code), (1 << bit[set_index]).astype(np.uint8))
    bitvectors = np.full((len(keys), 8), _SPARE_BITVECTOR)
    bitvectors[lookup, bit] = bitvector[pair_conditions & 0xFFFFFFFF]
    return keys >> 32, keys & 0xFFFFFFFF, members.view(np.int8).ravel(), bitvectors.ravel() * LANES
