"""Converts the feature values of a row batch to the one-byte bins defined in `layout/binned_features.py`."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.binned_features import CODES_PER_RANGE, OTHER_BIN
from ede_engine.layout.kernel_structs import BINNING_ROW_COUNT, ModelLayout, Workspace
from ede_engine.native.arrays import get_item_size, slice_from
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.codegen import LANES
from ede_engine.simd.search import search_thresholds
from ede_engine.simd.shuffles import CACHE_LINE, TRANSPOSE_BYTES, load_column, prefetch, transpose_rows
from ede_engine.simd.vectors import (
    astype,
    disable_unrolling,
    load,
    reverse_bits,
    store,
    where,
)


@jit_force_inline
def _bin_categories(values: Any, first_code: int, lowest_code: float) -> Any:
    is_code = (values >= lowest_code) & (values < 2.0**31)
    code = astype(where(is_code, values, -1.0), np.int32) - first_code
    return astype(where((code >= 0) & (code < CODES_PER_RANGE), code, OTHER_BIN), np.int8)


@jit_force_inline
def bin_value(layout: ModelLayout, binned_feature: Any, value: float) -> Any:
    """The scalar form of `bin_features`: return the bin of `value`."""
    if value != value:
        return np.int64(binned_feature.missing_bin)
    if not binned_feature.search_depth:
        code = np.int64(value) - binned_feature.start if layout.lowest_code[0] <= value < 2.0**31 else -1
        return code if 0 <= code < CODES_PER_RANGE else OTHER_BIN
    path = rank = np.int64(0)
    for level in range(binned_feature.search_depth):
        is_above = np.int64(
            value > layout.bin_thresholds[np.uint64(binned_feature.start + (1 << level) + path)]
        )
        path, rank = path | is_above << level, rank | is_above << 7 - level
    return rank - 128


@jit_force_inline
def _transpose_feature(
    workspace: Workspace, X: Array, feature: int, first_row: int, row_count: int, is_consecutive: bool
) -> tuple[int, int]:
    """Copy `feature` of `row_count` batch rows to `workspace.transposed_values`.

    Adjacent features are copied too if that costs nothing more. Return the range of features copied.
    """
    rows, transposed, item_size = workspace.rows, workspace.transposed_values, get_item_size(X)
    window_size = TRANSPOSE_BYTES // item_size
    if X.strides[1] == item_size and X.shape[1] >= window_size:
        first = min(feature, X.shape[1] - window_size)
        for i in range(0, row_count, LANES // item_size):
            transpose_rows(transposed, i, BINNING_ROW_COUNT, X, workspace.offsets, first)
        return first, first + window_size
    if X.strides[0] == item_size:  # too many streams for the hardware prefetcher
        end = (rows[first_row + row_count - 1] + 1) * item_size
        span = end - rows[first_row] * item_size
        for distance in range(0, span if span <= row_count * CACHE_LINE else 0, CACHE_LINE):
            prefetch(X, feature * X.strides[1] + end + distance)
    if is_consecutive and X.strides[0] == item_size:
        for i in range(0, BINNING_ROW_COUNT, LANES):
            store(transposed, i, load_column(X, rows[first_row] + i, feature))
    else:
        for i in range(np.uint64(row_count)):
            transposed[i] = X[np.uint32(rows[np.uint64(first_row) + i]), np.uint32(feature)]
    return feature, feature + 1


@jit_internal
def bin_features(
    layout: ModelLayout, workspace: Workspace, X: Array, block: Any, first: int, stop: int
) -> None:
    """Fill the binned features that `block` is the first to use, for batch rows `first:stop`."""
    disable_unrolling()
    features = layout.binned_features[block.first_binned_feature : block.stop_binned_feature]
    if not len(features):
        return
    rows, bins, transposed = workspace.rows, workspace.bins, workspace.transposed_values
    # Prefetch the next rows while these are binned, unless few of their cache lines would be read.
    max_items_read = len(features) * (CACHE_LINE // get_item_size(X))
    is_dense = X.strides[0] == X.shape[1] * get_item_size(X) and max_items_read >= X.shape[1]
    prefetch_count = -(-BINNING_ROW_COUNT * X.shape[1] // max_items_read) if is_dense else 0
    for first_row in range(first, stop, BINNING_ROW_COUNT):
        row_count = min(BINNING_ROW_COUNT, stop - first_row)
        is_consecutive = rows[first_row + row_count - 1] - rows[first_row] == BINNING_ROW_COUNT - 1
        is_consecutive &= row_count == BINNING_ROW_COUNT
        for i in range(0, row_count, LANES):
            store(workspace.offsets, i, astype(load(rows, first_row + i, LANES), np.int64) * X.strides[0])
        first_transposed = stop_transposed = 0
        prefetch_offset = (rows[first_row] + BINNING_ROW_COUNT) * X.strides[0]
        for index, binned in enumerate(features):
            if binned.feature >= stop_transposed:
                first_transposed, stop_transposed = _transpose_feature(
                    workspace, X, binned.feature, first_row, row_count, is_consecutive
                )
            for _ in range(prefetch_count * is_consecutive):
                prefetch(X, prefetch_offset)
                prefetch_offset += CACHE_LINE
            column = slice_from(transposed, (binned.feature - first_transposed) * BINNING_ROW_COUNT)
            result = slice_from(bins, (block.first_binned_feature + index) * layout.stride + first_row)
            if binned.search_depth:
                table, buffer = layout.bin_search_table, workspace.search_buffer
                search_thresholds(column, table, binned.start, binned.search_depth, result, row_count, buffer)
            for i in range(0, row_count, LANES):
                values = load(column, i, LANES)
                if binned.search_depth:
                    bin_index = reverse_bits(load(result, i, LANES)) ^ -128
                else:
                    bin_index = _bin_categories(values, binned.start, layout.lowest_code[0])
                store(result, i, where(values == values, bin_index, binned.missing_bin))
