"""Determines the values that an input column may hold, and tabulates the features encoded from it."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import require_single_missing_category
from ede_adapters.sklearn.pipeline.features import Feature
from ede_adapters.sklearn.pipeline.operations import (
    Apply,
    Arithmetic,
    Check,
    Encode,
    Impute,
    Indicate,
    Monotone,
    Op,
    apply_ops,
    get_level_key,
    make_unseen_value,
)
from ede_adapters.sklearn.pipeline.transformers import ACCELERATE_HINT
from ede_core import (
    NULL_IS_MISSING,
    NULL_IS_REFUSED,
    NULL_VALUES,
    Array,
    Column,
    Label,
    LevelType,
    NarrowFloats,
    Unseen,
    is_missing,
    require,
)

UNSEEN, MISSING = -2, -1


class InputColumn:
    """A column's cases are its `levels`, then any other value (`UNSEEN`), then a null (`MISSING`).

    An encoded feature is constant within each case, so a table of the cases describes it completely.
    """

    def __init__(self, index: int, name: str | None, features: Sequence[Feature]) -> None:
        self.index, self.label = index, index if name is None else name
        self.is_categorical = all(f.encoding_prefix for f in features) and any(f.is_encoded for f in features)
        # The outputs of a one-hot encoder share a prefix and reject the same cases, so one represents all.
        encoded = {feature.encoding_prefix: feature for feature in features if self.is_tabulated(feature)}
        numeric = [feature for feature in features if not self.is_tabulated(feature)]
        encoders = (op for prefix in encoded for op in prefix if isinstance(op, Encode))
        level_type: LevelType = next((op.level_type for op in encoders if op.level_type != "plain"), "plain")
        require(
            self.is_categorical or level_type == "plain",
            f"the pipeline reads column {self.label!r} both as numbers and as {level_type} categories. "
            f"{ACCELERATE_HINT}",
        )
        self.levels = self._collect_levels(encoded, level_type)
        # A schema has one kind of missing value, which represents the kind seen in training.
        missing = None if any(feature.has_none_category for feature in encoded.values()) else np.nan
        cases = np.array([*self.levels, make_unseen_value(self.levels), missing], object)
        self._prefix_results = {prefix: apply_ops(prefix, cases) for prefix in encoded}

        rejected = np.zeros(len(cases), bool)
        for prefix, feature in encoded.items():
            results, rejected_by_prefix = self._prefix_results[prefix]
            rejected |= rejected_by_prefix | apply_ops(feature.ops[len(prefix) :], results)[1]
        self._is_kept = np.r_[~rejected[:UNSEEN], True, True]
        self.levels = [level for level, is_kept in zip(self.levels, self._is_kept, strict=False) if is_kept]

        allow_missing = not rejected[MISSING] and all(map(_accepts_missing, numeric))
        null_codes = self._find_null_codes(encoded, numeric)
        if self.is_categorical:
            unseen: Unseen = "error" if rejected[UNSEEN] else "other"
            self.column = Column(
                name, tuple(self.levels), unseen, allow_missing, level_type=level_type, null_codes=null_codes
            )
        else:
            functions = [op for feature in numeric for op in feature.ops if isinstance(op, Monotone)]
            self.column = Column(
                name,
                allow_missing=allow_missing,
                allow_infinite=not encoded and all(map(_accepts_infinity, numeric)),
                null_codes=null_codes,
                narrow_floats=_find_narrow_float_rule(numeric),
                refused_dtypes=tuple(sorted({dtype for op in functions for dtype in op.refused_dtypes})),
            )

    def _find_null_codes(
        self, encoded: dict[tuple[Op, ...], Feature], numeric: Sequence[Feature]
    ) -> tuple[int, ...]:
        """Return `Column.null_codes`: for each kind of null, the case that the encoders treat it as."""
        codes = []
        for null in NULL_VALUES:
            is_same_case, is_rejected = np.ones(self._is_kept.sum(), bool), False
            for prefix in encoded:
                result, rejected = apply_ops(prefix, np.array([null], object))
                is_same_case &= self._prefix_results[prefix][0][self._is_kept] == result[0]
                is_rejected |= rejected[0]
            if null is None and any(map(_skips_imputing_none, numeric)):
                codes.append(NULL_IS_REFUSED)
            elif is_rejected or is_same_case[MISSING]:  # where the framework raises, a null is missing
                codes.append(NULL_IS_MISSING)
            else:
                is_encodable = self.is_categorical and is_same_case.any()
                codes.append(int(is_same_case.argmax()) if is_encodable else NULL_IS_REFUSED)
        return () if set(codes) == {NULL_IS_MISSING} else tuple(codes)

    def is_tabulated(self, feature: Feature) -> bool:
        """Whether `feature` is described by `tabulate`, rather than computed from the column's number."""
        return self.is_categorical or feature.is_encoded

    def _collect_levels(self, prefixes: Iterable[tuple[Op, ...]], level_type: LevelType) -> list[Label]:
        """Return the non-missing values that an encoder or an imputer compares the column with."""
        levels: dict[Any, Label] = {}
        for op in (op for prefix in prefixes for op in prefix if isinstance(op, Encode | Impute | Indicate)):
            values = op.categories if isinstance(op, Encode) else [op.marker]
            require_single_missing_category(self.label, [] if _lists_every_null(op) else values)
            # A hashed level is only a preimage, so a real value with the same hash replaces it.
            is_preimage = isinstance(op, Encode) and op.level_type == "hashed"
            for value in (value for value in values if not is_missing(value)):
                key = get_level_key(value, level_type)
                if key not in levels or (level_type == "hashed" and not is_preimage):
                    levels[key] = value
        return list(levels.values())

    def tabulate(self, feature: Feature, input_dtype: type = np.float64) -> Array:
        """Return the float64 value of an encoded feature in each case, if numeric columns have that dtype."""
        prefix = feature.encoding_prefix
        values, _ = apply_ops(feature.ops[len(prefix) :], self._prefix_results[prefix][0], input_dtype)
        return values.astype(np.float64)[self._is_kept]

    @property
    def is_possible(self) -> Array:
        """The mask of the cases that the schema accepts."""
        flags = [self.column.unseen != "error", self.column.allow_missing]
        return np.append(np.ones(len(self.levels), bool), flags)


def _lists_every_null(op: Op) -> bool:
    """True for the encoding of an inner model's column, whose `null_codes` already resolve the nulls."""
    return isinstance(op, Encode) and any(value is NULL_VALUES[-1] for value in op.categories[-1:])


def _skips_imputing_none(feature: Feature) -> bool:
    """Whether None reaches an imputer that looks for NaN, before any cast to float."""
    for op in feature.ops:
        if isinstance(op, Impute | Indicate):
            return isinstance(op.marker, float) and is_missing(op.marker)
        if not isinstance(op, Check) or op.conversion == "float":
            break
    return False


def _find_narrow_float_rule(features: Sequence[Feature]) -> NarrowFloats:
    """Return what the first conversion of each feature does to float32 in a Polars or Arrow table."""
    rules: set[NarrowFloats] = set()
    for feature in features:
        first = next((op for op in feature.ops if not isinstance(op, Check) or op.conversion), None)
        if isinstance(first, Check) and first.conversion == "float":
            rules.add("widened")
        elif any(not isinstance(op, Check) or op.conversion == "float" for op in feature.ops):
            # A function converts its whole table, whose other columns are not tracked.
            rules.add("kept" if isinstance(first, Check) else "refused")
    return "refused" if len(rules) > 1 else next(iter(rules), "widened")


def _accepts_missing(feature: Feature) -> bool:
    for op in feature.ops:
        match op:
            case Impute():
                return isinstance(op.fill, Real)
            case Indicate() | Encode() | Arithmetic(operation="fill"):
                return True
            case Apply() if not np.isnan(op.evaluate(np.array([np.nan]))[0]):
                return True
            case Check(allow_missing=False):
                return False
    return True


def _accepts_infinity(feature: Feature) -> bool:
    """Checks after a nonlinear function become steps instead, since the function may be finite there."""
    for op in feature.ops:
        if isinstance(op, Monotone | Apply):
            break
        if isinstance(op, Check) and not op.allow_infinite:
            return False
    return True
