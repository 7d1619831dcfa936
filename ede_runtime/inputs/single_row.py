"""Reads one row."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from ede_core.encoding import ColumnValues, stack_columns
from ede_core.errors import InputError
from ede_core.schema import Column, Schema
from ede_engine.request.row_launcher import CellRule, RowRules
from ede_runtime.inputs.column_encoder import CategoryEncoder, ColumnEncoder
from ede_runtime.inputs.columns import get_column_encoders
from ede_runtime.inputs.matrices import convert_to_array
from ede_runtime.inputs.records import get_record_keys, read_record
from ede_runtime.inputs.rows import InputBatch


class RowReader:
    """Reads a 1-D array, a sequence, or a row with column names such as a mapping or a named tuple."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    @cached_property
    def rules(self) -> RowRules:
        """How the row kernel reads the common kinds of row, with the same results as `read_columns`."""
        schema, dict_cells, sequence_cells = self._schema, [], []
        for index, encoder in enumerate(get_column_encoders(schema, distinguishes_nulls=False)):
            codes = encoder.exact_codes if isinstance(encoder, CategoryEncoder) else None
            cell = CellRule(
                encoder.column.name, codes, None if index in schema.unread else encoder.encode_value
            )
            dict_cells.append(cell)
            if codes is not None and cell.encode and schema.arrays_hold_codes:
                number_encoder = ColumnEncoder(Column(), encoder.title, distinguishes_nulls=False)
                cell = CellRule(None, None, number_encoder.encode_value)
                if encoder.column.is_text and not schema.mixes_levels:
                    cell = CellRule(None, codes, partial(_encode_level_or_code, encoder, number_encoder))
            sequence_cells.append(cell)
        return RowRules(
            reads_arrays=not schema.requires_names and (schema.arrays_hold_codes or not schema.categorical),
            dict_cells=dict_cells if schema.names else (),
            sequence_cells=()
            if schema.requires_names or any(c.null_codes for c in schema.columns)
            else sequence_cells,
        )

    def read_columns(self, row: Any) -> ColumnValues:
        """Return the row as a batch of one, with categories as codes, before any schema step."""
        schema = self._schema
        if getattr(row, "ndim", 1) > 1 or get_record_keys(row) is None:
            values = convert_to_array(row, None if hasattr(row, "dtype") else object)
            if values.ndim != 1:
                found = f"the shape is {values.shape}" if values.ndim else f"this is a {type(row).__name__}"
                raise InputError(f"predict_one takes one row, but {found}. For several, use predict.")
            return InputBatch(schema, values[None, :]).read_columns()
        cells = read_record(schema, row)
        if any(isinstance(cell, list | np.ndarray) for cell in cells):
            raise InputError("predict_one takes one row, but a value is a list. For several, use predict.")
        encoders = get_column_encoders(schema, distinguishes_nulls=False)
        dtype = np.float32 if getattr(row, "dtype", None) == np.float32 else np.float64  # a pandas Series
        columns = [
            encoder.encode([0 if index in schema.unread else cell]).astype(dtype)
            for index, (encoder, cell) in enumerate(zip(encoders, cells, strict=True))
        ]
        return stack_columns(schema, columns)


def _encode_level_or_code(levels: ColumnEncoder, codes: ColumnEncoder, value: Any) -> float:
    return (levels if isinstance(value, str) else codes).encode_value(value)
