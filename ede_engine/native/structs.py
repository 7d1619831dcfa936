"""Passes many arrays to a kernel through one pointer.

numba unboxes every array argument on every call, which for a model's twenty arrays takes longer than
scoring a row. A `NativeStruct` is a table of (address, length) pairs whose fields a kernel reads as
attributes.
"""

import mmap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, intrinsic, models, register_model, unbox
from numba.np.arrayobj import populate_array

from ede_core.arrays import Array

_MIN_MAPPED_BYTES = 2**20
"""Larger arrays bypass `malloc`, whose per-thread arenas keep freed memory after their threads end."""


@dataclass(frozen=True, eq=False)
class KernelReference:
    """A kernel with the types of its arguments. Other kernels call it by address, with `call_kernel`."""

    dispatcher: Any
    argument_types: tuple[types.Type, ...]

    @cached_property
    def address(self) -> int:
        self.dispatcher.compile(self.argument_types)
        result = self.dispatcher.overloads[self.argument_types]
        return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


class NativeStruct:
    """The native form of a named tuple. It keeps the fields alive.

    A field is an integer, a contiguous 1-D array, a `NativeStruct`, or a tuple of structs, kernel references
    and `None`. A kernel sees such a tuple as an int64 array of addresses, with 0 for `None`.
    """

    def __init__(self, record: Any) -> None:
        self.record = record
        self._fields = [
            np.array([item.address if item else 0 for item in f], np.int64) if isinstance(f, tuple) else f
            for f in record
        ]
        self._table = np.array(
            [
                (f.ctypes.data, len(f)) if isinstance(f, np.ndarray) else (getattr(f, "address", f), 0)
                for f in self._fields
            ],
            np.uint64,
        )
        self.address: int = self._table.ctypes.data

    @property
    def type(self) -> NativeStructType:
        field_types = [
            types.Array(from_dtype(f.dtype), 1, "C")
            if isinstance(f, np.ndarray)
            else getattr(f, "type", types.int64)
            for f in self._fields
        ]
        return NativeStructType(dict(zip(self.record._fields, field_types, strict=True)))

    @property
    def byte_count(self) -> int:
        """The size of the arrays, including those of nested structs."""
        items = [item for f in self.record for item in (f if isinstance(f, tuple) else (f,))]
        return sum(i.byte_count if isinstance(i, NativeStruct) else getattr(i, "nbytes", 8) for i in items)


def allocate_aligned(length: int, dtype: Any) -> Array:
    """Return a zero-filled array aligned to a cache line."""
    size = length * np.dtype(dtype).itemsize
    if size >= _MIN_MAPPED_BYTES:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype)
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype)


class NativeStructType(types.Type):
    """The numba type of a `NativeStruct`. From Python, pass `NativeStruct.address`."""

    def __init__(self, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        super().__init__(f"NativeStruct({fields})")

    @property
    def mangling_args(self) -> tuple[str, list[Any]]:
        return "NativeStruct", [getattr(field, "dtype", field) for field in self.fields.values()]


register_model(NativeStructType)(models.OpaqueModel)


@unbox(NativeStructType)
def _unbox_struct(numba_type: NativeStructType, address: Any, context: Any) -> NativeValue:
    return NativeValue(context.pyapi.long_as_voidptr(address))


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = NativeStructType

    def generic_resolve(self, numba_type: NativeStructType, name: str) -> types.Type | None:
        return numba_type.fields.get(name)


@lower_getattr_generic(NativeStructType)
def _read_field(context: Any, builder: Any, numba_type: NativeStructType, table: Any, name: str) -> Any:
    words = builder.bitcast(table, cgutils.intp_t.as_pointer())
    field_index, field = list(numba_type.fields).index(name), numba_type.fields[name]
    value, length = (builder.load(cgutils.gep(builder, words, 2 * field_index + i)) for i in range(2))
    if isinstance(field, NativeStructType):
        return builder.inttoptr(value, context.get_value_type(field))
    if not isinstance(field, types.Array):
        return value
    return _emit_array_view(context, builder, field, builder.inttoptr(value, cgutils.voidptr_t), length)


@intrinsic
def flatten_matrix(typing_context: Any, matrix: Any) -> Any:
    """Return a 1-D view of a matrix that the caller knows to be C-contiguous, whatever its numba layout."""
    flat_type = types.Array(matrix.dtype, 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        return _emit_array_view(context, builder, flat_type, array.data, array.nitems)

    return flat_type(matrix), generate_code


def _emit_array_view(context: Any, builder: Any, numba_type: types.Array, data: Any, length: Any) -> Any:
    array = context.make_array(numba_type)(context, builder)
    size = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(numba_type.dtype)))
    populate_array(array, builder.bitcast(data, array.data.type), [length], [size], size, None)
    return array._getvalue()
