"""Recognises CatBoost's objects and files, and computes CatBoost's own predictions for verification."""

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from ede_catboost.export import Export
from ede_catboost.losses import get_loss_function, read_head
from ede_catboost.samples import SAMPLES
from ede_catboost.trees import read_trees
from ede_core import Answers, Head, ModelError, Reading, Sample

_BINARY_MAGIC = b"CBM1"
_JSON_PATTERN = re.compile(
    rb'\s*\{\s*"(ctr_data|features_info|model_info|(oblivious_)?trees|scale_and_bias)"'
)


class CatBoostAdapter:
    requires: ClassVar[tuple[str, ...]] = ("catboost",)

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            return model.is_file() and _detect_file_format(model) is not None
        # Compare names, because importing CatBoost would slow down the conversion of every other model.
        return any((c.__module__, c.__name__) == ("catboost.core", "CatBoost") for c in type(model).__mro__)

    def read(self, model: Any) -> Reading:
        return _read_file(model) if isinstance(model, Path) else _read_model(model)

    def samples(self) -> Iterable[Sample]:
        return SAMPLES


def _detect_file_format(path: Path) -> str | None:
    with path.open("rb") as file:
        header = file.read(64)
    return "cbm" if header.startswith(_BINARY_MAGIC) else "json" if _JSON_PATTERN.match(header) else None


def _read_file(path: Path) -> Reading:
    import catboost

    file_format = _detect_file_format(path)
    try:
        if file_format == "json":
            # CatBoost silently loads the valid prefix of a truncated file.
            json.loads(path.read_bytes())
        return _read_model(catboost.CatBoost().load_model(str(path), format=file_format))
    except (catboost.CatBoostError, LookupError, TypeError, ValueError) as error:
        detail = " ".join(str(error).split())[:200]
        raise ModelError(f"{path} is corrupt ({detail}). Save the model again.") from None


def _read_model(model: Any) -> Reading:
    export = _export_model(model)
    head = read_head(export, model.classes_)
    oracle = partial(_predict_with_catboost, model, head)
    return Reading(read_trees(export, head), f"CatBoost, {get_loss_function(export)}", oracle=oracle)


def _export_model(model: Any) -> Export:
    if not model.is_fitted():
        raise ModelError(f"this {type(model).__name__} is not fitted. Call fit first.")
    unsupported = {
        "text": model.get_text_feature_indices(),
        "embedding": model.get_embedding_feature_indices(),
    }
    for feature_type, indices in unsupported.items():
        if indices:
            raise ModelError(
                f"CatBoost's {feature_type} features, such as {model.feature_names_[indices[0]]!r}, are not "
                "supported. Encode them as numbers and fit again."
            )
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save_model(str(path), format="json")
        return json.loads(path.read_bytes())


def _predict_with_catboost(model: Any, head: Head, X: Any) -> Answers:
    from catboost import CatBoost

    def predict(prediction_type: str) -> Any:
        # Call the base class, because CatBoostRanker.predict takes no prediction_type.
        return CatBoost.predict(model, X, prediction_type=prediction_type, thread_count=1, verbose=False)

    margins = predict("RawFormulaVal")
    if head.classes is None and not head.is_multilabel:
        return Answers(predict("Exponent") if head.link == "exp" else margins, margins)
    labels = predict("Class")
    return Answers(labels if head.is_multilabel else labels.ravel(), margins, predict("Probability"))
