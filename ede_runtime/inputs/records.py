"""Reads rows that carry their own column names: mappings, named tuples and structured arrays."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.schema import Schema
from ede_runtime.inputs.columns import locate_columns
from ede_runtime.inputs.raw_columns import RawColumn


def get_record_keys(row: Any) -> Sequence[Any] | None:
    """Return the column names of one row, or `None` if it has only positions."""
    # A pyspark.sql.Row keeps its names in `__fields__`.
    if (fields := getattr(row, "_fields", None) or getattr(row, "__fields__", None)) is not None:
        return fields
    if isinstance(row, np.void):
        return row.dtype.names
    return list(row.keys()) if hasattr(row, "keys") else None


def read_record(schema: Schema, row: Any) -> list[Any]:
    """Return the values of a row that has names, in the order of the schema's columns."""
    keys = get_record_keys(row)
    if keys is None:
        raise InputError(f"this {type(row).__name__} has no column names, unlike row 0. Use one kind of row.")
    if schema.names is None and isinstance(row, Mapping):
        raise InputError("this model has no feature names. Pass the row as a sequence, in training order.")
    try:
        indices = locate_columns(schema, keys) or range(len(keys))
    except InputError as error:
        if isinstance(row, tuple) and any(key[1:].isdigit() for key in keys if key.startswith("_")):
            hint = "itertuples() renames columns that are not Python identifiers: use to_dict('records')."
            raise InputError(f"{error} {hint}") from None
        raise
    values = list(row.values()) if isinstance(row, Mapping) else list(row)
    return [values[index] for index in indices]


class RecordsReader:
    """A `FrameReader` for a list of rows that have names. Its columns are the schema's."""

    is_framework_input, is_arrow_input = False, False

    def __init__(self, schema: Schema, rows: Sequence[Any]) -> None:
        try:
            if not schema.names or set(map(type, rows)) != {dict}:
                raise KeyError
            # One pass over the rows touches each dict once, which is faster than a pass for each column.
            records = map(itemgetter(*schema.names), rows)
            self._values = list(chain.from_iterable(records) if len(schema.names) > 1 else records)
        except KeyError:
            self._values = list(chain.from_iterable(_read_records(schema, rows)))
        self._names = list(schema.names or range(len(schema.columns)))

    def get_names(self, table: Any) -> list[Any]:
        return self._names

    def read_matrix(self, table: Any, start: int, stop: int) -> Array | None:
        return None

    def get_columns(self, table: Any, indices: Sequence[int]) -> list[Any]:
        return list(indices)

    def read_column(self, column: Any, start: int, stop: int) -> RawColumn:
        column_count = len(self._names)
        return self._values[start * column_count + column : stop * column_count : column_count]


def _read_records(schema: Schema, rows: Sequence[Any]) -> list[list[Any]]:
    records: list[list[Any]] = []
    try:
        for row in rows:
            records.append(read_record(schema, row))
    except InputError as error:
        raise InputError(f"row {len(records)}: {error}") from None
    return records


class StructuredArrayReader:
    """A `FrameReader` for a one-dimensional NumPy array with named fields."""

    is_framework_input, is_arrow_input = False, False

    def get_names(self, table: Any) -> list[Any]:
        return list(table.dtype.names)

    def read_matrix(self, table: Any, start: int, stop: int) -> Array | None:
        return None

    def get_columns(self, table: Any, indices: Sequence[int]) -> list[Any]:
        return [table[table.dtype.names[index]] for index in indices]

    def read_column(self, column: Any, start: int, stop: int) -> RawColumn:
        values = column[start:stop]
        if values.ndim != 1:
            raise ValueError(f"each value has the shape {values.shape[1:]}")
        if type(values) is np.ma.MaskedArray:
            return values.tolist()
        return values if values.dtype.kind in "fiub" else convert_to_objects(values)


def convert_to_objects(values: Array) -> list[Any]:
    """Like `tolist`, which would turn nanosecond timestamps into integers."""
    return list(values) if values.dtype.kind in "mM" else values.tolist()
