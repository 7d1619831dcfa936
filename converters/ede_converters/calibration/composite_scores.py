"""Decision scores that let a stopper fit a composite classifier as if it were additive.

A composite's margins may be probabilities, votes or an isotonic step function, none of which is linear in
its stages. Its decision boundary, though, is nearly linear in its members' scores. So a multinomial logistic
regression of its exact decisions on those scores gives a target that stages can estimate. The guarantee does
not depend on this fit: plans are tested against the exact decisions.
"""

from functools import cached_property

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.plan import Plan, find_leading_classes
from ede_engine import Engine, build_engine

L2_PENALTY, MAX_ITERATIONS = 1e-6, 150
MAX_FIT_VALUES = 400_000


class CompositeScorer:
    def __init__(self, composite: Composite) -> None:
        self._composite = composite

    @cached_property
    def _engines(self) -> list[Engine]:
        return [
            build_engine(member.sequence, Plan.exact(member.sequence)) for member in self._composite.members
        ]

    def compute_scores(self, features: Array) -> Array:
        """Return (rows, scores) in the units of the members' margins. Each row's exact class leads."""
        composite, head = self._composite, self._composite.head
        margins = [
            engine.compute_margins(composite.select_member_features(features, index))
            for index, engine in enumerate(self._engines)
        ]
        decisions = head.predict_classes(composite.combine_margins(margins))
        columns, column_classes, weights = [], [], []
        for member, member_margins in zip(composite.members, margins, strict=True):
            member_head = member.sequence.head
            projected = member_head.project_scores(
                member_margins[None].astype(np.float64), np.zeros(1, np.int32)
            )[0][0]
            columns.append(projected * member_head.divisor)
            first_class = 1 if head.n_scores == 1 else member.first_output
            column_classes += (
                (first_class + np.arange(projected.shape[1])).clip(max=head.n_classes - 1).tolist()
            )
            weights += [member.weight] * projected.shape[1]
        scores = _fit_logits(
            np.hstack(columns), np.array(column_classes), np.array(weights), decisions, head.n_classes
        )
        # Where the linear boundary is wrong, swap the two classes, so that the error counts as noise.
        rows, leaders = np.arange(len(scores)), find_leading_classes(scores)[0]
        scores[rows, decisions], scores[rows, leaders] = scores[rows, leaders], scores[rows, decisions]
        return scores[:, 1:] - scores[:, :1] if head.n_scores == 1 else scores


def _fit_logits(
    columns: Array, column_classes: Array, weights: Array, decisions: Array, class_count: int
) -> Array:
    """Return (rows, classes) logits: for each class, an intercept plus a weighted sum of its own `columns`.

    They are scaled to the spread of the sums under the members' nominal `weights`.
    """
    from scipy.optimize import minimize
    from scipy.sparse import csr_array
    from scipy.special import log_softmax

    # A few extreme values of a linear member must not set the scale.
    columns = np.nan_to_num(columns).clip(*np.nanquantile(columns, [0.001, 0.999], axis=0, method="nearest"))
    columns -= columns.mean(axis=0)
    standardized = columns / np.maximum(columns.std(axis=0), 1e-300)
    column_count = len(column_classes)
    to_classes = csr_array(
        (np.ones(column_count), (np.arange(column_count), column_classes)), (column_count, class_count)
    )
    sampled = slice(None, None, 1 + len(columns) // max(MAX_FIT_VALUES // column_count, 100 * class_count))
    inputs, targets = standardized[sampled], decisions[sampled]

    def compute_logits(parameters: Array, values: Array) -> Array:
        return (values * parameters[:column_count]) @ to_classes + parameters[column_count:]

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        log_probabilities, rows = (
            log_softmax(compute_logits(parameters, inputs), axis=1),
            np.arange(len(inputs)),
        )
        errors = np.exp(log_probabilities)
        errors[rows, targets] -= 1
        gradient = np.append((errors[:, column_classes] * inputs).mean(axis=0), errors.mean(axis=0))
        loss = L2_PENALTY * parameters @ parameters - log_probabilities[rows, targets].mean()
        return loss, gradient + 2 * L2_PENALTY * parameters

    initial = np.zeros(column_count + class_count)
    fitted = minimize(
        compute_loss, initial, jac=True, method="L-BFGS-B", options={"maxiter": MAX_ITERATIONS}
    ).x
    logits = compute_logits(fitted, standardized)
    spread, nominal_spread = (
        values.std(axis=0).sum() for values in (logits, (columns * weights) @ to_classes)
    )
    return logits * (nominal_spread / spread if spread and nominal_spread else 1.0)
