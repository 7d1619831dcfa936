"""Report notes for a validation set that is too small to certify the tolerance."""

import math
from collections.abc import Sequence

from ede_core.arrays import Array, Label
from ede_core.binomial import compute_upper_bound, count_required_rows
from ede_core.names import format_list

# Fitting also needs rows, and the class frequencies of the next sample will differ slightly.
SAFETY_FACTOR = 1.15


def describe_shortfall(
    classes: Sequence[Label] | None, counts: Array, unit: str, tolerance: float, confidence: float
) -> list[str]:
    """Return notes that state what is missing, and the remedies.

    classes: the labels, or `None` for an overall bound.
    counts: (classes,) the number of trials in each class, or (1,) in total.
    unit: what a trial is, such as "row" or "group".
    """
    required_count, total_count = count_required_rows(tolerance, confidence), int(counts.sum())
    min_count = total_count if classes is None else int(counts.min())
    rows = f"{min_count:,} {unit}{'' if min_count == 1 else 's'}"
    if classes is None:
        notes = [f"The validation set has {rows} and needs {required_count:,}"]
    else:
        notes = [f"Class {classes[int(counts.argmin())]!r} has {rows} and needs {required_count:,}"]

    remedies = ["add rows that the model gives that class"]
    if min_count:
        additional_count = _round_up(total_count * (required_count * SAFETY_FACTOR / min_count - 1))
        remedies = [f"about {additional_count:,.0f} more unlabelled {unit.split()[-1]}s would do"]
        if (
            feasible_tolerance := _round_up(
                float(compute_upper_bound(0, int(min_count / SAFETY_FACTOR), confidence))
            )
        ) < 0.5:
            remedies.append(f"tolerance {feasible_tolerance:g}")
    if classes is not None and total_count > required_count:
        remedies.append("guarantee overall, which does not protect a rare class")
    notes[0] += f": {', or '.join(remedies)}."

    if classes is not None:
        undersized = [label for label, count in zip(classes, counts, strict=True) if count < required_count]
        subject = f"class {undersized[0]!r}" if len(undersized) == 1 else f"classes {format_list(undersized)}"
        notes.append(f"No early exit may take rows from {subject}, so little can be saved.")
    return notes


def _round_up(value: float) -> float:
    """Round `value` up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit
