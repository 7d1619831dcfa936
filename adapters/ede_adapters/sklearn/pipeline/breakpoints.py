"""Replaces a monotone function by a step function that gives every later comparison the same result.

A breakpoint `b` separates the values `x <= b` from the values `x > b`. Trees depend on a feature only
through its breakpoints, so these are mapped back through each operation by bisection over the floats, with
the framework's own function as the oracle. The result is exact regardless of its rounding.
"""

from collections.abc import Callable

import numpy as np

from ede_adapters.sklearn.pipeline.operations import PRECISIONS, Arithmetic, Monotone
from ede_core import Array, Piecewise

# Rounding can make a function non-monotone near a breakpoint, so this many floats on each side are checked.
SCAN_RADIUS = 32
_BATCH_SIZE = 4096


def isolate_values(values: Array) -> Array:
    """Return the breakpoints that separate each of `values` from both of its neighbours."""
    return np.union1d(np.nextafter(values, -np.inf), values)


def build_piecewise(*tables: tuple[Array, Array]) -> Piecewise:
    """Build a step from one (edges, values) table, or from one for each of `PRECISIONS`.

    Edges around an empty interval, or between equal values, are dropped.
    """
    arrays: list[Array] = []
    for edges, values in reversed(tables):
        edges, indices = np.unique(edges, return_index=True)
        values = np.append(values[indices], values[-2:]).astype(np.float64)
        below, above = values[:-2], values[1:-1]
        differs = (below != above) & ~(np.isnan(below) & np.isnan(above))
        arrays += [edges[differs].astype(np.float64), values[np.append(differs, [True, True])]]
    return Piecewise((0,), *arrays)


def build_exact_match(keys: Array, values: Array) -> Piecewise:
    """Build a step that maps each of `keys` to its value. `values` ends with those for other keys and NaN."""
    edges = isolate_values(keys)
    value_by_key = dict(zip(keys.tolist(), values.tolist(), strict=False))
    results = [value_by_key.get(edge, values[-2]) for edge in edges.tolist()]
    return build_piecewise((edges, np.append(results, values[-2:])))


def tabulate_function(function: Monotone, breakpoints: list[Array]) -> Piecewise:
    """Build a step function on the same side of `breakpoints` as `function`, for each of `PRECISIONS`."""
    tables = []
    for dtype, targets in zip(PRECISIONS, breakpoints, strict=True):
        edges = find_preimages(function.evaluate, targets, dtype, function.domain, SCAN_RADIUS)
        with np.errstate(all="ignore"):
            values = function.evaluate(np.append(edges, np.inf).astype(dtype))
        tables.append((edges, np.append(values, np.nan)))
    return build_piecewise(*tables)


def invert_arithmetic(op: Arithmetic, breakpoints: Array, dtype: type) -> Array:
    """Return the breakpoints on the input of `op` that correspond to `breakpoints` on its output."""
    if op.operation == "fill":
        return breakpoints
    if op.operation == "blank":
        operand: Array = np.array([op.operand], dtype if op.rounds_operand else np.float64)
        return np.union1d(breakpoints, isolate_values(operand.astype(np.float64)))
    return find_preimages(op.evaluate, breakpoints, dtype)


def find_preimages(
    function: Callable[[Array], Array],
    breakpoints: Array,
    dtype: type,
    domain: tuple[float, float] = (-np.inf, np.inf),
    scan_radius: int = 0,
) -> Array:
    """Return the sorted `dtype` floats after which `function(x) <= b` changes for some breakpoint b.

    The limits of `domain` and of the finite floats, in both input and output, are always separated.
    """
    largest = float(np.finfo(dtype).max)
    first, last = _to_ranks(np.clip(domain, -largest, largest).astype(dtype)).tolist()
    targets = np.union1d(breakpoints, [-np.inf, largest])
    ranks = [np.array([first - 1, last])]
    with np.errstate(all="ignore"):
        for batch in np.array_split(targets, len(targets) // _BATCH_SIZE + 1):
            ranks.append(_bisect_crossings(function, batch, dtype, first, last, scan_radius))
    return _to_floats(np.unique(np.concatenate(ranks)), dtype).astype(np.float64)


def _bisect_crossings(
    function: Callable[[Array], Array], targets: Array, dtype: type, first: int, last: int, scan_radius: int
) -> Array:
    """Return the ranks in [`first`, `last`) after which `function(x) <= target` changes."""

    def evaluate(ranks: Array) -> Array:
        return function(_to_floats(ranks.ravel(), dtype)).reshape(ranks.shape)

    at_first, at_last = evaluate(np.array([[first], [last]])) <= targets
    targets, at_first = targets[at_first != at_last], at_first[at_first != at_last]
    if not len(targets):
        return np.empty(0, np.int64)
    low, high = np.full(len(targets), first), np.full(len(targets), last)
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_before = (evaluate(middle) <= targets) == at_first
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    window = (low[:, None] + np.arange(-scan_radius, scan_radius + 2)).clip(first, last)
    is_below = evaluate(window) <= targets[:, None]
    return window[:, :-1][is_below[:, :-1] != is_below[:, 1:]]


def _to_ranks(values: Array) -> Array:
    """Map floats to int64 so that adjacent floats have adjacent ranks, and zero has rank 0."""
    magnitudes = np.abs(values).view(f"i{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -magnitudes, magnitudes)


def _to_floats(ranks: Array, dtype: type) -> Array:
    magnitudes: Array = np.abs(ranks).astype(f"i{np.dtype(dtype).itemsize}").view(dtype)
    return np.where(ranks < 0, -magnitudes, magnitudes)
