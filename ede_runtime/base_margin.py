"""Per-row offsets of the margin, such as the logarithm of an insurance policy's exposure."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.errors import InputError
from ede_core.protocol import StageSequence


def apply_base_margin(sequence: StageSequence, margins: Array, base_margin: Any) -> Array:
    """Add the user's offsets to (rows, outputs) `margins`. For XGBoost they replace the model's intercept."""
    if isinstance(sequence, Composite):
        raise InputError(
            "base_margin needs a model with one margin, and this one combines or calibrates those of its "
            "members. Convert the booster alone."
        )
    try:
        offsets = np.asarray(base_margin, np.float64)
    except TypeError, ValueError:
        raise InputError(f"base_margin must hold numbers, but is a {type(base_margin).__name__}.") from None
    expected_shape = margins.shape[:1] if margins.shape[1] == 1 else margins.shape
    if offsets.shape not in (expected_shape, margins.shape):
        raise InputError(
            f"base_margin has the shape {offsets.shape}; expected {expected_shape}, one per margin."
        )
    offsets = offsets.reshape(margins.shape)
    if len(rows := np.flatnonzero(np.isnan(offsets).any(axis=1))):
        raise InputError(f"base_margin is missing in row {rows[0]}. Give every row an offset, such as 0.")
    head = sequence.head
    intercept = np.array(head.base) if head.base_margin_replaces_base else 0.0
    with np.errstate(over="ignore"):
        return (margins.astype(np.float64) - intercept + offsets).astype(margins.dtype)
