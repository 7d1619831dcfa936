"""Reads containers without column names: arrays, lists of rows and sparse matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.schema import Column, Schema
from ede_runtime.inputs.column_encoder import ColumnEncoder
from ede_runtime.inputs.columns import get_column_encoders
from ede_runtime.inputs.records import convert_to_objects

_COLUMN_NAME_ATTRIBUTES = frozenset(("columns", "column_names", "colnames", "coords", "__arrow_c_stream__"))


def convert_to_matrix(schema: Schema, X: Any) -> Any:
    """Return `X` as a 2-D array or a CSR matrix."""
    if (schema.names or schema.categorical) and _has_column_names(X):
        library = type(X).__module__.partition(".")[0]
        remedy = {"dask": "ede.predict_dask or X.compute()", "pyspark": "ede.predict_spark"}.get(library)
        raise InputError(
            f"X is a {library} {type(X).__name__}, whose column names cannot be read. "
            + (f"Use {remedy}." if remedy else "Convert it to a pandas, Polars or Arrow table.")
        )
    matrix = X if hasattr(X, "tocsr") else convert_to_array(X)
    if matrix.ndim == 2 and not matrix.dtype.names:
        return convert_to_csr(matrix) if hasattr(matrix, "tocsr") else matrix
    if matrix.shape == (0,):
        return np.empty((0, len(schema.columns)))
    if not matrix.ndim or matrix.dtype.names:
        raise InputError(
            f"X cannot be a {type(X).__name__}. Pass a 2-D array, a list of rows, or a pandas, Polars or "
            "Arrow table."
        )
    hint = " For a single row, use predict_one." if matrix.ndim == 1 else ""
    raise InputError(f"X must have rows and columns, but its shape is {matrix.shape}.{hint}")


def convert_to_csr(matrix: Any) -> Any:
    """Return a 2-D sparse matrix as CSR. SciPy's routines and the kernels do not check its indices."""
    if matrix.format in ("csr", "csc"):
        starts, indices = matrix.indptr, matrix.indices[: matrix.indptr[-1]]
        index_limit = matrix.shape[matrix.format == "csr"]
        if (starts[1:] < starts[:-1]).any() or (
            len(indices) and not 0 <= indices.min() <= indices.max() < index_limit
        ):
            raise InputError(
                "X is not a valid sparse matrix: its indptr must not decrease, and its indices must be "
                f"from 0 to {index_limit - 1}. Check the shape that it was built with."
            )
    return matrix.tocsr()


def _has_column_names(X: Any) -> bool:
    if isinstance(X, np.ndarray | list) or hasattr(type(X), "tocsr"):
        return False
    # Only the attributes' names are tested, because evaluating one may run a query.
    return not _COLUMN_NAME_ATTRIBUTES.isdisjoint(dir(X))


def convert_to_array(X: Any, dtype: type | None = None) -> Array:
    """Like `np.asarray`, but masked values become NaN, and no value of a list changes its meaning."""
    if isinstance(X, np.ma.MaskedArray):
        return np.where(
            np.ma.getmaskarray(X), np.nan, X.data if X.dtype.kind in "fiub" else X.data.astype(object)
        )
    try:
        array: Array = np.asarray(X, dtype)
    except ValueError:
        raise InputError("the rows of X differ in length. Give every row a value for each column.") from None
    if not isinstance(X, Sequence):
        return array
    # NumPy turns numbers into text beside text, and rounds large integers beside floats.
    is_lossy = array.dtype.kind in "US" or (array.dtype == np.float64 and (np.abs(array) >= 2**53).any())
    return np.array(X, object) if is_lossy else array


def densify_matrix(schema: Schema, matrix: Any) -> Array:
    if schema.absent == "error":
        raise InputError("this model cannot be matched on a sparse matrix. Pass a dense array or a table.")
    if schema.absent == "zero":
        return matrix.toarray()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    dense = np.full(matrix.shape, np.nan, matrix.dtype)
    dense[np.repeat(np.arange(len(dense)), np.diff(matrix.indptr)), matrix.indices] = matrix.data
    return dense


def encode_array(schema: Schema, array: Array) -> Array | list[Array]:
    """Return a numeric matrix, or a list of numeric columns, in which categories are codes."""
    if array.dtype.kind == "f" and (schema.arrays_hold_codes or not schema.categorical):
        return array
    columns = []
    for index, encoder in enumerate(get_column_encoders(schema, distinguishes_nulls=True)):
        if array.dtype.kind in "fiub":
            columns.append(encoder.encode_numbers(array[:, index]))
        elif index in schema.unread:
            columns.append(np.zeros(len(array)))
        else:
            values = convert_to_objects(array[:, index])
            if schema.arrays_hold_codes and encoder.column.levels is not None:
                encoder = _select_code_or_level_encoder(schema, encoder, values)
            columns.append(encoder.encode(values))
    return columns


def _select_code_or_level_encoder(schema: Schema, encoder: ColumnEncoder, values: list[Any]) -> ColumnEncoder:
    """Where arrays hold codes, a column is read by value only if it contains text."""
    if not any(isinstance(value, str) for value in values):
        return ColumnEncoder(Column(), encoder.title, distinguishes_nulls=False)
    if schema.mixes_levels:
        raise InputError(
            f"{encoder.title} holds category names, but some of the model's categories are numbers, which "
            "rows without column names give as codes. Pass a table or a mapping, or codes throughout."
        )
    return encoder
