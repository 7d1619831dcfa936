"""Implements `Predictor.predict_contributions` and `Predictor.predict_reasons`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.contributions import build_explained_margin
from ede_core.errors import InputError
from ede_core.names import format_list
from ede_core.protocol import StageSequence
from ede_engine import Engine
from ede_engine.contributions.engine import ContributionEngine
from ede_engine.contributions.layout import build_contribution_layout
from ede_runtime.inputs.rows import InputBatch
from ede_runtime.parallel import map_chunks

_MIN_THREAD_ROW_COUNT = 64
"""Smaller chunks would leave vector lanes empty, and could select a kernel that rounds differently."""
_MAX_WORKSPACE_BYTES = 128 * 2**20
"""Very deep or wide models use fewer threads, so that their workspaces together stay within this."""
_CHUNK_REDUCTION = 4
"""Chunks are this many times smaller than for scoring, because sorting reasons makes several copies."""


@dataclass(frozen=True)
class Reasons:
    """The result of `Predictor.predict_reasons`, with the strongest reason of each row first.

    columns: (rows, count) column names, or column indices if the model has no names.
    contributions: (rows, count) float64. For a classifier, positive values push towards the label. For a
        regressor they are the signed SHAP values.
    """

    columns: Array
    contributions: Array


class Explainer:
    """Computes one model's SHAP values. Thread-safe. Raises `ModelError` if they are not defined."""

    def __init__(self, sequence: StageSequence, scoring_engine: Engine, max_threads: int) -> None:
        self._compute_features = partial(scoring_engine.compute, "features")
        self._schema, self._head = sequence.schema, sequence.head
        self.engine = ContributionEngine(build_contribution_layout(build_explained_margin(sequence)))
        self._max_threads = min(max_threads, _MAX_WORKSPACE_BYTES // self.engine.workspace_bytes)
        layout = self.engine.layout
        self._output_count, self._column_count = layout.output_count, layout.column_count
        self._split_count = len(layout.links)

    def compute_contributions(self, X: Any) -> Array:
        """Return (rows, columns + 1) or (rows, outputs, columns + 1) float64 values."""
        (values,) = self._map_chunks(lambda features: (self.engine.compute_contributions(features),), X)
        return values[:, 0] if self._output_count == 1 else values

    def compute_reasons(
        self, X: Any, count: int, label: Any, predict_class_indices: Callable[[Array], Array]
    ) -> Reasons:
        """Return the `count` strongest reasons. `predict_class_indices` maps features to exact decisions."""
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise InputError(f"count must be an integer of 1 or more, not {count!r}.")
        label_index, head = self._find_label_index(label), self._head

        def select_reasons(features: Array) -> tuple[Array, Array]:
            values = self.engine.compute_contributions(features)[:, :, :-1]
            indices = (
                predict_class_indices(features) if label_index is None else np.full(len(values), label_index)
            )
            if self._output_count > 1:
                values = values[np.arange(len(values)), indices]
            elif head.classes is None:
                values = values[:, 0]
            else:  # Subtraction, unlike negation, gives no negative zeros.
                values = np.where(indices[:, None] == 1, values[:, 0], 0 - values[:, 0])
            is_regression = head.classes is None and not head.is_multilabel
            is_ascending = values.sum(axis=1, keepdims=True) < 0 if is_regression else False
            order = np.argsort(np.where(is_ascending, values, -values), axis=1, kind="stable")[:, :count]
            return order.copy(), np.take_along_axis(values, order, axis=1)

        columns, contributions = self._map_chunks(select_reasons, X)
        names = self._schema.names
        return Reasons(columns if names is None else np.array(names, object)[columns], contributions)

    def _find_label_index(self, label: Any) -> int | None:
        """Return the index of the class or output to explain, or None for each row's predicted class."""
        classes = self._head.classes
        if label is None and classes is not None:
            return None
        if classes is None and self._output_count == 1:
            if label is not None:
                raise InputError(f"label is {label!r}, but a regressor has no labels. Omit it.")
            return 0
        labels = self._head.printable_classes or tuple(range(self._output_count))
        if classes and not np.ndim(label) and (index := self._head.find_class_index(label)) is not None:
            return index
        if np.ndim(label) or label not in labels:
            kind = "classes" if classes else "output indices"
            raise InputError(
                f"label is {label!r}; expected one of the model's {kind}: {format_list(labels)}."
            )
        return labels.index(label)

    def _map_chunks(self, explain: Callable[[Array], tuple[Array, ...]], X: Any) -> tuple[Array, ...]:
        batch = InputBatch(self._schema, X)
        thread_count = max(1, min(self._max_threads, len(batch) // _MIN_THREAD_ROW_COUNT))
        value_count = _CHUNK_REDUCTION * self._output_count * (self._column_count + 1)
        return map_chunks(
            lambda columns: explain(self._compute_features(columns)),
            batch,
            value_count,
            thread_count,
            self._split_count,
        )
