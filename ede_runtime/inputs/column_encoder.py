"""Converts one raw input column to numbers: its values, or the codes of its categories."""

import reprlib
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from numbers import Real
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.encoding import NULL_VALUES, is_missing
from ede_core.errors import CellError
from ede_core.levels import format_level
from ede_core.names import format_list
from ede_core.schema import NULL_IS_MISSING, NULL_IS_REFUSED, Column
from ede_engine.text_hash import hash_strings
from ede_runtime.inputs.arrow import MAX_EXACT_INTEGER
from ede_runtime.inputs.level_table import MAX_KEY_BYTES, NOT_FOUND, LevelTable
from ede_runtime.inputs.raw_columns import (
    NAN,
    NONE,
    PANDAS_NA,
    DictionaryColumn,
    RawColumn,
    SparseColumn,
    StringColumn,
)

NUMBER_TYPES = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.int32, type(None)))
"""Types that `np.array(values, np.float64)` converts correctly. `None` becomes NaN."""

_CELL_ERRORS = (ValueError, OverflowError, TypeError)


class ColumnEncoder:
    """Encodes a column without levels as numbers. Invalid values raise `CellError`.

    distinguishes_nulls: apply `column.null_codes`. Otherwise every kind of null is the missing value.
    """

    dtype: type = np.float64

    def __init__(self, column: Column, title: str, *, distinguishes_nulls: bool) -> None:
        self.column, self.title = column, title
        self._null_codes = column.null_codes if distinguishes_nulls else ()
        self._last_dictionary: tuple[RawColumn | None, Array] = None, np.empty(0)

    def encode(self, raw: RawColumn) -> Array:
        if isinstance(raw, np.ndarray):
            return self.encode_numbers(raw)
        if isinstance(raw, StringColumn):
            return self._encode_strings(raw)
        if isinstance(raw, DictionaryColumn):
            return self._encode_dictionary(raw)
        return self.encode_numbers(raw.values) if isinstance(raw, SparseColumn) else self._encode_objects(raw)

    def encode_numbers(self, numbers: Array) -> Array:
        return numbers

    def encode_value(self, value: Any) -> float:
        """Encode one Python value, or raise one of `_CELL_ERRORS`."""
        if isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64):
            return float(value)
        if is_missing(value):
            return self._encode_null(value)
        raise ValueError(
            f"{reprlib.repr(value)} is not a number. Convert the column to numbers, with NaN for missing."
        )

    def _encode_null(self, value: Any) -> float:
        kind = NONE if value is None else PANDAS_NA if type(value).__name__ == "NAType" else NAN
        code = self._null_codes[kind] if self._null_codes else NULL_IS_MISSING
        if code == NULL_IS_REFUSED:
            raise ValueError(
                f"the pipeline does not treat {value!r} as the missing value that it was fitted with. "
                "Use the dtype and the missing value of the training column."
            )
        return np.nan if code == NULL_IS_MISSING else code

    def _encode_objects(self, values: list[Any]) -> Array:
        if not self._null_codes and NUMBER_TYPES.issuperset(map(type, values)):
            try:
                return np.array(values, np.float64)
            except OverflowError:
                pass  # the loop below names the row
        return self._encode_rows(values, range(len(values)))

    def _encode_rows(self, values: list[Any], rows: Sequence[int]) -> Array:
        """Encode `values` one at a time. `rows` holds the row index of each, for errors."""
        encoded: list[float] = []
        try:
            for value in values:
                encoded.append(self.encode_value(value))
        except _CELL_ERRORS as error:
            raise CellError(int(rows[len(encoded)]), self.title, str(error)) from None
        return np.array(encoded, self.dtype)

    def _encode_strings(self, raw: StringColumn) -> Array:
        array = raw.strings.dictionary_encode()
        indices = np.from_dlpack(array.indices.fill_null(-1) if array.null_count else array.indices)
        return self._encode_dictionary(DictionaryColumn(indices, array.dictionary.to_pylist(), raw.null_kind))

    def _encode_dictionary(self, raw: DictionaryColumn) -> Array:
        cached_values, cached_table = self._last_dictionary
        if raw.values is cached_values and raw.null_kind == NAN:
            return cached_table.take(raw.indices)
        try:
            encoded = self.encode(raw.values)
            table: Array = np.empty(len(encoded) + 1, self.dtype)
            table[:-1], table[-1] = encoded, self._encode_null(NULL_VALUES[raw.null_kind])
            if raw.is_categorical and raw.null_kind == NAN:
                self._last_dictionary = raw.values, table
            return table.take(raw.indices)
        except ValueError:
            # A dictionary may list an invalid value that no row uses.
            values = [*_convert_to_list(raw.values), NULL_VALUES[raw.null_kind]]
            used, first_rows, indices = np.unique(raw.indices, return_index=True, return_inverse=True)
            order = np.argsort(first_rows)
            table = np.empty(len(used), self.dtype)
            table[order] = self._encode_rows(
                [values[index] for index in used[order]], first_rows[order].tolist()
            )
            return table.take(indices)


class CategoryEncoder(ColumnEncoder):
    """Encodes a column with levels as codes."""

    dtype: type = np.float32

    def __init__(self, column: Column, title: str, *, distinguishes_nulls: bool) -> None:
        super().__init__(column, title, distinguishes_nulls=distinguishes_nulls)
        self._codes_by_float: dict[float, list[int]] = {}
        for level, code in column.codes.items():
            if not isinstance(level, str) and MAX_EXACT_INTEGER <= abs(level) < 2**64:
                self._codes_by_float.setdefault(float(level), []).append(code)
        self.has_float_collisions = any(len(codes) > 1 for codes in self._codes_by_float.values())
        self.exact_codes = {} if self.has_float_collisions else column.codes
        """The codes that a plain `dict` look-up may return, without `encode_value`."""
        if len(column.codes) >= 2**24:
            self.dtype = np.float64

    def encode_value(self, value: Any) -> float:
        column = self.column
        if is_missing(value):
            return self._encode_null(value)
        if column.level_type != "plain":
            value = self._format_level(value)
        if isinstance(value, float) and (codes := self._codes_by_float.get(value)):
            if len(codes) > 1:
                raise ValueError(
                    f"the float {value!r} is the rounded value of {len(codes)} categories. Pass it as "
                    "integers, with a nullable dtype such as Int64 if it has missing values."
                )
            return codes[0]
        if (code := column.codes.get(value)) is not None:
            return code
        if not column.levels and column.unseen == "error":
            raise ValueError(
                "the model stores no levels for this category column. Convert it again with levels "
                "(--levels FILE), or with category_codes=True (--category-codes) if the values are the "
                "training codes."
            )
        if column.levels and not isinstance(value, str if column.is_text else Real | Decimal | np.bool_):
            raise self._make_type_error(value, "text" if column.is_text else "numbers")
        return self._encode_unseen(value)

    def _encode_unseen(self, value: Any) -> float:
        column = self.column
        if column.unseen == "error":
            raise ValueError(
                f"the model does not know {reprlib.repr(value)}, only {format_list(column.levels or ())}. "
                "Map it to one of them."
            )
        return np.nan if column.unseen == "missing" else len(column.codes)

    def _format_level(self, value: Any) -> str:
        level_type = self.column.level_type
        try:
            return format_level(format_interval_struct(value, self.column), level_type)
        except ValueError:
            raise self._make_type_error(value, f"{level_type}s") from None

    def _make_type_error(self, value: Any, type_name: str) -> ValueError:
        levels = format_list(self.column.levels or ())
        return ValueError(
            f"{reprlib.repr(value)} cannot be one of its categories, which are {type_name}: {levels}."
        )

    def encode_numbers(self, numbers: Array) -> Array:
        if self._number_table is None:
            return self._encode_distinct_numbers(numbers)
        codes = np.empty(len(numbers), np.float32)
        if self._number_table.find_numbers(numbers.astype(np.float64), codes) >= 0:
            rows = np.flatnonzero(codes == NOT_FOUND)
            try:
                codes[rows] = self._encode_distinct_numbers(numbers[rows])
            except CellError as error:
                raise CellError(int(rows[error.row]), self.title, error.problem) from None
        return codes

    def _encode_distinct_numbers(self, numbers: Array) -> Array:
        distinct, indices = np.unique(numbers, return_inverse=True)
        return self._encode_dictionary(DictionaryColumn(indices, distinct.tolist()))

    def _encode_objects(self, values: list[Any]) -> Array:
        try:
            codes: Array = np.fromiter(
                map(self.exact_codes.get, values, repeat(NOT_FOUND)), self.dtype, len(values)
            )
        except TypeError:  # an unhashable value
            return self._encode_rows(values, range(len(values)))
        if len(rows := (codes == NOT_FOUND).nonzero()[0]):
            first_rows: dict[Any, int] = {}
            keys = [first_rows.setdefault((type(value := values[row]), value), row) for row in rows.tolist()]
            distinct_rows = list(first_rows.values())
            codes[distinct_rows] = self._encode_rows([value for _, value in first_rows], distinct_rows)
            codes[rows] = codes[keys]
        return codes

    def _encode_strings(self, raw: StringColumn) -> Array:
        if self._string_table is None or NULL_IS_REFUSED in self._null_codes:
            return super()._encode_strings(raw)
        null_code = self._encode_null(NULL_VALUES[raw.null_kind]) if self._null_codes else np.nan
        codes = np.empty(len(raw.strings), np.float32)
        row = self._string_table.find_strings(raw.strings, raw.offset_size, float(null_code), codes)
        if row >= 0:
            # All unseen text has the same outcome.
            np.copyto(codes, self._encode_rows([raw.strings[row].as_py()], [row]), where=codes == NOT_FOUND)
        return codes

    @cached_property
    def _string_table(self) -> LevelTable | None:
        levels = self.column.levels or ()
        keys = [level.encode(errors="surrogatepass") for level in levels if isinstance(level, str)]
        is_supported = self.column.level_type == "plain" and len(keys) == len(levels) < 2**24
        return LevelTable(keys) if is_supported and max(map(len, keys), default=0) <= MAX_KEY_BYTES else None

    @cached_property
    def _number_table(self) -> LevelTable | None:
        levels = self.column.levels or ()
        if len(levels) < 2**24 and all(not isinstance(x, str) and abs(x) < MAX_EXACT_INTEGER for x in levels):
            return LevelTable([np.float64(level).tobytes() for level in levels])
        return None


class HashedCategoryEncoder(CategoryEncoder):
    """Encodes a column whose levels are identified by `hash_category`."""

    def __init__(self, column: Column, title: str, *, distinguishes_nulls: bool) -> None:
        super().__init__(column, title, distinguishes_nulls=distinguishes_nulls)
        self.exact_codes = {}  # a cache of the text that matched a level

    def encode_value(self, value: Any) -> float:
        if is_missing(value):
            return self._encode_null(value)
        key = str(value) if type(value) is int else value
        if type(key) is str and (code := self.exact_codes.get(key)) is not None:
            return code
        if (code := self.column.find_hashed_code(value)) is None:
            return self._encode_unseen(value)
        if type(key) is str and len(self.exact_codes) < 2 * len(self.column.codes):
            self.exact_codes[key] = code
        return code

    def encode_numbers(self, numbers: Array) -> Array:
        if (
            numbers.dtype.kind in "iu"
            and len(numbers)
            and int(numbers.max()) - int(numbers.min()) < len(numbers)
        ):
            # Counting finds the distinct values faster than sorting.
            offsets = np.subtract(numbers, numbers.min(), dtype=np.int64, casting="unsafe")
            is_present = np.bincount(offsets) > 0
            distinct = [int(numbers.min()) + offset for offset in np.flatnonzero(is_present).tolist()]
            return self._encode_dictionary(DictionaryColumn((is_present.cumsum() - 1)[offsets], distinct))
        return self._encode_distinct_numbers(numbers)

    def _encode_strings(self, raw: StringColumn) -> Array:
        if raw.strings.null_count or self.column.unseen != "other" or self.dtype != np.float32:
            return ColumnEncoder._encode_strings(self, raw)
        _, offsets, data = raw.strings.buffers()
        hashes, codes = np.empty(len(raw.strings)), np.empty(len(raw.strings), np.float32)
        if len(hashes):
            bounds = np.frombuffer(
                offsets, f"i{raw.offset_size}", len(hashes) + 1, raw.strings.offset * raw.offset_size
            )
            hash_strings(
                np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds.astype(np.int64), hashes
            )
        if self._hash_table.find_numbers(hashes, codes) >= 0:
            codes[codes == NOT_FOUND] = len(self.column.codes)
        return codes

    @cached_property
    def _hash_table(self) -> LevelTable:
        return LevelTable([np.float64(digest).tobytes() for digest in self.column.hash_codes])


def format_interval_struct(value: Any, column: Column) -> Any:
    """Return an interval from Arrow or Polars as text, and any other value unchanged.

    They store only its bounds, so the closed side is taken from the column's levels.
    """
    if column.level_type != "interval" or not isinstance(value, dict) or value.keys() != {"left", "right"}:
        return value
    example = str((column.levels or ["(]"])[0])
    return f"{example[0]}{value['left']}, {value['right']}{example[-1]}"


def create_column_encoder(column: Column, title: str, *, distinguishes_nulls: bool) -> ColumnEncoder:
    if column.level_type == "hashed":
        return HashedCategoryEncoder(column, title, distinguishes_nulls=distinguishes_nulls)
    encoder_type = ColumnEncoder if column.levels is None else CategoryEncoder
    return encoder_type(column, title, distinguishes_nulls=distinguishes_nulls)


def _convert_to_list(raw: Any) -> list[Any]:
    if isinstance(raw, DictionaryColumn):
        values = [*_convert_to_list(raw.values), None]
        return [values[index] for index in raw.indices.tolist()]
    if isinstance(raw, StringColumn):
        return raw.strings.to_pylist()
    return raw if isinstance(raw, list) else raw.tolist()
