"""Times a function call. Imports only the standard library, so that any environment can use it."""

import math
import sys
import time
from collections.abc import Callable

# Wall time on a busy machine inflates a long call more than a short one, which distorts their ratio.
# Windows counts CPU time only in steps of 16 ms.
THREAD_CPU_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time


def measure_seconds_per_call(
    call: Callable[[], object],
    *,
    max_round_count: int = 5,
    min_round_seconds: float = 0.0,
    budget_seconds: float = math.inf,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Return the mean duration of `call` in the fastest of up to `max_round_count` rounds.

    A round makes at least one call, and continues until it has lasted `min_round_seconds`. No round
    starts after the rounds have taken more than `budget_seconds` in total. The caller warms up `call`.
    """
    best_seconds, total_seconds = math.inf, 0.0
    for _ in range(max_round_count):
        call_count, start = 0, clock()
        while True:
            # Read the clock once per burst, so that its cost does not dominate a short call.
            burst_size = max(1, call_count // 4)
            for _ in range(burst_size):
                call()
            call_count += burst_size
            if (elapsed := clock() - start) >= min_round_seconds:
                break
        best_seconds = min(best_seconds, elapsed / call_count)
        total_seconds += elapsed
        if total_seconds > budget_seconds:
            break
    return best_seconds
