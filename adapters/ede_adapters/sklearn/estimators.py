"""Helpers for any fitted estimator: class name, input columns, class labels and reference predictions."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np

from ede_core import (
    NULL_IS_MISSING,
    Answers,
    Column,
    Label,
    ModelError,
    Reading,
    StageSequence,
    convert_levels,
    is_missing,
)

FRAMEWORK = "scikit-learn"
_PREDICTION_METHODS = frozenset(
    {
        "predict",
        "predict_proba",
        "decision_function",
        "score_samples",
        "transform",
        "inverse_transform",
        "_check_X",
        "_collect_probas",
        "_compute_score_samples",
        "_concatenate_predictions",
        "_linear_predictor",
        "_predict",
        "_predict_proba_lr",
        "_compute_proba_from_decision",
        "_decision_function",
        "_dense_predict",
        "_hstack",
        "_predict_iterations",
        "_preprocess_X",
        "_raw_predict",
        "_raw_predict_init",
        "_sparse_predict",
        "_transform",
        "_validate_for_predict",
        "_validate_X_predict",
    }
)


def _is_sklearn_class(cls: type) -> bool:
    return cls.__module__.startswith("sklearn.") or cls.__module__ == "imblearn.pipeline"


def is_sklearn_at_least(version: str) -> bool:
    import sklearn
    from sklearn.utils.fixes import parse_version

    return bool(parse_version(sklearn.__version__).release >= parse_version(version).release)


def get_sklearn_class_name(estimator: object) -> str:
    """Return the name of the first scikit-learn class in the MRO of `estimator`, or ""."""
    return next((cls.__name__ for cls in type(estimator).__mro__ if _is_sklearn_class(cls)), "")


def require_no_overrides(estimator: object) -> None:
    """Raise `ModelError` if a subclass or the instance overrides a prediction method."""
    owners = [estimator, *(cls for cls in type(estimator).__mro__ if not _is_sklearn_class(cls))]
    if overridden := sorted(_PREDICTION_METHODS & {name for owner in owners for name in vars(owner)}):
        raise ModelError(
            f"{type(estimator).__module__}.{type(estimator).__qualname__} overrides {overridden[0]}, so it "
            f"may not predict as scikit-learn does. Convert a plain {get_sklearn_class_name(estimator)}."
        )


def require_fitted(estimator: Any) -> None:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise ModelError(f"this {type(estimator).__name__} is not fitted. Call fit first.") from None


def to_python_values(values: Any) -> list[Any]:
    """Return `values` as a list, with NumPy scalars converted to Python scalars."""
    # `item` would turn a nanosecond timestamp into an integer.
    return [v.item() if isinstance(v, np.generic) and v.dtype.kind not in "mM" else v for v in values]


def get_classes(model: Any) -> tuple[Label, ...] | None:
    if not hasattr(model, "classes_"):
        return None
    if getattr(model, "n_outputs_", 1) > 1:
        raise ModelError(
            f"this {get_sklearn_class_name(model)} is multi-output: "
            f"it gives {model.n_outputs_} labels per row. "
            "Fit one model per target."
        )
    labels = np.asarray(model.classes_)
    # Dates and durations are stored as integers, beside their dtype in `Head.label_dtype`.
    return tuple(to_python_values(labels.view(np.int64) if labels.dtype.kind in "mM" else labels))


def get_column_names(estimator: Any) -> list[str | None]:
    names = getattr(estimator, "feature_names_in_", None)
    return [None] * estimator.n_features_in_ if names is None else [str(name) for name in names]


def require_single_missing_category(column: str | int, categories: list[Any]) -> None:
    if sum(map(is_missing, categories)) > 1:
        raise ModelError(
            f"column {column!r} was trained with both None and NaN, which scikit-learn keeps as two "
            "categories. Use one of them for missing values and fit again."
        )


def build_input_columns(
    model: Any, categories: Mapping[int, list[Any]], *, allow_missing: bool, allow_infinite: bool
) -> tuple[Column, ...]:
    """Build the schema columns of `model`. `categories` maps a column index to its fitted categories."""
    columns = []
    for index, name in enumerate(get_column_names(model)):
        column_categories = categories.get(index)
        require_single_missing_category(name or index, column_categories or [])
        column = Column(name, None, "missing", allow_missing, allow_infinite)
        if column_categories is not None:
            levels, level_type = convert_levels(filterfalse(is_missing, column_categories), name or index)
            column = replace(column, levels=levels, level_type=level_type)
        if any(type(category).__name__ == "NaTType" for category in column_categories or ()):
            raise ModelError(
                f"column {name or index!r} was trained with NaT, which scikit-learn orders among its periods "
                "or zoned timestamps. Fill it in, or convert the column to text, and fit again."
            )
        if any(category is None for category in column_categories or ()):
            # scikit-learn learns None as a category, and routes every other null like an unseen value.
            unseen_code = len(column.codes)
            column = replace(column, unseen="other", null_codes=(unseen_code, NULL_IS_MISSING, unseen_code))
        columns.append(column)
    return tuple(columns)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore scikit-learn's warnings, since verification passes unseen categories on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def build_reading(model: Any, sequence: StageSequence) -> Reading:
    return Reading(
        sequence,
        f"{FRAMEWORK} {get_sklearn_class_name(model)}",
        oracle=partial(_compute_answers, model),
    )


def _compute_answers(model: Any, X: Any) -> Answers:
    with suppress_warnings():
        predictions = model.predict(X)
        return Answers(
            predictions.toarray() if hasattr(predictions, "toarray") else predictions,
            model.decision_function(X) if _has_method(model, "decision_function") else None,
            model.predict_proba(X) if _has_method(model, "predict_proba") else None,
        )


def _has_method(model: Any, name: str) -> bool:
    """OneVsRestClassifier offers the methods of its first member, and a constant member has them all."""
    members = model.estimators_ if get_sklearn_class_name(model) == "OneVsRestClassifier" else ()
    return all(hasattr(estimator, name) for estimator in (model, *members))
