"""Sums the scores of stages that are not `Summable`, in tiles of bounded size."""

from collections.abc import Iterator

import numpy as np

from ede_core.arrays import Array
from ede_core.protocol import StageSequence

MAX_TILE_ROWS, MAX_TILE_SCORES = 4096, 1 << 17


def take_rows(features: Array, rows: Array) -> Array:
    """Return `features[rows]` for increasing indices, without a copy if they are consecutive."""
    is_consecutive = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return features[rows[0] : rows[-1] + 1] if is_consecutive else features[rows]


def sum_stage_scores(
    sequence: StageSequence,
    stages: Array,
    first_output: Array,
    weights: Array,
    features: Array,
    rows: Array,
    magnitudes: Array,
) -> Array:
    """Compute the result of `Summable.block_sum`, and add each row's absolute scores to `magnitudes`."""
    sums = np.zeros((len(weights), len(rows), sequence.head.n_outputs))
    for row_slice, stage_slice, scores in _iterate_tiles(sequence, stages, features, rows):
        magnitudes[rows[row_slice]] += np.abs(scores).sum(axis=0, dtype=np.float64).max(axis=1)
        for stage_indices, output_slice in _group_by_output(
            first_output[stage_slice], scores.shape[2], sums.shape[2]
        ):
            total = weights[:, stage_slice][:, stage_indices] @ scores.reshape(len(scores), -1)[stage_indices]
            sums[:, row_slice, output_slice] += total.reshape(len(weights), *scores.shape[1:])
    return sums


def compute_ordered_margins(sequence: StageSequence, features: Array) -> Array:
    """Compute margins that are bitwise equal to `reference.compute_margins`."""
    head, first_output = sequence.head, sequence.first_output
    totals = np.tile(np.array(head.base, head.precision), (len(features), 1))
    stages, rows = np.arange(sequence.n_stages), np.arange(len(features))
    for row_slice, stage_slice, scores in _iterate_tiles(sequence, stages, features, rows):
        for stage_indices, output_slice in _group_by_output(
            first_output[stage_slice], scores.shape[2], head.n_outputs
        ):
            terms = np.concatenate(
                [totals[None, row_slice, output_slice], scores[stage_indices]], dtype=head.precision
            )
            # Unlike `sum`, `cumsum` guarantees the order of additions.
            totals[row_slice, output_slice] = terms.cumsum(axis=0, out=terms)[-1]
    return head.compute_margins(totals)


def _iterate_tiles(
    sequence: StageSequence, stages: Array, features: Array, rows: Array
) -> Iterator[tuple[slice, slice, Array]]:
    """Yield a slice of `rows`, a slice of `stages`, and their (stages, rows, width) scores."""
    width = sequence.head.n_outputs
    tile_row_count = min(MAX_TILE_ROWS, max(1, MAX_TILE_SCORES // width))
    for first_row in range(0, len(rows), tile_row_count):
        row_slice = slice(first_row, first_row + tile_row_count)
        tile, start = take_rows(features, rows[row_slice]), 0
        while start < len(stages):
            stage_slice = slice(start, start + max(1, MAX_TILE_SCORES // (len(tile) * width)))
            scores = sequence.stage_scores(tile, stages[stage_slice])
            yield row_slice, stage_slice, scores
            start, width = stage_slice.stop, scores.shape[2]


def _group_by_output(first_output: Array, width: int, output_count: int) -> list[tuple[Array | slice, slice]]:
    """Return (stage indices, output slice) for each group of stages that add to the same outputs."""
    if width == output_count:
        return [(slice(None), slice(None))]
    return [
        (np.flatnonzero(first_output == start), slice(start, start + width))
        for start in np.unique(first_output)
    ]
