"""The engine interface, and its implementation for stages that are not trees."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal, NamedTuple, Self

import numpy as np

from ede_core.arrays import Array
from ede_core.encoding import ColumnValues, compute_features
from ede_core.plan import Plan, WeightedSum
from ede_core.protocol import StageSequence, Summable
from ede_core.rounding import compute_margin_magnitude
from ede_engine.stage_sums import compute_ordered_margins, sum_stage_scores, take_rows

BlockSum = Callable[..., Array]
Quantity = Literal[
    "features", "margins", "decision_values", "outputs", "probabilities", "labels", "classes", "exact_classes"
]
"""What an engine can compute for each row.

"decision_values" are what `decision_function` returns: the margins, unless a composite defines others.
"labels" are a multi-label model's zeros and ones. "classes" are class indices under the plan.
"""
_FIRST_OUTPUT, _NO_DETAILS = np.zeros(1, np.int32), np.empty(0, np.int32)


class Decisions(NamedTuple):
    """The result of `Engine.predict_classes`. `stages` and `evidence` are empty unless `details=True`.

    decisions: (rows,) indices into the head's classes.
    stages: (rows,) the number of stages evaluated for each row.
    evidence: (rows, scores) the evidence at each row's last checkpoint.
    """

    decisions: Array
    stages: Array
    evidence: Array

    @classmethod
    def without_details(cls, decisions: Array) -> Self:
        return cls(decisions, _NO_DETAILS, _NO_DETAILS)


class Engine:
    """Evaluates any `StageSequence` through its protocol, scoring only the rows that have not exited."""

    max_threads = 1
    """Third-party stages are not known to be thread-safe, or to release the GIL."""

    def __init__(self, sequence: StageSequence, plan: Plan) -> None:
        plan.validate(sequence)
        self.sequence, self.plan = sequence, plan

    def compute_margins(self, features: Array) -> Array:
        """Return the full model's (rows, outputs) margins, summed in the model's order and precision.

        A float64 `Summable` sums in its own order, except for rows whose label the order could change.
        """
        sequence, head = self.sequence, self.sequence.head
        if head.precision != "float64" or self._summable is None or not len(features):
            return compute_ordered_margins(sequence, features)
        rows, (_, (block,)) = np.arange(len(features)), self._exact_blocks
        return self._resolve_near_ties(
            features, rows, block(features, rows)[0], self._summable.total_sizes(features)
        )

    def compute(self, quantity: Quantity, columns: ColumnValues) -> Array:
        """Return a quantity for rows of column values. Raises `CellError` if the schema refuses a value."""
        features = compute_features(self.sequence.schema, columns)
        if quantity == "features":
            return features
        if quantity in ("classes", "exact_classes"):
            return self.predict_classes(features, exact=quantity != "classes").decisions
        return self.convert_margins(quantity, self.compute_margins(features))

    def convert_margins(self, quantity: Quantity, margins: Array) -> Array:
        """Return a quantity of the full model, given its (rows, outputs) margins."""
        head = self.sequence.head
        if quantity in ("margins", "decision_values"):
            return margins
        conversions = {"outputs": head.compute_outputs, "probabilities": head.compute_probabilities}
        return conversions.get(quantity, head.predict_classes)(margins)

    def predict_classes(self, features: Array, *, exact: bool = False, details: bool = False) -> Decisions:
        head, row_count, summable = self.sequence.head, len(features), self._summable
        plan, blocks = self._exact_blocks if exact else self._planned_blocks
        detail_count = row_count if details else 0
        outcome = Decisions(
            np.empty(row_count, np.int64),
            np.empty(detail_count, np.int32),
            np.empty((detail_count, head.n_scores)),
        )
        rows, magnitudes = np.arange(row_count), np.zeros(row_count)
        totals, evidence = np.zeros((row_count, head.n_outputs)), np.zeros((row_count, head.n_scores))

        for checkpoint, block in enumerate(blocks):
            if not len(rows):
                return outcome
            sums = block(features, rows) if summable is not None else block(features, rows, magnitudes)
            totals += sums[0]
            running = head.initial_scores + self._project_scores(totals)
            evidence = plan.update.update_evidence(
                checkpoint, evidence, running, self._project_scores(sums[-1])
            )
            decisions = plan.find_exit_classes(checkpoint, evidence)
            exiting_indices = np.flatnonzero(decisions >= 0)
            if len(exiting_indices):
                exited_rows, active_indices = rows[exiting_indices], np.flatnonzero(decisions < 0)
                outcome.decisions[exited_rows] = decisions[exiting_indices]
                if details:
                    outcome.stages[exited_rows] = plan.checkpoints[checkpoint]
                    outcome.evidence[exited_rows] = evidence[exiting_indices]
                rows, totals, evidence = (
                    rows[active_indices],
                    totals.take(active_indices, 0),
                    evidence.take(active_indices, 0),
                )

        if len(rows):
            magnitudes = (
                summable.total_sizes(take_rows(features, rows)) if summable is not None else magnitudes[rows]
            )
            outcome.decisions[rows] = head.predict_classes(
                self._resolve_near_ties(features, rows, totals, magnitudes)
            )
            if details:
                outcome.stages[rows], outcome.evidence[rows] = self.sequence.n_stages, evidence
        return outcome

    @cached_property
    def _summable(self) -> Summable | None:
        return self.sequence if isinstance(self.sequence, Summable) else None

    @cached_property
    def _planned_blocks(self) -> tuple[Plan, list[BlockSum]]:
        return self.plan, _build_block_sums(self.sequence, self.plan)

    @cached_property
    def _exact_blocks(self) -> tuple[Plan, list[BlockSum]]:
        plan = Plan.exact(self.sequence)
        return plan, _build_block_sums(self.sequence, plan)

    def _project_scores(self, totals: Array) -> Array:
        return self.sequence.head.project_scores(totals[None], _FIRST_OUTPUT)[0][0]

    def _resolve_near_ties(self, features: Array, rows: Array, totals: Array, magnitudes: Array) -> Array:
        """Return the margins of fully evaluated `rows`, given their `totals`.

        Rows whose label could change with rounding are summed again in the model's order.
        """
        sequence, head = self.sequence, self.sequence.head
        margins = head.compute_margins((totals + head.base).astype(head.precision))
        if head.classes is None:
            return margins
        magnitude = compute_margin_magnitude(head, magnitudes)
        rounding_tolerance = ((sequence.n_stages + 4) * np.finfo(head.precision).eps * magnitude)[:, None]
        decisions = head.predict_classes(margins)
        is_predicted = decisions[:, None] == np.arange(head.n_classes - head.n_outputs, head.n_classes)
        with np.errstate(invalid="ignore"):
            worst_case = (margins + np.where(is_predicted, -rounding_tolerance, rounding_tolerance)).astype(
                head.precision
            )
            near_ties = np.flatnonzero(
                (head.predict_classes(worst_case) != decisions) | ~np.isfinite(worst_case).all(axis=1)
            )
        if len(near_ties):
            margins[near_ties] = compute_ordered_margins(sequence, features[rows[near_ties]])
        return margins


def _build_block_sums(sequence: StageSequence, plan: Plan) -> list[BlockSum]:
    """Return a function per block, whose first sum is unweighted and whose last uses the plan's weights."""
    weights = np.ones((1, sequence.n_stages))
    if isinstance(plan.update, WeightedSum):
        weights = np.vstack([weights, plan.weights])
    block_slices = map(plan.get_block_slice, range(len(plan.checkpoints)))
    blocks = [(plan.order[block_slice], weights[:, block_slice].copy()) for block_slice in block_slices]
    if isinstance(sequence, Summable):
        return [sequence.block_sum(*block) for block in blocks]
    first = sequence.first_output
    return [partial(sum_stage_scores, sequence, stages, first[stages], weights) for stages, weights in blocks]
