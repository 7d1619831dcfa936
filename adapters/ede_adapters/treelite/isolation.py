"""Reads a Treelite isolation forest with scikit-learn's labels and scores, in place of gtil's score.

The user supplies the offset, because Treelite 5.0 stores -0.5 whatever the forest's `contamination`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ede_adapters._anomaly import build_isolation_forest
from ede_adapters.treelite.checkpoint import Checkpoint
from ede_core import Answers, InputError, Reading, Trees, format_list


def convert_to_outlier_detector(reading: Reading, trees: Trees, model: Checkpoint, offset: float) -> Reading:
    if not isinstance(offset, Real) or not -1 <= offset <= 0:
        raise InputError(f"outlier_offset must be a number from -1 to 0, not {format_list([offset])}.")
    head = trees.head
    is_isolation_forest = model.postprocessor == "exponential_standard_ratio" and head.n_outputs == 1
    if not is_isolation_forest or model.base_scores.any():
        raise InputError("outlier_offset applies only to an isolation forest. Leave it out.")
    depths = replace(trees, head=replace(head, divisor=head.divisor * model.ratio_c, steps=()))
    oracle = None if reading.oracle is None else partial(_predict_outliers, reading.oracle, offset)
    return replace(reading, sequence=build_isolation_forest(depths, offset), oracle=oracle)


def _predict_outliers(predict_scores: Callable[[Any], Answers], offset: float, X: Any) -> Answers:
    decisions = -predict_scores(X).predictions - offset
    return Answers(np.where(decisions < 0, -1, 1), decisions)
