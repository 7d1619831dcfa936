"""`ede audit`: compares early-exit decisions with exact decisions, in constant memory."""

from pathlib import Path
from typing import Any

import numpy as np

from ede_cli.options import TableOptions
from ede_cli.reporting.terminal import print_json, print_stderr, print_stdout
from ede_cli.scoring import announce_compilation, score_batches
from ede_cli.tables.format_detection import open_table
from ede_cli.tables.table import ReadRequest
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_runtime.monitoring.audit import audit_counts
from ede_runtime.predictor import load


def audit_table(model: Path, data: Path, options: TableOptions, threads: int | None, as_json: bool) -> int:
    with announce_compilation():
        predictor = load(model, threads=threads, guard=False)
        head = predictor.sequence.head
        if head.classes is None:
            raise InputError(f"{model} is a regressor with no threshold: it is exact, with nothing to audit.")

        def predict_both_modes(X: Any) -> tuple[Array, Array, int]:
            early = predictor._predict_class_indices(X, details=True)
            exact = predictor._predict_class_indices(X, exact=True)
            return early.decisions, exact.decisions, int(early.stages.sum())

        row_counts, flip_counts = np.zeros((2, head.n_classes), np.int64)
        total_stage_count = 0
        with open_table(data, ReadRequest(predictor.sequence.schema, options, threads=threads)) as table:
            for (early, exact, stage_count), _ in score_batches(table, predict_both_modes, head.n_outputs):
                row_counts += np.bincount(exact, minlength=head.n_classes)
                flip_counts += np.bincount(exact[early != exact], minlength=head.n_classes)
                total_stage_count += stage_count
    audit = audit_counts(
        head.printable_classes,
        predictor.report,
        row_counts,
        flip_counts,
        total_stage_count / max(int(row_counts.sum()), 1),
    )
    table.print_notes()
    if not predictor.plan.can_exit:
        print_stderr(f"{model} has no early exit, so no decision can change. `ede inspect` shows the reason.")
    print_json(audit) if as_json else print_stdout(str(audit))
    return 0 if audit.passed else 1
