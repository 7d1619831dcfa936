"""Steps: operations on a row's vector of floats, with their NumPy reference implementation.

The same steps describe preprocessing (`Schema.steps`), the end of a head (`Head.steps`) and the combiner of
several models (`Composite.steps`). An entry of the vector is a slot. A step reads the slots in `features`
and writes those in `targets`, which may extend the vector. Without `targets` it works in place.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from ede_core.arrays import PRECISIONS, Array, Precision, require_array
from ede_core.errors import CellError, require

MAX_SLOTS = 2**21

BinaryOperation = Literal[
    "add",
    "subtract",
    "multiply",
    "divide",
    "minimum",
    "maximum",
    "fill",
    "blank",
    "power",
    "greater",
    "equal",
]
UnaryOperation = Literal[
    "copy", "exp", "expm1", "log", "log1p", "sigmoid", "logit", "probit", "signed_square", "normal_cdf"
]
CheckOperation = Literal["require_number", "require_finite", "require_positive"]
Operation = Literal[BinaryOperation, UnaryOperation, CheckOperation]
ReductionOperation = Literal["softmax", "normalize", "argmax", "sort"]
ColumnGroups = tuple[tuple[int, ...], ...]


def _wrap_in_float64(function: np.ufunc) -> Callable[[Array], Array]:
    # NumPy's float32 functions can differ by an ulp from the C library's, which the frameworks use.
    return lambda x: function(x, dtype=np.float64).astype(x.dtype, copy=False)


def _compute_probit(values: Array) -> Array:
    from scipy.special import ndtri  # slow to import, and rarely needed

    return ndtri(values, dtype=np.float64)


def _fill_nan(values: Array, operands: Array) -> Array:
    return np.where(np.isnan(values), operands, values)


CHECKS: dict[str, Callable[[Array], Array]] = {
    "require_number": np.isnan,
    "require_finite": np.isinf,
    "require_positive": lambda x: x <= 0,
}
"""For each check, the mask of the values that it rejects. A check copies the values that it accepts."""

_exp, _log = _wrap_in_float64(np.exp), _wrap_in_float64(np.log)
_erfc = np.vectorize(math.erfc, [np.float64])
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "fill": _fill_nan,
    "blank": lambda x, operand: np.where(x == operand, np.nan, x),
    "power": lambda x, operand: np.power(x, operand, dtype=np.float64),
    "greater": np.greater,
    "equal": np.equal,
    **dict.fromkeys(("copy", *CHECKS), lambda x: x),
    "exp": _exp,
    "expm1": _wrap_in_float64(np.expm1),
    "log": _log,
    "log1p": _wrap_in_float64(np.log1p),
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "logit": lambda x: _log(x / (1 - x)),
    "probit": _compute_probit,
    "signed_square": lambda x: x * np.abs(x),
    "normal_cdf": lambda x: _erfc(x.astype(np.float64) * -math.sqrt(0.5)) / 2,
}


class CheckError(CellError):
    """The check `steps[step_index]` rejected the value of `slot` in `row`.

    The message describes a check after the trees. `compute_features` names the column for one in a schema.
    """

    def __init__(self, row: int, step_index: int = -1, slot: int = -1) -> None:
        problem = "the final estimator's pipeline does not accept them. Correct or drop the row."
        super().__init__(row, "the members' predictions", problem)
        self.args, self.step_index, self.slot = (row, step_index, slot), step_index, slot


class BaseStep:
    """The fields that all steps have. Steps compare and hash by value, including their arrays.

    precision: the dtype to which the step rounds its inputs and results.
    typed_by: in a schema, groups of input columns whose dtypes can narrow `precision`. Each group counts
        as its columns' common dtype, or float64 if that is not a float; the widest group decides.
    """

    operation: str
    features: tuple[int, ...]
    targets: tuple[int, ...]
    precision: Precision
    typed_by: ColumnGroups

    def __post_init__(self) -> None:
        require(self.precision in PRECISIONS, f"unknown precision {self.precision!r}")
        self.validate()

    def validate(self) -> None:
        """Raise `ModelError` unless the fields are consistent."""
        raise NotImplementedError

    def apply(self, values: Array) -> Array:
        """Map (rows, len(features)) values to (rows, target_count) results of the same dtype."""
        raise NotImplementedError

    @property
    def target_count(self) -> int:
        return len(self.features)

    @property
    def is_elementwise(self) -> bool:
        """Whether each target depends on the feature at the same index alone."""
        return isinstance(self, Step | Interpolation | Piecewise)

    @property
    def written_slots(self) -> tuple[int, ...]:
        return self.targets or self.features

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        values = (getattr(self, entry.name) for entry in fields(self))  # type: ignore[arg-type]
        # repr distinguishes -0.0 from 0.0, and makes NaN equal to itself.
        return tuple((v.shape, v.tobytes()) if isinstance(v, np.ndarray) else repr(v) for v in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseStep) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class Step(BaseStep):
    """An elementwise operation. A binary one takes an operand for each feature.

    `fill` replaces NaN by the operand, `blank` replaces the operand by NaN, and `greater` and `equal` give
    1 or 0.

    rounds_operands: below float64, whether the operands are rounded as well as the result.
    reciprocals: for sparse input, the factors that replace a division, as in scikit-learn's scalers.
    """

    operation: Operation
    features: tuple[int, ...]
    operands: tuple[float, ...] = ()
    typed_by: ColumnGroups = ()
    rounds_operands: bool = True
    reciprocals: tuple[float, ...] = ()
    _: KW_ONLY
    targets: tuple[int, ...] = ()
    precision: Precision = "float64"

    def __post_init__(self) -> None:
        for name in ("operands", "reciprocals"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        super().__post_init__()

    def validate(self) -> None:
        require(self.operation in _FUNCTIONS, f"unknown operation {self.operation!r}")
        operand_count = len(self.features) if self.operation in get_args(BinaryOperation) else 0
        require(
            len(self.operands) == operand_count,
            f"the {self.operation!r} step has {len(self.operands)} operands; expected {operand_count}",
        )
        require(len(self.reciprocals) in (0, operand_count), "a step needs one reciprocal per feature")

    def apply(self, values: Array) -> Array:
        operands = np.array(self.operands, values.dtype if self.rounds_operands else np.float64)
        arguments = (values, operands) if self.operation in get_args(BinaryOperation) else (values,)
        return _FUNCTIONS[self.operation](*arguments).astype(values.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Lookup(BaseStep):
    """A table look-up.

    keys: (entries,) in ascending order. Without `multipliers` they are float64 values of the one feature.
        With them they are int64, and a row's key is `sum(multiplier * int(value))` modulo 2**64.
    table: (entries + 2, targets) float64. The last two rows are for an unknown key and for NaN.
    """

    features: tuple[int, ...]
    keys: np.ndarray
    table: np.ndarray
    multipliers: tuple[int, ...] = ()
    _: KW_ONLY
    operation: Literal["lookup"] = "lookup"
    targets: tuple[int, ...] = ()
    precision: Precision = "float64"
    typed_by: ColumnGroups = ()

    @property
    def target_count(self) -> int:
        return int(self.table.shape[1])

    def validate(self) -> None:
        require(
            len(self.features) == (len(self.multipliers) or 1), "a look-up needs one multiplier per feature"
        )
        require(all(-(2**63) <= m < 2**63 for m in self.multipliers), "multipliers must fit in int64")
        require_array("keys", self.keys, np.int64 if self.multipliers else np.float64, None)
        require((self.keys[1:] > self.keys[:-1]).all() and (self.keys == self.keys).all(), "keys must ascend")
        require_array("table", self.table, np.float64, len(self.keys) + 2, None)

    def apply(self, values: Array) -> Array:
        keys = values[:, 0]
        if self.multipliers:
            integers = np.nan_to_num(values.astype(np.float64)).clip(-(2.0**62), 2.0**62).astype(np.int64)
            keys = integers @ np.array(self.multipliers, np.int64)
        first = np.searchsorted(self.keys, keys)
        entries = np.where(np.searchsorted(self.keys, keys, "right") > first, first, -2)
        return self.table[np.where(np.isnan(values).any(axis=1), -1, entries)].astype(
            values.dtype, copy=False
        )


@dataclass(frozen=True, eq=False)
class Interpolation(BaseStep):
    """A piecewise-linear function through the points (x, y), constant outside them. `x` does not decrease.

    weights_endpoints: compute the weighted mean of a segment's two y, rounding each operation to `precision`,
        as SciPy does in float32. On a flat segment it can differ from y by an ulp, and so decide a tie.
    """

    features: tuple[int, ...]
    x: np.ndarray
    y: np.ndarray
    _: KW_ONLY
    operation: Literal["interpolate"] = "interpolate"
    weights_endpoints: bool = False
    targets: tuple[int, ...] = ()
    precision: Precision = "float64"
    typed_by: ColumnGroups = ()

    def validate(self) -> None:
        require_array("x", self.x, np.float64, None)
        require_array("y", self.y, np.float64, len(self.x))
        require(len(self.x) and np.isfinite([self.x, self.y]).all(), "interpolation needs finite points")
        require((self.x[1:] >= self.x[:-1]).all(), "the x of interpolation points must not decrease")
        require(
            not self.weights_endpoints or (len(self.x) > 1 and (self.x[1:] > self.x[:-1]).all()),
            "weights_endpoints needs two or more points with increasing x",
        )

    def apply(self, values: Array) -> Array:
        if self.weights_endpoints:
            x, y = self.x.astype(values.dtype), self.y.astype(values.dtype)
            values = values.clip(x[0], x[-1])
            high = np.searchsorted(x, values).clip(1, len(x) - 1)
            width = x[high] - x[high - 1]
            return (values - x[high - 1]) / width * y[high] + (x[high] - values) / width * y[high - 1]
        return np.where(np.isnan(values), np.nan, np.interp(values, self.x, self.y)).astype(values.dtype)


@dataclass(frozen=True, eq=False)
class Piecewise(BaseStep):
    """A step function: x becomes `values[count(edges < x)]`, and NaN becomes `values[-1]`.

    edges: (n,) ascending float64. values: (n + 2,) float64.
    float32_edges, float32_values: the table for a step that works in float32, unless both are empty.
    """

    features: tuple[int, ...]
    edges: np.ndarray
    values: np.ndarray
    float32_edges: np.ndarray = field(default_factory=lambda: np.empty(0))
    float32_values: np.ndarray = field(default_factory=lambda: np.empty(0))
    _: KW_ONLY
    operation: Literal["piecewise"] = "piecewise"
    targets: tuple[int, ...] = ()
    precision: Precision = "float64"
    typed_by: ColumnGroups = ()

    def validate(self) -> None:
        require(len(self.features) == 1, "a piecewise step reads one feature")
        require_array("float32_edges", self.float32_edges, np.float64, None)
        require_array("float32_values", self.float32_values, np.float64, None)
        for edges, values in map(self.get_table, PRECISIONS):
            require_array("edges", edges, np.float64, None)
            require_array("values", values, np.float64, len(edges) + 2)
            require((edges[1:] > edges[:-1]).all() and not np.isnan(edges).any(), "edges must ascend")

    def get_table(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The edges and values for a step that works in `dtype`."""
        if np.dtype(dtype) != np.float64 and len(self.float32_values):
            return self.float32_edges, self.float32_values
        return self.edges, self.values

    def apply(self, values: Array) -> Array:
        edges, results = self.get_table(values.dtype)
        return results[np.where(np.isnan(values), -1, np.searchsorted(edges, values))].astype(values.dtype)


@dataclass(frozen=True, eq=False)
class Linear(BaseStep):
    """`weights @ values + bias`, added in float64 in the order of the features. Zero weights are skipped.

    weights: (targets, features) float64.
    bias: (targets,) float64.
    """

    features: tuple[int, ...]
    weights: np.ndarray
    bias: np.ndarray
    _: KW_ONLY
    operation: Literal["linear"] = "linear"
    targets: tuple[int, ...] = ()
    precision: Precision = "float64"
    typed_by: ColumnGroups = ()

    @property
    def target_count(self) -> int:
        return len(self.bias)

    def validate(self) -> None:
        require_array("bias", self.bias, np.float64, None)
        require_array("weights", self.weights, np.float64, len(self.bias), len(self.features))

    def apply(self, values: Array) -> Array:
        sums = np.zeros((self.target_count, len(values)))
        for column, weights in zip(values.T, self.weights.T, strict=True):
            nonzero = np.flatnonzero(weights)
            sums[nonzero] += weights[nonzero, None] * column
        return (sums.T + self.bias).astype(values.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Reduction(BaseStep):
    """An operation across all its features. Sums are added in order, in float64.

    `softmax`, `normalize` (division by the sum, or `fallback` where that is 0) and `sort` (ascending, NaN
    last) give a result for each feature. `argmax` gives one: the index of the first NaN, or else of the
    first maximum.
    """

    operation: ReductionOperation
    features: tuple[int, ...]
    fallback: float = 0.0
    _: KW_ONLY
    targets: tuple[int, ...] = ()
    precision: Precision = "float64"
    typed_by: ColumnGroups = ()

    @property
    def target_count(self) -> int:
        return 1 if self.operation == "argmax" else len(self.features)

    def validate(self) -> None:
        require(self.operation in get_args(ReductionOperation), f"unknown operation {self.operation!r}")
        require(self.features, "a reduction needs at least one feature")

    def apply(self, values: Array) -> Array:
        if self.operation == "argmax":
            return values.argmax(axis=1, keepdims=True).astype(values.dtype)
        if self.operation == "sort":
            return np.sort(values, axis=1)
        if self.operation == "softmax":
            values = _exp(values - values.max(axis=1, keepdims=True))
        sums = values.cumsum(axis=1, dtype=np.float64)[:, -1:].astype(values.dtype)
        return np.where(sums == 0, values.dtype.type(self.fallback), values / sums)


STEP_TYPES: dict[str, type[BaseStep]] = {
    **dict.fromkeys(_FUNCTIONS, Step),
    **dict.fromkeys(get_args(ReductionOperation), Reduction),
    "lookup": Lookup,
    "interpolate": Interpolation,
    "piecewise": Piecewise,
    "linear": Linear,
}


def count_slots(steps: Sequence[BaseStep], input_count: int) -> int:
    """The length of the vector after `steps`. Raises `ModelError` if one reads a slot that has no value."""
    slot_count = input_count
    for index, step in enumerate(steps):
        require(isinstance(step, BaseStep), f"steps[{index}] is not a step")
        require(
            all(0 <= slot < slot_count for slot in step.features),
            f"steps[{index}] reads an unknown feature; expected 0 to {slot_count - 1}",
        )
        written = step.written_slots
        require(
            len(set(written)) == len(written) == step.target_count,
            f"steps[{index}] needs {step.target_count} distinct targets",
        )
        require(
            not step.targets or step.targets == step.features or set(step.targets).isdisjoint(step.features),
            f"steps[{index}] must work in place or write to slots that it does not read",
        )
        for slot in written:
            require(0 <= slot <= slot_count < MAX_SLOTS, f"steps[{index}] writes slot {slot} of {slot_count}")
            slot_count += slot == slot_count
    return slot_count


def apply_steps(steps: Sequence[BaseStep], values: Array, precisions: Sequence[str] | None = None) -> Array:
    """Run `steps` on (rows, inputs) values, and return all (rows, slots) values in float64.

    precisions: the dtype of each step, in place of its own `precision`.
    """
    slots = np.empty((len(values), count_slots(steps, values.shape[1])), order="F")
    slots[:, : values.shape[1]] = values
    with np.errstate(all="ignore"):
        for index, step in enumerate(steps):
            precision = precisions[index] if precisions else step.precision
            inputs = slots[:, step.features].astype(precision, copy=False)
            if step.operation in CHECKS and (rejected := CHECKS[step.operation](inputs)).any():
                row, position = np.argwhere(rejected)[0].tolist()
                raise CheckError(row, index, step.features[position])
            slots[:, step.written_slots] = step.apply(inputs)
    return slots
