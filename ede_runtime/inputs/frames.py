"""Readers for pandas, Polars and Arrow tables. No library is imported until one of its tables is passed.

These are on the prediction path, where narwhals' wrappers would cost more than scoring a small table.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from ede_core.arrays import Array
from ede_runtime.inputs.arrow import convert_nullable_integers, read_arrow_column
from ede_runtime.inputs.identity_cache import cache_by_identity
from ede_runtime.inputs.raw_columns import NAN, NONE, PANDAS_NA, DictionaryColumn, RawColumn, SparseColumn


class FrameReader(Protocol):
    """is_framework_input: frameworks accept this container, so their treatment of its nulls is matched.
    is_arrow_input: frameworks read it as Arrow data, not by the rules for pandas.
    """

    is_framework_input: bool
    is_arrow_input: bool

    def get_names(self, table: Any) -> list[Any]: ...

    def read_matrix(self, table: Any, start: int, stop: int) -> Array | None:
        """Return rows `start:stop` as one numeric array, or `None` if reading by column is faster."""

    def get_columns(self, table: Any, indices: Sequence[int]) -> list[Any]:
        """Return the columns at `indices`, in the form that `read_column` takes."""

    def read_column(self, column: Any, start: int, stop: int) -> RawColumn: ...


class _PandasReader:
    """Uses private accessors: building a `Series` or `dtypes` takes longer than scoring 32 rows."""

    is_framework_input, is_arrow_input = True, False

    def get_names(self, table: Any) -> list[Any]:
        names = getattr(table.columns._values, "_pa_array", None)
        return table.columns.tolist() if names is None else names.to_pylist()

    def read_matrix(self, table: Any, start: int, stop: int) -> Array | None:
        if not table._can_fast_transpose:  # true if one NumPy block holds every column
            return None
        values = table.values
        return values[start:stop] if values.dtype.kind in "fiub" else None

    def get_columns(self, table: Any, indices: Sequence[int]) -> list[Any]:
        manager = table._mgr
        blocks = [block.values for block in manager.blocks]
        block_indices, offsets = manager.blknos.tolist(), manager.blklocs.tolist()
        return [
            values if (values := blocks[block_indices[index]]).ndim == 1 else values[offsets[index]]
            for index in indices
        ]

    def read_column(self, column: Any, start: int, stop: int) -> RawColumn:
        if isinstance(column, np.ndarray):
            return column[start:stop] if column.dtype.kind in "fiub" else column[start:stop].tolist()
        return _find_extension_reader(column.__class__)(column, start, stop)


@cache
def _find_extension_reader(array_type: type) -> Callable[[Any, int, int], RawColumn]:
    class_names = {base.__name__ for base in array_type.__mro__}
    if "Categorical" in class_names:
        return _read_categorical
    return _read_arrow_extension if "ArrowExtensionArray" in class_names else _read_other_extension


def _read_categorical(values: Any, start: int, stop: int) -> RawColumn:
    return DictionaryColumn(values._ndarray[start:stop], _read_categories(values.dtype), NAN, True)


def _read_arrow_extension(values: Any, start: int, stop: int) -> RawColumn:
    dtype = values.dtype
    null_kind = NAN if type(dtype.na_value) is float or dtype.kind == "b" else PANDAS_NA
    column = read_arrow_column(values._pa_array, start, stop, null_kind)
    if not isinstance(column, np.ndarray):
        return column
    # scikit-learn converts numeric extension dtypes to float64.
    if column.dtype.kind in "iu":
        return convert_nullable_integers(column, np.zeros(len(column), bool))
    return column.astype(np.float64)


def _read_other_extension(values: Any, start: int, stop: int) -> RawColumn:
    dtype, values = values.dtype, values[start:stop]
    if dtype.name.startswith("Sparse") and dtype.kind in "fiub":
        return SparseColumn(values.to_dense().astype(np.float64))
    if dtype.kind in "iu":
        return convert_nullable_integers(values.to_numpy(dtype.numpy_dtype, na_value=0), values.isna())
    if dtype.kind in "fb":
        return values.to_numpy(np.float64, na_value=np.nan)
    indices, distinct = values.factorize()
    null_kind = PANDAS_NA if type(getattr(dtype, "na_value", None)).__name__ == "NAType" else NAN
    return DictionaryColumn(indices, list(distinct), null_kind)


@cache_by_identity
def _read_categories(dtype: Any) -> RawColumn:
    """All slices of a frame share their `CategoricalDtype`, whose categories are read and encoded once."""
    return _PandasReader().read_column(dtype.categories._values, 0, len(dtype.categories))


class _ArrowTableReader:
    is_framework_input, is_arrow_input = True, True

    def get_names(self, table: Any) -> list[Any]:
        return table.schema.names

    def read_matrix(self, table: Any, start: int, stop: int) -> Array | None:
        types = table.schema.types
        if start == stop or str(types[0]) not in ("float", "double") or types.count(types[0]) < len(types):
            return None
        rows = table if stop - start == len(table) else table.slice(start, stop - start)
        batches = rows.to_batches() if hasattr(rows, "to_batches") else [rows]
        return (
            batches[0].to_tensor(null_to_nan=True, row_major=False).to_numpy() if len(batches) == 1 else None
        )

    def get_columns(self, table: Any, indices: Sequence[int]) -> list[Any]:
        return list(map(table.column, indices))

    def read_column(self, column: Any, start: int, stop: int) -> RawColumn:
        return read_arrow_column(column, start, stop, NONE)


class _RecordBatchReader(_ArrowTableReader):
    """Part of a file or of a Spark job, which would reach a framework as a pandas frame."""

    is_framework_input, is_arrow_input = False, False


class _PolarsReader:
    is_framework_input, is_arrow_input = True, True

    def get_names(self, table: Any) -> list[Any]:
        return table.columns

    def read_matrix(self, table: Any, start: int, stop: int) -> Array | None:
        dtypes = table.dtypes  # Polars dtypes are slow to hash and to compare
        if not dtypes[0].is_float() or len(set(map(id, map(type, dtypes)))) > 1:
            return None
        return (table if stop - start == len(table) else table.slice(start, stop - start)).to_numpy()

    def get_columns(self, table: Any, indices: Sequence[int]) -> list[Any]:
        return list(map(table.to_series, indices))

    def read_column(self, column: Any, start: int, stop: int) -> RawColumn:
        series = column if stop - start == len(column) else column.slice(start, stop - start)
        dtype = series.dtype
        if dtype.is_float() or (dtype.is_integer() and not column.null_count()):
            return series.to_numpy()
        if dtype.is_integer():
            integers = series.fill_null(0).to_numpy()
            values = convert_nullable_integers(integers, series.is_null().to_numpy())
            # Polars converts 8-bit and 16-bit integers with nulls to float32.
            return (
                values.astype(np.float32)
                if isinstance(values, np.ndarray) and integers.itemsize < 4
                else values
            )
        if dtype.is_object():
            return series.to_list()
        return read_arrow_column(series.to_arrow(), 0, len(series), NONE)


_READERS_BY_TYPE: dict[tuple[str, str], FrameReader] = {
    ("pandas", "DataFrame"): _PandasReader(),
    ("polars", "DataFrame"): _PolarsReader(),
    ("pyarrow", "Table"): _ArrowTableReader(),
    ("pyarrow", "RecordBatch"): _RecordBatchReader(),
}


def get_frame_reader(table: Any) -> FrameReader | None:
    """Return the reader for `table`, or `None` if it is not a supported table."""
    return _find_frame_reader(table.__class__)


@cache
def _find_frame_reader(table_type: type) -> FrameReader | None:
    for base in table_type.__mro__:
        if reader := _READERS_BY_TYPE.get((base.__module__.partition(".")[0], base.__name__)):
            return reader
    return None
