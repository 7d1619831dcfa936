"""Leaves whose value is a linear function of the features, as in LightGBM's `linear_tree`."""

from dataclasses import dataclass

import numpy as np

from ede_core.arrays import Array, require_array, require_in_range, require_offsets
from ede_core.errors import require


@dataclass(frozen=True, eq=False)
class LinearLeaves:
    """Leaf l scores `constants[l]` plus `coefficient * feature` for each of its terms, added in order.

    Its terms are `term_starts[l]:term_starts[l + 1]`. If any of their features is NaN, the leaf scores its
    entry in `Trees.leaf_values` instead.
    """

    constants: Array  # (leaves,) float64
    term_starts: Array  # (leaves + 1,) int64
    features: Array  # (terms,) int32
    coefficients: Array  # (terms,) float64

    def validate(self, leaf_count: int, feature_count: int) -> None:
        require_array("linear constants", self.constants, np.float64, leaf_count)
        require_array("linear term_starts", self.term_starts, np.int64, leaf_count + 1)
        require_array("linear features", self.features, np.int32, None)
        require_array("linear coefficients", self.coefficients, np.float64, len(self.features))
        require_offsets("linear term_starts", self.term_starts, len(self.features))
        require_in_range("linear features", self.features, 0, feature_count - 1)
        require(
            np.isfinite(self.constants).all() and np.isfinite(self.coefficients).all(),
            "a linear leaf has a coefficient that is not finite",
        )

    def compute_scores(self, features: Array, leaves: Array, fallbacks: Array) -> Array:
        """The (rows,) scores of rows that reached `leaves`; `fallbacks` where a term's feature is NaN."""
        scores, has_missing = self.constants[leaves], np.zeros(len(leaves), bool)
        starts, stops = self.term_starts[leaves], self.term_starts[leaves + 1]
        with np.errstate(all="ignore"):
            for offset in range((stops - starts).max(initial=0)):
                rows = np.flatnonzero(starts + offset < stops)
                terms = starts[rows] + offset
                values = features[rows, self.features[terms]]
                scores[rows] += self.coefficients[terms] * values
                has_missing[rows] |= np.isnan(values)
        return np.where(has_missing, fallbacks, scores)
