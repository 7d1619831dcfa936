"""Measures the speed-up that `convert` and `demo` report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ede_cli.reporting.terminal import format_ratio
from ede_converters.averaging import AveragedReading
from ede_converters.timing import THREAD_CPU_CLOCK, measure_seconds_per_call
from ede_converters.verification.probes import sample_validation_probes
from ede_core.protocol import Reading
from ede_runtime.predictor import Predictor

_MAX_TIMED_ROWS = 65_536
_MAX_FRAMEWORK_STAGE_EVALUATIONS = 2_500_000  # rows times stages; under a second in any framework
_TIMING_BUDGET_SECONDS = 0.05  # seconds after which a measurement is not repeated


@dataclass(frozen=True)
class Speed:
    """Nanoseconds per row on one thread. Not saved, so that conversion stays reproducible."""

    exact: float
    early: float | None
    framework: float | None

    def __str__(self) -> str:
        ede_time = self.early or self.exact
        baselines = {"the framework": self.framework, "exact mode": self.exact if self.early else None}
        ratios = [
            f"{format_ratio(baseline_time / ede_time)} {name} ({baseline_time:,.0f} ns)"
            for name, baseline_time in baselines.items()
            if baseline_time
        ]
        return f"{ede_time:,.0f} ns a row on one thread" + (f": {', '.join(ratios)}" if ratios else "")


def measure_nanoseconds_per_row(call: Callable[[], object], row_count: int) -> float:
    """Return the single-threaded CPU time of `call` divided by `row_count`. The caller warms it up."""
    with threadpool_limits(1):
        seconds = measure_seconds_per_call(
            call, budget_seconds=_TIMING_BUDGET_SECONDS, clock=THREAD_CPU_CLOCK
        )
    return seconds * 1e9 / row_count


def measure_speed(predictor: Predictor, X: Any, framework_nanoseconds: float | None) -> Speed:
    """Time exact and early-exit prediction on `X`, on one thread with the guard off."""
    single_threaded = Predictor(predictor.sequence, predictor.plan, predictor.report, threads=1, guard=False)
    rows = X[:_MAX_TIMED_ROWS]

    def time_predict(exact: bool) -> float:
        single_threaded.predict(rows[:1024], exact=exact)
        return measure_nanoseconds_per_row(lambda: single_threaded.predict(rows, exact=exact), rows.shape[0])

    return Speed(
        time_predict(True), time_predict(False) if predictor.plan.can_exit else None, framework_nanoseconds
    )


def time_framework(reading: Reading, X: Any) -> float | None:
    """Return the framework's nanoseconds per row on a sample of `X`, or `None` if it cannot run.

    The oracle computes labels, margins and probabilities, so its time is divided by the number of
    outputs that it returned. This favours the framework.
    """
    if isinstance(reading, AveragedReading):
        member_times = [time_framework(member, X) for member in reading.members]
        return None if None in member_times else sum(filter(None, member_times))
    oracle, sequence = reading.oracle, reading.sequence
    if oracle is None:
        return None
    probes = sample_validation_probes(sequence.schema, X)
    row_count = min(
        X.shape[0], _MAX_TIMED_ROWS, max(len(probes), _MAX_FRAMEWORK_STAGE_EVALUATIONS // sequence.n_stages)
    )
    rows = probes.take(np.arange(row_count) % len(probes))
    try:
        answers = oracle(probes.take(np.arange(len(probes))))
    except Exception:  # the framework rejects these rows; the report already has a note
        return None
    pass_count = sum(answer is not None for answer in vars(answers).values())
    return measure_nanoseconds_per_row(lambda: oracle(rows), row_count) / pass_count
