import gzip

import pytest

from ede_core import Column, InputError, Schema

SCHEMA = Schema((Column("age"), Column("net_income"), Column("country", ("DE", "NA", "007", "Côte"))))
CLEAN = "age,net_income,country\n39,1.5,NA\n50,,007\n28,-0.25,Côte\n"
ROWS = [[39, 1.5, 1], [50, None, 2], [28, -0.25, 3]]
LINES = CLEAN.splitlines()


def map_lines(transform):
    return "".join(transform(line) + "\n" for line in LINES)


FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "two gzip members": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "doubled CR": CLEAN.replace("\n", "\r\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no final line end": CLEAN.rstrip(),
    "blank lines": CLEAN.replace("\n", "\n\n"),
    "lines of spaces": CLEAN.replace("\n", "\n  \n"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"'),
    "all quoted": map_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "quoted after spaces": map_lines(lambda line: '"' + line.replace(",", '", "') + '"'),
    "space after separator": CLEAN.replace(",", ", "),
    "space around values": CLEAN.replace(",", " , "),
    "separator after each line": map_lines(lambda line: line + ","),
    "separator after the header": CLEAN.replace("country", "country,"),
    "separator after the rows": map_lines(lambda line: line + ",").replace("country,", "country"),
    "separator rows at the end": CLEAN + ",,\n,,\n\n,\n",
    "title": "Customers by age\n\n" + CLEAN,
    "padded title": "Customers,,\n,,\n" + CLEAN,
    "export details": "Exported,2024-01-05\nRows,3\n\n" + CLEAN,
    "group names": "Person,,Place\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "numpy's header": "# " + CLEAN,
    "index": ",age,net_income,country\n0,39,1.5,NA\n1,50,,007\n2,28,-0.25,Côte\n",
    "write.table": '"age" "net_income" "country"\n"7" 39 1.5 "NA"\n"2" 50 NA "007"\n"5" 28 -0.25 "Côte"\n',
    "reversed columns": map_lines(lambda line: ",".join(line.split(",")[::-1])),
    "extra column": map_lines(lambda line: '"x,\n""y""",' + line),
    "stray quote": map_lines(lambda line: line + ',5" disk'),
    "names respelled": CLEAN.replace("age,net_income", " AGE ,Net Income"),
    "names as R respells them": CLEAN.replace("net_income", "net.income"),
    "decomposed accent": CLEAN.replace("ô", "o\u0302"),
    "exponents": CLEAN.replace("39", "3.9E+01").replace("1.5", "15e-1"),
    "typeset minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("form", FORMS)
def test_common_dialects_give_identical_rows(read_table, form):
    assert read_table(FORMS[form], SCHEMA).rows == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_text_requires_encoding_option(read_table, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read_table(CLEAN.encode(encoding), SCHEMA)
    assert read_table(CLEAN.encode(encoding), SCHEMA, encoding=encoding).rows == ROWS


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding_is_refused(read_table, encoding):
    with pytest.raises(InputError, match="not a text encoding"):
        read_table(CLEAN, SCHEMA, encoding=encoding)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n\n", "is empty"),
        (CLEAN.replace("50", "about 50"), r"rows.csv, line 3, column 'age': 'about 50' is not a number"),
        (CLEAN.replace("age", "AGE").replace("50", "#DIV/0!"), "line 3, column 'AGE'"),
        ("Title\n\n" + CLEAN.replace("\n", "\n\n").replace("28", "x"), "line 9, column 'age'"),
        (CLEAN.replace("NA", '"N\nA"').replace("28", "x"), "line 5, column 'age'"),
        (CLEAN.replace("\n", "\nyears,EUR,\n", 1), "line 2, column 'age': 'years'"),
        (CLEAN + CLEAN, "line 5, column 'age': 'age'"),
        (CLEAN.replace("50,,", "50,"), "line 3: the row has 2 fields, but the table has 3"),
        (CLEAN.replace("1.5", "1,5"), "line 2: the row has 4 fields"),
        (LINES[0] + "\n1,39,1.5,NA\n2,50,2.5,DE\n", "line 2: the row has 4 fields.* as R writes them"),
        (CLEAN.replace("007", '"007'), "line 3: a quote is never closed"),
        (CLEAN.replace("net_income", "wage"), "a column named 'net_income'"),
        (map_lines(lambda line: f'"{line}"'), "line 1 holds all the model's columns in one field"),
        ("|1x3 Cross validator\n" + CLEAN.split("\n", 1)[1], "starts with '39', '1.5'"),
        (CLEAN.split("\n", 1)[1], "Add a header, or pass --no-header"),
        (map_lines(lambda line: line + "," + line.split(",")[0]), "could each be the model's 'age'"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "corrupt or truncated"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-8] + bytes(8), "corrupt or truncated"),
    ],
)
def test_invalid_input_error_names_location(read_table, content, message):
    with pytest.raises(InputError, match=message):
        read_table(content, SCHEMA)


def test_row_names_need_no_heading_if_they_count_from_one(read_table):
    rows = "".join(f"{i}\t39\t1.5\tNA\n" for i in range(1, 9))
    assert read_table("age\tnet_income\tcountry\n" + rows, SCHEMA).rows == [ROWS[0]] * 8
    # An unnamed last column must not be mistaken for row names.
    with pytest.raises(InputError, match="the row has 4 fields"):
        read_table('"age","net_income","country"\n"39","1.5","NA","x"\n"50","2","DE","y"\n', SCHEMA)


def test_columns_without_a_header_are_refused_with_the_remedy(read_table):
    with pytest.raises(InputError, match=r"the table has 4\..* or add a header"):
        read_table("39, 1.5, NA, yes\n50, 2, DE, no\n", SCHEMA, header=False)


def test_row_of_separators_is_a_row_except_at_the_end(read_table):
    result = read_table(CLEAN.replace("50,,007", ",,") + ",,\n,,\n", SCHEMA)
    assert result.rows == [ROWS[0], [None] * 3, ROWS[2]]
    assert "1 row had no values" in result.notes
    assert "dropped 2 empty rows" in result.notes


def test_blank_line_in_one_column_is_a_missing_value(read_table):
    result = read_table('x\n\n1\n\n""\n2\n\n\n', Schema((Column("x"),)))
    assert result.rows == [[None], [1], [None], [None], [2]]
    assert "dropped 2 empty rows" in result.notes


def test_schema_violation_error_names_line(read_table):
    schema = Schema((Column("a", allow_missing=False), Column("b", ("x",), unseen="error")))
    with pytest.raises(InputError, match="line 4, column 'a': the value is missing"):
        read_table("b,a\nx,1\n\nx,\n", schema)
    with pytest.raises(InputError, match="line 3, column 'b': the model does not know 'y'"):
        read_table("b,a\nx,1\ny,2\n", schema)


def test_kept_values_are_not_interpreted(read_table):
    result = read_table(
        'id,age,net_income,country\n 007 ,1.50,NA,DE\n"=1+1\n",,2,NA\n', SCHEMA, keep=["ID", "age"]
    )
    assert result.kept == [(" 007 ", "1.50"), ("=1+1\n", "")]
    assert result.rows == [[1.5, None, 0], [None, 2, 1]]


@pytest.mark.parametrize("ending", ["", "\n", "\n\n,,\n"])
def test_header_alone_has_no_rows(read_table, ending):
    assert read_table(LINES[0] + ending, SCHEMA).rows == []


def test_clean_file_prints_no_notes(read_table):
    assert read_table(CLEAN, SCHEMA).notes == ""
