import pytest

from ede_core import InputError
from ede_core.names import format_list, match_columns


def test_case_outer_spaces_and_underscores_are_ignored():
    assert match_columns(["net_income", "Straße"], ["id", " STRASSE ", "Net Income"]) == [2, 1]


def test_exact_match_takes_precedence():
    assert match_columns(["a", "A"], ["A", "a", " a"]) == [1, 0]


@pytest.mark.parametrize(
    ("model_names", "table_names", "cause"),
    [
        (["a", "b", "c"], ["b"], "needs columns named 'a', 'c', but the table has 'b'"),
        (["a", "A"], ["a"], "needs a column named 'A'"),
        (["a"], ["a", "a"], "could each be the model's 'a'"),
        (["a b"], ["A B", "a_b"], "could each be the model's 'a b'"),
        (["ab", "AB"], ["Ab"], "could be the model's 'ab' or 'AB'"),
    ],
)
def test_absent_or_ambiguous_column_is_named(model_names, table_names, cause):
    with pytest.raises(InputError, match=cause):
        match_columns(model_names, table_names)


def test_formatted_list_is_truncated_and_escaped():
    assert format_list(range(100), 2) == "0, 1 and 98 more"
    assert (format_list([]), format_list(["\x1b[2J"])) == ("none", r"'\x1b[2J'")
    assert len(format_list(["x" * 10_000])) < 100
