"""Builds the columns of a LightGBM model.

The model stores the level lists of its pandas category columns in column order, but not which columns
they belong to. That assignment is inferred from `feature_infos`, the training range of each column.
"""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ede_adapters._boosters import UnsupportedModelError, find_column_index
from ede_adapters.lightgbm.parser import ModelText
from ede_core import Array, Column, InputError, format_list, require

_CODE_RANGE = re.compile(r"\[\d{1,10}:(\d{1,10})\]")
_CODE_LIST = re.compile(r"-?\d{1,10}(:-?\d{1,10})*")
_MAX_CANDIDATE_PAIRS = 10**8


def read_columns(text: ModelText, category_columns: Sequence[str | int] | None) -> tuple[Column, ...]:
    names = text.get_column_field("feature_names")
    text.get_column_field("feature_infos")
    require(re.fullmatch(r"[][\w:.+ -]+", text.header["feature_infos"]), "feature_infos is corrupt")
    levels = {}
    if text.levels:
        indices = _find_category_indices(text, text.levels, names, category_columns)
        levels = dict(zip(indices, map(tuple, text.levels), strict=True))
    # LightGBM generates names for an array's columns, and pandas for a frame that was created without names.
    is_unnamed = any(names == [f"{prefix}{i}" for i in range(len(names))] for prefix in ("Column_", ""))
    return tuple(Column(None if is_unnamed else name, levels.get(i)) for i, name in enumerate(names))


def _find_category_indices(
    text: ModelText, levels: list[list[Any]], names: list[str], category_columns: Sequence[str | int] | None
) -> list[int]:
    """Return the column index of each level list, or raise if the model and the option leave it ambiguous."""
    require(len(levels) * len(names) <= _MAX_CANDIDATE_PAIRS, "it has too many category columns")
    feature_infos = text.get_column_field("feature_infos")
    level_counts = np.array([len(level_list) for level_list in levels])
    # (columns, lists): the levels that would lie above the column's largest training code.
    unused_counts = level_counts - np.array([_get_min_level_count(info) for info in feature_infos])[:, None]
    if indices := _find_unique_assignment(unused_counts >= 0):
        return indices
    given_indices, unknown_columns = _resolve_columns(names, category_columns)
    if len(given_indices) == len(levels) and (unused_counts[given_indices, range(len(levels))] >= 0).all():
        return given_indices

    declared_indices = set(text.parameters.get("categorical_feature", "").split(","))
    is_categorical = np.array(
        [
            bool(_CODE_LIST.fullmatch(info)) or str(i) in declared_indices
            for i, info in enumerate(feature_infos)
        ]
    )
    indices = _find_unique_assignment(unused_counts >= 0, is_categorical)
    if indices and not _has_plausible_alternative(indices, levels, unused_counts):
        return indices
    if unknown_columns:
        raise InputError(
            f"category_columns lists {format_list(unknown_columns)}, which the model does not have. "
            f"Give its column names, or indices from 0 to {len(names) - 1}."
        )
    raise UnsupportedModelError(
        f"it was trained on a frame with {len(levels)} category column(s), and LightGBM does not record "
        "which. List all of them, including ordered ones, in category_columns (--category-columns), or pass "
        "the validation rows as a pandas frame with the training dtypes."
    )


def _has_plausible_alternative(indices: list[int], levels: list[list[Any]], unused_counts: Array) -> bool:
    """Return whether there is a plausible assignment besides `indices`, the categorical features.

    `categorical_feature` can declare an integer column, and an ordered category is a numeric feature, so
    a model file can look the same under both assignments.
    """
    level_counts = np.array([len(level_list) for level_list in levels])
    assigned_unused_counts = unused_counts[indices, range(len(levels))]
    is_exact_fit = (assigned_unused_counts == 0) | (assigned_unused_counts == level_counts)  # or constant
    if not is_exact_fit.all() and _count_assignments(unused_counts == 0)[0]:
        return True
    # String levels on the wrong column make every table an error, and levels 0, 1, ... equal their codes.
    # Other numeric levels would recode the wrong column silently, so they need stronger evidence.
    is_text = np.array([any(isinstance(level, str) for level in level_list) for level_list in levels])
    is_identity = np.array([level_list == list(range(len(level_list))) for level_list in levels])
    if (is_text | is_identity).all():
        return False
    # Against an exact fit, a column competes if it uses every level, or most levels and is not a 0/1 flag.
    used_counts = level_counts - unused_counts
    is_competitive = (unused_counts == 0) | ((used_counts > unused_counts) & (used_counts > 2))
    is_candidate = (unused_counts >= 0) & ~is_text & (~is_exact_fit | is_competitive)
    is_candidate[indices, range(len(levels))] = True
    return _count_assignments(is_candidate)[0] > 1


def _get_min_level_count(feature_info: str) -> float:
    """Return the largest training code plus one: 0 for an unused column, infinity if it held no codes."""
    if feature_info == "none":
        return 0
    if _CODE_LIST.fullmatch(feature_info):
        return max(map(int, feature_info.split(":"))) + 1
    match = _CODE_RANGE.fullmatch(feature_info)
    return int(match[1]) + 1 if match else np.inf


def _find_unique_assignment(is_candidate: Array, is_required: Array | None = None) -> list[int] | None:
    count, indices = _count_assignments(is_candidate, is_required)
    return indices if count == 1 else None


def _count_assignments(is_candidate: Array, is_required: Array | None = None) -> tuple[int, list[int]]:
    """Count the order-preserving assignments of level lists to columns that use every required column.

    is_candidate: (columns, lists). Returns the count, capped at 2, and the columns of one assignment.
    """
    column_count, list_count = is_candidate.shape
    counts = np.zeros((column_count + 1, list_count + 1), np.uint8)
    counts[0, 0] = 1
    for column in range(column_count):
        counts[column + 1] = 0 if is_required is not None and is_required[column] else counts[column]
        counts[column + 1, 1:] += counts[column, :-1] * is_candidate[column]
        np.minimum(counts[column + 1], 2, out=counts[column + 1])
    indices: list[int] = []
    for column in reversed(range(column_count)):
        list_index = list_count - len(indices) - 1
        if list_index >= 0 and is_candidate[column, list_index] and counts[column, list_index]:
            indices.append(column)
    return int(counts[-1, -1]), indices[::-1]


def _resolve_columns(
    names: list[str], columns: Sequence[str | int] | None
) -> tuple[list[int], list[str | int]]:
    """Return the sorted indices of `columns`, and the entries that the model lacks, such as a label."""
    indices: set[int] = set()
    unknown_columns = []
    for column in [] if columns is None else [columns] if isinstance(columns, str | Integral) else columns:
        try:
            indices.add(find_column_index(column, names, len(names)))
        except ValueError:
            unknown_columns.append(column)
    return sorted(indices), unknown_columns
