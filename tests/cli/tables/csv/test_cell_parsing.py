import math

import numpy as np
import pytest

from ede_core import Column, InputError, Schema


@pytest.fixture
def read_column(read_table):
    """Read `cells` as the second column of a file."""

    def read_cells(cells, levels=None, separator=",", **options):
        text = f"id{separator}x\n" + "".join(f'1{separator}"{cell}"\n' for cell in cells)
        return [row[0] for row in read_table(text, Schema((Column("x", levels),)), **options).rows]

    return read_cells


def test_floats_round_trip_exactly(read_column):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000)).tolist()
    assert read_column(map(repr, values)) == values
    assert read_column([*map(repr, values), " nA "])[:-1] == values
    assert read_column([repr(value).replace(".", ",") for value in values], separator=";") == values


def test_missing_and_infinity_tokens_are_parsed(read_column):
    tokens = ["", " ", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "NULL", "None", "<NA>", "?", "\\N", "."]
    assert read_column([*tokens, "inf", "-Infinity"]) == [None] * len(tokens) + [math.inf, -math.inf]


def test_boolean_tokens_are_parsed(read_column):
    cells = ["True", "FALSE", "true", "yes", "No", "T", "f", "1", "0", ""]
    assert read_column(cells) == [1, 0, 1, 1, 0, 1, 0, 1, 0, None]
    assert read_column(cells, levels=(True, False)) == [0, 1, 0, 0, 1, 0, 1, 0, 1, None]
    assert read_column(["TRUE", "false"], levels=("False", "True")) == [1, 0]


@pytest.mark.parametrize(
    "cell", ["yes", "1_000", "-", "12%", "$5", "1.2.3", "1,2,3", "0x10", "2024-01-05", "e5"]
)
def test_word_among_numbers_is_refused(read_column, cell):
    with pytest.raises(InputError, match=r"line 3, column 'x': '.*' is not a number"):
        read_column(["2.5", cell])


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (",", ["1,234"]),
        (",", ["1,234", "0.5"]),
        ("\t", ["1,234"]),
        ("\t", ["2.143", "29", "1.506", "-447", "10.635"]),
        (";", ["1,234"]),
        (";", ["1.234"]),
        (";", ["1.234", "0,5"]),
    ],
)
def test_ambiguous_decimal_mark_is_refused(read_column, separator, cells):
    with pytest.raises(InputError, match=f"line 2, column 'x': '{cells[0]}' is ambiguous"):
        read_column(cells, separator=separator)


def test_decimal_mark_is_inferred_or_explicit(read_column):
    assert read_column(["1,234", "0,5"], separator=";") == [1.234, 0.5]
    assert read_column(["1.234", "0.5"], separator=";") == [1.234, 0.5]
    assert read_column(["2.143", "1.506", "10.635"], separator="\t") == [2.143, 1.506, 10.635]
    assert read_column(["1,234"], decimal=".") == [1234]
    assert read_column(["1,234"], decimal=",") == [1.234]
    assert read_column(["1.234"], separator=";", decimal=",") == [1234]
    assert read_column(["1,234.5", "1,234,567"]) == [1234.5, 1234567]
    assert read_column(["1.234,5", "1\u00a0234"], separator=";") == [1234.5, 1234]


def test_decimal_mark_is_inferred_after_sampled_rows(read_column):
    assert read_column(["1"] * 12_000 + ["0,5"], separator=";")[-1] == 0.5


def test_mixed_decimal_marks_are_refused(read_column):
    with pytest.raises(InputError, match=r"line 4, column 'x': '2,5' .* decimal mark is '\.'"):
        read_column(["0.5", "1.5", "2,5"])


def test_text_levels_are_not_parsed_as_numbers_or_missing(read_column):
    assert read_column(["NA", "007", "7", "", "N/A", "None"], levels=("7", "007", "NA", "None")) == [
        2,
        1,
        0,
        None,
        None,
        3,
    ]


def test_spaces_matter_only_between_levels_that_differ_by_them(read_column):
    assert read_column(["Private", "a", " a", "a "], levels=(" Private", "a", " a")) == [0, 1, 2, None]


def test_category_codes_are_refused_for_text_levels(read_column):
    assert read_column(["a", "1", "2"], levels=("a", "b")) == [0, None, None]
    with pytest.raises(InputError, match="line 3, column 'x': the column holds numbers"):
        read_column(["", "1", "0"], levels=("a", "b"))


def test_number_levels_match_by_value(read_column):
    assert read_column(["10", "10.0", "1e1", "2", "NA", "2.5"], levels=(2, 10)) == [1, 1, 1, 0, None, None]
    assert read_column([2**60 + 1, 2**60], levels=(2**60, 2**60 + 1)) == [1, 0]


def test_unseen_categories_are_counted_and_missing_ones_are_not(read_table):
    result = read_table("x,y\na,1\nC,1\nNA,1\nb,1\nb,1\n", Schema((Column("x", ("a",), unseen="other"),)))
    assert result.rows == [[0], [1], [None], [1], [1]]
    assert "column 'x' has 3 rows with unseen categories, such as 'C', 'b'" in result.notes


def test_category_in_another_letter_case_matches_one_level_and_is_counted(read_table):
    schema = Schema((Column("x", ("Straße", "us", "US", "Paris"), unseen="other"),))
    result = read_table("x,y\nSTRASSE,1\n paris,1\n paris,1\nUs,1\nUS,1\nParis ,1\n", schema)
    assert result.rows == [[0], [3], [3], [4], [2], [3]]
    assert "'x' has 3 rows with categories in another letter case, such as 'STRASSE'" in result.notes
    assert "'x' has 1 row with unseen categories, such as 'Us'" in result.notes


@pytest.mark.parametrize(
    "cells", [["b"] * 99, [""] * 200, [""] * 199 + ["b"], ["b"] * 400_000 + ["a"]], ids=len
)
def test_short_empty_or_partly_known_category_column_is_accepted(read_column, cells):
    assert len(read_column(cells, levels=("a",))) == len(cells)


@pytest.mark.parametrize(("cells", "levels"), [(["b", "c", "b", ""] * 25, ("a",)), ([7] * 100, (1, 2))])
def test_long_category_column_without_a_known_level_is_refused(read_column, cells, levels):
    with pytest.raises(InputError, match="column 'x' has none of the model's categories in 100 rows"):
        read_column(cells, levels=levels)


def test_date_levels_match_any_iso_spelling(read_table):
    schema = Schema((Column("x", ("2021-01-01", "2021-02-01"), level_type="datetime"),))
    result = read_table("x,y\n2021-02-01 00:00:00,1\n2021-01-01,1\n", schema)
    assert (result.rows, result.notes) == ([[1], [0]], "")
