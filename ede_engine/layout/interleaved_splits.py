"""Interleaves the splits of shallow trees, one tree per lane, for `kernels/tree_parallel.py`."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.binned_features import CATEGORY_BIN_COUNT
from ede_engine.layout.conditions import TopSplits
from ede_engine.simd.codegen import AVX2, LANES, NEON

MAX_INTERLEAVED_FEATURES = 128
_MAX_CODE_MASKS = 2**22


class InterleavedSplits(NamedTuple):
    """A group is `LANES` consecutive trees, and its k-th step is the k-th split of each.

    interleaved_splits: (steps, 3, LANES) each split's binned feature, bin, and lowest leaf index minus
        128.
    interleaved_starts: (groups + 1,) the first step of each group; empty if the trees cannot be
        interleaved.
    interleaved_first_leaves: (groups, LANES) the index of each tree's first leaf.
    code_masks: (categorical features, CATEGORY_BIN_COUNT, steps) one bit per lane whose split contains the
        code.
    """

    interleaved_splits: Array
    interleaved_starts: Array
    interleaved_first_leaves: Array
    code_masks: Array


def interleave_splits(top_splits: TopSplits, trees: Array) -> InterleavedSplits:
    """`trees` holds the `TREE` records."""
    numeric_bins = top_splits.numeric_bins
    category_bins = top_splits.category_bins
    feature_order = top_splits.feature_order
    is_category = top_splits.is_category
    (group, lane), step = np.divmod(top_splits.tree_index, LANES), top_splits.true_leaf_index - 1
    lengths = np.zeros(-(-len(trees) // LANES), np.int64)
    np.maximum.at(lengths, group, step + 1)
    starts = np.append(0, np.cumsum(lengths))
    step += starts[group]
    shape = len(category_bins.binned_features), CATEGORY_BIN_COUNT, int(starts[-1])
    if not (
        (AVX2 or NEON)
        and trees["is_shallow"].all()
        and len(feature_order) <= MAX_INTERLEAVED_FEATURES
        and np.prod(shape) <= _MAX_CODE_MASKS
    ):
        return InterleavedSplits(
            np.empty(0, np.int8), np.empty(0, np.int64), np.empty(0, np.uint32), np.empty(0, np.uint64)
        )

    interleaved_splits = np.zeros((starts[-1], 3, LANES), np.int8)
    interleaved_splits[:, 1] = 127
    interleaved_splits[step, 2, lane] = top_splits.false_leaf_index - 128
    interleaved_splits[step[~is_category], :2, lane[~is_category]] = np.column_stack(
        [feature_order[numeric_bins.binned_feature], numeric_bins.bin]
    )

    masks = np.zeros(shape, np.uint64)
    split = np.flatnonzero(is_category)[category_bins.split]
    categorical_index = np.argsort(np.argsort(feature_order[len(numeric_bins.binned_features) :]))[
        category_bins.binned_feature
    ]
    np.bitwise_or.at(
        masks,
        (categorical_index, category_bins.code, step[split]),
        np.uint64(1) << lane[split].astype(np.uint64),
    )
    return InterleavedSplits(
        interleaved_splits.ravel(), starts, np.pad(trees["first_leaf"], (0, LANES)), masks.ravel()
    )
