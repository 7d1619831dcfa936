import numpy as np
import pytest

from ede_core import Column, ModelError
from ede_core.text_hash import hash_bytes, hash_category
from ede_engine.text_hash import hash_strings


@pytest.mark.parametrize(
    ("value", "expected"), [("u", 1981898051), ("cc", 956935276), (3, 593172586), (True, 1121341681)]
)
def test_hashes_equal_those_in_catboost_exports(value, expected):
    assert hash_category(value) == expected


def test_kernel_matches_python_at_every_length():
    offsets = np.arange(300).cumsum()
    data = np.random.default_rng(0).bytes(offsets[-1])
    hashes = np.empty(len(offsets) - 1)
    hash_strings(np.frombuffer(data, np.uint8), offsets, hashes)
    assert hashes.tolist() == [
        hash_bytes(data, int(offsets[i]), int(offsets[i + 1])) for i in range(len(hashes))
    ]


def test_hashed_column_matches_integers_by_their_text():
    column = Column(levels=("7", "x"), level_type="hashed")
    assert list(map(column.find_hashed_code, [7, np.int8(7), 7.0, b"x", "07"])) == [0, 0, 0, 1, None]
    with pytest.raises(ValueError, match="text or integers"):
        column.find_hashed_code(7.5)


@pytest.mark.parametrize("levels", [None, (), ("7", 7), (0.5,)])
def test_hashed_column_needs_levels_with_distinct_hashes(levels):
    with pytest.raises(ModelError, match="distinct hashes"):
        Column(levels=levels, level_type="hashed")
