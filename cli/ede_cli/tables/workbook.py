"""Reads one worksheet of an Excel workbook with python-calamine, which loads the whole worksheet."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from ede_cli.reporting.terminal import format_count
from ede_cli.tables.arrow_arrays import convert_numpy_array, convert_strings
from ede_cli.tables.csv.cell_parsing import NumberFormat, format_cell, infer_decimal_mark
from ede_cli.tables.csv.layout import Layout, find_layout, get_sample_line_count
from ede_cli.tables.table import Batch, ReadRequest
from ede_cli.tables.text_table import TextTable
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.names import format_list

_BATCH_CELLS = 2**18
_MIN_SUMMED_VALUES, _TOTALS_TOLERANCE = 4, 1e-9

type _Row = tuple[int, list[Any]]
"""A row's number in the worksheet, and its cells."""


@dataclass(frozen=True)
class _Worksheet:
    sheet: CalamineSheet
    layout: Layout


class _TotalsDetector:
    """Accumulates the model's numeric columns, to recognize a row of totals in any language."""

    def __init__(self, column_count: int) -> None:
        self._sums, self._maxima, self._nonzero_counts = np.zeros((3, column_count))

    def add_rows(self, rows: pa.RecordBatch) -> bool:
        """Return whether each number in the last of `rows` is the sum of the earlier ones in its column."""
        values = np.zeros((rows.num_columns, len(rows)))
        for index, column in enumerate(rows.columns):
            if column.type == pa.float64():
                is_valid = np.from_dlpack(column.is_valid().cast(pa.uint8())).view(bool)
                values[index, is_valid] = np.from_dlpack(column.drop_null())
        self._accumulate(values[:, :-1])
        last = values[:, -1]
        is_sum = np.isclose(last, self._sums, rtol=_TOTALS_TOLERANCE, atol=0)
        # A sum of few values, or one that is no larger than a single value, may be a coincidence.
        is_evidence = is_sum & (self._nonzero_counts >= _MIN_SUMMED_VALUES) & (abs(last) > self._maxima)
        self._accumulate(values[:, -1:])
        return bool(is_evidence.any() and is_sum[last != 0].all())

    def _accumulate(self, values: Array) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self._sums += values.sum(axis=1)
        self._maxima = np.maximum(self._maxima, abs(values).max(axis=1, initial=0))
        self._nonzero_counts += np.count_nonzero(values, axis=1)


class WorkbookTable(TextTable):
    """Reads the worksheet named by `--sheet`, or else the only visible one with the model's columns."""

    def __init__(self, name: str, request: ReadRequest, stream: BinaryIO) -> None:
        super().__init__(name, request)
        self._file_name, self._stream = name, stream

    def _read_batches(self) -> Iterator[Batch]:
        self._stream.seek(0)
        try:
            worksheet = self._choose_worksheet(CalamineWorkbook.from_filelike(self._stream))
        except CalamineError as error:
            raise InputError(
                f"{self._file_name} is corrupt or encrypted, or is not a workbook ({error}). "
                "Save it again as .xlsx, without a password."
            ) from None
        sheet, layout, schema = worksheet.sheet, worksheet.layout, self.request.schema
        self._notes += layout.notes
        features, extras = self._select_columns(layout.names, layout.index + layout.padding)
        offsets = extras[len(self.request.keep) :][: len(self.request.base_margin)]
        numeric = {*offsets, *(i for i, c in zip(features, schema.columns, strict=True) if not c.is_text)}
        decimal = self.request.options.decimal
        # Only numbers that were typed as text have a decimal mark.
        texts = (cells[i] for _, cells in _iterate_rows(worksheet) for i in numeric if type(cells[i]) is str)
        mark = decimal or infer_decimal_mark(texts) or "."

        def convert_rows(rows: Sequence[_Row]) -> Batch:
            def format_column(index: int) -> pa.Array:
                column_mark = mark if index in numeric else "."
                return convert_strings([_format_cell(cells[index], column_mark) for _, cells in rows])

            def convert_feature(index: int, has_levels: bool) -> pa.Array:
                numbers = [np.nan if cells[index] == "" else cells[index] for _, cells in rows]
                if has_levels or not {float, int}.issuperset(map(type, numbers)):
                    return format_column(index)
                values = np.array(numbers, np.float64)
                return convert_numpy_array(values, ~np.isnan(values))

            format_location = partial(_format_location, self.name, [number for number, _ in rows])
            with self.add_error_location(format_location):
                self._check_padding({index: format_column(index) for index in layout.padding}, layout.names)
            return self._parse_batch(
                [
                    convert_feature(i, c.levels is not None)
                    for i, c in zip(features, schema.columns, strict=True)
                ],
                [(layout.names[index], format_column(index)) for index in extras],
                format_location,
                NumberFormat(mark, is_explicit=decimal is not None),
            )

        row_count, last_row, totals = 0, _get_row_count(sheet), _TotalsDetector(len(features))
        for rows in batched(_iterate_rows(worksheet), max(1, _BATCH_CELLS // sheet.width), strict=False):
            row_count += len(rows)
            self.fraction_read = rows[-1][0] / last_row
            batch = convert_rows(rows)
            if totals.add_rows(batch.X) and rows[-1][0] == last_row:
                raise InputError(
                    f"{self.name}, row {last_row}: its numbers are the totals of the rows above. "
                    "Delete the row, or move it up if it is data."
                )
            yield batch
        if not row_count:
            yield convert_rows([])
        if skipped_count := last_row - layout.start - row_count:
            self._notes.append(f"skipped {format_count(skipped_count, 'empty row')}.")

    def _choose_worksheet(self, workbook: CalamineWorkbook) -> _Worksheet:
        worksheets = [entry for entry in workbook.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
        all_names, requested = [entry.name for entry in worksheets], self.request.options.sheet
        if requested is not None and requested not in all_names:
            raise InputError(
                f"{self._file_name} has no sheet named {requested!r}: it has {format_list(all_names)}."
            )
        visible = [entry.name for entry in worksheets if entry.visible == SheetVisibleEnum.Visible]
        matches: dict[str, _Worksheet] = {}
        errors: dict[int, InputError] = {}  # by the number of cells in the worksheet
        for name in visible if requested is None else [requested]:
            sheet, self.name = (
                workbook.get_sheet_by_name(name, load_merged_cells=True),
                f"{self._file_name}, sheet {name!r}",
            )
            try:
                with self.add_error_location(str):
                    layout = self._find_layout(sheet)
                    self._select_columns(layout.names, layout.index + layout.padding)
                matches[name] = _Worksheet(sheet, layout)
            except InputError as error:
                errors.setdefault(sheet.height * sheet.width, error)
        if len(matches) > 1:
            raise InputError(
                f"{self._file_name}: the sheets {format_list([*matches])} each have the model's columns. "
                "Name one with --sheet."
            )
        if not matches:
            problem = errors[max(errors)] if errors else f"{self._file_name} has no visible worksheet."
            has_choice = (requested is None and len(all_names) > len(errors) > 0) or len(errors) > 1
            remedy = f" Or name one of {format_list(all_names)} with --sheet." if has_choice else ""
            raise InputError(f"{problem}{remedy}")
        [(name, worksheet)] = matches.items()
        self.name, self._notes = f"{self._file_name}, sheet {name!r}", []
        if requested is None and len(all_names) > 1:
            self._notes.append("no other visible sheet has the model's columns.")
        return worksheet

    def _find_layout(self, sheet: CalamineSheet) -> Layout:
        """Format the first rows as one line of text each, and find the header as in a text table."""
        if not sheet.height:
            raise InputError("the sheet is empty.")
        text = io.StringIO()
        sample_size = _get_row_count(sheet) - sheet.height + get_sample_line_count(self.request.schema)
        csv.writer(text, delimiter="\t").writerows(
            [" ".join(_format_cell(cell, ".").splitlines()) for cell in cells]
            for cells in islice(_read_cells(sheet), sample_size)
        )
        lines = text.getvalue().encode().splitlines(keepends=True)
        return find_layout(lines, self.request.schema, self.request.has_header, "\t")


def _read_cells(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Iterate from row 1 and the first column in use. By default, an error cell would read as empty."""
    return sheet.iter_rows(preserve_errors=True)


def _iterate_rows(worksheet: _Worksheet) -> Iterator[_Row]:
    """Yield the rows below the header. A cell that is merged over several rows is repeated in each."""
    sheet, start = worksheet.sheet, worksheet.layout.start
    first_column = (sheet.start or (0, 0))[1]
    merges_by_row = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top >= start and 0 <= left - first_column < sheet.width:
            merges_by_row[top].append((left - first_column, bottom))
    merged_cells: dict[int, tuple[Any, int]] = {}  # column index -> value and last row index
    for row_index, cells in islice(enumerate(_read_cells(sheet)), start, None):
        for index, (value, bottom) in merged_cells.items():
            if row_index <= bottom:
                cells[index] = value
        for index, bottom in merges_by_row.get(row_index, ()):
            merged_cells[index] = cells[index], bottom
        # With one column, an empty row is a row whose value is missing.
        if sheet.width == 1 or any(type(cell) is not str or cell.strip() for cell in cells):
            yield row_index + 1, cells


def _get_row_count(sheet: CalamineSheet) -> int:
    """Return the number of the last row in use."""
    return (sheet.end or (-1, 0))[0] + 1


def _format_cell(cell: Any, mark: str) -> str:
    return cell.value if isinstance(cell, CellError) else format_cell(cell, mark)


def _format_location(name: str, row_numbers: list[int], row_index: int) -> str:
    return f"{name}, row {row_numbers[row_index]}"
