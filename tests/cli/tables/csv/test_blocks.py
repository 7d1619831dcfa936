import csv
import io

import numpy as np
import pytest

from ede_cli.tables.csv import blocks
from ede_core import Column, InputError, Schema

SCHEMA = Schema((Column("x"),))
NOTES = [
    "plain",
    '5" disk',
    '""',
    '"a,b"',
    '"two\nlines"',
    '"\r\n"',
    '"say ""hi"""',
    '""""',
    '",""\n"',
    '"é"x"',
    "é",
]


@pytest.mark.parametrize("seed", range(25))
def test_rows_and_line_numbers_are_independent_of_block_size(read_table, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", int(rng.integers(8, 60)))
    monkeypatch.setattr(blocks, "_SCAN_CHUNK_BYTES", 1 + seed % 7)
    lines = [f"{rng.choice(NOTES)},{i},{rng.choice(NOTES)}" for i in range(40)]
    for index in rng.integers(39, size=8):
        lines.insert(index, str(rng.choice(["", ",,"])))
    end = ["\n", "\r\n", "\r"][seed % 3]
    text = end.join(["a,x,b", *lines, ""])
    expected = [row for row in csv.reader(io.StringIO(text, newline="")) if row][1:]

    result = read_table(text + f",,{end}" * 30, SCHEMA, keep=["a", "x", "b"])
    assert result.kept == [tuple(row) for row in expected]
    assert result.rows == [[int(row[1]) if row[1] else None] for row in expected]
    assert "dropped 30 empty rows" in result.notes
    with pytest.raises(InputError, match=f"line {len(text.splitlines()) + 1}, column 'x': 'bad'"):
        read_table(text + "a,bad,b", SCHEMA)


def test_random_text_parses_or_raises_input_error(read_table):
    rng = np.random.default_rng(0)
    tokens = [*',,,;\t"\n\n\n\r #.', "x", "y", "1", "0", "1,234", "NA", "é", "\0", "\ufeff"]
    schemas = SCHEMA, Schema((Column(),)), Schema((Column(), Column(levels=("x", "y"))))
    outcomes = set()
    for i in range(500):
        try:
            outcomes.add(bool(read_table("".join(rng.choice(tokens, rng.integers(14))), schemas[i % 3]).rows))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def test_unclosed_quote_is_refused_at_record_size_limit(read_table, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(InputError, match="line 3: the row is longer than"):
        read_table('x\n1\n"2\n' + "3\n" * 1000, SCHEMA)


def test_quote_in_title_does_not_affect_rows(read_table):
    assert read_table('"Big" customers\nx\n1\n', SCHEMA).rows == [[1]]
