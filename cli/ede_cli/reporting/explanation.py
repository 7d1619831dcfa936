"""Running statistics of SHAP values, with a uniform sample of rows for plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ede_cli.reporting.terminal import format_count
from ede_core.arrays import Array, Label

_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_VALUE_COUNT = 2000, 2**22


class Explanation:
    """Accumulates batches of contributions.

    sample_contributions: (rows, outputs, columns) for a uniform random sample of the rows.
    sample_values: (rows, columns) the input values of those rows.
    """

    def __init__(
        self,
        columns: Sequence[Label],
        outputs: Sequence[Label],
        is_classifier: bool,
        categorical: Sequence[int],
    ) -> None:
        self.columns, self.outputs, self.categorical, self.row_count = columns, outputs, categorical, 0
        self.is_classifier = is_classifier
        self._absolute_sums, self.expected_values = (
            np.zeros((len(outputs), len(columns))),
            np.zeros(len(outputs)),
        )
        self.sample_contributions = np.empty((0, len(outputs), len(columns)))
        self.sample_values, self._sample_keys = np.empty((0, len(columns))), np.empty(0)
        self._sample_size = min(
            _MAX_SAMPLE_ROW_COUNT, max(1, _MAX_SAMPLE_VALUE_COUNT // self._absolute_sums.size)
        )
        self._rng = np.random.default_rng(0)

    def add_rows(self, contributions: Array, values: Array) -> None:
        """Add the result of `predict_contributions` and the (rows, columns) input values of one batch."""
        if not len(values):
            return
        contributions = contributions.reshape(len(values), len(self.outputs), -1)
        contributions, self.expected_values = contributions[:, :, :-1], contributions[0, :, -1].copy()
        self._absolute_sums += np.abs(contributions).sum(axis=0)
        self.row_count += len(values)
        # The rows with the smallest random keys are a uniform sample.
        keys = np.append(self._sample_keys, self._rng.random(len(values)))
        selected = np.argsort(keys)[: self._sample_size]
        self._sample_keys = keys[selected]
        self.sample_contributions = np.concatenate([self.sample_contributions, contributions])[selected]
        self.sample_values = np.concatenate([self.sample_values, values])[selected]

    @property
    def mean_absolute(self) -> Array:
        """(outputs, columns) mean absolute contributions."""
        return self._absolute_sums / self.row_count

    def rank_columns(self) -> list[int]:
        """Return the column indices by decreasing mean absolute contribution over all outputs."""
        return np.argsort(-self.mean_absolute.mean(axis=0), kind="stable").tolist()

    def describe_output(self, index: int) -> str:
        if self.is_classifier:
            return f"class {self.outputs[index]!r}"
        return f"output {index}" if len(self.outputs) > 1 else "the prediction"

    def format_heading(self) -> str:
        rows = format_count(self.row_count, "row")
        if len(self.outputs) > 1:
            kind = "classes" if self.is_classifier else "outputs"
            return f"Contributions to the margins of {rows}, averaged over {len(self.outputs)} {kind}."
        return (
            f"Contributions to the margin of {self.describe_output(0)} on {rows}. "
            f"The expected value is {self.expected_values[0]:.4g}."
        )

    def format_rows(self) -> list[list[str]]:
        """Return a header, then one row for each column in ranked order."""
        means = self.mean_absolute.mean(axis=0)
        fractions = means / (means.sum() or 1)
        rows = [
            [str(self.columns[i]), f"{means[i]:#.4g}", f"{fractions[i]:.1%}"] for i in self.rank_columns()
        ]
        return [["Column", "Mean absolute contribution", "Share"], *rows]

    def to_json(self) -> dict[str, Any]:
        means = self.mean_absolute
        columns = [
            {
                "column": self.columns[i],
                "mean_absolute_contribution": float(means[:, i].mean()),
                "by_output": means[:, i].tolist(),
            }
            for i in self.rank_columns()
        ]
        return {
            "rows": self.row_count,
            "outputs": self.outputs,
            "expected_values": self.expected_values,
            "columns": columns,
        }
