"""Finds adapters through their entry points. The built-in adapters are registered like any plugin."""

import inspect
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ede_core.adapter_options import apply_adapter_options, select_adapter_options
from ede_core.errors import ModelError
from ede_core.names import format_list
from ede_core.protocol import Adapter, Reading


@dataclass(frozen=True)
class InstalledAdapter:
    """An entry point: its adapter, or why it could not be loaded."""

    name: str
    distribution: str
    adapter: Adapter | None
    problem: str | None = None


@cache
def list_installed_adapters() -> tuple[InstalledAdapter, ...]:
    adapters = []
    for entry in sorted(entry_points(group="ede.adapters"), key=lambda entry: entry.name):
        distribution = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "unknown"
        try:
            adapter = entry.load()()
            if not isinstance(adapter, Adapter):
                raise TypeError(f"{entry.value} lacks part of the Adapter protocol")
        except (Exception, SystemExit) as error:  # a broken plugin must not stop the others
            adapters.append(InstalledAdapter(entry.name, distribution, None, _format_error(error)))
        else:
            adapters.append(InstalledAdapter(entry.name, distribution, adapter))
    return tuple(adapters)


def find_adapter(model: object) -> Adapter:
    """Return the first adapter, by name, that recognises a fitted model or a `Path`."""
    working_names, problems = [], []
    for entry in list_installed_adapters():
        if entry.adapter is None:
            problems.append(f" The {entry.name} adapter could not be loaded ({entry.problem}).")
            continue
        try:
            if entry.adapter.recognises(model):
                return entry.adapter
            working_names.append(entry.name)
        except Exception as error:
            problems.append(f" The {entry.name} adapter failed ({_format_error(error)}).")
    description = (
        str(model) if isinstance(model, Path) else f"{type(model).__module__}.{type(model).__qualname__}"
    )
    if isinstance(model, dict) and model:
        description = f"a dict of {format_list([*model])}"
    raise ModelError(
        f"{description} is not a model that an installed adapter reads ({', '.join(working_names)}). "
        f"Give a fitted ensemble or a file that its framework saved.{''.join(problems)}"
    )


def get_adapter_options(adapter: Adapter) -> list[str]:
    parameters = inspect.signature(adapter.read).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def read_model(model: object, **options: Any) -> Reading:
    """Read a model with the adapter that recognises it. An adapter may call this for a nested model."""
    adapter = find_adapter(model)
    with apply_adapter_options(options):
        return adapter.read(model, **select_adapter_options(get_adapter_options(adapter)))


def _format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
