"""Defines the one-byte binned features that bitvector evaluation reads. A numeric split becomes `bin > k`.

A numeric binned feature holds a value's rank among at most 255 thresholds, and assigns NaN one rank. A
feature gets several if it has more thresholds, or if its splits disagree on the direction of NaN. A
categorical binned feature covers one range of `CODES_PER_RANGE` codes.
"""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.trees import Trees

MAX_THRESHOLDS = 255
_MAX_SHARED_THRESHOLDS = 4 * MAX_THRESHOLDS
CATEGORY_BIN_COUNT = 128
CODES_PER_RANGE = CATEGORY_BIN_COUNT - 2
MISSING_BIN = CATEGORY_BIN_COUNT - 2
OTHER_BIN = CATEGORY_BIN_COUNT - 1

BINNED_FEATURE = np.dtype(
    [
        ("feature", np.int32),
        ("search_depth", np.int32),  # 0 for a categorical feature
        ("start", np.int32),  # the offset in `bin_thresholds`, or the range's first code
        ("missing_bin", np.int32),  # the bin of NaN
        ("first_block", np.int32),
        ("last_block", np.int32),
    ]
)


class NumericBins(NamedTuple):
    binned_features: Array
    bin_thresholds: Array
    binned_feature: Array  # for each split
    bin: Array  # for each split, from -128


class CategoryBins(NamedTuple):
    binned_features: Array
    split: Array  # for each member of each split's set, the index into `splits`
    binned_feature: Array
    code: Array


def build_numeric_bins(trees: Trees, splits: Array, block: Array, *, has_deep_trees: bool) -> NumericBins:
    """Build the binned features of numeric `splits`, given in order of use. `block` uses each split."""
    feature, threshold, missing_left = (
        a[splits] for a in (trees.feature, trees.threshold, trees.missing_left)
    )
    highest_right, lowest_left = np.full((2, trees.schema.n_features), np.nan)
    np.fmax.at(highest_right, feature[~missing_left], threshold[~missing_left])
    np.fmin.at(lowest_left, feature[missing_left], threshold[missing_left])
    # One rank for NaN suits all the splits of a group.
    group = 2 * feature.astype(np.int64) + (missing_left & (highest_right >= lowest_left)[feature])
    first_splits, condition_of_split = _find_distinct_conditions(group, threshold)
    if has_deep_trees:
        # A deep tree reads its bins from memory, so it should not share thresholds with distant trees.
        is_large = np.bincount(group[first_splits])[group] > _MAX_SHARED_THRESHOLDS
        by_group, window = np.argsort(group, kind="stable"), np.empty(len(group), np.int64)
        window[by_group] = index_within_groups(group[by_group]) // MAX_THRESHOLDS
        group = group << 32 | window * is_large
        first_splits, condition_of_split = _find_distinct_conditions(group, threshold)

    # Assign conditions in order of first use, so that rows that exit early skip the later binned features.
    by_use = np.lexsort((block[first_splits], group[first_splits]))
    binned_index, rank = np.empty((2, len(first_splits)), np.int64)
    binned_index[by_use] = (
        np.cumsum(index_within_groups(group[first_splits][by_use]) % MAX_THRESHOLDS == 0) - 1
    )
    by_value = np.argsort(binned_index, kind="stable")
    rank[by_value] = index_within_groups(binned_index[by_value])

    records = _build_descriptors(binned_index[condition_of_split], feature, block)
    depth = np.frexp(np.bincount(binned_index))[1].astype(np.int64)
    records["search_depth"], records["start"] = depth, np.cumsum(1 << depth) - (1 << depth)
    below_missing = np.bincount(binned_index[~missing_left[first_splits]], minlength=len(records))
    records["missing_bin"] = (below_missing << (8 - depth)) - 128
    table = np.full((1 << depth).sum() + 16, np.inf)
    table[records["start"][binned_index] + _get_search_indices(rank, depth[binned_index])] = threshold[
        first_splits
    ]
    bins = (rank << (8 - depth[binned_index])) - 128
    return NumericBins(records, table, binned_index[condition_of_split], bins[condition_of_split])


def _find_distinct_conditions(group: Array, threshold: Array) -> tuple[Array, Array]:
    """Return the first split of each distinct (group, threshold) in ascending order, and each split's one."""
    order = np.lexsort((threshold, group))
    is_new = mark_changes(group[order]) | mark_changes(threshold[order])
    condition_of_split = np.empty(len(order), np.int64)
    condition_of_split[order] = np.cumsum(is_new) - 1
    return order[is_new], condition_of_split


def _get_search_indices(rank: Array, search_depth: Array) -> Array:
    """Return each threshold's index in the binary search table.

    Level l starts at index 2**l, and bit b of the offset within it is the comparison result at level b.
    """
    path = (rank + 1) << (8 - search_depth)
    level = 8 - np.frexp(path & -path)[1]
    reversed_bytes = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)])
    return (1 << level) + (reversed_bytes[path] & ((1 << level) - 1))


def build_category_bins(trees: Trees, splits: Array, block: Array) -> CategoryBins:
    """Build the binned features of categorical `splits`. NaN belongs to range 0."""
    starts = trees.set_starts[trees.code_set[splits]]
    sizes = trees.set_starts[trees.code_set[splits] + 1] - starts
    split_index = np.repeat(np.arange(len(splits)), sizes)
    code_range, code = np.divmod(
        trees.set_codes[starts[split_index] + index_within_groups(split_index)], CODES_PER_RANGE
    )
    with_missing = np.flatnonzero(trees.missing_left[splits])
    split_index = np.append(split_index, with_missing)
    code_range = np.append(code_range, np.zeros_like(with_missing))
    code = np.append(code, np.full_like(with_missing, MISSING_BIN))

    feature = trees.feature[splits][split_index].astype(np.int64)
    code_ranges, binned_feature = np.unique(feature << 32 | code_range, return_inverse=True)
    binned_features = _build_descriptors(binned_feature, feature, block[split_index])
    binned_features["start"] = (code_ranges & 0xFFFFFFFF) * CODES_PER_RANGE
    binned_features["missing_bin"] = np.where(binned_features["start"] == 0, MISSING_BIN, OTHER_BIN)
    return CategoryBins(binned_features, split_index, binned_feature, code)


def _build_descriptors(binned_feature: Array, feature: Array, block: Array) -> Array:
    binned_features = np.zeros(binned_feature.max(initial=-1) + 1, BINNED_FEATURE)
    binned_features["feature"][binned_feature] = feature
    binned_features["first_block"] = np.iinfo(np.int32).max
    np.minimum.at(binned_features["first_block"], binned_feature, block)
    np.maximum.at(binned_features["last_block"], binned_feature, block)
    return binned_features


def mark_changes(values: Array) -> Array:
    """Return whether each item differs from the previous one. The first item does."""
    is_changed = np.ones(len(values), bool)
    is_changed[1:] = values[1:] != values[:-1]
    return is_changed


def index_within_groups(groups: Array) -> Array:
    """Return each item's index within its group, for sorted `groups`."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def count_remaining_in_groups(groups: Array) -> Array:
    """Return the number of items from each item to the end of its group, for sorted `groups`."""
    return np.searchsorted(groups, groups, "right") - np.arange(len(groups))
