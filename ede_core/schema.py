"""The schema: how input columns become the features that stages read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from ede_core.arrays import PRECISIONS, Label, Precision, require_in_range
from ede_core.errors import require
from ede_core.levels import LevelType
from ede_core.steps import BaseStep, Step, count_slots
from ede_core.text_hash import hash_category

MAX_COLUMNS = 2**20

Unseen = Literal["missing", "other", "error"]
Absent = Literal["zero", "missing", "error"]
NarrowFloats = Literal["widened", "kept", "refused"]

NULL_IS_MISSING, NULL_IS_REFUSED = -1, -2


@dataclass(frozen=True)
class Column:
    """One input column.

    A column with `levels` is categorical: a value is encoded as its index among them. `unseen` decides
    whether any other value is missing, gets the code `len(levels)`, or is an error.

    level_type: unless "plain", the levels are the canonical text of dates, periods or intervals; or, if
        "hashed", each level stands for every text or integer that has the same `hash_category`.
    null_codes: what NaN, `None` and `pandas.NA` become in a container that the framework accepts: a code,
        `NULL_IS_MISSING` or `NULL_IS_REFUSED`. Empty if they are all missing, as in any other container.
    narrow_floats: what happens to float32 in a Polars or Arrow table before the steps. A scaler widens it
        to float64; a step that first converts the table to an array keeps it.
    refused_dtypes: input dtypes for which the framework computes a function in too low a precision.
    """

    name: str | None = None
    levels: tuple[Label, ...] | None = None
    unseen: Unseen = "missing"
    allow_missing: bool = True
    allow_infinite: bool = True
    level_type: LevelType = "plain"
    null_codes: tuple[int, ...] = ()
    narrow_floats: NarrowFloats = "widened"
    refused_dtypes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.name is None or isinstance(self.name, str), "a column's name must be text")
        require(self.unseen in get_args(Unseen), f"unknown rule for unseen levels: {self.unseen!r}")
        require(self.level_type in get_args(LevelType), f"unknown level_type {self.level_type!r}")
        require(self.narrow_floats in get_args(NarrowFloats), f"unknown narrow_floats {self.narrow_floats!r}")
        require(len(self.null_codes) in (0, 3), "null_codes must have 3 entries: for NaN, None and pandas.NA")
        max_code = NULL_IS_MISSING if self.levels is None else len(self.levels) - (self.unseen != "other")
        require_in_range("null_codes", self.null_codes, NULL_IS_REFUSED, max_code)
        if self.levels is not None:
            require(
                all(isinstance(level, Label) and level == level for level in self.levels),
                f"the levels of column {self.name!r} must be text, numbers or booleans. Train on their names",
            )
            require(len(self.codes) == len(self.levels), f"column {self.name!r} repeats a level")
        if self.level_type == "hashed":
            require(
                self.levels
                and float not in map(type, self.levels)
                and len(self.hash_codes) == len(self.codes),
                f"the hashed column {self.name!r} needs text or integer levels with distinct hashes",
            )

    @cached_property
    def codes(self) -> dict[Label, int]:
        return {level: code for code, level in enumerate(self.levels or ())}

    @cached_property
    def hash_codes(self) -> dict[int, int]:
        """The code of each level's hash. Raises `ValueError` if a level cannot be hashed."""
        return {hash_category(level): code for level, code in self.codes.items()}

    def find_hashed_code(self, value: object) -> int | None:
        """The code of the level with the hash of `value`, if any. Raises `ValueError` for an invalid type."""
        # Arrays and nullable columns turn integers into floats. If "1.0" is a level, 1.0 is ambiguous.
        if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 2**53:
            value = value if hash_category(str(value)) in self.hash_codes else int(value)
        return self.hash_codes.get(hash_category(value))

    @cached_property
    def is_text(self) -> bool:
        return any(isinstance(level, str) for level in self.levels or ())


@dataclass(frozen=True)
class MissingRange:
    """In these features, values from `low` to `high` inclusive count as missing."""

    features: tuple[int, ...]
    low: float
    high: float


@dataclass(frozen=True)
class Schema:
    """Columns become features in this order: levels, `sources`, `steps`, `selected`, `precision`, `missing`.

    sources: the column that each slot starts with; `None` if slot j is column j.
    selected: the slot that holds each feature after `steps`; `None` if every slot is a feature.
    precision: the dtype that features are rounded to. "float64" leaves float32 input unchanged.
    integer_arrays: the dtype that an integer array (not a table) is first converted to.
    arrays_hold_codes: outside a table, numbers in a categorical column are codes rather than levels.
    absent: the meaning of an entry that a sparse matrix does not store.
    requires_names: rows without column names are refused, because the members of a composite would read
        their category numbers differently.
    arrow_holds_codes: the framework reads numbers in a Polars or Arrow table as codes, so a number that is
        both a valid code and not that code's level is refused there.
    training_names: if the model ignores some training columns, the names of all of them, in order. An array
        may then have either these columns or `columns`.
    """

    columns: tuple[Column, ...]
    precision: Precision = "float64"
    sources: tuple[int, ...] | None = None
    steps: tuple[BaseStep, ...] = ()
    missing: tuple[MissingRange, ...] = ()
    integer_arrays: Precision = "float64"
    arrays_hold_codes: bool = False
    absent: Absent = "zero"
    selected: tuple[int, ...] | None = None
    requires_names: bool = False
    arrow_holds_codes: bool = False
    training_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.columns and self.source_columns and self.n_features, "a model needs at least one column")
        require(
            max(len(self.columns), self.n_features) <= MAX_COLUMNS,
            f"a model can have at most {MAX_COLUMNS:,} columns",
        )
        require(self.precision in PRECISIONS and self.integer_arrays in PRECISIONS, "unknown precision")
        require(self.absent in get_args(Absent), f"unknown rule for absent entries: {self.absent!r}")
        require(len({column.name is None for column in self.columns}) == 1, "name every column or none")
        require(self.names is None or len(set(self.names)) == len(self.names), "two columns share a name")
        require(
            not self.training_names or set(self.training_names) > set(self.names or [None]),
            "training_names must hold the name of every column, and at least one more",
        )
        require_in_range("sources", self.sources or (), 0, len(self.columns) - 1)
        require_in_range("selected", self.selected or (), 0, self.slot_count - 1)
        for group in self.dtype_groups:
            require_in_range("typed_by", group, 0, len(self.columns) - 1)
        for rule in self.missing:
            require_in_range("the features of a missing range", rule.features, 0, self.n_features - 1)

    @property
    def source_columns(self) -> tuple[int, ...] | range:
        return range(len(self.columns)) if self.sources is None else self.sources

    @cached_property
    def slot_count(self) -> int:
        return count_slots(self.steps, len(self.source_columns))

    @property
    def feature_slots(self) -> tuple[int, ...] | range:
        return range(self.slot_count) if self.selected is None else self.selected

    @cached_property
    def n_features(self) -> int:
        return len(self.feature_slots)

    @cached_property
    def feature_columns(self) -> tuple[frozenset[int], ...]:
        """The input columns that each feature depends on."""
        slots = {slot: frozenset({column}) for slot, column in enumerate(self.source_columns)}
        for step in self.steps:
            inputs = [slots[slot] for slot in step.features]
            if not step.is_elementwise:
                inputs = [frozenset[int]().union(*inputs)] * step.target_count
            slots.update(zip(step.written_slots, inputs, strict=True))
        return tuple(slots[slot] for slot in self.feature_slots)

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        return None if self.columns[0].name is None else tuple(str(column.name) for column in self.columns)

    @cached_property
    def categorical(self) -> tuple[int, ...]:
        """The indices of the columns that have levels."""
        return tuple(i for i, column in enumerate(self.columns) if column.levels is not None)

    @cached_property
    def mixes_levels(self) -> bool:
        """Whether arrays hold codes, and some columns have text levels while others have numeric ones."""
        return self.arrays_hold_codes and len({self.columns[i].is_text for i in self.categorical}) > 1

    @cached_property
    def dtype_groups(self) -> frozenset[tuple[int, ...]]:
        """The groups of columns whose input dtypes decide the precision of a step."""
        return frozenset(group for step in self.steps for group in step.typed_by)

    @cached_property
    def stacked_groups(self) -> tuple[tuple[int, ...], ...]:
        """The `dtype_groups` that a pipeline converts to one array before any cast to float."""
        is_stacked = [column.narrow_floats != "widened" for column in self.columns]
        return tuple(sorted(group for group in self.dtype_groups if any(is_stacked[i] for i in group)))

    @cached_property
    def dtype_restricted_columns(self) -> tuple[int, ...]:
        return tuple(index for index, column in enumerate(self.columns) if column.refused_dtypes)

    @cached_property
    def for_sparse(self) -> Schema:
        """The schema for sparse input, in which divisions that have `reciprocals` are multiplications."""
        steps = tuple(
            replace(s, operation="multiply", operands=s.reciprocals, reciprocals=(), rounds_operands=False)
            if isinstance(s, Step) and s.reciprocals
            else s
            for s in self.steps
        )
        return replace(self, steps=steps)

    @cached_property
    def unread(self) -> frozenset[int]:
        """The indices of the columns that no feature reads, which may hold any value."""
        return frozenset(range(len(self.columns))).difference(self.source_columns)

    @cached_property
    def restricted(self) -> bool:
        """Whether any column refuses missing or infinite values."""
        return not all(column.allow_missing and column.allow_infinite for column in self.columns)

    @cached_property
    def transforms_columns(self) -> bool:
        """Whether features differ from the encoded columns by more than rounding to `precision`."""
        return bool(self.steps or self.missing or self.sources is not None or self.selected is not None)

    @cached_property
    def is_plain(self) -> bool:
        """Whether an array of finite floats already holds the features, up to rounding to `precision`."""
        needs_encoding = self.categorical and not self.arrays_hold_codes
        return not (needs_encoding or self.transforms_columns or self.requires_names)

    @cached_property
    def ready_types(self) -> frozenset[np.dtype]:
        """The array dtypes that need neither conversion nor checks."""
        is_ready = self.is_plain and not self.restricted
        return frozenset(map(np.dtype, ("float32", self.precision) if is_ready else ()))

    def describe_column(self, index: int) -> str:
        """Name a column for an error message."""
        return f"column {index}" if self.names is None else f"column {self.names[index]!r}"
