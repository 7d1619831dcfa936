"""`ede inspect`: prints the contents and guarantee of a .ede file, without importing the engine."""

from pathlib import Path
from typing import Any

from ede_cli.reporting.summary import format_summary, get_report_fields
from ede_cli.reporting.terminal import format_count, format_table, print_json, print_stdout
from ede_core.composite import Composite, Member
from ede_core.head import Head
from ede_core.names import format_list
from ede_core.schema import Column
from ede_runtime.file_format.storage import read_file

_MAX_LISTED_COLUMNS = 50


def inspect_model(path: Path, as_json: bool) -> None:
    sequence, plan, report = read_file(path)
    head, columns = sequence.head, sequence.schema.columns
    composite = sequence if isinstance(sequence, Composite) else None
    checkpoints = plan.checkpoints.tolist() if plan.can_exit else []
    if as_json:
        model: dict[str, Any] = {
            "labels": head.printable_classes or None,
            "threshold": head.threshold,
            "checkpoints": checkpoints,
        }
        members = [_get_member_fields(member) for member in composite.members] if composite else []
        model |= {"combiner": composite and composite.combiner, "members": members}
        print_json({**get_report_fields(report), **model, "columns": columns})
        return

    print_stdout(
        format_summary(
            report,
            predicts=_describe_predictions(head),
            members=composite and _describe_members(composite),
            threshold=head.threshold,
            checks=f"after stages {format_list(checkpoints, 16)}" if checkpoints else None,
            columns=f"{len(columns):,}, matched by {'position' if sequence.schema.names is None else 'name'}",
        )
    )
    column_rows = [
        ("", column.name or f"column {i + 1}", _describe_column_type(column))
        for i, column in enumerate(columns)
        if column.name is not None or column.levels is not None
    ]
    if len(column_rows) > _MAX_LISTED_COLUMNS:
        column_rows[_MAX_LISTED_COLUMNS:] = [
            ("", f"and {len(column_rows) - _MAX_LISTED_COLUMNS:,} more", "(--json lists all)")
        ]
    if column_rows:
        print_stdout(format_table(column_rows, left_column_count=3))


def _describe_predictions(head: Head) -> str:
    if head.is_anomaly_detector:
        return f"outliers and inliers, as {format_list(head.classes or ())}"
    if head.classes:
        return f"classes {format_list(head.printable_classes)}"
    return format_count(head.n_outputs, "independent label" if head.is_multilabel else "value")


def _describe_members(composite: Composite) -> str:
    stage_counts = format_list([member.sequence.n_stages for member in composite.members])
    return f"{len(composite.members):,} of {stage_counts} stages; combiner: {composite.combiner}"


def _get_member_fields(member: Member) -> dict[str, Any]:
    return {"stages": member.sequence.n_stages, "weight": member.weight, "first_output": member.first_output}


def _describe_column_type(column: Column) -> str:
    kind = "number" if column.levels is None else f"one of {format_list(column.levels, 4)}"
    return kind if column.allow_missing else f"{kind}; never missing"
