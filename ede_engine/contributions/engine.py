"""Calls the contribution kernel from Python."""

from collections import deque
from typing import Any

import numpy as np
from numba import from_dtype, types

from ede_core.arrays import Array
from ede_engine.contributions.entry_points import compute_contributions
from ede_engine.contributions.structs import ContributionLayout, allocate_workspace
from ede_engine.native.structs import NativeStruct

_MAX_IDLE_BYTES = 32 * 2**20


class ContributionEngine:
    """The contribution kernel bound to one layout. Each concurrent call uses its own workspace."""

    def __init__(self, layout: ContributionLayout) -> None:
        self.layout, self._layout_struct = layout, NativeStruct(layout)
        workspace = NativeStruct(allocate_workspace(layout))
        self.workspace_bytes = sum(array.nbytes for array in workspace.record)
        self._idle_workspaces = deque([workspace], maxlen=max(1, _MAX_IDLE_BYTES // self.workspace_bytes))
        self._struct_types = self._layout_struct.type, workspace.type
        self._min_feature_count = int(layout.ranked_features.max(initial=-1)) + 1
        self._kernels: dict[np.dtype, Any] = {}

    def load_kernel(self, dtype: np.dtype) -> Any:
        """Return the kernel for features of `dtype`, compiling it if it is not cached."""
        if dtype not in self._kernels:
            features_type = types.Array(from_dtype(dtype), 2, "A", readonly=True)
            signature = (*self._struct_types, features_type, types.float64[::1])
            self._kernels[dtype] = compute_contributions.compile(signature)
        return self._kernels[dtype]

    def compute_contributions(self, features: Array) -> Array:
        """Return (rows, outputs, columns + 1) float64 SHAP values of a float32 or float64 feature matrix."""
        if features.shape[1] < self._min_feature_count:
            raise ValueError(f"features has {features.shape[1]} columns; expected {self._min_feature_count}")
        kernel = self.load_kernel(features.dtype)
        contributions = np.empty((len(features), self.layout.output_count, self.layout.column_count + 1))
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = NativeStruct(allocate_workspace(self.layout))
        kernel(self._layout_struct.address, workspace.address, features, contributions.reshape(-1))
        self._idle_workspaces.append(workspace)
        return contributions
