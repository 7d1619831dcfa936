"""The data structures of a compiled library, as Python writes them and its C functions read them."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ede_core.arrays import Array

ALIGNMENT = 64
MESSAGE_SIZE = 1024
VARIANT_VARIABLE = "EDE_CPU_VARIANT"
REFUSED_FLOAT32_BITS, REFUSED_FLOAT64_BITS = 0x7FCEDE01, 0x7FF9DBC020000000
"""The NaN that `encode_category` returns for a refused value. Conversion to float keeps its payload."""


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 1
    REFUSED_VALUE = 2
    UNSUPPORTED = 3
    CONTEXT_IN_USE = 4


class Method(IntEnum):
    PREDICT = 0
    PREDICT_VALUES = 1
    PREDICT_PROBA = 2
    PREDICT_CONTRIBUTIONS = 3


EXACT_CLASSES, REQUEST_KIND_COUNT = len(Method), len(Method) + 1
"""There is a kind of request for each method, and one for `predict` with `exact`."""


class Text(IntEnum):
    """Indices into `Library.texts`."""

    METADATA = 0
    VARIANT_VARIABLE = 1
    CELL_FORMAT = 2
    NULL_CONTEXT = 3
    INVALID_ROW_COUNT = 4
    INVALID_ROWS = 5
    INVALID_OUTPUT = 6
    OVERLAPPING_OUTPUT = 7
    REFUSED_CATEGORY = 8
    MISSING_VALUE = 9
    OUT_OF_RANGE_VALUE = 10


# Indices into `Library.state`.
SELECTED_VARIANT, MAY_HOLD_REFUSED_CATEGORY = range(2)
# Indices into `Context.state`.
IS_IN_USE, IS_GUARD_TRIPPED = range(2)
# Values of `RELOCATION["base"]`: what `addend` is relative to. For a kernel, it indexes `kernel_addresses`.
CONTEXT_BASE, CONSTANTS_BASE, KERNEL_BASE = range(3)


def _make_int64_record(*names: str) -> list[tuple[Any, ...]]:
    return [(name, np.int64) for name in names]


# Fields that hold a string are offsets into `Library.constants`.
COPY = np.dtype(_make_int64_record("offset", "source", "size", "is_sparse"))
"""If `is_sparse`, the source holds a uint32 index and a uint32 value for each non-zero 32-bit word."""
RELOCATION = np.dtype(_make_int64_record("offset", "base", "addend"))
VARIANT = np.dtype(
    _make_int64_record(
        "name", "context_size", "first_copy", "stop_copy", "first_relocation", "stop_relocation"
    )
)
METHOD = np.dtype(_make_int64_record("output_width", "refusal"))  # Width 0: `refusal` says why it is absent.
COLUMN = np.dtype(
    [*_make_int64_record("description", "first_level", "stop_level", "kind"), ("unseen_code", np.float64)]
)
TEXT_LEVELS, NUMERIC_LEVELS, HASHED_LEVELS = range(3)
LEVEL = np.dtype(_make_int64_record("text", "key", "code"))
"""Sorted by column, key and text. The key is the text's length, or a hash, and then there is no text."""


class Library(NamedTuple):
    """The model and runtime state of a library. Only `state` is writable."""

    constants: Array  # uint8: the model's arrays and all strings
    kernel_addresses: Array  # int64, filled in by the dynamic loader
    state: Array  # int64
    variants: Array
    required_cpu_bits: Array  # (variants, words) uint32, flattened
    copies: Array
    relocations: Array
    methods: Array
    columns: Array
    levels: Array
    texts: Array  # int64


class Context(NamedTuple):
    """The struct at the start of a context's memory. The rest holds every other struct and workspace."""

    request_kernel: Any
    layouts: tuple[Any, ...]  # the `RequestLayout` of each kind of request: for doubles, then for floats
    workspaces: tuple[Any, ...]
    result_itemsizes: Array  # int64, by request
    contribution_kernel: Any
    contribution_layout: Any
    contribution_workspace: Any
    feature_count: int
    features: Array  # float64, a block of rows for the contribution kernel
    state: Array  # int64
    error: Array  # int64: the row and the column of a refused value. Every workspace shares it.
    message: Array  # uint8


def create_context_record() -> Context:
    """Return a context without requests."""
    state, error, message = np.zeros(2, np.int64), np.zeros(2, np.int64), np.zeros(MESSAGE_SIZE, np.uint8)
    return Context(0, (), (), np.zeros(0, np.int64), 0, 0, 0, 0, np.zeros(0), state, error, message)


def create_library_record(**arrays: Any) -> Library:
    """Convert each field, given as an array or a list of records, to its dtype. Absent fields are empty."""
    dtypes: tuple[Any, ...] = (
        np.uint8,
        np.int64,
        np.int64,
        VARIANT,
        np.uint32,
        COPY,
        RELOCATION,
        METHOD,
        COLUMN,
        LEVEL,
        np.int64,
    )
    fields = zip(Library._fields, dtypes, strict=True)
    return Library(*(np.asarray(arrays.get(name, []), dtype) for name, dtype in fields))
