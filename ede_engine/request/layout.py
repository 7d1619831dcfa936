"""The structs that `kernel.run_request` reads and writes. Their numba types are the same for every model."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.native.structs import KernelReference, NativeStruct

SUCCESS, GUARD_TRIPPED, REFUSED_VALUE = range(3)
"""The statuses of a request."""
REFUSES_MISSING, REFUSES_INFINITE = 1, 2
EARLY, EXACT = range(2)
"""Indices into the `class_` fields."""
COUNT_REQUEST, SELECT_AUDIT_ROWS, RECORD_AUDITS, IS_TRIPPED = range(4)
"""Indices into `guard_kernels`."""

MEMBER = np.dtype([("output_count", np.int64), ("itemsize", np.int64)])


class RequestLayout(NamedTuple):
    """The read-only part of a request: one quantity of one model. Tuples become arrays of addresses."""

    chunk_row_count: int
    step_kernel: tuple[KernelReference]
    # Column values to features.
    column_count: int
    column_refusals: Array  # (columns,) int8 `REFUSES_` flags; empty if `any_refusals` is 0
    any_refusals: int
    max_finite_value: Array  # (1,) float64; larger values count as infinite
    has_steps: int
    feature_steps: NativeStruct  # a `StepLayout`
    feature_count: int
    feature_itemsize: int
    needs_row_major: int
    # Features to results, through every tree. Without members, the features are the results.
    members: Array  # `MEMBER` records
    member_kernels: tuple[KernelReference, ...]
    member_layouts: tuple[NativeStruct, ...]
    total_count: int
    result_steps: NativeStruct  # a `StepLayout`
    result_count: int
    result_itemsize: int
    has_integer_results: int
    # Features to class indices. Empty for other quantities; an entry is `None` if there is no such kernel.
    class_kernels: tuple[KernelReference | None, ...]
    class_layouts: tuple[NativeStruct | None, ...]
    class_exits: tuple[NativeStruct | None, ...]
    is_exact: int
    score_count: int
    guard_kernels: tuple[KernelReference, ...]
    guard_features: Array  # int64, the index among the features of each one that the guard compares


class RequestWorkspace(NamedTuple):
    """The mutable part, for one caller at a time. The arrays start as zeros."""

    error: Array  # (2,) int64
    slots: Array  # float64
    features: Array  # uint8, as are the next three
    subset: Array
    totals: Array
    member_totals: Array
    pending_rows: Array  # int64, as are the next two
    audited_rows: Array
    audit_results: Array
    member_workspaces: tuple[NativeStruct, ...]
    class_workspaces: tuple[NativeStruct | None, ...]
    guard: tuple[NativeStruct, ...]  # the guard's state, if there is a guard; threads may share it
