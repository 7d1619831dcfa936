"""The output columns of `ede predict --contributions` and `--reasons`, and the labels of their axes."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from ede_cli.options import OutputOptions
from ede_cli.tables.arrow_arrays import convert_numpy_array
from ede_cli.tables.writer import Writer
from ede_core.arrays import Label
from ede_core.contributions import build_explained_margin
from ede_core.errors import InputError
from ede_runtime.predictor import Predictor


def get_column_labels(predictor: Predictor) -> tuple[Label, ...]:
    """Return the names of the input columns, or their indices if the model has no names."""
    schema = predictor.sequence.schema
    return schema.names or tuple(range(len(schema.columns)))


def get_output_labels(predictor: Predictor) -> tuple[Label, ...]:
    """Return the class or index of each output that has contributions. Raises `ModelError` if none has."""
    output_count, classes = (
        len(build_explained_margin(predictor.sequence).base),
        predictor.sequence.head.printable_classes,
    )
    return classes[-output_count:] if classes else tuple(range(output_count))


class ContributionColumns:
    """Computes the reason and contribution columns that `options` asks for, which may be none."""

    def __init__(self, predictor: Predictor, options: OutputOptions, writer: Writer) -> None:
        self._predictor, self._options = predictor, options
        self.names: list[str] = []
        if not (options.contributions or options.reason_count):
            return
        columns, outputs = get_column_labels(predictor), get_output_labels(predictor)
        if options.reason_count:
            if predictor.classes_ is None and len(outputs) > 1:
                raise InputError(
                    f"--reasons needs one prediction per row, and this model has {len(outputs)} outputs. "
                    f"Use --contributions."
                )
            self._encoded_columns = writer.encode_labels(columns)
            self._find_indices = np.vectorize({column: i for i, column in enumerate(columns)}.get, [np.int32])
            for rank in range(1, min(options.reason_count, len(columns)) + 1):
                self.names += [f"reason_{rank}", f"reason_{rank}_contribution"]
        if options.contributions:
            for suffix in [f"_{output}" for output in outputs] if len(outputs) > 1 else [""]:
                self.names += [
                    *(f"contribution{suffix}_{column}" for column in columns),
                    f"expected_value{suffix}",
                ]

    def compute_columns(self, X: Any) -> list[pa.Array]:
        """Return the columns for the rows `X`, in the order of `names`."""
        columns: list[pa.Array] = []
        if self._options.reason_count:
            reasons = self._predictor.predict_reasons(X, self._options.reason_count)
            for indices, values in zip(
                self._find_indices(reasons.columns).T, reasons.contributions.T, strict=True
            ):
                columns += [
                    self._encoded_columns.take(convert_numpy_array(indices)),
                    convert_numpy_array(values),
                ]
        if self._options.contributions:
            values = self._predictor.predict_contributions(X)
            columns += map(convert_numpy_array, values.reshape(len(values), math.prod(values.shape[1:])).T)
        return columns
