"""Lowers a feature's operations to those that a schema can run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real

import numpy as np

from ede_adapters.sklearn.pipeline.breakpoints import (
    build_exact_match,
    build_piecewise,
    invert_arithmetic,
    tabulate_function,
)
from ede_adapters.sklearn.pipeline.operations import (
    FLOAT64,
    PRECISIONS,
    Apply,
    Arithmetic,
    Check,
    Encode,
    Impute,
    Indicate,
    Lookup,
    Monotone,
    Numeric,
    Op,
    Sum,
    apply_ops,
    get_dtype_column_groups,
)
from ede_adapters.sklearn.pipeline.transformers import ACCELERATE_HINT
from ede_core import CHECKS, Array, Interpolation, Piecewise, is_missing, require

type Primitive = Arithmetic | Apply | Sum

_MONOTONE_OPERATIONS = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "minimum",
    "maximum",
    "fill",
    "blank",
    "copy",
)


def lower_ops(ops: Sequence[Op], breakpoints: Array | None) -> tuple[Primitive, ...]:
    """Return schema operations that are equivalent to `ops`.

    breakpoints: all that the result is compared with, or None if its value is used. With breakpoints, the
        result may differ from the framework's, but is on the same side of each of them.
    """
    numeric = list(_expand_ops(ops))
    if any(isinstance(op, Monotone) for op in numeric):
        return _merge_tables(_replace_functions(numeric, breakpoints))
    return _merge_tables([op for op in numeric if not isinstance(op, Monotone)])


def _expand_ops(ops: Sequence[Op]) -> Iterator[Numeric]:
    # Until the first nonlinear function, the checks of the input column imply those on the feature.
    is_nonlinear = False
    for op, following in pairwise([*ops, None]):
        match op:
            case Check():
                if op.requires_positive:
                    yield Arithmetic("require_positive")
                if is_nonlinear and not op.allow_missing:
                    yield Arithmetic("require_number")
                if is_nonlinear and not op.allow_infinite:
                    yield Arithmetic("require_finite")
            case Impute() | Indicate():
                if isinstance(op.marker, Real) and not is_missing(op.marker):
                    yield Arithmetic("blank", float(op.marker), op.types)
                if isinstance(op, Indicate):
                    yield Apply(build_piecewise((np.empty(0), np.array([0.0, 1.0]))))
                elif isinstance(op.fill, Real):
                    yield Arithmetic("fill", float(op.fill), op.types)
            case Encode():
                assert isinstance(following, Lookup)
                yield from _expand_encoder(op, following)
            case Arithmetic() | Apply() | Monotone():
                is_nonlinear |= not isinstance(op, Arithmetic)
                yield op


def _expand_encoder(encode: Encode, lookup: Lookup) -> Iterator[Numeric]:
    """Expand an encoder of computed values. Cases that it rejects become infinite, and then fail a check."""
    require(
        encode.level_type == "plain",
        f"the pipeline computes the numbers of a column with {encode.level_type} categories. "
        f"{ACCELERATE_HINT}",
    )
    keys = np.array(
        [value for value in encode.categories if isinstance(value, Real) and value == value], float
    )
    indices = np.append(encode.apply(keys), [len(encode.categories), *encode.apply(np.array([np.nan]))])
    values = lookup.apply(indices).astype(np.float64)
    if encode.refuses_unseen:
        values[indices == len(encode.categories)] = np.inf
    yield Apply(build_exact_match(keys, values))
    if encode.refuses_unseen:
        yield Arithmetic("require_finite")


def _replace_functions(ops: Sequence[Numeric], breakpoints: Array | None) -> list[Primitive]:
    """Replace each `Monotone` by a table if its result is only compared, and otherwise by its formula."""
    first = next(index for index, op in enumerate(ops) if isinstance(op, Monotone))
    lowered: list[Primitive] = []
    # The breakpoints on the current value, for each precision of the operations that depend on `types`.
    targets, types = None if breakpoints is None else [breakpoints] * len(PRECISIONS), FLOAT64
    for op in reversed(ops[first:]):
        is_check = isinstance(op, Arithmetic) and op.operation in CHECKS
        if targets is not None and not is_check and op.types != types:
            targets, types = [np.union1d(*targets)] * len(PRECISIONS), op.types
        if isinstance(op, Monotone):
            if targets is None:
                require(
                    op.formula is not None,
                    f"the pipeline applies {op.name}, which is supported before tree splits only, "
                    "not before a "
                    f"linear model, an SVM or a projection. {ACCELERATE_HINT}",
                )
                # Repeated values sit exactly on the jumps of a quantile transform, where rounding matters.
                require(
                    not any(map(_has_interpolation, lowered)),
                    f"the pipeline applies {op.name} and then a QuantileTransformer, "
                    f"which is supported before tree splits only. {ACCELERATE_HINT}",
                )
                lowered += reversed(op.formula or ())
                continue
            op = Apply(tabulate_function(op, targets), op.types)
        lowered.append(op)
        if isinstance(op, Apply) and isinstance(op.step, Piecewise):
            targets, types = [op.step.get_table(dtype)[0] for dtype in PRECISIONS], op.types
        elif targets is not None and is_check:
            # The preimages of the infinities are always included, which leaves the sign.
            targets = [np.union1d(values, [0.0]) for values in targets] if _checks_sign(op) else targets
        elif targets is not None and isinstance(op, Arithmetic) and op.operation in _MONOTONE_OPERATIONS:
            targets = [invert_arithmetic(op, *pair) for pair in zip(targets, PRECISIONS, strict=True)]
        else:
            targets = None
    return [op for op in ops[:first] if not isinstance(op, Monotone)] + lowered[::-1]


def _has_interpolation(op: Primitive) -> bool:
    if isinstance(op, Sum):
        return any(_has_interpolation(inner) for branch in op.branches for inner in branch)
    return isinstance(op, Apply) and isinstance(op.step, Interpolation)


def _checks_sign(op: Primitive) -> bool:
    return isinstance(op, Arithmetic) and op.operation == "require_positive"


def _merge_tables(ops: Sequence[Primitive]) -> tuple[Primitive, ...]:
    """Fold the operations that follow a step function into its table, where they use its dtype."""
    merged: list[Primitive] = []
    for op in ops:
        previous = merged[-1] if merged else None
        if isinstance(previous, Apply) and (composed := _compose_steps(previous, op)) is not None:
            merged[-1] = composed
        elif op != previous or not (isinstance(op, Arithmetic) and op.operation in CHECKS):
            merged.append(op)
    return tuple(merged)


def _compose_steps(first: Apply, second: Primitive) -> Apply | None:
    step = first.step
    if not isinstance(step, Piecewise) or isinstance(second, Sum):
        return None
    dtypes = PRECISIONS if len(step.float32_values) else (np.float64,)
    tables = [step.get_table(dtype) for dtype in dtypes]
    if isinstance(second, Arithmetic) and second.operation in CHECKS:
        can_fail = any(CHECKS[second.operation](values).any() for _, values in tables)
        return None if can_fail else first
    with np.errstate(all="ignore"):
        if first.types == second.types and len(dtypes) > 1:
            results = [
                second.evaluate(values.astype(dtype))
                for (_, values), dtype in zip(tables, dtypes, strict=True)
            ]
        elif first.types == FLOAT64 and not get_dtype_column_groups(second.types):
            tables = tables[-1:]
            results = [apply_ops([second], tables[0][1])[0]]
        else:
            return None
    pairs = [(edges, values) for (edges, _), values in zip(tables, results, strict=True)]
    return replace(first, step=build_piecewise(*pairs))
