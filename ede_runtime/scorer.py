"""Runs an engine on a user's rows: input reading, chunks and threads, and the guard."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.cost import count_break_even_rows
from ede_core.encoding import ColumnValues, read_matrix
from ede_core.errors import DriftWarning
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.report import Report, format_percent
from ede_engine import Decisions, Engine, Quantity, TreeEngine, build_engine
from ede_engine.request.builder import GuardBinding, InputFormat
from ede_engine.request.launcher import RequestLauncher
from ede_engine.request.row_launcher import ROW_DTYPES, bind_row_kernel, decline_row
from ede_runtime.feature_pruning import is_matching_sparse_matrix, prune_columns
from ede_runtime.inputs.matrices import convert_to_csr
from ede_runtime.inputs.rows import InputBatch
from ede_runtime.inputs.single_row import RowReader
from ede_runtime.monitoring.guard import Guard
from ede_runtime.parallel import map_chunks, resolve_thread_count

_ROW_READ_COST = 30
"""The cost of reading one row, in stage evaluations."""
_ROW_QUANTITIES: tuple[Quantity, ...] = ("classes", "exact_classes", "outputs", "probabilities", "labels")
_PACKAGE_PREFIX = __file__.rpartition("scorer")[0]


class Scorer:
    """Computes quantities as arrays of numbers and class indices. `Predictor` presents them.

    row_kernels: for each quantity, a function from `bind_row_kernel`. Call it first, and `compute_row` if it
        does not handle the row.
    """

    def __init__(
        self, sequence: StageSequence, plan: Plan, report: Report, threads: int | None, guard: bool
    ) -> None:
        self._sequence, self._plan, self._report = sequence, plan, report
        self._schema, self._can_exit = sequence.schema, plan.can_exit
        self.guard = Guard(sequence, report, enabled=guard and plan.can_exit)
        self.engine = build_engine(sequence, plan, self._bind_guard(None))
        self.max_threads = min(resolve_thread_count(threads), self.engine.max_threads)
        self.row_kernels: dict[str, Callable[[Any, Any], int]] = dict.fromkeys(_ROW_QUANTITIES, decline_row)
        self._row_launchers: dict[str, dict[np.dtype, RequestLauncher]] = {q: {} for q in _ROW_QUANTITIES}

    def compute(self, quantity: Quantity, X: Any) -> Array:
        """Any quantity but "classes", for a batch."""
        engine, batch = self._prepare_batch(X)
        return self._map_chunks(lambda columns: (engine.compute(quantity, columns),), batch, is_exact=True)[0]

    def predict_classes(self, X: Any, exact: bool, *, details: bool = False) -> Decisions:
        """The class indices of a batch. If the guard trips, all of them are exact."""
        engine, batch = self._prepare_batch(X)
        exact = bool(exact) or self._is_exact
        previous_row_count = 0 if exact else self.guard.row_count
        if not (exact or details) and 0 < len(batch) < self._min_early_exit_rows[batch.has_names]:
            decisions = self._classify_small_batch(engine, batch.read_columns())
            self._report_trip(previous_row_count)
            return Decisions.without_details(decisions)
        results = self._map_chunks(
            lambda columns: self._classify_chunk(engine, columns, exact, details)[: None if details else 1],
            batch,
            is_exact=exact,
        )
        if not exact and self._report_trip(previous_row_count):
            return self.predict_classes(X, True, details=details)
        return Decisions(*results) if details else Decisions.without_details(*results)

    def compare_decisions(self, X: Any) -> tuple[Array, ...]:
        """The early and the exact class indices, and the early stage counts. The guard is not involved."""
        engine, batch = self._prepare_batch(X)

        def score(columns: ColumnValues) -> tuple[Array, ...]:
            features = engine.compute("features", columns)
            early = engine.predict_classes(features, details=True)
            return early.decisions, engine.predict_classes(features, exact=True).decisions, early.stages

        return self._map_chunks(score, batch, is_exact=True)

    def compute_row(self, quantity: Quantity, row: Any) -> Array:
        """One row's result through the general reader. Binds the row kernel for later rows like it."""
        columns = self._row_reader.read_columns(row)
        if quantity == "classes":
            previous_row_count = self.guard.row_count
            if not self._is_exact and self._min_early_exit_rows[False] > 1:
                results = self._classify_small_batch(self.engine, columns)
            else:
                results = self._classify_chunk(self.engine, columns, self._is_exact, False).decisions
            self._report_trip(previous_row_count)
        else:
            results = self.engine.compute(quantity, columns)
        is_float32 = type(row) is np.ndarray and row.dtype == np.float32
        self._bind_row_kernel(quantity, ROW_DTYPES[is_float32])
        return results[0]

    def load_kernels(self, quantities: list[Quantity]) -> None:
        """Compile or load the kernels of `quantities` for every input dtype, and build their layouts."""
        for dtype in ROW_DTYPES:
            columns = read_matrix(self._schema, np.empty((0, len(self._schema.columns)), dtype))
            features = self.engine.compute("features", columns)
            for quantity in quantities:
                self.engine.compute(quantity, columns)
                if quantity in _ROW_QUANTITIES:
                    self._bind_row_kernel(quantity, dtype)
                if quantity in ("classes", "exact_classes"):
                    self.engine.predict_classes(features, exact=quantity != "classes", details=True)
            if self.guard.active:
                self.guard.load_kernels(features.dtype)

    @property
    def _is_exact(self) -> bool:
        return not self._can_exit or self.guard.tripped_at is not None

    @cached_property
    def _min_early_exit_rows(self) -> list[float]:
        """The break-even batch sizes of arrays and tables. Without the guard, size changes no answer."""
        saving = self._report.saving if self.guard.active else 0.0
        return [
            count_break_even_rows(self._sequence, self._plan, saving, is_table=flag) for flag in (False, True)
        ]

    @cached_property
    def _row_reader(self) -> RowReader:
        return RowReader(self._schema)

    def _bind_row_kernel(self, quantity: Quantity, dtype: np.dtype) -> None:
        launchers = self._row_launchers[quantity]
        if dtype not in launchers and isinstance(self.engine, TreeEngine):
            columns = read_matrix(self._schema, np.empty((0, len(self._schema.columns)), dtype))
            request_quantity = "exact_classes" if quantity == "classes" and self._is_exact else quantity
            launchers[dtype] = self.engine.get_launcher(
                request_quantity, InputFormat(dtype, columns.precisions)
            )
            self.row_kernels[quantity] = bind_row_kernel(
                self._row_reader.rules, [launchers.get(row_dtype) for row_dtype in ROW_DTYPES]
            )

    def _bind_guard(self, used_features: Array | None) -> GuardBinding | None:
        """used_features: the ascending indices of the features that the engine reads, if not all."""
        if not self.guard.active:
            return None
        indices = self.guard.layout.feature_indices
        return GuardBinding(
            self.guard.struct, indices if used_features is None else np.searchsorted(used_features, indices)
        )

    def _prepare_batch(self, X: Any) -> tuple[Engine, InputBatch]:
        if type(X) is not np.ndarray and is_matching_sparse_matrix(self._sequence, X) and self._sparse_engine:
            engine, used_columns = self._sparse_engine
            return engine, InputBatch(
                engine.sequence.schema, convert_to_csr(X)[:, used_columns], keeps_sparse=True
            )
        return self.engine, InputBatch(self._schema, X, keeps_sparse=isinstance(self.engine, TreeEngine))

    @cached_property
    def _sparse_engine(self) -> tuple[Engine, Array] | None:
        pruned = prune_columns(self._sequence)
        return pruned and (
            build_engine(pruned.sequence, self._plan, self._bind_guard(pruned.used)),
            pruned.used,
        )

    def _map_chunks(
        self, score: Callable[[ColumnValues], tuple[Array, ...]], batch: InputBatch, *, is_exact: bool
    ) -> tuple[Array, ...]:
        report = self._report
        stages_per_row = report.n_stages if is_exact else report.mean_stages or report.n_stages
        output_count = len(self._sequence.head.base)
        return map_chunks(score, batch, output_count, self.max_threads, stages_per_row + _ROW_READ_COST)

    def _classify_chunk(self, engine: Engine, columns: ColumnValues, exact: bool, details: bool) -> Decisions:
        if isinstance(engine, TreeEngine) and not details:
            return Decisions.without_details(engine.compute("exact_classes" if exact else "classes", columns))
        features = engine.compute("features", columns)
        result = engine.predict_classes(features, exact=exact, details=details)
        is_guarded = self.guard.active and not exact and len(features)
        if is_guarded and (position := self.guard.count_request(len(features))) >= 0:
            self._audit_chunk(engine, position, features, result)
        return result

    def _classify_small_batch(self, engine: Engine, columns: ColumnValues) -> Array:
        """Exact class indices, for a batch too small to gain from early exit. The guard still samples it."""
        decisions = self._classify_chunk(engine, columns, True, False).decisions
        if (position := self.guard.count_request(len(decisions))) >= 0:
            features = engine.compute("features", columns)
            self._audit_chunk(engine, position, features, engine.predict_classes(features))
        return decisions

    def _audit_chunk(self, engine: Engine, position: int, features: Array, result: Decisions) -> None:
        """Audit and correct `result` where no native request does: with details, or for non-tree stages."""
        early = result.decisions.copy()
        self.guard.audit_request(
            position,
            features,
            result.decisions,
            lambda rows: engine.predict_classes(rows, exact=True).decisions,
            self._sparse_engine[1] if engine is not self.engine and self._sparse_engine else None,
        )
        if len(result.stages) and len(corrected := np.flatnonzero(result.decisions != early)):
            exact = engine.predict_classes(features[corrected], exact=True, details=True)
            result.stages[corrected], result.evidence[corrected] = exact.stages, exact.evidence

    def _report_trip(self, previous_row_count: int) -> bool:
        """Return whether the guard has tripped, and warn if this is the first call to see it."""
        if not self.guard.is_alarmed:
            return False
        if self.guard.mark_tripped(previous_row_count):
            warnings.warn(
                f"early exit changed more than {format_percent(self._report.tolerance)} of the audited "
                "decisions: the rows have drifted from the validation rows. This batch and all later ones "
                "are exact; earlier answers are not recalled. Convert again with recent rows.",
                DriftWarning,
                skip_file_prefixes=(_PACKAGE_PREFIX,),
            )
        return True
