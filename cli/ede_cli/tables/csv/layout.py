"""Infers the separator and header of a text table from its first lines and the model's columns."""

from collections import Counter
from dataclasses import dataclass

from ede_cli.reporting.terminal import format_count
from ede_cli.tables.csv.blocks import Record, parse_records
from ede_cli.tables.csv.cell_parsing import is_boolean, is_missing, is_number
from ede_core.errors import InputError
from ede_core.names import format_list, normalize_name
from ede_core.schema import Schema

# In order of preference. Commas and spaces come last because they also occur inside values.
_SEPARATORS = "\t;|, "
_INDEX_NAMES = ("", "Unnamed: 0")  # index headers written by pandas and R, or read back by pandas
_MIN_SEQUENCE_LENGTH = 6
_SAMPLE_CELLS, _MIN_SAMPLE_LINES = 10_000, 60


@dataclass(frozen=True)
class Layout:
    """The structure of a text table.

    names: one for each field of a row; all empty without a header.
    start: the number of lines before the first row.
    sample: the fields of the first rows.
    index: `[0]` if the first column holds row labels, else empty.
    padding: indices of the unnamed, empty columns produced by trailing separators.
    """

    separator: str
    names: list[str]
    start: int
    sample: list[list[str]]
    index: list[int]
    padding: list[int]
    notes: list[str]


def get_sample_line_count(schema: Schema) -> int:
    """Return the number of lines to pass to `find_layout`."""
    return max(_MIN_SAMPLE_LINES, _SAMPLE_CELLS // len(schema.columns))


def find_layout(
    lines: list[bytes], schema: Schema, has_header: bool | None, separators: str = _SEPARATORS
) -> Layout:
    """Infer the layout from the first `lines`. With `has_header=None`, the header is inferred too."""
    records_by_separator = {separator: list(parse_records(lines, separator)) for separator in separators}
    if not any(map(_get_nonempty_fields, records_by_separator[_get_default_separator(records_by_separator)])):
        raise InputError("the file is empty. Export the table again.")
    if schema.names is not None and has_header is not False:
        separator, first = _find_named_header(records_by_separator, schema.names)
        has_header = True
    else:
        separator = _infer_separator(records_by_separator)
        first, has_header = _find_table_start(records_by_separator[separator], schema, has_header)

    preceding, following = records_by_separator[separator][:first], records_by_separator[separator][first:]
    notes = []
    if title_count := sum(bool(_get_nonempty_fields(record)) for record in preceding):
        notes.append(
            f"skipped {format_count(title_count, 'line')} above the table, "
            f"which starts on line {following[0].line + 1}."
        )
    names = []
    if has_header:
        header, *following = following
        names = _clean_header_names(header, separator, schema)
        if schema.names is None and all(map(is_number, _get_nonempty_fields(header))):
            notes.append(f"took line {header.line + 1} for a header. If it is a row, pass --no-header.")
    sample = [record.fields for record in following if _get_nonempty_fields(record)]
    if names and _has_row_names(names, following, lines):
        names = ["", *names]
    names, padding = _align_names_with_fields(names, sample, schema)
    index = [0] if has_header and len(names) > 1 and names[0].strip() in _INDEX_NAMES else []
    start = following[0].line if following else len(lines)
    sample = [row for row in sample if len(row) == len(names)]
    return Layout(separator, names, start, sample, index, padding, notes)


def _get_nonempty_fields(record: Record) -> list[str]:
    return [field for field in record.fields if field.strip()]


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_missing(cell) or is_boolean(cell)


def _clean_header_names(header: Record, separator: str, schema: Schema) -> list[str]:
    """Return the column names, without the "# " of numpy.savetxt or quotes that follow a space."""
    model_names, fields = schema.names or (), header.fields
    if fields[0] not in model_names and fields[0].startswith("# "):
        fields = [fields[0][2:], *fields[1:]]
    elif fields[0] not in model_names and fields[0] == "#" and separator == " ":
        fields = fields[1:]
    return [
        name.strip()[1:-1] if name not in model_names and name.startswith(' "') else name for name in fields
    ]


def _has_row_names(names: list[str], following: list[Record], lines: list[bytes]) -> bool:
    """Detect the unnamed first column of R's write.table: quoted integers, or a sequence from 1."""
    rows = [record for record in following if _get_nonempty_fields(record)][:-1] or following[
        :1
    ]  # the last may be truncated
    if not rows or any(len(row.fields) != len(names) + 1 for row in rows):
        return False
    if not any(row.fields[-1].strip() for row in rows):  # a separator at the end of each line
        return False
    labels = [row.fields[0] for row in rows]
    quoted = all(lines[row.line].startswith(b'"') and row.fields[0].isdigit() for row in rows)
    # A quoted first field is no evidence when every field is quoted.
    quoted = quoted and any(lines[row.line].count(b'"') < 2 * len(row.fields) for row in rows)
    is_sequence = len(labels) >= _MIN_SEQUENCE_LENGTH and labels == [str(i + 1) for i in range(len(labels))]
    return is_sequence or (quoted and len(set(labels)) == len(labels))


def _find_named_header(
    records_by_separator: dict[str, list[Record]], expected_names: tuple[str, ...]
) -> tuple[str, int]:
    """Return the separator and record index of the first line with the most `expected_names`."""
    keys = set(map(normalize_name, expected_names))

    def score_header_candidate(separator: str, record_index: int) -> tuple[int, bool, int, int, bool]:
        fields = records_by_separator[separator][record_index].fields
        matched_names = keys & {
            normalize_name(form) for field in fields for form in (field, field.strip(' "#'))
        }
        return len(matched_names), separator != " ", -record_index, len(fields), separator == ","

    scores: dict[tuple[str, int], tuple[int, bool, int, int, bool]] = {}
    for record_index in range(max(map(len, records_by_separator.values()))):
        line_scores = {
            (s, record_index): score_header_candidate(s, record_index)
            for s in records_by_separator
            if record_index < len(records_by_separator[s])
        }
        scores |= line_scores
        if max(line_scores.values())[:2] == (len(keys), True):  # no later line can score higher
            break
    best = max(scores, key=scores.__getitem__)
    if not scores[best][0]:
        raise _make_missing_header_error(
            records_by_separator[_infer_separator(records_by_separator)], expected_names
        )
    return best


def _make_missing_header_error(candidates: list[Record], expected_names: tuple[str, ...]) -> InputError:
    rows = [record for record in candidates if _get_nonempty_fields(record)] or candidates
    field_count = _get_modal_field_count([record.fields for record in rows])
    first = next(record for record in rows if len(record.fields) == field_count)
    cells = _get_nonempty_fields(first)
    if (
        len(cells) == 1
        and len(expected_names) > 1
        and all(normalize_name(name) in normalize_name(cells[0]) for name in expected_names)
    ):
        return InputError(
            f"line {first.line + 1} holds all the model's columns in one field, so each line is in quotes, "
            "as when a spreadsheet did not split it, or the separator is not a comma, semicolon, tab or bar. "
            "Split the columns, and save the table again."
        )
    return InputError(
        f"the model needs columns named {format_list(expected_names)}, but no line names any: "
        f"the table starts with {format_list(cells)}. "
        "Add a header, or pass --no-header if it has only those columns, in that order."
    )


def _get_modal_field_count(rows: list[list[str]]) -> int:
    # Prefer the larger count in a tie, because a title has fewer fields than the table.
    field_counts = Counter(map(len, rows))
    return max(field_counts, key=lambda field_count: (field_counts[field_count], field_count), default=0)


def _infer_separator(records_by_separator: dict[str, list[Record]]) -> str:
    """Return the first separator that splits most lines into several fields."""
    for separator, candidates in records_by_separator.items():
        rows = [record.fields for record in candidates if not record.blank]
        if _get_modal_field_count(rows) > 1 and (separator != " " or all(map(_is_value, rows[-1]))):
            return separator
    return _get_default_separator(records_by_separator)


def _get_default_separator(records_by_separator: dict[str, list[Record]]) -> str:
    return "," if "," in records_by_separator else next(iter(records_by_separator))


def _find_table_start(candidates: list[Record], schema: Schema, has_header: bool | None) -> tuple[int, bool]:
    """Return the index of the table's first record and whether it is a header, for positional columns."""
    column_count = len(schema.columns)
    field_count = _get_modal_field_count([record.fields for record in candidates if not record.blank])
    levels = {level for column in schema.columns for level in column.codes}
    start = 0  # below the last title
    for record_index, record in enumerate(candidates):
        cells = _get_nonempty_fields(record)
        values = [cell for cell in cells if is_number(cell) or cell.strip() in levels]
        words = [cell for cell in cells if not (_is_value(cell) or cell.strip() in levels)]
        if not cells:
            continue
        if words and len(cells) < min(column_count, field_count - (not record.fields[0])):
            # Too few cells for a header: a title, unless it could be a row with missing values.
            if (len(record.fields) < field_count and not values) or _is_followed_by_header(
                candidates[record_index + 1 :], column_count
            ):
                start = record_index + 1
                continue
        elif has_header is None:
            has_header = _is_header(record, candidates[record_index + 1 :], schema, values, words)
        if has_header:
            return record_index, True
        break
    # Empty rows at the top of a table with no header are rows, but a blank line below a title is not.
    while candidates[start:] and candidates[start].blank and (start or field_count > 1):
        start += 1
    if start == len(candidates):
        raise InputError(f"no line has the {format_count(column_count, 'column')} that the model takes.")
    return start, False


def _is_followed_by_header(candidates: list[Record], column_count: int) -> bool:
    full_row = next(
        (cells for cells in map(_get_nonempty_fields, candidates) if len(cells) >= column_count), None
    )
    return full_row is not None and not any(map(is_number, full_row))


def _is_header(
    record: Record, following: list[Record], schema: Schema, values: list[str], words: list[str]
) -> bool:
    cells, line_number = _get_nonempty_fields(record), record.line + 1
    # pandas numbers the columns of a frame that has no names.
    numbered = [cell.strip() for cell in values]
    if len(numbered) >= len(schema.columns) and numbered == [str(i) for i in range(len(numbered))]:
        if (
            words
            or len(numbered) >= _MIN_SEQUENCE_LENGTH
            or (len(record.fields) > 1 and _differs_from_rows(record, following))
        ):
            return True
        raise _make_ambiguous_header_error(line_number, cells)
    if not words:
        return False
    # Apart from invalid cells, which are reported later, only text columns of a row hold words.
    has_excess_words = len(words) > sum(column.is_text for column in schema.columns)
    if has_excess_words and not values:
        return True
    if not values or (has_excess_words and len(words) > len(values)):
        raise _make_ambiguous_header_error(line_number, cells)
    return False


def _differs_from_rows(record: Record, following: list[Record]) -> bool:
    """Return whether the rows below an all-integer `record` have an index or a fractional column."""
    rows = [other.fields for other in following if len(other.fields) == len(record.fields)]
    columns = [[cell for cell in column if cell] for column in zip(*rows, strict=True)]
    if not record.fields[0]:
        return bool(columns) and len(columns[0]) == len(rows)
    return any(column and all("." in cell or "," in cell for cell in column) for column in columns)


def _make_ambiguous_header_error(line_number: int, cells: list[str]) -> InputError:
    return InputError(
        f"line {line_number} ({format_list(cells)}) could be a header or a row. Pass --header or --no-header."
    )


def _align_names_with_fields(
    names: list[str], sample: list[list[str]], schema: Schema
) -> tuple[list[str], list[int]]:
    """Return a name for each field of a row, and the indices of the padding fields.

    Any other mismatch between the header and the rows is left for the parser to report.
    """
    field_count = _get_modal_field_count(sample) or len(names)
    rows = [row for row in sample if len(row) == field_count]
    used_field_count = field_count
    min_field_count = max(
        (i + 1 for i, name in enumerate(names) if name.strip()), default=len(schema.columns)
    )
    while used_field_count > min_field_count and not any(row[used_field_count - 1].strip() for row in rows):
        used_field_count -= 1
    if names and not min_field_count <= used_field_count <= len(names):
        return names, []
    return (names + [""] * field_count)[:field_count], list(range(used_field_count, field_count))
