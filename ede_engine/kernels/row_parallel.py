"""Row-parallel bitvector evaluation of shallow trees, without data-dependent branches or gathers.

Each row is one bit, so one instruction applies a split to a whole tile. Row `j * LANES + i` is bit j of
byte i.
"""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.binned_features import CATEGORY_BIN_COUNT
from ede_engine.layout.conditions import (
    BITVECTOR_UNIT,
    FIRST_CONDITION_BITVECTOR,
    FIRST_CONJUNCTION_BITVECTOR,
)
from ede_engine.layout.kernel_structs import TILE_ROW_COUNT, ModelLayout, Workspace
from ede_engine.native.arrays import get_item_size, slice_from
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.bit_planes import (
    compare_to_bits,
    store_nibble_comparisons,
    store_transposed_bits,
    transpose_bits,
)
from ede_engine.simd.codegen import LANES
from ede_engine.simd.lookups import lookup_bytes
from ede_engine.simd.planes import from_lookup_order, lookup_packed, to_lookup_order
from ede_engine.simd.vectors import (
    broadcast_bytes,
    convert_to_float,
    disable_unrolling,
    full,
    load,
    store,
)

_QUARTER_TILE = TILE_ROW_COUNT // 4
_MIN_NIBBLE_CONDITIONS = 12
"""From this many conditions on one feature, it is faster to combine comparisons of the bins' nibbles."""


@jit_internal
def evaluate_conditions(
    layout: ModelLayout, workspace: Workspace, group: Any, tile: int, row_count: int
) -> None:
    """Fill the condition bitvectors of `group` for up to `TILE_ROW_COUNT` rows from batch row `tile`."""
    disable_unrolling()
    bins, bitvectors, members = slice_from(workspace.bins, tile), workspace.bitvectors, workspace.leaf_indices
    conditions, ones = layout.numeric_conditions, load(bitvectors, 0, LANES)
    first_offset = (FIRST_CONDITION_BITVECTOR - group.first_numeric) * LANES
    first = group.first_numeric
    while first < group.stop_numeric:
        feature = conditions[np.uint64(first)].binned_feature
        count = conditions[np.uint64(first)].remaining_count
        if row_count <= _QUARTER_TILE:
            for i in range(first, first + count):
                limit = broadcast_bytes(LANES, conditions[np.uint64(i)].bin)
                store(
                    bitvectors,
                    first_offset + i * LANES,
                    compare_to_bits(bins, feature, _QUARTER_TILE, limit, ones),
                )
        elif count < _MIN_NIBBLE_CONDITIONS:
            for i in range(first, first + count):
                limit = broadcast_bytes(LANES, conditions[np.uint64(i)].bin)
                store(
                    bitvectors,
                    first_offset + i * LANES,
                    compare_to_bits(bins, feature, TILE_ROW_COUNT, limit, ones),
                )
        else:
            store_nibble_comparisons(members, 0, bins, feature)
            for i in range(first, first + count):
                rank = conditions[np.uint64(i)].bin ^ 128
                low, high = (rank & 15) * LANES, (16 + (rank >> 4 & 15)) * LANES
                is_true = load(members, high + LANES, LANES) | (
                    load(members, high, LANES) & load(members, low, LANES)
                )
                store(bitvectors, first_offset + i * LANES, is_true)
        first += count

    for i in range(group.stop_numeric, group.first_numeric + group.condition_count):
        store(bitvectors, first_offset + i * LANES, full(LANES, 0, np.int8))
    for lookup in range(group.first_categorical, group.stop_categorical):
        feature, table = layout.categorical_features[lookup], lookup * CATEGORY_BIN_COUNT
        for i in range(0, row_count, LANES):
            codes = load(bins, feature + i, LANES)
            store(members, i, lookup_bytes(layout.categorical_members, table, CATEGORY_BIN_COUNT, codes))
        transpose_bits(members, 0)
        for j in range(8):
            offset = layout.categorical_bitvectors[np.uint64(8 * lookup + j)]
            store(bitvectors, offset, load(bitvectors, offset, LANES) | load(members, j * LANES, LANES))


@jit_force_inline
def _load_bitvectors(bitvectors: Array, word: int) -> tuple[Any, Any, Any, Any]:
    """Return the four bitvectors whose offsets are packed in `word`. See `Matches`."""
    return (
        load(bitvectors, (word & 0xFFFF) * BITVECTOR_UNIT, LANES),
        load(bitvectors, (word >> 16 & 0xFFFF) * BITVECTOR_UNIT, LANES),
        load(bitvectors, (word >> 32 & 0xFFFF) * BITVECTOR_UNIT, LANES),
        load(bitvectors, (word >> 48 & 0xFFFF) * BITVECTOR_UNIT, LANES),
    )


@jit_force_inline
def _evaluate_conjunctions(bitvectors: Array, word: int, offset: int) -> None:
    """Store the two conjunctions packed in `word` at `offset`. The second may depend on the first."""
    left, right, _, _ = _load_bitvectors(bitvectors, word)
    store(bitvectors, offset, left & right)
    _, _, left, right = _load_bitvectors(bitvectors, word)
    store(bitvectors, offset + LANES, left & right)


@jit_internal
def find_exit_leaves(layout: ModelLayout, workspace: Workspace, batch: Any) -> None:
    """Write each row's Gray-coded leaf index to `workspace.leaf_indices`, a tile per tree of `batch`.

    From the highest leaf down, the OR of the matches is the set of rows whose leaf index is at least k. The
    Gray codes of k - 1 and k differ only in the lowest set bit of k, so the set is XORed into that plane.
    """
    disable_unrolling()
    bitvectors, conjunctions = workspace.bitvectors, layout.conjunctions
    offset = FIRST_CONJUNCTION_BITVECTOR * LANES
    for i in range(batch.first_conjunction, batch.stop_conjunction, 2):
        _evaluate_conjunctions(bitvectors, conjunctions[np.uint64(i)], offset)
        _evaluate_conjunctions(bitvectors, conjunctions[np.uint64(i + 1)], offset + 2 * LANES)
        offset += 4 * LANES

    matches, trees, leaf_indices, offset = layout.leaf_matches, layout.trees, workspace.leaf_indices, 0
    for tree_index in range(batch.first_tree, batch.stop_tree):
        tree = trees[np.uint64(tree_index)]
        at_least = b0 = b1 = b2 = b3 = b4 = b5 = b6 = b7 = full(LANES, 0, np.int8)
        words, group = slice_from(matches, tree.first_match), np.int64(tree.match_group_count)
        while group:
            m1, m2, m3, m4 = _load_bitvectors(bitvectors, words[np.uint64(2 * group - 2)])
            m5, m6, m7, m8 = _load_bitvectors(bitvectors, words[np.uint64(2 * group - 1)])
            at_least_8 = at_least | m8
            if group & 1:
                b3 = b3 ^ at_least_8
            elif group & 2:
                b4 = b4 ^ at_least_8
            elif group & 4:
                b5 = b5 ^ at_least_8
            elif group & 8:
                b6 = b6 ^ at_least_8
            else:
                b7 = b7 ^ at_least_8
            at_least_7 = at_least_8 | m7
            at_least_6 = at_least_7 | m6
            at_least_5 = at_least_6 | m5
            at_least_4 = at_least_5 | m4
            at_least_3 = at_least_4 | m3
            at_least_2 = at_least_3 | m2
            at_least = at_least_2 | m1
            b0 = b0 ^ at_least_7 ^ at_least_5 ^ at_least_3 ^ at_least
            b1, b2, group = b1 ^ at_least_6 ^ at_least_2, b2 ^ at_least_4, group - 1
        store_transposed_bits(leaf_indices, offset, (b0, b1, b2, b3, b4, b5, b6, b7))
        offset += TILE_ROW_COUNT


@jit_force_inline
def _add_tables(
    layout: ModelLayout,
    leaf_indices: Array,
    sums: Array,
    batch: Any,
    table: int,
    size: int,
    row_count: int,
    is_quantized: bool,
) -> None:
    """Add one output of the trees of `batch`, in order, to `sums`. Their tables start at item `table`."""
    tree_count = np.int64(batch.stop_tree) - batch.first_tree
    trees = slice_from(layout.trees, batch.first_tree)
    tables = slice_from(layout.leaf_tables, table)
    quantized_tables = slice_from(layout.quantized_tables, table)
    weighted_sums = slice_from(sums, len(layout.initial_sums) * layout.stride)
    for i in range(0, row_count, LANES):
        if is_quantized:
            multiples = full(LANES, 0, np.int16)
            for t in range(tree_count):
                indices = load(leaf_indices, t * TILE_ROW_COUNT + i, LANES)
                multiples = multiples + lookup_packed(quantized_tables, t * size, size, indices)
            total = (
                load(sums, i, LANES)
                + convert_to_float(from_lookup_order(multiples), sums.dtype) * batch.scale
            )
            store(sums, i, total)
        else:
            total = to_lookup_order(load(sums, i, LANES))
            weighted = to_lookup_order(load(weighted_sums, i, LANES))
            for t in range(tree_count):
                indices = load(leaf_indices, t * TILE_ROW_COUNT + i, LANES)
                values = lookup_packed(tables, t * size, size, indices)
                total = total + values
                if get_item_size(sums) == 4 and layout.is_weighted:
                    weighted = weighted + values * trees[t].weight
            if get_item_size(sums) == 4:
                store(weighted_sums, i, from_lookup_order(weighted))
            store(sums, i, from_lookup_order(total))


@jit_internal
def score_trees_row_parallel(
    layout: ModelLayout, workspace: Workspace, group: Any, tile: int, row_count: int, is_quantized: bool
) -> None:
    """Add the scores of a group of shallow trees to up to `TILE_ROW_COUNT` rows from batch row `tile`."""
    disable_unrolling()
    evaluate_conditions(layout, workspace, group, tile, row_count)
    indices = workspace.leaf_indices
    for batch_index in range(group.first_batch, group.stop_batch):
        batch = layout.tree_batches[np.uint64(batch_index)]
        find_exit_leaves(layout, workspace, batch)
        first_accumulator, size = layout.trees[batch.first_tree].accumulator_index, np.int64(batch.table_size)
        for output in range(layout.width):
            table = batch.first_table + output * (np.int64(batch.stop_tree) - batch.first_tree) * size
            sums = slice_from(workspace.sums, (first_accumulator + output) * layout.stride + tile)
            # LLVM specializes each inlined call for its table size.
            if size == 32:
                _add_tables(layout, indices, sums, batch, table, np.int64(32), row_count, is_quantized)
            elif size == 64:
                _add_tables(layout, indices, sums, batch, table, np.int64(64), row_count, is_quantized)
            else:
                _add_tables(layout, indices, sums, batch, table, size, row_count, is_quantized)
