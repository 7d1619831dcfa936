"""The operations that pipeline steps apply to one feature, and the dtypes that they compute in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ede_core import Array, BaseStep, LevelType, Operation, Step, hash_category, is_missing

# What determines a feature's dtype: fixed dtypes; indices of input columns, whose dtypes are known only at
# prediction time; and groups of input columns that an earlier step cast to float together.
type Types = frozenset[np.dtype | int | frozenset[int]]
FLOAT64: Types = frozenset({np.dtype(np.float64)})
PRECISIONS = (np.float32, np.float64)


def promote_to_float(types: Types) -> Types:
    """Apply scikit-learn's float cast: a float common dtype is kept, and any other becomes float64."""
    fixed = np.result_type(np.bool_, *(item for item in types if isinstance(item, np.dtype)))
    columns = frozenset(item for item in types if isinstance(item, int))
    if fixed.kind == "f":
        return types
    return types | {columns} if columns else FLOAT64


def get_dtype_column_groups(types: Types) -> list[list[int]]:
    """Return the column groups that must all be float32 for float32 arithmetic; [] if the dtype is fixed."""
    if np.result_type(np.float32, *(item for item in types if isinstance(item, np.dtype))) != np.float32:
        return []
    groups = {item for item in types if isinstance(item, frozenset)}
    groups.add(frozenset(item for item in types if isinstance(item, int)))
    return sorted(sorted(group) for group in groups if group)


def resolve_dtype(types: Types, input_dtype: type) -> type:
    """Return the float dtype of the arithmetic when every input column has `input_dtype`."""
    common = np.result_type(*{item if isinstance(item, np.dtype) else input_dtype for item in types})
    return np.float32 if common == np.float32 else np.float64


@dataclass(frozen=True)
class Check:
    """The framework raises here on the values that are not allowed.

    conversion: whether it first converts a table to an "array" of its common dtype, or casts it to "float".
    """

    allow_missing: bool = True
    allow_infinite: bool = False
    requires_positive: bool = False
    conversion: Literal["array", "float"] | None = None

    def find_rejected(self, values: Array) -> Array:
        if values.dtype == object:
            return find_marker(values, np.nan) & (not self.allow_missing)
        rejected = np.isnan(values) & (not self.allow_missing)
        rejected |= np.isinf(values) & (not self.allow_infinite)
        return rejected | ((values <= 0) & self.requires_positive)


@dataclass(frozen=True)
class Arithmetic:
    """An elementwise schema operation. `operand` is None for a unary one."""

    operation: Operation
    operand: float | None = None
    types: Types = FLOAT64
    rounds_operand: bool = True
    reciprocal: float | None = None  # for a division: the factor that sparse input is multiplied by instead

    def evaluate(self, values: Array) -> Array:
        return self._step.apply(values)

    @cached_property
    def _step(self) -> Step:
        operands = () if self.operand is None else (self.operand,)
        return Step(self.operation, (0,), operands, rounds_operands=self.rounds_operand)


@dataclass(frozen=True)
class Apply:
    """Any other schema step from one value to one value, such as `Piecewise` or `Interpolation`."""

    step: BaseStep
    types: Types = FLOAT64

    def evaluate(self, values: Array) -> Array:
        return self.step.apply(values[:, None])[:, 0]


@dataclass(frozen=True)
class Sum:
    """The sum of the results of `branches`, each of which is a sequence of operations on the same value."""

    branches: tuple[tuple[Arithmetic | Apply, ...], ...]
    types: Types


@dataclass(frozen=True, eq=False)
class Monotone:
    """A function that is monotone up to rounding within `domain`, and NaN outside it.

    evaluate: the framework's own implementation, on a 1-D float32 or float64 array.
    formula: schema operations that give the same values up to rounding, if there are any.
    name: the function, for error messages.
    refused_dtypes: input dtypes for which the framework would compute in a narrower float than `types`.
    """

    name: str
    evaluate: Callable[[Array], Array]
    formula: tuple[Arithmetic | Apply | Sum, ...] | None
    types: Types
    domain: tuple[float, float] = (-np.inf, np.inf)
    refused_dtypes: tuple[str, ...] = ("float16",)


@dataclass(frozen=True, eq=False)
class Impute:
    """Replaces `marker`, which is an imputer's `missing_values`, by `fill`."""

    marker: Any
    fill: Any
    types: Types


@dataclass(frozen=True, eq=False)
class Indicate:
    """1 where the value is `marker`, else 0."""

    marker: Any
    types: Types


def find_marker(values: Array, marker: Any) -> Array:
    """Return the mask of `values` that an imputer treats as `marker`. A NaN marker does not match None."""
    if not is_missing(marker):
        return np.array([not is_missing(value) and value == marker for value in values], bool)
    matches_none = not isinstance(marker, float | np.floating)
    return np.array([matches_none if value is None else is_missing(value) for value in values], bool)


@dataclass(frozen=True, eq=False)
class Encode:
    """Maps a value to its index in `categories`, and any other value to `len(categories)`.

    merges_nulls: NaN, None and `pandas.NA` are one category. To scikit-learn's encoders they are three.
    """

    categories: list[Any]
    refuses_unseen: bool
    merges_nulls: bool = True
    level_type: LevelType = "plain"

    def _get_key(self, value: Any) -> Any:
        if not is_missing(value):
            return get_level_key(value, self.level_type)
        return float if self.merges_nulls or isinstance(value, float) else type(value)

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {self._get_key(value): i for i, value in enumerate(self.categories)}

    @cached_property
    def has_none_category(self) -> bool:
        return any(value is None for value in self.categories)

    def apply(self, values: Array) -> Array:
        keys = map(self._get_key, values.tolist())
        return np.array([self._indices.get(key, len(self.categories)) for key in keys], np.intp)


@dataclass(frozen=True, eq=False)
class Lookup:
    """Maps an index to that row's entry in column `output` of a dense or sparse `table`."""

    table: Any
    output: int

    def apply(self, indices: Array) -> Array:
        column = self.table[:, [self.output]]
        return (column if isinstance(column, np.ndarray) else column.toarray())[indices, 0]


Numeric = Arithmetic | Apply | Monotone
Op = Numeric | Check | Impute | Indicate | Encode | Lookup


def apply_ops(ops: Sequence[Op], values: Array, input_dtype: type = np.float64) -> tuple[Array, Array]:
    """Return the result of `ops` on `values`, and the mask of values on which the framework raises."""
    rejected = np.zeros(len(values), bool)
    for op in ops:
        match op:
            case Check():
                if op.conversion == "float" and values.dtype == object:
                    values = np.array([np.nan if is_missing(value) else value for value in values], object)
                rejected |= op.find_rejected(values)
            case Impute():
                values = np.where(find_marker(values, op.marker), np.array(op.fill, object), values)
            case Indicate():
                values = find_marker(values, op.marker).astype(np.float64)
            case Encode():
                values = op.apply(values)
                rejected |= op.refuses_unseen & (values == len(op.categories))
            case Lookup():
                values = op.apply(values)
            case _:
                with np.errstate(all="ignore"):
                    values = op.evaluate(values.astype(resolve_dtype(op.types, input_dtype)))
    return values, rejected


def get_level_key(value: Any, level_type: LevelType) -> Any:
    """Return what identifies `value` among levels: itself, or for hashed levels its hash if it has one."""
    if level_type != "hashed":
        return value
    try:
        return (
            "hash",
            hash_category(int(value) if isinstance(value, float) and value.is_integer() else value),
        )
    except ValueError:
        return value


def make_unseen_value(levels: Sequence[Any]) -> Any:
    """Return a string or number, as `levels` are, that is not among them."""
    present = [level for level in levels if not is_missing(level)]
    if any(isinstance(level, str) for level in present):
        return max(map(str, present)) + "?"
    return 2.0 * max(map(abs, present), default=0) + 1
