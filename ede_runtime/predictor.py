"""The `Predictor` class, and the functions that load one."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ede_core.arrays import Array
from ede_core.errors import InputError, ModelError
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.report import Report
from ede_engine import Decisions, Quantity
from ede_engine.native.float_mode import preserve_subnormals
from ede_engine.text_hash import warm_up_text_hash
from ede_runtime.base_margin import apply_base_margin
from ede_runtime.file_format.storage import FileContents, deserialize, read_file, serialize, write_file
from ede_runtime.inputs.level_table import warm_up_level_table
from ede_runtime.inputs.records import convert_to_objects
from ede_runtime.monitoring.audit import Audit, audit_decisions
from ede_runtime.monitoring.guard import GuardState
from ede_runtime.scorer import Scorer

if TYPE_CHECKING:
    from ede_runtime.contributions import Explainer, Reasons


@dataclass(frozen=True)
class Evaluation:
    """The result of `Predictor.evaluate`.

    labels: (rows,) as returned by `predict`.
    stages: (rows,) the number of stages evaluated for each row.
    scores: the evidence at exit, for ranking; not a probability. (rows,) for two classes, higher for
        the second, and otherwise (rows, classes). For a regressor without a threshold, the margins.
    """

    labels: Array
    stages: Array
    scores: Array


class Predictor:
    """A model with its early-exit plan. Created by `convert` and `load`. Thread-safe.

    `X` is a NumPy array, a SciPy sparse matrix, a pandas, Polars or Arrow table, or a list of rows. Tables
    and mappings are matched by column name when the model has names. A `row` is a 1-D array, a sequence or a
    mapping. `base_margin` holds (rows,) or (rows, outputs) offsets of the margin, and disables early exit.
    """

    @preserve_subnormals
    def __init__(
        self,
        sequence: StageSequence,
        plan: Plan,
        report: Report,
        *,
        threads: int | None = None,
        guard: bool = True,
    ) -> None:
        head, schema = sequence.head, sequence.schema
        self.sequence, self.plan, self.report = sequence, plan, report
        self.n_stages = sequence.n_stages
        self.classes_ = None if head.classes is None else head.create_label_array()
        self.feature_names_in_ = None if schema.names is None else np.array(schema.names, object)
        self.threads = threads
        self._head, self._scorer = head, Scorer(sequence, plan, report, threads, guard)
        self._labels = None if self.classes_ is None else tuple(convert_to_objects(self.classes_))
        self._row_kernels = self._scorer.row_kernels
        self._labels_are_indices = (
            self.classes_ is not None
            and self.classes_.dtype == np.int64
            and head.classes == tuple(range(head.n_classes))
        )
        self._value_quantity: Quantity = "labels" if head.is_multilabel else "outputs"
        self._row_values = np.empty(head.n_outputs, np.int64 if head.is_multilabel else head.precision)
        self._row_probabilities = np.empty(max(head.n_classes, head.n_outputs), head.precision)

    @property
    def guard(self) -> GuardState:
        """The drift guard's state, for monitoring."""
        return self._scorer.guard.state

    def predict(self, X: Any, *, exact: bool = False, base_margin: Any = None) -> Array:
        """Return the labels, with early exit unless `exact`; or the values of a regressor."""
        if self._labels is None:
            return self._squeeze(self._compute(self._value_quantity, X, base_margin))
        if base_margin is not None:
            return self._look_up_labels(self._compute("exact_classes", X, base_margin))
        return self._look_up_labels(self._scorer.predict_classes(X, exact).decisions)

    def predict_proba(self, X: Any, *, base_margin: Any = None) -> Array:
        """Return (rows, classes) probabilities. Always evaluates every stage."""
        return self._compute("probabilities", X, base_margin)

    def decision_function(self, X: Any, *, base_margin: Any = None) -> Array:
        """Return the framework's raw margins. Always evaluates every stage."""
        return self._squeeze(self._compute("decision_values", X, base_margin))

    def score_samples(self, X: Any) -> Array:
        """Return an anomaly detector's (rows,) scores, which are lower for more abnormal rows."""
        if not self._head.is_anomaly_detector:
            raise InputError("only an anomaly detector has score_samples. Use decision_function.")
        return self._squeeze(self._scorer.compute("outputs", X))

    def predict_one(self, row: Any, *, exact: bool = False) -> Any:
        """Return the label or the value of one row."""
        if (labels := self._labels) is None:
            values = self._row_values.copy()
            if self._row_kernels[self._value_quantity](row, values):
                values = self._scorer.compute_row(self._value_quantity, row)
            return values.item() if len(values) == 1 else values.tolist()
        quantity: Quantity = "exact_classes" if exact else "classes"
        index = self._row_kernels[quantity](row, None)
        return labels[index if index >= 0 else self._scorer.compute_row(quantity, row)]

    def predict_proba_one(self, row: Any) -> Array:
        """Return the (classes,) probabilities of one row."""
        probabilities = self._row_probabilities.copy()
        if self._row_kernels["probabilities"](row, probabilities):
            return self._scorer.compute_row("probabilities", row)
        return probabilities

    def predict_contributions(self, X: Any) -> Array:
        """Return exact path-dependent SHAP values: (rows, columns + 1) or (rows, outputs, columns + 1).

        The last entry is the expected value. Columns are the model's input columns.
        """
        return self._explainer.compute_contributions(X)

    def predict_reasons(self, X: Any, count: int = 4, label: Any = None) -> Reasons:
        """Return the `count` columns that push each row most towards `label`, by default its exact label."""
        engine = self._scorer.engine
        return self._explainer.compute_reasons(
            X, count, label, lambda features: engine.predict_classes(features, exact=True).decisions
        )

    def evaluate(self, X: Any, *, exact: bool = False) -> Evaluation:
        """Return the labels, with each row's stage count and its evidence at exit."""
        if self._labels is None:
            values, margins = self.predict(X), self.decision_function(X)
            return Evaluation(values, np.full(len(values), self.n_stages, np.int32), margins)
        decisions, stages, evidence = self._scorer.predict_classes(X, exact, details=True)
        return Evaluation(self._look_up_labels(decisions), stages, self._squeeze(evidence))

    def audit(self, X: Any) -> Audit:
        """Compare the plan's decisions with the full model's on new rows, whatever the guard's state."""
        if self._labels is None:
            raise InputError("this model is always exact, so there is nothing to audit.")
        return audit_decisions(self._head.printable_classes, self.report, *self._scorer.compare_decisions(X))

    @preserve_subnormals
    def warm_up(self) -> None:
        """Compile or load every kernel that this model can need, so that no later call does."""
        head = self._head
        quantities: list[Quantity] = ["decision_values", "outputs"]
        quantities += ["classes", "exact_classes"] if head.classes else [self._value_quantity]
        self._scorer.load_kernels(
            [*quantities, "probabilities"] if head.predicts_probabilities else quantities
        )
        if self.sequence.schema.categorical:
            warm_up_level_table()
        if any(column.level_type == "hashed" for column in self.sequence.schema.columns):
            warm_up_text_hash()
        try:
            explainer = self._explainer
        except ModelError:  # contributions are not defined for this model
            return
        for dtype in (np.float32, np.float64):
            explainer.engine.load_kernel(np.dtype(dtype))

    @preserve_subnormals
    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write a `.ede` file: atomically to a path, or to a binary file object."""
        write_file(path, self._contents)

    @preserve_subnormals
    def to_bytes(self) -> bytes:
        """Return the content of the `.ede` file, for `load_bytes`."""
        return serialize(self._contents)

    def __repr__(self) -> str:
        return f"<ede.Predictor: {self.report.source}; {self.n_stages:,} stages; {self.report.promise}>"

    def __reduce__(self) -> tuple[Any, ...]:
        guard = self._scorer.guard
        return _restore_predictor, (self._contents, self.threads, guard.active, guard.tripped_at)

    @property
    def _contents(self) -> FileContents:
        return FileContents(self.sequence, self.plan, self.report)

    @cached_property
    @preserve_subnormals
    def _explainer(self) -> Explainer:
        from ede_runtime.contributions import Explainer  # imported on first use, to keep start-up short

        return Explainer(self.sequence, self._scorer.engine, self._scorer.max_threads)

    def _predict_class_indices(self, X: Any, *, exact: bool = False, details: bool = False) -> Decisions:
        """Return indices into `classes_`, for the command line. `details` adds stage counts and evidence."""
        return self._scorer.predict_classes(X, exact, details=details)

    def _compute(self, quantity: Quantity, X: Any, base_margin: Any) -> Array:
        if base_margin is None:
            return self._scorer.compute(quantity, X)
        margins = apply_base_margin(self.sequence, self._scorer.compute("margins", X), base_margin)
        return self._scorer.engine.convert_margins(quantity, margins)

    def _look_up_labels(self, class_indices: Array) -> Array:
        assert self.classes_ is not None
        if self._labels_are_indices:
            return class_indices.astype(np.int64, copy=False)
        return self.classes_.take(class_indices, mode="clip")

    def _squeeze(self, values: Array) -> Array:
        return values[:, 0] if values.shape[1] == 1 else values


@preserve_subnormals
def load(
    path: str | os.PathLike[str] | BinaryIO, *, threads: int | None = None, guard: bool = True
) -> Predictor:
    """Load a `.ede` file from a path or a binary file object. No training framework is needed.

    threads: the maximum number of threads for a batch; by default, the CPUs available to this process.
    guard: monitor drift, and disable early exit if the flip rate exceeds the tolerance.
    """
    return Predictor(*read_file(path), threads=threads, guard=guard)


@preserve_subnormals
def load_bytes(data: bytes, *, threads: int | None = None, guard: bool = True) -> Predictor:
    """Load the content of a `.ede` file, as from `Predictor.to_bytes`. The options are those of `load`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"data must be bytes, not a {type(data).__name__}. For a path or a file, use load.")
    return Predictor(*deserialize(bytes(data)), threads=threads, guard=guard)


def _restore_predictor(
    contents: FileContents, threads: int | None, guard: bool, tripped_at: int | None
) -> Predictor:
    """Unpickle a predictor. Its guard starts from zero, unless the original's had tripped."""
    predictor = Predictor(*contents, threads=threads, guard=guard)
    if tripped_at is not None:
        predictor._scorer.guard.mark_tripped(tripped_at)
    return predictor
