"""The timer of the speed benchmarks. Uses only the standard library, so that peer environments can run it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

ROUND_COUNT = 3
ROUND_SECONDS = 0.04
PASS_COUNT = 3
"""Engines are timed alternately this many times, and the minimum is kept, to reject noise from other load."""


def measure_seconds_per_call(predict: Callable[[Any], Any], batches: Sequence[Any]) -> float:
    """Return the mean seconds per call in the fastest round, cycling through `batches`."""
    best_seconds, total_call_count, deadline = float("inf"), 0, time.perf_counter() + 1.0
    for _ in range(ROUND_COUNT + 1):
        call_count, burst_size, start = 0, 1, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            for index in range(total_call_count, total_call_count + burst_size):
                predict(batches[index % len(batches)])
            total_call_count, call_count, burst_size = (
                total_call_count + burst_size,
                call_count + burst_size,
                max(1, call_count // 4),
            )
        best_seconds = min(best_seconds, elapsed / call_count)
        if time.perf_counter() > deadline:  # long calls have low relative noise
            break
    return best_seconds
