"""`ede predict`: writes one prediction for each row of a table."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ede_cli.contributions import ContributionColumns
from ede_cli.options import OutputOptions, TableOptions
from ede_cli.output_files import check_output, is_atomic_output
from ede_cli.reporting.terminal import format_count, print_stderr
from ede_cli.scoring import announce_compilation, score_batches
from ede_cli.tables.arrow_arrays import convert_numpy_array
from ede_cli.tables.format_detection import open_table
from ede_cli.tables.table import ReadRequest, Table
from ede_cli.tables.writer import open_writer
from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.errors import DriftWarning, InputError
from ede_runtime.predictor import Predictor, load


class _DriftDetectedError(Exception):
    """Discards an output file that contains early-exit predictions from before the guard tripped."""


def predict_table(
    model: Path,
    data: Path,
    output: Path | None,
    output_options: OutputOptions,
    table_options: TableOptions,
    threads: int | None,
    *,
    guard: bool,
) -> int:
    check_output(output, model, data)
    with announce_compilation(), warnings.catch_warnings(action="ignore", category=DriftWarning):
        predictor = load(model, threads=threads, guard=guard and not output_options.exact)
        head = predictor.sequence.head
        if output_options.proba and not head.predicts_probabilities:
            is_regressor = head.is_regressor or not (head.classes or head.is_multilabel)
            subject = f"{model} is a regressor, which" if is_regressor else f"the model in {model}"
            raise InputError(f"{subject} has no probabilities. Omit --proba.")
        if output_options.base_margin:
            _check_base_margin_options(predictor, output_options)
        can_rescore = predictor.guard.active and is_atomic_output(output)
        request = ReadRequest(
            predictor.sequence.schema,
            table_options,
            output_options.keep,
            threads=threads,
            extra_column_option="--keep",
            base_margin=output_options.base_margin,
        )
        with open_table(data, request, rereadable=can_rescore) as table:
            try:
                _write_predictions(predictor, table, output, output_options, abort_on_drift=can_rescore)
            except _DriftDetectedError:
                # A predictor whose guard has tripped stays exact.
                _write_predictions(predictor, table, output, output_options, abort_on_drift=False)
    table.print_notes()

    if not predictor.guard.tripped:
        return 0
    drift_message = "these rows differ from the validation rows, and early exit changed too many decisions"
    if can_rescore or not predictor.guard.tripped_at:
        print_stderr(
            f"warning: {drift_message}, so every row was scored exactly. Convert again with recent rows."
        )
        return 0
    print_stderr(
        f"error: {drift_message}. Rows 1 to {predictor.guard.tripped_at:,} had already been written "
        "with early exit; the rest are exact. Run again with --exact or -o FILE, "
        "and convert again with recent rows."
    )
    return 1


def _check_base_margin_options(predictor: Predictor, output_options: OutputOptions) -> None:
    output_count, column_count = predictor.sequence.head.n_outputs, len(output_options.base_margin)
    if isinstance(predictor.sequence, Composite):
        raise InputError(
            "--base-margin needs a model with one margin, and this one combines or calibrates those of its "
            "members. Convert the booster alone."
        )
    if column_count != output_count:
        raise InputError(
            f"--base-margin names {format_count(column_count, 'column')}, but the model has "
            f"{format_count(output_count, 'margin')}. Give it once for each, in the order of the outputs."
        )
    if output_options.contributions or output_options.reason_count:
        raise InputError(
            "--contributions and --reasons explain the margin without --base-margin. Run them separately."
        )


def _write_predictions(
    predictor: Predictor,
    table: Table,
    output: Path | None,
    output_options: OutputOptions,
    *,
    abort_on_drift: bool,
) -> None:
    head = predictor.sequence.head
    with open_writer(output, json_lines=output_options.json_lines) as writer:
        labels = writer.encode_labels(head.printable_classes)
        contributions = ContributionColumns(predictor, output_options, writer)
        output_names = [*_get_column_names(predictor, output_options), *contributions.names]

        def score(X: Any, base_margin: Array | None = None) -> list[pa.Array]:
            columns = _compute_columns(predictor, output_options, labels, X, base_margin)
            return columns + contributions.compute_columns(X)

        value_count = head.n_outputs + len(contributions.names)
        to_terminal = output is None and sys.stdout.isatty()
        for columns, kept in score_batches(table, score, value_count, show_progress=not to_terminal):
            if abort_on_drift and predictor.guard.tripped_at:
                raise _DriftDetectedError
            if duplicate_name := next((name for name, _ in kept if name in output_names), None):
                raise InputError(
                    f"the output has its own column named {duplicate_name!r}. Rename it, or do not keep it."
                )
            kept_by_name = dict(kept)
            writer.write(
                pa.RecordBatch.from_arrays([*kept_by_name.values(), *columns], [*kept_by_name, *output_names])
            )


def _get_column_names(predictor: Predictor, output_options: OutputOptions) -> list[str]:
    head = predictor.sequence.head
    is_multi_output = head.classes is None and head.n_outputs > 1
    names = [f"prediction_{i}" for i in range(head.n_outputs)] if is_multi_output else ["prediction"]
    if output_options.proba:
        names += [f"proba_{label}" for label in head.printable_classes or range(head.n_outputs)]
    if output_options.margin:
        margin_count = len(_get_decision_slots(predictor)) or head.n_outputs
        suffixes = head.printable_classes if len(head.classes or ()) == margin_count else range(margin_count)
        names += [f"margin_{suffix}" for suffix in suffixes] if margin_count > 1 else ["margin"]
    return [*names, "stages"] if output_options.stages else names


def _get_decision_slots(predictor: Predictor) -> Sequence[int]:
    """Return a non-empty sequence if `decision_function` does not return the head's margins."""
    return (predictor.sequence.decision_slots or ()) if isinstance(predictor.sequence, Composite) else ()


def _compute_columns(
    predictor: Predictor, options: OutputOptions, labels: pa.Array, X: Any, base_margin: Array | None
) -> list[pa.Array]:
    """Score `X` and return the output columns, in the order of `_get_column_names`."""
    head, row_count = predictor.sequence.head, X.shape[0]
    stages = np.full(row_count if options.stages else 0, predictor.n_stages)
    # If the margins determine the labels and the probabilities, one pass over the trees gives all three.
    is_exact_pass = options.proba or options.margin or base_margin is not None
    derives_from_margins = is_exact_pass and head.classes is not None and not _get_decision_slots(predictor)
    if derives_from_margins or options.margin:
        margins = np.column_stack([predictor.decision_function(X, base_margin=base_margin)])

    if head.classes is None:
        columns = _split_columns(predictor.predict(X, base_margin=base_margin))
    elif derives_from_margins:
        columns = [labels.take(convert_numpy_array(head.predict_classes(margins)))]
    else:
        result = predictor._predict_class_indices(X, exact=options.exact, details=options.stages)
        columns, stages = [labels.take(convert_numpy_array(result.decisions))], result.stages
    if options.proba:
        columns += _split_columns(
            head.compute_probabilities(margins)
            if derives_from_margins
            else predictor.predict_proba(X, base_margin=base_margin)
        )
    if options.margin:
        columns += _split_columns(margins)
    return [*columns, convert_numpy_array(stages.astype(np.int32))] if options.stages else columns


def _split_columns(values: Array) -> list[pa.Array]:
    """Convert (rows,) or (rows, columns) `values` to one Arrow array per column."""
    return [*map(convert_numpy_array, np.atleast_2d(values.T))]
