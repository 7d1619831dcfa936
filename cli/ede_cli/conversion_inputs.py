"""Reads a model and its validation rows, for `convert` and `compare`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ede_cli.options import CalibrationOptions, InputOptions
from ede_cli.reporting.terminal import ProgressCallback
from ede_cli.tables.csv.cell_parsing import NumberFormat, parse_cells
from ede_cli.tables.format_detection import open_table
from ede_cli.tables.table import Batch, ReadRequest, Table
from ede_converters.convert import read_source_model
from ede_core.arrays import Array, Label
from ede_core.errors import CellError, InputError
from ede_core.names import format_list
from ede_core.protocol import Reading
from ede_core.schema import Column
from ede_runtime.inputs.rows import InputBatch


class ConversionInputs(NamedTuple):
    reading: Reading
    X: Any = None
    y: Array | None = None
    groups: list[Any] | None = None
    table: Table | None = None


def read_inputs(
    input_options: InputOptions,
    calibration_options: CalibrationOptions,
    report_progress: ProgressCallback,
    *,
    labelled: bool,
) -> ConversionInputs:
    """Read the model and all validation rows.

    If `labelled` is false, the `--label` column is only excluded from the features.
    """
    for option, column in (("--label", input_options.label), ("--groups", input_options.groups)):
        if input_options.validation is None and column is not None:
            raise InputError(f"{option} names a column of the validation rows. Pass them with --validation.")
    adapter_options = {
        "missing": input_options.missing,
        "iterations": input_options.iterations,
        "levels": None if input_options.levels is None else _read_levels_file(input_options.levels),
        "category_codes": input_options.category_codes or None,
        "category_columns": input_options.category_columns or None,
    }
    options = {name: value for name, value in adapter_options.items() if value is not None}
    report_progress("Reading the model", 0, None)
    models, weights = input_options.models, input_options.weights
    model = models[0] if len(models) == 1 and weights is None else models
    reading = read_source_model(model, weights=weights, trust_pickle=input_options.trust_pickle, **options)
    if input_options.validation is None:
        return ConversionInputs(reading)

    schema, head = reading.sequence.schema, reading.sequence.head
    threshold = calibration_options.threshold
    classes = (head if threshold is None else head.with_threshold(threshold)).classes
    parts, labels, groups = [], [], []
    group_columns = [] if input_options.groups is None else [input_options.groups]
    request = ReadRequest(
        schema,
        input_options.table,
        keep=group_columns,
        label=input_options.label,
        labelled=labelled,
        extra_column_option="--label",
    )
    with open_table(input_options.validation, request) as table:
        for batch in table:
            report_progress(
                "Reading the rows", table.fraction_read or 0, None if table.fraction_read is None else 1
            )
            with table.add_error_location(batch.format_location):
                # Validate the cells now, while their line numbers are known.
                InputBatch(schema, batch.X).read_features()
                if labelled and classes and len(batch.extras) > len(group_columns):
                    labels += _read_labels(batch, classes, threshold if head.classes is None else None)
            parts.append(batch.X)
            if group_columns:
                groups += batch.extras[0][1].to_pylist()
    if not any(part.shape[0] for part in parts):
        raise InputError(f"{table.name} has no rows. Pass rows that the model was not trained on.")
    if calibration_options.guarantee == "accuracy" and classes and not labels:
        raise InputError("--guarantee accuracy needs true labels. Name their column with --label.")
    return ConversionInputs(
        reading,
        _concatenate_batches(parts, table),
        np.array(labels, object) if labels else None,
        groups or None,
        table,
    )


def _read_labels(batch: Batch, classes: tuple[Label, ...], threshold: float | None) -> list[Label]:
    """Return the true labels of `batch` as `classes`. A regressor's values are compared with `threshold`."""
    name, values = batch.extras[-1]
    column_description = f"column {name!r}"
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    column = Column(levels=classes if threshold is None else None)
    if values.type in (pa.string(), pa.large_string()) and not values.null_count:
        try:
            values = parse_cells(values.cast(pa.string()), column, NumberFormat("."), column_description)
        except CellError as error:
            if threshold is not None:
                raise
            raise _make_unknown_label_error(
                error.row, column_description, values[error.row].as_py(), classes
            ) from None
    labels = values.to_pylist()
    if threshold is not None and values.type != pa.bool_():
        labels = [
            value > threshold if isinstance(value, int | float) and value == value else None
            for value in labels
        ]
    for row_index, label in enumerate(labels):
        if label not in classes:
            raise _make_unknown_label_error(row_index, column_description, label, classes)
    return labels


def _make_unknown_label_error(
    row_index: int, column_description: str, label: Label | None, classes: tuple[Label, ...]
) -> CellError:
    description = "a missing label" if label is None else repr(label)
    return CellError(
        row_index,
        column_description,
        f"{description} is not one of the model's classes, {format_list(classes)}. Use those labels.",
    )


def _concatenate_batches(parts: list[Any], table: Table) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if not isinstance(parts[0], pa.RecordBatch):
        from scipy.sparse import vstack

        return vstack(parts, format="csr")
    try:
        tables = [pa.Table.from_batches([part]) for part in parts]
        combined = pa.concat_tables(tables, promote_options="permissive").unify_dictionaries()
        # A record batch is read by value, as in `ede predict`. In an Arrow table, numbers may be codes.
        return pa.concat_batches(combined.to_batches())
    except pa.ArrowException as error:
        raise InputError(
            f"{table.name}: a column changes its type between files ({error}). Cast it to one type."
        ) from None


def _read_levels_file(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f'--levels {path} cannot be read ({error}). Give a JSON file such as {{"plan": [1, 2, 3]}}.'
        ) from None
