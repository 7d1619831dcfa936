"""Adapter for XGBoost: the scikit-learn wrappers, `Booster` objects, and JSON and UBJSON files."""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

from ede_adapters._boosters import (
    UnsupportedModelError,
    add_error_context,
    get_base_class_names,
    get_booster_notes,
    is_installed,
    read_file_header,
    suppress_framework_output,
)
from ede_adapters.xgboost import oracle, samples
from ede_adapters.xgboost.columns import read_schema
from ede_adapters.xgboost.document import parse_document
from ede_adapters.xgboost.objectives import read_head
from ede_adapters.xgboost.options import (
    get_estimator_type,
    get_stored_classes,
    is_fitted_on_codes,
    resolve_missing_value,
    resolve_round_count,
)
from ede_adapters.xgboost.trees import get_round_starts, read_trees
from ede_core import Answers, Label, Reading, Sample, format_list

_MODEL_PATTERN = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{(.*"learner"\s*:|[iUIlL]\0*\x07(learner|version))', re.DOTALL
)
_DUMP_PATTERN = re.compile(rb'(\xef\xbb\xbf)?\s*(booster\[0\]:|\[\s*\{\s*"nodeid")')
_LEGACY_BINARY_PATTERN = re.compile(rb"(binf)?.{136}.\0{7}[\w:]+.\0{7}(gbtree|dart|gblinear)", re.DOTALL)


class XGBoostAdapter:
    requires: ClassVar[tuple[str, ...]] = ("xgboost", "sklearn", "pandas")

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            header = read_file_header(model)
            return any(
                pattern.match(header) for pattern in (_MODEL_PATTERN, _DUMP_PATTERN, _LEGACY_BINARY_PATTERN)
            )
        return bool(get_base_class_names(model, "xgboost"))

    def read(
        self,
        model: Any,
        *,
        missing: float | None = None,
        iterations: int | str | None = None,
        levels: Mapping[str | int, Sequence[Label]] | None = None,
        category_codes: bool = False,
    ) -> Reading:
        """Read an estimator, a `Booster` or a file.

        missing: a value to treat as NaN.
        iterations: a round count, "best" or "all".
        levels: for categorical columns whose levels the model does not store, the levels in code order.
        category_codes: tables hold the training codes for such columns.
        """
        with add_error_context(model, "XGBoost"):
            content = _serialize_model(model)
            document = parse_document(content)
            head = read_head(
                document, get_estimator_type(model, document), get_stored_classes(model, document)
            )
            round_starts = get_round_starts(document)
            round_count, round_notes = resolve_round_count(model, document, len(round_starts) - 1, iterations)
            missing_value, missing_notes = resolve_missing_value(model, document, missing)
            schema = read_schema(document, missing_value, levels, category_codes or is_fitted_on_codes(model))
            trees = read_trees(document, schema, head, round_starts[round_count])
            source = f"XGBoost {'gbtree' if document.tree_weights is None else 'dart'}, {document.objective}"

        notes = round_notes + missing_notes
        if document.objective not in ("multi:softmax", "binary:logitraw"):
            notes += get_booster_notes(model, head)
        if unresolved := [column.name or i for i, column in enumerate(schema.columns) if column.levels == ()]:
            notes += (
                f"The model stores no levels for {format_list(unresolved)}, so it accepts only arrays of "
                "codes. For tables, set levels (--levels), or category_codes (--category-codes) if they "
                "hold the training codes.",
            )
        if document.objective == "binary:logitraw" and head.classes:
            notes += ("As in XGBClassifier, binary:logitraw gives class 1 when the margin is above 0.5.",)
        predict: Callable[[Any], Answers] | None = None
        if "XGBModel" in get_base_class_names(model, "xgboost") and missing is None:
            predict = partial(
                oracle.predict_with_estimator, model, document, trees, round_count if iterations else None
            )
        elif is_installed("xgboost"):
            get_booster = cache(partial(oracle.load_booster, content, document))
            predict = partial(
                oracle.predict_with_booster, get_booster, document, trees, round_count, missing_value
            )
        return Reading(trees, source, notes, predict)

    def samples(self) -> Iterable[Sample]:
        return samples.SAMPLES


def _serialize_model(model: Any) -> bytes:
    if isinstance(model, Path):
        header = read_file_header(model)
        if _DUMP_PATTERN.match(header):
            raise UnsupportedModelError(
                "it is from XGBoost's dump_model(), which leaves out the objective and the intercept. "
                "Write the model with save_model() instead."
            )
        if _LEGACY_BINARY_PATTERN.match(header):
            raise UnsupportedModelError(
                "it is in XGBoost's old binary format, which XGBoost 3.1 dropped. "
                "Load it in XGBoost 3.0 or earlier and call save_model('model.json')."
            )
        return model.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    class_names = get_base_class_names(model, "xgboost")
    if "XGBModel" in class_names:
        if not model.__sklearn_is_fitted__():
            raise UnsupportedModelError("it is not fitted. Call fit first.")
        model = model.get_booster()
    elif "Booster" not in class_names:
        raise UnsupportedModelError("it is not a model. Pass a Booster, or a fitted XGBoost estimator.")
    try:
        with suppress_framework_output():
            return bytes(model.save_raw("ubj"))
    except ValueError:
        raise UnsupportedModelError(
            "XGBoost cannot save it. Train it, or load a model into it, first."
        ) from None
