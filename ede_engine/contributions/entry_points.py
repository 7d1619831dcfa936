"""Computes contributions by input column from a feature matrix, in one native call."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.contributions.ranks import rank_block, rank_row
from ede_engine.contributions.row_parallel import accumulate_block_group
from ede_engine.contributions.split_parallel import propagate_reach, propagate_values
from ede_engine.contributions.structs import TILE_ROW_COUNT, VECTOR_LANES
from ede_engine.native.jit import jit_force_inline, jit_kernel
from ede_engine.simd.vectors import disable_unrolling, full, store

MIN_BATCH_ROW_COUNT = 14
"""Below this row count, the single-row kernel is faster than the batch kernel."""


@jit_force_inline
def _flush_accumulators(
    layout: Any, workspace: Any, output: int, contributions: Array, start: int, row_count: int, is_batch: bool
) -> None:
    """Add the float32 accumulators to one output of the rows from `contributions[start]`, and zero them.

    An accumulator has a lane for each row of a block if `is_batch`, and otherwise VECTOR_LANES for one row.
    """
    accumulators, columns, scale = workspace.accumulators, layout.accumulator_columns, layout.value_scale[0]
    width, has_complement = layout.column_count + 1, layout.has_complement
    row_stride, accumulator_size = (
        layout.output_count * width,
        layout.block_row_count if is_batch else VECTOR_LANES,
    )
    for tile in range(0, row_count, TILE_ROW_COUNT):
        for accumulator in range(len(columns)):
            index, lane = start + output * width + columns[accumulator], accumulator * accumulator_size
            for row in range(tile, min(tile + TILE_ROW_COUNT, row_count)):
                total = np.float64(accumulators[np.uint64(lane + row)])
                for other_lane in range(1, 1 if is_batch else VECTOR_LANES):
                    total += accumulators[np.uint64(lane + other_lane)]
                contributions[np.uint64(index + row * row_stride)] += scale * total
                if has_complement:
                    contributions[np.uint64(index + row * row_stride + width)] -= scale * total
    for lane in range(0, len(columns) * accumulator_size, VECTOR_LANES):
        store(accumulators, lane, full(VECTOR_LANES, 0, np.float32))


@jit_kernel
def compute_contributions(layout: Any, workspace: Any, features: Array, contributions: Array) -> None:
    """Write the SHAP values of `features` to `contributions`.

    layout, workspace: a ContributionLayout and a ContributionWorkspace, as native structs.
    features: (rows, features) float32 or float64, with any strides.
    contributions: flat float64 with rows * outputs * (columns + 1) items. It need not be initialised.
    """
    disable_unrolling()
    is_batch, width = len(features) >= MIN_BATCH_ROW_COUNT, layout.column_count + 1
    block_size = layout.block_row_count if is_batch else 1
    for first_row in range(0, len(features), block_size):
        row_count, start = min(block_size, len(features) - first_row), first_row * layout.output_count * width
        for index in range(start, start + row_count * layout.output_count * width):
            contributions[np.uint64(index)] = 0
        for index in range(row_count * layout.output_count):
            contributions[start + (index + 1) * width - 1] = layout.expected_values[
                index % layout.output_count
            ]
        if is_batch:
            rank_block(layout, workspace, features, first_row, row_count)
        else:
            rank_row(layout, workspace, features, first_row)
        for group in range(len(layout.group_flush_outputs)):
            output = layout.group_flush_outputs[group]
            if is_batch:
                accumulate_block_group(layout, workspace, group, row_count)
                if output >= 0:
                    _flush_accumulators(layout, workspace, output, contributions, start, row_count, True)
            else:
                propagate_reach(layout, workspace, group)
                propagate_values(layout, workspace, group)
                if output >= 0:
                    _flush_accumulators(layout, workspace, output, contributions, start, 1, False)
