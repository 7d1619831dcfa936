"""Splits a batch into cache-sized chunks and distributes them among threads."""

import math
from collections import deque
from collections.abc import Callable
from numbers import Integral
from threading import Thread

import numpy as np

from ede_core.arrays import Array
from ede_core.encoding import ColumnValues
from ede_core.errors import CellError, InputError
from ede_engine.native.float_mode import preserve_subnormals
from ede_runtime.cpu_quota import count_available_cpus
from ede_runtime.inputs.rows import InputBatch

MAX_CHUNK_ROWS = 65_536
TARGET_CHUNK_VALUES, MAX_CHUNK_VALUES = 2**21, 2**23
"""A chunk of wide rows may exceed the target to fill the engine's tiles, but never the maximum."""
MIN_STAGES_PER_THREAD = 2_000_000
"""The number of stage evaluations that justifies starting a thread: about half a millisecond of work."""
CHUNKS_PER_THREAD, MIN_CHUNK_ROWS = 3, 16_384
"""Several chunks per thread balance the load when a thread starts late or runs slowly."""


def resolve_thread_count(threads: int | None) -> int:
    """Validate `threads`. None means the number of CPUs available to this process."""
    if threads is None:
        return count_available_cpus()
    if not isinstance(threads, Integral) or threads < 1:
        raise InputError(f"threads must be a whole number of 1 or more, or None, not {threads!r}.")
    return int(threads)


@preserve_subnormals
def map_chunks(
    score: Callable[[ColumnValues], tuple[Array, ...]],
    batch: InputBatch,
    output_count: int,
    max_threads: int,
    stages_per_row: float,
) -> tuple[Array, ...]:
    """Call `score` on the column values of each chunk of `batch`, and concatenate each of its results."""
    row_count = len(batch)
    if row_count <= 1:
        return score(batch.read_columns())
    thread_count = max(1, min(max_threads, int(row_count * stages_per_row / MIN_STAGES_PER_THREAD)))
    chunk_size = _compute_chunk_size(row_count, max(batch.width, 2 * output_count), thread_count)
    if chunk_size >= row_count:
        return score(batch.read_columns())

    results = tuple(np.empty((row_count, *a.shape[1:]), a.dtype) for a in score(batch.read_columns(0, 0)))
    pending_starts, errors = deque(range(0, row_count, chunk_size)), dict[int, BaseException]()

    def score_pending_chunks() -> None:
        while not errors:
            try:
                start = pending_starts.popleft()
            except IndexError:
                return
            try:
                stop = start + chunk_size
                columns = batch.read_columns(start, stop)
                try:
                    parts = score(columns)
                except CellError as error:
                    raise CellError(start + error.row, error.column, error.problem) from None
                for result, part in zip(results, parts, strict=True):
                    result[start:stop] = part
            except BaseException as error:
                errors[start] = error

    # A persistent pool would hang after a fork. The calling thread scores chunks while the workers start.
    worker_threads = [Thread(target=score_pending_chunks) for _ in range(thread_count - 1)]
    for thread in worker_threads:
        thread.start()
    score_pending_chunks()
    for thread in worker_threads:
        thread.join()
    if errors:
        raise errors[min(errors)]  # The error of the first invalid row, whichever thread raised it.
    return results


def _compute_chunk_size(row_count: int, values_per_row: int, thread_count: int) -> int:
    """Return a chunk size, in rows, that gives each thread the same number of chunks."""
    rows_to_fill_tiles = min(1024, MAX_CHUNK_VALUES // values_per_row)
    max_size = min(MAX_CHUNK_ROWS, max(TARGET_CHUNK_VALUES // values_per_row, rows_to_fill_tiles, 1))
    chunk_count = math.ceil(row_count / max_size)
    if thread_count > 1:
        chunk_count = max(chunk_count, min(CHUNKS_PER_THREAD * thread_count, row_count // MIN_CHUNK_ROWS))
    return math.ceil(row_count / (thread_count * math.ceil(chunk_count / thread_count)))
