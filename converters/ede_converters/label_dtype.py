"""Preserves the dtype in which a framework returns class labels."""

from dataclasses import replace
from typing import Any

import numpy as np

from ede_core.head import Head


def copy_label_dtype(head: Head, model: Any) -> Head:
    """Return `head` with the dtype of `model.classes_`, if that holds its classes in another dtype."""
    labels = getattr(model, "classes_", None) if head.classes else None
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "ObiufmM":
        return head
    values = labels.view(np.int64) if labels.dtype.kind in "mM" else labels
    if tuple(values.tolist()) != head.classes or labels.dtype == head.create_label_array().dtype:
        return head
    return replace(head, label_dtype=labels.dtype.name)
