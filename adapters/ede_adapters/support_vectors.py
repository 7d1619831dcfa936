"""Support vectors as stages. Saved files load this module, so it imports no framework."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from ede_core import Array, BlockSum, Head, Schema, Slots, StepGraph, require, require_array

KERNELS = ("linear", "poly", "rbf", "sigmoid")
TILE_VALUE_COUNT, MIN_TILE_ROW_COUNT = 1 << 16, 256
# Expanding |x - v|² into products causes cancellation, negligible up to this gamma * |v - centre|².
MAX_EXPANDED_SQUARED_NORM = 256.0
KERNEL_FUNCTION_COST, PRODUCT_COST_PER_FEATURE = 2.0, 0.03
"""Nanoseconds per row and support vector."""


@dataclass(frozen=True)
class MarginHead(Head):
    """The head of a model that has a margin but no probabilities."""

    def add_class_indices(self, graph: StepGraph, margins: Slots) -> Slots:
        """As in libsvm, a sum that overflowed to NaN goes to the second class."""
        return super().add_class_indices(graph, graph.apply("fill", margins, np.inf))


@dataclass(frozen=True, eq=False)
class SupportVectors:
    """Stage k scores `coefficients[k] * kernel(vectors[k], x)`, where the kernel is one of

    linear: v·x        poly: (gamma v·x + coef0) ^ degree
    rbf: exp(-gamma |v - x|²)        sigmoid: tanh(gamma v·x + coef0)
    """

    kind: ClassVar[str] = "kernels"

    schema: Schema
    head: Head
    vectors: Array
    coefficients: Array
    kernel: str
    degree: int
    gamma: float
    coef0: float

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], schema: Schema, head: Head) -> SupportVectors:
        require(
            set(arrays) == {"vectors", "coefficients", "kernel", "parameters"},
            f"unexpected arrays for an SVM: {sorted(arrays)}",
        )
        vectors, coefficients = arrays["vectors"], arrays["coefficients"]
        require_array("vectors", vectors, np.float64, None, schema.n_features)
        require_array("coefficients", coefficients, np.float64, len(vectors))
        require_array("kernel", arrays["kernel"], np.int32, 2)
        require_array("parameters", arrays["parameters"], np.float64, 2)
        require(len(vectors), "an SVM needs at least one support vector")
        require(all(np.isfinite(a).all() for a in arrays.values()), "an SVM's arrays must be finite")
        (code, degree), (gamma, coef0) = arrays["kernel"].tolist(), arrays["parameters"].tolist()
        require(0 <= code < len(KERNELS), f"unknown kernel {code}")
        require(degree >= 0 and gamma >= 0, "a kernel's degree and gamma cannot be negative")
        require(head.n_outputs == 1 and head.n_classes == 2, "an SVM has one output and two classes")

        head = MarginHead(**{field.name: getattr(head, field.name) for field in fields(Head)})
        head = replace(head, has_probabilities=False)
        sequence_class = BoundedSupportVectors if KERNELS[code] in ("rbf", "sigmoid") else SupportVectors
        return sequence_class(schema, head, vectors, coefficients, KERNELS[code], degree, gamma, coef0)

    def to_arrays(self) -> dict[str, Array]:
        return {
            "vectors": self.vectors,
            "coefficients": self.coefficients,
            "kernel": np.array([KERNELS.index(self.kernel), self.degree], np.int32),
            "parameters": np.array([self.gamma, self.coef0]),
        }

    @property
    def n_stages(self) -> int:
        return len(self.vectors)

    @cached_property
    def first_output(self) -> Array:
        return np.zeros(self.n_stages, np.int32)

    def stage_scores(self, features: Array, stages: Array) -> Array:
        with np.errstate(all="ignore"):
            values = self._compute_kernel(self.vectors[stages], features.astype(np.float64, copy=False))
            values *= self.coefficients[stages, None]
        return values[..., None]

    def block_sum(self, stages: Array, weights: Array) -> BlockSum:
        vectors, weights = self.vectors[stages], weights * self.coefficients[stages]
        if self.kernel == "linear":
            return _make_tiled_sum(self._compute_kernel, weights @ vectors, np.eye(len(weights)))
        if self.kernel != "rbf":
            return _make_tiled_sum(self._compute_kernel, vectors, weights)

        offsets = np.sqrt(self.gamma) * (vectors - self._centre)
        squared_norms = _compute_squared_norms(offsets)
        is_expandable = squared_norms <= MAX_EXPANDED_SQUARED_NORM
        expanded = np.column_stack([2 * offsets, -squared_norms, np.full(len(vectors), -1.0)])
        expanded_sum = _make_tiled_sum(
            _exponentiate_products, expanded[is_expandable], weights[:, is_expandable], self._expand_rows
        )
        if is_expandable.all():
            return expanded_sum
        direct_sum = _make_tiled_sum(
            self._compute_kernel, vectors[~is_expandable], weights[:, ~is_expandable]
        )
        return lambda features, rows: expanded_sum(features, rows) + direct_sum(features, rows)

    def estimate_stage_costs(self) -> Array:
        """Return the cost of each stage. With a linear kernel, a block of any size is one dot product."""
        product_cost = PRODUCT_COST_PER_FEATURE * self.schema.n_features
        cost = (
            product_cost / self.n_stages if self.kernel == "linear" else KERNEL_FUNCTION_COST + product_cost
        )
        return np.full(self.n_stages, cost)

    def total_sizes(self, features: Array) -> Array:
        """Bound each row's sum of absolute scores, including the rounding of the kernel's dot product."""
        coefficient_sum, max_norm = self._magnitudes
        relative_term_count = (self.schema.n_features + 4) / self.n_stages
        if self.kernel == "rbf":
            return np.full(
                len(features), coefficient_sum * (1 + 5 * MAX_EXPANDED_SQUARED_NORM * relative_term_count)
            )
        with np.errstate(all="ignore"):
            product = max_norm * np.sqrt(_compute_squared_norms(features))
            max_argument = product if self.kernel == "linear" else self.gamma * product + abs(self.coef0)
            power = self.degree if self.kernel == "poly" else 1
            return coefficient_sum * max_argument**power * (1 + power * relative_term_count)

    @cached_property
    def _magnitudes(self) -> tuple[float, float]:
        return float(np.abs(self.coefficients).sum()), float(
            np.sqrt(_compute_squared_norms(self.vectors).max())
        )

    @cached_property
    def _centre(self) -> Array:
        return np.median(self.vectors[:: 1 + self.n_stages // 256], axis=0)

    def _compute_kernel(self, vectors: Array, rows: Array) -> Array:
        """Return the (vectors, rows) kernel values, using libsvm's formulas."""
        if self.kernel == "rbf":
            from scipy.spatial.distance import cdist  # slow to import, and rarely needed to predict

            values = cdist(vectors, rows, "sqeuclidean")
            values *= -self.gamma
            return np.exp(values, out=values)
        values = vectors @ rows.T
        if self.kernel == "linear":
            return values
        values *= self.gamma
        values += self.coef0
        return (
            np.tanh(values, out=values) if self.kernel == "sigmoid" else _raise_to_power(values, self.degree)
        )

    def _expand_rows(self, rows: Array) -> Array:
        expanded = np.ones((len(rows), rows.shape[1] + 2))
        # Clipping keeps the squares finite. At that distance the kernel underflows to 0 anyway.
        offsets = (np.sqrt(self.gamma) * (rows - self._centre)).clip(-1e100, 1e100)
        expanded[:, :-2], expanded[:, -1] = offsets, _compute_squared_norms(offsets)
        return expanded


class BoundedSupportVectors(SupportVectors):
    """Support vectors whose kernel is bounded: [0, 1] for rbf, [-1, 1] for sigmoid."""

    def score_ranges(self) -> tuple[Array, Array]:
        bounds = np.outer(self.coefficients, [0 if self.kernel == "rbf" else -1, 1]) / self.head.divisor
        return bounds.min(axis=1, keepdims=True), bounds.max(axis=1, keepdims=True)


def _make_tiled_sum(
    kernel: Callable[[Array, Array], Array],
    vectors: Array,
    weights: Array,
    transform_rows: Callable[[Array], Array] = np.asarray,
) -> BlockSum:
    """Return a function that computes `weights @ kernel(vectors, transform_rows(rows))` in tiles."""
    tile_row_count = max(MIN_TILE_ROW_COUNT, TILE_VALUE_COUNT // max(vectors.shape))

    def block_sum(features: Array, rows: Array) -> Array:
        sums = np.zeros((len(weights), len(rows)))
        with np.errstate(all="ignore"):
            for row_start in range(0, len(rows), tile_row_count):
                tile = transform_rows(
                    features[rows[row_start : row_start + tile_row_count]].astype(np.float64, copy=False)
                )
                tile_vector_count = TILE_VALUE_COUNT // len(tile)
                for start in range(0, len(vectors), tile_vector_count):
                    span = slice(start, start + tile_vector_count)
                    sums[:, row_start : row_start + tile_row_count] += weights[:, span] @ kernel(
                        vectors[span], tile
                    )
        return sums[..., None]

    return block_sum


def _exponentiate_products(vectors: Array, rows: Array) -> Array:
    products = vectors @ rows.T
    return np.exp(products, out=products)


def _compute_squared_norms(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def _raise_to_power(base: Array, degree: int) -> Array:
    """Compute `base ** degree` by repeated squaring, which is faster than `**`. Overwrites `base`."""
    result = np.ones_like(base)
    while degree:
        if degree % 2:
            result *= base
        if degree := degree // 2:
            base *= base
    return result
