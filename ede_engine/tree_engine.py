"""The engine for trees and for composites of trees. Every call is one native request."""

import sys
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.encoding import ColumnValues, compute_features
from ede_core.errors import CellError
from ede_core.plan import Plan
from ede_core.steps import CheckError
from ede_core.trees import Trees
from ede_engine.native.float_mode import preserve_subnormals
from ede_engine.request.builder import GuardBinding, InputFormat, RequestBuilder
from ede_engine.request.launcher import RefusedValueError, RequestLauncher
from ede_engine.stage_engine import Decisions, Engine, Quantity


class TreeEngine(Engine):
    """Builds each request on first use. `guard` audits the requests that take column values."""

    max_threads = sys.maxsize

    def __init__(self, sequence: Trees | Composite, plan: Plan, guard: GuardBinding | None = None) -> None:
        super().__init__(sequence, plan)
        self._builder, self._guard = RequestBuilder(sequence, plan), guard
        self._launchers: dict[tuple[object, ...], RequestLauncher] = {}

    def get_launcher(self, quantity: Quantity, rows: InputFormat, details: bool = False) -> RequestLauncher:
        key = quantity, rows, details
        return self._launchers.get(key) or self._launchers.setdefault(key, self._create_launcher(*key))

    @preserve_subnormals
    def _create_launcher(self, quantity: Quantity, rows: InputFormat, details: bool) -> RequestLauncher:
        guard = self._guard if quantity == "classes" and not rows.are_features else None
        return RequestLauncher(self._builder.build_request(quantity, rows, guard, details=details))

    def compute(self, quantity: Quantity, columns: ColumnValues) -> Array:
        values, precisions, is_sparse = columns
        are_finite = not isinstance(values, np.ndarray) and _has_finite_entries(values)
        if are_finite and self.sequence.schema.precision == "float32":
            values = values.astype(np.float32, copy=False)  # cheaper than converting each expanded row
        rows = InputFormat(values.dtype, precisions, is_sparse, are_finite=are_finite)
        try:
            return self.get_launcher(quantity, rows).run(values)
        except RefusedValueError as error:
            row = error.args[0]
            bad_row = values[row : row + 1] if isinstance(values, np.ndarray) else values[[row]].toarray()
            try:  # the reference describes a value that the schema refuses
                compute_features(self.sequence.schema, columns._replace(values=bad_row))
            except CellError as cause:
                raise CellError(row, cause.column, cause.problem) from None
            raise CheckError(row) from None

    def compute_margins(self, features: Array) -> Array:
        return self._run_on_features("margins", features)

    def predict_classes(self, features: Array, *, exact: bool = False, details: bool = False) -> Decisions:
        quantity: Quantity = "exact_classes" if exact else "classes"
        if not details:
            return Decisions.without_details(self._run_on_features(quantity, features))
        stages = np.empty(len(features), np.int32)
        evidence = np.empty((len(features), self.sequence.head.n_scores), np.float32)
        return Decisions(self._run_on_features(quantity, features, (stages, evidence)), stages, evidence)

    def _run_on_features(
        self, quantity: Quantity, features: Array, details: tuple[Array, Array] | None = None
    ) -> Array:
        rows = InputFormat(features.dtype, are_features=True)
        try:
            return self.get_launcher(quantity, rows, details is not None).run(features, details)
        except RefusedValueError as error:
            raise CheckError(error.args[0]) from None


def _has_finite_entries(matrix: Any) -> bool:
    """Return whether a sparse matrix is finite in float32, even if it has duplicate entries to add."""
    with np.errstate(over="ignore"):
        return bool(np.abs(matrix.data).sum() < np.finfo(np.float32).max / 2)
