"""The base class of the formats that store typed Arrow columns: Parquet and Feather."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from ede_cli.tables.table import Batch, Table, count_unseen_categories, make_record_batch
from ede_core.errors import InputError

STRING_TYPES = pa.string(), pa.large_string(), pa.string_view()
_BATCH_ROWS, _BATCH_CELLS = 2**16, 2**22  # each column of a batch has a fixed cost


def get_batch_size(column_count: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_CELLS // max(column_count, 1)))


def make_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _convert_string_views(values: pa.Array) -> pa.Array:
    """Convert the string views that Polars stores, which Arrow can neither decode nor write as CSV."""
    if pa.types.is_dictionary(values.type) and values.type.value_type == pa.string_view():
        return pa.DictionaryArray.from_arrays(values.indices, _convert_string_views(values.dictionary))
    return values.cast(pa.large_string()) if values.type == pa.string_view() else values


class ArrowTable(Table):
    """Passes values to the predictor with their stored types."""

    def _select_stored_columns(
        self, stored_schema: pa.Schema, names: Sequence[str]
    ) -> tuple[list[int], list[int]]:
        """Call `_select_columns`, ignoring the columns that hold a pandas index."""
        index_names = (stored_schema.pandas_metadata or {}).get("index_columns", [])
        with self.add_error_location(str):
            return self._select_columns(names, [i for i, name in enumerate(names) if name in index_names])

    def _make_batch(
        self,
        features: Sequence[pa.Array],
        extras: Sequence[tuple[str, pa.Array]],
        format_location: Callable[[int], str],
    ) -> Batch:
        schema = self.request.schema
        extras = [(name, _convert_string_views(values)) for name, values in extras]
        # Dictionary-encode categorical text once, for both the unseen-category count and the predictor.
        columns = [
            values.dictionary_encode()
            if values.type in STRING_TYPES and column.levels is not None
            else values
            for values, column in zip(map(_convert_string_views, features), schema.columns, strict=True)
        ]
        unseen = count_unseen_categories(schema, enumerate(columns))
        return Batch(make_record_batch(schema, columns), extras, format_location, unseen)

    def _make_format_error(self, format_name: str, error: Exception) -> InputError:
        return InputError(
            f"{self.name} is corrupt or truncated, or is not {format_name} ({error}). Export it again."
        )
