"""`ede adapters`: lists the installed adapters and their availability."""

from dataclasses import dataclass
from importlib.util import find_spec

from ede_cli.reporting.terminal import format_table, print_json, print_stdout
from ede_core.registry import InstalledAdapter, get_adapter_options, list_installed_adapters


@dataclass(frozen=True)
class _AdapterStatus:
    name: str
    distribution: str
    available: bool
    problem: str | None
    absent_modules: list[str]
    options: list[str]

    def __str__(self) -> str:
        if not self.available:
            return f"unavailable: {self.problem}"
        if self.absent_modules:
            return (
                f"limited to files that it parses itself: {', '.join(self.absent_modules)} is not installed"
            )
        return "ready"


def _get_adapter_status(entry: InstalledAdapter) -> _AdapterStatus:
    if entry.adapter is None:
        return _AdapterStatus(entry.name, entry.distribution, False, entry.problem, [], [])
    absent = [name for name in entry.adapter.requires if find_spec(name.partition(".")[0]) is None]
    return _AdapterStatus(
        entry.name, entry.distribution, True, None, absent, get_adapter_options(entry.adapter)
    )


def list_adapters(as_json: bool) -> None:
    statuses = [_get_adapter_status(entry) for entry in list_installed_adapters()]
    if as_json:
        print_json(statuses)
    else:
        rows = [(status.name, status.distribution, str(status)) for status in statuses]
        print_stdout(format_table([("Adapter", "From", "Status"), *rows], left_column_count=3))
