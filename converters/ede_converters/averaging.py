"""The weighted mean of several models, which may come from different frameworks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ede_core.composite_builder import average_models
from ede_core.errors import InputError, ModelError
from ede_core.protocol import Reading


@dataclass(frozen=True)
class AveragedReading(Reading):
    """No framework computes the mean, so each of `members` is verified against its own instead."""

    members: tuple[Reading, ...] = ()


def validate_weights(weights: Any, model_count: int) -> list[float]:
    """Return one weight per model; all equal if `weights` is `None`."""
    if not model_count:
        raise InputError("the list of models is empty. Pass one or more fitted models or paths.")
    if weights is None:
        return [1.0] * model_count
    try:
        values = np.asarray(weights, np.float64)
    except TypeError, ValueError:
        raise InputError(f"weights must be numbers, not {weights!r:.100}.") from None
    if values.shape != (model_count,):
        raise InputError(
            f"weights needs one number for each of the {model_count} models, not {weights!r:.100}."
        )
    if not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise InputError(f"weights must be finite, non-negative and not all 0, not {weights!r:.100}.")
    return values.tolist()


def average_readings(readings: Sequence[Reading], weights: Sequence[float]) -> AveragedReading:
    for index, reading in enumerate(readings):
        head = reading.sequence.head
        if head.is_anomaly_detector or head.is_regressor or not head.has_probabilities:
            raise ModelError(
                f"model {index} ({reading.source}) has no probabilities to average. Use classifiers with "
                "predict_proba, such as CalibratedClassifierCV, or use regressors."
            )
    sources = "; ".join(dict.fromkeys(reading.source for reading in readings))
    return AveragedReading(
        average_models([reading.sequence for reading in readings], weights),
        f"{'mean' if len(set(weights)) == 1 else 'weighted mean'} of {len(readings)} models ({sources})",
        tuple(dict.fromkeys(note for reading in readings for note in reading.notes)),
        members=tuple(readings),
    )
