"""Builds the `RequestLayout` and the workspaces for each quantity of a tree model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.plan import Plan
from ede_core.schema import Column, Schema
from ede_core.step_graph import StepGraph
from ede_core.trees import Trees
from ede_engine.kernels import guard as guard_functions
from ede_engine.native.jit import jit_row_kernel
from ede_engine.native.structs import KernelReference, NativeStruct, allocate_aligned
from ede_engine.request.instructions import StepLayout
from ede_engine.request.layout import (
    MEMBER,
    REFUSES_INFINITE,
    REFUSES_MISSING,
    RequestLayout,
    RequestWorkspace,
)
from ede_engine.request.step_layout import build_schema_layout, build_step_layout, reference_step_kernel
from ede_engine.stage_engine import Quantity
from ede_engine.tree_kernels import BoundKernel, TreeKernels

_TARGET_CHUNK_VALUES, _MAX_CHUNK_VALUES, _MIN_CHUNK_ROWS = 2**21, 2**23, 1024
"""A chunk of wide rows may exceed the target to fill the tree kernels' tiles, but never the maximum."""
_MAX_AUDIT_ROWS = 4096
_MAX_FLOAT32_BEFORE_ROUNDING = np.nextafter(2.0**128 - 2.0**103, 0)

_GUARD_KERNELS = [
    jit_row_kernel(getattr(guard_functions, name).py_func)
    for name in ("count_request", "select_audit_rows", "record_audits", "is_tripped")
]


class InputFormat(NamedTuple):
    """What a request's rows hold. See `ColumnValues` for `precisions` and `is_sparse`.

    are_features: the schema has already been applied.
    are_finite: every value is known to be finite in float32, so the request need not scan for refused ones.
    """

    dtype: np.dtype
    precisions: tuple[str, ...] = ()
    is_sparse: bool = False
    are_features: bool = False
    are_finite: bool = False


class GuardBinding(NamedTuple):
    """feature_indices: the index among the model's features of each one that the guard compares."""

    struct: NativeStruct
    feature_indices: Array


class RequestDefinition(NamedTuple):
    """A request's read-only struct, and what its workspaces are made from."""

    layout: NativeStruct
    result_dtype: np.dtype
    member_kernels: Sequence[BoundKernel]
    class_kernels: Sequence[BoundKernel | None]
    guard: GuardBinding | None

    def create_workspace(self) -> NativeStruct:
        layout: RequestLayout = self.layout.record
        row_count = layout.chunk_row_count
        class_row_count = row_count if self.class_kernels else 0
        row_bytes = layout.feature_count * layout.feature_itemsize
        slot_count = max(steps.record.buffer_length for steps in (layout.feature_steps, layout.result_steps))
        audit_count = min(row_count, _MAX_AUDIT_ROWS) if self.guard else 0
        workspace = RequestWorkspace(
            error=allocate_aligned(2, np.int64),
            slots=allocate_aligned(slot_count, np.float64),
            features=allocate_aligned(row_count * row_bytes + 128 * layout.feature_count, np.uint8),
            subset=allocate_aligned(class_row_count * row_bytes, np.uint8),
            totals=allocate_aligned(8 * row_count * layout.total_count * (len(layout.members) > 1), np.uint8),
            member_totals=allocate_aligned(
                8 * row_count * layout.members["output_count"].max(initial=0), np.uint8
            ),
            pending_rows=allocate_aligned(class_row_count, np.int64),
            audited_rows=allocate_aligned(audit_count, np.int64),
            audit_results=allocate_aligned(audit_count, np.int64),
            member_workspaces=tuple(kernel.create_workspace() for kernel in self.member_kernels),
            class_workspaces=tuple(kernel and kernel.create_workspace() for kernel in self.class_kernels),
            guard=(self.guard.struct,) if self.guard else (),
        )
        return NativeStruct(workspace)


class RequestBuilder:
    """Builds the requests of one model, which share its tree layouts. It never runs a kernel."""

    def __init__(self, sequence: Trees | Composite, plan: Plan) -> None:
        self._sequence, self._plan = sequence, plan
        self._members = sequence.pooled_members if isinstance(sequence, Composite) else (sequence,)
        self._member_kernels = [TreeKernels(trees) for trees in self._members]
        self._is_additive = isinstance(sequence, Trees) and sequence.linear_leaves is None

    def build_request(
        self,
        quantity: Quantity,
        rows: InputFormat,
        guard: GuardBinding | None = None,
        *,
        details: bool = False,
    ) -> RequestDefinition:
        """guard: for "classes" only. details: the request will also return stages and evidence."""
        schema, head = self._sequence.schema, self._sequence.head
        if rows.are_features:
            schema = Schema((Column(),) * schema.n_features, schema.precision)
        dtype = np.dtype(np.float64 if schema.steps else rows.dtype)
        dtype = np.dtype(np.float32) if schema.precision == "float32" else dtype
        result_steps = self._build_result_steps(quantity)
        members = [] if quantity == "features" else [k.bind_sum_kernel(dtype) for k in self._member_kernels]
        classes: list[BoundKernel | None] = []
        if quantity in ("classes", "exact_classes"):
            is_exact = quantity == "exact_classes" or not self._plan.can_exit
            classes = [
                None if is_exact else self._bind_class_kernel(dtype, is_exact=False, details=details),
                self._bind_class_kernel(dtype, is_exact=True, details=details) if is_exact or guard else None,
            ]
        kernels = [kernel for kernel in (*members, *classes) if kernel is not None]
        has_integer_results = bool(classes) or quantity == "labels"
        result_dtype = np.dtype(np.int64 if has_integer_results else head.precision if members else dtype)
        total_count = sum(trees.head.n_outputs for trees in self._members)
        refusals = _get_column_refusals(schema)
        rounds_input = schema.precision == "float32" and not schema.steps
        feature_steps = build_schema_layout(schema.for_sparse if rows.is_sparse else schema, rows.precisions)
        member_formats = [(t.head.n_outputs, np.dtype(t.head.precision).itemsize) for t in self._members]
        layout = RequestLayout(
            chunk_row_count=_choose_chunk_size(kernels, max(schema.n_features, 2 * total_count)),
            step_kernel=(reference_step_kernel(),),
            column_count=len(schema.columns),
            column_refusals=refusals,
            any_refusals=0 if rows.are_finite else int(np.bitwise_or.reduce(refusals)),
            max_finite_value=np.array(
                [_MAX_FLOAT32_BEFORE_ROUNDING if rounds_input else np.finfo(float).max]
            ),
            has_steps=schema.transforms_columns,
            feature_steps=NativeStruct(feature_steps),
            feature_count=schema.n_features,
            feature_itemsize=dtype.itemsize,
            needs_row_major=any(kernel.needs_row_major for kernel in kernels),
            members=np.array(member_formats[: len(members)], MEMBER),
            member_kernels=tuple(kernel.reference for kernel in members),
            member_layouts=tuple(kernel.layout for kernel in members),
            total_count=total_count,
            result_steps=NativeStruct(result_steps),
            result_count=len(result_steps.outputs) if members else schema.n_features,
            result_itemsize=result_dtype.itemsize,
            has_integer_results=has_integer_results,
            class_kernels=tuple(kernel and kernel.reference for kernel in classes),
            class_layouts=tuple(kernel and kernel.layout for kernel in classes),
            class_exits=tuple(kernel and kernel.exits for kernel in classes),
            is_exact=bool(classes) and classes[0] is None,
            score_count=head.n_scores,
            guard_kernels=reference_guard_kernels(guard.struct, dtype) if guard else (),
            guard_features=guard.feature_indices if guard else np.empty(0, np.int64),
        )
        return RequestDefinition(NativeStruct(layout), result_dtype, members, classes, guard)

    def _build_result_steps(self, quantity: Quantity) -> StepLayout:
        """The steps from the members' concatenated totals to `quantity`."""
        graph, head = StepGraph(), self._sequence.head
        slots: tuple[int, ...] = ()
        for trees in self._members:
            slots += trees.head.add_margins(graph, graph.add_inputs(trees.head.n_outputs))
        if isinstance(self._sequence, Composite):
            composite = self._sequence
            slots = (composite.add_decisions if quantity == "decision_values" else composite.add_margins)(
                graph, slots
            )
            if head.precision != "float64":
                slots = graph.apply("copy", slots, precision=head.precision)
        if quantity == "outputs":
            slots = head.add_outputs(graph, slots)
        elif quantity == "probabilities":
            slots = head.add_probabilities(graph, slots)
        elif quantity in ("labels", "classes", "exact_classes"):
            slots = head.add_class_indices(graph, slots)
        return build_step_layout(*graph.extract_program(slots))

    def _bind_class_kernel(self, dtype: np.dtype, *, is_exact: bool, details: bool) -> BoundKernel | None:
        plan = None if is_exact else self._plan
        if self._is_additive:
            return self._member_kernels[0].bind_class_kernel(plan, dtype)
        if details:
            return self._approximation_kernels.bind_class_kernel(plan, dtype)
        return None if is_exact else self._truncated[0].bind_class_kernel(self._truncated[1], dtype)

    @property
    def _approximation(self) -> Trees:
        return self._sequence.additive if isinstance(self._sequence, Composite) else self._sequence

    @cached_property
    def _approximation_kernels(self) -> TreeKernels:
        return TreeKernels(self._approximation, decides_final_class=False)

    @cached_property
    def _truncated(self) -> tuple[TreeKernels, Plan]:
        """Rows that pass the last exit are computed again exactly, so the later stages are left out."""
        stages, plan = self._plan.truncate_after_last_exit()
        return TreeKernels(self._approximation.select_stages(stages), decides_final_class=False), plan


def reference_guard_kernels(guard: NativeStruct, dtype: np.dtype) -> tuple[KernelReference, ...]:
    """The guard's kernels for features of `dtype`, in the order of `RequestLayout.guard_kernels`."""
    indices, matrix = types.int64[::1], types.Array(from_dtype(dtype), 2, "A", readonly=True)
    arguments: list[tuple[Any, ...]] = [
        (types.int64,),
        (*[types.int64] * 3, indices),
        (matrix, *[indices] * 4),
        (),
    ]
    pairs = zip(_GUARD_KERNELS, arguments, strict=True)
    return tuple(KernelReference(kernel, (guard.type, *argument_types)) for kernel, argument_types in pairs)


def _get_column_refusals(schema: Schema) -> Array:
    flags = [
        REFUSES_MISSING * (not column.allow_missing) + REFUSES_INFINITE * (not column.allow_infinite)
        for column in (schema.columns if schema.restricted else ())
    ]
    return np.array(flags, np.int8)


def _choose_chunk_size(kernels: Sequence[BoundKernel], values_per_row: int) -> int:
    rows_to_fill_tiles = min(_MIN_CHUNK_ROWS, _MAX_CHUNK_VALUES // values_per_row)
    max_size = max(_TARGET_CHUNK_VALUES // values_per_row, rows_to_fill_tiles, 1)
    return min(max_size, max((kernel.batch_row_count for kernel in kernels), default=_MIN_CHUNK_ROWS))
