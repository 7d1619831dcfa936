"""Applies a schema: computes features from column values, in which categories are codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.errors import CellError, InputError
from ede_core.schema import Schema
from ede_core.steps import BaseStep, CheckError, apply_steps

NULL_VALUES = (np.nan, None, type("NAType", (), {"__repr__": lambda self: "pandas.NA"})())
"""The kinds of null in `Column.null_codes`. `is_missing` recognizes the stand-in for `pandas.NA` by name."""

_NARROW_FLOATS = frozenset(map(np.dtype, ("float16", "float32")))
_MIN_ROWS_FOR_RANGE_SCAN = 1000
"""On fewer rows, scanning an integer column costs more than computing in float32 saves."""


class ColumnValues(NamedTuple):
    """Input rows as numbers, before the schema's checks and steps.

    values: (rows, columns) float32 or float64, with codes for categories and NaN for missing.
    precisions: the dtype in which each of the schema's steps works on this input.
    is_sparse: the rows came from a sparse matrix, so `Schema.for_sparse` applies.
    """

    values: Array
    precisions: tuple[str, ...] = ()
    is_sparse: bool = False


def encode_matrix(schema: Schema, matrix: Array) -> Array:
    """Compute features from a (rows, columns) array of numbers and codes. Copies only if a value changes."""
    return compute_features(schema, read_matrix(schema, matrix))


def read_matrix(schema: Schema, matrix: Array) -> ColumnValues:
    """Wrap a (rows, columns) array of numbers, in which categories are codes."""
    precisions = resolve_precisions(schema, [matrix.dtype] * matrix.shape[1])
    if matrix.dtype in (np.float32, np.float64):
        return ColumnValues(matrix, precisions)
    with np.errstate(over="ignore"):
        return ColumnValues(matrix.astype(_choose_value_dtype(schema, [matrix])), precisions)


def stack_columns(schema: Schema, arrays: Sequence[Array]) -> ColumnValues:
    """Join one array of numbers or codes per column."""
    if _choose_value_dtype(schema, arrays) is np.float64:
        values = np.concatenate(arrays, dtype=np.float64)
    else:
        with np.errstate(over="ignore"):
            values = np.concatenate(arrays, dtype=np.float32)
    precisions = resolve_precisions(schema, [array.dtype for array in arrays]) if schema.steps else ()
    return ColumnValues(values.reshape(len(arrays), -1).T, precisions)


def require_allowed_dtypes(schema: Schema, dtypes: Sequence[np.dtype]) -> None:
    """Raise `InputError` if the dtype of an input column is among its `refused_dtypes`."""
    for index in schema.dtype_restricted_columns:
        if dtypes[index].itemsize < 4 and dtypes[index].name in schema.columns[index].refused_dtypes:
            raise make_dtype_error(schema, index, dtypes[index])


def make_dtype_error(schema: Schema, index: int, dtype: object) -> InputError:
    return InputError(
        f"{schema.describe_column(index)} has the dtype {dtype}, for which the pipeline computes a function "
        "in low precision. Cast it to float64."
    )


def resolve_precisions(schema: Schema, dtypes: Sequence[np.dtype]) -> tuple[str, ...]:
    """The dtype of each step for input columns of these dtypes."""
    require_allowed_dtypes(schema, dtypes)
    if _NARROW_FLOATS.isdisjoint(dtypes[column] for group in schema.dtype_groups for column in group):
        return tuple(step.precision for step in schema.steps)
    return tuple(_resolve_precision(step, dtypes) for step in schema.steps)


def compute_features(schema: Schema, columns: ColumnValues) -> Array:
    """The reference implementation of the schema's checks and steps. The result may be the input array."""
    values = columns.values
    if schema.precision == "float32" and not schema.steps:
        values = _round_to_float32(values)
    _require_allowed_values(schema, values)
    if schema.sources is not None:
        values = values[:, schema.sources]
    if schema.steps:
        try:
            steps = (schema.for_sparse if columns.is_sparse else schema).steps
            values = apply_steps(steps, values, columns.precisions)
        except CheckError as error:
            raise _make_check_error(schema, error) from None
    if schema.selected is not None:
        values = values[:, schema.selected]
    if schema.precision == "float32":
        values = _round_to_float32(values)
    for rule in schema.missing:
        is_in_range = (values >= np.float64(rule.low)) & (values <= np.float64(rule.high))
        is_in_range &= np.isin(np.arange(schema.n_features), rule.features)
        values = np.where(is_in_range, np.nan, values)
    return values


def is_missing(value: object) -> bool:
    # pandas' NA has no truth value, so it is recognised by its type's name.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _make_check_error(schema: Schema, error: CheckError) -> CellError:
    preceding = replace(schema, steps=schema.steps[: error.step_index], selected=(error.slot,), missing=())
    problems = {
        "require_number": "NaN",
        "require_finite": "infinite or unknown",
        "require_positive": "not positive",
    }
    return CellError(
        error.row,
        schema.describe_column(min(preceding.feature_columns[0])),
        f"within the pipeline the value is {problems[schema.steps[error.step_index].operation]}, "
        "which the next step "
        "does not accept. Correct it or drop the row.",
    )


def _make_refused_value_error(schema: Schema, row: int, column: int, value: float) -> CellError:
    """The error for a missing or infinite value in a column that does not allow it."""
    kind = "missing" if np.isnan(value) else "infinite or too large"
    problem = f"the value is {kind}, which this model does not accept. Fill it in or drop the row."
    return CellError(row, schema.describe_column(column), problem)


def _round_to_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def _choose_value_dtype(schema: Schema, arrays: Sequence[Array]) -> type:
    """float32, in which the kernels are faster, wherever it gives the same results as float64."""
    is_rounded = schema.precision == "float32" and not schema.steps
    return np.float32 if is_rounded or all(map(_fits_float32, arrays)) else np.float64


def _fits_float32(values: Array) -> bool:
    if values.dtype.kind == "f" or values.itemsize < 4:
        return values.itemsize <= 4
    return len(values) >= _MIN_ROWS_FOR_RANGE_SCAN and values.min() >= -(2**24) and values.max() <= 2**24


def _resolve_precision(step: BaseStep, dtypes: Sequence[np.dtype]) -> str:
    """scikit-learn transforms floats in their own precision, and everything else in float64."""
    common = [np.result_type(np.bool_, *{dtypes[column] for column in group}) for group in step.typed_by]
    is_narrow = common and all(dtype in (np.float16, np.float32) for dtype in common)
    return np.result_type(*common).name if is_narrow else step.precision


def _require_allowed_values(schema: Schema, values: Array) -> None:
    if not schema.restricted or np.isfinite(values).all():
        return
    is_refused = np.isnan(values) & [not column.allow_missing for column in schema.columns]
    is_refused |= np.isinf(values) & [not column.allow_infinite for column in schema.columns]
    if is_refused.any():
        row, column = np.argwhere(is_refused)[0].tolist()
        raise _make_refused_value_error(schema, row, column, values[row, column])
