"""Reads a Parquet file, or a directory of them as Spark, Dask and Hive write one."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from ede_cli.tables.arrow_arrays import convert_strings
from ede_cli.tables.arrow_table import STRING_TYPES, ArrowTable, get_batch_size, make_empty_batch
from ede_cli.tables.csv.cell_parsing import NumberFormat, parse_cells
from ede_cli.tables.table import (
    Batch,
    ReadRequest,
    format_row_location,
)
from ede_core.errors import InputError

_BUFFER_BYTES = 2**16
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def list_parquet_files(directory: Path) -> list[Path]:
    """List the data files under `directory` in natural order, skipping names that start with _ or a dot."""

    def get_natural_sort_key(path: Path) -> list[str | int]:
        return [int(token) if i % 2 else token for i, token in enumerate(re.split(r"(\d+)", path.as_posix()))]

    if (directory / "_delta_log").is_dir():
        raise InputError(
            f"{directory} is a Delta table, whose files include deleted rows. Export it as Parquet."
        )
    parts = list(_walk_files(directory))
    if not parts:
        raise InputError(
            f"{directory} is a directory with no Parquet files in it. Name a table, or a directory of them."
        )
    return sorted(parts, key=get_natural_sort_key)


def _walk_files(directory: Path) -> Iterator[Path]:
    # Path.rglob silently skips symlinked and unreadable directories.
    for path in directory.iterdir():
        if "=" in path.name or not path.name.startswith(("_", ".")):
            yield from _walk_files(path) if path.is_dir() else [path]


class ParquetTable(ArrowTable):
    """Matches columns in each file separately: `pyarrow.dataset` would fill a missing column with nulls."""

    def __init__(self, name: str, request: ReadRequest, parts: Sequence[Path | BinaryIO]) -> None:
        super().__init__(name, request)
        self._root_name, self._parts = name, parts
        self._column_order: list[str] | None = None

    def _read_batches(self) -> Iterator[Batch]:
        for part_index, part in enumerate(self._parts):
            partitions = {}
            if isinstance(part, Path):
                self.name = str(part)
                pairs = (name.partition("=") for name in part.relative_to(self._root_name).parent.parts)
                partitions = {unquote(key): unquote(value) for key, equals, value in pairs if equals}
            try:
                for batch, fraction_read in self._read_part(part, partitions):
                    self.fraction_read = (part_index + fraction_read) / len(self._parts)
                    yield batch
            except (pa.ArrowException, UnicodeError) as error:
                raise self._make_format_error("Parquet", error) from None
        self.name = self._root_name

    def _read_part(self, part: Path | BinaryIO, partitions: dict[str, str]) -> Iterator[tuple[Batch, float]]:
        metadata = pyarrow.parquet.read_metadata(part)
        schema, stored_schema = self.request.schema, metadata.schema.to_arrow_schema()
        partitions = {key: value for key, value in partitions.items() if key not in stored_schema.names}
        names = [*stored_schema.names, *partitions]
        features, extras = self._select_stored_columns(stored_schema, names)
        with self.add_error_location(str):
            if schema.names is None:
                self._require_same_order([names[index] for index in features], partitions)
        column_names = [
            name
            for name in dict.fromkeys(names[index] for index in features + extras)
            if name not in partitions
        ]
        # Read categorical text as dictionary arrays, to avoid decoding and re-encoding it.
        dictionary_columns = [
            names[index]
            for index, column in zip(features, schema.columns, strict=True)
            if column.levels is not None
            and index not in extras
            and index < len(stored_schema)
            and stored_schema.field(index).type in STRING_TYPES
        ]
        row_count, start = metadata.num_rows, 0
        for rows in (
            _read_record_batches(part, metadata, column_names, dictionary_columns)
            if row_count
            else [make_empty_batch(stored_schema)]
        ):
            format_location = partial(format_row_location, self.name, start)
            columns = []
            with self.add_error_location(format_location):
                for i, (index, column) in enumerate(zip(features, schema.columns, strict=True)):
                    values = _get_column(rows, names[index], partitions)
                    if names[index] in partitions:
                        values = parse_cells(values, column, NumberFormat("."), schema.describe_column(i))
                    columns.append(values)
            kept = [(names[index], _get_column(rows, names[index], partitions)) for index in extras]
            start += len(rows)
            yield self._make_batch(columns, kept, format_location), start / max(row_count, 1)

    def _require_same_order(self, names: list[str], partitions: dict[str, str]) -> None:
        if set(names) & set(partitions):
            raise InputError(
                "the model takes columns by position, but a partition column has no position. "
                "Write the table without partitions."
            )
        self._column_order = self._column_order or names
        if names != self._column_order:
            raise InputError(
                "the model takes columns by position, but the files differ in their columns. "
                "Write every file with the same columns in the same order."
            )


def _read_record_batches(
    part: Path | BinaryIO,
    metadata: pyarrow.parquet.FileMetaData,
    column_names: list[str],
    dictionary_columns: list[str],
) -> Iterator[pa.RecordBatch]:
    batch_size = get_batch_size(len(column_names))
    with pyarrow.parquet.ParquetFile(
        part,
        metadata=metadata,
        read_dictionary=dictionary_columns,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
    ) as file:
        yield from file.iter_batches(batch_size, columns=column_names, use_threads=False)


def _get_column(rows: pa.RecordBatch, name: str, partitions: dict[str, str]) -> pa.Array:
    if name not in partitions:
        return rows[name]
    return pa.repeat(convert_strings([partitions[name].replace(_NULL_PARTITION, "")])[0], len(rows))
