"""Traces categorical encoders. Each table is read by transforming every level and an unseen value."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import to_python_values
from ede_adapters.sklearn.pipeline.features import Block, Feature
from ede_adapters.sklearn.pipeline.operations import Check, Encode, Lookup, make_unseen_value
from ede_core import LevelType, convert_levels, is_missing, require

# The classes of category_encoders whose output depends only on a column's fitted level.
CATEGORY_ENCODERS = tuple(
    f"{name}Encoder"
    for name in (
        *("BackwardDifference", "BaseN", "Binary", "CatBoost", "Count", "CountTarget", "GLMM", "Gray"),
        *("Helmert", "JamesStein", "LeaveOneOut", "MEstimate", "OneHot", "Ordinal", "Polynomial"),
        *("Quantile", "RankHot", "Sum", "Target", "WOE"),
    )
)


def trace_ordinal_encoder(step: Any, block: Block) -> Block:
    return Block(_trace_encoder(step, block, [1] * len(block.features)))


def trace_one_hot_encoder(step: Any, block: Block) -> Block:
    return Block(_trace_encoder(step, block, step._n_features_outs), bool(step.sparse_output))


def trace_target_encoder(step: Any, block: Block) -> Block:
    column_count = len(block.features)
    return Block(_trace_encoder(step, block, [len(step.encodings_) // column_count] * column_count))


def _trace_encoder(step: Any, block: Block, output_counts: Sequence[int]) -> tuple[Feature, ...]:
    """Trace a scikit-learn encoder that makes `output_counts[i]` consecutive outputs from column i."""
    refuses_unseen = getattr(step, "handle_unknown", None) == "error"
    names = getattr(step, "feature_names_in_", range(len(step.categories_)))
    encodings = [
        Encode(categories, refuses_unseen, merges_nulls=False, level_type=level_type)
        for categories, level_type in map(_read_categories, step.categories_, names, strict=True)
    ]
    probes = np.empty((max(map(len, step.categories_)) + 1, len(encodings)), object)
    for index, encoding in enumerate(encodings):
        categories = encoding.categories
        probes[:, index] = categories[0] if refuses_unseen else make_unseen_value(categories)
        probes[: len(categories), index] = categories

    encoder = deepcopy(step).set_output(transform="default")
    for index, encoding in enumerate(encodings):
        if encoding.level_type != "plain":
            encoder.categories_[index] = np.array(encoding.categories, object)
    if is_one_hot := hasattr(encoder, "sparse_output"):
        encoder.sparse_output = True
    table = encoder.transform(probes)
    table, types = table.tocsc() if is_one_hot else table, frozenset({table.dtype})
    return tuple(
        block.features[index].append(encodings[index], Lookup(table, output), types=types)
        for output, index in enumerate(np.repeat(np.arange(len(output_counts)), output_counts))
    )


def _read_categories(values: Any, name: Any) -> tuple[list[Any], LevelType]:
    """Return fitted categories as levels, in order and with their nulls, and the type of the levels."""
    levels, level_type = convert_levels((value for value in values if not is_missing(value)), name)
    remaining = iter(levels)
    return [v if v is None else np.nan if is_missing(v) else next(remaining) for v in values], level_type


def trace_category_encoder(step: Any, block: Block) -> Block:
    """Trace an encoder from category_encoders, which passes the columns outside `cols` through."""
    require(not getattr(step, "composite_cols", None), "composite_cols encodes several columns jointly")
    require(
        not (callable(step.handle_unknown) or callable(step.handle_missing)),
        "handle_unknown or handle_missing is a function",
    )
    inputs = dict(zip(step.feature_names_in_, block.features, strict=True))
    encoder = deepcopy(step).set_output(transform="default")
    levels = {name: _read_fitted_levels(step, name) for name in step.cols}
    canonical = {name: convert_levels(values, name) for name, values in levels.items()}
    unseen = {name: make_unseen_value(canonical[name][0]) for name in levels}
    unseen = _select_accepted(encoder, levels, unseen)
    missing = _select_accepted(encoder, levels, dict.fromkeys(levels, np.nan))

    # One probe table holds a range of rows for each column: its levels, NaN, and an unseen value.
    cases = {
        name: [*values, missing.get(name, values[0]), unseen.get(name, values[0])]
        for name, values in levels.items()
    }
    table = _transform_cases(encoder, levels, cases)
    outputs = {name: inputs[name] for name in table.columns if name in inputs and name not in levels}
    encoded_names, start = [name for name in table.columns if name not in outputs], 0
    values, dtypes = table[encoded_names].to_numpy(np.float64), table.dtypes.to_dict()
    for name, column_cases in cases.items():
        rows, start = values[start : start + len(column_cases)], start + len(column_cases)
        varies = ((rows != rows[0]) & ~(np.isnan(rows) & np.isnan(rows[0]))).any(axis=0)
        feature = inputs[name].append(
            Check(allow_missing=name in missing, allow_infinite=True),
            Encode([*canonical[name][0], np.nan], name not in unseen, level_type=canonical[name][1]),
        )
        for index, output_name in enumerate(encoded_names):
            # A constant output may be attributed to any column.
            if varies[index] or output_name not in outputs:
                dtype = dtypes[output_name]
                types = frozenset({dtype if isinstance(dtype, np.dtype) else np.dtype(np.float64)})
                outputs[output_name] = feature.append(Lookup(rows, index), types=types)
    result = Block(tuple(outputs[name] for name in table.columns))
    return result if step.return_df else result.validate(Check(allow_infinite=True))


def _read_fitted_levels(step: Any, name: Any) -> list[Any]:
    """Return the non-missing values that column `name` had in training."""
    mapping = (getattr(step, "ordinal_encoder", None) or step).mapping
    if isinstance(mapping, list):
        mapping = {entry["col"]: entry["mapping"] for entry in mapping}
    table = mapping[name]
    grouped = getattr(step, "min_group_lumping_", {}).get(name, {})
    values = [*grouped, *(table if isinstance(table, dict) else table.index)]
    # The name of a group of rare levels is not a level itself.
    group_names = set(grouped.values()) - set(grouped)
    levels = [value for value in to_python_values(values) if not (is_missing(value) or value in group_names)]
    require(levels, f"column {name!r} had only missing values in training")
    return list(dict.fromkeys(levels))


def _select_accepted(encoder: Any, levels: dict[Any, list[Any]], values: dict[Any, Any]) -> dict[Any, Any]:
    """Return the items of `values`, by column name, on which `encoder` does not raise."""
    try:
        _transform_cases(encoder, levels, {name: [value] for name, value in values.items()})
    except ValueError:
        if len(values) == 1:
            return {}
        return {
            name: value for name, value in values.items() if _select_accepted(encoder, levels, {name: value})
        }
    return values


def _transform_cases(encoder: Any, levels: dict[Any, list[Any]], cases: dict[Any, list[Any]]) -> Any:
    """Transform one row for each of `cases`, in which the other encoded columns hold their first level."""
    import pandas as pd

    row_count, start = max(sum(map(len, cases.values())), 1), 0
    columns = {name: np.zeros(row_count) for name in encoder.feature_names_in_}
    columns |= {name: np.full(row_count, values[0], object) for name, values in levels.items()}
    for name, values in cases.items():
        columns[name][start : start + len(values)] = values
        start += len(values)
    probes = pd.DataFrame({name: pd.Series(values, dtype=values.dtype) for name, values in columns.items()})
    return encoder.transform(probes, override_return_df=True)
