"""The column representations that container readers return, before the schema is applied."""

from dataclasses import dataclass
from typing import Any

from ede_core.arrays import Array

NAN, NONE, PANDAS_NA = range(3)
"""What a container's null is to scikit-learn. These are indices into `Column.null_codes`."""


@dataclass(slots=True)
class DictionaryColumn:
    """Dictionary-encoded values.

    indices: (rows,) indices into `values`, with -1 for null.
    is_categorical: the container's own dtype is categorical.
    """

    indices: Array
    values: RawColumn
    null_kind: int = NAN
    is_categorical: bool = False


@dataclass(slots=True)
class StringColumn:
    """An Arrow `string` or `large_string` array, whose offsets have `offset_size` bytes."""

    strings: Any
    offset_size: int
    null_kind: int


@dataclass(slots=True)
class SparseColumn:
    """A pandas sparse column, densified."""

    values: Array


type RawColumn = Array | list[Any] | DictionaryColumn | StringColumn | SparseColumn
"""An array is numeric, with NaN for null. A list holds Python objects."""
