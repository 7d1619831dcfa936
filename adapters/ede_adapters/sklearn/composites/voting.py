"""Readers for `VotingClassifier` and `VotingRegressor`."""

from typing import Any

import numpy as np

from ede_adapters.sklearn.composites.members import add_members, build_composite_reading, get_common_precision
from ede_adapters.sklearn.estimators import get_classes
from ede_core import CompositeBuilder, Head, Reading, require


def read_voting(model: Any) -> Reading:
    builder, classes, given_weights = CompositeBuilder(), get_classes(model), model._weights_not_none
    weights = [1.0] * len(model.estimators_) if given_weights is None else list(map(float, given_weights))
    total = sum(weights)
    require(0 < total < np.inf, f"the voting weights must have a positive sum, not {total}.")
    members = add_members(builder, model, model.estimators_, [weight / total for weight in weights])
    if classes is not None and model.voting == "hard":
        # The margins are the undivided votes, because a division could turn a rounding difference into a tie.
        votes = builder.add_weighted_sum([member.add_votes(len(classes)) for member in members], weights)
        head = Head((0.0,) * len(classes), classes=classes, link_scale=1 / total)
        return build_composite_reading(model, builder.build(votes, head, "vote"), members)
    results = [member.add_probabilities() if classes else member.add_predictions() for member in members]
    precision = get_common_precision(members) if given_weights is None else "float64"
    mean = builder.apply("copy", builder.add_mean(results, weights), precision=precision)
    head = Head((0.0,) * len(mean), classes=classes, precision=precision)
    return build_composite_reading(model, builder.build(mean, head), members)


READERS = dict.fromkeys(("VotingClassifier", "VotingRegressor"), read_voting)
