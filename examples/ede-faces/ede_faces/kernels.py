"""numba kernels for integral images, stump evaluation and split search.

Integral images are uint32 and may wrap: a window's sums fit in 31 bits, so their differences are exact.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit

from ede_faces import Array

MIN_RUN_LENGTH, MAX_RUN_LENGTH, GATHER_BATCH_SIZE = 32, 1024, 64
COMPACTION_RATIO = 6
BIN_COUNT, BIN_RANGE = 256, 2.0


def _compile_kernel(function: Callable[..., Any]) -> Any:
    dispatcher = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no writable cache directory: compile in each process
        dispatcher.enable_caching()
    return dispatcher


@_compile_kernel
def compute_integral_image(pixels: Array, window_size: int, noise_std: float) -> tuple[Array, Array]:
    """Return the integral image and each window's standard deviation, plus `noise_std` in quadrature."""
    height, width = pixels.shape
    sums = np.zeros((height + 1, width + 1), np.uint32)
    squares = np.zeros((window_size + 1, width + 1), np.uint32)  # only the latest rows are needed
    window_stds = np.ones((height - window_size + 1, width + 1), np.float32)
    inverse_area = 1 / window_size**2
    for y in range(height):
        row, above, below = pixels[y], sums[y][1:], sums[y + 1][1:]
        squares_above, squares_below = (
            squares[y % (window_size + 1)][1:],
            squares[(y + 1) % (window_size + 1)][1:],
        )
        total = total_squares = np.int64(0)
        for x in range(width):
            value = np.int64(row[x])
            total += value
            total_squares += value * value
            below[x], squares_below[x] = above[x] + total, squares_above[x] + total_squares
        top = y + 1 - window_size
        if top >= 0:
            a, c, out = sums[top], sums[y + 1], window_stds[top]
            e, g = squares[top % (window_size + 1)], squares[(y + 1) % (window_size + 1)]
            b, d, f, h = a[window_size:], c[window_size:], e[window_size:], g[window_size:]
            for x in range(width - window_size + 1):
                mean = np.int32(a[x] - b[x] - c[x] + d[x]) * inverse_area
                mean_square = np.int32(e[x] - f[x] - g[x] + h[x]) * inverse_area
                out[x] = np.sqrt(np.float32(mean_square - mean * mean + noise_std * noise_std))
    return sums, window_stds


@njit(inline="always")
def _load_feature(corners: Array, areas: Array, stump: int) -> tuple[Any, ...]:
    """Return the corner offsets and areas of `stump` as a tuple, which stays in registers."""
    c = corners[stump]
    return c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], areas[stump, 0], areas[stump, 1]


@njit(inline="always")
def _compute_contrast(sums: Array, feature: tuple[Any, ...], position: Any) -> np.float32:
    """Return the difference of the two rectangle means, times both areas so that it is an integer."""
    a, b, c, d, e, f, g, h, first_area, second_area = feature
    first = sums[position + a] - sums[position + b] - sums[position + c] + sums[position + d]
    second = sums[position + e] - sums[position + f] - sums[position + g] + sums[position + h]
    return np.float32(np.int32(first * second_area - second * first_area))


@_compile_kernel
def add_votes(
    sums: Array,
    window_stds: Array,
    positions: Array,
    corners: Array,
    areas: Array,
    scaled_thresholds: Array,
    votes: Array,
    output_rows: Array,
    out: Array,
) -> bool:
    """Add `votes[s, k]` to `out[output_rows[s] + k]`. Return False if a position is out of range."""
    passed = np.empty(MAX_RUN_LENGTH, np.int32)
    start = 0
    while start < len(positions):
        # Neighbouring windows read neighbouring sums, so a run of them needs no gather and vectorises.
        batch, run_length = positions[start : start + MAX_RUN_LENGTH], 1
        if len(batch) >= MIN_RUN_LENGTH and batch[MIN_RUN_LENGTH - 1] == batch[0] + MIN_RUN_LENGTH - 1:
            while run_length < len(batch) and batch[run_length] == batch[0] + run_length:
                run_length += 1
        batch_size = run_length if run_length >= MIN_RUN_LENGTH else min(GATHER_BATCH_SIZE, len(batch))
        for row in range(batch_size):
            if not 0 <= batch[row] < len(window_stds):
                return False
        origin, offset = np.uint64(batch[0]), np.uint64(start)
        for stump in range(len(scaled_thresholds)):
            feature, scaled_threshold = _load_feature(corners, areas, stump), scaled_thresholds[stump]
            if run_length >= MIN_RUN_LENGTH:
                for row in range(batch_size):
                    position = origin + np.uint64(row)
                    passed[row] = (
                        _compute_contrast(sums, feature, position) > scaled_threshold * window_stds[position]
                    )
            else:
                for row in range(batch_size):
                    position = np.uint64(batch[row])
                    passed[row] = (
                        _compute_contrast(sums, feature, position) > scaled_threshold * window_stds[position]
                    )
            for k in range(votes.shape[1]):
                output_row, below, above = output_rows[stump] + k, votes[stump, k, 0], votes[stump, k, 1]
                for row in range(batch_size):
                    out[output_row, offset + np.uint64(row)] += above if passed[row] else below
        start += batch_size
    return True


@_compile_kernel
def run_cascade(
    sums: Array,
    window_stds: Array,
    windows_per_row: int,
    corners: Array,
    areas: Array,
    scaled_thresholds: Array,
    votes: Array,
    rejection_thresholds: Array,
) -> tuple[Array, Array]:
    """Return the positions that are never rejected, and the window count by stumps evaluated.

    A window is rejected when its running sum falls below `rejection_thresholds[stump]`. `window_stds` has
    shape (rows, stride), with `windows_per_row` windows in each row.
    """
    stump_count, stride, flat_stds = len(scaled_thresholds), window_stds.shape[1], window_stds.ravel()
    accepted, exits, accepted_count = (
        np.empty(len(flat_stds), np.int64),
        np.zeros(stump_count + 1, np.int64),
        0,
    )
    totals, positions = np.empty(windows_per_row, np.float32), np.empty(windows_per_row, np.uint64)
    rejected = np.float32(-np.inf)
    for y in range(len(window_stds)):
        origin, active_count, stump = np.uint64(y * stride), windows_per_row, 0
        totals[:] = 0
        # While many windows are active, vectorised scoring of the whole row is cheaper than compaction.
        while stump < stump_count and active_count * COMPACTION_RATIO > windows_per_row:
            feature, scaled_threshold, rejection_threshold = (
                _load_feature(corners, areas, stump),
                scaled_thresholds[stump],
                rejection_thresholds[stump],
            )
            below, above, remaining_count = votes[stump, 0], votes[stump, 1], np.int32(0)
            for x in range(windows_per_row):
                position = origin + np.uint64(x)
                total = totals[x] + (
                    above
                    if _compute_contrast(sums, feature, position) > scaled_threshold * flat_stds[position]
                    else below
                )
                totals[x] = rejected if total < rejection_threshold else total
            for x in range(windows_per_row):
                remaining_count = np.int32(remaining_count + (totals[x] > rejected))
            stump += 1
            exits[stump], active_count = exits[stump] + active_count - remaining_count, int(remaining_count)
        write_index = np.uint64(0)
        for x in range(windows_per_row):
            total = totals[x]
            totals[write_index], positions[write_index] = total, origin + np.uint64(x)
            write_index += np.uint64(total > rejected)
        while stump < stump_count and active_count:
            feature, scaled_threshold, rejection_threshold = (
                _load_feature(corners, areas, stump),
                scaled_thresholds[stump],
                rejection_thresholds[stump],
            )
            write_index = np.uint64(0)
            for x in range(active_count):
                position = positions[x]
                total = (
                    totals[x]
                    + votes[
                        stump,
                        np.uint64(
                            _compute_contrast(sums, feature, position)
                            > scaled_threshold * flat_stds[position]
                        ),
                    ]
                )
                totals[write_index], positions[write_index] = total, position
                write_index += np.uint64(total >= rejection_threshold)
            stump += 1
            exits[stump], active_count = (
                exits[stump] + active_count - np.int64(write_index),
                int(np.int64(write_index)),
            )
        for x in range(active_count):
            accepted[accepted_count + x] = positions[x]
        exits[stump_count] += active_count
        accepted_count += active_count
    return accepted[:accepted_count], exits


@_compile_kernel
def find_best_splits(
    sums: Array, window_stds: Array, is_face: Array, weights: Array, corners: Array, areas: Array
) -> tuple[Array, Array]:
    """Return each feature's minimum exponential loss and its threshold. Window i is at position i."""
    losses, thresholds = np.full(len(corners), np.inf), np.zeros(len(corners), np.float32)
    bin_indices, histogram = np.empty(len(window_stds), np.uint16), np.empty(2 * BIN_COUNT, np.float32)
    scales = (BIN_COUNT / (2 * BIN_RANGE) / window_stds).astype(np.float32)
    positive_weight, negative_weight = weights[is_face].sum(), weights[~is_face].sum()
    smoothing = (positive_weight + negative_weight) / len(weights)
    middle, lowest, highest = np.float32(BIN_COUNT / 2), np.float32(0), np.float32(BIN_COUNT - 1)
    for index in range(len(corners)):
        feature, inverse_area = (
            _load_feature(corners, areas, index),
            np.float32(1 / (areas[index, 0] * areas[index, 1])),
        )
        for row in range(len(bin_indices)):
            value = _compute_contrast(sums, feature, np.uint64(row)) * inverse_area * scales[row] + middle
            bin_indices[row] = 2 * np.int32(min(max(value, lowest), highest)) + is_face[row]
        histogram[:] = 0
        for row in range(len(bin_indices)):
            histogram[bin_indices[row]] += weights[row]
        negative_below = positive_below = 0.0
        for bin_index in range(BIN_COUNT - 1):
            negative_below += histogram[2 * bin_index]
            positive_below += histogram[2 * bin_index + 1]
            below = (positive_below + smoothing) * (negative_below + smoothing)
            above = (abs(positive_weight - positive_below) + smoothing) * (
                abs(negative_weight - negative_below) + smoothing
            )
            loss = np.sqrt(below) + np.sqrt(above)
            if loss < losses[index]:
                losses[index], thresholds[index] = loss, (2 * (bin_index + 1) / BIN_COUNT - 1) * BIN_RANGE
    return losses, thresholds
