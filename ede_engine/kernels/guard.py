"""The drift guard: selects rows to audit, records their flips in CUSUM tests, and trips.

After answering a request of `row_count` rows `X` with early exit, a caller runs:

    position, audited_count = count_request(guard, row_count), 0
    while position >= 0 and (count := select_audit_rows(guard, position, row_count, audited_count, rows)):
        exact[:count] = the full model's decisions on X[rows[:count]]
        record_audits(guard, X, guard.feature_indices, rows[:count], exact, decisions)
        audited_count += count
    if is_tripped(guard): answer the request again, exactly

Selection depends on a hash of the row counter and on earlier audits, never on a row's values. So each audited
row of a class flips at that class's own rate, and the tests need no weights. All functions are thread-safe.
"""

import math

import numpy as np

from ede_core.arrays import Array
from ede_engine.kernels.near_duplicates import (
    get_stored_row,
    is_near_duplicate,
    mix_bits,
    register_flip,
    store_row,
)
from ede_engine.layout.guard_layout import (
    ALL_FLIPS,
    AUDITED_COUNT,
    BURST_ROW_COUNT,
    CUSUMS_PER_KIND,
    FULL_AUDIT_END,
    NEW_FLIP_COUNT,
    NEW_FLIPS,
    RECENT_FLIP_COUNT,
    ROW_COUNT,
    TRIPPED_AT,
    WEIGHTED_ROW_COUNT,
    GuardLayout,
)
from ede_engine.native.atomics import acquire_lock, fetch_add, release_lock
from ede_engine.native.jit import jit_force_inline, jit_internal, jit_ir_inline

WARM_UP_ROWS = 2048
"""The first rows are all audited. After n rows, at least `WARM_UP_ROWS / n` of the rows are."""
MIN_SAMPLE_SIZE = 256
"""The fewest rows audited at once, unless the request is smaller. Smaller samples cost more per row."""
SMALL_REQUEST_BONUS, MAX_BONUS_ROWS = 3, 600
"""Small requests cost more per row, so more of their rows can be audited in the same fraction of the time."""
BURST_SAMPLING_INTERVAL = 64
"""Of the rows that continue a burst of near-duplicates, one in this many is a trial of `ALL_FLIPS`."""


@jit_force_inline
def is_tripped(guard: GuardLayout) -> bool:
    return guard.counters[TRIPPED_AT] >= 0


@jit_force_inline
def _compute_sample_size(guard: GuardLayout, position: int, row_count: int) -> int:
    """Return the number of rows to audit in the request at `position`, outside a full audit."""
    budget = row_count + min(SMALL_REQUEST_BONUS * row_count, MAX_BONUS_ROWS)
    expected_size = max(budget / guard.audit_interval, row_count * WARM_UP_ROWS / (position + row_count))
    min_size = min(row_count, MIN_SAMPLE_SIZE)
    if expected_size >= min_size:
        return min(row_count, int(expected_size))
    uniform = np.int64(mix_bits(position) >> np.uint64(11)) * 2.0**-53
    return min_size if uniform * min_size < expected_size else 0


@jit_force_inline
def count_request(guard: GuardLayout, row_count: int) -> int:
    """Count a request of at least one row. Return the number of earlier rows, or -1 if no audit is due."""
    position = fetch_add(guard.counters, ROW_COUNT, row_count)
    is_full_audit = guard.counters[AUDITED_COUNT] < guard.counters[FULL_AUDIT_END]
    return position if is_full_audit or _compute_sample_size(guard, position, row_count) else -1


@jit_internal
def select_audit_rows(
    guard: GuardLayout, position: int, row_count: int, audited_count: int, rows: Array
) -> int:
    """Write the indices of the request's next rows to audit into int64 `rows`, and return their number.

    audited_count: the sum of the earlier results for this request. No row is selected twice.
    """
    count = _compute_sample_size(guard, position, row_count) - audited_count
    full_audit_count = guard.counters[FULL_AUDIT_END] - guard.counters[AUDITED_COUNT]
    if full_audit_count > 0:
        count = max(count, full_audit_count, MIN_SAMPLE_SIZE)
    count = min(count, row_count - audited_count, len(rows))
    if count <= 0 or is_tripped(guard):
        return 0
    # A coprime stride near the golden ratio visits every row once and spreads any prefix evenly.
    stride = int(row_count * 0.618) | 1
    while math.gcd(stride, row_count) > 1:
        stride += 2
    row = (np.int64(mix_bits(~position) >> np.uint64(2)) + stride * audited_count) % row_count
    for index in range(count):
        rows[index] = row
        row += stride
        if row >= row_count:
            row -= row_count
    return count


@jit_ir_inline
def _get_cusums(guard: GuardLayout, stratum: int, kind: int) -> Array:
    start = (2 * stratum + kind) * CUSUMS_PER_KIND
    return guard.cusums[start : start + CUSUMS_PER_KIND]


@jit_force_inline
def _add_trial(guard: GuardLayout, stratum: int, kind: int, is_flip: bool) -> None:
    for cusum in _get_cusums(guard, stratum, kind):
        cusum.total += is_flip * cusum.flip_increment - cusum.trial_decrement


@jit_force_inline
def _extend_full_audit(guard: GuardLayout, row_count: float) -> None:
    end = guard.counters[AUDITED_COUNT] + math.ceil(min(row_count, guard.max_full_audit_rows))
    guard.counters[FULL_AUDIT_END] = max(guard.counters[FULL_AUDIT_END], end)


@jit_force_inline
def _check_cusums(guard: GuardLayout, stratum: int, has_new_flip: bool) -> bool:
    """Clip a stratum's sums at zero, start a full audit above the warning level, and return the alarm."""
    is_alarm = False
    for kind in (NEW_FLIPS, ALL_FLIPS):
        for cusum in _get_cusums(guard, stratum, kind):
            cusum.total = max(cusum.total, 0.0)
            is_alarm |= cusum.total >= cusum.threshold
            excess = cusum.total - cusum.flip_increment - guard.warning_level[0]
            if kind == NEW_FLIPS and has_new_flip and excess > 0:
                # Audit until the sum would be back at the warning level if no more rows flipped.
                rows_per_trial = guard.counters[AUDITED_COUNT] / guard.strata[stratum].audited_count
                _extend_full_audit(guard, excess / cusum.trial_decrement * rows_per_trial)
    return is_alarm


@jit_internal
def record_audits(
    guard: GuardLayout, X: Array, feature_indices: Array, rows: Array, exact: Array, decisions: Array
) -> None:
    """Record the audits of `X[rows]`, and set `decisions[rows]` to their exact decisions.

    X, decisions: the whole request's (rows, features) values and (rows,) early class indices.
    feature_indices: the index in a row of `X` of each of `guard.feature_indices`.
    exact: the full model's class index for each of `rows`.
    """
    counters, is_per_class = guard.counters, len(guard.strata) > 1
    acquire_lock(guard.lock)
    total_row_count, new_flip_count = counters[ROW_COUNT], counters[NEW_FLIP_COUNT]
    position = max(total_row_count - len(X), 0)
    weight = (total_row_count - counters[WEIGHTED_ROW_COUNT]) / len(rows)
    counters[WEIGHTED_ROW_COUNT] = total_row_count
    counters[AUDITED_COUNT] += len(rows)
    for index, row in enumerate(rows):
        stratum, is_flip = exact[index] * is_per_class, decisions[row] != exact[index]
        decisions[row] = exact[index]
        totals = guard.strata[stratum]
        totals.audited_count += 1
        totals.flip_count += is_flip
        totals.weighted_rows += weight
        totals.weighted_flips += weight * is_flip

        if row:
            is_in_burst = is_near_duplicate(guard, X[row], feature_indices, X[row - 1], feature_indices)
        else:
            previous_row = get_stored_row(guard, RECENT_FLIP_COUNT)
            is_in_burst = is_near_duplicate(
                guard, X[row], feature_indices, previous_row, guard.stored_indices
            )
        if not is_in_burst:
            is_new_flip = is_flip and register_flip(guard, X[row], feature_indices, position + row)
            _add_trial(guard, stratum, NEW_FLIPS, is_new_flip)
        elif is_flip:
            _extend_full_audit(guard, 1)  # The next row probably flips too.
        counters[BURST_ROW_COUNT] += is_in_burst
        if not is_in_burst or counters[BURST_ROW_COUNT] % BURST_SAMPLING_INTERVAL == 0:
            _add_trial(guard, stratum, ALL_FLIPS, is_flip)
    store_row(guard, RECENT_FLIP_COUNT, X[len(X) - 1], feature_indices)

    # The sums are tested once per sample, so the order of a request's rows does not matter.
    has_new_flip = counters[NEW_FLIP_COUNT] > new_flip_count
    for index in range(min(len(rows), len(guard.strata))):
        stratum = index if len(rows) >= len(guard.strata) else exact[index]
        if _check_cusums(guard, stratum, has_new_flip) and not is_tripped(guard):
            counters[TRIPPED_AT] = position
    release_lock(guard.lock)
