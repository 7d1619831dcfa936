"""The Python interface of the drift guard. Its logic is in `ede_engine/kernels/guard.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ede_core.arrays import Array
from ede_core.protocol import StageSequence
from ede_core.report import Report
from ede_engine.layout.guard_layout import AUDITED_COUNT, ROW_COUNT, TRIPPED_AT, build_guard_layout
from ede_engine.native.structs import NativeStruct
from ede_engine.request.builder import reference_guard_kernels
from ede_engine.request.layout import COUNT_REQUEST, RECORD_AUDITS, SELECT_AUDIT_ROWS

MAX_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class GuardState:
    """A snapshot of the guard, for monitoring.

    active: a bound was certified, and the guard is enabled.
    tripped: the flip rate exceeded the tolerance, and early exit is disabled.
    rows: the number of rows answered under the guard.
    audited, flips: the number of rows also evaluated exactly, and the number of those that had flipped.
    flip_rates: the estimated flip rate of each class in `classes_`, or one rate under an overall bound.
        Each audited row is weighted by the number of rows that it represents.
    evidence: the largest CUSUM as a fraction of its alarm threshold, from 0 to 1.
    tripped_at: the number of rows answered before the batch that tripped the guard.
    """

    active: bool
    tripped: bool
    rows: int
    audited: int
    flips: int
    flip_rates: tuple[float, ...]
    evidence: float
    tripped_at: int | None


class Guard:
    """Owns one guard's native state. `layout` and `struct` exist only if the guard is `active`.

    Pass each early-exit request to `count_request`, and to `audit_request` unless the result is negative.
    """

    def __init__(self, sequence: StageSequence, report: Report, *, enabled: bool) -> None:
        self.active = enabled and report.guarantee in ("per-class", "overall") and 0 < report.tolerance < 1
        self._first_trip: dict[None, tuple[int]] = {}
        self._recorders: dict[np.dtype, Callable[..., None]] = {}
        if self.active:
            self.layout = build_guard_layout(sequence, report)
            self.struct = NativeStruct(self.layout)

    @property
    def row_count(self) -> int:
        return int(self.layout.counters[ROW_COUNT]) if self.active else 0

    @property
    def tripped_at(self) -> int | None:
        return self._first_trip.get(None, (None,))[0]

    @property
    def is_alarmed(self) -> bool:
        """Whether a kernel has tripped the guard, or `mark_tripped` was called."""
        return self.active and self.layout.counters[TRIPPED_AT] >= 0

    @property
    def state(self) -> GuardState:
        tripped = self.tripped_at is not None
        if not self.active:
            return GuardState(False, tripped, 0, 0, 0, (), float(tripped), self.tripped_at)
        strata, cusums = self.layout.strata.copy(), self.layout.cusums.copy()
        rates = strata["weighted_flips"] / np.where(strata["weighted_rows"] > 0, strata["weighted_rows"], 1)
        audited_count = int(self.layout.counters[AUDITED_COUNT])
        evidence = 1.0 if tripped else float((cusums["total"] / cusums["threshold"]).max().clip(0, 1))
        return GuardState(
            True,
            tripped,
            self.row_count,
            audited_count,
            int(strata["flip_count"].sum()),
            tuple(rates.tolist()),
            evidence,
            self.tripped_at,
        )

    @cached_property
    def count_request(self) -> Callable[[int], int]:
        """`count_request(row_count)` returns the request's position, or -1 if no audit is due."""
        return self._bind_kernel(COUNT_REQUEST)

    def audit_request(
        self,
        position: int,
        features: Array,
        decisions: Array,
        predict_exact: Callable[[Array], Array],
        feature_indices: Array | None = None,
    ) -> bool:
        """Audit a sample of a request, correct its `decisions` in place, and return the alarm flag.

        features, decisions: (rows, features) values and contiguous (rows,) int64 early class indices.
        predict_exact: returns the full model's int64 class indices for some rows of `features`.
        feature_indices: the sorted indices of the sequence's features that `features` holds, if not all.
        """
        compared = self.layout.feature_indices
        if feature_indices is not None:
            compared = np.searchsorted(feature_indices, compared)
        record_audits, row_count = self._get_recorder(features.dtype), len(features)
        buffer, audited_count = np.empty(min(row_count, MAX_SAMPLE_SIZE), np.int64), 0
        while count := self._select_rows(position, row_count, audited_count, buffer):
            rows = buffer[:count]
            record_audits(features, compared, rows, predict_exact(features[rows]), decisions)
            audited_count += count
        return bool(self.is_alarmed)

    def load_kernels(self, dtype: np.dtype) -> None:
        """Compile or load every kernel that requests with features of `dtype` can need."""
        _ = self.count_request, self._select_rows, self._get_recorder(dtype)

    def mark_tripped(self, previous_row_count: int) -> bool:
        """Mark the guard as tripped after `previous_row_count` rows. Return true only to the first caller."""
        entry = (previous_row_count,)
        is_first = self._first_trip.setdefault(None, entry) is entry  # Atomic, and unlike a lock, fork-safe.
        if is_first and self.active:
            self.layout.counters[TRIPPED_AT] = previous_row_count
        return is_first

    @cached_property
    def _select_rows(self) -> Callable[..., int]:
        return self._bind_kernel(SELECT_AUDIT_ROWS)

    def _bind_kernel(self, index: int, dtype: DTypeLike = np.float64) -> Callable[..., Any]:
        kernel = reference_guard_kernels(self.struct, np.dtype(dtype))[index]
        return partial(kernel.dispatcher.compile(kernel.argument_types), self.struct.address)

    def _get_recorder(self, dtype: np.dtype) -> Callable[..., None]:
        if dtype not in self._recorders:
            self._recorders[dtype] = self._bind_kernel(RECORD_AUDITS, dtype)
        return self._recorders[dtype]
