"""The summary that `convert`, `demo` and `inspect` print."""

from dataclasses import asdict
from typing import Any

from ede_core.report import Report


def format_summary(report: Report, **extra_fields: object) -> str:
    """Format `report`, followed by one line for each of `extra_fields` that is not `None`."""
    lines = [f"{name.capitalize():<12}{text}" for name, text in extra_fields.items() if text is not None]
    return "\n".join([str(report), *lines])


def get_report_fields(report: Report) -> dict[str, Any]:
    return {**asdict(report), "saving": report.saving, "promise": report.promise}
