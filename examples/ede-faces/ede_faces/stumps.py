"""The model, as two stage sequences with the same stages: one reads pixels, the other window positions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from ede_core import Column, Head, InputError, ModelError, Schema
from ede_faces import Array, kernels

WINDOW_SIZE = 30
NOISE_STD = 3.0
"""Grey levels added in quadrature to a window's deviation, so that a flat one is not amplified."""
MAX_STUMP_COUNT, MAX_MAGNITUDE = 10_000, 1_000_000
"""Limits on a loaded model, which bound scan time and prevent float32 overflow."""

_LAYOUT = {"rectangles": ("int32", 2, 4), "thresholds": ("float32",), "votes": ("float32", 2)}
PIXEL_SCHEMA = Schema(
    (Column(allow_missing=False, allow_infinite=False),) * WINDOW_SIZE**2, precision="float32"
)
POSITION_SCHEMA = Schema((Column(),))


def build_head(base: float = 0.0, cutoff: float = 0.0) -> Head:
    return Head((base,), classes=(0, 1), cutoff=cutoff, precision="float32")


def to_patches(rows: Array) -> Array:
    """Clip and round `rows` to uint8, and reshape them to (rows, WINDOW_SIZE, WINDOW_SIZE)."""
    return rows.clip(0, 255).round().astype(np.uint8).reshape(-1, WINDOW_SIZE, WINDOW_SIZE)


def compute_corner_offsets(rectangles: Array, row_stride: int, column_stride: int = 1) -> Array:
    """Return the (features, 8) offsets of the rectangle corners in a flattened integral image."""
    rectangles = rectangles.astype(np.uint64)
    offsets = rectangles[:, :, [1, 1, 3, 3]] * row_stride + rectangles[:, :, [0, 2, 0, 2]] * column_stride
    return np.ascontiguousarray(offsets.reshape(-1, 8))


def compute_rectangle_areas(rectangles: Array) -> Array:
    return (rectangles[..., 2:] - rectangles[..., :2]).prod(axis=-1).astype(np.uint32)


def is_inside_window(rectangles: Array) -> Array:
    """Return (features,) booleans: whether both rectangles are non-empty and inside the window."""
    starts, ends = rectangles[..., :2], rectangles[..., 2:]
    return np.asarray(((starts >= 0) & (starts < ends) & (ends <= WINDOW_SIZE)).all(axis=(1, 2)))


@dataclass(frozen=True, eq=False)
class IntegralImage:
    """An image, prepared once for all of its windows. A window's position is `y * (width + 1) + x`.

    sums: (height + 1, width + 1) uint32.
    spreads: (height - WINDOW_SIZE + 1, width + 1) float32, each window's standard deviation.
    """

    sums: Array
    window_stds: Array

    @classmethod
    def from_pixels(cls, pixels: Array) -> Self:
        if pixels.dtype != np.uint8 or pixels.ndim != 2 or min(pixels.shape) < WINDOW_SIZE:
            raise InputError(
                f"an image must be a 2-D uint8 array of at least {WINDOW_SIZE}×{WINDOW_SIZE} pixels."
            )
        return cls(
            *kernels.compute_integral_image(
                np.require(pixels, requirements=["C", "W"]), WINDOW_SIZE, NOISE_STD
            )
        )

    @classmethod
    def from_patches(cls, patches: Array) -> tuple[Self, Array]:
        """Return the integral image of horizontally tiled `patches`, and their (patches, 1) positions."""
        tiled = patches.transpose(1, 0, 2).reshape(WINDOW_SIZE, -1)
        return cls.from_pixels(tiled), np.arange(len(patches), dtype=np.float64)[:, None] * WINDOW_SIZE

    def list_positions(self) -> Array:
        """Return the (windows, 1) positions of all windows, at a stride of one pixel."""
        row_count, stride = self.window_stds.shape
        grid = np.arange(row_count, dtype=np.float64)[:, None] * stride + np.arange(stride - WINDOW_SIZE)
        return grid.reshape(-1, 1)


@dataclass(frozen=True, eq=False)
class HaarStumps:
    """Boosted stumps. A row is the WINDOW_SIZE² pixels of one window, as integer grey levels from 0 to 255.

    A feature is the mean of one rectangle minus the mean of another, over the window's standard deviation.
    With one inside the other, that gives Haar's edges, lines and centre-surround patterns.

    rectangles: (stages, 2, 4) int32: left, top, right and bottom, the last two exclusive.
    thresholds: (stages,) float32.
    votes: (stages, 2) float32: the score at or below the threshold, and above it.
    """

    kind: ClassVar[str] = "haar-stumps"
    schema: ClassVar[Schema] = PIXEL_SCHEMA

    head: Head
    rectangles: Array
    thresholds: Array
    votes: Array

    def __post_init__(self) -> None:
        stump_count = self.thresholds.size
        if not 0 < stump_count <= MAX_STUMP_COUNT:
            raise ModelError(f"a detector has 1 to {MAX_STUMP_COUNT:,} stumps, not {stump_count:,}")
        for name, array in self.to_arrays().items():
            dtype, shape = _LAYOUT[name][0], (stump_count, *_LAYOUT[name][1:])
            if array.dtype != dtype or array.shape != shape:
                raise ModelError(f"the {name} of Haar stumps must be {dtype}, in the shape {shape}")
        if not is_inside_window(self.rectangles).all():
            raise ModelError(
                f"Haar stumps need rectangles that lie inside the {WINDOW_SIZE}×{WINDOW_SIZE} window"
            )
        if not all(
            (np.abs(part) <= MAX_MAGNITUDE).all() for part in (self.thresholds, self.votes, self.head.base)
        ):
            raise ModelError(
                f"the thresholds, votes and base of Haar stumps must be within ±{MAX_MAGNITUDE:,}"
            )
        if self.head.cutoff is None or self.head != build_head(self.head.base[0], self.head.cutoff):
            raise ModelError("Haar stumps need a plain float32 sum and a cutoff between classes 0 and 1")

    @property
    def cutoff(self) -> float:
        """The margin above which a window is a candidate face."""
        assert self.head.cutoff is not None
        return self.head.cutoff

    @property
    def n_stages(self) -> int:
        return len(self.rectangles)

    @property
    def first_output(self) -> Array:
        return np.zeros(self.n_stages, np.int32)

    def stage_scores(self, features: Array, stages: Array) -> Array:
        if not len(features):
            return np.zeros((len(stages), 0, 1), np.float32)
        image, rows = IntegralImage.from_patches(to_patches(features))
        return Windows(self, image).stage_scores(rows, stages)

    def score_ranges(self) -> tuple[Array, Array]:
        votes = self.votes.astype(np.float64)
        return votes.min(axis=1, keepdims=True), votes.max(axis=1, keepdims=True)

    def to_arrays(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in _LAYOUT}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, head: Head) -> Self:
        if set(arrays) != set(_LAYOUT) or schema != PIXEL_SCHEMA:
            raise ModelError(
                f"Haar stumps need rectangles, thresholds, votes and {WINDOW_SIZE**2} pixel columns"
            )
        return cls(head, **{name: array.copy() for name, array in arrays.items()})


@dataclass(frozen=True, eq=False)
class Windows:
    """The stages of `stumps` over one image. A plan calibrated on either sequence runs on the other.

    A row is a window position, so no pixel is copied, and a feature is computed only when its stage is
    evaluated.
    """

    schema: ClassVar[Schema] = POSITION_SCHEMA

    stumps: HaarStumps
    image: IntegralImage

    @property
    def head(self) -> Head:
        return self.stumps.head

    @property
    def n_stages(self) -> int:
        return self.stumps.n_stages

    @property
    def first_output(self) -> Array:
        return self.stumps.first_output

    def stage_scores(self, features: Array, stages: Array) -> Array:
        votes = self.stumps.votes[stages, None]
        scores = np.zeros((len(stages), len(features)), np.float32)
        return self._add_votes(features[:, 0], self._get_split_arrays(stages), votes, scores, per_stage=True)[
            ..., None
        ]

    def score_ranges(self) -> tuple[Array, Array]:
        return self.stumps.score_ranges()

    def block_sum(self, stages: Array, weights: Array) -> Callable[[Array, Array], Array]:
        split_arrays = self._get_split_arrays(stages)
        votes = np.ascontiguousarray(weights.T[:, :, None] * self.stumps.votes[stages, None])

        def compute_sums(features: Array, rows: Array) -> Array:
            positions = features[:, 0] if len(rows) == len(features) else features[:, 0].take(rows)
            return self._add_votes(positions, split_arrays, votes, np.zeros((len(weights), len(rows))))[
                ..., None
            ]

        return compute_sums

    def total_sizes(self, features: Array) -> Array:
        return np.full(len(features), np.abs(self.stumps.votes).max(axis=1).sum(dtype=np.float64))

    def compute_margins(self, rows: Array) -> Array:
        """Return the (rows,) margins of the full ensemble, computed by one kernel call."""
        totals = np.full((1, len(rows)), self.head.base[0], np.float32)
        split_arrays = self._get_split_arrays(np.arange(self.n_stages))
        return self._add_votes(rows[:, 0], split_arrays, self.stumps.votes[:, None].copy(), totals)[0]

    def run_cascade(self, order: Array, rejection_thresholds: Array) -> tuple[Array, Array]:
        """Evaluate the stumps in `order`, rejecting windows whose sum falls below the stage's threshold.

        Return the remaining rows, and the (stages + 1,) window counts by number of stumps evaluated.
        """
        sums, window_stds, votes = self.image.sums.ravel(), self.image.window_stds, self.stumps.votes[order]
        with np.errstate(over="ignore"):
            rejection_thresholds = rejection_thresholds.astype(np.float32).reshape(len(order))
        accepted, exits = kernels.run_cascade(
            sums,
            window_stds,
            window_stds.shape[1] - WINDOW_SIZE,
            *self._get_split_arrays(order),
            votes,
            rejection_thresholds,
        )
        return accepted.astype(np.float64)[:, None], exits

    @cached_property
    def _split_arrays(self) -> tuple[Array, ...]:
        rectangles, areas = self.stumps.rectangles, compute_rectangle_areas(self.stumps.rectangles)
        scaled_thresholds = self.stumps.thresholds * areas.prod(axis=1).astype(np.float32)
        return compute_corner_offsets(rectangles, self.image.sums.shape[1]), areas, scaled_thresholds

    def _get_split_arrays(self, stages: Array) -> list[Array]:
        return [table.take(stages, axis=0) for table in self._split_arrays]

    def _add_votes(
        self,
        positions: Array,
        split_arrays: list[Array],
        votes: Array,
        out: Array,
        *,
        per_stage: bool = False,
    ) -> Array:
        sums, window_stds = self.image.sums.ravel(), self.image.window_stds.ravel()[:-WINDOW_SIZE]
        output_rows = np.arange(len(votes)) * per_stage
        if not kernels.add_votes(
            sums, window_stds, positions.astype(np.int64), *split_arrays, votes, output_rows, out
        ):
            raise InputError(
                "a window lies outside the image. Take the rows from IntegralImage.list_positions()."
            )
        return out
