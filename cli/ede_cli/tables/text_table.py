"""The base class of the formats in which any cell may be text: CSV, JSON Lines and worksheets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from ede_cli.tables.csv.cell_parsing import NumberFormat, parse_cells
from ede_cli.tables.table import (
    Batch,
    Table,
    count_unseen_categories,
    describe_file_column,
    make_record_batch,
)
from ede_core.errors import CellError


class TextTable(Table):
    """Parses cells according to the model's columns."""

    requires_known_level = True

    def _check_padding(self, padding: dict[int, pa.Array], names: Sequence[str]) -> None:
        """Raise `CellError` for a value in `padding`, the unnamed last columns by index."""
        for index, values in padding.items():
            for value in filter(str.strip, values.unique().to_pylist()):
                problem = f"{value!r} is beyond the table's last column. Remove it, or name its column."
                raise CellError(values.to_pylist().index(value), describe_file_column(names, index), problem)

    def _parse_batch(
        self,
        features: Sequence[pa.Array],
        extras: Sequence[tuple[str, pa.Array]],
        format_location: Callable[[int], str],
        number_format: NumberFormat,
    ) -> Batch:
        """features: for each model column, strings to parse, or float64 values that need no parsing."""
        schema = self.request.schema
        case_matches: dict[int, Counter[str]] = defaultdict(Counter)
        with self.add_error_location(format_location):
            columns = [
                values
                if values.type == pa.float64()
                else parse_cells(values, column, number_format, schema.describe_column(i), case_matches[i])
                for i, (values, column) in enumerate(zip(features, schema.columns, strict=True))
            ]
        empty_row_count = 0
        if all(column.null_count for column in columns):
            empty_row_count = reduce(pc.and_, (column.is_null() for column in columns)).true_count
        return Batch(
            make_record_batch(schema, columns),
            extras,
            format_location,
            count_unseen_categories(schema, enumerate(columns)),
            empty_row_count,
            {index: row_counts for index, row_counts in case_matches.items() if row_counts},
            number_format,
        )
