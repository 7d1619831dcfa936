"""Builds the layouts of one tree ensemble, and pairs each with the kernel that reads it."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from ede_core.arrays import Array
from ede_core.plan import Plan
from ede_core.trees import Trees
from ede_engine.kernels import entry_points
from ede_engine.layout.exit_layout import build_exact_plan, build_exit_layout
from ede_engine.layout.forest_layout import ForestLayout
from ede_engine.layout.kernel_structs import ExitLayout, ModelLayout
from ede_engine.layout.leaf_scores import LeafScores, build_leaf_scores
from ede_engine.layout.model_layout import allocate_workspace, build_model_layout
from ede_engine.native.structs import KernelReference, NativeStruct


class BoundKernel(NamedTuple):
    """A tree kernel with its read-only structs. It takes those, a workspace, features and its outputs."""

    reference: KernelReference
    layout: NativeStruct
    exits: NativeStruct | None
    feature_count: int

    @property
    def batch_row_count(self) -> int:
        return self.layout.record.batch_row_count

    @property
    def needs_row_major(self) -> bool:
        """Whether the features must be C-contiguous."""
        return not self.layout.record.trees["is_shallow"].all()

    def create_workspace(self) -> NativeStruct:
        return NativeStruct(allocate_workspace(self.layout.record, self.feature_count))


def bind_kernel(
    kernel: Any, layout: ModelLayout, exits: ExitLayout | None, feature_count: int, *output_types: Any
) -> BoundKernel:
    structs = [NativeStruct(record) for record in (layout, exits) if record is not None]
    workspace = NativeStruct(allocate_workspace(layout, feature_count))
    features = types.Array(from_dtype(layout.bin_thresholds.dtype), 2, "A", readonly=True)
    reference = KernelReference(kernel, (*(s.type for s in (*structs, workspace)), features, *output_types))
    return BoundKernel(reference, structs[0], None if exits is None else structs[1], feature_count)


class TreeKernels:
    """Binds each kernel on first use, once for each dtype of the features.

    decides_final_class: false if the trees only approximate a model. The class kernel then returns -1 for
        every row that does not exit, as it does for near-ties.
    """

    def __init__(self, trees: Trees, *, decides_final_class: bool = True) -> None:
        self._trees, self._decides_final_class = trees, decides_final_class
        self._bound: dict[tuple[Any, ...], BoundKernel] = {}

    def bind_sum_kernel(self, dtype: np.dtype) -> BoundKernel:
        """`sum_leaf_values`, whose totals have the head's precision."""
        if (dtype,) not in self._bound:
            trees, scores = self._trees, build_leaf_scores(self._forest, is_projected=False)
            layout, _ = build_model_layout(
                self._forest, Plan.exact(trees), *scores, np.array(trees.head.base), dtype
            )
            totals = from_dtype(np.dtype(trees.head.precision))[:, ::1]
            self._bound[dtype,] = bind_kernel(
                entry_points.sum_leaf_values, layout, None, trees.schema.n_features, totals
            )
        return self._bound[dtype,]

    def bind_class_kernel(self, plan: Plan | None, dtype: np.dtype) -> BoundKernel:
        """`predict_classes` under `plan`, or for exact labels if that is `None`."""
        if (dtype, plan) not in self._bound:
            trees, is_exact = self._trees, plan is None and self._decides_final_class
            own_plan = build_exact_plan(self._forest) if is_exact else plan or Plan.exact(trees)
            layout, quantization_error = build_model_layout(
                self._forest,
                own_plan,
                *self._decision_scores,
                trees.head.initial_scores,
                dtype,
                quantize=is_exact,
            )
            rounding_error = quantization_error if self._decides_final_class else np.inf
            exits = build_exit_layout(trees, own_plan, rounding_error, is_exact=is_exact)
            outputs = types.int64[::1], types.int32[::1], types.float32[::1]
            self._bound[dtype, plan] = bind_kernel(
                entry_points.predict_classes, layout, exits, trees.schema.n_features, *outputs
            )
        return self._bound[dtype, plan]

    @cached_property
    def _forest(self) -> ForestLayout:
        return ForestLayout(self._trees)

    @cached_property
    def _decision_scores(self) -> tuple[LeafScores, Array]:
        return build_leaf_scores(self._forest, is_projected=True)
