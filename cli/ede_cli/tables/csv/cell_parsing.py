"""Parses cell text as a number, a category level or a missing value."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ede_cli.tables.arrow_arrays import convert_labels, convert_numpy_array
from ede_core.arrays import Array, Label
from ede_core.errors import CellError
from ede_core.names import format_list
from ede_core.schema import Column

# Missing-value tokens of pandas, R, Excel, databases, SAS and the UCI data sets.
MISSING_TOKENS = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#N/A", "#NA", "NaN", "nan", "-NaN", "-nan"}
    | {"NULL", "null", "None", "\\N", "?", "."}
)
_CASEFOLDED_MISSING_TOKENS = {token.casefold() for token in MISSING_TOKENS}
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y"], 1.0) | dict.fromkeys(["false", "f", "no", "n"], 0.0)

_GROUP_SEPARATORS = " '\u00a0\u202f\u2019"
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d?\d?([{other}{_GROUP_SEPARATORS}]\d\d\d)+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_INFINITY_PATTERN = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_MAX_DECIMAL_MARK_SAMPLES = 200
_MIN_GROUPED_CELLS = 3


def _strip_cell(text: str) -> str:
    # The parser keeps a field's quotes when a space follows the separator.
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def _find_valid_marks(cell: str) -> list[str]:
    """Return the decimal marks with which `cell` parses as a number."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]


def is_number(text: str) -> bool:
    cell = _strip_cell(text)
    return bool(_find_valid_marks(cell) or _INFINITY_PATTERN.fullmatch(cell))


def is_missing(text: str) -> bool:
    return _strip_cell(text).casefold() in _CASEFOLDED_MISSING_TOKENS


def is_boolean(text: str) -> bool:
    return _strip_cell(text).casefold() in _BOOLEANS


def format_cell(value: object, mark: str) -> str:
    """Format a typed value as text that `parse_cells` reads back exactly with the decimal `mark`."""
    return repr(value).removesuffix(".0").replace(".", mark) if isinstance(value, float) else str(value)


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most unambiguous `cells` use, or `None` if none has one."""
    marks_by_cell = (_find_valid_marks(_strip_cell(cell)) for cell in cells if "." in cell or "," in cell)
    mark_counts = Counter(
        islice((marks[0] for marks in marks_by_cell if len(marks) == 1), _MAX_DECIMAL_MARK_SAMPLES)
    )
    return max(".,", key=mark_counts.__getitem__) if mark_counts else None


def has_thousands_points(cells: Iterable[str]) -> bool:
    """Return whether `cells` mix integers with values like 1.234, which suggests thousands separators."""
    ambiguous_cells = [cell for cell in map(_strip_cell, cells) if len(_find_valid_marks(cell)) == 2]
    return _MIN_GROUPED_CELLS <= sum("." in cell for cell in ambiguous_cells) < len(ambiguous_cells)


@dataclass(frozen=True)
class NumberFormat:
    """The decimal mark of a file, if known, and whether the user set it with `--decimal`."""

    mark: str | None
    is_explicit: bool = False

    def parse_number(self, text: str) -> float:
        """Parse `text`, returning NaN for a missing value. Raise `ValueError` if it is invalid."""
        if self.mark == "." and "_" not in text:
            try:
                return float(text)
            except ValueError:
                pass
        cell = _strip_cell(text).replace("−", "-")
        if is_missing(cell):
            return math.nan
        if is_boolean(cell):
            return _BOOLEANS[cell.casefold()]
        if _INFINITY_PATTERN.fullmatch(cell):
            return float(cell)
        if not (marks := _find_valid_marks(cell)):
            raise ValueError(f"{text!r} is not a number. Correct it, or leave it empty if it is missing.")
        if len(marks) == 2 and not self.is_explicit and any(m in cell and m != self.mark for m in marks):
            raise ValueError(
                f"{text!r} is ambiguous: its mark may separate thousands or decimals. Name the file's "
                "decimal mark with --decimal point or --decimal comma."
            )
        if (mark := self.mark or marks[0]) not in marks:
            raise ValueError(
                f"{text!r} is not a number in a file whose decimal mark is {mark!r}. Use one mark throughout."
            )
        return float(re.sub(rf"[^\d{mark}eE+-]", "", cell).replace(mark, "."))


def parse_cells(
    text: pa.Array,
    column: Column,
    number_format: NumberFormat,
    column_description: str,
    case_matches: Counter[str] | None = None,
) -> pa.Array:
    """Parse strings as float64, or as a dictionary array if `column` has levels. Raise `CellError`.

    case_matches: receives the row count of each token that matched a level only by ignoring letter case.
    """
    if column.levels is None and number_format.mark == ".":
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    encoded = pc.dictionary_encode(text, null_encoding="encode")  # a null becomes the token None
    tokens = encoded.dictionary.to_pylist()

    def make_cell_error(token_index: int, problem: str) -> CellError:
        return CellError(encoded.indices.to_pylist().index(token_index), column_description, problem)

    parse_token = (
        number_format.parse_number if column.levels is None else _make_level_parser(column, number_format)
    )
    values: list[Any] = []
    try:
        for token in tokens:
            values.append(None if token is None else parse_token(token))
    except ValueError as error:
        raise make_cell_error(len(values), str(error)) from None

    if column.is_text and column.level_type != "hashed" and _are_category_codes(values, column):
        first = next(i for i, value in enumerate(values) if value is not None)
        problem = f"the column holds numbers, such as {values[first]!r}, but its categories are text"
        raise make_cell_error(
            first, f"{problem}: {format_list([*column.codes])}. Pass their names, not their codes."
        )
    if column.is_text and column.level_type != "hashed" and case_matches is not None and values != tokens:
        token_indices: Array = np.from_dlpack(encoded.indices)
        row_counts = np.bincount(token_indices, minlength=len(tokens)).tolist()
        for token, value, row_count in zip(tokens, values, row_counts, strict=True):
            if value is not None and _normalize_level(token) != _normalize_level(value):
                case_matches[token] += row_count
    if column.levels is not None:
        return (
            encoded
            if values == tokens and not text.null_count
            else _rebuild_dictionary(encoded, values, column)
        )
    numbers = np.array(values, np.float64)
    binary = np.isin(numbers, (0, 1))
    boolean_indices = [i for i in np.flatnonzero(binary).tolist() if is_boolean(tokens[i])]
    if boolean_indices and not (binary | np.isnan(numbers)).all():
        problem = (
            f"{tokens[boolean_indices[0]]!r} is not a number, and the column holds more than true and false."
        )
        raise make_cell_error(boolean_indices[0], f"{problem} Correct it.")
    return convert_numpy_array(numbers, ~np.isnan(numbers)).take(encoded.indices)


def _are_category_codes(values: list[str | None], column: Column) -> bool:
    """Return whether `values` are all numeric although no level of `column` is."""
    present = [value for value in values if value is not None]
    return (
        len(present) > 1 and all(map(is_number, present)) and not any(is_number(str(v)) for v in column.codes)
    )


def _rebuild_dictionary(
    encoded: pa.DictionaryArray, values: list[Label | None], column: Column
) -> pa.DictionaryArray:
    distinct: dict[Label, int] = {}
    codes = np.array([-1 if v is None else distinct.setdefault(v, len(distinct)) for v in values], np.int32)
    token_indices: Array = np.from_dlpack(encoded.indices)
    codes = codes.take(token_indices)  # several times faster than Arrow's take
    indices = convert_numpy_array(codes, codes >= 0)
    # Prepend a level so that the dictionary has the levels' type, which the frameworks require.
    type_prefix = [""] if column.is_text else [*column.codes][:1]
    return pa.DictionaryArray.from_arrays(
        indices, convert_labels([*type_prefix, *distinct])[len(type_prefix) :], safe=False
    )


def _make_level_parser(column: Column, number_format: NumberFormat) -> Callable[[str], Label | None]:
    """Return a function that maps a cell to its level, `None` if missing, or its own value if unseen."""

    def parse_text_level(text: str) -> Label | None:
        if text in column.codes:
            return text
        key = _normalize_level(text)
        for ignore_case, lookup_key in ((False, key), (True, key.casefold())):
            if len(matches := _group_levels_by_key(column, ignore_case).get(lookup_key, [])) == 1:
                return matches[0]
        return None if key in MISSING_TOKENS else text

    def parse_hashed_level(text: str) -> Label | None:
        # A column that was trained as integers or booleans may be written as 007, 7.0 or True.
        key = _normalize_level(text)
        integer = re.fullmatch(r"([-+]?\d{1,20})(\.0*)?", key)
        integer_text = str(int(integer[1])) if integer else {"true": "1", "false": "0"}.get(key, key)
        known = (form for form in (text, key, integer_text) if column.find_hashed_code(form) is not None)
        return next(known, None if key in MISSING_TOKENS else text)

    def parse_numeric_level(text: str) -> Label | None:
        # Parse long integer identifiers directly, because float64 would round them.
        if re.fullmatch(r"\s*-?\d{16,19}\s*", text) and abs(int(text)) < 2**63:
            return int(text)
        value = number_format.parse_number(text)
        if math.isnan(value):
            return None
        if isinstance(next(iter(column.codes), None), bool):
            if value not in (0, 1):
                raise ValueError(f"{text!r} is neither true nor false. Correct it.")
            return bool(value)
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    if column.level_type == "hashed":
        return parse_hashed_level
    return parse_text_level if column.is_text else parse_numeric_level


def _normalize_level(text: str) -> str:
    """Normalize what exporting can change: outer spaces, Unicode form and the case of true and false."""
    key = unicodedata.normalize("NFC", _strip_cell(text))
    return key.lower() if key.lower() in ("true", "false") else key


@cache
def _group_levels_by_key(column: Column, ignore_case: bool) -> dict[str, list[str]]:
    levels_by_key = defaultdict(list)
    for level in column.codes:
        if isinstance(level, str):
            key = _normalize_level(level)
            levels_by_key[key.casefold() if ignore_case else key].append(level)
    return levels_by_key
