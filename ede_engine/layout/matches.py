"""Lists the AND operations that combine condition bitvectors into the rows that match each leaf.

A leaf's match is the match of the lowest leaf under its split, ANDed with that split's condition (see
`leaf_indices.py`). The conjunctions of several consecutive trees, a segment, are evaluated together. They
are sorted by depth, so that none waits for the one before it, and duplicates are evaluated once.
"""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.binned_features import index_within_groups
from ede_engine.layout.conditions import (
    BITVECTOR_UNIT,
    EMPTY_BITVECTOR,
    FIRST_CONJUNCTION_BITVECTOR,
    TopSplits,
)
from ede_engine.simd.codegen import LANES


class Matches(NamedTuple):
    """Bitvectors are named by uint16 offsets, four to a 64-bit word, since loads limit the kernel's speed.

    conjunctions: the two operands of each. A segment's results fill consecutive bitvectors.
    segment_starts: (segments + 1,) the first word of each segment, which has an even number of words.
    leaf_matches: for each tree, the bitvectors of leaves 1, 2, ..., padded to a multiple of eight.
    """

    conjunctions: Array
    segment_starts: Array
    leaf_matches: Array


def build_matches(
    top_splits: TopSplits, conditions: Array, tree_segment: Array, first_match: Array
) -> Matches:
    """`conditions` is each split's bitvector. `first_match` has one entry per tree, then the total."""
    segment = tree_segment[top_splits.tree_index]
    parent = np.arange(len(segment)) - top_splits.true_leaf_index + top_splits.false_leaf_index
    matches = np.where(top_splits.false_leaf_index == 0, conditions, -1)
    pending, counts = np.flatnonzero(matches < 0), np.zeros(tree_segment[-1] + 1, np.int64)
    levels = [np.empty(0, np.int64)]
    while len(pending):
        is_ready = matches[parent[pending]] >= 0
        ready, pending = pending[is_ready], pending[~is_ready]
        keys = segment[ready] << 32 | matches[parent[ready]] << 16 | conditions[ready]
        level, inverse = np.unique(keys, return_inverse=True)
        results = FIRST_CONJUNCTION_BITVECTOR + counts[level >> 32] + index_within_groups(level >> 32)
        matches[ready] = results[inverse]
        counts += np.bincount(level >> 32, minlength=len(counts))
        levels.append(level)

    keys, segment_starts = np.concatenate(levels), np.append(0, np.cumsum(-(-counts // 4) * 4))
    keys = keys[np.argsort(keys >> 32, kind="stable")]
    operands = np.full((segment_starts[-1], 2), EMPTY_BITVECTOR)
    indices = segment_starts[keys >> 32] + index_within_groups(keys >> 32)
    operands[indices] = np.column_stack([keys >> 16, keys]) & 0xFFFF
    leaf_matches = np.full(first_match[-1], EMPTY_BITVECTOR)
    leaf_matches[first_match[top_splits.tree_index] + top_splits.true_leaf_index - 1] = matches
    return Matches(_pack_words(operands.ravel()), segment_starts // 2, _pack_words(leaf_matches))


def _pack_words(bitvectors: Array) -> Array:
    return (bitvectors * (LANES // BITVECTOR_UNIT)).astype(np.uint16).view(np.int64)
