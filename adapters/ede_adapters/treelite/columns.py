"""Builds the columns of a Treelite model, with the category levels that Treelite stores since version 5."""

from itertools import pairwise

import numpy as np

from ede_adapters.treelite.checkpoint import Checkpoint
from ede_core import Array, Column, ModelError, require

_NUMERIC, _INTEGER, _STRING = range(3)


def read_columns(model: Checkpoint) -> tuple[Column, ...]:
    fields, empty = model.category_fields, np.zeros(0, np.uint8)
    kinds = fields.get("cat_kind", empty)
    if not len(kinds):
        return (Column(),) * model.feature_count
    require(len(kinds) == model.feature_count and kinds.max() <= _STRING, "cat_kind is invalid")
    levels = {}
    if _INTEGER in kinds:
        integers = fields.get("int_cat_values", empty).tolist()
        levels[_INTEGER] = _split_at_offsets(integers, fields.get("int_cat_feature_segments", empty))
    if _STRING in kinds:
        content = fields.get("str_cat_values", empty).tobytes()
        try:
            strings = [
                part.decode() for part in _split_at_offsets(content, fields.get("str_cat_offsets", empty))
            ]
        except UnicodeDecodeError:
            raise ModelError("str_cat_values is not UTF-8") from None
        levels[_STRING] = _split_at_offsets(strings, fields.get("str_cat_feature_segments", empty))
    require(all(len(lists) == len(kinds) for lists in levels.values()), "a column has no category segment")
    return tuple(
        Column() if kind == _NUMERIC else Column(levels=tuple(levels[kind][index]), unseen="error")
        for index, kind in enumerate(kinds.tolist())
    )


def _split_at_offsets[Values: (list, bytes)](values: Values, offsets: Array) -> list[Values]:
    bounds = offsets.tolist()
    require(
        bounds[:1] == [0] and bounds[-1] == len(values) and bounds == sorted(bounds),
        "its category levels have invalid offsets",
    )
    return [values[start:stop] for start, stop in pairwise(bounds)]
