"""Builds the tables that verification passes to a framework: samples of the user's, and generated ones."""

from importlib.util import find_spec
from typing import Any

import narwhals as nw
import numpy as np

from ede_converters.verification.edge_rows import get_probe_levels
from ede_core.arrays import Array
from ede_core.encoding import is_missing
from ede_core.levels import INTERVAL_PATTERN
from ede_core.schema import NULL_IS_MISSING, Column, Schema
from ede_runtime.inputs.column_encoder import format_interval_struct
from ede_runtime.inputs.columns import locate_columns
from ede_runtime.inputs.frames import FrameReader
from ede_runtime.inputs.raw_columns import NAN
from ede_runtime.inputs.records import read_record


def is_pandas_installed() -> bool:
    return find_spec("pandas") is not None


def sample_table(schema: Schema, reader: FrameReader, table: Any, rows: Array, *, as_pandas: bool) -> Any:
    """Return `rows` of `table`, with exactly the model's columns, as frameworks require.

    The container and dtypes are unchanged, unless `as_pandas` or the framework has no rule for them.
    """
    indices = list(locate_columns(schema, reader.get_names(table)) or range(len(schema.columns)))
    if nw.dependencies.is_pandas_dataframe(table):
        return table.iloc[rows, indices].set_axis(schema.names or range(len(indices)), axis=1)
    names = schema.names or [str(index) for index in range(len(indices))]
    if nw.dependencies.is_polars_dataframe(table):
        sample = table[rows, indices]
        sample.columns = list(names)
    else:
        sample = _sample_arrow_table(table.select(indices), rows).rename_columns(list(names))
    # LightGBM and XGBoost read categories by value from pandas only, and scikit-learn dates and intervals.
    needs_pandas = any(
        schema.arrays_hold_codes or schema.columns[index].level_type != "plain"
        for index in schema.categorical
    )
    if not (as_pandas or needs_pandas or not reader.is_framework_input) or not is_pandas_installed():
        return sample
    frame = nw.from_native(sample)
    columns = {}
    for index, (column, series) in enumerate(zip(schema.columns, frame.iter_columns(), strict=True)):
        is_numeric = column.levels is None and not (series.dtype == nw.Boolean and series.null_count())
        columns[index] = series.to_numpy() if is_numeric else _convert_objects(column, series.to_list())
    return _build_pandas_frame(schema, columns)


def _sample_arrow_table(table: Any, rows: Array) -> Any:
    import pyarrow as pa

    columns = []
    for column in table.columns:
        # `take` does not support string views, and `np.asarray` loses the nulls of a dictionary column.
        is_dictionary = pa.types.is_dictionary(column.type)
        value_type = column.type.value_type if is_dictionary else column.type
        if value_type == pa.string_view() or (is_dictionary and column.null_count):
            plain_type = pa.large_string() if value_type == pa.string_view() else value_type
            columns.append(pa.array([column[row].as_py() for row in rows.tolist()], plain_type))
        else:
            columns.append(column.take(rows))
    return pa.table(columns, names=[str(index) for index in range(len(columns))])


def sample_records(schema: Schema, records: Any, rows: Array) -> Any:
    """Return `rows` of a list of mappings or a structured array, as the pandas frame that they count as."""
    values = [read_record(schema, records[row]) for row in rows.tolist()]
    columns = {
        index: _convert_objects(column, [row[index] for row in values])
        for index, column in enumerate(schema.columns)
    }
    if not is_pandas_installed():
        return np.array(list(columns.values()), object).T
    return _build_pandas_frame(schema, columns)


def take_rows(schema: Schema, sample: Any, rows: Array) -> Any:
    """Return a copy of `rows` of a sampled table, array or sparse matrix."""
    if not nw.dependencies.is_into_dataframe(sample):
        return sample[rows]
    if not nw.dependencies.is_pandas_dataframe(sample):
        frame = nw.from_native(sample, eager_only=True)
        return (frame[rows.tolist()] if len(rows) else frame.head(0)).to_native()
    table = sample.iloc[rows].copy()
    if schema.arrays_hold_codes:
        # These frameworks accept no plain text, and XGBoost rejects an unseen level that is only declared.
        for index in schema.categorical:
            table.isetitem(index, table.iloc[:, index].astype("category").cat.remove_unused_categories())
    return table


def decode_levels(schema: Schema, matrix: Array) -> Array:
    """Replace the codes in `matrix` by their levels. The result has dtype object unless all are numbers."""
    if not schema.categorical:
        return matrix
    values = matrix.astype(object)
    for index in schema.categorical:
        column = schema.columns[index]
        levels = _convert_objects(column, [*get_probe_levels(schema, column), np.nan]).astype(object)
        is_known = (matrix[:, index] >= 0) & (matrix[:, index] < len(levels))
        values[:, index] = levels[np.where(is_known, matrix[:, index], -1).astype(np.intp)]
    return values.astype(np.float64) if all(map(_fits_float64, schema.columns)) else values


def build_generated_table(schema: Schema, values: Array, is_float32: Array) -> Any:
    """Return decoded `values` as a pandas frame, with the dtypes that the framework requires."""
    import pandas as pd

    columns = {}
    for index, column in enumerate(schema.columns):
        cells = values[:, index]
        if column.levels is not None and schema.arrays_hold_codes:
            levels = get_probe_levels(schema, column)
            codes = {level: code for code, level in enumerate(levels)}
            categories = pd.Categorical.from_codes([codes.get(cell, -1) for cell in cells], list(levels))
            cells = categories.remove_unused_categories()
        elif _fits_float64(column):
            cells = cells.astype(np.float32 if is_float32[index] else np.float64)
        columns[index] = cells
    return _build_pandas_frame(schema, columns)


def _build_pandas_frame(schema: Schema, columns: dict[int, Any]) -> Any:
    import pandas as pd

    # Without a dtype, pandas would infer `str` for object columns and replace their `None` by NaN.
    frame = pd.DataFrame({index: pd.Series(values, dtype=values.dtype) for index, values in columns.items()})
    for index in schema.categorical:
        if schema.columns[index].level_type == "datetime" and frame[index].notna().any():
            frame[index] = frame[index].infer_objects()
    return frame.set_axis(schema.names or range(len(columns)), axis=1)


def _convert_objects(column: Column, values: list[Any]) -> Array:
    """Return Python values as the objects and the kind of null that the model was fitted with."""
    null: Any = np.nan if _is_nan_missing(column) else None
    if column.level_type in ("datetime", "period") and null is not None and is_pandas_installed():
        import pandas as pd

        null = pd.NaT
    cells = [null if is_missing(value) else _parse_level(value, column) for value in values]
    is_numeric = _fits_float64(column) and all(isinstance(cell, int | float) for cell in cells)
    return np.fromiter(cells, np.float64 if is_numeric else object, len(cells))


def _is_nan_missing(column: Column) -> bool:
    return not column.null_codes or column.null_codes[NAN] == NULL_IS_MISSING


def _fits_float64(column: Column) -> bool:
    """False for text, booleans, and integer levels that float64 would round, such as hashed identifiers."""
    levels = column.levels or ()
    return _is_nan_missing(column) and not any(isinstance(x, str | bool) or abs(x) >= 2**53 for x in levels)


def _parse_level(value: Any, column: Column) -> Any:
    """Convert canonical text, or a value from another library, to the column's pandas object."""
    level_type, value = column.level_type, format_interval_struct(value, column)
    if level_type in ("plain", "hashed") or not is_pandas_installed():
        return value
    import pandas as pd

    try:
        if level_type == "period":
            return pd.Period(value)
        if level_type != "interval":
            return pd.Timestamp(value).date() if level_type == "date" else pd.Timestamp(value)
        if isinstance(value, str) and (match := INTERVAL_PATTERN.fullmatch(value)):
            closed = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[match[1] + match[4]]
            parse = pd.Timestamp if "-" in match[2].lstrip("-")[:5].replace("e-", "") else pd.to_numeric
            return pd.Interval(parse(match[2].strip()), parse(match[3].strip()), closed)
    except ValueError, TypeError:
        pass  # reading the row reports the value and its column
    return value
