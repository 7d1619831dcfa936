"""Reads delimited text. Arrow parses each block, and `cell_parsing` handles the tokens that it rejects."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import pyarrow.csv

from ede_cli.reporting.terminal import format_count
from ede_cli.tables.csv.blocks import (
    Block,
    BlockSplitter,
    Record,
    get_block_scale,
    get_first_lines,
    is_blank,
    make_encoding_error,
    parse_records,
)
from ede_cli.tables.csv.cell_parsing import (
    MISSING_TOKENS,
    NumberFormat,
    has_thousands_points,
    infer_decimal_mark,
    is_boolean,
)
from ede_cli.tables.csv.layout import find_layout, get_sample_line_count
from ede_cli.tables.table import (
    Batch,
    ReadRequest,
    make_read_error,
)
from ede_cli.tables.text_source import TextSource
from ede_cli.tables.text_table import TextTable
from ede_core.errors import InputError
from ede_runtime.parallel import resolve_thread_count

_SAMPLE_LINES = 60
_MAX_PARSER_THREADS = 6  # each holds a block in memory; more would outpace the predictor
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_NULL_TOKENS = sorted(
    {pad + form for text in MISSING_TOKENS for form in (text, text.lower()) for pad in ("", " ")}
)


class DelimitedTable(TextTable):
    def __init__(self, name: str, request: ReadRequest, source: TextSource) -> None:
        super().__init__(name, request)
        self._source = source

    def _read_batches(self) -> Iterator[Batch]:
        head, chunks = self._source.read_chunks()
        lines = get_first_lines(head, get_sample_line_count(self.request.schema))
        if lines and b"\0" in lines[0]:
            raise make_encoding_error(self.name, self.request.options.encoding, "it holds NUL bytes")
        with self.add_error_location(str):
            self._configure_parser(lines)
        layout = self._layout
        chunks = chain([head[sum(map(len, lines[: layout.start])) :]], chunks)
        del head
        blocks = BlockSplitter(self.name, chunks, layout.separator, layout.start + 1)
        batch = None
        max_thread_count = _MAX_PARSER_THREADS // get_block_scale(len(self.request.schema.columns))
        thread_count = min(resolve_thread_count(self.request.threads), max_thread_count)
        for batch in _parse_in_parallel(self._parse_block, blocks, thread_count):
            self.fraction_read = self._source.fraction_read
            yield batch
        if batch is None:
            yield self._parse_block(Block(bytearray(), layout.start + 1))
        # In a one-column table, a blank line is an empty row.
        dropped_count = blocks.trailing_row_count + blocks.trailing_blank_count * (len(layout.names) == 1)
        if dropped_count:
            self._notes.append(f"dropped {format_count(dropped_count, 'empty row')} at the end.")

    def _configure_parser(self, lines: list[bytes]) -> None:
        """Infer the layout, number format and column types, which all parser threads share, from `lines`."""
        schema, options = self.request.schema, self.request.options
        self._layout = layout = find_layout(lines, schema, self.request.has_header)
        self._notes += layout.notes
        self._feature_indices, self._extra_indices = self._select_columns(
            layout.names, layout.index + layout.padding
        )
        columns = dict(zip(self._feature_indices, schema.columns, strict=True))
        self._numeric_indices = [index for index, column in columns.items() if not column.is_text]
        mark = options.decimal or infer_decimal_mark(
            row[index] for row in layout.sample for index in self._numeric_indices
        )
        self._number_format = NumberFormat(mark, is_explicit=options.decimal is not None)
        # Decimal-comma locales export with semicolons or tabs, where a point may separate thousands.
        is_mark_ambiguous = layout.separator == ";" or (
            layout.separator == "\t"
            and mark is None
            and any(
                has_thousands_points(row[index] for row in layout.sample) for index in self._numeric_indices
            )
        )
        self._default_mark = None if is_mark_ambiguous else "."

        self._text_types = {
            index: pa.string() if column.levels is None else _DICTIONARY_TYPE
            for index, column in columns.items()
        }
        self._text_types |= dict.fromkeys(self._extra_indices + layout.padding, pa.string())
        self._numeric_types = self._text_types | {
            index: pa.float64()
            for index, column in columns.items()
            if column.levels is None
            and index not in self._extra_indices
            and not any(is_boolean(row[index]) for row in layout.sample[:_SAMPLE_LINES])
        }

    def _parse_block(self, block: Block) -> Batch:
        names = self._layout.names
        fields, number_format = self._parse_columns(block)
        format_location = partial(self._format_location, block)
        with self.add_error_location(format_location):
            self._check_padding({index: fields[index] for index in self._layout.padding}, names)
        return self._parse_batch(
            [fields[index] for index in self._feature_indices],
            [(names[index], fields[index]) for index in self._extra_indices],
            format_location,
            number_format,
        )

    def _parse_columns(self, block: Block) -> tuple[dict[int, pa.Array], NumberFormat]:
        """Return the columns of `block` by index, and the number format for those that remain strings."""
        mark = self._number_format.mark or self._default_mark
        with suppress(pa.ArrowInvalid):
            fields = self._read_with_arrow(block.data, self._numeric_types, mark)
            if mark is not None:
                return fields, replace(self._number_format, mark=mark)
            return fields, NumberFormat(self._infer_mark(fields))
        try:
            fields = self._read_with_arrow(block.data, self._text_types, None)
        except pa.ArrowInvalid as error:
            raise self._find_field_count_error(block) or make_read_error(self.name, error) from None
        if self._number_format.mark:
            return fields, self._number_format
        return fields, NumberFormat(self._infer_mark(fields) or self._default_mark)

    def _infer_mark(self, fields: dict[int, pa.Array]) -> str | None:
        texts = (fields[index] for index in self._numeric_indices if fields[index].type != pa.float64())
        return infer_decimal_mark(cell for text in texts for cell in text.unique().to_pylist())

    def _read_with_arrow(
        self, data: bytearray, types: dict[int, pa.DataType], mark: str | None
    ) -> dict[int, pa.Array]:
        separator, column_count = self._layout.separator, len(self._layout.names)
        # Arrow rejects input with no rows, so append one and slice it off below.
        is_empty = not data or data.isspace()
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data + _make_empty_row(separator, column_count) if is_empty else data),
            pyarrow.csv.ReadOptions(
                column_names=[str(index) for index in range(column_count)],
                use_threads=False,
                block_size=len(data) + 3 * column_count,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                # With one column, a blank line is a row whose value is missing.
                ignore_empty_lines=column_count > 1,
                invalid_row_handler=lambda row: "skip" if is_blank(row.text, separator) else "error",
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(index): data_type for index, data_type in types.items()},
                include_columns=[str(index) for index in types],
                null_values=_NULL_TOKENS,
                decimal_point=mark or "\x01",  # occurs in no number, so only integers parse
                check_utf8=False,
            ),
        )
        if is_empty:
            table = table.slice(0, len(table) - 1)
        return {index: _combine_chunks(table[str(index)]) for index in types}

    def _iterate_records(self, block: Block) -> Iterator[Record]:
        block_records = parse_records(block.data.splitlines(keepends=True), self._layout.separator)
        return (record for record in block_records if not record.blank or len(self._layout.names) == 1)

    def _format_location(self, block: Block, row_index: int) -> str:
        record = next(islice(self._iterate_records(block), row_index, None))
        return f"{self.name}, line {block.line + record.line}"

    def _find_field_count_error(self, block: Block) -> InputError | None:
        column_count = len(self._layout.names)
        for record in self._iterate_records(block):
            if len(record.fields) != column_count and not record.blank:
                remedy = f"Write one field per column, and quote values that hold {self._layout.separator!r}"
                if (
                    len(record.fields) == column_count + 1
                    and not self._layout.sample
                    and any(self._layout.names)
                ):
                    remedy += ". If rows start with their names, as R writes them, give that column a heading"
                return InputError(
                    f"{self.name}, line {block.line + record.line}: the row has "
                    f"{format_count(len(record.fields), 'field')}, "
                    f"but the table has {format_count(column_count, 'column')}. {remedy}."
                )
        return None


def _make_empty_row(separator: str, column_count: int) -> bytes:
    return separator.join(['""'] * column_count).encode() + b"\n"


def _combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _parse_in_parallel(
    parse: Callable[[Block], Batch], blocks: Iterable[Block], thread_count: int
) -> Iterator[Batch]:
    """Yield `parse(block)` in input order, parsing at most `thread_count` blocks ahead."""
    if thread_count == 1:
        yield from map(parse, blocks)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(parse, blocks, buffersize=thread_count)
