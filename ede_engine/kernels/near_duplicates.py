"""Recognises rows that repeat an earlier row, which the guard must not count as independent trials.

`indices` arguments give the index, within a row, of each of the guard's compared features.
"""

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.guard_layout import (
    FLIP_CACHE_SIZE,
    NEW_FLIP_COUNT,
    QUANTILE_COUNT,
    RECENT_FLIP_COUNT,
    GuardLayout,
)
from ede_engine.native.jit import jit_force_inline, jit_internal, jit_ir_inline

MAX_DISTANCE = 0.03
"""The distance of near-duplicates. Independent rows of continuous features are about 0.33 apart."""
MAX_BURST_SPAN = 1000
"""Near-duplicates more than this many rows apart are independent: drift can be local."""


@jit_force_inline
def mix_bits(value: int) -> np.uint64:
    """Return SplitMix64's output for the state `value`."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit_internal
def is_near_duplicate(
    guard: GuardLayout, row: Array, indices: Array, other: Array, other_indices: Array
) -> bool:
    """Return whether at most `MAX_DISTANCE` of the model's splits separate `row` from `other`.

    Features that are zero in both rows are excluded, so that sparse rows are not all near-duplicates.
    """
    distance, total_weight = 0.0, 0.0
    for feature in range(len(indices)):
        a, b = np.float64(row[indices[feature]]), np.float64(other[other_indices[feature]])
        weight, start = guard.feature_weights[feature], feature * QUANTILE_COUNT
        if a != 0 or b != 0:
            total_weight += weight
        if a == b or (a != a and b != b):
            continue
        if not np.isfinite(a - b):
            distance += weight
        elif np.isnan(guard.quantiles[start]):  # Distinct category codes are at distance 1.
            distance += weight * min(1.0, abs(a - b) / min(1.0, abs(a) + abs(b)))
        else:
            crossed_count = 0
            for quantile in guard.quantiles[start : start + QUANTILE_COUNT]:
                crossed_count += (a <= quantile) != (b <= quantile)
            distance += weight * crossed_count / QUANTILE_COUNT
        if distance > MAX_DISTANCE:
            return False
    return distance <= MAX_DISTANCE * total_weight


@jit_ir_inline
def get_stored_row(guard: GuardLayout, index: int) -> Array:
    width = len(guard.stored_indices)
    return guard.stored_rows[index * width : (index + 1) * width]


@jit_force_inline
def store_row(guard: GuardLayout, index: int, row: Array, indices: Array) -> None:
    stored = get_stored_row(guard, index)
    for feature in range(len(indices)):
        stored[feature] = row[indices[feature]]


@jit_internal
def register_flip(guard: GuardLayout, row: Array, indices: Array, position: int) -> bool:
    """Store the flipped row at `position`. Return false if it is a cached flip or is near a recent one."""
    key = np.uint64(1)
    for index in indices:
        key = mix_bits(key ^ np.float64(row[index]).view(np.uint64))
    entry = key % np.uint64(FLIP_CACHE_SIZE)
    if guard.flip_hashes[entry] == key:
        return False
    guard.flip_hashes[entry] = key
    for index in range(RECENT_FLIP_COUNT):
        stored = get_stored_row(guard, index)
        is_recent = abs(position - guard.flip_positions[index]) <= MAX_BURST_SPAN
        if is_recent and is_near_duplicate(guard, row, indices, stored, guard.stored_indices):
            return False
    oldest = guard.counters[NEW_FLIP_COUNT] % RECENT_FLIP_COUNT
    store_row(guard, oldest, row, indices)
    guard.flip_positions[oldest] = position
    guard.counters[NEW_FLIP_COUNT] += 1
    return True
