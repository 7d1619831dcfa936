"""Reads Arrow arrays through their buffers. Arrow's own `to_numpy` imports pandas, which is slow."""

from functools import cache
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_runtime.inputs.raw_columns import NAN, DictionaryColumn, RawColumn, StringColumn

MAX_EXACT_INTEGER = 2**53


def read_arrow_column(column: Any, start: int, stop: int, null_kind: int) -> RawColumn:
    """Read rows `start:stop` of an Arrow array or chunked array. `null_kind` applies to text and booleans."""
    array = column if stop - start == len(column) else column.slice(start, stop - start)
    if (chunk_count := getattr(array, "num_chunks", None)) is not None:
        array = array.chunk(0) if chunk_count == 1 else array.combine_chunks()
    match _get_layouts().get(array.type.id):
        case "string":
            return StringColumn(array, 4, null_kind)
        case "large_string":
            return StringColumn(array, 8, null_kind)
        case "string_view":
            return StringColumn(array.cast("large_string"), 8, null_kind)
        case "float":
            return _read_numbers(array, np.nan)
        case "integer":
            # The dtype depends on the whole column, and not on how the batch is divided into chunks.
            return _read_nullable_integers(array) if column.null_count else np.from_dlpack(array)
        case "boolean":
            flags = _unpack_bits(array, 1)
            if not column.null_count:
                return flags.view(bool)
            return DictionaryColumn(
                _fill_nulls(array, flags.view(np.int8), -1), np.array([False, True]), null_kind
            )
        case "null":
            return np.full(len(array), np.nan)
        case "dictionary":
            values = read_arrow_column(array.dictionary, 0, len(array.dictionary), null_kind)
            return DictionaryColumn(_read_indices(array), values, _get_null_kind(values, null_kind), True)
        case "temporal":
            array = array.dictionary_encode()
            return DictionaryColumn(_read_indices(array), array.dictionary.to_pylist())
    return [np.nan if value is None else value for value in array.to_pylist()]


@cache
def _get_layouts() -> dict[int, str]:
    """Return the reading method for each Arrow type id. One look-up is faster than `pyarrow.types` tests."""
    import pyarrow as pa

    types_by_layout = {
        "string": [pa.string()],
        "large_string": [pa.large_string()],
        "string_view": [pa.string_view()],
        "float": [pa.float16(), pa.float32(), pa.float64()],
        "integer": [pa.type_for_alias(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)],
        "boolean": [pa.bool_()],
        "null": [pa.null()],
        "dictionary": [pa.dictionary(pa.int8(), pa.string())],
        "temporal": [pa.date32(), pa.date64(), pa.timestamp("s")],
    }
    return {arrow_type.id: layout for layout, types in types_by_layout.items() for arrow_type in types}


def _get_null_kind(values: RawColumn, null_kind: int) -> int:
    return NAN if isinstance(values, np.ndarray) else null_kind


def _read_indices(array: Any) -> Array:
    return _read_numbers(array.indices, np.int32(-1)).astype(np.intp, copy=False)


def _read_nullable_integers(array: Any) -> RawColumn:
    integers = _read_numbers(array, 0)
    return convert_nullable_integers(integers, _fill_nulls(array, np.zeros(len(array), bool), True))


def convert_nullable_integers(integers: Array, is_null: Array) -> RawColumn:
    """Return float64 with NaN for null if that is exact, and otherwise a dictionary of the integers."""
    floats = np.where(is_null, np.nan, integers)
    if not (np.abs(floats) >= MAX_EXACT_INTEGER).any():
        return floats
    distinct, indices = np.unique(integers, return_inverse=True)
    return DictionaryColumn(np.where(is_null, -1, indices), distinct)


def _read_numbers(array: Any, fill_value: Any) -> Array:
    if not array.null_count:
        return np.from_dlpack(array)
    data = array.from_buffers(array.type, len(array), [None, array.buffers()[1]], offset=array.offset)
    return _fill_nulls(array, np.from_dlpack(data), fill_value)


def _fill_nulls(array: Any, values: Array, fill_value: Any) -> Array:
    return np.where(_unpack_bits(array, 0), values, fill_value) if array.null_count else values


def _unpack_bits(array: Any, buffer_index: int) -> Array:
    first_byte, first_bit = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer_index] or b"", np.uint8)[first_byte:]
    return np.unpackbits(packed, count=first_bit + len(array), bitorder="little")[first_bit:]
