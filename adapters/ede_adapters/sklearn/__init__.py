"""Reads scikit-learn's tree ensembles, linear models and SVMs, and the meta-estimators around them."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from ede_adapters.sklearn import boosting, forests, isolation, linear, samples, svm, wrappers
from ede_adapters.sklearn.composites import (
    bagging,
    calibration,
    multioutput,
    stacking,
    target_transform,
    voting,
)
from ede_adapters.sklearn.estimators import get_sklearn_class_name, require_fitted, require_no_overrides
from ede_adapters.sklearn.pipeline import reader as pipelines
from ede_core import ModelError, Reading, Sample

_READERS: dict[str, Callable[[Any], Reading]] = {
    **forests.READERS,
    **boosting.READERS,
    **svm.READERS,
    **pipelines.READERS,
    **wrappers.READERS,
    **linear.READERS,
    **isolation.READERS,
    **bagging.READERS,
    **calibration.READERS,
    **multioutput.READERS,
    **stacking.READERS,
    **target_transform.READERS,
    **voting.READERS,
}

# These need no fit of their own; their inner estimators are checked when they are read.
_STATELESS_WRAPPERS = ("FixedThresholdClassifier", "FrozenEstimator", "Pipeline")

_UNSUPPORTED_REASONS = {
    **dict.fromkeys(
        ("NuSVR", "OneClassSVM", "SVR"), "of the kernel SVMs, only binary SVC and NuSVC can be converted"
    ),
    **dict.fromkeys(
        ("ClassifierChain", "RegressorChain"),
        "each member reads the predictions of earlier ones. Use OneVsRestClassifier or MultiOutputRegressor",
    ),
    **dict.fromkeys(
        ("OneVsOneClassifier", "OutputCodeClassifier"),
        "its members do not score single classes. Use OneVsRestClassifier",
    ),
    "AdaBoostRegressor": "it takes a weighted median of its trees, not a sum. Use GradientBoostingRegressor",
    "MultiOutputClassifier": (
        "it has separate classes for each target. Use OneVsRestClassifier for binary targets, or convert "
        "each of its estimators_"
    ),
}


class SklearnAdapter:
    requires: ClassVar[tuple[str, ...]] = ("sklearn", "pandas")

    def recognises(self, model: object) -> bool:
        # Other libraries' estimators inherit only from BaseEstimator, so they do not match.
        return get_sklearn_class_name(model) in _READERS.keys() | _UNSUPPORTED_REASONS.keys()

    def read(self, model: Any) -> Reading:
        class_name = get_sklearn_class_name(model)
        if class_name in _UNSUPPORTED_REASONS:
            raise ModelError(f"{class_name} is not supported: {_UNSUPPORTED_REASONS[class_name]}.")
        require_no_overrides(model)
        if class_name not in _STATELESS_WRAPPERS:
            require_fitted(model)
        try:
            return _READERS[class_name](model)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"this {class_name} lacks the expected attributes ({repr(error)[:200]}). It is corrupt, "
                "or comes from another version of scikit-learn. Convert it with the version that fitted it."
            ) from error

    def samples(self) -> Iterable[Sample]:
        return samples.generate_samples()
