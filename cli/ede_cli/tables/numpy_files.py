"""Reads NumPy .npy and .npz files. Pickled arrays are refused."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ede_cli.tables.arrow_arrays import convert_numpy_array, convert_strings
from ede_cli.tables.table import (
    Batch,
    ReadRequest,
    Table,
    count_unseen_categories,
    format_row_location,
    make_read_error,
)
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.names import format_list

_BATCH_CELLS = 2**20
_CORRUPTION_ERRORS = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class ArrayTable(Table):
    """Reads features from the only array, or from `X`. Extra columns are the other arrays."""

    def __init__(self, name: str, request: ReadRequest, stream: BinaryIO) -> None:
        super().__init__(name, request)
        self._stream = stream

    def _read_batches(self) -> Iterator[Batch]:
        schema = self.request.schema
        X, extra_arrays = self._load_features_and_extras()
        if X.dtype.names:
            raise InputError(
                f"{self.name} holds a structured array. Save a 2-D array, or use CSV or Parquet."
            )
        if X.ndim != 2:
            raise InputError(f"{self.name} must hold rows and columns, but its shape is {X.shape}.")
        row_count = X.shape[0]
        extras = [
            (name, self._convert_extra_column(name, values, row_count)) for name, values in extra_arrays
        ]
        if schema.names is None:
            self._column_descriptions = {
                schema.describe_column(i): f"column {i + 1}" for i in range(len(schema.columns))
            }
        holds_levels = (
            isinstance(X, np.ndarray) and X.shape[1] == len(schema.columns) and not schema.arrays_hold_codes
        )
        batch_size = max(1, _BATCH_CELLS // len(schema.columns))
        for start in range(0, max(row_count, 1), batch_size):
            part = X[start : start + batch_size]
            columns = {i: _convert_to_arrow(part[:, i]) for i in schema.categorical if holds_levels}
            self.fraction_read = (start + part.shape[0]) / max(row_count, 1)
            yield Batch(
                part,
                [(name, values[start : start + batch_size]) for name, values in extras],
                partial(format_row_location, self.name, start),
                count_unseen_categories(schema, columns.items()),
            )

    def _load_features_and_extras(self) -> tuple[Any, list[tuple[str, Array]]]:
        arrays = self._load_arrays()
        if not arrays:
            raise InputError(f"{self.name} is a zip archive. Unpack it, or save it as CSV or .xlsx.")
        extra_names = self.request.extras
        if self.request.labelled and self.request.label is None and "y" in arrays:
            extra_names.append("y")
        features_name = "X" if len(arrays) > 1 else next(iter(arrays))
        for name in [features_name, *extra_names]:
            if name not in arrays:
                raise InputError(
                    f"{self.name} holds {format_list([*arrays])}, but no array named {name!r}. "
                    f"Save one, as in numpy.savez(path, {name}=...)."
                )
        return arrays[features_name], [(name, arrays[name]) for name in extra_names]

    def _load_arrays(self) -> dict[str, Any]:
        """Return the arrays by name, with `None` for those that are not needed."""
        self._stream.seek(0)
        try:
            loaded = np.load(self._stream)
            if isinstance(loaded, np.ndarray):
                return {"X": loaded}
            names = [name.removesuffix(".npy") for name in loaded.zip.namelist() if name.endswith(".npy")]
            if {"format", "shape", "data"} <= set(names):
                from scipy.sparse import load_npz

                self._stream.seek(0)
                matrix = load_npz(self._stream)
                if hasattr(matrix, "check_format"):
                    matrix.check_format()  # SciPy does not bounds-check the stored indices
                return {"X": matrix.tocsr()}
            needed = {"X", *self.request.extras, *(["y"] if self.request.labelled else [])}
            return {name: loaded[name] if name in needed or len(names) == 1 else None for name in names}
        except _CORRUPTION_ERRORS as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{self.name} holds Python objects, which are not safe to load. Save numbers, as with "
                    "astype(float), or use CSV or Parquet."
                ) from None
            raise make_read_error(self.name, error) from None

    def _convert_extra_column(self, name: str, values: Array, row_count: int) -> pa.Array:
        if values.shape not in ((row_count,), (row_count, 1)):
            raise InputError(
                f"{self.name}: X has {row_count:,} rows, but {name!r} has the shape {values.shape}."
            )
        return _convert_to_arrow(values.ravel())


def _convert_to_arrow(values: Array) -> pa.Array:
    if values.dtype.kind in "fiub":
        return convert_numpy_array(values.astype(values.dtype.newbyteorder("="), copy=False))
    return convert_strings(values.astype(str).tolist())
