"""Runs a request on NumPy arrays."""

from typing import Any

import numpy as np
from numba import types

from ede_core.arrays import Array
from ede_engine.native.jit import jit_kernel
from ede_engine.native.memory import call_kernel, get_address
from ede_engine.native.python_api import (
    OBJECT_ADDRESS,
    get_array_data,
    get_array_length,
    get_array_stride,
    to_address,
)
from ede_engine.native.structs import KernelReference, NativeStruct, NativeStructType
from ede_engine.native.workspace_pool import WorkspacePool
from ede_engine.request.builder import RequestDefinition
from ede_engine.request.kernel import run_request
from ede_engine.request.layout import REFUSED_VALUE


class RefusedValueError(Exception):
    """Its arguments are the row and the column of a value that the schema refuses."""


def reference_request_kernel(layout: NativeStruct, workspace_type: NativeStructType) -> KernelReference:
    return KernelReference(run_request, (layout.type, workspace_type, *[types.int64] * 8))


@jit_kernel
def _run_on_arrays(
    kernel: int,
    layout: int,
    workspace: int,
    values: Any,
    itemsize: int,
    results: Any,
    stages: int,
    evidence: int,
) -> int:
    rows = to_address(values)
    shape = get_array_length(rows, 0), get_array_stride(rows, 0), get_array_stride(rows, 1), itemsize
    outputs = get_array_data(to_address(results)), stages, evidence
    return call_kernel(kernel, (layout, workspace, get_array_data(rows), *shape, *outputs))


@jit_kernel
def _run_on_sparse_rows(
    kernel: int, layout: int, workspace: int, matrix: tuple[Array, Array, Array], row: Array, results: Array
) -> int:
    """Expand each row of a CSR `matrix` into the zero-filled `row`, and run the request on it.

    `results` has a row of bytes for each. Return the index of a row with a refused value, or -1.
    """
    starts, columns, values = matrix
    for index in range(len(results)):
        for i in range(starts[index], starts[index + 1]):
            row[columns[i]] += values[i]
        arguments = get_address(row), 1, len(row) * row.itemsize, row.itemsize, row.itemsize
        if (
            call_kernel(kernel, (layout, workspace, *arguments, get_address(results[index]), 0, 0))
            == REFUSED_VALUE
        ):
            return index
        for i in range(starts[index], starts[index + 1]):
            row[columns[i]] = 0
    return -1


class RequestLauncher:
    """Runs one request from any number of threads, without the GIL."""

    def __init__(self, definition: RequestDefinition) -> None:
        self.definition = definition
        self._workspaces = WorkspacePool(definition.create_workspace)
        self._column_count = definition.layout.record.column_count
        self._result_shape = () if definition.class_kernels else (definition.layout.record.result_count,)
        self.kernel = reference_request_kernel(definition.layout, self._workspaces.type)
        self._addresses = self.kernel.address, definition.layout.address
        word = types.int64
        self._call = _run_on_arrays.compile(
            (word, word, word, OBJECT_ADDRESS, word, OBJECT_ADDRESS, word, word)
        )

    def run(self, values: Array, details: tuple[Array, Array] | None = None) -> Array:
        """Return the results for a float32 or float64 array, or for a non-empty CSR matrix without `details`.

        details: contiguous arrays for the stages and the evidence of a class request.
        """
        row_count, column_count = values.shape
        if column_count != self._column_count:
            raise ValueError(f"values has {column_count} columns; expected {self._column_count}")
        results = np.empty((row_count, *self._result_shape), self.definition.result_dtype)
        addresses = (0, 0) if details is None else (details[0].ctypes.data, details[1].ctypes.data)
        workspace = self._workspaces.acquire()
        if isinstance(values, np.ndarray):
            status = self._call(
                *self._addresses, workspace.address, values, values.itemsize, results, *addresses
            )
            location = workspace.record.error.tolist() if status == REFUSED_VALUE else None
        else:
            row = self._run_sparse(workspace, values, results)
            location = [row, int(workspace.record.error[1])] if row >= 0 else None
        self._workspaces.release(workspace)
        if location:
            raise RefusedValueError(*location)
        return results

    def _run_sparse(self, workspace: NativeStruct, matrix: Any, results: Array) -> int:
        arrays = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data.copy()
        result_bytes = results.reshape(len(results), -1).view(np.uint8)
        row = np.zeros(self._column_count, matrix.dtype)
        return _run_on_sparse_rows(*self._addresses, workspace.address, arrays, row, result_bytes)
