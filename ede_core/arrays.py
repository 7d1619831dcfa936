"""Array type aliases, array validation, and the floating-point operations that thresholds need."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ede_core.errors import require

Array = NDArray[Any]
Precision = Literal["float32", "float64"]
PRECISIONS = ("float32", "float64")
Label = str | int | float | bool

type KernelInt = int | np.int64
"""An integer in a kernel. `np.int64(...)` stops numba from specialising a callee on a literal."""


def require_array(name: str, array: Array, dtype: DTypeLike, *shape: int | None) -> None:
    """Raise `ModelError` unless `array` has this dtype and shape. `None` in `shape` matches any length."""
    require(
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.ndim == len(shape)
        and all(expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)),
        f"{name} must be a {np.dtype(dtype)} array of shape {shape}".replace("None", "any"),
    )


def require_in_range(name: str, values: ArrayLike, low: int, high: int) -> None:
    """Raise `ModelError`, naming the first offending entry, unless `low <= values <= high`."""
    flat = np.ravel(values)
    if flat.size and not (low <= flat.min() and flat.max() <= high):
        index = int(((flat < low) | (flat > high)).argmax())
        require(False, f"{name}[{index}] is {flat[index]}; expected {low} to {high}")


def require_offsets(name: str, offsets: Array, total: int) -> None:
    """Raise `ModelError` unless `offsets` divides `total` items into consecutive ranges."""
    require(
        len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == total and (offsets[1:] >= offsets[:-1]).all(),
        f"{name} must be non-decreasing from 0 to {total}",
    )


def round_down(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Round towards negative infinity, which preserves `x <= value` for every `x` of `dtype`."""
    exact = np.asarray(values, np.float64)
    with np.errstate(over="ignore"):
        nearest = exact.astype(dtype)
        return np.where(nearest > exact, np.nextafter(nearest, nearest.dtype.type(-np.inf)), nearest)


def bisect_float_threshold(predicate: Callable[[Array], Array], precision: Precision) -> float:
    """Find the largest float at which a monotone `predicate` is false; infinite if it is constant.

    Frameworks compare a rounded probability, so the margin at which a label changes has no closed form.
    """
    integer_type = np.int32 if precision == "float32" else np.int64

    def rank_to_float(rank: int) -> Array:
        return np.copysign(np.array([abs(rank)], integer_type).view(precision), rank).astype(precision)

    high = int(np.array(np.finfo(precision).max, precision).view(integer_type)) + 1
    low = -high
    with np.errstate(all="ignore"):
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if predicate(rank_to_float(middle))[0] else (middle, high)
    return float(rank_to_float(low)[0])
