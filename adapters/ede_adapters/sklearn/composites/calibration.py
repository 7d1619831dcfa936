"""The reader for `CalibratedClassifierCV`."""

from dataclasses import replace
from typing import Any

import numpy as np

from ede_adapters.sklearn.composites.members import (
    AddedMember,
    add_complement,
    add_members,
    build_composite_reading,
    get_common_precision,
    scatter_slots,
)
from ede_adapters.sklearn.estimators import get_classes, is_sklearn_at_least, require_no_overrides
from ede_core import CompositeBuilder, Head, Interpolation, Reading, Reduction, Slots, require

_TEMPERATURE_EPSILON = 1e-12


def read_calibrated_classifier(model: Any) -> Reading:
    folds, classes, builder = model.calibrated_classifiers_, get_classes(model) or (), CompositeBuilder()
    members = add_members(builder, model, [fold.estimator for fold in folds])
    probabilities = []
    for fold, member in zip(folds, members, strict=True):
        require(
            fold.method in ("sigmoid", "isotonic", "temperature"),
            f"the calibration method {fold.method!r} is not supported. Use sigmoid, isotonic or temperature.",
        )
        for part in (fold, *fold.calibrators):
            require_no_overrides(part)
        add_fold = _add_temperature_scaling if fold.method == "temperature" else _add_per_class_calibration
        probabilities.append(add_fold(member, fold))
        require(
            len(probabilities[-1]) == len(classes),
            f"a fold of this CalibratedClassifierCV gives {len(probabilities[-1])} probabilities for "
            f"{len(classes)} classes. Fit it with stratified folds.",
        )
    precision = get_common_precision(members) if folds[0].method == "temperature" else "float64"
    mean = builder.apply("copy", builder.add_mean(probabilities, [1.0] * len(folds)), precision=precision)
    head = Head((0.0,) * len(classes), classes=classes, precision=precision)
    return build_composite_reading(model, builder.build(mean, head), members)


def _uses_probabilities(estimator: Any) -> bool:
    """scikit-learn 1.10 prefers `predict_proba`; earlier versions prefer `decision_function`."""
    if is_sklearn_at_least("1.10"):
        return hasattr(estimator, "predict_proba")
    return not hasattr(estimator, "decision_function")


def _add_responses(member: AddedMember) -> Slots:
    """The member's score for each class, or for the second class alone if it has two."""
    if not _uses_probabilities(member.estimator):
        return member.get_decisions()
    probabilities = member.add_probabilities()
    return probabilities[1:] if len(probabilities) == 2 else probabilities


def _takes_logits(member: AddedMember) -> bool:
    return is_sklearn_at_least("1.10") and _uses_probabilities(member.estimator)


def _add_clipping(member: AddedMember, probabilities: Slots) -> Slots:
    builder, precision = member.builder, member.head.precision
    epsilon = float(np.finfo(precision).eps)
    clipped = builder.apply("maximum", probabilities, epsilon, precision=precision)
    return builder.apply("minimum", clipped, 1 - epsilon, precision=precision)


def _add_per_class_calibration(member: AddedMember, fold: Any) -> Slots:
    builder, scores, class_count = member.builder, _add_responses(member), len(fold.classes)
    if fold.method == "sigmoid":
        if _takes_logits(member):
            scores = builder.apply("logit", _add_clipping(member, scores), precision=member.head.precision)
        slopes, intercepts = zip(*((-float(c.a_), -float(c.b_)) for c in fold.calibrators), strict=True)
        logits = builder.apply("add", builder.apply("multiply", scores, slopes), intercepts)
        calibrated = builder.apply("sigmoid", logits)
    else:
        calibrated = tuple(
            builder.add_step(_build_isotonic_step(calibrator, score))[0]
            for calibrator, score in zip(fold.calibrators, scores, strict=True)
        )
    if class_count == 2:
        return add_complement(builder, builder.apply("minimum", calibrated, 1.0))
    class_indices = np.searchsorted(fold.classes, member.estimator.classes_).tolist()
    per_class = scatter_slots(builder, calibrated, class_indices, class_count)
    return builder.add_step(Reduction("normalize", per_class, 1 / class_count))


def _build_isotonic_step(calibrator: Any, score: int) -> Interpolation:
    x, y = calibrator.X_thresholds_, calibrator.y_thresholds_
    step = Interpolation((score,), x.astype(np.float64), y.astype(np.float64), precision=x.dtype.name)
    if x.dtype == np.float64 or len(x) < 2:
        return step
    # SciPy's float32 formula depends on its version, so it is identified by its results.
    weighted = replace(step, weights_endpoints=True)
    scores = np.linspace(x[:-1], x[1:], 64, dtype=x.dtype).ravel()
    return weighted if np.array_equal(weighted.apply(scores), calibrator.predict(scores)) else step


def _add_temperature_scaling(member: AddedMember, fold: Any) -> Slots:
    builder, logits, precision = member.builder, _add_responses(member), member.head.precision
    if _uses_probabilities(member.estimator):
        probabilities = _add_clipping(member, logits) if _takes_logits(member) else logits
        if len(probabilities) == 1:
            probabilities = add_complement(builder, probabilities, precision)
        if not _takes_logits(member):
            probabilities = builder.apply("add", probabilities, _TEMPERATURE_EPSILON, precision=precision)
        # scikit-learn 1.10 also subtracts the mean logarithm, which does not change the softmax.
        logits = builder.apply("log", probabilities, precision=precision)
    elif len(logits) == 1:
        logits = builder.apply("multiply", logits, -1) + logits
    logits = builder.apply("multiply", logits, float(fold.calibrators[0].beta_), precision=precision)
    return builder.add_step(Reduction("softmax", logits, precision=precision))


READERS = {"CalibratedClassifierCV": read_calibrated_classifier}
