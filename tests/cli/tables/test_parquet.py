import pandas as pd
import pytest

from ede_core import Column, InputError, Schema

SCHEMA = Schema((Column("size"), Column("kind", ("NA", "007"))))
FRAME = pd.DataFrame({"Kind": ["007", "NA", "new", None], "id": [5, 6, 7, 8], "size": [1.5, None, 3, 4]})
ROWS = [[1.5, 1], [None, 0], [3, None], [4, None]]


@pytest.mark.parametrize("kind", ["str", "category"])
def test_format_is_detected_from_content(read_table, tmp_path, kind):
    FRAME.astype({"Kind": kind}).to_parquet(tmp_path / "rows.dat", row_group_size=3)
    result = read_table(tmp_path / "rows.dat", SCHEMA, keep=["id"])
    assert (result.rows, result.kept) == (ROWS, [(5,), (6,), (7,), (8,)])
    assert "column 'Kind' has 1 row with unseen categories, such as 'new'" in result.notes


def test_directory_is_read_in_natural_order(read_table, tmp_path):
    for number, rows in {1: FRAME[:0], 2: FRAME[:2], 10: FRAME[2:].iloc[:, ::-1]}.items():
        rows.to_parquet(tmp_path / f"part.{number}.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part.2.parquet.crc").write_text("x")
    assert read_table(tmp_path, SCHEMA).rows == ROWS


def test_partition_columns_come_from_the_path(read_table, tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["Kind"])
    result = read_table(tmp_path, SCHEMA, keep=["id"])
    assert [row for _, row in sorted(zip(result.kept, result.rows, strict=True))] == ROWS


def test_symlinked_directory_is_read_and_delta_is_refused(read_table, tmp_path):
    for name in ("table", "elsewhere"):
        (tmp_path / name).mkdir()
        FRAME.to_parquet(tmp_path / name / "part.parquet")
    (tmp_path / "table" / "more").symlink_to(tmp_path / "elsewhere")
    assert read_table(tmp_path / "table", SCHEMA).rows == ROWS * 2
    (tmp_path / "table" / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta table"):
        read_table(tmp_path / "table", SCHEMA)


def test_part_with_missing_column_is_refused(read_table, tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.drop(columns="size").to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"b\.parquet: the model needs a column named 'size'"):
        read_table(tmp_path, SCHEMA)


def test_positional_columns_exclude_index_and_require_same_order(read_table, tmp_path):
    frame, schema = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}, index=[9, 3, 4]), Schema((Column(),) * 2)
    frame.to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path, schema).rows == [[1, 4], [2, 5], [3, 6]]
    frame[["b", "a"]].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match="the files differ"):
        read_table(tmp_path, schema)


def test_invalid_cell_error_names_row(read_table, tmp_path):
    FRAME.assign(size=[None, "big", None, None]).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=r"rows\.parquet, row 2, column 'size': 'big'"):
        read_table(tmp_path / "rows.parquet", SCHEMA)


def test_corrupt_file_and_empty_directory_are_refused(read_table, tmp_path):
    with pytest.raises(InputError, match="no Parquet files"):
        read_table(tmp_path, SCHEMA)
    with pytest.raises(InputError, match="corrupt or truncated"):
        read_table(FRAME.to_parquet()[:-20], SCHEMA)
