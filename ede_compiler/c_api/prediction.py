"""Checks the arguments of the predicting functions, runs the request, and formats error messages."""

import numpy as np

from ede_compiler.c_api.contexts import get_text
from ede_compiler.c_api.layout import (
    EXACT_CLASSES,
    IS_GUARD_TRIPPED,
    IS_IN_USE,
    MAY_HOLD_REFUSED_CATEGORY,
    REFUSED_FLOAT32_BITS,
    REFUSED_FLOAT64_BITS,
    Context,
    Library,
    Method,
    Status,
    Text,
)
from ede_compiler.c_api.memory import call_c_function, exchange_atomically, get_struct_address
from ede_core.arrays import Array
from ede_engine.native.float_mode import exchange_flush_bits
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.native.memory import (
    Matrix,
    call_kernel,
    get_address,
    load_float,
    make_row_major,
    slice_rows,
    view_array,
)
from ede_engine.request.layout import GUARD_TRIPPED, REFUSED_VALUE

_MAX_BUFFER_BYTES = 2**47
"""The size of a process's address space."""


@jit_internal
def predict(
    library: Library,
    method: int,
    itemsize: int,
    context: Context,
    rows: int,
    row_count: int,
    exact: int,
    output: int,
) -> int:
    """Run `method` on `row_count` rows of floats of `itemsize` bytes, and return a `Status`."""
    if not get_struct_address(context):
        return Status.INVALID_ARGUMENT.value
    if exchange_atomically(context.state, IS_IN_USE, 1):
        return Status.CONTEXT_IN_USE.value
    context.message[0] = 0
    status = _check_arguments(library, method, itemsize, context, rows, row_count, output)
    if status == Status.OK.value and row_count:
        matrix, flush_bits = (
            make_row_major(rows, row_count, len(library.columns), itemsize),
            exchange_flush_bits(0),
        )
        has_refused_category = _find_refused_category(library, context, matrix)
        if has_refused_category or not _run_method(library, context, method, exact, matrix, output):
            _format_cell_error(library, context, matrix, has_refused_category)
            status = Status.REFUSED_VALUE.value
        exchange_flush_bits(flush_bits)
    exchange_atomically(context.state, IS_IN_USE, 0)
    return status


@jit_internal
def get_error(library: Library, context: Context) -> int:
    return (
        get_address(context.message) if get_struct_address(context) else get_text(library, Text.NULL_CONTEXT)
    )


@jit_internal
def get_metadata(library: Library) -> int:
    return get_text(library, Text.METADATA)


@jit_internal
def is_guard_tripped(library: Library, context: Context) -> int:
    return context.state[IS_GUARD_TRIPPED] if get_struct_address(context) else 0


@jit_force_inline
def _check_arguments(
    library: Library, method: int, itemsize: int, context: Context, rows: int, row_count: int, output: int
) -> int:
    row_bytes, output_bytes = len(library.columns) * itemsize, library.methods[method].output_width * 8
    status = Status.INVALID_ARGUMENT.value
    if not output_bytes:
        status = Status.UNSUPPORTED.value
        message = get_address(library.constants) + library.methods[method].refusal
    elif row_count < 0 or row_count > _MAX_BUFFER_BYTES // max(row_bytes, output_bytes):
        message = get_text(library, Text.INVALID_ROW_COUNT)
    elif row_count == 0:
        return Status.OK.value
    elif not rows or rows & (itemsize - 1):
        message = get_text(library, Text.INVALID_ROWS)
    elif not output or output & 7:
        message = get_text(library, Text.INVALID_OUTPUT)
    elif rows < output + row_count * output_bytes and output < rows + row_count * row_bytes:
        message = get_text(library, Text.OVERLAPPING_OUTPUT)
    else:
        return Status.OK.value
    call_c_function("snprintf", (get_address(context.message), len(context.message), message, row_count))
    return status


@jit_force_inline
def _run_method(
    library: Library, context: Context, method: int, exact: int, rows: Matrix, output: int
) -> bool:
    """Return False if a value is refused."""
    kind = EXACT_CLASSES if method == Method.PREDICT.value and exact else method
    request, width = 2 * kind + (rows.itemsize == 4), library.methods[method].output_width
    if method != Method.PREDICT_CONTRIBUTIONS.value:
        if not _run_request(context, request, rows, output):
            return False
        if context.result_itemsizes[request] == 4:
            _widen_in_place(output, rows.row_count * width)
        return True
    buffer, block_row_count = get_address(context.features), len(context.features) // context.feature_count
    for start in range(0, rows.row_count, block_row_count):
        count = min(block_row_count, rows.row_count - start)
        if not _run_request(context, request, slice_rows(rows, start, count), buffer):
            context.error[0] += start
            return False
        features = make_row_major(buffer, count, context.feature_count, 8)
        results = view_array(output + 8 * start * width, count * width, np.float64)
        structs = context.contribution_layout, context.contribution_workspace
        call_kernel(context.contribution_kernel, (*structs, features, results))
    return True


@jit_force_inline
def _run_request(context: Context, request: int, rows: Matrix, output: int) -> bool:
    structs, no_details = (context.layouts[request], context.workspaces[request]), np.int64(0)
    matrix = rows.address, rows.row_count, rows.row_stride, rows.column_stride, rows.itemsize
    status = call_kernel(context.request_kernel, (*structs, *matrix, output, no_details, no_details))
    context.state[IS_GUARD_TRIPPED] |= status == GUARD_TRIPPED
    return status != REFUSED_VALUE


@jit_force_inline
def _widen_in_place(address: int, count: int) -> None:
    narrow, wide = view_array(address, count, np.float32), view_array(address, count, np.float64)
    for index in range(count - 1, -1, -1):
        wide[np.uint64(index)] = narrow[np.uint64(index)]


@jit_force_inline
def _find_refused_category(library: Library, context: Context, rows: Matrix) -> bool:
    """Return whether `encode_category` refused one of the values, and store the first in `context.error`."""
    count = rows.row_count * rows.column_count if library.state[MAY_HOLD_REFUSED_CATEGORY] else 0
    if rows.itemsize == 4:
        index = _find_value(view_array(rows.address, count, np.int32), REFUSED_FLOAT32_BITS)
    else:
        index = _find_value(view_array(rows.address, count, np.int64), REFUSED_FLOAT64_BITS)
    if index >= 0:
        context.error[0], context.error[1] = divmod(index, rows.column_count)
    return index >= 0


@jit_force_inline
def _find_value(values: Array, target: int) -> int:
    match_count = 0
    for index in range(len(values)):  # Unlike a loop with an exit, this one is vectorised.
        match_count += values[index] == target
    for index in range(len(values) if match_count else 0):
        if values[index] == target:
            return index
    return -1


@jit_force_inline
def _format_cell_error(library: Library, context: Context, rows: Matrix, is_category: bool) -> None:
    # A check that fails after the trees reports a slot, which may not be the index of a column.
    row, column = context.error[0], min(max(context.error[1], 0), rows.column_count - 1)
    message = context.message
    value = load_float(rows.address + row * rows.row_stride + column * rows.itemsize, rows.itemsize)
    if is_category:
        problem = get_text(library, Text.REFUSED_CATEGORY)
    else:
        problem = get_text(library, Text.MISSING_VALUE if value != value else Text.OUT_OF_RANGE_VALUE)
    description = get_address(library.constants) + library.columns[column].description
    text_format = get_text(library, Text.CELL_FORMAT)
    call_c_function("snprintf", (get_address(message), len(message), text_format, row, description, problem))
