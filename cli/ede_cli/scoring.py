"""Batch scoring of a table, shared by `predict` and `audit`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import pyarrow as pa

from ede_cli.reporting.terminal import open_progress_bar, print_stderr
from ede_cli.tables.arrow_table import STRING_TYPES
from ede_cli.tables.csv.cell_parsing import parse_cells
from ede_cli.tables.table import Batch, Table
from ede_core.arrays import Array
from ede_core.errors import CellError, InputError
from ede_core.schema import Column
from ede_engine import on_compile

_MAX_SCORE_COUNT = 2**21  # per call; bounds memory for a narrow table with many classes


def announce_compilation() -> AbstractContextManager[object]:
    """Return a context manager that prints one notice when a kernel is first compiled."""
    return on_compile(_print_compilation_notice)


@cache
def _print_compilation_notice() -> None:
    print_stderr("compiling the kernels for this kind of model and table; later runs load them from a cache.")


def score_batches[T](
    table: Table, score: Callable[..., T], output_count: int, *, show_progress: bool = True
) -> Iterator[tuple[T, list[tuple[str, pa.Array]]]]:
    """Yield `score(X)` and the kept columns for each batch of `table`.

    If the request has base margin columns, `score` also receives their (rows, outputs) values.
    An input error is raised with its file, line and column.
    """
    chunk_size = max(1, _MAX_SCORE_COUNT // output_count)
    scored_row_count, kept_count = 0, len(table.request.keep)
    with open_progress_bar(enabled=show_progress) as report_progress:
        for batch in table:
            inputs = [batch.X]
            if table.request.base_margin:
                with table.add_error_location(batch.format_location):
                    inputs.append(_read_base_margin(batch, kept_count))
            kept = batch.extras[:kept_count]
            for start in range(0, max(len(batch), 1), chunk_size):
                with table.add_error_location(batch.format_location, start):
                    result = score(*(values[start : start + chunk_size] for values in inputs))
                yield result, [(name, values[start : start + chunk_size]) for name, values in kept]
            scored_row_count += len(batch)
            report_progress(
                f"{scored_row_count:,} rows",
                table.fraction_read or 0,
                None if table.fraction_read is None else 1,
            )


def _read_base_margin(batch: Batch, start: int) -> Array:
    """Return the extra columns from index `start` as a (rows, outputs) float64 array."""
    columns = []
    for name, values in batch.extras[start:]:
        description = f"column {name!r}"
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if values.type in STRING_TYPES:
            values = parse_cells(values.cast(pa.string()), Column(), batch.number_format, description)
        try:
            values = values.cast(pa.float64(), safe=False)
        except pa.ArrowException:
            raise InputError(
                f"{description} has the type {values.type}, but --base-margin needs numbers."
            ) from None
        if (is_missing := values.is_null(nan_is_null=True)).true_count:
            problem = "the base margin is missing. Give every row an offset, such as 0."
            raise CellError(is_missing.to_pylist().index(True), description, problem)
        columns.append(np.from_dlpack(values))
    return np.column_stack(columns)
