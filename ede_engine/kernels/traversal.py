"""Traversal of deep trees: many (row, tree) cursors advance in lockstep, so that their loads overlap."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.kernels.leaf_scores import add_tree_scores
from ede_engine.kernels.row_parallel import evaluate_conditions, find_exit_leaves
from ede_engine.layout.kernel_structs import (
    CURSOR_COUNT,
    CURSOR_STRIDE,
    TILE_ROW_COUNT,
    ModelLayout,
    Workspace,
)
from ede_engine.layout.nodes import (
    BITSET_CODE_LIMIT,
    CATEGORICAL_FLAG,
    FEATURE_MASK,
    LEAF_FLAG,
    MIRRORED_FLAG,
)
from ede_engine.native.arrays import get_item_size, slice_from
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.codegen import LANES
from ede_engine.simd.gathers import WORD_LANES, gather, gather_records
from ede_engine.simd.shuffles import CACHE_LINE, compress_items, prefetch
from ede_engine.simd.vectors import (
    arange,
    astype,
    count_bits,
    disable_unrolling,
    full,
    load,
    mask_to_bits,
    store,
    where,
)

NODES, CURSOR_IDS, _CHILDREN, _VALUE_OFFSETS, _FEATURES, _EXIT_IDS, _EXIT_LEAVES = range(
    0, 7 * CURSOR_STRIDE, CURSOR_STRIDE
)
"""The sections of `Workspace.cursors`. A cursor is a node and an id, `cursor_index << 16 | row_index`.
The next three hold the loaded node, and the last two list the cursors that have reached a leaf."""
_LEVELS_PER_ROUND = 3
"""The number of levels traversed before finished cursors are removed."""
_PREFETCH_LEAVES_PER_ROW = 24
"""Up to this many leaves per row, prefetching a whole tree is faster than loading nodes on demand."""


@jit_force_inline
def _is_member(layout: ModelLayout, set_index: int, value: float) -> bool:
    if not layout.lowest_code[0] <= value < 2.0**31:
        return False
    code, codes = np.int64(value), layout.code_sets[set_index]
    if code < BITSET_CODE_LIMIT:
        word = (
            layout.set_words[codes.first_word + (code >> 6)] if code >> 6 < codes.word_count else np.uint64(0)
        )
        return bool(word >> np.uint64(code & 63) & np.uint64(1))
    low, high = np.int64(codes.first_code), np.int64(codes.stop_code)
    while low < high:
        middle = (low + high) >> 1
        if layout.set_codes[middle] == code:
            return True
        low, high = (middle + 1, high) if layout.set_codes[middle] < code else (low, middle)
    return False


@jit_force_inline
def _advance_numeric(layout: ModelLayout, workspace: Workspace, values: Array, count: int) -> None:
    """Move each cursor that is not at a leaf down one level. See `layout/nodes.py`.

    Nodes and values are loaded in separate loops, which keeps more loads in flight.
    """
    nodes, cursors, thresholds = layout.nodes, workspace.cursors, workspace.cursor_thresholds
    row_size = len(workspace.row)
    for i in range(0, count, WORD_LANES):
        features, children, limits = gather_records(nodes, cursors, NODES + i, values.dtype)
        store(cursors, _FEATURES + i, features)
        store(cursors, _CHILDREN + i, children)
        store(thresholds, i, limits)
        store(
            cursors,
            _VALUE_OFFSETS + i,
            (load(cursors, CURSOR_IDS + i, WORD_LANES) & 0xFFFF) * row_size + (features & FEATURE_MASK),
        )
    for i in range(0, count, WORD_LANES):
        # The flags are sign bits, and vector comparisons are signed.
        value = gather(values, cursors, _VALUE_OFFSETS + i)
        children = load(cursors, _CHILDREN + i, WORD_LANES)
        value = where(load(cursors, _FEATURES + i, WORD_LANES) < 0, value * -1.0, value)
        child = where(
            load(thresholds, i, WORD_LANES) >= value, children, children + (2 + get_item_size(values) // 4)
        )
        node = load(cursors, NODES + i, WORD_LANES)  # a child follows its parent, and a leaf's is negative
        store(cursors, NODES + i, where(child > node, child, node))


@jit_force_inline
def _advance_any(layout: ModelLayout, workspace: Workspace, values: Array, count: int) -> None:
    """The scalar form of `_advance_numeric`, which also handles categorical splits."""
    nodes, cursors, threshold_words = layout.nodes, workspace.cursors, get_item_size(values) // 4
    for i in range(count):
        node = np.int64(cursors[NODES + i])
        feature, child = nodes[node], nodes[node + 1]
        value = values[
            np.uint64((cursors[CURSOR_IDS + i] & 0xFFFF) * len(workspace.row) + (feature & FEATURE_MASK))
        ]
        is_mirrored = feature >= MIRRORED_FLAG
        if feature & CATEGORICAL_FLAG:
            is_second = value != value or _is_member(layout, nodes[node + 2], value) == is_mirrored
        else:
            threshold = layout.node_thresholds[(node + 2) // threshold_words]
            is_second = not value * (1 - 2 * is_mirrored) <= threshold
        cursors[_CHILDREN + i] = child
        cursors[NODES + i] = node if child >= LEAF_FLAG else child + is_second * (2 + threshold_words)


@jit_internal
def traverse_nodes(
    layout: ModelLayout, workspace: Workspace, values: Array, count: int, has_categories: bool
) -> None:
    """Advance `count` cursors to their leaves, and write the leaf indices to `workspace.exit_leaves`.

    The caller fills the sections `NODES` and `CURSOR_IDS` of `workspace.cursors`.
    """
    disable_unrolling()
    cursors, exit_leaves, active_count = workspace.cursors, workspace.exit_leaves, count
    while active_count:
        store(cursors, NODES + active_count, full(WORD_LANES, 0, np.uint32))
        store(cursors, CURSOR_IDS + active_count, full(WORD_LANES, 0, np.uint32))
        for _ in range(_LEVELS_PER_ROUND):
            if has_categories:
                _advance_any(layout, workspace, values, active_count)
            else:
                _advance_numeric(layout, workspace, values, active_count)
        kept_count, exit_count = 0, count - active_count
        for i in range(0, active_count, LANES):
            used_mask = mask_to_bits(arange(LANES) < active_count - i)
            exit_mask = mask_to_bits(load(cursors, _CHILDREN + i, LANES) < 0) & used_mask
            keep_mask = used_mask ^ exit_mask
            compress_items(cursors, _EXIT_IDS + exit_count, CURSOR_IDS + i, exit_mask)
            compress_items(cursors, _EXIT_LEAVES + exit_count, _CHILDREN + i, exit_mask)
            compress_items(cursors, NODES + kept_count, NODES + i, keep_mask)
            compress_items(cursors, CURSOR_IDS + kept_count, CURSOR_IDS + i, keep_mask)
            kept_count, exit_count = kept_count + count_bits(keep_mask), exit_count + count_bits(exit_mask)
        active_count = kept_count
    for i in range(count):
        exit_leaves[cursors[_EXIT_IDS + i] >> 16] = cursors[_EXIT_LEAVES + i] ^ LEAF_FLAG


@jit_force_inline
def traverse_rows(
    layout: ModelLayout, workspace: Workspace, values: Array, tree: Any, start: int, count: int
) -> None:
    """Traverse `tree` with batch rows `start : start + count`. `values` is the flattened row-major input."""
    for i in range(0, count, LANES):
        cursor_ids = (arange(LANES) + i) * 2**16 | load(workspace.rows, start + i, LANES)
        store(workspace.cursors, CURSOR_IDS + i, astype(cursor_ids, np.uint32))
    traverse_nodes(layout, workspace, values, count, tree.has_categories != 0)


@jit_force_inline
def _prefetch_range(array: Array, start: int, count: int) -> None:
    for offset in range(0, np.int64(count) * array.itemsize, CACHE_LINE):
        prefetch(array, np.int64(start) * array.itemsize + offset)


@jit_force_inline
def score_deep_tree(
    layout: ModelLayout, workspace: Workspace, values: Array, group: Any, first: int, stop: int
) -> None:
    """Add a deep tree's scores to batch rows `first:stop`. Its top subtree is evaluated with bitvectors."""
    tree, leaf_indices = layout.trees[group.first_tree], workspace.leaf_indices
    top_nodes = slice_from(layout.top_subtree_nodes, tree.top_subtree_start)
    if (stop - first) * _PREFETCH_LEAVES_PER_ROW > tree.leaf_count:
        _prefetch_range(layout.nodes, tree.root, 2 * tree.leaf_count * (2 + get_item_size(values) // 4))
        if not len(layout.term_starts):
            _prefetch_range(
                layout.leaf_values, layout.width * tree.first_leaf, layout.width * tree.leaf_count
            )
    for start in range(first, stop, CURSOR_COUNT):
        count = min(CURSOR_COUNT, stop - start)
        for tile in range(0, count, TILE_ROW_COUNT):
            row_count, nodes = min(TILE_ROW_COUNT, count - tile), slice_from(workspace.cursors, NODES + tile)
            evaluate_conditions(layout, workspace, group, start + tile, row_count)
            find_exit_leaves(layout, workspace, layout.tree_batches[group.first_batch])
            for i in range(row_count):
                nodes[i] = top_nodes[np.uint8(leaf_indices[i])]
        traverse_rows(layout, workspace, values, tree, start, count)
        add_tree_scores(layout, workspace, values, tree, start, count)
