"""Resolves the settings that an XGBoost estimator holds but a `Booster` or a file may not."""

from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ede_adapters._boosters import UnsupportedModelError, get_base_class_names
from ede_adapters.xgboost.document import Document
from ede_core import InputError, Label, format_list, require

type Notes = tuple[str, ...]


def get_estimator_type(model: Any, document: Document) -> str | None:
    """Return the scikit-learn estimator type, such as "classifier", or `None` for a `Booster` or its file."""
    class_names = get_base_class_names(model, "xgboost")
    if "XGBClassifier" in class_names:
        if document.objective == "multi:softprob" and document.output_count == 2:
            raise UnsupportedModelError(
                "with multi:softprob and two classes, its predict returns a matrix and no labels. "
                "Convert its get_booster(), or train it with binary:logistic."
            )
        return "classifier"
    if "XGBModel" in class_names:
        return "regressor"
    metadata = _get_file_metadata(model, document)
    # Before 1.4, "type" holds the estimator's class name.
    estimator_type = str(metadata.get("_estimator_type", metadata.get("type", ""))).lower()
    return "classifier" if "classifier" in estimator_type else estimator_type or None


def _get_file_metadata(model: Any, document: Document) -> dict[str, Any]:
    """Return the metadata of the estimator that saved a file. A `Booster` object ignores this metadata."""
    return document.estimator_metadata if isinstance(model, Path) else {}


def get_stored_classes(model: Any, document: Document) -> tuple[Label, ...] | None:
    """Return the class labels in a file that an XGBoost 1.x `XGBClassifier` saved."""
    metadata = _get_file_metadata(model, document)
    label_encoder = metadata.get("_le")
    classes = (label_encoder if isinstance(label_encoder, dict) else metadata).get("classes_")
    require(
        classes is None or isinstance(classes, list), "classes_ in its scikit_learn attribute is not a list"
    )
    return tuple(classes) if classes else None


def is_fitted_on_codes(model: Any) -> bool:
    """Return whether `model` is an estimator whose `feature_types` declared columns of codes to `fit`."""
    feature_types = model.feature_types if "XGBModel" in get_base_class_names(model, "xgboost") else None
    # load_model also sets feature_types, but together with booster, and a data frame never yields type "q".
    return feature_types is not None and (model.booster is None or "q" in feature_types)


def resolve_round_count(
    model: Any, document: Document, total_count: int, requested: int | str | None
) -> tuple[int, Notes]:
    """Return the number of rounds to use: an estimator or its file stops at `best_iteration`."""
    best_iteration = document.learner.attributes.get("best_iteration")
    require(
        best_iteration is None or (best_iteration.isdecimal() and len(best_iteration) < 10),
        "best_iteration is not a non-negative integer",
    )
    best_count = None if best_iteration is None else min(int(best_iteration) + 1, total_count)
    if requested is not None:
        round_count = _parse_iterations(requested, best_count, total_count)
        return round_count, (
            f"Uses {round_count} of the {total_count} boosting rounds, as iterations={requested} asks.",
        )
    if best_count in (None, total_count):
        return total_count, ()
    metadata = _get_file_metadata(model, document)
    if best_count and (metadata or "XGBModel" in get_base_class_names(model, "xgboost")):
        source = "the scikit-learn wrapper that saved it" if metadata else "its own predict"
        return best_count, (
            f"Uses the first {best_count} of {total_count} boosting rounds, up to best_iteration, "
            f"as {source} does. Set iterations to all for every round.",
        )
    return total_count, (
        f"Uses all {total_count} boosting rounds, as Booster.predict does. "
        f"Set iterations to best for the first {best_count}, up to best_iteration.",
    )


def _parse_iterations(requested: int | str, best_count: int | None, total_count: int) -> int:
    if requested == "all":
        return total_count
    if requested == "best":
        if best_count is None:
            raise InputError("iterations is 'best', but the model has no best_iteration. Leave it out.")
        return best_count
    if (
        isinstance(requested, Integral | str)
        and str(requested).isdecimal()
        and 0 < float(requested) <= total_count
    ):
        return int(requested)
    raise InputError(
        f"iterations must be 'best', 'all' or 1 to {total_count}, not {format_list([requested])}."
    )


def resolve_missing_value(model: Any, document: Document, requested: float | None) -> tuple[float, Notes]:
    is_estimator = "XGBModel" in get_base_class_names(model, "xgboost")
    # XGBoost 1.x estimators saved their parameters, including `missing`.
    stored = model.missing if is_estimator else _get_file_metadata(model, document).get("missing")
    chosen = stored if requested is None else requested
    try:
        missing_value = np.nan if chosen is None else float(chosen)
    except TypeError, ValueError, OverflowError:
        require(requested is not None, f"its missing value {chosen!r} is not a number")
        raise InputError(f"missing must be a number, not {format_list([requested])}.") from None
    if not np.isnan(missing_value):
        return missing_value, (f"Reads {missing_value:g} and NaN as missing.",)
    if is_estimator or chosen is not None:
        return missing_value, ()
    return missing_value, (
        "Reads only NaN as missing. XGBoost does not save its missing value: "
        "if the model was trained with another, set missing to it.",
    )
