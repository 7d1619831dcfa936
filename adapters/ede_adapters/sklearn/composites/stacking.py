"""Readers for `StackingClassifier` and `StackingRegressor` with a linear final estimator."""

from dataclasses import replace
from typing import Any

import numpy as np

from ede_adapters.sklearn.composites.members import (
    AddedMember,
    add_members,
    build_composite_reading,
    read_member,
)
from ede_adapters.sklearn.estimators import get_classes, get_column_names, get_sklearn_class_name
from ede_core import (
    Array,
    Composite,
    CompositeBuilder,
    Head,
    Linear,
    ModelError,
    Reading,
    Slots,
    StageSequence,
    Trees,
    build_linear_model,
    require,
)

_MAX_WEIGHT = 1e3


def read_stacking(model: Any) -> Reading:
    require(
        not isinstance(getattr(model, "_label_encoder", None), list),
        "a multi-label StackingClassifier is not supported. Use OneVsRestClassifier around a binary one.",
    )
    builder, classes = CompositeBuilder(), get_classes(model)
    final = read_member(model, model.final_estimator_, "the final estimator").sequence
    parts = [member.sequence for member in final.members] if isinstance(final, Composite) else [final]
    linear_parts = [_require_linear(model, part) for part in parts]
    # `stack_method_` has no entries for dropped estimators.
    members = add_members(builder, model, model.estimators_, _estimate_weights(model, linear_parts))
    inputs: Slots = ()
    for member, method in zip(members, model.stack_method_, strict=True):
        inputs += _add_response(member, method, is_binary=len(classes or ()) == 2)

    margins = tuple(
        slot for part in linear_parts for slot in _add_linear_margins(builder, model, part, inputs)
    )
    decisions: Slots = ()
    if isinstance(final, Composite):
        margins, decisions = final.add_margins(builder, margins), final.add_decisions(builder, margins)
    head = replace(final.head, base=(0.0,) * len(margins), divisor=1.0, offset=None, classes=classes)
    return build_composite_reading(
        model, builder.build(margins, head, "linear", decisions=decisions), members
    )


def _require_linear(model: Any, sequence: StageSequence) -> Trees:
    if not (
        isinstance(sequence, Trees)
        and sequence.linear_leaves is not None
        and not (len(sequence.feature) or sequence.schema.categorical)
    ):
        raise ModelError(
            f"the final estimator of this {get_sklearn_class_name(model)}, "
            f"{type(model.final_estimator_).__name__}, is not a linear model of numeric inputs. Use a "
            "logistic or linear regression, or ede.accelerate."
        )
    return sequence


def _get_coefficients(trees: Trees) -> tuple[Array, Array]:
    """Return the (outputs, features) weights and (outputs,) bias of trees that are single linear leaves."""
    leaves = trees.linear_leaves
    assert leaves is not None
    weights = np.zeros((trees.head.n_outputs, trees.schema.n_features))
    term_outputs = np.repeat(trees.first_output, np.diff(leaves.term_starts))
    np.add.at(weights, (term_outputs, leaves.features), leaves.coefficients)
    return weights, np.bincount(trees.first_output, leaves.constants, len(weights)) + trees.head.base


def _estimate_weights(model: Any, parts: list[Trees]) -> list[float] | None:
    """Each member's coefficient, if the final estimator has one output and reads the responses directly."""
    if parts[0].head.n_outputs > 1 or parts[0].schema.transforms_columns:
        return None
    coefficients = _get_coefficients(parts[0])[0][0]
    return coefficients[: len(model.estimators_)].clip(-_MAX_WEIGHT, _MAX_WEIGHT).tolist()


def _add_response(member: AddedMember, method: str, *, is_binary: bool) -> Slots:
    if method == "predict_proba":
        return member.add_probabilities()[is_binary:]
    if method == "decision_function":
        return member.get_decisions()
    require(method == "predict", f"stack_method={method!r} is not supported. Use 'auto'.")
    return member.add_predictions()


def _add_linear_margins(builder: CompositeBuilder, model: Any, final: Trees, inputs: Slots) -> Slots:
    """Apply `final` to `inputs`. Its terms in passed-through columns become a member of their own."""
    schema, (weights, bias) = final.schema, _get_coefficients(final)
    expected_count = len(inputs) + (model.n_features_in_ if model.passthrough else 0)
    require(
        len(schema.columns) == expected_count,
        f"the final estimator takes {len(schema.columns)} columns, but the stack gives {expected_count}.",
    )
    is_passed = np.array([min(columns) >= len(inputs) for columns in schema.feature_columns])
    require(
        all(max(columns) < len(inputs) for columns in np.array(schema.feature_columns)[~is_passed]),
        "the final estimator's pipeline mixes passed-through columns with the members' results. "
        "Remove that step, or set passthrough=False.",
    )
    steps = tuple(replace(step, typed_by=()) for step in schema.steps)  # type: ignore[type-var]
    # Features of the other kind get a placeholder input, and are then left out.
    slots = builder.inline_steps(
        steps, [inputs[min(source, len(inputs) - 1)] for source in schema.source_columns]
    )
    features = tuple(slots[slot] for slot in np.array(schema.feature_slots)[~is_passed].tolist())
    totals = builder.add_step(Linear(features, np.ascontiguousarray(weights[:, ~is_passed]), bias))
    if is_passed.any():
        final = replace(final, schema=replace(schema, steps=steps))
        passthrough = _build_passthrough_model(model, final, weights, is_passed)
        totals = builder.add_weighted_sum([totals, builder.add_model(passthrough)], [1.0, 1.0])
    return final.head.add_margins(builder, totals)


def _build_passthrough_model(model: Any, final: Trees, weights: Array, is_passed: Array) -> Trees:
    schema, names = final.schema, get_column_names(model)
    response_count = len(schema.columns) - len(names)
    columns = zip(schema.columns[response_count:], names, strict=True)
    schema = replace(
        schema,
        columns=tuple(replace(column, name=name) for column, name in columns),
        sources=tuple(max(source - response_count, 0) for source in schema.source_columns),
        selected=tuple(np.array(schema.feature_slots)[is_passed].tolist()),
    )
    head = Head((0.0,) * len(weights), precision=final.head.precision)
    return build_linear_model(schema, head, weights[:, is_passed])


READERS = dict.fromkeys(("StackingClassifier", "StackingRegressor"), read_stacking)
