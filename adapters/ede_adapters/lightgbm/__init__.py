"""Adapter for LightGBM: the scikit-learn wrappers, `Booster` and `CVBooster` objects, and their files."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ede_adapters._boosters import (
    UnsupportedModelError,
    add_error_context,
    convert_to_framework_input,
    get_base_class_names,
    get_booster_notes,
    is_installed,
    make_booster_answers,
    read_file_header,
    suppress_framework_output,
)
from ede_adapters.lightgbm import samples
from ede_adapters.lightgbm.columns import read_columns
from ede_adapters.lightgbm.objectives import read_head
from ede_adapters.lightgbm.parser import ModelText, parse_model_text
from ede_adapters.lightgbm.trees import ZERO_THRESHOLD, read_trees
from ede_core import Answers, Label, ModelError, Reading, Sample, Trees, average_models, require

_MODEL_TEXT_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*tree\s*[\r\n]\s*(version|num_class)=")
_CV_BOOSTER_PATTERN = re.compile(rb'(\xef\xbb\xbf)?\s*\{[^[]*"boosters"\s*:\s*\[\s*"tree')
_JSON_DUMP_PATTERN = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{.*"(num_tree_per_iteration|average_output)"\s*:', re.DOTALL
)


class LightGBMAdapter:
    requires: ClassVar[tuple[str, ...]] = ("lightgbm", "sklearn", "pandas")

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            header = read_file_header(model)
            return any(
                p.match(header) for p in (_MODEL_TEXT_PATTERN, _CV_BOOSTER_PATTERN, _JSON_DUMP_PATTERN)
            )
        return bool(get_base_class_names(model, "lightgbm"))

    def read(self, model: Any, *, category_columns: Sequence[str | int] | None = None) -> Reading:
        """`category_columns`: names or indices of the columns that had pandas' category dtype in training."""
        with add_error_context(model, "LightGBM"):
            folds = _get_folds(model)
            if folds is None:
                return _read_single_model(model, category_columns)
            require(folds, "it has no boosters")
            readings = [_read_single_model(fold, category_columns) for fold in folds]
            mean = average_models([reading.sequence for reading in readings])
        oracles = [reading.oracle for reading in readings if reading.oracle is not None]
        note = "Predicts the mean of the folds' probabilities or values, which CVBooster.predict lists."
        oracle = partial(_predict_mean, oracles) if oracles else None
        return Reading(
            mean, f"{readings[0].source}, mean of {len(folds)} folds", (note, *readings[0].notes), oracle
        )

    def samples(self) -> Iterable[Sample]:
        return samples.SAMPLES


def _get_folds(model: Any) -> list[Any] | None:
    """Return the boosters of a `CVBooster` or the model texts in its file; `None` for any other model."""
    if "CVBooster" in get_base_class_names(model, "lightgbm"):
        return model.boosters
    if not isinstance(model, Path) or not _CV_BOOSTER_PATTERN.match(read_file_header(model)):
        return None
    try:
        return [text.encode() for text in json.loads(model.read_bytes())["boosters"]]
    except ValueError, RecursionError, KeyError, AttributeError:
        raise ModelError("it is truncated, or is not the JSON of CVBooster.save_model()") from None


def _read_single_model(model: Any, category_columns: Sequence[str | int] | None) -> Reading:
    """Read an estimator, a `Booster`, a path, or model text as bytes."""
    text = parse_model_text(_serialize_model(model))
    class_names = get_base_class_names(model, "lightgbm")
    head = read_head(text, _get_classes(model), is_booster="LGBMModel" not in class_names)
    trees = read_trees(text, read_columns(text, category_columns), head)
    source = f"LightGBM {text.boosting}, {text.objective[0]}"
    notes = get_booster_notes(model, head)
    if not class_names and not is_installed("lightgbm"):
        return Reading(trees, source, notes)
    get_model = (lambda: model) if class_names else cache(partial(_load_booster, text))
    return Reading(trees, source, notes, partial(_predict_with_framework, get_model, trees))


def _predict_mean(oracles: Sequence[Callable[[Any], Answers]], X: Any) -> Answers:
    answers = [oracle(X) for oracle in oracles]
    probabilities = [answer.probabilities for answer in answers if answer.probabilities is not None]
    if not probabilities:
        return Answers(np.mean([answer.predictions for answer in answers], axis=0))
    mean = np.mean(probabilities, axis=0)
    return Answers(mean.argmax(axis=1), None, mean)


def _serialize_model(model: Any) -> bytes:
    if isinstance(model, bytes):
        return model
    if isinstance(model, Path):
        if _JSON_DUMP_PATTERN.match(read_file_header(model)):
            raise UnsupportedModelError(
                "it is the JSON of LightGBM's dump_model(), which loses values and which LightGBM cannot "
                "load. Write the model with save_model() instead."
            )
        return model.read_bytes()
    class_names = get_base_class_names(model, "lightgbm")
    if "LGBMModel" in class_names:
        if not model.__sklearn_is_fitted__():
            raise UnsupportedModelError("it is not fitted. Call fit first.")
        if str(model.get_params().get("pred_early_stop")).lower() in ("true", "+"):
            raise UnsupportedModelError(
                "pred_early_stop makes its own predict skip trees. Call set_params(pred_early_stop=False)."
            )
        model = model.booster_
    elif "Booster" not in class_names:
        raise UnsupportedModelError(
            "it is not a model. Pass a Booster, a CVBooster or a fitted LightGBM estimator."
        )
    # Like predict, model_to_string stops at best_iteration.
    text = model.model_to_string()
    if hasattr(model, "train_set") and "sigmoid" in model.params:
        # A Booster that is still training uses `sigmoid` at full precision; the text has six digits.
        text = re.sub(r"(?<= sigmoid:)\S+", repr(float(model.params["sigmoid"])), text, count=1)
    return text.encode()


def _get_classes(model: Any) -> tuple[Label, ...] | None:
    if "LGBMClassifier" not in get_base_class_names(model, "lightgbm"):
        return None
    if callable(model.objective_):
        raise UnsupportedModelError(
            "with a custom objective, its predict returns raw scores and no labels. "
            "Convert its booster_, with a threshold on the raw score."
        )
    if len(model.classes_) < 2:
        raise UnsupportedModelError("it was fitted on one class. Fit it on two or more.")
    # Dates and durations are stored as integers, beside their dtype in `Head.label_dtype`.
    labels = model.classes_.view(np.int64) if model.classes_.dtype.kind in "mM" else model.classes_
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)


def _load_booster(text: ModelText) -> Any:
    import lightgbm

    return lightgbm.Booster(model_str=text.format_validated_fields())


def _predict_with_framework(get_model: Callable[[], Any], trees: Trees, X: Any) -> Answers:
    with suppress_framework_output():
        model, rows = get_model(), convert_to_framework_input(trees.schema, X)
        if hasattr(rows, "tocsr"):
            # LightGBM applies ZERO_THRESHOLD to dense input only. The schema applies it to all input.
            rows = rows.copy()
            rows.data[np.abs(rows.data) <= ZERO_THRESHOLD] = 0
        outputs, margins = model.predict(rows), model.predict(rows, raw_score=True)
        if hasattr(model, "predict_proba"):
            return Answers(outputs, margins, model.predict_proba(rows))
    return make_booster_answers(trees.head, outputs, margins)
