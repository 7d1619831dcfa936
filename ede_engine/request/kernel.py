"""The request kernel. It is compiled once: tree, step and guard kernels are called by address."""

from typing import Any

import numpy as np

from ede_core.arrays import Array, KernelInt
from ede_engine.native.float_mode import exchange_flush_bits
from ede_engine.native.jit import jit_force_inline, jit_internal, jit_ir_inline, jit_kernel
from ede_engine.native.memory import (
    Matrix,
    call_kernel,
    copy_floats,
    copy_matrix,
    get_address,
    get_lines,
    is_row_major,
    load_float,
    make_row_major,
    slice_rows,
    view_array,
)
from ede_engine.request.layout import (
    COUNT_REQUEST,
    EARLY,
    EXACT,
    GUARD_TRIPPED,
    IS_TRIPPED,
    RECORD_AUDITS,
    REFUSED_VALUE,
    REFUSES_INFINITE,
    REFUSES_MISSING,
    SELECT_AUDIT_ROWS,
    SUCCESS,
    RequestLayout,
    RequestWorkspace,
)
from ede_engine.simd.vectors import disable_unrolling


@jit_force_inline
def _classify_values(values: Array, limit: Any) -> int:
    """Return `REFUSES_MISSING` if a value is NaN, plus `REFUSES_INFINITE` if one is above `limit` in size."""
    nan_count = infinite_count = np.int32(0)  # counts vectorize better than booleans
    for i in range(len(values)):
        nan_count = np.int32(nan_count + (values[i] != values[i]))
        infinite_count = np.int32(infinite_count + (abs(values[i]) > limit))
    return REFUSES_MISSING * (nan_count != 0) + REFUSES_INFINITE * (infinite_count != 0)


@jit_internal
def _find_refused_value(layout: RequestLayout, rows: Matrix) -> KernelInt:
    """Return the row-major index of the first value that its column refuses, or -1."""
    by_row, limit = rows.column_stride == rows.itemsize, layout.max_finite_value[0]
    lines = get_lines(rows, by_row)
    if lines.column_stride == rows.itemsize:
        # A vectorised scan clears most input.
        found, is_packed = 0, by_row and is_row_major(rows)
        length = lines.column_count * (lines.row_count if is_packed else 1)
        for i in range(1 if is_packed else lines.row_count):
            address = lines.address + i * lines.row_stride
            if rows.itemsize == 4:
                kinds = _classify_values(view_array(address, length, np.float32), np.float32(3.4028234e38))
            else:
                kinds = _classify_values(view_array(address, length, np.float64), limit)
            found |= kinds & (layout.any_refusals if by_row else layout.column_refusals[i])
        if not found:
            return -1
    for row in range(rows.row_count):
        for column, refusals in enumerate(layout.column_refusals):
            value = load_float(
                rows.address + row * rows.row_stride + column * rows.column_stride, rows.itemsize
            )
            if refusals & (REFUSES_MISSING * (value != value) + REFUSES_INFINITE * (abs(value) > limit)):
                return row * rows.column_count + column
    return -1


@jit_force_inline
def _run_steps(
    layout: RequestLayout,
    workspace: RequestWorkspace,
    steps: Any,
    source: Matrix,
    target: Matrix,
    itemsize: int,
) -> int:
    inputs = source.row_count, source.address, source.row_stride, source.column_stride, source.itemsize
    outputs = target.address, target.row_stride, target.column_stride, itemsize
    return call_kernel(layout.step_kernel[0], (steps, workspace.slots, workspace.error, *inputs, *outputs))


@jit_ir_inline
def _compute_features(layout: RequestLayout, workspace: RequestWorkspace, rows: Matrix) -> Matrix:
    """Return `rows` if the tree kernels can read them as they are, and otherwise the feature buffer.

    The result has no rows if a check rejects a value.
    """
    size, row_count = layout.feature_itemsize, rows.row_count
    features = make_row_major(get_address(workspace.features), row_count, layout.feature_count, size)
    if not layout.needs_row_major and row_count > 1 and (layout.has_steps or not is_row_major(rows)):
        line_bytes = ((row_count * size + 63) // 64 | 1) * 64  # an odd number of cache lines avoids conflicts
        features = Matrix(features.address, row_count, layout.feature_count, size, line_bytes, size)
    if layout.has_steps:
        if _run_steps(layout, workspace, layout.feature_steps, rows, features, size):
            return slice_rows(features, 0, 0)
    elif rows.itemsize != size or (layout.needs_row_major and not is_row_major(rows)):
        copy_matrix(rows, features)
    else:
        return rows
    return features


@jit_internal
def _compute_results(
    layout: RequestLayout, workspace: RequestWorkspace, features: Matrix, results: Matrix
) -> bool:
    """Sum every tree of every member, and run the result steps on the totals.

    Return False if a check rejects a value. `results` is then incomplete, and `workspace.error` has the row.
    """
    disable_unrolling()
    row_count, first_total = features.row_count, 0
    totals = make_row_major(get_address(workspace.totals), row_count, layout.total_count, 8)
    for index, member in enumerate(layout.members):
        sums = make_row_major(
            get_address(workspace.member_totals), row_count, member.output_count, member.itemsize
        )
        arguments = layout.member_layouts[index], workspace.member_workspaces[index], features, sums
        call_kernel(layout.member_kernels[index], arguments)
        if len(layout.members) == 1:
            totals = sums
        for output in range(sums.column_count if len(layout.members) > 1 else 0):
            column, copy = sums.address + output * sums.itemsize, totals.address + 8 * (first_total + output)
            copy_floats(
                row_count, column, sums.row_stride, sums.itemsize, copy, totals.row_stride, totals.itemsize
            )
        first_total += member.output_count
    itemsize = 0 if layout.has_integer_results else results.itemsize
    if not _run_steps(layout, workspace, layout.result_steps, totals, results, itemsize):
        return True
    workspace.error[1] = 0  # the step kernel stored the index of a total, not of an input column
    return False


@jit_internal
def _gather_rows(workspace: RequestWorkspace, features: Matrix, rows: Array) -> Matrix:
    if features.row_count == 1:
        return features
    size, width = features.itemsize, features.column_count
    subset = make_row_major(get_address(workspace.subset), len(rows), width, size)
    for index, row in enumerate(rows):
        source, target = (
            features.address + row * features.row_stride,
            subset.address + index * subset.row_stride,
        )
        copy_floats(width, source, features.column_stride, size, target, size, size)
    return subset


@jit_internal
def _predict_classes(
    layout: RequestLayout,
    workspace: RequestWorkspace,
    mode: int,
    features: Matrix,
    rows: Array,
    decisions: Array,
    stages: Array,
    evidence: Array,
) -> bool:
    """Fill `decisions` for the given `rows` of `features`, or for all of them if `rows` is empty.

    Return False if a check rejects a value. `workspace.error` then has its row in `features`.
    """
    disable_unrolling()
    selected = _gather_rows(workspace, features, rows) if len(rows) else features
    if not layout.class_kernels[mode]:
        results = make_row_major(get_address(decisions), len(decisions), 1, 8)
        is_complete = _compute_results(layout, workspace, selected, results)
        if not is_complete and len(rows):
            workspace.error[0] = rows[workspace.error[0]]
        return is_complete
    structs = layout.class_layouts[mode], layout.class_exits[mode], workspace.class_workspaces[mode]
    if not call_kernel(layout.class_kernels[mode], (*structs, selected, decisions, stages, evidence)):
        return True
    # The kernel leaves -1 for near-ties, and for a composite's rows that did not exit.
    pending, count = workspace.pending_rows, 0
    for index, decision in enumerate(decisions):
        if decision < 0:
            pending[count] = rows[index] if len(rows) else index
            count += 1
    selected = _gather_rows(workspace, features, pending[:count])
    if not _compute_results(layout, workspace, selected, make_row_major(get_address(pending), count, 1, 8)):
        workspace.error[0] = pending[workspace.error[0]]  # results have not overwritten the failed tile
        return False
    count = 0
    for index, decision in enumerate(decisions):
        if decision < 0:
            decisions[index] = pending[count]
            count += 1
    return True


@jit_ir_inline
def _is_guard_tripped(layout: RequestLayout, workspace: RequestWorkspace) -> bool:
    return call_kernel(layout.guard_kernels[IS_TRIPPED], (workspace.guard[0],)) != 0


@jit_ir_inline
def _audit_rows(
    layout: RequestLayout, workspace: RequestWorkspace, features: Matrix, decisions: Array
) -> int:
    """Replace the guard's sample of `decisions` by exact ones, and return a request status."""
    guard, kernels, row_count = workspace.guard[0], layout.guard_kernels, features.row_count
    position, audited_count = call_kernel(kernels[COUNT_REQUEST], (guard, row_count)), np.int64(0)
    no_stages, no_evidence = view_array(0, 0, np.int32), view_array(0, 0, np.float32)
    while position >= 0:
        arguments = guard, position, row_count, audited_count, workspace.audited_rows
        count = call_kernel(kernels[SELECT_AUDIT_ROWS], arguments)
        if not count:
            return GUARD_TRIPPED if _is_guard_tripped(layout, workspace) else SUCCESS
        rows, exact = (
            workspace.audited_rows[:count],
            view_array(get_address(workspace.audit_results), count, np.int64),
        )
        if not _predict_classes(
            layout, workspace, np.int64(EXACT), features, rows, exact, no_stages, no_evidence
        ):
            return REFUSED_VALUE
        call_kernel(kernels[RECORD_AUDITS], (guard, features, layout.guard_features, rows, exact, decisions))
        audited_count += count
    return SUCCESS


@jit_kernel
def run_request(
    layout: RequestLayout,
    workspace: RequestWorkspace,
    address: int,
    row_count: int,
    row_stride: int,
    column_stride: int,
    itemsize: int,
    results_address: int,
    stages_address: int,
    evidence_address: int,
) -> int:
    """Compute the layout's quantity for a float matrix of column values, and return a status.

    results_address: a row-major (rows, `layout.result_count`) array of `layout.result_itemsize`.
    stages_address, evidence_address: int32 (rows,) and float32 (rows, scores) arrays for the details, or 0.

    On `REFUSED_VALUE`, `workspace.error` holds the row and the column, which is 0 if a check in the result
    steps failed. On `GUARD_TRIPPED`, the guard tripped during this call, and all results are exact.
    """
    disable_unrolling()
    flush_bits = exchange_flush_bits(0)
    rows = Matrix(address, row_count, layout.column_count, row_stride, column_stride, itemsize)
    results = make_row_major(results_address, row_count, layout.result_count, layout.result_itemsize)
    is_guarded = len(workspace.guard) > 0 and not _is_guard_tripped(layout, workspace)
    mode = np.int64(EXACT if layout.is_exact or (len(workspace.guard) and not is_guarded) else EARLY)
    status, start = SUCCESS, 0
    while start < row_count:
        count = min(layout.chunk_row_count, row_count - start)
        chunk, chunk_results = slice_rows(rows, start, count), slice_rows(results, start, count)
        index = _find_refused_value(layout, chunk) if layout.any_refusals else -1
        if index >= 0:
            workspace.error[0], workspace.error[1] = (
                start + index // rows.column_count,
                index % rows.column_count,
            )
            status = REFUSED_VALUE
            break
        features = _compute_features(layout, workspace, chunk)
        chunk_status = SUCCESS
        if not features.row_count:
            chunk_status = REFUSED_VALUE
        elif not len(layout.members):
            copy_matrix(features, chunk_results)
        elif not len(layout.class_kernels):
            if not _compute_results(layout, workspace, features, chunk_results):
                chunk_status = REFUSED_VALUE
        else:
            decisions, detail_count = (
                view_array(chunk_results.address, count, np.int64),
                count * (stages_address != 0),
            )
            stages = view_array(stages_address + 4 * start, detail_count, np.int32)
            evidence = view_array(
                evidence_address + 4 * start * layout.score_count,
                detail_count * layout.score_count,
                np.float32,
            )
            if not _predict_classes(
                layout, workspace, mode, features, workspace.audited_rows[:0], decisions, stages, evidence
            ):
                chunk_status = REFUSED_VALUE
            elif is_guarded:
                chunk_status = _audit_rows(layout, workspace, features, decisions)
        if chunk_status == REFUSED_VALUE:
            workspace.error[0] += start
            status = REFUSED_VALUE
            break
        if chunk_status == GUARD_TRIPPED:
            status, start, mode, is_guarded = GUARD_TRIPPED, -count, np.int64(EXACT), False
        start += count
    exchange_flush_bits(flush_bits)
    return status
