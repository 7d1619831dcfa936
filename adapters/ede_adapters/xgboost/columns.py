"""Builds the schema of an XGBoost model, with the category levels that XGBoost stores since 3.1."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ede_adapters._boosters import UnsupportedModelError, check_column_count, find_column_index
from ede_adapters.xgboost.document import Document, Levels, as_integers
from ede_core import Column, InputError, Label, MissingRange, ModelError, Schema, format_list, require

# XGBoost's type codes for integer arrays.
_INTEGER_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), start=9))
_FIRST_UTF8_VERSION = (3, 3, 0)


def read_schema(
    document: Document, missing: float, given_levels: Mapping[Any, Any] | None, category_codes: bool
) -> Schema:
    """Build the schema. A categorical column without stored or given levels accepts only arrays of codes,
    unless `category_codes` says that tables hold codes too."""
    learner = document.learner
    column_count = learner.learner_model_param.num_feature
    check_column_count(column_count)
    tree_column_counts = [tree.tree_param.num_feature for tree in document.forest.trees]
    require(
        min(tree_column_counts) > 0 and max(tree_column_counts) == column_count,
        "its trees disagree with num_feature",
    )
    names, levels = learner.feature_names, _read_levels(document, column_count)
    require(
        {len(names), len(learner.feature_types)} <= {0, column_count},
        f"feature_names or feature_types does not have {column_count} entries",
    )
    unresolved = _find_categorical_columns(document, column_count) - levels.keys()
    levels |= _parse_given_levels(
        {} if given_levels is None else given_levels, names, column_count, unresolved
    )
    if not category_codes and not _was_trained_on_codes(document):
        # With no levels and unseen="error", every value in a table is refused.
        levels = dict.fromkeys(unresolved, ()) | levels
    columns = (Column(),) * column_count
    if names or levels:
        columns = tuple(
            Column(names[i] if names else None, levels.get(i), "error") for i in range(column_count)
        )
    missing_value = float(np.float32(missing))
    missing_range = MissingRange(tuple(range(column_count)), missing_value, missing_value)
    return Schema(
        columns,
        precision="float32",
        missing=() if np.isnan(missing_value) else (missing_range,),
        arrays_hold_codes=True,
        absent="missing",
    )


def _find_categorical_columns(document: Document, column_count: int) -> set[int]:
    if document.learner.feature_types:
        return {index for index, name in enumerate(document.learner.feature_types) if name == "c"}
    indices: set[int] = set()
    for tree in document.forest.trees:
        if len(nodes := as_integers(tree.categories_nodes, "categories_nodes")):
            features = as_integers(tree.split_indices, "split_indices")
            indices.update(features[np.isin(np.arange(len(features)), nodes)].tolist())
    return indices & set(range(column_count))


def _was_trained_on_codes(document: Document) -> bool:
    """Return whether the model shows that its columns without levels held plain integers in training."""
    learner, recoder = document.learner, document.forest.cats
    is_from_array = learner.feature_types and not learner.feature_names
    return bool(is_from_array or (recoder and recoder.enc))


def _parse_given_levels(
    given_levels: Mapping[Any, Any], names: list[str], column_count: int, unresolved: set[int]
) -> dict[int, tuple[Label, ...]]:
    """Validate the `levels` option. `unresolved` holds the categorical columns without stored levels."""
    if not isinstance(given_levels, Mapping):
        raise InputError(
            f"levels must map columns to lists of levels, not be a {type(given_levels).__name__}."
        )
    levels = {}
    for column, values in given_levels.items():
        try:
            index = find_column_index(column, names, column_count)
        except ValueError:
            index = -1
        if index not in unresolved:
            expected = format_list([names[i] if names else i for i in sorted(unresolved)])
            raise InputError(
                f"levels lists {format_list([column])}, which is not a categorical column without stored "
                f"levels. Those are: {expected}."
            )
        try:
            require(
                isinstance(values, Iterable) and not isinstance(values, str | set | Mapping), "not a list"
            )
            levels[index] = tuple(
                value.item() if isinstance(value, np.generic) else value for value in values
            )
            require(Column(levels=levels[index]).levels, "empty")
        except ModelError:
            raise InputError(
                f"levels for {format_list([column])} must be a list of distinct strings or numbers, in the "
                "order of the training codes."
            ) from None
    return levels


def get_level_dtypes(document: Document) -> dict[int, str]:
    """Return the NumPy dtype of the levels of each column that has integer levels."""
    stored = document.forest.cats.enc if document.forest.cats else []
    return {
        index: _INTEGER_DTYPES[entry.type]
        for index, entry in enumerate(stored)
        if entry.type in _INTEGER_DTYPES
    }


def _read_levels(document: Document, column_count: int) -> dict[int, tuple[Label, ...]]:
    recoder = document.forest.cats
    if recoder is None or not recoder.enc:
        return {}
    require(len(recoder.enc) == column_count, f"cats.enc does not have {column_count} entries")
    levels = [_decode_levels(document, index, stored) for index, stored in enumerate(recoder.enc)]
    # Only XGBoost's loader reads the next two arrays, and it does not validate them.
    sizes = [len(entry) for entry in levels]
    segments = as_integers(recoder.feature_segments, "feature_segments", column_count + 1)
    require(np.array_equal(segments, np.cumsum([0, *sizes])), "feature_segments disagrees with the levels")
    sorted_indices = as_integers(recoder.sorted_idx, "sorted_idx", sum(sizes))
    require(
        ((sorted_indices >= 0) & (sorted_indices < np.repeat(sizes, sizes))).all(),
        "sorted_idx disagrees with the levels",
    )
    return {index: entry for index, entry in enumerate(levels) if entry}


def _decode_levels(document: Document, index: int, stored: Levels) -> tuple[Label, ...]:
    if stored.offsets is None:
        require(stored.type in _INTEGER_DTYPES, f"the levels of column {index} are of an unknown type")
        # Unsigned levels are written as the signed numbers with the same bits.
        return tuple(
            as_integers(stored.values, "a list of levels").astype(_INTEGER_DTYPES[stored.type or 0]).tolist()
        )

    codes = as_integers(stored.values if stored.utf8_bytes is None else stored.utf8_bytes, "a list of levels")
    text, offsets = codes.astype(np.uint8).tobytes(), as_integers(stored.offsets, "offsets").tolist()
    require(
        offsets == sorted(offsets) and (offsets or [0])[0] == 0 and (offsets or [0])[-1] == len(text),
        f"the levels of column {index} have invalid offsets",
    )
    try:
        encoding = "utf-8" if document.version >= _FIRST_UTF8_VERSION else "ascii"
        return tuple(text[start:stop].decode(encoding) for start, stop in pairwise(offsets))
    except UnicodeDecodeError:
        names = document.learner.feature_names
        raise UnsupportedModelError(
            f"column {names[index] if index < len(names) else index!r} has non-ASCII category names, which "
            "XGBoost 3.1 and 3.2 corrupt on saving. Train it with a later XGBoost, or with ASCII names."
        ) from None
