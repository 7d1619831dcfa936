import json

import pytest

from ede_cli.tables.csv import blocks
from ede_core import Column, Schema
from ede_core.errors import InputError

SCHEMA = Schema(columns=(Column("age"), Column("town", levels=("", "NA", "2024-01-02"))))
POSITIONAL_SCHEMA = Schema(columns=(Column(), Column()))


@pytest.fixture(params=[16, 2**22], autouse=True)
def set_block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def format_lines(*objects):
    return "".join(f"{json.dumps(value)}\n" for value in objects)


def test_keys_may_be_reordered_or_omitted_and_values_may_change_type(read_table):
    content = format_lines(
        {"age": 1, "town": "2024-01-02", "other": 1},
        {"town": "", "age": 2.5, "other": {"a": [1]}},
        {"age": "3.5"},
        {"age": float("nan"), "town": "NA"},
        {"age": None, "town": float("nan")},
    )
    expected = [[1, 2], [2.5, 0], [3.5, None], [None, 1], [None, None]]
    assert read_table(content, SCHEMA).rows == expected
    assert read_table("\ufeff" + content.replace("\n", "\r\n\r\n").rstrip(), SCHEMA).rows == expected
    assert read_table(content.encode("utf-16"), SCHEMA, encoding="utf-16").rows == expected


def test_kept_dates_and_long_integers_are_not_converted(read_table):
    content = format_lines({"age": 1, "town": None, "day": "2024-01-02", "id": 2**64 - 1})
    assert read_table(content, SCHEMA, keep=["day"]).kept == [("2024-01-02",)]
    assert read_table(content, SCHEMA, keep=["id"]).kept == [(str(2**64 - 1),)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"age": 1,', "line 3: invalid JSON"),
        ('{"age": 1} {"age": 2}', "line 3: invalid JSON"),
        ("null", "line 3: the value is not an object"),
        ('{"age": 1, "age": 2}', "line 3: the key 'age' is repeated"),
        ('{"age": "old"}', "line 3, column 'age': 'old' is not a number"),
        ('{"age": [1]}', "line 3, column 'age': "),
        ('{"Age": 1}', "line 3, key 'Age': other lines have the key 'age'"),
        pytest.param('{"age": ' + "[" * 10**5, "line 3: ", id="deep nesting"),
    ],
)
def test_invalid_line_is_named(read_table, monkeypatch, line, message):
    if len(line) > 1000:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**22)
    with pytest.raises(InputError, match=message):
        read_table(f'{{"age": 1, "town": "NA"}}\n\n{line}\n', SCHEMA)


def test_json_array_comment_and_absent_key_are_refused(read_table):
    with pytest.raises(InputError, match="JSON array"):
        read_table(json.dumps([{"age": 1, "town": "NA"}]), SCHEMA)
    with pytest.raises(InputError, match="line 1: invalid JSON"):
        read_table('//\n{"age": 1, "town": "NA"}', SCHEMA)
    with pytest.raises(InputError, match="needs a column named 'town'"):
        read_table(format_lines({"age": 1}), SCHEMA)


def test_model_without_names_takes_the_key_order_of_the_first_object(read_table):
    content = format_lines({"b": 1, "a": 2}, {"a": 4, "b": 3})
    assert read_table(content, POSITIONAL_SCHEMA).rows == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match="first object lacks the key 'c'"):
        read_table(content + format_lines({"c": 1}), POSITIONAL_SCHEMA)
