"""Readers for `MultiOutputRegressor` and `OneVsRestClassifier`, which fit a member for each output."""

from typing import Any

from ede_adapters.sklearn.composites.members import (
    add_members,
    build_composite_reading,
    get_common_precision,
    replace_outputs,
)
from ede_adapters.sklearn.estimators import (
    get_classes,
    get_sklearn_class_name,
    is_sklearn_at_least,
)
from ede_core import Composite, CompositeBuilder, Head, Reading, Reduction, Slots, StepGraph, require


def read_multi_output_regressor(model: Any) -> Reading:
    builder, output_count = CompositeBuilder(), len(model.estimators_)
    members = add_members(
        builder, model, model.estimators_, [1.0] * output_count, first_outputs=range(output_count)
    )
    values = tuple(slot for member in members for slot in member.add_predictions())
    head = Head((0.0,) * output_count, precision=get_common_precision(members))
    return build_composite_reading(model, builder.build(values, head, "concatenation"), members)


def read_one_vs_rest(model: Any) -> Reading:
    from sklearn.base import is_regressor
    from sklearn.multiclass import _threshold_for_binary_predict

    builder, estimators, is_multilabel = CompositeBuilder(), model.estimators_, model.multilabel_
    # A label that is the same on all training rows has a constant predictor.
    constants = {
        index: float(estimator.y_[0])
        for index, estimator in enumerate(estimators)
        if get_sklearn_class_name(estimator) == "_ConstantPredictor"
    }
    outputs = [index for index in range(len(estimators)) if index not in constants]
    require(outputs, "every label of this OneVsRestClassifier is constant. Fit it on rows of two classes.")
    members = add_members(
        builder, model, [estimators[i] for i in outputs], [1.0] * len(outputs), first_outputs=outputs
    )
    first = members[0].estimator
    uses_decisions, has_probabilities = hasattr(first, "decision_function"), members[0].head.has_probabilities
    scores = {index: builder.add_constant(value)[0] for index, value in constants.items()}
    for index, member in zip(outputs, members, strict=True):
        if is_regressor(first):
            scores[index], has_probabilities = member.add_predictions()[0], False
        else:
            scores[index] = member.get_decisions()[0] if uses_decisions else member.add_probabilities()[1]
        sequence = member.reading.sequence
        require(
            not (uses_decisions and isinstance(sequence, Composite) and sequence.decision_slots),
            f"OneVsRestClassifier around {type(first).__name__} is not supported, because that model's "
            "probabilities are not a function of its decision_function. Nest them the other way.",
        )

    def add_probabilities(graph: StepGraph, margins: Slots) -> Slots:
        slots = list(margins)
        if uses_decisions and has_probabilities:
            for index, member in zip(outputs, members, strict=True):
                slots[index] = member.head.add_probabilities(graph, (margins[index],))[1]
        if is_multilabel or len(slots) == 1 or not has_probabilities:
            return tuple(slots)
        return graph.add_step(Reduction("normalize", tuple(slots), precision=head.precision))

    has_cutoff = is_multilabel or len(estimators) == 1
    head = Head(
        (0.0,) * len(estimators),
        classes=None if is_multilabel else get_classes(model),
        cutoff=float(_threshold_for_binary_predict(estimators[0])) if has_cutoff else None,
        precision="float64" if constants else get_common_precision(members),
        is_multilabel=is_multilabel,
        has_probabilities=has_probabilities,
        prefers_last_class=not (has_cutoff or is_sklearn_at_least("1.8")),
    )
    margins = tuple(scores[index] for index in range(len(estimators)))
    composite = builder.build(margins, replace_outputs(head, add_probabilities), "concatenation")
    return build_composite_reading(model, composite, members)


READERS = {"MultiOutputRegressor": read_multi_output_regressor, "OneVsRestClassifier": read_one_vs_rest}
