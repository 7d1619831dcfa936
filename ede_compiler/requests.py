"""Builds a library's `Context`: the predictor's own requests, one for each method and input dtype."""

from typing import Any

import numpy as np
from numba import types

from ede_compiler.c_api.layout import (
    EXACT_CLASSES,
    REQUEST_KIND_COUNT,
    Context,
    Method,
    create_context_record,
)
from ede_compiler.metadata import compute_output_widths
from ede_core.composite import Composite
from ede_core.contributions import build_explained_margin
from ede_core.encoding import resolve_precisions
from ede_core.trees import Trees
from ede_engine.contributions import structs as contribution_structs
from ede_engine.contributions.entry_points import compute_contributions
from ede_engine.contributions.layout import build_contribution_layout
from ede_engine.layout.guard_layout import GuardLayout, build_guard_layout
from ede_engine.layout.kernel_structs import Workspace
from ede_engine.native.structs import KernelReference, NativeStruct, allocate_aligned
from ede_engine.request.builder import GuardBinding, InputFormat, RequestBuilder
from ede_engine.request.launcher import reference_request_kernel
from ede_engine.request.layout import RequestWorkspace
from ede_engine.stage_engine import Quantity
from ede_runtime.predictor import Predictor

_WRITABLE_RECORDS = (
    Context,
    RequestWorkspace,
    Workspace,
    GuardLayout,
    contribution_structs.ContributionWorkspace,
)


def is_writable(record: Any) -> bool:
    """Return whether kernels write to the arrays of `record`, so that each context needs its own copy."""
    return isinstance(record, _WRITABLE_RECORDS)


def build_context(predictor: Predictor) -> NativeStruct:
    sequence, context = predictor.sequence, create_context_record()
    assert isinstance(sequence, Trees | Composite)
    schema, quantities = sequence.schema, _choose_quantities(predictor)
    builder, guard = RequestBuilder(sequence, predictor.plan), None
    if predictor.guard.active and quantities.get(Method.PREDICT) == "classes":
        guard_layout = build_guard_layout(sequence, predictor.report)
        guard = GuardBinding(NativeStruct(guard_layout), guard_layout.feature_indices)

    layouts: list[NativeStruct | None] = [None] * (2 * REQUEST_KIND_COUNT)
    workspaces, result_itemsizes = layouts.copy(), np.zeros(len(layouts), np.int64)
    for kind, quantity in quantities.items():
        for index, dtype in enumerate(map(np.dtype, ("float64", "float32")), 2 * kind):
            rows = InputFormat(dtype, resolve_precisions(schema, [dtype] * len(schema.columns)))
            request = builder.build_request(quantity, rows, guard if quantity == "classes" else None)
            record = request.layout.record
            layouts[index] = layout = NativeStruct(
                record._replace(result_itemsize=8) if quantity == "features" else record
            )
            workspaces[index] = workspace = NativeStruct(
                request.create_workspace().record._replace(error=context.error)
            )
            result_itemsizes[index] = layout.record.result_itemsize
    context = context._replace(
        request_kernel=reference_request_kernel(layout, workspace.type),
        layouts=tuple(layouts),
        workspaces=tuple(workspaces),
        result_itemsizes=result_itemsizes,
    )
    if Method.PREDICT_CONTRIBUTIONS in quantities:
        context = _add_contributions(context, sequence)
    return NativeStruct(context)


def _choose_quantities(predictor: Predictor) -> dict[int, Quantity]:
    """Return the quantity of each kind of request that the model supports."""
    head, (widths, _) = predictor.sequence.head, compute_output_widths(predictor.sequence)
    exact: Quantity = "labels" if head.is_multilabel else "exact_classes"
    has_values = head.is_regressor or not widths["predict"]
    quantities: dict[Method, Quantity] = {
        Method.PREDICT: "classes" if predictor.plan.can_exit and not predictor.guard.tripped else exact,
        Method.PREDICT_VALUES: "outputs" if has_values else "decision_values",
        Method.PREDICT_PROBA: "probabilities",
        Method.PREDICT_CONTRIBUTIONS: "features",
    }
    supported = {
        int(method): quantity for method, quantity in quantities.items() if widths[method.name.lower()]
    }
    return supported | {EXACT_CLASSES: exact} if widths["predict"] else supported


def _add_contributions(context: Context, sequence: Trees | Composite) -> Context:
    layout = NativeStruct(build_contribution_layout(build_explained_margin(sequence)))
    workspace = NativeStruct(contribution_structs.allocate_workspace(layout.record))
    features_type = types.Array(types.float64, 2, "A", readonly=True)
    feature_count = sequence.schema.n_features
    return context._replace(
        contribution_kernel=KernelReference(
            compute_contributions, (layout.type, workspace.type, features_type, types.float64[::1])
        ),
        contribution_layout=layout,
        contribution_workspace=workspace,
        feature_count=feature_count,
        features=allocate_aligned(layout.record.block_row_count * feature_count, np.float64),
    )
