"""Encodes the columns of a table, and matches or refuses each dtype that changes a framework's answer."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.encoding import make_dtype_error
from ede_core.errors import CellError, InputError
from ede_core.schema import Schema
from ede_runtime.inputs.column_encoder import CategoryEncoder, ColumnEncoder
from ede_runtime.inputs.columns import get_column_encoders
from ede_runtime.inputs.frames import FrameReader
from ede_runtime.inputs.raw_columns import DictionaryColumn, RawColumn, SparseColumn

_NARROW_INTEGER_PATTERN = re.compile(r"(?i)bool|u?int(8|16)")


def encode_table(
    schema: Schema, reader: FrameReader, table: Any, indices: Sequence[int] | None, start: int, stop: int
) -> Array | list[Array]:
    """Return rows `start:stop` as a numeric matrix, or a list of numeric columns, with categories as codes.

    indices: the table's index of each schema column; `None` if they are the same.
    """
    decides_precision = reader.is_arrow_input and bool(schema.dtype_groups)
    is_numeric = indices is None and not schema.categorical and not decides_precision
    if is_numeric and (matrix := reader.read_matrix(table, start, stop)) is not None:
        return matrix

    raw_columns: list[RawColumn] = []
    for column in reader.get_columns(table, indices or range(len(schema.columns))):
        if schema.dtype_restricted_columns and reader.is_framework_input:
            _refuse_narrow_nullable_dtype(schema, len(raw_columns), column)
        try:
            raw_columns.append(reader.read_column(column, start, stop))
        except MemoryError:
            raise
        except Exception as error:  # each library has its own exceptions for unsupported dtypes
            if len(raw_columns) not in schema.unread:
                raise InputError(
                    f"{schema.describe_column(len(raw_columns))} cannot be read ({str(error)[:200]}). "
                    "Cast it to plain numbers or text."
                ) from error
            raw_columns.append([])
    for index in schema.unread:
        if not isinstance(raw_columns[index], np.ndarray):
            raw_columns[index] = np.zeros(stop - start, np.float64 if schema.dtype_groups else np.float32)

    encoders = get_column_encoders(schema, distinguishes_nulls=reader.is_framework_input)
    columns = [
        raw if type(raw) is np.ndarray and type(encoder) is ColumnEncoder else encoder.encode(raw)
        for encoder, raw in zip(encoders, raw_columns, strict=True)
    ]
    if schema.arrays_hold_codes:
        _refuse_undeclared_categories(schema, raw_columns)
    elif reader.is_framework_input:
        _refuse_rounded_identifiers(schema, encoders, raw_columns)
    if reader.is_arrow_input and schema.arrow_holds_codes:
        _refuse_ambiguous_codes(schema, raw_columns, columns)
    if schema.steps or schema.absent == "error":
        _refuse_sparse_columns(schema, raw_columns)
    if schema.steps:
        _refuse_mixed_precision(schema, reader, raw_columns)
    return _widen_columns(schema, columns) if decides_precision else columns


def _refuse_narrow_nullable_dtype(schema: Schema, index: int, column: Any) -> None:
    """Nullable columns are read as float64, but a NumPy function computes in their own width."""
    if "int16" in schema.columns[index].refused_dtypes:
        dtype: Any = getattr(column, "dtype", None) or getattr(column, "type", None)
        is_nullable_float32 = hasattr(dtype, "na_value") and dtype.kind == "f" and dtype.itemsize <= 4
        if is_nullable_float32 or _NARROW_INTEGER_PATTERN.match(str(dtype)):
            raise make_dtype_error(schema, index, dtype)


def _refuse_undeclared_categories(schema: Schema, raw_columns: list[RawColumn]) -> None:
    for index, raw in enumerate(raw_columns):
        if type(raw) is DictionaryColumn and raw.is_categorical and schema.columns[index].levels is None:
            raise InputError(
                f"{schema.describe_column(index)} holds categories, but the model stores no levels for it. "
                "Pass the numbers or codes that it was trained on."
            )


def _refuse_rounded_identifiers(
    schema: Schema, encoders: Sequence[Any], raw_columns: list[RawColumn]
) -> None:
    """scikit-learn converts nullable integers to float64, in which distinct large levels can be equal."""
    for index in schema.categorical:
        encoder: CategoryEncoder = encoders[index]
        raw = raw_columns[index]
        if not (encoder.has_float_collisions and isinstance(raw, DictionaryColumn)):
            continue
        if not raw.is_categorical or (raw.indices < 0).any():
            raise InputError(
                f"{encoder.title} is nullable, so scikit-learn would round its categories to float64 and "
                "confuse them. Pass the column with the pandas dtype object, or the rows as mappings."
            )


def _refuse_ambiguous_codes(schema: Schema, raw_columns: list[RawColumn], columns: list[Array]) -> None:
    """LightGBM reads numbers in Polars and Arrow tables as codes, while every other table holds values."""
    for index in schema.categorical:
        if isinstance(numbers := raw_columns[index], np.ndarray):
            is_code = (
                (numbers >= 0) & (numbers < len(schema.columns[index].codes)) & (numbers == np.floor(numbers))
            )
            if (is_ambiguous := is_code & (columns[index] != numbers)).any():
                row = int(is_ambiguous.argmax())
                raise CellError(
                    row,
                    schema.describe_column(index),
                    f"{numbers[row].item()!r} may be a category or, as LightGBM reads Polars and Arrow "
                    "tables, a code. Pass X.to_pandas() for categories, or a NumPy array for codes.",
                )


def _refuse_sparse_columns(schema: Schema, raw_columns: list[RawColumn]) -> None:
    """A scikit-learn step converts its input to a sparse matrix if all of its columns are sparse."""
    sparse_indices = {index for index, raw in enumerate(raw_columns) if type(raw) is SparseColumn}
    if sparse_indices and any(map(sparse_indices.issuperset, [schema.source_columns, *schema.dtype_groups])):
        raise InputError(
            f"{schema.describe_column(min(sparse_indices))} has a sparse dtype, which changes how the "
            "pipeline treats zeros. Pass X.sparse.to_dense(), or the sparse matrix X.sparse.to_coo()."
        )


def _refuse_mixed_precision(schema: Schema, reader: FrameReader, raw_columns: list[RawColumn]) -> None:
    """Refuse narrow floats whose working precision depends on how a pipeline step converts the table."""
    for group in schema.stacked_groups:
        dtypes, irregular_index = [], None
        for index in group:
            raw = raw_columns[index]
            values = raw.values if type(raw) is DictionaryColumn else raw
            if not isinstance(values, np.ndarray) or values.itemsize > 4:
                break
            dtypes.append(values.dtype)
            if reader.is_arrow_input:
                is_irregular = schema.columns[index].narrow_floats == "refused"
            else:
                is_irregular = values.dtype == bool  # with floats, pandas converts it to object
            if is_irregular or values is not raw:
                irregular_index = index
        else:
            if irregular_index is not None and np.result_type(*dtypes) in (np.float16, np.float32):
                raise InputError(
                    f"{schema.describe_column(irregular_index)} is preprocessed with float32 values, and its "
                    "dtype leaves the precision of the pipeline ambiguous. Cast the numeric columns to "
                    "float64, or pass a pandas frame in which they are all float32."
                )


def _widen_columns(schema: Schema, columns: list[Array]) -> list[Array]:
    """scikit-learn's scalers convert Polars and Arrow columns to float64, whatever their dtype."""
    return [
        values.astype(np.float64, copy=False) if column.narrow_floats == "widened" else values
        for column, values in zip(schema.columns, columns, strict=True)
    ]
