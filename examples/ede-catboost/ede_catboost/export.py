"""CatBoost's JSON export, which is what the adapter reads."""

from collections.abc import Iterable, Mapping
from typing import Any

from ede_core import ModelError

type Export = Mapping[str, Any]
"""The parsed export, or any object inside it."""


def require_known(description: str, names: Iterable[str], known_names: Iterable[str]) -> None:
    """Refuse names outside an allow-list, since a new field or type could change predictions."""
    if unknown_names := sorted(set(names) - set(known_names)):
        raise ModelError(
            f"CatBoost's {description} {unknown_names[0][:40]!r} is not supported. "
            "The README of ede-catboost lists what is."
        )
