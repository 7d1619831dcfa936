"""Checkpoints: update the evidence, record exits, and compact the active rows."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.kernel_structs import ExitLayout, ModelLayout, Workspace
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.codegen import LANES
from ede_engine.simd.lookups import take
from ede_engine.simd.shuffles import compress_items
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


@jit_force_inline
def _clip_values(values: Any, low: float, high: float) -> Any:
    """Clip `values` to [low, high]. NaN becomes `low`, since lanes past the last row are undefined."""
    values = where(values > low, values, low)
    return where(values < high, values, high)


@jit_force_inline
def _update_evidence(exits: ExitLayout, sums: Array, term: int, offset: int, section_size: int) -> None:
    """Update one score's evidence for a register of rows, and reset its block sum."""
    block = load(sums, offset + section_size, LANES)
    if exits.cell_count:
        cell = _clip_values((block - exits.low[term]) * exits.scale[term], 0.0, exits.cell_count - 1.0)
        block = take(exits.tables, term * exits.cell_count, astype(cell, np.int32))
    carried = load(sums, offset + 2 * section_size, LANES) * exits.carry[term]
    store(
        sums,
        offset + 2 * section_size,
        carried + load(sums, offset, LANES) * exits.gain[term] + block + exits.bias[term],
    )
    store(sums, offset + section_size, full(LANES, 0, np.float32))


@jit_force_inline
def _find_exit_classes(
    bounds: Array, first: int, sums: Array, offset: int, stride: int, score_count: int, limit: float
) -> Any:
    """Return each row's exit class, or -1. See `Plan.find_exit_classes`."""
    top = load(sums, offset, LANES)
    if score_count == 1:
        return where(top < -bounds[first], 0, where(top > bounds[first + 1], 1, -1))
    second = full(LANES, -np.inf, np.float32)
    bound = full(LANES, bounds[first], np.float32)
    leader = arange(LANES) & 0
    for score in range(1, score_count):
        value = load(sums, offset + score * stride, LANES)
        leads = value > top
        second = where(leads, top, where(value > second, value, second))
        top = where(leads, value, top)
        bound = where(leads, bounds[first + score], bound)
        leader = where(leads, score, leader)
    return where(_clip_values(top, -limit, limit) - _clip_values(second, -limit, limit) > bound, leader, -1)


@jit_internal
def apply_checkpoint(
    layout: ModelLayout,
    exits: ExitLayout,
    workspace: Workspace,
    outputs: Any,
    checkpoint: int,
    first: int,
    stop: int,
    active_count: int,
    binned_feature_count: int,
) -> int:
    """Apply `checkpoint` to batch rows `first:stop`, and move those that continue to `active_count`.

    `outputs` holds the flattened arrays of `Decisions`. The first `binned_feature_count` binned features
    are filled. Return the new `active_count`.
    """
    disable_unrolling()
    decisions, stages, evidence = outputs
    rows, sums, exit_classes, stride = workspace.rows, workspace.sums, workspace.exit_classes, layout.stride
    score_count = len(layout.initial_sums)
    section_size = score_count * stride
    is_final = checkpoint == len(layout.blocks)
    limit = exits.saturation[0] if is_final else np.float32(np.inf)
    for first_row in range(first, stop, LANES):
        row_count = min(LANES, stop - first_row)
        if not is_final:
            for score in range(score_count):
                _update_evidence(
                    exits, sums, checkpoint * score_count + score, score * stride + first_row, section_size
                )
            if len(stages):
                for i in range(first_row, first_row + row_count):
                    stages[rows[i]] = layout.blocks[checkpoint].stop_tree
                    for score in range(score_count):
                        evidence[rows[i] * score_count + score] = sums[2 * section_size + score * stride + i]

        offset = first_row if is_final else first_row + 2 * section_size
        exit_class = _find_exit_classes(
            exits.bounds, checkpoint * max(score_count, 2), sums, offset, stride, score_count, limit
        )
        if exits.is_exact and len(stages) and not is_final:
            exit_class = exit_class | -1
        if row_count == LANES and rows[first_row + LANES - 1] - rows[first_row] == LANES - 1:
            store(decisions, rows[first_row], astype(exit_class + 1, np.int64) - 1)
        else:
            store(exit_classes, 0, exit_class)
            for i in range(np.uint64(row_count)):
                decisions[np.uint32(rows[np.uint64(first_row) + i])] = exit_classes[i]

        keep_mask = mask_to_bits((exit_class < 0) & (arange(LANES) < row_count))
        if not keep_mask:
            continue
        compress_items(rows, active_count, first_row, keep_mask)
        for running in range(0, section_size, stride):
            source, target = running + first_row, running + active_count
            compress_items(sums, target, source, keep_mask)
            compress_items(sums, target + 2 * section_size, source + 2 * section_size, keep_mask)
        for index in range(binned_feature_count):
            if layout.binned_features[index].last_block > checkpoint:
                compress_items(
                    workspace.bins, index * stride + active_count, index * stride + first_row, keep_mask
                )
        active_count += count_bits(keep_mask)
    return active_count
