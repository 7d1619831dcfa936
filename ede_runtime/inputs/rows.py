"""Reads any supported batch one slice at a time, so that an array or table is never copied whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.encoding import (
    ColumnValues,
    compute_features,
    read_matrix,
    require_allowed_dtypes,
    stack_columns,
)
from ede_core.errors import CellError, InputError
from ede_core.schema import Schema
from ede_runtime.inputs.columns import locate_array_columns, locate_columns
from ede_runtime.inputs.frames import FrameReader, get_frame_reader
from ede_runtime.inputs.matrices import convert_to_matrix, densify_matrix, encode_array
from ede_runtime.inputs.records import RecordsReader, StructuredArrayReader, get_record_keys
from ede_runtime.inputs.tables import encode_table

_FLOAT_DTYPES = frozenset(map(np.dtype, ("float32", "float64")))
MIN_SPARSE_COLUMNS = 8192
"""From this width, densifying a batch takes longer than scoring its rows one at a time."""


class InputBatch:
    """An array, sparse matrix, table or list of rows, checked against a schema.

    keeps_sparse: `read_columns` may return a wide CSR matrix as it is, which `TreeEngine.compute` accepts.
    """

    def __init__(self, schema: Schema, X: Any, *, keeps_sparse: bool = False) -> None:
        self._schema, self._keeps_sparse = schema, keeps_sparse
        is_matrix = type(X) is np.ndarray and X.ndim == 2
        self._reader = None if is_matrix else _find_reader(schema, X)
        if self._reader is not None:
            self._indices = locate_columns(schema, self._reader.get_names(X))
            self._row_count = len(X)
        else:
            if not is_matrix:
                X = convert_to_matrix(schema, X)
            self._indices = (
                None if X.shape[1] == len(schema.columns) else locate_array_columns(schema, X.shape[1])
            )
            self._row_count = int(X.shape[0])
            if schema.requires_names and self._row_count:
                raise InputError(
                    "the members of this model would read category numbers in an array differently, as codes "
                    "and as values. Pass a table or mappings, with column names."
                )
        self._data = X

    def __len__(self) -> int:
        return self._row_count

    @property
    def has_names(self) -> bool:
        """Whether the input is a table, or rows that carry their column names."""
        return self._reader is not None

    @property
    def width(self) -> int:
        """The largest number of values per row while features are computed."""
        return max(self._schema.slot_count, len(self._schema.columns))

    def read_features(self, start: int = 0, stop: int | None = None) -> Array:
        """Return rows `start:stop` as (rows, n_features) float32 or float64. May be a view of the input."""
        data = self._data
        if type(data) is np.ndarray and data.dtype in self._schema.ready_types and self._indices is None:
            return data if stop is None and not start else data[start:stop]
        values = self.read_columns(start, stop)
        try:
            return compute_features(self._schema, values)
        except CellError as error:
            raise CellError(start + error.row, error.column, error.problem) from None

    def read_columns(self, start: int = 0, stop: int | None = None) -> ColumnValues:
        """Return the values of rows `start:stop`, with categories as codes, before any schema step."""
        schema, data = self._schema, self._data
        if (
            type(data) is np.ndarray
            and self._indices is None
            and schema.is_plain
            and data.dtype in _FLOAT_DTYPES
        ):
            return ColumnValues(data if stop is None and not start else data[start:stop])
        stop = self._row_count if stop is None else min(stop, self._row_count)
        try:
            if self._reader is not None:
                values = encode_table(schema, self._reader, data, self._indices, start, stop)
            else:
                values = self._encode_matrix(data if stop - start == self._row_count else data[start:stop])
        except CellError as error:
            raise CellError(start + error.row, error.column, error.problem) from None
        columns = stack_columns(schema, values) if isinstance(values, list) else read_matrix(schema, values)
        is_sparse = self._reader is None and not isinstance(data, np.ndarray)
        return columns._replace(is_sparse=True) if is_sparse else columns

    def _encode_matrix(self, matrix: Any) -> Array | list[Array]:
        schema, is_dense = self._schema, isinstance(matrix, np.ndarray)
        if self._indices is not None:
            matrix = matrix[:, self._indices]
        if schema.dtype_restricted_columns:
            require_allowed_dtypes(schema, [matrix.dtype] * len(schema.columns))
        # Integer levels are looked up before any conversion, which would round those above 2**53.
        if matrix.dtype.kind in "iub" and not (
            is_dense and schema.categorical and not schema.arrays_hold_codes
        ):
            matrix = matrix.astype(
                schema.integer_arrays if schema.steps or schema.precision == "float64" else "f4"
            )
        is_plain = schema.is_plain and schema.absent == "zero" and matrix.dtype in _FLOAT_DTYPES
        if self._keeps_sparse and is_plain and matrix.shape[0] and matrix.shape[1] >= MIN_SPARSE_COLUMNS:
            return matrix
        return encode_array(schema, matrix if is_dense else densify_matrix(schema, matrix))


def _find_reader(schema: Schema, X: Any) -> FrameReader | None:
    """Return a reader if `X` has column names."""
    if isinstance(X, np.ndarray):
        if X.ndim == 1 and X.dtype.names:
            return StructuredArrayReader()
        if X.ndim != 1 or X.dtype != object:
            return None
    elif (reader := get_frame_reader(X)) or not isinstance(X, Sequence):
        return reader
    # A list that mixes named and unnamed rows is refused by the reader.
    one_row_per_type = dict(zip(map(type, X), X, strict=True)).values()
    return (
        RecordsReader(schema, X)
        if any(get_record_keys(row) is not None for row in one_row_per_type)
        else None
    )
