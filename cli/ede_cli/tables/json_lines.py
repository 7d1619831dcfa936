"""Reads JSON Lines. Arrow parses each block, and `json` handles the blocks that Arrow cannot type."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ede_cli.tables.arrow_arrays import convert_numpy_array, convert_strings
from ede_cli.tables.csv.blocks import MAX_RECORD_BYTES
from ede_cli.tables.csv.cell_parsing import NumberFormat, format_cell
from ede_cli.tables.table import Batch, ReadRequest
from ede_cli.tables.text_source import TextSource
from ede_cli.tables.text_table import TextTable
from ede_core.arrays import Array
from ede_core.errors import CellError, InputError
from ede_core.names import normalize_name

_MAX_EXACT_INTEGER = 2**53
_MAX_ARROW_DEPTH = 500  # Arrow recurses without a limit on nested values

type _Lines = dict[int, bytes]
"""The lines of a block that are not blank, by line number."""


class JsonLinesTable(TextTable):
    """The columns are the keys of the first block, or of the first object if the model has no names."""

    def __init__(self, name: str, request: ReadRequest, source: TextSource) -> None:
        super().__init__(name, request)
        self._source = source
        self._number_format = NumberFormat(request.options.decimal or ".", bool(request.options.decimal))
        self._feature_keys: list[str] = []
        self._extra_keys: list[str] = []
        self._first_keys: set[str] = set()
        self._string_keys: set[str] = set()  # Arrow would infer timestamps for these

    def _read_batches(self) -> Iterator[Batch]:
        head, chunks = self._source.read_chunks()
        for lines in self._split_lines(chain([head], chunks)):
            self.fraction_read = self._source.fraction_read
            yield self._parse_block(lines)

    def _split_lines(self, chunks: Iterable[bytes]) -> Iterator[_Lines]:
        remainder, line_number = b"", 1
        for chunk in chain(chunks, [b"\n"]):
            *lines, remainder = (remainder + chunk).split(b"\n")
            if block := {i: line for i, line in enumerate(lines, line_number) if line and not line.isspace()}:
                yield block
            line_number += len(lines)
            if len(remainder) > MAX_RECORD_BYTES:
                raise InputError(
                    f"{self.name}, line {line_number}: the line is longer than {MAX_RECORD_BYTES >> 20} MiB. "
                    "Write one JSON object per line."
                )

    def _parse_block(self, lines: _Lines) -> Batch:
        columns = self._read_with_arrow(lines)
        if columns is None:
            columns = self._read_with_json(lines)
        format_location = partial(_format_location, self.name, np.fromiter(lines, np.int64))
        if not self._feature_keys:
            self._select_keys([*columns], lines)
        for key in self._feature_keys + self._extra_keys:
            if key not in columns or columns[key].type == pa.null():
                columns[key] = pa.nulls(len(lines), pa.string())
        with self.add_error_location(format_location):
            self._check_other_keys(columns)
            features = [self._convert_feature(columns[key], i) for i, key in enumerate(self._feature_keys)]
        extras = [(key, columns[key]) for key in self._extra_keys]
        return self._parse_batch(features, extras, format_location, self._number_format)

    def _select_keys(self, keys: list[str], lines: _Lines) -> None:
        if self.request.schema.names is None:
            keys = [*self._decode_object(*next(iter(lines.items())))]
            self._first_keys = set(keys)
        with self.add_error_location(str):
            features, extras = self._select_columns(keys)
        self._feature_keys, self._extra_keys = [keys[i] for i in features], [keys[i] for i in extras]

    def _check_other_keys(self, columns: dict[str, pa.Array]) -> None:
        """Refuse a key that spells a selected key differently, in an object that has no value for that."""
        if self.request.schema.names is None and (
            new_keys := [k for k in columns if k not in self._first_keys]
        ):
            raise InputError(
                f"the model takes columns by position, but the first object lacks the key {new_keys[0]!r}. "
                "Write every key in it, with null for a missing value."
            )
        selected = {normalize_name(key): key for key in self._feature_keys + self._extra_keys}
        for key in columns.keys() - {*self._feature_keys, *self._extra_keys}:
            if (selected_key := selected.get(normalize_name(key))) is not None:
                is_misspelled = pc.and_(columns[key].is_valid(), columns[selected_key].is_null())
                if is_misspelled.true_count:
                    problem = f"other lines have the key {selected_key!r}. Use one spelling."
                    raise CellError(is_misspelled.to_pylist().index(True), f"key {key!r}", problem)

    def _convert_feature(self, values: pa.Array, index: int) -> pa.Array:
        schema = self.request.schema
        if pa.types.is_nested(values.type):
            raise CellError(
                values.is_valid().to_pylist().index(True),
                schema.describe_column(index),
                "the value is an object or an array. Write one flat object per row, as "
                "to_json(orient='records', lines=True) does.",
            )
        column = schema.columns[index]
        if values.type == pa.string():
            return values
        if column.levels is None:
            return values.cast(pa.float64(), safe=False)
        if values.type == pa.float64() and not column.is_text:
            return pc.replace_substring(values.cast(pa.string()), ".", self._number_format.mark)
        return values.cast(pa.string())

    def _read_with_arrow(self, lines: _Lines) -> dict[str, pa.Array] | None:
        """Return the columns by key, or `None` if a line is invalid or Arrow would change a value."""
        data = b"\n".join(lines.values())
        if any(
            len(line) > _MAX_ARROW_DEPTH and line.count(b"[") + line.count(b"{") > _MAX_ARROW_DEPTH
            for line in lines.values()
        ) or not all(line.lstrip().startswith(b"{") for line in lines.values()):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(pa.schema((key, pa.string()) for key in sorted(self._string_keys))),
            )
        except pa.ArrowException:
            return None
        if timestamp_keys := {field.name for field in table.schema if pa.types.is_timestamp(field.type)}:
            self._string_keys |= timestamp_keys
            return self._read_with_arrow(lines)
        if len(table) != len(lines):
            return None
        columns = {key: table[key].combine_chunks() for key in table.column_names}
        used_keys = self._feature_keys + self._extra_keys or [*columns]
        return None if any(_may_be_inexact(columns[key]) for key in used_keys if key in columns) else columns

    def _read_with_json(self, lines: _Lines) -> dict[str, pa.Array]:
        objects = [self._decode_object(line_number, line) for line_number, line in lines.items()]
        keys = dict.fromkeys(chain.from_iterable(objects))
        if self.request.schema.names is not None:
            used = {*map(normalize_name, [*self.request.schema.names, *self.request.extras])}
        else:
            used = {*map(normalize_name, self._feature_keys + self._extra_keys or objects[0])}
        unused_column = pa.nulls(len(objects))
        return {
            key: self._convert_values([row.get(key) for row in objects])
            if normalize_name(key) in used
            else unused_column
            for key in keys
        }

    def _decode_object(self, line_number: int, line: bytes) -> dict[str, Any]:
        try:
            value = json.loads(line.decode(), object_pairs_hook=_build_object)
        except json.JSONDecodeError as error:
            problem = f"invalid JSON at character {error.pos + 1} ({error.msg})"
        except (ValueError, RecursionError) as error:
            problem = str(error)
        else:
            if isinstance(value, dict):
                return value
            problem = "the value is not an object"
        raise InputError(f"{self.name}, line {line_number}: {problem}. Write one JSON object per line.")

    def _convert_values(self, values: list[Any]) -> pa.Array:
        """Convert values of one type to that type, and values of several types to strings."""
        values = [None if value != value else value for value in values]  # Python writes NaN among text too
        types = set(map(type, values)) - {type(None)}
        if len(types) == 1 and types <= {int, float, bool}:
            with suppress(OverflowError):
                numbers: Array = np.array(
                    [0 if value is None else value for value in values], next(iter(types))
                )
                return convert_numpy_array(numbers, np.array([value is not None for value in values]))
        if types and types <= {list, dict}:
            with suppress(pa.ArrowException, OverflowError, RecursionError):
                return pa.array(values)
        mark = self._number_format.mark
        return convert_strings([None if value is None else _format_value(value, mark) for value in values])


def _format_value(value: Any, mark: str | None) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else format_cell(value, mark or ".")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"the key {next(a for a, b in pairwise(keys) if a == b)!r} is repeated")
    return result


def _may_be_inexact(values: pa.Array) -> bool:
    """Return whether Arrow may have rounded a long integer, such as an id, to float64."""
    return values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= _MAX_EXACT_INTEGER


def _format_location(name: str, line_numbers: Array, row_index: int) -> str:
    return f"{name}, line {line_numbers[row_index]}"
