"""The stopper protocol and its input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ede_core.arrays import Array
from ede_core.defaults import DEFAULT_SEED
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.trace import compute_full_scores

Progress = Callable[[str, int, int], None]
"""A callback that receives a step's name, its completed work units and its total work units."""


def ignore_progress(step: str, done: int, total: int) -> None:
    """The default `Progress` callback, which does nothing."""


@dataclass(frozen=True, eq=False)
class Calibration:
    """The rows on which a stopper fits its plans. They are distinct, and disjoint from the test rows.

    features: (rows, n_features), in the form that `sequence.stage_scores` takes.
    targets: (rows,) class indices: the true labels under the "accuracy" guarantee, otherwise the full
        model's decisions. A class may have no rows.
    weights: (rows,) the fraction of the traffic that each row represents. They sum to 1.
    guarantee: the guarantee that will select among the plans.
    allowance: (classes,) the expected flip rate of the selected plan, for stoppers that tune themselves.
        Zero for a class that must not flip.
    score_composite: set for a composite, whose stages only approximate its decision scores. It fits scores
        that agree with the exact decisions on the features given, so score all rows in one call.
    """

    sequence: StageSequence
    features: Array
    targets: Array
    weights: Array
    guarantee: str | None
    allowance: Array
    seed: int = DEFAULT_SEED
    progress: Progress = ignore_progress
    score_composite: Callable[[Array], Array] | None = None

    def compute_full_scores(self, features: Array) -> Array:
        """Return the (rows, scores) decision scores that a plan should estimate."""
        if self.score_composite is None:
            return compute_full_scores(self.sequence, features)
        return self.score_composite(features)


@runtime_checkable
class Stopper(Protocol):
    def plans(self, calibration: Calibration) -> Iterable[Plan]:
        """Return candidate plans, ordered from the safest to the fastest.

        A bound selects the last plan before the first that fails its test, so start with a very safe one.
        The "accuracy" guarantee matches plans across folds by index, so their number must not depend on
        the rows. Without a guarantee, the first plan is used.

        If the plans differ only in their bounds, a per-class guarantee selects each class's bounds
        independently. Set the attribute `tied = True` to prevent that.
        """
