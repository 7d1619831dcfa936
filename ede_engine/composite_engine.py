"""The engine for a composite that has a member whose stages are not trees."""

from collections.abc import Sequence

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.encoding import ColumnValues
from ede_core.plan import Plan
from ede_core.steps import apply_steps
from ede_engine.stage_engine import Decisions, Engine, Quantity


class CompositeEngine(Engine):
    """Runs the plan on the composite's additive approximation, and each member on its own engine."""

    sequence: Composite

    def __init__(self, sequence: Composite, plan: Plan, member_engines: Sequence[Engine]) -> None:
        super().__init__(sequence, plan)
        self._member_engines = member_engines

    def compute(self, quantity: Quantity, columns: ColumnValues) -> Array:
        composite = self.sequence
        if quantity != "decision_values" or composite.decision_slots is None:
            return super().compute(quantity, columns)
        member_margins = self._compute_member_margins(super().compute("features", columns))
        return apply_steps(composite.steps, np.hstack(member_margins))[:, composite.decision_slots]

    def compute_margins(self, features: Array) -> Array:
        return self.sequence.combine_margins(self._compute_member_margins(features))

    def _compute_member_margins(self, features: Array) -> list[Array]:
        return [
            engine.compute_margins(self.sequence.select_member_features(features, index))
            for index, engine in enumerate(self._member_engines)
        ]

    def predict_classes(self, features: Array, *, exact: bool = False, details: bool = False) -> Decisions:
        if details or (self.plan.can_exit and not exact):
            return super().predict_classes(features, exact=exact, details=details)
        decisions = self.sequence.head.predict_classes(self.compute_margins(features))
        return Decisions.without_details(decisions)

    def _resolve_near_ties(self, features: Array, rows: Array, totals: Array, magnitudes: Array) -> Array:
        """The totals only approximate the margins, so every row that did not exit is computed exactly."""
        return self.compute_margins(features[rows])
