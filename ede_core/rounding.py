"""The magnitude that scales every bound on the rounding error of a margin."""

import numpy as np

from ede_core.arrays import Array
from ede_core.head import Head


def compute_margin_magnitude[T: (float, Array)](head: Head, abs_score_sum: T) -> T:
    """Bound the absolute value of a margin and of its partial sums, in any order of summation.

    abs_score_sum: a bound on the sum of the absolute stage scores of one output; a number, or one per row.
    """
    return (abs_score_sum + max(map(abs, head.base))) / head.divisor + float(np.abs(head.offset or 0).max())
