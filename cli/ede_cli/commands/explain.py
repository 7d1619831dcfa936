"""`ede explain`: summarises the SHAP values of a table's rows, in constant memory."""

from pathlib import Path
from typing import Any

from ede_cli.contributions import get_column_labels, get_output_labels
from ede_cli.options import TableOptions
from ede_cli.output_files import check_html_output, open_output
from ede_cli.reporting.explanation import Explanation
from ede_cli.reporting.terminal import format_table, print_json, print_stdout
from ede_cli.scoring import announce_compilation, score_batches
from ede_cli.tables.format_detection import open_table
from ede_cli.tables.table import ReadRequest
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_runtime.inputs.rows import InputBatch
from ede_runtime.predictor import load


def explain_table(
    model: Path, data: Path, options: TableOptions, threads: int | None, html: Path | None, as_json: bool
) -> None:
    if html is not None:
        check_html_output(html, model, data)
    with announce_compilation():
        predictor = load(model, threads=threads, guard=False)
        schema, outputs = predictor.sequence.schema, get_output_labels(predictor)
        explanation = Explanation(
            get_column_labels(predictor), outputs, predictor.classes_ is not None, schema.categorical
        )

        def explain_rows(X: Any) -> tuple[Array, Array]:
            return predictor.predict_contributions(X), InputBatch(schema, X).read_columns().values

        with open_table(data, ReadRequest(schema, options, threads=threads)) as table:
            for results, _ in score_batches(table, explain_rows, len(outputs) * (len(schema.columns) + 1)):
                explanation.add_rows(*results)
    if not explanation.row_count:
        raise InputError(f"{data} has no rows to explain.")
    if html is not None:
        from ede_cli.reporting.explanation_page import render_explanation_page

        with open_output(html) as stream:
            stream.write(render_explanation_page(explanation, model.name).encode())
    table.print_notes()
    if as_json:
        print_json(explanation.to_json())
    else:
        print_stdout(f"{explanation.format_heading()}\n\n{format_table(explanation.format_rows())}")
