"""Canonical text for categories that JSON cannot hold: dates, timestamps, periods and intervals.

A column stores such levels as text, and its `level_type` says how input values are normalized to that text.
pandas types are recognized by name, so that pandas is never imported.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, Literal

import numpy as np

from ede_core.arrays import Label
from ede_core.errors import ModelError

LevelType = Literal["plain", "date", "datetime", "period", "interval", "hashed"]

INTERVAL_PATTERN = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")


def get_level_type(value: object) -> LevelType:
    if isinstance(value, datetime | np.datetime64):
        return "datetime"
    if isinstance(value, date):
        return "date"
    name = type(value).__name__
    return "period" if name == "Period" else "interval" if name == "Interval" else "plain"


def convert_levels(categories: Iterable[Any], column_name: object) -> tuple[tuple[Label, ...], LevelType]:
    """Return the `levels` and `level_type` of a column with these non-missing training categories."""
    values = list(categories)
    level_types: set[LevelType] = set(map(get_level_type, values))
    if len(level_types) == 1 and (level_type := level_types.pop()) != "plain":
        return tuple(format_level(value, level_type) for value in values), level_type
    levels = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
    for value, level in zip(values, levels, strict=True):
        if not isinstance(level, Label) or isinstance(value, np.datetime64 | np.timedelta64):
            raise ModelError(
                f"column {column_name!r} has the category {value!r}. Categories must be text, numbers and "
                "booleans, or all dates, periods or intervals. Convert the column to text and fit again."
            )
    return levels, "plain"


def format_level(value: Any, level_type: LevelType) -> str:
    """Return the canonical text of `value`, which may itself be text. Raise `ValueError` for another type."""
    if level_type in ("date", "datetime") and isinstance(value, str | date | np.datetime64):
        return _format_timestamp(value)
    if level_type == "period" and (isinstance(value, str) or get_level_type(value) == "period"):
        return str(value).strip()
    is_interval = level_type == "interval" and (isinstance(value, str) or get_level_type(value) == "interval")
    if is_interval and (match := INTERVAL_PATTERN.fullmatch(str(value).strip())):
        return f"{match[1]}{_format_bound(match[2])}, {_format_bound(match[3])}{match[4]}"
    raise ValueError(f"{value!r} is not of type {level_type}")


def _format_bound(text: str) -> str:
    with suppress(ValueError):
        return str(int(text))
    with suppress(ValueError):
        number = float(text)
        return str(int(number)) if number.is_integer() else repr(number)
    return _format_timestamp(text)


def _format_timestamp(value: str | date | np.datetime64) -> str:
    """Return ISO 8601 text without trailing zero fields. An aware timestamp is in UTC, and ends in "Z"."""
    text = value.isoformat() if isinstance(value, date) else str(value).strip()
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] in ("Y", "M"):
        text = str(value.astype("datetime64[D]"))
    timestamp = datetime.fromisoformat(text)
    # `datetime` truncates to microseconds, so the fraction is copied from the text.
    fraction = match[0].rstrip("0").rstrip(".") if (match := re.search(r"\.\d+", text)) else ""
    if timestamp.tzinfo is not None:
        return f"{timestamp.astimezone(UTC).replace(tzinfo=None).isoformat(timespec='seconds')}{fraction}Z"
    return (timestamp.isoformat(timespec="seconds") + fraction).removesuffix("T00:00:00")
