"""Matches the columns of an input container to the columns of a schema."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ede_core.errors import InputError
from ede_core.names import match_columns
from ede_core.schema import Schema
from ede_runtime.inputs.column_encoder import ColumnEncoder, create_column_encoder
from ede_runtime.inputs.identity_cache import cache_by_identity


@cache_by_identity
def _get_encoder_cache(schema: Schema) -> dict[bool, list[ColumnEncoder]]:
    return {}


def get_column_encoders(schema: Schema, *, distinguishes_nulls: bool) -> list[ColumnEncoder]:
    """Return an encoder for each column. They are cached for the lifetime of `schema`."""
    cached = _get_encoder_cache(schema)
    if distinguishes_nulls not in cached:
        cached[distinguishes_nulls] = [
            create_column_encoder(
                column, schema.describe_column(index), distinguishes_nulls=distinguishes_nulls
            )
            for index, column in enumerate(schema.columns)
        ]
    return cached[distinguishes_nulls]


def locate_columns(schema: Schema, names: Sequence[Any]) -> Sequence[int] | None:
    """Return the index in `names` of each model column; `None` if `names` is exactly those, in order."""
    if schema.names is not None and tuple(names) == schema.names:
        return None
    # pandas numbers the columns of a frame that was created without names.
    if schema.names is None or (
        list(names) == [*range(len(names))] and set(schema.names).isdisjoint(map(str, names))
    ):
        return locate_array_columns(schema, len(names))
    if set(map(type, names)) != {str}:
        names = [_format_name(name, schema.names) for name in names]
    return _match_names(schema.names, tuple(names))


def _format_name(name: Any, model_names: tuple[str, ...]) -> str:
    # XGBoost joins the levels of a pandas MultiIndex with spaces, but uses `str` for a flat index of tuples.
    if isinstance(name, tuple) and (joined := " ".join(map(str, name))) in model_names:
        return joined
    return str(name)


@lru_cache(maxsize=16)
def _match_names(model_names: tuple[str, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(match_columns(model_names, names))


def locate_array_columns(schema: Schema, column_count: int) -> Sequence[int] | None:
    """Like `locate_columns`, for `column_count` columns that have no names."""
    if column_count == len(schema.columns):
        return None
    if schema.names and column_count and column_count == len(schema.training_names):
        return _match_names(schema.names, schema.training_names)
    raise InputError(
        f"the model takes {len(schema.training_names or schema.columns)} columns, but the rows have "
        f"{column_count}. Pass the columns that it was trained on, in the same order."
    )
