"""Readers for wrappers: hyperparameter searches, frozen estimators and threshold classifiers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ede_adapters.sklearn.composites.members import add_complement, replace_outputs
from ede_adapters.sklearn.estimators import get_sklearn_class_name, suppress_warnings
from ede_adapters.support_vectors import SupportVectors
from ede_core import (
    Answers,
    Array,
    Composite,
    CompositeBuilder,
    Head,
    ModelError,
    Reading,
    Slots,
    StageSequence,
    StepGraph,
    Trees,
    bisect_float_threshold,
    read_model,
    require,
)

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")


def read_frozen(model: Any) -> Reading:
    return read_model(model.estimator)


def read_search(model: Any) -> Reading:
    require(
        hasattr(model, "best_estimator_"),
        f"this {get_sklearn_class_name(model)} has no best_estimator_. Search with refit=True, "
        "or fit one with its best_params_.",
    )
    return read_model(model.best_estimator_)


def read_inner_model(model: Any, wrapper_name: str) -> tuple[Reading, Trees | SupportVectors | Composite]:
    """Read the `model` inside a wrapper that replaces its head, which plugins' stage types may not allow."""
    reading = read_model(model)
    if not isinstance(reading.sequence, Trees | SupportVectors | Composite):
        raise ModelError(
            f"{wrapper_name} is supported around trees, linear models and SVMs only, not "
            f"{type(model).__name__}. Convert that model alone."
        )
    return reading, reading.sequence


def read_fixed_threshold(model: Any) -> Reading:
    return _read_threshold(model, model.threshold, model.pos_label)


def read_tuned_threshold(model: Any) -> Reading:
    return _read_threshold(model, model.best_threshold_, model._curve_scorer._get_pos_label())


def _read_threshold(model: Any, threshold: Any, pos_label: Any) -> Reading:
    inner = getattr(model, "estimator_", model.estimator)
    reading, stages = read_inner_model(inner, get_sklearn_class_name(model))
    classes = stages.head.classes or ()
    require(
        len(classes) == 2 and pos_label in (None, *classes),
        f"{get_sklearn_class_name(model)} needs a classifier of two classes, with pos_label among them. "
        "Fit it again.",
    )
    uses_margin = model.response_method == "decision_function" or not hasattr(inner, "predict_proba")
    if isinstance(threshold, str):
        threshold = 0.0 if uses_margin else 0.5
    is_first_positive = pos_label == classes[0]

    require(
        uses_margin or stages.head.has_probabilities,
        f"{get_sklearn_class_name(model)} thresholds an SVM's Platt probability, which is not kept. "
        "Use response_method='decision_function'.",
    )

    if isinstance(stages, Composite) and _needs_separate_score(stages, uses_margin, is_first_positive):
        stages = _threshold_composite(stages, threshold, uses_margin, is_first_positive)
    elif uses_margin:
        require(
            stages.head.n_outputs == 1,
            f"{type(inner).__name__} has no single margin to threshold. Use response_method='predict_proba'.",
        )
        stages = replace(stages, head=replace(stages.head, cutoff=_get_cutoff(threshold, is_first_positive)))
    elif not is_first_positive:
        stages = replace(stages, head=stages.head.cut_at(threshold, inclusive=True))
    elif isinstance(stages, Trees) and stages.head.n_outputs == 2 and stages.head.link == "identity":
        stages = _threshold_first_vote(stages, threshold)
    else:
        stages = replace(stages, head=_threshold_first_probability(stages.head, threshold))

    score_name = "margin" if uses_margin else "probability"
    class_name, label = get_sklearn_class_name(model), classes[not is_first_positive]
    note = f"{class_name} chooses {label!r} when its {score_name} is at least {threshold:g}."
    oracle = reading.oracle and partial(replace_predictions, model, reading.oracle)
    return Reading(stages, reading.source, (*reading.notes, note), oracle)


def _get_cutoff(threshold: float, is_first_positive: bool) -> float:
    """The cutoff on a score of the second class, which is the negated score of the first."""
    return -float(threshold) if is_first_positive else float(np.nextafter(float(threshold), -np.inf))


def _needs_separate_score(composite: Composite, uses_margin: bool, is_first_positive: bool) -> bool:
    """Whether the thresholded score is not an increasing function of the composite's last margin."""
    if composite.head.n_outputs == 1:
        return uses_margin and composite.decision_slots is not None
    return uses_margin or is_first_positive or bool(composite.head.steps)


def _threshold_composite(
    inner: StageSequence, threshold: float, uses_margin: bool, is_first_positive: bool
) -> Composite:
    """Build a composite with two margins: the second class's probability, and the score to threshold."""
    builder = CompositeBuilder()
    margins = builder.add_model(inner)
    decisions, probabilities = builder.get_decisions(margins), inner.head.add_probabilities(builder, margins)
    if uses_margin:
        score = decisions[-1:]
    else:
        score = builder.apply("multiply", probabilities[:1], -1) if is_first_positive else probabilities[1:]
        # NumPy compares float32 probabilities with a Python float in float32.
        threshold = float(np.result_type(inner.head.precision, threshold).type(threshold))

    def add_probabilities(graph: StepGraph, slots: Slots) -> Slots:
        return add_complement(graph, slots[:1])

    head = Head((0.0, 0.0), classes=inner.head.classes, cutoff=_get_cutoff(threshold, is_first_positive))
    return builder.build(
        probabilities[1:] + score, replace_outputs(head, add_probabilities), decisions=decisions
    )


def _threshold_first_probability(head: Head, threshold: float) -> Head:
    require(
        head.n_outputs == 1 or head.link == "softmax",
        "this model's two probabilities are independent, so pos_label has to be its second class.",
    )

    def is_below_threshold(margin: Array) -> Array:
        margins = np.column_stack([np.zeros_like(margin), margin])[:, -head.n_outputs :]
        return head.compute_probabilities(margins)[:, 0] < threshold

    return replace(head, cutoff=bisect_float_threshold(is_below_threshold, head.precision))


def _threshold_first_vote(trees: Trees, threshold: float) -> Trees:
    """Threshold the first class's vote share exactly, by storing 1 minus it as the second output."""
    head = replace(trees.head, offset=(0.0, 1.0), cutoff=1 - float(threshold))
    return replace(trees, head=head, leaf_values=trees.leaf_values[:, :1] * [1.0, -1.0])


def replace_predictions(model: Any, inner: Callable[[Any], Answers], X: Any) -> Answers:
    """The oracle of a wrapper that changes only the predictions of its `inner` model."""
    with suppress_warnings():
        return replace(inner(X), predictions=model.predict(X))


READERS = {
    **dict.fromkeys(_SEARCHES, read_search),
    "FrozenEstimator": read_frozen,
    "FixedThresholdClassifier": read_fixed_threshold,
    "TunedThresholdClassifierCV": read_tuned_threshold,
}
