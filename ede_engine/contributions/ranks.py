"""Converts feature values to integer ranks, so that every split is one comparison of int32 values."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.contributions.arithmetic import load_column
from ede_engine.contributions.structs import MISSING_RANK, TILE_ROW_COUNT
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.vectors import disable_unrolling, store, where

_CODE_LIMIT = 2.0**31
_MAX_SCANNED_EDGE_COUNT = 32
"""Up to this many thresholds, comparing a tile of rows with each is faster than binary search."""


@jit_force_inline
def compute_rank(layout: Any, rank_index: int, feature_value: float) -> int:
    """Return the number of thresholds below the value, or the index of its category code.

    A code that no split lists gets the number of codes, and NaN gets MISSING_RANK.
    """
    value, edges = np.float64(feature_value), layout.edges
    start, stop = layout.edge_starts[rank_index], layout.edge_starts[rank_index + 1]
    is_categorical = layout.is_categorical[rank_index]
    if is_categorical:  # The first edge is the smallest value that is read as code 0.
        if value < edges[start] or value >= _CODE_LIMIT:
            value = np.float64(-1)
        elif not np.isnan(value):
            value = np.float64(np.int64(value))
        start += 1
    index, length = start, stop - start
    while length > 1:
        half = length >> 1
        index += half * (edges[np.uint64(index + half - 1)] < value)
        length -= half
    if is_categorical:
        index = index if edges[index] == value else stop
    else:
        index += edges[np.uint64(index)] < value
    return MISSING_RANK if np.isnan(value) else index - start


@jit_force_inline
def compute_set_rank(layout: Any, set_index: int, rank: int) -> int:
    """Return 0 if the category with this rank is in the set, 1 if not, and MISSING_RANK if it is missing."""
    start = layout.set_word_starts[set_index]
    # The last word of every set is zero. A negative index wraps to a large one and is clamped to it.
    last_index = np.uint64(layout.set_word_starts[set_index + 1] - start - 1)
    word_index = min(np.uint64((rank >> 5) - layout.set_first_words[set_index]), last_index)
    is_member = layout.set_words[np.uint64(start) + word_index] >> (rank & 31) & 1
    return MISSING_RANK if rank == MISSING_RANK else 1 - is_member


@jit_internal
def rank_row(layout: Any, workspace: Any, features: Array, row: int) -> None:
    """Write the rank of every ranked feature and category set of `features[row]` to `workspace.ranks`."""
    disable_unrolling()
    ranks, ranked_count = workspace.ranks, len(layout.ranked_features)
    for rank_index in range(ranked_count):
        value = features[row, layout.ranked_features[rank_index]]
        ranks[rank_index] = compute_rank(layout, rank_index, value)
    for set_index in range(len(layout.set_rank_indices)):
        rank = ranks[layout.set_rank_indices[set_index]]
        ranks[ranked_count + set_index] = compute_set_rank(layout, set_index, rank)


@jit_internal
def rank_block(layout: Any, workspace: Any, features: Array, first_row: int, row_count: int) -> None:
    """Write the ranks of `features[first_row : first_row + row_count]` to `workspace.ranks`, by feature."""
    disable_unrolling()
    ranks, edges, block_size = workspace.ranks, layout.edges, layout.block_row_count
    for tile in range(0, row_count, TILE_ROW_COUNT):
        for rank_index in range(len(layout.ranked_features)):
            feature, index = np.uint64(layout.ranked_features[rank_index]), rank_index * block_size
            start, stop = layout.edge_starts[rank_index], layout.edge_starts[rank_index + 1]
            is_searched = stop - start > _MAX_SCANNED_EDGE_COUNT or layout.is_categorical[rank_index]
            if is_searched or tile + TILE_ROW_COUNT > row_count:
                for row in range(tile, min(tile + TILE_ROW_COUNT, row_count)):
                    value = features[np.uint64(first_row + row), feature]
                    ranks[np.uint64(index + row)] = compute_rank(layout, rank_index, value)
                continue
            values = load_column(features, first_row + tile, feature, TILE_ROW_COUNT)
            rank = where(values == values, 0, MISSING_RANK)
            for edge in range(start, stop):
                rank = rank - where(values > edges[np.uint64(edge)], -1, 0)
            store(ranks, index + tile, rank)
