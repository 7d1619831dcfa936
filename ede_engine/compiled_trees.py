"""`Trees` whose individual stages are scored by a kernel. Calibration spends most of its time here."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Self

import numpy as np
from numba import types

from ede_core.arrays import Array
from ede_core.plan import Plan
from ede_core.trees import Trees
from ede_engine.kernels import entry_points
from ede_engine.layout.forest_layout import ForestLayout
from ede_engine.layout.leaf_scores import LeafScores
from ede_engine.layout.model_layout import build_model_layout
from ede_engine.native.workspace_pool import WorkspacePool
from ede_engine.tree_kernels import bind_kernel


@dataclass(frozen=True, eq=False)
class CompiledTrees(Trees):
    _leaf_kernels: dict[np.dtype, Callable[..., None]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_trees(cls, trees: Trees) -> Self:
        return cls(**{tree_field.name: getattr(trees, tree_field.name) for tree_field in fields(Trees)})

    def find_leaves(self, features: Array, stage: int) -> Array:
        return self._predict_leaves(features, np.array([stage]))[0]

    def stage_scores(self, features: Array, stages: Array) -> Array:
        return self.compute_leaf_scores(features, self._predict_leaves(features, stages))

    def _predict_leaves(self, features: Array, stages: Array) -> Array:
        leaf_kernel = self._leaf_kernels.get(features.dtype) or self._bind_leaf_kernel(features.dtype)
        exit_leaves = np.empty((len(stages), len(features)), np.int64)
        leaf_kernel(features, np.arange(self.n_stages, dtype=np.int64)[stages], exit_leaves)
        return exit_leaves

    @cached_property
    def _forest(self) -> ForestLayout:
        # The layout refers to its trees; `self` would form a cycle.
        return ForestLayout(copy(self), use_bitvectors=False)

    def _bind_leaf_kernel(self, dtype: np.dtype) -> Callable[..., None]:
        no_scores, first_outputs = LeafScores(np.empty(0, np.float32), 0), np.zeros(self.n_stages, np.int32)
        layout, _ = build_model_layout(
            self._forest, Plan.exact(self), no_scores, first_outputs, np.zeros(1), dtype
        )
        outputs = types.int64[::1], types.int64[:, ::1]
        kernel = bind_kernel(entry_points.predict_leaves, layout, None, self.schema.n_features, *outputs)
        compiled = kernel.reference.dispatcher.compile(kernel.reference.argument_types)
        workspaces = WorkspacePool(kernel.create_workspace)

        def predict_leaves(features: Array, stages: Array, exit_leaves: Array) -> None:
            if features.shape[1] != kernel.feature_count:
                raise ValueError(f"features has {features.shape[1]} columns; expected {kernel.feature_count}")
            workspace = workspaces.acquire()
            compiled(
                kernel.layout.address, workspace.address, np.ascontiguousarray(features), stages, exit_leaves
            )
            workspaces.release(workspace)

        return self._leaf_kernels.setdefault(dtype, predict_leaves)
