import pytest

from ede_core import Column, InputError, Schema

THREE = Schema((Column(),) * 3)
BODY = "1.5,2,3\n4.5,,6\n"
ROWS = [[1.5, 2, 3], [4.5, None, 6]]

FORMS = {
    "no header": BODY,
    "any header": "x,y,z\n" + BODY,
    "header of booleans and words": "t,n,age\n" + BODY,
    "pandas' numbered header": "0,1,2\n" + BODY,
    "pandas' numbered header and index": ",0,1,2\n0,1.5,2,3\n1,4.5,,6\n",
    "index": ",a,b,c\n7,1.5,2,3\n3,4.5,,6\n",
    "index read back": "Unnamed: 0,a,b,c\n0,1.5,2,3\n1,4.5,,6\n",
    "R's row names": '"","a","b","c"\n"1",1.5,2,3\n"2",4.5,NA,6\n',
    "title and header": "Rows of May\n\na,b,c\n" + BODY,
    "padded details and header": "Export,,\nRows,2,\n,,\na,b,c\n" + BODY,
    "title alone": "# made by a script\n\n" + BODY,
    "blank first line": "\n" + BODY,
    "separator after each row": BODY.replace("\n", ",\n"),
    "separator after each line": ("a,b,c\n" + BODY).replace("\n", ",\n"),
    "decimal commas": BODY.replace(",", ";").replace(".", ","),
    "tabs": BODY.replace(",", "\t"),
    "numpy.savetxt": "# a b c\n1.5e+00 2.0e+00 3.0e+00\n4.5e+00 nan 6.0e+00\n",
    "space after separator": BODY.replace(",", ", "),
}


@pytest.mark.parametrize("form", FORMS)
def test_positional_columns_are_read_in_every_layout(read_table, form):
    assert read_table(FORMS[form], THREE).rows == ROWS


@pytest.mark.parametrize(
    ("first", "row"),
    [("NA,?,null", [None] * 3), (",,", [None] * 3), (",2,", [None, 2, None]), ("1,2,3", [1, 2, 3])],
)
def test_first_row_is_not_taken_for_a_header(read_table, first, row):
    assert read_table(f"{first}\n{BODY}", THREE).rows == [row, *ROWS]


def test_first_row_of_text_is_not_taken_for_a_header(read_table):
    schema = Schema((Column(levels=("a", "b")), Column()))
    assert read_table("new,1\nb,2\n", schema).rows == [[None, 1], [1, 2]]
    assert read_table("kind,size\nb,2\n", schema).rows == [[1, 2]]
    assert read_table("True,False\nFalse,True\n", Schema((Column(),) * 2)).rows == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="could be a header or a row"):
        read_table("new,NA\nb,2\n", schema)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,abc,3\n" + BODY, "line 1, column 2: 'abc' is not a number"),
        ("abc,,\n" + BODY, "line 1, column 1: 'abc' is not a number"),
        ("1,2\n" + BODY, "line 1: the row has 2 fields"),
        ("1,abc\n" + BODY, "line 1: the row has 2 fields"),
        ("0,1,2\n3,4,5\n", "could be a header or a row"),
        ("a,b,2020\n" + BODY, "could be a header or a row"),
        ("1,2\n3,4\n", "takes 3 columns by position, but the table has 2"),
        ("a,b\n3,4\n", "takes 3 columns by position, but the table has 2"),
        ("0,1.5,2,3\n1,4.5,5,6\n", "but the table has 4"),
        ("id,a,b,c\n0,1.5,2,3\n", "but the table has 4"),
        (",a,b\n0,1.5,2\n1,4.5,5\n", "but the table has 2 besides its index"),
        ("1,2,3,\n" * 4000 + "1,2,3,4\n", "line 4001, column 4: '4' is beyond"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_invalid_layout_is_refused(read_table, content, message):
    with pytest.raises(InputError, match=message):
        read_table(content, THREE)


def test_two_columns_are_not_one_with_a_decimal_comma(read_table):
    with pytest.raises(InputError, match="but the table has 2"):
        read_table("1,5\n2,5\n", Schema((Column(),)))


def test_header_option_overrides_inference(read_table):
    assert read_table("0,1,2\n3,4,5\n", THREE, header=False).rows == [[0, 1, 2], [3, 4, 5]]
    assert read_table("2019,2020,2021\n3,4,5\n", THREE, header=True).rows == [[3, 4, 5]]
    assert read_table(BODY, Schema(tuple(map(Column, "abc"))), header=False).rows == ROWS


def test_skipped_lines_are_reported(read_table):
    assert (
        "skipped 1 line above the table, which starts on line 3"
        in read_table(FORMS["title alone"], THREE).notes
    )
    assert "took line 1 for a header" in read_table(FORMS["pandas' numbered header"], THREE).notes


def test_extra_columns_are_excluded_only_if_table_is_too_wide(read_table):
    result = read_table("a,id,b,c,y\n1,x,2,3,0\n", THREE, keep=["id"], label="y")
    assert (result.rows, result.kept) == ([[1, 2, 3]], [("x", "0")])
    assert "the model's columns are 'a', 'b', 'c'" in result.notes
    assert read_table("0,1,2,y\n1,2,3,0\n", THREE, label="y").rows == [[1, 2, 3]]
    assert read_table("a,b,c\n1,2,3\n", THREE, keep=["b"]).rows == [[1, 2, 3]]
    with pytest.raises(InputError, match="the label 'c' is one of the model's own columns"):
        read_table("a,b,c\n1,2,3\n", THREE, label="c")
