"""Matches a model's columns to a table's by name, and formats names for error messages."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ede_core.errors import InputError

_WORD_SEPARATOR = re.compile(r"_|(?<=[^\W_])[-.](?=\w)")
_MAX_ITEM_LENGTH = 80


def normalize_name(name: str) -> str:
    """Remove what editors, R and LightGBM may change: letter case, outer spaces and word separators."""
    return _WORD_SEPARATOR.sub(" ", name).strip().casefold()


def match_columns(model_names: Sequence[str], table_names: Sequence[str]) -> list[int]:
    """Return the index in `table_names` of each model name.

    An exact match takes precedence. A match after normalisation must be unique.
    """
    exact, underscored, normalized = defaultdict(list), defaultdict(list), defaultdict(list)
    model_name_set = set(model_names)
    for index, name in enumerate(table_names):
        exact[name].append(index)
        if name not in model_name_set:
            underscored[name.replace(" ", "_")].append(index)  # as LightGBM stores it
            normalized[normalize_name(name)].append(index)

    matches = [exact[name] or underscored[name] or normalized[normalize_name(name)] for name in model_names]
    if absent := [name for name, indices in zip(model_names, matches, strict=True) if not indices]:
        noun, pronoun = ("a column", "it") if len(absent) == 1 else ("columns", "them")
        raise InputError(
            f"the model needs {noun} named {format_list(absent)}, "
            f"but the table has {format_list(table_names)}. Add or rename {pronoun}."
        )
    name_of_index: dict[int, str] = {}
    for name, indices in zip(model_names, matches, strict=True):
        if len(indices) > 1:
            candidates = format_list([table_names[index] for index in indices])
            raise InputError(f"columns {candidates} could each be the model's {name!r}. Keep one.")
        if (other_name := name_of_index.setdefault(indices[0], name)) != name:
            raise InputError(
                f"column {table_names[indices[0]]!r} could be the model's {other_name!r} or {name!r}. "
                "Name it exactly."
            )
    return list(name_of_index)


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """Format at most `max_count` items, each truncated, for an error message."""
    texts = [repr(item) for item in items[:max_count]]
    joined = (
        ", ".join(t if len(t) <= _MAX_ITEM_LENGTH else f"{t[:_MAX_ITEM_LENGTH]}..." for t in texts) or "none"
    )
    return joined if len(items) <= max_count else f"{joined} and {len(items) - max_count} more"
