"""Describes a predictor for `get_metadata`, the header and the Python module."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ede_compiler.c_api.layout import Method
from ede_core.composite import Composite
from ede_core.contributions import build_explained_margin
from ede_core.errors import EdeError, InputError, ModelError
from ede_core.head import Head
from ede_core.protocol import StageSequence
from ede_core.schema import Schema
from ede_core.step_graph import StepGraph
from ede_core.trees import Trees
from ede_runtime.predictor import Predictor


def describe_model(predictor: Predictor) -> dict[str, Any]:
    """Return the metadata. Raises `ModelError` if the model has stages other than trees."""
    sequence, report = predictor.sequence, predictor.report
    _require_trees(sequence)
    output_widths, unsupported = compute_output_widths(sequence)
    labels = predictor.classes_
    return {
        "columns": _describe_columns(sequence.schema),
        "classes": None if labels is None else sequence.head.printable_classes,
        "label_array": None
        if labels is None
        else {"object": sequence.head.classes, "dtype": labels.dtype.str},
        "report": {**asdict(report), "saving": report.saving, "promise": report.promise},
        "output_widths": output_widths,
        "unsupported": unsupported,
        "input": _describe_input(sequence.schema),
    }


def compute_output_widths(sequence: StageSequence) -> tuple[dict[str, int], dict[str, str]]:
    """Return the items per row of each method, by name, and the reason for each that is unsupported (0)."""
    output_widths, unsupported = {}, {}
    for method in Method:
        name = method.name.lower()
        try:
            output_widths[name] = _WIDTH_FUNCTIONS[method](sequence)
        except EdeError as error:
            output_widths[name], unsupported[name] = 0, str(error)
    return output_widths, unsupported


def _require_trees(sequence: StageSequence) -> None:
    members = (
        [member.sequence for member in sequence.members] if isinstance(sequence, Composite) else [sequence]
    )
    for member in members:
        if not isinstance(member, Trees):
            raise ModelError(
                f"a native library can hold only trees, and this model has {type(member).__name__} stages. "
                "Serve it with ede.load."
            )


def _describe_columns(schema: Schema) -> list[dict[str, Any]]:
    return [
        {**asdict(column), "is_text": column.is_text, "is_read": index not in schema.unread}
        # A hashed column's levels only have the hashes of the training values.
        | ({"levels": ()} if column.level_type == "hashed" else {})
        for index, column in enumerate(schema.columns)
    ]


def _describe_input(schema: Schema) -> dict[str, Any]:
    is_rounded = schema.precision == "float32" and not schema.steps
    return {
        "arrays_hold_codes": schema.arrays_hold_codes,
        "mixes_levels": schema.mixes_levels,
        "requires_names": schema.requires_names,
        "integer_arrays": "float32" if is_rounded else schema.integer_arrays,
        "depends_on_dtype": bool(schema.dtype_groups or schema.dtype_restricted_columns),
    }


def _count_labels(head: Head) -> int:
    if head.classes is None and not head.is_multilabel:
        raise InputError("a regressor has no classes. Use predict_values.")
    return head.n_outputs if head.is_multilabel else 1


def _count_values(sequence: StageSequence) -> int:
    decision_slots = sequence.decision_slots if isinstance(sequence, Composite) else None
    return len(decision_slots) if decision_slots else sequence.head.n_outputs


def _count_probabilities(head: Head) -> int:
    graph = StepGraph()
    return len(head.add_probabilities(graph, graph.add_inputs(head.n_outputs)))


_WIDTH_FUNCTIONS: dict[Method, Callable[[StageSequence], int]] = {
    Method.PREDICT: lambda sequence: _count_labels(sequence.head),
    Method.PREDICT_VALUES: _count_values,
    Method.PREDICT_PROBA: lambda sequence: _count_probabilities(sequence.head),
    Method.PREDICT_CONTRIBUTIONS: lambda sequence: (
        len(build_explained_margin(sequence).base) * (len(sequence.schema.columns) + 1)
    ),
}
