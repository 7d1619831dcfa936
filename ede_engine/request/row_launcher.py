"""Scores one row in one native call, which reads the NumPy array, `dict`, `list` or `tuple` itself."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ede_core.arrays import Array, KernelInt
from ede_engine.native.jit import jit_force_inline, jit_row_kernel
from ede_engine.native.memory import call_kernel, load_float, view_array
from ede_engine.native.python_api import (
    OBJECT_ADDRESS,
    allocate_on_stack,
    call_python_api,
    get_array_data,
    get_array_dimension_count,
    get_array_dtype,
    get_array_length,
    get_array_stride,
    get_type,
    to_address,
)
from ede_engine.native.structs import KernelReference, NativeStruct
from ede_engine.request.launcher import RequestLauncher
from ede_engine.request.layout import SUCCESS
from ede_engine.simd.vectors import disable_unrolling

NOT_HANDLED = -1
"""The row needs the general reader, is invalid, or tripped the guard."""
ROW_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))

_MAX_STACK_COLUMNS = 2048
_FLOAT_VALUE_OFFSET = object.__basicsize__
_TYPES = (np.ndarray, dict, list, tuple, float, np.float64, int, type(None))
_ARRAY, _DICT, _LIST, _TUPLE, _FLOAT, _NUMPY_FLOAT, _INT, _NONE = range(len(_TYPES))
_CELL = np.dtype([("name", np.int64), ("codes", np.int64), ("encode", np.int64)])


class CellRule(NamedTuple):
    """How to read one column of a `dict` or a sequence.

    codes: for a category, the codes that a dictionary look-up may return; `None` for a number.
    encode: converts any other value to a float, or raises. `None` if the value is ignored.
    """

    name: str | None
    codes: Mapping[Any, int] | None
    encode: Callable[[Any], float] | None


class RowRules(NamedTuple):
    """The kinds of row that the kernel may read. A kind with no rules is left to the general reader."""

    reads_arrays: bool
    dict_cells: Sequence[CellRule]
    sequence_cells: Sequence[CellRule]


class _RowLayout(NamedTuple):
    """Python objects are held by address. The request fields have an entry for each of `ROW_DTYPES`."""

    kernels: tuple[KernelReference | None, ...]
    layouts: tuple[NativeStruct | None, ...]
    workspaces: tuple[NativeStruct | None, ...]
    array_dtypes: Array
    types: Array
    dict_cells: Array
    sequence_cells: Array
    column_count: int
    returns_class: int


@jit_force_inline
def _read_cell(types: Array, cell: Any, value: int) -> float:
    """Convert the object at `value`. On failure a Python exception is set."""
    if not cell.encode:
        return 0.0
    value_type = get_type(value)
    if cell.codes:
        code = call_python_api("PyDict_GetItemWithError", np.int64, (cell.codes, value))
        if code:
            return np.float64(call_python_api("PyLong_AsSsize_t", np.int64, (code,)))
    elif value_type == types[_FLOAT] or value_type == types[_NUMPY_FLOAT]:
        return load_float(value + _FLOAT_VALUE_OFFSET, 8)
    elif value_type == types[_INT]:
        return call_python_api("PyLong_AsDouble", np.float64, (value,))
    elif value_type == types[_NONE]:
        return np.nan
    if call_python_api("PyErr_Occurred", np.int64, ()):
        return 0.0
    result = call_python_api("PyObject_CallOneArg", np.int64, (cell.encode, value))
    number = call_python_api("PyFloat_AsDouble", np.float64, (result,)) if result else 0.0
    call_python_api("Py_DecRef", np.int64, (result,))
    return number


@jit_force_inline
def _read_cells(layout: _RowLayout, row: int, values: Array) -> bool:
    types, row_type = layout.types, get_type(row)
    is_dict, is_list = row_type == types[_DICT], row_type == types[_LIST]
    cells = layout.dict_cells if is_dict else layout.sequence_cells
    if not (is_dict or is_list or row_type == types[_TUPLE]) or not len(cells):
        return False
    if not is_dict and call_python_api("PyObject_Size", np.int64, (row,)) != len(cells):
        return False
    is_complete = True
    for index, cell in enumerate(cells):
        if is_dict:
            value = call_python_api("PyDict_GetItemWithError", np.int64, (row, cell.name))
        elif is_list:
            value = call_python_api("PyList_GetItem", np.int64, (row, index))
        else:
            value = call_python_api("PyTuple_GetItem", np.int64, (row, index))
        if not value:
            is_complete = False
            break
        values[index] = _read_cell(types, cell, value)
    if call_python_api("PyErr_Occurred", np.int64, ()):
        call_python_api("PyErr_Clear", np.int64, ())
        return False
    return is_complete


@jit_row_kernel
def _predict_row(layout: _RowLayout, row_object: Any, results_object: Any) -> int:
    disable_unrolling()
    row, column_count = to_address(row_object), layout.column_count
    # Reading a cell can call Python and so release the GIL. The row must not be in shared memory meanwhile.
    class_address = allocate_on_stack(8 + 8 * min(column_count, _MAX_STACK_COLUMNS))
    request: KernelInt = 0
    address, stride = class_address + 8, 8
    if get_type(row) == layout.types[_ARRAY]:
        request = np.int64(get_array_dtype(row) == layout.array_dtypes[1])
        if get_array_dtype(row) != layout.array_dtypes[request] or get_array_dimension_count(row) != 1:
            return NOT_HANDLED
        if get_array_length(row, 0) != column_count:
            return NOT_HANDLED
        address, stride = get_array_data(row), get_array_stride(row, 0)
    elif not _read_cells(layout, row, view_array(address, column_count, np.float64)):
        return NOT_HANDLED
    if not layout.kernels[request]:
        return NOT_HANDLED
    results = class_address if layout.returns_class else get_array_data(to_address(results_object))
    rows = address, np.int64(1), stride * column_count, stride, 8 - 4 * request
    arguments = layout.layouts[request], layout.workspaces[request], *rows, results, np.int64(0), np.int64(0)
    if call_kernel(layout.kernels[request], arguments) != SUCCESS:
        return NOT_HANDLED
    return view_array(class_address, 1, np.int64)[0] if layout.returns_class else 0


def bind_row_kernel(
    rules: RowRules, launchers: Sequence[RequestLauncher | None]
) -> Callable[[Any, Any], int]:
    """Return `predict_row(row, results)`, given the request for each of `ROW_DTYPES` that exists so far.

    It returns `NOT_HANDLED`, a class index, or 0 after filling `results`: a contiguous array of the
    request's result dtype and length.
    """
    if not sys._is_gil_enabled():  # the GIL is what keeps concurrent callers out of the workspaces
        return decline_row
    definition = next(launcher for launcher in launchers if launcher).definition
    column_count = definition.layout.record.column_count
    dict_cells, sequence_cells = (
        np.array([tuple(0 if item is None else id(item) for item in cell) for cell in cells], _CELL)
        for cells in (rules[1:] if column_count <= _MAX_STACK_COLUMNS else ((), ()))
    )
    layout = NativeStruct(
        _RowLayout(
            kernels=tuple(launcher.kernel if launcher else None for launcher in launchers),
            layouts=tuple(launcher.definition.layout if launcher else None for launcher in launchers),
            workspaces=tuple(
                launcher.definition.create_workspace() if launcher else None for launcher in launchers
            ),
            array_dtypes=np.array([id(dtype) * rules.reads_arrays for dtype in ROW_DTYPES], np.int64),
            types=np.array([id(python_type) for python_type in _TYPES], np.int64),
            dict_cells=dict_cells,
            sequence_cells=sequence_cells,
            column_count=column_count,
            returns_class=bool(definition.class_kernels),
        )
    )
    predict_row = partial(_predict_row.compile((layout.type, OBJECT_ADDRESS, OBJECT_ADDRESS)), layout.address)
    predict_row.__dict__["owners"] = layout, rules  # of the addresses
    return predict_row


def decline_row(row: Any, results: Any) -> int:
    """The row function of a request that has not been built yet."""
    return NOT_HANDLED
