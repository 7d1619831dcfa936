"""Folds a Pipeline's preprocessing into its model's schema, so that the model reads the input columns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ede_adapters.sklearn.estimators import (
    FRAMEWORK,
    get_column_names,
    suppress_warnings,
)
from ede_adapters.sklearn.pipeline.features import Block, Feature, iterate_column_features
from ede_adapters.sklearn.pipeline.folding import fold_features
from ede_adapters.sklearn.pipeline.inner_schema import trace_schema
from ede_adapters.sklearn.pipeline.operations import Apply, Arithmetic, Check, Monotone
from ede_adapters.sklearn.pipeline.transformers import (
    ACCELERATE_HINT,
    Steps,
    flatten_steps,
    get_branches,
    get_step_kind,
    require_supported,
    trace_step,
)
from ede_adapters.support_vectors import SupportVectors
from ede_core import Absent, Answers, Composite, Reading, Schema, Trees, read_model, require


def read_pipeline(pipeline: Any) -> Reading:
    steps = list(flatten_steps("", pipeline))
    require(steps, "the pipeline has no model. End it with a fitted ensemble.")
    return _read_steps(steps[:-1], steps[-1][1])


def read_feature_elimination(model: Any) -> Reading:
    """RFE and RFECV predict with an estimator fitted on the columns that they select."""
    return _read_steps([(type(model).__name__.lower(), model)], model.estimator_)


def _read_steps(steps: Steps, model: Any) -> Reading:
    if not steps:
        return read_model(model)
    require_supported(*steps[0])
    all_names, indices = _find_input_columns(steps[0][1])
    block = Block(tuple(Feature(index, frozenset({index})) for index in range(len(all_names))))
    with suppress_warnings():
        for name, step in steps:
            block = trace_step(name, step, block)
    reading = read_model(model)
    if block.is_sparse and reading.source.startswith(FRAMEWORK) and isinstance(reading.sequence, Trees):
        # scikit-learn's trees accept NaN in dense input only.
        block = block.validate(Check(allow_missing=False))

    sequence = reading.sequence
    members = [m.sequence for m in sequence.members] if isinstance(sequence, Composite) else [sequence]
    require(
        all(isinstance(member, Trees | SupportVectors) for member in members),
        f"a Pipeline cannot be folded into the stages of {type(model).__name__}. {ACCELERATE_HINT}",
    )
    models = [(member, trace_schema(member.schema, model, block)) for member in members]
    names = {index: all_names[index] for index in indices}
    # An inner pipeline may drop some of the outer one's features.
    folded = fold_features(models, block.dropped + block.features, names)
    results = (
        replace(new, schema=_set_input_rules(new.schema, old.schema, steps, features, all_names))
        for new, (old, features) in zip(folded, models, strict=True)
    )
    sequence = (
        sequence.map_members(lambda _: next(results)) if isinstance(sequence, Composite) else next(results)
    )
    oracle = reading.oracle and partial(_compute_answers, steps, reading.oracle)
    return replace(reading, sequence=sequence, source=f"{reading.source}, in a pipeline", oracle=oracle)


def _set_input_rules(
    schema: Schema, inner: Schema, steps: Steps, features: list[Feature], training_names: list[str | None]
) -> Schema:
    """Return the folded `schema` with its rules for sparse matrices, arrays and Polars frames."""
    schema = replace(schema, absent=_find_absent_rule(inner, steps, features))
    if schema.absent == "missing" and not all(column.allow_missing for column in schema.columns):
        # A step rejects NaN but accepts absent entries, and the schema cannot distinguish them.
        schema = replace(schema, absent="error")
    if not (schema.steps or schema.categorical):
        schema = replace(schema, integer_arrays=inner.integer_arrays)
    if len(schema.columns) < len(training_names):
        schema = replace(schema, training_names=tuple(map(str, training_names)))
    if any(_returns_polars(step) for _, step in steps):
        # A later step would widen the float32 that an earlier one kept.
        columns = (
            replace(c, narrow_floats="refused") if c.narrow_floats == "kept" else c for c in schema.columns
        )
        schema = replace(schema, columns=tuple(columns))
    return schema


def _returns_polars(step: Any) -> bool:
    from sklearn.utils._set_output import _get_output_config

    return bool(_get_output_config("transform", step)["dense"] == "polars")


def _find_input_columns(first: Any) -> tuple[list[str | None], list[int]]:
    """Return the names of the columns that the `first` step was fitted on, and the indices that it needs."""
    kind = get_step_kind(first)
    if kind == "FeatureUnion":
        heads = [next(flatten_steps(name, part), None) for name, part, _ in get_branches(first)]
        for head in filter(None, heads):
            require_supported(*head)
        parts = [_find_input_columns(step) for _, step in filter(None, heads)]
        require(parts, f"the pipeline's FeatureUnion has no fitted transformer. {ACCELERATE_HINT}")
        names, needed = parts[0][0], {index for _, indices in parts for index in indices}
        return names, list(range(len(names))) if None in heads else sorted(needed)
    require(
        getattr(first, "n_features_in_", None) is not None,
        f"the pipeline's {type(first).__name__} is not fitted. Call the pipeline's fit first.",
    )
    names = get_column_names(first)
    if kind == "category_encoders" and not all(isinstance(name, str) for name in first.feature_names_in_):
        names = [None] * len(names)
    if kind == "ColumnTransformer" and names[0] is not None:
        # It selects by name, and does not need the columns that it drops.
        return names, sorted({int(i) for *_, indices in get_branches(first) for i in indices or ()})
    return names, list(range(len(names)))


def _find_absent_rule(schema: Schema, steps: Steps, features: list[Feature]) -> Absent:
    """Return the meaning of an absent entry when the pipeline's own input is a sparse matrix."""
    for feature in iterate_column_features(features):
        is_tabulated = False
        for op in feature.ops:
            # Tables describe dense input. Sparse input skips the quantiles, and is scaled by reciprocals.
            is_tabulated |= isinstance(op, Monotone | Apply)
            is_quantile = isinstance(op, Monotone) and op.name == "quantile"
            if is_quantile or (is_tabulated and isinstance(op, Arithmetic) and op.reciprocal is not None):
                return "error"
    for _, step in steps:
        kind = get_step_kind(step)
        if kind in ("PCA", "IncrementalPCA", "TruncatedSVD"):
            return "zero"
        if not (kind.endswith("Scaler") or kind == "selector"):
            return "zero" if schema.absent == "zero" else "error"
    return schema.absent


def _compute_answers(steps: Steps, inner: Callable[[Any], Answers], X: Any) -> Answers:
    # A step with copy=False would overwrite the caller's rows.
    X = X.copy() if hasattr(X, "copy") else X
    with suppress_warnings():
        for _, step in steps:
            X = step.transform(X)
        return inner(X)


READERS = {"Pipeline": read_pipeline, "RFE": read_feature_elimination, "RFECV": read_feature_elimination}
