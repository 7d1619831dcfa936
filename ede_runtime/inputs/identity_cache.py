"""Memoization by object identity, for immutable arguments that are slow to hash."""

import weakref
from collections.abc import Callable
from functools import wraps


def cache_by_identity[Key, Value](function: Callable[[Key], Value]) -> Callable[[Key], Value]:
    """Cache each result until its argument is garbage collected. A result must not refer to its argument."""
    results: dict[int, Value] = {}

    @wraps(function)
    def get_result(key: Key) -> Value:
        if (result := results.get(id(key))) is None:
            result = results[id(key)] = function(key)
            weakref.finalize(key, results.pop, id(key), None)
        return result

    return get_result
