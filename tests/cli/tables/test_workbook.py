import io

import pytest
import xlsxwriter

from ede_core import Column, Schema
from ede_core.errors import InputError

SCHEMA = Schema(columns=(Column("net income"), Column("town", levels=("Bern", "7"))))
HEADER = ["net income", "town"]


def write_workbook(origin=(0, 0), edit=lambda sheet: None, **sheets):
    """Return an .xlsx file with a list of rows for each sheet. `edit` receives the last sheet."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(origin[0] + index, origin[1], row)
        edit(sheet)
    return buffer.getvalue()


@pytest.mark.parametrize("origin", [(0, 0), (3, 2)])
def test_titles_and_empty_rows_are_skipped(read_table, origin):
    rows = [["Customers, 2024"], [], ["Net\nincome", "Town", "id"], [0.1, "Bern", 5], [], [None, 7, "a"]]
    table = read_table(write_workbook(origin, data=rows), SCHEMA, keep=["id"])
    assert (table.rows, table.kept) == ([[0.1, 0], [None, 1]], [("5",), ("a",)])
    assert "skipped 1 empty row" in table.notes


@pytest.mark.parametrize("text", ["2.5", " 2,5"])
def test_numbers_typed_as_text_are_parsed(read_table, text):
    content = write_workbook(data=[HEADER, [1.234, "Bern"], [text, "Bern"], ["n/a", "Bern"]])
    assert read_table(content, SCHEMA).rows == [[1.234, 0], [2.5, 0], [None, 0]]


@pytest.mark.parametrize("text", ["1,234", "old"])
def test_invalid_cell_is_named_by_sheet_and_row(read_table, text):
    content = write_workbook((3, 2), data=[HEADER, [1.5, "Bern"], [], [text, "Bern"]])
    with pytest.raises(InputError, match=f"sheet 'data', row 7, column 'net income': '{text}' is"):
        read_table(content, SCHEMA)


def test_formula_errors_are_refused_except_not_available(read_table):
    def write_error(code):
        return write_workbook(
            data=[HEADER, [0, "Bern"]], edit=lambda s: s.write_formula("A2", "=1/0", None, code)
        )

    assert read_table(write_error("#N/A"), SCHEMA).rows == [[None, 0]]
    with pytest.raises(InputError, match="'#DIV/0!' is not a number"):
        read_table(write_error("#DIV/0!"), SCHEMA)


def test_row_of_totals_is_refused(read_table):
    rows = [HEADER, *([value, "Bern"] for value in (1, 2, None, 3, 4.5))]
    with pytest.raises(InputError, match="row 7: its numbers are the totals"):
        read_table(write_workbook(data=[*rows, [10.5, "Summe"]]), SCHEMA)
    assert len(read_table(write_workbook(data=[*rows, [10.4, "Bern"]]), SCHEMA).rows) == 6


def test_merged_cell_applies_to_each_of_its_rows(read_table):
    content = write_workbook((1, 1), lambda s: s.merge_range("C3:C4", "Bern"), data=[HEADER, [1], [2], [3]])
    assert read_table(content, SCHEMA).rows == [[1, 0], [2, 0], [3, None]]


def test_sheet_is_chosen_by_its_columns_or_by_name(read_table):
    first, second = [HEADER, [1, "Bern"]], [HEADER, [2, "Bern"]]
    assert read_table(write_workbook(notes=[["town"]], empty=[], data=first), SCHEMA).rows == [[1, 0]]
    assert read_table(write_workbook(a=first, b=second, edit=lambda s: s.hide()), SCHEMA).rows == [[1, 0]]
    content = write_workbook(a=first, b=second)
    assert read_table(content, SCHEMA, sheet="b").rows == [[2, 0]]
    with pytest.raises(InputError, match=r"'a', 'b' each have .* --sheet"):
        read_table(content, SCHEMA)
    with pytest.raises(InputError, match="no sheet named 'c'"):
        read_table(content, SCHEMA, sheet="c")
    with pytest.raises(InputError, match="sheet 'data': the model needs a column named 'town'"):
        read_table(write_workbook(empty=[], data=[["net income"], [1]]), SCHEMA)


def test_model_without_names_reads_columns_by_position(read_table):
    content = write_workbook(data=[["Title"], ["a", "b"], [1, 2], [3, 4.5]])
    assert read_table(content, Schema(columns=(Column(), Column()))).rows == [[1, 2], [3, 4.5]]
