"""Reads Feather files and Arrow IPC streams, one stored record batch at a time."""

import io
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.ipc

from ede_cli.tables.arrow_table import ArrowTable, get_batch_size, make_empty_batch
from ede_cli.tables.table import Batch, ReadRequest, format_row_location


class FeatherTable(ArrowTable):
    """has_footer: `stream` is in the IPC file format, which needs seeking, and not in the stream format."""

    def __init__(
        self, name: str, request: ReadRequest, stream: io.BufferedReader, *, has_footer: bool
    ) -> None:
        super().__init__(name, request)
        self._stream, self._has_footer = stream, has_footer
        self._start_offset = stream.tell() if stream.seekable() else None

    def _read_batches(self) -> Iterator[Batch]:
        try:
            yield from self._split_record_batches(*self._open_reader())
        except (pa.ArrowException, UnicodeError) as error:
            raise self._make_format_error("Feather", error) from None

    def _open_reader(self) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        if self._start_offset is not None:
            self._stream.seek(self._start_offset)
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        if not self._has_footer:
            reader = pyarrow.ipc.open_stream(self._stream, options=options)
            return reader.schema, iter(reader)
        file = pyarrow.ipc.open_file(self._stream, options=options)

        def iterate_record_batches() -> Iterator[pa.RecordBatch]:
            for index in range(file.num_record_batches):
                self.fraction_read = (index + 1) / file.num_record_batches
                yield file.get_batch(index)

        return file.schema, iterate_record_batches()

    def _split_record_batches(
        self, stored_schema: pa.Schema, record_batches: Iterator[pa.RecordBatch]
    ) -> Iterator[Batch]:
        names = stored_schema.names
        features, extras = self._select_stored_columns(stored_schema, names)
        batch_size, row_count = get_batch_size(len(features)), 0

        def convert_rows(rows: pa.RecordBatch, start: int) -> Batch:
            return self._make_batch(
                [rows.column(index) for index in features],
                [(names[index], rows.column(index)) for index in extras],
                partial(format_row_location, self.name, start),
            )

        for rows in record_batches:
            # The IPC reader does not bounds-check string offsets or dictionary indices.
            rows.select(features + extras).validate(full=True)
            for start in range(0, len(rows), batch_size):
                yield convert_rows(rows.slice(start, batch_size), row_count + start)
            row_count += len(rows)
        if not row_count:
            yield convert_rows(make_empty_batch(stored_schema), 0)
