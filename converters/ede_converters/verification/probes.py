"""Probe rows, which both a framework and the converted model score, in a container that both accept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np

from ede_converters.verification import probe_tables
from ede_converters.verification.edge_rows import generate_edge_rows
from ede_core.arrays import Array
from ede_core.errors import CellError
from ede_core.protocol import StageSequence
from ede_core.schema import Schema
from ede_runtime.inputs.frames import get_frame_reader
from ede_runtime.inputs.matrices import convert_to_matrix
from ede_runtime.inputs.rows import InputBatch

_MAX_VALIDATION_ROWS = 200
_MAX_EDGE_ROWS = 640
_MAX_CELLS = 4_000_000


@dataclass(frozen=True)
class Probes:
    """A set of probe rows.

    kinds: (rows,) what each row tests. A framework that rejects one row often rejects all of its kind.
    take: returns the rows at the given indices, in the container that a user would pass.
    describe: returns a description of one row, for an error message.
    """

    kinds: Array
    take: Callable[[Array], Any]
    describe: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.kinds)


def sample_validation_probes(schema: Schema, X: Any, *, as_pandas: bool = False) -> Probes:
    """Return evenly spaced rows of `X`. A table keeps its container and dtypes, unless `as_pandas`."""
    batch = InputBatch(schema, X)
    sample_size = min(len(batch), _limit_row_count(schema, _MAX_VALIDATION_ROWS))
    rows = np.linspace(0, len(batch) - 1, sample_size, dtype=np.intp)
    if batch.has_names:
        batch.read_columns(0, 0)  # an unreadable dtype raises an `InputError` that names its column
    if reader := get_frame_reader(X):
        sample = probe_tables.sample_table(schema, reader, X, rows, as_pandas=as_pandas)
    elif batch.has_names:
        sample = probe_tables.sample_records(schema, X, rows)
    else:
        sample = convert_to_matrix(schema, X)[rows]
    return Probes(
        np.full(len(rows), "validation"),
        partial(probe_tables.take_rows, schema, sample),
        lambda row: f"validation row {rows[row]}",
    )


def generate_edge_probes(sequence: StageSequence, validation: Probes | None) -> Iterator[Probes]:
    """Yield edge rows in each container that the framework may accept, that of `validation` first."""
    schema, has_pandas = sequence.schema, probe_tables.is_pandas_installed()
    if validation is not None:
        template = validation.take(np.empty(0, np.intp))
        as_table = has_pandas and nw.dependencies.is_into_dataframe(template)
        if as_table or not schema.requires_names:
            yield _generate_probes(
                sequence, _encode_base_rows(schema, validation), template, as_table=as_table
            )
    if (schema.names or schema.categorical) and has_pandas:
        yield _generate_probes(sequence, None, None, as_table=True)
    if not schema.requires_names:
        yield _generate_probes(sequence, None, None, as_table=False)


def _generate_probes(
    sequence: StageSequence, base_rows: Array | None, template: Any, *, as_table: bool
) -> Probes:
    """template: an empty container whose float32 columns and sparsity the probes copy, or `None`."""
    schema = sequence.schema
    if nw.dependencies.is_pandas_dataframe(template):
        is_float32 = np.array([dtype == "float32" for dtype in template.dtypes])
    else:
        is_float32 = np.full(len(schema.columns), getattr(template, "dtype", None) == "float32")
    holds_codes = schema.arrays_hold_codes and not as_table
    max_rows = _limit_row_count(schema, _MAX_EDGE_ROWS)
    matrix, kinds, mutated_columns = generate_edge_rows(
        sequence, base_rows, max_rows, is_float32=is_float32, holds_codes=holds_codes
    )
    decoded = matrix if holds_codes else probe_tables.decode_levels(schema, matrix)

    def take_rows(rows: Array) -> Any:
        with np.errstate(over="ignore"):
            if as_table:
                return probe_tables.build_generated_table(schema, decoded[rows], is_float32)
            if decoded.dtype == object:
                return decoded[rows]
            values = decoded[rows].astype(np.float32 if is_float32.all() else np.float64)
        return _convert_to_sparse(schema, values) if hasattr(template, "tocsr") else values

    def describe_row(row: int) -> str:
        values, column = decoded[row].tolist(), mutated_columns[row]
        description = f"the generated row {values}" if len(values) <= 20 else "a generated row"
        return f"{description} ({kinds[row]} value {values[column]!r} in {schema.describe_column(column)})"

    return Probes(kinds, take_rows, describe_row)


def _limit_row_count(schema: Schema, row_count: int) -> int:
    return min(row_count, max(_MAX_CELLS // max(schema.slot_count, len(schema.columns)), 16))


def _encode_base_rows(schema: Schema, probes: Probes) -> Array:
    """Return the readable probes as a float64 matrix of column values, with categories as codes."""
    # An unread column may hold text, so the values of a column that is read are substituted for it.
    substitute = min(schema.source_columns)
    sources = tuple(substitute if index in schema.unread else index for index in range(len(schema.columns)))
    identity = replace(schema, precision="float64", sources=sources, steps=(), selected=None, missing=())
    return select_readable_rows(identity, probes, np.arange(len(probes)))[1].astype(np.float64)


def select_readable_rows(schema: Schema, probes: Probes, rows: Array) -> tuple[Array, Array]:
    """Return those of `rows` in which the schema refuses no value, and their features."""
    while len(rows):
        try:
            return rows, InputBatch(schema, probes.take(rows)).read_features()
        except CellError as error:
            rows = np.delete(rows, error.row)
    return rows, np.empty((0, schema.n_features))


def _convert_to_sparse(schema: Schema, values: Array) -> Any:
    from scipy.sparse import csr_matrix

    stored = np.nonzero(~np.isnan(values) if schema.absent == "missing" else values)
    return csr_matrix((values[stored], stored), values.shape)
