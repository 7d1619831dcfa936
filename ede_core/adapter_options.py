"""Carries the user's adapter options to every model that is read, however deeply it is nested."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ede_core.errors import InputError
from ede_core.names import format_list


class _Scope(NamedTuple):
    """accepted: the option names of all adapters that have read a model in this scope."""

    options: Mapping[str, Any]
    accepted: set[str]


_SCOPES: ContextVar[tuple[_Scope, ...]] = ContextVar("adapter_options", default=())


@contextmanager
def apply_adapter_options(options: Mapping[str, Any]) -> Iterator[None]:
    """Offer `options` to each adapter that reads a model in the block. An unused one is an `InputError`."""
    scope = _Scope(options, set())
    token = _SCOPES.set((*_SCOPES.get(), scope))
    try:
        yield
    finally:
        _SCOPES.reset(token)
    if unknown := sorted(options.keys() - scope.accepted):
        raise InputError(
            f"{format_list(unknown)} does not apply to this model, whose options are: "
            f"{format_list(sorted(scope.accepted))}."
        )


def select_adapter_options(names: Sequence[str]) -> dict[str, Any]:
    """Return the offered options among an adapter's `names`. An inner block overrides an outer one."""
    selected: dict[str, Any] = {}
    for scope in _SCOPES.get():
        scope.accepted.update(names)
        selected |= {name: scope.options[name] for name in names if name in scope.options}
    return selected
