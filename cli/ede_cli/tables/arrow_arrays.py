"""Builds Arrow arrays from buffers: `pyarrow.array` imports pandas, which triples start-up time."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ede_core.arrays import Array, Label


def convert_numpy_array(values: Array, valid: Array | None = None) -> pa.Array:
    """Convert a 1-D numeric or boolean array. Entries are null where `valid` is false."""
    data = _pack_bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    buffers = [None if valid is None else _pack_bits(valid), data]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def convert_strings(texts: Sequence[str | None]) -> pa.Array:
    encoded = [(text or "").encode(errors="backslashreplace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    validity = _pack_bits(np.array([text is not None for text in texts])) if None in texts else None
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def convert_labels(labels: Sequence[Label]) -> pa.Array:
    """Convert `labels` to a numeric or boolean array, or to strings if any label is a string."""
    if any(isinstance(label, str) for label in labels) or (values := np.array(labels)).dtype == object:
        return convert_strings([str(label) for label in labels])
    return convert_numpy_array(values)


def _pack_bits(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
