"""Adapter for Treelite: `Model` objects and checkpoints, with the semantics of `treelite.gtil`."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ede_adapters._boosters import (
    UnsupportedModelError,
    add_error_context,
    convert_categories_to_codes,
    convert_to_framework_input,
    get_base_class_names,
    is_installed,
    make_booster_answers,
    read_file_header,
    suppress_framework_output,
)
from ede_adapters.treelite import samples
from ede_adapters.treelite.checkpoint import parse_checkpoint
from ede_adapters.treelite.isolation import convert_to_outlier_detector
from ede_adapters.treelite.postprocessors import TASKS, read_head
from ede_adapters.treelite.trees import read_trees
from ede_core import Answers, Reading, Sample, Trees

# A checkpoint has no magic number. It starts with three small int32 version numbers and two type tags.
_CHECKPOINT_PATTERN = re.compile(rb"[\x03-\x09]\0\0\0(.\0\0\0){2}[\x02\x03][\x01-\x03]", re.DOTALL)


class TreeliteAdapter:
    requires: ClassVar[tuple[str, ...]] = ("treelite", "sklearn")

    def recognises(self, model: object) -> bool:
        if isinstance(model, Path):
            return bool(_CHECKPOINT_PATTERN.match(read_file_header(model)))
        return bool(get_base_class_names(model, "treelite"))

    def read(self, model: Any, *, outlier_offset: float | None = None) -> Reading:
        """`outlier_offset`: an isolation forest's `offset_`, to predict labels in place of gtil's score."""
        with add_error_context(model, "Treelite"):
            content = _serialize_model(model)
            checkpoint = parse_checkpoint(content)
            trees = read_trees(checkpoint, read_head(checkpoint))
        oracle = (
            partial(_predict_with_framework, cache(partial(_load_model, content)), trees)
            if is_installed("treelite")
            else None
        )
        reading = Reading(trees, f"Treelite {TASKS[checkpoint.task]}", oracle=oracle)
        if outlier_offset is None:
            return reading
        return convert_to_outlier_detector(reading, trees, checkpoint, outlier_offset)

    def samples(self) -> Iterable[Sample]:
        return samples.SAMPLES


def _serialize_model(model: Any) -> bytes:
    if isinstance(model, Path):
        return model.read_bytes()
    if "Model" not in get_base_class_names(model, "treelite") or model.handle is None:
        raise UnsupportedModelError(
            "it is not a finished model. Pass a Model from a loader or from commit()."
        )
    return model.serialize_bytes()


def _load_model(content: bytes) -> Any:
    import treelite

    with suppress_framework_output():
        return treelite.Model.deserialize_bytes(content)


def _predict_with_framework(get_model: Callable[[], Any], trees: Trees, X: Any) -> Answers:
    from treelite import gtil

    rows = convert_to_framework_input(trees.schema, X)
    if hasattr(rows, "iloc"):
        rows = convert_categories_to_codes(trees.schema, rows).to_numpy(np.float64, na_value=np.nan)
    # gtil writes outside its buffer when a sparse matrix is too wide.
    if rows.shape[1] != len(trees.schema.columns):
        raise ValueError(f"the model takes {len(trees.schema.columns)} columns, not {rows.shape[1]}")
    shape = (-1,) if trees.head.n_outputs == 1 else (-1, trees.head.n_outputs)
    outputs, margins = (
        gtil.predict(get_model(), rows, pred_margin=raw).reshape(shape) for raw in (False, True)
    )
    if trees.head.link == "softmax":
        outputs = outputs.astype(np.float32)  # gtil computes softmax in float32 at any precision
    return make_booster_answers(trees.head, outputs, margins)
